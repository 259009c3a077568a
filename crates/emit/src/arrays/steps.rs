//! One step as calls on whole arrays.
//!
//! A step knows its axes by label, and a library by position. So `ik,kjl->ijl` becomes: reshape the
//! left to (1, i, k) and the right to (1, k, jl), multiply those stacks of matrices, and reshape the
//! product to (i, j, l).

use einstream_plan::Label;
use einstream_tensor::{
    Dims, Elementwise, Instruction, Op, Operation, Program, Reduction, Result, Role, Stride,
};

use super::writer::Writer;
use super::{Call, Variable};
use crate::script::{Access, Array, CHECKED, Step};

/// A variable with a label on each axis, no two the same.
#[derive(Clone)]
struct Labelled {
    variable: Variable,
    labels: Dims<Label>,
}

struct StepWriter<'a, 'd> {
    writer: &'a mut Writer<'d>,
    step: &'a Step,
    /// What the step's programs read, by number.
    inputs: Vec<Labelled>,
}

/// Writes `step`, and returns the variable that holds its `result`. `variables` has that of each
/// earlier array of the script.
pub fn write(
    writer: &mut Writer<'_>,
    step: &Step,
    variables: &[Variable],
    result: &Array,
) -> Result<Variable> {
    let mut step_writer = StepWriter { writer, step, inputs: Vec::new() };
    for access in &step.inputs {
        let input = step_writer.read(access, variables[access.array].clone())?;
        step_writer.inputs.push(input);
    }
    let elements = match &step.operation {
        Operation::Sweep { program, reduction } => step_writer.sweep(program, *reduction),
        Operation::Product { left, right, finish, roles, .. } => {
            step_writer.product(left, right, finish.as_ref(), roles)
        }
        Operation::Summary { .. } => unreachable!("{CHECKED}"),
    };
    let shaped = writer.reshape(elements, &result.shape);
    Ok(writer.convert(shaped, result.dtype))
}

/// The two operations. Each returns the result's elements in row-major order, in any shape.
impl StepWriter<'_, '_> {
    fn sweep(&mut self, program: &Program, reduction: Reduction) -> Variable {
        let Step { kept, reduced, .. } = self.step;
        let value = self.evaluate(program);
        if reduced.is_empty() {
            return self.spread(value, kept);
        }
        let rows = self.group(value, &[kept, reduced]);
        self.writer.call(Call::Reduce(reduction), &[&rows], program.dtype(), &rows.array.shape[..1])
    }

    fn product(
        &mut self,
        left: &Program,
        right: &Program,
        finish: Option<&Program>,
        roles: &[Role],
    ) -> Variable {
        let batch = self.kept_with_role(roles, Role::Batch);
        let rows = self.kept_with_role(roles, Role::Row);
        let columns = self.kept_with_role(roles, Role::Column);
        let depth = &self.step.reduced;

        let a = self.evaluate(left);
        let b = self.evaluate(right);
        let a = self.group(a, &[&batch, &rows, depth]);
        let b = self.group(b, &[&batch, depth, &columns]);
        let shape = [a.array.shape[0], a.array.shape[1], b.array.shape[2]];
        let matrices = self.writer.call(Call::Matmul, &[&a, &b], left.dtype(), &shape);

        let labels: Dims<Label> = [batch, rows, columns].concat().into();
        let variable = self.writer.reshape(matrices, &self.step.shape_of(&labels));
        let mut value = Labelled { variable, labels };
        if let Some(finish) = finish {
            // It reads the sums as the input after the step's last.
            self.inputs.push(value);
            value = self.evaluate(finish);
        }
        self.spread(value, &self.step.kept)
    }

    /// The result's labels that have `role`, slowest first.
    fn kept_with_role(&self, roles: &[Role], role: Role) -> Dims<Label> {
        let planned = &self.step.kept_as_planned;
        let has_role = |label: &Label| planned.iter().zip(roles).any(|pair| pair == (label, &role));
        self.step.kept.iter().copied().filter(has_role).collect()
    }
}

