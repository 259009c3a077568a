//! Block sizes, from the caches, the workspace and the operands' layouts.
//!
//! | BLIS | Here | What bounds it |
//! |---|---|---|
//! | MR × NR | `kernel.rows` × `kernel.width()` | The micro-tile of C fills the registers |
//! | KC | `depth.block_len()` | A *strip* of A, MR × KC, stays in the first-level cache |
//! | NC | `columns.block_len()` | A block of B, KC × NC, stays in the second-level cache |
//! | MC | `rows.block_len()` | A block of A, MC × KC, takes at most a quarter of that cache; less on many threads |
//!
//! The sizes of the caches are the [system's](CacheSizes). KC shrinks with a first level of under
//! 32 KiB. It does not grow with a larger one, unless `einstream tune` finds that this pays.
//!
//! BLIS keeps B in the first level and A in the second. Here it is the other way round: each strip of
//! A meets all the panels of a block of B in turn.
//!
//! One factor, usually the smaller, is packed once, into *slots* of the workspace that all threads
//! share. Each thread packs blocks of the other into one slot of its own.
//!
//! # An example
//! Take a product of two 1000 × 1000 matrices of `f64` on one thread, with AVX2 (MR = 6, NR = 8), a
//! second-level cache of 1 MiB, 16 MiB of workspace and the default [`BlockSizes`].
//!
//! 1. A packed row of A may take 3072 bytes, which is 384 numbers. A depth of 1000 then needs three
//!    blocks, and equal ones in multiples of 8 give **KC = 336**. A strip of A is 16 KiB.
//! 2. A block of B may take 57% of the cache. That holds 27 panels of 336 × 8, or 216 columns. Five
//!    blocks are needed, so **NC = 200**.
//! 3. A block of A may take 256 KiB. That holds 93 rows, or 90 in whole strips. Twelve blocks are
//!    needed, so **MC = 84**.
//! 4. The factors are equally large, so A is shared. The thread keeps 1.5 MiB, and the rest of the
//!    workspace holds all 12 × 3 blocks of A. So each block of either factor is packed once.

use einstream_tensor::{BlockSizes, DType};

use super::form::{MatrixForm, Side, reals_per_element};
use super::reduced::{MAX_INTEGER_DEPTH, WordPacking};
use super::sharing::{Grid, MANY_THREADS, Size};
use super::{Product, symmetric};
use crate::address::{CACHE_LINE, odd_lines};
use crate::caches::CacheSizes;
use crate::context::{Context, MIN_SHARE_BYTES};
use crate::group::{BlockGoal, Traffic};
use crate::isa::{WORD_BYTES, WordFormat};
use crate::nest::Nest;
use crate::pack::Panels;

/// The sixteenths of a thread's workspace that its packed block may take. Padding and the sweep that
/// finishes a block of C have the rest.
const PACKED_SIXTEENTHS: usize = 10;

/// The same where a block is evaluated before it is packed, and so is there twice.
const EVALUATED_SIXTEENTHS: usize = 5;

/// The most that [`odd_lines`] adds to a packed row or panel.
const PADDING_BYTES: usize = 2 * CACHE_LINE;

/// What a row or column of words needs besides: its scale, and a last word that may be part empty.
const WORD_SPARE_BYTES: usize = 32;

/// Before they are rounded into words, rows or columns are staged in full precision. This allows for
/// a few of them, for each summed index.
const STAGING_BYTES_PER_INDEX: usize = 32;

/// Deep blocks touch C seldom, but must leave room for this many panels of B.
const MIN_PANELS: usize = 4;

/// KC is a multiple of this, which suits both the transposing packs and every word.
const DEPTH_MULTIPLE: usize = 8;

/// The first-level cache that [`BlockSizes::depth_bytes`] is meant for. A strip of 8 rows of the default
/// size fills three quarters of it.
const USUAL_L1_BYTES: usize = 32 << 10;

/// With more rows than this, a block of B is read often enough to repay packing it.
const MAX_ROWS_FOR_UNPACKED_B: usize = 64;

/// The most for a block of an A that many threads share. They pack and multiply a block at a time, so with
/// smaller ones they finish closer together.
const FINE_BLOCK_BYTES: usize = 128 << 10;

/// What the blocks must fit.
#[derive(Clone, Copy)]
pub struct Room {
    pub threads: usize,
    /// The blocks that the threads need, to keep busy.
    pub grid: Grid,
    /// For all the threads together.
    pub workspace_bytes: usize,
    pub caches: CacheSizes,
    pub sizes: BlockSizes,
}

