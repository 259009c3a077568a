//! Arrays end to end along one axis, read as one. To the planner that is a single source, however many parts it has.

use std::sync::Arc;

use einstream_store::bytes::visit_together;
use einstream_store::{Source, view};
use einstream_tensor::{ArrayInfo, IndexMap, Medium, Region, Result, ViewMut};

use super::{Array, Shared};

/// Where chunks are out of step with a regular grid, tiles are made this many chunks long. One that is cut by a
/// tile's edge is decoded twice.
const CHUNKS_IF_OUT_OF_STEP: usize = 4;

/// An array, seen through `views`, the innermost first.
#[derive(Clone)]
pub struct Part<'a> {
    /// Where the values are.
    pub array: Array<'a>,
    /// Which of them belong to the part, and in what arrangement.
    pub views: Vec<IndexMap>,
}

impl Part<'_> {
    fn source(&self) -> Box<dyn Source + '_> {
        view(self.array.source(), &self.views)
    }
}

/// Parts of one type, none of them empty, that differ in shape along `axis` alone.
pub struct Joined<'a> {
    /// The axis along which they follow each other.
    pub axis: usize,
    /// In order.
    pub parts: Vec<Part<'a>>,
    /// The name of each axis, if the parts give any.
    pub dimensions: Vec<Option<String>>,
    /// By part: the index along `axis` at which the next begins.
    ends: Vec<usize>,
    info: ArrayInfo,
}

impl<'a> Array<'a> {
    /// The array that is `parts` along `axis`.
    pub fn join(parts: Vec<Part<'a>>, axis: usize, dimensions: Vec<Option<String>>) -> Self {
        let infos: Vec<ArrayInfo> = parts.iter().map(|part| part.source().info().clone()).collect();
        let ends = infos.iter().scan(0, |end, info| {
            *end += info.shape[axis];
            Some(*end)
        });
        let joined = Arc::new(Joined {
            axis,
            dimensions,
            ends: ends.collect(),
            info: describe(&infos, axis),
            parts,
        });
        let source = Box::new(Reader(Arc::clone(&joined)));
        Self(Arc::new(Shared { source, file: None, joined: Some(joined) }))
    }

    /// Its parts, if it is joined from others.
    pub fn joined(&self) -> Option<&Joined<'a>> {
        self.0.joined.as_deref()
    }

    /// The arrays that it is made of, in order and at any depth; or else itself.
    pub fn leaves(&self) -> impl Iterator<Item = &Self> {
        let mut waiting = Vec::new();
        let mut next = Some(self);
        std::iter::from_fn(move || {
            loop {
                let array = next.take().or_else(|| waiting.pop())?;
                let Some(joined) = array.joined() else { return Some(array) };
                waiting.extend(joined.parts.iter().rev().map(|part| &part.array));
            }
        })
    }
}

/// What reading the parts as one is like. They are taken to be stored as the costliest is.
fn describe(parts: &[ArrayInfo], axis: usize) -> ArrayInfo {
    let lead = parts.iter().max_by_key(|info| (info.medium == Medium::Coded, info.shape[axis]));
    let mut info = lead.expect("there is a part").clone();
    let longest = info.shape[axis];
    let extent: usize = parts.iter().map(|part| part.shape[axis]).sum();
    let absent: f64 =
        parts.iter().map(|part| f64::from(part.absent_millionths) * part.shape[axis] as f64).sum();
    info.shape[axis] = extent;
    info.layout = None;
    info.link = parts.iter().find_map(|part| part.link);
    info.medium = if info.medium == Medium::Memory { Medium::Plain } else { info.medium };
    info.absent_millionths = (absent / extent as f64).ceil() as u32;
    info.workspace_bytes = parts.iter().map(|part| part.workspace_bytes).max().unwrap_or(0);
    info.index_bytes = parts.iter().map(|part| part.index_bytes).sum();
    info.paired_axes.clear();
    if longest == 1 {
        info.order.sort_by_key(|&other| other != axis);
    }
    if let Some(chunks) = &mut info.chunks {
        let chunk = chunks[axis].min(longest);
        let lengths = || parts[..parts.len() - 1].iter().map(|part| part.shape[axis]);
        chunks[axis] = if lengths().all(|length| length.is_multiple_of(chunk)) {
            chunk
        } else if lengths().all(|length| length == longest)
            && longest <= 2 * CHUNKS_IF_OUT_OF_STEP * chunk
        {
            longest
        } else {
            extent.min(CHUNKS_IF_OUT_OF_STEP * chunk)
        };
    }
    info
}

impl<'a> Joined<'a> {
    /// The array on the present version of each of its files, unless it is this one.
    pub(super) fn successor(&self) -> Result<Option<Array<'a>>> {
        let mut parts = self.parts.clone();
        let mut has_changed = false;
        let successors =
            visit_together(&parts, self.info.link.is_some(), |part| part.array.successor())?;
        for (part, successor) in parts.iter_mut().zip(successors) {
            if let Some(successor) = successor {
                part.array = successor;
                has_changed = true;
            }
        }
        Ok(has_changed.then(|| Array::join(parts, self.axis, self.dimensions.clone())))
    }

    /// Each part that `region` touches, with what it has of that: as a box of the part, and of the region.
    fn overlaps(&self, region: &Region) -> impl Iterator<Item = (&Part<'a>, Region, Region)> {
        let axis = self.axis;
        let start_of = |number: usize| number.checked_sub(1).map_or(0, |before| self.ends[before]);
        let first = self.ends.partition_point(|&end| end <= region.start[axis]);
        let touched = (first..self.parts.len())
            .take_while(move |&number| start_of(number) < region.end(axis));
        touched.map(move |number| {
            let mut overlap = region.clone();
            overlap.start[axis] = region.start[axis].max(start_of(number));
            overlap.shape[axis] = region.end(axis).min(self.ends[number]) - overlap.start[axis];
            let in_region = overlap.relative_to(region);
            overlap.start[axis] -= start_of(number);
            (&self.parts[number], overlap, in_region)
        })
    }
}

struct Reader<'a>(Arc<Joined<'a>>);

impl Reader<'_> {
    fn sources(&self) -> impl Iterator<Item = &dyn Source> {
        self.0.parts.iter().map(|part| part.array.source())
    }
}

impl Source for Reader<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.0.info
    }

    fn is_slow_to_start(&self) -> bool {
        self.sources().any(Source::is_slow_to_start)
    }

    fn needs_calling_thread(&self) -> bool {
        self.sources().any(Source::needs_calling_thread)
    }

    fn rest(&self) {
        self.sources().for_each(Source::rest);
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.0.info.is_sparse()
            && self.0.overlaps(region).all(|(part, wanted, _)| part.source().is_zero(&wanted))
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut total = 0;
        for (part, wanted, place) in self.0.overlaps(region) {
            total += part.source().read(&wanted, into.slice(&place), workspace)?;
        }
        Ok(total)
    }
}
