//! An einsum whose subscripts say which axes are packed.
//!
//! With brackets for a packed pair, `[[pq][rs]],ri,sj->[pq]ij` reads an array with one axis, and makes one
//! with three.

use einstream_tensor::{Binary, DType, Dims, IndexMap, Triangle};

use crate::graph::{Graph, Node, NodeId, NodeKind};
use crate::order::{Network, least_flops};
use crate::subscripts::Subscripts;

/// An einsum of more operands is left as it is: each rule is judged by a search for the best order.
const MAX_OPERANDS: usize = 8;

/// The subscript of one stored axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Axis {
    Index(usize),
    Pair(Triangle, Box<[Axis; 2]>),
}

/// A pair of two plain indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexPair {
    pub triangle: Triangle,
    pub indices: [usize; 2],
}

#[derive(Clone, Debug)]
pub struct Factor {
    pub node: NodeId,
    /// By axis of the node.
    pub axes: Vec<Axis>,
}

#[derive(Clone, Debug)]
pub struct Einsum {
    pub factors: Vec<Factor>,
    pub output: Vec<Axis>,
    /// By index. Some may be out of use.
    pub extents: Vec<usize>,
    pub letters: Vec<Option<char>>,
    pub dtype: DType,
}

impl IndexPair {
    pub fn axis(self) -> Axis {
        Axis::Pair(self.triangle, Box::new(self.indices.map(Axis::Index)))
    }

    /// Whether a stored pair has the same elements as this one would.
    pub fn is_like(self, other: Self) -> bool {
        let [p, q] = self.indices;
        self == other
            || (self.triangle == Triangle::Symmetric && other == Self { indices: [q, p], ..self })
    }
}

/// The plain indices of `axes`, in the order that unpacking gives.
pub fn indices(axes: &[Axis]) -> Dims<usize> {
    let of_axis = |axis: &Axis| match axis {
        Axis::Index(index) => Dims::from_elem(*index, 1),
        Axis::Pair(_, halves) => indices(&halves[..]),
    };
    axes.iter().flat_map(of_axis).collect()
}

/// The innermost pairs of `axes`, but for those with an index that is there twice.
pub fn index_pairs(axes: &[Axis]) -> Vec<IndexPair> {
    fn collect(axes: &[Axis], pairs: &mut Vec<IndexPair>) {
        for axis in axes {
            let Axis::Pair(triangle, halves) = axis else { continue };
            match **halves {
                // The rules need a matrix's mirror image, which a half lacks.
                [Axis::Index(_), Axis::Index(_)] if *triangle == Triangle::Half => {}
                [Axis::Index(p), Axis::Index(q)] => {
                    pairs.push(IndexPair { triangle: *triangle, indices: [p, q] })
                }
                _ => collect(&halves[..], pairs),
            }
        }
    }
    let mut pairs = Vec::new();
    collect(axes, &mut pairs);
    let all = indices(axes);
    pairs.retain(|pair| {
        pair.indices.iter().all(|index| all.iter().filter(|&other| other == index).count() == 1)
    });
    pairs
}

/// Puts `new` in place of `old`, at any depth of `axes`.
pub fn replace(axes: &mut [Axis], old: &Axis, new: &Axis) {
    for axis in axes {
        if axis == old {
            *axis = new.clone();
        } else if let Axis::Pair(_, halves) = axis {
            replace(&mut halves[..], old, new);
        }
    }
}

/// Whether `axes` are `others` under `names`, which are by index, and gain those that they lack.
fn rename(axes: &[Axis], others: &[Axis], names: &mut [Option<usize>]) -> bool {
    let mut is_renamed = |(axis, other): (&Axis, &Axis)| match (axis, other) {
        (&Axis::Index(index), &Axis::Index(name)) => {
            let is_free = names[index].is_none() && !names.contains(&Some(name));
            if is_free {
                names[index] = Some(name);
            }
            names[index] == Some(name)
        }
        (Axis::Pair(a, halves), Axis::Pair(b, others)) => {
            a == b && rename(&halves[..], &others[..], names)
        }
        _ => false,
    };
    axes.len() == others.len() && axes.iter().zip(others).all(&mut is_renamed)
}

/// `axes` with the one at `at` and the next made a pair.
fn paired(mut axes: Vec<Axis>, at: usize, triangle: Triangle) -> Vec<Axis> {
    let halves = [axes.remove(at), axes.remove(at)];
    axes.insert(at, Axis::Pair(triangle, Box::new(halves)));
    axes
}

