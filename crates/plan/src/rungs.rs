//! Which arithmetic each step is to use.

use einstream_tensor::{DType, Precision};

/// A product whose shortest side is under this is bound by memory, and gains nothing from a rung.
const MIN_SIDE: f64 = 96.0;

/// The rungs of a job's steps. By default each computes in its result's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rungs {
    /// Whether all floats are held and computed in double precision, but where a product has a rung.
    pub is_wide: bool,
    /// Whether the result is checked against the operands as they are stored. A conversion to a narrow
    /// float then goes only as far as the type that work is done in.
    pub has_tolerance: bool,
    /// The rung of products.
    pub products: Option<Precision>,
    /// The multiply-adds that a product needs to use it; `None` if even those that gain nothing do.
    min_points: Option<u64>,
}

impl Rungs {
    /// Everything in double precision.
    pub const WIDE: Self =
        Self { is_wide: true, has_tolerance: false, products: None, min_points: None };

    /// Every product in `precision`.
    pub fn forced(precision: Precision) -> Self {
        if precision == Precision::F64 {
            Self::WIDE
        } else {
            Self { products: Some(precision), ..Self::default() }
        }
    }

    /// `precision` for the products of at least `min_points` multiply-adds that it speeds up.
    pub fn where_it_pays(precision: Precision, min_points: f64) -> Self {
        Self { min_points: Some(min_points as u64), ..Self::forced(precision) }
    }

    /// The type that work on `dtype` is done in.
    pub(crate) fn arithmetic(self, dtype: DType) -> DType {
        if self.is_wide && !dtype.is_exact() {
            DType::promote([dtype, DType::F64])
        } else {
            dtype.arithmetic()
        }
    }

    /// The rung of a product into `dtype` with these batches, rows, columns and depth, if it is not the type's own.
    pub(crate) fn of_product(self, dtype: DType, sides: [f64; 4]) -> Option<Precision> {
        let is_lower = |precision: &Precision| match dtype.real() {
            DType::F64 => *precision != Precision::F64,
            DType::F32 => !matches!(precision, Precision::F64 | Precision::F32),
            _ => false,
        };
        let pays = |least: u64| {
            sides[1..].iter().all(|&side| side >= MIN_SIDE)
                && sides.iter().product::<f64>() >= least as f64
        };
        self.products.filter(is_lower).filter(|_| self.min_points.is_none_or(pays))
    }
}
