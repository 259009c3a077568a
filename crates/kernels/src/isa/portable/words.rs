//! Words in plain Rust. These define what the other instruction sets must compute.

use super::{Array, Portable};
use crate::address::Address;
use crate::isa::{MultiplyAdd, WordFormat};
use crate::product::MicroKernel;
use crate::weights::{RoundedKernel, WeightKernels, Words};

static FLOATS: MicroKernel = MicroKernel::scaled::<Portable, Array<f32, 4>, false, 4, 2, 2>();
static INT16_PAIRS: MicroKernel =
    MicroKernel::scaled::<Portable, Array<Int16Pair, 4>, true, 4, 2, 2>();
static INT8_QUADS: MicroKernel =
    MicroKernel::scaled::<Portable, Array<Int8Quad, 4>, true, 4, 2, 2>();
static BF16_PAIRS: MicroKernel =
    MicroKernel::scaled::<Portable, Array<Bf16Pair, 4>, false, 4, 2, 2>();

static NIBBLES: RoundedKernel = RoundedKernel::new::<Portable, Array<Int16Pair, 4>, 4, 4, 4>();
static BYTES: RoundedKernel = RoundedKernel::new::<Portable, Array<Int16Pair, 4>, 8, 4, 4>();

pub const WEIGHTS: WeightKernels =
    WeightKernels::new::<Portable, Array<f32, 4>, 4, Array<u32, 2>>(|bits| {
        if bits == 4 { &NIBBLES } else { &BYTES }
    });

pub fn kernel(words: WordFormat) -> Option<&'static MicroKernel> {
    Some(match words {
        WordFormat::F32 => &FLOATS,
        WordFormat::Int16Pairs => &INT16_PAIRS,
        WordFormat::Int8Quads => &INT8_QUADS,
        WordFormat::Bf16Pairs => &BF16_PAIRS,
    })
}

fn add_int16_pair(sum: u32, a: u32, b: u32) -> u32 {
    let [a, b] = [a, b].map(bytemuck::cast::<u32, [i16; 2]>);
    (0..2).fold(sum, |sum, i| sum.wrapping_add_signed(i32::from(a[i]) * i32::from(b[i])))
}

fn add_int8_quad(sum: u32, a: u32, b: u32) -> u32 {
    let a = a.to_ne_bytes();
    let b = b.to_ne_bytes();
    (0..4).fold(sum, |sum, i| sum.wrapping_add_signed(i32::from(a[i] as i8) * i32::from(b[i])))
}

/// As NEON's `sdot` does it, with 128 taken from each byte of B.
fn add_signed_quad(sum: u32, a: u32, b: u32) -> u32 {
    let a = a.to_ne_bytes();
    let b = b.to_ne_bytes();
    let term = |i: usize| i32::from(a[i] as i8) * (i32::from(b[i]) - 128);
    (0..4).fold(sum, |sum, i| sum.wrapping_add_signed(term(i)))
}

fn add_bf16_pair(sum: u32, a: u32, b: u32) -> u32 {
    let [a, b] = [a, b].map(|word| [word & 0xffff_0000, word << 16].map(f32::from_bits));
    (f32::from_bits(sum) + a[0] * b[0] + a[1] * b[1]).to_bits()
}

macro_rules! words {
    ($($name:ident: $add_product:ident, offset $offset:literal;)*) => {$(
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        #[allow(dead_code, reason = "some serve only the lookalikes")]
        pub struct $name(u32);

        impl<const N: usize> MultiplyAdd for Array<$name, N> {
            const OFFSET: i32 = $offset;

            #[inline(always)]
            unsafe fn splat(from: Address) -> Self {
                // SAFETY: passed on to the caller.
                Self([unsafe { from.0.cast::<$name>().read_unaligned() }; N])
            }

            /// Sums of words are never added to each other: they are scaled first.
            unsafe fn add(self, _: Self) -> Self {
                unreachable!()
            }

            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                Self(std::array::from_fn(|i| $name($add_product(self.0[i].0, a.0[i].0, b.0[i].0))))
            }
        }
    )*};
}

words! {
    Int16Pair: add_int16_pair, offset 0;
    Int8Quad: add_int8_quad, offset 0;
    SignedInt8Quad: add_signed_quad, offset 128;
    Bf16Pair: add_bf16_pair, offset 0;
}

macro_rules! integer_words {
    ($($name:ident: $products:literal products;)*) => {$(
        impl<const N: usize> Words for Array<$name, N> {
            type Floats = Array<f32, N>;
            const PRODUCTS: usize = $products;

            #[inline(always)]
            unsafe fn field(self, shift: u32, mask: u32) -> Self {
                Self(std::array::from_fn(|i| $name(self.0[i].0 >> shift & mask)))
            }

            #[inline(always)]
            unsafe fn to_floats(self) -> Array<f32, N> {
                Array(std::array::from_fn(|i| self.0[i].0 as i32 as f32))
            }
        }
    )*};
}

integer_words! {
    Int16Pair: 2 products;
    Int8Quad: 4 products;
}
