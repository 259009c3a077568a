//! The builder that quantizes.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use einstream_engine as engine;
use einstream_quant::Quantized;

use super::{Calibrator, QuantizedTensor};
use crate::{Calibration, DType, Format, Location, Operand, Per, Quantization, Result, Tensor};

/// A way to quantize, for any number of tensors. Options are checked when it is used.
///
/// ```
/// use einstream::{Einsum, Format, Quantizer, Tensor};
///
/// let weights = Tensor::from_slice(&[0.5f32, -1.0, 0.25, 2.0, 4.0, -3.0], &[2, 3])?;
/// let codes = Quantizer::new(Format::Int8).per("axis:0".parse()?).quantize(weights)?;
/// assert_eq!(codes.codes(), [64, -127, 32, 64, 127, -95]);
/// assert!(codes.quantization().error.is_some_and(|error| error < 5e-3));
///
/// let sums = Einsum::new("ij->i")?.operand(&codes).compute()?.tensor.to_vec::<f32>()?;
/// assert!((sums[1] - 3.0).abs() < 0.05);
/// # Ok::<(), einstream::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Quantizer(engine::quantize::Quantizer);

impl Quantizer {
    /// Quantizes to `format`. With [`default`](Self::default), a goal must choose one.
    pub fn new(format: Format) -> Self {
        let mut quantizer = Self::default();
        quantizer.0.scheme.format = Some(format);
        quantizer
    }

    /// Picks the smallest format whose relative error, in the Frobenius norm, is at most `rtol`.
    pub fn rtol(mut self, rtol: f64) -> Self {
        self.0.max_error = Some(rtol);
        self
    }

    /// Picks the most accurate format with at most `bits` for each element, scales included; or
    /// sets the size of the mixed or the rotated format.
    pub fn bits(mut self, bits: f64) -> Self {
        self.0.scheme.bits = Some(bits);
        self
    }

    /// What shares a scale. The default is the whole tensor; but blocks of 64 for `Nf4` and of 32
    /// for `MxFp4`, and axis 0 for `Mixed`.
    pub fn per(mut self, per: Per) -> Self {
        self.0.scheme.per = Some(per);
        self
    }

    /// Whether each scale of an integer format has a zero point. Without, zero is the middle code.
    pub fn asymmetric(mut self, asymmetric: bool) -> Self {
        self.0.scheme.is_asymmetric = asymmetric;
        self
    }

    /// Rounds at random, without bias, in place of to nearest even.
    pub fn stochastic(mut self, seed: u64) -> Self {
        self.0.scheme.seed = Some(seed);
        self
    }

    /// How scales are found from the tensor's own values.
    pub fn calibration(mut self, calibration: Calibration) -> Self {
        self.0.scheme.calibration = Some(calibration);
        self
    }

    /// Takes the scales from the batches that `calibrator` has seen.
    pub fn calibrator(mut self, calibrator: &Calibrator) -> Self {
        self.0.scheme.statistics = Some(Arc::new(calibrator.0.clone()));
        self
    }

    /// Weights the squared error along the blocks' axis, or else the last that has no scales, by
    /// the [mean squares](Calibrator::mean_squares) of the activations that will meet it.
    pub fn activations(mut self, mean_squares: Vec<f64>) -> Self {
        self.0.scheme.importance = Some(mean_squares);
        self
    }

    /// Rounds for the least error in the products with such activations as `calibrator` has seen. It must
    /// [gather their covariance](Calibrator::with_covariance); if not, this is [`activations`](Self::activations).
    pub fn feedback(mut self, calibrator: &Calibrator) -> Result<Self> {
        self.0.scheme.covariance.clone_from(&calibrator.0.covariance);
        Ok(self.activations(calibrator.mean_squares()?))
    }

    /// Leaves a matrix's elements at these indices in floats. They count along the axis that activations meet.
    pub fn keep(mut self, indices: Vec<usize>) -> Self {
        self.0.scheme.kept = indices;
        self
    }

    /// Adds a rule for [`write_model`](Self::write_model): `GLOB=FORMAT`, `GLOB=FORMAT:PER` or `GLOB=copy`.
    /// The first that matches an array's name counts.
    pub fn rule(mut self, rule: &str) -> Result<Self> {
        self.0.rules.push(rule.parse()?);
        Ok(self)
    }

    /// The file of `llama-imatrix`, for writing a GGUF model.
    pub fn imatrix(mut self, path: impl AsRef<Path>) -> Self {
        self.0.importances = Some(path.as_ref().into());
        self
    }

    /// Uses these scales: one for all, or each in row-major order.
    pub fn scales(mut self, scales: Vec<f64>) -> Self {
        self.0.scheme.scales = Some(scales);
        self
    }

    /// Uses these zero points with the given scales.
    pub fn zero_points(mut self, zero_points: Vec<i32>) -> Self {
        self.0.scheme.zero_points = Some(zero_points);
        self
    }

    /// The bits of each channel in the mixed format, from 2 to 8.
    pub fn widths(mut self, widths: Vec<u8>) -> Self {
        self.0.scheme.widths = Some(widths);
        self
    }

    /// Bounds the memory that is allocated, besides codes that are returned.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.0.options.memory = Some(bytes);
        self
    }

    /// The most threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.0.options.threads = Some(threads);
        self
    }

    /// Whether what is at an output may be replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.0.options.overwrite = overwrite;
        self
    }

    /// Calls `callback` with the share of the present pass that is done. If it breaks, the work
    /// ends with [`ErrorKind::Stopped`](crate::ErrorKind::Stopped).
    pub fn on_progress(
        mut self,
        callback: impl Fn(f64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.progress = Some(Arc::new(callback));
        self
    }

    /// Quantizes a tensor, or the array at a location, into memory.
    pub fn quantize<'a>(&self, operand: impl Into<Operand<'a>>) -> Result<QuantizedTensor> {
        self.0.quantize(operand.into().0).map(QuantizedTensor)
    }

    /// Quantizes a tensor of any size into a file, where it appears only when it is whole.
    pub fn write_to<'a>(
        &self,
        operand: impl Into<Operand<'a>>,
        location: impl Into<Location>,
    ) -> Result<Tensor<'static>> {
        self.0.write_to(operand.into().0, &location.into()).map(Tensor)
    }

    /// A tensor of `shape` from packed codes, as [`QuantizedTensor::packed`] gives them, with the
    /// scales that were given. It counts as `dtype`.
    pub fn from_packed(
        &self,
        codes: &[u8],
        shape: &[usize],
        dtype: DType,
    ) -> Result<QuantizedTensor> {
        Quantized::from_packed(&self.0.scheme, codes, shape, dtype).map(QuantizedTensor)
    }

    /// Quantizes each array of finite floats with two axes or more in the file or the folder `source`, and copies the
    /// others, into a new file. A NaN in such an array is an error. Returns each array's name and how it is quantized.
    pub fn write_model(
        &self,
        source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
    ) -> Result<Vec<(String, Option<Quantization>)>> {
        let model = self.0.write_model(&source.as_ref().into(), destination.as_ref())?;
        model.log_warnings();
        Ok(model.arrays)
    }
}
