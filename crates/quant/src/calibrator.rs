//! What calibration remembers of the batches that it has seen.

use std::sync::Arc;

use einstream_tensor::{DType, Error, Result};
use serde::{Deserialize, Serialize};

use crate::descriptor::Descriptor;
use crate::fit::{BINS, Fit, Fitter};
use crate::histogram::{Histogram, range_of};
use crate::survey::not_finite;
use crate::{Calibration, Covariance, Format, Input, Per, with_values};

/// Bins for each channel, of which there may be thousands.
const CHANNEL_BINS: usize = 512;

/// Version 2 adds `gathers_covariance` and `covariance`. Statistics without them are saved as version 1.
const VERSION: u32 = 2;

/// Histograms of batches of any shapes: one, or one for each index of an axis.
#[derive(Clone, Debug)]
pub struct Statistics {
    /// The method that they are for.
    pub calibration: Calibration,
    /// What shares a histogram.
    pub per: Per,
    /// Whether batches add to `covariance` too.
    pub gathers_covariance: bool,
    /// Along the last axis, if it is gathered and the budget had room.
    pub covariance: Option<Arc<Covariance>>,
    seen: Seen,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Seen {
    count: u64,
    /// None before the first batch.
    histograms: Vec<Histogram>,
    /// The sums of squares at each index of the last axis; none once batches disagree on its extent.
    squares: Vec<f64>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    schema: u32,
    calibration: String,
    per: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    gathers_covariance: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    covariance: Option<Covariance>,
    #[serde(flatten)]
    seen: Seen,
}

impl Statistics {
    /// No batches yet.
    pub fn new(calibration: Calibration, per: Per) -> Result<Self> {
        if matches!(per, Per::Block { .. }) {
            return Err(Error::request(
                "batches are calibrated per tensor or per axis; blocks take their scales from their own values",
            ));
        }
        Ok(Self {
            calibration: calibration.check()?,
            per,
            gathers_covariance: false,
            covariance: None,
            seen: Seen::default(),
        })
    }

    fn bins(&self) -> usize {
        match (self.calibration, self.per) {
            (Calibration::MinMax, _) => 0,
            (_, Per::Tensor) => BINS,
            _ => CHANNEL_BINS,
        }
    }

    /// The number of values seen.
    pub fn count(&self) -> u64 {
        self.seen.count
    }

    /// Adds a batch. After an error nothing has changed.
    pub fn add_batch(&mut self, input: &mut dyn Input) -> Result<()> {
        let batch = Descriptor::new(Format::Int8, input.shape(), input.dtype(), self.per)?;
        let features = batch.shape.last().copied().unwrap_or(1);
        let stride = batch
            .layout()
            .strides
            .last()
            .map_or(1, |&stride| stride as usize / batch.dtype.arithmetic().size());
        // These become the statistics, or are added to them, and like them are outside the budget.
        let histograms = vec![Histogram::new(self.bins()); batch.rows];
        let squares = vec![0.0; features];
        let mut seen = Seen { count: batch.count() as u64, histograms, squares };
        for slab in batch.slabs(input.slab_len()) {
            let all = input.read(&batch.order, slab.clone())?;
            for (row, part) in batch.segments(slab.clone()) {
                with_values!(all.slice(part.start - slab.start..part.end - slab.start), values => {
                    let range = range_of(values);
                    if !(range.0.is_finite() && range.1.is_finite()) {
                        return Err(not_finite(all, slab.start, &batch.shape, &batch.order));
                    }
                    seen.histograms[row].add(values, range);
                    let mut feature = part.start / stride % features;
                    let mut within = part.start % stride;
                    for &value in values {
                        seen.squares[feature] += Into::<f64>::into(value).powi(2);
                        within = if within + 1 == stride { 0 } else { within + 1 };
                        feature += usize::from(within == 0);
                        feature = if feature == features { 0 } else { feature };
                    }
                });
            }
        }
        self.absorb(seen)
    }

