//! Work that is not a stage of a plan, under a budget all the same: quantizing, the convolution of
//! 8-bit integers, a lone linear layer, and small einsums in memory.
//!
//! Such work sees its input in *slabs*: runs of consecutive elements, each as long as the budget allows.
//! The input may be any expression over any files, so each box of a slab is computed by an ordinary
//! run of the executor, which the caller plans. One [`Pool`] holds them all to the budget:
//!
//! ```text
//! |<------------------------------- the budget ------------------------------->|
//! | the slab | its codes | tables | the run that computes a box, while it runs |
//! |  Buffer  |     Reservations   | or else the quantizing threads' memory     |
//! ```

use std::ops::Range;

use einstream_backend::{
    Convolution, Layer, MIN_WORKSPACE_BYTES, Resources, Scheduler, Team, ideal_workspace_bytes,
};
use einstream_plan::Plan;
use einstream_quant::{Host, Room};
use einstream_store::Sink;
use einstream_tensor::{BlockSizes, DType, Layout, Region, Result, View, ViewMut};

use crate::pool::{Buffer, Pool, Reservation};
use crate::teams::{is_crowd, with_team};

/// The workspace in which one thread of a convolution packs its panels, if the budget has room.
const CONVOLUTION_WORKSPACE_BYTES: usize = 1 << 20;

/// More threads than this share the convolution's workspace of so many.
const MAX_CONVOLUTION_WORKSPACES: usize = 64;

