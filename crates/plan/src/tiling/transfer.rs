//! What it costs to move all of an array once, a tile at a time.
//!
//! Bytes cost bandwidth, and each *access*, which is one system call, has a fixed cost. So the shape
//! of a tile matters. In a row-major file of 1000 × 1000 `f64`, a tile of whole rows is one access,
//! while a tile of 500 × 250 is 500 accesses of 2,000 bytes each.
//!
//! On a server an access is a request, which costs a thousand times as much. The requests of a few tiles are in
//! flight together, so the latency is waited for once for those, and that calls for large tiles.
//!
//! A *piece* is a part of the array that lies within one tile and within one chunk.

use einstream_tensor::{ArrayInfo, Dims, Layout, Link, Medium};

use crate::machine::Machine;

/// A write costs as much as this many reads of [`Machine::access_nanoseconds`].
const READS_PER_WRITE: f64 = 10.0;

/// A request to the disk costs as much as this many writes to the page cache.
const WRITES_PER_REQUEST: f64 = 10.0;

/// The fixed cost of finding a compressed chunk and starting its codec, in accesses.
const ACCESSES_PER_CODED_CHUNK: f64 = 4.0;

/// Each run of quantized codes takes this many more accesses, since its scales are read apart.
const ACCESSES_FOR_SCALES: f64 = 3.0;

/// No I/O thread is given less than this of a tile: it would take longer to wake than to move it.
pub const MIN_PART_BYTES: usize = 256 << 10;

/// Each run in memory costs as much as this many more bytes. A short one wastes the rest of its
/// cache lines, and the prefetcher's start.
const RUN_OVERHEAD_BYTES: f64 = 256.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// The cost of one pass over an array.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    /// Bytes that move to or from a file, with those that come along unwanted.
    pub bytes: f64,
    /// The time, if all threads share `thread_seconds`.
    pub seconds: f64,
    /// The time that one thread takes to decode or copy it all.
    pub thread_seconds: f64,
    /// How many threads can work on one tile.
    pub parts: f64,
    /// The requests that it takes, if the array is on a server.
    pub requests: f64,
}

impl Transfer {
    /// The cost of so many such passes.
    pub fn scaled(self, passes: f64) -> Self {
        Self {
            bytes: self.bytes * passes,
            seconds: self.seconds * passes,
            thread_seconds: self.thread_seconds * passes,
            requests: self.requests * passes,
            ..self
        }
    }
}

impl std::ops::AddAssign for Transfer {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.seconds += other.seconds;
        self.thread_seconds += other.thread_seconds;
        self.requests += other.requests;
    }
}

/// The cost of a pass over the array `info` in boxes of the shape `tile`.
pub fn transfer(
    info: &ArrayInfo,
    tile: &[usize],
    direction: Direction,
    machine: &Machine,
) -> Transfer {
    let chunk = info.chunks.as_ref().unwrap_or(&info.shape);
    let pieces_by_axis =
        (0..tile.len()).map(|axis| count_pieces(info.shape[axis], tile[axis], chunk[axis]));
    let pass = Pass { info, tile, direction, machine, pieces_by_axis: pieces_by_axis.collect() };
    match (info.medium, info.link) {
        (Medium::Memory, _) => pass.in_memory(),
        (Medium::Plain, None) => pass.in_plain_file(),
        (Medium::Coded, None) => pass.in_coded_file(),
        (Medium::Plain | Medium::Coded, Some(link)) => pass.on_server(link),
    }
}

struct Pass<'a> {
    info: &'a ArrayInfo,
    tile: &'a [usize],
    direction: Direction,
    machine: &'a Machine,
    pieces_by_axis: Dims<usize>,
}

/// What a pass asks of a plain file.
struct FileTraffic {
    /// Bytes of elements, with the gaps that are read along.
    bytes: f64,
    accesses: f64,
}

