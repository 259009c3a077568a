//! The passes over a tensor before it is coded: its range, and what its large groups hold.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use einstream_tensor::{Error, Result};

use crate::descriptor::{Descriptor, ScaleType};
use crate::fit::{BINS, Fit, Fitter};
use crate::histogram::{Histogram, range_of};
use crate::{Calibration, Format, Input, Values, Workers, scheme, vectorised, with_values};

impl Descriptor {
    /// Sets the factor for a tensor whose largest size is `largest`.
    pub(crate) fn set_factor(&mut self, largest: f64) {
        let exponent = |value: f64| (value.to_bits() >> 52) as i32 - 1023;
        // The narrowest channel of the mixed format has 1 for its top.
        let top = if self.format == Format::Mixed {
            1.0
        } else {
            Fitter::new(self, 0, Calibration::MinMax).top()
        };
        let exponent = match self.scale_type {
            _ if largest == 0.0 => 0,
            ScaleType::F16 => exponent(largest / f64::from(top)) - 13,
            _ => Some(exponent(largest)).filter(|exponent| exponent.abs() > 30).unwrap_or(0),
        };
        self.factor = 2f64.powi(exponent.clamp(-1020, 1020));
    }

    /// Gives the mixed format's channels, whose ranges these are, the widths that use `bits` best.
    pub(crate) fn choose_widths(&mut self, ranges: &[(f64, f64)], bits: Option<f64>) -> Result<()> {
        let mut widths = vec![2; self.rows];
        self.set_widths(&widths)?;
        let limit = (bits.unwrap_or(6.0) * self.count() as f64 / 8.0) as usize;
        let mut left = match (limit.checked_sub(self.bytes()), bits) {
            (None, Some(bits)) => return Err(scheme::too_few(bits, self)),
            // Short channels get the usual width, whatever their scales come to.
            (_, None) => self.count() / 2,
            (Some(left), _) => left,
        };
        // The error goes with the step, so the channel with the coarsest gets the next bit.
        let step = |row: usize, width: u8| {
            (ranges[row].1.max(-ranges[row].0) / f64::from((1 << (width - 1)) - 1)).to_bits()
        };
        let mut queue: BinaryHeap<_> = (0..ranges.len()).map(|row| (step(row, 2), row)).collect();
        while let Some((_, row)) = queue.pop() {
            let bytes = |width: u8| (self.columns * usize::from(width)).div_ceil(8);
            if let Some(rest) = left.checked_sub(bytes(widths[row] + 1) - bytes(widths[row])) {
                (left, widths[row]) = (rest, widths[row] + 1);
                queue.extend((widths[row] < 8).then(|| (step(row, widths[row]), row)));
            }
        }
        self.set_widths(&widths)
    }
}

/// The error for `values`, of which one is not finite. They begin at the element `start` of a
/// tensor of `shape` whose axes run as in `order`.
pub fn not_finite(values: Values<'_>, start: usize, shape: &[usize], order: &[usize]) -> Error {
    let first = with_values!(values, values => values.iter().enumerate().find(|x| !x.1.is_finite()).map(|(at, &x)| (at, Into::<f64>::into(x))));
    let (at, value): (usize, f64) = first.unwrap_or((0, f64::NAN));
    let (mut index, mut rest) = (vec![0; shape.len()], start + at);
    for &axis in order.iter().rev() {
        (index[axis], rest) = (rest % shape[axis], rest / shape[axis]);
    }
    let (what, index) = (
        if value.is_nan() { "NaN" } else { "an infinity" },
        einstream_tensor::format_shape(&index),
    );
    Error::request(format!(
        "the input has {what} at index {index}; only finite values can be quantized, so replace it first"
    ))
}

/// The least and the greatest value: of each group if `is_by_group`, and else of all.
pub fn ranges(
    descriptor: &Descriptor,
    input: &mut dyn Input,
    is_by_group: bool,
    workers: Workers<'_>,
) -> Result<Vec<(f64, f64)>> {
    let ranges = Mutex::new((
        vec![(0.0f64, 0.0f64); if is_by_group { descriptor.groups() } else { 1 }],
        true,
    ));
    for slab in descriptor.slabs(input.slab_len()) {
        let values = input.read(&descriptor.order, slab.clone())?;
        let note = |group: usize, part: Range<usize>| {
            let own = values.slice(part.start - slab.start..part.end - slab.start);
            let (low, high) = vectorised(
                #[inline(always)]
                || with_values!(own, own => range_of(own)),
            );
            let (ranges, is_finite) = &mut *ranges.lock().unwrap_or_else(PoisonError::into_inner);
            ranges[group] = (ranges[group].0.min(low), ranges[group].1.max(high));
            *is_finite &= low.is_finite() && high.is_finite();
        };
        workers.team.for_each(
            workers.threads,
            descriptor.pieces(slab.clone()).into_iter(),
            |piece| match is_by_group {
                true => descriptor.segments(piece).for_each(|(group, part)| note(group, part)),
                false => note(0, piece),
            },
        );
        if !ranges.lock().unwrap_or_else(PoisonError::into_inner).1 {
            return Err(not_finite(values, slab.start, &descriptor.shape, &descriptor.order));
        }
    }
    Ok(ranges.into_inner().unwrap_or_else(PoisonError::into_inner).0)
}

/// Fits large groups, whose `ranges` are known.
pub fn fit_large(
    descriptor: &Descriptor,
    input: &mut dyn Input,
    (ranges, calibration): (&[(f64, f64)], Calibration),
    workers: Workers<'_>,
) -> Result<Vec<Fit>> {
    let fit = |group: usize, histogram: &Histogram| {
        Fitter::new(descriptor, group / descriptor.blocks(), calibration)
            .of_histogram(histogram, descriptor.factor)
    };
    if calibration == Calibration::MinMax && descriptor.format != Format::Binary {
        let of_range = |(group, &range)| {
            let mut histogram = Histogram::new(0);
            histogram.add::<f32>(&[], range);
            fit(group, &histogram)
        };
        return Ok(ranges.iter().enumerate().map(of_range).collect());
    }
    let (mut fits, open) = (Vec::new(), Mutex::new(BTreeMap::<usize, Histogram>::new()));
    let open = || open.lock().unwrap_or_else(PoisonError::into_inner);
    // Each open histogram takes as much memory as a quarter of its group, at most.
    for slab in descriptor.slabs(input.slab_len().min(4 << 20)) {
        let values = input.read(&descriptor.order, slab.clone())?;
        workers.team.for_each(
            workers.threads,
            descriptor.pieces(slab.clone()).into_iter(),
            |piece| {
                for (group, part) in descriptor.segments(piece) {
                    let (mut own, values) = (
                        Histogram::new(BINS),
                        values.slice(part.start - slab.start..part.end - slab.start),
                    );
                    with_values!(values, values => own.add(values, ranges[group]));
                    open().entry(group).or_insert_with(|| Histogram::new(BINS)).merge(own);
                }
            },
        );
        while fits.len() < ranges.len() && descriptor.group(fits.len()).end <= slab.end {
            let histogram = open().remove(&fits.len()).unwrap_or_else(|| Histogram::new(0));
            fits.push(fit(fits.len(), &histogram));
        }
    }
    Ok(fits)
}
