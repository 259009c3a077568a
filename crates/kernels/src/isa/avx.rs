//! AVX without AVX2 or FMA: the portable loops, compiled for its 256-bit floats.

use super::portable::{self, Array};
use super::vector::target;
use super::{Kernels, Words};
use crate::product::MicroKernel;

target!(Avx: "avx");

static KERNELS: Kernels = Kernels::new::<Avx, Array<u32, 2>, Array<u64, 2>>(
    "avx",
    MicroKernel::new::<Avx, Array<f32, 8>, 4, 2, 2>(),
    MicroKernel::new::<Avx, Array<f64, 4>, 4, 2, 2>(),
    words,
);

static FLOATS: MicroKernel = MicroKernel::scaled::<Avx, Array<f32, 8>, false, 4, 2, 2>();

/// AVX has no wide integers.
fn words(words: Words) -> Option<&'static MicroKernel> {
    match words {
        Words::Floats => Some(&FLOATS),
        Words::Pairs => (portable::KERNELS.words)(words),
        Words::Quads | Words::Brains => None,
    }
}

pub fn detect() -> Option<&'static Kernels> {
    is_x86_feature_detected!("avx").then_some(&KERNELS)
}
