//! Finding what of an earlier run's work is still good.
//!
//! The journal is never synced, so after a power cut it may list a unit whose bytes never reached the
//! disk. Each listed unit is therefore read back, and kept only if it matches its checksum.

use einstream_plan::Stage;
use einstream_store::Sink;
use einstream_tensor::{ErrorKind, Layout, Region, Result, View, ViewMut};

use crate::event::{Event, Events, work_of};
use crate::io::parts_to_write;
use crate::journal::{Journal, Record, part_checksum};
use crate::pool::Pool;
use crate::unit_set::UnitSet;

/// The work on a plan's last stage that need not be done again.
pub struct Recovered {
    /// The units that are written.
    pub units: UnitSet,
    /// A unit that is begun, and whose partial sum is saved.
    pub partial: Option<Record>,
}

impl Recovered {
    pub fn nothing(stage: &Stage) -> Self {
        Self { units: UnitSet::new(stage), partial: None }
    }

    pub fn is_complete(&self) -> bool {
        self.units.count() == self.units.total()
    }
}

/// A plan's last stage, and what earlier runs left of it.
pub struct Recovery<'a, 'observer> {
    pub stage: &'a Stage,
    pub journal: &'a Journal<'a>,
    pub sink: &'a dyn Sink,
    /// A unit's checksum depends on the parts that it was written in, and those on this.
    pub io_threads: usize,
    pub io_workspace: &'a mut [u8],
    pub events: &'a Events<'observer>,
}

impl Recovery<'_, '_> {
    /// Checks all that the journal lists against what is in the sink.
    pub fn check(mut self, pool: &Pool) -> Result<Recovered> {
        let Self { stage, journal, events, .. } = self;
        let mut units = UnitSet::new(stage);
        let unit_bytes = stage.placements[stage.result()].buffer_bytes;
        let mut buffer = pool.take(unit_bytes, "checking a unit")?;
        let last_partial = journal.replay(|record| {
            let unit = record.unit as usize;
            if unit < units.total()
                && !units.contains(unit)
                && self.checksum_of(&units.region_of(unit), &mut buffer)? == Some(record.checksum)
            {
                units.insert(unit);
            }
            events.check()
        })?;
        let partial = last_partial.filter(|record| {
            !units.contains(record.unit as usize) && journal.load_sum(record, &mut buffer)
        });

        events.emit(Event::Reused(units.count() as u64 + u64::from(partial.is_some())))?;
        events.advance(work_of(stage) * units.count() as f64 / units.total() as f64);
        Ok(Recovered { units, partial })
    }

    /// The checksum of `region` as the sink has it, or `None` if that cannot be read.
    fn checksum_of(&mut self, region: &Region, buffer: &mut [u8]) -> Result<Option<u32>> {
        let info = self.sink.info();
        let mut sum = 0u32;
        for (index, part) in parts_to_write(region, info, self.io_threads).iter().enumerate() {
            let layout = Layout::dense(info.dtype, &part.shape, &info.order);
            let into = ViewMut { bytes: buffer, layout: layout.clone() };
            let bytes_read = match self.sink.read_back(part, into, self.io_workspace) {
                Ok(bytes_read) => bytes_read,
                Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
                Err(_) => return Ok(None),
            };
            self.events.advance(0.0);
            self.events.emit(Event::Read(bytes_read))?;
            sum = sum.wrapping_add(part_checksum(
                index,
                self.sink,
                part,
                &View { bytes: buffer, layout },
            ));
        }
        Ok(Some(sum))
    }
}
