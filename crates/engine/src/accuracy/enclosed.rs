//! A job that is checked by its enclosure: a bound that follows from a few numbers which its run measures.
//!
//! [`Enclosing`] has the mathematics. Here its witnesses become side results of the job's plan, and what they
//! show becomes a verdict.

use einstream_plan::rewrite::{
    self, Enclosing, Evidence, Outlook, ProductError, Reference, Witness, root_of_squares,
};
use einstream_plan::{NodeKind, Rungs};
use einstream_runtime::Output;
use einstream_tensor::{Allocation, ArrayInfo, Element, Layout, Medium, Result, Scalar, ViewMut};

use super::derived;
use super::ladder::{Cost, F32_ERROR, Ladder};
use super::output::contents;
use super::probe::{Glance, Probe};
use super::rounding::{at_least_one_way, roundings_of, storage_error};
use super::runs::{Planner, Runs, SPARE_BYTES};
use super::verdict::Verdict;
use crate::computation::Computation;
use crate::options::Tolerance;
use crate::report::Step;
use crate::session::BoundPlan;

/// The seed of the first product's vectors, which no other check reaches. The others follow it.
const SEED: u32 = 300;

/// A job in its own types may be predicted to take this many times as long as in `f64`. Where memory or a disk
/// limits both, the model does not see what conversions cost.
const MAX_SLOWDOWN_IN_OWN_TYPES: f64 = 1.05;

/// The same for one with probes. The model adds each pass over memory to the arithmetic, which in truth hides it. For a
/// product with 32 columns it predicts 1.2 times the time in `f64`, and 0.7 was measured.
const MAX_SLOWDOWN_WITH_PROBES: f64 = 1.25;

/// The same for a job in `f64` with its witnesses. Without them, its magnitude would take at least as long again.
const MAX_SLOWDOWN_BY_WITNESSES: f64 = 2.0;

/// The square of a computed root is within this share of its argument, by a wide margin even in `f32`.
const ROUNDING_OF_ROOTS: f64 = 1e-5;

/// A job, and what its run will measure.
pub struct EnclosedJob<'a> {
    /// The job in the form in which it is computed.
    computation: Computation<'a>,
    /// The arithmetic of that.
    pub rungs: Rungs,
    /// Those that are side results.
    witnesses: Vec<Witness>,
    /// The one that is [read off the result](Enclosing::witness_in_result) afterwards.
    witness_in_result: Option<Witness>,
    /// Whether the run measures the operands' norms.
    needs_norms: bool,
    /// Whether its products in `f32` are probed.
    has_probes: bool,
    /// The probe of each.
    glance: Glance,
}

/// The operands that get a pass of their own for their norms.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Passes {
    None,
    OverMemory,
    OverFiles,
}

/// A job with its witnesses as side results.
struct Joint<'a> {
    bound: BoundPlan<'a>,
    /// Those of the side results, each of which is one number.
    layouts: Vec<Layout>,
}

impl<'a> EnclosedJob<'a> {
    /// The job of `ladder` with its `f32` kept, if that is likely to be shown to meet `tolerance`.
    pub fn in_own_types(
        planner: Planner<'_>,
        ladder: &Ladder<'a>,
        output: &ArrayInfo,
        tolerance: Tolerance,
    ) -> Option<Self> {
        let result = &ladder.expected.result;
        let attempt = |has_probes: bool| {
            let rewritten = rewrite::in_own_types(&result.graph, has_probes)?;
            let computation = Computation::rewritten(rewritten, &result.arrays);
            let slowdown =
                if has_probes { MAX_SLOWDOWN_WITH_PROBES } else { MAX_SLOWDOWN_IN_OWN_TYPES };
            Self::chosen(ladder, computation, Rungs::default(), has_probes, output, tolerance)
                .filter(|job| job.costs_at_most(planner, output, &ladder.in_f64, slowdown))
        };
        // The worst case holds of plain sums of products. A plugin, or a kernel on codes, may round in other ways.
        let has_codes = result.arrays.iter().any(|array| array.info().encoded_millibytes.is_some());
        let has_plain_products = planner.platform.basis.machine.is_built_in && !has_codes;
        has_plain_products.then(|| attempt(false)).flatten().or_else(|| attempt(true))
    }

    /// The same in `f64`.
    pub fn wide(
        planner: Planner<'_>,
        ladder: &Ladder<'a>,
        output: &ArrayInfo,
        tolerance: Tolerance,
    ) -> Option<Self> {
        let computation = ladder.expected.result.clone();
        Self::chosen(ladder, computation, Rungs::WIDE, false, output, tolerance).filter(|job| {
            job.costs_at_most(planner, output, &ladder.in_f64, MAX_SLOWDOWN_BY_WITNESSES)
        })
    }

