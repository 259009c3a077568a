//! Arrays that are never stored: a function computes each box when it is needed.

use std::marker::PhantomData;

use einstream_store::Source;
use einstream_tensor::{
    ArrayInfo, DType, Element, Error, Layout, Medium, Region, Result, View, ViewMut, checked_bytes,
    format_shape,
};

/// The largest box that a function without chunks is asked for. What it returns is held beside the
/// tile that it is copied into, so a larger box would cost more of the budget.
const MAX_BOX_BYTES: usize = 512 << 10;

/// What the planner is told of an array that a function computes, a chunk at a time if it has any.
pub fn describe(dtype: DType, shape: &[usize], chunks: Option<&[usize]>) -> Result<ArrayInfo> {
    let whole_bytes = checked_bytes(dtype, shape)?;
    let Some(chunks) = chunks else {
        let workspace_bytes = whole_bytes.min(MAX_BOX_BYTES);
        return Ok(ArrayInfo { workspace_bytes, ..ArrayInfo::new(dtype, shape, Medium::Plain) });
    };
    if chunks.len() != shape.len() || chunks.contains(&0) {
        let chunks = format_shape(chunks);
        let shape = format_shape(shape);
        return Err(Error::request(format!(
            "chunks {chunks} do not suit the shape {shape}; give one positive number for each axis"
        )));
    }
    let clipped = chunks.iter().zip(shape).map(|(&chunk, &extent)| chunk.min(extent.max(1)));
    Ok(ArrayInfo {
        workspace_bytes: clipped.clone().product::<usize>() * dtype.size(),
        chunks: Some(clipped.collect()),
        ..ArrayInfo::new(dtype, shape, Medium::Coded)
    })
}

/// The boxes in which `region` is asked of the function that `info` [describes](describe).
pub fn boxes(info: &ArrayInfo, region: &Region) -> impl Iterator<Item = Region> + use<> {
    region.pieces_or_slabs(info.chunks.as_deref(), MAX_BOX_BYTES / info.dtype.size())
}

/// An array whose boxes a Rust closure fills.
pub struct Function<T, F> {
    info: ArrayInfo,
    fill: F,
    element: PhantomData<T>,
}

impl<T: Element, F> Function<T, F> {
    /// `fill(start, shape, elements)` computes the box that begins at `start`, in row-major order.
    pub fn new(shape: &[usize], chunks: Option<&[usize]>, fill: F) -> Result<Self> {
        Ok(Self { info: describe(T::DTYPE, shape, chunks)?, fill, element: PhantomData })
    }
}

impl<T, F> Source for Function<T, F>
where
    T: Element,
    F: Fn(&[usize], &[usize], &mut [T]) -> Result<()> + Send + Sync,
{
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    /// The workspace is not known to be aligned, so the elements stand in for it in the budget.
    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let mut elements = Vec::new();
        for part in boxes(&self.info, region) {
            elements.resize(part.len(), T::zeroed());
            (self.fill)(&part.start, &part.shape, &mut elements)?;
            let layout = Layout::row_major(T::DTYPE, &part.shape);
            let filled = View { bytes: bytemuck::cast_slice(&elements), layout };
            into.slice(&part.relative_to(region)).copy_from(&filled);
        }
        Ok((region.len() * size_of::<T>()) as u64)
    }
}
