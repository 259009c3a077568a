//! Writing two axes to a packed one. What is above the diagonal is dropped.

use einstream_tensor::{ArrayInfo, IndexMap, Layout, Region, Result, View, ViewMut};

use super::{Pair, copy_run, next_cluster, segment_of};
use crate::Sink;

/// `sink` seen through `views`, the innermost first, each of which unpacks a triangle. Its elements must
/// be plain, since the boxes that reach it do not follow its chunks.
pub fn unpacked<'a>(sink: &'a dyn Sink, views: &'a [IndexMap]) -> impl Sink + 'a {
    let mut infos = vec![sink.info().clone()];
    for view in views {
        infos.push(view.describe(&infos[infos.len() - 1]));
    }
    Unpacked { sink, views, infos }
}

struct Unpacked<'a> {
    sink: &'a dyn Sink,
    views: &'a [IndexMap],
    /// By *level*, which is a number of views: what the sink is like through so many.
    infos: Vec<ArrayInfo>,
}

impl Unpacked<'_> {
    /// The pair that the outermost view of a level unpacks, unless that level is the sink itself.
    fn pair(&self, level: usize) -> Option<Pair> {
        match *self.views[..level].last()? {
            IndexMap::UnpackTril(axis, triangle) => Some(Pair { axis, triangle }),
            _ => unreachable!("a sink's views unpack"),
        }
    }

    fn write_at(
        &self,
        level: usize,
        region: &Region,
        data: &View<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let Some(pair) = self.pair(level) else { return self.sink.write(region, data, workspace) };
        let info = &self.infos[level - 1];
        let (staging, workspace) =
            workspace.split_at_mut(self.infos[level].workspace_bytes - info.workspace_bytes);
        let max_len = staging.len() / pair.index_bytes(region, info);
        let segments = pair.lower_segments(region);
        let mut rest = &segments[..];
        let mut total = 0;
        while let Some((cluster, packed)) = next_cluster(&mut rest, 0, max_len) {
            let packed = pair.packed_box(region, packed);
            if let [only] = cluster {
                total +=
                    self.write_at(level - 1, &packed, &segment_of(pair, only, data), workspace)?;
                continue;
            }
            for piece in pair.staged_pieces(&packed, &info.order, &data.layout, staging.len()) {
                pair.for_each_run(
                    cluster,
                    &piece.unpacked,
                    &piece.staged,
                    |in_box, in_stage, len| {
                        copy_run(&mut staging[in_stage..], &data.bytes[in_box..], len);
                    },
                );
                let staged = View { bytes: staging, layout: piece.staged };
                total += self.write_at(level - 1, &piece.packed, &staged, workspace)?;
            }
        }
        Ok(total)
    }

    /// Calls `visit` with each box of the sink that `region` is stored in, and with where in the box of
    /// `layout` its elements are.
    fn try_for_each_segment(
        &self,
        level: usize,
        region: &Region,
        layout: Layout,
        visit: &mut dyn FnMut(&Region, Layout) -> Result<()>,
    ) -> Result<()> {
        let Some(pair) = self.pair(level) else { return visit(region, layout) };
        for segment in pair.lower_segments(region) {
            let packed = pair.packed_box(region, segment.packed.clone());
            self.try_for_each_segment(level - 1, &packed, pair.place(&segment, &layout), visit)?;
        }
        Ok(())
    }
}

impl Sink for Unpacked<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.infos[self.views.len()]
    }

    fn starts_as_zeros(&self) -> bool {
        self.sink.starts_as_zeros()
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.write_at(self.views.len(), region, data, workspace)
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut total = 0;
        self.try_for_each_segment(self.views.len(), region, into.layout, &mut |packed, layout| {
            total +=
                self.sink.read_back(packed, ViewMut { bytes: into.bytes, layout }, workspace)?;
            Ok(())
        })?;
        Ok(total)
    }

    fn for_each_stored(&self, region: &Region, data: &View<'_>, visit: &mut dyn FnMut(&View<'_>)) {
        let layout = data.layout.clone();
        _ = self.try_for_each_segment(self.views.len(), region, layout, &mut |_, layout| {
            visit(&View { bytes: data.bytes, layout });
            Ok(())
        });
    }
}
