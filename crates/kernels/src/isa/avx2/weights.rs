//! Quantized weights in 256 bits.

use std::arch::asm;
use std::arch::x86_64::*;

use super::words::{AvxVnni, VnniQuads};
use super::{Avx2, F32x8, mask32};
use crate::address::Address;
use crate::isa::vector::x86_vector;
use crate::isa::{PREFETCH_BYTES, prefetch};
use crate::weights::{LevelRun, RoundedKernel, WeightKernels, Words};

pub const PLAIN: WeightKernels = WeightKernels {
    levels_to_floats,
    levels_times_row: Some(levels_times_row),
    levels_to_bytes,
    ..WeightKernels::new::<Avx2, F32x8, 2, F32x8>(|bits| if bits == 4 { &NIBBLES } else { &BYTES })
};

pub const WITH_VNNI: WeightKernels =
    WeightKernels { rounded: |bits| if bits == 4 { &VNNI_NIBBLES } else { &VNNI_BYTES }, ..PLAIN };

static NIBBLES: RoundedKernel = RoundedKernel::new::<Avx2, HalfSums, 4, 4, 2>();
static BYTES: RoundedKernel = RoundedKernel::new::<Avx2, BoundedQuads, 8, 4, 2>();
static VNNI_NIBBLES: RoundedKernel = RoundedKernel::new::<AvxVnni, VnniQuads, 4, 4, 2>();
static VNNI_BYTES: RoundedKernel = RoundedKernel::new::<AvxVnni, VnniQuads, 8, 4, 2>();

