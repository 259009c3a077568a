//! Element-wise work as data.

use crate::{DType, Scalar};

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Unary {
    Negate,
    /// Real, also of a complex argument.
    Abs,
    /// The square of [`Unary::Abs`].
    AbsSquared,
    Conj,
    Exp,
    Sqrt,
}

/// A function of two elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    /// NaN if either is.
    Min,
    /// NaN if either is.
    Max,
}

/// How the values along the reduced axes become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Reduction {
    Sum,
    Min,
    Max,
}

impl Reduction {
    /// The function that joins two partial results.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Min => Binary::Min,
            Self::Max => Binary::Max,
        }
    }
}

/// What an instruction does. Arguments are the positions of earlier instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// An element of the step's input of this number, converted to the instruction's type.
    Input(usize),
    /// The same value everywhere.
    Constant(Scalar),
    /// The argument as an element of the given type, converted on to the instruction's type.
    Cast(usize, DType),
    /// A function of one argument.
    Unary(Unary, usize),
    /// A function of two arguments.
    Binary(Binary, usize, usize),
}

impl Op {
    /// The instructions whose values this one uses.
    pub fn arguments(self) -> impl Iterator<Item = usize> {
        match self {
            Self::Input(_) | Self::Constant(_) => [None, None],
            Self::Cast(a, _) | Self::Unary(_, a) => [Some(a), None],
            Self::Binary(_, a, b) => [Some(a), Some(b)],
        }
        .into_iter()
        .flatten()
    }
}

/// One value of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// How the value is computed.
    pub op: Op,
    /// Its type, always one that arithmetic is done in.
    pub dtype: DType,
}

/// A straight-line computation on elements, whose last instruction is its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// The instructions, each after its arguments.
    pub instructions: Vec<Instruction>,
}

impl Program {
    /// The program that gives input number `input` as `dtype`.
    pub fn input(input: usize, dtype: DType) -> Self {
        Self { instructions: vec![Instruction { op: Op::Input(input), dtype }] }
    }

    /// The type of the result.
    pub fn dtype(&self) -> DType {
        self.instructions[self.instructions.len() - 1].dtype
    }

    /// The input that the program passes on, if that is all it does.
    pub fn as_input(&self) -> Option<usize> {
        match self.instructions[..] {
            [Instruction { op: Op::Input(input), .. }] => Some(input),
            _ => None,
        }
    }

    /// The inputs that the program reads.
    pub fn inputs(&self) -> impl Iterator<Item = usize> + Clone {
        self.instructions.iter().filter_map(|instruction| match instruction.op {
            Op::Input(input) => Some(input),
            _ => None,
        })
    }

    /// The chance that the result is not known to be zero, given that of each input. Inputs are taken
    /// to be finite, and independent.
    pub fn stored_share(&self, mut of_input: impl FnMut(usize) -> f64) -> f64 {
        let mut shares = smallvec::SmallVec::<[f64; 48]>::new();
        let is_divisor = |at: usize| matches!(self.instructions[at].op, Op::Constant(divisor) if !divisor.is_zero());
        for instruction in &self.instructions {
            shares.push(match instruction.op {
                Op::Input(input) => of_input(input),
                Op::Binary(Binary::Divide, a, b) if is_divisor(b) => shares[a],
                Op::Constant(_)
                | Op::Unary(Unary::Exp, _)
                | Op::Binary(Binary::Power | Binary::Divide, ..) => 1.0,
                Op::Cast(a, _) | Op::Unary(_, a) => shares[a],
                Op::Binary(_, a, b) if a == b => shares[a],
                Op::Binary(Binary::Multiply, a, b) => shares[a] * shares[b],
                Op::Binary(_, a, b) => shares[a] + shares[b] - shares[a] * shares[b],
            });
        }
        shares[shares.len() - 1]
    }

    /// Adds an instruction unless an equal one is there, and returns its position.
    pub fn push(&mut self, op: Op, dtype: DType) -> usize {
        let instruction = Instruction { op, dtype };
        self.instructions.iter().position(|known| *known == instruction).unwrap_or_else(|| {
            self.instructions.push(instruction);
            self.instructions.len() - 1
        })
    }

    /// Makes one more instruction, from the position of the present result, the result.
    pub fn append(&mut self, op: impl FnOnce(usize) -> Op, dtype: DType) {
        self.instructions
            .push(Instruction { op: op(self.instructions.len().wrapping_sub(1)), dtype });
    }

    /// Adds all of `other`, with `input(self, number, dtype)` standing for each of its inputs.
    /// Returns the position of its result.
    pub fn splice(
        &mut self,
        other: &Self,
        mut input: impl FnMut(&mut Self, usize, DType) -> usize,
    ) -> usize {
        let mut moved: Vec<usize> = Vec::with_capacity(other.instructions.len());
        for &Instruction { op, dtype } in &other.instructions {
            moved.push(match op {
                Op::Input(number) => input(self, number, dtype),
                Op::Constant(_) => self.push(op, dtype),
                Op::Cast(a, through) => self.push(Op::Cast(moved[a], through), dtype),
                Op::Unary(f, a) => self.push(Op::Unary(f, moved[a]), dtype),
                Op::Binary(f, a, b) => self.push(Op::Binary(f, moved[a], moved[b]), dtype),
            });
        }
        moved[moved.len() - 1]
    }

    /// The program whose result is this one's times `other`'s, on the same inputs.
    pub fn times(&self, other: &Self) -> Self {
        let mut product = self.clone();
        let left = product.instructions.len() - 1;
        let right = product.splice(other, |program, i, dtype| program.push(Op::Input(i), dtype));
        let op = Op::Binary(Binary::Multiply, left, right);
        product.instructions.push(Instruction { op, dtype: self.dtype() });
        product
    }
}
