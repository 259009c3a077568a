//! What one thread does to blocks: pack them and multiply them.

use einstream_tensor::{DType, Dims, Program};

use super::PerMatrix;
use super::blocking::Blocking;
use super::form::{MatrixForm, Side, reals_per_element};
use super::micro::BlockProduct;
use super::reduced::WordBlock;
use crate::address::Address;
use crate::context::Context;
use crate::group::Block;
use crate::isa::WORD_BYTES;
use crate::nest::{Nest, Operand};
use crate::offsets::Walk;
use crate::pack::{Packer, Panels};
use crate::sweep::{self, Sweep};

/// A block of rows, one of columns and one of the depth.
pub struct Blocks<'a> {
    pub rows: &'a Block,
    pub columns: &'a Block,
    pub depth: &'a Block,
}

/// The slots that hold a packed block of A and one of B.
#[derive(Clone, Copy)]
pub struct SlotPair {
    pub a: Address,
    pub b: Address,
}

/// One block of one factor.
#[derive(Clone, Copy)]
pub struct FactorBlock<'a> {
    /// One batch.
    pub nest: &'a Nest<'a>,
    pub blocking: &'a Blocking<'a>,
    pub side: Side,
    /// Its rows if the factor is A, and its columns if it is B.
    pub outer: &'a Block,
    pub depth: &'a Block,
}

impl FactorBlock<'_> {
    /// The block where it lies, if the factor only passes on an input.
    pub fn in_place(&self) -> Operand {
        let (source, corner) = self.source();
        source.at(corner)
    }

    /// The input that the factor passes on, and the address of the block's first element in it.
    fn source(&self) -> (&Operand, Address) {
        let form = &self.blocking.form;
        let input = form.factor(self.side).program.as_input().expect("the factor is an input");
        let source = &self.nest.operands[input];
        let offset = form.outer(self.side).offset(self.outer, source)
            + form.depth.offset(self.depth, source);
        (source, source.address.offset(offset))
    }

    /// Computes `program` on the block, in the order that the factor's largest input is stored. The
    /// values lie in the workspace of `context`, until that is next used.
    ///
    /// # Safety
    /// The nest must be [valid](crate::nest#valid-nests), and the blocks be of its blocking.
    pub unsafe fn evaluated(&self, program: &Program, mut context: Context<'_>) -> Operand {
        let form = &self.blocking.form;
        let outer = form.outer(self.side);
        let mut nest = self.narrowed();
        let mut axes: Dims<usize> = outer.axes.iter().chain(&form.depth.axes).copied().collect();
        let lead = form.factor(self.side).lead;
        axes.sort_by_key(|&axis| lead.slowness(axis));
        let dtype = program.dtype();
        let staging = context.take(self.outer.len() * self.depth.len() * dtype.size());
        let values = Operand::dense(staging, dtype, &nest.extents, &axes);
        *nest.output_mut() = values.clone();
        // SAFETY: a box of the nest's inputs, into memory that was just set aside for it.
        unsafe { sweep::run(&nest, &Sweep::map(program), context.uncounted()) };
        values
    }

    /// Computes a block of A straight into `slot`, in rows that are `pitch` bytes apart.
    ///
    /// # Safety
    /// As for [`Worker::pack`].
    unsafe fn evaluate_rows(&self, slot: Address, pitch: usize, mut context: Context<'_>) {
        let MatrixForm { a, rows, depth, .. } = &self.blocking.form;
        let mut nest = self.narrowed();
        let mut packed = Operand::dense(slot, a.program.dtype(), &nest.extents, &depth.axes);
        let mut stride = pitch;
        for &axis in &rows.axes {
            packed.strides[axis] = stride as isize;
            stride *= nest.extents[axis];
        }
        *nest.output_mut() = packed;
        // SAFETY: a box of the nest's inputs, into the rows of a slot that has room for the block.
        unsafe { sweep::run(&nest, &Sweep::map(a.program), context.uncounted()) };
    }

    /// The nest, cut to this block.
    fn narrowed(&self) -> Nest<'_> {
        let form = &self.blocking.form;
        let mut nest = self.nest.clone();
        nest.pin(&form.outer(self.side.other()).axes);
        nest.narrow_to(form.outer(self.side), self.outer);
        nest.narrow_to(&form.depth, self.depth);
        nest
    }
}

/// One thread's offset tables, which it keeps because most blocks are alike.
pub struct Worker<'a> {
    blocking: &'a Blocking<'a>,
    context: Context<'a>,
    /// By side.
    packers: [Packer; 2],
    product: BlockProduct,
}

impl<'a> Worker<'a> {
    /// A worker on the one thread of `context`.
    pub fn new(blocking: &'a Blocking<'a>, context: Context<'a>) -> Self {
        Self { blocking, context, packers: Default::default(), product: BlockProduct::default() }
    }