impl Room {
    /// What `context` has for a product of `size`.
    pub fn of(context: &Context<'_>, size: Size) -> Self {
        Self {
            threads: context.threads(),
            grid: size.grid(context.threads()),
            workspace_bytes: context.workspace_bytes(),
            caches: context.caches,
            sizes: context.block_sizes,
        }
    }

    /// The share of a thread that works alone, on one of `parts` parts of a batch.
    pub fn of_one_thread(self, parts: usize) -> Self {
        let grid = Grid { private: parts, shared: 1 };
        Self { threads: 1, grid, workspace_bytes: self.workspace_bytes / self.threads, ..self }
    }

    /// The workspace that each thread keeps for itself. Together they take at most half, and none
    /// gains from much more than its cache.
    fn thread_bytes(self) -> usize {
        (self.workspace_bytes / 2 / self.threads)
            .min(3 * self.caches.l2_bytes / 2)
            .max(MIN_SHARE_BYTES)
    }
}

/// The most bytes that packed things may take.
struct ByteLimits {
    /// One row of A. This bounds KC.
    a_row: usize,
    /// A block of A. This bounds MC.
    a_block: usize,
    /// A block of B. This bounds NC.
    b_block: usize,
}

impl ByteLimits {
    fn new(form: &MatrixForm<'_>, room: Room, shared: Side) -> Self {
        let is_evaluated = !form.has_plain_factors() || form.words.is_some();
        let sixteenths = if is_evaluated { EVALUATED_SIXTEENTHS } else { PACKED_SIXTEENTHS };
        let block_bytes = room.thread_bytes() * sixteenths / 16;
        // Words are scaled block by block, so their depth must not depend on tuning.
        let depth_sizes = if form.words.is_some() { BlockSizes::default() } else { room.sizes };
        let l1_bytes = room.caches.l1_bytes.min(USUAL_L1_BYTES);
        let is_finely_shared = shared == Side::A && room.threads >= MANY_THREADS;
        let mut a_block = room.caches.l2_bytes / 4;
        if is_finely_shared {
            a_block = a_block.min(FINE_BLOCK_BYTES);
        }
        Self {
            a_row: depth_sizes.depth_bytes * l1_bytes / USUAL_L1_BYTES,
            a_block: block_bytes.min(a_block),
            b_block: block_bytes.min(room.caches.l2_bytes * room.sizes.panel_percent / 100),
        }
    }
}

/// Everything that is decided before the loops of a product start.
pub struct Blocking<'a> {
    pub product: Product<'a>,
    /// With its groups cut into blocks.
    pub form: MatrixForm<'a>,
    /// The type of C.
    pub dtype: DType,
    /// The factor whose packed blocks the threads share.
    pub shared: Side,
    /// How many of its blocks the workspace holds.
    pub shared_slots: usize,
    /// Bytes from one packed row of A to the next, or `None` if A is not packed.
    pub a_pitch: Option<usize>,
    /// The layout of a packed block of B, or `None` if B is read where it lies.
    pub b_panels: Option<Panels>,
    /// Whether A, being B's transpose, is read from B's packed block.
    pub a_is_packed_b: bool,
    /// Whether only the upper triangle is computed, and then mirrored.
    pub is_symmetric: bool,
}

impl<'a> Blocking<'a> {
    pub fn new(
        nest: &Nest<'_>,
        product: &Product<'a>,
        mut form: MatrixForm<'a>,
        room: Room,
    ) -> Self {
        let shared = Size::of(&form).shared();
        let limits = ByteLimits::new(&form, room, shared);
        cut(nest, &mut form, &limits, room.grid, shared);

        let dtype = nest.output().dtype;
        let is_symmetric = symmetric::applies(nest, product, &form);
        let packs_b = !reads_b_in_place(&form, dtype, room.caches);
        let a_is_packed_b = is_symmetric
            && packs_b
            && !dtype.is_complex()
            && form.words.is_none()
            && form.columns.blocks() == 1;
        if a_is_packed_b {
            form.rows.block_extents.clone_from(&form.columns.block_extents);
        }
        let packs_a = !a_is_packed_b && !reads_a_in_place(&form, dtype);

        // A packed element is a word or else an element of C's type.
        let (packed_size, packed_depth) = match form.words {
            Some(words) => {
                (WORD_BYTES, form.depth.block_len().div_ceil(words.format.indices_per_word()))
            }
            None => (dtype.size(), form.depth.block_len()),
        };
        // A packed row of a complex B is there twice: see `worker::expand`.
        let reals = reals_per_element(nest.output());
        let width = form.kernel.width() / reals;
        let b_row_bytes = width * packed_size * reals;
        let b_panels = Panels {
            width,
            row_pitch: b_row_bytes as isize,
            panel_pitch: odd_lines(packed_depth * b_row_bytes),
        };
        let shared_blocks = form.outer(shared).blocks() * form.depth.blocks();
        let mut blocking = Self {
            product: *product,
            form,
            dtype,
            shared,
            shared_slots: 0,
            a_pitch: packs_a.then_some(odd_lines(packed_depth * packed_size)),
            b_panels: packs_b.then_some(b_panels),
            a_is_packed_b,
            is_symmetric,
        };
        let shared_bytes = room.workspace_bytes - room.threads * room.thread_bytes();
        let slots = shared_bytes / blocking.slot_bytes(shared).max(CACHE_LINE);
        blocking.shared_slots = slots.clamp(1, shared_blocks);
        blocking
    }

