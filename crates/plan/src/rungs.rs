//! Which arithmetic each step is to use.

use einstream_tensor::{DType, Precision};

/// A product whose shortest side is under this is bound by memory, and gains nothing from a rung.
const MIN_SIDE: f64 = 96.0;

/// The rungs of a job's steps. By default each computes in its result's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rungs {
    /// Whether all floats are held and computed in double precision, but where a product has a rung.
    pub is_wide: bool,
    /// The rung of products.
    pub products: Option<Precision>,
    /// Whether products that gain nothing from it use it too.
    pub is_forced: bool,
}

impl Rungs {
    /// Every product in `precision`.
    pub fn forced(precision: Precision) -> Self {
        Self { is_wide: precision == Precision::F64, products: Some(precision), is_forced: true }
    }

    /// The type that work on `dtype` is done in.
    pub(crate) fn arithmetic(self, dtype: DType) -> DType {
        if self.is_wide && !dtype.is_exact() {
            DType::promote([dtype, DType::F64])
        } else {
            dtype.arithmetic()
        }
    }

    /// The rung of a product into `dtype` with these rows, columns and depth, if it is not the type's own.
    pub(crate) fn of_product(self, dtype: DType, sides: [f64; 3]) -> Option<Precision> {
        let is_lower = |precision: &Precision| match dtype.real() {
            DType::F64 => *precision != Precision::F64,
            DType::F32 => !matches!(precision, Precision::F64 | Precision::F32),
            _ => false,
        };
        self.products
            .filter(is_lower)
            .filter(|_| self.is_forced || sides.iter().all(|&side| side >= MIN_SIDE))
    }
}
