//! Packing: copies a block from any strides into the order in which a kernel reads it.
//!
//! A packed block is a matrix. Its *lanes* become neighbours in memory, so that they load as
//! vectors, and its *rows* follow each other at a fixed pitch. For a factor B of a product, the lanes
//! are columns and the rows are summed indices, and the lanes are cut into *panels* as wide as the
//! micro-kernel (BLIS's NR). With 6 columns, a depth of 3 and panels of 4:
//!
//! ```text
//!   the block, at any strides           packed; memory runs along each line, then down
//!
//!            lanes ->                   panel 0    a b c d   -+- row_pitch   -+
//!   rows   a b c d | e f                           g h i j   -+               | panel_pitch
//!     |    g h i j | k l       ==>                 m n o p                    |
//!     v    m n o p | q r                panel 1    e f . .                   -+
//!                                                  k l . .
//!                                                  q r . .      (. is never written)
//! ```
//!
//! The micro-kernel then reads one panel from its start to its end. A factor A, and a sweep's patch,
//! are packed as a single panel: a plain matrix. The lanes of A are its summed indices.
//!
//! Whichever axis is contiguous in the source is read a vector at a time. If that is not the first
//! axis of the lanes, squares of vectors are transposed in registers. [`Path`] lists the cases.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::Pod;

use crate::address::{Address, CACHE_LINE, read, write};
use crate::isa::{
    Kernels, MAX_TRANSPOSE, PREFETCH_BYTES, Routine, Transpose, keep_turns_apart, prefetch,
};
use crate::offsets::{ContiguousAxis, OffsetTable, Walk};

/// Below this many neighbours, vector moves gain nothing on single ones.
const MIN_RUN: usize = 3;

/// With more rows than this, transposing squares is as quick as dealing the rows out.
const MAX_INTERLEAVED_ROWS: usize = 4;

/// Lanes in one turn of the loops that leave their shuffles to the compiler.
const TURN_LANES: usize = 8;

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

/// How a block is read, which depends on where its neighbours in memory are. The examples are from
/// the picture above.
#[derive(Clone, Copy, Debug, Default)]
enum Path {
    /// Lanes are neighbours in runs of this length (`a b c`): vectors are copied as they are.
    Runs(usize),
    /// Rows are neighbours (`a g m`): squares of lanes by rows are transposed.
    AcrossRows(ContiguousAxis),
    /// Lanes some way apart are neighbours (`a d`, `b e`): squares of lanes by lanes are transposed.
    AcrossLanes(ContiguousAxis),
    /// Lanes are neighbours in runs of this length, but backwards (`c b a`).
    Reversed(usize),
    /// The block is one piece of memory with only this many rows (`a g m b h n`), as the columns of
    /// a tall, narrow matrix are. Squares would be mostly empty, so the rows are dealt out instead.
    Interleaved(usize),
    /// Too few elements are neighbours: they are copied one by one.
    #[default]
    Gather,
}

/// Packs blocks of one shape.
#[derive(Debug, Default)]
pub struct Packer {
    /// Where each lane is in the source.
    pub lanes: OffsetTable,
    /// Where each row is in the source.
    pub rows: OffsetTable,
    /// Bytes in an element.
    size: usize,
    panels: Panels,
    /// Each lane's offset in the first packed row.
    packed_offsets: Vec<usize>,
    path: Path,
    /// The arguments of the present call of [`Self::pack`].
    from: Address,
    to: Address,
}

