//! `H = M D Mᵀ`, window by window.

use std::ops::Range;

use einstream_tensor::{Error, ErrorKind, OptionName, Result, message};

use super::covariance::{Covariance, squares_len, window_within, windows};
use crate::descriptor::Descriptor;
use crate::{Format, Host, Room, host, rotated, vectorised};

/// Errors, or pivots, that are passed on together.
pub const BATCH: usize = 32;

/// The correlations are shrunk by the share of them that may be chance, and at least by this.
const MIN_SHRINKAGE: f32 = 0.01;

/// If more of them may be chance, feedback would only fit the batches' noise.
const MAX_SHARE_OF_CHANCE: f32 = 0.9;

/// A feature that the batches left idle may be active later, so each counts as at least this share of the median.
const MIN_ACTIVITY: f32 = 0.1;

/// What is added to the diagonal, as a share of its largest entry. A rotation in `f32` leaves errors of nearly
/// this size.
const DAMPING: f32 = 1e-6;

/// Rows of a window that a thread updates at a time.
const ROWS_PER_ITEM: usize = 64;

/// `M` for one window.
pub struct Window {
    /// Its positions in a line.
    pub range: Range<usize>,
    /// A square, of which the part above the diagonal counts.
    matrix: Vec<f32>,
}

/// The factors of a covariance, in the basis in which a tensor is coded.
pub struct Feedback {
    pub(super) windows: Vec<Window>,
    /// `D`: how much the error at each position counts.
    pub(super) pivots: Vec<f32>,
    _room: Room,
}

impl Feedback {
    /// `None` if a format of single values is better off without.
    pub fn new(
        covariance: &Covariance,
        descriptor: &Descriptor,
        host: &dyn Host,
    ) -> Result<Option<Self>> {
        let features = covariance.features();
        let is_rotated = descriptor.format == Format::Rotated;
        let len = if is_rotated { descriptor.coded_columns() } else { features };
        let is_coded = |feature: &usize| descriptor.kept.binary_search(feature).is_err();
        let diagonal = (0..features).filter(is_coded).map(|feature| covariance.diagonal(feature));
        let mut active: Vec<f32> = diagonal.filter(|&sum| sum > 0.0).collect();
        active.sort_by(f32::total_cmp);
        let Some(&largest) = active.last() else { return Ok(None) };
        let least = MIN_ACTIVITY * active[active.len() / 2];
        let chance = covariance.share_of_chance();
        // Rotating mixes features of unequal size, which then are correlated.
        let is_useful = is_rotated || chance < MAX_SHARE_OF_CHANCE;
        if !is_useful || !largest.is_normal() || largest == f32::MAX {
            return Ok(None);
        }
        let Some(window) = window_within(len, covariance.window(), host.budget_bytes()) else {
            let refusal = message!(
                "error feedback on {features} features needs a larger ",
                OptionName::Memory
            );
            return if is_rotated {
                Err(Error::of_kind(ErrorKind::Memory, refusal))
            } else {
                Ok(None)
            };
        };
        // As much again stands for the covariance itself.
        let bytes = 2 * squares_len(len, window) * size_of::<f32>();
        let room = host.reserve(bytes, "error feedback")?;

        let mut feedback =
            Self { windows: Vec::new(), pivots: Vec::with_capacity(len), _room: room };
        let gain = (1.0 - chance.max(MIN_SHRINKAGE)) / largest;
        for range in windows(len, window) {
            let side = range.len();
            let mut matrix = vec![0.0; side * side];
            let real = range.start..range.end.min(features);
            for feature in real.clone().filter(is_coded) {
                let (sums, first) = covariance.row(feature);
                let row = &mut matrix[(feature - range.start) * side..][..side];
                for (to, sum) in row.iter_mut().zip(&sums[real.start - first..real.end - first]) {
                    *to = sum * gain;
                }
                row[feature - range.start] = covariance.diagonal(feature).max(least) / largest;
                for kept in descriptor.kept.iter().filter(|kept| real.contains(kept)) {
                    row[kept - range.start] = 0.0;
                }
            }
            if is_rotated {
                for _ in 0..2 {
                    matrix.chunks_mut(side).for_each(rotated::rotate);
                    transpose(&mut matrix, side);
                }
            }
            matrix.iter_mut().step_by(side + 1).for_each(|entry| *entry += DAMPING);
            feedback.pivots.extend(factor(&mut matrix, side, host)?);
            feedback.windows.push(Window { range, matrix });
        }
        Ok(Some(feedback))
    }
}

fn transpose(matrix: &mut [f32], side: usize) {
    // In squares, whose rows stay in cache.
    for rows in windows(side, 8) {
        for columns in windows(rows.end, 8) {
            for row in rows.clone() {
                for column in columns.start..columns.end.min(row) {
                    matrix.swap(row * side + column, column * side + row);
                }
            }
        }
    }
}

