//! The native halves of `einstream.Quantizer`, `QuantizedTensor` and `Calibrator`, and `conv2d`.

use std::path::PathBuf;

use einstream::{Calibrator, Conv2d, QuantizedTensor, Quantizer};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::error::Result;
use crate::job::{allocate, json};
use crate::node::{Node, PyLocation};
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

/// Memory, threads, and whether to overwrite.
type Limits = (Option<usize>, Option<usize>, bool);

#[pymethods]
impl Recipe {
    #[new]
    fn new(scheme: Scheme<'_>) -> Result<Self> {
        let format = scheme.format.as_deref().map(str::parse).transpose()?;
        let mut own =
            format.map_or_else(Quantizer::default, Quantizer::new).asymmetric(scheme.asymmetric);
        own = scheme
            .per
            .as_deref()
            .map(str::parse)
            .transpose()?
            .into_iter()
            .fold(own, Quantizer::per);
        own = scheme
            .calibration
            .as_deref()
            .map(str::parse)
            .transpose()?
            .into_iter()
            .fold(own, Quantizer::calibration);
        own = scheme.seed.into_iter().fold(own, Quantizer::stochastic);
        own = scheme
            .statistics
            .iter()
            .map(|statistics| &statistics.0)
            .fold(own, Quantizer::calibrator);
        own = scheme.importance.into_iter().fold(own, Quantizer::activations);
        own = scheme.bits.into_iter().fold(own, Quantizer::bits);
        own = scheme.rtol.into_iter().fold(own, Quantizer::rtol);
        own = scheme
            .scales
            .iter()
            .map(|scales| scales.as_array().to_vec())
            .fold(own, Quantizer::scales);
        own = scheme
            .zero_points
            .iter()
            .map(|points| points.as_array().to_vec())
            .fold(own, Quantizer::zero_points);
        own = scheme.widths.into_iter().fold(own, Quantizer::widths);
        own = own.given_shapes(scheme.given_shapes);
        own.check()?;
        Ok(Self(own))
    }

    /// The quantized tensor's node, in memory or at `out`.
    fn quantize(
        &self,
        py: Python<'_>,
        node: &Node,
        out: Option<PyLocation>,
        limits: Limits,
    ) -> Result<Node> {
        self.run(py, limits, |quantizer| match out {
            Some(location) => quantizer.write_to(&node.0, location).map(Node),
            None => quantizer.quantize(&node.0).map(|codes| Node(codes.tensor())),
        })
    }

    /// Each array's name and quantization, as JSON.
    fn quantize_model(
        &self,
        py: Python<'_>,
        source: PathBuf,
        out: PathBuf,
        limits: Limits,
    ) -> Result<String> {
        json(&self.run(py, limits, |quantizer| quantizer.write_model(source, out))?)
    }

    fn adopt(&self, codes: &[u8], shape: Vec<usize>, dtype: &str) -> Result<Node> {
        Ok(Node(self.0.from_packed(codes, &shape, dtype.parse()?)?.tensor()))
    }
}

impl Recipe {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        (memory, threads, overwrite): Limits,
        work: impl FnOnce(Quantizer) -> einstream::Result<T> + Send,
    ) -> Result<T> {
        let (pulse, silent) =
            (Pulse::default(), pyo3::types::PyBool::new(py, false).to_owned().into_any().unbind());
        let quantizer =
            self.0.clone().overwrite(overwrite).on_progress(pulse.callback(Some(silent)));
        let quantizer = threads
            .into_iter()
            .fold(memory.into_iter().fold(quantizer, Quantizer::memory), Quantizer::threads);
        pulse.finish(py, py.detach(|| work(quantizer)))
    }
}

/// Codes and scales in memory.
#[pyclass(frozen, module = "einstream._native")]
pub struct Codes(QuantizedTensor);

