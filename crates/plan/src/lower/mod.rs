//! Lowering: from the graph to labelled terms.
//!
//! The walk starts at the result and tells each node which labels its axes have and which of their
//! indices are wanted. So transposes vanish, and slices reach the sources.

mod contract;
mod value;

use std::collections::HashMap;

use einstream_tensor::{
    ArrayInfo, Binary, DType, Dims, IndexMap, Medium, Op, Reduction, Stride, Unary,
};

use crate::graph::{Function, Graph, NodeId, NodeKind};
use crate::order::Orders;
use crate::plan::ArrayId;
use crate::term::{Forest, Label, Load, Root, Term};
use crate::{Request, Rungs};
use value::Value;

/// A chain of nodes is broken by a temporary at this length, which bounds the recursion.
const MAX_DEPTH: usize = 100;

/// How often a cheap element-wise node is computed again rather than stored.
const MAX_RECOMPUTES: usize = 4;

/// Lowering starts again for each node that must be stored. After this many, the graph is taken for
/// an unrolled loop: all its shared sums are stored at once, and each pass finds all the nodes that
/// it can.
const MAX_RESTARTS: usize = 16;

/// A view is read piecemeal, however slow that is, if less than this share of it is wanted.
const MIN_STORED_SHARE: f64 = 0.02;

/// What a consumer wants of one axis of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Axis {
    /// `None` if a single index is wanted.
    label: Option<Label>,
    indices: Stride,
}

impl Axis {
    const FIRST: Self = Self { label: None, indices: Stride { start: 0, step: 1, len: 1 } };
}

/// This node is needed in two different ways, or reshaped: it must become a temporary.
struct MustStore(NodeId);

type Lowered<T> = Result<T, MustStore>;

struct Lowering<'a> {
    graph: &'a Graph,
    orders: &'a mut Orders,
    forest: Forest,
    rungs: Rungs,
    /// By node: its number as a temporary, once that is lowered.
    temporaries: Vec<Option<usize>>,
    /// By node: how many nodes use it.
    uses: Vec<usize>,
    /// By node: in how many ways it was lowered.
    visits: Vec<usize>,
    values: HashMap<(NodeId, Dims<Axis>), Value>,
    loads: HashMap<Load, usize>,
    /// The nodes that must be stored, if the pass goes on to find more.
    to_store: Option<&'a mut Vec<NodeId>>,
}

/// Lowers the request's graph, with contractions in the order that `orders` gives.
pub fn lower(request: &Request, orders: &mut Orders) -> Forest {
    let graph = &request.graph.without_duplicates();
    let count = graph.nodes.len();
    let (mut is_stored, mut depths, mut uses) =
        (vec![false; count], vec![0; count], vec![0; count]);
    for (id, (_, arguments)) in graph.nodes.iter().enumerate() {
        let depth = arguments.iter().map(|&argument| depths[argument] + 1).max().unwrap_or(0);
        is_stored[id] = depth >= MAX_DEPTH;
        depths[id] = depth % MAX_DEPTH;
        arguments.iter().for_each(|&argument| uses[argument] += 1);
    }
    for restart in 0.. {
        if restart == MAX_RESTARTS {
            for (id, (node, _)) in graph.nodes.iter().enumerate() {
                is_stored[id] |= uses[id] > 1
                    && matches!(node.kind, NodeKind::Contract(..) | NodeKind::Reduce(..));
            }
        }
        let mut to_store = Vec::new();
        let lowering = Lowering {
            graph,
            orders,
            forest: Forest::default(),
            rungs: request.rungs,
            temporaries: vec![None; count],
            uses: uses.clone(),
            visits: vec![0; count],
            values: HashMap::new(),
            loads: HashMap::new(),
            to_store: (restart >= MAX_RESTARTS).then_some(&mut to_store),
        };
        match lowering.all(&is_stored, &request.output) {
            Ok(forest) if to_store.is_empty() => return forest,
            Ok(_) => to_store.into_iter().for_each(|id| is_stored[id] = true),
            Err(MustStore(id)) => is_stored[id] = true,
        }
    }
    unreachable!("each restart stores one more node")
}

