//! A survey: one pass over an array, for the norm of each cell of a grid on it. Screening needs those.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

use einstream_backend::Scheduler;
use einstream_store::{Backing, Source};
use einstream_tensor::{DType, Dims, Error, Layout, Medium, Region, Result, View, ViewMut};

use crate::gauge::sum_of_squares;
use crate::pool::Pool;
use crate::teams::with_team;

/// An array is read in pieces of about this size, which are measured while they are in the cache.
const PIECE_BYTES: usize = 512 << 10;

/// Measures boxes of arrays, under a budget.
pub struct Survey<'a> {
    /// What computes.
    pub scheduler: &'a Scheduler,
    /// The most threads.
    pub threads: usize,
    /// The most bytes to hold.
    pub budget_bytes: usize,
    /// Asked now and then, on the calling thread, whether to go on.
    pub goes_on: &'a mut (dyn FnMut() -> bool + Send),
}

/// What a survey has found, and what it cost.
pub struct Measured {
    /// The norms.
    pub norms: Vec<f64>,
    /// Bytes read from files.
    pub bytes_read: u64,
    /// The most memory that it held.
    pub peak_bytes: usize,
}

impl Survey<'_> {
    /// The norm of each cell of `source`, in row-major order. A `cell` must be a whole number of its chunks.
    pub fn cells(&mut self, source: &dyn Source, cell: &[usize]) -> Result<Measured> {
        let info = source.info();
        let whole = Region::whole(&info.shape);
        let grid = Layout::row_major(DType::U8, &whole.cells(cell).shape);
        // One thread adds up each cell, so the norms have the same bits in every run. It takes a row of
        // cells, which lie together in a file.
        let mut row = Dims::from(cell);
        if let [_, .., fastest] = info.order[..] {
            row[fastest] = info.shape[fastest];
        }
        let rows: Vec<Region> = whole.pieces(&row).collect();
        let number_of = |_, part: &Region| grid.position(&part.cells(cell).start);
        self.measure(source, &rows, cell, grid.shape.iter().product(), &number_of)
    }

    /// The norm of each of `boxes` of `source`.
    pub fn boxes(&mut self, source: &dyn Source, boxes: &[Region]) -> Result<Measured> {
        self.measure(source, boxes, &source.info().shape, boxes.len(), &|number, _| number)
    }

    /// Reads `boxes`, and cuts them at the edges of each `cell`. The squares of each part go to the one of
    /// `count` norms that `number_of` gives for the number of the box, and the part.
    fn measure(
        &mut self,
        source: &dyn Source,
        boxes: &[Region],
        cell: &[usize],
        count: usize,
        number_of: &(dyn Fn(usize, &Region) -> usize + Sync),
    ) -> Result<Measured> {
        let info = source.info();
        let piece = piece_shape(source);
        let piece_bytes = piece.iter().product::<usize>() * info.dtype.size();
        let pool = Pool::for_budget(self.budget_bytes);
        let _index =
            pool.reserve(info.index_bytes + count * size_of::<f64>(), "a survey's tables")?;
        let affordable =
            (pool.limit_bytes() - pool.used_bytes()) / (piece_bytes + info.workspace_bytes);
        let threads = if source.needs_calling_thread() {
            1
        } else {
            self.threads.min(affordable).min(boxes.len()).max(1)
        };
        let mut rooms = Vec::with_capacity(threads);
        for _ in 0..threads {
            rooms.push((
                pool.take(piece_bytes, "a survey")?,
                pool.take(info.workspace_bytes, "reading")?,
            ));
        }

        let squares = Mutex::new(vec![0.0; count]);
        let bytes_read = AtomicU64::new(0);
        let next_box = AtomicUsize::new(0);
        let first_error = OnceLock::new();
        let caller = std::thread::current().id();
        let goes_on = Mutex::new(&mut *self.goes_on);
        let scheduler = self.scheduler;
        let measure_piece = |number: usize,
                             piece: &Region,
                             bytes: &mut [u8],
                             workspace: &mut [u8]|
         -> Result<()> {
            if std::thread::current().id() == caller
                && !goes_on.lock().unwrap_or_else(PoisonError::into_inner)()
            {
                return Err(Error::stopped());
            }
            let values = match (source.backing(), &info.layout) {
                (Some(Backing::Memory(bytes)), Some(layout)) => {
                    View { bytes, layout: layout.slice(piece) }
                }
                _ => {
                    let layout = Layout::dense(info.dtype, &piece.shape, &info.order);
                    bytes_read.fetch_add(
                        source.read(piece, ViewMut { bytes, layout: layout.clone() }, workspace)?,
                        Relaxed,
                    );
                    View { bytes, layout }
                }
            };
            for part in piece.pieces(cell) {
                let sum = sum_of_squares(scheduler, &values.slice(&part.relative_to(piece)));
                squares.lock().unwrap_or_else(PoisonError::into_inner)[number_of(number, &part)] +=
                    sum;
            }
            Ok(())
        };
        with_team(|team| {
            team.par_for_each(threads, rooms.iter_mut(), |(bytes, workspace)| {
                let numbers = std::iter::repeat_with(|| next_box.fetch_add(1, Relaxed))
                    .take_while(|&number| number < boxes.len());
                let pieces = numbers.flat_map(|number| {
                    boxes[number].pieces(&piece).map(move |piece| (number, piece))
                });
                for (number, piece) in pieces
                    .take_while(|_| first_error.get().is_none())
                    .filter(|(_, piece)| !source.is_zero(piece))
                {
                    if let Err(error) = measure_piece(number, &piece, bytes, workspace) {
                        _ = first_error.set(error);
                    }
                }
            });
        });
        source.rest();
        if let Some(error) = first_error.into_inner() {
            return Err(error);
        }
        let norms = squares
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner)
            .into_iter()
            .map(f64::sqrt)
            .collect();
        Ok(Measured { norms, bytes_read: bytes_read.into_inner(), peak_bytes: pool.peak_bytes() })
    }
}

/// The boxes that `source` is read in: its chunks if they are decoded whole, and else runs of it.
fn piece_shape(source: &dyn Source) -> Dims<usize> {
    let info = source.info();
    let mut shape = info.chunks.clone().unwrap_or_else(|| info.shape.clone());
    if info.medium != Medium::Coded || info.chunks.is_none() {
        let mut len = PIECE_BYTES / info.dtype.size();
        for &axis in info.order.iter().rev() {
            shape[axis] = shape[axis].clamp(1, len);
            len /= shape[axis];
        }
    }
    shape
}
