//! What becomes of the result's tile: it is written behind, and noted in the journal.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};

use einstream_plan::{Mirror, Stage};
use einstream_store::Sink;
use einstream_tensor::{Error, ErrorKind, Layout, Region, Result, View};

use super::{Executor, History, StageRun, Target, target_loops};
use crate::event::Event;
use crate::io::{Transfer, logged, parts_to_write};
use crate::journal::{self, Journal};
use crate::pool::{Buffer, Pool};
use crate::tiles::StepTile;
use crate::timeline::Activity;

/// The result's tile once it is complete. Its buffer is free when all that write it are done.
pub struct FinishedTile {
    buffer: Arc<Buffer>,
    /// With an axis for each of the target's.
    layout: Layout,
}

impl FinishedTile {
    pub fn new(stage: &Stage, tile: StepTile) -> Self {
        // The tile has an axis for each label.
        let positions = target_loops(stage);
        let shape = positions
            .iter()
            .map(|position| position.map_or(1, |at| tile.layout.shape[at]))
            .collect();
        let strides = positions
            .iter()
            .map(|position| position.map_or(0, |at| tile.layout.strides[at]))
            .collect();
        Self { buffer: Arc::new(tile.buffer), layout: Layout { shape, strides, ..tile.layout } }
    }
}

/// A unit whose parts several I/O threads write.
struct UnitWrite<'a> {
    buffer: Arc<Buffer>,
    number: usize,
    journal: Option<&'a Journal<'a>>,
    /// The sum of the checksums of the parts that are written.
    checksum: AtomicU32,
    parts_left: AtomicUsize,
}

impl UnitWrite<'_> {
    /// Notes that a part is written. The last part records the unit.
    fn part_is_written(&self, checksum: impl FnOnce() -> u32) -> Result<()> {
        let Some(journal) = self.journal else { return Ok(()) };
        self.checksum.fetch_add(checksum(), SeqCst);
        if self.parts_left.fetch_sub(1, SeqCst) == 1 {
            journal.record_unit(self.number, self.checksum.load(SeqCst))?;
        }
        Ok(())
    }
}

impl<'a> StageRun<'a, '_> {
    /// The transfers that write the result's `tile` to `region` of `sink`, as the unit `number`.
    pub fn unit_transfers(
        &self,
        sink: &'a dyn Sink,
        region: &Region,
        number: usize,
        tile: &FinishedTile,
    ) -> Vec<Transfer<'a>> {
        let parts = parts_to_write(region, sink.info(), self.io_threads);
        let unit = Arc::new(UnitWrite {
            buffer: Arc::clone(&tile.buffer),
            number,
            journal: self.history.journal,
            checksum: AtomicU32::new(0),
            parts_left: AtomicUsize::new(parts.len()),
        });
        let gauge = self.gauges.for_transfers(self.stage.result());
        let mut transfers = Vec::with_capacity(parts.len());
        for (index, part) in parts.into_iter().enumerate() {
            let unit = Arc::clone(&unit);
            let layout = tile.layout.slice(&part.relative_to(region));
            transfers.push(logged(part.len() * layout.dtype.size(), move |workspace| {
                let data = View { bytes: &unit.buffer, layout };
                let bytes_written = sink.write(&part, &data, workspace)?;
                if let Some(gauge) = gauge {
                    gauge.add(&data);
                }
                unit.part_is_written(|| journal::part_checksum(index, sink, &part, &data))?;
                Ok(bytes_written)
            }));
        }
        transfers
    }

    /// The partial sum that an earlier run saved, as a tile of `shape` from `pool`.
    pub fn saved_sum(&self, pool: &Pool, shape: &[usize]) -> Result<StepTile> {
        let result = self.stage.result();
        let mut buffer = pool.take(self.stage.placements[result].buffer_bytes, "a saved sum")?;
        let History { recovered, journal } = self.history;
        let is_intact = match (journal, recovered.partial) {
            (Some(journal), Some(record)) => journal.load_sum(&record, &mut buffer),
            _ => false,
        };
        if !is_intact {
            let message = "a saved sum changed while the run was resuming";
            return Err(Error::new(ErrorKind::Io, message));
        }
        Ok(StepTile { buffer, layout: Layout::row_major(self.stage.terms[result].dtype, shape) })
    }
}

impl Executor<'_, '_, '_> {
    /// Hands the result's tile, which is `region` of the target and its `mirrors`, to the I/O threads.
    pub(super) fn start_writing(&mut self, region: &Region, mirrors: &[Mirror]) {
        // A target in memory has the result already, and a unit of zeros may have no tile.
        let Target::Sink(sink) = self.target else { return };
        let Some(tile) = self.tiles.take(self.stage.result()) else { return };
        let tile = FinishedTile::new(self.stage, tile);
        let transfers_of = |region, tile| {
            self.run.unit_transfers(sink, region, self.zero_units.number_of(region), &tile)
        };
        let mut transfers = Vec::new();
        for Mirror { region, axes } in mirrors {
            transfers.extend(transfers_of(
                region,
                FinishedTile { buffer: Arc::clone(&tile.buffer), layout: tile.layout.select(axes) },
            ));
        }
        transfers.extend(transfers_of(region, tile));
        self.writes.push_back(self.io.submit(Activity::Write, transfers));
    }

    /// Waits until at most `allowed` units are still being written.
    pub fn await_writes(&mut self, allowed: usize) -> Result<()> {
        while self.writes.len() > allowed
            && let Some(ticket) = self.writes.pop_front()
        {
            let bytes_written = ticket.wait(self.events)?;
            self.events.emit(Event::Wrote(bytes_written))?;
        }
        Ok(())
    }

    /// Saves the result's partial sum after `turns` of its loops, if much work would be lost without.
    pub(super) fn save_sum_if_due(&self, region: &Region, turns: usize) {
        let Some(journal) = self.run.history.journal else { return };
        // The sum that an earlier run saved must stay until it is taken up.
        if self.awaits_restoring {
            return;
        }
        let bytes = self.tiles.view(self.stage.result()).bytes;
        if journal.is_sum_due(bytes.len()) {
            journal.save_sum(self.unit_of(region), turns, bytes);
        }
    }

    /// Makes the partial sum that an earlier run saved the result's tile.
    pub(super) fn restore_sum(&mut self, region: &Region) -> Result<()> {
        self.await_writes(0)?;
        self.awaits_restoring = false;
        let sum = self.run.saved_sum(self.compute.pool, &region.shape)?;
        self.tiles.put(self.stage.result(), sum);
        Ok(())
    }
}
