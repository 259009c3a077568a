//! A bound on the error of any job, from a few numbers that its run measures on the way.
//!
//! No probe reaches through `tanh(a @ b)`, and computing its magnitude costs more than the job. But `tanh` makes
//! no error larger, so the error of `a @ b` bounds that of the result. Each node therefore gets an
//! [`Enclosure`] from those of its arguments. Where that alone is too loose, the run has *witnesses*: small side
//! results, such as the least of a divisor's elements, or what a probe shows of one product.
//!
//! | File | Its job |
//! |---|---|
//! | this one | Goes through the nodes |
//! | `sums.rs` | The rules of einsums, reductions and summaries. Element-wise work has its own in the table |
//! | `own_types.rs` | The form in which a job keeps its `f32`, and can still be enclosed |
//! | `witnesses.rs` | Which witnesses a job needs, and the graph that computes them |
//! | `typical.rs` | What they would show of typical data, which that choice goes by |

mod own_types;
mod sums;
#[cfg(test)]
mod tests;
mod typical;
mod witnesses;

use std::collections::BTreeMap;

use einstream_tensor::elementwise::{Deviation, Enclosure, Format, Measurement, Range};
use einstream_tensor::types::Complex64;
use einstream_tensor::{Binary, DType, Dims, Element, Elementwise, IndexMap, Scalar, Unary};

use super::norm_bounds::max_repeats;
use crate::graph::is_top;
use crate::{Function, Graph, Node, NodeId, NodeKind, Rungs};
pub use own_types::{in_own_types, rounds_only_its_result};
pub use witnesses::{Outlook, Witness, root_of_squares};

/// How many roundings the error of one element of a result comes to, along its plan's sums.
#[derive(Clone, Copy)]
pub struct Roundings {
    /// If they fall either way at random, so that k additions come to 2√k.
    pub likely: f64,
    /// If they all go one way.
    pub worst: f64,
}

/// Bounds on how far a computed product is from the exact product of its computed factors.
#[derive(Clone, Copy, Debug)]
pub struct ProductError {
    /// On the Frobenius norm of the differences.
    pub norm: f64,
    /// On each of them.
    pub peak: f64,
}

/// What is known of one run of a job.
#[derive(Clone)]
pub struct Evidence {
    /// By node.
    pub measurements: Vec<Measurement>,
    /// By the node of each product in `f32`.
    pub products: BTreeMap<NodeId, ProductError>,
    /// By the node of a batch of products: the greatest norm among the matrices of its smaller factor.
    pub batch_norms: BTreeMap<NodeId, f64>,
    /// The norm of the computed result, or infinity.
    pub result_norm: f64,
    /// Those of the sums in `f64`.
    pub roundings: Roundings,
}

/// A job, and the arithmetic that it is computed in.
#[derive(Clone, Copy)]
pub struct Enclosing<'a> {
    /// The job.
    pub graph: &'a Graph,
    /// [`Rungs::WIDE`], or the default for a graph that [`in_own_types`] has made.
    pub rungs: Rungs,
    /// Whether its products in `f32` are probed.
    pub has_probes: bool,
}

