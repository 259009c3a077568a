//! Reading a patch of an encoded operand.

use einstream_tensor::{DType, Encoded};

use super::rows::Rows;
use crate::address::Address;
use crate::nest::Operand;
use crate::pack::Packer;

/// Elements that are decoded at a time on their way to somewhere else.
const BUFFER_LEN: usize = 256;

/// Decodes the patch at `from`, which `tables` describes, into rows.
///
/// # Safety
/// The rows must be writable by this thread alone.
pub unsafe fn decode(
    operand: &Operand,
    decoder: &dyn Encoded,
    tables: &Packer,
    from: Address,
    to: Rows,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        match operand.dtype {
            DType::F32 => {
                runs(tables, from, to, |at, into| decoder.decode_f32(operand.index(at), into))
            }
            _ => runs(tables, from, to, |at, into| decoder.decode_f64(operand.index(at), into)),
        }
    }
}

/// Decodes runs of neighbours, along the lanes or else along the rows.
///
/// # Safety
/// As for [`decode`], and the rows must be of type `T`.
unsafe fn runs<T: Copy + Default>(
    tables: &Packer,
    from: Address,
    to: Rows,
    decode: impl Fn(Address, &mut [T]),
) {
    let size = size_of::<T>();
    let mut buffer = [T::default(); BUFFER_LEN];
    let is_along_lanes = tables.lanes.walk.run(size) >= tables.rows.walk.run(size);
    let mut inner = &tables.lanes;
    let mut outer = &tables.rows;
    // Bytes in `to` from one index of `inner` to the next, and from one of `outer` to the next.
    let mut step = size as isize;
    let mut pitch = to.pitch;
    if !is_along_lanes {
        std::mem::swap(&mut inner, &mut outer);
        std::mem::swap(&mut step, &mut pitch);
    }
    let run = inner.walk.run(size);
    for (line, &line_offset) in outer.offsets.iter().enumerate() {
        for (first, &offset) in inner.offsets.iter().enumerate().step_by(run) {
            let from = from.offset(line_offset + offset);
            let to = to.address.offset(line as isize * pitch + first as isize * step);
            if is_along_lanes && to.0.cast::<T>().is_aligned() {
                // SAFETY: `run` lanes of one row.
                decode(from, unsafe { std::slice::from_raw_parts_mut(to.0.cast(), run) });
                continue;
            }
            for done in (0..run).step_by(BUFFER_LEN) {
                let values = &mut buffer[..BUFFER_LEN.min(run - done)];
                decode(from.add(done * size), values);
                for (i, &value) in (done as isize..).zip(&*values) {
                    // SAFETY: one element of the rows.
                    unsafe { to.offset(i * step).0.cast::<T>().write_unaligned(value) };
                }
            }
        }
    }
}
