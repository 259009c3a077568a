//! From a box of an array to ranges of bytes.
//!
//! Take columns 2 and 3 of a row-major 3 × 1000 matrix of `f64`. Its *runs*, the stretches with no gap,
//! are bytes 16..32, 8016..8032 and 16016..16032. Runs that lie close together join in a *span*, which
//! is read with its gaps; these do not, so there are three spans. The spans are the ranges of one call.
//!
//! Long runs go straight into the caller's memory. Short ones are *sieved*: a piece of a span is read
//! into the workspace, and the elements are picked out of it.

use std::ops::Range;

use einstream_tensor::{DType, Dims, Layout, Region, Result, SIEVE_BYTES, View, ViewMut};

use crate::Backing;
use crate::bytes::{Fetch, Object, Ranges, WorkFile};

/// A run this long is moved with a system call of its own, even if it could share one. That trades a
/// copy for a call.
const LONG_RUN_BYTES: usize = 16 << 10;

/// The ranges of bytes that hold the elements of a layout.
pub struct Spans<'a> {
    layout: &'a Layout,
    /// The axes that step from one span to the next.
    outer_axes: Dims<usize>,
    span_bytes: usize,
}

impl<'a> Spans<'a> {
    /// The spans of `layout`, which must have elements.
    pub fn of(layout: &'a Layout) -> Self {
        let (outer_axes, span_bytes) = layout.spans();
        Self { layout, outer_axes, span_bytes }
    }

    /// Whether there are several.
    pub fn are_scattered(&self) -> bool {
        !self.outer_axes.is_empty()
    }

    /// Names each, from the lowest offset up.
    pub fn list(&self, name: &mut dyn FnMut(Range<u64>)) {
        let mut starts = self.layout.select(&self.outer_axes);
        for stride in &mut starts.strides {
            *stride = stride.abs();
        }
        let lowest = self.layout.reach().unwrap_or_default().start;
        starts.offset = self.layout.offset.wrapping_add_signed(lowest);
        for index in Region::whole(&starts.shape).indices() {
            let start = starts.position(&index) as u64;
            name(start..start + self.span_bytes as u64);
        }
    }

    /// Fetches the elements into `into`. Returns the bytes fetched.
    pub fn fetch(
        &self,
        fetch: Fetch<'_>,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let layout = self.layout;
        let piece_bytes = self.span_bytes.min(workspace.len());
        let mut total = 0;
        if shared_run_bytes(layout, &into.layout) >= piece_bytes.min(LONG_RUN_BYTES) {
            layout.try_for_each_run(&into.layout, |offset, to, len| {
                total += len as u64;
                fetch(offset as u64, &mut into.bytes[to..to + len])
            })?;
            return Ok(total);
        }
        for piece in Region::whole(&layout.shape).pieces(&piece_shape(layout, piece_bytes)) {
            let mut layout = layout.slice(&piece);
            let reach = layout.reach().unwrap_or_default();
            let sieve = &mut workspace[..reach.len()];
            fetch(layout.offset.wrapping_add_signed(reach.start) as u64, sieve)?;
            total += sieve.len() as u64;
            layout.offset = reach.start.unsigned_abs();
            into.slice(&piece).copy_from(&View { bytes: sieve, layout });
        }
        Ok(total)
    }
}

/// Reads the elements that `layout` places in `object`, in one call. Returns the bytes read.
pub fn read_box(
    object: &dyn Object,
    layout: &Layout,
    into: &mut ViewMut<'_>,
    workspace: &mut [u8],
) -> Result<u64> {
    if layout.shape.contains(&0) {
        return Ok(0);
    }
    let spans = Spans::of(layout);
    let ranges = Ranges { list: &|name| spans.list(name), are_scattered: spans.are_scattered() };
    let mut total = 0;
    object.read_ranges(ranges, &mut |fetch| {
        total = spans.fetch(fetch, into, workspace)?;
        Ok(())
    })?;
    Ok(total)
}

/// Writes `data` where `layout` places it in `file`. Returns the bytes written.
///
/// No gap is ever written, since it may be another thread's. Where `data` lies in another order than
/// the file, a piece of a run is gathered in the workspace first.
pub fn write_box(
    file: &WorkFile,
    layout: &Layout,
    data: &View<'_>,
    workspace: &mut [u8],
) -> Result<u64> {
    let whole = Region::whole(&layout.shape);
    let piece_bytes = layout.run_bytes().min(workspace.len());
    if whole.is_empty() || shared_run_bytes(layout, &data.layout) >= piece_bytes.min(LONG_RUN_BYTES)
    {
        layout.try_for_each_run(&data.layout, |offset, from, len| {
            file.write_at(offset as u64, &data.bytes[from..from + len])
        })?;
    } else {
        for piece in whole.pieces(&piece_shape(layout, piece_bytes)) {
            let in_file = layout.slice(&piece);
            let gathered = &mut workspace[..piece.len() * layout.dtype.size()];
            ViewMut { bytes: gathered, layout: Layout { offset: 0, ..in_file.clone() } }
                .copy_from(&data.slice(&piece));
            file.write_at(in_file.offset as u64, gathered)?;
        }
    }
    Ok((whole.len() * layout.dtype.size()) as u64)
}