impl Enclosing<'_> {
    /// That of a run of which only the `roundings` are known.
    pub fn no_evidence(self, roundings: Roundings) -> Evidence {
        Evidence {
            measurements: vec![Measurement::NONE; self.graph.nodes().len()],
            products: BTreeMap::new(),
            batch_norms: BTreeMap::new(),
            result_norm: f64::INFINITY,
            roundings,
        }
    }

    /// A bound on the Frobenius norm of the error of the result, if that is finite. It leaves out the
    /// rounding to a narrower type than the result is computed in.
    pub fn error(self, evidence: &Evidence) -> f64 {
        self.enclosures(evidence)[self.graph.result_id()].error.norm
    }

    /// By node.
    fn enclosures(self, evidence: &Evidence) -> Vec<Enclosure> {
        let last_computed = self.last_computed();
        let mut enclosures: Vec<Enclosure> = Vec::with_capacity(self.graph.nodes().len());
        for (id, (node, arguments)) in self.graph.nodes().iter().enumerate() {
            let mut measured = evidence.measurements[id];
            if id == last_computed {
                measured.norm = measured.norm.min(evidence.result_norm);
            }
            let given: Dims<Enclosure> = arguments.iter().map(|&id| enclosures[id]).collect();
            let (unrounded, roundings) = match &node.kind {
                NodeKind::Source(_) => (of_type(node), 0.0),
                NodeKind::Constant(value) => (self.of_constant(*value, node), 0.0),
                NodeKind::View(map) => (of_view(map, given[0], node), 0.0),
                NodeKind::Map(Function::Cast) => self.of_cast(id, given[0]),
                NodeKind::Map(_) => self.of_operation(id, &given),
                NodeKind::Contract(..) | NodeKind::Reduce(..) | NodeKind::Summarise(..) => {
                    (self.of_reduction(id, &enclosures, evidence), 0.0)
                }
            };
            let is_kept = matches!(node.kind, NodeKind::Constant(_) | NodeKind::View(_));
            let typed = if is_kept { unrounded } else { as_type_of(node, unrounded) };
            let roundings = if node.dtype.is_exact() { 0.0 } else { roundings };
            enclosures.push(typed.rounded(self.format_of(id), roundings, measured));
        }
        enclosures
    }

    /// The type that the node `id` is computed in.
    fn arithmetic_of(self, id: NodeId) -> DType {
        self.rungs.arithmetic(self.graph.node(id).dtype)
    }

    fn format_of(self, id: NodeId) -> Format {
        Format::of(self.arithmetic_of(id))
    }

    /// The node whose elements the result has, but for rounding and their order.
    fn last_computed(self) -> NodeId {
        let mut id = self.graph.result_id();
        loop {
            let node = self.graph.node(id);
            let keeps_elements = match node.kind {
                NodeKind::View(IndexMap::Axes(_) | IndexMap::Reshape(_)) => true,
                NodeKind::Map(Function::Cast) => {
                    let from = self.graph.node(self.graph.arguments(id)[0]).dtype;
                    !node.dtype.is_exact() && (node.dtype.is_complex() || !from.is_complex())
                }
                _ => false,
            };
            if !keeps_elements {
                return id;
            }
            id = self.graph.arguments(id)[0];
        }
    }

    fn of_constant(self, value: Scalar, node: &Node) -> Enclosure {
        let exact = Complex64::from_scalar(value);
        let mut bytes = [0; size_of::<Complex64>()];
        let arithmetic = self.rungs.arithmetic(node.dtype);
        value.write(arithmetic, &mut bytes);
        let computed = Complex64::from_scalar(Scalar::read(arithmetic, &bytes));
        let mut enclosure = Enclosure::exact(1.0, exact.im != 0.0);
        // An infinity or a NaN is one in every type.
        if !exact.is_finite() {
            return enclosure;
        }
        let sizes = [exact.norm(), computed.norm()];
        let [a, b] = if enclosure.is_complex { sizes } else { [exact.re, computed.re] };
        enclosure.range =
            Range { least: sizes[0].min(sizes[1]), ..Range::between(a.min(b), a.max(b)) };
        if enclosure.is_complex {
            enclosure.range = enclosure.range.with_any_sign();
        }
        if !computed.is_finite() {
            return enclosure.unknown();
        }
        if computed != exact {
            enclosure.error = Deviation { peak: (computed - exact).norm(), ..Deviation::UNKNOWN };
        }
        enclosure
    }

    /// The enclosure of the conversion `id` before it rounds, and the number of its roundings.
    fn of_cast(self, id: NodeId, given: Enclosure) -> (Enclosure, f64) {
        let node = self.graph.node(id);
        let argument = self.graph.arguments(id)[0];
        if node.dtype.is_exact() {
            // It may truncate, or wrap around.
            return (if given.is_exact() { of_type(node) } else { given.unknown() }, 0.0);
        }
        let converted = if given.is_complex && !node.dtype.is_complex() {
            (Unary::Real.row().error.enclosure)(&[given], self.format_of(id))
        } else {
            given
        };
        let rounds = self.rounds_in_conversion(argument, given, self.format_of(id));
        (converted, f64::from(rounds))
    }

    /// Whether elements of the node `id`, which has this `enclosure`, may change as they are put in `format`.
    fn rounds_in_conversion(self, id: NodeId, enclosure: Enclosure, format: Format) -> bool {
        if self.graph.node(id).dtype.is_exact() {
            enclosure.range.peak() > 1.0 / format.unit_roundoff
        } else {
            format.unit_roundoff > self.format_of(id).unit_roundoff
        }
    }

    /// The `enclosure` of the node `id` once it is converted for an operation that works in `dtype`.
    fn converted(self, id: NodeId, enclosure: Enclosure, dtype: DType) -> Enclosure {
        let format = Format::of(dtype);
        if !dtype.is_exact() && self.rounds_in_conversion(id, enclosure, format) {
            enclosure.rounded(format, 1.0, Measurement::NONE)
        } else {
            enclosure
        }
    }

    /// The enclosure of the element-wise operation `id` before it rounds, and the number of its roundings.
    fn of_operation(self, id: NodeId, given: &[Enclosure]) -> (Enclosure, f64) {
        let node = self.graph.node(id);
        let ids = self.graph.arguments(id);
        let promoted = DType::promote(ids.iter().map(|&id| self.graph.node(id).dtype));
        let (operation, arity) = self.as_computed(id);
        let row = operation.row();
        let working_type = self.rungs.arithmetic(row.types.computed(promoted));
        let len = node.elements();
        let argument = |(&id, &enclosure): (&NodeId, &Enclosure)| {
            self.converted(id, enclosure, working_type).repeated(len, len / enclosure.len.max(1.0))
        };
        let arguments: Dims<Enclosure> = ids.iter().zip(given).take(arity).map(argument).collect();
        // Rounding may change which values are the first, and nothing bounds how far their indices then move.
        let is_unsure_index = operation == Elementwise::Unary(Unary::Imag)
            && !arguments[0].is_exact()
            && is_top(self.graph.nodes(), ids[0]);
        // Real numbers in a complex type would take the rule of a real function, such as `sqrt(-1)`.
        let is_secretly_complex = promoted.is_complex() && !arguments.iter().any(|x| x.is_complex);
        if is_unsure_index || (is_secretly_complex && row.cost.is_worth_storing) {
            return (arguments[0].unknown(), 0.0);
        }
        let is_real_abs = operation == Elementwise::Unary(Unary::Abs) && !promoted.is_complex();
        let roundings = if is_real_abs { 0.0 } else { row.roundings(promoted) };
        ((row.error.enclosure)(&arguments, Format::of(working_type)), roundings)
    }

    /// The operation whose rule suits the element-wise node `id`, and how many of its arguments that takes.
    fn as_computed(self, id: NodeId) -> (Elementwise, usize) {
        let operation = self.graph.node(id).elementwise().expect("the node is element-wise");
        let arguments = self.graph.arguments(id);
        let last = &self.graph.node(arguments[arguments.len() - 1]).kind;
        let unary = match (operation, last) {
            // Only a NaN differs from itself.
            (Elementwise::Binary(Binary::Equal | Binary::NotEqual), _)
                if arguments[0] == arguments[1] =>
            {
                Some(Unary::IsNan)
            }
            _ if self.graph.node(id).dtype.is_complex() => None,
            (Elementwise::Binary(Binary::Multiply), _) if arguments[0] == arguments[1] => {
                Some(Unary::AbsSquared)
            }
            (Elementwise::Binary(Binary::Power), NodeKind::Constant(exponent)) => match exponent {
                Scalar::Int(2) | Scalar::Real(2.0) => Some(Unary::AbsSquared),
                Scalar::Real(0.5) => Some(Unary::Sqrt),
                _ => None,
            },
            _ => None,
        };
        unary.map_or((operation, arguments.len()), |unary| (Elementwise::Unary(unary), 1))
    }
}

