//! A back end in a shared library. The processor packs its operands, checks its answers, and takes
//! over whatever it lacks or fails at.

mod abi;
mod convolution;
mod library;
mod product;

use std::path::Path;
use std::sync::OnceLock;

use einstream_plan::ArithmeticRates;
use einstream_tensor::{DType, Operation, Precision};

use crate::shape::Matrices;
use crate::{
    Backend, Capabilities, Convolution, Fallback, Outcome, Resources, Task, Unavailable,
    WorkspaceNeeds, cpu,
};
use library::{Device, Library};
use product::DeviceProduct;

/// Room for blocks that are large enough to hide a device's transfers.
const IDEAL_WORKSPACE_BYTES: usize = 768 << 20;

/// A rate that a plugin states is believed if it is in this range. Zero means that it does not know.
const CREDIBLE_FLOPS_PER_SECOND: std::ops::Range<f64> = 1e6..1e18;

pub struct Plugin {
    library: Library,
    device: OnceLock<Result<Device, String>>,
    self_test: OnceLock<Result<(), String>>,
    /// Its first failure, after which it gets no more work.
    failure: OnceLock<String>,
}

impl Plugin {
    /// Loads the file at `path`, but does not start its device.
    pub fn load(path: &Path) -> Result<Self, String> {
        let library = Library::load(path)?;
        Ok(Self {
            library,
            device: OnceLock::new(),
            self_test: OnceLock::new(),
            failure: OnceLock::new(),
        })
    }

    fn opened(&self) -> &Result<Device, String> {
        self.device.get_or_init(|| self.library.open())
    }

    /// Has the device do `work`. An error is the reason for falling back.
    fn attempt(&self, work: impl FnOnce(&Device) -> Result<(), String>) -> Result<(), String> {
        let outcome = match (self.failure.get(), self.opened()) {
            (Some(why), _) | (_, Err(why)) => Err(why.clone()),
            (None, Ok(device)) => work(device),
        };
        outcome.map_err(|why| format!("failed: {}", self.failure.get_or_init(|| why)))
    }

    /// The same for `work` that quantizes or dequantizes `len` values, which the device may not offer.
    fn attempt_scaling(
        &self,
        len: usize,
        work: impl FnOnce(&Device) -> Result<(), String>,
    ) -> Result<(), String> {
        if !self.capabilities().per_channel_scales {
            return Err("does not quantize".into());
        }
        self.holds(len)?;
        self.attempt(work)
    }

    /// An error unless it takes a tensor of `len` elements.
    fn holds(&self, len: usize) -> Result<(), String> {
        match self.capabilities().max_elements {
            Some(limit) if len > limit => Err(format!("takes at most {limit} elements at once")),
            _ => Ok(()),
        }
    }
}

impl Backend for Plugin {
    fn name(&self) -> &str {
        &self.library.name
    }

    fn availability(&self) -> Result<(), Unavailable> {
        self.opened().as_ref().map_err(|why| Unavailable::Absent(why.clone()))?;
        let tested = self.self_test.get_or_init(|| crate::self_test(self));
        tested
            .clone()
            .map_err(|why| Unavailable::Faulty(format!("failed its self-test: {why}")))?;
        self.attempt(|_| Ok(())).map_err(Unavailable::Faulty)
    }

    fn capabilities(&self) -> &Capabilities {
        static NONE: OnceLock<Capabilities> = OnceLock::new();
        match self.opened() {
            Ok(device) => &device.capabilities,
            Err(_) => NONE.get_or_init(Capabilities::default),
        }
    }

    fn arithmetic_rates(&self, threads: usize) -> ArithmeticRates {
        let stated = self.opened().as_ref().map_or(0.0, |device| device.flops_per_second);
        let flops_per_second = if CREDIBLE_FLOPS_PER_SECOND.contains(&stated) {
            stated
        } else {
            cpu::best().arithmetic_rates(threads).rate(Precision::F64)
        };
        let factor_type = |rung| self.capabilities().factor_type(DType::F64, Some(rung));
        ArithmeticRates::of_plugin(flops_per_second, &factor_type)
    }

    fn workspace(&self, _: usize) -> WorkspaceNeeds {
        // One share for the processor's kernels, and one for the device's matrices.
        let least_bytes = 2 * crate::MIN_WORKSPACE_BYTES;
        WorkspaceNeeds { least_bytes, ideal_bytes: IDEAL_WORKSPACE_BYTES }
    }

    fn convolution_bytes(&self, convolution: &Convolution<'_>, threads: usize) -> usize {
        // The processor takes over only after the device's buffers are freed.
        let after_fallback = cpu::best().convolution_bytes(convolution, threads);
        convolution::staging_bytes(self, convolution).max(after_fallback)
    }

    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Outcome {
        let Some(matrices) = &Matrices::of(operation, &task) else {
            return cpu::best().run(operation, task, resources);
        };
        match self.capabilities().factor_type(matrices.dtype, matrices.rung()) {
            Some(factor_type) => DeviceProduct { plugin: self, operation, matrices, factor_type }
                .run(task, resources),
            None => Outcome {
                fallback: Some(matrices.missing_arithmetic()),
                ..cpu::best().run(operation, task, resources)
            },
        }
    }

    fn convolve(
        &self,
        convolution: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> Fallback {
        let fallback = convolution::run(self, convolution, output, resources.threads).err();
        if fallback.is_some() {
            cpu::best().convolve(convolution, output, resources);
        }
        fallback
    }

    fn quantize(&self, values: &[f32], codes: &mut [i8], scales: &mut [f32]) -> Fallback {
        let fallback = self
            .attempt_scaling(values.len(), |device| device.quantize(values, codes, scales))
            .err();
        if fallback.is_some() {
            cpu::best().quantize(values, codes, scales);
        }
        fallback
    }

    fn dequantize(&self, codes: &[i8], scales: &[f32], values: &mut [f32]) -> Fallback {
        let fallback = self
            .attempt_scaling(values.len(), |device| device.dequantize(codes, scales, values))
            .err();
        if fallback.is_some() {
            cpu::best().dequantize(codes, scales, values);
        }
        fallback
    }
}
