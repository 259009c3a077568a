//! The statements of one step's kernel.

use std::mem::take;

use einstream_plan::Label;
use einstream_tensor::{
    DType, Elementwise, Error, IndexMap, Instruction, Layout, Op, Operation, Program, Reduction,
    Result, Scalar, Triangle,
};

use super::{Dialect, Kernel, type_name};
use crate::script::{Access, CHECKED, Script, Step, no_packing};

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
        Operation::Summary { .. } => unreachable!("{CHECKED}"),
    };
    let dtype = term.dtype();
    let mut writer = BodyWriter { dialect, script, step, lines: Vec::new(), variables: 0 };

    writer.declare_indices("at", &step.kept)?;
    let start = writer.constant(reduction.identity(dtype), dtype)?;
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
                Op::Ternary(..) => unreachable!("{CHECKED}"),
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
        self.dialect.code(&operation.row().spelling.expect(CHECKED)).applied_to(&names, dtype)
    }
}

/// Loads.
impl BodyWriter<'_> {
    /// The element of an input at the present indices.
    fn load(&mut self, access: &Access) -> Result<Typed> {
        let array = &self.script.arrays[access.array];
        // Strides say the views below the first triangle. With elements of one byte, they count in elements.
        let mut layout = Layout::row_major(DType::U8, &array.shape);
        let mut views = &access.views[..];
        while let Some(viewed) = views.first().and_then(|view| view.on_layout(&layout)) {
            layout = viewed;
            views = &views[1..];
        }
        let mut element = Element {
            indices: access.axes.iter().map(|axis| axis.map(|label| format!("i{label}"))).collect(),
            signs: Vec::new(),
        };
        for (count, view) in views.iter().enumerate().rev() {
            let shape =
                views[..count].iter().fold(layout.shape.clone(), |shape, view| view.shape(&shape));
            if shape.contains(&0) {
                // An antisymmetric matrix of one element stores none.
                return Ok(Typed {
                    code: self.constant(Scalar::Int(0), array.dtype)?,
                    dtype: array.dtype,
                });
            }
            self.follow(view, &shape, &mut element)?;
        }

        let mut index = layout.offset.to_string();
        for (axis, stride) in element.indices.iter().zip(&layout.strides) {
            if let Some(name) = axis {
                index += &format!(" + {name} * {stride}");
            }
        }
        let mut value = Typed { code: self.dialect.load(access.array, &index), dtype: array.dtype };
        for sign in &element.signs {
            let stored = self.declare(&value.code, array.dtype)?.code;
            let zero = self.constant(Scalar::Int(0), array.dtype)?;
            let rest = self.dialect.choose(&format!("{sign} < 0"), &format!("-{stored}"), &zero);
            value.code = self.dialect.choose(&format!("{sign} > 0"), &stored, &rest);
        }
        Ok(value)
    }

    /// Turns an element of `view` into that of the array of `shape` below it.
    fn follow(&mut self, view: &IndexMap, shape: &[usize], element: &mut Element) -> Result<()> {
        let indices = &mut element.indices;
        // `at` gives a number the kind that an index has, which in Triton is a block of them.
        let spelled = |index: &Option<String>| index.clone().unwrap_or_else(|| "(at * 0)".into());
        match view {
            IndexMap::Slice(strides) => {
                for (index, stride) in indices.iter_mut().zip(strides) {
                    *index =
                        Some(format!("({} + {} * {})", stride.start, spelled(index), stride.step));
                }
            }
            IndexMap::Axes(origins) => {
                let position = |axis| origins.iter().position(|&origin| origin == Some(axis));
                *indices = (0..shape.len()).map(|axis| indices[position(axis)?].clone()).collect();
            }
            &IndexMap::UnpackTril(axis, triangle) => {
                let q = spelled(&indices.remove(axis + 1));
                let p = spelled(&indices[axis]);
                let is_lower = format!("{p} > {q}");
                let row = self.declare(&self.dialect.choose(&is_lower, &p, &q), DType::I64)?.code;
                let halved = format!("{} 2", self.dialect.integer_division());
                let packed = if triangle == Triangle::Antisymmetric {
                    element.signs.push(self.declare(&format!("{p} - {q}"), DType::I64)?.code);
                    // The diagonal has no element, and the first will do for it.
                    let index = format!("{row} * ({row} - 1) {halved} + {p} + {q} - {row}");
                    self.dialect.choose(&format!("{p} == {q}"), "(at * 0)", &index)
                } else {
                    format!("{row} * ({row} + 1) {halved} + {p} + {q} - {row}")
                };
                indices[axis] = Some(self.declare(&packed, DType::I64)?.code);
            }
            IndexMap::PackTril(..) => return Err(no_packing()),
            IndexMap::Take(..) => unreachable!("{CHECKED}"),
            IndexMap::Reshape(_) => {
                return Err(Error::request(
                    "its kernels cannot reshape a slice, a transpose or a triangle; compute that first",
                ));
            }
        }
        Ok(())
    }
}

/// An element of an input, on its way through the input's views.
struct Element {
    /// By axis: an expression for its index, unless that is zero.
    indices: Vec<Option<String>>,
    /// The names of integers by whose signs it is multiplied.
    signs: Vec<String>,
}
