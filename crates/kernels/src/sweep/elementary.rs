//! Logarithms and trigonometry without branches or calls, so that their loops vectorise.
//!
//! Each reduces its argument to a short interval, and sums a Taylor series there. All work in `f64`, and are
//! within a few roundings of the exact value. With `IS_SINGLE` a series ends as soon as `f32` allows.

use std::f64::consts::{
    FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, LOG10_E, PI, SQRT_2,
};

use super::exp::exp64;

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// Adding this rounds to an integer, and leaves that in the low bits.
const ROUNDER: f64 = (3u64 << (FRACTION_BITS - 1)) as f64;

/// ln 2 and log₁₀ 2 in two parts. The first has few bits, so that its product with an exponent is exact.
const LN_2_PARTS: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
const LOG10_2_PARTS: [f64; 2] = [0.301_029_995_663_611_77, 3.694_239_077_158_931e-13];

/// π/2 in four parts, of which the first three have 33 bits.
const HALF_PI_PARTS: [f64; 4] = [
    1.570_796_326_734_125_6,
    6.077_100_506_303_966e-11,
    2.022_266_248_711_166_5e-21,
    8.478_427_660_368_9e-32,
];

/// Up to here the number of quarter turns has at most 20 bits, so that its products with those are exact.
pub const MAX_ANGLE: f64 = 1e6;

/// Beyond this, 1 is lost beside a number's square.
const HUGE: f64 = 1e9;

/// 1/0!, 1/1!, 1/2!, …
const INVERSE_FACTORIALS: [f64; 20] = {
    let mut table = [1.0; 20];
    let mut factorial = 1.0;
    let mut i = 1;
    while i < table.len() {
        factorial *= i as f64;
        table[i] = 1.0 / factorial;
        i += 1;
    }
    table
};

/// The sum of the first `terms` of `coefficient(i) * xⁱ`.
#[inline(always)]
fn series(x: f64, terms: usize, coefficient: impl Fn(usize) -> f64) -> f64 {
    let mut sum = coefficient(terms - 1);
    for i in (0..terms - 1).rev() {
        sum = sum * x + coefficient(i);
    }
    sum
}

/// 1/3 + x/5 + x²/7 + …, which both `atan` and `atanh` are made of.
#[inline(always)]
fn odd_series(x: f64, terms: usize) -> f64 {
    series(x, terms, |i| 1.0 / (2 * i + 3) as f64)
}

/// For a positive x = 2ⁿ m, with m between √½ and √2: n, and ln m.
#[inline(always)]
fn split_logarithm<const IS_SINGLE: bool>(x: f64) -> (f64, f64) {
    const SUBNORMAL_SHIFT: u32 = 54;
    let is_subnormal = !IS_SINGLE && x < f64::MIN_POSITIVE;
    let normal = if is_subnormal { x * (1u64 << SUBNORMAL_SHIFT) as f64 } else { x };
    // From √2 on, this carries into the exponent.
    let bits = normal.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let biased = f64::from_bits(ROUNDER.to_bits() + (bits >> FRACTION_BITS)) - ROUNDER;
    let bias = if is_subnormal { 1023.0 + f64::from(SUBNORMAL_SHIFT) } else { 1023.0 };
    let m = f64::from_bits((bits & ((1 << FRACTION_BITS) - 1)) + FRAC_1_SQRT_2.to_bits());
    // ln m = 2 atanh(s) = 2s + 2s³/3 + …, and 2s = f − s f.
    let f = m - 1.0;
    let s = f / (m + 1.0);
    let tail = 2.0 * s * s * odd_series(s * s, if IS_SINGLE { 4 } else { 10 });
    (biased - bias, f - s * (f - tail))
}

/// `value` if `x` is positive and finite, and else what any logarithm of `x` is.
#[inline(always)]
fn within_domain(x: f64, value: f64) -> f64 {
    let at_edge = if x == 0.0 { f64::NEG_INFINITY } else { x };
    let outside = if x < 0.0 { f64::NAN } else { at_edge };
    if (x > 0.0) & (x < f64::INFINITY) { value } else { outside }
}

#[inline(always)]
pub fn log<const IS_SINGLE: bool>(x: f64) -> f64 {
    let (n, rest) = split_logarithm::<IS_SINGLE>(x);
    within_domain(x, n * LN_2_PARTS[0] + (rest + n * LN_2_PARTS[1]))
}

#[inline(always)]
pub fn log2<const IS_SINGLE: bool>(x: f64) -> f64 {
    let (n, rest) = split_logarithm::<IS_SINGLE>(x);
    within_domain(x, n + rest * LOG2_E)
}

