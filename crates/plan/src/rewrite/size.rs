//! A graph whose last step takes the size of an array: its absolute values, or its norms along some axes.
//!
//! That step keeps the Frobenius norm, and by the triangle inequality it makes no error larger. So the
//! graph meets any tolerance that the array does.

use einstream_tensor::{Dims, Reduction, Result, Unary};

use super::Rewritten;
use super::builder::Builder;
use crate::{Function, Graph, NodeId, NodeKind};

/// A way to take the size of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    /// The absolute value of each element.
    Absolute,
    /// The Euclidean norms along these axes.
    Norms(Dims<usize>),
}

impl Size {
    /// The last step of `graph`, if it takes a size, and the graph of its argument.
    pub fn split_off(graph: &Graph) -> Option<(Self, Rewritten)> {
        let builder = Builder::starting_with(graph);
        let (size, argument) = Self::candidate(&builder, graph.result_id())?;
        let argument = builder.extract(argument);
        // A conversion that was passed over may be the user's own, and change the values.
        let rebuilt = size.of(&argument.graph).ok()?;
        (rebuilt.graph == builder.extract(graph.result_id()).graph).then_some((size, argument))
    }

    /// This size of the result of `graph`.
    pub fn of(&self, graph: &Graph) -> Result<Rewritten> {
        let mut builder = Builder::starting_with(graph);
        let size = match self {
            Self::Absolute => builder.unary(Unary::Abs, graph.result_id()),
            Self::Norms(axes) => builder.norm(graph.result_id(), axes)?,
        };
        Ok(builder.extract(size))
    }

    /// The size that the node `result` seems to take, conversions aside, and its argument.
    fn candidate(builder: &Builder, result: NodeId) -> Option<(Self, NodeId)> {
        let argument_if = |id: NodeId, function: Function| {
            (builder.node(id).kind == NodeKind::Map(function)).then(|| builder.arguments(id)[0])
        };
        if let Some(argument) = argument_if(result, Function::Unary(Unary::Abs)) {
            return Some((Self::Absolute, argument));
        }
        let unconverted = |id: NodeId| argument_if(id, Function::Cast).unwrap_or(id);
        let sums = argument_if(unconverted(result), Function::Unary(Unary::Sqrt))?;
        let NodeKind::Reduce(Reduction::Sum, axes) = &builder.node(sums).kind else { return None };
        let argument = argument_if(builder.arguments(sums)[0], Function::Unary(Unary::AbsSquared))?;
        Some((Self::Norms(axes.clone()), unconverted(argument)))
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::DType;

    use super::super::naive::Bench;
    use super::*;

    fn product(dtype: DType) -> Graph {
        let mut bench = Bench::default();
        let [a, b] = [[3, 5], [5, 4]].map(|shape| bench.random(&shape, dtype));
        let product = bench.einsum("ik,kj->ij", &[a, b]);
        bench.finish(product).0
    }

    #[test]
    fn a_size_is_split_off_again() {
        for dtype in [DType::F32, DType::F64, DType::C64] {
            let product = product(dtype);
            assert_eq!(Size::split_off(&product), None);
            for size in
                [Size::Absolute, Size::Norms([1][..].into()), Size::Norms([0, 1][..].into())]
            {
                let (found, argument) = Size::split_off(&size.of(&product).unwrap().graph).unwrap();
                assert_eq!((found, &argument.graph), (size, &product));
            }
        }
    }

    #[test]
    fn a_conversion_of_the_users_is_not_passed_over() {
        let norms = Size::Norms([1][..].into());
        let truncated =
            super::super::astype(&norms.of(&product(DType::F64)).unwrap().graph, DType::I8);
        assert_eq!(Size::split_off(&truncated.graph), None);
        let real_parts = super::super::astype(&product(DType::C128), DType::F64);
        assert_eq!(
            Size::split_off(&norms.of(&real_parts.graph).unwrap().graph).map(|found| found.1.graph),
            None
        );
    }
}
