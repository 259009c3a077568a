//! Fusion. A value is element-wise work that has not been given to a step yet, so that whatever
//! consumes it can take it in.

use einstream_tensor::{
    Binary, DType, Dims, Instruction, Op, Operation, Program, Reduction, Scalar, Unary,
};

use super::Lowering;
use crate::term::{Label, Step, Term, TermKind};

/// The most instructions in a fused program, which keeps its values in the smallest workspace.
const MAX_INSTRUCTIONS: usize = 40;

/// Work on a block in packing or write-back has a fixed cost, which fewer elements do not repay.
pub const MIN_FUSED_BLOCK: f64 = 2048.0;

/// A program over terms.
#[derive(Clone, Debug)]
pub struct Value {
    pub program: Program,
    pub inputs: Dims<usize>,
    /// From slowest to fastest, as it would best be stored.
    pub labels: Dims<Label>,
}

impl Value {
    pub fn constant(value: Scalar, dtype: DType) -> Self {
        let program =
            Program { instructions: vec![Instruction { op: Op::Constant(value), dtype }] };
        Self { program, inputs: Dims::new(), labels: Dims::new() }
    }

    pub fn zeros(labels: Dims<Label>, dtype: DType) -> Self {
        Self { labels, ..Self::constant(Scalar::Int(0), dtype) }
    }

    /// The value with one more instruction, made from the position of its result.
    pub fn then(mut self, op: impl FnOnce(usize) -> Op, dtype: DType) -> Self {
        let op = op(self.program.instructions.len() - 1);
        self.program.instructions.push(Instruction { op, dtype });
        self
    }

    /// The value in a wider arithmetic type.
    pub fn converted(mut self, dtype: DType) -> Self {
        match &mut self.program.instructions[..] {
            [.., last] if last.dtype == dtype => self,
            // Straight from the stored type, which is exact also for the largest `u64`s.
            [only] if matches!(only.op, Op::Input(_)) && widens(only.dtype, dtype) => {
                only.dtype = dtype;
                self
            }
            _ => self.then(|a| Op::Cast(a, dtype), dtype),
        }
    }

    /// The value as an array of `dtype` would hold it.
    pub fn rounded_to(self, dtype: DType) -> Self {
        let arithmetic = dtype.arithmetic();
        if dtype == arithmetic {
            self.converted(dtype)
        } else {
            self.then(|a| Op::Cast(a, dtype), arithmetic)
        }
    }

    /// Splices the program into `program`, whose inputs are `inputs`. Returns its result.
    pub fn splice_into(&self, program: &mut Program, inputs: &mut Dims<usize>) -> usize {
        program.splice(&self.program, |program, input, dtype| {
            let term = self.inputs[input];
            if !inputs.contains(&term) {
                inputs.push(term);
            }
            program
                .push(Op::Input(inputs.iter().take_while(|&&known| known != term).count()), dtype)
        })
    }
}

fn widens(from: DType, to: DType) -> bool {
    DType::promote([from, to]) == to
}

