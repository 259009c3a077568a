//! An array that is pieced together from parts of others, with a fill value where there is none: a
//! virtual dataset, one that was never written, or a netCDF variable that is shorter than its dimension.

use std::sync::Arc;

use einstream_tensor::{
    ArrayInfo, DType, Dims, Element, Layout, Medium, Region, Result, Scalar, ViewMut, is_all_zero,
};

use super::selection::Selection;
use crate::Source;
use crate::formats::boxes;

/// Some elements of another array, and where they go.
pub struct Patch {
    source: Arc<dyn Source>,
    from: Selection,
    to: Selection,
    /// The least box around `to`.
    bounds: Region,
    /// `from` as a box, if that and `to` are boxes that differ only in axes of extent 1.
    plain_box: Option<Region>,
}

pub struct Patchwork {
    patches: Vec<Patch>,
    /// In this machine's byte order.
    fill: Vec<u8>,
    info: ArrayInfo,
    /// The part of the workspace through which a piece of a source passes.
    staging_bytes: usize,
}

/// The axes of a box that are longer than 1.
fn long_axes(region: &Region) -> impl Iterator<Item = usize> {
    (0..region.shape.len()).filter(|&axis| region.shape[axis] > 1)
}

/// The most elements of `source` that are read at a time.
fn piece_len(source: &ArrayInfo) -> usize {
    boxes::piece_len(coded_chunks(source), source.dtype)
}

/// The shape of its chunks, if those have to be decoded whole.
fn coded_chunks(source: &ArrayInfo) -> Option<&[usize]> {
    source.chunks.as_deref().filter(|_| source.medium == Medium::Coded)
}

/// Writes `value` as libhdf5 converts it: an integer that does not fit takes the nearest that does.
fn convert(value: Scalar, dtype: DType, to: &mut [u8]) {
    let bits = 8 * dtype.size() as u32;
    let (least, most): (i128, i128) = match dtype.numpy_kind() {
        Some('i') => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
        Some('u') => (0, (1 << bits) - 1),
        _ => return value.write(dtype, to),
    };
    let wide = match value {
        Scalar::Int(value) => value.into(),
        Scalar::Unsigned(value) => value.into(),
        real => f64::from_scalar(real) as i128,
    };
    Scalar::Int(wide.clamp(least, most) as i64).write(dtype, to);
}

impl Patch {
    /// The two selections must have as many elements as each other, and some.
    pub fn new(source: Arc<dyn Source>, from: Selection, to: Selection) -> Self {
        let bounds = to.bounds();
        let from_box = from.bounds();
        let extents = |region: &Region| -> Dims<usize> {
            long_axes(region).map(|axis| region.shape[axis]).collect()
        };
        let is_plain = from_box.len() == from.len() && extents(&from_box) == extents(&bounds);
        Self { source, from, to, bounds, plain_box: is_plain.then_some(from_box) }
    }

    /// One past the last index that it covers on `axis`.
    pub fn end(&self, axis: usize) -> usize {
        self.bounds.end(axis)
    }

    /// The box of the source that holds `part` of a plain patch, and the axis of the source that each
    /// axis of `part` follows.
    fn plain_source(&self, from: &Region, part: &Region) -> (Region, Dims<Option<usize>>) {
        let mut region = from.clone();
        let mut axes = Dims::from_elem(None, part.shape.len());
        for (axis, source_axis) in long_axes(&self.bounds).zip(long_axes(from)) {
            region.start[source_axis] += part.start[axis] - self.bounds.start[axis];
            region.shape[source_axis] = part.shape[axis];
            axes[axis] = Some(source_axis);
        }
        (region, axes)
    }

    /// The least box of the source that holds all that goes to `part`, if anything does.
    fn source_box(&self, part: &Region) -> Option<Region> {
        if let Some(from) = &self.plain_box {
            return Some(self.plain_source(from, part).0);
        }
        let rank = self.source.info().shape.len();
        let mut index = Dims::from_elem(0, rank);
        let mut first = Dims::from_elem(usize::MAX, rank);
        let mut end = Dims::from_elem(0, rank);
        let mut is_touched = false;
        self.to.for_each_run(part, &mut |ordinal, _, len| {
            is_touched = true;
            let mut done = 0;
            while done < len {
                let run = self.from.locate(ordinal + done, &mut index).min(len - done);
                for axis in 0..rank {
                    first[axis] = first[axis].min(index[axis]);
                    end[axis] = end[axis].max(index[axis] + if axis + 1 == rank { run } else { 1 });
                }
                done += run;
            }
        });
        let shape = is_touched.then(|| first.iter().zip(&end).map(|(first, end)| end - first))?;
        Some(Region { shape: shape.collect(), start: first })
    }

