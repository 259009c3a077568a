//! The present tile of each term, and the reads that fetch the next ones.

use std::collections::VecDeque;
use std::sync::Arc;

use einstream_plan::Stage;
use einstream_store::{Backing, Source};
use einstream_tensor::{Dims, Encoded, Layout, Region, Result, View, ViewMut, is_all_zero};

use crate::event::{Event, Events};
use crate::io::{Io, Ticket, Transfer};
use crate::pool::{Buffer, Filling, Pool};
use crate::registry::{NextUse, Registry, State};

/// A zero of any type.
static ZERO: [u8; 16] = [0; 16];

/// By term: the array of each load, seen through its views.
pub type Loads<'a> = [Option<Box<dyn Source + 'a>>];

#[derive(Clone)]
enum Bytes<'a> {
    Zero,
    Borrowed(&'a [u8]),
    Encoded(&'a dyn Encoded),
    Pinned(Arc<Buffer>),
}

/// A box of a load, or the result of a step.
#[derive(Clone)]
struct Tile<'a> {
    bytes: Bytes<'a>,
    layout: Layout,
}

impl Tile<'_> {
    fn zero(layout: Layout) -> Self {
        let strides = Dims::from_elem(0, layout.shape.len());
        Self { bytes: Bytes::Zero, layout: Layout { strides, ..layout } }
    }
}

/// A read that has been drawn from the plan.
struct Read {
    region: Region,
    next_use: Option<NextUse>,
}

enum Fetch<'a> {
    Ready(Tile<'a>),
    Reading(Filling, Layout, Ticket),
}

/// One term's tiles.
#[derive(Default)]
struct Slot<'a> {
    tile: Option<Tile<'a>>,
    /// The read that gave `tile`.
    read: Option<Read>,
    /// Later reads that have a buffer, and after them those that wait for one.
    fetching: VecDeque<(Read, Fetch<'a>)>,
    waiting: VecDeque<Read>,
}

pub struct Tiles<'a, 'io> {
    stage: &'a Stage,
    loads: &'a Loads<'a>,
    io: &'io Io<'a>,
    pool: &'io Pool,
    registry: Registry,
    /// Whether tasks may be skipped, so that the order of reads is not known.
    is_sparse: bool,
    slots: Vec<Slot<'a>>,
}

impl<'a, 'io> Tiles<'a, 'io> {
    pub fn new(stage: &'a Stage, loads: &'a Loads<'a>, io: &'io Io<'a>, pool: &'io Pool) -> Self {
        let slots = stage.terms.iter().map(|_| Slot::default()).collect();
        let is_sparse = loads.iter().flatten().any(|source| source.info().is_sparse());
        Self {
            stage,
            loads,
            io,
            pool,
            registry: Registry::new(stage.cache_bytes),
            is_sparse,
            slots,
        }
    }