/// AVX2's product of bytes, which codes of 4 bits cannot saturate. In one piece and in order, or the compiler
/// would regroup the work and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn add_half_sums(a: __m256i, b: __m256i, mut sum: __m256i) -> __m256i {
    // SAFETY: two instructions of AVX2 on registers.
    unsafe {
        asm!("vpmaddubsw {pairs}, {b}, {a}", "vpaddw {sum}, {sum}, {pairs}",
            a = in(ymm_reg) a, b = in(ymm_reg) b, sum = inout(ymm_reg) sum, pairs = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

x86_vector!(HalfSums(__m256i): [i32; 8], _mm256_setzero_si256, _mm256_loadu_si256,
    _mm256_storeu_si256, __m256i = mask32, _mm256_maskload_epi32, _mm256_maskstore_epi32;
    _mm256_set1_epi32, _mm256_add_epi16, add_half_sums);

/// The same product on whole bytes, whose pairs are widened at once.
#[inline]
#[target_feature(enable = "avx2")]
fn add_bounded_quads(a: __m256i, b: __m256i, mut sum: __m256i) -> __m256i {
    // SAFETY: three instructions of AVX2 on registers.
    unsafe {
        asm!("vpmaddubsw {pairs}, {b}, {a}", "vpmaddwd {pairs}, {pairs}, {ones}", "vpaddd {sum}, {sum}, {pairs}",
            a = in(ymm_reg) a, b = in(ymm_reg) b, ones = in(ymm_reg) _mm256_set1_epi16(1),
            sum = inout(ymm_reg) sum, pairs = out(ymm_reg) _, options(nomem, nostack, preserves_flags));
    }
    sum
}

x86_vector!(BoundedQuads(__m256i): [i32; 8], _mm256_setzero_si256, _mm256_loadu_si256,
    _mm256_storeu_si256, __m256i = mask32, _mm256_maskload_epi32, _mm256_maskstore_epi32;
    _mm256_set1_epi32, _mm256_add_epi32, add_bounded_quads);

macro_rules! words {
    ($($name:ident: $rows:literal rows, half sums $has_half_sums:literal, saturates $saturates:literal;)*) => {$(
        #[allow(unsafe_op_in_unsafe_fn, reason = "each method is intrinsics on registers")]
        impl Words for $name {
            type Floats = F32x8;
            const PRODUCTS: usize = 4;
            const MAX_ROWS: usize = $rows;
            const SATURATES: bool = $saturates;
            const HAS_HALF_SUMS: bool = $has_half_sums;

            #[inline(always)]
            unsafe fn field(self, shift: u32, mask: u32) -> Self {
                let shifted = _mm256_srl_epi16(self.0, _mm_cvtsi32_si128(shift as i32));
                Self(_mm256_and_si256(shifted, _mm256_set1_epi32(mask as i32)))
            }

            #[inline(always)]
            unsafe fn to_floats(self) -> F32x8 {
                let joined = _mm256_madd_epi16(self.0, _mm256_set1_epi16(1));
                F32x8(_mm256_cvtepi32_ps(if $has_half_sums { joined } else { self.0 }))
            }
        }
    )*};
}

words! {
    HalfSums: 5 rows, half sums true, saturates false;
    BoundedQuads: 5 rows, half sums false, saturates true;
    VnniQuads: 6 rows, half sums false, saturates false;
}

/// Looks up 32 codes in `PLANES` planes of a table, from number `first` on.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up<const PLANES: usize>(
    pages: &[[[u8; 16]; 5]],
    first: usize,
    codes: __m256i,
) -> [__m256i; PLANES] {
    let mut planes = [_mm256_setzero_si256(); PLANES];
    let mut indices = _mm256_and_si256(codes, _mm256_set1_epi8(0x7f));
    for page in pages {
        for (plane, table) in planes.iter_mut().zip(&page[first..]) {
            let table = _mm256_broadcastsi128_si256(bytemuck::cast(*table));
            *plane = _mm256_xor_si256(*plane, _mm256_shuffle_epi8(table, indices));
        }
        // The shuffle gives zero for an index that has become negative.
        indices = _mm256_sub_epi8(indices, _mm256_set1_epi8(16));
    }
    planes
}

/// Evaluates a loop with the pages of a table. Codes of up to 5 bits get copies that know how many there are.
macro_rules! with_pages {
    ($table:expr, $pages:ident => $body:expr) => {
        match $table.page_count {
            1 => {
                let $pages = &[$table.pages[0]];
                $body
            }
            2 => {
                let $pages = &[$table.pages[0], $table.pages[1]];
                $body
            }
            count => {
                let $pages = &$table.pages[..count];
                $body
            }
        }
    };
}

/// The levels of half a step: eight lines at each of four positions. Each float is put together from four
/// bytes that are looked up, which is quicker than a gather.
///
/// # Safety
/// The processor must have AVX2, and 32 bytes at `codes` be readable.
#[inline(always)]
unsafe fn levels_at(pages: &[[[u8; 16]; 5]], codes: Address) -> [__m256; 4] {
    // SAFETY: passed on to the caller.
    unsafe {
        // Takes four lines of four positions to four positions of four lines.
        let by_position = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        let codes = _mm256_loadu_si256(codes.0.cast());
        let codes = _mm256_shuffle_epi8(codes, _mm256_broadcastsi128_si256(by_position));
        let [first, second, third, last] = look_up::<4>(pages, 0, codes);
        let last = _mm256_or_si256(last, _mm256_and_si256(codes, _mm256_set1_epi8(i8::MIN)));
        let lows = [_mm256_unpacklo_epi8(first, second), _mm256_unpackhi_epi8(first, second)];
        let highs = [_mm256_unpacklo_epi8(third, last), _mm256_unpackhi_epi8(third, last)];
        bytemuck::cast([
            _mm256_unpacklo_epi16(lows[0], highs[0]),
            _mm256_unpackhi_epi16(lows[0], highs[0]),
            _mm256_unpacklo_epi16(lows[1], highs[1]),
            _mm256_unpackhi_epi16(lows[1], highs[1]),
        ])
    }
}

#[target_feature(enable = "avx2")]
pub unsafe fn levels_to_floats(&LevelRun { table, codes, steps, scales, to }: &LevelRun<'_>) {
    // SAFETY: passed on to the caller.
    unsafe {
        let scales = [_mm256_loadu_ps(scales.0.cast()), _mm256_loadu_ps(scales.add(32).0.cast())];
        with_pages!(table, pages => for step in 0..steps {
            prefetch(codes.add(64 * step + PREFETCH_BYTES / 2));
            for (half, scales) in scales.into_iter().enumerate() {
                let levels = levels_at(pages, codes.add(64 * step + 32 * half));
                for (position, levels) in levels.into_iter().enumerate() {
                    let to = to.add(64 * (4 * step + position) + 32 * half).0.cast();
                    _mm256_storeu_ps(to, _mm256_mul_ps(levels, scales));
                }
            }
        });
    }
}

#[target_feature(enable = "avx2,fma")]
pub unsafe fn levels_times_row(
    &LevelRun { table, codes, steps, scales, to }: &LevelRun<'_>,
    row: Address,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        // One half at a time, which leaves the registers to the tables.
        for half in [0, 32] {
            let mut sums = [_mm256_setzero_ps(); 4];
            with_pages!(table, pages => for step in 0..steps {
                prefetch(codes.add(64 * step + PREFETCH_BYTES));
                let levels = levels_at(pages, codes.add(64 * step + half));
                for position in 0..4 {
                    let value = _mm256_set1_ps(row.0.cast::<f32>().add(4 * step + position).read());
                    sums[position] = _mm256_fmadd_ps(value, levels[position], sums[position]);
                }
            });
            let sum =
                _mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]));
            let total = to.add(half).0.cast();
            let scales = _mm256_loadu_ps(scales.add(half).0.cast());
            _mm256_storeu_ps(total, _mm256_fmadd_ps(sum, scales, _mm256_loadu_ps(total)));
        }
    }
}

#[target_feature(enable = "avx2")]
pub unsafe fn levels_to_bytes(&LevelRun { table, codes, steps, to, .. }: &LevelRun<'_>) {
    // SAFETY: passed on to the caller.
    unsafe {
        with_pages!(table, pages => for step in 0..steps {
            prefetch(codes.add(64 * step + PREFETCH_BYTES / 2));
            for at in [64 * step, 64 * step + 32] {
                let codes = _mm256_loadu_si256(codes.add(at).0.cast());
                let [sizes] = look_up::<1>(pages, 4, codes);
                // The instruction would take the code zero to mean the level zero.
                let levels = _mm256_sign_epi8(sizes, _mm256_or_si256(codes, _mm256_set1_epi8(1)));
                let unsigned = _mm256_xor_si256(levels, _mm256_set1_epi8(i8::MIN));
                _mm256_storeu_si256(to.add(at).0.cast(), unsigned);
            }
        });
    }
}
