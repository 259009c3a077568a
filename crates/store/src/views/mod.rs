//! Views of sources. Strides express most; the rest are read through the source, piece by piece.

mod chunk_reshape;
mod reshape;
mod slice;
mod take;
mod triangle;

use einstream_tensor::{ArrayInfo, Dims, IndexMap, Layout, Region, Result, ViewMut};

use crate::{Backing, Source, StoredLines};
use triangle::Pair;
pub use triangle::sink::unpacked;

/// `source` seen through `maps`, the innermost first.
pub fn view<'a>(source: &'a dyn Source, maps: &[IndexMap]) -> Box<dyn Source + 'a> {
    let mut viewed: Box<dyn Source + 'a> = Box::new(Whole(source));
    for map in maps {
        let info = map.describe(viewed.info());
        viewed = Box::new(Viewed { inner: viewed, map: map.clone(), info });
    }
    viewed
}

/// A borrowed source, as one that a view can own.
struct Whole<'a>(&'a dyn Source);

impl Source for Whole<'_> {
    fn info(&self) -> &ArrayInfo {
        self.0.info()
    }

    fn backing(&self) -> Option<Backing<'_>> {
        self.0.backing()
    }

    fn lines(&self) -> Option<&dyn StoredLines> {
        self.0.lines()
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.0.is_zero(region)
    }

    fn expect(&self, region: &Region) -> bool {
        self.0.expect(region)
    }

    fn weight(&self, region: &Region) -> f64 {
        self.0.weight(region)
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.0.read(region, into, workspace)
    }
}

struct Viewed<'a> {
    inner: Box<dyn Source + 'a>,
    map: IndexMap,
    info: ArrayInfo,
}

impl Source for Viewed<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        self.inner.backing().filter(|_| self.info.layout.is_some())
    }

    /// A transpose leaves the lines as they are.
    fn lines(&self) -> Option<&dyn StoredLines> {
        let IndexMap::Axes(axes) = &self.map else { return None };
        let is_transpose =
            axes.len() == self.inner.info().shape.len() && axes.iter().all(Option::is_some);
        self.inner.lines().filter(|_| is_transpose)
    }

    fn expect(&self, region: &Region) -> bool {
        // Any other view reads its source in boxes of its own choosing.
        let is_one_box = match &self.map {
            IndexMap::Axes(_) => true,
            IndexMap::Slice(strides) => strides.iter().all(|stride| stride.step == 1),
            _ => false,
        };
        is_one_box
            && !region.is_empty()
            && self.inner.expect(&self.map.around(region, &self.inner.info().shape))
    }

    fn is_zero(&self, region: &Region) -> bool {
        if !self.info.is_sparse() || region.is_empty() {
            return false;
        }
        match self.map {
            IndexMap::UnpackTril(axis, triangle) => {
                triangle::unpack::is_zero(&*self.inner, Pair { axis, triangle }, region)
            }
            IndexMap::Take(axis, ref picks) => take::is_zero(&*self.inner, axis, picks, region),
            _ => self.inner.is_zero(&self.map.around(region, &self.inner.info().shape)),
        }
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        if region.is_empty() {
            return Ok(0);
        }
        if let (Some(layout), Some(backing)) = (&self.info.layout, self.backing()) {
            return backing.read(layout.slice(region), into, workspace);
        }
        let inner = &*self.inner;
        // What the view adds to the workspace is room for a box of the source, to pick elements from.
        let (staging, workspace) =
            workspace.split_at_mut(self.info.workspace_bytes - inner.info().workspace_bytes);
        match &self.map {
            IndexMap::Slice(strides) => {
                slice::read(inner, strides, region, into, staging, workspace)
            }
            IndexMap::Reshape(shape) if IndexMap::is_reshaped_by_chunks(inner.info()) => {
                chunk_reshape::read(inner, shape, region, into, staging, workspace)
            }
            &IndexMap::Take(axis, ref picks) => {
                let staging = &mut staging[..IndexMap::chunk_staging_bytes(inner.info())];
                take::Reader { source: inner, axis, region, into, staging, workspace }.read(picks)
            }
            IndexMap::Reshape(shape) => reshape::read(inner, shape, region, into, workspace),
            &IndexMap::UnpackTril(axis, triangle) => triangle::unpack::read(
                inner,
                Pair { axis, triangle },
                region,
                into,
                staging,
                workspace,
            ),
            &IndexMap::PackTril(axis, triangle) => triangle::pack::read(
                inner,
                Pair { axis, triangle },
                region,
                into,
                staging,
                workspace,
            ),
            IndexMap::Axes(axes) => {
                let around = self.map.around(region, &inner.info().shape);
                let layout = into.layout.along(axes.iter().copied(), &around.shape);
                inner.read(&around, ViewMut { bytes: into.bytes, layout }, workspace)
            }
        }
    }
}

/// `cell` with its slowest axes halved, but never the `kept` one, until it fits `staging_bytes`.
fn fitted(
    info: &ArrayInfo,
    mut cell: Dims<usize>,
    kept: Option<usize>,
    staging_bytes: usize,
) -> Dims<usize> {
    for &axis in info.order.iter().filter(|&&axis| Some(axis) != kept) {
        let bytes =
            |cell: &[usize]| cell.iter().copied().fold(info.dtype.size(), usize::saturating_mul);
        while cell[axis] > 1 && bytes(&cell) > staging_bytes {
            cell[axis] = cell[axis].div_ceil(2);
        }
    }
    cell
}

/// Reads `region` of `source` into `staging`. Returns its layout there, and the bytes read.
fn stage(
    source: &dyn Source,
    region: &Region,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<(Layout, u64)> {
    let layout = Layout::dense(source.info().dtype, &region.shape, &source.info().order);
    let bytes =
        source.read(region, ViewMut { bytes: staging, layout: layout.clone() }, workspace)?;
    Ok((layout, bytes))
}
