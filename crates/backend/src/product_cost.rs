//! How long a back end really takes over a product, to choose among back ends and to share a product
//! among them. The planner never sees this: it has the nominal [`ArithmeticRates`](einstream_plan::ArithmeticRates).
//!
//! The model is `seconds = points × seconds_per_point + elements × seconds_per_element`, where a point is
//! a multiply-add, and the elements are those of both factors and of the result. Two timings give the two
//! unknowns: a cube, which is mostly arithmetic, and a thin product, which is mostly transfer. The outcome
//! is stored, so that runs which depend on it repeat.

use std::time::Instant;

use einstream_tensor::{DType, Layout, Operation, Precision, Scalar, View, ViewMut};
use serde::{Deserialize, Serialize};

use crate::{Backend, MIN_WORKSPACE_BYTES, Resources, Task, cache};

/// What the measurements are stored as in the [`Cache`](crate::Cache).
const CACHE_KIND: &str = "rates";

/// The side of the first cube that is timed. It grows by half until it takes [`MIN_SECONDS`].
const FIRST_SIDE: usize = 64;

/// A product that takes this long is large enough to time.
const MIN_SECONDS: f64 = 0.03;

/// The depth of the thin product.
const THIN_DEPTH: usize = 16;

/// Each product is timed so often, and the best time counts.
const TRIALS: usize = 3;

/// The factors and the sums may each take one part in so many of the workspace. The rest is for packing.
const WORKSPACE_PARTS: usize = 5;

/// The two factors lie in one array, this many elements apart: a matrix times its own transpose would
/// be quicker.
const FACTOR_GAP: usize = 8;

/// At most this share of the cube's time is put down to transfer, however noisy the timings are.
const MAX_TRANSFER_SHARE: f64 = 0.9;

/// Keeps a time from being zero, since others divide by it.
const MIN_SECONDS_PER_POINT: f64 = 1e-18;

/// The arithmetic of a product, as a device sees it.
#[derive(Clone, Copy, PartialEq)]
pub struct ProductKind {
    /// The type of the sums.
    pub dtype: DType,
    /// The rung, if it is not that type's.
    pub rung: Option<Precision>,
}

/// A back end's costs for one kind of product. It is stored as JSON, by the names of its fields.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProductCost {
    /// For a multiply-add.
    seconds_per_point: f64,
    /// For packing and moving an element of a factor or of the result.
    seconds_per_element: f64,
}

impl ProductCost {
    /// The time for so many multiply-adds and elements.
    pub fn seconds(self, points: f64, elements: f64) -> f64 {
        points * self.seconds_per_point + elements * self.seconds_per_element
    }

    /// The stored cost of `backend`. If none is stored, it is measured within `resources`.
    pub fn of(backend: &dyn Backend, kind: ProductKind, resources: Resources<'_>) -> Self {
        let ProductKind { dtype, rung } = kind;
        let name = backend.name();
        let description = &backend.capabilities().description;
        let threads = resources.threads;
        // Workspaces within a factor of four share a measurement.
        let size_class = resources.workspace.len().ilog(4);
        let key = format!("{name} {description} {dtype} {rung:?} {threads} {size_class}");
        if let Some(text) = cache::get(CACHE_KIND, &key)
            && let Ok(stored) = serde_json::from_str(&text)
        {
            return stored;
        }

        let cost = Self::measure(Bench::new(backend, kind, resources));
        log::info!("measured {name} in {dtype}: {:.1} GFLOP/s", 2e-9 / cost.seconds_per_point);
        // A back end that failed meanwhile has had the processor's help, so the times are not its own.
        if backend.availability().is_ok()
            && let Ok(text) = serde_json::to_string(&cost)
        {
            cache::put(CACHE_KIND, &key, &text);
        }
        cost
    }

    fn measure(mut bench: Bench<'_>) -> Self {
        let mut side = bench.max_side.min(FIRST_SIDE);
        let mut cube_seconds = bench.time(side, side);
        while cube_seconds < MIN_SECONDS && side < bench.max_side {
            side = (side * 3 / 2).min(bench.max_side);
            cube_seconds = bench.time(side, side);
        }
        let depth = THIN_DEPTH.min(side / 2);
        let thin_seconds = bench.time(side, depth);
        Self::solve(side as f64, depth as f64, cube_seconds, thin_seconds)
    }

