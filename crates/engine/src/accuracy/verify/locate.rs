//! Where a result that failed its check is wrong: the indices on each axis, and a map of the first two.

use std::ops::Range;

use einstream_tensor::{Binary, ErrorKind, Region, Result};

use super::super::derived;
use super::super::ladder::Ladder;
use super::super::probe::{self, Probe};
use super::super::runs::Runs;
use crate::computation::Computation;

/// The map has at most so many lines, which with its columns fit a terminal.
const MAP_LINES: usize = 16;
const MAP_COLUMNS: usize = 32;

/// The most cells of the map that are computed again, to tell wrong ones from those that only share
/// their rows and columns with wrong ones.
const MAX_RECOMPUTED_CELLS: usize = 32;

/// The most ranges that are named on one axis.
const MAX_RANGES: usize = 8;

/// The seed of the probes that locate errors. It is not that of the probe which found them.
const LOCATING_SEED: u32 = 2;

/// Looks for the errors of one stored result.
pub struct Locator<'a, 'r, 'm> {
    pub runs: &'a mut Runs<'r, 'm>,
    pub ladder: &'a Ladder<'a>,
    pub stored: &'a Computation<'a>,
    /// The size that errors are measured in, so that their squares stay in range.
    pub unit: f64,
    /// The error that the whole result may have.
    pub allowed: f64,
}

impl Locator<'_, '_, '_> {
    /// The indices of `axis` that have more than their share of the error that is allowed; or all of
    /// them, if the budget has no room for a number for each.
    pub fn wrong_along(&mut self, axis: usize) -> Result<Vec<Range<usize>>> {
        let extent = self.stored.shape()[axis];
        let squares = match self.squares_along(axis) {
            Ok(squares) => squares,
            Err(error) if error.kind() == ErrorKind::Memory => {
                return Ok(vec![Range { start: 0, end: extent }]);
            }
            Err(error) => return Err(error),
        };
        let limit = (self.allowed / self.unit).powi(2) / extent as f64;
        let is_wrong = |&index: &usize| squares[index] > limit || squares[index].is_nan();
        Ok(few_ranges((0..squares.len()).filter(is_wrong)))
    }

    /// By index of `axis`: the square of the error there, in units.
    fn squares_along(&mut self, axis: usize) -> Result<Vec<f64>> {
        let exact = &self.ladder.expected.exact;
        let shape = self.stored.shape();
        let others: Vec<usize> = (0..shape.len()).filter(|&other| other != axis).collect();
        // The vectors may take half of the free budget.
        let max_points = self.runs.planner.free_bytes() / 2 / probe::BYTES_PER_POINT;
        if self.uses_probes()
            && let Some(longest) = others.iter().copied().max_by_key(|&other| shape[other])
            && shape[longest] <= max_points
        {
            let probed = [longest];
            let probe = Probe::new(shape, &probed, LOCATING_SEED)?;
            return Ok(probe
                .residual(self.runs, exact, self.stored, self.unit, Some(axis), &[])?
                .squares);
        }
        let difference = derived::widened(&derived::difference(exact, self.stored)?);
        let in_units = derived::with_number(&difference, Binary::Divide, self.unit)?;
        let errors = self.runs.values(&derived::norms(&in_units, &others)?)?;
        Ok(errors.iter().map(|error| error * error).collect())
    }

    /// Whether the job is so large that probing is cheaper than computing it again.
    fn uses_probes(&self) -> bool {
        self.ladder.probed_axes().is_some()
    }

    /// The first two axes as lines of text, given the `wrong` indices on each axis. A cell is a suspect
    /// if it has both wrong rows and wrong columns.
    pub fn map(&mut self, wrong: &[Vec<Range<usize>>]) -> Result<Vec<String>> {
        let [wrong_rows, wrong_columns, ..] = wrong else { return Ok(Vec::new()) };
        let shape = self.stored.shape();
        let lines = bands(shape[0], MAP_LINES, wrong_rows);
        let columns = bands(shape[1], MAP_COLUMNS, wrong_columns);
        let suspects = |bands: &[Band]| bands.iter().filter(|band| band.is_suspect).count();
        let is_too_costly =
            self.uses_probes() && suspects(&lines) * suspects(&columns) > MAX_RECOMPUTED_CELLS;
        let difference = derived::difference(&self.ladder.expected.exact, self.stored)?;
        let allowed_in_cell = self.allowed / ((lines.len() * columns.len()) as f64).sqrt();

        let mut map = Vec::new();
        for line in &lines {
            let mut text = String::new();
            for column in &columns {
                text.push(if !(line.is_suspect && column.is_suspect) {
                    '.'
                } else if is_too_costly {
                    '?'
                } else {
                    let cell = derived::slice(&difference, &cell(shape, line, column))?;
                    if self.runs.norm(&cell)? <= allowed_in_cell { '.' } else { '#' }
                });
            }
            map.push(text);
        }
        Ok(map)
    }
}

/// The indices that one line, or one column, of the map stands for.
struct Band {
    indices: Range<usize>,
    /// Whether any of them is wrong.
    is_suspect: bool,
}

/// An axis of `extent` indices, in at most `count` bands.
fn bands(extent: usize, count: usize, wrong: &[Range<usize>]) -> Vec<Band> {
    let len = extent.div_ceil(count);
    let band = |start: usize| {
        let end = extent.min(start + len);
        let is_suspect = wrong.iter().any(|range| range.start < end && start < range.end);
        Band { indices: start..end, is_suspect }
    };
    (0..extent).step_by(len).map(band).collect()
}

/// The box of a result of `shape` that one cell of the map stands for.
fn cell(shape: &[usize], line: &Band, column: &Band) -> Region {
    let mut region = Region::whole(shape);
    for (axis, band) in [line, column].into_iter().enumerate() {
        region.start[axis] = band.indices.start;
        region.shape[axis] = band.indices.len();
    }
    region
}

/// At most [`MAX_RANGES`] ranges that cover the ascending `indices`. The closest are joined first.
fn few_ranges(indices: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut ranges = joined(indices.map(|index| index..index + 1), 0);
    let mut max_gap = 1;
    while ranges.len() > MAX_RANGES {
        ranges = joined(ranges.into_iter(), max_gap);
        max_gap *= 2;
    }
    ranges
}

/// The ascending `ranges`, with those joined that are at most `max_gap` apart.
fn joined(ranges: impl Iterator<Item = Range<usize>>, max_gap: usize) -> Vec<Range<usize>> {
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start - last.end <= max_gap => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_closed_only_when_there_are_too_many_ranges() {
        assert_eq!(few_ranges([1, 2, 4, 9].into_iter()), [1..3, 4..5, 9..10]);
        let every_third = (0..30).step_by(3);
        assert_eq!(few_ranges(every_third.chain([100])), [0..28, 100..101]);
    }
}
