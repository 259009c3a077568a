//! Calls on whole arrays, by axis. Those that would change nothing are left out.

use einstream_tensor::elementwise::ArrayCall;
use einstream_tensor::{Binary, DType, Dims, Elementwise, IndexMap, Result, Stride, Unary};

use super::{Call, Dialect, Variable};
use crate::script::{Array, no_triangles};

/// Hands calls to a dialect, and names their results.
pub struct Writer<'a> {
    dialect: &'a mut dyn Dialect,
    /// The number of variables so far.
    variables: usize,
}

impl<'a> Writer<'a> {
    pub fn new(dialect: &'a mut dyn Dialect, operands: usize) -> Self {
        Self { dialect, variables: operands }
    }

    /// Writes a call whose result has this type and shape.
    pub fn call(
        &mut self,
        call: Call<'_>,
        arguments: &[&Variable],
        dtype: DType,
        shape: &[usize],
    ) -> Variable {
        let array = Array { dtype, shape: shape.into() };
        let result = Variable { number: self.variables, array };
        self.variables += 1;
        self.dialect.assign(&result, call, arguments);
        result
    }

    pub fn reshape(&mut self, x: Variable, shape: &[usize]) -> Variable {
        if x.array.shape[..] == *shape {
            return x;
        }
        self.call(Call::Reshape, &[&x], x.array.dtype, shape)
    }

    pub fn broadcast(&mut self, x: Variable, shape: &[usize]) -> Variable {
        if x.array.shape[..] == *shape {
            return x;
        }
        self.call(Call::Broadcast, &[&x], x.array.dtype, shape)
    }

    pub fn transpose(&mut self, x: Variable, axes: &[usize]) -> Variable {
        if axes.is_sorted() {
            return x;
        }
        let shape: Dims<usize> = axes.iter().map(|&axis| x.array.shape[axis]).collect();
        self.call(Call::Transpose(axes), &[&x], x.array.dtype, &shape)
    }

    pub fn convert(&mut self, mut x: Variable, dtype: DType) -> Variable {
        if x.array.dtype.is_complex() && !dtype.is_complex() {
            x = self.call(Call::RealPart, &[&x], x.array.dtype.real(), &x.array.shape);
        }
        if x.array.dtype == dtype {
            return x;
        }
        self.call(Call::Convert, &[&x], dtype, &x.array.shape)
    }

    /// A slice. Not every library has negative steps, so those go forwards and are then reversed.
    pub fn slice(&mut self, x: Variable, strides: &[Stride]) -> Variable {
        let forwards = |stride: &Stride| Stride {
            start: stride.start.min(stride.at(stride.len - 1)),
            step: stride.step.abs(),
            len: stride.len,
        };
        let forward_strides: Vec<Stride> = strides.iter().map(forwards).collect();
        let shape: Dims<usize> = strides.iter().map(|stride| stride.len).collect();
        let sliced = self.call(Call::Slice(&forward_strides), &[&x], x.array.dtype, &shape);
        let backwards: Vec<usize> =
            (0..shape.len()).filter(|&axis| strides[axis].step < 0).collect();
        if backwards.is_empty() {
            return sliced;
        }
        self.call(Call::Reverse(&backwards), &[&sliced], x.array.dtype, &shape)
    }

    pub fn view(&mut self, x: Variable, view: &IndexMap) -> Result<Variable> {
        let shape = view.shape(&x.array.shape);
        let in_order = match view {
            IndexMap::Slice(strides) => self.slice(x, strides),
            IndexMap::Axes(axes) => {
                // Axes that are dropped have extent 1, so they can go anywhere.
                let dropped = (0..x.array.shape.len()).filter(|&axis| !axes.contains(&Some(axis)));
                let order: Vec<usize> = dropped.chain(axes.iter().flatten().copied()).collect();
                self.transpose(x, &order)
            }
            IndexMap::Reshape(_) => x,
            IndexMap::UnpackTril(_) => return Err(no_triangles()),
        };
        Ok(self.reshape(in_order, &shape))
    }

    /// An operation of the table, on arguments of one type and shape.
    pub fn elementwise(&mut self, operation: Elementwise, arguments: &[&Variable]) -> Variable {
        let row = operation.row();
        let Array { dtype, shape } = &arguments[0].array;
        let call = match row.spelling.arrays {
            ArrayCall::Named { jax, torch, stablehlo } => Call::Function { jax, torch, stablehlo },
            ArrayCall::Conjugate if dtype.is_complex() => Call::Conjugate,
            ArrayCall::Conjugate => return arguments[0].clone(),
            ArrayCall::AbsTimesItself => {
                let abs = self.elementwise(Elementwise::Unary(Unary::Abs), arguments);
                return self.elementwise(Elementwise::Binary(Binary::Multiply), &[&abs, &abs]);
            }
        };
        self.call(call, arguments, row.types.result(*dtype), shape)
    }
}
