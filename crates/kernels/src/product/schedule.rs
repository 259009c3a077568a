//! Which thread multiplies which block of C, by work stealing.
//!
//! The blocks of C, or *cells*, are numbered so that a *run* of neighbours needs the same block of the
//! private factor. A thread packs that block once for each block of the depth, however many cells of the
//! run it has. So it should have few and long pieces of runs: each thread begins with one equal
//! *share* of the cells, and a thread that has finished takes half of what the slowest has left.
//!
//! A cell meets the blocks of the depth in order, and one thread at a time, whoever does them. So the
//! bits do not depend on timing.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use einstream_tensor::even_part;

use crate::context::Queue;
use crate::work_log::{self, Mark};

/// One cell times one block of the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub cell: usize,
    pub depth: usize,
}

/// How many of each there are.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    pub cells: usize,
    /// Cells in a run.
    pub run: usize,
    /// Blocks of the depth.
    pub depths: usize,
}

/// The steps that one thread has still to do.
#[derive(Debug, Default)]
struct Share {
    /// The cells of one run that it goes over, once for each block of the depth.
    active: Range<usize>,
    /// The block of the depth that it is at.
    depth: usize,
    /// The first active cell that has not met that block. The thread is working on the one before.
    next: usize,
    /// The cells that it will then begin.
    waiting: Range<usize>,
}

impl Share {
    /// Cells of which nothing is done.
    fn fresh(cells: Range<usize>) -> Self {
        Self { waiting: cells, ..Self::default() }
    }

    /// Cells of one run that have met the blocks before `depth`.
    fn begun(cells: Range<usize>, depth: usize) -> Self {
        Self { next: cells.start, active: cells, depth, waiting: 0..0 }
    }

    fn steps_left(&self, counts: Counts) -> usize {
        let later_depths = counts.depths - 1 - self.depth;
        (self.active.end - self.next)
            + self.active.len() * later_depths
            + self.waiting.len() * counts.depths
    }

    /// The next step. Asking for it says that the one before is done.
    fn advance(&mut self, counts: Counts) -> Option<Step> {
        if self.next == self.active.end {
            if !self.active.is_empty() && self.depth + 1 < counts.depths {
                self.depth += 1;
            } else if self.waiting.is_empty() {
                return None;
            } else {
                let run_end = (self.waiting.start + 1).next_multiple_of(counts.run);
                self.active = self.waiting.start..run_end.min(self.waiting.end);
                self.waiting.start = self.active.end;
                self.depth = 0;
            }
            self.next = self.active.start;
        }
        self.next += 1;
        Some(Step { cell: self.next - 1, depth: self.depth })
    }

    /// How many cells [`Self::split`] would give away.
    fn spare_cells(&self, counts: Counts) -> usize {
        if !self.waiting.is_empty() {
            self.steps_left(counts).div_ceil(2 * counts.depths).min(self.waiting.len())
        } else if self.depth + 1 == counts.depths {
            (self.active.end - self.next).div_ceil(2)
        } else {
            self.active.len() / 2
        }
    }

    /// Gives away about half of the steps left, but never the cell that is being worked on.
    fn split(&mut self, counts: Counts) -> Self {
        let count = self.spare_cells(counts);
        if !self.waiting.is_empty() {
            self.waiting.end -= count;
            Self::fresh(self.waiting.end..self.waiting.end + count)
        } else if self.active.end - self.next >= count {
            self.active.end -= count;
            Self::begun(self.active.end..self.active.end + count, self.depth)
        } else {
            // The thread is past the middle, so the first half is done with this block of the depth.
            self.active.start += count;
            Self::begun(self.active.start - count..self.active.start, self.depth + 1)
        }
    }
}

/// A share that other threads can take from. Each has cache lines to itself.
#[repr(align(128))]
struct Offer {
    share: Mutex<Share>,
    /// Its steps left, or zero if it can spare none. Threads compare these without taking the locks.
    steps: AtomicUsize,
}

impl Offer {
    fn lock(&self) -> MutexGuard<'_, Share> {
        self.share.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// All the steps of some threads. No thread holds two of its locks at once.
pub struct Schedule {
    counts: Counts,
    offers: Vec<Offer>,
}

impl Schedule {
    pub fn new(counts: Counts, threads: usize) -> Self {
        let shares = threads.min(counts.cells);
        let offer = |number: usize| {
            let cells = even_part(counts.cells, number, shares);
            Offer { share: Mutex::new(Share::fresh(cells)), steps: AtomicUsize::new(0) }
        };
        Self { counts, offers: (0..shares).map(offer).collect() }
    }