/// Computes a box of a pass's input into row-major memory. It plans a run in what the pass's pool
/// has free, has the pass [admit](Pass::admit) that plan, and runs it.
pub type ComputeBox<'a> = &'a mut dyn FnMut(&Region, ViewMut<'_>) -> Result<()>;

/// The memory and the compute threads for passes over an array.
pub struct Pass {
    pool: Pool,
    threads: usize,
}

impl Pass {
    /// A pass that holds at most `budget_bytes`, and computes on at most `threads` threads.
    pub fn new(budget_bytes: usize, threads: usize) -> Self {
        Self { pool: Pool::for_budget(budget_bytes), threads }
    }

    /// The same pass, which may hold `bytes` more than its budget. Call this before anything is taken.
    #[must_use]
    pub fn allowing(self, bytes: usize) -> Self {
        Self { pool: self.pool.with_allowance(bytes), ..self }
    }

    /// The pool.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Makes room for a run of `plan`, for as long as the reservation is kept.
    pub fn admit(&self, plan: &Plan) -> Result<Reservation> {
        self.pool.reserve(plan.peak_bytes - plan.outside_bytes, "reading the input")
    }

    /// An empty slab, whose memory will come from the pool.
    pub fn slab(&self) -> Slab {
        Slab { pool: self.pool.clone(), buffer: None, held: None }
    }

    /// Fills all of `sink`, in row-major order, with boxes of at most `slab_len` elements.
    pub fn copy_to(&self, sink: &dyn Sink, slab_len: usize, compute: ComputeBox<'_>) -> Result<()> {
        let info = sink.info();
        let whole = Region::whole(&info.shape);
        let slab_len = slab_len.min(whole.len());
        let mut slab = self.pool.take(slab_len * info.dtype.size(), "a slab of the input")?;
        let mut workspace = self.pool.take(info.workspace_bytes, "writing")?;
        for region in whole.slabs(slab_len) {
            let layout = Layout::row_major(info.dtype, &region.shape);
            compute(&region, ViewMut { bytes: &mut slab, layout: layout.clone() })?;
            sink.write(&region, &View { bytes: &slab, layout }, &mut workspace)?;
        }
        Ok(())
    }

    /// Computes `convolution` into `output`. It uses fewer threads if the budget has no room for all,
    /// which changes no bit: the sums are exact.
    pub fn convolve(
        &self,
        scheduler: &Scheduler,
        convolution: &Convolution<'_>,
        output: &mut [f32],
    ) -> Result<()> {
        let free_bytes = self.pool.limit_bytes() - self.pool.used_bytes();
        let allocated_bytes = |threads| scheduler.convolution_bytes(convolution, threads);
        let ideal_workspace_bytes =
            |threads: usize| threads.min(MAX_CONVOLUTION_WORKSPACES) * CONVOLUTION_WORKSPACE_BYTES;
        let mut threads = self.threads;
        while threads > 1 && allocated_bytes(threads) + ideal_workspace_bytes(threads) > free_bytes
        {
            threads /= 2;
        }

        let reserved_bytes = allocated_bytes(threads);
        let _room = self.pool.reserve(reserved_bytes, "a convolution's images and filters")?;
        let workspace_bytes = (free_bytes.saturating_sub(reserved_bytes))
            .clamp(MIN_WORKSPACE_BYTES, ideal_workspace_bytes(threads));
        let workspace = &mut self.pool.take(workspace_bytes, "packing")?;
        with_team(|team| {
            let resources = Resources { team, threads, workspace, watch: &|_| true };
            scheduler.convolve(convolution, output, resources);
        });
        Ok(())
    }

    /// Computes `layer` into `output`. Returns false if its kernels cannot, or the budget is too small for them.
    pub fn multiply_layer(
        &self,
        scheduler: &Scheduler,
        layer: &Layer<'_>,
        output: &mut [f32],
    ) -> Result<bool> {
        let free_bytes = self.pool.limit_bytes() - self.pool.used_bytes();
        let workspace_bytes = ideal_workspace_bytes(self.threads).min(free_bytes / 2);
        if workspace_bytes < MIN_WORKSPACE_BYTES {
            return Ok(false);
        }
        self.lend(workspace_bytes, |resources| scheduler.multiply_layer(layer, output, resources))
    }

    /// Lends `work` the threads, and a workspace of `workspace_bytes`.
    pub fn lend<T>(
        &self,
        workspace_bytes: usize,
        work: impl FnOnce(Resources<'_>) -> T,
    ) -> Result<T> {
        let free_bytes = self.pool.limit_bytes().saturating_sub(self.pool.used_bytes());
        let mut spare_bytes = free_bytes.saturating_sub(workspace_bytes);
        let workspace =
            &mut self.pool.take_workspace(workspace_bytes, self.threads, &mut spare_bytes)?;
        Ok(with_team(|team| {
            team.is_crowded = is_crowd(self.threads);
            team.block_sizes = BlockSizes::default();
            team.spare_bytes = spare_bytes;
            work(Resources { team, threads: self.threads, workspace, watch: &|_| true })
        }))
    }

    /// Calls `work` on each of `items`, on any of the threads.
    pub fn for_each<T>(
        &self,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        with_team(|team| {
            team.is_crowded = is_crowd(self.threads);
            team.par_for_each(self.threads, items, work);
        });
    }
}

impl Host for Pass {
    fn budget_bytes(&self) -> usize {
        self.pool.limit_bytes()
    }

    fn threads(&self) -> usize {
        self.threads
    }

    /// The team is borrowed only while it works, so the runs that read the input use the same one.
    fn with_team(&self, work: &mut dyn FnMut(&mut Team)) {
        with_team(work);
    }

    fn reserve(&self, bytes: usize, purpose: &str) -> Result<Room> {
        Ok(Room::new(self.pool.reserve(bytes, purpose)?))
    }
}

/// Consecutive elements of an array, when its axes are taken in some order.
pub struct Elements<'a> {
    /// The type that they are wanted in.
    pub dtype: DType,
    /// The array's shape.
    pub shape: &'a [usize],
    /// Its axes, from the slowest to the fastest.
    pub order: &'a [usize],
    /// The elements' numbers in that order.
    pub range: Range<usize>,
}

/// The part of one array that a pass has in memory.
pub struct Slab {
    pool: Pool,
    buffer: Option<Buffer>,
    /// What is in the buffer; `None` before the first read, and after one that failed.
    held: Option<Held>,
}

struct Held {
    dtype: DType,
    order: Vec<usize>,
    range: Range<usize>,
}

impl Held {
    fn contains(&self, wanted: &Elements<'_>) -> bool {
        self.dtype == wanted.dtype
            && self.order == wanted.order
            && self.range.start <= wanted.range.start
            && wanted.range.end <= self.range.end
    }
}

impl Slab {
    /// The bytes of `wanted`. They are computed only if the slab does not hold them already, so an
    /// array that fits one slab is read once, however many passes go over it.
    ///
    /// `compute` is asked for boxes of the array *transposed* to `wanted.order`.
    pub fn read(&mut self, wanted: &Elements<'_>, compute: ComputeBox<'_>) -> Result<&[u8]> {
        let first_held = match &self.held {
            Some(held) if held.contains(wanted) => held.range.start,
            _ => {
                self.fill(wanted, compute)?;
                wanted.range.start
            }
        };
        let size = wanted.dtype.size();
        let bytes = self.buffer.as_deref().unwrap_or_default();
        Ok(&bytes[(wanted.range.start - first_held) * size..][..wanted.range.len() * size])
    }

    /// A run of elements is a few boxes. In a 4 × 10 matrix, the elements 7..33 are the end of row 0,
    /// the rows 1 and 2, and the start of row 3.
    fn fill(&mut self, wanted: &Elements<'_>, compute: ComputeBox<'_>) -> Result<()> {
        let Elements { dtype, order, .. } = *wanted;
        let range = wanted.range.clone();
        let shape: Vec<usize> = order.iter().map(|&axis| wanted.shape[axis]).collect();
        self.held = None;
        let buffer = self.buffer_of(range.len() * dtype.size())?;
        let mut next = range.start;
        while next < range.end {
            let region = Region::first_box(&shape, next..range.end);
            let bytes = &mut buffer[(next - range.start) * dtype.size()..];
            compute(&region, ViewMut { bytes, layout: Layout::row_major(dtype, &region.shape) })?;
            next += region.len();
        }
        self.held = Some(Held { dtype, order: order.into(), range });
        Ok(())
    }

    /// A buffer of at least `len` bytes. One that is too small goes back to the pool first.
    fn buffer_of(&mut self, len: usize) -> Result<&mut Buffer> {
        let large_enough = self.buffer.take().filter(|buffer| buffer.len() >= len);
        let buffer = match large_enough {
            Some(buffer) => buffer,
            None => self.pool.take(len, "a slab of the input")?,
        };
        Ok(self.buffer.insert(buffer))
    }
}