pub fn add_view(graph: &mut Graph, view: IndexMap, node: NodeId) -> NodeId {
    graph.add(Node::view(view, graph.node(node)), [node][..].into())
}

/// Adds `function` of two nodes of one shape and type.
pub fn add_binary(graph: &mut Graph, function: Binary, a: NodeId, b: NodeId) -> NodeId {
    let node = Node::binary(function, graph.node(a), graph.node(b)).expect("the shapes are equal");
    graph.add(node, [a, b][..].into())
}

/// Adds the packings that turn `node`, which has the plain indices of `axes` from its axis `first` on,
/// into one with `axes`.
pub fn add_packings(graph: &mut Graph, mut node: NodeId, first: usize, axes: &[Axis]) -> NodeId {
    for (at, axis) in (first..).zip(axes) {
        if let Axis::Pair(triangle, halves) = axis {
            node = add_packings(graph, node, at, &halves[..]);
            node = add_view(graph, IndexMap::PackTril(at, *triangle), node);
        }
    }
    node
}

/// The reverse of [`add_packings`].
fn add_unpackings(graph: &mut Graph, mut node: NodeId, first: usize, axes: &[Axis]) -> NodeId {
    for (at, axis) in axes.iter().enumerate().rev() {
        if let Axis::Pair(triangle, halves) = axis {
            node = add_view(graph, IndexMap::UnpackTril(first + at, *triangle), node);
            node = add_unpackings(graph, node, first + at, &halves[..]);
        }
    }
    node
}

impl Factor {
    /// A node with a plain index on each axis.
    pub fn plain(node: NodeId, indices: &[usize]) -> Self {
        Self { node, axes: indices.iter().copied().map(Axis::Index).collect() }
    }

    /// The same factor, as the node below its transposes and unpackings.
    fn without_views(mut self, graph: &Graph) -> Self {
        while let NodeKind::View(view) = &graph.node(self.node).kind {
            let below = graph.arguments(self.node)[0];
            let rank = graph.node(below).shape.len();
            self.axes = match view {
                &IndexMap::UnpackTril(axis, triangle) => paired(self.axes, axis, triangle),
                IndexMap::Axes(origins) if origins.len() == rank && !origins.contains(&None) => {
                    let position = |axis| origins.iter().position(|&origin| origin == Some(axis));
                    (0..rank).filter_map(position).map(|at| self.axes[at].clone()).collect()
                }
                _ => break,
            };
            self.node = below;
        }
        self
    }

    pub fn has(&self, index: usize) -> bool {
        indices(&self.axes).contains(&index)
    }

    /// Adds it as a node with the indices `order`, which must be all of its own, once each.
    pub fn add_in_order(&self, graph: &mut Graph, order: &[usize]) -> NodeId {
        let node = add_unpackings(graph, self.node, 0, &self.axes);
        let own = indices(&self.axes);
        if own[..] == *order {
            return node;
        }
        let origins = order.iter().map(|index| own.iter().position(|other| other == index));
        add_view(graph, IndexMap::Axes(origins.collect()), node)
    }
}

