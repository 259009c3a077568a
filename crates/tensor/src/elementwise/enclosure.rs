//! Enclosures: what is certain of a computed array, from a few numbers and without a pass over it.
//!
//! An [`Enclosure`] holds bounds on the array's values, and on how far they are from the exact ones. It is
//! interval arithmetic on whole arrays. Each bound is stated in several ways, because operations differ in
//! which they keep: a product keeps a relative error, a difference an absolute one, and `exp` turns the
//! second into the first. [`Enclosure::tightened`] lets each improve the others.
//!
//! The rules of the operations are in `propagation.rs`. An infinite bound says nothing, and is always safe.

use crate::DType;

/// A larger relative error counts as unknown. The rules rely on its being small.
pub(super) const MAX_RELATIVE: f64 = 0.04;

/// The bounds are themselves computed in `f64`, and a range is widened by this share to cover that.
const RANGE_SLACK: f64 = 1e-12;

/// A measurement is taken to be good to this share.
const MEASUREMENT_SLACK: f64 = 1e-3;

/// The limits of a type that arithmetic is done in.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The relative error of one rounding.
    pub unit_roundoff: f64,
    /// The least number that has all its digits. No rounding of a smaller one loses more than this.
    pub tiny: f64,
    /// The greatest finite number.
    pub max: f64,
}

impl Format {
    /// That of the arithmetic that is done on `dtype`. Integers count as `f64`.
    pub fn of(dtype: DType) -> Self {
        if dtype.arithmetic().real() == DType::F32 {
            Self {
                unit_roundoff: f64::from(f32::EPSILON) / 2.0,
                tiny: f32::MIN_POSITIVE.into(),
                max: f32::MAX.into(),
            }
        } else {
            Self { unit_roundoff: f64::EPSILON / 2.0, tiny: f64::MIN_POSITIVE, max: f64::MAX }
        }
    }
}

/// Bounds that hold of both the exact and the computed elements of an array, unless they are NaN.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    /// No element is under this. For complex numbers it is minus `high`.
    pub low: f64,
    /// No element is over this. For complex numbers it bounds their absolute values.
    pub high: f64,
    /// No absolute value is under this.
    pub least: f64,
    /// The Frobenius norm is not over this.
    pub norm: f64,
}

impl Range {
    /// What is known of any array.
    pub const ANY: Self = Self::between(f64::NEG_INFINITY, f64::INFINITY);

    /// That of numbers from `low` to `high`.
    pub const fn between(low: f64, high: f64) -> Self {
        Self { low, high, least: 0.0, norm: f64::INFINITY }
    }

    /// No absolute value is over this.
    pub fn peak(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    /// Whether no two elements have opposite signs, so that nothing cancels in their sum.
    pub fn has_one_sign(self) -> bool {
        self.low >= 0.0 || self.high <= 0.0
    }

    /// The same absolute values, with any signs.
    #[must_use]
    pub fn with_any_sign(self) -> Self {
        Self { low: -self.peak(), high: self.peak(), ..self }
    }

    /// The same, with zeros among the elements.
    #[must_use]
    pub fn with_zeros(self) -> Self {
        Self { low: self.low.min(0.0), high: self.high.max(0.0), least: 0.0, ..self }
    }
}

/// Bounds on the differences between the computed and the exact elements of an array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deviation {
    /// None is over this share of its exact element, plus `floor`.
    pub relative: f64,
    /// What underflow may have lost.
    pub floor: f64,
    /// None is over this.
    pub peak: f64,
    /// Their Frobenius norm is not over this.
    pub norm: f64,
    /// The sum of their absolute values is not over this.
    pub sum: f64,
}

impl Deviation {
    /// That of an exact array.
    pub const NONE: Self = Self { relative: 0.0, floor: 0.0, peak: 0.0, norm: 0.0, sum: 0.0 };

    /// No bound at all.
    pub const UNKNOWN: Self = Self {
        relative: f64::INFINITY,
        floor: 0.0,
        peak: f64::INFINITY,
        norm: f64::INFINITY,
        sum: f64::INFINITY,
    };

    /// That of `f(x)`, if `x` has this one and the derivative of `f` is at most `slope` in size.
    #[must_use]
    pub fn with_slope(self, slope: f64) -> Self {
        Self {
            peak: times(self.peak, slope),
            norm: times(self.norm, slope),
            sum: times(self.sum, slope),
            ..Self::UNKNOWN
        }
    }

