//! The chunks that would suit a result, as far as those of its inputs tell.

use std::convert::Infallible;

use einstream_plan::NodeKind;
use einstream_tensor::{Dims, IndexMap};

use super::Tensor;

/// By axis: the extent of the chunks of an input that has this axis.
type Extents = Dims<Option<usize>>;

fn extents(tensor: &Tensor<'_>, arguments: &[Extents]) -> Extents {
    let rank = tensor.shape().len();
    let kept = |reduced: &[usize]| -> Extents {
        (0..arguments[0].len())
            .filter(|axis| !reduced.contains(axis))
            .map(|axis| arguments[0][axis])
            .collect()
    };
    match &tensor.node().kind {
        NodeKind::Source(_) => (0..rank).map(|axis| Some(tensor.chunks()?[axis])).collect(),
        NodeKind::View(IndexMap::Slice(_) | IndexMap::Take(..)) => arguments[0].clone(),
        NodeKind::View(IndexMap::Axes(origins)) => {
            origins.iter().map(|&origin| arguments[0][origin?]).collect()
        }
        NodeKind::Constant(_) | NodeKind::View(_) | NodeKind::Contract(..) => {
            Dims::from_elem(None, rank)
        }
        NodeKind::Reduce(_, reduced) => kept(reduced),
        NodeKind::Summarise(_, reduced) => [None].into_iter().chain(kept(reduced)).collect(),
        NodeKind::Map(_) => {
            let of_argument = |axis: usize, (argument, extents): (&Tensor<'_>, &Extents)| {
                let aligned = (axis + extents.len()).checked_sub(rank)?;
                extents[aligned].filter(|_| argument.shape()[aligned] > 1)
            };
            let of_first = |axis| {
                tensor.arguments().iter().zip(arguments).find_map(|pair| of_argument(axis, pair))
            };
            (0..rank).map(of_first).collect()
        }
    }
}

impl Tensor<'_> {
    /// By axis: the extent of the chunks in which the values along it are stored, if they are.
    pub fn inherited_chunks(&self) -> Vec<Option<usize>> {
        let Ok(found) = self.try_fold(|tensor, arguments: Dims<_>| {
            Ok::<_, Infallible>(extents(tensor, &arguments))
        });
        found.into_vec()
    }
}
