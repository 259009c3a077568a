//! Which arithmetic a job asks of its steps.
//!
//! A *rung* is a precision on the ladder that runs from `f64` down to `int4`. Only products use a
//! rung, and only as they pack their factors: all arrays stay in their own types.

use einstream_tensor::{Arithmetic, DType, Precision};

/// A product whose shortest side is under this is bound by memory, and gains nothing from a rung.
const MIN_SIDE: f64 = 96.0;

/// The rungs of a job's steps. By default each computes in its result's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rungs {
    /// Whether all floats are held and computed in double precision, except where a product has a
    /// rung.
    pub is_wide: bool,
    /// Whether the result is checked against the operands as they are stored. A conversion to a
    /// narrow float then goes only as far as the type that work is done in.
    pub has_tolerance: bool,
    /// The rung of products.
    pub products: Option<Precision>,
    /// The multiply-adds that a product needs to use that rung. With `None` every product uses it,
    /// even one that gains nothing.
    min_points: Option<u64>,
}

/// The number of indices that a product has in each role.
#[derive(Clone, Copy)]
pub(crate) struct ProductSize {
    pub batches: f64,
    pub rows: f64,
    pub columns: f64,
    pub depth: f64,
}

impl ProductSize {
    fn multiply_adds(self) -> f64 {
        self.batches * self.rows * self.columns * self.depth
    }

    fn shortest_side(self) -> f64 {
        self.rows.min(self.columns).min(self.depth)
    }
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

    /// The rung of a product that is summed in `dtype`, or `None` if it is not to round its factors.
    pub(crate) fn of_product(self, dtype: DType, size: ProductSize) -> Option<Precision> {
        if let Some(min_points) = self.min_points {
            let pays =
                size.shortest_side() >= MIN_SIDE && size.multiply_adds() >= min_points as f64;
            if !pays {
                return None;
            }
        }
        Arithmetic::choose(dtype, self.products, false).rung()
    }
}
