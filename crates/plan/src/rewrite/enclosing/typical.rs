//! What each node of a job is like, if its operands are typical: normally distributed, and scaled so that a
//! product of them has elements of size 1.
//!
//! A few numbers stand for each node, and go through the job. That tells which witnesses it is likely to need,
//! before any data is read. A wrong guess costs time, but never accuracy.

use einstream_tensor::elementwise::Enclosure;
use einstream_tensor::types::Complex64;
use einstream_tensor::{Dims, Element, Reduction, Summary};

use crate::graph::beneath_views;
use crate::{Function, Graph, NodeId, NodeKind};

/// The root mean squares of eight equally likely ranges of the standard normal distribution, with their signs.
const QUANTILES: [f64; 8] = [-1.71, -0.91, -0.5, -0.18, 0.18, 0.5, 0.91, 1.71];

/// The numbers that stand for a node.
#[derive(Clone, Copy)]
pub(super) struct Sample([f64; QUANTILES.len()]);

impl Sample {
    /// Normal numbers, in an order of their own for each `seed`.
    fn normal(mean: f64, deviation: f64, seed: NodeId) -> Self {
        let mut numbers = QUANTILES.map(|quantile| mean + deviation * quantile);
        fastrand::Rng::with_seed(seed as u64).shuffle(&mut numbers);
        Self(numbers)
    }

    fn mean(self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// The root of the mean square.
    pub fn size(self) -> f64 {
        Self(self.0.map(|x| x * x)).mean().sqrt()
    }

    fn deviation(self) -> f64 {
        Self(self.0.map(|x| x - self.mean())).size()
    }

    /// How far from the mean the furthest of `len` such numbers is.
    fn reach(self, len: f64) -> f64 {
        (2.0 * len.max(1.0).ln()).sqrt() * self.deviation()
    }

    /// The greatest absolute value among `len` of them.
    pub fn peak(self, len: f64) -> f64 {
        self.mean().abs() + self.reach(len)
    }

    /// The least. It is near zero if they are spread around that.
    fn least(self, len: f64) -> f64 {
        (self.mean().abs() - self.reach(len)).max(self.size() / len)
    }
}

/// The least absolute value of the node `id`, which is like `sample` and is divided by.
///
/// A job divides by a sum, such as that of some weights, where its terms have one sign. Nothing in the graph shows that.
pub(super) fn least_of_divisor(graph: &Graph, id: NodeId, sample: Sample) -> f64 {
    const LEAST_SHARE_OF_SUM: f64 = 0.1;
    let least = sample.least(graph.node(id).elements());
    match graph.node(beneath_views(graph.nodes(), id)).kind {
        NodeKind::Reduce(Reduction::Sum, _) | NodeKind::Contract(..) => {
            least.max(LEAST_SHARE_OF_SUM * sample.size())
        }
        _ => least,
    }
}

/// By node of `graph`. Its `enclosures` tell which nodes have one sign.
pub(super) fn samples(graph: &Graph, enclosures: &[Enclosure]) -> Vec<Sample> {
    let scales = scales_of_sources(graph);
    let mut samples: Vec<Sample> = Vec::with_capacity(graph.nodes().len());
    for (id, (node, arguments)) in graph.nodes().iter().enumerate() {
        let given: Dims<Sample> = arguments.iter().map(|&id| samples[id]).collect();
        let terms = |argument: NodeId| graph.node(argument).elements() / node.elements().max(1.0);
        // The mean of so few numbers of both signs is chance.
        let sums_of = |terms: f64, mean: f64, deviation: f64| {
            let mean = if enclosures[id].range.has_one_sign() { mean } else { 0.0 };
            Sample::normal(terms * mean, terms.sqrt() * deviation, id)
        };
        let sample = match &node.kind {
            NodeKind::Source(_) => Sample::normal(0.0, scales[id], id),
            NodeKind::Constant(value) => {
                Sample::normal(Complex64::from_scalar(*value).norm(), 0.0, id)
            }
            NodeKind::View(_) => given[0],
            NodeKind::Map(function) => match function.elementwise() {
                Some(operation) => Sample(std::array::from_fn(|at| {
                    let values: Dims<Complex64> = given.iter().map(|x| x.0[at].into()).collect();
                    (operation.row().definition)(&values).re
                })),
                None => given[0],
            },
            NodeKind::Contract(subscripts, _) => {
                let mut size: f64 = given.iter().map(|factor| factor.size()).product();
                // Nothing cancels on the diagonal of a Gram matrix.
                if let [left, right] = arguments[..]
                    && beneath_views(graph.nodes(), left) == beneath_views(graph.nodes(), right)
                {
                    size *= (1.0 + subscripts.terms() / node.elements().sqrt()).sqrt();
                }
                sums_of(subscripts.terms(), given.iter().map(|x| x.mean()).product(), size)
            }
            NodeKind::Reduce(Reduction::Sum, _) => {
                sums_of(terms(arguments[0]), given[0].mean(), given[0].deviation())
            }
            NodeKind::Summarise(Summary::Running { len, .. }, _) => {
                sums_of(*len as f64 / 2.0, given[0].mean(), given[0].deviation())
            }
            NodeKind::Summarise(Summary::GroupSums { .. }, _) => {
                sums_of(terms(arguments[0]), given[0].mean(), given[0].deviation())
            }
            NodeKind::Summarise(Summary::Variance { .. }, _) => {
                Sample::normal(given[0].deviation().powi(2), 0.0, id)
            }
            NodeKind::Reduce(..) | NodeKind::Summarise(Summary::Top { .. }, _) => {
                Sample::normal(given[0].peak(terms(arguments[0])), 0.0, id)
            }
        };
        // Real data is not what makes a job all zeros, or NaN.
        let is_telling = sample.size().is_normal() || node.is_constant();
        samples.push(if is_telling { sample } else { Sample::normal(0.0, 1.0, id) });
    }
    samples
}

/// By node, if it is a source: the standard deviation with which an einsum of it has elements of size 1.
fn scales_of_sources(graph: &Graph) -> Vec<f64> {
    let mut scales = vec![1.0; graph.nodes().len()];
    for (id, (node, arguments)) in graph.nodes().iter().enumerate().rev() {
        let scale = match &node.kind {
            NodeKind::Contract(subscripts, _) => {
                subscripts.terms().powf(-0.5 / arguments.len() as f64)
            }
            NodeKind::View(_) | NodeKind::Map(Function::Cast) => scales[id],
            _ => continue,
        };
        for &argument in arguments {
            scales[argument] = scale.min(scales[argument]);
        }
    }
    scales
}