    /// Packs one block of a factor into `slot`, unless that factor is read where it lies.
    ///
    /// # Safety
    /// The nest must be one batch of the [valid](crate::nest#valid-nests) nest that the blocking was
    /// made from, and the blocks be of that blocking. `slot` must have [`Blocking::slot_bytes`], begin
    /// on a cache line, and be this thread's alone.
    pub unsafe fn pack(
        &mut self,
        nest: &Nest<'_>,
        side: Side,
        outer: &Block,
        depth: &Block,
        slot: Address,
    ) {
        let blocking = self.blocking;
        if blocking.slot_bytes(side) == 0 {
            return;
        }
        let block = FactorBlock { nest, blocking, side, outer, depth };
        let factor = blocking.form.factor(side);
        // SAFETY: passed on to the caller. Evaluated values are packed before the workspace is used
        // again.
        unsafe {
            if let Some(packing) = blocking.form.words {
                let words = WordBlock { block, packing, slot };
                words.pack(&mut self.packers[side as usize], self.context.reborrow());
            } else if factor.is_plain {
                let (source, corner) = block.source();
                self.prepare_packer(side, source, outer, depth);
                self.pack_prepared(side, corner, slot);
            } else if let (Side::A, Some(pitch)) = (side, blocking.a_pitch)
                && factor.lead.is_contiguous(blocking.form.depth.axes[0])
            {
                // Packing would only copy its rows.
                block.evaluate_rows(slot, pitch, self.context.reborrow());
            } else {
                let values = block.evaluated(factor.program, self.context.reborrow());
                self.prepare_packer(side, &values, outer, depth);
                self.pack_prepared(side, values.address, slot);
            }
        }
    }

    /// Sets the tables for packing blocks shaped like `outer` and `depth` from `source`.
    pub fn prepare_packer(&mut self, side: Side, source: &Operand, outer: &Block, depth: &Block) {
        let Blocking { ref form, dtype, a_pitch, b_panels, .. } = *self.blocking;
        let along_depth = form.depth.walk(&depth.extents, source);
        let along_outer = form.outer(side).walk(&outer.extents, source);
        let packer = &mut self.packers[side as usize];
        match side {
            Side::A => {
                if let Some(pitch) = a_pitch {
                    let matrix = Panels::matrix(pitch as isize);
                    packer.prepare(dtype.size(), along_depth, along_outer, matrix);
                }
            }
            Side::B => {
                if let Some(panels) = b_panels {
                    packer.prepare(dtype.size(), along_outer, along_depth, panels);
                }
            }
        }
    }

    /// Packs the block at `from` into `slot`.
    ///
    /// # Safety
    /// A block like the one last given to [`Self::prepare_packer`] for this side must be readable at
    /// `from`. The slot must be as [`Self::pack`] asks.
    pub unsafe fn pack_prepared(&mut self, side: Side, from: Address, slot: Address) {
        let packer = &mut self.packers[side as usize];
        let columns = packer.lanes.offsets.len();
        let depth = packer.rows.offsets.len();
        // SAFETY: passed on to the caller.
        unsafe {
            packer.pack(self.context.kernels, from, slot);
            match (side, self.blocking.b_panels, self.blocking.dtype) {
                (Side::B, Some(panels), DType::C64) => expand::<f32>(slot, panels, columns, depth),
                (Side::B, Some(panels), DType::C128) => expand::<f64>(slot, panels, columns, depth),
                _ => {}
            }
        }
    }

