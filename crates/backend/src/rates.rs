//! How long a back end takes over a product: a model of compute and transfer, which is measured
//! once and stored, so that runs which depend on it repeat.

use std::time::Instant;

use einstream_tensor::{DType, Layout, Operation, Precision, Scalar, View, ViewMut};
use serde::{Deserialize, Serialize};

use crate::{Backend, Resources, Task, cache};

/// A product that takes this long is large enough to time.
const MIN_SECONDS: f64 = 0.03;

/// The depth of the product that is mostly transfer.
const THIN_DEPTH: usize = 16;

/// A back end's costs in one arithmetic.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rates {
    /// For a multiply-add.
    seconds_per_point: f64,
    /// For packing and moving an element of a factor or of the result.
    seconds_per_element: f64,
}

impl Rates {
    /// The time for so many multiply-adds and elements.
    pub(crate) fn seconds(self, points: f64, elements: f64) -> f64 {
        points * self.seconds_per_point + elements * self.seconds_per_element
    }

    /// The rates of `backend` on products in `dtype` and `precision`. If they are not stored, they are
    /// measured within `resources`.
    pub(crate) fn of(
        backend: &dyn Backend,
        (dtype, precision): (DType, Option<Precision>),
        resources: Resources<'_>,
    ) -> Self {
        let (name, description) = (backend.name(), &backend.capabilities().description);
        let size = resources.workspace.len().ilog(4);
        let key =
            format!("{name} {description} {dtype} {precision:?} {} {size}", resources.threads);
        cache::get("rates", &key).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_else(
            || {
                let rates = Self::measure(backend, dtype, precision, resources);
                log::info!(
                    "measured {name} in {dtype}: {:.1} GFLOP/s",
                    2e-9 / rates.seconds_per_point
                );
                // One that failed meanwhile has had the processor's help.
                if let (Ok(()), Ok(text)) = (backend.availability(), serde_json::to_string(&rates))
                {
                    cache::put("rates", &key, &text);
                }
                rates
            },
        )
    }

    fn measure(
        backend: &dyn Backend,
        dtype: DType,
        precision: Option<Precision>,
        resources: Resources<'_>,
    ) -> Self {
        let Resources { team, threads, workspace, .. } = resources;
        let (stored, spare) = (
            if dtype.is_exact() { DType::I8 } else { dtype },
            workspace.len() - crate::MIN_WORKSPACE_BYTES,
        );
        // The two factors lie in one array, a little apart: a matrix times its transpose is quicker.
        let most = ((spare / 5 / dtype.size()).isqrt() / 8 * 8).max(8);
        let (factors, rest) = workspace.split_at_mut((most * most + 8) * dtype.size());
        let (sums, workspace) = rest.split_at_mut(most * most * dtype.size());
        let operation = Operation::matrix_product(dtype, precision, false);
        let (mut filled, mut rng) = (0, fastrand::Rng::with_seed(1));
        let mut time = |side: usize, depth: usize| {
            let (shape, end) = ([side, side, depth], (side * side.max(depth) + 8) * stored.size());
            for element in factors[filled.min(end)..end].chunks_mut(stored.size()) {
                Scalar::Real(rng.f64() * 9.0).write(stored, element);
            }
            filled = filled.max(end);
            let view = |axis: usize| View {
                bytes: factors,
                layout: Layout {
                    offset: 8 * axis * stored.size(),
                    ..Layout::dense(stored, &shape, &[axis, 2])
                },
            };
            let once = |_| {
                let output = ViewMut { bytes: sums, layout: Layout::dense(dtype, &shape, &[0, 1]) };
                let task = Task {
                    inputs: &[view(0), view(1)],
                    encodings: &[],
                    output,
                    accumulate: false,
                    last: true,
                };
                let start = Instant::now();
                backend.run(
                    &operation,
                    task,
                    Resources { team, threads, workspace, watch: &|_| true },
                );
                start.elapsed().as_secs_f64()
            };
            (0..3).map(once).fold(f64::INFINITY, f64::min)
        };
        let mut side = most.min(64);
        let mut cube = time(side, side);
        while cube < MIN_SECONDS && side < most {
            side = (side * 3 / 2).min(most);
            cube = time(side, side);
        }
        let depth = THIN_DEPTH.min(side / 2);
        let (thin, n, k) = (time(side, depth), side as f64, depth as f64);
        // Two equations: seconds = points × per point + elements × per element.
        let share = k / n;
        let per_element = (thin - share * cube) / (n * n + 2.0 * n * k - share * 3.0 * n * n);
        let seconds_per_element = per_element.clamp(0.0, 0.9 * cube / (3.0 * n * n));
        let seconds_per_point = (cube - 3.0 * n * n * seconds_per_element) / n.powi(3);
        Self { seconds_per_point: seconds_per_point.max(1e-18), seconds_per_element }
    }
}
