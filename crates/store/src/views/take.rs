//! Picks along one axis.
//!
//! A long run of neighbours is read straight into its place. The others are sorted by the *window* of the axis
//! that they lie in, which for a compressed array is a chunk. Each window that has any is read once, and its picks
//! are copied out of it. So no chunk is read that no pick is in.

use einstream_tensor::{
    ArrayInfo, IndexMap, Layout, Medium, Picks, Region, Result, Run, Stride, View, ViewMut,
};

use super::{fitted, stage};
use crate::{Backing, Source};

/// In a plain file, a window is about this long. Reading it costs little more than one access does.
const WINDOW_BYTES: usize = 8 << 10;

/// Whether `region` of the view that takes `picks` along `axis` of `source` is known to be zero.
pub fn is_zero(source: &dyn Source, axis: usize, picks: &Picks, region: &Region) -> bool {
    let is_zero = |run: Run| run.is_gap || source.is_zero(&spanning(region, axis, run.indices));
    picks.runs_in(region.start[axis]..region.end(axis)).all(is_zero)
}

/// `region`, with the span of `indices` along `axis`.
fn spanning(region: &Region, axis: usize, indices: Stride) -> Region {
    let mut spanning = region.clone();
    spanning.start[axis] = indices.span().start;
    spanning.shape[axis] = indices.span().len();
    spanning
}

/// One read of `region` of a view.
pub struct Reader<'a, 'b> {
    pub source: &'a dyn Source,
    pub axis: usize,
    pub region: &'a Region,
    pub into: ViewMut<'b>,
    pub staging: &'a mut [u8],
    pub workspace: &'a mut [u8],
}

impl Reader<'_, '_> {
    /// Returns the bytes read from files.
    pub fn read(mut self, picks: &Picks) -> Result<u64> {
        let info = self.source.info();
        let window = self.window_len(info);
        let memory = match (self.source.backing(), &info.layout) {
            (Some(Backing::Memory(bytes)), Some(layout)) => {
                Some(View { bytes, layout: layout.clone() })
            }
            _ => None,
        };
        let mut total = 0;
        let mut waiting = Vec::new();
        for mut run in picks.runs_in(self.region.start[self.axis]..self.region.end(self.axis)) {
            if run.is_gap {
                self.into
                    .slice(&self.place_of(run, self.region))
                    .fill(&[0; 16][..info.dtype.size()]);
            } else if let Some(array) = &memory {
                self.copy(run, array, &Region::whole(&info.shape), self.region);
            } else if run.indices.step == 1 && run.indices.len >= window {
                total += self.read_run(run)?;
            } else {
                while run.indices.len > 0 {
                    waiting.push(split_off_window(&mut run, window));
                    if waiting.len() == IndexMap::MAX_SORTED_RUNS {
                        total += self.read_by_windows(&mut waiting, window)?;
                    }
                }
            }
        }
        Ok(total + self.read_by_windows(&mut waiting, window)?)
    }

    /// The indices in a window. It fits the staging area if it has one index of each other axis.
    fn window_len(&self, info: &ArrayInfo) -> usize {
        let stored_shape = info.chunks.as_ref().unwrap_or(&info.shape);
        let faster_axes = info.order.iter().rev().take_while(|&&axis| axis != self.axis);
        let step_bytes =
            faster_axes.map(|&axis| stored_shape[axis]).product::<usize>() * info.dtype.size();
        let len = if info.medium == Medium::Coded {
            stored_shape[self.axis]
        } else {
            WINDOW_BYTES / step_bytes
        };
        len.clamp(1, self.staging.len() / info.dtype.size())
    }

    /// Where `run` goes in the destination, as far as `piece` reaches along the other axes.
    fn place_of(&self, run: Run, piece: &Region) -> Region {
        let mut place = piece.clone();
        place.start[self.axis] = run.position;
        place.shape[self.axis] = run.indices.len;
        place.relative_to(self.region)
    }

    /// Reads a run of neighbours.
    fn read_run(&mut self, run: Run) -> Result<u64> {
        let place = self.place_of(run, self.region);
        self.source.read(
            &spanning(self.region, self.axis, run.indices),
            self.into.slice(&place),
            self.workspace,
        )
    }

    /// Reads `runs`, each of which lies in one window, and empties the list.
    fn read_by_windows(&mut self, runs: &mut Vec<Run>, window: usize) -> Result<u64> {
        let info = self.source.info();
        let mut total = 0;
        runs.sort_unstable_by_key(|run| run.indices.start);
        for group in runs.chunk_by(|a, b| a.indices.start / window == b.indices.start / window) {
            if let &[only] = group
                && (only.indices.len == 1 || only.indices.step == 1)
            {
                total += self.read_run(only)?;
                continue;
            }
            let spans = group.iter().map(|run| run.indices.span());
            let span = spans
                .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                .expect("a group has a run");
            let around = spanning(
                self.region,
                self.axis,
                Stride { start: span.start, step: 1, len: span.len() },
            );
            let chunks = info.chunks.as_ref().filter(|_| info.medium == Medium::Coded);
            let mut cell = chunks.unwrap_or(&around.shape).clone();
            cell[self.axis] = span.len();
            let mut cell = fitted(info, cell, Some(self.axis), self.staging.len());
            cell[self.axis] = info.shape[self.axis];
            for piece in around.pieces(&cell) {
                let staging = std::mem::take(&mut self.staging);
                let (layout, bytes) = stage(self.source, &piece, staging, self.workspace)?;
                let staged = View { bytes: staging, layout };
                group.iter().for_each(|&run| self.copy(run, &staged, &piece, &piece));
                self.staging = staging;
                total += bytes;
            }
        }
        runs.clear();
        Ok(total)
    }

    /// Copies `run` out of `held`, which is the box `held_box` of the source, as far as `piece` reaches along
    /// the other axes.
    fn copy(&mut self, run: Run, held: &View<'_>, held_box: &Region, piece: &Region) {
        let place = self.place_of(run, piece);
        let mut first = piece.clone();
        first.start[self.axis] = run.indices.start;
        let offset = held.layout.position(&first.relative_to(held_box).start);
        let mut layout = Layout { shape: place.shape.clone(), offset, ..held.layout.clone() };
        layout.strides[self.axis] *= run.indices.step;
        self.into.slice(&place).copy_from(&View { bytes: held.bytes, layout });
    }
}

/// Takes from `run` as much of its start as lies in one window.
fn split_off_window(run: &mut Run, window: usize) -> Run {
    let Stride { start, step, len } = run.indices;
    let room = if step < 0 { start % window } else { window - 1 - start % window };
    let taken = room.checked_div(step.unsigned_abs()).map_or(len, |steps| len.min(steps + 1));
    let first = Run { indices: Stride { len: taken, ..run.indices }, ..*run };
    run.position += taken;
    run.indices = Stride { start: run.indices.at(taken), step, len: len - taken };
    first
}
