//! The enclosures of einsums, reductions and summaries, with their own rounding.
//!
//! A sum's rounding is in proportion to the sum of its terms' absolute values. In `f64` it is allowed the roundings
//! that `docs/accuracy.md` describes. A product in `f32` has no such model: a witness has measured its error, or it
//! is allowed the worst case.

use einstream_tensor::elementwise::{Deviation, Enclosure, Format, Range, times};
use einstream_tensor::{DType, Dims, Element, Reduction, Summary};

use super::own_types::{Matrices, is_single};
use super::{Enclosing, Evidence, ProductError, Roundings};
use crate::lower::MAX_SCALING;
use crate::subscripts::Subscripts;
use crate::{Node, NodeId, NodeKind};

/// So many roundings in `f32` come to under 4%...
const MAX_SINGLE_ROUNDINGS: f64 = 2e5;

/// ...so the roundings of those add less than this factor.
const COMPOUNDING: f64 = 1.05;

/// Sums in exact arithmetic, of computed terms. Their range's `peak` and `norm` also bound the sums of the
/// terms' absolute values.
struct Sums {
    enclosure: Enclosure,
    /// The most terms in one.
    terms: f64,
    /// A bound on the partial results that the planner may make of their factors, and on what multiplies those later.
    /// That decides what an overflow or an underflow on the way can do.
    gain: f64,
}

