//! Packing: gathers a block from any strides into rows of neighbouring lanes.
//!
//! Whichever axis is contiguous in the source is read a vector at a time. If that is not the first
//! axis of the lanes, squares of vectors are transposed in registers.

use std::marker::PhantomData;

use crate::address::Address;
use crate::isa::{Kernels, MAX_TRANSPOSE, PREFETCH_BYTES, Routine, Transpose, prefetch};
use crate::table::{Table, UnitAxis, Walk};

/// Below this many neighbours, vector moves gain nothing on single ones.
const MIN_RUN: usize = 3;

/// Where a packed block's elements go: lanes are cut into panels, and each has all the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Panels {
    /// Lanes in a panel: all of them, or a multiple of the packing vector's.
    pub width: usize,
    /// Bytes from a row to the next.
    pub row_pitch: isize,
    /// Bytes from a panel to the next.
    pub panel_pitch: usize,
}

impl Panels {
    /// One panel: a plain matrix.
    pub fn matrix(row_pitch: isize) -> Self {
        Self { width: usize::MAX, row_pitch, panel_pitch: 0 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
enum Path {
    /// Lanes are neighbours in runs of this length.
    Runs(usize),
    /// Rows are neighbours.
    AcrossRows(UnitAxis),
    /// Lanes some way apart are neighbours.
    AcrossLanes(UnitAxis),
    #[default]
    Gather,
}

/// Packs blocks of one shape.
#[derive(Debug, Default)]
pub struct Packer {
    pub lanes: Table,
    pub rows: Table,
    size: usize,
    panels: Panels,
    /// Each lane's offset in the first packed row.
    targets: Vec<usize>,
    path: Path,
    from: Option<Address>,
    to: Option<Address>,
}

impl Packer {
    /// Gets ready for blocks of elements of `size` bytes.
    pub fn prepare(&mut self, size: usize, lanes: Walk, rows: Walk, panels: Panels) {
        let same_layout = self.size == size && self.panels == panels;
        (self.size, self.panels) = (size, panels);
        self.rows.set(rows);
        if self.lanes.set(lanes) || !same_layout {
            let len = self.lanes.offsets.len();
            self.targets.clear();
            for (panel, first) in (0..len).step_by(panels.width).enumerate() {
                let lanes = 0..panels.width.min(len - first);
                self.targets.extend(lanes.map(|lane| panel * panels.panel_pitch + lane * size));
            }
        }
        let long = |walk: &Walk| walk.unit_axis(size).filter(|unit| unit.extent >= MIN_RUN);
        self.path = match (long(&self.lanes.walk), long(&self.rows.walk)) {
            (Some(UnitAxis { pitch: 1, extent }), _) => Path::Runs(extent),
            (_, Some(unit)) => Path::AcrossRows(unit),
            (Some(unit), _) if unit.pitch >= MIN_RUN => Path::AcrossLanes(unit),
            _ => Path::Gather,
        };
    }

    /// Packs the block at `from`.
    ///
    /// # Safety
    /// The block must be readable at `from`, and its panels writable at `to` by this thread alone.
    pub unsafe fn pack(&mut self, kernels: &Kernels, from: Address, to: Address) {
        (self.from, self.to) = (Some(from), Some(to));
        // SAFETY: passed on to the caller.
        unsafe { (kernels.pack[self.size.ilog2() as usize])(self) }
    }
}

/// The packing loops for elements as wide as `V`'s.
pub struct Pack<V>(PhantomData<V>);

impl<V: Transpose> Routine for Pack<V> {
    type Arguments = Packer;

    #[inline(always)]
    unsafe fn run(packer: &Packer) {
        let (Some(from), Some(to)) = (packer.from, packer.to) else { return };
        // SAFETY: each path touches exactly the elements of the block and their packed places.
        unsafe {
            match packer.path {
                Path::Runs(run) => runs::<V>(packer, run, from, to),
                Path::AcrossRows(unit) => across_rows::<V>(packer, unit, from, to),
                Path::AcrossLanes(unit) => across_lanes::<V>(packer, unit, from, to),
                Path::Gather => gather::<V>(packer, from, to),
            }
        }
    }
}

#[inline(always)]
unsafe fn gather<V: Transpose>(packer: &Packer, from: Address, mut to: Address) {
    for &row in &packer.rows.offsets {
        for (&lane, &target) in packer.lanes.offsets.iter().zip(&packer.targets) {
            // SAFETY: one element of the block, and its packed place.
            unsafe { to.add(target).0.copy_from_nonoverlapping(from.offset(row + lane).0, V::SIZE) }
        }
        to = to.offset(packer.panels.row_pitch);
    }
}

#[inline(always)]
unsafe fn runs<V: Transpose>(packer: &Packer, run: usize, from: Address, to: Address) {
    let (rows, rows_ahead) = (&packer.rows.offsets, PREFETCH_BYTES.div_ceil(run * V::SIZE));
    for (index, targets) in packer.targets.chunks_exact(run).enumerate() {
        let start = from.offset(packer.lanes.offsets[index * run]);
        // Vectors are aligned with the panels, so that none straddles two.
        let head = ((index * run).wrapping_neg() % V::LANES).min(run);
        let tail = (run - head) % V::LANES;
        let mut to = to;
        // SAFETY: the lanes of one run in one row; masks cut the vectors to the run.
        unsafe {
            let (head_mask, tail_mask) = (V::mask(0, head), V::mask(0, tail));
            for (at, &row) in rows.iter().enumerate() {
                let from = start.offset(row);
                // Rows are too short and too far apart for the hardware to see the next one coming.
                let ahead = rows.get(at + rows_ahead).map_or(0, |next| next - row);
                if head > 0 {
                    V::load_masked(from, head_mask).store_masked(to.add(targets[0]), head_mask);
                }
                let mut lane = head;
                while lane < run - tail {
                    prefetch(from.offset(ahead).add(lane * V::SIZE));
                    V::load(from.add(lane * V::SIZE)).store(to.add(*targets.get_unchecked(lane)));
                    lane += V::LANES;
                }
                if tail > 0 {
                    prefetch(from.offset(ahead).add(lane * V::SIZE));
                    let vector = V::load_masked(from.add(lane * V::SIZE), tail_mask);
                    vector.store_masked(to.add(targets[lane]), tail_mask);
                }
                to = to.offset(packer.panels.row_pitch);
            }
        }
    }
}

/// Reads `count` neighbours at each of the offsets `lanes`. Vector `i` of the result holds the
/// `i`th of each. What lies `ahead` of them is asked for.
#[inline(always)]
unsafe fn transposed<V: Transpose>(
    from: Address,
    lanes: &[isize],
    count: usize,
    ahead: isize,
) -> [V; MAX_TRANSPOSE] {
    // SAFETY: the caller vouches for `count` elements at each offset.
    unsafe {
        let mut square = [V::zero(); MAX_TRANSPOSE];
        if lanes.len() == V::LANES && count == V::LANES {
            for i in 0..V::LANES {
                prefetch(from.offset(lanes[i] + ahead));
                square[i] = V::load(from.offset(lanes[i]));
            }
        } else {
            let mask = V::mask(0, count);
            for i in 0..V::LANES {
                if i < lanes.len() {
                    prefetch(from.offset(lanes[i] + ahead));
                    square[i] = V::load_masked(from.offset(lanes[i]), mask);
                }
            }
        }
        V::transpose(&mut square);
        square
    }
}

#[inline(always)]
unsafe fn across_rows<V: Transpose>(packer: &Packer, unit: UnitAxis, from: Address, to: Address) {
    let (rows, row_pitch) = (&packer.rows.offsets, packer.panels.row_pitch);
    let step = unit.pitch as isize * row_pitch;
    let groups_ahead = PREFETCH_BYTES.div_ceil(V::LANES * rows.len() * V::SIZE);
    for (index, lanes) in packer.lanes.offsets.chunks(V::LANES).enumerate() {
        let to = to.add(packer.targets[index * V::LANES]);
        let ahead = packer
            .lanes
            .offsets
            .get((index + groups_ahead) * V::LANES)
            .map_or(0, |next| next - lanes[0]);
        for outer in (0..rows.len()).step_by(unit.pitch * unit.extent) {
            for (row, &offset) in (outer..).zip(&rows[outer..outer + unit.pitch]) {
                let (from, mut to) = (from.offset(offset), to.offset(row as isize * row_pitch));
                let mut done = 0;
                while done < unit.extent {
                    let count = V::LANES.min(unit.extent - done);
                    // SAFETY: `count` more indices of the unit axis, for the lanes that exist.
                    unsafe {
                        let square = transposed::<V>(from.add(done * V::SIZE), lanes, count, ahead);
                        let mask = V::mask(0, lanes.len());
                        for (i, vector) in square.into_iter().enumerate().take(V::LANES) {
                            if i < count {
                                if lanes.len() == V::LANES {
                                    vector.store(to);
                                } else {
                                    vector.store_masked(to, mask);
                                }
                                to = to.offset(step);
                            }
                        }
                    }
                    done += count;
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn across_lanes<V: Transpose>(packer: &Packer, unit: UnitAxis, from: Address, to: Address) {
    let targets = &packer.targets[..];
    let rows_ahead = PREFETCH_BYTES.div_ceil(V::LANES * unit.extent * V::SIZE);
    let aligned = unit.pitch.is_multiple_of(V::LANES);
    for outer in (0..targets.len()).step_by(unit.pitch * unit.extent) {
        let inner = &packer.lanes.offsets[outer..outer + unit.pitch];
        for (index, lanes) in inner.chunks(V::LANES).enumerate() {
            let mut to = to;
            for (at, &row) in packer.rows.offsets.iter().enumerate() {
                let ahead = packer.rows.offsets.get(at + rows_ahead).map_or(0, |next| next - row);
                let (mut done, mut lane) = (0, outer + index * V::LANES);
                while done < unit.extent {
                    let count = V::LANES.min(unit.extent - done);
                    // SAFETY: `count` more indices of the unit axis, for the lanes that exist.
                    unsafe {
                        let square = transposed::<V>(
                            from.offset(row).add(done * V::SIZE),
                            lanes,
                            count,
                            ahead,
                        );
                        for (i, vector) in square.into_iter().enumerate().take(V::LANES) {
                            if i < count {
                                if aligned {
                                    vector.store(to.add(*targets.get_unchecked(lane)));
                                } else {
                                    straddle(vector, to, &targets[lane..lane + lanes.len()], lane);
                                }
                                lane += unit.pitch;
                            }
                        }
                    }
                    done += count;
                }
                to = to.offset(packer.panels.row_pitch);
            }
        }
    }
}

/// Stores the lanes from `lane` on, which may lie in two panels, at their `targets`.
#[inline(always)]
unsafe fn straddle<V: Transpose>(vector: V, to: Address, targets: &[usize], lane: usize) {
    let head = (V::LANES - lane % V::LANES).min(targets.len());
    // SAFETY: the masks select the lanes whose places `targets` gives.
    unsafe {
        vector.store_masked(to.add(targets[0]), V::mask(0, head));
        if let Some(&target) = targets.get(head) {
            let origin = to.add(target).offset(-((head * V::SIZE) as isize));
            vector.store_masked(origin, V::mask(head, targets.len()));
        }
    }
}
