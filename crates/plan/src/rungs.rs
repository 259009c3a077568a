//! Which arithmetic a job asks of its steps.
//!
//! A *rung* is a precision on the ladder that runs from `f64` down to `int4`. Only products use a
//! rung, and only as they pack their factors: all arrays stay in their own types.

use einstream_tensor::{Arithmetic, DType, Precision};

use crate::machine::Machine;

/// A product whose shortest side is under this is bound by memory, and gains nothing from a rung.
const MIN_SIDE: f64 = 96.0;

/// Summing the parts of a product is bound by memory. Strassen's method pays only for parts whose side is
/// this many times the flops that the machine does while memory moves a byte: 2048 on two cores with AVX2.
const FAST_SIDE_PER_BALANCE: f64 = 750.0;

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
    /// Whether products in double precision may use fewer multiplications, and the least side that
    /// Strassen's method then leaves.
    fast_min_side: Option<u16>,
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
    pub const WIDE: Self = Self {
        is_wide: true,
        has_tolerance: false,
        products: None,
        fast_min_side: None,
        min_points: None,
    };

    /// Those of what a result is checked against.
    pub(crate) const REFERENCE: Self = Self { has_tolerance: true, ..Self::WIDE };

    /// Double precision, with fewer multiplications in the products that are large enough on `machine`.
    pub fn fast(machine: &Machine) -> Self {
        let flops_per_second = machine.flops_per_second as f64 * machine.threads as f64;
        let min_side = FAST_SIDE_PER_BALANCE * flops_per_second / machine.memory_bandwidth();
        Self { fast_min_side: Some(min_side as u16), ..Self::WIDE }
    }

    /// Whether products may use fewer multiplications.
    pub fn is_fast(self) -> bool {
        self.fast_min_side.is_some()
    }

    /// The workspace that helps beyond a plain product's: room for the result of one of Strassen's terms.
    pub fn extra_workspace_bytes(self) -> usize {
        let side = usize::from(self.fast_min_side.unwrap_or(0));
        // The side of a part is up to twice the least, but a larger result is done in boxes at little cost.
        (side * side).saturating_mul(3 * size_of::<f64>() / 2)
    }

    /// The same arithmetic in every product, even one that gains nothing from it. That is how a small
    /// box of a result shows the error of the whole.
    pub fn on_every_product(self) -> Self {
        let fast_min_side = self.fast_min_side.map(|_| 2);
        Self { min_points: None, fast_min_side, ..self }
    }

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

    /// The arithmetic with fewer multiplications, if a product that is summed in `dtype` is to use it.
    pub(crate) fn fast_arithmetic(self, dtype: DType, size: ProductSize) -> Option<Arithmetic> {
        let min_side = self.fast_min_side.filter(|_| dtype.real() == DType::F64)?;
        // A complex product gains from 3M at half the least side. A real one needs two halvings: one alone
        // gained under 8%.
        let needed = f64::from(min_side) * if dtype.is_complex() { 0.5 } else { 4.0 };
        (size.shortest_side() >= needed).then_some(Arithmetic::Fast { min_side })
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
