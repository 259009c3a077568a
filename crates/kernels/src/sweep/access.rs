//! Reading and writing one operand's part of a patch.

use einstream_tensor::Encoded;

use super::rows::Rows;
use crate::address::Address;
use crate::isa::{Kernels, PREFETCH_BYTES};
use crate::nest::Operand;
use crate::offsets::Walk;
use crate::pack::{Packer, Panels};

/// Reducing loops read this many rows at a time.
const ROWS_AT_A_TIME: usize = 4;

/// The fields of [`Rows`] that are the same for all patches of one shape.
#[derive(Clone, Copy)]
struct RowLayout {
    pitch: isize,
    is_splat: bool,
}

/// How patches of one shape lie in an operand.
#[derive(Default)]
pub struct Access {
    /// Bytes in an element.
    size: usize,
    lanes: Walk,
    rows: Walk,
    /// `None` unless the patch can be used where it lies.
    in_place: Option<RowLayout>,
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
    /// Gets ready for patches that `operand` walks through in these ways.
    pub fn set(&mut self, operand: &Operand, lanes: Walk, rows: Walk) {
        let size = operand.dtype.size();
        self.in_place = match (lanes.step(), rows.step()) {
            _ if operand.decoder.is_some() => None,
            (Some(0), Some(pitch)) => Some(RowLayout { pitch, is_splat: lanes.len() > 1 }),
            (Some(step), Some(pitch)) if step == size as isize => {
                Some(RowLayout { pitch, is_splat: false })
            }
            _ => None,
        };
        self.size = size;
        self.lanes = lanes;
        self.rows = rows;
        self.packed_pitch = None;
    }

    /// The patch at `address` as rows, if it is laid out as such.
    pub fn in_place(&self, address: Address) -> Option<Rows> {
        let RowLayout { pitch, is_splat } = self.in_place?;
        // With short rows, the hardware does not see the next few coming.
        let row_bytes = self.lanes.len() * self.size;
        let rows_ahead = PREFETCH_BYTES.div_ceil(row_bytes).next_multiple_of(ROWS_AT_A_TIME);
        let is_short = row_bytes <= 2 * PREFETCH_BYTES && self.rows.len() > 1;
        let ahead = if is_short { rows_ahead as isize * pitch } else { stream_ahead_bytes() };
        Some(Rows { address, pitch, is_splat, ahead })
    }

    /// Whether the patch has several rows that are all the same, and is no splat.
    pub fn repeats_one_row(&self) -> bool {
        self.rows.len() > 1 && self.rows.step() == Some(0) && self.lanes.step() != Some(0)
    }

    /// Sets the packer's tables, which are made only if a patch is copied.
    fn prepare(&mut self, pitch: isize) {
        if self.packed_pitch.replace(pitch) != Some(pitch) {
            // Rows that are the same, and are copied to the same place, are copied once.
            let is_one_row = pitch == 0 && self.repeats_one_row();
            let rows = if is_one_row { Walk::default() } else { self.rows.clone() };
            self.packer.prepare(self.size, self.lanes.clone(), rows, Panels::matrix(pitch));
        }
    }

    /// Copies the patch at `from` into rows.
    ///
    /// # Safety
    /// The patch must be readable, and the rows writable by this thread alone.
    pub unsafe fn gather(&mut self, kernels: &Kernels, from: Address, to: Rows) {
        self.prepare(to.pitch);
        // SAFETY: passed on to the caller.
        unsafe { self.packer.pack(kernels, from, to.address) }
    }

    /// Decodes the patch at `from`, in a quantized `operand`, into rows.
    ///
    /// # Safety
    /// The rows must be writable by this thread alone.
    pub unsafe fn decode(
        &mut self,
        operand: &Operand,
        decoder: &dyn Encoded,
        from: Address,
        to: Rows,
    ) {
        self.prepare(to.pitch);
        // SAFETY: passed on to the caller.
        unsafe { super::decode::decode(operand, decoder, &self.packer, from, to) }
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
                let from = from.row(row).add(i * bytes).0;
                let to = to.offset(offset + lane).0;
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