    /// The most by which an exact size may be over the `computed` one, going by the relative error.
    fn relative_reach(self, computed: f64, floor: f64) -> f64 {
        if self.relative > MAX_RELATIVE {
            return f64::INFINITY;
        }
        (times(self.relative, computed) + floor) / (1.0 - self.relative)
    }
}

/// What a run has measured of a computed array. A figure that is not finite says nothing.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// A bound on its absolute values.
    pub peak: f64,
    /// The least of them.
    pub least: f64,
    /// A bound on its Frobenius norm.
    pub norm: f64,
}

impl Measurement {
    /// Nothing at all.
    pub const NONE: Self = Self { peak: f64::INFINITY, least: 0.0, norm: f64::INFINITY };
}

/// All that is certain of an array.
#[derive(Clone, Copy, Debug)]
pub struct Enclosure {
    /// The number of its elements.
    pub len: f64,
    /// Whether they are complex.
    pub is_complex: bool,
    /// How large they are.
    pub range: Range,
    /// How far off those are that were computed as finite.
    pub error: Deviation,
    /// An element whose exact size is under this was computed as finite. One over it may have overflowed, to
    /// the infinity of its own sign. With a ceiling of zero, any element may be an infinity or a NaN.
    pub ceiling: f64,
}

/// `a * b`, but zero if and only if one of them is. Bounds need both halves of that: no error times no
/// bound is no error, and a bound that underflowed to zero would say that a result is exact.
pub fn times(a: f64, b: f64) -> f64 {
    if a == 0.0 || b == 0.0 {
        0.0
    } else if a * b == 0.0 {
        f64::MIN_POSITIVE.copysign(a * b)
    } else {
        a * b
    }
}

impl Enclosure {
    /// That of `len` exact elements, of which nothing else is known.
    pub fn exact(len: f64, is_complex: bool) -> Self {
        Self { len, is_complex, range: Range::ANY, error: Deviation::NONE, ceiling: f64::INFINITY }
    }

    /// That of an array like this one, of which nothing is known.
    #[must_use]
    pub fn unknown(self) -> Self {
        Self { range: Range::ANY, error: Deviation::UNKNOWN, ceiling: 0.0, ..self }
    }

    /// Whether an element is an infinity or a NaN only where the exact one is. An operation that can make
    /// a finite number of those, as `tanh` can, needs this of its argument.
    pub fn is_intact(self) -> bool {
        self.ceiling == f64::INFINITY
    }

    /// Whether the computed elements are the exact ones.
    pub fn is_exact(self) -> bool {
        self.is_intact() && self.error.peak == 0.0
    }

    /// The ceiling of a result that is not finite wherever one of `arguments` is not.
    pub fn ceiling_after(arguments: &[Self]) -> f64 {
        if arguments.iter().all(|argument| argument.is_intact()) { f64::INFINITY } else { 0.0 }
    }

    /// That of `len` elements, among which each of these appears at most `copies` times.
    #[must_use]
    pub fn repeated(mut self, len: f64, copies: f64) -> Self {
        self.len = len;
        self.range.norm = times(self.range.norm, copies.sqrt());
        self.error.norm = times(self.error.norm, copies.sqrt());
        self.error.sum = times(self.error.sum, copies);
        self.tightened()
    }

    /// The same with each bound as sharp as the others make it, and with no NaN among them.
    #[must_use]
    pub fn tightened(self) -> Self {
        let Self { mut range, mut error, mut ceiling, .. } = self;
        let root_len = self.len.sqrt();
        // `min` and `max` pass over a NaN, which so becomes no bound.
        range.norm = range.norm.min(f64::INFINITY);
        range.low = range.low.max(-range.norm).min(f64::MAX);
        range.high = range.high.min(range.norm).max(f64::MIN);
        if self.is_complex {
            range = range.with_any_sign();
        }
        range.norm = range.norm.min(times(range.peak(), root_len));
        range.least = range.least.max(range.low).max(-range.high).clamp(0.0, f64::MAX);

        if !(error.relative <= MAX_RELATIVE && error.floor.is_finite()) {
            error.relative = f64::INFINITY;
            error.floor = 0.0;
        }
        error.norm = error.norm.min(error.sum).min(times(error.peak, root_len));
        if error.relative.is_finite() {
            let floor_norm = times(error.floor, root_len);
            error.norm = error.norm.min(times(error.relative, range.norm) + floor_norm);
            error.peak = error.peak.min(times(error.relative, range.peak()) + error.floor);
        }
        error.norm = error.norm.min(f64::INFINITY);
        error.peak = error.peak.min(error.norm);
        error.sum = error.sum.min(times(error.norm, root_len));
        let beside_least = times(error.peak, 1.0 / range.least);
        if beside_least < error.relative.min(MAX_RELATIVE) {
            error.relative = beside_least;
            error.floor = 0.0;
        }
        if range.peak() < ceiling {
            ceiling = f64::INFINITY;
        }
        Self { range, error, ceiling, ..self }
    }