#[inline(always)]
pub fn log10<const IS_SINGLE: bool>(x: f64) -> f64 {
    let (n, rest) = split_logarithm::<IS_SINGLE>(x);
    within_domain(x, n * LOG10_2_PARTS[0] + (rest * LOG10_E + n * LOG10_2_PARTS[1]))
}

#[inline(always)]
pub fn log1p<const IS_SINGLE: bool>(x: f64) -> f64 {
    let sum = 1.0 + x;
    // What rounding took from the sum, times the derivative.
    let correction = (x - (sum - 1.0)) / sum;
    let value = log::<IS_SINGLE>(sum) + if correction.is_finite() { correction } else { 0.0 };
    value.copysign(x)
}

#[inline(always)]
pub fn expm1<const IS_SINGLE: bool>(x: f64) -> f64 {
    // With x = n ln 2 + r, this is 2ⁿ (eʳ − 1) + 2ⁿ − 1. Half of 2ⁿ is used, which never overflows.
    let clamped = x.clamp(-50.0, 709.9);
    let n = (clamped * LOG2_E + ROUNDER) - ROUNDER;
    let r = (clamped - n * LN_2_PARTS[0]) - n * LN_2_PARTS[1];
    let small =
        r + r * r * series(r, if IS_SINGLE { 8 } else { 12 }, |i| INVERSE_FACTORIALS[i + 2]);
    let half = f64::from_bits((n + ROUNDER).to_bits().wrapping_add(1022) << FRACTION_BITS);
    let value = if n == 0.0 { small } else { 2.0 * (half * small + (half - 0.5)) };
    value.copysign(x)
}

#[inline(always)]
pub fn tanh<const IS_SINGLE: bool>(x: f64) -> f64 {
    let grown = expm1::<IS_SINGLE>((2.0 * x.abs()).clamp(0.0, 50.0));
    (grown / (grown + 2.0)).copysign(x)
}

/// Goes by the root of eˣ, which is finite wherever the result is.
#[inline(always)]
pub fn sinh<const IS_SINGLE: bool>(x: f64) -> f64 {
    let less_one = expm1::<IS_SINGLE>(0.5 * x.abs());
    let root = less_one + 1.0;
    // sinh x = 2 sinh(x/2) cosh(x/2).
    let value = 0.5 * (less_one + less_one / root) * (root + 1.0 / root);
    if root == f64::INFINITY { root } else { value }.copysign(x)
}

#[inline(always)]
pub fn cosh(x: f64) -> f64 {
    let root = exp64(0.5 * x.abs());
    0.5 * root * root + 0.5 / (root * root)
}

#[inline(always)]
pub fn arcsinh<const IS_SINGLE: bool>(x: f64) -> f64 {
    let size = x.abs();
    let is_huge = size > HUGE;
    let excess = if is_huge { -1.0 } else { size * size / (1.0 + (1.0 + size * size).sqrt()) };
    (log1p::<IS_SINGLE>(size + excess) + if is_huge { LN_2 } else { 0.0 }).copysign(x)
}

#[inline(always)]
pub fn arccosh<const IS_SINGLE: bool>(x: f64) -> f64 {
    let above = x - 1.0;
    let is_huge = x > HUGE;
    let excess = if is_huge { 0.0 } else { (above * (above + 2.0)).sqrt() };
    let value = log1p::<IS_SINGLE>(above + excess) + if is_huge { LN_2 } else { 0.0 };
    if x >= 1.0 { value } else { f64::NAN }
}

#[inline(always)]
pub fn arctanh<const IS_SINGLE: bool>(x: f64) -> f64 {
    let size = x.abs();
    (0.5 * log1p::<IS_SINGLE>(2.0 * size / (1.0 - size))).copysign(x)
}

/// The sine and the cosine of an angle up to [`MAX_ANGLE`].
#[inline(always)]
pub fn sin_cos<const IS_SINGLE: bool>(x: f64) -> (f64, f64) {
    let rounded = x * FRAC_2_PI + ROUNDER;
    let quarters = rounded - ROUNDER;
    let mut r = x;
    for part in HALF_PI_PARTS {
        r -= quarters * part;
    }
    let terms = if IS_SINGLE { 5 } else { 8 };
    let z = -(r * r);
    let sin = (r + r * z * series(z, terms, |i| INVERSE_FACTORIALS[2 * i + 3])).copysign(r);
    let cos = 1.0 + z * series(z, terms, |i| INVERSE_FACTORIALS[2 * i + 2]);
    // A quarter turn takes (sin, cos) to (cos, −sin), and two change both signs.
    let (sin, cos) = if rounded.to_bits() & 1 == 1 { (cos, -sin) } else { (sin, cos) };
    let sign = (rounded.to_bits() & 2) << 62;
    (f64::from_bits(sin.to_bits() ^ sign), f64::from_bits(cos.to_bits() ^ sign))
}

