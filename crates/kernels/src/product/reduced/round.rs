//! Scales one row of A, or one column of B, and rounds it into words.

use std::ops::Mul;

use einstream_tensor::{DType, Precision};

use crate::address::Address;
use crate::isa::{Routine, WordFormat};

/// Adding this to a small `f32` leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Two vectors of 16-bit integers with this norm, and a little more from rounding, have a product
/// that fits 32 bits.
const MAX_NORM: f64 = 46_000.0;

/// The largest value of each type, which the largest value of a lane is scaled to.
const INT4_MAX: f64 = 7.0;
const INT8_MAX: f64 = 127.0;
const INT16_MAX: f64 = 32_767.0;
const FP8_MAX: f64 = 448.0;

/// Values below 2 times two to this power fit half precision, whose largest is 65504.
const F16_GAIN_EXPONENT: i32 = 14;

/// The gain for `f32` and bfloat16. More would keep smaller products from underflowing, and bring
/// their sums nearer to overflow.
const WIDE_GAIN_EXPONENT: i32 = 24;

/// What came of a lane.
#[derive(Clone, Copy, Default)]
pub struct Rounded {
    /// NaN if an element is not finite.
    pub scale: f64,
    /// The sum of its integers, before the offset.
    pub sum: i32,
}

/// One lane to round.
pub struct Lane {
    /// `depth` neighbours of type `dtype`, which is `F32` or `F64`, and aligned.
    pub from: Address,
    pub depth: usize,
    pub dtype: DType,
    /// Room for the words, aligned. The last is filled up with what stands for zero.
    pub to: Address,
    pub format: WordFormat,
    pub precision: Precision,
    /// The step of the grid that the values lie on already, if they do.
    pub scale: Option<f64>,
    /// Added to integers in quads.
    pub offset: i32,
    /// Where the scale and the sum are written.
    pub outcome: *mut Rounded,
}

/// `f32` or `f64`.
trait Real: Copy + Mul<Output = Self> {
    fn new(value: f64) -> Self;
    fn to_f32(self) -> f32;
    /// The largest absolute value; NaN if there is one.
    fn largest(values: &[Self]) -> f64;
}

macro_rules! real {
    ($type:ty, $bits:ty) => {
        impl Real for $type {
            #[inline(always)]
            fn new(value: f64) -> Self {
                value as _
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as _
            }

            /// Floats order as their bits do, and integers vectorise.
            #[inline(always)]
            fn largest(values: &[Self]) -> f64 {
                let bits = values.iter().fold(0, |most, x| (x.abs().to_bits() as $bits).max(most));
                Self::from_bits(bits as _).into()
            }
        }
    };
}

real!(f32, i32);
real!(f64, i64);

/// Rounds a [`Lane`].
pub struct Round;

impl Routine for Round {
    type Arguments = Lane;

    #[inline(always)]
    unsafe fn run(lane: &Lane) {
        // SAFETY: the caller vouches for what `Lane` asks.
        unsafe {
            let len = lane.depth.div_ceil(lane.format.indices_per_word());
            let words = std::slice::from_raw_parts_mut(lane.to.0.cast::<u32>(), len);
            let from = lane.from.0;
            *lane.outcome = match lane.dtype {
                DType::F32 => {
                    round::<f32>(std::slice::from_raw_parts(from.cast(), lane.depth), words, lane)
                }
                _ => round::<f64>(std::slice::from_raw_parts(from.cast(), lane.depth), words, lane),
            };
        }
    }
}

/// Two to the power `exponent`, which is that of a normal number.
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The exponent of a finite number; that of the least normal one if it is smaller.
pub fn exponent(value: f64) -> i32 {
    (value.abs().to_bits() >> 52).max(1) as i32 - 1023
}

