//! What one thread does to blocks: pack them and multiply them.

use einstream_tensor::DType;

use super::blocking::{Blocking, Side};
use super::micro::BlockProduct;
use super::reduced::Job;
use crate::address::Address;
use crate::crew::Crew;
use crate::group::{Block, Group};
use crate::nest::{Nest, Operand};
use crate::pack::{Packer, Panels};
use crate::sweep;
use crate::table::Walk;

/// A block of rows, one of columns and one of the depth.
pub struct Blocks<'a> {
    pub rows: &'a Block,
    pub columns: &'a Block,
    pub depth: &'a Block,
}

/// One thread's tables, which it keeps because most blocks are alike.
pub struct Worker<'a> {
    blocking: &'a Blocking<'a>,
    crew: Crew<'a>,
    packers: [Packer; 2],
    product: BlockProduct,
}

impl<'a> Worker<'a> {
    /// A worker on the one thread of `crew`.
    pub fn new(blocking: &'a Blocking<'a>, crew: Crew<'a>) -> Self {
        Self { blocking, crew, packers: Default::default(), product: BlockProduct::default() }
    }

    /// Packs one block of a factor of `nest`, a single batch, into the slot at `to`.
    pub fn pack(&mut self, nest: &Nest, side: Side, block: &Block, depth: &Block, to: Address) {
        let (blocking, roles) = (self.blocking, &self.blocking.roles);
        if self.blocking.block_bytes(side) == 0 {
            return;
        }
        if let Some(packing) = roles.packing {
            let job = Job { nest, blocking, packing, side, depth, slot: to };
            return job.run(block, &mut self.packers[side as usize], self.crew);
        }
        let (factor, group) = match side {
            Side::A => (&roles.a, &roles.rows),
            Side::B => (&roles.b, &roles.columns),
        };
        if let Some(input) = factor.program.as_input().filter(|_| factor.is_plain) {
            let source = &nest.operands[input];
            self.prepare_packer(side, source, block, depth);
            let offset = group.offset(block, source) + roles.depth.offset(depth, source);
            return self.pack_prepared(side, source.address.offset(offset), to);
        }
        // A factor with work of its own is evaluated a block at a time.
        let other = if side == Side::A { &roles.columns } else { &roles.rows };
        let (boxes, crew) = ([(group, block), (&roles.depth, depth)], self.crew.uncounted());
        let staged = sweep::evaluate(nest, (factor.program, factor.lead), boxes, other, crew);
        self.prepare_packer(side, &staged, block, depth);
        self.pack_prepared(side, staged.address, to);
    }

    /// Sets the tables for packing blocks shaped like `block` and `depth` from `source`.
    pub fn prepare_packer(&mut self, side: Side, source: &Operand, block: &Block, depth: &Block) {
        let Blocking { roles, dtype, a_pitch, b_panels, .. } = self.blocking;
        let along = roles.depth.walk(&depth.extents, source);
        let across = |group: &Group| group.walk(&block.extents, source);
        let packer = &mut self.packers[side as usize];
        match (side, a_pitch, b_panels) {
            (Side::A, &Some(pitch), _) => {
                packer.prepare(
                    dtype.size(),
                    along,
                    across(&roles.rows),
                    Panels::matrix(pitch as isize),
                );
            }
            (Side::B, _, &Some(panels)) => {
                packer.prepare(dtype.size(), across(&roles.columns), along, panels)
            }
            _ => {}
        }
    }

    /// Packs the block at `from`, for which [`Self::prepare_packer`] was called.
    pub fn pack_prepared(&mut self, side: Side, from: Address, to: Address) {
        let packer = &mut self.packers[side as usize];
        let (columns, depth) = (packer.lanes.offsets.len(), packer.rows.offsets.len());
        // SAFETY: `from` is a block of a checked operand or of the staging area, and `to` is a
        // slot of `block_bytes` that no other thread uses until the packing phase ends.
        unsafe {
            packer.pack(self.crew.kernels, from, to);
            match (side, self.blocking.b_panels, self.blocking.dtype) {
                (Side::B, Some(panels), DType::C64) => expand::<f32>(to, panels, columns, depth),
                (Side::B, Some(panels), DType::C128) => expand::<f64>(to, panels, columns, depth),
                _ => {}
            }
        }
    }

