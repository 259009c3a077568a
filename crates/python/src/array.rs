//! numpy arrays as bytes, with no copy.
//!
//! As with numpy's own functions, a program must not write to an array from one thread while another
//! thread computes on it.
#![allow(unsafe_code, reason = "numpy's memory is reached through pointers")]

use einstream_engine::Tensor;
use einstream_tensor::{DType, Error, Layout, Order, View, ViewMut};
use numpy::{PyArrayDescrMethods, PyArrayDyn, PyUntypedArray, PyUntypedArrayMethods};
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

fn first_element(array: &Bound<'_, PyUntypedArray>) -> *mut u8 {
    // SAFETY: the object is a numpy array.
    unsafe { (*array.as_array_ptr()).fields.data.cast() }
}

/// The array where it lies, as elements of `dtype`; if they have that size.
pub fn view<'a>(array: &'a Bound<'_, PyUntypedArray>, dtype: DType) -> Option<View<'a>> {
    let mut layout =
        Layout { dtype, shape: array.shape().into(), strides: array.strides().into(), offset: 0 };
    let reach = layout.reach().filter(|_| array.dtype().itemsize() == dtype.size())?;
    layout.offset = reach.start.unsigned_abs();
    if reach.is_empty() {
        return Some(View { bytes: &[], layout });
    }
    // SAFETY: the span lies in the array's buffer, which numpy neither frees nor moves while the array is
    // referred to.
    let bytes = unsafe {
        std::slice::from_raw_parts(first_element(array).offset(reach.start), reach.len())
    };
    Some(View { bytes, layout })
}

impl Borrowed {
    /// The array's bytes, and their layout as elements of `dtype`.
    pub fn new(
        array: &Bound<'_, PyUntypedArray>,
        dtype: DType,
    ) -> einstream_tensor::Result<(Self, Layout)> {
        let View { bytes, layout } = view(array, dtype)
            .ok_or_else(|| Error::request(format!("the array does not hold {dtype}")))?;
        let start = first_element(array).wrapping_sub(layout.offset);
        let start = if bytes.is_empty() { std::ptr::dangling_mut() } else { start };
        Ok((Self { _array: array.clone().unbind(), start, len: bytes.len() }, layout))
    }

    /// All its bytes, of an array that is new.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `as_ref`. Nothing else has seen the array yet.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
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

/// A new array of floats, real or complex, whose elements hold anything; and its bytes.
pub fn new_floats<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    order: Order,
) -> crate::error::Result<(Bound<'py, PyAny>, Borrowed)> {
    /// From this size on, the time that it takes to start a result on a cache line is repaid.
    const MIN_ALIGNED_BYTES: usize = 1 << 18;
    /// Every version of numpy allows so many axes. With more, the quick way could panic.
    const MAX_SURE_RANK: usize = 32;
    let len = shape.iter().product::<usize>() * dtype.size();
    if len >= MIN_ALIGNED_BYTES || shape.len() > MAX_SURE_RANK {
        return crate::job::allocate(py, &Layout::dense(dtype, shape, &order.axes(shape.len())));
    }
    let is_column_major = order == Order::ColumnMajor;
    // SAFETY: any bits are a float, and the caller writes them all before Python sees the array.
    let array = unsafe {
        match dtype {
            DType::F32 => PyArrayDyn::<f32>::new(py, shape, is_column_major).into_any(),
            DType::F64 => PyArrayDyn::<f64>::new(py, shape, is_column_major).into_any(),
            DType::C64 => {
                PyArrayDyn::<numpy::Complex32>::new(py, shape, is_column_major).into_any()
            }
            DType::C128 => {
                PyArrayDyn::<numpy::Complex64>::new(py, shape, is_column_major).into_any()
            }
            _ => unreachable!("{dtype} is no float that direct work has"),
        }
    };
    // SAFETY: it is an array.
    let untyped = unsafe { array.cast_unchecked::<PyUntypedArray>() };
    let borrowed =
        Borrowed { _array: untyped.clone().unbind(), start: first_element(untyped), len };
    Ok((array, borrowed))
}