    /// `computation` with the quickest probes, and the fewest witnesses, that should do.
    fn chosen(
        ladder: &Ladder<'_>,
        computation: Computation<'a>,
        rungs: Rungs,
        has_probes: bool,
        output: &ArrayInfo,
        tolerance: Tolerance,
    ) -> Option<Self> {
        let enclosing = Enclosing { graph: &computation.graph, rungs, has_probes };
        let glances = if enclosing.probed_products().is_empty() { 1 } else { usize::MAX };
        let (glance, (mut witnesses, needs_norms)) =
            Glance::quickest_first().take(glances).find_map(|glance| {
                let outlook = Outlook {
                    allowed: &|norm| {
                        tolerance.allowed(norm) - error_of_storing(output, rungs, norm)
                    },
                    product_error: glance.margin * F32_ERROR,
                    roundings: ladder.roundings,
                };
                Some((glance, enclosing.choose_witnesses(outlook)?))
            })?;
        let is_read_off =
            |witness: &Witness| output.medium == Medium::Memory && witnesses.contains(witness);
        let witness_in_result = enclosing.witness_in_result().filter(is_read_off);
        witnesses.retain(|&witness| Some(witness) != witness_in_result);
        Some(Self {
            computation,
            rungs,
            witnesses,
            witness_in_result,
            needs_norms,
            has_probes,
            glance,
        })
    }

    /// Whether `f64` would give it no better a result.
    pub fn is_as_good_as_f64(&self) -> bool {
        rewrite::rounds_only_its_result(&self.computation.graph)
    }

