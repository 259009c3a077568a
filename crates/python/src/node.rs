//! The native half of `einstream.Tensor`.

use std::ffi::OsString;

use einstream_engine::array::function;
use einstream_engine::quantize::codes::quantization_of;
use einstream_engine::tensor::Nan;
use einstream_engine::{Array, Contraction, Number, Tensor};
use einstream_plan::{Expression, Subscript, Subscripts};
use einstream_store::Location;
use einstream_tensor::types::Complex64;
use einstream_tensor::{Elementwise, Error, Picks, Reduction, Run, Scalar, Stride};
use numpy::{PyReadonlyArray1, PyUntypedArray};
use pyo3::prelude::*;

use crate::array::{self, Borrowed};
use crate::error::{Failure, Result};
use crate::function::Function;
use crate::location::{PyLocation, parts_of};

#[pyclass(frozen, module = "einstream._native")]
pub struct Node(pub Tensor<'static>);

/// A Python number.
#[derive(Clone, Copy, FromPyObject)]
pub enum PyNumber {
    Int(i64),
    Real(#[pyo3(from_py_with = real)] f64),
    Complex(Complex64),
}

fn real(value: &Bound<'_, PyAny>) -> PyResult<f64> {
    if value.is_instance_of::<pyo3::types::PyComplex>() {
        return Err(pyo3::exceptions::PyTypeError::new_err("not real"));
    }
    value.extract()
}

impl From<PyNumber> for Number {
    fn from(number: PyNumber) -> Self {
        match number {
            PyNumber::Int(value) => value.into(),
            PyNumber::Real(value) => value.into(),
            PyNumber::Complex(value) => value.into(),
        }
    }
}

/// Labels of the interleaved form, with `None` for an ellipsis.
type Term = Vec<Option<usize>>;

#[derive(FromPyObject)]
pub enum PyExpression {
    Text(String),
    Interleaved(Vec<Term>, Option<Term>),
}

impl PyExpression {
    fn parsed(self) -> einstream_tensor::Result<Expression> {
        match self {
            Self::Text(text) => Expression::parse(&text),
            Self::Interleaved(inputs, output) => Expression::new(
                inputs.into_iter().map(subscripts).collect(),
                output.map(subscripts),
            ),
        }
    }
}

/// Numbers the indices of `expression` on operands of `shapes`. Returns those of each operand and then of the
/// result, and the extent of each.
#[pyfunction]
pub fn bind(
    expression: PyExpression,
    shapes: Vec<Vec<usize>>,
) -> Result<(Vec<Vec<usize>>, Vec<usize>)> {
    let shapes: Vec<&[usize]> = shapes.iter().map(Vec::as_slice).collect();
    let bound =
        Subscripts::bind(&expression.parsed()?, &shapes, &|number| format!("operand {number}"))?;
    let terms = bound.inputs.iter().chain([&bound.output]).map(|labels| labels.to_vec()).collect();
    Ok((terms, bound.extents))
}

fn subscripts(term: Term) -> Vec<Subscript> {
    term.into_iter().map(|label| label.map_or(Subscript::Ellipsis, Subscript::Number)).collect()
}

fn unknown(name: &str) -> Failure {
    Error::request(format!("unknown operation '{name}'")).into()
}

#[pymethods]
impl Node {
    #[staticmethod]
    fn open(py: Python<'_>, location: PyLocation, raw: bool) -> Result<Self> {
        Ok(Self(py.detach(|| Array::open(&location.into(), raw))?.into()))
    }

    #[staticmethod]
    fn open_many(
        py: Python<'_>,
        patterns: Vec<PyLocation>,
        axis: isize,
        raw: bool,
    ) -> Result<Self> {
        let patterns: Vec<Location> = patterns.into_iter().map(Location::from).collect();
        Ok(Self(py.detach(|| Tensor::open_many(&patterns, axis, raw))?))
    }

    /// The stored numbers of one of very many arrays, which cannot all keep their files open.
    #[staticmethod]
    fn open_shelved(py: Python<'_>, location: PyLocation) -> Result<Self> {
        Ok(Self(py.detach(|| Array::open_shelved(&location.into(), true))?.into()))
    }

    /// The number whose bytes are `element`.
    #[staticmethod]
    fn constant(element: &[u8], dtype: &str) -> Result<Self> {
        let dtype = dtype.parse()?;
        Ok(Self(Tensor::constant(Scalar::read(dtype, element), dtype)))
    }

    #[staticmethod]
    fn concatenate(parts: Vec<PyRef<'_, Self>>, axis: usize) -> Result<Self> {
        let parts: Vec<_> = parts.iter().map(|part| part.0.clone()).collect();
        Ok(Self(Tensor::concatenate(&parts, axis)?))
    }

    #[staticmethod]
    fn from_array(array: &Bound<'_, PyUntypedArray>, dtype: &str) -> Result<Self> {
        Ok(Self(array::tensor(array, dtype.parse()?)?))
    }

    #[staticmethod]
    fn from_function(
        compute: Py<PyAny>,
        shape: Vec<usize>,
        dtype: &str,
        chunks: Option<Vec<usize>>,
        rest: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let info = function::describe(dtype.parse()?, &shape, chunks.as_deref())?;
        Ok(Self(Tensor::from_source(Function { info, compute, rest })))
    }

    #[staticmethod]
    fn einsum(
        expression: PyExpression,
        operands: Vec<PyRef<'_, Self>>,
        dtype: Option<&str>,
        path: Option<Vec<Vec<usize>>>,
    ) -> Result<Self> {
        let contraction = Contraction {
            expression: Some(expression.parsed()?),
            operands: operands.iter().map(|node| (&node.0).into()).collect(),
            path,
            dtype: dtype.map(str::parse).transpose()?,
            alpha: None,
        };
        Ok(Self(contraction.lazy()?))
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn chunks(&self) -> Option<&[usize]> {
        self.0.chunks()
    }

    fn place(&self) -> Option<(OsString, Option<String>, bool, String)> {
        let file = self.0.array()?.file()?;
        let (path, name, options) = parts_of(&file.absolute);
        Some((path, name, file.is_raw, options))
    }

    fn refreshed(&self, py: Python<'_>) -> Result<Self> {
        Ok(Self(py.detach(|| self.0.refreshed())?))
    }

    fn quantization(&self) -> Result<Option<String>> {
        quantization_of(&self.0).as_ref().map(crate::job::json).transpose()
    }

    fn prepared_bytes(&self) -> usize {
        einstream_engine::quantize::codes::prepared_bytes(&self.0)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn reads(&self, array: &Bound<'_, PyUntypedArray>, dtype: &str) -> Result<bool> {
        Ok(self.0.reads(Borrowed::new(array, dtype.parse()?)?.0.as_ref().as_ptr_range()))
    }

    fn slice(&self, axis: usize, start: usize, end: usize, step: isize) -> Result<Self> {
        Ok(Self(self.0.slice(axis, start..end, step)?))
    }

    fn reshape(&self, shape: Vec<usize>) -> Result<Self> {
        Ok(Self(self.0.reshape(&shape)?))
    }

    fn broadcast_to(&self, shape: Vec<usize>) -> Result<Self> {
        Ok(Self(self.0.broadcast_to(&shape)?))
    }

    fn take(&self, axis: usize, indices: PyReadonlyArray1<'_, usize>) -> Result<Self> {
        Ok(Self(self.0.take(axis, Picks::of(indices.as_array().iter().copied()))?))
    }

    /// The indices of `axis` in `runs`, each of which is a start, a step and a length.
    fn take_runs(&self, axis: usize, runs: Vec<(usize, isize, usize)>) -> Result<Self> {
        let runs = runs.into_iter().map(|(start, step, len)| Run::of(Stride { start, step, len }));
        Ok(Self(self.0.take(axis, runs.collect())?))
    }

    fn inherited_chunks(&self) -> Vec<Option<usize>> {
        self.0.inherited_chunks()
    }

    fn transpose(&self, axes: Vec<usize>) -> Result<Self> {
        Ok(Self(self.0.transpose(&axes)?))
    }

    fn unpack_tril(&self, axis: usize, sign: i64) -> Result<Self> {
        Ok(Self(self.0.unpack_tril(axis, sign)?))
    }

    fn pack_tril(&self, axis: usize, sign: i64) -> Result<Self> {
        Ok(Self(self.0.pack_tril(axis, sign)?))
    }

    fn unpacked(&self, symmetry: &str) -> Result<Self> {
        Ok(Self(self.0.unpacked(symmetry)?))
    }

    fn astype(&self, dtype: &str) -> Result<Self> {
        Ok(Self(self.0.astype(dtype.parse()?)))
    }

    fn number(&self, number: PyNumber) -> Self {
        Self(self.0.number(number))
    }

    /// The element-wise operation that numpy calls `name`.
    fn unary(&self, name: &str) -> Result<Self> {
        let Some(Elementwise::Unary(function)) = Elementwise::named(name) else {
            return Err(unknown(name));
        };
        Ok(Self(self.0.checked_unary(function)?))
    }

    /// The same for two arguments; or `matmul`.
    fn binary(&self, name: &str, other: &Self) -> Result<Self> {
        let other = (&other.0).into();
        Ok(Self(match Elementwise::named(name) {
            Some(Elementwise::Binary(function)) => self.0.binary(function, other)?,
            None if name == "matmul" => self.0.matmul(other)?,
            _ => return Err(unknown(name)),
        }))
    }

    /// `chosen` where this is true, and else `other`.
    fn select(&self, chosen: &Self, other: &Self) -> Result<Self> {
        Ok(Self(self.0.select((&chosen.0).into(), (&other.0).into())?))
    }

    /// The reduction that numpy calls `name`.
    #[pyo3(signature = (name, axes, ddof = 0.0))]
    fn reduce(&self, name: &str, axes: Vec<usize>, ddof: f64) -> Result<Self> {
        let (plain_name, nan) =
            name.strip_prefix("nan").map_or((name, Nan::Spreads), |rest| (rest, Nan::Skipped));
        let reduce = if nan == Nan::Skipped { Tensor::reduce_numbers } else { Tensor::reduce };
        let tensor = &self.0;
        Ok(Self(match plain_name {
            "sum" => reduce(tensor, Reduction::Sum, &axes)?,
            "prod" => reduce(tensor, Reduction::Product, &axes)?,
            "min" => reduce(tensor, Reduction::Min, &axes)?,
            "max" => reduce(tensor, Reduction::Max, &axes)?,
            "mean" if nan == Nan::Skipped => tensor.mean_of_numbers(&axes)?,
            "mean" => tensor.mean(&axes)?,
            "var" => tensor.var(&axes, ddof, nan)?,
            "std" => tensor.std(&axes, ddof, nan)?,
            "argmin" => tensor.arg_extreme(&axes, false, nan)?,
            "argmax" => tensor.arg_extreme(&axes, true, nan)?,
            "any" => tensor.any(&axes)?,
            "all" => tensor.all(&axes)?,
            "norm" => tensor.norm(&axes)?,
            _ => return Err(unknown(name)),
        }))
    }

    fn topk(&self, count: usize, axis: usize, largest: bool) -> Result<(Self, Self)> {
        let (values, indices) = self.0.topk(count, axis, largest)?;
        Ok((Self(values), Self(indices)))
    }

    /// `cumprod` if it `multiplies`, and else `cumsum`.
    fn running(&self, axis: usize, multiplies: bool) -> Result<Self> {
        Ok(Self(
            self.0.running(if multiplies { Reduction::Product } else { Reduction::Sum }, axis)?,
        ))
    }

    fn group_sums(&self, axis: usize, groups: &Self, count: usize) -> Result<Self> {
        Ok(Self(self.0.group_sums(axis, &groups.0, count)?))
    }

    fn vjp(&self, cotangent: &Self) -> Result<Vec<Self>> {
        Ok(self.0.gradients(&cotangent.0)?.into_iter().map(Self).collect())
    }

    fn assigned(&self, value: &Self) -> Result<Self> {
        Ok(Self(self.0.assigned(&value.0)?))
    }
}

/// The names of numpy's ufuncs of `arity` arguments that stay lazy on a tensor.
#[pyfunction]
pub fn ufuncs(arity: usize) -> Vec<&'static str> {
    let operations = Elementwise::all().filter(|operation| operation.arity() == arity);
    let rows = operations.map(Elementwise::row);
    rows.filter(|row| row.is_lazy_ufunc).map(|row| row.name).collect()
}

/// The names of all element-wise operations.
#[pyfunction]
pub fn operations() -> Vec<&'static str> {
    Elementwise::all().map(|operation| operation.row().name).collect()
}
