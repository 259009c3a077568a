//! The norms of a job's operands and result, measured as a run reads and writes them.
//!
//! The check of a tolerance needs those norms, and a pass for each would double the time of a job that is
//! bound by its files or by memory. So whoever moves some elements also sums their squares, while they are
//! in its cache. That is the kernel, if it sweeps over them once; or else for a file an I/O thread, and for an
//! array in memory the kernel of a product.

use std::collections::BTreeMap;

use einstream_backend::{Gauge, MIN_WORKSPACE_BYTES, Resources, Scheduler, Task, Team};
use einstream_plan::{ArrayId, Stage, Term};
use einstream_store::Source;
use einstream_tensor::{
    DType, Dims, IndexMap, Layout, Medium, Op, Operation, Program, Reduction, Triangle, Unary,
    View, ViewMut,
};

/// The norms that a run has measured. One is infinite if its squares overflow, or if it could not be
/// measured. It may be too small if they vanish, or if the run has reused tiles. It leaves out the tiles that
/// were skipped, which only meet zeros.
#[derive(Clone, Debug, Default)]
pub struct Norms {
    /// By source.
    pub sources: BTreeMap<usize, SourceNorm>,
    /// That of what was written to the output. It is NaN if an element is.
    pub output: Option<f64>,
    /// The sources that the run is to measure, unless it is all of them.
    pub wanted_sources: Option<Vec<usize>>,
}

impl Norms {
    /// Whether the source of this number is wanted, and no earlier stage has measured all of it.
    fn lack(&self, number: usize) -> bool {
        self.wanted_sources.as_ref().is_none_or(|wanted| wanted.contains(&number))
            && !self.sources.get(&number).is_some_and(|found| found.is_whole)
    }

    /// Leaves out the sources that a finished run has not measured enough of. What one load has read says nothing
    /// of another's part, unless it is the whole source. If the run `has_skipped_tiles`, none is sure to be that.
    pub fn settle(&mut self, has_skipped_tiles: bool) {
        self.sources.retain(|_, found| {
            found.is_whole &= !has_skipped_tiles;
            found.is_whole || !found.has_unmeasured_load
        });
    }
}

/// What a run has measured of the elements that it read of a source.
#[derive(Clone, Copy, Debug, Default)]
pub struct SourceNorm {
    /// Their norm. If several loads read parts of it, that is the largest of theirs. It is only a bound from above
    /// where turns are passed over, or a triangle is unpacked.
    pub norm: f64,
    /// A bound on the size of each, if the norm is finite.
    pub peak: f64,
    /// Whether there are NaNs among them, which those two leave out if they are finite.
    pub has_nans: bool,
    /// Whether they are all that the source has.
    pub is_whole: bool,
    /// The number of elements of the largest load that was measured.
    pub load_len: f64,
    /// Whether some load of it had no gauge, or one that missed elements.
    has_unmeasured_load: bool,
    /// The least of its loads' norms, if any was measured. It is zero if a load's is only a bound.
    least_norm: Option<f64>,
}

impl SourceNorm {
    /// That of a whole source without NaNs, of which only the `norm` is known.
    pub fn whole(norm: f64) -> Self {
        Self { norm, peak: norm, is_whole: true, load_len: f64::INFINITY, ..Self::default() }
    }

    /// Whether each of the source's loads was measured, and has nearly so large a norm.
    pub fn has_like_parts(&self) -> bool {
        const LEAST_SHARE: f64 = 1e-3;
        !self.has_unmeasured_load
            && self.least_norm.is_some_and(|least| least >= LEAST_SHARE * self.norm)
    }
}

/// Who measures a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Measurer {
    /// The transfers that read or write it.
    Transfers,
    /// The kernel that sweeps over it.
    Kernel,
    /// The kernel of a product, which may miss some of it.
    Product,
}

/// The gauges of one stage. By default it has none.
#[derive(Default)]
pub struct Gauges<'a> {
    scheduler: Option<&'a Scheduler>,
    /// By term.
    gauges: Vec<Option<(Measurer, Gauge)>>,
}

/// Measures the parts of tiles that transfers move.
#[derive(Clone, Copy)]
pub struct TransferGauge<'a> {
    scheduler: &'a Scheduler,
    gauge: &'a Gauge,
}

impl<'a> Gauges<'a> {
    /// Gauges for all that can be measured of the `sources` that `stage` reads, and of the output, as far as
    /// `norms` asks for it and an earlier stage has not found it.
    pub fn new(
        stage: &Stage,
        sources: &[&dyn Source],
        scheduler: &'a Scheduler,
        norms: &Norms,
    ) -> Self {
        let mut measurers = vec![None; stage.terms.len()];
        for at in stage.live_steps() {
            let step = &stage.terms[at];
            for &input in step.inputs() {
                let Some(number) = source_of(&stage.terms[input]) else { continue };
                if !norms.lack(number) || !stage.placements[input].is_live() {
                    continue;
                }
                if is_swept_once(stage, step, input) {
                    measurers[input] = Some(Measurer::Kernel);
                } else if sources[number].info().medium != Medium::Memory {
                    // The transfers of an array in memory would see only its views without strides.
                    measurers[input] = Some(Measurer::Transfers);
                } else if is_multiplied_once(stage, at, input) {
                    measurers[input] = Some(Measurer::Product);
                }
            }
        }
        if stage.target == ArrayId::Output {
            measurers[stage.result()] = measurer_of_result(stage);
        }
        let gauges = measurers.into_iter().map(|who| Some((who?, Gauge::default()))).collect();
        Self { scheduler: Some(scheduler), gauges }
    }