    /// The number of shares, which is the length of the queue that [`Self::steps`] needs.
    pub fn shares(&self) -> usize {
        self.offers.len()
    }

    /// The steps of one thread, which must finish each before it asks for the next. It does whole
    /// shares while `queue` has any, and then helps the others.
    pub fn steps<'a>(&'a self, queue: &'a Queue) -> impl Iterator<Item = Step> + 'a {
        let mut held = queue.take_one();
        std::iter::from_fn(move || {
            loop {
                let offer = &self.offers[held?];
                if let Some(step) = self.update(offer, |share| share.advance(self.counts)) {
                    return Some(step);
                }
                match queue.take_one() {
                    Some(number) => held = Some(number),
                    None => return self.steal_into(offer),
                }
            }
        })
        .inspect(|_| {
            if self.shares() > 1 {
                work_log::mark(Mark::Item);
            }
        })
    }

    /// Changes a share, and tells the other threads what it then has left.
    fn update<T>(&self, offer: &Offer, change: impl FnOnce(&mut Share) -> T) -> T {
        let mut share = offer.lock();
        let result = change(&mut share);
        let can_spare = share.spare_cells(self.counts) > 0;
        offer.steps.store(if can_spare { share.steps_left(self.counts) } else { 0 }, Relaxed);
        result
    }

    /// Refills `empty` from the share that has most left, and returns the first step of that.
    fn steal_into(&self, empty: &Offer) -> Option<Step> {
        loop {
            let offered = self.offers.iter().map(|offer| (offer.steps.load(Relaxed), offer));
            let (_, victim) =
                offered.filter(|&(steps, _)| steps > 0).max_by_key(|&(steps, _)| steps)?;
            let taken = self.update(victim, |share| share.split(self.counts));
            let first = self.update(empty, |share| {
                *share = taken;
                share.advance(self.counts)
            });
            // There is none if the victim has finished meanwhile.
            if first.is_some() {
                return first;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `threads` imagined threads, of which `choose` picks the one to move next. Returns how
    /// often a thread went on to another run or depth, which is when it would pack.
    fn simulate(counts: Counts, threads: usize, mut choose: impl FnMut() -> usize) -> usize {
        let schedule = Schedule::new(counts, threads);
        let queue = Queue::new(schedule.shares(), threads);
        let mut running: Vec<_> = (0..threads).map(|_| (schedule.steps(&queue), None)).collect();
        let mut depths_done = vec![0; counts.cells];
        let mut is_busy = vec![false; counts.cells];
        let mut packs = 0;
        while !running.is_empty() {
            let thread = choose() % running.len();
            let (steps, current) = &mut running[thread];
            let block = |step: Step| (step.cell / counts.run, step.depth);
            if let Some(Step { cell, .. }) = *current {
                depths_done[cell] += 1;
                is_busy[cell] = false;
            }
            let Some(step) = steps.next() else {
                drop(running.remove(thread));
                continue;
            };
            assert!(!is_busy[step.cell], "{step:?} of {counts:?} is given out twice");
            assert_eq!(step.depth, depths_done[step.cell], "{step:?} of {counts:?}");
            is_busy[step.cell] = true;
            packs += usize::from(current.map(block) != Some(block(step)));
            *current = Some(step);
        }
        assert_eq!(depths_done, vec![counts.depths; counts.cells]);
        packs
    }

    #[test]
    fn each_cell_meets_each_depth_once_and_in_order_whatever_the_timing() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let run = random.usize(1..12);
            let counts =
                Counts { cells: run * random.usize(1..6), run, depths: random.usize(1..6) };
            let threads = random.usize(1..9);
            // The lesser of two numbers favours the first threads, so that they must steal.
            simulate(counts, threads, || random.usize(..threads).min(random.usize(..threads)));
        }
    }

    #[test]
    fn threads_of_equal_speed_pack_each_block_once() {
        let counts = Counts { cells: 16 * 49, run: 49, depths: 11 };
        let mut turns = 0..;
        assert_eq!(simulate(counts, 16, || turns.next().unwrap()), 16 * 11);
    }
}
