//! A slice with steps: the box around the wanted elements is read, and they are picked out.

use einstream_tensor::{Dims, Medium, Region, Result, Stride, View, ViewMut};

use super::stage;
use crate::Source;

/// A gap of this size is skipped rather than read.
const MAX_GAP_BYTES: usize = 4096;

pub fn read(
    source: &dyn Source,
    strides: &[Stride],
    region: &Region,
    mut into: ViewMut<'_>,
    [staging, workspace]: [&mut [u8]; 2],
) -> Result<u64> {
    let wanted = |axis: usize, part: &Region| {
        strides[axis].then(&Stride {
            start: region.start[axis] + part.start[axis],
            step: 1,
            len: part.shape[axis],
        })
    };
    let around = |part: &Region| {
        let bounds = (0..strides.len()).map(|axis| {
            let (first, last) =
                (wanted(axis, part).start, wanted(axis, part).at(part.shape[axis] - 1));
            (first.min(last), first.abs_diff(last) + 1)
        });
        let (start, shape) = bounds.unzip();
        Region { start, shape }
    };
    let (info, whole) = (source.info(), Region::whole(&region.shape));
    if (0..strides.len()).all(|axis| wanted(axis, &whole).step == 1) {
        return source.read(&around(&whole), into, workspace);
    }

    let (mut cell, mut bytes) = (Dims::from_elem(1, strides.len()), info.dtype.size());
    for &axis in info.order.iter().rev() {
        let step = strides[axis].step.unsigned_abs();
        let decoded = info
            .chunks
            .as_ref()
            .filter(|_| info.medium == Medium::Coded)
            .map_or(1, |chunks| chunks[axis]);
        if (step - 1).saturating_mul(bytes) <= MAX_GAP_BYTES || step < decoded {
            cell[axis] = region.shape[axis].min((staging.len() / bytes - 1) / step + 1);
            bytes *= (cell[axis] - 1) * step + 1;
        }
    }
    let mut total = 0;
    for part in whole.pieces(&cell) {
        let outer = around(&part);
        let (mut layout, bytes) = stage(source, &outer, staging, workspace)?;
        let first: Dims<usize> =
            (0..strides.len()).map(|axis| wanted(axis, &part).start - outer.start[axis]).collect();
        (layout.offset, layout.shape) = (layout.position(&first), part.shape.clone());
        layout
            .strides
            .iter_mut()
            .enumerate()
            .for_each(|(axis, stride)| *stride *= wanted(axis, &part).step);
        into.slice(&part).copy_from(&View { bytes: staging, layout });
        total += bytes;
    }
    Ok(total)
}
