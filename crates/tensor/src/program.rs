//! Element-wise work as data.
//!
//! A program is a list of instructions, each of which gives one value. `2 * exp(x)` in `f64` is:
//!
//! ```text
//! 0: Constant(2)
//! 1: Input(0)
//! 2: Unary(Exp, 1)
//! 3: Binary(Multiply, 0, 2)
//! ```
//!
//! The planner builds programs, and the kernels run them on rows of elements.

use smallvec::SmallVec;

use crate::elementwise::{AtZero, Binary, Elementwise, Ternary, Unary};
use crate::{DType, Error, Result, Scalar};

/// Programs of up to this many instructions are analysed without an allocation.
const INLINE_INSTRUCTIONS: usize = 48;

/// How the values along the reduced axes become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Reduction {
    Sum,
    Min,
    Max,
    Product,
}

impl Reduction {
    /// What it starts from in `dtype`.
    pub fn identity(self, dtype: DType) -> Scalar {
        let start = match self {
            Self::Sum => 0.0,
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
            Self::Product => 1.0,
        };
        // An infinity becomes the greatest or the least integer.
        if dtype.is_exact() { Scalar::Int(start as i64) } else { Scalar::Real(start) }
    }

    /// The function that joins two partial results.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Min => Binary::Min,
            Self::Max => Binary::Max,
            Self::Product => Binary::Multiply,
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
    /// A function of three.
    Ternary(Ternary, [usize; 3]),
}

