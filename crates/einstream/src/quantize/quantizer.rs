//! The builder that quantizes.

use std::ops::ControlFlow;
use std::sync::Arc;

use einstream_quant::{
    Calibration, Encoder, Format, Goal, Per, Quantized, Scheme, Workers, choose,
};

use super::reader::{Limits, Reader};
use super::storing::{destination, store, stream};
use super::{Calibrator, QuantizedTensor};
use crate::{DType, Error, Location, Operand, Result, Tensor};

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
pub struct Quantizer {
    pub(super) scheme: Scheme,
    rtol: Option<f64>,
    pub(super) overwrite: bool,
    pub(super) limits: Limits,
}

impl Quantizer {
    /// Quantizes to `format`. With [`default`](Self::default), a goal must choose one.
    pub fn new(format: Format) -> Self {
        Self { scheme: Scheme { format: Some(format), ..Scheme::default() }, ..Self::default() }
    }

    /// Picks the smallest format whose relative error, in the Frobenius norm, is at most `rtol`.
    pub fn rtol(mut self, rtol: f64) -> Self {
        self.rtol = Some(rtol);
        self
    }

    /// Picks the most accurate format with at most `bits` for each element, scales included; or
    /// sets the size of the mixed or the rotated format.
    pub fn bits(mut self, bits: f64) -> Self {
        self.scheme.bits = Some(bits);
        self
    }

    /// Sets the rotated format's sixteenths of a bit for each code.
    pub(super) fn at_rate(mut self, rate: usize) -> Self {
        self.scheme.rate = Some(rate);
        self
    }

    /// What shares a scale. The default is the whole tensor; but blocks of 64 for `Nf4` and of 32
    /// for `MxFp4`, and axis 0 for `Mixed`.
    pub fn per(mut self, per: Per) -> Self {
        self.scheme.per = Some(per);
        self
    }

    /// Whether each scale of an integer format has a zero point. Without, zero is the middle code.
    pub fn asymmetric(mut self, asymmetric: bool) -> Self {
        self.scheme.is_asymmetric = asymmetric;
        self
    }

    /// Rounds at random, without bias, in place of to nearest even.
    pub fn stochastic(mut self, seed: u64) -> Self {
        self.scheme.seed = Some(seed);
        self
    }

    /// How scales are found from the tensor's own values.
    pub fn calibration(mut self, calibration: Calibration) -> Self {
        self.scheme.calibration = Some(calibration);
        self
    }

    /// Takes the scales from the batches that `calibrator` has seen.
    pub fn calibrator(mut self, calibrator: &Calibrator) -> Self {
        self.scheme.statistics = Some(Arc::new(calibrator.0.clone()));
        self
    }

    /// Weights the squared error along the blocks' axis, or else the last that has no scales, by
    /// the [mean squares](Calibrator::mean_squares) of the activations that will meet it.
    pub fn activations(mut self, mean_squares: Vec<f64>) -> Self {
        self.scheme.importance = Some(mean_squares);
        self
    }

    /// Uses these scales: one for all, or each in row-major order.
    pub fn scales(mut self, scales: Vec<f64>) -> Self {
        self.scheme.scales = Some(scales);
        self
    }

    /// Uses these zero points with the given scales.
    pub fn zero_points(mut self, zero_points: Vec<i32>) -> Self {
        self.scheme.zero_points = Some(zero_points);
        self
    }

    /// The shapes that the scales and the zero points came in, to be checked.
    #[doc(hidden)]
    pub fn given_shapes(mut self, shapes: Vec<Vec<usize>>) -> Self {
        self.scheme.given_shapes = shapes;
        self
    }

    /// The bits of each channel in the mixed format, from 2 to 8.
    pub fn widths(mut self, widths: Vec<u8>) -> Self {
        self.scheme.widths = Some(widths);
        self
    }

    /// Bounds the memory that is allocated, besides codes that are returned.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.limits.memory = Some(bytes);
        self
    }

    /// The most threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.limits.threads = Some(threads);
        self
    }

    /// Whether what is at an output may be replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Calls `callback` with the share of the present pass that is done. If it breaks, the work
    /// ends with [`ErrorKind::Stopped`](crate::ErrorKind::Stopped).
    pub fn on_progress(
        mut self,
        callback: impl Fn(f64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.limits.progress = Some(Arc::new(callback));
        self
    }

    /// An error unless the options agree with each other.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.scheme.check()?;
        self.goal().map(drop)
    }

    fn goal(&self) -> Result<Option<Goal>> {
        let refuse = |why: &str| Err(Error::request(why));
        match (self.scheme.format, self.scheme.bits, self.rtol) {
            (None, None, None) => refuse("give a --format, or --bits or --rtol to choose one"),
            (_, Some(_), Some(_)) => refuse("give --bits or --rtol, not both"),
            (_, _, Some(rtol)) if !(rtol >= 0.0 && rtol.is_finite()) => {
                refuse("--rtol must be a number that is not negative")
            }
            (None | Some(Format::Rotated), _, Some(rtol)) => Ok(Some(Goal::Error(rtol))),
            (None, Some(bits), _) => Ok(Some(Goal::Bits(bits))),
            (Some(Format::Rotated | Format::Mixed), _, None) | (_, None, None) => Ok(None),
            _ => refuse("--bits and --rtol choose the format; leave out --format, or the goal"),
        }
    }

    /// The options with any goal settled for `reader`.
    pub(super) fn settled(&self, reader: &mut Reader<'_>, workers: Workers<'_>) -> Result<Scheme> {
        self.scheme.check()?;
        self.goal()?.map_or_else(
            || Ok(self.scheme.clone()),
            |goal| choose(&self.scheme, goal, reader, workers),
        )
    }

    /// Quantizes a tensor, or the array at a location, into memory.
    pub fn quantize<'a>(&self, operand: impl Into<Operand<'a>>) -> Result<QuantizedTensor> {
        let tensor = operand.into().resolve_present(DType::F64)?;
        let reader = &mut Reader::new(tensor.clone(), &self.limits);
        let codes = self.limits.with_workers(|workers| {
            Quantized::encode(&self.settled(reader, workers)?, reader, workers)
        });
        codes.map(QuantizedTensor).map_err(|error| tensor.blamed(error))
    }

    /// Quantizes a tensor of any size into a file, where it appears only when it is whole.
    pub fn write_to<'a>(
        &self,
        operand: impl Into<Operand<'a>>,
        location: impl Into<Location>,
    ) -> Result<Tensor<'static>> {
        let (tensor, location) = (operand.into().resolve_present(DType::F64)?, location.into());
        // A refusal comes before the passes over the data.
        destination(&location, 1, self.overwrite)?;
        let reader = &mut Reader::new(tensor.clone(), &self.limits);
        self.limits.with_workers(|workers| {
            let encoder = self
                .settled(reader, workers)
                .and_then(|scheme| Encoder::new(&scheme, reader, workers));
            let encoder = encoder.map_err(|error| tensor.blamed(error))?;
            store(&location, &encoder.descriptor(), self.overwrite, |sink| {
                stream(encoder, reader, sink, workers).map(drop)
            })
        })
    }

    /// A tensor of `shape` from packed codes, as [`QuantizedTensor::packed`] gives them, with the
    /// scales that were given. It counts as `dtype`.
    pub fn from_packed(
        &self,
        codes: &[u8],
        shape: &[usize],
        dtype: DType,
    ) -> Result<QuantizedTensor> {
        Quantized::from_packed(&self.scheme, codes, shape, dtype).map(QuantizedTensor)
    }
}
