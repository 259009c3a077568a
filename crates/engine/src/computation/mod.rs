//! What a session plans and runs.

mod copies;

use std::sync::Arc;

use einstream_plan::Graph;
use einstream_plan::rewrite::{self, Rewritten};
use einstream_store::bytes::visit_together;
use einstream_tensor::{DType, Medium, Result};

use crate::array::Array;
pub(crate) use copies::SourceCopy;

/// A graph, and the arrays that its sources stand for. Cloning copies neither.
///
/// The graph alone is what the planner sees. A rewrite of it, such as a shard's part or a probe,
/// makes a new computation on the same arrays, and on any that it adds.
#[derive(Clone)]
pub struct Computation<'a> {
    /// The operations. The last node is the result.
    pub graph: Arc<Graph>,
    /// By the number of the graph's source.
    pub arrays: Vec<Array<'a>>,
}

impl<'a> Computation<'a> {
    /// `graph`, with one of `arrays` for each of its sources.
    pub fn new(graph: Graph, arrays: Vec<Array<'a>>) -> Self {
        debug_assert_eq!(graph.sources().len(), arrays.len());
        Self { graph: Arc::new(graph), arrays }
    }

    /// What a rewrite made, on the arrays that it was `offered`.
    pub fn rewritten(rewritten: Rewritten, offered: &[Array<'a>]) -> Self {
        let arrays = rewritten.pick(offered);
        Self::new(rewritten.graph, arrays)
    }

    /// The result converted to `dtype`.
    pub fn astype(&self, dtype: DType) -> Self {
        Self::rewritten(rewrite::astype(&self.graph, dtype), &self.arrays)
    }

    /// The same computation, with the result of `reference` as its side result; see [`Graph::with_reference`].
    pub fn with_reference(&self, reference: &Self) -> Self {
        let arrays = [&self.arrays[..], &reference.arrays].concat();
        Self::new(self.graph.with_reference(&reference.graph), arrays)
    }

    /// Its arrays, with each that is joined from others replaced by those.
    pub fn leaves(&self) -> impl Iterator<Item = &Array<'a>> {
        self.arrays.iter().flat_map(Array::leaves)
    }

    /// Whether one of its arrays is not plainly in memory.
    pub fn reads_files(&self) -> bool {
        self.arrays.iter().any(|array| array.info().medium != Medium::Memory)
    }

    /// The result's shape.
    pub fn shape(&self) -> &[usize] {
        &self.graph.result().shape
    }

    /// The type that the result counts as.
    pub fn dtype(&self) -> DType {
        self.graph.nominal_type(self.graph.result_id())
    }

    /// An error if one of the arrays is in a local file that is no longer as it was opened. A thorough
    /// look costs more, and is for when a read has failed.
    pub fn check_unchanged(&self, is_thorough: bool) -> Result<()> {
        let mut local = self.leaves().filter(|array| array.info().link.is_none());
        local.try_for_each(|array| array.check_unchanged(is_thorough))
    }

    /// The same for the arrays on servers. That takes requests, and is needed only once, after a run: each read
    /// has checked the version that it got.
    pub fn check_unchanged_on_servers(&self) -> Result<()> {
        let remote: Vec<_> = self.leaves().filter(|array| array.info().link.is_some()).collect();
        visit_together(&remote, true, |array| array.check_unchanged(false)).map(drop)
    }
}
