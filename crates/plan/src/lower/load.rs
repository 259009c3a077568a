//! Where the walk ends: at a source or a temporary, read through the views that stand on it.

use einstream_tensor::{ArrayInfo, Dims, IndexMap, Medium, Picks, Stride, Triangle};

use super::value::Value;
use super::{Axis, Lowered, Lowering, MustStore};
use crate::forest::Forest;
use crate::graph::{NodeId, NodeKind};
use crate::plan::ArrayId;
use crate::term::{Load, Term};

/// A view is read piecemeal, however slow that is, if less than this share of its array is wanted.
/// Copying all of the array first would cost more.
const MIN_SHARE_TO_COPY: f64 = 0.02;

/// An array with views on it.
struct ViewedArray {
    array: ArrayId,
    /// The array itself.
    info: ArrayInfo,
    /// The innermost first.
    views: Vec<IndexMap>,
    /// By view: the node that it is applied to.
    bases: Vec<NodeId>,
}

impl Lowering<'_> {
    /// The value of a node that is a source, a temporary, or a chain of views of one.
    pub(super) fn load(&mut self, id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let viewed = self.follow_views(id, axes)?;
        let wanted_len = axes.iter().map(|axis| axis.indices.len as f64).product();
        viewed.check_views(wanted_len)?;
        if let Some(number) = self.temporaries[id] {
            self.inherit_letters(number, axes);
        }
        let labels = axes.iter().map(|axis| axis.label).collect();
        let load = Load::new(viewed.array, &viewed.info, viewed.views, labels);
        let new_term = |load: &Load| self.forest.add_term(Term::load(load.clone()));
        let term = *self.loads.entry(load).or_insert_with_key(new_term);
        let value = self.value_of(term);
        let dtype = self.rungs.arithmetic(value.program.dtype());
        Ok(value.converted(dtype))
    }

    /// Gives those of `axes` that have no letters the ones that the temporary `number` was written with.
    fn inherit_letters(&mut self, number: usize, axes: &[Axis]) {
        let Forest { roots, letters, .. } = &mut self.forest;
        for (axis, written) in
            axes.iter().zip(&roots[number].axes).filter(|_| roots[number].views.is_empty())
        {
            if let (Some(label), Some(written)) = (axis.label, *written) {
                letters[label] = letters[label].or(letters[written]);
            }
        }
    }

    /// The views that leave of the node `id` what `axes` want, the outermost first. Picks are applied before
    /// slices, where they still know the array's chunks.
    fn narrowing(&self, id: NodeId, axes: &[Axis]) -> Vec<IndexMap> {
        let mut views = Vec::new();
        let mut slices = Dims::new();
        let mut is_sliced = false;
        for (number, (axis, &extent)) in axes.iter().zip(&self.graph.node(id).shape).enumerate() {
            let picks = axis.picks.map(|list| self.picks[list].then(&axis.indices.into()));
            let slice = picks.as_ref().map_or(Some(axis.indices), Picks::as_stride);
            is_sliced |= slice.is_some_and(|slice| slice != Stride::whole(extent));
            slices.push(slice.unwrap_or(Stride::whole(axis.indices.len)));
            views.extend(
                picks.filter(|_| slice.is_none()).map(|picks| IndexMap::Take(number, picks)),
            );
        }
        if is_sliced {
            views.insert(0, IndexMap::Slice(slices));
        }
        views
    }

    /// Goes down from the node `id` to an array. A computed node on the way must be stored.
    fn follow_views(&self, mut id: NodeId, axes: &[Axis]) -> Lowered<ViewedArray> {
        let mut views = self.narrowing(id, axes);
        let mut bases = vec![id; views.len()];
        let (array, info) = loop {
            if let Some(number) = self.temporaries[id] {
                break (ArrayId::Temporary(number), self.temporary_info(id));
            }
            match &self.graph.node(id).kind {
                NodeKind::Source(number) => {
                    let number = self.graph.source_to_read(*number);
                    break (ArrayId::Source(number), self.graph.sources()[number].clone());
                }
                // What is computed is packed as it is stored.
                NodeKind::View(IndexMap::PackTril(
                    _,
                    Triangle::Symmetric | Triangle::Antisymmetric,
                )) if !self.is_array(id) && !self.request.restrictions.is_literal => {
                    return Err(MustStore(id));
                }
                NodeKind::View(view) => {
                    id = self.graph.arguments(id)[0];
                    views.push(view.clone());
                    bases.push(id);
                }
                _ => return Err(MustStore(id)),
            }
        };
        views.reverse();
        bases.reverse();
        Ok(ViewedArray { array, info, views, bases })
    }
}

impl ViewedArray {
    /// If a view would be ruinous to read, where `wanted_len` of the outermost's elements are wanted, the
    /// node below it must be stored, as a plain row-major copy.
    fn check_views(&self, wanted_len: f64) -> Lowered<()> {
        let mut info = self.info.clone();
        for (view, &base) in self.views.iter().zip(&self.bases) {
            let viewed = view.describe(&info);
            let is_strided = viewed.layout.is_some();
            let is_much_wanted =
                wanted_len * info.dtype.size() as f64 >= MIN_SHARE_TO_COPY * info.bytes();
            if !is_strided && is_much_wanted && self.has_costly_pieces(view, &info) {
                return Err(MustStore(base));
            }
            info = viewed;
        }
        Ok(())
    }

    /// A view that strides cannot describe is read in many small pieces. This says whether each of those
    /// decodes a chunk, or runs against the order of `base`.
    fn has_costly_pieces(&self, view: &IndexMap, base: &ArrayInfo) -> bool {
        let is_coded = self.info.medium == Medium::Coded;
        match view {
            IndexMap::Reshape(_) => {
                !IndexMap::is_reshaped_by_chunks(base) && (is_coded || !base.is_row_major())
            }
            IndexMap::UnpackTril(..) | IndexMap::PackTril(..) => is_coded,
            // A compressed stream without chunks can only be read from its start.
            IndexMap::Take(..) => is_coded && self.info.chunks.is_none(),
            IndexMap::Slice(_) | IndexMap::Axes(_) => false,
        }
    }
}
