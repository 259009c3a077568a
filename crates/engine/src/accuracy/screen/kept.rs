//! The norms of the cells of a screened job's result, which is likely to be the operand of another. They are
//! measured as it is written and kept with its file, so that the next job needs no survey.

use std::sync::{Mutex, PoisonError};

use einstream_backend::Scheduler;
use einstream_runtime::sum_of_squares;
use einstream_store::{Location, PartNorms, Sink, Site, fingerprint};
use einstream_tensor::{ArrayInfo, Region, Result, View, ViewMut};

use super::grid::Cells;
use crate::array::Array;

/// A smaller result is surveyed in less time than it takes to keep its norms.
const MIN_BYTES: f64 = 16e6;

/// More norms would not fit where they are kept.
const MAX_CELL_COUNT: usize = 1 << 16;

/// What to keep of the `norms` of the cells of the result at `location`, which is like `info`.
pub fn norms_to_keep(norms: Vec<f64>, location: &Location, info: &ArrayInfo) -> PartNorms {
    PartNorms { key: key(location, info), norms }
}

/// The norms that were kept with `array`, if they still hold.
pub fn kept_norms(array: &Array<'_>) -> Option<Vec<f64>> {
    let file = array.file().filter(|file| !file.is_indirect && !file.absolute.is_remote())?;
    let count = Cells::of(array.info()).count();
    Site::of(&file.absolute).ok()?.part_norms(
        &file.origins,
        key(&file.absolute, array.info()),
        count,
    )
}

fn key(location: &Location, info: &ArrayInfo) -> u64 {
    let name = location.name().unwrap_or_default().trim_matches('/');
    fingerprint(&(name, info.dtype.size(), &info.shape, Cells::of(info).shape))
}

/// A sink that measures what is written to it. What a retry writes again is counted twice, which only loosens
/// the bounds.
pub struct Measuring<'a> {
    sink: &'a dyn Sink,
    scheduler: &'a Scheduler,
    cells: Cells,
    /// By cell: the sum of its squares.
    squares: Mutex<Vec<f64>>,
}

impl<'a> Measuring<'a> {
    /// `None` if the norms of `sink` are not worth keeping.
    pub fn new(sink: &'a dyn Sink, scheduler: &'a Scheduler) -> Option<Self> {
        let cells = Cells::of(sink.info());
        let count = cells.count();
        (sink.info().bytes() >= MIN_BYTES && count <= MAX_CELL_COUNT).then(|| Self {
            sink,
            scheduler,
            cells,
            squares: Mutex::new(vec![0.0; count]),
        })
    }

    /// The norms of what this run has written.
    pub fn into_norms(self) -> Vec<f64> {
        let squares = self.squares.into_inner().unwrap_or_else(PoisonError::into_inner);
        squares.into_iter().map(f64::sqrt).collect()
    }
}

impl Sink for Measuring<'_> {
    fn info(&self) -> &ArrayInfo {
        self.sink.info()
    }

    fn starts_as_zeros(&self) -> bool {
        self.sink.starts_as_zeros()
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        for part in region.pieces(&self.cells.shape) {
            let sum = sum_of_squares(self.scheduler, &data.slice(&part.relative_to(region)));
            let number = self.cells.number(&part.cells(&self.cells.shape).start);
            self.squares.lock().unwrap_or_else(PoisonError::into_inner)[number] += sum;
        }
        self.sink.write(region, data, workspace)
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.sink.read_back(region, into, workspace)
    }
}
