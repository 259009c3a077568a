//! Tensors from files, memory and functions.

use std::marker::PhantomData;
use std::sync::Arc;

use einstream_plan::Node;
use einstream_store::{Memory, Source};
use einstream_tensor::{
    ArrayInfo, Layout, Medium, Region, Scalar, View, ViewMut, checked_bytes, format_shape,
};

use super::file::InFile;
use super::{Inner, Stored, Tensor};
use crate::{DType, Element, Error, Location, Result};

impl<'a> Tensor<'a> {
    /// The array at `location`. Reads none of its data.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        Self::open_file(&location.into(), false, None)
    }

    /// The same, with netCDF's and Zarr's `scale_factor`, `add_offset` and `_FillValue` left unapplied, and a
    /// quantized tensor as its stored bytes.
    pub fn open_raw(location: impl Into<Location>) -> Result<Self> {
        Self::open_file(&location.into(), true, None)
    }

    /// `elements` in row-major order, used where they lie.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(elements), dense::<T>(elements.len(), shape)?)
    }

    /// `elements` in row-major order.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        struct Bytes<T>(Vec<T>);
        impl<T: Element> AsRef<[u8]> for Bytes<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        let layout = dense::<T>(elements.len(), shape)?;
        Self::from_bytes(Bytes(elements), layout)
    }

    /// An array within `elements`, used where it lies. It starts at the element `offset`, and
    /// `strides` count elements and may be zero or negative.
    pub fn from_strided<T: Element>(
        elements: &'a [T],
        shape: &[usize],
        strides: &[isize],
        offset: usize,
    ) -> Result<Self> {
        let strides =
            strides.iter().map(|stride| stride.saturating_mul(size_of::<T>() as isize)).collect();
        let layout = Layout {
            dtype: T::DTYPE,
            shape: shape.into(),
            strides,
            offset: offset.saturating_mul(size_of::<T>()),
        };
        Self::from_bytes(bytemuck::cast_slice(elements), layout)
    }

    /// An array that is never stored. `fill(start, shape, elements)` computes the box that begins
    /// at `start`, in row-major order; it may be called from several threads, and more than once
    /// for an element. No box crosses the edge of one of the `chunks`, if they are given.
    pub fn from_function<T, F>(shape: &[usize], chunks: Option<&[usize]>, fill: F) -> Result<Self>
    where
        T: Element,
        F: Fn(&[usize], &[usize], &mut [T]) -> Result<()> + Send + Sync + 'a,
    {
        let info = Self::function_info(T::DTYPE, shape, chunks)?;
        Ok(Self::from_source(Function { info, fill, element: PhantomData }))
    }

    /// What is known of an array that a function computes, a chunk at a time.
    #[doc(hidden)]
    pub fn function_info(
        dtype: DType,
        shape: &[usize],
        chunks: Option<&[usize]>,
    ) -> Result<ArrayInfo> {
        checked_bytes(dtype, shape)?;
        if let Some(chunks) =
            chunks.filter(|chunks| chunks.len() != shape.len() || chunks.contains(&0))
        {
            let (chunks, shape) = (format_shape(chunks), format_shape(shape));
            return Err(Error::request(format!(
                "chunks {chunks} do not suit the shape {shape}; give one positive number for each axis"
            )));
        }
        let chunks = chunks.map(|chunks| {
            chunks.iter().zip(shape).map(|(&chunk, &extent)| chunk.min(extent.max(1))).collect()
        });
        let info = ArrayInfo { chunks, ..ArrayInfo::new(dtype, shape, Medium::Plain) };
        let largest =
            info.chunks.as_ref().unwrap_or(&info.shape).iter().product::<usize>() * dtype.size();
        let workspace_bytes =
            if info.chunks.is_some() { largest } else { largest.min(MAX_BOX_BYTES) };
        Ok(ArrayInfo {
            workspace_bytes,
            medium: if info.chunks.is_some() { Medium::Coded } else { Medium::Plain },
            ..info
        })
    }

    /// The boxes in which `region` is asked of a function that [`Self::function_info`] describes.
    #[doc(hidden)]
    pub fn function_boxes(
        info: &ArrayInfo,
        region: &Region,
    ) -> impl Iterator<Item = Region> + use<> {
        region.pieces_or_slabs(info.chunks.as_deref(), MAX_BOX_BYTES / info.dtype.size())
    }

    #[doc(hidden)]
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'a, layout: Layout) -> Result<Self> {
        checked_bytes(layout.dtype, &layout.shape)?;
        Ok(Self::from_source(Memory::new(bytes, layout)?))
    }

    #[doc(hidden)]
    pub fn from_source(source: impl Source + 'a) -> Self {
        Self::stored(Box::new(source), None)
    }

    pub(super) fn stored(source: Box<dyn Source + 'a>, file: Option<Box<InFile>>) -> Self {
        let mut node = Node::source(source.info());
        // Codes that were made from narrow floats count as such, but are decoded to `f32`.
        node.dtype = source.quantized().map_or(node.dtype, |coded| coded.descriptor().dtype);
        Self(Arc::new(Inner {
            node,
            arguments: Vec::new(),
            reads_files: file.is_some(),
            stored: Some(Stored { source, file }),
        }))
    }

    pub(crate) fn constant(value: Scalar, dtype: DType) -> Self {
        Self::new(Node::constant(value, dtype), Vec::new())
    }
}

/// The largest box that a function without chunks is asked for.
const MAX_BOX_BYTES: usize = 512 << 10;

/// The row-major layout of `len` elements as `shape`.
pub(crate) fn dense<T: Element>(len: usize, shape: &[usize]) -> Result<Layout> {
    let needed = checked_bytes(T::DTYPE, shape)? / size_of::<T>();
    if needed != len {
        return Err(Error::request(format!(
            "shape {} has {needed} elements, but {len} were given",
            format_shape(shape)
        )));
    }
    Ok(Layout::row_major(T::DTYPE, shape))
}

struct Function<T, F> {
    info: ArrayInfo,
    fill: F,
    element: PhantomData<T>,
}

impl<T: Element, F: Fn(&[usize], &[usize], &mut [T]) -> Result<()> + Send + Sync> Source
    for Function<T, F>
{
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    /// The workspace is not known to be aligned, so the elements stand in for it in the budget.
    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let mut elements = Vec::new();
        for part in Tensor::function_boxes(&self.info, region) {
            elements.resize(part.len(), T::zeroed());
            (self.fill)(&part.start, &part.shape, &mut elements)?;
            let layout = Layout::row_major(T::DTYPE, &part.shape);
            into.slice(&part.relative_to(region))
                .copy_from(&View { bytes: bytemuck::cast_slice(&elements), layout });
        }
        Ok((region.len() * size_of::<T>()) as u64)
    }
}
