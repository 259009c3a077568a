//! Lists, ranges and numbers as several target languages spell them.

use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Scalar, Stride};

/// The items, with commas between.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Forward strides as `start:end:step`, which Python and MLIR spell alike.
pub fn ranges(strides: &[Stride]) -> String {
    list(strides.iter().map(|stride| {
        let end = stride.at(stride.len - 1) + 1;
        format!("{}:{end}:{}", stride.start, stride.step)
    }))
}

/// A number of type `dtype` as Python reads it.
pub fn python_number(value: Scalar, dtype: DType) -> String {
    let real = |x: f64| if x.is_finite() { format!("{x:?}") } else { format!("float(\"{x}\")") };
    let Complex64 { re, im } = Complex64::from_scalar(value);
    if dtype.is_exact() {
        i64::from_scalar(value).to_string()
    } else if dtype.is_complex() {
        format!("complex({}, {})", real(re), real(im))
    } else {
        real(re)
    }
}
