//! A histogram whose bins are a power of two wide. Widening it only joins neighbours, so the
//! outcome does not depend on how the values were cut into batches, or on their order.

use crate::Real;

/// Counts of values between −2^`exponent` and 2^`exponent`.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Histogram {
    /// The least value, or zero if that is less.
    pub min: f64,
    /// The greatest value, or zero if that is greater.
    pub max: f64,
    exponent: i32,
    /// None, if only the range is wanted.
    pub counts: Vec<u64>,
}

/// Below this, a bin's width would not be a normal number.
const MIN_EXPONENT: i32 = -1000;

/// The least and the greatest of `values` and zero; one is not finite if a value is not.
#[inline(always)]
pub fn range_of<T: Real + PartialOrd>(values: &[T]) -> (f64, f64) {
    const LANES: usize = 16;
    let zero = T::from(0.0);
    let mut least = [zero; LANES];
    let mut most = [zero; LANES];
    let mut is_odd = [false; LANES];
    let mut visit = |lane: usize, value: T| {
        least[lane] = if value < least[lane] { value } else { least[lane] };
        most[lane] = if value > most[lane] { value } else { most[lane] };
        is_odd[lane] |= value.partial_cmp(&value).is_none();
    };
    let (runs, rest) = values.as_chunks::<LANES>();
    for run in runs {
        (0..LANES).for_each(|lane| visit(lane, run[lane]));
    }
    rest.iter().for_each(|&value| visit(0, value));
    let least = least.into_iter().fold(zero, |a, b| if b < a { b } else { a }).into();
    let most = most.into_iter().fold(zero, |a, b| if b > a { b } else { a }).into();
    (least, if is_odd.contains(&true) { f64::NAN } else { most })
}

impl Histogram {
    /// An empty histogram of `bins`, which is zero or a power of two from 4.
    pub fn new(bins: usize) -> Self {
        Self { min: 0.0, max: 0.0, exponent: MIN_EXPONENT, counts: vec![0; bins] }
    }

    /// Whether it is one that [`Self::new`] and some values could have made.
    pub fn is_valid(&self, bins: usize) -> bool {
        self.counts.len() == bins
            && (MIN_EXPONENT..=1024).contains(&self.exponent)
            && self.min <= 0.0
            && self.max >= 0.0
    }

    fn width(&self) -> f64 {
        2f64.powi(self.exponent + 1 - self.counts.len().max(2).ilog2() as i32)
    }

    fn widen(&mut self, exponent: i32) {
        let shift = (exponent - self.exponent).min(62);
        let half = self.counts.len() as i64 / 2;
        if shift > 0 {
            let old = std::mem::replace(&mut self.counts, vec![0; 2 * half as usize]);
            (-half..)
                .zip(old)
                .for_each(|(bin, count)| self.counts[((bin >> shift) + half) as usize] += count);
            self.exponent = exponent;
        }
    }

    /// Counts `values`, which are finite and span `range`.
    pub fn add<T: Real>(&mut self, values: &[T], range: (f64, f64)) {
        (self.min, self.max) = (self.min.min(range.0), self.max.max(range.1));
        self.widen((self.max.max(-self.min).to_bits() >> 52) as i32 - 1022);
        let gain = 1.0 / self.width();
        let half = self.counts.len() as i64 / 2;
        for &value in values.iter().take(if half > 0 { usize::MAX } else { 0 }) {
            let place = value.into() * gain;
            let bin = place as i64 - i64::from((place as i64 as f64) > place);
            self.counts[(bin + half) as usize] += 1;
        }
    }

    pub fn merge(&mut self, mut other: Self) {
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        self.widen(other.exponent);
        other.widen(self.exponent);
        self.counts
            .iter_mut()
            .zip(other.counts)
            .for_each(|(total, count)| *total = total.saturating_add(count));
    }

    /// The middle and the count of each bin that is not empty.
    pub fn points(&self) -> impl Iterator<Item = (f64, u64)> {
        let width = self.width();
        let half = (self.counts.len() / 2) as f64;
        let middle =
            move |bin: usize| ((bin as f64 - half + 0.5) * width).clamp(self.min, self.max);
        self.counts
            .iter()
            .enumerate()
            .filter(|bin| *bin.1 > 0)
            .map(move |(bin, &count)| (middle(bin), count))
    }

    /// The counts of the absolute values, up to the last that is not zero.
    fn sizes(&self) -> Vec<f64> {
        let (below, above) = self.counts.split_at(self.counts.len() / 2);
        let mut sizes: Vec<f64> =
            below.iter().rev().zip(above).map(|(&a, &b)| a as f64 + b as f64).collect();
        sizes.truncate(sizes.iter().rposition(|&count| count > 0.0).map_or(0, |last| last + 1));
        sizes
    }

    fn within(&self, low: f64, high: f64) -> (f64, f64) {
        (low.clamp(self.min, 0.0), high.clamp(0.0, self.max))
    }

    /// The range that holds `percent` of the values: around zero, or with equal tails.
    pub fn percentile(&self, percent: f64, is_symmetric: bool) -> (f64, f64) {
        /// The bins, and the part of the next, that hold `share` of the counts.
        fn reach(counts: &[f64], share: f64) -> f64 {
            let mut left = share * counts.iter().sum::<f64>();
            for (bin, &count) in counts.iter().enumerate() {
                if count > 0.0 && left <= count {
                    return bin as f64 + left / count;
                }
                left -= count;
            }
            counts.len() as f64
        }
        if is_symmetric {
            let size = reach(&self.sizes(), percent / 100.0) * self.width();
            return self.within(-size, size);
        }
        let counts: Vec<f64> = self.counts.iter().map(|&count| count as f64).collect();
        let at = |share| (reach(&counts, share) - (counts.len() / 2) as f64) * self.width();
        self.within(at(0.5 - percent / 200.0), at(0.5 + percent / 200.0))
    }

    /// The range at which `levels` sizes lose the least information, by the Kullback–Leibler
    /// divergence between the clipped histogram and its coarse copy.
    pub fn least_divergent(&self, levels: usize) -> (f64, f64) {
        let mut sizes = self.sizes();
        if let [zeros, next, ..] = &mut sizes[..] {
            // Exact zeros, as after a ReLU, cost nothing at any scale.
            *zeros = zeros.min(*next);
        }
        let divergence = |bins: usize| {
            let kept = sizes[..bins].iter().sum::<f64>();
            let clipped = sizes[bins..].iter().sum::<f64>();
            let of_level = |level: usize| {
                let level_bins = level * bins / levels..(level + 1) * bins / levels;
                let count = |bin: usize| sizes[bin] + if bin + 1 == bins { clipped } else { 0.0 };
                let used = level_bins.clone().filter(|&bin| count(bin) > 0.0);
                let coarse = (sizes[level_bins].iter().sum::<f64>() / used.clone().count() as f64)
                    .max(1e-3)
                    / kept;
                used.map(|bin| count(bin) / (kept + clipped))
                    .map(|share| share * (share / coarse).ln())
                    .sum::<f64>()
            };
            if kept > 0.0 { (0..levels).map(of_level).sum() } else { f64::INFINITY }
        };
        let tried = (levels..=sizes.len()).rev().step_by(sizes.len() / 256 + 1);
        let best = tried.map(|bins| (divergence(bins), bins)).min_by(|a, b| a.0.total_cmp(&b.0));
        let size = best.map_or(f64::INFINITY, |best| best.1 as f64 * self.width());
        self.within(-size, size)
    }
}
