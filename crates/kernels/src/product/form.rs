//! A nest seen as matrices: its axes grouped by the roles that the plan gave them.
//!
//! What is chosen here depends on strides, which the plan does not know: the order of the axes in
//! each group, and which of the two factors is A.

use einstream_tensor::{Dims, Presence, Program, Role};

use super::reduced::WordPacking;
use super::{MicroKernel, PerMatrix, Product};
use crate::group::Group;
use crate::nest::{Nest, Operand};

/// Cycles for one vector multiply-add, with two ports.
const MULTIPLY_CYCLES: f64 = 0.5;

/// Cycles, roughly, to store one run of neighbours into C.
const STORE_CYCLES: f64 = 3.0;

/// Cycles, roughly, that transposing adds to the packing of one element.
const TRANSPOSING_CYCLES: f64 = 0.4;

/// What the cycles of the transposed product are weighed by, if it puts the vectors along the faster
/// or along the slower axis of C. In a near tie, the one that writes whole cache lines wins.
const FASTER_AXIS_BIAS: f64 = 0.9;
const SLOWER_AXIS_BIAS: f64 = 1.1;

/// One of the two factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    A,
    B,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::A => Self::B,
            Self::B => Self::A,
        }
    }
}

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
    /// `None` for a constant.
    fn new(nest: &'a Nest<'a>, program: &'a Program) -> Option<Self> {
        let inputs = program.inputs().map(|input| &nest.operands[input]);
        let lead = inputs.max_by_key(|operand| nest.len_of(operand))?;
        let is_plain =
            program.as_input().is_some() && lead.dtype == program.dtype() && lead.decoder.is_none();
        Some(Self { program, lead, is_plain })
    }

    fn moves(&self, nest: &Nest<'_>, axis: usize) -> bool {
        self.program.inputs().any(|input| nest.operands[input].moves(axis))
    }
}

/// The product as `C[batch, rows, columns] = Σ A[batch, rows, depth] B[batch, depth, columns]`.
///
/// Vectors run along the columns. So A is the operation's right factor, and its rows are the
/// operation's columns, if the transposed product is faster.
#[derive(Clone)]
pub struct MatrixForm<'a> {
    pub kernel: &'a MicroKernel,
    pub a: Factor<'a>,
    pub b: Factor<'a>,
    pub batch: Group,
    pub rows: Group,
    pub columns: Group,
    pub depth: Group,
    /// How the factors become words, in reduced precision.
    pub words: Option<WordPacking>,
    /// The longest sum that the kernel can hold exactly, and so the most that KC may be.
    pub max_depth: usize,
}

impl<'a> MatrixForm<'a> {
    /// The form of a simplified nest. Returns `None` unless there are rows, columns and depth. A
    /// tile at the edge of its product may lack them, since axes of one index are simplified away.
    ///
    /// # Panics
    /// If the product's roles do not fit the nest's strides.
    pub fn new(nest: &'a Nest<'a>, product: &Product<'a>, kernel: &'a MicroKernel) -> Option<Self> {
        if nest.extents.contains(&0) {
            return None;
        }
        let left = Factor::new(nest, product.left)?;
        let right = Factor::new(nest, product.right)?;
        let output = nest.output();
        let [mut batch, mut rows, mut columns, mut depth] = <[Dims<usize>; 4]>::default();
        // The kept axes are taken in the output's order, fastest first.
        for axis in output.axes().into_iter().chain(nest.reduced_axes()) {
            let moves = Presence {
                left: left.moves(nest, axis),
                right: right.moves(nest, axis),
                output: output.moves(axis),
            };
            match product.roles[axis].after_broadcasts(moves) {
                Role::Batch => batch.push(axis),
                Role::Row => rows.push(axis),
                Role::Column => columns.push(axis),
                Role::Depth => depth.push(axis),
            }
        }
        if rows.is_empty() || columns.is_empty() || depth.is_empty() {
            return None;
        }
        let mut form = Self {
            kernel,
            a: left,
            b: right,
            batch: Group::new(nest, batch).pointwise(),
            rows: Group::new(nest, rows),
            columns: Group::new(nest, columns),
            depth: Group::default(),
            words: None,
            max_depth: usize::MAX,
        };
        if form.is_faster_transposed(nest, &depth) {
            std::mem::swap(&mut form.a, &mut form.b);
            std::mem::swap(&mut form.rows, &mut form.columns);
        }
        let guide = form.depth_guide(&depth);
        depth.sort_by_key(|&axis| guide.strides[axis].unsigned_abs());
        form.depth = Group::new(nest, depth);
        Some(form)
    }

