//! A probe that *rides* on the job's own pass over its files, so that the check need not read them again.
//!
//! The exact result times the vectors becomes a side result of the job, and the planner lets it share the
//! job's tiles. Afterwards only the result is multiplied by the same vectors.
//!
//! `a @ (b @ x)` needs all of `b` before it can use a tile of `a`. So where two files are both read in tiles,
//! the probe has two sides: `y.T @ a` and `b @ x` ride, and their product is compared with `y.T @ c @ x`.

use einstream_plan::Rungs;
use einstream_runtime::Output;
use einstream_tensor::{Allocation, ArrayInfo, Layout, Medium, Result, ViewMut, checked_bytes};

use super::derived;
use super::expected::Expected;
use super::output::{contents, unwritten};
use super::probe::{Glance, Probe, Sighting};
use super::runs::{Planner, Runs, SPARE_BYTES, wide_memory};
use crate::array::Array;
use crate::computation::Computation;
use crate::report::Step;
use crate::session::BoundPlan;

/// The seed of the first side's vectors, which no check reaches. The second side has the next.
const SEED: u32 = 200;

/// The vectors and their product may take one part in this many of the free budget.
const BUDGET_PARTS: usize = 4;

/// A probe with one side is chosen for this many times the error that is expected. A chain of products has
/// more error than one, and a probe that just fails costs another read of the files.
const CAUTION: f64 = 2.0;

/// A probe that is to ride on a job.
pub struct Ride {
    /// For each of its one or two sides: the axes of the result that it goes on.
    sides: Vec<Vec<usize>>,
    glance: Glance,
}

/// A job with a probe as its side result.
struct Joint<'a> {
    bound: BoundPlan<'a>,
    /// That of the side result.
    layout: Layout,
    /// The memory of the vectors and the side result.
    held_bytes: usize,
}

impl Ride {
    /// The probes that might ride on `job`, whose error should be `headroom` times under what is allowed. The
    /// first side goes on `axes`, and a second on `opposite_axes`.
    pub fn candidates(
        job: &Computation<'_>,
        axes: &[usize],
        opposite_axes: Option<&[usize]>,
        headroom: f64,
    ) -> Vec<Self> {
        let files = job.arrays.iter().filter(|array| array.info().medium != Medium::Memory).count();
        let mut rides = Vec::new();
        if files > 0 {
            let glance = Glance::for_headroom(headroom / CAUTION).unwrap_or(Glance::WHOLE);
            rides.push(Self { sides: vec![axes.to_vec()], glance });
        }
        if files > 1
            && let Some(opposite_axes) = opposite_axes
            && let Some(glance) = Glance::two_sided_for_headroom(headroom)
        {
            rides.push(Self { sides: vec![axes.to_vec(), opposite_axes.to_vec()], glance });
        }
        rides
    }

    /// The predicted time of the job on `rungs` and of this check together, if they fit the budget.
    pub fn seconds(
        &self,
        planner: Planner<'_>,
        expected: &Expected<'_>,
        output: &ArrayInfo,
        rungs: Rungs,
    ) -> Option<f64> {
        let stand_in = |axes| Probe::stand_in(self.glance.vectors, &output.shape, axes);
        let probes: Vec<Probe<'_>> = self.sides.iter().map(Vec::as_slice).map(stand_in).collect();
        let joint = Joint::plan(planner, expected, output, &probes, rungs).ok()?;
        if joint.held_bytes > planner.free_bytes() / BUDGET_PARTS {
            return None;
        }
        let reference = unwritten(&joint.bound.output.side_outputs[0]);
        let error =
            derived::norm(&difference(&probes, &reference, &unwritten(output)).ok()?).ok()?;
        let planner = planner.holding(joint.held_bytes + SPARE_BYTES);
        let afterwards = planner.seconds(&error, &wide_memory(&error), Rungs::WIDE);
        Some(joint.bound.plan.totals.seconds + afterwards)
    }

    /// Computes the job on `rungs` into `output`, which is like `info`. Returns its steps, and what the probe shows.
    pub fn run(
        &self,
        runs: &mut Runs<'_, '_>,
        expected: &Expected<'_>,
        info: &ArrayInfo,
        rungs: Rungs,
        output: &mut Output<'_>,
    ) -> Result<(Vec<Step>, Sighting)> {
        let mut probes = Vec::new();
        for (axes, seed) in self.sides.iter().zip(SEED..) {
            probes.push(Probe::of_vectors(self.glance.vectors, &info.shape, axes, seed)?);
        }
        let Joint { bound, layout, held_bytes } =
            Joint::plan(runs.planner, expected, info, &probes, rungs)?;
        let mut bytes = Allocation::new(checked_bytes(layout.dtype, &layout.shape)?)?;
        let side = ViewMut { bytes: &mut bytes, layout: layout.clone() };
        let steps = runs.run_result(&bound, output, vec![side], true)?;

        let reference = derived::of_array(Array::from_bytes(bytes, layout)?);
        let difference = difference(&probes, &reference, &contents(output)?)?;
        let norm = runs.holding(held_bytes, |runs| runs.norm(&difference))?;
        let error = norm / probes.iter().map(Probe::count).product::<f64>().sqrt();
        Ok((steps, Sighting { error, margin: self.glance.margin }))
    }
}

impl<'a> Joint<'a> {
    fn plan(
        planner: Planner<'_>,
        expected: &Expected<'a>,
        output: &ArrayInfo,
        probes: &[Probe<'_>],
        rungs: Rungs,
    ) -> Result<Self> {
        let reference = product(probes, &expected.exact)?;
        let layout = Layout::row_major(wide_memory(&reference).dtype, reference.shape());
        let vector_bytes: usize = probes.iter().map(Probe::bytes).sum();
        let held_bytes = vector_bytes.saturating_add(checked_bytes(layout.dtype, &layout.shape)?);
        let both = expected.result.with_reference(&reference);
        let bound = planner.holding(held_bytes).plan_with_sides(
            &both,
            output,
            std::slice::from_ref(&layout),
            rungs,
        )?;
        Ok(Self { bound, layout, held_bytes })
    }
}

/// `x` times the vectors of one or two `probes`.
fn product<'c>(probes: &[Probe<'_>], x: &Computation<'c>) -> Result<Computation<'c>> {
    match probes {
        [only] => only.product(x),
        [first, second] => first.two_sided_product(second, x),
        _ => unreachable!("a probe has one side or two"),
    }
}

/// `reference`, less `stored` times the vectors.
fn difference<'c>(
    probes: &[Probe<'_>],
    reference: &Computation<'c>,
    stored: &Computation<'c>,
) -> Result<Computation<'c>> {
    derived::difference(reference, &product(probes, stored)?)
}
