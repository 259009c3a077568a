//! The gradients of an einsum, as lazy tensors.

use einstream_plan::{Graph, rewrite};
use einstream_tensor::{ArrayInfo, Medium, Result};

use super::Tensor;

impl Tensor<'_> {
    /// For each operand of this einsum, the gradient of the sum of the einsum times `cotangent`.
    pub fn gradients(&self, cotangent: &Self) -> Result<Vec<Self>> {
        // The rewrite need not see how the operands are computed, so each is shown to it as a source.
        // The gradients then share the operands' own graphs, however large those are.
        let as_source =
            |tensor: &Self| ArrayInfo::new(tensor.dtype(), tensor.shape(), Medium::Memory);
        let mut einsum = Graph::default();
        let operands =
            self.arguments().iter().map(|operand| einsum.add_source(&as_source(operand)));
        let operands = operands.collect();
        einsum.add(self.node().clone(), operands);

        let mut gradients = Vec::new();
        for gradient in rewrite::gradients(&einsum, &Graph::of_source(&as_source(cotangent)))? {
            let mut offered = self.arguments().to_vec();
            offered.push(cotangent.clone());
            for ones in gradient.ones {
                offered.push(Self::from_bytes(ones.bytes, ones.layout)?);
            }
            let rewritten = gradient.rewritten;
            gradients.push(Self::from_graph(&rewritten.graph, &rewritten.pick(&offered)));
        }
        Ok(gradients)
    }
}