impl Packer {
    /// Gets ready for blocks of elements of `size` bytes.
    pub fn prepare(&mut self, size: usize, lanes: Walk, rows: Walk, panels: Panels) {
        let is_same_layout = self.size == size && self.panels == panels;
        self.size = size;
        self.panels = panels;
        self.rows.set(rows);
        if self.lanes.set(lanes) || !is_same_layout {
            let len = self.lanes.offsets.len();
            self.packed_offsets.clear();
            for (panel, first) in (0..len).step_by(panels.width).enumerate() {
                let lanes = 0..panels.width.min(len - first);
                self.packed_offsets
                    .extend(lanes.map(|lane| panel * panels.panel_pitch + lane * size));
            }
        }
        let long_axis =
            |walk: &Walk| walk.contiguous_axis(size).filter(|axis| axis.extent >= MIN_RUN);
        let row_count = self.rows.offsets.len();
        let is_interleaved = (2..=MAX_INTERLEAVED_ROWS).contains(&row_count)
            && self.rows.walk.step() == Some(size as isize)
            && self.lanes.walk.step() == Some((row_count * size) as isize)
            && self.lanes.offsets.len() <= panels.width;
        let reversed_run = self.lanes.walk.reversed_run(size);
        self.path = match (long_axis(&self.lanes.walk), long_axis(&self.rows.walk)) {
            _ if is_interleaved => Path::Interleaved(row_count),
            (Some(ContiguousAxis { pitch: 1, extent }), _) => Path::Runs(extent),
            (_, Some(axis)) => Path::AcrossRows(axis),
            (Some(axis), _) if axis.pitch >= MIN_RUN => Path::AcrossLanes(axis),
            _ if reversed_run >= TURN_LANES => Path::Reversed(reversed_run),
            _ => Path::Gather,
        };
    }

    /// Packs the block at `from`.
    ///
    /// # Safety
    /// A block of the prepared shape must be readable at `from`, and its panels writable at `to` by
    /// this thread alone. The loops below ask the same, and that the processor has their vectors.
    pub unsafe fn pack(&mut self, kernels: &Kernels, from: Address, to: Address) {
        self.from = from;
        self.to = to;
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
        let Packer { from, to, .. } = *packer;
        // SAFETY: each path touches exactly the elements of the block and their packed places.
        unsafe {
            match packer.path {
                Path::Runs(run) => runs::<V>(packer, run, from, to),
                Path::AcrossRows(axis) => across_rows::<V>(packer, axis, from, to),
                Path::AcrossLanes(axis) => across_lanes::<V>(packer, axis, from, to),
                Path::Gather => gather::<V>(packer, from, to),
                Path::Reversed(_) | Path::Interleaved(_) => match V::SIZE {
                    1 => shuffle::<u8>(packer),
                    2 => shuffle::<u16>(packer),
                    4 => shuffle::<u32>(packer),
                    8 => shuffle::<u64>(packer),
                    _ => shuffle::<[u64; 2]>(packer),
                },
            }
        }
    }
}

/// The loops of [`Path::Gather`].
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn gather<V: Transpose>(packer: &Packer, from: Address, mut to: Address) {
    for &row in &packer.rows.offsets {
        for (&lane, &place) in packer.lanes.offsets.iter().zip(&packer.packed_offsets) {
            // SAFETY: one element of the block, and its packed place.
            unsafe { to.add(place).0.copy_from_nonoverlapping(from.offset(row + lane).0, V::SIZE) }
        }
        to = to.offset(packer.panels.row_pitch);
    }
}

/// The paths that move arrays of elements of type `T`, and leave the shuffles to the compiler.
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn shuffle<T: Pod>(packer: &Packer) {
    // SAFETY: passed on to the caller.
    unsafe {
        match packer.path {
            Path::Reversed(run) => reversed::<T>(packer, run),
            Path::Interleaved(2) => interleaved::<T, 2>(packer),
            Path::Interleaved(3) => interleaved::<T, 3>(packer),
            Path::Interleaved(4) => interleaved::<T, 4>(packer),
            other => unreachable!("{other:?} has no such loop"),
        }
    }
}