    /// Copies what the patch has of `part` into `into`, which is that box.
    fn read(
        &self,
        part: &Region,
        mut into: ViewMut<'_>,
        staging: &mut [u8],
        workspace: &mut [u8],
    ) -> Result<u64> {
        let info = self.source.info();
        if let Some(from) = self.plain_box.as_ref().filter(|_| info.dtype == into.layout.dtype) {
            let (region, axes) = self.plain_source(from, part);
            let layout = into.layout.along(axes, &region.shape);
            return self.source.read(&region, ViewMut { bytes: into.bytes, layout }, workspace);
        }
        let Some(needed) = self.source_box(part) else { return Ok(0) };
        let mut total = 0;
        // A piece at a time, so that a chunk is decoded once however its elements are scattered.
        for piece in needed.pieces_or_slabs(coded_chunks(info), piece_len(info)) {
            let mut is_selected = false;
            self.from.for_each_run(&piece, &mut |_, _, _| is_selected = true);
            if is_selected {
                let layout = Layout::row_major(info.dtype, &piece.shape);
                total += self.source.read(&piece, ViewMut { bytes: staging, layout }, workspace)?;
                self.scatter(&piece, staging, part, &mut into);
            }
        }
        Ok(total)
    }

    /// Copies from `bytes`, which are the box `piece` of the source, what goes to `part`.
    fn scatter(&self, piece: &Region, bytes: &[u8], part: &Region, into: &mut ViewMut<'_>) {
        let dtype = self.source.info().dtype;
        let staged = Layout::row_major(dtype, &piece.shape);
        let step = into.layout.strides.last().copied().unwrap_or(0);
        let mut target = Dims::from_elem(0, part.shape.len());
        self.from.for_each_run(piece, &mut |ordinal, index, len| {
            let run_start = staged.position(&Region::new(index, index).relative_to(piece).start);
            let mut done = 0;
            while done < len {
                let run = self.to.locate(ordinal + done, &mut target).min(len - done);
                let mut row =
                    Region { start: target.clone(), shape: Dims::from_elem(1, target.len()) };
                row.shape.last_mut().into_iter().for_each(|extent| *extent = run);
                let wanted = row.intersect(part);
                if !wanted.is_empty() {
                    let skipped = wanted.relative_to(&row).start.last().copied().unwrap_or(0);
                    let elements =
                        bytes[run_start + (done + skipped) * dtype.size()..].chunks(dtype.size());
                    let mut to = into.layout.position(&wanted.relative_to(part).start);
                    for element in elements.take(wanted.len()) {
                        if dtype == into.layout.dtype {
                            into.bytes[to..to + element.len()].copy_from_slice(element);
                        } else {
                            convert(
                                Scalar::read(dtype, element),
                                into.layout.dtype,
                                &mut into.bytes[to..],
                            );
                        }
                        to = to.wrapping_add_signed(step);
                    }
                }
                done += run;
            }
        });
    }
}

impl Patchwork {
    /// The array of `dtype` and `shape`. Where patches overlap, the later counts.
    pub fn new(dtype: DType, shape: &[usize], fill: Vec<u8>, patches: Vec<Patch>) -> Self {
        let mut info = ArrayInfo::new(dtype, shape, Medium::Plain);
        let mut staging_bytes = 0;
        let mut stored_len = 0.0;
        for patch in &patches {
            let source = patch.source.info();
            if patch.plain_box.is_none() || source.dtype != dtype {
                staging_bytes = staging_bytes.max(piece_len(source) * source.dtype.size());
            }
            // Tiles are best made like the largest chunks that have to be decoded.
            if let Some(chunks) = coded_chunks(source)
                && (info.chunks.is_none() || source.workspace_bytes > info.workspace_bytes)
            {
                let extent = |axis: usize| {
                    let chunk =
                        (axis + chunks.len()).checked_sub(shape.len()).map_or(1, |at| chunks[at]);
                    chunk.min(shape[axis]).max(1)
                };
                info.chunks = Some((0..shape.len()).map(extent).collect());
                info.medium = Medium::Coded;
            }
            info.workspace_bytes = info.workspace_bytes.max(source.workspace_bytes);
            info.index_bytes += size_of::<Patch>() + patch.from.bytes() + patch.to.bytes();
            // Patches of one source share it.
            info.index_bytes += source.index_bytes / Arc::strong_count(&patch.source);
            stored_len += patch.to.len() as f64;
        }
        info.workspace_bytes += staging_bytes;
        let len = info.bytes() / dtype.size() as f64;
        if stored_len < len {
            info.set_stored_share(stored_len / len, &fill);
        }
        Self { patches, fill, info, staging_bytes }
    }

    /// The patches that may reach into `region`, each with the part that it may cover.
    fn touching<'a>(&'a self, region: &'a Region) -> impl Iterator<Item = (&'a Patch, Region)> {
        let parts = self.patches.iter().map(|patch| (patch, patch.bounds.intersect(region)));
        parts.filter(|(_, part)| !part.is_empty())
    }
}

impl Source for Patchwork {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn is_zero(&self, region: &Region) -> bool {
        is_all_zero(&self.fill) && self.touching(region).next().is_none()
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        if !self.touching(region).any(|(patch, part)| patch.plain_box.is_some() && part == *region)
        {
            into.fill(&self.fill);
        }
        let (staging, workspace) = workspace.split_at_mut(self.staging_bytes);
        let mut total = 0;
        for (patch, part) in self.touching(region) {
            total +=
                patch.read(&part, into.slice(&part.relative_to(region)), staging, workspace)?;
        }
        Ok(total)
    }
}