    /// Sets the tables for multiplying blocks shaped like `blocks`. Returns where the blocks begin in
    /// their operands, which for a factor means something only if it is read in place.
    pub(super) fn prepare_product(
        &mut self,
        nest: &Nest<'_>,
        blocks: &Blocks<'_>,
    ) -> PerMatrix<Address> {
        let Blocking { ref form, dtype, a_pitch, b_panels, a_is_packed_b, is_symmetric, .. } =
            *self.blocking;
        let Blocks { rows, columns, depth } = *blocks;
        let source = |program: &Program| &nest.operands[program.as_input().unwrap_or(0)];
        let a = source(form.a.program);
        let b = source(form.b.program);
        let c = nest.output();
        let depth_step = |source| form.depth.walk(&depth.extents, source).step().unwrap_or(0);
        // The micro-kernel sees real numbers: a complex sum is twice as deep, and C twice as wide.
        let real_size = dtype.real().size();
        let reals = reals_per_element(c);
        let product = &mut self.product;

        product.depth = match form.words {
            Some(words) => depth.len().div_ceil(words.format.indices_per_word()),
            None => depth.len() * reals,
        };

        if let Some(pitch) = a_pitch {
            product.a_rows.set(Walk::new([(rows.len(), pitch as isize)]));
            product.a_step = if form.words.is_some() { WORD_BYTES } else { real_size } as isize;
        } else if a_is_packed_b && let Some(panels) = b_panels {
            let within_panel = (panels.width, real_size as isize);
            let across_panels = (rows.len().div_ceil(panels.width), panels.panel_pitch as isize);
            product.a_rows.set(Walk::new([within_panel, across_panels]));
            product.a_step = panels.row_pitch;
        } else {
            product.a_rows.set(form.rows.walk(&rows.extents, a));
            product.a_step = if dtype.is_complex() { real_size as isize } else { depth_step(a) };
        }

        if let Some(panels) = b_panels {
            product.b_step = panels.row_pitch / reals as isize;
            product.b_panel_pitch = panels.panel_pitch;
        } else {
            product.b_step = depth_step(b);
            product.b_panel_pitch = form.kernel.width() * real_size;
        }

        product.c_rows.set(form.rows.walk(&rows.extents, c));
        let mut c_columns = form.columns.walk(&columns.extents, c);
        if dtype.is_complex() {
            c_columns = c_columns.by_parts(real_size);
        }
        product.c_columns.set(c_columns, real_size, form.kernel.lanes);
        product.diagonal = is_symmetric
            .then(|| (rows.start[0] as isize - columns.start[0] as isize) * reals as isize);

        PerMatrix {
            a: a.address.offset(form.rows.offset(rows, a) + form.depth.offset(depth, a)),
            b: b.address.offset(form.columns.offset(columns, b) + form.depth.offset(depth, b)),
            c: c.address.offset(form.rows.offset(rows, c) + form.columns.offset(columns, c)),
        }
    }

    /// Multiplies a block of A by one of B, and stores the sums in C or adds them to it.
    ///
    /// # Safety
    /// `corners` must be the first elements of blocks, in a valid nest, like those last given to
    /// [`Self::prepare_product`]. `slots` must hold those of A and B that are packed. No other thread
    /// may use the block of C.
    pub(super) unsafe fn multiply(
        &mut self,
        corners: PerMatrix<Address>,
        slots: SlotPair,
        accumulate: bool,
    ) {
        let blocking = self.blocking;
        let product = &mut self.product;
        product.a = if blocking.a_pitch.is_some() { slots.a } else { corners.a };
        product.b = if blocking.b_panels.is_some() { slots.b } else { corners.b };
        if blocking.a_is_packed_b {
            product.a = product.b;
        }
        if blocking.form.words.is_some() {
            product.scales = blocking.scales(slots);
        }
        product.c = corners.c;
        product.accumulate = accumulate;
        // SAFETY: passed on to the caller. The blocking has B read in place only in whole vectors.
        unsafe { (blocking.form.kernel.multiply)(product) }
    }

    /// Runs the product's `finish` on one complete block of C, while it is in cache.
    ///
    /// # Safety
    /// The nest must be as [`Self::pack`] asks, and no other thread may use the block of C.
    pub unsafe fn finish(&mut self, nest: &Nest<'_>, blocks: &Blocks<'_>) {
        let Blocking { form, product, .. } = self.blocking;
        if product.finish.is_some() {
            let mut nest = nest.clone();
            nest.narrow_to(&form.rows, blocks.rows);
            nest.narrow_to(&form.columns, blocks.columns);
            // SAFETY: passed on to the caller.
            unsafe { super::finish(&nest, product.finish, self.context.reborrow()) };
        }
    }
}

/// Follows each packed row `b` of a complex B with the row `i·b`. A real micro-kernel that takes the
/// real and the imaginary part of `a` in turn then computes `re(a)·b + im(a)·i·b`, which is `a·b`.
///
/// # Safety
/// `slot` must be this thread's alone, and hold a block of `columns` by `depth` in `panels`.
unsafe fn expand<T>(slot: Address, panels: Panels, columns: usize, depth: usize)
where
    T: Copy + std::ops::Neg<Output = T>,
{
    for panel in 0..columns.div_ceil(panels.width) {
        let count = panels.width.min(columns - panel * panels.width);
        for row in 0..depth {
            let at = slot.add(panel * panels.panel_pitch).offset(row as isize * panels.row_pitch);
            // SAFETY: a packed row has room for twice the panel's width, and slots are aligned.
            let both =
                unsafe { std::slice::from_raw_parts_mut(at.0.cast::<[T; 2]>(), 2 * panels.width) };
            let (plain, times_i) = both.split_at_mut(panels.width);
            for (&[re, im], times_i) in plain[..count].iter().zip(times_i) {
                *times_i = [-im, re];
            }
        }
    }
}