/// The loops of [`Path::Reversed`].
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn reversed<T: Pod>(packer: &Packer, run: usize) {
    let Packer { from, mut to, panels, .. } = *packer;
    let size = size_of::<T>() as isize;
    let lanes = &packer.lanes.offsets;
    for &row in &packer.rows.offsets {
        let mut first = 0;
        while first < lanes.len() {
            // The lanes from here to the end of their run, or of their panel.
            let count = (run - first % run).min(panels.width - first % panels.width);
            let source = from.offset(row + lanes[first]);
            let target = to.add(packer.packed_offsets[first]);
            let at = |lane: usize| source.offset(-(lane as isize) * size);
            let mut lane = 0;
            // SAFETY: lanes below `count` of this row, and their packed places.
            unsafe {
                while lane + TURN_LANES <= count {
                    prefetch(at(lane).offset(-(PREFETCH_BYTES as isize) / 2));
                    let backwards = read::<T, TURN_LANES>(at(lane + TURN_LANES - 1), 0);
                    let forwards: [T; TURN_LANES] = from_fn(|i| backwards[TURN_LANES - 1 - i]);
                    write(target, lane, forwards);
                    lane += TURN_LANES;
                    keep_turns_apart();
                }
                while lane < count {
                    write(target, lane, read::<T, 1>(at(lane), 0));
                    lane += 1;
                    keep_turns_apart();
                }
            }
            first += count;
        }
        to = to.offset(panels.row_pitch);
    }
}

/// The loops of [`Path::Interleaved`].
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn interleaved<T: Pod, const ROWS: usize>(packer: &Packer) {
    let Packer { from, to, panels, .. } = *packer;
    let lanes = packer.lanes.offsets.len();
    let packed_rows: [Address; ROWS] = from_fn(|row| to.offset(row as isize * panels.row_pitch));
    let mut lane = 0;
    // SAFETY: each lane is `ROWS` neighbours, and has a place in each packed row.
    unsafe {
        while lane + TURN_LANES <= lanes {
            let ahead = from.add(lane * size_of::<[T; ROWS]>() + PREFETCH_BYTES);
            for line in (0..size_of::<[[T; ROWS]; TURN_LANES]>()).step_by(CACHE_LINE) {
                prefetch(ahead.add(line));
            }
            let mixed = read::<[T; ROWS], TURN_LANES>(from, lane);
            for row in 0..ROWS {
                write::<T, TURN_LANES>(packed_rows[row], lane, from_fn(|i| mixed[i][row]));
            }
            lane += TURN_LANES;
            keep_turns_apart();
        }
        for lane in lane..lanes {
            let [mixed] = read::<[T; ROWS], 1>(from, lane);
            for row in 0..ROWS {
                write(packed_rows[row], lane, [mixed[row]]);
            }
            keep_turns_apart();
        }
    }
}

/// The loops of [`Path::Runs`]. A run is a masked head, whole vectors, and a masked tail.
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn runs<V: Transpose>(packer: &Packer, run: usize, from: Address, to: Address) {
    let rows = &packer.rows.offsets;
    let rows_ahead = PREFETCH_BYTES.div_ceil(run * V::SIZE);
    for (index, places) in packer.packed_offsets.chunks_exact(run).enumerate() {
        let start = from.offset(packer.lanes.offsets[index * run]);
        // Vectors are aligned with the panels, so that none straddles two.
        let head = ((index * run).wrapping_neg() % V::LANES).min(run);
        let tail = (run - head) % V::LANES;
        let mut to = to;
        // SAFETY: the lanes of one run in one row; masks cut the vectors to the run.
        unsafe {
            let head_mask = V::mask(0, head);
            let tail_mask = V::mask(0, tail);
            for (at, &row) in rows.iter().enumerate() {
                let from = start.offset(row);
                // Rows are too short and too far apart for the hardware to see the next one coming.
                let ahead = rows.get(at + rows_ahead).map_or(0, |next| next - row);
                if head > 0 {
                    V::load_masked(from, head_mask).store_masked(to.add(places[0]), head_mask);
                }
                let mut lane = head;
                while lane < run - tail {
                    prefetch(from.offset(ahead).add(lane * V::SIZE));
                    V::load(from.add(lane * V::SIZE)).store(to.add(*places.get_unchecked(lane)));
                    lane += V::LANES;
                }
                if tail > 0 {
                    prefetch(from.offset(ahead).add(lane * V::SIZE));
                    let vector = V::load_masked(from.add(lane * V::SIZE), tail_mask);
                    vector.store_masked(to.add(places[lane]), tail_mask);
                }
                to = to.offset(packer.panels.row_pitch);
            }
        }
    }
}

