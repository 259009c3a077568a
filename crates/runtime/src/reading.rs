//! The transfers that fill one tile.
//!
//! A part that is one run of the tile's buffer is read straight into it. But a tile that is one
//! compressed chunk high has no two such parts, and would be decoded by one thread. If the plan has left
//! room in the workspaces, it is cut across instead, and each chunk is *staged* there and then copied.

use einstream_store::Source;
use einstream_tensor::{Layout, Region, Result, View, ViewMut};

use crate::gauge::TransferGauge;
use crate::io::{Cuts, Io, Transfer, logged, parts, parts_on_server};
use crate::pool::Filling;

/// Staging costs a copy, so it must give at least this many times as many parts.
const MIN_GAIN: usize = 2;

/// What a load reads from, and what measures its values.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub source: &'a dyn Source,
    pub gauge: Option<TransferGauge<'a>>,
}

impl<'a> Reader<'a> {
    /// The transfers that read `region` into `filling`, which is laid out as `layout`.
    pub fn transfers(
        self,
        region: &Region,
        layout: &Layout,
        filling: &mut Filling,
        io: &Io<'_, '_>,
    ) -> Vec<Transfer<'a>> {
        let info = self.source.info();
        if info.link.is_some() {
            return self.direct(region, parts_on_server(region, info, io.threads), layout, filling);
        }
        let contiguous = parts(region, info, io.threads, Cuts::Contiguous);
        let has_room =
            info.staged_workspace_bytes().is_some_and(|bytes| bytes <= io.workspace_bytes);
        if has_room && contiguous.len() < io.threads {
            let across = parts(region, info, io.threads, Cuts::AnyAxis);
            if across.len() >= MIN_GAIN * contiguous.len() {
                return self.staged(region, across, layout, filling);
            }
        }
        self.direct(region, contiguous, layout, filling)
    }

    fn direct(
        self,
        region: &Region,
        mut parts: Vec<Region>,
        layout: &Layout,
        filling: &mut Filling,
    ) -> Vec<Transfer<'a>> {
        parts.sort_by_key(|part| layout.position(&part.relative_to(region).start));
        let mut transfers = Vec::with_capacity(parts.len());
        for part in parts {
            let layout = Layout { shape: part.shape.clone(), ..layout.clone() };
            let bytes = part.len() * layout.dtype.size();
            let mut into = filling.next_part(bytes);
            transfers.push(logged(bytes, move |workspace| {
                self.read(&part, into.bytes(), &layout, workspace)
            }));
        }
        transfers
    }

    fn staged(
        self,
        region: &Region,
        parts: Vec<Region>,
        layout: &Layout,
        filling: &mut Filling,
    ) -> Vec<Transfer<'a>> {
        let info = self.source.info();
        let chunk = info.chunks.as_deref().expect("only chunks are staged");
        let boxes: Vec<Region> = parts.iter().map(|part| part.relative_to(region)).collect();
        let mut transfers = Vec::with_capacity(parts.len());
        for (part, mut into) in parts.into_iter().zip(filling.boxes(layout, &boxes)) {
            transfers.push(logged(part.len() * info.dtype.size(), move |workspace| {
                let (workspace, staging) = workspace.split_at_mut(info.workspace_bytes);
                let mut bytes_read = 0;
                for piece in part.pieces(chunk) {
                    let layout = Layout::dense(info.dtype, &piece.shape, &info.order);
                    bytes_read += self.read(&piece, staging, &layout, workspace)?;
                    into.write(&piece.relative_to(&part), &View { bytes: staging, layout });
                }
                Ok(bytes_read)
            }));
        }
        transfers
    }

    fn read(
        self,
        region: &Region,
        bytes: &mut [u8],
        layout: &Layout,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let into = ViewMut { bytes, layout: layout.clone() };
        let bytes_read = self.source.read(region, into, workspace)?;
        if let Some(gauge) = self.gauge {
            gauge.add(&View { bytes, layout: layout.clone() });
        }
        Ok(bytes_read)
    }
}
