//! The exponential without branches or calls, so that its loops vectorise.
//!
//! With n the integer nearest x / ln 2 and r = x − n ln 2, eˣ = 2ⁿ eʳ, and eʳ is its Taylor series.
//! The power of two is applied in two halves, so that results overflow and underflow gradually.

/// Declares `$name` for `$float`. Beyond ±`$limit` the result is infinite or zero, and the series has
/// `$terms` terms.
macro_rules! exp {
    ($name:ident, $float:ident, $bits:ty, $limit:expr, $terms:expr, $ln2_high:expr, $ln2_low:expr) => {
        #[inline(always)]
        pub fn $name(x: $float) -> $float {
            const FRACTION_BITS: u32 = $float::MANTISSA_DIGITS - 1;
            // Adding this rounds to an integer and leaves it in the low bits.
            const ROUNDER: $float = (3u64 << (FRACTION_BITS - 1)) as $float;
            const INVERSE_FACTORIALS: [$float; $terms] = {
                let mut table = [1.0; $terms];
                let mut factorial = 1.0f64;
                let mut i = 1;
                while i < $terms {
                    factorial *= i as f64;
                    table[i] = (1.0 / factorial) as $float;
                    i += 1;
                }
                table
            };
            #[inline(always)]
            fn two_to(n: $float) -> $float {
                let biased = (n + ROUNDER).to_bits().wrapping_add($float::MAX_EXP as $bits - 1);
                $float::from_bits(biased << FRACTION_BITS)
            }

            let x = x.clamp(-$limit, $limit);
            let n = (x * std::$float::consts::LOG2_E + ROUNDER) - ROUNDER;
            let r = (x - n * $ln2_high) - n * $ln2_low;
            let mut tail = INVERSE_FACTORIALS[$terms - 1];
            for i in (2..$terms - 1).rev() {
                tail = tail * r + INVERSE_FACTORIALS[i];
            }
            let half = (n * 0.5 + ROUNDER) - ROUNDER;
            (1.0 + (r + r * r * tail)) * two_to(half) * two_to(n - half)
        }
    };
}

// The high part of ln 2 has few bits, so that its product with n is exact.
exp!(exp32, f32, u32, 110.0, 8, 0.693_359_4, -2.121_944_4e-4);
exp!(exp64, f64, u64, 760.0, 14, 0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn within_two_roundings_over_the_whole_range() {
        for i in -80_000..80_000 {
            let x = f64::from(i) / 100.0 + 1e-3;
            let found = exp64(x);
            let exact = x.exp();
            assert!(found.to_bits().abs_diff(exact.to_bits()) <= 2, "{x}: {found} for {exact}");
            let x = x as f32 / 7.0;
            assert!(exp32(x).to_bits().abs_diff(x.exp().to_bits()) <= 2, "{x}");
        }
        assert_eq!(
            [exp64(0.0), exp64(f64::INFINITY), exp64(-f64::INFINITY)],
            [1.0, f64::INFINITY, 0.0]
        );
        assert!(exp64(f64::NAN).is_nan() && exp32(f32::NAN).is_nan());
    }
}