/// Scales `values` so that they use the whole range of the lane's precision, and rounds them into
/// `words`. Each value is first brought below 2, by a power of two.
#[inline(always)]
fn round<T: Real>(values: &[T], words: &mut [u32], lane: &Lane) -> Rounded {
    let reference = lane.scale.unwrap_or_else(|| T::largest(values));
    if reference == 0.0 || !reference.is_finite() {
        let zero =
            if lane.format == WordFormat::Int8Quads { [lane.offset as u8; 4] } else { [0; 4] };
        words.fill(u32::from_ne_bytes(zero));
        return Rounded { scale: reference * 0.0, sum: 0 };
    }
    // Two factors, since one might not be a number of type `T`.
    let exponent = exponent(reference);
    let first = power_of_two(-exponent / 2);
    let second = power_of_two(exponent / 2 - exponent);
    let first_factor = T::new(first);
    let mantissa = reference * first * second;
    // What the values are multiplied by, once they are at most 2.
    let gain = match lane.precision {
        _ if lane.scale.is_some() => 1.0 / mantissa,
        Precision::Int8 => INT8_MAX / mantissa,
        Precision::Int4 => INT4_MAX / mantissa,
        Precision::Int16 => {
            let second = T::new(second);
            (INT16_MAX / mantissa)
                .min(MAX_NORM / norm(values, |x| (x * first_factor * second).to_f32()))
        }
        Precision::Fp8 => FP8_MAX / mantissa,
        Precision::F16 => power_of_two(F16_GAIN_EXPONENT),
        _ => power_of_two(WIDE_GAIN_EXPONENT),
    };
    let second_factor = T::new(second * gain);
    let scaled = |x: T| (x * first_factor * second_factor).to_f32();
    let integer = |x: T| (scaled(x) + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let mut sum = 0i32;
    match (lane.format, lane.precision) {
        (WordFormat::Int8Quads, _) => {
            let offset = lane.offset;
            fill(values, bytemuck::cast_slice_mut(words), offset as u8, |x| {
                sum = sum.wrapping_add(integer(x));
                integer(x).wrapping_add(offset) as u8
            });
        }
        (WordFormat::Int16Pairs, _) => {
            fill(values, bytemuck::cast_slice_mut(words), 0, |x| integer(x) as i16)
        }
        (WordFormat::Bf16Pairs, _) => fill(values, bytemuck::cast_slice_mut(words), 0, |x| {
            (shorten::<8, -100>(scaled(x)).to_bits() >> 16) as u16
        }),
        (WordFormat::F32, Precision::BF16) => {
            fill(values, words, 0, |x| shorten::<8, -100>(scaled(x)).to_bits())
        }
        (WordFormat::F32, Precision::F16) => {
            fill(values, words, 0, |x| shorten::<11, -14>(scaled(x)).to_bits())
        }
        (WordFormat::F32, Precision::Fp8) => {
            fill(values, words, 0, |x| shorten::<4, -6>(scaled(x)).to_bits())
        }
        (WordFormat::F32, _) => fill(values, words, 0, |x| scaled(x).to_bits()),
    }
    Rounded { scale: lane.scale.unwrap_or(power_of_two(exponent) / gain), sum }
}

/// Sets `codes` to the `code` of each of `values`, and fills them up with `zero`.
#[inline(always)]
fn fill<T: Copy, W: Copy>(values: &[T], codes: &mut [W], zero: W, mut code: impl FnMut(T) -> W) {
    let (codes, rest) = codes.split_at_mut(values.len());
    for (to, &value) in codes.iter_mut().zip(values) {
        *to = code(value);
    }
    rest.fill(zero);
}

/// Rounds to a float of `DIGITS` bits whose least normal exponent is `MIN_EXPONENT`.
#[inline(always)]
fn shorten<const DIGITS: u32, const MIN_EXPONENT: i32>(value: f32) -> f32 {
    let exponent = (value.to_bits() >> 23 & 0xff).max((127 + MIN_EXPONENT) as u32);
    // One and a half times a power of two so large that adding it leaves only `DIGITS` bits.
    let rounder = f32::from_bits((exponent + 24 - DIGITS) << 23 | 1 << 22);
    (value + rounder) - rounder
}

/// The norm of `values` as `scaled` gives them.
#[inline(always)]
fn norm<T: Copy>(values: &[T], scaled: impl Fn(T) -> f32) -> f64 {
    // Independent sums, so that the loop vectorises.
    let mut sums = [0.0f32; 32];
    let (runs, rest) = values.as_chunks::<32>();
    for run in runs {
        for (sum, &x) in sums.iter_mut().zip(run) {
            *sum += scaled(x) * scaled(x);
        }
    }
    let rest = rest.iter().map(|&x| scaled(x) * scaled(x));
    f64::from(sums.into_iter().chain(rest).sum::<f32>()).sqrt()
}
