//! What it costs to move an array through views that pack or unpack triangles.
//!
//! A pass over an unpacked matrix in tiles is two passes over its triangle: one along the rows for the tiles'
//! lower parts, and one across them for their upper parts. Only a tile that is the whole matrix takes one.

use einstream_tensor::{ArrayInfo, Dims, IndexMap, Triangle};

use super::transfer::{Direction, MIN_PART_BYTES, Transfer, transfer};
use crate::machine::Machine;
use crate::term::viewed;

/// Parts of rows with less than this between them are read together, gaps and all.
const GAP_BYTES: f64 = 4096.0;

/// Unpacking takes as long as streaming this many times the bytes that it makes.
const UNPACKING_TRAFFIC: f64 = 2.0;

/// Finding a part of a row, and where it goes, costs as much as this many accesses.
const ACCESSES_PER_SEGMENT: f64 = 2.0;

/// By *level*, which is a number of `views`: what an array like `stored` is like through so many.
pub fn levels(stored: &ArrayInfo, views: &[IndexMap]) -> Vec<ArrayInfo> {
    (0..=views.len()).map(|level| viewed(stored, &views[..level])).collect()
}

/// One pass over an array through its views.
pub struct ViewedPass<'a> {
    /// As [`levels`] gives them.
    pub levels: &'a [ArrayInfo],
    /// The innermost first.
    pub views: &'a [IndexMap],
    pub direction: Direction,
    pub machine: &'a Machine,
}

