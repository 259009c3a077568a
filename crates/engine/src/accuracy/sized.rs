//! The absolute values or the norms of a product, checked by way of the product.
//!
//! No probe reaches through `abs(a @ b)`, so as one graph it must run in `f64`. But it meets any tolerance
//! that `a @ b` does. If the budget has room for that product, it is therefore computed and checked as a
//! job of its own, and its size is taken afterwards.

use std::ops::Range;

use einstream_plan::Rungs;
use einstream_plan::rewrite::{Roundings, Size};
use einstream_runtime::Output;
use einstream_tensor::elementwise::UNIT_ROUNDOFF;
use einstream_tensor::{Allocation, DType, Layout, Medium, Region, Result, ViewMut, checked_bytes};

use super::climb::{Climbed, climb};
use super::ladder::{Ladder, RUNG_MUST_BEAT};
use super::output::{contents, unwritten};
use super::rounding::{roundings_of, storage_error};
use super::runs::{Planner, Runs};
use crate::computation::Computation;
use crate::options::Tolerance;
use crate::session::{BoundPlan, OutputSpec};

/// The product may take one part in this many of the free budget.
const BUDGET_PARTS: usize = 2;

/// If the product's norm lies here, no square of an element overflows, and none that matters vanishes.
const SAFE_NORMS: Range<f64> = 1e-100..1e100;

/// A job that takes the size of a product, in two steps.
pub struct SizedProduct<'a> {
    /// The product's plan, into memory of its own.
    product: BoundPlan<'a>,
    /// The rungs that the product is likely to pass on.
    pub likely_rungs: Rungs,
    layout: Layout,
    ladder: Ladder<'a>,
    size: Size,
    /// Those of taking the size, in `f64`.
    roundings: Roundings,
}

impl<'a> SizedProduct<'a> {
    /// The two steps for `result`, if it has them and they beat the `wide_seconds` of all of it in `f64`.
    pub fn new(
        planner: Planner<'_>,
        result: &Computation<'a>,
        output: &OutputSpec,
        tolerance: Tolerance,
        wide_seconds: f64,
    ) -> Option<Self> {
        // A journal notes the units of one plan, so a file is written by one.
        let is_possible = output.info.medium == Medium::Memory
            && !output.is_also_read
            && planner.session.options().precision.is_none();
        let (size, argument) = Size::split_off(&result.graph).filter(|_| is_possible)?;
        let product = Computation::rewritten(argument, &result.arrays);
        let dtype = product.dtype();
        let bytes = checked_bytes(dtype, product.shape()).ok()?;
        if dtype != dtype.arithmetic() || bytes > planner.free_bytes() / BUDGET_PARTS {
            return None;
        }
        // Whatever cannot be planned so is left to the whole job.
        let planner = planner.holding(bytes);
        let layout = Layout::row_major(dtype, product.shape());
        let place = OutputSpec::in_memory(layout.clone(), planner.reserved_bytes);
        let ladder = Ladder::new(planner, &product, &place).ok()?;
        let likely_rungs = ladder.rungs[ladder.nominal_level(tolerance.rtol)];
        let product = planner.plan(&product, &place.info, likely_rungs).ok()?;
        let sizing = sizes(&size, &unwritten(&place.info)).ok()?;
        let sizing = planner.plan(&sizing, &output.info, Rungs::WIDE).ok()?.plan;
        let seconds = product.plan.totals.seconds + sizing.totals.seconds;
        let pays = likely_rungs != Rungs::WIDE && seconds < RUNG_MUST_BEAT * wide_seconds;
        let roundings = roundings_of(&sizing);
        pays.then_some(Self { product, likely_rungs, layout, ladder, size, roundings })
    }

    /// The memory that the product takes.
    pub fn bytes(&self) -> usize {
        self.layout.shape.iter().product::<usize>() * self.layout.dtype.size()
    }

    /// Computes the job into `output`. Returns `None`, with that untouched, if the tolerance is then not
    /// shown to be met.
    pub fn run(
        &self,
        runs: &mut Runs<'_, '_>,
        job: &BoundPlan<'_>,
        tolerance: Tolerance,
        output: &mut Output<'_>,
    ) -> Result<Option<Climbed>> {
        let bytes = self.bytes();
        let climbed = runs.holding(bytes, |runs| {
            self.run_through(&mut Allocation::new(bytes)?, runs, job, tolerance, output)
        })?;
        if climbed.is_none() {
            runs.start_over();
        }
        Ok(climbed)
    }

    /// The same, with `bytes` for the product.
    fn run_through(
        &self,
        bytes: &mut [u8],
        runs: &mut Runs<'_, '_>,
        job: &BoundPlan<'_>,
        tolerance: Tolerance,
        output: &mut Output<'_>,
    ) -> Result<Option<Climbed>> {
        let mut product = Output::Memory(ViewMut { bytes, layout: self.layout.clone() });
        let mut climbed = climb(runs, &self.product, &self.ladder, tolerance, &mut product)?;

        // Squares do not cancel, so their roundings may all go one way.
        let verdict = &mut climbed.verdict;
        let len = job.computation.shape().iter().product::<usize>() as f64;
        let added = UNIT_ROUNDOFF * self.roundings.worst * verdict.norm
            + storage_error(job.computation.dtype(), verdict.norm, len);
        verdict.estimate += added;
        verdict.bound += added;
        // A norm of finite numbers may be too large for their type.
        let is_in_range = SAFE_NORMS.contains(&verdict.norm)
            && (job.computation.dtype() == DType::F64 || verdict.norm < f64::from(f32::MAX) / 2.0);
        if !is_in_range || !verdict.meets(tolerance) {
            return Ok(None);
        }
        let sizing = sizes(&self.size, &contents(&product)?)?;
        let whole = Region::whole(sizing.shape());
        climbed.steps.extend(runs.recompute(&sizing, &whole, Rungs::WIDE, output)?);
        Ok(Some(climbed))
    }
}

fn sizes<'a>(size: &Size, x: &Computation<'a>) -> Result<Computation<'a>> {
    Ok(Computation::rewritten(size.of(&x.graph)?, &x.arrays))
}