/// The angle of the point (x, y). They must not both be zero, nor both huge.
#[inline(always)]
pub fn arctan2<const IS_SINGLE: bool>(y: f64, x: f64) -> f64 {
    let is_steep = y.abs() > x.abs();
    let (short, long) = if is_steep { (x.abs(), y.abs()) } else { (y.abs(), x.abs()) };
    // Over π/8, the angle is measured from the diagonal.
    let is_wide = short > (SQRT_2 - 1.0) * long;
    let t = if is_wide { short - long } else { short } / if is_wide { short + long } else { long };
    let z = -(t * t);
    let mut angle = t + t * z * odd_series(z, if IS_SINGLE { 10 } else { 20 });
    angle += if is_wide { FRAC_PI_4 } else { 0.0 };
    angle = if is_steep { FRAC_PI_2 - angle } else { angle };
    if x.is_sign_negative() { PI - angle } else { angle }.copysign(y)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Formula = fn(f64) -> f64;

    /// Each in double and in single precision, and the standard library's.
    const FUNCTIONS: [(&str, Formula, Formula, Formula); 14] = [
        ("log", log::<false>, log::<true>, f64::ln),
        ("log2", log2::<false>, log2::<true>, f64::log2),
        ("log10", log10::<false>, log10::<true>, f64::log10),
        ("log1p", log1p::<false>, log1p::<true>, f64::ln_1p),
        ("expm1", expm1::<false>, expm1::<true>, f64::exp_m1),
        ("tanh", tanh::<false>, tanh::<true>, f64::tanh),
        ("sinh", sinh::<false>, sinh::<true>, f64::sinh),
        ("cosh", cosh, cosh, f64::cosh),
        ("arcsinh", arcsinh::<false>, arcsinh::<true>, f64::asinh),
        ("arccosh", arccosh::<false>, arccosh::<true>, f64::acosh),
        ("arctanh", arctanh::<false>, arctanh::<true>, |x| x.abs().atanh().copysign(x)),
        ("arctan", |x| arctan2::<false>(x, 1.0), |x| arctan2::<true>(x, 1.0), f64::atan),
        ("sin", |x| sin_cos::<false>(x).0, |x| sin_cos::<true>(x).0, f64::sin),
        ("cos", |x| sin_cos::<false>(x).1, |x| sin_cos::<true>(x).1, f64::cos),
    ];

    #[test]
    fn within_a_few_roundings_over_the_whole_range() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let mut points = vec![0.0, 1.0, 5e-324, 709.5, 710.3, 711.0, f64::INFINITY, f64::NAN];
        points.extend((0..4000).map(|_| 10f64.powf(600.0 * rng.f64() - 300.0)));
        points.extend((0..4000).map(|_| 10f64.powf(8.0 * rng.f64() - 2.0)));
        points.extend((1..2000).map(|quarters| f64::from(quarters) * FRAC_PI_2));
        for (name, double, single, exact) in FUNCTIONS {
            for x in points.iter().flat_map(|&x| [x, -x]) {
                let is_periodic = matches!(name, "sin" | "cos");
                // The standard library's `acosh` loses digits near 1.
                if (is_periodic && x.abs() > MAX_ANGLE)
                    || (name == "arccosh" && (1.0..1.1).contains(&x))
                {
                    continue;
                }
                let found = double(x);
                let both_nan = found.is_nan() && exact(x).is_nan();
                let is_near = found.to_bits().abs_diff(exact(x).to_bits()) <= 5;
                assert!(both_nan || is_near, "{name}({x:e}) is {found:e}, not {:e}", exact(x));
                let x = f64::from(x as f32);
                let [found, expected] = [single(x) as f32, exact(x) as f32];
                let is_near = found.to_bits().abs_diff(expected.to_bits()) <= 1;
                assert!(is_near || (found.is_nan() && expected.is_nan()), "{name}({x:e}) in f32");
            }
        }
    }

    #[test]
    fn powers_of_the_base_have_whole_logarithms() {
        for power in -22..=22 {
            let ten: f64 = format!("1e{power}").parse().unwrap();
            assert_eq!(log10::<false>(ten), f64::from(power));
            assert_eq!(log2::<false>(2f64.powi(power)), f64::from(power));
        }
    }
}
