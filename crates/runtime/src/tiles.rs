//! The present tile of each term, and the reads that fetch the next ones.
//!
//! A read of a load goes through four states. The plan gives the load a number of buffers, usually
//! two, and the middle two states each hold one:
//!
//! ```text
//!          announce           a buffer is free            arrive            release
//! (window) -------> waiting ------------------> fetching -------> present --------> cached or freed
//! ```
//!
//! An array in memory needs none of this: its tile is a view of it. A quantized array in a file is decoded as it
//! is read, unless only products use it and the tile is whole lines. Its buffer then holds the codes.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use einstream_plan::Stage;
use einstream_store::{Backing, Source};
use einstream_tensor::{Dims, Encoded, Layout, Operation, Region, Result, View, is_all_zero};

use crate::event::{Event, Events};
use crate::gauge::Gauges;
use crate::io::{Io, Ticket, logged};
use crate::pool::{Buffer, Filling, Pool};
use crate::reading::Reader;
use crate::tile_cache::{Lookup, NextUse, TileCache};
use crate::timeline::Activity;

/// A zero of any type. With all its strides zero, it stands for a whole tile.
static ZERO: [u8; 16] = [0; 16];

/// By term: the array of each load, seen through its views.
pub type Loads<'a> = [Option<Box<dyn Source + 'a>>];

/// The tile of a step, while it is being computed or written.
pub struct StepTile {
    pub buffer: Buffer,
    /// Row-major, with an axis for each of the step's labels.
    pub layout: Layout,
}

/// Where a tile's elements are.
enum Elements<'a> {
    /// Nowhere, since all are zero.
    Zero,
    /// In an array in memory.
    Borrowed(&'a [u8]),
    /// In a quantized array in memory, behind this decoder.
    Encoded(&'a dyn Encoded),
    /// In a buffer of the pool, which cannot be evicted meanwhile.
    Pinned(Buffer),
    /// In such a buffer, as the codes of these lines of a quantized array.
    Coded(Buffer, Range<usize>),
    /// In such a buffer, which is remembered for the rest of an orbit.
    Remembered(Rc<Buffer>),
}

/// A box of a load, or the result of a step.
struct Tile<'a> {
    elements: Elements<'a>,
    layout: Layout,
}

impl Tile<'_> {
    fn zero(layout: Layout) -> Self {
        let strides = Dims::from_elem(0, layout.shape.len());
        Self { elements: Elements::Zero, layout: Layout { strides, ..layout } }
    }
}

/// A read that has been announced.
struct Read {
    region: Region,
    /// `None` if the box is not read again.
    next_use: Option<NextUse>,
    /// Whether an earlier turn needed the box too.
    is_repeat: bool,
}

/// A read that has its buffer.
enum Fetch<'a> {
    /// The tile was cached, or is zero.
    Ready(Tile<'a>),
    Reading {
        filling: Filling,
        layout: Layout,
        ticket: Ticket,
    },
}

/// One term's tiles.
#[derive(Default)]
struct Slot<'a> {
    present: Option<Tile<'a>>,
    /// The read that gave the present tile.
    present_read: Option<Read>,
    /// The next reads, which have buffers.
    fetching: VecDeque<(Read, Fetch<'a>)>,
    /// The reads after those, which wait for buffers.
    waiting: VecDeque<Read>,
    /// How many of the first of those its server has been asked for.
    expected: usize,
    /// If it is the first of an orbit class: the tiles that the class has made in the present orbit.
    remembered: Vec<(Option<Rc<Buffer>>, Layout)>,
}

impl Slot<'_> {
    fn buffers_in_use(&self) -> usize {
        self.fetching.len() + usize::from(self.present.is_some())
    }
}

/// The tiles of all of a stage's terms.
pub struct Tiles<'a, 'io> {
    stage: &'a Stage,
    loads: &'a Loads<'a>,
    gauges: &'a Gauges<'a>,
    io: &'io Io<'a, 'io>,
    pool: &'io Pool,
    cache: TileCache,
    /// Whether tasks may be skipped, so that the order of reads is not known.
    is_sparse: bool,
    /// By term.
    slots: Vec<Slot<'a>>,
}