    fn of(&self, term: usize, wanted: Measurer) -> Option<&Gauge> {
        let (measurer, gauge) = self.gauges.get(term)?.as_ref()?;
        (*measurer == wanted).then_some(gauge)
    }

    /// The gauge that the transfers of a term add to.
    pub fn for_transfers(&self, term: usize) -> Option<TransferGauge<'_>> {
        Some(TransferGauge {
            scheduler: self.scheduler?,
            gauge: self.of(term, Measurer::Transfers)?,
        })
    }

    /// The gauge that the kernel which reads or writes a term adds to.
    pub fn for_kernel(&self, term: usize) -> Option<&Gauge> {
        self.of(term, Measurer::Kernel).or(self.of(term, Measurer::Product))
    }

    /// Enters what they have measured in `norms`.
    pub fn note(self, stage: &Stage, norms: &mut Norms) {
        let measured = |at: usize| {
            let (measurer, gauge) = self.gauges.get(at)?.as_ref()?;
            let term = &stage.terms[at];
            let len: f64 = term.labels.iter().map(|&label| stage.extents[label] as f64).product();
            let is_complete = *measurer != Measurer::Product || gauge.elements() as f64 == len;
            Some(SourceNorm {
                norm: gauge.norm().filter(|_| is_complete)? * loss_to_halving(term),
                peak: gauge.peak() * loss_to_halving(term),
                has_nans: gauge.has_nans(),
                is_whole: is_whole(term) && !stage.passes_over_turns(),
                load_len: len,
                ..SourceNorm::default()
            })
        };
        if stage.target == ArrayId::Output {
            norms.output = measured(stage.result())
                .map(|found| if found.has_nans { f64::NAN } else { found.norm });
        }
        // Where turns are passed over, the loads of a source read it between them.
        let join = if stage.passes_over_turns() { f64::hypot } else { f64::max };
        for (at, term) in stage.terms.iter().enumerate() {
            let Some(number) = source_of(term).filter(|_| stage.placements[at].is_live()) else {
                continue;
            };
            let so_far = norms.sources.entry(number).or_default();
            let Some(found) = measured(at) else {
                so_far.has_unmeasured_load = true;
                continue;
            };
            so_far.norm = join(so_far.norm, found.norm);
            let own_norm = if stage.passes_over_turns() { 0.0 } else { found.norm };
            so_far.least_norm =
                Some(so_far.least_norm.map_or(own_norm, |least| least.min(own_norm)));
            so_far.load_len = so_far.load_len.max(found.load_len);
            so_far.peak = so_far.peak.max(found.peak);
            so_far.has_nans |= found.has_nans;
            so_far.is_whole |= found.is_whole;
        }
    }
}

/// Whether `term` loads every element of its array.
fn is_whole(term: &Term) -> bool {
    let is_whole_axis = |(axis, &extent): (&Option<usize>, &usize)| axis.is_some() || extent == 1;
    term.as_load().is_some_and(|load| {
        let is_diagonal = load.axes.iter().flatten().count() > term.labels.len();
        load.views.is_empty()
            && !is_diagonal
            && load.axes.iter().zip(&load.info.shape).all(is_whole_axis)
    })
}

/// The most by which the views of the load `term` have made an element smaller.
fn loss_to_halving(term: &Term) -> f64 {
    let views = term.as_load().into_iter().flat_map(|load| &load.views);
    let halves = |view: &&IndexMap| {
        matches!(
            view,
            IndexMap::UnpackTril(_, Triangle::Half) | IndexMap::PackTril(_, Triangle::Half)
        )
    };
    2f64.powi(views.filter(halves).count() as i32)
}

/// The number of the source that `term` reads, if it reads one.
fn source_of(term: &Term) -> Option<usize> {
    match term.as_load()?.array {
        ArrayId::Source(number) => Some(number),
        ArrayId::Temporary(_) | ArrayId::Output | ArrayId::SideOutput(_) => None,
    }
}

/// Whether the kernels, in all turns of `step`, sweep over each element of the load at `input` once.
fn is_swept_once(stage: &Stage, step: &Term, input: usize) -> bool {
    let load = &stage.terms[input];
    let placement = &stage.placements[input];
    step.as_step().is_some_and(|step| matches!(step.operation, Operation::Sweep { .. }))
        && Gauge::suits(load.dtype)
        && placement.passes == 1.0
        && !stage.passes_over_turns()
        && step.nest_labels().all(|label| load.labels.contains(label))
}

