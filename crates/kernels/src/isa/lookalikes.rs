//! The vector widths and tile shapes of every instruction set, on portable arithmetic.
//!
//! Most faults in a kernel are in its indices, and show only at one width. With these, the tests meet
//! every width on any processor. What they leave untested is each set's own intrinsics.

use super::portable::Array;
use super::portable::words::{Bf16Pair, Int8Quad, Int16Pair, SignedInt8Quad};
use super::{Kernels, Portable, TargetFeatures, WordFormat};
use crate::convolve::Points;
use crate::product::{MicroKernel, ThinKernel};
use crate::weights::{RoundedKernel, WeightKernels};

pub static ALL: [Kernels; 7] = [
    Kernels { name: "like avx", ..AVX },
    Kernels { name: "like avx2", words: |words| without_bytes(&AVX2_WORDS, words), ..AVX2 },
    Kernels { name: "like avxvnni", ..AVX2 },
    Kernels { name: "like avx512", words: |words| without_bytes(&AVX512_WORDS, words), ..AVX512 },
    Kernels { name: "like avx512 with VNNI and BF16", weights: AVX512_WEIGHTS, ..AVX512 },
    Kernels { name: "like neon", words: |words| without_bytes(&NEON_WORDS, words), ..NEON },
    Kernels { name: "like neon with dot products", ..NEON },
];

/// A set's kernels for each kind of words.
struct WordTable {
    floats: MicroKernel,
    pairs: MicroKernel,
    quads: Option<MicroKernel>,
    bf16_pairs: Option<MicroKernel>,
}

