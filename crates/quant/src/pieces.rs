//! How a tensor is cut for work: into slabs that are read, and those into pieces that threads share.

use std::ops::Range;

use crate::descriptor::Descriptor;

/// A thread takes about this many elements at a time. A larger group is fitted from a histogram.
pub const PIECE_LEN: usize = 32 << 10;

impl Descriptor {
    pub(crate) fn has_large_groups(&self) -> bool {
        self.block > PIECE_LEN
    }

    /// Where the piece that begins at `start` ends. A piece is whole rows, or a part of one that
    /// ends on a byte of codes and, unless groups are large, on a group's end.
    fn piece_end(&self, start: usize) -> usize {
        if self.columns <= PIECE_LEN {
            return self.count().min(start + PIECE_LEN / self.columns * self.columns);
        }
        let unit = if self.has_large_groups() {
            8
        } else {
            self.block << 3u32.saturating_sub(self.block.trailing_zeros())
        };
        (start + (PIECE_LEN / unit).max(1) * unit).min((start / self.columns + 1) * self.columns)
    }

    /// The pieces of a slab.
    pub(crate) fn pieces(&self, slab: Range<usize>) -> Vec<Range<usize>> {
        let next = |piece: &Range<usize>| {
            (piece.end < slab.end).then(|| piece.end..self.piece_end(piece.end))
        };
        std::iter::successors(next(&(0..slab.start)), next).collect()
    }

    /// The tensor in runs of whole pieces, each of at most `limit` elements if it has several.
    pub(crate) fn slabs(&self, limit: usize) -> impl Iterator<Item = Range<usize>> {
        let next = move |slab: &Range<usize>| {
            let mut end = (slab.end < self.count()).then(|| self.piece_end(slab.end))?;
            while end < self.count() && self.piece_end(end) - slab.end <= limit {
                end = self.piece_end(end);
            }
            Some(slab.end..end)
        };
        std::iter::successors(next(&(0..0)), next)
    }

    /// Each group that `range` touches, with its part of the range.
    pub(crate) fn segments(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let groups = self.group_of(range.start)..=self.group_of(range.end - 1);
        groups.map(move |group| {
            (group, self.group(group).start.max(range.start)..self.group(group).end.min(range.end))
        })
    }
}