/// Whether the step at `at` is a product whose kernel, in all its turns, is given each element of the load at `input`
/// once. Only then does a count of the measured elements show that none was missed.
fn is_multiplied_once(stage: &Stage, at: usize, input: usize) -> bool {
    let step = &stage.terms[at];
    let mut lacked = step.nest_labels().filter(|label| !stage.terms[input].labels.contains(label));
    can_measure_in_product(stage, step, input)
        && [at, input].iter().all(|&term| stage.placements[term].passes == 1.0)
        && lacked.all(|&label| stage.tile_count(label) == 1)
}

/// Whether `step` is a product that can measure the term at `at`, which is one of its inputs or itself.
fn can_measure_in_product(stage: &Stage, step: &Term, at: usize) -> bool {
    step.as_step().is_some_and(|step| matches!(step.operation, Operation::Product { .. }))
        && Gauge::suits(stage.terms[at].dtype)
        && !stage.passes_over_turns()
}

fn measurer_of_result(stage: &Stage) -> Option<Measurer> {
    let result = &stage.terms[stage.result()];
    let step = result.as_step()?;
    let is_element_wise =
        step.reduced.is_empty() && matches!(step.operation, Operation::Sweep { .. });
    if !stage.target_views.is_empty() {
        // Its tiles hold more than the triangle that is stored.
        None
    } else if stage.placements[stage.result()].buffers > 0 {
        Some(Measurer::Transfers)
    } else if can_measure_in_product(stage, result, stage.result()) {
        Some(Measurer::Product)
    } else {
        (is_element_wise && !stage.passes_over_turns() && Gauge::suits(result.dtype))
            .then_some(Measurer::Kernel)
    }
}

impl TransferGauge<'_> {
    /// Adds the squares of `values`.
    pub fn add(self, values: &View<'_>) {
        self.gauge.add(sum_of_squares(self.scheduler, values));
    }
}

/// The sum of the squares of `values`, by this thread alone.
pub fn sum_of_squares(scheduler: &Scheduler, values: &View<'_>) -> f64 {
    // A complex number is two real ones.
    let mut layout = values.layout.clone();
    let real = layout.dtype.real();
    layout.shape.push(layout.dtype.size() / real.size());
    layout.strides.push(real.size() as isize);
    layout.dtype = real;

    let mut program = Program::input(0, DType::F64);
    program.append(|value| Op::Unary(Unary::AbsSquared, value), DType::F64);
    let mut sum = [0; size_of::<f64>()];
    let strides = Dims::from_elem(0, layout.shape.len());
    let sum_layout = Layout { dtype: DType::F64, shape: layout.shape.clone(), strides, offset: 0 };
    let task = Task {
        inputs: &[View { bytes: values.bytes, layout }],
        encodings: &[],
        output: ViewMut { bytes: &mut sum, layout: sum_layout },
        accumulate: false,
        last: true,
        is_symmetric: false,
    };
    let workspace = &mut [0; MIN_WORKSPACE_BYTES];
    let resources =
        Resources { team: &mut Team::default(), threads: 1, workspace, watch: &|_| true };
    scheduler.run(&Operation::Sweep { program, reduction: Reduction::Sum }, task, resources);
    f64::from_ne_bytes(sum)
}

#[cfg(test)]
mod tests {
    use einstream_backend::{Choice, Registry};

    use super::*;

    fn norm_of(dtype: DType, parts: &[&[f64]]) -> Option<f64> {
        let choice = Choice { names: None, dtype, threads: 1, spare_bytes: 0, rebalance: false };
        let scheduler = Registry { folders: &[] }.select(&choice).unwrap();
        let gauge = Gauge::default();
        for part in parts {
            let bytes: &[u8] = bytemuck::cast_slice(part);
            TransferGauge { scheduler: &scheduler, gauge: &gauge }.add(&View {
                bytes,
                layout: Layout::row_major(dtype, &[bytes.len() / dtype.size()]),
            });
        }
        gauge.norm()
    }

    #[test]
    fn the_norm_is_that_of_all_parts_in_any_order() {
        assert_eq!(norm_of(DType::F64, &[]), None);
        assert_eq!(norm_of(DType::F64, &[&[0.0]]), Some(0.0));
        assert_eq!(norm_of(DType::F64, &[&[3.0, -4.0], &[0.0], &[12.0]]), Some(13.0));
        assert_eq!(norm_of(DType::C128, &[&[3.0, -4.0, 0.0, 12.0]]), Some(13.0));
        assert_eq!(norm_of(DType::F64, &[&[1.0], &[f64::NAN]]), Some(f64::INFINITY));
        let mut parts: Vec<&[f64]> = vec![&[1e-8]; 1000];
        parts.push(&[1.0]);
        let small_first = norm_of(DType::F64, &parts);
        parts.reverse();
        assert!(small_first == norm_of(DType::F64, &parts) && small_first > Some(1.0));
    }
}
