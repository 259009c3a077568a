//! The built-in kernels, one back end per instruction set.

use einstream_kernels::InstructionSet;
use einstream_tensor::{Operation, Precision, Result};

use crate::{Backend, Convolution, Resources, Task};

pub struct Cpu(pub InstructionSet);

impl Backend for Cpu {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn flops_per_second(&self) -> f64 {
        // Two vector multiply-adds a cycle at 2 GHz come to 10⁹ flops per byte of vector.
        self.0.vector_bytes() as f64 * 1e9
    }

    fn speedup(&self, precision: Precision) -> f64 {
        self.0.speedup(precision)
    }

    fn convolve(
        &self,
        job: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> Result<()> {
        einstream_kernels::convolve(self.0, job, output, resources);
        Ok(())
    }

    fn exercise(&self, rounds: usize) -> f64 {
        self.0.exercise(rounds)
    }

    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Result<()> {
        einstream_kernels::run(self.0, operation, task, resources);
        Ok(())
    }
}
