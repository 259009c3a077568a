//! Sources that are one array: a numpy array that was given to two einsums, its transpose, or a file that
//! was opened twice. The planner must know, to read it once and to see the symmetry of `x.T @ x`.

use std::collections::BTreeMap;

use einstream_plan::NodeKind;
use einstream_runtime::SourceNorm;
use einstream_tensor::{Dims, IndexMap, Layout};

use super::Computation;
use crate::array::{Array, InFile};

/// Among more sources than this no copies are looked for, which takes quadratic time.
const MAX_SOURCES: usize = 256;

/// A source with the very elements of an earlier one.
pub struct SourceCopy {
    pub copy: usize,
    pub original: usize,
    /// By axis of the copy: the original's, unless its extent is 1.
    pub axes: Dims<Option<usize>>,
}

impl Computation<'_> {
    pub(crate) fn copies(&self) -> Vec<SourceCopy> {
        if self.arrays.len() > MAX_SOURCES || self.graph.is_tiny() {
            return Vec::new();
        }
        let first_original = |copy: usize| {
            (0..copy).find_map(|original| {
                Some(SourceCopy {
                    copy,
                    original,
                    axes: axes_in(&self.arrays[copy], &self.arrays[original])?,
                })
            })
        };
        (0..self.arrays.len()).filter_map(first_original).collect()
    }

    /// Gives each of `copies` the norm that a run has measured of its original. With slices, the two may
    /// be different parts of the array, and then neither has one unless all of it was measured.
    pub(crate) fn share_norms(
        &self,
        copies: &[SourceCopy],
        norms: &mut BTreeMap<usize, SourceNorm>,
    ) {
        let has_slices = self.graph.nodes().iter().any(|(node, _)| {
            matches!(
                node.kind,
                NodeKind::View(IndexMap::Slice(_) | IndexMap::PackTril(..) | IndexMap::Take(..))
            )
        });
        // A reference reads what the job does.
        let of_job = copies.iter().filter(|each| !self.graph.is_reference_source(each.copy));
        for SourceCopy { copy, original, .. } in of_job {
            if has_slices && !norms.get(original).is_some_and(|norm| norm.is_whole) {
                norms.remove(original);
            } else if let Some(&norm) = norms.get(original) {
                norms.insert(*copy, norm);
            }
        }
    }
}

/// The axes of `original` that those of `copy` are, if the two have the same elements.
fn axes_in(copy: &Array<'_>, original: &Array<'_>) -> Option<Dims<Option<usize>>> {
    if copy.info().dtype != original.info().dtype || copy.info().shape.contains(&0) {
        return None;
    }
    if let (Some(a), Some(b)) = (copy.file(), original.file()) {
        let is_same = is_same_version(a, b) && copy.info() == original.info();
        return is_same.then(|| (0..copy.info().shape.len()).map(Some).collect());
    }
    let ((a_bytes, a), (b_bytes, b)) = (copy.memory()?, original.memory()?);
    let is_same_place =
        a_bytes.as_ptr().wrapping_add(a.offset) == b_bytes.as_ptr().wrapping_add(b.offset);
    if is_same_place { matching_axes(a, b) } else { None }
}

fn is_same_version(a: &InFile, b: &InFile) -> bool {
    let stamps =
        |file: &InFile| -> Vec<u64> { file.origins.iter().map(|origin| origin.stamp()).collect() };
    a.absolute == b.absolute && a.is_raw == b.is_raw && stamps(a) == stamps(b)
}

/// By axis of `a`: that of `b` with its extent and its stride. Each of those that are not of extent 1 must
/// have a match.
fn matching_axes(a: &Layout, b: &Layout) -> Option<Dims<Option<usize>>> {
    let mut unmatched: Dims<usize> =
        (0..b.shape.len()).filter(|&axis| b.shape[axis] != 1).collect();
    let mut axes = Dims::new();
    for (&extent, &stride) in a.shape.iter().zip(&a.strides) {
        let is_match = |&axis: &usize| b.shape[axis] == extent && b.strides[axis] == stride;
        axes.push(if extent == 1 {
            None
        } else {
            Some(unmatched.remove(unmatched.iter().position(is_match)?))
        });
    }
    unmatched.is_empty().then_some(axes)
}
