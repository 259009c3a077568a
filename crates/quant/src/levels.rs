//! The values that a format's codes stand for, and rounding to them.

use std::sync::OnceLock;

use crate::Format;

/// Adding this to a small `f32` leaves the nearest integer, ties to even, in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// From "QLoRA: Efficient Finetuning of Quantized LLMs" (Dettmers et al., 2023), appendix E.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// 2^(i/8), written out so that no system's `exp2` can change a stored value.
const EIGHTHS: [f32; 9] = [
    1.0,
    1.090_507_7,
    1.189_207_1,
    1.296_839_6,
    std::f32::consts::SQRT_2,
    1.542_210_8,
    1.681_792_9,
    1.834_008_1,
    2.0,
];

/// Rounds numbers that are divided by their scale.
pub trait Rounder: Copy {
    /// The same with another zero point, if it has one.
    #[inline(always)]
    fn with_zero_point(self, _zero_point: i32) -> Self {
        self
    }

    /// The code of the nearest level, and that level.
    fn nearest(self, value: f32) -> (u16, f32);

    /// One of the two levels around `value`, the upper one if `draw`, which is in 0..1, is under
    /// its share.
    fn drawn(self, value: f32, draw: f32) -> (u16, f32);
}

/// Integers from `min` to `max`, less a zero point.
#[derive(Clone, Copy)]
pub struct Uniform {
    pub min: i32,
    pub max: i32,
    pub zero_point: i32,
}

impl Rounder for Uniform {
    #[inline(always)]
    fn with_zero_point(self, zero_point: i32) -> Self {
        Self { zero_point, ..self }
    }

    #[inline(always)]
    fn nearest(self, value: f32) -> (u16, f32) {
        let least = (self.min - self.zero_point) as f32;
        let most = (self.max - self.zero_point) as f32;
        let value = if value > least { value } else { least };
        let shifted = ROUNDER + if value < most { value } else { most };
        (shifted.to_bits().wrapping_add_signed(self.zero_point) as u16, shifted - ROUNDER)
    }

    #[inline(always)]
    fn drawn(self, value: f32, draw: f32) -> (u16, f32) {
        let below = value.floor();
        self.nearest(below + f32::from(draw < value - below))
    }
}

/// The levels of a format that has a table of them.
pub struct Codebook {
    /// By code. NaN for a code that is not used.
    pub values: [f32; 256],
    /// The largest.
    pub top: f32,
    /// The codes of the distinct levels, in rising order.
    rising: Vec<u8>,
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// The bits of the fraction, the exponent's bias and the largest value of a small float.
const fn float_shape(format: Format) -> (u32, i32, f32) {
    match format {
        Format::Fp8E4M3 => (3, 7, 448.0),
        Format::Fp8E5M2 => (2, 15, 57_344.0),
        _ => (1, 1, 6.0),
    }
}

/// What `code` stands for.
fn level(format: Format, code: usize) -> f32 {
    let sign = 1 << (format.bits() - 1);
    let size = code % sign;
    let steps = if format == Format::Log8 { 8 } else { 1 };
    let size = match format {
        Format::Binary => return [-1.0, 1.0][code],
        Format::Nf4 => return NF4[code],
        Format::Log8 | Format::Log4 if size == 0 => 0.0,
        Format::Log8 | Format::Log4 => {
            let below_top = size as i32 + 1 - sign as i32;
            power_of_two(below_top.div_euclid(steps))
                * EIGHTHS[below_top.rem_euclid(steps) as usize]
        }
        _ => {
            let (digits, bias, top) = float_shape(format);
            let exponent = (size >> digits) as i32;
            let fraction = size % (1 << digits);
            let whole = (fraction + (usize::from(exponent > 0) << digits)) as f32;
            Some(whole * power_of_two(exponent.max(1) - bias - digits as i32))
                .filter(|&size| size <= top)
                .unwrap_or(f32::NAN)
        }
    };
    if code >= sign { -size } else { size }
}

impl Codebook {
    /// The table of `format`, which must be neither of integers nor rotated.
    pub fn of(format: Format) -> &'static Self {
        static BOOKS: [OnceLock<Codebook>; 16] = [const { OnceLock::new() }; 16];
        BOOKS[format as usize].get_or_init(|| {
            let values: [f32; 256] = std::array::from_fn(|code| {
                if code >> format.bits() == 0 { level(format, code) } else { f32::NAN }
            });
            let mut rising: Vec<u8> =
                (0..=255).filter(|&code| !values[usize::from(code)].is_nan()).collect();
            rising.sort_by(|&a, &b| {
                (values[usize::from(a)] + 0.0).total_cmp(&(values[usize::from(b)] + 0.0))
            });
            rising.dedup_by_key(|code| values[usize::from(*code)]);
            Self { top: values.iter().copied().fold(0.0, f32::max), values, rising }
        })
    }
}