    fn enclosing(&self) -> Enclosing<'_> {
        Enclosing { graph: &self.computation.graph, rungs: self.rungs, has_probes: self.has_probes }
    }

    /// Whether it has a plan that takes at most `slowdown` times as long as the job does `in_f64`, and no more scratch.
    fn costs_at_most(
        &self,
        planner: Planner<'_>,
        output: &ArrayInfo,
        in_f64: &Cost,
        slowdown: f64,
    ) -> bool {
        let products = self.enclosing().probed_products();
        let mut probes = Vec::new();
        for (id, axes) in &products {
            probes.push(Probe::stand_in(
                self.glance.vectors,
                &self.computation.graph.node(*id).shape,
                axes,
            ));
        }
        self.plan(planner, output, &probes).is_ok_and(|Joint { bound, .. }| {
            let plan = &bound.plan;
            plan.totals.seconds <= slowdown * in_f64.seconds
                && plan.scratch_bytes <= in_f64.scratch_bytes
                && self.enclosing().is_witnessed_by(plan)
        })
    }

    /// The plan with one of `probes` for each product in `f32`.
    fn plan(
        &self,
        planner: Planner<'_>,
        output: &ArrayInfo,
        probes: &[Probe<'_>],
    ) -> Result<Joint<'a>> {
        let enclosing = self.enclosing();
        let vectors: Vec<_> = probes.iter().map(|probe| probe.vectors().info()).collect();
        let graph = enclosing.with_witnesses(&self.witnesses, &vectors)?;
        let scalar = |&id| Layout::row_major(enclosing.side_type(&graph, id), &[]);
        let layouts: Vec<Layout> = graph.side_results().iter().map(scalar).collect();
        let mut arrays = self.computation.arrays.clone();
        arrays.extend(probes.iter().map(|probe| probe.vectors().clone()));
        // Without side results it is the job itself, which has been planned already.
        let side_bytes = if layouts.is_empty() { 0 } else { SPARE_BYTES };
        let held_bytes = probes.iter().map(Probe::bytes).sum::<usize>() + side_bytes;
        let joint = Computation::new(graph, arrays);
        let bound =
            planner.holding(held_bytes).plan_with_sides(&joint, output, &layouts, self.rungs)?;
        Ok(Joint { bound, layouts })
    }

    /// Computes the job into `output`, which is like `info`. Returns its steps, and what its enclosure shows.
    pub fn run(
        &self,
        runs: &mut Runs<'_, '_>,
        info: &ArrayInfo,
        tolerance: Tolerance,
        output: &mut Output<'_>,
    ) -> Result<(Vec<Step>, Verdict)> {
        let enclosing = self.enclosing();
        let products = enclosing.probed_products();
        let mut probes = Vec::new();
        for ((id, axes), seed) in products.iter().zip(SEED..) {
            let shape = &self.computation.graph.node(*id).shape;
            probes.push(Probe::of_vectors(self.glance.vectors, shape, axes, seed)?);
        }
        let Joint { bound, layouts } = self.plan(runs.planner, info, &probes)?;
        let allocate = |layout: &Layout| Allocation::new(layout.dtype.size());
        let mut numbers = layouts.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let sides = (numbers.iter_mut().zip(&layouts))
            .map(|(bytes, layout)| ViewMut { bytes, layout: layout.clone() });
        let steps = runs.run_result(&bound, output, sides.collect(), self.needs_norms)?;
        let is_witnessed = enclosing.is_witnessed_by(&bound.plan);
        let mut evidence = enclosing.no_evidence(roundings_of(&bound.plan));
        drop((bound, probes));

        let norm = runs.output_norm(&contents(output)?)?;
        if !norm.is_finite() || !is_witnessed {
            return Ok((steps, Verdict::of(norm, f64::INFINITY, f64::INFINITY)));
        }
        let mut values = (numbers.iter().zip(&layouts))
            .map(|(bytes, layout)| f64::from_scalar(Scalar::read(layout.dtype, bytes)));
        for (&witness, value) in self.witnesses.iter().zip(&mut values) {
            evidence.note(witness, value);
        }
        if let Some(witness) = self.witness_in_result {
            evidence.note(witness, least_under_roots(runs, &contents(output)?)?);
        }
        // A mean square over the vectors is that of the error, on average.
        let mut errors =
            values.map(|squares| root_of_squares(squares / self.glance.vectors as f64));
        for &(id, _) in &products {
            let [norm, peak] =
                [(); 2].map(|()| errors.next().expect("a product has two witnesses"));
            evidence.products.insert(id, ProductError { norm, peak });
        }

        // What the run has not measured takes a pass, which the bound may well do without.
        let mut verdict = Verdict::of(norm, f64::INFINITY, f64::INFINITY);
        let reference = Reference::of(&self.computation.graph);
        for passes in [Passes::None, Passes::OverMemory, Passes::OverFiles] {
            self.note_norms(runs, &reference, &mut evidence, passes)?;
            verdict = self.verdict(&evidence, info, norm);
            if verdict.meets(tolerance) {
                break;
            }
        }
        Ok((steps, verdict))
    }

    /// Enters the operands' norms that the run has measured, and those that `passes` find.
    fn note_norms(
        &self,
        runs: &mut Runs<'_, '_>,
        reference: &Reference,
        evidence: &mut Evidence,
        passes: Passes,
    ) -> Result<()> {
        let Computation { graph, arrays } = &self.computation;
        let bounds =
            reference.norm_bounds(&runs.norms_read(|found| found.norm), &mut |operand| {
                let operand = Computation::rewritten(operand, arrays);
                let needed =
                    if operand.reads_files() { Passes::OverFiles } else { Passes::OverMemory };
                if needed == passes { runs.norm(&operand) } else { Ok(f64::INFINITY) }
            })?;
        evidence.note_norms(&bounds);
        for ((node, _), measured) in graph.nodes().iter().zip(&mut evidence.measurements) {
            if let NodeKind::Source(number) = node.kind
                && let Some(found) = runs.norms.sources.get(&number)
            {
                measured.peak = measured.peak.min(found.peak);
                // That of all of a source also bounds those of its slices.
                if found.is_whole {
                    measured.norm = measured.norm.min(found.norm);
                }
            }
        }
        Ok(())
    }

    /// That of a result of this `norm` in an array like `info`. The probes' errors in `evidence` have no margin yet.
    fn verdict(&self, evidence: &Evidence, info: &ArrayInfo, norm: f64) -> Verdict {
        let stored = error_of_storing(info, self.rungs, norm);
        let with_margin = |margin: f64| {
            let mut evidence = Evidence { result_norm: norm + 2.0 * stored, ..evidence.clone() };
            for error in evidence.products.values_mut() {
                *error = ProductError { norm: margin * error.norm, peak: margin * error.peak };
            }
            stored + at_least_one_way(self.enclosing().error(&evidence), evidence.roundings, norm)
        };
        let estimate = with_margin(1.0);
        let bound =
            if evidence.products.is_empty() { estimate } else { with_margin(self.glance.margin) };
        Verdict::of(norm, estimate, bound)
    }
}

/// The error of putting a result of this `norm`, which was computed on `rungs`, into an array like `output`.
fn error_of_storing(output: &ArrayInfo, rungs: Rungs, norm: f64) -> f64 {
    // An enclosure has the roundings up to the type that the result is computed in.
    if output.dtype.is_exact() || (!rungs.is_wide && output.dtype == output.dtype.arithmetic()) {
        return 0.0;
    }
    storage_error(output.dtype, norm, output.shape.iter().map(|&extent| extent as f64).product())
}

/// A bound from below on the numbers whose square roots are `stored`.
fn least_under_roots(runs: &mut Runs<'_, '_>, stored: &Computation<'_>) -> Result<f64> {
    let least = runs.computed(&derived::least(stored)?, Rungs::default())?;
    let least = runs.values(&least)?[0];
    let root = (least - storage_error(stored.dtype(), least, 1.0)).max(0.0);
    Ok(root * root * (1.0 - ROUNDING_OF_ROOTS))
}