/// Reads `count` neighbours at each of the offsets `lanes`. Vector `i` of the result holds the
/// `i`th of each. What lies `ahead` of them is asked for.
///
/// # Safety
/// Those elements must be readable.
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

/// The loops of [`Path::AcrossRows`]. Each square is a vector of lanes by a vector of indices of
/// `axis`, and becomes that many packed rows.
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn across_rows<V: Transpose>(
    packer: &Packer,
    axis: ContiguousAxis,
    from: Address,
    to: Address,
) {
    let rows = &packer.rows.offsets;
    let row_pitch = packer.panels.row_pitch;
    let step = axis.pitch as isize * row_pitch;
    let groups_ahead = PREFETCH_BYTES.div_ceil(V::LANES * rows.len() * V::SIZE);
    for (index, lanes) in packer.lanes.offsets.chunks(V::LANES).enumerate() {
        let to = to.add(packer.packed_offsets[index * V::LANES]);
        let ahead = packer
            .lanes
            .offsets
            .get((index + groups_ahead) * V::LANES)
            .map_or(0, |next| next - lanes[0]);
        for outer in (0..rows.len()).step_by(axis.pitch * axis.extent) {
            for (row, &offset) in (outer..).zip(&rows[outer..outer + axis.pitch]) {
                let from = from.offset(offset);
                let mut to = to.offset(row as isize * row_pitch);
                let mut done = 0;
                while done < axis.extent {
                    let count = V::LANES.min(axis.extent - done);
                    // SAFETY: `count` more indices of the contiguous axis, for the lanes that exist.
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

/// The loops of [`Path::AcrossLanes`]. Each square is a vector of consecutive lanes by a vector of
/// indices of `axis`, and all of it goes into one packed row.
///
/// # Safety
/// As for [`Packer::pack`].
#[inline(always)]
unsafe fn across_lanes<V: Transpose>(
    packer: &Packer,
    axis: ContiguousAxis,
    from: Address,
    to: Address,
) {
    let places = &packer.packed_offsets[..];
    let rows_ahead = PREFETCH_BYTES.div_ceil(V::LANES * axis.extent * V::SIZE);
    let is_aligned = axis.pitch.is_multiple_of(V::LANES);
    for outer in (0..places.len()).step_by(axis.pitch * axis.extent) {
        let inner = &packer.lanes.offsets[outer..outer + axis.pitch];
        for (index, lanes) in inner.chunks(V::LANES).enumerate() {
            let mut to = to;
            for (at, &row) in packer.rows.offsets.iter().enumerate() {
                let ahead = packer.rows.offsets.get(at + rows_ahead).map_or(0, |next| next - row);
                let mut done = 0;
                let mut lane = outer + index * V::LANES;
                while done < axis.extent {
                    let count = V::LANES.min(axis.extent - done);
                    // SAFETY: `count` more indices of the contiguous axis, for the lanes that exist.
                    unsafe {
                        let square = transposed::<V>(
                            from.offset(row).add(done * V::SIZE),
                            lanes,
                            count,
                            ahead,
                        );
                        for (i, vector) in square.into_iter().enumerate().take(V::LANES) {
                            if i < count {
                                if is_aligned {
                                    vector.store(to.add(*places.get_unchecked(lane)));
                                } else {
                                    straddle(vector, to, &places[lane..lane + lanes.len()], lane);
                                }
                                lane += axis.pitch;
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

/// Stores the lanes from `lane` on, which may lie in two panels, at their `places`.
///
/// # Safety
/// Those places after `to` must be writable.
#[inline(always)]
unsafe fn straddle<V: Transpose>(vector: V, to: Address, places: &[usize], lane: usize) {
    let head = (V::LANES - lane % V::LANES).min(places.len());
    // SAFETY: the masks select the lanes whose places `places` gives.
    unsafe {
        vector.store_masked(to.add(places[0]), V::mask(0, head));
        if let Some(&place) = places.get(head) {
            let origin = to.add(place).offset(-((head * V::SIZE) as isize));
            vector.store_masked(origin, V::mask(head, places.len()));
        }
    }
}
