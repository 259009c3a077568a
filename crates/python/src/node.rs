//! The native half of `einstream.Tensor`.

use std::path::PathBuf;

use einstream_engine::array::function;
use einstream_engine::quantize::codes::quantization_of;
use einstream_engine::{Array, Contraction, Number, Tensor};
use einstream_plan::{Expression, Subscript};
use einstream_store::Location;
use einstream_tensor::types::Complex64;
use einstream_tensor::{Elementwise, Error, Reduction};
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::{self, Borrowed};
use crate::error::{Failure, Result};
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
        let expression = match expression {
            PyExpression::Text(text) => Expression::parse(&text)?,
            PyExpression::Interleaved(inputs, output) => Expression::new(
                inputs.into_iter().map(subscripts).collect(),
                output.map(subscripts),
            )?,
        };
        let contraction = Contraction {
            expression: Some(expression),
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

    fn place(&self) -> Option<(PathBuf, Option<&str>, bool)> {
        let file = self.0.array()?.file()?;
        Some((file.absolute.path().into(), file.absolute.name(), file.is_raw))
    }

    fn refreshed(&self, py: Python<'_>) -> Result<Self> {
        Ok(Self(py.detach(|| self.0.refreshed())?))
    }

    fn quantization(&self) -> Result<Option<String>> {
        quantization_of(&self.0).as_ref().map(crate::job::json).transpose()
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
        Ok(Self(self.0.unary(function)))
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

    fn reduce(&self, name: &str, axes: Vec<usize>) -> Result<Self> {
        Ok(Self(match name {
            "sum" => self.0.reduce(Reduction::Sum, &axes)?,
            "min" => self.0.reduce(Reduction::Min, &axes)?,
            "max" => self.0.reduce(Reduction::Max, &axes)?,
            "mean" => self.0.mean(&axes)?,
            "norm" => self.0.norm(&axes)?,
            _ => return Err(unknown(name)),
        }))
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