    /// The rows of A, or the columns of B, that a slot has room for.
    pub fn slot_len(&self, side: Side) -> usize {
        let block_len = self.form.outer(side).block_len();
        match (side, self.b_panels) {
            (Side::B, Some(panels)) => block_len.next_multiple_of(panels.width),
            _ => block_len,
        }
    }

    /// Bytes in a packed block, without its scales. Zero if the factor is not packed.
    pub fn packed_bytes(&self, side: Side) -> usize {
        let len = self.slot_len(side);
        match side {
            Side::A => self.a_pitch.map_or(0, |pitch| pitch * len),
            Side::B => self.b_panels.map_or(0, |panels| len / panels.width * panels.panel_pitch),
        }
    }

    /// Bytes in a slot: a packed block, and after it the scales of its words if it has any.
    pub fn slot_bytes(&self, side: Side) -> usize {
        let scale_bytes = match self.form.words {
            Some(_) => WordPacking::scale_bytes(side, self.slot_len(side)),
            None => 0,
        };
        self.packed_bytes(side) + scale_bytes
    }
}

/// Cuts the depth (KC), then the columns (NC), then the rows (MC).
fn cut(nest: &Nest<'_>, form: &mut MatrixForm<'_>, limits: &ByteLimits, grid: Grid, shared: Side) {
    let MatrixForm { kernel, a, b, batch, rows, columns, depth, words, max_depth } = form;
    let output = nest.output();
    let reals = reals_per_element(output);
    // Packed bytes for one summed index of a row of A, and of a column of B.
    let a_size =
        words.map_or(output.dtype.size(), |words| WORD_BYTES / words.format.indices_per_word());
    let b_size = a_size * reals;
    let spare = if words.is_some() { WORD_SPARE_BYTES } else { 0 };
    let width = kernel.width() / reals;
    let [m, n, k] = [rows.len(), columns.len(), depth.len()].map(|len| len as f64);
    let a_traffic = Traffic { operand: a.lead, weight: m * k };
    let b_traffic = Traffic { operand: b.lead, weight: k * n };
    // C is both read and written.
    let c_traffic = Traffic { operand: output, weight: 2.0 * m * n };

    // KC: a row of A within its limit, a few panels within B's block, and a strip within A's.
    let panels = columns.len().div_ceil(width).min(MIN_PANELS);
    let panel_overhead = PADDING_BYTES + spare * width;
    let row_overhead = PADDING_BYTES + spare;
    let mut max_depth = (limits.a_row / a_size)
        .min(*max_depth)
        .min((limits.b_block - panel_overhead * panels) / (panels * width * b_size))
        .min((limits.a_block / kernel.rows - row_overhead) / a_size);
    if let Some(words) = words {
        max_depth = max_depth.min(limits.a_block / STAGING_BYTES_PER_INDEX);
        if matches!(words.format, WordFormat::Int16Pairs | WordFormat::Int8Quads) {
            max_depth = max_depth.min(MAX_INTEGER_DEPTH);
        }
    }
    let traffic = &[a_traffic, b_traffic];
    depth.cut(
        nest,
        &BlockGoal { max_len: max_depth, multiple: DEPTH_MULTIPLE, traffic, settled: &[batch] },
    );

    // NC and MC: as much as their blocks hold at that depth, but no fewer blocks than the grid has.
    let panel_bytes = depth.block_len() * b_size * width + panel_overhead;
    let mut max_columns = (limits.b_block / panel_bytes).max(1) * width;
    let mut max_rows = limits.a_block / (depth.block_len() * a_size + row_overhead);
    let (row_blocks, column_blocks) =
        if shared == Side::B { (grid.private, grid.shared) } else { (grid.shared, grid.private) };
    if row_blocks > 1 {
        max_rows = max_rows.min(rows.len().div_ceil(row_blocks).next_multiple_of(kernel.rows));
    }
    if column_blocks > 1 {
        max_columns =
            max_columns.min(columns.len().div_ceil(column_blocks).next_multiple_of(width));
    }
    // If packing transposes among the columns, single vectors leave more room for the other axis.
    let is_transposed = columns.axes[1..].iter().any(|&axis| b.lead.is_contiguous(axis));
    let multiple = if is_transposed { kernel.lanes / reals } else { width };
    let traffic = &[b_traffic, c_traffic];
    columns.cut(
        nest,
        &BlockGoal { max_len: max_columns, multiple, traffic, settled: &[batch, depth] },
    );
    let traffic = &[a_traffic, c_traffic];
    let settled = &[&*batch, depth, columns];
    rows.cut(nest, &BlockGoal { max_len: max_rows, multiple: kernel.rows, traffic, settled });
}

