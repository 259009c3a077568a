//! A dataset whose elements lie in files of raw bytes, one stretch after another.

use std::path::{Path, PathBuf};

use einstream_tensor::{ArrayInfo, Error, Layout, Region, Result, ViewMut};

use super::dataset::Segment;
use super::search::raw_file;
use crate::Source;
use crate::format::Opened;
use crate::raw::RawFile;
use crate::strided::{Contiguous, file_info};

/// A part of a file, and where it begins in the dataset's bytes.
struct Stretch {
    path: PathBuf,
    offset: u64,
    start: usize,
    len: usize,
}

struct External {
    stretches: Vec<Stretch>,
    layout: Layout,
    is_big_endian: bool,
    info: ArrayInfo,
}

/// The array of `layout` that the HDF5 file at `from` keeps in `segments`. Each must be all there:
/// libhdf5 would read what is missing as zeros.
pub fn open(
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
        let file = RawFile::open(&raw_file(from, &segment.file))?;
        file.require(segment.offset.saturating_add(len as u64))?;
        if len == bytes {
            let layout = Layout { offset: segment.offset as usize, ..layout };
            return Ok(Opened::in_file(
                Contiguous::new(file.clone(), layout, is_big_endian)?,
                &file,
            ));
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
    let source = External { stretches, layout, is_big_endian, info };
    Ok(Opened { origins, ..Opened::new(Box::new(source)) })
}

impl Source for External {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let mut open: Option<(usize, RawFile)> = None;
        self.layout.slice(region).try_for_each_run(&into.layout, |mut from, to, len| {
            let mut rest = &mut into.bytes[to..to + len];
            while !rest.is_empty() {
                let number = self.stretches.partition_point(|stretch| stretch.start <= from) - 1;
                let stretch = &self.stretches[number];
                let file = match open.take_if(|(known, _)| *known == number) {
                    Some((_, file)) => file,
                    None => RawFile::open(&stretch.path)?,
                };
                let skipped = from - stretch.start;
                let (part, after) = rest.split_at_mut(rest.len().min(stretch.len - skipped));
                file.read_at(stretch.offset + skipped as u64, part)?;
                from += part.len();
                rest = after;
                open = Some((number, file));
            }
            Ok::<(), Error>(())
        })?;
        if self.is_big_endian {
            into.swap_bytes();
        }
        Ok((region.len() * self.info.dtype.size()) as u64)
    }
}