    /// Sets the tables for blocks shaped like `blocks`. Returns where A, B and C's blocks begin in
    /// their operands.
    pub fn prepare_product(&mut self, nest: &Nest, blocks: &Blocks<'_>) -> [Address; 3] {
        let Blocking { roles, dtype, a_pitch, b_panels, is_symmetric, .. } = self.blocking;
        let Blocks { rows, columns, depth } = *blocks;
        let (part, lanes) = (dtype.real().size(), roles.kernel.lanes);
        let parts = dtype.size() / part;
        let source =
            |program: &einstream_tensor::Program| &nest.operands[program.as_input().unwrap_or(0)];
        let (a, b, c) = (source(roles.a.program), source(roles.b.program), nest.output());
        let step = |source| roles.depth.walk(&depth.extents, source).step().unwrap_or(0);
        let product = &mut self.product;

        let (word, group) =
            roles.packing.map_or((part, 1), |packing| (4, packing.words.indices_per_word()));
        product.depth = (depth.len() * parts).div_ceil(group);
        let (a_rows, a_step) = match (*a_pitch, b_panels) {
            (Some(pitch), _) => (Walk::new([(rows.len(), pitch as isize)]), word as isize),
            (None, Some(panels)) if self.blocking.a_is_packed_b => {
                let across = (rows.len().div_ceil(panels.width), panels.panel_pitch as isize);
                (Walk::new([(panels.width, part as isize), across]), panels.row_pitch)
            }
            (None, _) => (
                roles.rows.walk(&rows.extents, a),
                if parts == 2 { part as isize } else { step(a) },
            ),
        };
        product.a_rows.set(a_rows);
        product.a_step = a_step;
        (product.b_step, product.b_panel_pitch) = match b_panels {
            Some(panels) => (panels.row_pitch / parts as isize, panels.panel_pitch),
            None => (step(b), roles.kernel.vectors * lanes * part),
        };
        product.c_rows.set(roles.rows.walk(&rows.extents, c));
        let across = roles.columns.walk(&columns.extents, c);
        product.c_columns.set(if parts == 2 { across.by_parts(part) } else { across }, part, lanes);
        product.diagonal = is_symmetric
            .then(|| (rows.start[0] as isize - columns.start[0] as isize) * parts as isize);
        [
            a.address.offset(roles.rows.offset(rows, a) + roles.depth.offset(depth, a)),
            b.address.offset(roles.columns.offset(columns, b) + roles.depth.offset(depth, b)),
            c.address.offset(roles.rows.offset(rows, c) + roles.columns.offset(columns, c)),
        ]
    }

    /// Multiplies the blocks for which [`Self::prepare_product`] gave `sources`. `slots` hold those
    /// of A and B that are packed.
    pub fn multiply(&mut self, sources: [Address; 3], slots: [Address; 2], accumulate: bool) {
        let product = &mut self.product;
        product.a = if self.blocking.a_pitch.is_some() { slots[0] } else { sources[0] };
        product.b = if self.blocking.b_panels.is_some() { slots[1] } else { sources[1] };
        if self.blocking.a_is_packed_b {
            product.a = product.b;
        }
        if self.blocking.roles.packing.is_some() {
            product.scales = self.blocking.scales(slots);
        }
        (product.c, product.accumulate) = (sources[2], accumulate);
        // SAFETY: the tables describe blocks of checked operands or of packed slots; B is read in
        // place only in whole vectors; and the driver gives each block of C to one thread.
        unsafe { (self.blocking.roles.kernel.multiply)(product) }
    }

    /// Runs the product's `finish` on one complete block of C, while it is in cache.
    pub fn finish(&self, nest: &Nest, blocks: &Blocks<'_>) {
        if self.blocking.product.finish.is_some() {
            let mut nest = nest.clone();
            nest.narrow_to(&self.blocking.roles.rows, blocks.rows);
            nest.narrow_to(&self.blocking.roles.columns, blocks.columns);
            super::finish(&nest, &self.blocking.product, self.crew);
        }
    }
}

/// Follows each packed row `b` of complex B with the row `i·b`. A real micro-kernel that takes A's
/// real and imaginary parts in turn then computes the complex product.
unsafe fn expand<T>(block: Address, panels: Panels, columns: usize, depth: usize)
where
    T: Copy + std::ops::Neg<Output = T>,
{
    for panel in 0..columns.div_ceil(panels.width) {
        let count = panels.width.min(columns - panel * panels.width);
        for row in 0..depth {
            let at = block.add(panel * panels.panel_pitch).offset(row as isize * panels.row_pitch);
            // SAFETY: a packed row has room for twice the panel's width, and slots are aligned.
            let both =
                unsafe { std::slice::from_raw_parts_mut(at.0.cast::<[T; 2]>(), 2 * panels.width) };
            let (plain, turned) = both.split_at_mut(panels.width);
            for (&[re, im], turned) in plain[..count].iter().zip(turned) {
                *turned = [-im, re];
            }
        }
    }
}
