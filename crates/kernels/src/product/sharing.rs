//! How a product is shared among threads.
//!
//! | The product | Each thread takes |
//! |---|---|
//! | Has a small result and a long sum | Parts of the sum, into copies of the result |
//! | Has many batches | Whole batches |
//! | Has about as many batches as threads, and they are small | Parts of batches, which it packs alone |
//! | Any other | Cells of a [`Grid`] over one batch after another, with one factor packed by all |
//!
//! Costs are counted in multiply-adds of one thread.

use super::form::{MatrixForm, Side};

/// Multiply-adds that repay handing work to another thread.
pub const THREAD_GRAIN: f64 = 200_000.0;

/// What packing one element costs: about two cycles.
const PACKING_COST: f64 = 20.0;

/// Threads cut the sum, not the result, if each then has a depth of this many times the result's
/// longer side. Below that, joining their copies of the result would cost too large a share.
const MIN_DEPTH_PER_SIDE: usize = 16;

/// They also do if the result has fewer elements than this for each, so that most time would go into
/// packing...
const MIN_CELL_LEN: usize = 64 * 64;

/// ...provided that there are this many threads, and that each has this depth...
pub const MANY_THREADS: usize = 8;
const MIN_THREAD_DEPTH: usize = 512;

/// ...or this many times the result's longer side.
const MIN_THREAD_DEPTH_PER_SIDE: usize = 2;

/// With this many batches for each thread, whole batches share out evenly enough.
const MIN_BATCHES_PER_THREAD: usize = 8;

/// A batch of at most this much work is too small for all threads to work on together.
const MAX_SMALL_BATCH_WORK: f64 = 16.0 * THREAD_GRAIN;

/// Threads differ in speed, so the last ends this share of an item later than even shares would.
const STRAGGLING: f64 = 0.25;

/// A grid has this many cells for each thread, if it packs rows for itself, or else columns.
/// More would balance the threads better, and pack and multiply less efficiently.
const ROW_CELLS_PER_THREAD: usize = 4;
const COLUMN_CELLS_PER_THREAD: usize = 2;

/// A cell is best this many times as long along the shared factor as along the other. Its thread packs
/// the other factor anew, which costs that much more than reading what is packed.
const CELL_ASPECT: f64 = 4.0;

/// Up to this many cells, the private factor alone is cut.
const MAX_CELLS_IN_LINE: usize = 8;

/// With this many columns, B's packed blocks come from far away each time, while a thread's own stay in
/// its cache. So A is then shared even if it has up to twice as many rows, which was 12% faster at 3000².
const MIN_COLUMNS_TO_PREFER_A: usize = 1500;

/// The lengths of a product's four groups of axes.
#[derive(Clone, Copy)]
pub struct Size {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// What a thread takes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// One of so many parts of a batch.
    BatchParts(usize),
    /// A cell of the present batch.
    Cells,
}

/// The least numbers of blocks that the result of one batch is cut into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Along the factor that each thread packs for itself.
    pub private: usize,
    /// Along the other side.
    pub shared: usize,
}

impl Size {
    pub fn of(form: &MatrixForm<'_>) -> Self {
        let MatrixForm { batch, rows, columns, depth, .. } = form;
        Self { batches: batch.len(), rows: rows.len(), columns: columns.len(), depth: depth.len() }
    }

    /// The factor that is packed once for all threads: usually the smaller. Each thread packs blocks of
    /// the other, *private* one for itself.
    pub fn shared(self) -> Side {
        let leeway = if self.columns >= MIN_COLUMNS_TO_PREFER_A { 2 } else { 1 };
        if self.rows <= leeway * self.columns { Side::A } else { Side::B }
    }

    fn private_len(self) -> usize {
        if self.shared() == Side::A { self.columns } else { self.rows }
    }

    fn shared_len(self) -> usize {
        if self.shared() == Side::A { self.rows } else { self.columns }
    }

    /// Whether the threads should cut the sum.
    pub fn is_deep(self, threads: usize) -> bool {
        let side = self.rows.max(self.columns);
        let has_long_sum = self.depth >= MIN_DEPTH_PER_SIDE * threads * side;
        let has_tiny_cells = threads >= MANY_THREADS
            && self.batches * self.rows * self.columns < MIN_CELL_LEN * threads
            && self.depth >= MIN_THREAD_DEPTH.min(MIN_THREAD_DEPTH_PER_SIDE * side) * threads;
        self.batches < threads && (has_long_sum || has_tiny_cells)
    }

