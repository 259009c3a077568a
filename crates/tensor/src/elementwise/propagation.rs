//! What each element-wise operation makes of its arguments' [enclosures](Enclosure).
//!
//! A rule is given arguments that are broadcast to the result's length. It describes the operation in exact
//! arithmetic, on the computed arguments: the caller adds the operation's own rounding.

use std::f64::consts::{FRAC_PI_2, LOG2_E};

use super::enclosure::{Deviation, Enclosure, Format, MAX_RELATIVE, Range, times};

/// The type of [`ErrorBound::enclosure`](super::ErrorBound::enclosure).
pub type Rule = fn(arguments: &[Enclosure], format: Format) -> Enclosure;

/// For any operation on real numbers: exact arguments give an exact result, and others no bound.
pub fn if_exact(x: &[Enclosure], _: Format) -> Enclosure {
    if x.iter().all(|x| x.is_exact() && !x.is_complex) {
        Enclosure::exact(x[0].len, false)
    } else {
        x[0].unknown()
    }
}

/// For a test of whether its argument is finite, which no rounding changes.
pub fn of_finiteness(x: &[Enclosure], _: Format) -> Enclosure {
    if x[0].is_intact() { Enclosure::exact(x[0].len, false) } else { x[0].unknown() }
}

/// For `a != b`. It is sure to hold if `b` is zero and `a` stays away from that, as a divisor does that is guarded by
/// `where(a != 0, a, nan)`.
pub fn of_inequality(x: &[Enclosure], format: Format) -> Enclosure {
    let [a, b] = [x[0], x[1]];
    if a.is_intact() && a.range.least > 0.0 && b.is_exact() && b.range.peak() == 0.0 {
        return Enclosure { range: Range::between(1.0, 1.0), ..Enclosure::exact(a.len, false) };
    }
    if_exact(x, format)
}

pub fn of_negation(x: &[Enclosure], _: Format) -> Enclosure {
    negated(x[0])
}

fn negated(x: Enclosure) -> Enclosure {
    Enclosure { range: Range { low: -x.range.high, high: -x.range.low, ..x.range }, ..x }
}

pub fn of_absolute(x: &[Enclosure], _: Format) -> Enclosure {
    let range = Range { low: x[0].range.least, high: x[0].range.peak(), ..x[0].range };
    Enclosure { is_complex: false, range, ..x[0] }
}

pub fn of_square(x: &[Enclosure], format: Format) -> Enclosure {
    of_product(&[of_absolute(x, format); 2], format)
}

/// For the real or the imaginary part. That may be far smaller than the number, and finite beside an infinity.
pub fn of_part(x: &[Enclosure], _: Format) -> Enclosure {
    let x = x[0];
    if !x.is_intact() {
        return x.unknown();
    }
    let range = x.range.with_any_sign().with_zeros();
    Enclosure { is_complex: false, range, error: x.error.with_slope(1.0), ..x }
}

pub fn of_sum(x: &[Enclosure], _: Format) -> Enclosure {
    let [a, b] = [x[0], x[1]];
    let low = a.range.low + b.range.low;
    let high = a.range.high + b.range.high;
    let has_one_sign = a.range.low.min(b.range.low) >= 0.0 || a.range.high.max(b.range.high) <= 0.0;
    let relative = a.error.relative.max(b.error.relative);
    // What overflowed is as much nearer to zero as the other term may be large.
    let ceiling_beside = |x: Enclosure, other: Enclosure| {
        if x.is_intact() { f64::INFINITY } else { (x.ceiling - other.range.peak()).max(0.0) }
    };
    Enclosure {
        range: Range { low, high, least: 0.0, norm: a.range.norm + b.range.norm },
        error: Deviation {
            relative: if has_one_sign || relative == 0.0 { relative } else { f64::INFINITY },
            floor: a.error.floor + b.error.floor,
            peak: a.error.peak + b.error.peak,
            norm: a.error.norm + b.error.norm,
            sum: a.error.sum + b.error.sum,
        },
        ceiling: ceiling_beside(a, b).min(ceiling_beside(b, a)),
        is_complex: a.is_complex || b.is_complex,
        ..a
    }
}

pub fn of_difference(x: &[Enclosure], format: Format) -> Enclosure {
    of_sum(&[x[0], negated(x[1])], format)
}