impl Pass<'_> {
    fn in_memory(&self) -> Transfer {
        let run_bytes = self.piece_layout().run_bytes() as f64;
        let bandwidth = self.machine.memory_bandwidth();
        let seconds = self.info.bytes() * (1.0 + RUN_OVERHEAD_BYTES / run_bytes) / bandwidth;
        Transfer { seconds, ..Transfer::default() }
    }

    /// A whole chunk is moved and decoded for each piece.
    fn in_coded_file(&self) -> Transfer {
        let pieces = product(&self.pieces_by_axis);
        let bytes = match &self.info.chunks {
            Some(chunk) => pieces * product(chunk) * self.info.dtype.size() as f64,
            None => self.info.bytes(),
        };
        let thread_seconds = bytes / self.machine.decode_bytes_per_second as f64;
        let seconds = bytes / self.disk_rate()
            + thread_seconds / self.machine.threads as f64
            + ACCESSES_PER_CODED_CHUNK * pieces * self.access_seconds();
        Transfer { bytes, seconds, thread_seconds, parts: pieces / self.tiles(), requests: 0.0 }
    }

    fn tiles(&self) -> f64 {
        let tiles_by_axis = self.info.shape.iter().zip(self.tile);
        tiles_by_axis.map(|(extent, &tile)| extent.div_ceil(tile) as f64).product()
    }

    /// As in a file, but with far wider gaps read along, and at the costs of `link`.
    fn on_server(&self, link: Link) -> Transfer {
        let (local, stored_bytes, spans) = if self.info.medium == Medium::Coded {
            let local = self.in_coded_file();
            (local, local.bytes, product(&self.pieces_by_axis))
        } else {
            let traffic = self.read_traffic(|piece| piece.spans_with_gaps(Link::MAX_GAP_BYTES));
            (self.in_plain_file(), traffic.bytes * self.info.stored_ratio(), traffic.accesses)
        };
        let is_split = self.direction == Direction::Read;
        let long_requests =
            if is_split { stored_bytes / Link::MAX_REQUEST_BYTES as f64 } else { 0.0 };
        let requests = spans.max(long_requests);
        let round_trips = (self.tiles() / Link::TILES_IN_FLIGHT as f64)
            .max(requests / Link::MAX_IN_FLIGHT as f64);
        let seconds = stored_bytes / link.bytes_per_second as f64
            + round_trips.max(1.0) * link.latency_microseconds as f64 * 1e-6
            + requests * link.request_microseconds as f64 * 1e-6
            + local.thread_seconds / self.machine.threads as f64;
        Transfer { bytes: stored_bytes, seconds, requests, ..local }
    }

    fn in_plain_file(&self) -> Transfer {
        let traffic = self.file_traffic();
        let stored_bytes = traffic.bytes * self.info.stored_ratio();
        let accesses = traffic.accesses + WRITES_PER_REQUEST * self.extra_requests();
        let mut seconds = stored_bytes / self.disk_rate() + accesses * self.access_seconds();
        let is_quantized = self.info.encoded_millibytes.is_some();
        if is_quantized {
            let decoding = traffic.bytes / self.machine.memory_bytes_per_second as f64;
            seconds += decoding + ACCESSES_FOR_SCALES * traffic.accesses * self.access_seconds();
        }
        let thread_seconds = traffic.bytes / self.machine.memory_bytes_per_second as f64;
        let parts =
            (product(self.tile) * self.info.dtype.size() as f64 / MIN_PART_BYTES as f64).max(1.0);
        Transfer { bytes: stored_bytes, seconds, thread_seconds, parts, requests: 0.0 }
    }

    /// A write takes an access for each run of neighbouring elements. A read takes one for each
    /// *span*, which is several runs with the small gaps between them.
    fn file_traffic(&self) -> FileTraffic {
        if self.direction == Direction::Read {
            return self.read_traffic(Layout::spans);
        }
        let bytes = self.info.bytes();
        FileTraffic { bytes, accesses: bytes / self.piece_layout().run_bytes() as f64 }
    }

    /// That of reading each piece in the spans that `spans_of` gives for it.
    fn read_traffic(&self, spans_of: fn(&Layout) -> (Dims<usize>, usize)) -> FileTraffic {
        let piece = self.piece_layout();
        let array_bytes = self.info.bytes();
        let element_bytes = self.info.dtype.size() as f64;
        let piece_len = product(&piece.shape);
        let (slower_axes, span_bytes) = spans_of(&piece);
        let piece_spans: f64 = slower_axes.iter().map(|&axis| piece.shape[axis] as f64).product();
        FileTraffic {
            bytes: array_bytes * piece_spans * span_bytes as f64 / (piece_len * element_bytes),
            accesses: array_bytes / element_bytes / piece_len * piece_spans,
        }
    }

    /// The parts of a chunk that is written in parts reach the disk at different times, each as a
    /// request of its own. This counts those beyond one for each chunk.
    fn extra_requests(&self) -> f64 {
        let (Direction::Write, Some(chunk)) = (self.direction, &self.info.chunks) else {
            return 0.0;
        };
        let mut chunks = 1.0;
        for (&extent, &chunk) in self.info.shape.iter().zip(chunk) {
            chunks *= extent.div_ceil(chunk.max(1)) as f64;
        }
        product(&self.pieces_by_axis) - chunks
    }

    /// The average piece, with the strides of the array or the chunk that it lies in.
    fn piece_layout(&self) -> Layout {
        let info = self.info;
        let dense = |shape: &[usize]| Layout::dense(info.dtype, shape, &info.order);
        let mut piece = match (&info.layout, &info.chunks, self.direction) {
            (Some(layout), _, _) => layout.clone(),
            (None, Some(chunk), _) => dense(chunk),
            // A scratch file has no layout yet: it will be chunked like the tiles that are written.
            (None, None, Direction::Write) => dense(self.tile),
            (None, None, Direction::Read) => dense(&info.shape),
        };
        for (axis, &pieces) in self.pieces_by_axis.iter().enumerate() {
            piece.shape[axis] = info.shape[axis].div_ceil(pieces);
        }
        piece
    }

    fn access_seconds(&self) -> f64 {
        let read_seconds = self.machine.access_nanoseconds as f64 * 1e-9;
        match self.direction {
            Direction::Read => read_seconds,
            Direction::Write => read_seconds * READS_PER_WRITE,
        }
    }

    /// Bytes per second.
    fn disk_rate(&self) -> f64 {
        match self.direction {
            Direction::Read => self.machine.disk_bytes_per_second as f64,
            Direction::Write => self.machine.write_bytes_per_second as f64,
        }
    }
}

/// The pieces along an axis, which is cut wherever a tile or a chunk ends. An extent of 12 with tiles
/// of 6 and chunks of 4 has four: they end at 4, 6, 8 and 12.
fn count_pieces(extent: usize, tile: usize, chunk: usize) -> usize {
    let chunk = chunk.max(1);
    if chunk >= extent {
        return extent.div_ceil(tile);
    }
    let common_ends = extent.div_ceil(least_common_multiple(tile, chunk));
    extent.div_ceil(tile) + extent.div_ceil(chunk) - common_ends
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    // Euclid's algorithm.
    let mut divisor = a;
    let mut remainder = b;
    while remainder != 0 {
        (divisor, remainder) = (remainder, divisor % remainder);
    }
    (a / divisor).saturating_mul(b)
}

fn product(counts: &[usize]) -> f64 {
    counts.iter().map(|&count| count as f64).product()
}
