//! Steps as plain GPU kernels: a thread for each element of the result, and a loop for its sum.

use einstream_plan::Label;
use einstream_tensor::{
    Binary, DType, Error, Layout, Op, Operation, Program, Reduction, Result, Scalar, Unary,
};

use crate::walk::{Access, Script, Step};

/// One step's code. The result's element is number `at`, and the loop's turn is `turn`.
pub struct Kernel {
    /// The number of the array that it writes, which is `x` and that number.
    pub result: usize,
    /// The arrays that it reads.
    pub arrays: Vec<usize>,
    /// Elements of the result, and turns of the loop.
    pub len: usize,
    pub turns: usize,
    /// Statements before the loop, in it, and after it.
    pub parts: [Vec<String>; 3],
    /// The value to store.
    pub value: String,
}

/// The words of one language.
pub trait Dialect {
    /// The operator that divides integers.
    const QUOTIENT: &str;

    /// The name of a type, if it has it.
    fn type_name(&self, dtype: DType) -> Option<String>;
    /// The statement that gives a variable its first value, or with no type a later one.
    fn assign(&self, type_name: Option<&str>, name: &str, value: &str) -> String;
    fn load(&self, array: usize, index: &str) -> String;
    fn constant(&self, value: Scalar, dtype: DType, type_name: &str) -> String;
    fn convert(&self, value: &str, type_name: &str) -> String;
    /// `Abs`, `Exp` or `Sqrt`.
    fn function(&self, function: Unary, value: &str) -> String;
    /// `Power`, `Min` or `Max`.
    fn function_of_two(&self, function: Binary, dtype: DType, values: [&str; 2]) -> String;
    /// The whole source. `types` has the name of each array's.
    fn finish(&self, script: &Script, types: &[String], kernels: &[Kernel]) -> String;
}

struct Printer<'a, D> {
    dialect: &'a D,
    script: &'a Script,
    step: &'a Step,
    lines: Vec<String>,
    variables: usize,
}

fn type_name(dialect: &impl Dialect, dtype: DType) -> Result<String> {
    dialect.type_name(dtype).ok_or_else(|| {
        Error::request(format!("its kernels have no {dtype}; use stablehlo, jax or torch"))
    })
}