pub fn of_product(x: &[Enclosure], _: Format) -> Enclosure {
    let [a, b] = [x[0], x[1]];
    let corners = [a.range.low, a.range.high]
        .map(|x| [b.range.low, b.range.high].map(|y| times(x, y)))
        .concat();
    let norm = times(a.range.norm, b.range.peak()).min(times(a.range.peak(), b.range.norm));
    // The error of one factor, times the other.
    let [first, second] = [(a.error, b.range), (b.error, a.range)].map(|(error, by)| Deviation {
        relative: error.relative,
        floor: times(error.floor, by.peak() * (1.0 + MAX_RELATIVE)),
        peak: times(error.peak, by.peak()),
        norm: times(error.norm, by.peak()).min(times(error.peak, by.norm)),
        sum: times(error.sum, by.peak()).min(times(error.norm, by.norm)),
    });
    Enclosure {
        range: Range {
            low: corners.iter().copied().fold(f64::INFINITY, f64::min),
            high: corners.iter().copied().fold(f64::NEG_INFINITY, f64::max),
            least: a.range.least * b.range.least,
            norm,
        },
        error: Deviation {
            relative: first.relative + second.relative + times(first.relative, second.relative),
            floor: first.floor + second.floor,
            peak: first.peak + second.peak,
            norm: first.norm + second.norm,
            sum: first.sum + second.sum,
        },
        ceiling: Enclosure::ceiling_after(x),
        is_complex: a.is_complex || b.is_complex,
        ..a
    }
}

/// The relative error of `x` with its floor counted in. It is infinite unless that is small.
fn wholly_relative(x: Enclosure) -> f64 {
    let relative = x.error.relative + times(x.error.floor, 1.0 / x.range.least);
    if relative <= MAX_RELATIVE { relative } else { f64::INFINITY }
}

pub fn of_quotient(x: &[Enclosure], format: Format) -> Enclosure {
    let divisor = x[1];
    // A division by a complex number has steps of its own that may underflow.
    if divisor.ceiling == 0.0 || divisor.is_complex {
        return x[0].unknown();
    }
    let peak = 1.0 / divisor.range.least;
    // One over a divisor that has overflowed is zero, and should be at most this.
    let lost = 1.0 / divisor.ceiling;
    let least = if divisor.is_intact() { 1.0 / divisor.range.peak() } else { 0.0 };
    let range = if divisor.range.has_one_sign() && divisor.range.least > 0.0 {
        if divisor.range.low >= 0.0 {
            Range::between(least, peak)
        } else {
            Range::between(-peak, -least)
        }
    } else {
        Range::between(-peak, peak)
    };
    let by_slope = divisor.error.with_slope(times(peak, peak));
    let error = Deviation {
        relative: wholly_relative(divisor) / (1.0 - MAX_RELATIVE),
        floor: lost,
        peak: by_slope.peak + lost,
        norm: by_slope.norm + times(lost, divisor.len.sqrt()),
        sum: f64::INFINITY,
    };
    let range = Range { least, ..range };
    // Rounding may have made the divisor zero.
    let ceiling = if error.relative.is_finite() || peak.is_finite() { f64::INFINITY } else { 0.0 };
    let inverse = Enclosure { range, error, ceiling, ..divisor };
    of_product(&[x[0], inverse.tightened()], format)
}

pub fn of_root(x: &[Enclosure], _: Format) -> Enclosure {
    let x = x[0];
    if x.is_complex {
        return x.unknown();
    }
    let root_of_norm = |norm: f64| times(norm, x.len.sqrt()).sqrt();
    let by_slope = x.error.with_slope(0.5 / x.range.least.sqrt());
    // Rounding may have made a small argument negative, and its root NaN.
    let keeps_sign = x.range.low >= 0.0 || wholly_relative(x).is_finite();
    Enclosure {
        range: Range {
            norm: root_of_norm(x.range.norm),
            ..Range::between(x.range.least.sqrt(), x.range.high.max(0.0).sqrt())
        },
        // Near zero the slope has no bound, but two roots differ by at most the root of the difference.
        error: Deviation {
            relative: x.error.relative,
            floor: x.error.floor.sqrt(),
            peak: by_slope.peak.min(x.error.peak.sqrt()),
            norm: by_slope.norm.min(root_of_norm(x.error.norm)),
            sum: by_slope.sum,
        },
        ceiling: if keeps_sign { Enclosure::ceiling_after(&[x]) } else { 0.0 },
        ..x
    }
}

pub fn of_exponential(x: &[Enclosure], format: Format) -> Enclosure {
    let x = x[0];
    // Beyond this size a real argument gives an infinity or next to nothing, whatever its relative error.
    let limit = 2.0 * format.max.ln();
    let (least_ceiling, shift) = if x.is_complex {
        (f64::INFINITY, x.error.peak)
    } else {
        (limit, x.error.peak.min(times(x.error.relative, limit) + x.error.floor))
    };
    if x.ceiling < least_ceiling {
        return x.unknown();
    }
    let high = x.range.high.exp().max(f64::MIN_POSITIVE);
    let least = x.range.low.exp();
    let floor = if x.is_exact() { 0.0 } else { format.tiny };
    Enclosure {
        range: Range { least, ..Range::between(least, high) },
        error: Deviation { relative: shift.exp_m1(), floor, ..x.error.with_slope(high) },
        // The parts of a complex result share a factor, which overflows before they do.
        ceiling: if x.is_complex && high > format.max / 4.0 { 0.0 } else { f64::INFINITY },
        ..x
    }
}