impl Enclosing<'_> {
    /// That of the einsum, the reduction or the summary at `id`, from the `enclosures` of earlier nodes.
    pub(super) fn of_reduction(
        self,
        id: NodeId,
        enclosures: &[Enclosure],
        evidence: &Evidence,
    ) -> Enclosure {
        let node = self.graph.node(id);
        let arguments = self.graph.arguments(id);
        let dtype = self.arithmetic_of(id);
        let len = node.elements();
        let first = self.converted(arguments[0], enclosures[arguments[0]], dtype);
        let unknown = Enclosure { len, ..first.unknown() };
        // A sum that has only some of its possible terms has zeros for the others.
        let or_absent = Enclosure { range: first.range.with_zeros(), ..first };
        let along = |axes: &[usize]| -> f64 {
            axes.iter().map(|&axis| self.graph.node(arguments[0]).shape[axis] as f64).product()
        };
        let sums = match &node.kind {
            NodeKind::Contract(subscripts, _) => {
                self.of_einsum(id, subscripts, enclosures, evidence)
            }
            NodeKind::Reduce(Reduction::Sum, axes) => {
                let gain = self.gain_of(arguments[0], enclosures) * along(axes).sqrt();
                Sums { gain, ..of_disjoint_sums(first, along(axes), len) }
            }
            NodeKind::Reduce(Reduction::Min | Reduction::Max, _) => return of_extremes(first, len),
            NodeKind::Summarise(Summary::Top { .. }, _) => return of_top(first, len),
            NodeKind::Summarise(Summary::Variance { ddof, skips_nan }, axes) => {
                let has_most_terms = !skips_nan && f64::from_scalar(*ddof) <= along(axes) / 2.0;
                return of_variance(first, len, has_most_terms, evidence.roundings);
            }
            NodeKind::Summarise(Summary::Running { reduction: Reduction::Sum, .. }, axes) => {
                // Each term is in up to all the sums of its row.
                let terms = along(axes);
                of_disjoint_sums(or_absent.repeated(first.len * terms, terms), terms, len)
            }
            NodeKind::Summarise(Summary::GroupSums { .. }, axes)
                if enclosures[arguments[1]].is_exact() =>
            {
                of_disjoint_sums(or_absent, along(axes), len)
            }
            _ => return unknown,
        };
        let argument_types = || arguments.iter().map(|&id| self.graph.node(id).dtype);
        let drops_parts = !dtype.is_complex() && argument_types().any(DType::is_complex);
        if dtype.is_exact() {
            // Floats would have been truncated first.
            return if argument_types().all(DType::is_exact) { sums.enclosure } else { unknown };
        }
        let in_f64 = Format::of(DType::F64);
        match evidence.products.get(&id) {
            _ if drops_parts => unknown,
            Some(&error) => sums.rounded(in_f64, evidence.roundings).off_by(error),
            None if dtype.real() == DType::F64 => {
                sums.rounded(in_f64, evidence.roundings).enclosure
            }
            None if Matrices::of(self.graph, id).is_some() => {
                let worst = self.worst_single_roundings();
                sums.rounded(Format::of(dtype), Roundings { likely: worst, worst }).enclosure
            }
            None => unknown,
        }
    }

    /// The most roundings that a term of a product in `f32` goes through, in any order of adding: one for each term.
    /// Several products may be added into one tile, so those of all count.
    fn worst_single_roundings(self) -> f64 {
        let of_product = |(id, (node, _)): (NodeId, &(Node, _))| match &node.kind {
            NodeKind::Contract(subscripts, _) if is_single(self.arithmetic_of(id)) => {
                // One more is for a coefficient. Both parts of a complex product round, and each has twice the terms.
                (subscripts.terms() + 1.0) * if node.dtype.is_complex() { 3.0 } else { 1.0 }
            }
            _ => 0.0,
        };
        let roundings: f64 = self.graph.nodes().iter().enumerate().map(of_product).sum();
        if roundings <= MAX_SINGLE_ROUNDINGS { COMPOUNDING * roundings } else { f64::INFINITY }
    }

    /// The [gain](Sums::gain) of the node `id`, if that is an einsum. The planner may order its factors together with
    /// those of einsums among them, sum an index of one factor first, and move a coefficient into one.
    fn gain_of(self, id: NodeId, enclosures: &[Enclosure]) -> f64 {
        /// Beyond this many factors, nothing is taken to be known.
        const MAX_VISITS: usize = 1000;
        if !matches!(self.graph.node(id).kind, NodeKind::Contract(..)) {
            return 1.0;
        }
        let mut gain = MAX_SCALING;
        let mut waiting = vec![id];
        for _ in 0..MAX_VISITS {
            let Some(id) = waiting.pop() else { return gain };
            match &self.graph.node(id).kind {
                NodeKind::Contract(subscripts, _) => {
                    let arguments = self.graph.arguments(id);
                    gain *= subscripts
                        .norm_of_ones(arguments.iter().map(|&id| &self.graph.node(id).shape[..]));
                    waiting.extend(arguments);
                }
                _ => gain *= enclosures[id].range.norm.max(1.0),
            }
        }
        f64::INFINITY
    }

    fn of_einsum(
        self,
        id: NodeId,
        subscripts: &Subscripts,
        enclosures: &[Enclosure],
        evidence: &Evidence,
    ) -> Sums {
        let arguments = self.graph.arguments(id);
        // What a conversion to `f32` loses is measured with a probed product.
        let dtype =
            if evidence.products.contains_key(&id) { DType::F64 } else { self.arithmetic_of(id) };
        let factors: Dims<Enclosure> =
            arguments.iter().map(|&id| self.converted(id, enclosures[id], dtype)).collect();
        let shapes = arguments.iter().map(|&id| &self.graph.node(id).shape[..]);
        let of_ones = subscripts.norm_of_ones(shapes);
        let terms = subscripts.terms();

        // `of` of every factor but the one at `skipped`, multiplied together.
        let product = |skipped: Option<usize>, of: fn(&Enclosure) -> f64| {
            let others = factors.iter().enumerate().filter(|&(at, _)| Some(at) != skipped);
            others.map(|(_, factor)| of(factor)).fold(1.0, times)
        };
        // The sum, over the factors, of the `error` of one times `of` of the others.
        let by_errors = |error: fn(&Deviation) -> f64, of: fn(&Enclosure) -> f64| -> f64 {
            let from = |(at, factor): (usize, &Enclosure)| match error(&factor.error) {
                0.0 => 0.0,
                error => times(error, product(Some(at), of)),
            };
            factors.iter().enumerate().map(from).sum()
        };
        let peak = times(terms, product(None, |x| x.range.peak()));
        let is_positive = factors.iter().all(|factor| factor.range.low >= 0.0);
        let growth = product(None, |x| 1.0 + x.error.relative);
        let relative = factors.iter().map(|factor| factor.error.relative).sum::<f64>();
        let mut norm = times(of_ones, product(None, |x| x.range.norm));
        if let Some(&greatest) = evidence.batch_norms.get(&id) {
            let smaller = Matrices::of(self.graph, id).expect("it is a batch of products").smaller;
            // The witness has seen the computed factor.
            let greatest = greatest + factors[smaller].error.norm;
            norm = norm.min(times(greatest, factors[1 - smaller].range.norm));
        }
        let enclosure = Enclosure {
            len: self.graph.node(id).elements(),
            is_complex: factors.iter().any(|factor| factor.is_complex),
            // The norms are bounded by Cauchy–Schwarz.
            range: Range { norm, ..Range::between(if is_positive { 0.0 } else { -peak }, peak) },
            error: Deviation {
                relative: if is_positive || relative == 0.0 {
                    relative * growth
                } else {
                    f64::INFINITY
                },
                floor: times(terms * growth, by_errors(|error| error.floor, |x| x.range.peak())),
                peak: times(terms, by_errors(|error| error.peak, |x| x.range.peak())),
                norm: times(of_ones, by_errors(|error| error.norm, |x| x.range.norm)),
                sum: f64::INFINITY,
            },
            ceiling: Enclosure::ceiling_after(&factors),
        };
        let gain = self.gain_of(id, enclosures);
        Sums { enclosure: enclosure.tightened(), terms, gain }
    }
}

