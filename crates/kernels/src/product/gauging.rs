//! Measures the norms of a product's matrices, block by block while each is in the cache.
//!
//! Where memory limits a product, a pass for each norm would add a third to its time. Not every kind of product or
//! layout is measured, so a [gauge](crate::Gauge) counts its elements, and its owner sees whether it had them all.

use super::Product;
use super::form::{MatrixForm, Side};
use super::worker::Blocks;
use crate::context::Context;
use crate::group::{Block, Group};
use crate::nest::Nest;
use crate::sweep::Tallies;

/// With no side shorter than this, a product has long since pushed a block out of the cache, and a pass of its own
/// is the quicker way to a norm.
const MAX_SHORTEST_SIDE: usize = 192;

/// What one thread has measured. It goes to the gauges when this is dropped.
///
/// Every `unsafe fn` here asks for one batch of the [valid](crate::nest#valid-nests) nest that the form was made
/// from, and for blocks of that form.
pub struct Gauging<'a> {
    form: &'a MatrixForm<'a>,
    tallies: Tallies<'a>,
}

impl<'a> Gauging<'a> {
    /// `None` if the product has no gauges, or is too large to gain from them.
    pub fn new(
        nest: &Nest<'_>,
        product: &Product<'a>,
        form: &'a MatrixForm<'a>,
        context: &Context<'a>,
    ) -> Option<Self> {
        let has_gauges = product.gauges.iter().any(Option::is_some);
        let shortest_side = form.rows.len().min(form.columns.len()).min(form.depth.len());
        (has_gauges && shortest_side <= MAX_SHORTEST_SIDE)
            .then(|| Self { form, tallies: Tallies::of(nest, product.gauges, context.kernels) })
    }

    /// Measures the block of a factor that is among `blocks`, if the factor is a stored matrix.
    ///
    /// # Safety
    /// See above.
    pub unsafe fn factor(&mut self, nest: &Nest<'_>, side: Side, blocks: &Blocks<'_>) {
        let form = self.form;
        let outer = if side == Side::A { blocks.rows } else { blocks.columns };
        if let Some(input) = form.factor(side).program.as_input() {
            // SAFETY: passed on to the caller.
            unsafe {
                self.measure(nest, input, [(form.outer(side), outer), (&form.depth, blocks.depth)])
            };
        }
    }

    /// Measures the block of the result, which must be complete.
    ///
    /// # Safety
    /// See above. No other thread may write that block.
    pub unsafe fn result(&mut self, nest: &Nest<'_>, blocks: &Blocks<'_>) {
        let sides = [(&self.form.rows, blocks.rows), (&self.form.columns, blocks.columns)];
        // SAFETY: passed on to the caller.
        unsafe { self.measure(nest, nest.output_position(), sides) };
    }

    /// Measures the block with these two `sides` of the operand of this number, if it lies in rows.
    ///
    /// # Safety
    /// See above.
    unsafe fn measure(&mut self, nest: &Nest<'_>, number: usize, sides: [(&Group, &Block); 2]) {
        let operand = &nest.operands[number];
        let offset = sides.iter().map(|(group, block)| group.offset(block, operand)).sum();
        let [first, second] =
            sides.map(|(group, block)| (block.len(), group.walk(&block.extents, operand).step()));
        let size = Some(operand.dtype.size() as isize);
        let ((lanes, step), (rows, pitch)) =
            if first.1 == size { (first, second) } else { (second, first) };
        if let Some(pitch) = pitch.filter(|_| step == size && operand.decoder.is_none()) {
            // SAFETY: these are the elements of the block.
            unsafe {
                self.tallies.add_matrix(number, operand.address.offset(offset), pitch, rows, lanes)
            };
        }
    }
}
