//! Writing numbers in the other byte order.

use einstream_tensor::{ArrayInfo, Layout, Region, Result, View, ViewMut};

use super::boxes;
use crate::{Seal, Sink};

/// Swaps the bytes of what goes into a sink that stores them as they come.
struct BigEndian {
    inner: Box<dyn Sink>,
    info: ArrayInfo,
}

/// The elements that are swapped at a time: a chunk, which may have to be written whole; or else no
/// more than the array has.
fn piece_len(info: &ArrayInfo) -> usize {
    let len = boxes::piece_len(info.chunks.as_deref(), info.dtype);
    if info.chunks.is_some() { len } else { len.min(Region::whole(&info.shape).len()).max(1) }
}

/// What writing is like through [`wrap`], to a sink like `inner`.
pub fn describe(inner: ArrayInfo) -> ArrayInfo {
    let piece_bytes = piece_len(&inner) * inner.dtype.size();
    ArrayInfo { workspace_bytes: inner.workspace_bytes + piece_bytes, ..inner }
}

/// A sink that stores big-endian numbers in `inner`.
pub fn wrap(inner: Box<dyn Sink>) -> Box<dyn Sink> {
    Box::new(BigEndian { info: describe(inner.info().clone()), inner })
}

impl Sink for BigEndian {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.inner.starts_as_zeros()
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let len = piece_len(&self.info);
        let (bytes, workspace) = workspace.split_at_mut(len * self.info.dtype.size());
        let mut total = 0;
        for piece in region.pieces_or_slabs(self.info.chunks.as_deref(), len) {
            let layout = Layout::row_major(self.info.dtype, &piece.shape);
            let mut swapped = ViewMut { bytes, layout: layout.clone() };
            swapped.copy_from(&data.slice(&piece.relative_to(region)));
            swapped.swap_bytes();
            total += self.inner.write(&piece, &View { bytes, layout }, workspace)?;
        }
        Ok(total)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let view = ViewMut { bytes: into.bytes, layout: into.layout.clone() };
        let bytes = self.inner.read_back(region, view, workspace)?;
        into.swap_bytes();
        Ok(bytes)
    }

    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        self.inner.commit(seal)
    }
}
