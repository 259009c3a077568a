//! The built-in kernels, one back end per instruction set.

use std::sync::OnceLock;

use einstream_kernels::InstructionSet;
use einstream_plan::{ArithmeticRates, Bf16Kernel, IntegerKernels};
use einstream_tensor::{DType, Operation};

use crate::{
    Backend, Capabilities, Convolution, Fallback, Outcome, Resources, Task, Unavailable,
    WorkspaceNeeds,
};

/// The kernels of one instruction set, as a back end.
pub struct Cpu {
    pub instruction_set: InstructionSet,
    capabilities: Capabilities,
}

/// The back ends that this processor runs, fastest first. The last is `scalar`.
pub fn all() -> &'static [Cpu] {
    static ALL: OnceLock<Vec<Cpu>> = OnceLock::new();
    let capabilities = || Capabilities {
        description: "built in".into(),
        dtypes: vec![DType::F32, DType::F64, DType::C64, DType::C128],
        int8_product: true,
        int8_convolution: true,
        per_channel_scales: true,
        mixed_precision: true,
        ..Capabilities::default()
    };
    ALL.get_or_init(|| {
        InstructionSet::available()
            .iter()
            .map(|&instruction_set| Cpu { instruction_set, capabilities: capabilities() })
            .collect()
    })
}

/// What others fall back to.
pub fn best() -> &'static Cpu {
    &all()[0]
}

/// What others are tested against.
pub fn scalar() -> &'static Cpu {
    &all()[all().len() - 1]
}

/// `backend` as one of these, if it is one. No plugin may have their names.
pub fn as_built_in(backend: &dyn Backend) -> Option<&'static Cpu> {
    all().iter().find(|cpu| cpu.name() == backend.name())
}

/// Whether `backend` is one of these.
pub fn is_built_in(backend: &dyn Backend) -> bool {
    as_built_in(backend).is_some()
}

/// The length of a row, and at least 1.
fn columns(len: usize, rows: usize) -> usize {
    (len / rows.max(1)).max(1)
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        self.instruction_set.name()
    }

    fn availability(&self) -> Result<(), Unavailable> {
        Ok(())
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn arithmetic_rates(&self, threads: usize) -> ArithmeticRates {
        let support = self.instruction_set.narrow_support();
        let integers = if support.int8_quads {
            IntegerKernels::Int8Quads { has_fused_pairs: cfg!(target_arch = "x86_64") }
        } else if support.int16_pairs {
            IntegerKernels::Int16Pairs { gain: self.instruction_set.gain_of_int16_pairs() }
        } else {
            IntegerKernels::Scalar
        };
        let bf16 = if support.bf16_pairs {
            Bf16Kernel::Vectorised
        } else if support.has_bf16_kernel {
            Bf16Kernel::Scalar
        } else {
            Bf16Kernel::None
        };
        ArithmeticRates::of_processor(threads, self.instruction_set.vector_bytes(), integers, bf16)
    }

    fn workspace(&self, threads: usize) -> WorkspaceNeeds {
        WorkspaceNeeds {
            least_bytes: crate::MIN_WORKSPACE_BYTES,
            ideal_bytes: einstream_kernels::ideal_workspace_bytes(threads),
        }
    }

    fn convolution_bytes(&self, convolution: &Convolution<'_>, threads: usize) -> usize {
        einstream_kernels::convolution_bytes(self.instruction_set, convolution, threads)
    }

    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Outcome {
        let arithmetic = einstream_kernels::run(self.instruction_set, operation, task, resources);
        Outcome { arithmetic, fallback: None }
    }

    fn convolve(
        &self,
        convolution: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> Fallback {
        einstream_kernels::convolve(self.instruction_set, convolution, output, resources);
        None
    }

    fn quantize(&self, values: &[f32], codes: &mut [i8], scales: &mut [f32]) -> Fallback {
        /// Adding this to a small `f32` leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let columns = columns(values.len(), scales.len());
        for ((values, codes), scale) in
            values.chunks(columns).zip(codes.chunks_mut(columns)).zip(scales)
        {
            self.instruction_set.vectorised(
                #[inline(always)]
                || {
                    let largest = values.iter().fold(0, |most, x| x.abs().to_bits().max(most));
                    *scale = f32::from_bits(largest) / 127.0;
                    let divisor = if *scale > 0.0 { *scale } else { 1.0 };
                    for (code, value) in codes.iter_mut().zip(values) {
                        *code = ((value / divisor).clamp(-127.0, 127.0) + ROUNDER).to_bits() as i8;
                    }
                },
            );
        }
        None
    }

    fn dequantize(&self, codes: &[i8], scales: &[f32], values: &mut [f32]) -> Fallback {
        let columns = columns(values.len(), scales.len());
        for ((values, codes), scale) in
            values.chunks_mut(columns).zip(codes.chunks(columns)).zip(scales)
        {
            values
                .iter_mut()
                .zip(codes)
                .for_each(|(value, &code)| *value = f32::from(code) * scale);
        }
        None
    }
}
