//! An einsum as a user states it: an expression, operands that may still be locations, and a factor.

use std::collections::HashMap;

use einstream_plan::{Expression, Node, path_from_positions};
use einstream_store::Location;
use einstream_tensor::{DType, Dims, Error, Result, Unary};

use crate::tensor::{Number, Operand, Tensor, check_conversion};

/// `alpha` times an einsum of operands, or times one tensor.
#[derive(Default)]
pub struct Contraction<'a> {
    /// `None` if the one operand is the result.
    pub expression: Option<Expression>,
    /// One for each term of the expression.
    pub operands: Vec<Operand<'a>>,
    /// The order of contraction, as `numpy.einsum_path` writes it; `None` leaves it to the planner.
    pub path: Option<Vec<Vec<usize>>>,
    /// The type of the result, and of the einsum's arithmetic.
    pub dtype: Option<DType>,
    /// A factor for the result.
    pub alpha: Option<Number>,
}

impl<'a> Contraction<'a> {
    /// An einsum in numpy's language, such as `ik,kj->ij`, with no operands yet.
    pub fn parse(expression: &str) -> Result<Self> {
        Ok(Self { expression: Some(Expression::parse(expression)?), ..Self::default() })
    }

    /// The one tensor or location, as it is.
    pub fn of(operand: impl Into<Operand<'a>>) -> Self {
        Self { operands: vec![operand.into()], ..Self::default() }
    }

    /// The result as a lazy tensor. Locations are opened, and tensors stay the versions that they are.
    pub fn lazy(self) -> Result<Tensor<'a>> {
        self.build(false)
    }

    /// The same, on the present version of every file.
    pub fn present(self) -> Result<Tensor<'a>> {
        // What is opened from a location now is the present version.
        let may_be_stale =
            self.operands.iter().any(|operand| matches!(operand, Operand::Tensor(_)));
        self.build(may_be_stale)
    }

    /// For each operand, the gradient of the sum of the result times `cotangent`.
    pub fn gradients(self, cotangent: Operand<'a>) -> Result<Vec<Tensor<'a>>> {
        let alpha = self.effective_alpha();
        let einsum = Self { dtype: None, alpha: None, ..self }.lazy()?;
        let mut cotangent = cotangent.resolve(einsum.dtype())?;
        if let Some(alpha) = alpha {
            cotangent = (&cotangent * einsum.number(alpha).unary(Unary::Conj))?;
        }
        einsum.gradients(&cotangent)
    }

    fn effective_alpha(&self) -> Option<Number> {
        self.alpha.filter(|alpha| !alpha.is_one())
    }

    fn build(mut self, refreshes: bool) -> Result<Tensor<'a>> {
        let mut operands = open_all(std::mem::take(&mut self.operands))?;
        let mut result = match &self.expression {
            Some(expression) => self.einsum(expression, operands)?,
            None if operands.len() == 1 => operands.remove(0),
            None => {
                return Err(Error::request("a tensor takes no further operands; use Einsum::new"));
            }
        };
        if refreshes {
            result = result.refreshed()?;
        }
        if let Some(alpha) = self.effective_alpha() {
            result = (&result * alpha)?;
            if let Some(dtype) = self.dtype {
                check_conversion(result.dtype(), dtype)?;
            }
        }
        Ok(match self.dtype {
            // Integers are computed in 64 bits, and what uses the result must see them wrapped.
            Some(dtype) if dtype.is_exact() && dtype != DType::I64 => result.rounded(dtype),
            Some(dtype) => result.astype(dtype),
            None => result,
        })
    }

    fn einsum(&self, expression: &Expression, operands: Vec<Tensor<'a>>) -> Result<Tensor<'a>> {
        let node = {
            let nodes: Dims<&Node> = operands.iter().map(Tensor::node).collect();
            let path = match &self.path {
                Some(steps) => Some(path_from_positions(steps, nodes.len())?),
                None => None,
            };
            if let Some(dtype) = self.dtype {
                check_conversion(DType::promote(nodes.iter().map(|node| node.dtype)), dtype)?;
            }
            let name = |position: usize| match operands[position].location() {
                Some(location) => location.to_string(),
                None => format!("operand {position}"),
            };
            Node::contract(expression, &nodes, self.dtype, path, &name)?
        };
        Ok(Tensor::new(node, operands))
    }
}

/// The operands as tensors. A location that is given twice is one array, and so can be read once.
fn open_all(operands: Vec<Operand<'_>>) -> Result<Vec<Tensor<'_>>> {
    let mut tensors: Vec<Tensor<'_>> = Vec::with_capacity(operands.len());
    let mut first_positions: HashMap<Location, usize> = HashMap::new();
    for operand in operands {
        if let Operand::Location(location) = &operand {
            let first = *first_positions.entry(location.clone()).or_insert(tensors.len());
            if first < tensors.len() {
                tensors.push(tensors[first].clone());
                continue;
            }
        }
        tensors.push(operand.resolve(DType::I64)?);
    }
    Ok(tensors)
}
