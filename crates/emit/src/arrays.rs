//! Steps as calls to an array library.

use einstream_plan::Label;
use einstream_tensor::{
    Binary, DType, Dims, IndexMap, Op, Operation, Program, Reduction, Result, Scalar, Stride, Unary,
};

use crate::walk::{Access, Array, Script, Step};

/// A variable in the code.
#[derive(Clone)]
pub struct Variable {
    pub number: usize,
    pub array: Array,
}

/// What a library must be able to do. Arguments of a call have one type, and never broadcast.
pub enum Call<'a> {
    /// Without axes.
    Constant(Scalar),
    /// With steps that go forwards.
    Slice(&'a [Stride]),
    Reverse(&'a [usize]),
    Transpose(&'a [usize]),
    Reshape,
    /// Stretches axes of extent 1.
    Broadcast,
    /// Never from complex to real.
    Convert,
    RealPart,
    /// Never `AbsSquared`, and `Conj` only of complex numbers.
    Unary(Unary),
    Binary(Binary),
    /// Along the last of two axes.
    Reduce(Reduction),
    /// Of two stacks of matrices.
    Matmul,
}

/// The words of one library.
pub trait Dialect {
    /// Notes that `result` is what `call` gives on `arguments`.
    fn assign(&mut self, result: &Variable, call: Call<'_>, arguments: &[&Variable]) -> Result<()>;

    /// The whole source.
    fn finish(self, operands: &[Variable], result: &Variable) -> Result<String>;
}

/// Forward strides as `start:end:step`, which Python and MLIR spell alike.
pub fn ranges(strides: &[Stride]) -> String {
    let range = |own: &Stride| format!("{}:{}:{}", own.start, own.at(own.len - 1) + 1, own.step);
    crate::list(strides.iter().map(range))
}

/// A variable with a label on each axis.
type Labelled = (Variable, Dims<Label>);

struct Printer<D> {
    dialect: D,
    variables: usize,
}

impl<D: Dialect> Printer<D> {
    fn call(
        &mut self,
        call: Call<'_>,
        arguments: &[&Variable],
        dtype: DType,
        shape: &[usize],
    ) -> Result<Variable> {
        let result =
            Variable { number: self.variables, array: Array { dtype, shape: shape.into() } };
        self.variables += 1;
        self.dialect.assign(&result, call, arguments).map(|()| result)
    }

    /// A call that changes only the shape, unless that is as wanted.
    fn shaped(&mut self, call: Call<'_>, own: Variable, shape: &[usize]) -> Result<Variable> {
        if own.array.shape[..] == *shape {
            Ok(own)
        } else {
            self.call(call, &[&own], own.array.dtype, shape)
        }
    }

    fn transposed(&mut self, own: Variable, axes: &[usize]) -> Result<Variable> {
        let shape: Dims<usize> = axes.iter().map(|&axis| own.array.shape[axis]).collect();
        if axes.is_sorted() {
            Ok(own)
        } else {
            self.call(Call::Transpose(axes), &[&own], own.array.dtype, &shape)
        }
    }

    fn converted(&mut self, mut own: Variable, dtype: DType) -> Result<Variable> {
        if own.array.dtype.is_complex() && !dtype.is_complex() {
            own = self.call(Call::RealPart, &[&own], own.array.dtype.real(), &own.array.shape)?;
        }
        if own.array.dtype == dtype {
            Ok(own)
        } else {
            self.call(Call::Convert, &[&own], dtype, &own.array.shape)
        }
    }

    fn viewed(&mut self, own: Variable, view: &IndexMap) -> Result<Variable> {
        let (dtype, shape) = (own.array.dtype, view.shape(&own.array.shape));
        let own = match view {
            IndexMap::Slice(strides) => {
                let forwards = |own: &Stride| Stride {
                    start: own.start.min(own.at(own.len - 1)),
                    step: own.step.abs(),
                    ..*own
                };
                let own = self.call(
                    Call::Slice(&strides.iter().map(forwards).collect::<Vec<_>>()),
                    &[&own],
                    dtype,
                    &shape,
                )?;
                let backwards: Vec<usize> =
                    (0..shape.len()).filter(|&axis| strides[axis].step < 0).collect();
                if backwards.is_empty() {
                    own
                } else {
                    self.call(Call::Reverse(&backwards), &[&own], dtype, &shape)?
                }
            }
            IndexMap::Axes(axes) => {
                let dropped =
                    (0..own.array.shape.len()).filter(|&axis| !axes.contains(&Some(axis)));
                let order: Vec<usize> = dropped.chain(axes.iter().flatten().copied()).collect();
                self.transposed(own, &order)?
            }
            IndexMap::Reshape(_) => own,
            IndexMap::UnpackTril(_) => return Err(crate::no_triangles()),
        };
        self.shaped(Call::Reshape, own, &shape)
    }

    fn read(&mut self, access: &Access, array: &Variable, extents: &[usize]) -> Result<Labelled> {
        let own =
            access.views.iter().try_fold(array.clone(), |own, view| self.viewed(own, view))?;
        let mut labels: Dims<Label> = access.axes.iter().flatten().copied().collect();
        let own = self.shaped(
            Call::Reshape,
            own,
            &labels.iter().map(|&label| extents[label]).collect::<Dims<_>>(),
        )?;
        if (0..labels.len()).all(|axis| !labels[..axis].contains(&labels[axis])) {
            return Ok((own, labels));
        }
        // The axes of a diagonal become one, of which every so many elements are taken.
        let mut order: Vec<usize> = (0..labels.len()).collect();
        order.sort_by_key(|&axis| labels[axis]);
        labels.sort_unstable();
        let (joined, strides): (Dims<usize>, Dims<Stride>) = (labels.chunk_by(|a, b| a == b))
            .map(|run| {
                let (len, all) = (extents[run[0]], extents[run[0]].pow(run.len() as u32));
                (all, Stride { start: 0, step: ((all - 1) / (len - 1)) as isize, len })
            })
            .unzip();
        labels.dedup();
        let own = self.transposed(own, &order)?;
        let own = self.shaped(Call::Reshape, own, &joined)?;
        Ok((self.viewed(own, &IndexMap::Slice(strides))?, labels))
    }

    /// `own` with an axis for each of `wanted`, which has all its labels.
    fn along(
        &mut self,
        (own, labels): Labelled,
        wanted: &[Label],
        extents: &[usize],
    ) -> Result<Variable> {
        let order: Vec<usize> =
            wanted.iter().filter_map(|label| labels.iter().position(|own| own == label)).collect();
        let thin: Dims<usize> = wanted
            .iter()
            .map(|label| if labels.contains(label) { extents[*label] } else { 1 })
            .collect();
        let own = self.transposed(own, &order)?;
        let own = self.shaped(Call::Reshape, own, &thin)?;
        self.shaped(
            Call::Broadcast,
            own,
            &wanted.iter().map(|&label| extents[label]).collect::<Dims<_>>(),
        )
    }

    /// `own` with one axis for each group of labels.
    fn grouped(
        &mut self,
        own: Labelled,
        groups: &[&[Label]],
        extents: &[usize],
    ) -> Result<Variable> {
        let shape: Dims<usize> = groups
            .iter()
            .map(|group| group.iter().map(|&label| extents[label]).product())
            .collect();
        let own = self.along(own, &groups.concat(), extents)?;
        self.shaped(Call::Reshape, own, &shape)
    }

    fn evaluate(
        &mut self,
        program: &Program,
        inputs: &[Labelled],
        extents: &[usize],
    ) -> Result<Labelled> {
        let mut values: Vec<Labelled> = Vec::new();
        for instruction in &program.instructions {
            let dtype = instruction.dtype;
            let (own, labels) = match instruction.op {
                Op::Input(input) => inputs[input].clone(),
                Op::Constant(value) => {
                    (self.call(Call::Constant(value), &[], dtype, &[])?, Dims::new())
                }
                Op::Cast(a, through) => {
                    (self.converted(values[a].0.clone(), through)?, values[a].1.clone())
                }
                Op::Unary(function, a) => {
                    let (own, labels) = values[a].clone();
                    let (kind, shape) = (own.array.dtype, own.array.shape.clone());
                    let own = match function {
                        Unary::Conj if !kind.is_complex() => own,
                        Unary::Abs => {
                            self.call(Call::Unary(function), &[&own], kind.real(), &shape)?
                        }
                        Unary::AbsSquared => {
                            let size =
                                self.call(Call::Unary(Unary::Abs), &[&own], kind.real(), &shape)?;
                            self.call(
                                Call::Binary(Binary::Multiply),
                                &[&size, &size],
                                kind.real(),
                                &shape,
                            )?
                        }
                        _ => self.call(Call::Unary(function), &[&own], kind, &shape)?,
                    };
                    (own, labels)
                }
                Op::Binary(function, a, b) => {
                    let mut labels = values[a].1.clone();
                    labels.extend(
                        values[b].1.iter().copied().filter(|label| !values[a].1.contains(label)),
                    );
                    let (a, b) = (
                        self.along(values[a].clone(), &labels, extents)?,
                        self.along(values[b].clone(), &labels, extents)?,
                    );
                    (self.call(Call::Binary(function), &[&a, &b], dtype, &a.array.shape)?, labels)
                }
            };
            values.push((self.converted(own, dtype)?, labels));
        }
        Ok(values.swap_remove(values.len() - 1))
    }

    fn step(&mut self, step: &Step, arrays: &[Variable], result: &Array) -> Result<Variable> {
        let Step { kept, reduced, extents, .. } = step;
        let inputs =
            step.inputs.iter().map(|access| self.read(access, &arrays[access.array], extents));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let own = match &step.operation {
            Operation::Sweep { program, reduction } => {
                let own = self.evaluate(program, &inputs, extents)?;
                if reduced.is_empty() {
                    self.along(own, kept, extents)?
                } else {
                    let rows = self.grouped(own, &[kept, reduced], extents)?;
                    self.call(
                        Call::Reduce(*reduction),
                        &[&rows],
                        program.dtype(),
                        &rows.array.shape[..1],
                    )?
                }
            }
            Operation::Product { left, right, finish, .. } => {
                let (a, b) = (
                    self.evaluate(left, &inputs, extents)?,
                    self.evaluate(right, &inputs, extents)?,
                );
                let (in_b, rows): (Dims<Label>, Dims<Label>) =
                    kept.iter().copied().partition(|label| b.1.contains(label));
                let (batch, columns): (Dims<Label>, Dims<Label>) =
                    in_b.into_iter().partition(|label| a.1.contains(label));
                let (a, b) = (
                    self.grouped(a, &[&batch, &rows, reduced], extents)?,
                    self.grouped(b, &[&batch, reduced, &columns], extents)?,
                );
                let shape = [a.array.shape[0], a.array.shape[1], b.array.shape[2]];
                let sums = self.call(Call::Matmul, &[&a, &b], left.dtype(), &shape)?;
                let labels: Dims<Label> = [batch, rows, columns].concat().into();
                let shape: Dims<usize> = labels.iter().map(|&label| extents[label]).collect();
                inputs.push((self.shaped(Call::Reshape, sums, &shape)?, labels));
                let plain = Program::input(step.inputs.len(), left.dtype());
                let own = self.evaluate(finish.as_ref().unwrap_or(&plain), &inputs, extents)?;
                self.along(own, kept, extents)?
            }
        };
        let own = self.shaped(Call::Reshape, own, &result.shape)?;
        self.converted(own, result.dtype)
    }
}

pub fn print(script: &Script, dialect: impl Dialect) -> Result<String> {
    let operands = script.operands().iter().cloned().enumerate();
    let mut arrays: Vec<Variable> =
        operands.map(|(number, array)| Variable { number, array }).collect();
    let mut printer = Printer { dialect, variables: arrays.len() };
    for (number, step) in script.numbered() {
        arrays.push(printer.step(step, &arrays, &script.arrays[number])?);
    }
    printer.dialect.finish(&arrays[..script.operands().len()], &arrays[arrays.len() - 1])
}
