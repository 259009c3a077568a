//! The first few values in an order, with their indices.
//!
//! Each value becomes an integer *key*, which is greater the earlier it comes. An element's slots are a heap
//! whose root is the worst entry so far. Nearly all values are under that one's key, and whole vectors of them are
//! passed over after one comparison.
//!
//! Every `unsafe fn` here asks what the methods of [`Keeper`] do, for elements and terms that exist.

use std::hint::{black_box, select_unpredictable};

use einstream_tensor::types::Complex64;
use einstream_tensor::{Ranking, TOP_INDEX_BITS, TOP_LOW_BITS};

use super::{Direction, Keeper, LANES, States, Values};
use crate::address::{read, write};
use crate::isa::keep_turns_apart;

/// A type whose order is that of some integers.
pub trait Keyed: Copy + Sync {
    type Key: Copy + Ord + Sync + Into<i64> + std::ops::BitXor<Output = Self::Key>;

    /// Its place in ascending order, unless it is NaN.
    fn key(self) -> Self::Key;
    fn is_nan(self) -> bool;
    /// `key` in the range of this type's keys.
    fn clamped(key: i64) -> Self::Key;
    /// What the result holds for the value with the ascending `key`, which was found at `index`.
    fn result(key: i64, index: i64) -> Complex64;
}

/// Below zero, a float grows as its bits shrink. So those are turned over.
macro_rules! keyed_float {
    ($float:ty, $key:ty) => {
        impl Keyed for $float {
            type Key = $key;

            #[inline(always)]
            fn key(self) -> $key {
                // Adding zero makes both zeros one.
                let bits = (self + 0.0).to_bits() as $key;
                bits ^ ((bits >> (<$key>::BITS - 1)) & <$key>::MAX)
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                <$float>::is_nan(self)
            }

            #[inline(always)]
            fn clamped(key: i64) -> $key {
                key.clamp(<$key>::MIN.into(), <$key>::MAX.into()) as $key
            }

            /// The keys beyond both infinities stand for NaN, so the key of a NaN gives one.
            fn result(key: i64, index: i64) -> Complex64 {
                let bits = if key < 0 { key as $key ^ <$key>::MAX } else { key as $key };
                Complex64::new(<$float>::from_bits(bits as _).into(), index as f64)
            }
        }
    };
}

keyed_float!(f32, i32);
keyed_float!(f64, i64);

impl Keyed for i64 {
    type Key = i64;

    #[inline(always)]
    fn key(self) -> i64 {
        self
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        false
    }

    #[inline(always)]
    fn clamped(key: i64) -> i64 {
        key
    }

    fn result(key: i64, index: i64) -> Complex64 {
        let low = key & ((1 << TOP_LOW_BITS) - 1);
        Complex64::new((key >> TOP_LOW_BITS) as f64, ((low << TOP_INDEX_BITS) | index) as f64)
    }
}

/// What a slot holds until the summary is finished.
#[derive(Clone, Copy)]
#[repr(C)]
struct Entry {
    key: i64,
    index: i64,
}

impl Entry {
    /// Any value comes before this.
    const EMPTY: Self = Self { key: i64::MIN, index: i64::MAX };

    #[inline(always)]
    fn comes_before(self, other: Self) -> bool {
        self.key > other.key || (self.key == other.key && self.index < other.index)
    }
}

/// The slots of one element. No entry comes before its children.
#[derive(Clone, Copy)]
struct Heap {
    states: States,
    element: usize,
}

impl Heap {
    #[inline(always)]
    unsafe fn get(self, slot: usize) -> Entry {
        // SAFETY: passed on to the caller.
        unsafe { read::<Entry, 1>(self.states.slot(self.element, slot), 0)[0] }
    }

    #[inline(always)]
    unsafe fn set<V>(self, slot: usize, value: V) {
        // SAFETY: passed on to the caller. A slot has room for an entry, or for a result.
        unsafe { write(self.states.slot(self.element, slot), 0, [value]) }
    }