    /// The grid on which `threads` threads share one batch.
    pub fn grid(self, threads: usize) -> Grid {
        if threads == 1 {
            return Grid { private: 1, shared: 1 };
        }
        let per_thread =
            if self.shared() == Side::B { ROW_CELLS_PER_THREAD } else { COLUMN_CELLS_PER_THREAD };
        let cells = per_thread * threads;
        let elongation = self.private_len() as f64 / self.shared_len() as f64;
        let ideal = (CELL_ASPECT * cells as f64 * elongation).sqrt().ceil() as usize;
        let private = ideal.max(MAX_CELLS_IN_LINE).min(cells);
        Grid { private, shared: cells.div_ceil(private) }
    }

    /// How `threads` threads share the result, if all of it costs `work`.
    pub fn sharing(self, threads: usize, work: f64) -> Sharing {
        let has_many_batches = self.batches >= MIN_BATCHES_PER_THREAD * threads;
        let has_small_batches = work / self.batches as f64 <= MAX_SMALL_BATCH_WORK;
        if has_many_batches || (has_small_batches && self.batches >= threads.max(2)) {
            return Sharing::BatchParts(1);
        }
        let mut best = Sharing::Cells;
        if self.batches == 1 || threads == 1 {
            return best;
        }
        let mut least_cost = self.cost_in_cells(threads);
        for parts in (0..=threads.ilog2()).map(|exponent| 1 << exponent) {
            let cost = self.cost_in_parts(threads, parts);
            if cost < least_cost {
                best = Sharing::BatchParts(parts);
                least_cost = cost;
            }
        }
        best
    }

    /// The cost of a box of one batch with these sides, to a thread that packs both factors.
    fn cost_alone(self, private: f64, shared: f64) -> f64 {
        self.depth as f64 * (private * shared + PACKING_COST * (private + shared))
    }

    fn cost_in_parts(self, threads: usize, parts: usize) -> f64 {
        let private = self.private_len() as f64 / parts as f64;
        let waves = (self.batches * parts).div_ceil(threads) as f64 + STRAGGLING;
        waves * self.cost_alone(private, self.shared_len() as f64)
    }

    fn cost_in_cells(self, threads: usize) -> f64 {
        let private = self.private_len() as f64;
        let repacks = (self.grid(threads).shared - 1) as f64;
        let work = self.cost_alone(private, self.shared_len() as f64)
            + repacks * PACKING_COST * private * self.depth as f64;
        // A barrier after packing, and one after multiplying.
        let barriers = 2.0 * THREAD_GRAIN * (threads as f64).log2();
        self.batches as f64 * (work / threads as f64 + barriers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cubes(batches: usize, side: usize) -> Size {
        Size { batches, rows: side, columns: side, depth: side }
    }

    fn sharing(size: Size, threads: usize) -> Sharing {
        size.sharing(threads, (size.batches * size.rows * size.columns * size.depth) as f64)
    }

    #[test]
    fn batches_are_shared_whole_in_parts_or_in_cells() {
        assert_eq!(sharing(cubes(500, 256), 128), Sharing::BatchParts(1));
        assert!(matches!(sharing(cubes(16, 256), 128), Sharing::BatchParts(8..)));
        assert_eq!(sharing(cubes(3, 4096), 64), Sharing::Cells);
        assert_eq!(sharing(cubes(1, 256), 64), Sharing::Cells);
    }

    #[test]
    fn many_threads_cut_the_sum_of_a_small_square_but_not_of_a_narrow_result() {
        assert!(Size { depth: 2048, ..cubes(1, 48) }.is_deep(16));
        assert!(!Size { columns: 12, ..cubes(1, 2048) }.is_deep(16));
    }

    #[test]
    fn only_many_threads_cut_both_sides_and_only_if_neither_is_short() {
        assert_eq!(cubes(1, 1000).grid(2), Grid { private: 4, shared: 1 });
        assert_eq!(cubes(1, 1000).grid(64), Grid { private: 23, shared: 6 });
        let wide = Size { columns: 100_000, ..cubes(1, 100) };
        assert_eq!(wide.grid(64), Grid { private: 128, shared: 1 });
    }
}
