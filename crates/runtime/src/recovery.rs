//! What of an earlier run's work is still good.

use einstream_plan::{Plan, Stage};
use einstream_store::Sink;
use einstream_tensor::{Layout, Region, Result, View, ViewMut};

use crate::event::{Event, Events};
use crate::io::parts;
use crate::journal::{Journal, Record, checksum};
use crate::pool::Pool;
use crate::tile_map::TileMap;

/// The work on a plan's last stage that need not be done again.
pub struct Recovered {
    pub units: TileMap,
    /// A unit that is begun.
    pub partial: Option<Record>,
}

impl Recovered {
    pub fn nothing(stage: &Stage) -> Self {
        Self { units: TileMap::new(stage), partial: None }
    }

    /// Checks all that the journal lists against what is in `sink`.
    pub fn check(
        (plan, stage): (&Plan, &Stage),
        (journal, sink): (&Journal<'_>, &dyn Sink),
        workspace: &mut [u8],
        (pool, events): (&Pool, &Events<'_>),
    ) -> Result<Self> {
        let (mut units, info) = (TileMap::new(stage), sink.info());
        let result = &stage.placements[stage.terms.len() - 1];
        let mut bytes = pool.take(result.buffer_bytes, "checking a unit")?;
        let mut checksum_of = |region: &Region| {
            let mut sum = 0u32;
            for (index, part) in parts(region, info, plan.io_threads).iter().enumerate() {
                let layout = Layout::dense(info.dtype, &part.shape, &info.order);
                let into = ViewMut { bytes: &mut bytes, layout: layout.clone() };
                // What cannot be read is computed again.
                let read = sink.read_back(part, into, workspace).ok()?;
                events.advance(0.0).then(|| events.emit(Event::Read(read)))?.ok()?;
                sum = sum.wrapping_add(checksum(index, &View { bytes: &bytes, layout }));
            }
            Some(sum)
        };
        let partial = journal.replay(|record| {
            let unit = record.unit as usize;
            if unit < units.capacity()
                && !units.contains(unit)
                && checksum_of(&units.region(unit)) == Some(record.checksum)
            {
                units.insert(unit);
            }
            events.check()
        })?;
        let partial = partial.filter(|record| {
            !units.contains(record.unit as usize) && journal.load_sum(record, &mut bytes)
        });
        events.emit(Event::Reused(units.count() as u64 + u64::from(partial.is_some())))?;
        events.advance(Events::work_of(stage) * units.count() as f64 / units.capacity() as f64);
        Ok(Self { units, partial })
    }
}