/// For a logarithm to a base of 2 or more.
pub fn of_logarithm(x: &[Enclosure], _: Format) -> Enclosure {
    let x = x[0];
    let relative = wholly_relative(x);
    if x.is_complex || relative.is_infinite() {
        return x.unknown();
    }
    let by_slope = x.error.with_slope(LOG2_E / x.range.least);
    let peak = by_slope.peak.min(LOG2_E * relative / (1.0 - MAX_RELATIVE));
    Enclosure {
        range: Range::between(x.range.least.log2().min(0.0), x.range.peak().log2().max(0.0)),
        error: Deviation { peak, ..by_slope },
        ceiling: Enclosure::ceiling_after(&[x]),
        ..x
    }
}

/// For a real function whose values lie in `range`, and whose derivative is at most `slope` in size.
fn smooth(x: Enclosure, range: Range, slope: f64) -> Enclosure {
    if x.is_complex || !x.is_intact() {
        return x.unknown();
    }
    Enclosure { range, error: x.error.with_slope(slope), ..x }
}

/// For a function that is zero at zero, rises, and flattens towards both sides, up to `limit`. It keeps
/// signs, and makes no value and no relative error larger.
fn flattening(x: Enclosure, limit: f64) -> Enclosure {
    let Range { low, high, norm, .. } = x.range.with_zeros();
    let range = Range { norm, ..Range::between(low.max(-limit), high.min(limit)) };
    let mut result = smooth(x, range, 1.0);
    if result.is_intact() {
        result.error = x.error;
    }
    result
}

pub fn of_tanh(x: &[Enclosure], _: Format) -> Enclosure {
    flattening(x[0], 1.0)
}

pub fn of_arctan(x: &[Enclosure], _: Format) -> Enclosure {
    flattening(x[0], FRAC_PI_2)
}

pub fn of_arcsinh(x: &[Enclosure], _: Format) -> Enclosure {
    flattening(x[0], f64::INFINITY)
}

pub fn of_log1p(x: &[Enclosure], format: Format) -> Enclosure {
    let Range { low, high, .. } = x[0].range;
    if low >= 0.0 {
        flattening(x[0], high.ln_1p())
    } else if low > -1.0 {
        smooth(x[0], Range::between(low.ln_1p(), high.ln_1p()), 1.0 / (1.0 + low))
    } else {
        if_exact(x, format)
    }
}

/// For the sine and the cosine.
pub fn of_wave(x: &[Enclosure], _: Format) -> Enclosure {
    smooth(x[0], Range::between(-1.0, 1.0), 1.0)
}

/// For a function that, like its derivative, is at most the exponential of its argument's size.
pub fn under_exponential(x: &[Enclosure], _: Format) -> Enclosure {
    let peak = x[0].range.peak().exp();
    smooth(x[0], Range::between(-peak, peak), peak)
}

/// For a result whose every element is that of `a` or that of `b`, and is off by no more than one of them.
fn either(a: Enclosure, b: Enclosure) -> Enclosure {
    Enclosure {
        range: Range {
            low: a.range.low.min(b.range.low),
            high: a.range.high.max(b.range.high),
            least: a.range.least.min(b.range.least),
            norm: a.range.norm.hypot(b.range.norm),
        },
        error: Deviation {
            relative: a.error.relative.max(b.error.relative),
            floor: a.error.floor.max(b.error.floor),
            peak: a.error.peak.max(b.error.peak),
            norm: a.error.norm.hypot(b.error.norm),
            sum: a.error.sum + b.error.sum,
        },
        ceiling: a.ceiling.min(b.ceiling),
        is_complex: a.is_complex || b.is_complex,
        ..a
    }
}

pub fn of_maximum(x: &[Enclosure], _: Format) -> Enclosure {
    let [a, b] = [x[0], x[1]];
    if a.is_complex || b.is_complex || !a.is_intact() || !b.is_intact() {
        return a.unknown();
    }
    let mut result = either(a, b);
    result.range.low = a.range.low.max(b.range.low);
    result
}

pub fn of_minimum(x: &[Enclosure], format: Format) -> Enclosure {
    negated(of_maximum(&[negated(x[0]), negated(x[1])], format))
}

pub fn of_selection(x: &[Enclosure], _: Format) -> Enclosure {
    let condition = x[0];
    if !condition.is_exact() {
        x[1].unknown()
    } else if condition.range.least > 0.0 {
        Enclosure { is_complex: x[1].is_complex || x[2].is_complex, ..x[1] }
    } else {
        either(x[1], x[2])
    }
}

pub fn of_hypot(x: &[Enclosure], format: Format) -> Enclosure {
    if !x[0].is_intact() || !x[1].is_intact() {
        return x[0].unknown();
    }
    // It lies between the greater of the two sizes and their sum, and moves by no more than that sum does.
    let [a, b] = [0, 1].map(|at| of_absolute(&x[at..], format));
    let mut result = of_sum(&[a, b], format);
    result.range.low = a.range.low.max(b.range.low);
    result
}