    /// Puts `entry` in place of the root of the heap in the first `len` slots.
    #[inline(always)]
    unsafe fn replace_root(self, len: usize, entry: Entry) {
        let mut slot = 0;
        // SAFETY: passed on to the caller. No slot from `len` on is touched.
        unsafe {
            while 2 * slot + 1 < len {
                let mut child = 2 * slot + 1;
                if child + 1 < len && self.get(child).comes_before(self.get(child + 1)) {
                    child += 1;
                }
                if !entry.comes_before(self.get(child)) {
                    break;
                }
                self.set(slot, self.get(child));
                slot = child;
            }
            self.set(slot, entry);
        }
    }
}

/// The summary for values of type `T`.
pub struct Top<T: Keyed> {
    count: usize,
    /// All ones to turn the order round, and else zero.
    flip: T::Key,
    nan_key: T::Key,
}

impl<T: Keyed> Top<T> {
    pub fn new(count: usize, ranking: Ranking) -> Self {
        // One short of the greatest key, so that a threshold can lie above it.
        let first = T::clamped(T::clamped(i64::MAX).into() - 1);
        Self {
            count,
            flip: T::clamped(if ranking.is_descending { 0 } else { -1 }),
            nan_key: if ranking.is_nan_first { first } else { T::clamped(i64::MIN) },
        }
    }

    /// The keys of `L` lanes of one row.
    #[inline(always)]
    unsafe fn keys<const L: usize>(&self, values: &Values, row: usize, lane: usize) -> [T::Key; L] {
        // SAFETY: passed on to the caller.
        let numbers: [T; L] = unsafe { read(values.rows.row(row), lane) };
        let Self { flip, nan_key, .. } = *self;
        let mut keys = [nan_key; L];
        for i in 0..L {
            // A branch here would keep the compiler from using vectors.
            keys[i] = select_unpredictable(numbers[i].is_nan(), nan_key, numbers[i].key() ^ flip);
        }
        keys
    }

    /// The least key with which a value from `index` on may get into `heap`.
    #[inline(always)]
    unsafe fn threshold(heap: Heap, index: usize) -> T::Key {
        // SAFETY: passed on to the caller.
        let worst = unsafe { heap.get(0) };
        T::clamped(worst.key.saturating_add((worst.index <= index as i64).into()))
    }

    /// Takes the value with `key` at `index` into `heap`, if it belongs there. Returns the threshold for later ones.
    #[inline(never)]
    unsafe fn offer(&self, heap: Heap, key: T::Key, index: usize) -> T::Key {
        let entry = Entry { key: key.into(), index: index as i64 };
        // SAFETY: passed on to the caller.
        unsafe {
            if entry.comes_before(heap.get(0)) {
                heap.replace_root(self.count, entry);
            }
            Self::threshold(heap, index)
        }
    }

    /// Adds the terms of the `L` elements from `first` on, which run down.
    #[inline(always)]
    unsafe fn add_down<const L: usize>(&self, states: States, values: &Values, first: usize) {
        let heap = |lane: usize| Heap { states, element: first + lane };
        let mut thresholds = [self.nan_key; L];
        // SAFETY: passed on to the caller.
        unsafe {
            for (lane, threshold) in thresholds.iter_mut().enumerate() {
                *threshold = Self::threshold(heap(lane), values.index_of(0));
            }
            // Of a patch, only the best can be the best of all.
            if self.count == 1 {
                for row in 0..values.terms {
                    thresholds = greater(thresholds, self.keys(values, row, first));
                    keep_turns_apart();
                }
            }
            for row in 0..values.terms {
                values.rows.prefetch::<T>(values.rows.row(row), first + LANES);
                let keys = self.keys::<L>(values, row, first);
                let mut reaching = reaching(keys, thresholds);
                while reaching != 0 {
                    let lane = reaching.trailing_zeros() as usize;
                    let [key] = self.keys(values, row, first + lane);
                    thresholds[lane] = self.offer(heap(lane), key, values.index_of(row));
                    reaching &= reaching - 1;
                }
            }
        }
    }