/// `len` sums of so many `terms` each, among which every element of `x` appears at most once.
fn of_disjoint_sums(x: Enclosure, terms: f64, len: f64) -> Sums {
    let Enclosure { range, error, .. } = x;
    let keeps_relative = range.has_one_sign() || error.relative == 0.0;
    let enclosure = Enclosure {
        len,
        is_complex: x.is_complex,
        range: Range {
            norm: times(terms.sqrt(), range.norm),
            ..Range::between(times(terms, range.low), times(terms, range.high))
        },
        error: Deviation {
            relative: if keeps_relative { error.relative } else { f64::INFINITY },
            floor: times(terms, error.floor),
            peak: times(terms, error.peak),
            norm: times(terms.sqrt(), error.norm),
            sum: error.sum,
        },
        ceiling: Enclosure::ceiling_after(&[x]),
    };
    Sums { enclosure: enclosure.tightened(), terms, gain: 1.0 }
}

impl Sums {
    /// The same, as they are computed in `format`.
    fn rounded(mut self, format: Format, roundings: Roundings) -> Self {
        let Enclosure { range, error, len, .. } = self.enclosure;
        let lost = times(self.terms * format.tiny, self.gain);
        let likely = roundings.likely * format.unit_roundoff;
        let worst = roundings.worst * format.unit_roundoff;
        // Where nothing cancels, every rounding may go the same way.
        let (share, relative) =
            if range.has_one_sign() { (worst, worst) } else { (likely, f64::INFINITY) };
        let moved = ProductError {
            peak: times(share, range.peak()) + lost,
            norm: times(share, range.norm) + times(lost, len.sqrt()),
        };
        let is_in_range = range.peak().max(self.gain) < format.max / 4.0;
        self.enclosure = widened(self.enclosure, moved);
        self.enclosure.error.relative = error.relative + relative * (1.0 + error.relative);
        self.enclosure.error.floor = error.floor * (1.0 + worst) + lost;
        if range.has_one_sign() {
            let lowered = |x: f64| (x * (1.0 - worst) - lost).max(0.0);
            let bound = &mut self.enclosure.range;
            if range.low >= 0.0 {
                bound.low = lowered(range.low);
            } else {
                bound.high = -lowered(-range.high);
            }
        }
        if !is_in_range {
            self.enclosure.ceiling = 0.0;
        }
        self
    }

    /// The enclosure of a product that was measured to be off from these sums by `error`.
    fn off_by(self, error: ProductError) -> Enclosure {
        if error.norm.is_finite() && error.peak.is_finite() {
            // A finite measurement shows that the product is finite.
            Enclosure { ceiling: f64::INFINITY, ..widened(self.enclosure, error) }
        } else {
            self.enclosure.unknown()
        }
    }
}

/// `x` after its elements have `moved`, either way.
fn widened(x: Enclosure, moved: ProductError) -> Enclosure {
    Enclosure {
        range: Range {
            norm: x.range.norm + moved.norm,
            ..Range::between(x.range.low - moved.peak, x.range.high + moved.peak)
        },
        error: Deviation {
            peak: x.error.peak + moved.peak,
            norm: x.error.norm + moved.norm,
            ..Deviation::UNKNOWN
        },
        ..x
    }
}

/// `len` of the least or the greatest of `x`. Each is off by no more than one of its candidates.
fn of_extremes(x: Enclosure, len: f64) -> Enclosure {
    let is_sure = x.is_exact() || (x.is_intact() && !x.is_complex);
    Enclosure { len, ..if is_sure { x } else { x.unknown() } }
}

/// The first few of `x`, as complex numbers with their indices. Sorting makes no error larger. The bound is that
/// of the values, and the indices have none.
fn of_top(x: Enclosure, len: f64) -> Enclosure {
    let extremes = of_extremes(x, len);
    let error = if x.is_exact() { x.error } else { extremes.error.with_slope(1.0) };
    Enclosure { range: Range::ANY, error, ..extremes }
}

/// The variances of `x`. `has_most_terms` if they are divided by at least half the number of their terms.
fn of_variance(x: Enclosure, len: f64, has_most_terms: bool, roundings: Roundings) -> Enclosure {
    let format = Format::of(DType::F64);
    let peak = x.range.peak();
    let high = if has_most_terms { 2.0 * times(peak, peak) } else { f64::INFINITY };
    // The deviations are summed in short runs, as any sum's terms are, and their squares do not cancel.
    let relative = 2.0 * roundings.worst * format.unit_roundoff;
    let floor = roundings.worst * format.tiny;
    let error = if x.is_exact() {
        Deviation { relative, floor, ..Deviation::UNKNOWN }
    } else if has_most_terms && x.is_intact() {
        // A standard deviation is at most √2 times the peak, and moves by at most √2 times what the values do.
        let peak = 4.0 * times(peak, x.error.peak) + times(relative, high) + floor;
        Deviation { peak, ..Deviation::UNKNOWN }
    } else {
        Deviation::UNKNOWN
    };
    let is_in_range = high * x.len < format.max / 4.0 && x.is_intact();
    Enclosure {
        len,
        is_complex: false,
        range: Range::between(0.0, high * (1.0 + relative) + floor),
        error,
        ceiling: if is_in_range { f64::INFINITY } else { 0.0 },
    }
}