#[pymethods]
impl Codes {
    #[new]
    fn new(py: Python<'_>, node: &Node) -> Result<Self> {
        Ok(Self(py.detach(|| QuantizedTensor::from_tensor(&node.0))?))
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(QuantizedTensor::from_bytes(bytes)?))
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn node(&self) -> Node {
        Node(self.0.tensor())
    }

    fn codes<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i32>> {
        self.0.codes().into_pyarray(py)
    }

    fn packed(&self) -> &[u8] {
        self.0.packed()
    }

    fn scale_shape(&self) -> Vec<usize> {
        self.0.scale_shape()
    }

    fn scales<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        self.0.scales().into_pyarray(py)
    }

    fn zero_points<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i32>> {
        self.0.zero_points().into_pyarray(py)
    }

    fn widths(&self) -> Vec<u8> {
        self.0.widths()
    }

    fn requantize(&self, py: Python<'_>, value: &Node) -> Result<Node> {
        Ok(Node(py.detach(|| self.0.requantize(&value.0))?.tensor()))
    }

    fn save(&self, py: Python<'_>, location: PyLocation, overwrite: bool) -> Result<()> {
        Ok(py.detach(|| self.0.save(location, overwrite))?)
    }
}

/// What calibration has seen. It never changes, so threads can share it.
#[pyclass(frozen, module = "einstream._native")]
pub struct Statistics(Calibrator);

#[pymethods]
impl Statistics {
    #[new]
    fn new(method: &str, per: &str) -> Result<Self> {
        Ok(Self(Calibrator::new(method.parse()?, per.parse()?)?))
    }

    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self(Calibrator::load(path)?))
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(Calibrator::from_json(text)?))
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn updated(&self, py: Python<'_>, batch: &Node) -> Result<Self> {
        let mut own = self.0.clone();
        py.detach(|| own.update(&batch.0))?;
        Ok(Self(own))
    }

    fn merged(&self, other: &Self) -> Result<Self> {
        let mut own = self.0.clone();
        own.merge(&other.0)?;
        Ok(Self(own))
    }

    fn count(&self) -> u64 {
        self.0.count()
    }

    fn is_per_tensor(&self) -> bool {
        self.0.per() == einstream::Per::Tensor
    }

    fn ranges(&self, format: &str, asymmetric: bool) -> Result<Vec<(f64, f64)>> {
        Ok(self.0.ranges(format.parse()?, asymmetric)?)
    }

    fn mean_squares(&self) -> Result<Vec<f64>> {
        Ok(self.0.mean_squares()?)
    }

    fn save(&self, path: PathBuf) -> Result<()> {
        Ok(self.0.save(path)?)
    }
}

/// Stride, padding, dilation and groups.
type Geometry = ([usize; 2], [usize; 2], [usize; 2], usize);

#[pyfunction]
pub fn conv2d<'py>(
    py: Python<'py>,
    operands: (PyRef<'_, Node>, PyRef<'_, Node>, Option<PyRef<'_, Node>>),
    geometry: Geometry,
    options: (Option<String>, Option<usize>, Option<String>),
) -> Result<Bound<'py, PyAny>> {
    let ((images, filters, bias), (stride, padding, dilation, groups)) = (operands, geometry);
    let (precision, threads, backend) = options;
    let mut job = Conv2d::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
    job = bias.map(|bias| bias.0.clone()).into_iter().fold(job, Conv2d::bias);
    job =
        precision.as_deref().map(str::parse).transpose()?.into_iter().fold(job, Conv2d::precision);
    job = backend.into_iter().fold(threads.into_iter().fold(job, Conv2d::threads), Conv2d::backend);
    let (images, filters) = (&images.0, &filters.0);
    let layout = job.layout(images, filters)?;
    let (array, mut borrowed) = allocate(py, &layout)?;
    let output = borrowed.view_mut(layout);
    crate::logging::relayed(py, || Ok(py.detach(|| job.apply_into(images, filters, output))?))?;
    Ok(array)
}