/// Packing A does not pay if each strip meets one block of B and streams well as it is.
fn reads_a_in_place(form: &MatrixForm<'_>, dtype: DType) -> bool {
    /// Steps along the sum of up to this many bytes stream well.
    const NEAR_BYTES: isize = 256;
    /// So do those up to this, but for multiples of `NEAR_BYTES`, which use a few cache sets only.
    const FAR_BYTES: isize = 1024;
    let Some(step) = form.depth.walk(&form.depth.block_extents, form.a.lead).step() else {
        return false;
    };
    let is_near = step.abs() <= NEAR_BYTES || (step.abs() <= FAR_BYTES && step % NEAR_BYTES != 0);
    let streams = step == dtype.size() as isize || (!dtype.is_complex() && is_near);
    form.a.is_plain && form.words.is_none() && form.columns.blocks() == 1 && streams
}

/// Packing B does not pay if its rows are whole vectors that fit the first-level cache together.
fn reads_b_in_place(form: &MatrixForm<'_>, dtype: DType, caches: CacheSizes) -> bool {
    let MatrixForm { kernel, b, rows, columns, depth, words, .. } = form;
    let step = depth.walk(&depth.block_extents, b.lead).step();
    let fits_cache =
        step.is_some_and(|step| step.unsigned_abs() * depth.block_len() <= caches.l1_bytes);
    // The micro-kernel reads whole vectors, so anything else would read past the operand's end.
    let is_whole_vectors = columns.axes.len() == 1
        && b.lead.is_contiguous(columns.axes[0])
        && columns.len().is_multiple_of(kernel.lanes)
        && columns.block_len().is_multiple_of(kernel.lanes);
    b.is_plain
        && words.is_none()
        && !dtype.is_complex()
        && fits_cache
        && is_whole_vectors
        && rows.len() <= MAX_ROWS_FOR_UNPACKED_B
}

#[cfg(all(test, feature = "lookalikes"))]
mod tests {
    use einstream_tensor::{Arithmetic, Program, Role};

    use super::*;
    use crate::InstructionSet;
    use crate::address::Address;
    use crate::nest::Operand;

    #[test]
    fn the_example_in_the_documentation() {
        let extents = [1000; 3];
        let matrix = |axes: [usize; 2]| Operand::dense(Address::NULL, DType::F64, &extents, &axes);
        let nest = Nest::of(&extents, [matrix([2, 0]), matrix([1, 2]), matrix([1, 0])]);
        let product = Product {
            gauges: &[],
            left: &Program::input(0, DType::F64),
            right: &Program::input(1, DType::F64),
            finish: None,
            roles: &[Role::Row, Role::Column, Role::Depth],
            arithmetic: Arithmetic::Plain,
            accumulate: false,
            is_symmetric: false,
        };
        let set = InstructionSet::lookalikes().find(|set| set.name() == "like avx2").unwrap();
        let kernel = set.kernels().micro_kernel(DType::F64);
        assert_eq!((kernel.rows, kernel.width()), (6, 8));
        let sizes = BlockSizes::default();
        let caches = CacheSizes { l1_bytes: 32 << 10, l2_bytes: 1 << 20 };
        let grid = Grid { private: 1, shared: 1 };
        let room = Room { threads: 1, grid, workspace_bytes: 16 << 20, caches, sizes };
        assert_eq!(room.thread_bytes(), 3 << 19);

        let form = MatrixForm::new(&nest, &product, kernel).unwrap();
        let blocking = Blocking::new(&nest, &product, form, room);
        assert_eq!(blocking.form.depth.block_len(), 336);
        assert_eq!(blocking.form.columns.block_len(), 200);
        assert_eq!(blocking.form.rows.block_len(), 84);
        assert_eq!(blocking.shared, Side::A);
        assert_eq!(blocking.shared_slots, 12 * 3);
    }
}
