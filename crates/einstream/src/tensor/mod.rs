//! Lazy tensors: making them, and looking at them.

mod functions;
mod operations;
mod reductions;

use std::fmt;

use einstream_engine as engine;
use einstream_engine::array::function::Function;
use einstream_engine::tensor::dense_layout;
use einstream_tensor::{Layout, checked_bytes};

use crate::{DType, Einsum, Element, Error, ErrorKind, Location, Result};

/// An array in a file or in memory, or one that is still to be computed from such.
///
/// Operations check shapes and types at once, but compute nothing. [`Einsum::from`] takes a tensor
/// on to a plan, in which its element-wise work and reductions are fused. Cloning is cheap. The
/// lifetime is that of any memory that the tensor borrows.
///
/// A job reads one version of each array in a file: the present one, or the one that was opened if its
/// file has since been replaced by a rename. It fails if the array changes while it runs.
///
/// ```
/// use einstream::Tensor;
///
/// let a = Tensor::from_slice(&[1.0, -2.0, 3.0, -4.5], &[2, 2])?;
/// let weights = Tensor::from_slice(&[2.0, 0.5], &[2])?;
/// let total = (&a.matmul(&a)?.abs() * &weights)?.sum(&[0, 1])?;
/// assert_eq!(total.to_vec::<f64>()?, [41.625]);
/// # Ok::<(), einstream::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor<'a>(pub(crate) engine::Tensor<'a>);

impl<'a> Tensor<'a> {
    /// The array at `location`. Reads none of its data.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        engine::Tensor::open(&location.into()).map(Self)
    }

    /// The same, with netCDF's and Zarr's `scale_factor`, `add_offset` and `_FillValue` left unapplied, and a
    /// quantized tensor as its stored bytes.
    pub fn open_raw(location: impl Into<Location>) -> Result<Self> {
        Ok(Self(engine::Array::open(&location.into(), true)?.into()))
    }

    /// The arrays that `pattern` matches, such as `sst_*.nc:/sst`, in natural order and end to end along `axis`.
    /// Only a few of their files are open at any time.
    pub fn open_many(pattern: impl Into<Location>, axis: usize) -> Result<Self> {
        engine::Tensor::open_many(&[pattern.into()], axis.try_into().unwrap_or(isize::MAX), false)
            .map(Self)
    }

    /// `elements` in row-major order, used where they lie.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        let layout = dense_layout::<T>(elements.len(), shape)?;
        engine::Tensor::from_bytes(bytemuck::cast_slice(elements), layout).map(Self)
    }

    /// `elements` in row-major order.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        engine::Tensor::from_vec(elements, shape).map(Self)
    }

    /// An array within `elements`, used where it lies. It starts at the element `offset`, and
    /// `strides` count elements and may be zero or negative.
    pub fn from_strided<T: Element>(
        elements: &'a [T],
        shape: &[usize],
        strides: &[isize],
        offset: usize,
    ) -> Result<Self> {
        let in_bytes = |stride: &isize| stride.saturating_mul(size_of::<T>() as isize);
        let layout = Layout {
            dtype: T::DTYPE,
            shape: shape.into(),
            strides: strides.iter().map(in_bytes).collect(),
            offset: offset.saturating_mul(size_of::<T>()),
        };
        engine::Tensor::from_bytes(bytemuck::cast_slice(elements), layout).map(Self)
    }

    /// An array that is never stored. `fill(start, shape, elements)` computes the box that begins
    /// at `start`, in row-major order; it may be called from several threads, and more than once
    /// for an element. No box crosses the edge of one of the `chunks`, if they are given.
    pub fn from_function<T, F>(shape: &[usize], chunks: Option<&[usize]>, fill: F) -> Result<Self>
    where
        T: Element,
        F: Fn(&[usize], &[usize], &mut [T]) -> Result<()> + Send + Sync + 'a,
    {
        Ok(Self(engine::Tensor::from_source(Function::new(shape, chunks, fill)?)))
    }

    /// How it is quantized, if it is a quantized tensor in a file or in memory.
    pub fn quantization(&self) -> Option<crate::Quantization> {
        engine::quantize::codes::quantization_of(&self.0)
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The shape of the chunks in which it is stored, if it is stored in chunks.
    pub fn chunks(&self) -> Option<&[usize]> {
        self.0.chunks()
    }

    /// Where it is stored, if it is an array in a file.
    pub fn location(&self) -> Option<&Location> {
        self.0.location()
    }

    /// The elements as they lie in memory, if they are there, of type `T`, and without gaps in
    /// row-major or column-major order.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        self.0.as_slice()
    }

    /// Computes or reads all the elements, converted to `T`, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let len = checked_bytes(T::DTYPE, self.shape())? / size_of::<T>();
        let mut elements = Vec::new();
        if elements.try_reserve_exact(len).is_err() {
            let refusal = format!("{len} elements do not fit in memory; take a slice");
            return Err(Error::new(ErrorKind::Memory, refusal));
        }
        elements.resize(len, T::zeroed());
        Einsum::from(self).write_into(&mut elements)?;
        Ok(elements)
    }
}

impl<'a> From<&Tensor<'a>> for Tensor<'a> {
    fn from(tensor: &Tensor<'a>) -> Self {
        tensor.clone()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
