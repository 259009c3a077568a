//! A task seen as a batch of matrix products, and boxes of it.
//!
//! Nothing is decided here: the roles of the axes and the arithmetic are read from the
//! [`Operation`], where the planner wrote them.

use einstream_tensor::{
    Arithmetic, DType, Dims, Operation, Precision, Presence, Program, Region, Role, View,
};

use crate::Task;

/// `C[batch, rows, columns] = Σ A[batch, rows, depth] B[batch, columns, depth]`.
pub struct Matrices<'a> {
    /// By role: the axes that have it, slowest first. Axes of extent 1 are left out.
    axes_by_role: [Dims<usize>; 4],
    /// A.
    pub left: &'a Program,
    /// B.
    pub right: &'a Program,
    /// The type of the sums.
    pub dtype: DType,
    /// The planned arithmetic, as far as a device can follow it.
    pub arithmetic: Arithmetic,
}

/// The number of indices of each role in a box of a product.
#[derive(Clone, Copy, Debug)]
pub struct Extents {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl Extents {
    /// The elements of A, over the whole batch.
    pub fn left_len(self) -> usize {
        self.batch * self.rows * self.depth
    }

    /// The elements of B.
    pub fn right_len(self) -> usize {
        self.batch * self.columns * self.depth
    }

    /// The elements of C.
    pub fn sums_len(self) -> usize {
        self.batch * self.rows * self.columns
    }
}

impl<'a> Matrices<'a> {
    /// `None` unless the task has rows, columns and depth. Any other is bound by memory, and gains
    /// nothing from a device.
    pub fn of(operation: &'a Operation, task: &Task<'_>) -> Option<Self> {
        let Operation::Product { left, right, roles, arithmetic, .. } = operation else {
            return None;
        };
        let output = &task.output.layout;
        if output.shape.contains(&0) {
            return None;
        }
        let moves = |factor: &Program, axis: usize| {
            factor.inputs().any(|input| task.inputs[input].layout.strides[axis] != 0)
        };
        let mut axes_by_role = <[Dims<usize>; 4]>::default();
        for axis in output.order().into_iter().filter(|&axis| output.shape[axis] > 1) {
            let role = roles[axis].after_broadcasts(Presence {
                left: moves(left, axis),
                right: moves(right, axis),
                output: output.strides[axis] != 0,
            });
            axes_by_role[role as usize].push(axis);
        }
        let has_axes = |role: Role| !axes_by_role[role as usize].is_empty();
        if !(has_axes(Role::Row) && has_axes(Role::Column) && has_axes(Role::Depth)) {
            return None;
        }
        let arithmetic = if suits_devices(*arithmetic, [left, right], task) {
            *arithmetic
        } else {
            Arithmetic::Plain
        };
        Some(Self { axes_by_role, left, right, dtype: output.dtype, arithmetic })
    }

    /// The axes that have `role`, slowest first.
    pub fn axes(&self, role: Role) -> &[usize] {
        &self.axes_by_role[role as usize]
    }

    /// The extents of a box of `shape`.
    pub fn extents(&self, shape: &[usize]) -> Extents {
        let extent = |role| self.axes(role).iter().map(|&axis| shape[axis]).product();
        Extents {
            batch: extent(Role::Batch),
            rows: extent(Role::Row),
            columns: extent(Role::Column),
            depth: extent(Role::Depth),
        }
    }

    /// `region`, with only its first index along the axes that have `role`.
    pub fn without(&self, role: Role, region: &Region) -> Region {
        let mut region = region.clone();
        for &axis in self.axes(role) {
            region.shape[axis] = 1;
        }
        region
    }

    /// The rung that a device needs for this product. To a device, exact bytes are `Int8`.
    pub fn rung(&self) -> Option<Precision> {
        match self.arithmetic {
            Arithmetic::ExactBytes => Some(Precision::Int8),
            other => other.rung(),
        }
    }

    /// Why a back end without this arithmetic falls back.
    pub fn missing_arithmetic(&self) -> String {
        format!("has no product in {}", self.rung().map_or(self.dtype.name(), Precision::name))
    }
}

/// Whether the plugin ABI can express `arithmetic` on these factors without harm.
fn suits_devices(arithmetic: Arithmetic, factors: [&Program; 2], task: &Task<'_>) -> bool {
    let is_signed_bytes = |factor: &Program| {
        factor.as_input().is_some_and(|input| task.inputs[input].layout.dtype == DType::I8)
    };
    match arithmetic {
        // The ABI has no unsigned bytes.
        Arithmetic::ExactBytes => factors.into_iter().all(is_signed_bytes),
        // A device cannot take codes as they are, and they would lose by being rounded again.
        Arithmetic::Reduced(Precision::Int8) => task.encodings.iter().all(Option::is_none),
        Arithmetic::Reduced(_) | Arithmetic::Plain | Arithmetic::Fast { .. } => true,
    }
}

/// The number of multiply-adds in a box of a product.
pub fn points(shape: &[usize]) -> f64 {
    shape.iter().map(|&extent| extent as f64).product()
}

/// A box of each of `views`.
pub fn sliced<'a>(views: &[View<'a>], region: &Region) -> Vec<View<'a>> {
    views.iter().map(|view| view.slice(region)).collect()
}
