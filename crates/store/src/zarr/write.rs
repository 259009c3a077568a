//! Writing an array: in a folder aside, which then takes the array's place.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, Error, ErrorKind, Medium, Region, Result, View, ViewMut, checked_bytes, is_all_zero,
};

use super::consolidated::{Consolidation, groups_above, groups_lease};
use super::draft::{Draft, check_place};
use super::metadata::{Metadata, Version};
use super::read::Array;
use super::store::Store;
use super::{folder_at, has_metadata};
use crate::claim::{PART, SPOOL};
use crate::codec::CODEC_BYTES;
use crate::destination::{Prepared, Target};
use crate::lease::Lease;
use crate::{Location, Seal, Sink, Site, Source, os};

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

pub fn prepare(target: &Target) -> Result<Prepared> {
    let metadata = Draft::new(target)?.metadata;
    Ok(Prepared {
        location: target.location.clone(),
        info: describe(&metadata),
        adopts: metadata.version == Version::Three && !target.options.updates,
        copied_bytes: 0,
        begin,
        is_spooled: false,
    })
}

struct ZarrSink {
    /// The array aside, to read back chunks that several boxes share.
    array: Array,
    info: ArrayInfo,
    aside: PathBuf,
    target: Target,
    site: Site,
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let mut file = File::create(path).or_else(|_| {
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(path))
    })?;
    file.write_all(bytes).map(|()| file)
}

fn begin(target: &Target, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let aside = site.hidden(PART);
    let Draft { metadata, files } = Draft::new(target)?;
    let sink = ZarrSink {
        info: describe(&metadata),
        array: Array::new(Store::Folder(aside.clone()), String::new(), metadata),
        aside,
        target: target.clone(),
        site: site.clone(),
    };
    let start = || {
        fs::create_dir_all(&sink.aside)?;
        // What is private stays so while it is built.
        if let Some(old) = site.place.metadata().ok().filter(|old| !old.permissions().readonly()) {
            os::copy_access(&sink.aside, &old);
        }
        files.iter().try_for_each(|(name, text)| write_file(&sink.aside.join(name), text).map(drop))
    };
    start().map_err(|cause| sink.failed(ErrorKind::Output, &cause))?;
    Ok(Box::new(sink))
}

/// Gives the folders in `tree` the owner and the permissions of `folder`, and its files those of `file`.
fn copy_tree_access(tree: &Path, folder: &fs::Metadata, file: &fs::Metadata) -> io::Result<()> {
    for entry in tree.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_tree_access(&entry.path(), folder, file)?;
        } else {
            os::copy_access(&entry.path(), file);
        }
    }
    os::copy_access(tree, folder);
    Ok(())
}

/// Visits the chunks that are stored at or under `path`, which stands for the first indices `position`
/// of `rank`. A sparse array has too many others to try each.
fn for_each_chunk(
    path: &Path,
    position: &mut Vec<usize>,
    rank: usize,
    visit: &dyn Fn(&Path, &[usize]) -> io::Result<()>,
) -> io::Result<()> {
    if position.len() == rank {
        return visit(path, position);
    }
    for entry in path.read_dir()? {
        let entry = entry?;
        if let Some(index) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            position.push(index);
            for_each_chunk(&entry.path(), position, rank, visit)?;
            position.pop();
        }
    }
    Ok(())
}

impl ZarrSink {
    fn failed(&self, kind: ErrorKind, cause: &io::Error) -> Error {
        Error::io(kind, "write", &self.target.location.path, cause)
    }

