//! A task seen as a batch of matrix products, and boxes of it.

use einstream_tensor::{DType, Dims, Operation, Precision, Program, Region, View};

use crate::Task;

/// The groups of axes.
pub const BATCH: usize = 0;
pub const ROWS: usize = 1;
pub const COLUMNS: usize = 2;
pub const DEPTH: usize = 3;

/// `C[batch, rows, columns] = Σ A[batch, rows, depth] B[batch, columns, depth]`.
pub struct Matrices<'a> {
    /// By group: its axes, slowest first.
    pub groups: [Dims<usize>; 4],
    /// A and B.
    pub factors: [&'a Program; 2],
    pub dtype: DType,
    /// The rung. It is `Int8` for integers that are signed bytes.
    pub precision: Option<Precision>,
}

impl<'a> Matrices<'a> {
    /// `None` unless the task has rows, columns and depth. Any other is bound by memory, and gains
    /// nothing from a device.
    pub fn of(operation: &'a Operation, task: &Task<'_>) -> Option<Self> {
        let Operation::Product { left, right, precision, .. } = operation else { return None };
        let (output, mut groups) = (&task.output.layout, <[Dims<usize>; 4]>::default());
        let moves = |factor: &Program, axis: usize| {
            factor.inputs().any(|input| task.inputs[input].layout.strides[axis] != 0)
        };
        for axis in output.order().into_iter().filter(|&axis| output.shape[axis] != 1) {
            groups[match (output.strides[axis], moves(left, axis), moves(right, axis)) {
                (0, ..) => DEPTH,
                (_, true, true) => BATCH,
                (_, _, false) => ROWS,
                (_, false, true) => COLUMNS,
            }]
            .push(axis);
        }
        let is_bytes = |factor: &Program| {
            factor.as_input().is_some_and(|input| task.inputs[input].layout.dtype == DType::I8)
        };
        let precision = match output.dtype {
            DType::I64 => (is_bytes(left) && is_bytes(right)).then_some(Precision::Int8),
            // Quantized operands would lose by being rounded again.
            _ if task.encodings.iter().any(Option::is_some) => {
                precision.filter(|&rung| rung != Precision::Int8)
            }
            _ => *precision,
        };
        let is_product =
            !output.shape.contains(&0) && groups[ROWS..].iter().all(|axes| !axes.is_empty());
        is_product.then_some(Self {
            groups,
            factors: [left, right],
            dtype: output.dtype,
            precision,
        })
    }

    /// By group: the number of its indices in a box of `shape`.
    pub fn extents(&self, shape: &[usize]) -> [usize; 4] {
        self.groups.each_ref().map(|axes| axes.iter().map(|&axis| shape[axis]).product())
    }

    /// Why a back end without this arithmetic falls back.
    pub fn lack(&self) -> String {
        format!("has no product in {}", self.precision.map_or(self.dtype.name(), Precision::name))
    }
}

/// The number of multiply-adds in a box.
pub fn points(shape: &[usize]) -> f64 {
    shape.iter().map(|&extent| extent as f64).product()
}

/// A box of each of `views`.
pub fn sliced<'a>(views: &[View<'a>], region: &Region) -> Vec<View<'a>> {
    views.iter().map(|view| view.slice(region)).collect()
}