impl Lowering<'_> {
    pub(super) fn value_of(&self, term: usize) -> Value {
        let Term { dtype, labels, .. } = &self.forest.terms[term];
        Value {
            program: Program::input(0, dtype.arithmetic()),
            inputs: [term][..].into(),
            labels: labels.clone(),
        }
    }

    pub(super) fn add_step(&mut self, step: Step, labels: Dims<Label>, dtype: DType) -> usize {
        self.forest.terms.push(Term { kind: TermKind::Step(step), dtype, labels });
        self.forest.terms.len() - 1
    }

    /// The value as a term of its own.
    pub(super) fn settled(&mut self, value: Value) -> Value {
        let dtype = value.program.dtype();
        if value.program.as_input().is_some() && self.forest.terms[value.inputs[0]].dtype == dtype {
            return value;
        }
        let labels = value.labels.clone();
        let term = self.map_step(value, labels, dtype);
        self.value_of(term)
    }

    /// A step that stores `value`: the write-back of a product that it reads, or else a sweep.
    fn map_step(&mut self, value: Value, labels: Dims<Label>, dtype: DType) -> usize {
        let step = self.as_write_back(&value, &labels, dtype).unwrap_or(Step {
            operation: Operation::Sweep { program: value.program, reduction: Reduction::Sum },
            inputs: value.inputs,
            reduced: Dims::new(),
        });
        self.add_step(step, labels, dtype)
    }

    fn as_write_back(&self, value: &Value, labels: &[Label], dtype: DType) -> Option<Step> {
        let terms = &self.forest.terms;
        let fits = |&&term: &&usize| {
            let is_open = matches!(
                terms[term].as_step(),
                Some(Step { operation: Operation::Product { finish: None, .. }, .. })
            );
            let batch = terms[term]
                .labels
                .iter()
                .filter(|l| terms[term].inputs().iter().all(|&i| terms[i].labels.contains(l)));
            is_open
                && terms[term].dtype == dtype
                && terms[term].labels.len() == labels.len()
                && self.forest.len_of(labels) / self.forest.len_of(batch) >= MIN_FUSED_BLOCK
        };
        let &product = value.inputs.iter().find(fits).filter(|_| value.program.dtype() == dtype)?;
        let mut step = terms[product].as_step()?.clone();
        for &term in value.inputs.iter().filter(|&&term| term != product) {
            if !step.inputs.contains(&term) {
                step.inputs.push(term);
            }
        }
        let mut program = Program::default();
        program.splice(&value.program, |program, input, dtype| {
            // The product is not among the step's inputs, so it gets the number after the last.
            let number =
                step.inputs.iter().take_while(|&&term| term != value.inputs[input]).count();
            program.push(Op::Input(number), dtype)
        });
        if let Operation::Product { finish, .. } = &mut step.operation {
            *finish = Some(program);
        }
        Some(step)
    }

    /// The term that computes `value` with exactly these labels and this type.
    pub(super) fn finish_root(&mut self, value: Value, labels: Dims<Label>, dtype: DType) -> usize {
        if value.program.as_input().is_some() && value.program.dtype() == dtype {
            let term = &self.forest.terms[value.inputs[0]];
            if let Some(step) =
                term.as_step().filter(|_| term.dtype == dtype && term.labels.len() == labels.len())
            {
                return self.add_step(step.clone(), labels, dtype);
            }
        }
        self.map_step(value, labels, dtype)
    }

    /// `function` of two values of one type.
    pub(super) fn combine(&mut self, function: Binary, a: Value, b: Value) -> Value {
        let dtype = a.program.dtype();
        if let (Binary::Power, [Instruction { op: Op::Constant(power), .. }]) =
            (function, &b.program.instructions[..])
        {
            match power {
                Scalar::Int(2) | Scalar::Real(2.0) => {
                    return a.then(|x| Op::Binary(Binary::Multiply, x, x), dtype);
                }
                Scalar::Real(0.5) => return a.then(|x| Op::Unary(Unary::Sqrt, x), dtype),
                _ => {}
            }
        }
        let is_larger = self.forest.len_of(&a.labels) >= self.forest.len_of(&b.labels);
        let (large, small) = if is_larger { (&a, &b) } else { (&b, &a) };
        let new = small.labels.iter().filter(|label| !large.labels.contains(label));
        let labels: Dims<Label> = new.chain(&large.labels).copied().collect();
        let is_long =
            a.program.instructions.len() + b.program.instructions.len() >= MAX_INSTRUCTIONS;
        let [a, b] = [a, b].map(|value| {
            // Work on a broadcast operand would be done again for every copy.
            let is_repeated =
                value.program.instructions.len() > 1 && value.labels.len() < labels.len();
            let is_large = value.program.instructions.len() >= MAX_INSTRUCTIONS / 2;
            if is_repeated || (is_long && is_large) { self.settled(value) } else { value }
        });
        let (mut program, mut inputs) = (Program::default(), Dims::new());
        let op = Op::Binary(
            function,
            a.splice_into(&mut program, &mut inputs),
            b.splice_into(&mut program, &mut inputs),
        );
        program.instructions.push(Instruction { op, dtype });
        Value { program, inputs, labels }
    }

    /// `value` reduced along all its labels but `kept`.
    pub(super) fn reduced(&mut self, value: Value, reduction: Reduction, kept: &[Label]) -> Value {
        let (labels, reduced): (Dims<Label>, Dims<Label>) =
            value.labels.iter().copied().partition(|label| kept.contains(label));
        if reduced.is_empty() {
            return value;
        }
        let dtype = value.program.dtype();
        let operation = Operation::Sweep { program: value.program, reduction };
        let term = self.add_step(Step { operation, inputs: value.inputs, reduced }, labels, dtype);
        self.value_of(term)
    }
}