    fn source(&self, term: usize) -> &'a dyn Source {
        self.loads[term].as_deref().expect("only loads are read")
    }

    /// Notes a read that is coming, and starts it if its term has a buffer free.
    pub fn announce(&mut self, term: usize, region: &Region, next_use: Option<f64>) -> Result<()> {
        if self.stage.placements[term].buffers > 0 {
            let next_use = next_use
                .map(|time| if self.is_sparse { NextUse::Unknown } else { NextUse::At(time) });
            self.slots[term].waiting.push_back(Read { region: region.clone(), next_use });
        }
        self.prefetch(term)
    }

    fn prefetch(&mut self, term: usize) -> Result<()> {
        let is_free = |slot: &Slot<'_>| {
            slot.fetching.len() + usize::from(slot.tile.is_some())
                < self.stage.placements[term].buffers
        };
        while is_free(&self.slots[term])
            && let Some(read) = self.slots[term].waiting.pop_front()
        {
            let source = self.source(term);
            let layout =
                Layout::dense(source.info().dtype, &read.region.shape, &source.info().order);
            let fetch = match self.registry.claim(term, &read.region, source) {
                State::Resident(buffer) => {
                    Fetch::Ready(Tile { bytes: Bytes::Pinned(buffer), layout })
                }
                State::Zero => Fetch::Ready(Tile::zero(layout)),
                State::Stored => self.start_reading(term, &read.region, layout)?,
            };
            self.slots[term].fetching.push_back((read, fetch));
        }
        Ok(())
    }

    fn start_reading(&self, term: usize, region: &Region, layout: Layout) -> Result<Fetch<'a>> {
        let source = self.source(term);
        let mut filling = Filling::new(
            self.pool.take(self.stage.placements[term].buffer_bytes, "an input's tile")?,
        );
        let transfers = self.io.parts(region, source.info()).into_iter().map(|region| {
            let layout = Layout { shape: region.shape.clone(), ..layout.clone() };
            let mut part = filling.next_part(region.len() * layout.dtype.size());
            Box::new(move |workspace: &mut [u8]| {
                source.read(&region, ViewMut { bytes: part.bytes(), layout }, workspace)
            }) as Transfer<'a>
        });
        let ticket = self.io.submit(crate::Activity::Read, transfers);
        Ok(Fetch::Reading(filling, layout, ticket))
    }

    /// Makes the next announced read, which is of `region`, the present tile of its load.
    pub fn arrive(&mut self, term: usize, region: &Region, events: &Events<'_>) -> Result<()> {
        self.release(term)?;
        let source = self.source(term);
        let tile = match (self.stage.placements[term].twin, source.backing(), &source.info().layout)
        {
            (Some(_), ..) => return Ok(()),
            (_, Some(Backing::Encoded(encoded)), Some(layout)) => {
                Tile { bytes: Bytes::Encoded(encoded), layout: layout.slice(region) }
            }
            (_, Some(Backing::Memory(bytes)), Some(layout)) => {
                Tile { bytes: Bytes::Borrowed(bytes), layout: layout.slice(region) }
            }
            _ => {
                let (read, fetch) =
                    self.slots[term].fetching.pop_front().expect("the read was announced");
                self.slots[term].read = Some(read);
                match fetch {
                    Fetch::Ready(tile) => tile,
                    Fetch::Reading(filling, layout, ticket) => {
                        events.emit(Event::Read(ticket.wait(events)?))?;
                        let buffer =
                            filling.finish().expect("a transfer drops its part before it reports");
                        if is_all_zero(&buffer[..region.len() * layout.dtype.size()]) {
                            self.registry.found_zero(term, region);
                            Tile::zero(layout)
                        } else {
                            Tile { bytes: Bytes::Pinned(Arc::new(buffer)), layout }
                        }
                    }
                }
            }
        };
        self.slots[term].tile = Some(tile);
        Ok(())
    }

    /// Unpins a term's tile, which frees its buffer for the next read.
    pub fn release(&mut self, term: usize) -> Result<()> {
        let slot = &mut self.slots[term];
        if let (
            Some(Tile { bytes: Bytes::Pinned(buffer), .. }),
            Some(Read { region, next_use: Some(next_use) }),
        ) = (slot.tile.take(), slot.read.take())
        {
            self.registry.release(term, &region, buffer, next_use);
        }
        self.prefetch(term)
    }

    /// A term's present tile.
    pub fn view(&self, term: usize) -> View<'_> {
        let holder = self.stage.placements[term].twin.unwrap_or(term);
        let Tile { bytes, layout } =
            self.slots[holder].tile.as_ref().expect("an earlier task made the tile");
        let bytes = match bytes {
            Bytes::Zero => &ZERO[..],
            Bytes::Encoded(_) => &[],
            Bytes::Borrowed(bytes) => *bytes,
            Bytes::Pinned(buffer) => &buffer[..],
        };
        View { bytes, layout: layout.clone() }
    }

    /// The decoder that stands in for the bytes of a load's present tile, if one does.
    pub fn encoding(&self, term: usize) -> Option<&'a dyn Encoded> {
        if let Bytes::Encoded(encoded) = self.slots[term].tile.as_ref()?.bytes {
            Some(encoded)
        } else {
            None
        }
    }

    /// Whether a load's present tile is zero.
    pub fn is_zero(&self, term: usize) -> bool {
        let holder = self.stage.placements[term].twin.unwrap_or(term);
        matches!(self.slots[holder].tile, Some(Tile { bytes: Bytes::Zero, .. }))
    }

    /// Takes away a step's tile, to add to it or to write it.
    pub fn take(&mut self, term: usize) -> Option<(Buffer, Layout)> {
        match self.slots[term].tile.take()? {
            Tile { bytes: Bytes::Pinned(buffer), layout } => {
                Some((Arc::into_inner(buffer)?, layout))
            }
            _ => None,
        }
    }

    /// Makes `buffer` a step's tile.
    pub fn put(&mut self, term: usize, buffer: Buffer, layout: Layout) {
        self.slots[term].tile = Some(Tile { bytes: Bytes::Pinned(Arc::new(buffer)), layout });
    }
}
