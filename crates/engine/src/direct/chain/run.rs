//! Computes a chain, phase by phase.

use std::sync::{Mutex, PoisonError};

use einstream_backend::{
    Factor, InstructionSet, Loop, MIN_WORKSPACE_BYTES, Pair, Resources, Team, multiply_pair,
};
use einstream_plan::Label;
use einstream_tensor::{DType, View};
use smallvec::SmallVec;

use super::arena::{ALIGNMENT, Around};
use super::{Chain, Group, Place};

/// A long group asks whether to go on after so many steps.
const STEPS_PER_LOOK: usize = 16;

/// The number 1 in each type: a real one is the start of a complex one.
static SINGLE_ONE: [f32; 2] = [1.0, 0.0];
static DOUBLE_ONE: [f64; 2] = [1.0, 0.0];

/// The loops of one step on whole tensors, as a [`Pair`] wants them but for the result's strides.
type Nest = SmallVec<[(Label, Loop); 8]>;

/// One slice of a group, and the memory for its result.
struct Slice<'a> {
    group: &'a Group,
    number: usize,
    output: &'a mut [u8],
}

/// What a step reads from.
#[derive(Clone, Copy)]
struct Sources<'a> {
    set: InstructionSet,
    operands: &'a [View<'a>],
    shared: Around<'a>,
}

impl Chain {
    /// Computes it into `output`. `arenas` has [`Self::arena_bytes`] for the threads of `resources`. It stops early
    /// if their watch says so.
    pub(in super::super) fn run(
        &self,
        set: InstructionSet,
        operands: &[View<'_>],
        output: &mut [u8],
        arenas: &mut [u8],
        mut resources: Resources<'_>,
    ) {
        let (shared, own_arenas) = arenas.split_at_mut(self.shared_bytes);
        for groups in &self.phases {
            let part_of = |group: &Group| match &self.tensors[group.result()].place {
                Place::Shared(part) => Some(part.start..part.end.next_multiple_of(ALIGNMENT)),
                _ => None,
            };
            let part = part_of(&groups[0])
                .zip(part_of(&groups[groups.len() - 1]))
                .map(|(first, last)| first.start..last.end);
            let (shared, written) = Around::split(shared, part.clone().unwrap_or_default());
            let mut written = if part.is_some() { written } else { &mut *output };
            let sources = Sources { set, operands, shared };
            if let [group] = &groups[..]
                && group.steps.len() == 1
            {
                self.run_slice(
                    Slice { group, number: 0, output: written },
                    sources,
                    &mut [],
                    resources.reborrow(),
                );
            } else {
                let slices = groups.iter().flat_map(|group| {
                    let bytes = part_of(group).map_or(written.len(), |part| part.len());
                    self.slices(group, written.split_off_mut(..bytes).unwrap_or_default())
                });
                self.share(slices, sources, own_arenas, resources.reborrow());
            }
            if !(resources.watch)(0.0) {
                return;
            }
        }
    }

    /// The slices of `group`, whose result goes to `output`.
    fn slices<'a>(
        &self,
        group: &'a Group,
        output: &'a mut [u8],
    ) -> impl Iterator<Item = Slice<'a>> + use<'a> {
        let span =
            |labels: &[Label]| labels.iter().map(|&label| self.extents[label]).product::<usize>();
        let labels = &group.slicing.labels;
        let index_bytes =
            span(&self.tensors[group.result()].axes) / span(labels) * self.dtype.size();
        let last_extent = labels.last().map_or(1, |&label| self.extents[label]);
        let piece_bytes = group.slicing.piece.max(1) * index_bytes;
        let lines = output[..span(labels) * index_bytes].chunks_mut(last_extent * index_bytes);
        let pieces = lines.flat_map(move |line| line.chunks_mut(piece_bytes));
        pieces.enumerate().map(move |(number, output)| Slice { group, number, output })
    }

