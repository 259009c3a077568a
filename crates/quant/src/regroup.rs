//! A slice or a reshape of a quantized tensor, with the very same values. Its scales are shared
//! among as many elements as the new shape allows.

use einstream_tensor::{DType, Layout, Region, Result};

use crate::descriptor::Descriptor;
use crate::encode::PartsMut;
use crate::quantized::allocate;
use crate::{Format, Per, Quantized, bits};

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The coarsest way to share scales in a row-major tensor of `shape` whose elements are in `groups`.
fn sharing(shape: &[usize], groups: &[usize]) -> Per {
    // By axis: what all the indices at which the group changes are multiples of; zero if it never does.
    let changes: Vec<usize> = (0..shape.len())
        .map(|axis| {
            let stride: usize = shape[axis + 1..].iter().product();
            let changed = (stride..groups.len()).filter(|&at| groups[at] != groups[at - stride]);
            changed.fold(0, |common, at| gcd(common, at / stride % shape[axis]))
        })
        .collect();
    let block = |axis: usize| if changes[axis] == 0 { shape[axis] } else { changes[axis] };
    match (0..shape.len()).filter(|&axis| changes[axis] > 0).collect::<Vec<_>>()[..] {
        [] => Per::Tensor,
        [axis] => Per::Axis(axis as isize),
        _ => {
            let axis = (0..shape.len()).max_by_key(|&axis| block(axis)).unwrap_or(0);
            Per::Block { len: block(axis), axis: axis as isize }
        }
    }
}

impl Quantized {
    /// The tensor of `shape` whose elements, in row-major order, are these `indices` of this one as
    /// it is stored. `None` for the rotated format, whose codes do not belong to single elements,
    /// and for a tensor that keeps some columns as floats.
    pub fn select(&self, shape: &[usize], indices: &[u64]) -> Option<Result<Self>> {
        let old = self.descriptor();
        let format = match old.format {
            Format::Rotated => return None,
            _ if !old.kept.is_empty() => return None,
            Format::Mixed => Format::Int8,
            format => format,
        };
        let groups: Vec<usize> =
            indices.iter().map(|&index| old.group_of(index as usize)).collect();
        let build = || {
            let plain = Descriptor::new(format, shape, old.dtype, sharing(shape, &groups))?;
            let new = Descriptor {
                is_asymmetric: old.is_asymmetric,
                scale_type: old.scale_type,
                factor: old.factor,
                ..plain
            };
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
            Ok(Self::trusted(new, bytes))
        };
        Some(build())
    }
}
