//! Block sizes, from the caches, the workspace and the operands' layouts.
//!
//! A strip of A stays in the first-level cache while a block of B streams from the second. The
//! smaller factor is packed once into panels that all threads share; each thread packs blocks of
//! the larger one for itself.

use einstream_tensor::{BlockSizes, DType};

use super::Product;
use super::reduced::{MAX_INTEGER_DEPTH, Packing};
use super::roles::Roles;
use super::symmetric;
use crate::address::CACHE_LINE;
use crate::crew::MIN_SHARE_BYTES;
use crate::group::Wish;
use crate::isa::{WordFormat, l2_bytes};
use crate::nest::Nest;
use crate::pack::Panels;

/// Which factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    A,
    B,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }
}

/// Everything that is decided before the loops of a product start.
pub struct Blocking<'a> {
    pub product: Product<'a>,
    pub roles: Roles<'a>,
    pub dtype: DType,
    /// The factor whose packed blocks the threads share.
    pub shared: Side,
    /// How many of its blocks the workspace holds.
    pub shared_slots: usize,
    /// Bytes from one packed row of A to the next, or `None` if A is read where it lies.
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
        nest: &Nest,
        product: &Product<'a>,
        mut roles: Roles<'a>,
        threads: usize,
        workspace_bytes: usize,
        sizes: BlockSizes,
    ) -> Self {
        let dtype = nest.output().dtype;
        let parts = dtype.size() / dtype.real().size();
        let (size, group) = roles
            .packing
            .map_or((dtype.size(), 1), |packing| (4, packing.words.indices_per_word()));
        let width = roles.kernel.lanes * roles.kernel.vectors / parts;
        let shared = if roles.rows.len() <= roles.columns.len() { Side::A } else { Side::B };

        // A thread needs room for a packed block, an evaluated one, and the sweeps that fill it.
        let evaluates = !roles.a.is_plain || !roles.b.is_plain || roles.packing.is_some();
        let own_bytes =
            (workspace_bytes / 2 / threads).min(3 * l2_bytes() / 2).max(MIN_SHARE_BYTES);
        let block_bytes = own_bytes * if evaluates { 5 } else { 10 } / 16;
        let b_bytes = block_bytes.min(l2_bytes() * sizes.panel_percent / 100);
        let a_bytes = block_bytes.min(l2_bytes() / 4);
        // Words are scaled block by block, so their depth must not depend on tuning.
        let row_bytes =
            if roles.packing.is_some() { BlockSizes::default() } else { sizes }.depth_bytes;
        cut(nest, &mut roles, [row_bytes, a_bytes, b_bytes], threads);

        let (depth, is_symmetric) =
            (roles.depth.block_len().div_ceil(group), symmetric::applies(nest, product, &roles));
        let packs_b = !reads_b_in_place(&roles, dtype);
        let a_is_packed_b = is_symmetric && packs_b && parts == 1 && roles.columns.blocks() == 1;
        if a_is_packed_b {
            roles.rows.tiles.clone_from(&roles.columns.tiles);
        }
        let mut blocking = Self {
            product: *product,
            is_symmetric,
            a_is_packed_b,
            dtype,
            shared,
            shared_slots: 0,
            // An odd number of lines, so that rows and panels do not fall in the same cache sets.
            a_pitch: (!a_is_packed_b && !reads_a_in_place(&roles, dtype))
                .then(|| (depth * size).next_multiple_of(CACHE_LINE) | CACHE_LINE),
            b_panels: packs_b.then(|| {
                let row_bytes = width * size * parts;
                let panel_pitch = (depth * row_bytes).next_multiple_of(CACHE_LINE) | CACHE_LINE;
                Panels { width, row_pitch: row_bytes as isize, panel_pitch }
            }),
            roles,
        };
        let slots =
            (workspace_bytes - threads * own_bytes) / blocking.block_bytes(shared).max(CACHE_LINE);
        blocking.shared_slots =
            slots.clamp(1, blocking.blocks(shared) * blocking.roles.depth.blocks());
        blocking
    }

    /// The number of blocks of rows or of columns.
    pub fn blocks(&self, side: Side) -> usize {
        match side {
            Side::A => self.roles.rows.blocks(),
            Side::B => self.roles.columns.blocks(),
        }
    }

    /// The lanes that a packed block has room for.
    pub fn lanes(&self, side: Side) -> usize {
        match side {
            Side::A => self.roles.rows.block_len(),
            Side::B => self
                .roles
                .columns
                .block_len()
                .next_multiple_of(self.b_panels.map_or(1, |panels| panels.width)),
        }
    }

    /// Bytes in a packed block, without its scales.
    pub fn word_bytes(&self, side: Side) -> usize {
        match side {
            Side::A => self.a_pitch.map_or(0, |pitch| pitch * self.lanes(side)),
            Side::B => self
                .b_panels
                .map_or(0, |panels| self.lanes(side) / panels.width * panels.panel_pitch),
        }
    }

    /// Bytes in a packed block.
    pub fn block_bytes(&self, side: Side) -> usize {
        self.word_bytes(side)
            + self.roles.packing.map_or(0, |_| Packing::scale_bytes(side, self.lanes(side)))
    }
}

