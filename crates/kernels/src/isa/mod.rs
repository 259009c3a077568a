//! Instruction sets. Loops are written once over [`Vector`], and each set's folder supplies the
//! vectors and compiles the loops for its features.

#[cfg(target_arch = "x86_64")]
mod avx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cores;
#[cfg(feature = "lookalikes")]
mod lookalikes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;

use std::sync::OnceLock;

use einstream_tensor::DType;

use crate::pack::{Pack, Packer};
use crate::product::reduced::{Lane, Round};
use crate::product::{MicroKernel, ThinKernel};
use crate::sweep::{RowFunction, RowOp, real_row_function, vectorised_cast_function};
use crate::weights::WeightKernels;
use portable::Array;
pub use portable::Portable;
pub use vector::{
    MAX_TRANSPOSE, MultiplyAdd, PREFETCH_BYTES, Transpose, Vector, keep_turns_apart, prefetch,
    prefetch_far,
};

/// A loop that each instruction set compiles for itself.
pub trait Routine {
    type Arguments;

    /// Must be `#[inline(always)]`, to take on the features of [`TargetFeatures::enter`].
    ///
    /// # Safety
    /// The addresses in `arguments` must be valid for what the routine does with them.
    unsafe fn run(arguments: &Self::Arguments);
}

/// An instruction set, as a type.
pub trait TargetFeatures {
    /// Runs `R` with this set's features enabled.
    ///
    /// # Safety
    /// The processor must have the features, and `R`'s own conditions must hold.
    unsafe fn enter<R: Routine>(arguments: &R::Arguments);
}

/// What a *word* holds. Below the result's own precision, a packed element is a word of 4 bytes
/// with one, two or four consecutive summed indices. So every format has the tiles of `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordFormat {
    /// One `f32`.
    F32,
    /// Two bfloat16s.
    Bf16Pairs,
    /// Two 16-bit integers.
    Int16Pairs,
    /// Four bytes: signed in A, and unsigned in B.
    Int8Quads,
}

/// Bytes in a word of any [`WordFormat`].
pub const WORD_BYTES: usize = 4;

impl WordFormat {
    /// Summed indices in a word.
    pub fn indices_per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16Pairs | Self::Int16Pairs => 2,
            Self::Int8Quads => 4,
        }
    }
}

/// What an instruction set has for products of numbers narrower than `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NarrowSupport {
    /// Whether it has vector instructions that sum four products of bytes.
    pub int8_quads: bool,
    /// Whether it has vector instructions that sum two products of 16-bit integers.
    pub int16_pairs: bool,
    /// Whether it has vector instructions that sum two products of bfloat16s.
    pub bf16_pairs: bool,
    /// Whether bfloat16 products run on pairs at all, be it in plain Rust. If not, they run on the
    /// kernel for `f32`.
    pub has_bf16_kernel: bool,
}

/// The kernel for a kind of words, if the processor has one. All have those for floats and pairs.
type WordKernels = fn(WordFormat) -> Option<&'static MicroKernel>;

/// One instruction set's compiled loops.
pub struct Kernels {
    name: &'static str,
    /// By the base-2 logarithm of the element's size.
    pub pack: [unsafe fn(&Packer); 5],
    f32: MicroKernel,
    f64: MicroKernel,
    i64: MicroKernel,
    /// Multiplies doubles that are whole numbers into `i64`, where that is quicker than `i64` itself.
    pub whole: Option<MicroKernel>,
    /// Multiplies a large matrix of `f32` by a few columns, in `f64`.
    pub thin: Option<ThinKernel>,
    pub words: WordKernels,
    /// Whether those on integers are vectorised. The portable ones are there to be right, not fast.
    has_fast_words: bool,
    /// The kernel for 3 × 3 filters that are transformed, where that pays.
    pub winograd: Option<unsafe fn(&crate::convolve::Strip)>,
    pub round: unsafe fn(&Lane),
    pub weights: WeightKernels,
    /// The element-wise loops for real numbers.
    pub row_function: fn(RowOp, DType) -> Option<RowFunction>,
    /// The loops that convert from the first type to the second, for the usual pairs.
    pub cast_function: fn(DType, DType) -> Option<RowFunction>,
}

