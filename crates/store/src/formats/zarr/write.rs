//! Writing an array: in a folder aside, which then takes the array's place.

use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, Error, ErrorKind, Medium, Region, Result, View, ViewMut, is_all_zero,
};

use super::consolidated::{Consolidation, groups_above};
use super::draft::{Draft, check_place};
use super::metadata::{Metadata, Version};
use super::read::Array;
use super::store::Store;
use super::{folder_at, has_metadata};
use crate::commit::{Lease, StagedFolder};
use crate::formats::boxes::ChunkPart;
use crate::formats::codec::CODEC_BYTES;
use crate::formats::{OutputArray, Prepared};
use crate::{Location, Seal, Sink, Site, Source};

fn describe(metadata: &Metadata) -> ArrayInfo {
    let bytes = metadata.chunk_bytes();
    let codecs = &metadata.codecs;
    let longest = codecs.longest_encoding(bytes);
    // Encoding holds the output of a stage beside that of the one before. The same room serves to
    // decode a chunk again.
    let encoding_bytes = match codecs.names().len() {
        0 => 0,
        1 => longest + (4 * CODEC_BYTES).max(codecs.hidden_bytes(bytes)),
        _ => 2 * longest + (4 * CODEC_BYTES).max(codecs.hidden_bytes(bytes)),
    };
    ArrayInfo {
        order: metadata.chunk.order(),
        chunks: Some(metadata.chunk.shape.clone()),
        workspace_bytes: bytes + encoding_bytes,
        ..ArrayInfo::new(metadata.chunk.dtype, &metadata.shape, Medium::Coded)
    }
}

pub fn prepare(output: &OutputArray) -> Result<Prepared> {
    let metadata = Draft::new(output)?.metadata;
    Ok(Prepared {
        has_labels: !output.options.updates,
        location: output.location.clone(),
        info: describe(&metadata),
        adopts: metadata.version == Version::Three && !output.options.updates,
        copied_bytes: 0,
        begin,
        is_spooled: false,
    })
}

struct ZarrSink {
    staged: StagedFolder,
    /// The array aside, to read back chunks that several boxes share.
    array: Array,
    info: ArrayInfo,
    output: OutputArray,
    /// The store, with no links in its path.
    root: PathBuf,
}

fn begin(output: &OutputArray, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let path = &output.location.path;
    let Draft { metadata, files } = Draft::new(output)?;
    let staged = StagedFolder::begin(path, site)?;
    staged.keep_private();
    for (name, text) in files {
        let put = output.folder.put(&staged.aside().join(name), &text);
        put.map_err(|cause| Error::io(ErrorKind::Output, "write", path, &cause))?;
    }
    Ok(Box::new(ZarrSink {
        info: describe(&metadata),
        array: Array::new(
            Store::in_folder(&output.folder, staged.aside()),
            String::new(),
            metadata,
        ),
        staged,
        output: output.clone(),
        root: site.root().into(),
    }))
}

impl ZarrSink {
    /// The file of the chunk at `position`, in the array aside.
    fn chunk_path(&self, position: &[usize]) -> PathBuf {
        self.staged.aside().join(self.array.metadata.key(position))
    }

    /// Stores the chunk in `bytes` at `path`, unless it can be left out. Returns the bytes written.
    fn store(&self, path: &Path, bytes: &mut [u8]) -> Result<u64> {
        let metadata = &self.array.metadata;
        if self.output.options.leaves_out(bytes, self.info.dtype, &metadata.fill) {
            if metadata.states_fill {
                _ = self.output.folder.remove(path);
                return Ok(0);
            }
            bytes.fill(0);
        }
        // Here, and not in a sink around this one: the test above needs the values, and the chunk is a
        // copy already.
        if metadata.is_big_endian {
            ViewMut { bytes, layout: metadata.chunk.clone() }.swap_bytes();
        }
        let failed = |cause| self.staged.write_error(&cause);
        let encoded = metadata.codecs.encode(bytes).map_err(failed)?;
        let stored = encoded.as_deref().unwrap_or(bytes);
        self.output.folder.put(path, stored).map_err(failed)?;
        Ok(stored.len() as u64)
    }