impl Einsum {
    /// The einsum that the node `id` is, perhaps packed, unless it is none that the rules suit.
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let node = graph.node(id);
        let arguments = graph.arguments(id);
        if let NodeKind::View(IndexMap::PackTril(axis, triangle)) = node.kind {
            let inner = Self::of(graph, arguments[0])?;
            return Some(Self { output: paired(inner.output, axis, triangle), ..inner });
        }
        let NodeKind::Contract(subscripts, None) = &node.kind else { return None };
        let Subscripts { inputs, output, extents, letters } = &**subscripts;
        let mut factors = Vec::new();
        for (&argument, indices) in arguments.iter().zip(inputs) {
            if !indices.iter().map(|&index| &extents[index]).eq(&graph.node(argument).shape) {
                // An axis is broadcast.
                return None;
            }
            factors.push(Factor::plain(argument, indices).without_views(graph));
        }
        // A narrow float is computed in a wider type, which the rules' temporaries would have to know of.
        let suits = factors.len() <= MAX_OPERANDS
            && node.dtype == node.dtype.arithmetic()
            && !extents.contains(&0);
        suits.then(|| Self {
            factors,
            output: output.iter().copied().map(Axis::Index).collect(),
            extents: extents.clone(),
            letters: letters.clone(),
            dtype: node.dtype,
        })
    }

    pub fn has_pairs(&self) -> bool {
        let mut axes = self.factors.iter().flat_map(|factor| &factor.axes).chain(&self.output);
        axes.any(|axis| matches!(axis, Axis::Pair(..)))
    }

    /// Makes the index that runs over `pair` as it is packed.
    pub fn add_packed_index(&mut self, pair: IndexPair) -> usize {
        self.extents.push(pair.triangle.row_start(self.extents[pair.indices[0]]));
        self.letters.push(self.letters[pair.indices[0]].map(|letter| letter.to_ascii_uppercase()));
        self.extents.len() - 1
    }

    /// The einsum over the same indices of other `factors`.
    pub fn with(&self, factors: Vec<Factor>, output: Vec<Axis>) -> Self {
        Self { factors, output, ..self.clone() }
    }

    /// If it is `other` with the indices renamed, and neither packs its output: by axis of its result, that
    /// of the other's.
    pub fn as_transpose_of(&self, other: &Self) -> Option<Dims<Option<usize>>> {
        let mut names = vec![None; self.extents.len()];
        let mut unmatched: Vec<&Factor> = other.factors.iter().collect();
        // The packed factor comes first, since it has only one match, which settles those of the rest.
        let mut factors: Vec<&Factor> = self.factors.iter().collect();
        factors.sort_by_key(|factor| std::cmp::Reverse(indices(&factor.axes).len()));
        for factor in factors {
            let renamed = |candidate: &&Factor| {
                let mut names = names.clone();
                (factor.node == candidate.node && rename(&factor.axes, &candidate.axes, &mut names))
                    .then_some(names)
            };
            let (at, with_it) = unmatched
                .iter()
                .enumerate()
                .find_map(|(at, candidate)| Some((at, renamed(candidate)?)))?;
            names = with_it;
            unmatched.remove(at);
        }
        let origin = |axis: &Axis| {
            let &Axis::Index(index) = axis else { return None };
            Some(Some(
                other
                    .output
                    .iter()
                    .position(|axis| Some(axis) == names[index].map(Axis::Index).as_ref())?,
            ))
        };
        self.output.iter().map(origin).collect()
    }

    /// The number of points that `indices` span.
    pub fn len_of(&self, indices: &[usize]) -> f64 {
        crate::term::points(indices, &self.extents)
    }

    /// Its flops in the best order, with all pairs unpacked. Reading an element counts as one.
    pub fn flops(&self) -> f64 {
        let output = indices(&self.output);
        let mut inputs: Vec<Dims<usize>> =
            self.factors.iter().map(|factor| indices(&factor.axes)).collect();
        let mut flops = 0.0;
        for input in &mut inputs {
            input.sort_unstable();
            input.dedup();
            flops += self.len_of(input);
        }
        let holders = |index: usize| self.factors.iter().filter(|factor| factor.has(index)).count();
        for input in &mut inputs {
            input.retain(|index| output.contains(index) || holders(*index) > 1);
        }
        flops + least_flops(&Network { inputs, output: &output, extents: &self.extents })
    }

    /// Adds it to `graph` as it stands.
    pub fn add_to(&self, graph: &mut Graph) -> NodeId {
        let inputs: Vec<Dims<usize>> =
            self.factors.iter().map(|factor| indices(&factor.axes)).collect();
        let mut used: Vec<usize> = inputs.iter().flatten().copied().collect();
        used.sort_unstable();
        used.dedup();
        let renumbered = |indices: &Dims<usize>| -> Dims<usize> {
            indices.iter().map(|index| used.partition_point(|other| other < index)).collect()
        };
        let output = indices(&self.output);
        let subscripts = Subscripts {
            inputs: inputs.iter().map(renumbered).collect(),
            output: renumbered(&output),
            extents: used.iter().map(|&index| self.extents[index]).collect(),
            letters: used.iter().map(|&index| self.letters[index]).collect(),
        };
        let arguments = self
            .factors
            .iter()
            .map(|factor| add_unpackings(graph, factor.node, 0, &factor.axes))
            .collect();
        let node = Node {
            kind: NodeKind::Contract(Box::new(subscripts), None),
            dtype: self.dtype,
            shape: output.iter().map(|&index| self.extents[index]).collect(),
        };
        let node = graph.add(node, arguments);
        add_packings(graph, node, 0, &self.output)
    }
}
