//! AVX without AVX2 or FMA: the portable loops, compiled for its 256-bit floats.

use super::portable::{self, Array};
use super::vector::target_features;
use super::{Kernels, WordFormat};
use crate::product::MicroKernel;

target_features!(Avx: "avx");

static KERNELS: Kernels = Kernels::new::<Avx, Array<u32, 2>, Array<u64, 2>>(
    "avx",
    MicroKernel::new::<Avx, Array<f32, 8>, 4, 2, 2>(),
    MicroKernel::new::<Avx, Array<f64, 4>, 4, 2, 2>(),
    words,
);

static FLOATS: MicroKernel = MicroKernel::scaled::<Avx, Array<f32, 8>, false, 4, 2, 2>();

/// AVX has no wide integers.
fn words(words: WordFormat) -> Option<&'static MicroKernel> {
    match words {
        WordFormat::F32 => Some(&FLOATS),
        WordFormat::Int16Pairs => (portable::KERNELS.words)(words),
        WordFormat::Int8Quads | WordFormat::Bf16Pairs => None,
    }
}

pub fn detect() -> Option<&'static Kernels> {
    is_x86_feature_detected!("avx").then_some(&KERNELS)
}