/// Rounds to a codebook, with a function that finds the nearest code without a search.
#[derive(Clone, Copy)]
pub struct Tabled<F>(pub &'static Codebook, pub F);

impl<F: Fn(f32) -> u32 + Copy> Rounder for Tabled<F> {
    #[inline(always)]
    fn nearest(self, value: f32) -> (u16, f32) {
        let code = self.1(value) as u8;
        (code.into(), self.0.values[usize::from(code)])
    }

    fn drawn(self, value: f32, draw: f32) -> (u16, f32) {
        let Codebook { values, rising, .. } = self.0;
        let above = rising
            .partition_point(|&code| values[usize::from(code)] <= value)
            .clamp(1, rising.len() - 1);
        let [low, high] =
            [above - 1, above].map(|at| (u16::from(rising[at]), values[usize::from(rising[at])]));
        if draw * (high.1 - low.1) < value - low.1 { high } else { low }
    }
}

#[inline(always)]
pub fn nf4_code(value: f32) -> u32 {
    (0..15).map(|i| u32::from(value > 0.5 * (NF4[i] + NF4[i + 1]))).sum()
}

/// Rounds to nearest even, and saturates.
#[inline(always)]
pub fn float_code(format: Format, value: f32) -> u32 {
    let (digits, bias, top) = float_shape(format);
    let size = if value.abs() < top { value.abs() } else { top };
    let least = (128 - bias) as u32;
    let exponent = (size.to_bits() >> 23).max(least);
    // Adding a float whose last bit is this format's leaves the digits in the low bits.
    let rounder = (exponent + 23 - digits) << 23;
    let steps = (size + f32::from_bits(rounder)).to_bits() - rounder;
    (((exponent - least) << digits) + steps) | (value.to_bits() >> 31) << (format.bits() - 1)
}

/// For `STEPS` sizes to an octave, and codes of `BITS`.
#[inline(always)]
pub fn log_code<const STEPS: usize, const BITS: u32>(value: f32) -> u32 {
    let size = value.abs().to_bits();
    let top = (1 << (BITS - 1)) - 1;
    let fraction = f32::from_bits(size & 0x7f_ffff | 127 << 23);
    let middle = |i: usize| 0.5 * (EIGHTHS[i * 8 / STEPS] + EIGHTHS[(i + 1) * 8 / STEPS]);
    let steps: i32 = (0..STEPS).map(|i| i32::from(fraction > middle(i))).sum();
    let code = top + ((size >> 23) as i32 - 127) * STEPS as i32 + steps;
    // Under half of the least size, zero is nearer.
    let least = (1 - top).div_euclid(STEPS as i32);
    let least = power_of_two(least) * EIGHTHS[(1 - top).rem_euclid(STEPS as i32) as usize];
    if value.abs() > 0.5 * least {
        code.clamp(1, top) as u32 | (value.to_bits() >> 31) << (BITS - 1)
    } else {
        0
    }
}

/// Evaluates `$body` with `$rounder` rounding to `$format`, or to `$uniform` if that is of integers.
macro_rules! with_rounder {
    ($format:expr, $uniform:expr, $rounder:ident => $body:expr) => {{
        use $crate::Format::*;
        use $crate::levels::*;
        with_rounder!(@ $format, $uniform, $rounder, $body,
            Binary: |x: f32| u32::from(x >= 0.0), Nf4: nf4_code, Log8: log_code::<8, 8>, Log4: log_code::<1, 4>,
            Fp8E4M3: |x| float_code(Fp8E4M3, x), Fp8E5M2: |x| float_code(Fp8E5M2, x), MxFp4: |x| float_code(MxFp4, x))
    }};
    (@ $format:expr, $uniform:expr, $rounder:ident, $body:expr, $($variant:ident: $code:expr),*) => {
        match $format {
            $($variant => {
                let $rounder = Tabled(Codebook::of($variant), $code);
                $body
            })*
            _ => {
                let $rounder: Uniform = $uniform;
                $body
            }
        }
    };
}
pub(crate) use with_rounder;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_way_finds_the_nearest_level() {
        use Format::*;
        for format in [Binary, Nf4, Fp8E4M3, Fp8E5M2, MxFp4, Log8, Log4] {
            let book = Codebook::of(format);
            for step in -4000..4000 {
                let value =
                    (0.5 + step as f32).signum() * 1.3 * book.top * 0.993f32.powi(i32::abs(step));
                let level = with_rounder!(format, Uniform { min: 0, max: 0, zero_point: 0 }, rounder => rounder.nearest(value).1);
                let least = book
                    .values
                    .iter()
                    .map(|level| (level - value).abs())
                    .fold(f32::INFINITY, f32::min);
                assert!((level - value).abs() <= least * 1.0001, "{format}: {level} for {value}");
            }
        }
    }
}