/// What its type alone says of `node`, if that is exact.
fn of_type(node: &Node) -> Enclosure {
    let limit = 256f64.powi(node.dtype.size() as i32);
    let range = match node.dtype {
        DType::Bool => Range::between(0.0, 1.0),
        dtype if dtype.is_exact() => Range::between(-limit, limit),
        _ => Range::ANY,
    };
    Enclosure { range, ..Enclosure::exact(node.elements(), node.dtype.is_complex()) }
}

/// `enclosure`, which a rule gave for `node`, as the type of that holds it.
fn as_type_of(node: &Node, enclosure: Enclosure) -> Enclosure {
    /// Up to this size, arithmetic on integers has not wrapped around.
    const MAX_UNWRAPPED: f64 = (1u64 << 62) as f64;
    let is_complex = node.dtype.is_complex();
    let enclosure = Enclosure { len: node.elements(), is_complex, ..enclosure };
    if is_complex {
        Enclosure { range: enclosure.range.with_any_sign(), ..enclosure }
    } else if !node.dtype.is_exact() {
        enclosure
    } else if !enclosure.is_exact() {
        enclosure.unknown()
    } else if (node.dtype == DType::I64 && enclosure.range.peak() <= MAX_UNWRAPPED)
        || (enclosure.range.low, enclosure.range.high) == (1.0, 1.0)
    {
        enclosure
    } else {
        of_type(node)
    }
}

fn of_view(map: &IndexMap, given: Enclosure, node: &Node) -> Enclosure {
    let len = node.elements();
    match map {
        IndexMap::Slice(_) | IndexMap::Axes(_) | IndexMap::Reshape(_) | IndexMap::PackTril(..) => {
            given.repeated(len, 1.0)
        }
        IndexMap::UnpackTril(..) => {
            Enclosure { range: given.range.with_any_sign().with_zeros(), ..given }
                .repeated(len, 2.0)
        }
        IndexMap::Take(_, picks) => {
            let has_gaps = picks.picked_len() < picks.len();
            let range = if has_gaps { given.range.with_zeros() } else { given.range };
            Enclosure { range, ..given }.repeated(len, max_repeats(picks))
        }
    }
}
