//! The native half of `einstream.Tensor`.

use std::path::PathBuf;

use einstream::internal::{Expression, Subscript};
use einstream::{Complex64, Einsum, Error, Location, Number, Tensor};
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::{self, Borrowed};
use crate::error::Result;
use crate::function::Function;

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

/// A location as text, or a path and a name that need no parsing.
#[derive(FromPyObject)]
pub enum PyLocation {
    Text(String),
    Parts(PathBuf, Option<String>),
}

impl From<PyLocation> for Location {
    fn from(location: PyLocation) -> Self {
        match location {
            PyLocation::Text(text) => text.into(),
            PyLocation::Parts(path, name) => Self::new(path, name.as_deref()),
        }
    }
}

/// Labels of the interleaved form, with `None` for an ellipsis.
type Term = Vec<Option<usize>>;

#[derive(FromPyObject)]
enum PyExpression {
    Text(String),
    Interleaved(Vec<Term>, Option<Term>),
}

fn subscripts(term: Term) -> Vec<Subscript> {
    term.into_iter().map(|label| label.map_or(Subscript::Ellipsis, Subscript::Number)).collect()
}

fn unknown<T>(name: &str) -> einstream::Result<T> {
    Err(Error::request(format!("unknown operation '{name}'")))
}

#[pymethods]
impl Node {
    #[staticmethod]
    fn open(py: Python<'_>, location: PyLocation, raw: bool) -> Result<Self> {
        Ok(Self(
            py.detach(|| if raw { Tensor::open_raw(location) } else { Tensor::open(location) })?,
        ))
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
        let info = Tensor::function_info(dtype.parse()?, &shape, chunks.as_deref())?;
        Ok(Self(Tensor::from_source(Function { info, compute, rest })))
    }

    #[staticmethod]
    fn einsum(
        expression: PyExpression,
        operands: Vec<PyRef<'_, Self>>,
        dtype: Option<&str>,
        path: Option<Vec<Vec<usize>>>,
    ) -> Result<Self> {
        let expression = match expression {
            PyExpression::Text(text) => Expression::parse(&text)?,
            PyExpression::Interleaved(inputs, output) => Expression::new(
                inputs.into_iter().map(subscripts).collect(),
                output.map(subscripts),
            )?,
        };
        let mut job = operands
            .iter()
            .fold(Einsum::with_expression(Some(expression)), |job, node| job.operand(&node.0));
        job = dtype.map(str::parse).transpose()?.into_iter().fold(job, Einsum::dtype);
        Ok(Self(path.into_iter().fold(job, Einsum::path).lazy()?))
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

    fn place(&self) -> Option<(PathBuf, Option<&str>, bool)> {
        let location = self.0.absolute_location()?;
        Some((location.path().into(), location.name(), self.0.is_raw()))
    }

    fn refreshed(&self, py: Python<'_>) -> Result<Self> {
        Ok(Self(py.detach(|| self.0.refreshed())?))
    }

    fn quantization(&self) -> Result<Option<String>> {
        self.0.quantization().as_ref().map(crate::job::json).transpose()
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

    fn transpose(&self, axes: Vec<usize>) -> Result<Self> {
        Ok(Self(self.0.transpose(&axes)?))
    }

    fn unpack_tril(&self, axis: usize) -> Result<Self> {
        Ok(Self(self.0.unpack_tril(axis)?))
    }

    fn astype(&self, dtype: &str) -> Result<Self> {
        Ok(Self(self.0.astype(dtype.parse()?)))
    }

    fn number(&self, number: PyNumber) -> Self {
        Self(self.0.number(number))
    }

    fn unary(&self, name: &str) -> Result<Self> {
        Ok(Self(match name {
            "negative" => -&self.0,
            "absolute" => self.0.abs(),
            "conjugate" => self.0.conj(),
            "exp" => self.0.exp(),
            "sqrt" => self.0.sqrt(),
            _ => unknown(name)?,
        }))
    }

    fn binary(&self, name: &str, other: &Self) -> Result<Self> {
        let (a, b) = (&self.0, &other.0);
        Ok(Self(match name {
            "add" => a + b,
            "subtract" => a - b,
            "multiply" => a * b,
            "divide" => a / b,
            "power" => a.pow(b),
            "matmul" => a.matmul(b),
            _ => unknown(name),
        }?))
    }

    fn reduce(&self, name: &str, axes: Vec<usize>) -> Result<Self> {
        Ok(Self(match name {
            "sum" => self.0.sum(&axes),
            "mean" => self.0.mean(&axes),
            "min" => self.0.min(&axes),
            "max" => self.0.max(&axes),
            "norm" => self.0.norm(&axes),
            _ => unknown(name),
        }?))
    }

    fn vjp(&self, cotangent: &Self) -> Result<Vec<Self>> {
        Ok(Einsum::from(&self.0).vjp(&cotangent.0)?.into_iter().map(Self).collect())
    }

    fn assigned(&self, value: &Self) -> Result<Self> {
        let mut tensor = self.0.clone();
        tensor.assign(value.0.clone())?;
        Ok(Self(tensor))
    }
}
