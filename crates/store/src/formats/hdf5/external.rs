//! A dataset whose elements lie in files of raw bytes, one stretch after another.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{ArrayInfo, Error, Layout, Region, Result, ViewMut};

use super::dataset::Segment;
use super::search::raw_file;
use crate::Source;
use crate::bytes::{Ranges, SharedFolder};
use crate::formats::Opened;
use crate::formats::contiguous::{Contiguous, file_info};

/// The most pieces that are asked for in one call. They are listed in memory outside the budget.
const MAX_PIECES: usize = 1024;

/// A part of a file, and where it begins in the dataset's bytes.
struct Stretch {
    path: PathBuf,
    offset: u64,
    start: usize,
    len: usize,
}

/// A run, or as much of it as lies in one stretch.
struct Piece {
    /// Where it is in the stretch's file.
    offset: u64,
    /// Where it goes in the caller's memory.
    to: Range<usize>,
}

struct External {
    folder: SharedFolder,
    stretches: Vec<Stretch>,
    layout: Layout,
    is_big_endian: bool,
    info: ArrayInfo,
}

/// The array of `layout` that the HDF5 file at `from` keeps in `segments`. Each must be all there:
/// libhdf5 would read what is missing as zeros.
pub fn open(
    folder: &SharedFolder,
    from: &Path,
    segments: &[Segment],
    layout: Layout,
    is_big_endian: bool,
) -> Result<Opened> {
    let bytes = layout.reach().unwrap_or_default().len();
    let mut stretches = Vec::new();
    let mut origins = Vec::new();
    let mut start = 0;
    for segment in segments {
        let len = segment.len.min((bytes - start) as u64) as usize;
        if len == 0 {
            continue;
        }
        let file = folder.open(&raw_file(from, &segment.file))?;
        file.require(segment.offset.saturating_add(len as u64))?;
        if len == bytes {
            let layout = Layout { offset: segment.offset as usize, ..layout };
            return Contiguous::open(&file, layout, is_big_endian);
        }
        // There may be more files than a process can hold open.
        let mut origin = file.origin().expect("the file is an input");
        origin.close();
        stretches.push(Stretch { path: origin.path().into(), offset: segment.offset, start, len });
        origins.push(origin);
        start += len;
    }
    if start < bytes {
        return Err(Error::input(format!("its raw files hold {start} of its {bytes} bytes")));
    }
    let info = ArrayInfo { layout: None, ..file_info(layout.clone()) };
    let source = External { folder: Arc::clone(folder), stretches, layout, is_big_endian, info };
    Ok(Opened { origins, ..Opened::new(Box::new(source)) })
}

impl External {
    /// Reads `pieces` of the stretch `number` into `bytes`, and empties the list.
    fn read_pieces(&self, number: usize, pieces: &mut Vec<Piece>, bytes: &mut [u8]) -> Result<()> {
        if pieces.is_empty() {
            return Ok(());
        }
        let list = |name: &mut dyn FnMut(Range<u64>)| {
            for piece in pieces.iter() {
                name(piece.offset..piece.offset + piece.to.len() as u64);
            }
        };
        let file = self.folder.open(&self.stretches[number].path)?;
        file.read_ranges(Ranges { list: &list, are_scattered: false }, &mut |fetch| {
            pieces.iter().try_for_each(|piece| fetch(piece.offset, &mut bytes[piece.to.clone()]))
        })?;
        pieces.clear();
        Ok(())
    }
}

impl Source for External {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        // The pieces that wait to be read, all of the stretch `current`.
        let mut pieces = Vec::new();
        let mut current = 0;
        self.layout.slice(region).try_for_each_run(&into.layout, |mut from, mut to, len| {
            let end = to + len;
            while to < end {
                let number = self.stretches.partition_point(|stretch| stretch.start <= from) - 1;
                if number != current || pieces.len() == MAX_PIECES {
                    self.read_pieces(current, &mut pieces, into.bytes)?;
                    current = number;
                }
                let stretch = &self.stretches[number];
                let skipped = from - stretch.start;
                let len = (end - to).min(stretch.len - skipped);
                pieces.push(Piece { offset: stretch.offset + skipped as u64, to: to..to + len });
                from += len;
                to += len;
            }
            Ok::<(), Error>(())
        })?;
        self.read_pieces(current, &mut pieces, into.bytes)?;
        if self.is_big_endian {
            into.swap_bytes();
        }
        Ok((region.len() * self.info.dtype.size()) as u64)
    }
}
