//! Any operation of the table by its name, and those that are put together from several.
//!
//! Integers are computed in `i64`. A `u64` lies in the same bits, so where order matters it needs care.

use einstream_plan::{Node, NodeKind};
use einstream_tensor::{Binary, DType, Elementwise, Result, Scalar, Unary};

use super::{Operand, Tensor};

impl<'a> Tensor<'a> {
    /// `function` of each element, or an error if it does not take this type.
    pub fn checked_unary(&self, function: Unary) -> Result<Self> {
        Node::check_takes(Elementwise::Unary(function), self.dtype())?;
        Ok(match function {
            Unary::Real if !self.dtype().is_complex() => self.clone(),
            Unary::Abs if self.dtype() == DType::U64 => self.clone(),
            Unary::Sign if self.dtype() == DType::U64 => self.truth()?.astype(DType::I64),
            _ => self.unary(function),
        })
    }

    /// `function` of this tensor's elements and `other`'s, which broadcast as in numpy.
    pub fn binary(&self, function: Binary, other: Operand<'a>) -> Result<Self> {
        let other = other.resolve(self.dtype())?;
        let types = [self.dtype(), other.dtype()];
        if types.contains(&DType::U64) && DType::promote(types).is_exact() {
            return self.unsigned_binary(function, &other);
        }
        if function.row().types.gives_bool() {
            return self.as_stored().plain_binary(function, &other.as_stored());
        }
        self.plain_binary(function, &other)
    }

    fn plain_binary(&self, function: Binary, other: &Self) -> Result<Self> {
        let node = Node::binary(function, self.node(), other.node())?;
        Ok(Self::new(node, vec![self.clone(), other.clone()]))
    }

    /// A constant as its type would hold it, so that `x == 0.1` holds of an `f32` in any arithmetic. Any other
    /// tensor stays as it is.
    fn as_stored(&self) -> Self {
        let NodeKind::Constant(value) = self.node().kind else { return self.clone() };
        let mut element = [0; 16];
        value.write(self.dtype(), &mut element);
        Self::constant(Scalar::read(self.dtype(), &element), self.dtype())
    }

    /// A number of type `dtype`.
    pub fn constant(value: Scalar, dtype: DType) -> Self {
        Self::new(Node::constant(value, dtype), Vec::new())
    }

    /// Whether each element is other than zero.
    pub fn truth(&self) -> Result<Self> {
        if self.dtype() == DType::Bool {
            Ok(self.clone())
        } else {
            self.binary(Binary::NotEqual, 0.into())
        }
    }

    /// `chosen` where this tensor is not zero, and else `other`. All three broadcast.
    pub fn select(&self, chosen: Operand<'a>, other: Operand<'a>) -> Result<Self> {
        // A number takes the precision of the other choice.
        let (chosen, other) = if let Operand::Number(_) = chosen {
            let other = other.resolve(DType::I64)?;
            (chosen.resolve(other.dtype())?, other)
        } else {
            let chosen = chosen.resolve(DType::I64)?;
            let other = other.resolve(chosen.dtype())?;
            (chosen, other)
        };
        let condition = self.truth()?;
        let node = Node::select(condition.node(), chosen.node(), other.node())?;
        Ok(Self::new(node, vec![condition, chosen.as_stored(), other.as_stored()]))
    }

    /// The same elements, with `value` for each NaN.
    pub fn nan_as(&self, value: f64) -> Result<Self> {
        if self.dtype().is_exact() {
            return Ok(self.clone());
        }
        self.is_number()?.select(self.into(), value.into())
    }

    /// Whether each element is other than NaN.
    pub(super) fn is_number(&self) -> Result<Self> {
        self.plain_binary(Binary::Equal, self)
    }
}

/// Integers of which some are `u64`.
impl Tensor<'_> {
    fn unsigned_binary(&self, function: Binary, other: &Self) -> Result<Self> {
        let is_signed = |tensor: &Self| tensor.dtype().numpy_kind() == Some('i');
        let is_negative = |tensor: &Self| tensor.plain_binary(Binary::Less, &tensor.number(0));
        let unsigned = match function {
            Binary::Less | Binary::LessEqual => {
                self.turned()?.plain_binary(function, &other.turned()?)?
            }
            Binary::Equal | Binary::NotEqual => self.plain_binary(function, other)?,
            Binary::Min | Binary::Max => {
                let is_less = self.unsigned_binary(Binary::Less, other)?;
                let [a, b] = if function == Binary::Min { [self, other] } else { [other, self] };
                return Ok(is_less.select(a.into(), b.into())?.astype(DType::U64));
            }
            Binary::FloorDivide => return Ok(self.unsigned_quotient(other)?.astype(DType::U64)),
            Binary::Remainder => {
                let rest = (self - (&self.unsigned_quotient(other)? * other)?)?;
                return Ok(other.select(rest.into(), 0.into())?.astype(DType::U64));
            }
            _ => return self.plain_binary(function, other),
        };
        // A negative number is less than any unsigned one.
        let (signed, outcome) = match (is_signed(self), is_signed(other)) {
            (true, _) => (self, function != Binary::Equal),
            (_, true) => (other, function == Binary::NotEqual),
            _ => return Ok(unsigned),
        };
        let outcome = Self::constant(Scalar::Int(outcome.into()), DType::Bool);
        is_negative(signed)?.select(outcome.into(), unsigned.into())
    }

    /// The bits with the top one turned over, as `i64`. Their order is that of the unsigned numbers.
    pub(super) fn turned(&self) -> Result<Self> {
        self.astype(DType::I64).plain_binary(Binary::Add, &self.number(i64::MIN))
    }

    /// Half of the dividend is a signed number. Twice its quotient is short of the true one by at most 1.
    fn unsigned_quotient(&self, divisor: &Self) -> Result<Self> {
        let signed = divisor.astype(DType::I64);
        let half = self
            .astype(DType::I64)
            .binary(Binary::FloorDivide, 2.into())?
            .binary(Binary::BitAnd, i64::MAX.into())?;
        let is_huge = signed.binary(Binary::Less, 0.into())?;
        let nearly = is_huge
            .select(0.into(), (&half.binary(Binary::FloorDivide, (&signed).into())? * 2)?.into())?;
        let rest = (self - (&nearly * &signed)?)?;
        let is_short = signed.turned()?.binary(Binary::LessEqual, rest.turned()?.into())?;
        signed.select((&nearly + is_short)?.into(), 0.into())
    }
}
