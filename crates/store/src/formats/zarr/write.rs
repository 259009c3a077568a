//! Writing an array: in a folder aside, which then takes the array's place.

use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Region, Result, View, ViewMut};

use super::chunks::{ChunkWriter, describe};
use super::consolidated::{Consolidation, groups_above};
use super::draft::{Draft, check_place};
use super::metadata::Version;
use super::read::Array;
use super::store::Store;
use super::{bucket_write, folder_at, has_metadata};
use crate::commit::{Lease, StagedFolder};
use crate::formats::{OutputArray, Prepared};
use crate::{Location, Seal, Sink, Site};

pub fn prepare(output: &OutputArray) -> Result<Prepared> {
    let mut draft = Draft::new(output)?;
    let info = match output.folder.bucket() {
        Some(bucket) => {
            bucket_write::spell_apart(&mut draft, &bucket, output)?;
            bucket_write::describe_in(&bucket, &draft.metadata)
        }
        None => describe(&draft.metadata),
    };
    let metadata = draft.metadata;
    Ok(Prepared {
        has_labels: !output.options.updates,
        location: output.location.clone(),
        info,
        adopts: metadata.version == Version::Three
            && metadata.shards.is_none()
            && !output.options.updates,
        copied_bytes: 0,
        begin,
        is_spooled: false,
    })
}

struct ZarrSink {
    staged: StagedFolder,
    writer: ChunkWriter,
    info: ArrayInfo,
    output: OutputArray,
    /// The store, with no links in its path.
    root: PathBuf,
}

fn begin(output: &OutputArray, site: &Site, resumes: bool) -> Result<Box<dyn Sink>> {
    if let Some(site) = site.in_bucket() {
        return bucket_write::begin(output, site, resumes);
    }
    let path = &output.location.path;
    let Draft { metadata, files } = Draft::new(output)?;
    let staged = StagedFolder::begin(path, site)?;
    staged.keep_private();
    for (name, text) in files {
        let put = output.folder.put(&staged.aside().join(name), &text);
        put.map_err(|cause| Error::io(ErrorKind::Output, "write", path, &cause))?;
    }
    let info = describe(&metadata);
    let array =
        Array::new(Store::in_folder(&output.folder, staged.aside()), String::new(), metadata);
    let writer = ChunkWriter::new(array, staged.aside(), output);
    Ok(Box::new(ZarrSink {
        info,
        writer,
        staged,
        output: output.clone(),
        root: site.root().into(),
    }))
}

/// The path and the text of the metadata of each group above `output` that is missing, from the top down.
pub fn missing_groups(
    output: &OutputArray,
    version: Version,
) -> Result<Vec<(PathBuf, &'static str)>> {
    let (name, text) = match version {
        Version::Two => (".zgroup", r#"{"zarr_format": 2}"#),
        Version::Three => {
            ("zarr.json", r#"{"zarr_format": 3, "node_type": "group", "attributes": {}}"#)
        }
    };
    let array = folder_at(&output.location)?;
    let groups =
        array.ancestors().skip(1).take_while(|parent| parent.starts_with(&output.location.path));
    let mut missing: Vec<_> =
        groups.filter(|group| !has_metadata(&*output.folder, group)).collect();
    missing.reverse();
    Ok(missing.into_iter().map(|group| (group.join(name), text)).collect())
}

impl ZarrSink {
    /// Adopts the chunks at or under `path` in another array. `position` has the indices that the path
    /// stands for, moved by `corner`. The folder is listed, as a sparse array has too many others to try.
    fn adopt_chunks(&self, path: &Path, corner: &[usize], position: &mut Vec<usize>) -> Result<()> {
        let Some(&first) = corner.get(position.len()) else {
            let key = self.writer.array.metadata.key(position);
            return self.staged.link(path, &key).map_err(|cause| self.staged.write_error(&cause));
        };
        self.output.folder.list(path, &mut |name, _| {
            let Ok(index) = name.parse::<usize>() else { return Ok(()) };
            position.push(first + index);
            self.adopt_chunks(&path.join(name), corner, position)?;
            position.pop();
            Ok(())
        })
    }
}

impl Sink for ZarrSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.writer.starts_as_zeros()
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let folder = &self.output.folder;
        self.writer.write(region, data, workspace, &mut |position, bytes| {
            let path = self.writer.path_of(position);
            match bytes {
                Some(bytes) => {
                    folder.put(&path, &bytes).map_err(|cause| self.staged.write_error(&cause))?
                }
                None => _ = folder.remove(&path),
            }
            Ok(())
        })
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.writer.read_back(region, into, workspace)
    }

    fn adopt(&self, array: &Path, region: &Region) -> Result<()> {
        let folder = &self.output.folder;
        let corner = region.cells(&self.writer.array.file_shape).start;
        let chunks = array.join("c");
        // Only an array whose chunks are all zeros has no such folder. Any other failure to find it
        // must not pass for that.
        match folder.resolve(&chunks) {
            Ok(_) => self
                .adopt_chunks(&chunks, &corner, &mut Vec::new())
                .map_err(|error| Error::of_kind(ErrorKind::Io, error.message().clone()))?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(self.staged.write_error(&cause)),
        }
        // Nor must an array that was taken away meanwhile.
        let found = folder.resolve(&array.join("zarr.json"));
        found.map(drop).map_err(|cause| Error::io(ErrorKind::Io, "read", array, &cause))
    }

    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        let staged = &self.staged;
        check_place(&self.output)?;
        staged.sync()?;
        staged.keep_access(&["zarr.json", ".zarray"])?;
        for (path, text) in missing_groups(&self.output, self.writer.array.metadata.version)? {
            staged.create_outside(&path, text.as_bytes())?;
        }

        let folder = &*self.output.folder;
        let array = folder_at(&Location::new(&self.root, self.output.location.name()))?;
        let groups = groups_above(folder, &array, &self.root);
        let Some(top_group) = groups.last() else { return staged.commit(seal) };
        // Runs on other arrays of the store mend the same consolidated metadata.
        let _turn = Lease::wait_for(&Site::lease_on_groups(top_group))
            .map_err(|cause| staged.write_error(&cause))?;
        let copies = Consolidation::find(folder, &groups, &|path| staged.file_outside(path))?;
        Consolidation::around(&copies, &array, || staged.commit(seal))
    }
}