/// Turns the symmetric `matrix` into `M`, and returns `D`. This is Cholesky's method from the last row up.
fn factor(matrix: &mut [f32], side: usize, host: &dyn Host) -> Result<Vec<f32>> {
    let mut pivots = vec![0.0; side];
    let batches: Vec<_> = windows(side, BATCH).collect();
    for batch in batches.into_iter().rev() {
        let (earlier, own) = matrix[..batch.end * side].split_at_mut(batch.start * side);
        for number in (0..batch.len()).rev() {
            let (before, row) = own.split_at_mut(number * side);
            let at = batch.start + number;
            pivots[at] = row[at].max(DAMPING);
            for (other, target) in (batch.start..).zip(before.chunks_mut(side)) {
                let share = -row[other] / pivots[at];
                vectorised(
                    #[inline(always)]
                    || add_multiple(&mut target[..=other], share, row),
                );
            }
        }
        let own = &*own;
        let pivots = &pivots[batch.clone()];
        let items = earlier.chunks_mut(ROWS_PER_ITEM * side).enumerate();
        host::for_each(host, 0, items, |(item, rows)| {
            let first = item * ROWS_PER_ITEM;
            let count = rows.len() / side;
            let mut shares = [[0.0; BATCH]; ROWS_PER_ITEM];
            for (number, pivot) in pivots.iter().enumerate() {
                for (shares, entry) in shares[..count].iter_mut().zip(&own[number * side + first..])
                {
                    shares[number] = -entry / pivot;
                }
            }
            let sources = Sources { rows: own, stride: side, count: pivots.len() };
            add_combinations(rows, side, &shares[..count], sources, 0..first + count);
        })?;
    }
    for (row, pivot) in matrix.chunks_mut(side).zip(&pivots) {
        row.iter_mut().for_each(|entry| *entry /= pivot);
    }
    transpose(matrix, side);
    Ok(pivots)
}

#[inline(always)]
pub fn add_multiple(targets: &mut [f32], factor: f32, source: &[f32]) {
    for (target, value) in targets.iter_mut().zip(source) {
        *target += factor * value;
    }
}

/// At most [`BATCH`] rows of a matrix.
#[derive(Clone, Copy)]
struct Sources<'a> {
    rows: &'a [f32],
    stride: usize,
    count: usize,
}

/// Adds to `columns` of each row of `targets` the combination of `sources` that its `factors` give.
fn add_combinations(
    targets: &mut [f32],
    stride: usize,
    factors: &[[f32; BATCH]],
    sources: Sources<'_>,
    columns: Range<usize>,
) {
    /// Columns whose sums fill the registers.
    const WIDTH: usize = 64;
    vectorised(
        #[inline(always)]
        || {
            // A copy, since rows that lie a power of two apart would push each other out of the cache.
            let mut packed = [[0.0; WIDTH]; BATCH];
            for start in columns.clone().step_by(WIDTH) {
                let width = WIDTH.min(columns.end - start);
                for (number, to) in packed[..sources.count].iter_mut().enumerate() {
                    to[..width]
                        .copy_from_slice(&sources.rows[number * sources.stride + start..][..width]);
                }
                for (row, factors) in factors.iter().enumerate() {
                    let mut sums = [0.0; WIDTH];
                    for (source, factor) in packed[..sources.count].iter().zip(factors) {
                        for column in 0..WIDTH {
                            sums[column] += factor * source[column];
                        }
                        einstream_kernels::keep_turns_apart();
                    }
                    add_multiple(&mut targets[row * stride + start..][..width], 1.0, &sums);
                }
            }
        },
    );
}

impl Window {
    /// How the error at `position` moves the targets after it, up to `end`.
    #[inline(always)]
    pub fn shares(&self, position: usize, end: usize) -> &[f32] {
        let Range { start, .. } = self.range;
        &self.matrix[(position - start) * self.range.len()..][position + 1 - start..end - start]
    }

    /// Passes each line's `errors` at `positions` on to its targets from `from` to the window's end. The lines
    /// of `targets` are `len` long.
    pub fn pass_on(
        &self,
        errors: &[[f32; BATCH]],
        positions: Range<usize>,
        from: usize,
        targets: &mut [f32],
        len: usize,
    ) {
        let side = self.range.len();
        let rows = &self.matrix[(positions.start - self.range.start) * side..];
        let sources = Sources { rows, stride: side, count: positions.len() };
        let columns = from - self.range.start..side;
        add_combinations(&mut targets[self.range.start..], len, errors, sources, columns);
    }

    /// Makes `targets`, which begin at `start`, what they would be if none of them had to be rounded. A scale
    /// is fitted to those.
    #[inline(always)]
    pub fn settle(&self, start: usize, weights: &[f32], targets: &mut [f32]) {
        let end = self.range.end.min(start + targets.len());
        for position in start..end {
            let (own, later) = targets.split_at_mut(position - start + 1);
            let error = weights[position - start] - own[position - start];
            add_multiple(later, error, self.shares(position, end));
        }
    }
}