    /// Whether it is better to have the vectors along what are now the rows.
    fn is_faster_transposed(&self, nest: &Nest<'_>, depth_axes: &[usize]) -> bool {
        let output = nest.output();
        let depth: f64 = depth_axes.iter().map(|&axis| nest.extents[axis] as f64).product();
        let lanes = self.kernel.lanes / reals_per_element(output);
        // The micro-kernel's cycles, roughly, with vectors along `columns`. It computes whole vectors
        // and half its rows at the least, and stores runs of neighbours.
        let cycles = |rows: &Group, columns: &Group| {
            let first = columns.axes[0];
            let run = if output.is_contiguous(first) { nest.extents[first].min(lanes) } else { 1 };
            let vectors =
                columns.len().div_ceil(lanes) * rows.len().next_multiple_of(self.kernel.rows / 2);
            vectors as f64 * depth * MULTIPLY_CYCLES
                + STORE_CYCLES * (rows.len() * columns.len()) as f64 / run as f64
        };
        // B is packed along its columns, so one that lies along the depth is transposed. That counts if the
        // other factor is narrow.
        let packing_cycles = |side_as_b: Side| {
            let lead = self.factor(side_as_b).lead;
            let lies_along_depth = depth_axes.iter().any(|&axis| lead.is_contiguous(axis));
            let elements = self.outer(side_as_b).len() as f64 * depth;
            if lies_along_depth { TRANSPOSING_CYCLES * elements } else { 0.0 }
        };
        let as_it_is = cycles(&self.rows, &self.columns) + packing_cycles(Side::B);
        let transposed = cycles(&self.columns, &self.rows) + packing_cycles(Side::A);
        let stride = |group: &Group| output.strides[group.axes[0]].unsigned_abs();
        let are_rows_faster = stride(&self.rows) < stride(&self.columns);
        let bias = if are_rows_faster { FASTER_AXIS_BIAS } else { SLOWER_AXIS_BIAS };
        transposed * bias < as_it_is
    }

    /// The operand in whose order the summed axes are taken: that of the larger factor, unless only
    /// the smaller one is contiguous along one of them.
    fn depth_guide(&self, depth_axes: &[usize]) -> &'a Operand {
        let (large, small) = if self.rows.len() >= self.columns.len() {
            (self.a.lead, self.b.lead)
        } else {
            (self.b.lead, self.a.lead)
        };
        let is_contiguous =
            |operand: &Operand| depth_axes.iter().any(|&axis| operand.is_contiguous(axis));
        if is_contiguous(small) && !is_contiguous(large) { small } else { large }
    }

    pub fn factor(&self, side: Side) -> &Factor<'a> {
        match side {
            Side::A => &self.a,
            Side::B => &self.b,
        }
    }

    /// The kept axes that only this factor has: the rows of A, or the columns of B.
    pub fn outer(&self, side: Side) -> &Group {
        match side {
            Side::A => &self.rows,
            Side::B => &self.columns,
        }
    }

    /// Whether both factors are inputs as they are.
    pub fn has_plain_factors(&self) -> bool {
        self.a.is_plain && self.b.is_plain
    }

    /// The factors' largest inputs, and the output of `nest`.
    pub(super) fn operands(&self, nest: &'a Nest<'_>) -> PerMatrix<&'a Operand> {
        PerMatrix { a: self.a.lead, b: self.b.lead, c: nest.output() }
    }

    /// The roles of the nest's axes in a product whose left factor is A.
    pub fn roles(&self, nest: &Nest<'_>) -> Dims<Role> {
        let mut roles = Dims::from_elem(Role::Depth, nest.rank());
        let kept =
            [(&self.batch, Role::Batch), (&self.rows, Role::Row), (&self.columns, Role::Column)];
        for (group, role) in kept {
            for &axis in &group.axes {
                roles[axis] = role;
            }
        }
        roles
    }
}

/// Two for complex elements, and otherwise one.
pub fn reals_per_element(operand: &Operand) -> usize {
    operand.dtype.size() / operand.dtype.real().size()
}
