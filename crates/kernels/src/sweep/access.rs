//! Reading and writing one operand's part of a patch.

use crate::address::Address;
use crate::isa::{Kernels, PREFETCH_BYTES};
use crate::nest::Operand;
use crate::pack::{Packer, Panels};
use crate::table::Walk;

use super::rows::Rows;

/// How patches of one shape lie in an operand.
#[derive(Default)]
pub struct Access {
    size: usize,
    lanes: Walk,
    rows: Walk,
    /// The pitch, and whether each row is a splat, if the patch can be used where it lies.
    in_place: Option<(isize, bool)>,
    packer: Packer,
    /// The pitch for which `packer` is prepared.
    packed_pitch: Option<isize>,
}

/// How far ahead a long row is prefetched. Zen 5 wants much, and Zen 3 loses a tenth by it; the
/// width of the vectors stands in for the generation.
fn stream_ahead_bytes() -> isize {
    let is_wide = crate::InstructionSet::available()[0].vector_bytes() >= 64;
    if is_wide { PREFETCH_BYTES as isize / 2 } else { 256 }
}

impl Access {
    pub fn set(&mut self, operand: &Operand, lanes: Walk, rows: Walk) {
        let size = operand.dtype.size();
        self.in_place = match (lanes.step(), rows.step()) {
            _ if operand.decoder.is_some() => None,
            (Some(0), Some(pitch)) => Some((pitch, lanes.len() > 1)),
            (Some(step), Some(pitch)) if step == size as isize => Some((pitch, false)),
            _ => None,
        };
        (self.size, self.lanes, self.rows, self.packed_pitch) = (size, lanes, rows, None);
    }

    /// The patch at `address` as rows, if it is laid out as such.
    pub fn in_place(&self, address: Address) -> Option<Rows> {
        let (pitch, is_splat) = self.in_place?;
        // Short rows are read four at a time, and the hardware does not see the next four coming.
        let row_bytes = self.lanes.len() * self.size;
        let rows_ahead = PREFETCH_BYTES.div_ceil(row_bytes).next_multiple_of(4);
        let is_short = row_bytes <= 2 * PREFETCH_BYTES && self.rows.len() > 1;
        let ahead = if is_short { rows_ahead as isize * pitch } else { stream_ahead_bytes() };
        Some(Rows { address, pitch, is_splat, ahead })
    }

    fn prepare(&mut self, pitch: isize) {
        if self.packed_pitch.replace(pitch) != Some(pitch) {
            self.packer.prepare(
                self.size,
                self.lanes.clone(),
                self.rows.clone(),
                Panels::matrix(pitch),
            );
        }
    }

    /// Copies the patch at `from` into rows.
    ///
    /// # Safety
    /// The patch must be readable, and the rows writable by this thread alone.
    pub unsafe fn gather(&mut self, kernels: &Kernels, operand: &Operand, from: Address, to: Rows) {
        self.prepare(to.pitch);
        // SAFETY: passed on to the caller.
        unsafe {
            match operand.encoded() {
                Some(encoded) => super::decode::decode(operand, encoded, &self.packer, from, to),
                None => self.packer.pack(kernels, from, to.address),
            }
        }
    }

    /// Copies rows, which are no splat, into the patch at `to`.
    ///
    /// # Safety
    /// The rows must be readable, and the patch writable by this thread alone.
    pub unsafe fn scatter(&mut self, from: Rows, to: Address) {
        self.prepare(from.pitch);
        let run = self.lanes.run(self.size);
        let bytes = run * self.size;
        for (row, &offset) in self.packer.rows.offsets.iter().enumerate() {
            for (i, &lane) in self.packer.lanes.offsets.iter().step_by(run).enumerate() {
                let (from, to) = (from.row(row).add(i * bytes).0, to.offset(offset + lane).0);
                // SAFETY: one run of the patch. Copies of known length are single moves.
                unsafe {
                    match bytes {
                        4 => to.copy_from(from, 4),
                        8 => to.copy_from(from, 8),
                        16 => to.copy_from(from, 16),
                        _ => to.copy_from(from, bytes),
                    }
                }
            }
        }
    }
}