    /// Makes the groups above `folder` that are missing.
    fn make_groups(&self, folder: &Path) -> io::Result<()> {
        let (name, text) = match self.array.metadata().version {
            Version::Two => (".zgroup", r#"{"zarr_format": 2}"#),
            Version::Three => {
                ("zarr.json", r#"{"zarr_format": 3, "node_type": "group", "attributes": {}}"#)
            }
        };
        let parents = folder.ancestors().skip(1);
        let parents: Vec<&Path> =
            parents.take_while(|parent| parent.starts_with(&self.target.location.path)).collect();
        for parent in parents.into_iter().rev().filter(|parent| !has_metadata(parent)) {
            let draft = self.site.hidden(SPOOL);
            write_file(&draft, text.as_bytes())?.sync_all()?;
            fs::create_dir_all(parent)?;
            fs::rename(draft, parent.join(name))?;
        }
        Ok(())
    }

    /// Gives the array aside the owner and the permissions of the one that it replaces.
    fn keep_access(&self) -> io::Result<()> {
        let place = &self.site.place;
        let metadata_file = place.join("zarr.json").metadata();
        match (place.metadata(), metadata_file.or_else(|_| place.join(".zarray").metadata())) {
            (Ok(folder), Ok(file)) => copy_tree_access(&self.aside, &folder, &file),
            _ => Ok(()),
        }
    }

    /// Exchanges the array aside with the one in its place.
    fn publish(&self, seal: Seal<'_>) -> Result<()> {
        seal(&self.aside)?;
        os::replace_folder(&self.aside, &self.site.place)
            .map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
        os::sync_folder(crate::folder_of(&self.site.place));
        Ok(())
    }
}

impl Sink for ZarrSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.array.metadata().states_fill && is_all_zero(&self.array.metadata().fill)
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let metadata = self.array.metadata();
        let bytes = &mut workspace[..checked_bytes(self.info.dtype, &metadata.chunk.shape)?];
        let mut total = 0;
        for position in region.cells(&metadata.chunk.shape).indices() {
            let cell = Region::cell(&position, &metadata.chunk.shape);
            let (part, path) = (cell.intersect(region), self.aside.join(metadata.key(&position)));
            let mut chunk = ViewMut { bytes, layout: metadata.chunk.clone() };
            if part != cell.intersect(&Region::whole(&self.info.shape)) && path.exists() {
                // A box that covers only part of a chunk joins what other boxes put there.
                let workspace = &mut vec![0; self.array.info().workspace_bytes];
                self.array.read_file(&position, &cell, &mut chunk, workspace)?;
            } else if part != cell {
                chunk.fill(&metadata.fill);
            }
            chunk.slice(&part.relative_to(&cell)).copy_from(&data.slice(&part.relative_to(region)));
            if self.target.options.leaves_out(bytes, self.info.dtype, &metadata.fill) {
                if metadata.states_fill {
                    _ = fs::remove_file(&path);
                    continue;
                }
                bytes.fill(0);
            }
            if metadata.is_big_endian {
                ViewMut { bytes, layout: metadata.chunk.clone() }.swap_bytes();
            }
            let encoded = metadata
                .codecs
                .encode(bytes)
                .map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
            let stored = encoded.as_deref().unwrap_or(bytes);
            let file =
                write_file(&path, stored).map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
            os::write_back(&file, 0..stored.len());
            total += stored.len() as u64;
        }
        Ok(total)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let (metadata, mut total) = (self.array.metadata(), 0);
        for position in region.cells(&metadata.chunk.shape).indices() {
            let part = Region::cell(&position, &metadata.chunk.shape).intersect(region);
            let mut into = into.slice(&part.relative_to(region));
            match self.aside.join(metadata.key(&position)).exists() {
                true => total += self.array.read_file(&position, &part, &mut into, workspace)?,
                false => into.fill(&metadata.fill),
            }
        }
        Ok(total)
    }

    fn adopt(&self, folder: &Path, region: &Region) -> Result<()> {
        let metadata = self.array.metadata();
        let corner = region.cells(&metadata.chunk.shape).start;
        let link = |from: &Path, within: &[usize]| {
            let position: Vec<usize> =
                corner.iter().zip(within).map(|(corner, at)| corner + at).collect();
            let to = self.aside.join(metadata.key(&position));
            fs::create_dir_all(crate::folder_of(&to))?;
            // A copy onto an earlier link to the same file would empty both.
            _ = fs::remove_file(&to);
            fs::hard_link(from, &to).or_else(|_| fs::copy(from, &to).map(drop))
        };
        let chunks = folder.join("c");
        let link_all = || {
            if chunks.try_exists()? {
                for_each_chunk(&chunks, &mut Vec::new(), corner.len(), &link)
            } else {
                Ok(())
            }
        };
        link_all().map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
        // Or its chunks would have passed for zeros.
        folder
            .join("zarr.json")
            .metadata()
            .map(drop)
            .map_err(|cause| Error::io(ErrorKind::Io, "read", folder, &cause))
    }

    /// The array that is replaced ends up aside, and goes with the claim.
    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        let failed = |cause| self.failed(ErrorKind::Io, &cause);
        check_place(&self.target)?;
        os::sync_tree(&self.aside).map_err(failed)?;
        self.keep_access().map_err(failed)?;
        self.make_groups(&folder_at(&self.target.location)?).map_err(failed)?;

        let root = crate::followed(&self.target.location.path);
        let folder = folder_at(&Location::new(&root, self.target.location.name()))?;
        let Some(lease) = groups_lease(&folder, &root) else { return self.publish(seal) };
        // Runs on other arrays of the store mend the same consolidated metadata.
        let _turn = Lease::wait_for(&lease).map_err(failed)?;
        let consolidations = Consolidation::find(groups_above(&folder, &root))?;
        let draft = self.site.hidden(SPOOL);
        let withdrawn = consolidations.iter().try_for_each(|copy| copy.withdraw(&draft));
        let published = withdrawn.and_then(|()| self.publish(seal));
        let restored = consolidations.iter().try_for_each(|copy| copy.restore(&folder, &draft));
        published.and(restored)
    }
}
