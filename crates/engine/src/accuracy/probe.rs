//! Random probes.
//!
//! For a matrix `e` and a Gaussian vector `x`, the square of the norm of `e @ x` is on average that of
//! `e`. So a result times a few such vectors is compared with the expression times the same vectors,
//! which the planner contracts with the operands first, at a fraction of the job's cost.

use einstream_plan::rewrite;
use einstream_tensor::{Allocation, ArrayInfo, DType, Dims, Layout, Medium, Result, checked_bytes};

use super::runs::Runs;
use crate::array::Array;
use crate::computation::Computation;

/// The number of vectors.
pub const VECTORS: usize = 32;

/// With that many, the error is over this many times what they show with a chance of at most 9e-11.
pub const MARGIN: f64 = 3.0;

/// A probe with fewer vectors, which shows less for less work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Glance {
    pub vectors: usize,
    /// What [`MARGIN`] is to a whole probe. It has no larger a chance of being passed.
    pub margin: f64,
}

impl Glance {
    /// The quickest first.
    const ALL: [Self; 3] = [
        Self { vectors: 8, margin: 25.0 },
        Self { vectors: 12, margin: 9.7 },
        Self { vectors: 16, margin: 6.3 },
    ];

    /// A whole probe.
    pub const WHOLE: Self = Self { vectors: VECTORS, margin: MARGIN };

    /// Those with so many vectors on each of two sides. Either side may hide the margin's square root, with half
    /// the chance.
    const TWO_SIDED: [Self; 4] = [
        Self { vectors: 16, margin: 41.0 },
        Self { vectors: 32, margin: 9.5 },
        Self { vectors: 48, margin: 5.6 },
        Self { vectors: 64, margin: 4.2 },
    ];

    /// All those with one side, a whole probe too.
    pub fn quickest_first() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().chain([Self::WHOLE])
    }

    /// The quickest that would pass a result whose error is `headroom` times under what is allowed.
    pub fn for_headroom(headroom: f64) -> Option<Self> {
        Self::ALL.into_iter().find(|glance| glance.would_pass(headroom))
    }

    /// The same among those with two sides.
    pub fn two_sided_for_headroom(headroom: f64) -> Option<Self> {
        Self::TWO_SIDED.into_iter().find(|glance| glance.would_pass(headroom))
    }

    fn would_pass(self, headroom: f64) -> bool {
        /// A glance may well show this many times the error that is expected.
        const SCATTER: f64 = 1.5;
        SCATTER * self.margin <= headroom
    }
}

/// What a glance has shown of the result's error.
#[derive(Clone, Copy)]
pub struct Sighting {
    /// The likely error, in the Frobenius norm.
    pub error: f64,
    /// The real one is all but certain not to be over this many times that.
    pub margin: f64,
}

/// What the vectors take for each point of the axes that they go on.
pub const BYTES_PER_POINT: usize = VECTORS * size_of::<f64>();

/// Added to every seed, so that the vectors are not those of a user's own small seeds. It spells "prob".
const SEED_OFFSET: u64 = 0x7072_6f62;

/// The least size that errors are measured in, since they are divided by it.
const LEAST_UNIT: f64 = 1e-300;

/// Gaussian vectors over some axes of a result.
pub struct Probe<'a> {
    axes: &'a [usize],
    /// Its axes are those, and then one that runs over the vectors.
    vectors: Array<'static>,
}

/// What a probe shows of a result's error.
pub struct Residual {
    /// The likely error, in the Frobenius norm.
    pub error: f64,
    /// By index of the axis that was kept: the square of the error there, in the unit that was given.
    /// It is empty if no axis was kept.
    pub squares: Vec<f64>,
}

/// The shape of `count` vectors for `axes` of a result of `shape`.
fn vectors_shape(shape: &[usize], axes: &[usize], count: usize) -> Dims<usize> {
    axes.iter().map(|&axis| shape[axis]).chain([count]).collect()
}

/// Fills `pairs` with independent draws from the standard normal distribution, by Marsaglia's polar method.
fn fill_with_gaussians(pairs: &mut [[f64; 2]], rng: &mut fastrand::Rng) {
    // First points in the unit circle: one that lies outside is overwritten by the next. In a single loop,
    // each rejection would be a mispredicted branch that waits for a logarithm.
    let mut filled = 0;
    while filled < pairs.len() {
        let x = 2.0 * rng.f64() - 1.0;
        let y = 2.0 * rng.f64() - 1.0;
        pairs[filled] = [x, y];
        filled += usize::from((f64::MIN_POSITIVE..1.0).contains(&(x * x + y * y)));
    }
    for [x, y] in pairs {
        let square = *x * *x + *y * *y;
        let gain = (-2.0 * square.ln() / square).sqrt();
        *x *= gain;
        *y *= gain;
    }
}

impl<'a> Probe<'a> {
    /// The vectors that `seed` gives, for `axes` of a result of `shape`.
    pub fn new(shape: &[usize], axes: &'a [usize], seed: u32) -> Result<Self> {
        Self::of_vectors(VECTORS, shape, axes, seed)
    }