impl Op {
    /// The instructions whose values this one uses.
    #[inline]
    pub fn arguments(self) -> impl Iterator<Item = usize> {
        let arguments = match self {
            Self::Input(_) | Self::Constant(_) => [None; 3],
            Self::Cast(a, _) | Self::Unary(_, a) => [Some(a), None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Ternary(_, arguments) => arguments.map(Some),
        };
        arguments.into_iter().flatten()
    }

    /// The operation of the table that it applies, if it applies one.
    #[inline]
    pub fn elementwise(self) -> Option<Elementwise> {
        match self {
            Self::Input(_) | Self::Constant(_) | Self::Cast(..) => None,
            Self::Unary(operation, _) => Some(Elementwise::Unary(operation)),
            Self::Binary(operation, ..) => Some(Elementwise::Binary(operation)),
            Self::Ternary(operation, _) => Some(Elementwise::Ternary(operation)),
        }
    }

    /// `operation` of as many `arguments` as it takes.
    pub fn applying(operation: Elementwise, arguments: &[usize]) -> Self {
        match operation {
            Elementwise::Unary(function) => Self::Unary(function, arguments[0]),
            Elementwise::Binary(function) => Self::Binary(function, arguments[0], arguments[1]),
            Elementwise::Ternary(function) => {
                Self::Ternary(function, [arguments[0], arguments[1], arguments[2]])
            }
        }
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

/// Building.
impl Program {
    /// The program that gives input number `input` as `dtype`.
    pub fn input(input: usize, dtype: DType) -> Self {
        Self { instructions: vec![Instruction { op: Op::Input(input), dtype }] }
    }

    /// Multiplies its result by `factor`.
    pub fn scale(&mut self, factor: Scalar) {
        let dtype = self.dtype();
        let value = self.instructions.len() - 1;
        let factor = self.push(Op::Constant(factor), dtype);
        self.instructions
            .push(Instruction { op: Op::Binary(Binary::Multiply, value, factor), dtype });
    }

    /// Adds an instruction unless an equal one is there, and returns its position.
    pub fn push(&mut self, op: Op, dtype: DType) -> usize {
        let instruction = Instruction { op, dtype };
        if let Some(position) = self.instructions.iter().position(|known| *known == instruction) {
            return position;
        }
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }

    /// Adds an instruction that becomes the result. `op` is given the position of the present result.
    pub fn append(&mut self, op: impl FnOnce(usize) -> Op, dtype: DType) {
        // An empty program has no result, and its first instruction asks for none.
        let present_result = self.instructions.len().wrapping_sub(1);
        self.instructions.push(Instruction { op: op(present_result), dtype });
    }

    /// Adds all of `other`, and returns the position of its result. For each input of `other`,
    /// `input(self, number, dtype)` gives the position of the instruction that stands for it.
    pub fn splice(
        &mut self,
        other: &Self,
        mut input: impl FnMut(&mut Self, usize, DType) -> usize,
    ) -> usize {
        // By position in `other`: the position here.
        let mut moved: Vec<usize> = Vec::with_capacity(other.instructions.len());
        for &Instruction { op, dtype } in &other.instructions {
            moved.push(match op {
                Op::Input(number) => input(self, number, dtype),
                Op::Constant(_) => self.push(op, dtype),
                Op::Cast(a, through) => self.push(Op::Cast(moved[a], through), dtype),
                Op::Unary(f, a) => self.push(Op::Unary(f, moved[a]), dtype),
                Op::Binary(f, a, b) => self.push(Op::Binary(f, moved[a], moved[b]), dtype),
                Op::Ternary(f, all) => self.push(Op::Ternary(f, all.map(|at| moved[at])), dtype),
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

/// What can be told without running it.
impl Program {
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

    /// The flops for one element of the result. Reading and converting count as none.
    pub fn flops(&self) -> f64 {
        let flops = |instruction: &Instruction| match instruction.op.elementwise() {
            Some(operation) => operation.row().cost.flops(instruction.dtype),
            None => 0.0,
        };
        self.instructions.iter().map(flops).sum()
    }

    /// The chance that the result is not known to be zero, given that of each input. Inputs are taken
    /// to be finite, and independent.
    ///
    /// If half the chunks of `x` and of `y` are stored, that is 1/4 for `x * y`, 3/4 for `x + y`, and
    /// 1 for `exp(x)`. With chances of only 0 and 1, it tells whether a tile can be skipped.
    pub fn stored_share(&self, mut of_input: impl FnMut(usize) -> f64) -> f64 {
        let mut shares = SmallVec::<[f64; INLINE_INSTRUCTIONS]>::new();
        for instruction in &self.instructions {
            shares.push(match (instruction.op, instruction.op.elementwise()) {
                (Op::Input(input), _) => of_input(input),
                (Op::Cast(a, _), _) => shares[a],
                (op, Some(operation)) => self.share_of(op, operation.row().at_zero, &shares),
                (_, None) => 1.0,
            });
        }
        shares[shares.len() - 1]
    }

    /// The stored share of `op`, given the `shares` of the instructions before it.
    fn share_of(&self, op: Op, at_zero: AtZero, shares: &[f64]) -> f64 {
        let either = |a: f64, b: f64| a + b - a * b;
        // A zero in the expression counts as one, but not as a factor: its partner need not be finite.
        let share = |at: usize| match self.instructions[at].op {
            Op::Constant(value) if value.is_zero() => 0.0,
            _ => shares[at],
        };
        match (at_zero, op) {
            (AtZero::ZeroIfAllAre | AtZero::ZeroIfAnyIs, Op::Unary(_, a)) => shares[a],
            // A value is not independent of itself.
            (AtZero::ZeroIfAllAre | AtZero::ZeroIfAnyIs, Op::Binary(_, a, b)) if a == b => {
                shares[a]
            }
            (AtZero::ZeroIfAllAre, Op::Binary(_, a, b)) => either(share(a), share(b)),
            (AtZero::ZeroIfAnyIs, Op::Binary(_, a, b)) => shares[a] * shares[b],
            (AtZero::ZeroIfDividendIs, Op::Binary(_, a, b)) if self.is_nonzero_constant(b) => {
                shares[a]
            }
            (AtZero::ZeroIfChosenIs, Op::Ternary(_, [condition, a, b])) => {
                either(share(condition).min(share(a)), share(b))
            }
            _ => 1.0,
        }
    }

    fn is_nonzero_constant(&self, position: usize) -> bool {
        matches!(self.instructions[position].op, Op::Constant(value) if !value.is_zero())
    }

    /// Verifies all that the kernels rely on when they run the program on `inputs` inputs:
    ///
    /// - it has a result;
    /// - each instruction has a type that arithmetic is done in;
    /// - each argument is an earlier instruction, and each input exists;
    /// - each operation's arguments have one type, which it takes, and its result has the type that
    ///   the table gives for that.
    ///
    /// It makes one pass, and allocates nothing unless it fails.
    pub fn check(&self, inputs: usize) -> Result<()> {
        if self.instructions.is_empty() {
            return Err(Error::request("a program has no instructions"));
        }
        for position in 0..self.instructions.len() {
            if let Err(fault) = self.check_instruction(position, inputs) {
                return Err(self.faulty(position, fault));
            }
        }
        Ok(())
    }

    fn check_instruction(
        &self,
        position: usize,
        inputs: usize,
    ) -> std::result::Result<(), &'static str> {
        let Instruction { op, dtype } = self.instructions[position];
        if dtype.arithmetic() != dtype {
            return Err("has a type that no arithmetic is done in");
        }
        let type_of = |argument: usize| match self.instructions[..position].get(argument) {
            Some(earlier) => Ok(earlier.dtype),
            None => Err("has an argument that does not come before it"),
        };
        let (row, argument_type) = match op {
            Op::Input(input) if input >= inputs => return Err("reads an input that is not there"),
            Op::Input(_) | Op::Constant(_) => return Ok(()),
            Op::Cast(a, _) => return type_of(a).map(drop),
            Op::Unary(operation, a) => (operation.row(), type_of(a)?),
            Op::Binary(_, a, b) if type_of(a)? != type_of(b)? => {
                return Err("has arguments of two types");
            }
            Op::Binary(operation, a, _) => (operation.row(), type_of(a)?),
            Op::Ternary(_, [a, b, c])
                if type_of(a)? != type_of(b)? || type_of(b)? != type_of(c)? =>
            {
                return Err("has arguments of two types");
            }
            Op::Ternary(operation, [a, ..]) => (operation.row(), type_of(a)?),
        };
        if !row.types.takes(argument_type) {
            return Err("has an argument of a type that its operation does not take");
        }
        if row.types.takes_result_type() && argument_type != dtype {
            return Err("has an argument of another type than its own");
        }
        if row.types.computed(argument_type) != dtype {
            return Err("has a type that its operation does not give");
        }
        Ok(())
    }

    #[cold]
    fn faulty(&self, position: usize, fault: &str) -> Error {
        let Instruction { op, dtype } = self.instructions[position];
        Error::request(format!("instruction {position} of a program, {op:?} in {dtype}, {fault}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use DType::{C64, F16, F32, F64, I64};

    fn program(instructions: &[(Op, DType)]) -> Program {
        let instructions = instructions.iter().map(|&(op, dtype)| Instruction { op, dtype });
        Program { instructions: instructions.collect() }
    }

    #[test]
    fn a_sound_program_passes_its_check() {
        let sound = program(&[
            (Op::Input(1), C64),
            (Op::Unary(Unary::Abs, 0), F32),
            (Op::Cast(1, F16), F32),
            (Op::Constant(Scalar::Int(2)), F32),
            (Op::Binary(Binary::Divide, 2, 3), F32),
        ]);
        sound.check(2).unwrap();
    }

    #[test]
    fn the_check_names_each_fault() {
        let inputs = [(Op::Input(0), F32), (Op::Input(0), C64), (Op::Input(0), I64)];
        for (op, dtype, fault) in [
            (Op::Input(1), F32, "an input that is not there"),
            (Op::Input(0), F16, "no arithmetic"),
            (Op::Cast(3, F16), F32, "does not come before"),
            (Op::Unary(Unary::Exp, 9), F32, "does not come before"),
            (Op::Binary(Binary::Add, 0, 3), F32, "does not come before"),
            (Op::Binary(Binary::Add, 0, 1), F32, "two types"),
            (Op::Binary(Binary::Add, 0, 0), F64, "another type"),
            (Op::Unary(Unary::Exp, 2), F64, "another type"),
            (Op::Unary(Unary::Exp, 2), I64, "does not give"),
            (Op::Unary(Unary::Abs, 1), C64, "does not give"),
        ] {
            let faulty = program(&[&inputs[..], &[(op, dtype)]].concat());
            let message = faulty.check(1).unwrap_err().to_string();
            assert!(message.contains("instruction 3") && message.contains(fault), "{message}");
        }
        assert!(Program::default().check(0).is_err());
    }

    #[test]
    fn shares_and_flops_follow_the_table() {
        let start = [
            (Op::Input(0), C64),
            (Op::Input(1), C64),
            (Op::Constant(Scalar::Int(2)), C64),
            (Op::Constant(Scalar::Int(0)), C64),
        ];
        for (op, share, flops) in [
            (Op::Binary(Binary::Multiply, 0, 1), 0.25, 6.0),
            (Op::Binary(Binary::Multiply, 0, 0), 0.5, 6.0),
            (Op::Binary(Binary::Add, 0, 1), 0.75, 2.0),
            (Op::Binary(Binary::Divide, 0, 2), 0.5, 2.0),
            (Op::Binary(Binary::Divide, 0, 3), 1.0, 2.0),
            (Op::Binary(Binary::Divide, 0, 0), 1.0, 2.0),
            (Op::Unary(Unary::Sqrt, 0), 0.5, 2.0),
            (Op::Unary(Unary::Exp, 0), 1.0, 2.0),
            (Op::Cast(0, C64), 0.5, 0.0),
        ] {
            let program = program(&[&start[..], &[(op, C64)]].concat());
            assert_eq!(program.stored_share(|_| 0.5), share, "{op:?}");
            assert_eq!(program.flops(), flops, "{op:?}");
        }
    }
}