    /// Adds the terms of one element, which are the row of its number.
    #[inline(always)]
    unsafe fn add_across(&self, heap: Heap, values: &Values) {
        let row = heap.element;
        let vectorised = values.terms / LANES * LANES;
        // SAFETY: passed on to the caller.
        unsafe {
            let mut threshold = Self::threshold(heap, values.index_of(0));
            if self.count == 1 {
                let mut best = [threshold; LANES];
                for lane in (0..vectorised).step_by(LANES) {
                    best = greater(best, self.keys(values, row, lane));
                    keep_turns_apart();
                }
                threshold = best.into_iter().fold(threshold, Ord::max);
            }
            for first in (0..vectorised).step_by(LANES) {
                let mut reaching = reaching(self.keys(values, row, first), [threshold; LANES]);
                while reaching != 0 {
                    let lane = first + reaching.trailing_zeros() as usize;
                    let [key] = self.keys(values, row, lane);
                    threshold = self.offer(heap, key, values.index_of(lane));
                    reaching &= reaching - 1;
                }
            }
            for lane in vectorised..values.terms {
                let [key] = self.keys(values, row, lane);
                if key >= threshold {
                    threshold = self.offer(heap, key, values.index_of(lane));
                }
            }
        }
    }
}

#[inline(always)]
fn greater<K: Copy + Ord, const L: usize>(mut a: [K; L], b: [K; L]) -> [K; L] {
    for i in 0..L {
        a[i] = a[i].max(b[i]);
    }
    a
}

/// A bit for each lane whose key reaches its threshold.
#[inline(always)]
fn reaching<K: Copy + Ord, const L: usize>(keys: [K; L], thresholds: [K; L]) -> u32 {
    // Mostly none does, which one comparison of vectors tells.
    let mut does_any = false;
    for i in 0..L {
        does_any |= keys[i] >= thresholds[i];
    }
    if !does_any {
        return 0;
    }
    // Hidden from the optimiser, which would otherwise compute every key on its own for the sake of this loop.
    let [keys, thresholds] = black_box([keys, thresholds]);
    let mut bits = 0;
    for i in 0..L {
        bits |= u32::from(keys[i] >= thresholds[i]) << i;
    }
    bits
}

impl<T: Keyed> Keeper for Top<T> {
    const WRITES_ROWS: bool = false;

    unsafe fn begin(&self, states: States) {
        for slot in 0..self.count {
            for element in 0..states.len {
                // SAFETY: passed on to the caller.
                unsafe { Heap { states, element }.set(slot, Entry::EMPTY) };
            }
        }
    }

    #[inline(always)]
    unsafe fn add(&self, states: States, values: Values) {
        // SAFETY: passed on to the caller. Every element is below `len`.
        unsafe {
            if values.direction == Direction::Across {
                for element in 0..states.len {
                    self.add_across(Heap { states, element }, &values);
                }
                return;
            }
            let vectorised = states.len / LANES * LANES;
            for first in (0..vectorised).step_by(LANES) {
                self.add_down::<LANES>(states, &values, first);
            }
            for first in vectorised..states.len {
                self.add_down::<1>(states, &values, first);
            }
        }
    }

    /// Sorts each heap, by moving its worst entry to the end again and again.
    unsafe fn finish(&self, states: States) {
        for element in 0..states.len {
            let heap = Heap { states, element };
            for last in (0..self.count).rev() {
                // SAFETY: passed on to the caller.
                unsafe {
                    let worst = heap.get(0);
                    heap.replace_root(last, heap.get(last));
                    heap.set(last, T::result(worst.key ^ self.flip.into(), worst.index));
                }
            }
        }
    }
}
