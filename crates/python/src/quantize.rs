//! The native halves of `einstream.Quantizer`, `QuantizedTensor` and `Calibrator`, and `conv2d`.

use std::path::PathBuf;
use std::sync::Arc;

use einstream_engine::convolution::Conv2d;
use einstream_engine::quantize::{Quantizer, calibration, codes};
use einstream_quant::{Per, Quantized};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::error::{Result, with_keywords};
use crate::job::{allocate, json, options_from};
use crate::location::PyLocation;
use crate::node::Node;
use crate::progress::Pulse;

/// The attributes of `einstream._quantize.Scheme`.
#[derive(FromPyObject)]
pub struct Scheme<'py> {
    format: Option<String>,
    per: Option<String>,
    asymmetric: bool,
    seed: Option<u64>,
    calibration: Option<String>,
    statistics: Option<PyRef<'py, Statistics>>,
    importance: Option<Vec<f64>>,
    activations: Option<PyRef<'py, Statistics>>,
    keep: Vec<usize>,
    bits: Option<f64>,
    rtol: Option<f64>,
    scales: Option<PyReadonlyArray1<'py, f64>>,
    zero_points: Option<PyReadonlyArray1<'py, i32>>,
    widths: Option<Vec<u8>>,
    given_shapes: Vec<Vec<usize>>,
}

/// A way to quantize.
#[pyclass(frozen, module = "einstream._native")]
pub struct Recipe(Quantizer);

#[pymethods]
impl Recipe {
    #[new]
    fn new(scheme: Scheme<'_>) -> Result<Self> {
        let max_error = scheme.rtol;
        let scheme = einstream_quant::Scheme {
            format: scheme.format.as_deref().map(str::parse).transpose()?,
            per: scheme.per.as_deref().map(str::parse).transpose()?,
            calibration: scheme.calibration.as_deref().map(str::parse).transpose()?,
            is_asymmetric: scheme.asymmetric,
            seed: scheme.seed,
            statistics: scheme.statistics.map(|statistics| Arc::new(statistics.0.clone())),
            importance: scheme.importance,
            covariance: scheme.activations.and_then(|statistics| statistics.0.covariance.clone()),
            kept: scheme.keep,
            bits: scheme.bits,
            scales: scheme.scales.map(|scales| scales.as_array().to_vec()),
            zero_points: scheme.zero_points.map(|points| points.as_array().to_vec()),
            widths: scheme.widths,
            given_shapes: scheme.given_shapes,
            ..Default::default()
        };
        let quantizer = Quantizer { scheme, max_error, ..Quantizer::default() };
        quantizer.check()?;
        Ok(Self(quantizer))
    }

    /// The quantized tensor's node, in memory or at `out`; and any advice about its error.
    fn quantize(
        &self,
        py: Python<'_>,
        node: &Node,
        out: Option<PyLocation>,
        options: &Bound<'_, PyAny>,
    ) -> Result<(Node, Option<String>)> {
        let tensor = self.run(py, options, |quantizer| match out {
            Some(location) => quantizer.write_to((&node.0).into(), &location.into()),
            None => quantizer.quantize((&node.0).into()).map(|codes| codes::tensor_of(&codes)),
        })?;
        let advice =
            codes::quantization_of(&tensor).and_then(|outcome| self.0.advice(&tensor, &outcome));
        Ok((Node(tensor), advice.as_ref().map(with_keywords)))
    }

    /// Each array's name and quantization, as JSON; and the warnings.
    fn quantize_model(
        &self,
        py: Python<'_>,
        source: PyLocation,
        out: PathBuf,
        rules: Vec<String>,
        imatrix: Option<PathBuf>,
        options: &Bound<'_, PyAny>,
    ) -> Result<(String, Vec<String>)> {
        let rules =
            rules.iter().map(|rule| rule.parse()).collect::<einstream_tensor::Result<_>>()?;
        let model = self.run(py, options, |quantizer| {
            Quantizer { rules, importances: imatrix, ..quantizer }.write_model(&source.into(), &out)
        })?;
        Ok((json(&model.arrays)?, model.warnings.iter().map(with_keywords).collect()))
    }

    fn adopt(&self, codes: &[u8], shape: Vec<usize>, dtype: &str) -> Result<Node> {
        Ok(node_of(&Quantized::from_packed(&self.0.scheme, codes, &shape, dtype.parse()?)?))
    }
}

impl Recipe {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        options: &Bound<'_, PyAny>,
        work: impl FnOnce(Quantizer) -> einstream_tensor::Result<T> + Send,
    ) -> Result<T> {
        let pulse = Pulse::default();
        // There is no bar, since the work is several passes; but Ctrl-C must be heard.
        let no_bar = PyBool::new(py, false).to_owned().into_any().unbind();
        let quantizer = Quantizer {
            options: options_from(options)?,
            progress: Some(Arc::new(pulse.callback(Some(no_bar)))),
            ..self.0.clone()
        };
        pulse.finish(py, py.detach(|| work(quantizer)))
    }
}

