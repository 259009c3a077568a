//! How to quantize: all the options, before there is a tensor.

use std::sync::Arc;

use einstream_tensor::{DType, Error, OptionName, Result, message};

use crate::descriptor::{Descriptor, ScaleType};
use crate::fit::Fit;
use crate::{Calibration, Covariance, Format, Per, Statistics, rotated};

/// With its scales, the rotated format then takes 4.5 bits.
const DEFAULT_RATE: usize = 71;

/// The options of a quantization.
#[derive(Clone, Debug, Default)]
pub struct Scheme {
    /// The format, unless a goal is to choose it.
    pub format: Option<Format>,
    /// What shares a scale, unless it is the format's usual.
    pub per: Option<Per>,
    /// Whether each group has a zero point.
    pub is_asymmetric: bool,
    /// The seed of stochastic rounding.
    pub seed: Option<u64>,
    /// How ranges are found, unless by their extremes.
    pub calibration: Option<Calibration>,
    /// Bits for each element, scales included, in a format whose size can vary.
    pub bits: Option<f64>,
    /// For the rotated format, sixteenths of a bit for each code, in place of `bits`.
    pub rate: Option<usize>,
    /// For the mixed format, each channel's bits.
    pub widths: Option<Vec<u8>>,
    /// Scales that are given: one, or all of them in row-major order.
    pub scales: Option<Vec<f64>>,
    /// The shapes that those, and the zero points, came in, if they came as arrays.
    pub given_shapes: Vec<Vec<usize>>,
    /// Zero points that are given, like the scales.
    pub zero_points: Option<Vec<i32>>,
    /// Values that stand in for the tensor's own in finding ranges.
    pub statistics: Option<Arc<Statistics>>,
    /// How much the error counts at each index of the axis that is stored last.
    pub importance: Option<Vec<f64>>,
    /// With that: the products of the activations along that axis, for error feedback.
    pub covariance: Option<Arc<Covariance>>,
    /// The indices of that axis whose elements stay floats.
    pub kept: Vec<usize>,
}

impl Scheme {
    pub(crate) fn calibration(&self) -> Calibration {
        let implied = self.statistics.as_ref().map(|statistics| statistics.calibration);
        let weighted = self.importance.as_ref().map(|_| Calibration::Mse);
        self.calibration.or(implied).or(weighted).unwrap_or_default()
    }

    /// An error unless the options agree with each other.
    pub fn check(&self) -> Result<()> {
        let format = self.format;
        let is_given = self.scales.is_some();
        let is_rotated = format == Some(Format::Rotated);
        let refuse = |is_faulty: bool, message: &str| match is_faulty {
            true => Err(Error::request(message)),
            false => Ok(()),
        };
        let is_informed = self.statistics.is_some() || self.importance.is_some();
        self.calibration().check()?;
        let has_zero_points = self.is_asymmetric || self.zero_points.is_some();
        if has_zero_points && format.is_some_and(|format| !format.is_integer()) {
            return Err(Error::request(message!(
                "only integer formats have zero points; leave out ",
                OptionName::Asymmetric,
                " or choose another format"
            )));
        }
        refuse(
            self.zero_points.is_some() && !is_given,
            "zero points need their scales; give those too",
        )?;
        refuse(
            is_given && (format.is_none() || self.calibration.is_some() || is_informed),
            "given scales need a format, and take no calibration",
        )?;
        refuse(
            self.widths.is_some() && format != Some(Format::Mixed),
            "widths are for the mixed format",
        )?;
        refuse(
            is_rotated && (self.seed.is_some() || is_given || self.statistics.is_some()),
            "the rotated format finds its own scales and codes; it takes no scales, statistics or stochastic rounding",
        )?;
        refuse(
            is_rotated && self.importance.is_some() && self.covariance.is_none(),
            "the rotated format needs the covariance of its activations: give a batch or a calibrator that gathers one, under a budget with room for it",
        )?;
        refuse(
            self.importance.is_some()
                && (self.calibration() != Calibration::Mse || self.statistics.is_some()),
            "weighting by activations needs the calibration mse",
        )?;
        refuse(
            self.importance.iter().flatten().any(|weight| !(weight.is_finite() && *weight >= 0.0)),
            "the weights from activations must be finite and not negative",
        )?;
        if self.bits.is_some_and(|bits| !(bits.is_finite() && bits > 0.0)) {
            return Err(Error::request(message!(OptionName::Bits, " must be a positive number")));
        }
        Ok(())
    }

