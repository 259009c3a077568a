//! Sorts a nest's axes into batch, rows, columns and depth.

use einstream_tensor::{Dims, Program};

use super::reduced::Packing;
use super::{MicroKernel, Product};
use crate::group::Group;
use crate::nest::{Nest, Operand};

/// One factor of the product.
#[derive(Clone)]
pub struct Factor<'a> {
    pub program: &'a Program,
    /// The program's largest input, whose layout the blocks are made to suit.
    pub lead: &'a Operand,
    /// Whether the factor is `lead` itself, so that it can be packed without being evaluated.
    pub is_plain: bool,
}

impl<'a> Factor<'a> {
    fn new(nest: &'a Nest, program: &'a Program) -> Option<Self> {
        let lead = program.inputs().map(|i| &nest.operands[i]).max_by_key(|o| nest.len_of(o))?;
        let is_plain =
            program.as_input().is_some() && lead.dtype == program.dtype() && lead.decoder.is_none();
        Some(Self { program, lead, is_plain })
    }

    fn moves(&self, nest: &Nest, axis: usize) -> bool {
        self.program.inputs().any(|input| nest.operands[input].moves(axis))
    }
}

/// The product as `C[batch, rows, columns] = Σ A[batch, rows, depth] B[batch, depth, columns]`.
#[derive(Clone)]
pub struct Roles<'a> {
    pub kernel: &'a MicroKernel,
    pub a: Factor<'a>,
    pub b: Factor<'a>,
    pub batch: Group,
    pub rows: Group,
    pub columns: Group,
    pub depth: Group,
    /// How the factors become words, in reduced precision.
    pub packing: Option<Packing>,
}

impl<'a> Roles<'a> {
    /// Returns `None` unless there are rows, columns and depth: other nests gain nothing from tiles.
    pub fn assign(nest: &'a Nest, product: &Product<'a>, kernel: &'a MicroKernel) -> Option<Self> {
        if nest.extents.contains(&0) {
            return None;
        }
        let (mut a, mut b) = (Factor::new(nest, product.left)?, Factor::new(nest, product.right)?);
        let output = nest.output();
        let [mut batch, mut rows, mut columns] = <[Dims<usize>; 3]>::default();
        for axis in output.axes() {
            match (a.moves(nest, axis), b.moves(nest, axis)) {
                (true, true) => batch.push(axis),
                (_, false) => rows.push(axis),
                (false, true) => columns.push(axis),
            }
        }
        let mut depth: Dims<usize> =
            (0..nest.extents.len()).filter(|&x| !output.moves(x)).collect();
        if rows.is_empty() || columns.is_empty() || depth.is_empty() {
            return None;
        }
        let (mut rows, mut columns) = (Group::new(nest, rows), Group::new(nest, columns));
        let summed = depth.iter().map(|&axis| nest.extents[axis] as f64).product::<f64>();

        // Cycles, roughly, with vectors along `columns`: the tiles' products and their stores.
        let lanes = kernel.lanes / (output.dtype.size() / output.dtype.real().size());
        let cycles = |rows: &Group, columns: &Group| {
            let first = columns.axes[0];
            let run = if output.is_contiguous(first) { nest.extents[first].min(lanes) } else { 1 };
            let vectors =
                columns.len().div_ceil(lanes) * rows.len().next_multiple_of(kernel.rows / 2);
            vectors as f64 * summed * 0.5 + 3.0 * (rows.len() * columns.len()) as f64 / run as f64
        };
        let keeps_lines_whole = |group: &Group| output.strides[group.axes[0]].unsigned_abs();
        let bias = if keeps_lines_whole(&rows) < keeps_lines_whole(&columns) { 0.9 } else { 1.1 };
        if cycles(&columns, &rows) * bias < cycles(&rows, &columns) {
            std::mem::swap(&mut a, &mut b);
            std::mem::swap(&mut rows, &mut columns);
        }

        // The summed axes follow the larger factor, unless only the other has its fastest there.
        let (large, small) = if rows.len() >= columns.len() { (&a, &b) } else { (&b, &a) };
        let leads = |factor: &Factor<'_>| depth.iter().any(|&axis| factor.lead.is_contiguous(axis));
        let guide = if leads(small) && !leads(large) { small } else { large };
        depth.sort_by_key(|&axis| guide.lead.strides[axis].unsigned_abs());
        let (batch, depth) = (Group::new(nest, batch).pointwise(), Group::new(nest, depth));
        Some(Self { kernel, a, b, batch, rows, columns, depth, packing: None })
    }
}
