//! Scratch files for tensors that are spilled. They have no name, so even a kill leaves none behind.

use std::path::Path;

use einstream_tensor::{ArrayInfo, Dims, Error, ErrorKind, Layout, Region, Result, View, ViewMut};

use crate::bytes::WorkFile;
use crate::formats::boxes::{ChunkPart, read_box, write_box};
use crate::{Sink, Source};

/// An array in plain chunks, which lie in row-major order with no padding at the edges.
pub struct Scratch {
    file: WorkFile,
    info: ArrayInfo,
    chunks: Dims<usize>,
}

impl Scratch {
    /// Makes room in `folder` for an array like `info`.
    pub fn create(folder: &Path, info: &ArrayInfo) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|cause| {
            Error::io(ErrorKind::Output, "make a scratch file in", folder, &cause)
        })?;
        let file = WorkFile::new(file, &folder.join("(scratch file)"));
        file.reserve(info.bytes() as u64)?;
        Ok(Self {
            file,
            info: info.clone(),
            chunks: info.chunks.clone().unwrap_or(info.shape.clone()),
        })
    }

    /// Where `part` lies in the file.
    fn layout_of(&self, part: &ChunkPart) -> Layout {
        let ArrayInfo { dtype, shape, .. } = &self.info;
        let chunk = part.cell.intersect(&Region::whole(shape));
        let mut layout = Layout::row_major(*dtype, &chunk.shape);
        // Before it come, for each axis, the chunks that agree with it on the slower axes only.
        for axis in 0..shape.len() {
            let on_slower_axes: usize = chunk.shape[..axis].iter().product();
            let on_faster_axes: usize = shape[axis + 1..].iter().product();
            layout.offset += on_slower_axes * chunk.start[axis] * on_faster_axes * dtype.size();
        }
        layout.slice(&part.region.relative_to(&chunk))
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
        let mut total = 0;
        for part in ChunkPart::all(region, &self.chunks) {
            let data = data.slice(&part.region.relative_to(region));
            total += write_box(&self.file, &self.layout_of(&part), &data, workspace)?;
        }
        Ok(total)
    }
}

impl Source for Scratch {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut total = 0;
        for part in ChunkPart::all(region, &self.chunks) {
            let mut into = into.slice(&part.region.relative_to(region));
            total += read_box(&self.file, &self.layout_of(&part), &mut into, workspace)?;
        }
        Ok(total)
    }
}
