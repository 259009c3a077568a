//! numpy arrays as bytes, with no copy.
//!
//! As with numpy's own functions, a program must not write to an array from one thread while another
//! thread computes on it.
#![allow(unsafe_code, reason = "numpy's memory is reached through pointers")]

use einstream_engine::Tensor;
use einstream_tensor::{DType, Error, Layout, ViewMut};
use numpy::{
    PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

/// The bytes that an array's elements span, and the array, which keeps them alive.
pub struct Borrowed {
    _array: Py<PyUntypedArray>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the pointer is only a view of the array's memory, which any thread may use.
unsafe impl Send for Borrowed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the span lies in the array's buffer, which numpy neither frees nor moves while
        // the array is referred to.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// Whether it is a `numpy.ndarray`, and not of a subclass.
pub fn is_plain(array: &Bound<'_, PyUntypedArray>) -> bool {
    array.is_exact_instance_of::<PyUntypedArray>()
}

/// The array's type, if it is one of numpy's own that einstream has, in this machine's byte order.
pub fn native_dtype(array: &Bound<'_, PyUntypedArray>) -> Option<DType> {
    /// Types from this number on are other packages'.
    const FIRST_USER_TYPE: i32 = 256;
    let dtype = array.dtype();
    let is_plain = dtype.num() < FIRST_USER_TYPE && dtype.is_native_byteorder() != Some(false);
    DType::from_numpy(dtype.kind().into(), dtype.itemsize()).filter(|_| is_plain)
}

impl Borrowed {
    /// The array's bytes, and their layout as elements of `dtype`.
    pub fn new(
        array: &Bound<'_, PyUntypedArray>,
        dtype: DType,
    ) -> einstream_tensor::Result<(Self, Layout)> {
        let mut layout = Layout {
            dtype,
            shape: array.shape().into(),
            strides: array.strides().into(),
            offset: 0,
        };
        let reach = layout.reach().filter(|_| array.dtype().itemsize() == dtype.size());
        let reach =
            reach.ok_or_else(|| Error::request(format!("the array does not hold {dtype}")))?;
        layout.offset = reach.start.unsigned_abs();
        // SAFETY: the object is a numpy array.
        let first = unsafe { (*array.as_array_ptr()).fields.data.cast::<u8>() };
        let start = if reach.is_empty() {
            std::ptr::dangling_mut()
        } else {
            first.wrapping_offset(reach.start)
        };
        Ok((Self { _array: array.clone().unbind(), start, len: reach.len() }, layout))
    }

    /// The bytes to write to. The array must be writable, and no operand may lie in them.
    pub fn view_mut(&mut self, layout: Layout) -> ViewMut<'_> {
        // SAFETY: as for `as_ref`. The callers pass a new array, or one that they checked.
        ViewMut { bytes: unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }, layout }
    }
}

/// A tensor that uses the array where it lies.
pub fn tensor(
    array: &Bound<'_, PyUntypedArray>,
    dtype: DType,
) -> einstream_tensor::Result<Tensor<'static>> {
    let (bytes, layout) = Borrowed::new(array, dtype)?;
    Tensor::from_bytes(bytes, layout)
}

/// A new row-major array of `float32` whose elements hold anything, with its bytes and their layout.
pub fn new_singles<'py>(
    py: Python<'py>,
    shape: &[usize],
) -> einstream_tensor::Result<(Bound<'py, PyArrayDyn<f32>>, Borrowed, Layout)> {
    // SAFETY: any bits are an `f32`, and the caller writes them all before Python sees the array.
    let array = unsafe { PyArrayDyn::<f32>::new(py, shape, false) };
    let (bytes, layout) = Borrowed::new(array.as_untyped(), DType::F32)?;
    Ok((array, bytes, layout))
}
