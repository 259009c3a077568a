//! What a job's result is checked against.

use einstream_plan::rewrite::{NormBounds, Reference};
use einstream_tensor::Result;

use super::runs::Runs;
use crate::computation::Computation;

/// A job's [`Reference`], with the arrays that it reads.
pub struct Expected<'a> {
    /// The job's result, as the user wrote it.
    pub result: Computation<'a>,
    /// The same in double precision, with no rounding between floats.
    pub exact: Computation<'a>,
    pub reference: Reference,
}

impl<'a> Expected<'a> {
    pub fn of(result: &Computation<'a>) -> Self {
        let reference = Reference::of(&result.graph);
        let exact = Computation::rewritten(reference.exact(), &result.arrays);
        Self { result: result.clone(), exact, reference }
    }

    /// At each element, the size that its rounding errors are proportional to. For sums and products
    /// that is the result with every sign made positive.
    pub fn magnitude(&self) -> Computation<'a> {
        Computation::rewritten(self.reference.magnitude(), &self.result.arrays)
    }

    /// Measures the operands' norms, which takes one pass over each that no run has measured.
    pub fn norm_bounds(&self, runs: &mut Runs<'_, '_>) -> Result<NormBounds<'_>> {
        let norms_read =
            runs.norms_read(|found| if found.has_nans { f64::NAN } else { found.norm });
        self.reference.norm_bounds(&norms_read, &mut |operand| {
            runs.norm(&Computation::rewritten(operand, &self.result.arrays))
        })
    }
}