fn with_all(table: &'static WordTable, words: WordFormat) -> Option<&'static MicroKernel> {
    match words {
        WordFormat::F32 => Some(&table.floats),
        WordFormat::Int16Pairs => Some(&table.pairs),
        WordFormat::Int8Quads => table.quads.as_ref(),
        WordFormat::Bf16Pairs => table.bf16_pairs.as_ref(),
    }
}

/// The kernels of a processor that lacks the optional dot products.
fn without_bytes(table: &'static WordTable, words: WordFormat) -> Option<&'static MicroKernel> {
    with_all(table, words).filter(|_| matches!(words, WordFormat::F32 | WordFormat::Int16Pairs))
}

const AVX: Kernels = Kernels::new::<Portable, Array<u32, 2>, Array<u64, 2>>(
    "",
    MicroKernel::new::<Portable, Array<f32, 8>, 4, 2, 2>(),
    MicroKernel::new::<Portable, Array<f64, 4>, 4, 2, 2>(),
    |words| with_all(&AVX_WORDS, words),
);

static AVX_WORDS: WordTable = WordTable {
    floats: MicroKernel::scaled::<Portable, Array<f32, 8>, false, 4, 2, 2>(),
    pairs: MicroKernel::scaled::<Portable, Array<Int16Pair, 4>, true, 4, 2, 2>(),
    quads: None,
    bf16_pairs: None,
};

const AVX2: Kernels = Kernels {
    whole: Some(MicroKernel::whole::<Portable, Array<f64, 4>, 6, 3, 2>()),
    thin: Some(ThinKernel::new::<Portable, Array<f64, 4>, 4, 3>()),
    winograd: Some(Portable::enter::<Points<Array<Int16Pair, 8>>>),
    ..Kernels::new::<Portable, Array<u32, 8>, Array<u64, 4>>(
        "",
        MicroKernel::new::<Portable, Array<f32, 8>, 6, 3, 2>(),
        MicroKernel::new::<Portable, Array<f64, 4>, 6, 3, 2>(),
        |words| with_all(&AVX2_WORDS, words),
    )
};

static AVX2_WORDS: WordTable = WordTable {
    floats: MicroKernel::scaled::<Portable, Array<f32, 8>, false, 6, 3, 2>(),
    pairs: MicroKernel::scaled::<Portable, Array<Int16Pair, 8>, true, 6, 3, 2>(),
    quads: Some(MicroKernel::scaled::<Portable, Array<Int8Quad, 8>, true, 6, 3, 2>()),
    bf16_pairs: None,
};

const AVX512: Kernels = Kernels {
    whole: Some(MicroKernel::whole::<Portable, Array<f64, 8>, 8, 4, 3>()),
    thin: Some(ThinKernel::new::<Portable, Array<f64, 8>, 8, 6>()),
    ..Kernels::new::<Portable, Array<u32, 8>, Array<u64, 8>>(
        "",
        MicroKernel::new::<Portable, Array<f32, 16>, 8, 4, 3>(),
        MicroKernel::new::<Portable, Array<f64, 8>, 8, 4, 3>(),
        |words| with_all(&AVX512_WORDS, words),
    )
};

static AVX512_WORDS: WordTable = WordTable {
    floats: MicroKernel::scaled::<Portable, Array<f32, 16>, false, 8, 4, 3>(),
    pairs: MicroKernel::scaled::<Portable, Array<Int16Pair, 16>, true, 8, 4, 3>(),
    quads: Some(MicroKernel::scaled::<Portable, Array<Int8Quad, 16>, true, 8, 4, 3>()),
    bf16_pairs: Some(MicroKernel::scaled::<Portable, Array<Bf16Pair, 16>, false, 8, 4, 3>()),
};

const AVX512_WEIGHTS: WeightKernels =
    WeightKernels::new::<Portable, Array<f32, 16>, 1, Array<u32, 8>>(|bits| {
        static NIBBLES: RoundedKernel =
            RoundedKernel::new::<Portable, Array<Int8Quad, 16>, 4, 4, 4>();
        static BYTES: RoundedKernel =
            RoundedKernel::new::<Portable, Array<Int8Quad, 16>, 8, 4, 4>();
        if bits == 4 { &NIBBLES } else { &BYTES }
    });

const NEON: Kernels = Kernels {
    whole: Some(MicroKernel::whole::<Portable, Array<f64, 2>, 8, 4, 3>()),
    thin: Some(ThinKernel::new::<Portable, Array<f64, 2>, 2, 6>()),
    ..Kernels::new::<Portable, Array<u32, 4>, Array<u64, 2>>(
        "",
        MicroKernel::new::<Portable, Array<f32, 4>, 8, 4, 3>(),
        MicroKernel::new::<Portable, Array<f64, 2>, 8, 4, 3>(),
        |words| with_all(&NEON_WORDS, words),
    )
};

static NEON_WORDS: WordTable = WordTable {
    floats: MicroKernel::scaled::<Portable, Array<f32, 4>, false, 8, 4, 3>(),
    pairs: MicroKernel::scaled::<Portable, Array<Int16Pair, 4>, true, 8, 4, 2>(),
    quads: Some(MicroKernel::scaled::<Portable, Array<SignedInt8Quad, 4>, true, 8, 4, 2>()),
    bf16_pairs: None,
};

/// So that a set whose shapes change cannot leave its lookalike behind.
#[test]
fn every_set_of_this_processor_has_a_lookalike() {
    let shape = |kernel: &MicroKernel| [kernel.rows, kernel.lanes, kernel.vectors];
    let is_like = |set: &Kernels, lookalike: &Kernels| {
        let has_words = |words| match (set.words)(words) {
            Some(kernel) => (lookalike.words)(words).map(shape) == Some(shape(kernel)),
            None => true,
        };
        shape(&set.f32) == shape(&lookalike.f32)
            && shape(&set.f64) == shape(&lookalike.f64)
            && set.whole.as_ref().map(shape) == lookalike.whole.as_ref().map(shape)
            && set.winograd.is_some() == lookalike.winograd.is_some()
            && [
                WordFormat::F32,
                WordFormat::Int16Pairs,
                WordFormat::Int8Quads,
                WordFormat::Bf16Pairs,
            ]
            .into_iter()
            .all(has_words)
    };
    for set in super::InstructionSet::available().iter().filter(|set| set.name() != "scalar") {
        assert!(ALL.iter().any(|lookalike| is_like(set.kernels(), lookalike)), "{}", set.name());
    }
}
