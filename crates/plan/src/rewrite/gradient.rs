//! The gradients of an einsum, which are einsums themselves.
//!
//! For `ik,kj->ij` and a cotangent `g` of the result's shape, the gradient for the first operand is
//! `ij,kj->ik` of `g` and the second operand: the operand and the result change places.

use einstream_tensor::{ArrayInfo, DType, Dims, Error, Layout, Medium, Result, format_shape};

use super::Rewritten;
use super::builder::{Builder, Factor};
use crate::subscripts::Subscripts;
use crate::{Graph, NodeKind};

/// The gradient for one operand.
pub struct Gradient {
    /// It is offered the sources of the einsum, those of the cotangent, and then `ones`.
    pub rewritten: Rewritten,
    /// The new sources that it asks for.
    pub ones: Vec<Ones>,
}

/// A vector of ones or an identity matrix, in a few bytes. As a factor, it gives an einsum's result
/// an axis that none of the other factors has.
#[derive(Clone, Debug)]
pub struct Ones {
    /// The array's memory.
    pub bytes: Vec<u8>,
    /// Where each element is in it.
    pub layout: Layout,
}

impl Ones {
    /// Every element is the same byte.
    fn vector(extent: usize) -> Self {
        let shape = [extent][..].into();
        let strides = [0][..].into();
        Self { bytes: vec![1], layout: Layout { dtype: DType::I8, shape, strides, offset: 0 } }
    }

    /// Element (i, j) is byte `middle + i - j`, and only the middle byte is 1.
    fn identity(extent: usize) -> Self {
        let middle = extent.saturating_sub(1);
        let mut bytes = vec![0; 2 * middle + 1];
        bytes[middle] = 1;
        let shape = [extent, extent][..].into();
        let strides = [1, -1][..].into();
        Self { bytes, layout: Layout { dtype: DType::I8, shape, strides, offset: middle } }
    }
}

/// For each operand of `einsum`, the gradient of the sum of its result times `cotangent`. For complex
/// numbers the other operands are conjugated, as in PyTorch.
pub fn gradients(einsum: &Graph, cotangent: &Graph) -> Result<Vec<Gradient>> {
    let NodeKind::Contract(subscripts, _) = &einsum.result().kind else {
        return Err(Error::request("gradients need an einsum; use Einsum::new"));
    };
    if cotangent.result().shape != einsum.result().shape {
        return Err(Error::request(format!(
            "the cotangent has shape {}, but the result has {}",
            format_shape(&cotangent.result().shape),
            format_shape(&einsum.result().shape)
        )));
    }
    let operands = 0..subscripts.inputs.len();
    operands.map(|operand| gradient(einsum, subscripts, cotangent, operand)).collect()
}

/// The gradient for the operand number `wanted`.
fn gradient(
    einsum: &Graph,
    subscripts: &Subscripts,
    cotangent: &Graph,
    wanted: usize,
) -> Result<Gradient> {
    let operands = einsum.arguments(einsum.result_id());
    let mut product =
        Product { builder: Builder::starting_with(einsum), factors: Vec::new(), ones: Vec::new() };
    let node = product.builder.import(cotangent);
    product.factors.push(Factor { node, indices: subscripts.output.clone() });
    for other in (0..operands.len()).filter(|&other| other != wanted) {
        let node = product.builder.conj(operands[other]);
        product.factors.push(Factor { node, indices: subscripts.inputs[other].clone() });
    }

    let mut output = Dims::new();
    for (axis, &extent) in einsum.node(operands[wanted]).shape.iter().enumerate() {
        let index = subscripts.inputs[wanted][axis];
        let unused_index = subscripts.extents.len() + axis;
        if extent == 1 {
            // The operand was broadcast along the index, so the gradient is summed over it.
            product.add_ones(Ones::vector(extent), &[unused_index]);
            output.push(unused_index);
        } else if output.contains(&index) {
            // Only the operand's diagonal was used, as in `ii->`. Elsewhere the gradient is zero.
            product.add_ones(Ones::identity(extent), &[index, unused_index]);
            output.push(unused_index);
        } else {
            if !product.spans(index, extent) {
                // The operand alone was summed over the index, as in `ij->i`. The gradient repeats.
                product.add_ones(Ones::vector(extent), &[index]);
            }
            output.push(index);
        }
    }
    let Product { mut builder, factors, ones } = product;
    let result = builder.einsum(&factors, &output)?;
    Ok(Gradient { rewritten: builder.extract(result), ones })
}