impl<'a, 'io> Tiles<'a, 'io> {
    pub fn new(
        stage: &'a Stage,
        loads: &'a Loads<'a>,
        gauges: &'a Gauges<'a>,
        io: &'io Io<'a, 'io>,
        pool: &'io Pool,
    ) -> Self {
        Self {
            stage,
            loads,
            gauges,
            io,
            pool,
            cache: TileCache::new(stage.cache_bytes),
            is_sparse: loads.iter().flatten().any(|source| source.info().is_sparse()),
            slots: stage.terms.iter().map(|_| Slot::default()).collect(),
        }
    }

    fn source(&self, term: usize) -> &'a dyn Source {
        self.loads[term].as_deref().expect("only loads are read")
    }

    /// The slot that has a term's tiles. In `X·Xᵀ`, the second `X` may use those of the first.
    fn holder(&self, term: usize) -> &Slot<'a> {
        &self.slots[self.stage.placements[term].twin.unwrap_or(term)]
    }

    /// The lines that `region` of a load is, if it is to be held as their codes.
    fn coded_lines(&self, term: usize, region: &Region) -> Option<Range<usize>> {
        let source = self.source(term);
        let stored = source.lines()?;
        let info = source.info();
        let run = Layout::dense(info.dtype, &info.shape, &info.order).slice(region);
        let start = run.offset / info.dtype.size();
        let len = stored.format().len;
        let is_whole_lines = run.run_bytes() == region.len() * info.dtype.size()
            && start.is_multiple_of(len)
            && region.len().is_multiple_of(len);

        let Stage { terms, placements, .. } = self.stage;
        let mut readers = terms
            .iter()
            .filter_map(|term| term.as_step())
            .filter(|step| step.inputs.contains(&term));
        let is_plain_factor = readers
            .all(|step| matches!(step.operation, Operation::Product { .. }))
            && placements[term].orbit_class.is_none()
            && placements.iter().all(|placement| placement.twin != Some(term))
            && self.gauges.for_transfers(term).is_none();
        let lines = start / len..(start + region.len()) / len;
        (is_whole_lines
            && is_plain_factor
            && stored.bytes(lines.len()) <= placements[term].buffer_bytes)
            .then_some(lines)
    }

    /// The tile that `buffer` holds, which is `region` of a load.
    fn read_tile(&self, term: usize, region: &Region, buffer: Buffer, layout: Layout) -> Tile<'a> {
        let elements = match self.coded_lines(term, region) {
            Some(lines) => Elements::Coded(buffer, lines),
            None => Elements::Pinned(buffer),
        };
        Tile { elements, layout }
    }

    /// Notes a read that is coming, and starts it if its term has a buffer free.
    pub fn announce(
        &mut self,
        term: usize,
        region: &Region,
        next_use: Option<f64>,
        is_repeat: bool,
    ) -> Result<()> {
        if self.stage.placements[term].buffers == 0 {
            return Ok(());
        }
        let next_use =
            next_use.map(|time| if self.is_sparse { NextUse::Unknown } else { NextUse::At(time) });
        self.slots[term].waiting.push_back(Read { region: region.clone(), next_use, is_repeat });
        self.fetch_ahead(term)
    }

    /// Has the server of a term's array asked for its waiting reads. That takes no buffer, and so hides more
    /// latency than all the buffers could. A box that was read before may be in the cache.
    fn ask_ahead(&mut self, term: usize) {
        if self.slots[term].waiting.is_empty() {
            return;
        }
        let source = self.source(term);
        let slot = &mut self.slots[term];
        while source.info().link.is_some()
            && let Some(read) = slot.waiting.get(slot.expected)
            && (read.is_repeat || source.expect(&read.region))
        {
            slot.expected += 1;
        }
    }

    /// Starts as many of a term's waiting reads as it has buffers free.
    fn fetch_ahead(&mut self, term: usize) -> Result<()> {
        self.ask_ahead(term);
        while self.slots[term].buffers_in_use() < self.stage.placements[term].buffers
            && let Some(read) = self.slots[term].waiting.pop_front()
        {
            self.slots[term].expected = self.slots[term].expected.saturating_sub(1);
            let source = self.source(term);
            let info = source.info();
            let layout = Layout::dense(info.dtype, &read.region.shape, &info.order);
            let fetch = match self.cache.take(term, &read.region, source) {
                Lookup::Cached(buffer) => {
                    Fetch::Ready(self.read_tile(term, &read.region, buffer, layout))
                }
                Lookup::Zero => Fetch::Ready(Tile::zero(layout)),
                Lookup::Stored => self.start_reading(term, &read, layout)?,
            };
            self.slots[term].fetching.push_back((read, fetch));
        }
        Ok(())
    }

    fn start_reading(&self, term: usize, read: &Read, layout: Layout) -> Result<Fetch<'a>> {
        let source = self.source(term);
        let buffer = self.pool.take(self.stage.placements[term].buffer_bytes, "an input's tile")?;
        let mut filling = Filling::new(buffer);
        let gauge = self.gauges.for_transfers(term).filter(|_| !read.is_repeat);
        let transfers = match source.lines().zip(self.coded_lines(term, &read.region)) {
            Some((stored, lines)) => {
                let bytes = stored.bytes(lines.len());
                let mut into = filling.next_part(bytes);
                vec![logged(bytes, move |workspace| {
                    stored.read_lines(lines, into.bytes(), workspace)
                })]
            }
            None => {
                Reader { source, gauge }.transfers(&read.region, &layout, &mut filling, self.io)
            }
        };
        let ticket = self.io.submit(Activity::Read, transfers);
        Ok(Fetch::Reading { filling, layout, ticket })
    }

    /// Makes the next announced read, which is of `region`, the present tile of its load.
    pub fn arrive(&mut self, term: usize, region: &Region, events: &Events<'_>) -> Result<()> {
        self.release(term)?;
        let source = self.source(term);
        let tile = match (source.backing(), &source.info().layout) {
            (Some(Backing::Encoded(decoder)), Some(layout)) => {
                Tile { elements: Elements::Encoded(decoder), layout: layout.slice(region) }
            }
            (Some(Backing::Memory(bytes)), Some(layout)) => {
                Tile { elements: Elements::Borrowed(bytes), layout: layout.slice(region) }
            }
            _ => self.await_fetch(term, region, events)?,
        };
        self.slots[term].present = Some(tile);
        self.remember(term);
        Ok(())
    }

    /// Keeps a term's present tile, which is complete, for the rest of the orbit, if the plan says so.
    pub fn remember(&mut self, term: usize) {
        let Some(class) = self.stage.placements[term].orbit_class else { return };
        let Tile { elements, layout } = self.slots[term].present.take().expect("the tile is made");
        let buffer =
            if let Elements::Pinned(buffer) = elements { Some(Rc::new(buffer)) } else { None };
        self.slots[class].remembered.push((buffer, layout));
        self.present_remembered(term, self.slots[class].remembered.len() - 1);
    }

    /// Makes the tile `number` that its orbit class remembers a term's present tile.
    pub fn recall(&mut self, term: usize, number: usize) -> Result<()> {
        self.release(term)?;
        self.present_remembered(term, number);
        Ok(())
    }

    fn present_remembered(&mut self, term: usize, number: usize) {
        let class = self.stage.placements[term].orbit_class.expect("only such terms remember");
        let (buffer, layout) = self.slots[class].remembered[number].clone();
        let elements = buffer.map_or(Elements::Zero, Elements::Remembered);
        self.slots[term].present = Some(Tile { elements, layout });
    }

    /// Frees all remembered tiles.
    pub fn forget(&mut self) -> Result<()> {
        for term in 0..self.slots.len() {
            if self.stage.placements[term].orbit_class.is_some() {
                self.slots[term].remembered.clear();
                self.release(term)?;
            }
        }
        Ok(())
    }

    /// Waits for the oldest of a term's fetches.
    fn await_fetch(
        &mut self,
        term: usize,
        region: &Region,
        events: &Events<'_>,
    ) -> Result<Tile<'a>> {
        let slot = &mut self.slots[term];
        let (read, fetch) = slot.fetching.pop_front().expect("the read was announced");
        slot.present_read = Some(read);
        let (filling, layout, ticket) = match fetch {
            Fetch::Ready(tile) => return Ok(tile),
            Fetch::Reading { filling, layout, ticket } => (filling, layout, ticket),
        };
        let bytes_read = ticket.wait(events)?;
        events.emit(Event::Read(bytes_read))?;
        let buffer = filling.finish().expect("a transfer drops its part before it reports");
        let tile = self.read_tile(term, region, buffer, layout);
        // This costs next to nothing for other tiles: it ends at the first byte that is not zero.
        if let Elements::Pinned(buffer) = &tile.elements
            && is_all_zero(&buffer[..region.len() * tile.layout.dtype.size()])
        {
            self.cache.note_zero(term, region);
            return Ok(Tile::zero(tile.layout));
        }
        Ok(tile)
    }

    /// Gives up a term's present tile, which frees its buffer for the next read.
    pub fn release(&mut self, term: usize) -> Result<()> {
        let slot = &mut self.slots[term];
        let tile = slot.present.take();
        let read = slot.present_read.take();
        // In any other case the tile is dropped here, before the next read needs its memory.
        if let (
            Some(Elements::Pinned(buffer) | Elements::Coded(buffer, _)),
            Some(Read { region, next_use: Some(next_use), .. }),
        ) = (tile.map(|tile| tile.elements), read)
        {
            self.cache.offer(term, &region, buffer, next_use);
        }
        self.fetch_ahead(term)
    }

    /// A term's present tile.
    pub fn view(&self, term: usize) -> View<'_> {
        let tile = self.holder(term).present.as_ref().expect("an earlier task made the tile");
        let bytes = match &tile.elements {
            Elements::Zero => &ZERO[..],
            Elements::Encoded(_) | Elements::Coded(..) => &[],
            Elements::Borrowed(bytes) => *bytes,
            Elements::Pinned(buffer) => &buffer[..],
            Elements::Remembered(buffer) => &buffer[..],
        };
        View { bytes, layout: tile.layout.clone() }
    }

    /// The decoder that stands in for the bytes of a load's present tile, if one does.
    pub fn encoding(&self, term: usize) -> Option<&'a dyn Encoded> {
        match self.slots[term].present.as_ref()?.elements {
            Elements::Encoded(decoder) => Some(decoder),
            _ => None,
        }
    }

    /// The same for a tile that is codes from a file.
    pub fn decoder_of_codes(&self, term: usize) -> Option<Box<dyn Encoded + '_>> {
        let Elements::Coded(buffer, lines) = &self.slots[term].present.as_ref()?.elements else {
            return None;
        };
        Some(self.source(term).lines()?.decoder(lines.clone(), buffer))
    }

    /// Whether a load's present tile is zero.
    pub fn is_zero(&self, term: usize) -> bool {
        matches!(self.holder(term).present, Some(Tile { elements: Elements::Zero, .. }))
    }

    /// Whether a load's present tile is in a buffer of its own, and will not be needed again.
    pub fn is_last_use_of_buffer(&self, term: usize) -> bool {
        let Slot { present, present_read, .. } = &self.slots[term];
        matches!(present, Some(Tile { elements: Elements::Pinned(_), .. }))
            && present_read.as_ref().is_some_and(|read| read.next_use.is_none())
    }

    /// Takes away a term's tile, to add to it or to write it.
    pub fn take(&mut self, term: usize) -> Option<StepTile> {
        let Tile { elements, layout } = self.slots[term].present.take()?;
        match elements {
            Elements::Pinned(buffer) => Some(StepTile { buffer, layout }),
            _ => None,
        }
    }

    /// Makes `tile` a step's present tile.
    pub fn put(&mut self, term: usize, tile: StepTile) {
        let StepTile { buffer, layout } = tile;
        self.slots[term].present = Some(Tile { elements: Elements::Pinned(buffer), layout });
    }
}