    /// Adds all that `other` has seen.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        if (self.calibration, self.per) != (other.calibration, other.per) {
            return Err(Error::request(format!(
                "a calibration by {} per {} cannot be merged with one by {} per {}",
                self.calibration, self.per, other.calibration, other.per
            )));
        }
        if self.gathers_covariance != other.gathers_covariance {
            return Err(Error::request("only one of the two calibrators gathers a covariance"));
        }
        if let Some((own, more)) = self.covariance.as_ref().zip(other.covariance.as_ref()) {
            own.check_alike(more)?;
        }
        let is_first = self.seen.count == 0;
        self.absorb(other.seen.clone())?;
        match (&mut self.covariance, &other.covariance) {
            (Some(own), Some(more)) => Arc::make_mut(own).merge(more),
            _ if is_first => self.covariance.clone_from(&other.covariance),
            _ => {}
        }
        Ok(())
    }

    fn absorb(&mut self, other: Seen) -> Result<()> {
        let seen = &mut self.seen;
        if other.count == 0 {
            return Ok(());
        }
        if seen.count == 0 {
            *seen = other;
            return Ok(());
        }
        if seen.histograms.len() != other.histograms.len() {
            let before = seen.histograms.len();
            let now = other.histograms.len();
            return Err(Error::request(format!(
                "earlier batches had {before} channels on '{}', but this has {now}",
                self.per
            )));
        }
        seen.count = seen.count.saturating_add(other.count);
        for (histogram, more) in seen.histograms.iter_mut().zip(other.histograms) {
            histogram.merge(more);
        }
        if seen.squares.len() != other.squares.len() {
            seen.squares.clear();
        }
        for (sum, more) in seen.squares.iter_mut().zip(other.squares) {
            *sum += more;
        }
        Ok(())
    }

    /// The mean square at each index of the last axis.
    pub fn mean_squares(&self) -> Result<Vec<f64>> {
        let Seen { count, squares, .. } = &self.seen;
        if squares.is_empty() {
            return Err(Error::request(
                "weighting needs batches of activations that agree on their last axis",
            ));
        }
        Ok(squares.iter().map(|sum| sum * squares.len() as f64 / *count as f64).collect())
    }

    pub(crate) fn largest(&self) -> f64 {
        self.seen
            .histograms
            .iter()
            .fold(0.0, |most, histogram| histogram.max.max(-histogram.min).max(most))
    }

    /// The fit of each group of a tensor.
    pub(crate) fn fits(
        &self,
        descriptor: &Descriptor,
        calibration: Calibration,
    ) -> Result<Vec<Fit>> {
        let histograms = &self.seen.histograms;
        let per = descriptor.per;
        if self.seen.count == 0 {
            return Err(Error::request("the calibrator has seen no values; give it a batch first"));
        }
        if self.per.resolved(descriptor.shape.len())? != per || histograms.len() != descriptor.rows
        {
            return Err(Error::request(format!(
                "the calibrator has {} ranges per {}, but the tensor needs {} per {per}",
                histograms.len(),
                self.per,
                descriptor.groups()
            )));
        }
        if self.bins() == 0
            && (calibration != Calibration::MinMax || descriptor.format == Format::Binary)
        {
            return Err(Error::request(
                "a minmax calibrator keeps no histogram; calibrate with mse",
            ));
        }
        let fit = |(row, histogram)| {
            Fitter::new(descriptor, row, calibration).of_histogram(histogram, descriptor.factor)
        };
        Ok(histograms.iter().enumerate().map(fit).collect())
    }

    /// For each histogram, the part of its range that codes of `format` would cover.
    pub fn ranges(&self, format: Format, is_asymmetric: bool) -> Result<Vec<(f64, f64)>> {
        if matches!(format, Format::Mixed | Format::Rotated)
            || (is_asymmetric && !format.is_integer())
        {
            return Err(Error::request(format!(
                "{format} has no such range; ask for an integer format"
            )));
        }
        let mut descriptor =
            Descriptor { is_asymmetric, ..Descriptor::new(format, &[1], DType::F64, Per::Tensor)? };
        descriptor.set_factor(self.largest());
        let fitter = Fitter::new(&descriptor, 0, self.calibration);
        let uniform = descriptor.uniform(0);
        let range = |histogram: &Histogram| {
            if self.calibration != Calibration::Mse {
                return fitter.clipped(histogram);
            }
            let (scale, zero_point) = fitter.of_histogram(histogram, descriptor.factor);
            let levels = if format.is_integer() {
                [uniform.min, uniform.max].map(|code| (code - zero_point) as f32)
            } else {
                [-fitter.top(), fitter.top()]
            };
            let [low, high] = levels.map(|level| f64::from(level * scale) * descriptor.factor);
            (low.max(histogram.min), high.min(histogram.max))
        };
        Ok(self.seen.histograms.iter().map(range).collect())
    }

    /// Everything as JSON.
    pub fn to_json(&self) -> String {
        let calibration = self.calibration.to_string();
        let per = self.per.to_string();
        let mut seen = self.seen.clone();
        seen.squares.iter_mut().for_each(|sum| *sum = sum.min(f64::MAX));
        let gathers_covariance = self.gathers_covariance;
        let schema = if gathers_covariance { VERSION } else { 1 };
        let covariance = self.covariance.as_deref().cloned();
        serde_json::to_string(&Saved {
            schema,
            calibration,
            per,
            gathers_covariance,
            covariance,
            seen,
        })
        .unwrap_or_default()
    }

    /// What [`Self::to_json`] gave.
    pub fn from_json(text: &[u8]) -> Result<Self> {
        let damaged = |why: &dyn std::fmt::Display| {
            Error::input(format!("it is no saved calibration: {why}"))
        };
        /// All that is read of a newer version.
        #[derive(Deserialize)]
        struct Versioned {
            schema: u64,
        }
        let Versioned { schema: version } =
            serde_json::from_slice(text).map_err(|error| damaged(&error))?;
        if version > VERSION.into() {
            return Err(Error::input(format!(
                "it has version {version}, but this einstream reads up to {VERSION}; upgrade einstream"
            )));
        }
        let saved: Saved = serde_json::from_slice(text).map_err(|error| damaged(&error))?;
        let empty = || Self::new(saved.calibration.parse()?, saved.per.parse()?);
        let empty = empty().map_err(|error| damaged(&error))?;
        if saved.covariance.as_ref().is_some_and(|covariance| !covariance.is_valid()) {
            return Err(damaged(&"its covariance is malformed"));
        }
        let Saved { seen, gathers_covariance, covariance, .. } = saved;
        let loaded =
            Self { seen, gathers_covariance, covariance: covariance.map(Arc::new), ..empty };
        let is_valid =
            loaded.seen.histograms.iter().all(|histogram| histogram.is_valid(loaded.bins()));
        is_valid.then_some(loaded).ok_or_else(|| damaged(&"a histogram is malformed"))
    }
}