/// The bytes in each run that is contiguous in both layouts.
fn shared_run_bytes(layout: &Layout, other: &Layout) -> usize {
    // All runs are alike, so the walk is stopped at the first.
    layout.try_for_each_run(other, |_, _, len| Err(len)).err().unwrap_or(0)
}

/// The largest box, along the fastest axes, that spans at most `limit` bytes.
fn piece_shape(layout: &Layout, limit: usize) -> Dims<usize> {
    let mut shape = Dims::from_elem(1, layout.shape.len());
    let mut span = layout.dtype.size();
    for &axis in layout.order().iter().rev() {
        let stride = layout.strides[axis].unsigned_abs();
        shape[axis] = layout.shape[axis].min(limit.saturating_sub(span) / stride.max(1) + 1);
        span += (shape[axis] - 1) * stride;
    }
    shape
}

/// The most elements that are converted at a time, on their way to or from an array. That is one of its
/// `chunks` if those are handled whole, and else what fits the sieve.
pub fn piece_len(chunks: Option<&[usize]>, dtype: DType) -> usize {
    match chunks {
        Some(chunks) => chunks.iter().product(),
        None => SIEVE_BYTES / dtype.size(),
    }
}

/// What a box has of one chunk.
pub struct ChunkPart {
    /// The chunk's position in the grid of chunks.
    pub position: Dims<usize>,
    /// The chunk, as a box of the array. It may reach past the array's edge.
    pub cell: Region,
    /// The part, as a box of the array.
    pub region: Region,
}

impl ChunkPart {
    fn at(position: Dims<usize>, region: &Region, chunk_shape: &[usize]) -> Self {
        let cell = Region::cell(&position, chunk_shape);
        Self { position, region: cell.intersect(region), cell }
    }

    /// The parts of `region`, in the row-major order of their chunks.
    pub fn all(region: &Region, chunk_shape: &[usize]) -> impl Iterator<Item = Self> {
        region
            .cells(chunk_shape)
            .indices()
            .map(move |position| Self::at(position, region, chunk_shape))
    }

    /// Where the part lies in a chunk that is laid out as `chunk`.
    pub fn layout_in(&self, chunk: &Layout) -> Layout {
        chunk.slice(&self.region.relative_to(&self.cell))
    }

    /// Whether it is all of the chunk that lies within an array of `shape`.
    pub fn fills_chunk(&self, shape: &[usize]) -> bool {
        self.region == self.cell.intersect(&Region::whole(shape))
    }
}

/// Whether `region`, which must have elements, has [scattered](Ranges::are_scattered) spans in plain
/// chunks that are laid out as `chunk`. It is only a hint, so only the first and the last chunk are
/// looked at, which are cut on the most axes.
pub fn is_scattered_in_chunks(region: &Region, chunk: &Layout) -> bool {
    let is_scattered_at = |position: Dims<usize>| {
        let part = ChunkPart::at(position, region, &chunk.shape);
        part.region != part.cell && Spans::of(&part.layout_in(chunk)).are_scattered()
    };
    let cells = region.cells(&chunk.shape);
    let last = || (0..cells.shape.len()).map(|axis| cells.end(axis) - 1).collect();
    is_scattered_at(cells.start.clone()) || (cells.len() > 1 && is_scattered_at(last()))
}

impl Backing<'_> {
    /// Copies out the elements that `layout` describes. Returns the bytes read from files.
    pub(crate) fn read(
        self,
        layout: Layout,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        match self {
            Self::Memory(bytes) => into.copy_from(&View { bytes, layout }),
            Self::Encoded(codes) if layout.dtype == DType::F32 => {
                decode(&layout, into, |start, run| codes.decode_f32(start, run));
            }
            Self::Encoded(codes) => {
                decode(&layout, into, |start, run| codes.decode_f64(start, run))
            }
            Self::Object { object, is_big_endian } => {
                let bytes = read_box(object, &layout, &mut into, workspace)?;
                if is_big_endian {
                    into.swap_bytes();
                }
                return Ok(bytes);
            }
        }
        Ok(0)
    }
}

/// Fills `into` with the elements that `layout` describes. `decode_run` gives any neighbours, from the
/// number of the first.
fn decode<T: bytemuck::Pod>(
    layout: &Layout,
    into: ViewMut<'_>,
    decode_run: impl Fn(usize, &mut [T]),
) {
    /// Elements pass through a buffer on the stack, since `into` may not be aligned.
    const BUFFER_LEN: usize = 512;
    let size = size_of::<T>();
    let mut buffer = [T::zeroed(); BUFFER_LEN];
    layout.for_each_run(&into.layout, |from, to, len| {
        let mut start = from / size;
        for part in into.bytes[to..to + len].chunks_mut(BUFFER_LEN * size) {
            let values = &mut buffer[..part.len() / size];
            decode_run(start, values);
            part.copy_from_slice(bytemuck::cast_slice(values));
            start += BUFFER_LEN;
        }
    });
}
