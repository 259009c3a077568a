//! The names that a result's axes inherit from arrays in netCDF or Zarr.

use std::convert::Infallible;

use einstream_plan::NodeKind;
use einstream_tensor::{Dims, IndexMap, Stride, Summary};

use super::Tensor;

/// By axis. An axis keeps its name only for as long as it keeps its indices, which coordinates label.
type Names<'t> = Vec<Option<&'t str>>;

/// The names of a tensor's axes, from those of its arguments.
fn names<'t>(tensor: &'t Tensor<'_>, arguments: &[Names<'t>]) -> Names<'t> {
    let shape = tensor.shape();
    // Each axis of each argument: the argument, the axis, and its name if it has one.
    let named = || {
        let axes =
            |argument: usize| (0..arguments[argument].len()).map(move |axis| (argument, axis));
        (0..arguments.len())
            .flat_map(axes)
            .filter_map(|(argument, axis)| Some((argument, axis, arguments[argument][axis]?)))
    };
    let extent = |argument: usize, axis: usize| tensor.arguments()[argument].shape()[axis];
    let name = |axis: usize| match &tensor.node().kind {
        NodeKind::Source(_) => {
            let array = tensor.array()?;
            let names = array
                .joined()
                .map(|joined| &joined.dimensions)
                .or(array.file().map(|file| &file.dimensions));
            names?.get(axis)?.as_deref()
        }
        NodeKind::View(IndexMap::Take(taken, _)) => arguments[0][axis].filter(|_| axis != *taken),
        NodeKind::Summarise(Summary::Running { .. }, reduced) if axis == 0 => {
            arguments[0][reduced[0]]
        }
        NodeKind::Summarise(_, reduced) => {
            arguments[0]
                [(0..).filter(|source| !reduced.contains(source)).nth(axis.checked_sub(1)?)?]
        }
        NodeKind::View(IndexMap::Slice(strides)) => {
            arguments[0][axis].filter(|_| strides[axis] == Stride::whole(extent(0, axis)))
        }
        NodeKind::View(IndexMap::Axes(sources)) => arguments[0][sources[axis]?],
        NodeKind::Constant(_) | NodeKind::View(_) => None,
        NodeKind::Reduce(_, reduced) => {
            arguments[0][(0..).filter(|source| !reduced.contains(source)).nth(axis)?]
        }
        NodeKind::Map(_) => named().find_map(|(argument, source, name)| {
            let is_aligned = arguments[argument].len() - source == shape.len() - axis;
            (is_aligned && extent(argument, source) == shape[axis]).then_some(name)
        }),
        NodeKind::Contract(subscripts, _) => named().find_map(|(argument, source, name)| {
            let is_aligned = subscripts.inputs[argument][source] == subscripts.output[axis];
            (is_aligned && extent(argument, source) == shape[axis]).then_some(name)
        }),
    };
    (0..shape.len()).map(name).collect()
}

impl Tensor<'_> {
    /// The name of each axis, as far as the inputs tell.
    pub(crate) fn dimensions(&self) -> Vec<Option<String>> {
        if !self.0.reads_files {
            return Vec::new();
        }
        let Ok(names) = self
            .try_fold(|tensor, arguments: Dims<_>| Ok::<_, Infallible>(names(tensor, &arguments)));
        names.into_iter().map(|name| name.map(String::from)).collect()
    }
}
