//! A slice or a reshape of a quantized tensor, with the very same values. Its scales are shared
//! among as many elements as the new shape allows.

use einstream_tensor::{DType, Error, Layout, Region, Result};

use crate::descriptor::Descriptor;
use crate::encode::PartsMut;
use crate::quantized::allocate;
use crate::{Format, Per, Quantized, bits};

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The coarsest way to share scales in a row-major tensor of `shape` whose elements are in `groups`. It has
/// blocks along `kept_axis`, if there is one.
fn sharing(shape: &[usize], groups: &[usize], kept_axis: Option<usize>) -> Per {
    // By axis: what all the indices at which the group changes are multiples of; zero if it never does.
    let changes: Vec<usize> = (0..shape.len())
        .map(|axis| {
            let stride: usize = shape[axis + 1..].iter().product();
            let changed = (stride..groups.len()).filter(|&at| groups[at] != groups[at - stride]);
            changed.fold(0, |common, at| gcd(common, at / stride % shape[axis]))
        })
        .collect();
    let block = |axis: usize| if changes[axis] == 0 { shape[axis] } else { changes[axis] };
    if let Some(axis) = kept_axis {
        return Per::Block { len: block(axis), axis: axis as isize };
    }
    match (0..shape.len()).filter(|&axis| changes[axis] > 0).collect::<Vec<_>>()[..] {
        [] => Per::Tensor,
        [axis] => Per::Axis(axis as isize),
        _ => {
            let axis = (0..shape.len()).max_by_key(|&axis| block(axis)).unwrap_or(0);
            Per::Block { len: block(axis), axis: axis as isize }
        }
    }
}

/// The indices of one axis whose elements are floats.
pub struct KeptIndices {
    /// The axis.
    pub axis: usize,
    /// Rising.
    pub indices: Vec<usize>,
}

impl Quantized {
    /// The floats in the tensor that [`select`](Self::select) would give, if it has any.
    pub fn kept_in(&self, shape: &[usize], indices: &[u64]) -> Result<Option<KeptIndices>> {
        let old = self.descriptor();
        let is_kept =
            |at: usize| old.kept.binary_search(&(indices[at] as usize % old.line_len())).is_ok();
        if old.kept.is_empty() || !(0..indices.len()).any(is_kept) {
            return Ok(None);
        }
        let along = |axis: usize| {
            let stride: usize = shape[axis + 1..].iter().product();
            let is_whole = (0..indices.len())
                .all(|at| is_kept(at) == is_kept(at / stride % shape[axis] * stride));
            let indices = (0..shape[axis]).filter(|index| is_kept(index * stride)).collect();
            is_whole.then_some(KeptIndices { axis, indices })
        };
        let found = (0..shape.len()).rev().find_map(along).ok_or_else(|| {
            Error::request(
                "in this view, the elements that are kept as floats lie along no one axis; dequantize it, or quantize it anew",
            )
        })?;
        Ok(Some(found))
    }

    /// The tensor of `shape` whose elements, in row-major order, are these `indices` of this one as
    /// it is stored. `None` for the rotated format, whose codes do not belong to single elements.
    pub fn select(&self, shape: &[usize], indices: &[u64]) -> Option<Result<Self>> {
        let old = self.descriptor();
        let format = match old.format {
            Format::Rotated => return None,
            Format::Mixed => Format::Int8,
            format => format,
        };
        let groups: Vec<usize> =
            indices.iter().map(|&index| old.group_of(index as usize)).collect();
        let build = || {
            let kept = self.kept_in(shape, indices)?;
            let per = sharing(shape, &groups, kept.as_ref().map(|kept| kept.axis));
            let plain = Descriptor::new(format, shape, old.dtype, per)?;
            let mut new = Descriptor {
                is_asymmetric: old.is_asymmetric,
                scale_type: old.scale_type,
                factor: old.factor,
                ..plain
            };
            new.set_kept(kept.as_ref().map_or(&[], |kept| &kept.indices))?;
            let layout = Layout::row_major(DType::U8, shape).select(&new.order);
            let places: Vec<usize> = Region::whole(&layout.shape)
                .indices()
                .map(|index| layout.position(&index))
                .collect();
            let old_codes = self.stored_codes();
            let mut bytes = allocate(&new)?;
            let mut into = PartsMut::of(&mut bytes);
            for (row, places) in places.chunks(new.columns.max(1)).enumerate() {
                let row_codes: Vec<u16> =
                    places.iter().map(|&at| old_codes[indices[at] as usize] as u16).collect();
                bits::pack(
                    &row_codes,
                    format.bits(),
                    &mut into.codes[new.spans(row * new.columns..(row + 1) * new.columns).codes],
                );
            }
            for group in 0..new.groups() {
                let grid = self.group_grid(groups[places[new.group(group).start]]);
                into.set(&new, group, ((grid.scale / old.factor) as f32, grid.zero_point));
            }
            let size = old.kept_size();
            for (place, to) in new.kept_places(0..new.count()).zip(into.kept.chunks_mut(size)) {
                let number = old.kept_within(0..indices[places[place]] as usize).end;
                to.copy_from_slice(&self.parts().kept[number * size..][..size]);
            }
            Ok(Self::trusted(new, bytes))
        };
        Some(build())
    }
}
