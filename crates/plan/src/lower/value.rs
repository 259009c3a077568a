//! Values: element-wise work that has not been given to a step yet.
//!
//! `2·exp(x)` is one value, whose program reads the term `x`. Whatever consumes the value can take
//! that program in, so that no tile of `exp(x)` is ever stored.

use einstream_tensor::{DType, Dims, Instruction, Op, Program, Scalar};

use crate::term::Label;

/// Element-wise work is fused into a product only if each matrix of its batch has this many
/// elements. Work on a block in packing or write-back has a fixed cost, which fewer do not repay.
pub const MIN_FUSED_BLOCK: f64 = 2048.0;

/// A program over terms.
#[derive(Clone, Debug)]
pub struct Value {
    /// Its last instruction gives the value.
    pub program: Program,
    /// By input of the program: the position of its term in the forest.
    pub inputs: Dims<usize>,
    /// From slowest to fastest, as it would best be stored.
    pub labels: Dims<Label>,
}

impl Value {
    /// A number.
    pub fn constant(value: Scalar, dtype: DType) -> Self {
        let instructions = vec![Instruction { op: Op::Constant(value), dtype }];
        Self { program: Program { instructions }, inputs: Dims::new(), labels: Dims::new() }
    }

    /// A tensor of zeros, such as an empty sum gives.
    pub fn zeros(labels: Dims<Label>, dtype: DType) -> Self {
        Self { labels, ..Self::constant(Scalar::Int(0), dtype) }
    }

    /// The number, if the value is nothing else.
    pub fn as_constant(&self) -> Option<Scalar> {
        match self.program.instructions[..] {
            [Instruction { op: Op::Constant(number), .. }] => Some(number),
            _ => None,
        }
    }

    /// The length of its program.
    pub fn instruction_count(&self) -> usize {
        self.program.instructions.len()
    }

    /// The value with one more instruction, which `op` makes from the position of the last.
    pub fn then(mut self, op: impl FnOnce(usize) -> Op, dtype: DType) -> Self {
        let op = op(self.instruction_count() - 1);
        self.program.instructions.push(Instruction { op, dtype });
        self
    }

    /// The value in the arithmetic type `dtype`.
    pub fn converted(mut self, dtype: DType) -> Self {
        if self.program.dtype() == dtype {
            return self;
        }
        // An input is widened straight from its stored type, which is exact also for the largest `u64`s.
        if let [only] = &mut self.program.instructions[..]
            && matches!(only.op, Op::Input(_))
            && (only.dtype.is_exact() || DType::promote([only.dtype, dtype]) == dtype)
        {
            only.dtype = dtype;
            return self;
        }
        self.then(|x| Op::Cast(x, dtype), dtype)
    }

    /// The value as an array of `dtype` would hold it. For `f16`, that is an `f32` which has been
    /// rounded to `f16`.
    pub fn rounded_to(self, dtype: DType) -> Self {
        let arithmetic = dtype.arithmetic();
        if dtype == arithmetic {
            self.converted(dtype)
        } else {
            self.then(|x| Op::Cast(x, dtype), arithmetic)
        }
    }

    /// Adds its instructions to `program`, which reads the terms in `inputs`, and adds to those the
    /// terms that are new. Returns the position of the instruction that gives this value.
    pub fn splice_into(&self, program: &mut Program, inputs: &mut Dims<usize>) -> usize {
        program.splice(&self.program, |program, input, dtype| {
            let number = position_or_push(inputs, self.inputs[input]);
            program.push(Op::Input(number), dtype)
        })
    }
}

/// The position of `term` in `inputs`, to which it is added if it is not there.
pub fn position_or_push(inputs: &mut Dims<usize>, term: usize) -> usize {
    inputs.iter().position(|&input| input == term).unwrap_or_else(|| {
        inputs.push(term);
        inputs.len() - 1
    })
}
