//! Which arithmetic a job asks of its steps.
//!
//! A *rung* is a precision on the ladder that runs from `f64` down to `int4`. Only products use a
//! rung, and only as they pack their factors: all arrays stay in their own types.

use einstream_tensor::{Arithmetic, DType, Precision};

use crate::machine::Machine;

/// A product whose shortest side is under this is bound by memory, and gains nothing from a rung.
const MIN_SIDE: f64 = 96.0;

/// Summing the parts of a product is bound by memory. Strassen's method pays only for parts whose side is
/// this many times the flops that the machine does while memory moves a byte: 2000 on two cores with AVX2.
const FAST_SIDE_PER_BALANCE: f64 = 750.0;

/// The least sides at which products use fewer multiplications.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct FastSides {
    /// That of the parts which Strassen's method leaves.
    parts: u16,
    /// That of a complex product, for 3M.
    complex: u16,
}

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
    /// Whether products in double precision may use fewer multiplications, and which.
    fast_sides: Option<FastSides>,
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
        fast_sides: None,
        min_points: None,
    };

    /// Those of what a result is checked against.
    pub(crate) const REFERENCE: Self = Self { has_tolerance: true, ..Self::WIDE };

    /// Double precision, with fewer multiplications in the products that are large enough on `machine`.
    pub fn fast(machine: &Machine) -> Self {
        let flops_per_second = machine.flops_per_second as f64 * machine.threads as f64;
        let side = FAST_SIDE_PER_BALANCE * flops_per_second / machine.memory_bandwidth();
        let bandwidth_gain = if machine.has_fast_streams { 2.0 } else { 1.0 };
        // 3M pays from half that side. It mostly works in cache, and so gains nothing from more bandwidth.
        let sides =
            FastSides { parts: (side / bandwidth_gain) as u16, complex: (side / 2.0) as u16 };
        Self { fast_sides: Some(sides), ..Self::WIDE }
    }

    /// Whether products may use fewer multiplications.
    pub fn is_fast(self) -> bool {
        self.fast_sides.is_some()
    }

    /// The workspace that helps beyond a plain product's: room for the result of one of Strassen's terms.
    pub fn extra_workspace_bytes(self) -> usize {
        let side = self.fast_sides.map_or(0, |sides| usize::from(sides.parts));
        // The side of a part is up to twice the least, but a larger result is done in boxes at little cost.
        (side * side).saturating_mul(3 * size_of::<f64>() / 2)
    }

    /// The same arithmetic in every product, even one that gains nothing from it. That is how a small
    /// box of a result shows the error of the whole.
    pub fn on_every_product(self) -> Self {
        let fast_sides = self.fast_sides.map(|_| FastSides { parts: 2, complex: 1 });
        Self { min_points: None, fast_sides, ..self }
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
        let sides = self.fast_sides.filter(|_| dtype.real() == DType::F64)?;
        // A real product needs two halvings: one alone gained under 8%.
        let needed = if dtype.is_complex() {
            f64::from(sides.complex)
        } else {
            4.0 * f64::from(sides.parts)
        };
        (size.shortest_side() >= needed).then_some(Arithmetic::Fast { min_side: sides.parts })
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

#[test]
fn more_bandwidth_lets_smaller_real_products_use_fewer_multiplications() {
    let is_fast = |has_fast_streams, dtype, side| {
        let machine =
            Machine { flops_per_second: 64_000_000_000, has_fast_streams, ..Machine::typical(2) };
        let size = ProductSize { batches: 1.0, rows: side, columns: side, depth: side };
        Rungs::fast(&machine).fast_arithmetic(dtype, size).is_some()
    };
    assert!(is_fast(false, DType::F64, 16384.0) && !is_fast(false, DType::F64, 8192.0));
    assert!(is_fast(true, DType::F64, 8192.0) && !is_fast(true, DType::F64, 7000.0));
    for has_fast_streams in [false, true] {
        assert!(is_fast(has_fast_streams, DType::C128, 2048.0));
        assert!(!is_fast(has_fast_streams, DType::C128, 1500.0));
    }
}