fn node_of(codes: &Quantized) -> Node {
    Node(codes::tensor_of(codes))
}

/// A GGUF tensor's blocks in memory, if `node` is one in its file.
#[pyfunction]
pub fn load_blocks(py: Python<'_>, node: &Node) -> Result<Option<Node>> {
    Ok(py.detach(|| codes::load_blocks(&node.0))?.map(Node))
}

/// Codes and scales in memory.
#[pyclass(frozen, module = "einstream._native")]
pub struct Codes(Quantized);

#[pymethods]
impl Codes {
    #[new]
    fn new(py: Python<'_>, node: &Node) -> Result<Self> {
        Ok(Self(py.detach(|| codes::from_tensor(&node.0))?))
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(codes::from_bytes(bytes)?))
    }

    fn to_bytes(&self) -> Vec<u8> {
        codes::to_bytes(&self.0)
    }

    fn node(&self) -> Node {
        node_of(&self.0)
    }

    fn codes<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i32>> {
        self.0.codes().into_pyarray(py)
    }

    fn packed(&self) -> &[u8] {
        self.0.parts().codes
    }

    fn scale_shape(&self) -> Vec<usize> {
        self.0.descriptor().scale_layout().shape.to_vec()
    }

    fn scales<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        self.0.parameters().0.into_pyarray(py)
    }

    fn zero_points<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i32>> {
        self.0.parameters().1.into_pyarray(py)
    }

    fn widths(&self) -> Vec<u8> {
        self.0.descriptor().widths()
    }

    fn kept(&self) -> Vec<usize> {
        self.0.descriptor().kept().to_vec()
    }

    fn requantize(&self, py: Python<'_>, value: &Node) -> Result<Node> {
        Ok(node_of(&py.detach(|| codes::requantize(&self.0, (&value.0).into()))?))
    }

    fn save(&self, py: Python<'_>, location: PyLocation, overwrite: bool) -> Result<()> {
        Ok(py.detach(|| codes::save(&self.0, &location.into(), overwrite))?)
    }
}

/// What calibration has seen. It never changes, so threads can share it.
#[pyclass(frozen, module = "einstream._native")]
pub struct Statistics(einstream_quant::Statistics);

#[pymethods]
impl Statistics {
    #[new]
    fn new(method: &str, per: &str, covariance: bool) -> Result<Self> {
        let mut statistics = einstream_quant::Statistics::new(method.parse()?, per.parse()?)?;
        statistics.gathers_covariance = covariance;
        Ok(Self(statistics))
    }

    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self(calibration::load(&path)?))
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(einstream_quant::Statistics::from_json(text.as_bytes())?))
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn updated(&self, py: Python<'_>, batch: &Node, options: &Bound<'_, PyAny>) -> Result<Self> {
        let options = options_from(options)?;
        let mut statistics = self.0.clone();
        py.detach(|| calibration::add_batch(&mut statistics, (&batch.0).into(), &options))?;
        Ok(Self(statistics))
    }

    fn merged(&self, other: &Self) -> Result<Self> {
        let mut statistics = self.0.clone();
        statistics.merge(&other.0)?;
        Ok(Self(statistics))
    }

    fn count(&self) -> u64 {
        self.0.count()
    }

    fn is_per_tensor(&self) -> bool {
        self.0.per == Per::Tensor
    }

    fn ranges(&self, format: &str, asymmetric: bool) -> Result<Vec<(f64, f64)>> {
        Ok(self.0.ranges(format.parse()?, asymmetric)?)
    }

    fn mean_squares(&self) -> Result<Vec<f64>> {
        Ok(self.0.mean_squares()?)
    }

    fn save(&self, path: PathBuf) -> Result<()> {
        Ok(calibration::save(&self.0, &path)?)
    }
}

/// The attributes of `einstream._convolution.Layer`.
#[derive(FromPyObject)]
pub struct Layer<'py> {
    bias: Option<PyRef<'py, Node>>,
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
}

#[pyfunction]
pub fn conv2d<'py>(
    py: Python<'py>,
    images: &Node,
    filters: &Node,
    layer: Layer<'_>,
    options: &Bound<'_, PyAny>,
) -> Result<Bound<'py, PyAny>> {
    let Layer { bias, stride, padding, dilation, groups } = layer;
    let bias = bias.map(|bias| bias.0.clone());
    let conv = Conv2d { bias, stride, padding, dilation, groups, options: options_from(options)? };
    let layout = conv.layout(&images.0, &filters.0)?;
    let (array, mut borrowed) = allocate(py, &layout)?;
    let output = borrowed.view_mut(layout);
    crate::logging::relayed(py, || {
        Ok(py.detach(|| conv.apply_into(&images.0, &filters.0, output))?)
    })?;
    Ok(array)
}
