//! The pairs of an einsum in order, with all their results but the last in one piece of memory, the *arena*.

use std::ops::Range;

use einstream_backend::{Factor, InstructionSet, Pair, Resources, multiply_pair};
use einstream_plan::{Label, Path, Subscripts};
use einstream_tensor::{DType, Dims, Layout, Order, View};

use super::labels::{PairLabels, PairLoops};

/// Results begin on a cache line.
const ALIGNMENT: usize = 64;

/// A plan would pass larger results on in tiles, which stay in the cache.
pub(super) const MAX_ARENA_BYTES: usize = 8 << 20;

/// An einsum of two operands or more, for one set of shapes and any strides.
pub struct Chain {
    /// Of the operands and the result.
    pub dtype: DType,
    operand_shapes: Vec<Dims<usize>>,
    steps: Vec<Step>,
    pub(super) arena_bytes: usize,
    /// Multiply-adds.
    pub(super) points: f64,
}

struct Step {
    /// The operands are numbered from 0, and each result gets the next number.
    inputs: [usize; 2],
    labels: PairLabels,
    /// Of its result, with the offset in the arena.
    layout: Layout,
    bytes: usize,
}

/// The parts of the arena that are in use, in rising order.
#[derive(Default)]
struct Arena {
    taken: Vec<Range<usize>>,
    len: usize,
}

impl Arena {
    /// The start of the first gap with room for `bytes`.
    fn take(&mut self, bytes: usize) -> usize {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let mut start = 0;
        let mut at = 0;
        while let Some(next) = self.taken.get(at).filter(|next| next.start < start + bytes) {
            start = next.end;
            at += 1;
        }
        self.taken.insert(at, start..start + bytes);
        self.len = self.len.max(start + bytes);
        start
    }

    fn free(&mut self, start: usize) {
        self.taken.retain(|part| part.start != start);
    }
}

/// The labels of the product of two tensors, from the slowest to the fastest. They keep the larger one's order,
/// so that its rows and its batch are read and written alike; and its fastest axis stays that if it is kept.
fn result_labels(
    large: &[Label],
    small: &[Label],
    is_needed: impl Fn(Label) -> bool,
) -> Dims<Label> {
    let distinct = |labels: &[Label], others: &[Label]| -> Dims<Label> {
        let is_new =
            |at: usize| !labels[..at].contains(&labels[at]) && !others.contains(&labels[at]);
        (0..labels.len())
            .filter(|&at| is_new(at) && is_needed(labels[at]))
            .map(|at| labels[at])
            .collect()
    };
    let mut labels = distinct(large, &[]);
    let columns = distinct(small, large);
    let at = if large.last().is_some_and(|&label| is_needed(label)) {
        labels.iter().take_while(|label| small.contains(label)).count().min(labels.len() - 1)
    } else {
        labels.len()
    };
    labels.insert_from_slice(at, &columns);
    labels
}

impl Chain {
    /// `None` if the operands are empty or broadcast, or the results between them need too much memory.
    pub fn new(
        subscripts: &Subscripts,
        shapes: &[&[usize]],
        path: &Path,
        dtype: DType,
    ) -> Option<Self> {
        let Subscripts { inputs, output, extents, .. } = subscripts;
        let shape_of = |labels: &[Label]| -> Dims<usize> {
            labels.iter().map(|&label| extents[label]).collect()
        };
        let are_whole =
            inputs.iter().zip(shapes).all(|(labels, shape)| shape_of(labels)[..] == **shape);
        if !are_whole || path.is_empty() || path.len() + 1 != inputs.len() {
            return None;
        }
        // By label: the axes that have it, in the tensors that are left and in the output.
        let mut holders = vec![0usize; extents.len()];
        inputs.iter().flatten().chain(output).for_each(|&label| holders[label] += 1);
        let mut labels = inputs.clone();
        let mut layouts: Vec<Layout> =
            shapes.iter().map(|shape| Layout::row_major(dtype, shape)).collect();
        let mut arena = Arena::default();
        let mut steps = Vec::with_capacity(path.len());
        let mut points = 0.0;
        for (number, &(left, right)) in path.iter().enumerate() {
            labels[left].iter().chain(&labels[right]).for_each(|&label| holders[label] -= 1);
            let is_last = number + 1 == path.len();
            let len = |tensor: usize| {
                layouts[tensor].shape.iter().map(|&extent| extent as f64).product::<f64>()
            };
            let (large, small) =
                if len(left) >= len(right) { (left, right) } else { (right, left) };
            let result = if is_last {
                output.clone()
            } else {
                result_labels(&labels[large], &labels[small], |label| holders[label] > 0)
            };
            result.iter().for_each(|&label| holders[label] += 1);

            let pair = PairLabels {
                inputs: [labels[left].clone(), labels[right].clone()],
                output: result.clone(),
            };
            let loops = pair.loops([&layouts[left], &layouts[right]], Order::RowMajor)?;
            points += loops.points;
            let bytes = loops.shape.iter().product::<usize>() * dtype.size();
            let offset = if is_last { 0 } else { arena.take(bytes) };
            if arena.len > MAX_ARENA_BYTES {
                return None;
            }
            for tensor in [left, right].into_iter().filter(|&tensor| tensor >= inputs.len()) {
                arena.free(layouts[tensor].offset);
            }
            let layout = Layout { offset, ..Layout::row_major(dtype, &loops.shape) };
            steps.push(Step { inputs: [left, right], labels: pair, layout: layout.clone(), bytes });
            labels.push(result);
            layouts.push(layout);
        }
        let operand_shapes = shapes.iter().map(|&shape| shape.into()).collect();
        Some(Self { dtype, operand_shapes, steps, arena_bytes: arena.len, points })
    }

    /// The number of its pairs.
    pub(super) fn len(&self) -> usize {
        self.steps.len()
    }

    /// The result's shape.
    pub fn shape(&self) -> &[usize] {
        &self.steps[self.steps.len() - 1].layout.shape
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

    /// Computes it into `output`, which is dense in `order`, with the start of the workspace as its arena.
    /// Returns false if the operands' strides leave a pair that it cannot do.
    pub(super) fn run(
        &self,
        set: InstructionSet,
        operands: &[View<'_>],
        (output, order): (&mut [u8], Order),
        mut resources: Resources<'_>,
    ) -> bool {
        let arena = resources.workspace.split_off_mut(..self.arena_bytes).unwrap_or_default();
        for (number, step) in self.steps.iter().enumerate() {
            let is_last = number + 1 == self.steps.len();
            let place =
                if is_last { 0..0 } else { step.layout.offset..step.layout.offset + step.bytes };
            let (before, rest) = arena.split_at_mut(place.start);
            let (own, after) = rest.split_at_mut(place.len());
            let [left, right] = step.inputs.map(|tensor| {
                if let Some(View { bytes, layout }) = operands.get(tensor) {
                    return (layout, Factor { bytes, offset: layout.offset });
                }
                let layout = &self.steps[tensor - operands.len()].layout;
                match layout.offset.checked_sub(place.end) {
                    Some(offset) => (layout, Factor { bytes: after, offset }),
                    None => (layout, Factor { bytes: before, offset: layout.offset }),
                }
            });
            let (result, order) =
                if is_last { (&mut *output, order) } else { (own, Order::RowMajor) };
            let Some(PairLoops { loops, .. }) = step.labels.loops([left.0, right.0], order) else {
                return false;
            };
            let pair = Pair { dtype: self.dtype, loops: &loops, factors: [left.1, right.1] };
            multiply_pair(set, &pair, result, resources.reborrow());
        }
        true
    }
}