impl Kernels {
    /// The table for target `T`, which packs 4- and 8-byte elements with `P4` and `P8`.
    const fn new<T: TargetFeatures, P4: Transpose, P8: Transpose>(
        name: &'static str,
        f32: MicroKernel,
        f64: MicroKernel,
        words: WordKernels,
    ) -> Self {
        // A square must not cross a panel's edge, and one of complex doubles may be 3 wide.
        let widest: unsafe fn(&Packer) = match f64.lanes * f64.vectors % 4 {
            0 => T::enter::<Pack<Array<[u64; 2], 2>>>,
            _ => T::enter::<Pack<Array<[u64; 2], 1>>>,
        };
        let pack = [
            Portable::enter::<Pack<Array<u8, 8>>>,
            Portable::enter::<Pack<Array<u16, 8>>>,
            T::enter::<Pack<P4>>,
            T::enter::<Pack<P8>>,
            widest,
        ];
        let i64 = MicroKernel::new::<T, Array<i64, 8>, 4, 2, 1>();
        Self {
            name,
            pack,
            f32,
            f64,
            i64,
            whole: None,
            thin: None,
            words,
            has_fast_words: false,
            winograd: None,
            round: T::enter::<Round>,
            weights: portable::words::WEIGHTS,
            row_function: real_row_function::<T>,
            cast_function: vectorised_cast_function::<T>,
        }
    }

    /// As [`InstructionSet::vectorised`].
    #[inline(always)]
    pub fn vectorised<R>(&self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.has_fast_words {
            #[target_feature(enable = "avx2,fma")]
            fn enter<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: every set with fast words was detected to have these features.
            return unsafe { enter(work) };
        }
        work()
    }

    /// The micro-kernel for `words`, which this set must have.
    pub fn word_kernel(&self, words: WordFormat) -> &MicroKernel {
        (self.words)(words).expect("the words were chosen for this set")
    }

    /// The micro-kernel for `dtype`. Complex numbers use that of their parts.
    pub fn micro_kernel(&self, dtype: DType) -> &MicroKernel {
        match dtype.real() {
            DType::F32 => &self.f32,
            DType::F64 => &self.f64,
            _ => &self.i64,
        }
    }
}

/// An instruction set that this processor has. Only detection makes one, so that holding one makes
/// its kernels safe to call.
#[derive(Clone, Copy)]
pub struct InstructionSet(&'static Kernels);

impl InstructionSet {
    /// The sets that this processor has, fastest first.
    pub fn available() -> &'static [Self] {
        static AVAILABLE: OnceLock<Vec<InstructionSet>> = OnceLock::new();
        AVAILABLE.get_or_init(|| {
            let detected = [
                #[cfg(target_arch = "x86_64")]
                avx512::detect(),
                #[cfg(target_arch = "x86_64")]
                avx2::detect_vnni(),
                #[cfg(target_arch = "x86_64")]
                avx2::detect(),
                #[cfg(target_arch = "x86_64")]
                avx::detect(),
                #[cfg(target_arch = "aarch64")]
                Some(&neon::KERNELS),
                Some(&portable::KERNELS),
            ];
            detected.into_iter().flatten().map(Self).collect()
        })
    }

    /// Sets with the shapes of those for every kind of processor, which any processor can run.
    #[cfg(feature = "lookalikes")]
    pub fn lookalikes() -> impl Iterator<Item = Self> {
        lookalikes::ALL.iter().map(Self)
    }

    /// The name by which users choose it.
    pub fn name(self) -> &'static str {
        self.0.name
    }

    /// Bytes in one of its vectors.
    pub fn vector_bytes(self) -> usize {
        self.0.f64.lanes * size_of::<f64>()
    }

    /// Runs `work` with this set's features, so that the compiler vectorises it for them. It must be
    /// `#[inline(always)]`, as must all that it calls.
    #[inline(always)]
    pub fn vectorised<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorised(work)
    }

    /// What it has for products of narrow numbers.
    pub fn narrow_support(self) -> NarrowSupport {
        let has_kernel = |format| (self.0.words)(format).is_some();
        let is_vectorised = |format| self.0.has_fast_words && has_kernel(format);
        NarrowSupport {
            int8_quads: is_vectorised(WordFormat::Int8Quads),
            int16_pairs: is_vectorised(WordFormat::Int16Pairs),
            bf16_pairs: is_vectorised(WordFormat::Bf16Pairs),
            has_bf16_kernel: has_kernel(WordFormat::Bf16Pairs),
        }
    }

    /// The peak rate of its products of 16-bit integers on this processor, over that of `f32`, if it has
    /// no VNNI.
    pub fn gain_of_int16_pairs(self) -> f64 {
        cores::Core::present().gain_of_pairs(self.vector_bytes())
    }

    /// Whether it streams from memory at about twice the typical rate on this processor.
    pub fn has_fast_streams(self) -> bool {
        cores::Core::present().has_fast_streams(self.vector_bytes())
    }

    /// Does `rounds` of `f64` arithmetic at the processor's peak rate. Returns the flops.
    pub fn exercise(self, rounds: usize) -> f64 {
        // SAFETY: the set was detected, and the routine touches no memory but its own.
        unsafe { (self.0.f64.peak)(&rounds) };
        (2 * crate::peak::CHAINS * self.0.f64.lanes) as f64 * rounds as f64
    }

    pub(crate) fn kernels(self) -> &'static Kernels {
        self.0
    }
}