impl ViewedPass<'_> {
    /// The cost in boxes of the shape `tile`.
    pub fn cost(&self, tile: &[usize]) -> Transfer {
        let info = &self.levels[self.views.len()];
        let mut cost = self.through(self.views.len(), tile);
        let copying = UNPACKING_TRAFFIC * info.bytes() * self.moved_share(info, tile)
            / self.machine.memory_bytes_per_second as f64;
        cost.thread_seconds += copying;
        cost.seconds += copying / self.machine.threads as f64;
        let tile_bytes =
            tile.iter().map(|&extent| extent as f64).product::<f64>() * info.dtype.size() as f64;
        cost.parts = (tile_bytes / MIN_PART_BYTES as f64).max(1.0);
        if self.direction == Direction::Write {
            return cost;
        }
        // The model takes the tiles of zeros off later, and so must be given a cost for them too.
        cost.scaled(1.0 / self.moved_share(info, tile))
    }

    /// The share of the tiles that are moved at all.
    fn moved_share(&self, info: &ArrayInfo, tile: &[usize]) -> f64 {
        lower_share(self.views, &info.shape, tile, |triangle| self.is_lower_only(triangle))
    }

    fn is_lower_only(&self, triangle: Triangle) -> bool {
        triangle == Triangle::Half || self.direction == Direction::Write
    }

    /// The cost through the first `level` views.
    fn through(&self, level: usize, tile: &[usize]) -> Transfer {
        let views = &self.views[..level];
        let info = &self.levels[level];
        let tile: Dims<usize> = tile
            .iter()
            .zip(&info.shape)
            .map(|(&tile, &extent)| tile.clamp(1, extent.max(1)))
            .collect();
        if !views.iter().any(IndexMap::is_triangular) {
            return transfer(info, &tile, self.direction, self.machine);
        }
        let inner = &self.levels[level - 1];
        match &views[level - 1] {
            &IndexMap::UnpackTril(axis, triangle) => {
                let side = info.shape[axis];
                let [rows, columns] = [tile[axis], tile[axis + 1]];
                let mut cost = self.along_rows(level, inner, &tile, axis, [rows, columns]);
                if !self.is_lower_only(triangle) && (rows < side || columns < side) {
                    // The square on a tile's diagonal is mirrored in memory.
                    let unmirrored_share = 1.0 - rows.min(columns) as f64 / side as f64;
                    cost += self
                        .along_rows(level, inner, &tile, axis, [columns, rows])
                        .scaled(unmirrored_share);
                }
                cost
            }
            &IndexMap::PackTril(axis, _) => {
                // Whole rows of the matrix are read, as far as the last one's diagonal.
                let side = inner.shape[axis];
                let mut inner_tile = tile.clone();
                inner_tile[axis] = (2 * tile[axis]).div_ceil(side);
                inner_tile.insert(axis + 1, side);
                let rows_read =
                    inner_tile[axis] as f64 * info.shape[axis].div_ceil(tile[axis]) as f64;
                self.through(level - 1, &inner_tile).scaled((rows_read / side as f64).max(1.0))
            }
            IndexMap::Axes(origins) => {
                let mut inner_tile = Dims::from_elem(1, inner.shape.len());
                for (origin, &extent) in origins.iter().zip(&tile) {
                    origin.iter().for_each(|&origin| inner_tile[origin] = extent);
                }
                self.through(level - 1, &inner_tile)
            }
            IndexMap::Slice(_) | IndexMap::Take(..) => {
                self.through(level - 1, &tile).scaled(info.bytes() / inner.bytes())
            }
            IndexMap::Reshape(_) => transfer(info, &tile, self.direction, self.machine),
        }
    }

    /// One pass over the triangle at `axis` of `packed`, in parts of `len` indices from `rows` rows at a time.
    fn along_rows(
        &self,
        level: usize,
        packed: &ArrayInfo,
        tile: &[usize],
        axis: usize,
        [rows, len]: [usize; 2],
    ) -> Transfer {
        let mut inner_tile = Dims::from(tile);
        inner_tile.remove(axis + 1);
        let packed_len = packed.shape[axis] as f64;
        let side = (2.0 * packed_len).sqrt().floor().max(1.0);
        let faster = packed.order.iter().rev().take_while(|&&other| other != axis);
        let index_bytes = faster.map(|&other| inner_tile[other] as f64).product::<f64>()
            * packed.dtype.size() as f64;
        let spans_rows = len as f64 >= side
            || (self.direction == Direction::Read
                && rows > 1
                && (side / 2.0 - len as f64) * index_bytes <= GAP_BYTES);
        inner_tile[axis] =
            if spans_rows { (rows as f64 * packed_len / side).ceil() as usize } else { len };
        // A row is then read by each tile that it reaches, and a long row reaches more.
        let repeats =
            if spans_rows { (2.0 / 3.0 * side / len as f64 + 1.0 / 3.0).max(1.0) } else { 1.0 };
        let mut cost = self.through(level - 1, &inner_tile).scaled(repeats);
        if rows < side as usize || len < side as usize || index_bytes > packed.dtype.size() as f64 {
            let others = (0..inner_tile.len()).filter(|&other| other != axis);
            let boxes: f64 = others
                .map(|other| packed.shape[other].div_ceil(inner_tile[other]) as f64)
                .product();
            let segments = boxes * (packed_len / len as f64).max(side);
            cost.seconds +=
                segments * ACCESSES_PER_SEGMENT * self.machine.access_nanoseconds as f64 * 1e-9;
        }
        cost
    }
}

/// The share of the tiles of a view of `shape` that reach into the lower triangle of each pair that `counts`.
pub fn lower_share(
    views: &[IndexMap],
    shape: &[usize],
    tile: &[usize],
    counts: impl Fn(Triangle) -> bool,
) -> f64 {
    // By axis: the share of it that a tile spans.
    let mut spans: Dims<f64> =
        shape.iter().zip(tile).map(|(&extent, &tile)| 1.0 / extent.div_ceil(tile) as f64).collect();
    let mut share = 1.0;
    for view in views.iter().rev() {
        let &IndexMap::UnpackTril(axis, triangle) = view else { break };
        let columns = spans.remove(axis + 1);
        if counts(triangle) {
            share *= 0.5 + 0.5 * spans[axis].max(columns);
        }
        if triangle != Triangle::Half {
            // A mirror image reaches as far into the triangle as the larger of the two indices does.
            spans[axis] = spans[axis].max(columns);
        }
    }
    share
}
