//! A lone linear layer on quantized weights, at the least cost per call.

use einstream_engine::layer::LinearLayer;
use einstream_engine::{Options, Session};
use einstream_tensor::{DType, Order, Precision};
use numpy::{PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::array::{self, Borrowed};
use crate::error::Result;
use crate::job::options_from;
use crate::logging::relayed;
use crate::node::Node;

/// The bytes of `value`, if it is a plain row-major array of `float32`.
fn dense_singles<'a, 'py>(
    value: &'a Bound<'py, PyAny>,
) -> Option<(&'a Bound<'py, PyArrayDyn<f32>>, Borrowed)> {
    let array = value.cast::<PyArrayDyn<f32>>().ok()?;
    let is_dense =
        array::is_plain(array.as_untyped()) && array.is_c_contiguous() && !array.is_empty();
    let (bytes, _) = Borrowed::new(array.as_untyped(), DType::F32).ok()?;
    (is_dense && array.data().is_aligned()).then_some((array, bytes))
}

/// `rows` times `weights`, summed over the last axis of the first and `axis` of the second, plus any `bias`.
/// `None` if that needs a plan. `limits` are further options, by name.
#[pyfunction]
pub fn linear_layer<'py>(
    py: Python<'py>,
    rows: &Bound<'py, PyAny>,
    weights: &Node,
    axis: usize,
    bias: Option<&Bound<'py, PyAny>>,
    is_rounded: bool,
    limits: Option<&Bound<'py, PyAny>>,
) -> Result<Option<Bound<'py, PyAny>>> {
    let Some((array, rows)) = dense_singles(rows) else { return Ok(None) };
    let Some((&len, leading)) = array.shape().split_last() else { return Ok(None) };
    let bias = match bias.map(dense_singles) {
        Some(None) => return Ok(None),
        other => other.flatten().map(|(_, bytes)| bytes),
    };
    let rows: &[f32] = bytemuck::cast_slice(rows.as_ref());
    let bias: &[f32] = bias.as_ref().map_or(&[], |bias| bytemuck::cast_slice(bias.as_ref()));
    relayed(py, || {
        let limits = limits.map(options_from).transpose()?.unwrap_or_default();
        let session = Session::for_user(Options {
            precision: is_rounded.then_some(Precision::Int8),
            ..limits
        })?;
        let layer = LinearLayer::new(session, &weights.0, axis, rows.len() / len)?;
        let fits = |layer: &LinearLayer<'_>| {
            layer.shape[1] == len && [0, layer.shape[0]].contains(&bias.len())
        };
        let Some(layer) = layer.filter(fits) else { return Ok(None) };
        let shape = [leading, &[layer.shape[0]]].concat();
        let (result, mut memory) = array::new_floats(py, DType::F32, &shape, Order::RowMajor)?;
        let output = bytemuck::cast_slice_mut(memory.bytes_mut());
        Ok(py.detach(|| layer.multiply(rows, bias, output))?.then_some(result))
    })
}