/// Cuts the groups so that a packed row of A, and the blocks of A and B, take at most these bytes.
fn cut(
    nest: &Nest,
    roles: &mut Roles<'_>,
    [row_bytes, a_bytes, b_bytes]: [usize; 3],
    threads: usize,
) {
    let Roles { kernel, a, b, batch, rows, columns, depth, packing } = roles;
    let output = nest.output();
    let parts = output.dtype.size() / output.dtype.real().size();
    let size = packing.map_or(output.dtype.size(), |packing| 4 / packing.words.indices_per_word());
    // A lane of words has a scale, and its last word may be part empty.
    let spare = if packing.is_some() { 32 } else { 0 };
    let (lanes, width) = (kernel.lanes / parts, kernel.lanes * kernel.vectors / parts);
    let (m, n, k) = (rows.len() as f64, columns.len() as f64, depth.len() as f64);
    let (a_mover, b_mover, c_mover) = ((a.lead, m * k), (b.lead, k * n), (output, 2.0 * m * n));

    // Deep blocks touch C seldom, but must leave room for a few panels.
    let panels = columns.len().div_ceil(width).min(4);
    let limit = (row_bytes / size)
        .min(
            (b_bytes - (2 * CACHE_LINE + spare * width) * panels) / (panels * width * size * parts),
        )
        .min((a_bytes / kernel.rows - 2 * CACHE_LINE - spare) / size);
    // Lanes are also staged in full precision.
    let limit = match packing.map(|packing| packing.words) {
        None => limit,
        Some(WordFormat::Int16Pairs | WordFormat::Int8Quads) => {
            limit.min(a_bytes / 32).min(MAX_INTEGER_DEPTH)
        }
        Some(_) => limit.min(a_bytes / 32),
    };
    let movers = &[a_mover, b_mover];
    depth.cut(nest, &Wish { limit, quantum: 8, movers, settled: &[batch] });

    let panel_bytes = (depth.block_len() * size * parts + spare) * width + 2 * CACHE_LINE;
    let mut column_limit = (b_bytes / panel_bytes).max(1) * width;
    let mut row_limit = a_bytes / (depth.block_len() * size + 2 * CACHE_LINE + spare);
    // Small products still need a few blocks for each thread.
    if threads > 1 && m > n {
        row_limit = row_limit.min(rows.len().div_ceil(4 * threads).next_multiple_of(kernel.rows));
    } else if threads > 1 {
        column_limit =
            column_limit.min(columns.len().div_ceil(2 * threads).next_multiple_of(width));
    }
    let transposed = columns.axes[1..].iter().any(|&axis| b.lead.is_contiguous(axis));
    let quantum = if transposed { lanes } else { width };
    let movers = &[b_mover, c_mover];
    columns.cut(nest, &Wish { limit: column_limit, quantum, movers, settled: &[batch, depth] });
    let (quantum, movers) = (kernel.rows, &[a_mover, c_mover]);
    rows.cut(nest, &Wish { limit: row_limit, quantum, movers, settled: &[batch, depth, columns] });
}

/// Packing A does not pay if each strip meets one block of B and streams well as it is.
fn reads_a_in_place(roles: &Roles<'_>, dtype: DType) -> bool {
    let Some(step) = roles.depth.walk(&roles.depth.tiles, roles.a.lead).step() else {
        return false;
    };
    // A step of many lines that is a power of two would use a few cache sets only.
    let is_near = step.abs() <= 256 || (step.abs() <= 1024 && step % 256 != 0);
    let streams = step == dtype.size() as isize || (!dtype.is_complex() && is_near);
    roles.a.is_plain && roles.packing.is_none() && roles.columns.blocks() == 1 && streams
}

/// Packing B does not pay if its rows are whole vectors that fit the first-level cache together.
fn reads_b_in_place(roles: &Roles<'_>, dtype: DType) -> bool {
    let Roles { kernel, b, columns, depth, .. } = roles;
    let step = depth.walk(&depth.tiles, b.lead).step();
    let near = step.is_some_and(|step| step.unsigned_abs() * depth.block_len() <= 32 << 10);
    let whole = columns.axes.len() == 1
        && b.lead.is_contiguous(columns.axes[0])
        && columns.len().is_multiple_of(kernel.lanes)
        && columns.block_len().is_multiple_of(kernel.lanes);
    b.is_plain
        && roles.packing.is_none()
        && !dtype.is_complex()
        && near
        && whole
        && roles.rows.len() <= 64
}