/// Programs.
impl StepWriter<'_, '_> {
    /// The value of `program`, which has the labels of the inputs that it reads.
    fn evaluate(&mut self, program: &Program) -> Labelled {
        let mut values: Vec<Labelled> = Vec::new();
        for &Instruction { op, dtype } in &program.instructions {
            let Labelled { variable, labels } = match op {
                Op::Input(input) => self.inputs[input].clone(),
                Op::Constant(value) => {
                    let variable = self.writer.call(Call::Constant(value), &[], dtype, &[]);
                    Labelled { variable, labels: Dims::new() }
                }
                Op::Cast(a, through) => {
                    let Labelled { variable, labels } = values[a].clone();
                    Labelled { variable: self.writer.convert(variable, through), labels }
                }
                Op::Unary(function, a) => self.apply(Elementwise::Unary(function), &[&values[a]]),
                Op::Binary(function, a, b) => {
                    self.apply(Elementwise::Binary(function), &[&values[a], &values[b]])
                }
                Op::Ternary(..) => unreachable!("{CHECKED}"),
            };
            values.push(Labelled { variable: self.writer.convert(variable, dtype), labels });
        }
        values.pop().expect("a program has a result")
    }

    /// `operation` of `arguments`, each of which is first given the labels of all.
    fn apply(&mut self, operation: Elementwise, arguments: &[&Labelled]) -> Labelled {
        let mut labels = Dims::new();
        for label in arguments.iter().flat_map(|argument| &argument.labels) {
            if !labels.contains(label) {
                labels.push(*label);
            }
        }
        let mut spread = Vec::new();
        for &argument in arguments {
            spread.push(self.spread(argument.clone(), &labels));
        }
        let variable = self.writer.elementwise(operation, &spread.iter().collect::<Vec<_>>());
        Labelled { variable, labels }
    }
}

/// Axes by label.
impl StepWriter<'_, '_> {
    /// The array in `variable`, as `access` shows it.
    fn read(&mut self, access: &Access, mut variable: Variable) -> Result<Labelled> {
        for view in &access.views {
            variable = self.writer.view(variable, view)?;
        }
        // An axis without a label has extent 1, and goes.
        let labels: Dims<Label> = access.axes.iter().flatten().copied().collect();
        let variable = self.writer.reshape(variable, &self.step.shape_of(&labels));
        let repeats_label = (0..labels.len()).any(|axis| labels[..axis].contains(&labels[axis]));
        Ok(if repeats_label {
            self.diagonal(variable, labels)
        } else {
            Labelled { variable, labels }
        })
    }

    /// The diagonal along each label that `labels` repeats. Axes with one label are joined, and every
    /// so many elements are taken: the diagonal of a 3 × 3 matrix is every fourth of its nine.
    fn diagonal(&mut self, variable: Variable, mut labels: Dims<Label>) -> Labelled {
        let mut order: Vec<usize> = (0..labels.len()).collect();
        order.sort_by_key(|&axis| labels[axis]);
        labels.sort_unstable();
        let mut joined_shape = Vec::new();
        let mut strides = Vec::new();
        for same_label in labels.chunk_by(|a, b| a == b) {
            let len = self.step.extents[same_label[0]];
            let joined_len = self.step.len_of(same_label);
            joined_shape.push(joined_len);
            strides.push(Stride { start: 0, step: ((joined_len - 1) / (len - 1)) as isize, len });
        }
        labels.dedup();
        let sorted = self.writer.transpose(variable, &order);
        let joined = self.writer.reshape(sorted, &joined_shape);
        Labelled { variable: self.writer.slice(joined, &strides), labels }
    }

    /// `value` with an axis for each of `wanted`, which has all its labels. It repeats along the others.
    fn spread(&mut self, value: Labelled, wanted: &[Label]) -> Variable {
        let mut order = Vec::new();
        let mut thin_shape = Vec::new();
        for &label in wanted {
            let axis = value.labels.iter().position(|&present| present == label);
            order.extend(axis);
            thin_shape.push(if axis.is_some() { self.step.extents[label] } else { 1 });
        }
        let ordered = self.writer.transpose(value.variable, &order);
        let thin = self.writer.reshape(ordered, &thin_shape);
        self.writer.broadcast(thin, &self.step.shape_of(wanted))
    }

    /// `value` with one axis for each group of labels.
    fn group(&mut self, value: Labelled, groups: &[&[Label]]) -> Variable {
        let shape: Dims<usize> = groups.iter().map(|group| self.step.len_of(group)).collect();
        let spread = self.spread(value, &groups.concat());
        self.writer.reshape(spread, &shape)
    }
}
