//! Scratch files for tensors that are spilled. They have no name, so even a kill leaves none behind.

use std::path::Path;

use einstream_tensor::{
    ArrayInfo, Dims, Error, ErrorKind, Layout, Region, Result, View, ViewMut, format_size,
};

use crate::raw::RawFile;
use crate::{Sink, Source, os};

/// An error if `folder` is missing or has less than `bytes` free. `purpose` says what they are for.
pub fn check_space(folder: &Path, bytes: f64, purpose: &str) -> Result<()> {
    let refuse = |why: String| Err(Error::new(ErrorKind::Output, why));
    if !folder.is_dir() {
        return refuse(format!(
            "there is no folder {} for {purpose}; create it first",
            folder.display()
        ));
    }
    match os::free_bytes(folder) {
        Some(free) if free < bytes => refuse(format!(
            "not enough disk space in {} for {purpose}: {} needed, {} free",
            folder.display(),
            format_size(bytes),
            format_size(free)
        )),
        _ => Ok(()),
    }
}

/// An array in plain chunks, which lie in row-major order with no padding at the edges.
pub struct Scratch {
    file: RawFile,
    info: ArrayInfo,
    chunks: Dims<usize>,
}

impl Scratch {
    /// Makes room in `folder` for an array like `info`.
    pub fn create(folder: &Path, info: &ArrayInfo) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|cause| {
            Error::io(ErrorKind::Output, "make a scratch file in", folder, &cause)
        })?;
        let file = RawFile::new(file, &folder.join("(scratch file)"), 0);
        file.reserve(info.bytes() as u64)?;
        Ok(Self {
            file,
            info: info.clone(),
            chunks: info.chunks.clone().unwrap_or(info.shape.clone()),
        })
    }

    /// For each chunk that `region` touches: its part of the region, and where that is in the file.
    fn parts(&self, region: &Region) -> impl Iterator<Item = (Region, Layout)> {
        let (ArrayInfo { dtype, shape, .. }, whole) = (&self.info, Region::whole(&self.info.shape));
        region.cells(&self.chunks).indices().map(move |index| {
            let chunk = Region::cell(&index, &self.chunks).intersect(&whole);
            let mut layout = Layout::row_major(*dtype, &chunk.shape);
            // Before it come, for each axis, the chunks that agree with it on the slower axes only.
            for axis in 0..shape.len() {
                let thickness: usize = chunk.shape[..axis].iter().product();
                layout.offset += thickness
                    * chunk.start[axis]
                    * shape[axis + 1..].iter().product::<usize>()
                    * dtype.size();
            }
            let part = chunk.intersect(region);
            (part.relative_to(region), layout.slice(&part.relative_to(&chunk)))
        })
    }
}

impl Sink for Scratch {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        true
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.parts(region)
            .map(|(part, layout)| self.file.write_box(&layout, &data.slice(&part), workspace))
            .sum()
    }
}

impl Source for Scratch {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.parts(region)
            .map(|(part, layout)| self.file.read_box(&layout, &mut into.slice(&part), workspace))
            .sum()
    }
}