    /// The same with `count` vectors, which must be even.
    pub fn of_vectors(count: usize, shape: &[usize], axes: &'a [usize], seed: u32) -> Result<Self> {
        let shape = vectors_shape(shape, axes, count);
        let mut bytes = Allocation::new(checked_bytes(DType::F64, &shape)?)?;
        let mut rng = fastrand::Rng::with_seed(SEED_OFFSET + u64::from(seed));
        fill_with_gaussians(bytemuck::cast_slice_mut(&mut bytes), &mut rng);
        Ok(Self { axes, vectors: Array::from_bytes(bytes, Layout::row_major(DType::F64, &shape))? })
    }

    /// A probe of the same shape that has no values, for planning.
    pub fn stand_in(count: usize, shape: &[usize], axes: &'a [usize]) -> Self {
        let layout = Layout::row_major(DType::F64, &vectors_shape(shape, axes, count));
        Self { axes, vectors: Array::stand_in(&ArrayInfo::strided(layout, Medium::Memory)) }
    }

    pub fn vectors(&self) -> &Array<'static> {
        &self.vectors
    }

    /// The memory that the vectors take.
    pub fn bytes(&self) -> usize {
        size_of::<f64>() * self.vectors.info().shape.iter().product::<usize>()
    }

    /// What the probe shows of the error of `stored`, in multiples of `unit`: its norm at each index of
    /// the axis `kept`, or else in all.
    pub fn errors<'c>(
        &self,
        exact: &Computation<'c>,
        stored: &Computation<'c>,
        unit: f64,
        kept: Option<usize>,
    ) -> Result<Computation<'c>> {
        let gain = 1.0 / unit / self.count().sqrt();
        let rewritten = self.rewrite().errors(&exact.graph, &stored.graph, gain, kept)?;
        let mut offered = [&exact.arrays[..], &stored.arrays].concat();
        offered.push(self.vectors.clone());
        Ok(Computation::rewritten(rewritten, &offered))
    }

    /// Measures the error of `stored`. With a `unit` near its norm, the errors' squares neither
    /// overflow nor vanish. The norms of the job's `operands` are [noted](Runs::values_measuring) on the way.
    pub fn residual(
        &self,
        runs: &mut Runs<'_, '_>,
        exact: &Computation<'_>,
        stored: &Computation<'_>,
        unit: f64,
        kept: Option<usize>,
        operands: &[Array<'_>],
    ) -> Result<Residual> {
        let unit = unit.max(LEAST_UNIT);
        let errors = self.errors(exact, stored, unit, kept)?;
        let mut squares =
            runs.holding(self.bytes(), |runs| runs.values_measuring(&errors, operands))?;
        for error in &mut squares {
            *error *= *error;
        }
        let error = unit * squares.iter().sum::<f64>().sqrt();
        Ok(Residual { error, squares: if kept.is_some() { squares } else { Vec::new() } })
    }

    /// The likely norm of `x`, which has the result's shape.
    pub fn norm(&self, runs: &mut Runs<'_, '_>, x: &Computation<'_>) -> Result<f64> {
        let product = self.product(x)?;
        let norm = runs.holding(self.bytes(), |runs| runs.norm(&product))?;
        Ok(norm / self.count().sqrt())
    }

    /// `x`, which has the result's shape, times the vectors.
    pub fn product<'c>(&self, x: &Computation<'c>) -> Result<Computation<'c>> {
        let mut offered = x.arrays.clone();
        offered.push(self.vectors.clone());
        Ok(Computation::rewritten(self.rewrite().product(&x.graph)?, &offered))
    }

    /// The same, times the vectors of `other` too.
    pub fn two_sided_product<'c>(
        &self,
        other: &Self,
        x: &Computation<'c>,
    ) -> Result<Computation<'c>> {
        let mut offered = x.arrays.clone();
        offered.extend([self.vectors.clone(), other.vectors.clone()]);
        let product =
            rewrite::Probe::two_sided_product([self.rewrite(), other.rewrite()], &x.graph)?;
        Ok(Computation::rewritten(product, &offered))
    }

    /// The number of vectors.
    pub fn count(&self) -> f64 {
        self.vectors.info().shape[self.axes.len()] as f64
    }

    fn rewrite(&self) -> rewrite::Probe<'_> {
        rewrite::Probe { axes: self.axes, vectors: self.vectors.info() }
    }
}

#[test]
fn each_margin_is_passed_with_a_chance_under_1e_10() {
    let chance_of = |vectors: usize, margin: f64| -> f64 {
        // The chance that χ² of 2k degrees is under 2x is that of k or more events of a Poisson process.
        let x = vectors as f64 / margin.powi(2) / 2.0;
        let poisson =
            |events: usize| (1..=events).fold((-x).exp(), |chance, n| chance * x / n as f64);
        (vectors / 2..200).map(poisson).sum()
    };
    for Glance { vectors, margin } in Glance::quickest_first() {
        let chance = chance_of(vectors, margin);
        assert!((5e-11..1e-10).contains(&chance), "{chance} with {vectors} vectors");
    }
    for Glance { vectors, margin } in Glance::TWO_SIDED {
        let chance = 2.0 * chance_of(vectors, margin.sqrt());
        assert!((5e-11..1e-10).contains(&chance), "{chance} with {vectors} vectors a side");
    }
}