    /// That of these elements after each is off by so many `roundings` in `format`. The outcome has been
    /// `measured`.
    #[must_use]
    pub fn rounded(self, format: Format, roundings: f64, measured: Measurement) -> Self {
        let share = roundings * format.unit_roundoff;
        let lost = roundings * format.tiny;
        // The size of the elements decides that of their roundings, so the measurement comes first.
        let mut all = self.tightened().narrowed(measured, lost);
        if roundings > 0.0 {
            all = all.moved_by(share, lost);
            let is_near_exact = (all.error.relative.is_finite() && all.error.floor <= 1.0)
                || all.error.peak <= format.max / 4.0;
            let is_in_range = all.range.peak() < format.max / 4.0;
            let ceiling = if is_near_exact || is_in_range { format.max / 4.0 } else { 0.0 };
            all.ceiling = all.ceiling.min(ceiling);
        }
        if measured.peak.is_finite() || measured.norm.is_finite() {
            all.ceiling = f64::INFINITY;
        }
        all.tightened()
    }

    /// The same, given what was `measured` after a rounding that may have `lost` so much to underflow.
    fn narrowed(mut self, measured: Measurement, lost: f64) -> Self {
        let error = self.error;
        let root_len = self.len.sqrt();
        let norm = measured.norm * (1.0 + MEASUREMENT_SLACK) + times(lost, root_len);
        let peak = (measured.peak * (1.0 + MEASUREMENT_SLACK) + lost).min(norm);
        if norm.is_finite() {
            let reach = error.norm.min(error.relative_reach(norm, times(error.floor, root_len)));
            self.range.norm = self.range.norm.min(norm + reach);
        }
        // The elements that were measured may be of another computation of the array, which is off the other way.
        let reach = |size: f64| {
            (2.0 + MAX_RELATIVE) * error.peak.min(error.relative_reach(size, error.floor))
        };
        if peak.is_finite() {
            let peak = peak + reach(peak);
            self.range.low = self.range.low.max(-peak);
            self.range.high = self.range.high.min(peak);
        }
        let least = measured.least * (1.0 - MEASUREMENT_SLACK) - lost;
        if least.is_finite() && least > 0.0 {
            let least = least - reach(least);
            // An element that has overflowed was not seen at its exact size.
            let ceiling = if peak.is_finite() { f64::INFINITY } else { self.ceiling };
            self.range.least = self.range.least.max(least.min(ceiling));
        }
        self.tightened()
    }

    /// The same after each element has moved by this `share` of itself and by `lost`, but not past zero.
    fn moved_by(mut self, share: f64, lost: f64) -> Self {
        let Self { range, error, len, .. } = self;
        let moved_norm = times(share, range.norm) + times(lost, len.sqrt());
        self.error = Deviation {
            relative: error.relative + share * (1.0 + error.relative),
            floor: error.floor * (1.0 + share) + lost,
            peak: error.peak + times(share, range.peak()) + lost,
            norm: error.norm + moved_norm,
            sum: error.sum + times(moved_norm, len.sqrt()),
        };
        let share = share.max(RANGE_SLACK);
        let lowered = |x: f64| {
            if x >= 0.0 { (x * (1.0 - share) - lost).max(0.0) } else { x * (1.0 + share) - lost }
        };
        self.range = Range {
            low: lowered(range.low),
            high: -lowered(-range.high),
            least: lowered(range.least),
            norm: range.norm + moved_norm,
        };
        self
    }
}
