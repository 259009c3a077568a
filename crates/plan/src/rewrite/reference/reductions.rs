//! The magnitudes of products along an axis, and of summaries.

use einstream_tensor::elementwise::{Argument, UNIT_ROUNDOFF};
use einstream_tensor::{DType, Reduction, Summary, Unary};

use super::Reference;
use crate::{Node, NodeId, NodeKind};

impl Reference {
    /// The magnitude of the job's `node`, which is at `id`, from the `magnitudes` of its `arguments`.
    pub(super) fn add_magnitude_of_reduction(
        &mut self,
        id: NodeId,
        node: &Node,
        arguments: &[NodeId],
        magnitudes: &[NodeId],
    ) -> NodeId {
        let value = self.exact[arguments[0]];
        let result = self.exact[id];
        let magnitude = magnitudes[0];
        let like_node = |kind| Node { kind, dtype: DType::F64, shape: node.shape.clone() };
        let (summary, axes) = match &node.kind {
            NodeKind::Summarise(summary, axes) => (*summary, axes),
            NodeKind::Reduce(_, axes) => {
                let reducing = |reduction| like_node(NodeKind::Reduce(reduction, axes.clone()));
                return self.of_product(value, magnitude, reducing);
            }
            _ => unreachable!("this is for reductions"),
        };
        let summarising = |summary| like_node(NodeKind::Summarise(summary, axes.clone()));
        let greatest = Node {
            shape: node.shape[1..].into(),
            ..like_node(NodeKind::Reduce(Reduction::Max, axes.clone()))
        };
        match summary {
            Summary::Running { reduction: Reduction::Product, len } => {
                self.of_product(value, magnitude, |reduction| {
                    summarising(Summary::Running { reduction, len })
                })
            }
            Summary::Running { .. } => self.builder.add(summarising(summary), &[magnitude]),
            Summary::GroupSums { .. } => {
                let sums =
                    self.builder.add(summarising(summary), &[magnitude, self.exact[arguments[1]]]);
                let is_sure = self.is_exact[arguments[1]];
                self.calculate(|of| of(sums) * if is_sure { 1.0 } else { f64::NAN })
            }
            // Any value may turn out to be among the first.
            Summary::Top { .. } => {
                let greatest = self.builder.add(greatest, &[magnitude]);
                self.calculate(|of| of(result).unary(Unary::IsNan) * 0.0 + of(greatest))
            }
            // A patch's deviations are summed in a run of at most a thousand, as any sum's terms are.
            Summary::Variance { .. } if self.is_exact[arguments[0]] => {
                self.calculate(|of| of(result) * 2.0)
            }
            // If each value moves by up to ε m, the standard deviation moves by up to about 2 ε m.
            Summary::Variance { .. } => {
                let counted = self.calculate(|of| {
                    of(value)
                        .unary(Unary::IsNan)
                        .select(of(value).unary(Unary::IsNan) * 0.0, of(magnitude))
                });
                let greatest = self.builder.add(greatest, &[counted]);
                self.calculate(|of| {
                    let spread = of(result).unary(Unary::Sqrt) + of(greatest) * UNIT_ROUNDOFF;
                    of(result) * 2.0 + spread * of(greatest) * 4.0
                })
            }
        }
    }

    /// The relative errors of a product's factors add up. `reducing` gives the node that reduces as the job's does.
    fn of_product(
        &mut self,
        value: NodeId,
        magnitude: NodeId,
        reducing: impl Fn(Reduction) -> Node,
    ) -> NodeId {
        let size = self.calculate(|of| {
            Argument { value: of(value), magnitude: of(magnitude), is_exact: false }.nonzero_abs()
        });
        let relative = self.calculate(|of| of(magnitude) / of(size));
        let product = self.builder.add(reducing(Reduction::Product), &[size]);
        let errors = self.builder.add(reducing(Reduction::Sum), &[relative]);
        self.calculate(|of| of(product) * of(errors))
    }
}
