//! Fusion: joining values, and giving them to steps.
//!
//! A value's program ends up in one of three places:
//!
//! - in a factor of a product, which runs it while packing: the `exp` of `exp(A)·B` (see `contract`);
//! - in a product's `finish`, which runs it on each block of complete sums: the `exp` of `exp(A·B)`;
//! - in a sweep, which runs it under its reduction if it has one: the `exp` of `sum(exp(A))`.

use einstream_tensor::{
    Binary, DType, Dims, Elementwise, Instruction, Op, Operation, Program, Reduction, Scalar, Unary,
};

use super::value::{MIN_FUSED_BLOCK, Value, position_or_push};
use super::{Lowering, Manner};
use crate::term::{Label, Step, Term, TermKind};

/// The most instructions in a fused program, which keeps its values in the smallest workspace.
const MAX_INSTRUCTIONS: usize = 40;

impl Lowering<'_> {
    /// The value that only reads `term`.
    pub(super) fn value_of(&self, term: usize) -> Value {
        let Term { dtype, labels, .. } = &self.forest.terms[term];
        Value {
            program: Program::input(0, dtype.arithmetic()),
            inputs: [term][..].into(),
            labels: labels.clone(),
        }
    }

    /// Adds a step whose result has `labels`, and returns its position. Every step is added here,
    /// so that a product's roles always follow the order of its labels.
    pub(super) fn add_step(&mut self, mut step: Step, labels: Dims<Label>, dtype: DType) -> usize {
        self.assign_roles(&mut step, &labels);
        self.forest.add_term(Term { kind: TermKind::Step(step), dtype, labels })
    }

    /// `operation` of as many `values` as it takes, which have one type.
    pub(super) fn apply(&mut self, operation: Elementwise, mut values: Vec<Value>) -> Value {
        let dtype = operation.row().types.computed(values[0].program.dtype());
        let second = values.get(1).and_then(Value::as_constant);
        // As in numpy, two powers are computed as a product and as a square root.
        match (operation, second) {
            (Elementwise::Unary(function), _) => {
                return values.remove(0).then(|x| Op::Unary(function, x), dtype);
            }
            (Elementwise::Binary(Binary::Power), Some(Scalar::Int(2) | Scalar::Real(2.0))) => {
                return values.remove(0).then(|x| Op::Binary(Binary::Multiply, x, x), dtype);
            }
            (Elementwise::Binary(Binary::Power), Some(Scalar::Real(0.5))) => {
                return values.remove(0).then(|x| Op::Unary(Unary::Sqrt, x), dtype);
            }
            _ => {}
        }
        // Of equally large values, one that reads a term of its own size decides the order. That of an outer sum is arbitrary.
        let has_stored_order = |value: &&Value| {
            value
                .inputs
                .iter()
                .any(|&term| self.forest.terms[term].labels.len() == value.labels.len())
        };
        let (stored, others): (Vec<&Value>, Vec<&Value>) =
            values.iter().partition(has_stored_order);
        let labels = (stored.iter().chain(&others))
            .fold(Dims::new(), |labels, value| self.joint_labels(&labels, &value.labels));
        let is_too_long =
            values.iter().map(Value::instruction_count).sum::<usize>() >= MAX_INSTRUCTIONS;
        let mut program = Program::default();
        let mut inputs = Dims::new();
        let mut arguments = Dims::new();
        for value in values {
            // Work on a broadcast operand would be done again for every copy.
            let is_repeated = value.instruction_count() > 1 && value.labels.len() < labels.len();
            let is_long = value.instruction_count() >= MAX_INSTRUCTIONS / operation.arity();
            let value =
                if is_repeated || (is_too_long && is_long) { self.settled(value) } else { value };
            arguments.push(value.splice_into(&mut program, &mut inputs));
        }
        program.instructions.push(Instruction { op: Op::applying(operation, &arguments), dtype });
        Value { program, inputs, labels }
    }

    /// The labels of two values together. Those of the larger keep their order, and are the fastest.
    fn joint_labels(&self, a: &[Label], b: &[Label]) -> Dims<Label> {
        let (large, small) =
            if self.forest.len_of(a) >= self.forest.len_of(b) { (a, b) } else { (b, a) };
        small.iter().filter(|label| !large.contains(label)).chain(large).copied().collect()
    }

    /// `value` reduced along all its labels but `kept`, by a sweep.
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

    /// `value` with its work given to a step, so that it only reads a term.
    pub(super) fn settled(&mut self, value: Value) -> Value {
        if self.as_term(&value).is_some() {
            return value;
        }
        let dtype = value.program.dtype();
        let labels = value.labels.clone();
        let term = self.storing_step(value, labels, dtype);
        self.value_of(term)
    }

    /// Adds a step that computes `value` with exactly these labels and this type, as a root needs.
    pub(super) fn root_step(&mut self, value: Value, labels: Dims<Label>, dtype: DType) -> usize {
        // A step other than a summary can store its result in any order, so a transpose at the end needs no sweep.
        if let Some(term) = self.as_term(&value)
            && let Some(step) = term.as_step()
            && term.dtype == dtype
            && term.labels.len() == labels.len()
            && (term.summary().is_none() || term.labels == labels)
        {
            return self.add_step(step.clone(), labels, dtype);
        }
        self.storing_step(value, labels, dtype)
    }

    /// The term that `value` is, if it has no work to do, not even a conversion.
    fn as_term(&self, value: &Value) -> Option<&Term> {
        value.program.as_input()?;
        let term = &self.forest.terms[value.inputs[0]];
        if term.dtype == value.program.dtype() { Some(term) } else { None }
    }

    /// Adds a step that stores `value`: a product that it reads, finished by it, or else a sweep.
    fn storing_step(&mut self, value: Value, labels: Dims<Label>, dtype: DType) -> usize {
        if let Some(last) = self.chained_sum(&value, &labels, dtype) {
            return last;
        }
        let step = match self.as_finished_product(&value, &labels, dtype) {
            Some(step) => step,
            None => Step::element_wise(value.program, value.inputs),
        };
        self.add_step(step, labels, dtype)
    }

    /// A copy of a product that `value` reads, with the value's program as its `finish`.
    fn as_finished_product(&self, value: &Value, labels: &[Label], dtype: DType) -> Option<Step> {
        if value.program.dtype() != dtype {
            return None;
        }
        let product = *value.inputs.iter().find(|&&term| self.can_finish(term, labels, dtype))?;
        let mut step = self.forest.terms[product].as_step()?.clone();
        for &term in value.inputs.iter().filter(|&&term| term != product) {
            position_or_push(&mut step.inputs, term);
        }
        // `finish` reads the product's sum as the input after the step's last.
        let sum_number = step.inputs.len();
        let mut program = Program::default();
        program.splice(&value.program, |program, input, dtype| {
            let number = step.inputs.iter().position(|&term| term == value.inputs[input]);
            program.push(Op::Input(number.unwrap_or(sum_number)), dtype)
        });
        if let Operation::Product { finish, .. } = &mut step.operation {
            *finish = Some(program);
        }
        Some(step)
    }

    /// Whether the term at `at` is a product whose `finish` could give a result with these labels
    /// and this type, and is worth using.
    pub(super) fn can_finish(&self, at: usize, labels: &[Label], dtype: DType) -> bool {
        let terms = &self.forest.terms;
        let term = &terms[at];
        let is_unfinished =
            matches!(term.operation(), Some(Operation::Product { finish: None, .. }));
        let stays_apart = self.manner == Manner::Riding || self.shared_products.contains(&at);
        if !is_unfinished || stays_apart || term.dtype != dtype || term.labels.len() != labels.len()
        {
            return false;
        }
        let is_on_all_inputs =
            |label: &&Label| term.inputs().iter().all(|&input| terms[input].labels.contains(label));
        let batches = self.forest.len_of(term.labels.iter().filter(is_on_all_inputs));
        self.forest.len_of(labels) / batches >= MIN_FUSED_BLOCK
    }
}
