//! Finds the scale and the zero point of one group. All is in units of the tensor's factor.

use crate::descriptor::{Descriptor, ScaleType};
use crate::histogram::{Histogram, range_of};
use crate::levels::{Codebook, Rounder, Uniform, with_rounder};
use crate::{Calibration, Format, vectorised};

/// Bins for a whole tensor or a large group.
pub const BINS: usize = 4096;

/// Fewer values do not make a histogram from which a divergence means anything.
const MIN_ENTROPY_LEN: usize = 2048;

/// A scale that can be stored, and a zero point.
pub type Fit = (f32, i32);

/// Fits the groups of one row.
#[derive(Clone, Copy)]
pub struct Fitter {
    format: Format,
    uniform: Uniform,
    is_asymmetric: bool,
    scale_type: ScaleType,
    calibration: Calibration,
    /// The level that the largest size is taken to.
    top: f32,
}

/// Weighted sums over values x that are rounded to levels q.
#[derive(Clone, Copy)]
struct Moments {
    /// Of (x − q·scale)².
    error: f32,
    /// Of (x − q·scale)·q.
    along: f32,
    /// Of q².
    levels: f32,
}

#[inline(always)]
fn moments(rounder: impl Rounder, values: &[f32], weights: Option<&[f32]>, scale: f32) -> Moments {
    const LANES: usize = 8;
    let mut sums = [[0.0; LANES]; 3];
    let gain = 1.0 / scale;
    let (runs, rest) = values.as_chunks::<LANES>();
    let padded = |rest: &[f32]| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0));
    for at in 0..values.len().div_ceil(LANES) {
        let (run, weights) = match runs.get(at) {
            Some(&run) => (run, weights.map_or([1.0; LANES], |weights| weights.as_chunks().0[at])),
            None => (
                padded(rest),
                padded(
                    weights.map_or(&[1.0; LANES][..rest.len()], |weights| &weights[at * LANES..]),
                ),
            ),
        };
        for lane in 0..LANES {
            let level = rounder.nearest(run[lane] * gain).1;
            let error = run[lane] - level * scale;
            sums[0][lane] += weights[lane] * error * error;
            sums[1][lane] += weights[lane] * error * level;
            sums[2][lane] += weights[lane] * level * level;
        }
    }
    // Seen through, the totals below would lead the compiler to vectorise across the three sums.
    let sums = std::hint::black_box(sums);
    let total = |[a, b, c, d, e, f, g, h]: [f32; LANES]| ((a + e) + (c + g)) + ((b + f) + (d + h));
    Moments { error: total(sums[0]), along: total(sums[1]), levels: total(sums[2]) }
}

impl Fitter {
    pub fn new(descriptor: &Descriptor, row: usize, calibration: Calibration) -> Self {
        let &Descriptor { format, is_asymmetric, scale_type, .. } = descriptor;
        let uniform = descriptor.uniform(row);
        let top = match format {
            Format::Rotated => 1.0,
            _ if format.is_integer() => (uniform.max - uniform.zero_point) as f32,
            _ => Codebook::of(format).top,
        };
        Self { format, uniform, is_asymmetric, scale_type, calibration, top }
    }

    /// The level that the largest size is taken to.
    pub fn top(&self) -> f32 {
        self.top
    }

    /// The grid that just covers `low..high`, with a scale that is not rounded yet.
    #[inline(always)]
    fn covering(&self, (low, high): (f32, f32)) -> Fit {
        let Uniform { min, max, zero_point } = self.uniform;
        match self.format {
            _ if self.is_asymmetric && high > low => {
                let scale = (high - low) / (max - min) as f32;
                (scale, (min + (-low / scale).round_ties_even() as i32).min(max))
            }
            // As the OCP Microscaling specification has it: the largest values may be clipped.
            Format::MxFp4 => (f32::from_bits(high.max(-low).to_bits() & 0x7f80_0000) / 4.0, 0),
            _ => (high.max(-low) / self.top, zero_point),
        }
    }

    #[inline(always)]
    fn stored(&self, (scale, zero_point): Fit) -> Fit {
        (self.scale_type.rounded(scale), zero_point)
    }

    /// The range that `histogram` is clipped to, before any search.
    pub fn clipped(&self, histogram: &Histogram) -> (f64, f64) {
        match self.calibration {
            Calibration::Percentile(percent) => histogram.percentile(percent, !self.is_asymmetric),
            Calibration::Entropy => {
                histogram.least_divergent((self.uniform.max - self.uniform.min) as usize / 2 + 1)
            }
            _ => (histogram.min, histogram.max),
        }
    }

    /// The fit for the values in `histogram`, once they are divided by `factor`.
    pub fn of_histogram(&self, histogram: &Histogram, factor: f64) -> Fit {
        let (low, high) = self.clipped(histogram);
        let range = ((low / factor) as f32, (high / factor) as f32);
        let total: f64 = histogram.points().map(|point| point.1 as f64).sum();
        let points = histogram
            .points()
            .map(|(value, count)| ((value / factor) as f32, (count as f64 / total) as f32));
        let (values, weights): (Vec<f32>, Vec<f32>) = points.unzip();
        self.within(range, &values, Some(&weights), total as usize)
    }