/// The factors of a gradient, as they are gathered.
struct Product {
    builder: Builder,
    factors: Vec<Factor>,
    ones: Vec<Ones>,
}

impl Product {
    fn add_ones(&mut self, ones: Ones, indices: &[usize]) {
        let node = self.builder.source(&ArrayInfo::strided(ones.layout.clone(), Medium::Memory));
        self.factors.push(Factor { node, indices: indices.into() });
        self.ones.push(ones);
    }

    /// Whether a factor has `index` at its full `extent`.
    fn spans(&self, index: usize, extent: usize) -> bool {
        self.factors.iter().any(|factor| {
            let shape = &self.builder.node(factor.node).shape;
            factor.indices.iter().zip(shape).any(|axis| axis == (&index, &extent))
        })
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::types::Complex64;

    use super::super::naive::{Array, Bench, evaluate, evaluate_graph};
    use super::*;

    fn values_of(ones: &Ones) -> Array {
        Array::from_fn(&ones.layout.shape, |point| {
            let steps = point.iter().zip(&ones.layout.strides).map(|(&i, step)| i as isize * step);
            f64::from(ones.bytes[ones.layout.offset.wrapping_add_signed(steps.sum())]).into()
        })
    }

    /// An einsum is linear in each operand, so a unit operand gives one element of the gradient.
    fn naive_gradient(graph: &Graph, sources: &[Array], cotangent: &Array, wanted: usize) -> Array {
        let shape = &sources[wanted].shape;
        Array::from_fn(shape, |point| {
            let mut sources = sources.to_vec();
            sources[wanted] = Array::from_fn(shape, |other| f64::from(other == point).into());
            let result = evaluate_graph(graph, &sources);
            let products = result.values.iter().zip(&cotangent.values).map(|(r, g)| r.conj() * g);
            products.sum::<Complex64>()
        })
    }

    #[test]
    fn gradients_agree_with_the_definition() {
        let cases: [(&str, &[&[usize]]); 6] = [
            ("ik,kj->ij", &[&[2, 3], &[3, 4]]),
            ("ii->", &[&[3, 3]]),
            ("ij->i", &[&[2, 3]]),
            ("ij,ij->j", &[&[1, 3], &[2, 3]]),
            ("iij,j,k->ik", &[&[2, 2, 3], &[3], &[4]]),
            (",i->i", &[&[], &[3]]),
        ];
        for (expression, shapes) in cases {
            let mut bench = Bench::default();
            let operands: Vec<_> =
                shapes.iter().map(|shape| bench.random(shape, DType::C128)).collect();
            let result = bench.einsum(expression, &operands);
            let (graph, sources) = bench.finish(result);
            let cotangent = Array::random(&graph.result().shape, DType::C128, 99);

            let all = gradients(&graph, &Graph::of_source(&cotangent.info(DType::C128))).unwrap();
            assert_eq!(all.len(), shapes.len());
            for (wanted, gradient) in all.iter().enumerate() {
                let mut offered = sources.clone();
                offered.push(cotangent.clone());
                offered.extend(gradient.ones.iter().map(values_of));
                let expected = naive_gradient(&graph, &sources, &cotangent, wanted);
                evaluate(&gradient.rewritten, &offered).assert_near(&expected);
            }
        }
    }

    #[test]
    fn a_cotangent_of_another_shape_is_refused() {
        let mut bench = Bench::default();
        let a = bench.random(&[2, 3], DType::F64);
        let sums = bench.einsum("ij->i", &[a]);
        let (graph, sources) = bench.finish(sums);
        let cotangent = Graph::of_source(&sources[0].info(DType::F64));
        let error = gradients(&graph, &cotangent).err().unwrap().to_string();
        assert_eq!(error, "the cotangent has shape (2, 3), but the result has (2,)");
    }
}
