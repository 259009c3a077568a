//! Error feedback for the rotated format.
//!
//! Viterbi's search decides a block's codes only at its end, but feedback needs each error at once. So every
//! path that survives carries targets of its own, which its errors so far have moved.

use super::Feedback;
use super::factor::{BATCH, Window};
use crate::descriptor::Descriptor;
use crate::fit::Fit;
use crate::rotated::{self, BLOCK, Block, Curve, subset};
use crate::vectorised;

const STATES: usize = 8;

/// Codes whole rows into `bytes`. Leaves their errors in `values`, and returns the fit of each block.
pub fn code_lines(
    feedback: &Feedback,
    descriptor: &Descriptor,
    values: &mut [f32],
    bytes: &mut [u8],
) -> Vec<Fit> {
    let len = feedback.pivots.len();
    let lines = values.len() / descriptor.columns;
    let line_bytes = bytes.len() / lines;
    let mut weights = vec![0.0; lines * len];
    for (to, line) in weights.chunks_mut(len).zip(values.chunks(descriptor.columns)) {
        to[..line.len()].copy_from_slice(line);
        rotated::rotate(to);
    }
    let mut targets = weights.clone();
    let mut fits = vec![(0.0, 0); lines * descriptor.blocks()];
    let mut errors = vec![[0.0; BATCH]; lines];
    for window in &feedback.windows {
        for start in window.range.clone().step_by(BLOCK) {
            let block = descriptor.rotated_block(start);
            let end = start + block.len;
            for line in 0..lines {
                let search = Search {
                    window,
                    block,
                    start,
                    pivots: &feedback.pivots[start..end],
                    targets: &targets[line * len..][start..end],
                    weights: &mut weights[line * len..][start..end],
                };
                let bytes =
                    &mut bytes[line * line_bytes + (descriptor.bit(0, start) / 8) as usize..];
                let values =
                    &mut values[line * descriptor.columns..][start..end.min(descriptor.columns)];
                let scale = vectorised(
                    #[inline(always)]
                    || {
                        let scale = descriptor.scale_type.rounded(search.scale());
                        block.pack(&search.best_path(scale), bytes);
                        for (value, level) in values.iter_mut().zip(block.decode(bytes)) {
                            *value -= level * scale;
                        }
                        scale
                    },
                );
                fits[line * descriptor.blocks() + start / BLOCK].0 = scale;
            }
            for first in (start..end).step_by(BATCH) {
                for (errors, line) in errors.iter_mut().zip(weights.chunks(len)) {
                    errors.copy_from_slice(&line[first..first + BATCH]);
                }
                window.pass_on(&errors, first..first + BATCH, end, &mut targets, len);
            }
        }
    }
    fits
}

/// The search for one block's codes. All is in the rotated basis.
struct Search<'a> {
    window: &'a Window,
    block: Block,
    /// Its first position in the line.
    start: usize,
    pivots: &'a [f32],
    targets: &'a [f32],
    /// These become the errors.
    weights: &'a mut [f32],
}

/// How the best path into a state got there.
#[derive(Clone, Copy, Default)]
struct Move {
    from: usize,
    /// The code's bits above its lowest.
    pick: f32,
    level: f32,
}

impl Search<'_> {
    /// The levels suit values whose mean square is 1.
    #[inline(always)]
    fn scale(&self) -> f32 {
        let mut settled = [0.0; BLOCK];
        let settled = &mut settled[..self.block.len];
        settled.copy_from_slice(self.targets);
        self.window.settle(self.start, self.weights, settled);
        let squares: f64 = settled.iter().map(|&value| f64::from(value).powi(2)).sum();
        (squares / settled.len() as f64).sqrt() as f32
    }

    #[inline(always)]
    fn best_path(self, scale: f32) -> [u16; BLOCK] {
        /// Targets are updated in whole vectors, which may reach this far past the block.
        const LANES: usize = 16;
        let len = self.block.len;
        let divisor = if scale == 0.0 { f32::INFINITY } else { scale };
        let mut targets = [[[0.0; BLOCK + LANES]; STATES]; 2];
        let [mut old, mut new] = targets.each_mut();
        for state in old.iter_mut() {
            state[..len].copy_from_slice(self.targets);
        }
        // A state is the lowest bits of the last three codes, the latest in its own lowest bit.
        let mut totals = [f32::INFINITY; STATES];
        totals[0] = 0.0;
        let mut moves = [[Move::default(); STATES]; BLOCK];
        let mut shares = [0.0; BLOCK + LANES];
        for (run, bits) in self.block.runs() {
            let curve = Curve::new(bits);
            for at in run {
                // By branch: the state that it leaves, and then the code's lowest bit.
                let mut picks = [0.0; 2 * STATES];
                let mut levels = [0.0; 2 * STATES];
                let mut costs = [0.0; 2 * STATES];
                let wanted: [f32; 2 * STATES] = std::array::from_fn(|branch| old[branch / 2][at]);
                for branch in 0..2 * STATES {
                    let from = branch / 2;
                    let subset = subset(branch, [from, from >> 1, from >> 2]) as f32;
                    let target = wanted[branch] / divisor;
                    picks[branch] = curve.pick(curve.index(target), subset);
                    levels[branch] = curve.level(4.0 * picks[branch] + subset);
                    costs[branch] =
                        totals[from] + self.pivots[at] * (target - levels[branch]).powi(2);
                }
                let later = len - at - 1;
                shares[..later]
                    .copy_from_slice(self.window.shares(self.start + at, self.start + len));
                let shares = &shares.as_chunks::<LANES>().0[..later.div_ceil(LANES)];
                for state in 0..STATES {
                    let branch =
                        if costs[state + STATES] < costs[state] { state + STATES } else { state };
                    totals[state] = costs[branch];
                    moves[at][state] =
                        Move { from: branch / 2, pick: picks[branch], level: levels[branch] };
                    let error = self.weights[at] - levels[branch] * scale;
                    let from = old[branch / 2][at + 1..].as_chunks::<LANES>().0;
                    let to = new[state][at + 1..].as_chunks_mut::<LANES>().0;
                    for ((to, from), shares) in to.iter_mut().zip(from).zip(shares) {
                        let mut moved = *from;
                        for lane in 0..LANES {
                            moved[lane] += error * shares[lane];
                        }
                        *to = moved;
                        einstream_kernels::keep_turns_apart();
                    }
                }
                std::mem::swap(&mut old, &mut new);
            }
        }
        let mut state = (0..STATES).min_by(|&a, &b| totals[a].total_cmp(&totals[b])).unwrap_or(0);
        let mut codes = [0; BLOCK];
        for at in (0..len).rev() {
            let Move { from, pick, level } = moves[at][state];
            codes[at] = (pick as u16) << 1 | state as u16 & 1;
            self.weights[at] -= level * scale;
            state = from;
        }
        codes
    }
}