impl Lowering<'_> {
    fn all(mut self, is_stored: &[bool], output: &ArrayInfo) -> Lowered<Forest> {
        let last = self.graph.nodes.len() - 1;
        if output.shape.contains(&0) {
            return Ok(self.forest);
        }
        for id in
            (0..last).filter(|&id| is_stored[id] && !self.graph.nodes[id].0.shape.contains(&0))
        {
            self.root(id, &self.temporary_info(id))?;
            self.temporaries[id] = Some(self.forest.roots.len() - 1);
        }
        self.root(last, output)?;
        Ok(self.forest)
    }

    fn temporary_info(&self, id: NodeId) -> ArrayInfo {
        let node = &self.graph.nodes[id].0;
        ArrayInfo::new(self.rungs.arithmetic(node.dtype), &node.shape, Medium::Plain)
    }

    /// Lowers all of a node as the contents of an array like `target`.
    fn root(&mut self, id: NodeId, target: &ArrayInfo) -> Lowered<()> {
        let axes: Dims<Axis> =
            target.shape.iter().map(|&extent| self.new_axis(extent, None)).collect();
        let value = self.node(id, &axes)?;
        let labels = target.order.iter().filter_map(|&axis| axes[axis].label).collect();
        let term = self.finish_root(value, labels, target.dtype);
        self.forest.roots.push(Root { term, axes: axes.iter().map(|axis| axis.label).collect() });
        Ok(())
    }

    fn new_axis(&mut self, extent: usize, letter: Option<char>) -> Axis {
        let label = (extent != 1).then(|| {
            self.forest.extents.push(extent);
            self.forest.letters.push(letter);
            self.forest.extents.len() - 1
        });
        Axis { label, indices: Stride::whole(extent) }
    }

    fn node(&mut self, id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let key = (id, Dims::from(axes));
        if let Some(value) = self.values.get(&key) {
            return Ok(value.clone());
        }
        let value = match (self.new_value(id, axes), &mut self.to_store) {
            // This pass will be thrown away, so any value of the right kind will do.
            (Err(MustStore(stored)), Some(to_store)) => {
                to_store.push(stored);
                Value::zeros(labels_of(axes), self.rungs.arithmetic(self.graph.nodes[id].0.dtype))
            }
            (value, _) => value?,
        };
        self.values.insert(key, value.clone());
        Ok(value)
    }

    fn new_value(&mut self, id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let (node, arguments) = &self.graph.nodes[id];
        Ok(match &node.kind {
            _ if self.temporaries[id].is_some() => self.load(id, axes)?,
            NodeKind::Source(_)
            | NodeKind::View(IndexMap::Reshape(_) | IndexMap::UnpackTril(_)) => {
                self.load(id, axes)?
            }
            &NodeKind::Constant(value) => Value::constant(value, self.rungs.arithmetic(node.dtype)),
            NodeKind::View(IndexMap::Slice(slices)) => {
                let narrowed = axes
                    .iter()
                    .zip(slices)
                    .map(|(axis, slice)| Axis { indices: slice.then(&axis.indices), ..*axis });
                self.node(arguments[0], &narrowed.collect::<Dims<_>>())?
            }
            NodeKind::View(IndexMap::Axes(sources)) => {
                let mut inner =
                    Dims::from_elem(Axis::FIRST, self.graph.nodes[arguments[0]].0.shape.len());
                for (source, axis) in sources.iter().zip(axes) {
                    source.iter().for_each(|&source| inner[source] = *axis);
                }
                self.node(arguments[0], &inner)?
            }
            &NodeKind::Map(function) => {
                let is_costly = matches!(
                    function,
                    Function::Unary(Unary::Exp) | Function::Binary(Binary::Power)
                );
                self.visit(id, if is_costly { 1 } else { MAX_RECOMPUTES })?;
                self.map(id, function, axes)?
            }
            NodeKind::Contract(..) => self.contract(id, axes, labels_of(axes))?,
            NodeKind::Reduce(reduction, reduced) => {
                self.visit(id, 1)?;
                self.reduce(id, *reduction, reduced, axes)?
            }
        })
    }

    /// Notes that a node is computed once more, which it may be `limit` times.
    fn visit(&mut self, id: NodeId, limit: usize) -> Lowered<()> {
        self.visits[id] += 1;
        if self.visits[id] > limit { Err(MustStore(id)) } else { Ok(()) }
    }

    /// Reads a source or a temporary, through any views that stand on it.
    fn load(&mut self, mut id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let (outermost, mut views) = (&self.graph.nodes[id].0, Vec::new());
        if !axes
            .iter()
            .zip(&outermost.shape)
            .all(|(axis, &extent)| axis.indices == Stride::whole(extent))
        {
            views.push(IndexMap::Slice(axes.iter().map(|axis| axis.indices).collect()));
        }
        // The node below each view.
        let mut bases = vec![id; views.len()];
        let (array, info) = loop {
            match (&self.graph.nodes[id], self.temporaries[id]) {
                (_, Some(number)) => break (ArrayId::Temporary(number), self.temporary_info(id)),
                ((node, arguments), None) => match &node.kind {
                    &NodeKind::Source(number) => {
                        break (ArrayId::Source(number), self.graph.sources[number].clone());
                    }
                    NodeKind::View(map) => {
                        views.push(map.clone());
                        id = arguments[0];
                        bases.push(id);
                    }
                    _ => return Err(MustStore(id)),
                },
            }
        };
        views.reverse();
        let is_coded = info.medium == Medium::Coded;
        let wanted: f64 = axes.iter().map(|axis| axis.indices.len as f64).product();
        let mut info = info;
        for (view, &base) in views.iter().zip(bases.iter().rev()) {
            let seen = view.describe(&info);
            // These views read in many small pieces, which is ruinous if each decodes a chunk or
            // runs against the order of storage. A plain row-major copy is then made first.
            if matches!(view, IndexMap::Reshape(_) | IndexMap::UnpackTril(_))
                && seen.layout.is_none()
                && wanted * info.dtype.size() as f64 >= MIN_STORED_SHARE * info.bytes()
            {
                let is_row_major =
                    info.order.iter().filter(|&&axis| info.shape[axis] > 1).is_sorted();
                if is_coded || (matches!(view, IndexMap::Reshape(_)) && !is_row_major) {
                    return Err(MustStore(base));
                }
            }
            info = seen;
        }
        let load = Load { array, views, axes: axes.iter().map(|axis| axis.label).collect(), info };
        let terms = &mut self.forest.terms;
        let term = *self.loads.entry(load).or_insert_with_key(|load| {
            terms.push(Term::load(load.clone()));
            terms.len() - 1
        });
        let value = self.value_of(term);
        let dtype = self.rungs.arithmetic(value.program.dtype());
        Ok(value.converted(dtype))
    }

    fn map(&mut self, id: NodeId, function: Function, axes: &[Axis]) -> Lowered<Value> {
        let (node, arguments) = &self.graph.nodes[id];
        let dtype = self.rungs.arithmetic(node.dtype);
        let mut values = Dims::<Value>::new();
        for &argument in arguments {
            let shape = &self.graph.nodes[argument].0.shape;
            let own = axes[axes.len() - shape.len()..].iter().zip(shape);
            let own: Dims<Axis> =
                own.map(|(&axis, &extent)| if extent == 1 { Axis::FIRST } else { axis }).collect();
            values.push(self.node(argument, &own)?);
        }
        let value = values.remove(0);
        Ok(match function {
            Function::Cast if self.rungs.has_tolerance && !dtype.is_exact() => {
                value.converted(dtype)
            }
            Function::Cast => value.rounded_to(node.dtype).converted(dtype),
            Function::Unary(function @ (Unary::Abs | Unary::AbsSquared)) => {
                value.then(|a| Op::Unary(function, a), dtype)
            }
            Function::Unary(function) => {
                value.converted(dtype).then(|a| Op::Unary(function, a), dtype)
            }
            Function::Binary(function) => {
                self.combine(function, value.converted(dtype), values.remove(0).converted(dtype))
            }
        })
    }

    fn reduce(
        &mut self,
        id: NodeId,
        reduction: Reduction,
        reduced: &[usize],
        axes: &[Axis],
    ) -> Lowered<Value> {
        let (node, arguments) = &self.graph.nodes[id];
        let argument = &self.graph.nodes[arguments[0]].0;
        let mut inner = Dims::from(axes);
        for &axis in reduced {
            if argument.shape[axis] == 0 {
                return Ok(Value::zeros(labels_of(axes), self.rungs.arithmetic(node.dtype)));
            }
            inner.insert(axis, self.new_axis(argument.shape[axis], None));
        }
        if reduction == Reduction::Sum && self.is_mergeable(arguments[0], node.dtype) {
            return self.contract(arguments[0], &inner, labels_of(axes));
        }
        let value = self.node(arguments[0], &inner)?;
        Ok(self.reduced(value, reduction, &labels_of(axes)))
    }

    /// Whether a node is an einsum that its only consumer, computing in `dtype`, may absorb.
    fn is_mergeable(&self, id: NodeId, dtype: DType) -> bool {
        let node = &self.graph.nodes[id].0;
        matches!(node.kind, NodeKind::Contract(_, None))
            && self.rungs.arithmetic(node.dtype) == self.rungs.arithmetic(dtype)
            && self.uses[id] == 1
            && self.temporaries[id].is_none()
    }
}

/// The distinct labels of `axes`.
fn labels_of(axes: &[Axis]) -> Dims<Label> {
    let mut labels = Dims::new();
    for label in axes.iter().filter_map(|axis| axis.label) {
        if !labels.contains(&label) {
            labels.push(label);
        }
    }
    labels
}
