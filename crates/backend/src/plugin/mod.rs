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
    Backend, Capabilities, Convolution, Fallback, Resources, Task, Unavailable, WorkspaceNeeds, cpu,
};
use library::{Device, Library};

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
        let (device, self_test, failure) = Default::default();
        Ok(Self { library: Library::load(path)?, device, self_test, failure })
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

    /// An error unless it can quantize and dequantize `len` values.
    fn scaling(&self, len: usize) -> Result<(), String> {
        match self.capabilities() {
            Capabilities { per_channel_scales: false, .. } => Err("does not quantize".into()),
            _ => self.holds(len),
        }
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
        self.opened()
            .as_ref()
            .map_or_else(|_| NONE.get_or_init(Default::default), |own| &own.capabilities)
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

    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Fallback {
        let Some(matrices) = Matrices::of(operation, &task) else {
            return cpu::best().run(operation, task, resources);
        };
        let Some(factor) = self.capabilities().factor_type(matrices.dtype, matrices.precision)
        else {
            cpu::best().run(operation, task, resources);
            return Some(matrices.lack());
        };
        product::run(self, (operation, &matrices, factor), task, resources)
    }

    fn convolve(
        &self,
        job: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> Fallback {
        let outcome = convolution::run(self, job, output, resources.threads);
        outcome.inspect_err(|_| _ = cpu::best().convolve(job, output, resources)).err()
    }

    fn quantize(&self, values: &[f32], codes: &mut [i8], scales: &mut [f32]) -> Fallback {
        let outcome = self
            .scaling(values.len())
            .and_then(|()| self.attempt(|device| device.quantize(values, codes, scales)));
        outcome.inspect_err(|_| _ = cpu::best().quantize(values, codes, scales)).err()
    }

    fn dequantize(&self, codes: &[i8], scales: &[f32], values: &mut [f32]) -> Fallback {
        let outcome = self
            .scaling(values.len())
            .and_then(|()| self.attempt(|device| device.dequantize(codes, scales, values)));
        outcome.inspect_err(|_| _ = cpu::best().dequantize(codes, scales, values)).err()
    }
}