    /// The cost that explains the times of a cube of `side`, and of a product that has only `depth`.
    fn solve(side: f64, depth: f64, cube_seconds: f64, thin_seconds: f64) -> Self {
        let cube_elements = 3.0 * side * side;
        let thin_elements = side * side + 2.0 * side * depth;
        // The thin product has this share of the cube's points, so taking off as much of the cube
        // leaves only transfer.
        let share = depth / side;
        let per_element =
            (thin_seconds - share * cube_seconds) / (thin_elements - share * cube_elements);
        let seconds_per_element =
            per_element.clamp(0.0, MAX_TRANSFER_SHARE * cube_seconds / cube_elements);
        let per_point = (cube_seconds - cube_elements * seconds_per_element) / side.powi(3);
        Self { seconds_per_point: per_point.max(MIN_SECONDS_PER_POINT), seconds_per_element }
    }
}

/// Products of random matrices, which lie in the caller's workspace.
struct Bench<'a> {
    backend: &'a dyn Backend,
    operation: Operation,
    factor_type: DType,
    sum_type: DType,
    /// The side of the largest matrices that there is room for.
    max_side: usize,
    factors: &'a mut [u8],
    /// How much of `factors` has its random numbers. Filling all would take longer than the timing.
    filled_bytes: usize,
    rng: fastrand::Rng,
    sums: &'a mut [u8],
    resources: Resources<'a>,
}

impl<'a> Bench<'a> {
    fn new(backend: &'a dyn Backend, kind: ProductKind, resources: Resources<'a>) -> Self {
        let ProductKind { dtype, rung } = kind;
        let Resources { team, threads, workspace, .. } = resources;
        let max_len = (workspace.len() - MIN_WORKSPACE_BYTES) / WORKSPACE_PARTS / dtype.size();
        // A multiple of 8, which keeps the sums aligned.
        let max_side = (max_len.isqrt() / 8 * 8).max(8);
        let matrix_len = max_side * max_side;
        let (factors, rest) = workspace.split_at_mut((matrix_len + FACTOR_GAP) * dtype.size());
        let (sums, workspace) = rest.split_at_mut(matrix_len * dtype.size());
        Self {
            backend,
            operation: Operation::matrix_product(dtype, rung, false),
            factor_type: if dtype.is_exact() { DType::I8 } else { dtype },
            sum_type: dtype,
            max_side,
            factors,
            filled_bytes: 0,
            rng: fastrand::Rng::with_seed(1),
            sums,
            resources: Resources { team, threads, workspace, watch: &|_| true },
        }
    }

    /// Makes sure that the first `len` elements of the factors' array are numbers.
    fn fill(&mut self, len: usize) {
        let size = self.factor_type.size();
        while self.filled_bytes < len * size {
            // Up to 9, so that integers are not all zero.
            let value = Scalar::Real(self.rng.f64() * 9.0);
            value.write(self.factor_type, &mut self.factors[self.filled_bytes..][..size]);
            self.filled_bytes += size;
        }
    }

    /// The seconds for a result of `side` × `side` with sums of `depth` terms, which is at most `side`.
    fn time(&mut self, side: usize, depth: usize) -> f64 {
        const ROW: usize = 0;
        const COLUMN: usize = 1;
        const DEPTH: usize = 2;
        self.fill(side * side + FACTOR_GAP);
        let shape = [side, side, depth];
        let left = Layout::dense(self.factor_type, &shape, &[ROW, DEPTH]);
        let right = Layout {
            offset: FACTOR_GAP * self.factor_type.size(),
            ..Layout::dense(self.factor_type, &shape, &[COLUMN, DEPTH])
        };
        let inputs = &[left, right].map(|layout| View { bytes: self.factors, layout });
        let mut best_seconds = f64::INFINITY;
        for _ in 0..TRIALS {
            let layout = Layout::dense(self.sum_type, &shape, &[ROW, COLUMN]);
            let output = ViewMut { bytes: self.sums, layout };
            let task = Task::whole(inputs, output);
            let start = Instant::now();
            self.backend.run(&self.operation, task, self.resources.reborrow());
            best_seconds = best_seconds.min(start.elapsed().as_secs_f64());
        }
        best_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_timings_give_back_the_cost_that_made_them() {
        let truth = ProductCost { seconds_per_point: 2e-11, seconds_per_element: 1e-9 };
        let cube_seconds = truth.seconds(512f64.powi(3), 3.0 * 512.0 * 512.0);
        let thin_seconds = truth.seconds(512.0 * 512.0 * 16.0, 512.0 * (512.0 + 2.0 * 16.0));
        let found = ProductCost::solve(512.0, 16.0, cube_seconds, thin_seconds);
        assert!((found.seconds_per_point / truth.seconds_per_point - 1.0).abs() < 1e-9);
        assert!((found.seconds_per_element / truth.seconds_per_element - 1.0).abs() < 1e-9);
    }
}
