//! The passes over a tensor before it is coded: its range, and what its large groups hold.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use einstream_tensor::{Error, Result};

use crate::descriptor::{Descriptor, ScaleType};
use crate::fit::{BINS, Fit, Fitter};
use crate::histogram::{Histogram, range_of};
use crate::pieces::PIECE_LEN;
use crate::{
    Calibration, Format, Host, Input, Room, Values, host, scheme, vectorised, with_values,
};

/// The memory of a large group's histogram.
const HISTOGRAM_BYTES: usize = BINS * size_of::<u64>();

/// The longest slab in which large groups are fitted. It bounds the histograms that are open at once.
const MAX_FITTED_SLAB_LEN: usize = 4 << 20;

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
    pub(crate) fn choose_widths(
        &mut self,
        ranges: &[(f64, f64)],
        bits: Option<f64>,
        host: &dyn Host,
    ) -> Result<()> {
        // Each row has a width, and a place in the queue or in the table that replaces the first.
        let row_bytes = size_of::<u8>() + size_of::<(u64, usize)>();
        let _room = host.reserve(self.rows * row_bytes, "choosing the channels' widths")?;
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
        drop(queue);
        self.set_widths(&widths)
    }
}

/// The error for `values`, of which one is not finite. They begin at the element `start` of a
/// tensor of `shape` whose axes run as in `order`.
pub fn not_finite(values: Values<'_>, start: usize, shape: &[usize], order: &[usize]) -> Error {
    let first = with_values!(values, values => values.iter().enumerate().find(|x| !x.1.is_finite()).map(|(at, &x)| (at, Into::<f64>::into(x))));
    let (at, value): (usize, f64) = first.unwrap_or((0, f64::NAN));
    let mut index = vec![0; shape.len()];
    let mut rest = start + at;
    for &axis in order.iter().rev() {
        (index[axis], rest) = (rest % shape[axis], rest / shape[axis]);
    }
    let what = if value.is_nan() { "NaN" } else { "an infinity" };
    let index = einstream_tensor::format_shape(&index);
    Error::request(format!(
        "the input has {what} at index {index}; only finite values can be quantized, so replace it first"
    ))
}

/// The least and the greatest value of each group, or of the whole tensor. Each range holds zero.
pub struct Ranges {
    /// One entry, if only the whole tensor's range was asked for.
    pub by_group: Vec<(f64, f64)>,
    _room: Room,
}

impl Ranges {
    /// The largest absolute value.
    pub fn largest(&self) -> f64 {
        self.by_group.iter().fold(0.0, |most, (low, high)| high.max(-low).max(most))
    }
}

/// Reads `input` for the range of each group if `is_by_group`, and else for that of all values.
pub fn ranges(
    descriptor: &Descriptor,
    input: &mut dyn Input,
    is_by_group: bool,
    host: &dyn Host,
) -> Result<Ranges> {
    let count = if is_by_group { descriptor.groups() } else { 1 };
    let room = host.reserve(count * size_of::<(f64, f64)>(), "the channels' ranges")?;
    // With whether all values so far are finite.
    let ranges = Mutex::new((vec![(0.0f64, 0.0f64); count], true));
    for slab in descriptor.slabs(input.slab_len()) {
        let values = input.read(&descriptor.order, slab.clone())?;
        let note = |group: usize, part: Range<usize>| {
            let piece = values.slice(part.start - slab.start..part.end - slab.start);
            let (low, high) = vectorised(
                #[inline(always)]
                || with_values!(piece, piece => range_of(piece)),
            );
            let (ranges, is_finite) = &mut *ranges.lock().unwrap_or_else(PoisonError::into_inner);
            ranges[group] = (ranges[group].0.min(low), ranges[group].1.max(high));
            *is_finite &= low.is_finite() && high.is_finite();
        };
        host::for_each(host, 0, descriptor.pieces(slab.clone()).into_iter(), |piece| {
            if is_by_group {
                descriptor.segments(piece).for_each(|(group, part)| note(group, part));
            } else {
                note(0, piece);
            }
        })?;
        if !ranges.lock().unwrap_or_else(PoisonError::into_inner).1 {
            return Err(not_finite(values, slab.start, &descriptor.shape, &descriptor.order));
        }
    }
    let (by_group, _) = ranges.into_inner().unwrap_or_else(PoisonError::into_inner);
    Ok(Ranges { by_group, _room: room })
}

/// Fits large groups, whose `ranges` are known.
pub fn fit_large(
    descriptor: &Descriptor,
    input: &mut dyn Input,
    ranges: &[(f64, f64)],
    calibration: Calibration,
    host: &dyn Host,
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
    let mut fits = Vec::with_capacity(ranges.len());
    // By group: the histograms of those that are begun and not yet fitted.
    let open = Mutex::new(BTreeMap::<usize, Histogram>::new());
    let open = || open.lock().unwrap_or_else(PoisonError::into_inner);
    let slab_len = input.slab_len().min(MAX_FITTED_SLAB_LEN);
    // A slab may begin in one group and end in another, and is at least one piece.
    let most_open = (slab_len.max(PIECE_LEN) / descriptor.block + 2).min(ranges.len());
    let _room = host.reserve(most_open * HISTOGRAM_BYTES, "the channels' histograms")?;
    for slab in descriptor.slabs(slab_len) {
        let values = input.read(&descriptor.order, slab.clone())?;
        let pieces = descriptor.pieces(slab.clone()).into_iter();
        // A histogram is copied when it is widened.
        host::for_each(host, 2 * HISTOGRAM_BYTES, pieces, |piece| {
            for (group, part) in descriptor.segments(piece) {
                let values = values.slice(part.start - slab.start..part.end - slab.start);
                let mut histogram = Histogram::new(BINS);
                with_values!(values, values => histogram.add(values, ranges[group]));
                open().entry(group).or_insert_with(|| Histogram::new(BINS)).merge(histogram);
            }
        })?;
        while fits.len() < ranges.len() && descriptor.group(fits.len()).end <= slab.end {
            let histogram = open().remove(&fits.len()).unwrap_or_else(|| Histogram::new(0));
            fits.push(fit(fits.len(), &histogram));
        }
    }
    Ok(fits)
}