    /// Has each thread compute whole slices, in an arena and a part of the workspace of its own.
    fn share<'a>(
        &self,
        slices: impl Iterator<Item = Slice<'a>> + Send,
        sources: Sources<'_>,
        mut arenas: &mut [u8],
        resources: Resources<'_>,
    ) {
        let Resources { team, threads, workspace, watch } = resources;
        let threads = threads.min(workspace.len() / MIN_WORKSPACE_BYTES);
        let members = workspace.chunks_exact_mut(workspace.len() / threads).take(threads);
        let members: Vec<_> = members
            .map(|workspace| {
                (
                    workspace,
                    arenas.split_off_mut(..self.own_bytes).unwrap_or_default(),
                    team.sibling(),
                )
            })
            .collect();
        let slices = Mutex::new(slices);
        let next = || slices.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = |(workspace, arena, mut team): (&mut [u8], &mut [u8], Team)| {
            while let Some(slice) = next().filter(|_| watch(0.0)) {
                self.run_slice(
                    slice,
                    sources,
                    arena,
                    Resources { team: &mut team, threads: 1, workspace, watch },
                );
            }
        };
        team.par_for_each_watched(threads, members.into_iter(), work, &|| _ = watch(0.0));
    }

    fn run_slice(
        &self,
        slice: Slice<'_>,
        sources: Sources<'_>,
        arena: &mut [u8],
        mut resources: Resources<'_>,
    ) {
        let Slice { group, number, output } = slice;
        // For each sliced label: the slice's first index, and how many it has.
        let mut ranges = SmallVec::<[(Label, usize, usize); 16]>::new();
        let mut rest = number;
        for &label in group.slicing.labels.iter().rev() {
            let piece = if ranges.is_empty() { group.slicing.piece } else { 1 };
            let pieces = self.extents[label].div_ceil(piece);
            let start = rest % pieces * piece;
            ranges.push((label, start, piece.min(self.extents[label] - start)));
            rest /= pieces;
        }
        for (count, &step) in (1usize..).zip(&group.steps) {
            if count.is_multiple_of(STEPS_PER_LOOK) && !(resources.watch)(0.0) {
                return;
            }
            let tensor = &self.tensors[step];
            let (thread_arena, result) = match &tensor.place {
                Place::Own(part) => Around::split(arena, part.clone()),
                _ => (Around::split(arena, 0..0).0, &mut *output),
            };
            let (nest, starts) = self.nest(step, &ranges, sources.operands);
            let factors = [0, 1].map(|side| {
                let factor = tensor.factors[side];
                let (bytes, offset) = match &self.tensors[factor].place {
                    Place::Operand => {
                        (sources.operands[factor].bytes, sources.operands[factor].layout.offset)
                    }
                    Place::Shared(part) => (sources.shared.from(part.start), 0),
                    Place::Own(part) => (thread_arena.from(part.start), 0),
                    Place::One if self.dtype.real() == DType::F32 => {
                        (bytemuck::bytes_of(&SINGLE_ONE), 0)
                    }
                    Place::One => (bytemuck::bytes_of(&DOUBLE_ONE), 0),
                    Place::Output => unreachable!("no step reads the output"),
                };
                Factor { bytes, offset: offset.wrapping_add_signed(starts[side]) }
            });
            let pair = Pair { dtype: self.dtype, loops: &merged(&nest), factors };
            multiply_pair(sources.set, &pair, result, resources.reborrow());
        }
    }

    /// The loops of `step` within `ranges`, and how far into each factor they begin.
    fn nest(
        &self,
        step: usize,
        ranges: &[(Label, usize, usize)],
        operands: &[View<'_>],
    ) -> (Nest, [isize; 2]) {
        let range_of = |label: Label| {
            let sliced = ranges.iter().find(|range| range.0 == label);
            sliced.map_or((0, self.extents[label]), |&(_, start, len)| (start, len))
        };
        let size = self.dtype.size() as isize;
        let mut nest = Nest::new();
        let mut stride = size;
        for &label in self.tensors[step].axes.iter().rev() {
            let (_, extent) = range_of(label);
            if extent > 1 {
                nest.push((label, Loop { extent, strides: [0, 0, stride] }));
                stride *= extent as isize;
            }
        }
        let mut starts = [0; 2];
        for (side, factor) in self.tensors[step].factors.into_iter().enumerate() {
            let is_whole = !matches!(self.tensors[factor].place, Place::Own(_));
            let mut dense_stride = size;
            for (axis, &label) in self.tensors[factor].axes.iter().enumerate().rev() {
                let (start, extent) = range_of(label);
                let stride =
                    operands.get(factor).map_or(dense_stride, |view| view.layout.strides[axis]);
                dense_stride *= if is_whole { self.extents[label] } else { extent } as isize;
                starts[side] += if is_whole { start as isize * stride } else { 0 };
                if extent > 1 {
                    let at =
                        nest.iter().position(|&(known, _)| known == label).unwrap_or_else(|| {
                            nest.push((label, Loop { extent, strides: [0; 3] }));
                            nest.len() - 1
                        });
                    nest[at].1.strides[side] += stride;
                }
            }
        }
        (nest, starts)
    }
}

impl Group {
    fn result(&self) -> usize {
        self.steps[self.steps.len() - 1]
    }
}

/// The loops of `nest`, with neighbours made one where all three arrays go on at the same pace.
fn merged(nest: &Nest) -> SmallVec<[Loop; 8]> {
    let mut loops = SmallVec::<[Loop; 8]>::new();
    for &(_, axis) in nest {
        match loops.last_mut() {
            Some(last)
                if last.strides.map(|stride| stride * last.extent as isize) == axis.strides =>
            {
                last.extent *= axis.extent;
            }
            _ => loops.push(axis),
        }
    }
    loops
}
