//! A factor of a piece as the dense matrix that a device takes: `[batch, rows, depth]`, where the rows
//! of the right factor are the product's columns.

use einstream_tensor::{Binary, DType, Op, Reduction, Region, Role, Scalar, Unary, View, ViewMut};

use super::{DeviceProduct, Staging, sweep};
use crate::shape::sliced;
use crate::{Backend, Resources, Task, cpu};

/// One of a product's two factors.
#[derive(Clone, Copy)]
pub enum Side {
    Left,
    Right,
}

/// A factor that is ready for the device.
pub struct Packed<'a> {
    pub matrix: &'a [u8],
    /// What each row was divided by, in the type of the product's sums. Empty if rows are not scaled.
    pub scales: &'a [u8],
}

impl DeviceProduct<'_> {
    /// Evaluates one factor of `piece` into memory from `staging`.
    pub(super) fn pack<'s>(
        &self,
        side: Side,
        piece: &Task<'_>,
        staging: &mut Staging<'s>,
        mut resources: Resources<'_>,
    ) -> Packed<'s> {
        let (mut program, row_role, absent_role) = match side {
            Side::Left => (self.matrices.left.clone(), Role::Row, Role::Column),
            Side::Right => (self.matrices.right.clone(), Role::Column, Role::Row),
        };
        let region = self.matrices.without(absent_role, &Region::whole(&piece.output.layout.shape));
        let mut inputs = sliced(piece.inputs, &region);
        let layout =
            |dtype| self.dense(dtype, &[Role::Batch, row_role, Role::Depth], &region.shape);
        let matrix = staging.take(region.len() * self.factor_type.size());
        if !self.is_scaled() {
            let output = ViewMut { bytes: matrix, layout: layout(self.factor_type) };
            sweep(program, Reduction::Sum, piece, &inputs, output, resources);
            return Packed { matrix, scales: &[] };
        }

        // Each row's scale is its largest absolute value.
        let dtype = self.matrices.dtype;
        let rows = region.len() / self.matrices.extents(&region.shape).depth;
        let scales = staging.take(rows * dtype.size());
        let by_row = self.dense(dtype, &[Role::Batch, row_role], &region.shape);
        let mut absolute = program.clone();
        absolute.append(|value| Op::Unary(Unary::Abs, value), dtype);
        let output = ViewMut { bytes: scales, layout: by_row.clone() };
        sweep(absolute, Reduction::Max, piece, &inputs, output, resources.reborrow());
        replace_zeros_by_one(dtype, scales);

        // The factor is evaluated again, divided by its scales.
        let value = program.instructions.len() - 1;
        program.append(|_| Op::Input(inputs.len()), dtype);
        program.append(|scale| Op::Binary(Binary::Divide, value, scale), dtype);
        inputs.push(View { bytes: scales, layout: by_row });
        if self.factor_type == DType::I8 {
            let floats = staging.take(region.len() * size_of::<f32>());
            let steps = staging.take(rows * size_of::<f32>());
            let output = ViewMut { bytes: floats, layout: layout(DType::F32) };
            sweep(program, Reduction::Sum, piece, &inputs, output, resources.reborrow());
            round_rows(
                bytemuck::cast_slice(floats),
                bytemuck::cast_slice_mut(matrix),
                bytemuck::cast_slice_mut(steps),
                resources,
            );
        } else {
            let output = ViewMut { bytes: matrix, layout: layout(self.factor_type) };
            sweep(program, Reduction::Sum, piece, &inputs, output, resources);
        }
        Packed { matrix, scales }
    }
}

/// Keeps a row of zeros from becoming 0 / 0.
fn replace_zeros_by_one(dtype: DType, scales: &mut [u8]) {
    for scale in scales.chunks_mut(dtype.size()) {
        if Scalar::read(dtype, scale).is_zero() {
            Scalar::Real(1.0).write(dtype, scale);
        }
    }
}

/// Rounds each row of `values` to `codes`. Every row that is not zero reaches 1, so the `steps` all
/// come out the same, and nobody reads them.
fn round_rows(values: &[f32], codes: &mut [i8], steps: &mut [f32], resources: Resources<'_>) {
    let depth = values.len() / steps.len();
    let rows = values.chunks(depth).zip(codes.chunks_mut(depth)).zip(steps.chunks_mut(1));
    resources.team.par_for_each(resources.threads, rows, |((values, codes), step)| {
        cpu::best().quantize(values, codes, step);
    });
}
