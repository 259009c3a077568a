//! The gradients of an einsum, which are einsums themselves.

use einstream_plan::{Expression, NodeKind, Subscript};
use einstream_tensor::{DType, Error, Layout, Result, format_shape};

use super::Tensor;

/// A matrix of zeros with ones on its diagonal, or a vector of ones, in a few bytes.
fn ones(extent: usize, rank: usize) -> Result<Tensor<'static>> {
    let (middle, strides) =
        if rank == 2 { (extent.saturating_sub(1), &[1, -1][..]) } else { (0, &[0][..]) };
    let mut bytes = vec![0; 2 * middle + 1];
    bytes[middle] = 1;
    Tensor::from_bytes(
        bytes,
        Layout {
            dtype: DType::I8,
            shape: vec![extent; rank].into(),
            strides: strides.into(),
            offset: middle,
        },
    )
}

/// The gradient for each operand of `product`, which is an einsum.
fn of_operands<'a>(product: &Tensor<'a>, cotangent: &Tensor<'a>) -> Result<Vec<Tensor<'a>>> {
    let NodeKind::Contract(subscripts, _) = &product.node().kind else {
        return Err(Error::request("gradients need an einsum; use Einsum::new"));
    };
    if cotangent.shape() != product.shape() {
        let [own, wanted] = [cotangent, product].map(|tensor| format_shape(tensor.shape()));
        return Err(Error::request(format!(
            "the cotangent has shape {own}, but the result has {wanted}"
        )));
    }
    let gradient = |(wanted, operand): (usize, &Tensor<'a>)| {
        let mut factors = vec![(subscripts.output.to_vec(), cotangent.clone())];
        for (at, other) in product.arguments().iter().enumerate().filter(|own| own.0 != wanted) {
            let other = if other.dtype().is_complex() {
                other.unary(einstream_tensor::Unary::Conj)
            } else {
                other.clone()
            };
            factors.push((subscripts.inputs[at].to_vec(), other));
        }
        let mut output: Vec<usize> = Vec::new();
        for (axis, (&index, &extent)) in
            subscripts.inputs[wanted].iter().zip(operand.shape()).enumerate()
        {
            let fresh = subscripts.extents.len() + axis;
            let is_spanned = |own: &(Vec<usize>, Tensor<'_>)| {
                own.0.iter().zip(own.1.shape()).any(|axis| axis == (&index, &extent))
            };
            let (label, filler) = match () {
                // It was broadcast, so the index is summed.
                () if extent == 1 => (fresh, Some(vec![fresh])),
                // Only its diagonal was used.
                () if output.contains(&index) => (fresh, Some(vec![index, fresh])),
                () => (index, (!factors.iter().any(is_spanned)).then(|| vec![index])),
            };
            if let Some(labels) = filler {
                factors.push((labels.clone(), ones(extent, labels.len())?));
            }
            output.push(label);
        }
        let spelt = |labels: &[usize]| labels.iter().copied().map(Subscript::Number).collect();
        let expression = Expression::new(
            factors.iter().map(|own| spelt(&own.0)).collect(),
            Some(spelt(&output)),
        )?;
        let operands: Vec<Tensor<'a>> = factors.into_iter().map(|own| own.1).collect();
        let nodes: Vec<_> = operands.iter().map(Tensor::node).collect();
        let node =
            einstream_plan::Node::contract(&expression, &nodes, None, None, &|_| String::new())?;
        Ok(Tensor::new(node, operands))
    };
    product.arguments().iter().enumerate().map(gradient).collect()
}

impl Tensor<'_> {
    /// For each operand of this einsum, the gradient of the sum of it times `cotangent`.
    pub fn gradients(&self, cotangent: &Self) -> Result<Vec<Self>> {
        of_operands(self, cotangent)
    }
}
