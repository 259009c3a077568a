//! Work on a whole tensor: all the nodes below it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use einstream_plan::{Graph, NodeId, NodeKind};
use einstream_tensor::{Dims, Result};

use super::{Inner, Tensor};
use crate::computation::Computation;

impl<'a> Tensor<'a> {
    /// Works out a value for this tensor from those of its arguments, and so on down. `visit` meets each
    /// tensor once, after its arguments. It does not recurse: a chain may have a million links.
    pub(super) fn try_fold<'t, T: Clone, E>(
        &'t self,
        mut visit: impl FnMut(&'t Self, Dims<T>) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        // The values of tensors with several handles, which are the only ones that can be met twice.
        let mut shared: HashMap<*const Inner<'a>, T> = HashMap::new();
        // The tensors on the way down, each with the values of its arguments so far.
        let mut parents: Vec<(&'t Self, Dims<T>)> = Vec::new();
        let mut tensor = self;
        let mut values = Dims::new();
        loop {
            if let Some(argument) = tensor.arguments().get(values.len()) {
                if let Some(known) = shared.get(&Arc::as_ptr(&argument.0)) {
                    values.push(known.clone());
                } else {
                    parents.push((tensor, std::mem::take(&mut values)));
                    tensor = argument;
                }
                continue;
            }
            let is_shared = Arc::strong_count(&tensor.0) > 1;
            let value = visit(tensor, values)?;
            let Some(parent) = parents.pop() else { return Ok(value) };
            if is_shared {
                shared.insert(Arc::as_ptr(&tensor.0), value.clone());
            }
            (tensor, values) = parent;
            values.push(value);
        }
    }

    /// The graph that ends in this tensor, with the arrays that it reads.
    pub fn computation(&self) -> Computation<'a> {
        self.computation_with(&[])
    }

    /// The same, with `side_results` too.
    pub(crate) fn computation_with(&self, side_results: &[Self]) -> Computation<'a> {
        let mut graph = Graph::default();
        let mut arrays = Vec::new();
        // One walk must meet them all, to see what they share. It starts from a node that is never added.
        let all = (!side_results.is_empty()).then(|| {
            Self::new(self.node().clone(), side_results.iter().chain([self]).cloned().collect())
        });
        let Ok(_) = all.as_ref().unwrap_or(self).try_fold(
            |tensor, mut arguments| -> std::result::Result<NodeId, Infallible> {
                if all.as_ref().is_some_and(|all| Arc::ptr_eq(&all.0, &tensor.0)) {
                    let result = arguments.pop().expect("this tensor is the last");
                    graph.set_results(result, arguments.into_vec());
                    return Ok(result);
                }
                let Some(array) = tensor.array() else {
                    return Ok(graph.add(tensor.node().clone(), arguments));
                };
                arrays.push(array.clone());
                Ok(graph.add_source_as(array.info(), array.dtype()))
            },
        );
        Computation::new(graph, arrays)
    }

    /// The result of `graph`, with `sources` standing for its sources by number.
    pub(crate) fn from_graph(graph: &Graph, sources: &[Self]) -> Self {
        let mut tensors: Vec<Self> = Vec::with_capacity(graph.nodes().len());
        for (node, arguments) in graph.nodes() {
            let tensor = if let NodeKind::Source(number) = node.kind {
                sources[number].clone()
            } else {
                let arguments = arguments.iter().map(|&argument| tensors[argument].clone());
                Self::new(node.clone(), arguments.collect())
            };
            tensors.push(tensor);
        }
        tensors.pop().expect("a graph has a result")
    }

    /// The same tensor, on the present version of each of its files.
    pub fn refreshed(&self) -> Result<Self> {
        if !self.0.reads_files {
            return Ok(self.clone());
        }
        // A tensor's value here is its replacement, if anything below it has changed.
        let replacement =
            self.try_fold(|tensor, replacements: Dims<Option<Self>>| -> Result<_> {
                if let Some(array) = tensor.array() {
                    return Ok(array.successor()?.map(Tensor::from));
                }
                if replacements.iter().all(Option::is_none) {
                    return Ok(None);
                }
                let pairs = replacements.into_iter().zip(tensor.arguments());
                let arguments = pairs.map(|(new, old)| new.unwrap_or_else(|| old.clone()));
                Ok(Some(Self::new(tensor.node().clone(), arguments.collect())))
            })?;
        Ok(replacement.unwrap_or_else(|| self.clone()))
    }
}