    /// Adopts the chunks at or under `path` in another array. `position` has the indices that the path
    /// stands for, moved by `corner`. The folder is listed, as a sparse array has too many others to try.
    fn adopt_chunks(&self, path: &Path, corner: &[usize], position: &mut Vec<usize>) -> Result<()> {
        let Some(&first) = corner.get(position.len()) else {
            let key = self.array.metadata.key(position);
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

    /// Makes the groups above the array that are missing, from the top down.
    fn make_groups(&self) -> Result<()> {
        let (name, text) = match self.array.metadata.version {
            Version::Two => (".zgroup", r#"{"zarr_format": 2}"#),
            Version::Three => {
                ("zarr.json", r#"{"zarr_format": 3, "node_type": "group", "attributes": {}}"#)
            }
        };
        let array = folder_at(&self.output.location)?;
        let is_in_store = |parent: &&Path| parent.starts_with(&self.output.location.path);
        let groups: Vec<&Path> = array.ancestors().skip(1).take_while(is_in_store).collect();
        for group in groups.into_iter().rev() {
            if !has_metadata(&*self.output.folder, group) {
                self.staged.create_outside(&group.join(name), text.as_bytes())?;
            }
        }
        Ok(())
    }
}

impl Sink for ZarrSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.array.metadata.states_fill && is_all_zero(&self.array.metadata.fill)
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let metadata = &self.array.metadata;
        let bytes = &mut workspace[..metadata.chunk_bytes()];
        let mut total = 0;
        for part in ChunkPart::all(region, &metadata.chunk.shape) {
            let path = self.chunk_path(&part.position);
            let mut chunk = ViewMut { bytes, layout: metadata.chunk.clone() };
            if !part.fills_chunk(&self.info.shape) && self.output.folder.has(&path) {
                // A box that covers only part of a chunk joins what other boxes put there.
                let workspace = &mut vec![0; self.array.info().workspace_bytes];
                self.array.read_file(&part.position, &part.cell, &mut chunk, workspace)?;
            } else if part.region != part.cell {
                chunk.fill(&metadata.fill);
            }
            ViewMut { bytes, layout: part.layout_in(&metadata.chunk) }
                .copy_from(&data.slice(&part.region.relative_to(region)));
            total += self.store(&path, bytes)?;
        }
        Ok(total)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let metadata = &self.array.metadata;
        let mut total = 0;
        for part in ChunkPart::all(region, &metadata.chunk.shape) {
            let mut into = into.slice(&part.region.relative_to(region));
            if self.output.folder.has(&self.chunk_path(&part.position)) {
                total +=
                    self.array.read_file(&part.position, &part.region, &mut into, workspace)?;
            } else {
                into.fill(&metadata.fill);
            }
        }
        Ok(total)
    }

    fn adopt(&self, array: &Path, region: &Region) -> Result<()> {
        let folder = &self.output.folder;
        let corner = region.cells(&self.array.metadata.chunk.shape).start;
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
        self.make_groups()?;

        let folder = &*self.output.folder;
        let array = folder_at(&Location::new(&self.root, self.output.location.name()))?;
        let groups = groups_above(folder, &array, &self.root);
        let Some(top_group) = groups.last() else { return staged.commit(seal) };
        // Runs on other arrays of the store mend the same consolidated metadata.
        let _turn = Lease::wait_for(&Site::lease_on_groups(top_group))
            .map_err(|cause| staged.write_error(&cause))?;
        let copies = Consolidation::find(folder, &groups, staged)?;
        let withdrawn = copies.iter().try_for_each(Consolidation::withdraw);
        let committed = withdrawn.and_then(|()| staged.commit(seal));
        // Also after a failure, when the copies come back as they were.
        let restored = copies.iter().try_for_each(|copy| copy.restore(&array));
        committed.and(restored)
    }
}
