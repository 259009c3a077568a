//! Calls on whole arrays, by axis. Those that would change nothing are left out.

use einstream_tensor::elementwise::ArrayCall;
use einstream_tensor::{
    Binary, DType, Dims, Elementwise, IndexMap, Result, Scalar, Stride, Triangle, Unary,
};

use super::{Call, Dialect, Variable};
use crate::script::{Array, CHECKED, no_packing};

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
            &IndexMap::UnpackTril(axis, triangle) => self.unpack(&x, axis, triangle, &shape),
            IndexMap::PackTril(..) => return Err(no_packing()),
            IndexMap::Take(..) => unreachable!("{CHECKED}"),
        };
        Ok(self.reshape(in_order, &shape))
    }

    /// `x` with the `triangle` on `axis` unpacked, which gives it `shape`. Element (p, q) is taken from
    /// where the greater of the two has its row.
    fn unpack(
        &mut self,
        x: &Variable,
        axis: usize,
        triangle: Triangle,
        shape: &[usize],
    ) -> Variable {
        let dtype = x.array.dtype;
        if x.array.shape[axis] == 0 {
            let zero = self.call(Call::Constant(Scalar::Int(0)), &[], dtype.arithmetic(), &[]);
            let zero = self.convert(zero, dtype);
            let zero = self.reshape(zero, &vec![1; shape.len()]);
            return self.broadcast(zero, shape);
        }
        let side = shape[axis];
        let [p, q] = self.both_ways((0..side).collect());
        let [p_start, q_start] =
            self.both_ways((0..side).map(|row| triangle.row_start(row)).collect());
        let mut binary = |function, a: &Variable, b: &Variable| {
            self.elementwise(Elementwise::Binary(function), &[a, b])
        };
        let start = binary(Binary::Max, &p_start, &q_start);
        let column = binary(Binary::Min, &p, &q);
        let mut indices = binary(Binary::Add, &start, &column);
        if triangle == Triangle::Symmetric {
            return self.call(Call::Take(axis), &[x, &indices], dtype, shape);
        }
        let signs = binary(Binary::Subtract, &p, &q);
        // The diagonal has no element, and any in range will do for it.
        let [last, _] = self.both_ways(vec![x.array.shape[axis] - 1; side]);
        indices = self.elementwise(Elementwise::Binary(Binary::Min), &[&indices, &last]);
        let values = self.call(Call::Take(axis), &[x, &indices], dtype, shape);
        let on_pair: Vec<usize> = (0..shape.len())
            .map(|at| if at == axis || at == axis + 1 { side } else { 1 })
            .collect();
        let signs = self.reshape(signs, &on_pair);
        let signs = self.broadcast(signs, shape);
        self.call(Call::WithSigns, &[&values, &signs], dtype, shape)
    }

    /// Two squares: one whose rows are each all one of `numbers`, and its transpose.
    fn both_ways(&mut self, numbers: Vec<usize>) -> [Variable; 2] {
        let side = numbers.len();
        let vector = self.call(Call::Integers(&numbers), &[], DType::I64, &[side]);
        [[side, 1], [1, side]].map(|shape| {
            let line = self.reshape(vector.clone(), &shape);
            self.broadcast(line, &[side, side])
        })
    }

    /// An operation of the table, on arguments of one type and shape.
    pub fn elementwise(&mut self, operation: Elementwise, arguments: &[&Variable]) -> Variable {
        let row = operation.row();
        let Array { dtype, shape } = &arguments[0].array;
        let call = match row.spelling.expect(CHECKED).arrays {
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