    /// The fit for `values`. `weights` count in a search only.
    #[inline(always)]
    pub fn of_values(&self, values: &[f32], weights: Option<&[f32]>) -> Fit {
        let range = range_of(values);
        let (low, high) = match self.calibration {
            Calibration::Percentile(percent) => self.percentile(values, percent),
            Calibration::Entropy if values.len() >= MIN_ENTROPY_LEN => {
                let mut histogram = Histogram::new(BINS);
                histogram.add(values, range);
                self.clipped(&histogram)
            }
            _ => range,
        };
        self.within((low as f32, high as f32), values, weights, values.len())
    }

    /// As numpy's `percentile` interpolates.
    fn percentile(&self, values: &[f32], percent: f64) -> (f64, f64) {
        let mut sorted: Vec<f32> =
            values.iter().map(|&x| if self.is_asymmetric { x } else { x.abs() }).collect();
        sorted.sort_unstable_by(f32::total_cmp);
        let at = |share: f64| {
            let place = share * (sorted.len() - 1) as f64;
            let [below, above] =
                [place.floor(), place.ceil()].map(|index| f64::from(sorted[index as usize]));
            below + (above - below) * place.fract()
        };
        match self.is_asymmetric {
            true => (at(0.5 - percent / 200.0).min(0.0), at(0.5 + percent / 200.0).max(0.0)),
            false => (0.0, at(percent / 100.0)),
        }
    }

    /// The fit for `count` values, which `values` and `weights` stand for, from their range.
    #[inline(always)]
    fn within(
        &self,
        range: (f32, f32),
        values: &[f32],
        weights: Option<&[f32]>,
        count: usize,
    ) -> Fit {
        let plain = self.stored(self.covering(range));
        match self.calibration {
            _ if range.0 == range.1 || values.is_empty() => plain,
            Calibration::Mse => self.search(range, values, weights, count),
            // Two levels that reach the extremes would be useless; the mean size is best.
            _ if self.format == Format::Binary => self.search(range, values, weights, 0),
            _ => plain,
        }
    }

    /// Tries grids around the one that covers `range`, each with the best scale for its codes.
    #[inline(never)]
    fn search(
        &self,
        range: (f32, f32),
        values: &[f32],
        weights: Option<&[f32]>,
        count: usize,
    ) -> Fit {
        with_rounder!(self.format, self.uniform, rounder => {
          vectorised(#[inline(always)] || self.search_with(rounder, range, (values, weights), count))
        })
    }

    #[inline(always)]
    fn search_with(
        &self,
        rounder: impl Rounder,
        range: (f32, f32),
        (values, weights): (&[f32], Option<&[f32]>),
        count: usize,
    ) -> Fit {
        let plain = self.covering(range);
        let is_power_of_two = self.format == Format::MxFp4;
        // A negative scale gives the extreme value the lowest code, which has no positive twin.
        let is_signed = self.scale_type == ScaleType::F16 && !self.is_asymmetric;
        let is_turned = is_signed && self.format.is_integer() && range.1 > -range.0;
        let signs: &[f32] = if is_signed && self.format == Format::Nf4 {
            &[1.0, -1.0]
        } else if is_turned {
            &[-1.0]
        } else {
            &[1.0]
        };
        // Coarse steps go further the more values there are, and fine ones look around the best.
        let (coarse, fine) = match self.format {
            Format::Binary => (1, 0),
            Format::MxFp4 => (4, 0),
            _ => (1 + 2 * (count / 32).max(1).ilog2().min(16) as i32, 17),
        };
        let reach =
            if self.format.is_integer() && count < 128 { (2.2 / self.top).min(0.3) } else { 0.3 };
        let mut least = f32::INFINITY;
        let mut best = plain;
        let mut around = 1.0;
        for step in 0..coarse + fine {
            let share = match step - coarse {
                _ if is_power_of_two => 2.0 / (1 << step) as f32,
                ..0 => {
                    [1.0, std::f32::consts::FRAC_1_SQRT_2][step as usize % 2]
                        / (1 << (step / 2)) as f32
                }
                near => around / (1.0 + reach * (near - 6) as f32 / 10.0),
            };
            let (scale, zero_point) = if self.is_asymmetric {
                self.covering((range.0 * share, range.1 * share))
            } else {
                (plain.0 * share, plain.1)
            };
            for sign in signs {
                let found =
                    moments(rounder.with_zero_point(zero_point), values, weights, scale * sign);
                let shift = if is_power_of_two || found.levels == 0.0 {
                    0.0
                } else {
                    found.along / found.levels
                };
                if found.error - shift * found.along < least {
                    (least, best) =
                        (found.error - shift * found.along, (scale * sign + shift, zero_point));
                    around = if step < coarse { share } else { around };
                }
            }
        }
        // Rounding the scale may undo the gain.
        let fits = [self.stored(best), self.stored(plain)];
        let mut errors = [f32::INFINITY; 2];
        for (error, &(scale, zero_point)) in
            errors.iter_mut().zip(&fits).filter(|pair| pair.1.0 != 0.0)
        {
            *error = moments(rounder.with_zero_point(zero_point), values, weights, scale).error;
        }
        fits[usize::from(errors[1] < errors[0])]
    }
}
