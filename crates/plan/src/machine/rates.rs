//! The one table of nominal arithmetic rates.
//!
//! A device's rate on a rung is its rate on large `f64` products times a *speed-up*, which depends only
//! on what the device multiplies for that rung:
//!
//! | It multiplies | Speed-up | Rungs on a processor | Rungs on a plugin |
//! |---|---|---|---|
//! | `f64` | 1 | f64 | f64 |
//! | `f32` | 1.9 | f32, f16, fp8; bf16 without a kernel of its own | f32 |
//! | pairs of bfloat16s | 3 | bf16 | bf16 |
//! | pairs of 16-bit integers | 1.5, 2.25 or 3, by the kind of core | int16, int8, int4 without quads | |
//! | the same, with VNNI | 3.7 | int16 | |
//! | quads of 8-bit integers | 7 | int8, int4 | int8 |
//! | a scalar kernel, or a fall-back | 0.5 | | all that it lacks |
//!
//! The figures follow from the kind of processor, and are never timed here. They rank the rungs and weigh
//! arithmetic against I/O. A change to one changes plans, and with them the rounding of results.

use einstream_tensor::{DType, Precision};

const F64: f64 = 1.0;
const F32: f64 = 1.9;
const BF16_PAIRS: f64 = 3.0;
/// For each time that the core's peak on pairs is that on `f32`. Scaling and rounding the factors take the
/// rest: Zen 3, whose peak is twice, runs at 3.
const INT16_PAIRS_PER_GAIN: f64 = 1.5;
/// VNNI multiplies and adds pairs in one instruction.
const FUSED_INT16_PAIRS: f64 = 3.7;
const INT8_QUADS: f64 = 7.0;
/// Slower than `f64`, so that a tolerance never picks such a rung.
const EMULATED: f64 = 0.5;

/// Two vector multiply-adds a cycle at 2 GHz come to this for each byte of an `f64` vector.
const FLOPS_PER_SECOND_PER_VECTOR_BYTE: f64 = 1e9;

/// One thread of [`Machine::typical`](super::Machine::typical): between vectors of 32 and of 64 bytes.
const TYPICAL_FLOPS_PER_SECOND: f64 = 50e9;

/// The best kernels on narrow integers that an instruction set has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IntegerKernels {
    /// None that is vectorised.
    Scalar,
    /// Sums of two products of 16-bit integers, as in AVX2.
    Int16Pairs {
        /// Their peak rate on this kind of core, over that of `f32`.
        gain: f64,
    },
    /// Those, and sums of four products of bytes, as in VNNI.
    Int8Quads {
        /// Whether one instruction multiplies and adds pairs too, as in VNNI. NEON takes four.
        has_fused_pairs: bool,
    },
}

/// The kernel on pairs of bfloat16s that an instruction set has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bf16Kernel {
    /// None: the rounded operands are multiplied as `f32`.
    None,
    /// One that is there to be right, not fast.
    Scalar,
    /// One on the processor's own instruction.
    Vectorised,
}

/// How fast one device is on large products, by rung.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArithmeticRates {
    f64_flops_per_second: f64,
    /// In the order of [`Precision::ALL`].
    speedups: [f64; Precision::ALL.len()],
}

impl ArithmeticRates {
    /// Of `threads` threads of a processor whose vectors have `vector_bytes`.
    pub fn of_processor(
        threads: usize,
        vector_bytes: usize,
        integers: IntegerKernels,
        bf16: Bf16Kernel,
    ) -> Self {
        Self {
            f64_flops_per_second: (threads * vector_bytes) as f64
                * FLOPS_PER_SECOND_PER_VECTOR_BYTE,
            speedups: Precision::ALL.map(|rung| processor_speedup(rung, integers, bf16)),
        }
    }

    /// Of a plugin's device. `factor_type` gives the type that it multiplies on a rung, if it has the rung.
    pub fn of_plugin(
        f64_flops_per_second: f64,
        factor_type: &dyn Fn(Precision) -> Option<DType>,
    ) -> Self {
        let speedup = |rung| match (rung, factor_type(rung)) {
            (Precision::F64, _) => F64,
            (_, None) => EMULATED,
            (_, Some(DType::I8)) => INT8_QUADS,
            (_, Some(DType::BF16)) => BF16_PAIRS,
            (_, Some(_)) => F32,
        };
        Self { f64_flops_per_second, speedups: Precision::ALL.map(speedup) }
    }

    pub(super) fn of_typical_thread() -> Self {
        let speedup = |rung| {
            processor_speedup(rung, IntegerKernels::Int16Pairs { gain: 2.0 }, Bf16Kernel::None)
        };
        Self {
            f64_flops_per_second: TYPICAL_FLOPS_PER_SECOND,
            speedups: Precision::ALL.map(speedup),
        }
    }

    /// How many times as fast as in `f64` the device is on `rung`.
    pub fn speedup(&self, rung: Precision) -> f64 {
        self.speedups[rung as usize]
    }

    /// Its flops per second on `rung`.
    pub fn rate(&self, rung: Precision) -> f64 {
        self.f64_flops_per_second * self.speedup(rung)
    }
}

fn processor_speedup(rung: Precision, integers: IntegerKernels, bf16: Bf16Kernel) -> f64 {
    match rung {
        Precision::F64 => F64,
        Precision::Int16 => match integers {
            IntegerKernels::Scalar => EMULATED,
            IntegerKernels::Int16Pairs { gain } => gain * INT16_PAIRS_PER_GAIN,
            IntegerKernels::Int8Quads { has_fused_pairs: true } => FUSED_INT16_PAIRS,
            IntegerKernels::Int8Quads { has_fused_pairs: false } => INT16_PAIRS_PER_GAIN,
        },
        Precision::Int8 | Precision::Int4 => match integers {
            IntegerKernels::Scalar => EMULATED,
            IntegerKernels::Int16Pairs { gain } => gain * INT16_PAIRS_PER_GAIN,
            IntegerKernels::Int8Quads { .. } => INT8_QUADS,
        },
        Precision::BF16 => match bf16 {
            Bf16Kernel::None => F32,
            Bf16Kernel::Scalar => EMULATED,
            Bf16Kernel::Vectorised => BF16_PAIRS,
        },
        // The other floats are rounded while they are packed, and multiplied as `f32`.
        _ => F32,
    }
}
