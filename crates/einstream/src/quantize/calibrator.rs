//! Calibration over batches.

use std::path::Path;

use einstream_engine::Options;
use einstream_engine::quantize::calibration;
use einstream_quant::Statistics;

use crate::{Calibration, Format, Operand, Per, Result};

/// Finds ranges from batches of any shapes, in a fixed amount of memory. The order of the batches,
/// and how the values are cut into them, make no difference.
#[derive(Clone, Debug)]
pub struct Calibrator(pub(super) Statistics);

impl Calibrator {
    /// One range for all values, or one for each index of an axis.
    pub fn new(method: Calibration, per: Per) -> Result<Self> {
        Statistics::new(method, per).map(Self)
    }

    /// The same, but it also gathers the products of the features along the batches' last axis, for
    /// [`Quantizer::feedback`](crate::Quantizer::feedback). That takes 4 bytes for each pair of them.
    pub fn with_covariance(method: Calibration, per: Per) -> Result<Self> {
        let mut calibrator = Self::new(method, per)?;
        calibrator.0.gathers_covariance = true;
        Ok(calibrator)
    }

    /// Adds a batch: a tensor, or the array at a location.
    pub fn update<'a>(&mut self, batch: impl Into<Operand<'a>>) -> Result<()> {
        calibration::add_batch(&mut self.0, batch.into().0, &Options::default())
    }

    /// Adds all that `other` has seen.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.0.merge(&other.0)
    }

    /// What shares a range.
    pub fn per(&self) -> Per {
        self.0.per
    }

    /// The number of values seen.
    pub fn count(&self) -> u64 {
        self.0.count()
    }

    /// For the tensor or for each channel, the part of the values' range that `format` would cover.
    /// It always holds zero.
    pub fn ranges(&self, format: Format, asymmetric: bool) -> Result<Vec<(f64, f64)>> {
        self.0.ranges(format, asymmetric)
    }

    /// The mean square at each index of the batches' last axis.
    pub fn mean_squares(&self) -> Result<Vec<f64>> {
        self.0.mean_squares()
    }

    /// Writes it as JSON, which replaces what is at `path` in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        calibration::save(&self.0, path.as_ref())
    }

    /// Reads what [`save`](Self::save) wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        calibration::load(path.as_ref()).map(Self)
    }
}
