//! The statements of one step's kernel.

use std::mem::take;

use einstream_plan::Label;
use einstream_tensor::{
    DType, Elementwise, Error, IndexMap, Instruction, Layout, Op, Operation, Program, Reduction,
    Result, Scalar,
};

use super::{Dialect, Kernel, type_name};
use crate::script::{Access, Script, Step, identity, no_triangles};

/// An expression in the code, such as the name of a variable, with its type.
#[derive(Clone)]
struct Typed {
    code: String,
    dtype: DType,
}

struct BodyWriter<'a> {
    dialect: &'a dyn Dialect,
    script: &'a Script,
    step: &'a Step,
    /// The statements of the part that is being written.
    lines: Vec<String>,
    /// The number of variables so far.
    variables: usize,
}

/// The kernel of `step`, which writes the array number `result`.
pub fn kernel(
    dialect: &dyn Dialect,
    script: &Script,
    step: &Step,
    result: usize,
) -> Result<Kernel> {
    let (term, reduction, finish) = match &step.operation {
        Operation::Sweep { program, reduction } => (program.clone(), *reduction, None),
        Operation::Product { left, right, finish, .. } => {
            (left.times(right), Reduction::Sum, finish.as_ref())
        }
    };
    let dtype = term.dtype();
    let mut writer = BodyWriter { dialect, script, step, lines: Vec::new(), variables: 0 };

    writer.declare_indices("at", &step.kept)?;
    let start = writer.constant(identity(reduction, dtype), dtype)?;
    let sum = writer.declare(&start, dtype)?;
    let before_loop = take(&mut writer.lines);

    writer.declare_indices("turn", &step.reduced)?;
    let term = writer.evaluate(&term, &sum)?;
    let joined = writer.apply(Elementwise::Binary(reduction.binary()), &[&sum, &term], dtype);
    writer.lines.push(dialect.assign(&sum.code, &joined));
    let in_loop = take(&mut writer.lines);

    let finished = match finish {
        Some(finish) => writer.evaluate(finish, &sum)?,
        None => sum,
    };
    let value = writer.convert(finished, script.arrays[result].dtype)?.code;

    let mut inputs: Vec<usize> = step.inputs.iter().map(|access| access.array).collect();
    inputs.sort_unstable();
    inputs.dedup();
    Ok(Kernel {
        result,
        inputs,
        len: step.len_of(&step.kept),
        turns: step.len_of(&step.reduced),
        before_loop,
        in_loop,
        after_loop: writer.lines,
        value,
    })
}

/// Statements.
impl BodyWriter<'_> {
    /// Declares the next variable.
    fn declare(&mut self, value: &str, dtype: DType) -> Result<Typed> {
        let name = format!("v{}", self.variables);
        self.variables += 1;
        self.lines.push(self.dialect.declare(&type_name(self.dialect, dtype)?, &name, value));
        Ok(Typed { code: name, dtype })
    }

    /// Declares the index of each of `labels`, which `counter` runs through in row-major order. That
    /// of label 3 is called `i3`.
    fn declare_indices(&mut self, counter: &str, labels: &[Label]) -> Result<()> {
        let index_type = type_name(self.dialect, DType::I64)?;
        let divided_by = self.dialect.integer_division();
        for (at, &label) in labels.iter().enumerate() {
            // The code of an empty loop never runs, but a compiler may refuse a division by zero.
            let stride = self.step.len_of(&labels[at + 1..]).max(1);
            let extent = self.step.extents[label].max(1);
            let index = format!("{counter} {divided_by} {stride} % {extent}");
            self.lines.push(self.dialect.declare(&index_type, &format!("i{label}"), &index));
        }
        Ok(())
    }

    /// Declares a variable for each instruction of `program`, and returns the last. The input after
    /// the step's last is `sum`.
    fn evaluate(&mut self, program: &Program, sum: &Typed) -> Result<Typed> {
        let mut values: Vec<Typed> = Vec::new();
        for &Instruction { op, dtype } in &program.instructions {
            let code = match op {
                Op::Input(input) => {
                    let element = match self.step.inputs.get(input) {
                        Some(access) => self.load(access)?,
                        None => sum.clone(),
                    };
                    self.convert(element, dtype)?.code
                }
                Op::Constant(value) => self.constant(value, dtype)?,
                Op::Cast(a, through) => {
                    let rounded = self.convert(values[a].clone(), through)?;
                    self.convert(rounded, dtype)?.code
                }
                Op::Unary(function, a) => {
                    self.apply(Elementwise::Unary(function), &[&values[a]], dtype)
                }
                Op::Binary(function, a, b) => {
                    self.apply(Elementwise::Binary(function), &[&values[a], &values[b]], dtype)
                }
            };
            values.push(self.declare(&code, dtype)?);
        }
        Ok(values.pop().expect("a program has a result"))
    }
}

/// Expressions.
impl BodyWriter<'_> {
    fn constant(&self, value: Scalar, dtype: DType) -> Result<String> {
        Ok(self.dialect.constant(value, dtype, &type_name(self.dialect, dtype)?))
    }

    fn convert(&self, value: Typed, dtype: DType) -> Result<Typed> {
        if value.dtype == dtype {
            return Ok(value);
        }
        let code = self.dialect.convert(&value.code, &type_name(self.dialect, dtype)?);
        Ok(Typed { code, dtype })
    }

    /// An operation of the table, on variables.
    fn apply(&self, operation: Elementwise, arguments: &[&Typed], dtype: DType) -> String {
        let names: Vec<&str> = arguments.iter().map(|argument| &*argument.code).collect();
        self.dialect.code(&operation.row().spelling).applied_to(&names, dtype)
    }

    /// The element of an input at the present indices.
    fn load(&self, access: &Access) -> Result<Typed> {
        let array = &self.script.arrays[access.array];
        // With elements of one byte, the layout counts in elements.
        let mut layout = Layout::row_major(DType::U8, &array.shape);
        for view in &access.views {
            layout = match view.on_layout(&layout) {
                Some(viewed) => viewed,
                None if matches!(view, IndexMap::UnpackTril(_)) => return Err(no_triangles()),
                None => {
                    return Err(Error::request(
                        "its kernels cannot reshape a slice or a transpose; compute that first",
                    ));
                }
            };
        }
        let mut index = layout.offset.to_string();
        for (axis, stride) in access.axes.iter().zip(&layout.strides) {
            if let Some(label) = axis {
                index += &format!(" + i{label} * {stride}");
            }
        }
        Ok(Typed { code: self.dialect.load(access.array, &index), dtype: array.dtype })
    }
}