    /// The tensor that this makes of one of `shape` and `dtype`, but for its factor and any widths
    /// that depend on the data.
    pub(crate) fn describe(&self, shape: &[usize], dtype: DType) -> Result<Descriptor> {
        self.check()?;
        let format = self.format.ok_or_else(|| {
            Error::request(message!(
                "give a ",
                OptionName::Format,
                ", or ",
                OptionName::Bits,
                " or ",
                OptionName::Rtol,
                " to choose one"
            ))
        })?;
        let implied = self.statistics.as_ref().map(|statistics| statistics.per);
        let per = self.per.or(implied).unwrap_or(self.default_per(format, shape));
        let mut descriptor = Descriptor::new(format, shape, dtype, per)?;
        descriptor.is_asymmetric = self.is_asymmetric || self.zero_points.is_some();
        if self.scales.is_some() && descriptor.scale_type == ScaleType::F16 {
            descriptor.scale_type = ScaleType::F32;
        }
        if let Some(widths) = &self.widths {
            descriptor.set_widths(widths)?;
        }
        descriptor.set_kept(&self.kept)?;
        if format == Format::Rotated {
            let untrimmed = descriptor.coded_columns();
            descriptor.is_trimmed =
                per != Per::Tensor && untrimmed - descriptor.columns >= rotated::UNIT;
            descriptor.set_rate(self.rate.unwrap_or(DEFAULT_RATE));
            if let Some(bits) = self.bits {
                let limit = bits * descriptor.count() as f64 / 8.0;
                let fits = |rate: usize| {
                    descriptor.set_rate(rate);
                    descriptor.bytes() as f64 <= limit
                };
                if !rotated::RATES.rev().any(fits) {
                    return Err(too_few(bits, &descriptor));
                }
            }
        }
        Ok(descriptor)
    }

    fn default_per(&self, format: Format, shape: &[usize]) -> Per {
        let Some(&len) = shape.last().filter(|_| format == Format::Rotated) else {
            return format.default_per();
        };
        // Blocks that run on from one row into the next take the least room. But products are quick only if
        // each row has blocks of its own, which such rows can have at next to no cost.
        let is_cheap = shape.len() > 1 && len > rotated::BLOCK && len.is_multiple_of(rotated::UNIT);
        if self.covariance.is_some() || (is_cheap && !len.is_multiple_of(rotated::BLOCK)) {
            return Per::Block { len: rotated::BLOCK, axis: -1 };
        }
        format.default_per()
    }

    /// The same with no regard to activations.
    pub(crate) fn unweighted(&self) -> Self {
        Self { importance: None, covariance: None, ..self.clone() }
    }

    /// The scales and the zero points that are given, by group.
    pub(crate) fn given(&self, descriptor: &Descriptor) -> Result<Option<Vec<Fit>>> {
        let Some(scales) = &self.scales else { return Ok(None) };
        let groups = descriptor.groups();
        let layout = descriptor.scale_layout();
        let zero_points = self.zero_points.as_deref();
        for (what, len) in
            [("scales", scales.len()), ("zero points", zero_points.map_or(1, <[_]>::len))]
        {
            if len != 1 && len != groups {
                return Err(Error::request(format!(
                    "'{}' needs 1 or {groups} {what}, in the shape {}, not {len}",
                    descriptor.per,
                    einstream_tensor::format_shape(&layout.shape)
                )));
            }
        }
        let long = |shape: &[usize]| {
            shape.iter().copied().filter(|&extent| extent != 1).collect::<Vec<_>>()
        };
        if let Some(shape) = self
            .given_shapes
            .iter()
            .find(|shape| long(shape).len() > 1 && long(shape) != long(&layout.shape))
        {
            let [needed, given] = [&layout.shape[..], shape].map(einstream_tensor::format_shape);
            return Err(Error::request(format!(
                "'{}' needs scales and zero points of shape {needed}, not {given}",
                descriptor.per
            )));
        }
        let mut fits = vec![(0.0, 0); groups];
        for (at, index) in
            einstream_tensor::Region::whole(&layout.shape).indices().take(groups).enumerate()
        {
            let group = layout.position(&index);
            let scale = scales[at % scales.len()];
            let stored = descriptor.scale_type.rounded(scale as f32);
            if !stored.is_finite()
                || (f64::from(stored) - scale).abs() > 1e-6 * scale.abs()
                || scale.is_nan()
            {
                let kind = if descriptor.format == Format::MxFp4 {
                    "a power of two"
                } else {
                    "a finite float32"
                };
                return Err(Error::request(format!("the scale {scale} is not {kind}")));
            }
            let uniform = descriptor.uniform(group / descriptor.blocks());
            let zero_point =
                zero_points.map_or(uniform.zero_point, |given| given[at % given.len()]);
            if !(uniform.min..=uniform.max).contains(&zero_point) {
                return Err(Error::request(format!(
                    "the zero point {zero_point} is not a code of {}, which run from {} to {}",
                    descriptor.format, uniform.min, uniform.max
                )));
            }
            fits[group] = (stored, zero_point);
        }
        Ok(Some(fits))
    }
}

/// The error for a size under `least`, which is the smallest that the format can be.
pub fn too_few(bits: f64, least: &Descriptor) -> Error {
    let needed = (800.0 * least.bytes() as f64 / least.count().max(1) as f64).ceil() / 100.0;
    Error::request(message!(
        "{bits} bits are too few for this tensor; with its scales it needs ",
        OptionName::Bits.set_to_number(needed),
        " or more"
    ))
}
