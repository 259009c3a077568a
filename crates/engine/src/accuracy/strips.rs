//! Which parts of a result to compute again after a failed check, and on which rung.
//!
//! The result is cut along one axis into *strips*, each with a level of its own on the ladder. If only
//! a few rows of an operand are hard, only their strips climb.

use std::ops::Range;

use einstream_tensor::{ArrayInfo, Region};

use super::probe::MARGIN;
use super::verdict::Verdict;
use crate::options::Tolerance;

/// The most strips. More would waste less work on a retry, but each may be a run of its own.
const MAX_STRIPS: usize = 32;

/// The fewest indices in a strip. A thinner product is bound by memory, and gains nothing from a rung.
const MIN_STRIP_LEN: usize = 128;

/// A retry aims at an error this many times under what would just pass, since a fresh probe scatters.
const HEADROOM: f64 = 1.5;

/// The strips of a result, and the level on which each was last computed.
pub struct Strips {
    whole: Region,
    /// The axis that is cut. With none, the whole result is one strip.
    axis: Option<usize>,
    /// By strip: its indices on that axis.
    ranges: Vec<Range<usize>>,
    /// By strip.
    levels: Vec<usize>,
    /// By level: its relative error on normally distributed data.
    nominal_errors: Vec<f64>,
}

/// A box of the result that is to be computed again.
#[derive(Debug, PartialEq)]
pub struct Retry {
    pub region: Region,
    pub level: usize,
}

impl Strips {
    /// Cuts `output` along `axis`, where its chunks end. All strips start on `level`.
    pub fn new(
        output: &ArrayInfo,
        axis: Option<usize>,
        level: usize,
        nominal_errors: Vec<f64>,
    ) -> Self {
        let extent = axis.map_or(1, |axis| output.shape[axis]);
        let chunk = match (axis, &output.chunks) {
            (Some(axis), Some(chunks)) => chunks[axis],
            _ => 1,
        };
        let len = extent.div_ceil(MAX_STRIPS).max(MIN_STRIP_LEN).next_multiple_of(chunk);
        let ranges: Vec<_> =
            (0..extent).step_by(len).map(|start| start..extent.min(start + len)).collect();
        let levels = vec![level; ranges.len()];
        Self { whole: Region::whole(&output.shape), axis, ranges, levels, nominal_errors }
    }

    /// The lowest level that any strip is on.
    pub fn lowest_level(&self) -> usize {
        self.levels.iter().copied().min().unwrap_or(self.top_level())
    }

    fn top_level(&self) -> usize {
        self.nominal_errors.len() - 1
    }

    /// Raises the strips that `verdict` finds at fault, and returns what is to be computed again. On the
    /// `last_try` all go to the top.
    pub fn raise(&mut self, verdict: &Verdict, tolerance: Tolerance, last_try: bool) -> Vec<Retry> {
        let top = self.top_level();
        let before = self.levels.clone();
        self.raise_worst(verdict, tolerance);
        if last_try || !verdict.has_room || self.levels == before {
            self.levels.fill(top);
        }
        // Where most is wrong, the rest would only just pass, and one run is quicker than many.
        let raised = self.levels.iter().zip(&before).filter(|(now, then)| now != then).count();
        if 2 * raised > self.levels.len() {
            let highest = self.levels.iter().copied().max().unwrap_or(top);
            self.levels.fill(highest);
        }
        self.retries_since(&before)
    }

    /// Raises the worst strip by one level at a time, until the error that is then expected is small
    /// enough. A strip's error is taken to shrink as its level's nominal error does.
    fn raise_worst(&mut self, verdict: &Verdict, tolerance: Tolerance) {
        // These are squares of errors relative to the result's norm, so they add up over the strips.
        let aim =
            (tolerance.allowed(verdict.norm) / MARGIN / HEADROOM).powi(2) / verdict.norm.powi(2);
        let even_share = (verdict.estimate / verdict.norm).powi(2) / self.ranges.len() as f64;
        let of_strip = |range: &Range<usize>| match verdict.squares.get(range.clone()) {
            Some(squares) => squares.iter().sum(),
            None => even_share,
        };
        let mut squares: Vec<f64> = self.ranges.iter().map(of_strip).collect();
        while squares.iter().sum::<f64>() > aim {
            let can_climb =
                (0..squares.len()).filter(|&strip| self.levels[strip] < self.top_level());
            let Some(worst) = can_climb.max_by(|&a, &b| squares[a].total_cmp(&squares[b])) else {
                return;
            };
            let level = self.levels[worst];
            squares[worst] *= (self.nominal_errors[level + 1] / self.nominal_errors[level]).powi(2);
            self.levels[worst] = level + 1;
        }
    }

    /// The strips whose levels are no longer those `before`. Neighbours on one level are joined.
    fn retries_since(&self, before: &[usize]) -> Vec<Retry> {
        let mut retries: Vec<Retry> = Vec::new();
        for (strip, range) in self.ranges.iter().enumerate() {
            let level = self.levels[strip];
            if level == before[strip] {
                continue;
            }
            let mut region = self.whole.clone();
            if let Some(axis) = self.axis {
                if let Some(last) = retries.last_mut()
                    && last.level == level
                    && last.region.end(axis) == range.start
                {
                    last.region.shape[axis] += range.len();
                    continue;
                }
                region.start[axis] = range.start;
                region.shape[axis] = range.len();
            }
            retries.push(Retry { region, level });
        }
        retries
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{DType, Medium};

    use super::*;

    /// The retries for a result of 1000 rows in chunks of 100, so in five strips, if each of the
    /// `wrong_rows` has a relative error of 1e-2.
    fn retries(wrong_rows: &[usize], last_try: bool) -> Vec<Retry> {
        let chunks = Some([100, 7][..].into());
        let output = ArrayInfo { chunks, ..ArrayInfo::new(DType::F64, &[1000, 7], Medium::Coded) };
        let mut squares = vec![0.0; 1000];
        for &row in wrong_rows {
            squares[row] = 1e-4;
        }
        let verdict = Verdict { squares, has_room: true, ..Verdict::of(1.0, 1e-2, 3e-2) };
        let mut strips = Strips::new(&output, Some(0), 0, vec![1e-4, 1e-7, 1e-15]);
        strips.raise(&verdict, Tolerance { rtol: 1e-3, atol: 0.0 }, last_try)
    }

    fn rows(range: Range<usize>, level: usize) -> Retry {
        let region =
            Region { start: [range.start, 0][..].into(), shape: [range.len(), 7][..].into() };
        Retry { region, level }
    }

    #[test]
    fn only_the_strips_at_fault_climb_and_only_as_far_as_needed() {
        assert_eq!(retries(&[0, 999], false), [rows(0..200, 1), rows(800..1000, 1)]);
        assert_eq!(retries(&[250, 450], false), [rows(200..600, 1)]);
    }

    #[test]
    fn all_climb_if_most_must() {
        assert_eq!(retries(&[0, 450, 999], false), [rows(0..1000, 1)]);
    }

    #[test]
    fn all_go_to_the_top_on_the_last_try_or_if_none_is_at_fault() {
        assert_eq!(retries(&[0], true), [rows(0..1000, 2)]);
        assert_eq!(retries(&[], false), [rows(0..1000, 2)]);
    }
}
