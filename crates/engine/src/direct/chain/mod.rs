//! An einsum in memory as a series of pairs: where each result lies, and which thread computes it.
//!
//! | File | Its job |
//! |---|---|
//! | `tree` | The labels of each result |
//! | `groups` | Which steps a thread does together, in its cache |
//! | `axes` | The layout of each result, and the slices of a group |
//! | `arena` | Places in memory |
//! | `run` | Computing it |

mod arena;
mod axes;
mod groups;
mod run;
mod tree;

use std::ops::Range;

use einstream_backend::CacheSizes;
use einstream_plan::{Label, Path, Subscripts};
use einstream_tensor::{DType, Dims, Order, View};

use arena::Arena;
use axes::Slicing;
use tree::Tree;

/// A chain of more multiply-adds wants a plan, which may slice it, predict its time and warn of that.
const MAX_POINTS: f64 = 4e12;

/// A slice of one result takes this share of the second-level cache. A step has another such as its factor.
const SLICE_SHARE: f64 = 0.25;

/// An einsum of two operands or more, for one set of shapes and any strides.
pub struct Chain {
    /// Of the operands and the result.
    pub dtype: DType,
    /// Of the result.
    pub order: Order,
    shape: Dims<usize>,
    operand_shapes: Vec<Dims<usize>>,
    /// By label.
    extents: Vec<usize>,
    /// Numbered as in a [`Tree`].
    tensors: Vec<Tensor>,
    /// The groups of one phase run side by side.
    phases: Vec<Vec<Group>>,
    /// The size of the arena that the threads share, and of each one's own.
    shared_bytes: usize,
    own_bytes: usize,
    /// Multiply-adds.
    pub(super) points: f64,
}

struct Tensor {
    /// The label on each axis. Any but an operand is dense in this order.
    axes: Dims<Label>,
    place: Place,
    /// Those of the step that makes it, if one does.
    factors: [usize; 2],
}

#[derive(Clone)]
enum Place {
    Operand,
    /// The number 1.
    One,
    /// Whole, in the shared arena.
    Shared(Range<usize>),
    /// A slice at a time, in a thread's own arena.
    Own(Range<usize>),
    Output,
}

struct Group {
    steps: Vec<usize>,
    slicing: Slicing,
}

impl Chain {
    /// `None` if the operands are empty or broadcast, or it is too much work.
    pub fn new(
        subscripts: &Subscripts,
        shapes: &[&[usize]],
        path: &Path,
        dtype: DType,
        order: Order,
    ) -> Option<Self> {
        let Subscripts { inputs, output, extents, .. } = subscripts;
        let shape_of = |labels: &[Label]| -> Dims<usize> {
            labels.iter().map(|&label| extents[label]).collect()
        };
        let are_whole =
            inputs.iter().zip(shapes).all(|(labels, shape)| shape_of(labels)[..] == **shape);
        if !are_whole || extents.contains(&0) || path.is_empty() || path.len() + 1 != inputs.len() {
            return None;
        }
        let output_axes: Dims<Label> =
            order.axes(output.len()).iter().map(|&axis| output[axis]).collect();
        let tree = Tree::new(subscripts, &output_axes, path);
        let points = tree.steps().map(|step| tree.points(step)).sum();
        if points > MAX_POINTS {
            return None;
        }

        let l2_bytes = CacheSizes::detected().l2_bytes.clamp(256 << 10, 2 << 20);
        let mut axes = tree.labels.clone();
        let mut places = vec![Place::Operand; tree.labels.len()];
        places[tree.one] = Place::One;
        places[tree.root()] = Place::Output;
        let mut shared = Arena::default();
        let mut own_bytes = 0;
        let mut phases = Vec::new();
        for groups in groups::phases(&tree, SLICE_SHARE * (l2_bytes / dtype.size()) as f64) {
            let results =
                groups.iter().map(groups::Group::result).filter(|&result| result != tree.root());
            let sizes: Vec<usize> =
                results.clone().map(|result| tree.len(result) as usize * dtype.size()).collect();
            for ((result, start), bytes) in results.zip(shared.take(&sizes)).zip(&sizes) {
                places[result] = Place::Shared(start..start + bytes);
            }
            let mut phase = Vec::new();
            for group in groups {
                for input in group.inputs(&tree) {
                    if let Place::Shared(part) = &places[input] {
                        shared.free(part.start);
                    }
                }
                let slicing = Slicing::of(&group, &tree, &axes);
                own_bytes =
                    own_bytes.max(lay_out(&group, &slicing, &tree, dtype, &mut axes, &mut places));
                phase.push(Group { steps: group.steps, slicing });
            }
            phases.push(phase);
        }

        axes[..inputs.len()].clone_from_slice(inputs);
        let tensors = (axes.into_iter().zip(places).zip(&tree.factors))
            .map(|((axes, place), factors)| Tensor {
                axes,
                place,
                factors: factors.unwrap_or_default(),
            })
            .collect();
        Some(Self {
            dtype,
            order,
            shape: shape_of(output),
            operand_shapes: shapes.iter().map(|&shape| shape.into()).collect(),
            extents: extents.clone(),
            tensors,
            phases,
            shared_bytes: shared.len,
            own_bytes,
            points,
        })
    }

    pub(super) fn operand_count(&self) -> usize {
        self.operand_shapes.len()
    }

    /// The result's shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What its arenas take with so many threads.
    pub(super) fn arena_bytes(&self, threads: usize) -> usize {
        self.shared_bytes + threads * self.own_bytes
    }

    /// Whether it is for these operands. One that repeats an element along an axis might leave a lone sum.
    pub fn takes(&self, operands: &[View<'_>]) -> bool {
        let suits = |(View { layout, .. }, shape): (&View<'_>, &Dims<usize>)| {
            let moves = |(&extent, &stride): (&usize, &isize)| extent == 1 || stride != 0;
            layout.dtype == self.dtype
                && layout.shape == *shape
                && shape.iter().zip(&layout.strides).all(moves)
        };
        operands.len() == self.operand_shapes.len()
            && operands.iter().zip(&self.operand_shapes).all(suits)
    }
}

/// Orders the axes of a group's results, and places all but the last. Returns the size of the arena that they need.
fn lay_out(
    group: &groups::Group,
    slicing: &Slicing,
    tree: &Tree<'_>,
    dtype: DType,
    axes: &mut [Dims<Label>],
    places: &mut [Place],
) -> usize {
    let mut thread_arena = Arena::default();
    for &step in group.steps.iter().filter(|&&step| step != tree.root()) {
        // A slice of the last result is one piece of memory, so that each thread can have its own.
        if step == group.result() {
            axes[step] = axes::order(step, &slicing.labels, tree, axes);
            break;
        }
        axes[step] = axes::order(step, slicing.single(), tree, axes);
        let bytes = (tree.len(step) / tree.span(&slicing.labels)) as usize
            * slicing.piece.max(1)
            * dtype.size();
        let start = thread_arena.take(&[bytes])[0];
        places[step] = Place::Own(start..start + bytes);
        for factor in tree.factors_of(step) {
            if let Place::Own(part) = &places[factor] {
                thread_arena.free(part.start);
            }
        }
    }
    thread_arena.len
}