impl<D: Dialect> Printer<'_, D> {
    fn define(&mut self, dtype: DType, value: &str) -> Result<String> {
        let name = format!("v{}", self.variables);
        self.variables += 1;
        self.lines.push(self.dialect.assign(Some(&type_name(self.dialect, dtype)?), &name, value));
        Ok(name)
    }

    fn convert(&self, value: String, from: DType, to: DType) -> Result<String> {
        Ok(if from == to {
            value
        } else {
            self.dialect.convert(&value, &type_name(self.dialect, to)?)
        })
    }

    /// Defines the index of each of `labels`, which `counter` runs through in row-major order.
    fn indices(&mut self, counter: &str, labels: &[Label]) -> Result<()> {
        for (at, &label) in labels.iter().enumerate() {
            let below: usize =
                labels[at + 1..].iter().map(|&other| self.step.extents[other]).product();
            let value = format!(
                "{counter} {} {} % {}",
                D::QUOTIENT,
                below.max(1),
                self.step.extents[label].max(1)
            );
            self.lines.push(self.dialect.assign(
                Some(&type_name(self.dialect, DType::I64)?),
                &format!("i{label}"),
                &value,
            ));
        }
        Ok(())
    }

    fn load(&self, access: &Access) -> Result<String> {
        let mut layout = Layout::row_major(DType::U8, &self.script.arrays[access.array].shape);
        for view in &access.views {
            layout = view.on_layout(&layout).ok_or_else(|| match view {
                einstream_tensor::IndexMap::UnpackTril(_) => crate::no_triangles(),
                _ => Error::request(
                    "its kernels cannot reshape a slice or a transpose; compute that first",
                ),
            })?;
        }
        let terms = access
            .axes
            .iter()
            .zip(&layout.strides)
            .filter_map(|(axis, stride)| Some(format!(" + i{} * {stride}", (*axis)?)));
        Ok(self
            .dialect
            .load(access.array, &format!("{}{}", layout.offset, terms.collect::<String>())))
    }

    fn binary(&self, function: Binary, dtype: DType, [a, b]: [&str; 2]) -> String {
        match function {
            Binary::Add => format!("{a} + {b}"),
            Binary::Subtract => format!("{a} - {b}"),
            Binary::Multiply => format!("{a} * {b}"),
            Binary::Divide => format!("{a} / {b}"),
            _ => self.dialect.function_of_two(function, dtype, [a, b]),
        }
    }

    /// Returns the variable that has the program's value. The input after the step's last is `sum`.
    fn evaluate(&mut self, program: &Program, sum: (&str, DType)) -> Result<String> {
        let mut names: Vec<String> = Vec::new();
        for instruction in &program.instructions {
            let dtype = instruction.dtype;
            let value = match instruction.op {
                Op::Input(input) => match self.step.inputs.get(input) {
                    Some(access) => self.convert(
                        self.load(access)?,
                        self.script.arrays[access.array].dtype,
                        dtype,
                    )?,
                    None => self.convert(sum.0.into(), sum.1, dtype)?,
                },
                Op::Constant(value) => {
                    self.dialect.constant(value, dtype, &type_name(self.dialect, dtype)?)
                }
                Op::Cast(a, through) => self.convert(
                    self.convert(names[a].clone(), program.instructions[a].dtype, through)?,
                    through,
                    dtype,
                )?,
                Op::Unary(Unary::Negate, a) => format!("-{}", names[a]),
                Op::Unary(Unary::Conj, a) => names[a].clone(),
                Op::Unary(Unary::AbsSquared, a) => format!("{0} * {0}", names[a]),
                Op::Unary(function, a) => self.dialect.function(function, &names[a]),
                Op::Binary(function, a, b) => self.binary(function, dtype, [&names[a], &names[b]]),
            };
            names.push(self.define(dtype, &value)?);
        }
        Ok(names.swap_remove(names.len() - 1))
    }

    fn kernel(mut self, result: usize) -> Result<Kernel> {
        let step = self.step;
        let (program, reduction, finish) = match &step.operation {
            Operation::Sweep { program, reduction } => (program.clone(), *reduction, None),
            Operation::Product { left, right, finish, .. } => {
                (left.times(right), Reduction::Sum, finish.as_ref())
            }
        };
        let (dtype, len) = (program.dtype(), |labels: &[Label]| {
            labels.iter().map(|&label| step.extents[label]).product()
        });
        let start = crate::identity(reduction, dtype);
        self.indices("at", &step.kept)?;
        let sum = self.define(
            dtype,
            &self.dialect.constant(start, dtype, &type_name(self.dialect, dtype)?),
        )?;
        let before = std::mem::take(&mut self.lines);

        self.indices("turn", &step.reduced)?;
        let term = self.evaluate(&program, (&sum, dtype))?;
        self.lines.push(self.dialect.assign(
            None,
            &sum,
            &self.binary(reduction.binary(), dtype, [&sum, &term]),
        ));
        let within = std::mem::take(&mut self.lines);

        let finished = finish.map(|finish| self.evaluate(finish, (&sum, dtype))).transpose()?;
        let value = self.convert(
            finished.unwrap_or(sum),
            finish.map_or(dtype, Program::dtype),
            self.script.arrays[result].dtype,
        )?;
        let mut arrays: Vec<usize> = step.inputs.iter().map(|access| access.array).collect();
        arrays.sort_unstable();
        arrays.dedup();
        Ok(Kernel {
            result,
            arrays,
            len: len(&step.kept),
            turns: len(&step.reduced),
            parts: [before, within, self.lines],
            value,
        })
    }
}

pub fn print<D: Dialect>(script: &Script, dialect: &D) -> Result<String> {
    let types = script
        .arrays
        .iter()
        .map(|array| type_name(dialect, array.dtype))
        .collect::<Result<Vec<_>>>()?;
    let kernel = |(result, step)| {
        Printer { dialect, script, step, lines: Vec::new(), variables: 0 }.kernel(result)
    };
    Ok(dialect.finish(script, &types, &script.numbered().map(kernel).collect::<Result<Vec<_>>>()?))
}

impl Kernel {
    /// One of its parts, with each line indented by `depth` levels.
    pub fn part(&self, part: usize, depth: usize) -> String {
        self.parts[part].iter().map(|line| format!("{}{line}\n", "    ".repeat(depth))).collect()
    }

    /// The intermediates that no later one of `kernels` reads.
    pub fn last_reads<'a>(
        &'a self,
        script: &'a Script,
        kernels: &'a [Self],
    ) -> impl Iterator<Item = usize> + 'a {
        let is_needed = |array: &usize| {
            kernels.iter().any(|own| own.result > self.result && own.arrays.contains(array))
        };
        self.arrays
            .iter()
            .copied()
            .filter(move |array| *array >= script.operands().len() && !is_needed(array))
    }
}
