//! A side result that the result is checked against: its *reference*.
//!
//! A reference shares the job's reads, but must share none of its rounding: a check that reused a step which
//! was computed in `int8` would not see that step's error. So it has sources of its own, which makes each of
//! its nodes differ from all of the job's. Only lowering, which computes those nodes in `f64`, learns that such
//! a source is one of the job's files.

use einstream_tensor::Medium;

use super::{Graph, Node, NodeKind};

/// The sources of a reference. They are a graph's last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ReferenceSources {
    /// For each of them in turn: the number of the source that is read for it.
    read_as: Vec<usize>,
}

impl Graph {
    /// This graph, which has no side results, with the result of `reference` as one. Its sources are this
    /// graph's, and then those of `reference`.
    #[must_use]
    pub fn with_reference(&self, reference: &Self) -> Self {
        let first_source = self.sources.len();
        let mut joint = self.emptied();
        joint.sources.extend_from_slice(&reference.sources);
        joint.reference.read_as = (first_source..joint.sources.len()).collect();
        for (node, arguments) in &reference.nodes {
            let kind = match &node.kind {
                NodeKind::Source(number) => NodeKind::Source(first_source + number),
                other => other.clone(),
            };
            joint.add(Node { kind, ..node.clone() }, arguments.clone());
        }
        let first_node = joint.nodes.len();
        for (node, arguments) in &self.nodes {
            joint.add(node.clone(), arguments.iter().map(|id| first_node + id).collect());
        }
        joint.side_results = vec![reference.result_id()];
        joint
    }

    fn first_reference_source(&self) -> usize {
        self.sources.len() - self.reference.read_as.len()
    }

    /// Whether the source `number` is one of a reference.
    pub fn is_reference_source(&self, number: usize) -> bool {
        number >= self.first_reference_source()
    }

    /// [`Self::identify_sources`] for a `copy` of the reference. Only files have reads to share.
    pub(super) fn identify_reference_source(
        &mut self,
        copy: usize,
        original: usize,
        axes: &[Option<usize>],
    ) {
        let has_same_axes = axes.iter().copied().eq((0..axes.len()).map(Some));
        if has_same_axes && self.sources[copy].medium != Medium::Memory {
            let position = copy - self.first_reference_source();
            self.reference.read_as[position] = original;
        }
    }

    /// The source that is read for the source `number`.
    pub(crate) fn source_to_read(&self, number: usize) -> usize {
        match number.checked_sub(self.first_reference_source()) {
            Some(position) => self.reference.read_as[position],
            None => number,
        }
    }

    /// Whether a reference reads one of the job's files.
    pub(super) fn has_reference_on_files(&self) -> bool {
        self.reference.read_as.iter().any(|&number| !self.is_reference_source(number))
    }

    /// By node: whether it is a part of a reference.
    pub(crate) fn reference_nodes(&self) -> Vec<bool> {
        let mut is_reference: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for (node, arguments) in &self.nodes {
            is_reference.push(match node.kind {
                NodeKind::Source(number) => self.is_reference_source(number),
                _ => arguments.iter().any(|&argument| is_reference[argument]),
            });
        }
        is_reference
    }
}
