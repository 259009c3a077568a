//! What a check found, and what the user is told of it.

use einstream_tensor::{ArrayInfo, DType, Message, OptionName, message};

use super::rounding::storage_error;
use crate::options::Tolerance;
use crate::report::ErrorFigures;

/// What a check found. Errors are absolute, in the Frobenius norm.
pub struct Verdict {
    /// The result's own norm.
    pub(super) norm: f64,
    /// Its likely error.
    pub(super) estimate: f64,
    /// An error that it is all but certain not to pass.
    pub(super) bound: f64,
    /// By index of the strips' axis: the square of the error there, relative to `norm`. It is empty if
    /// that is not known.
    pub(super) squares: Vec<f64>,
    /// Whether rounding in `f64` leaves room for any other error. If not, no arithmetic will do.
    pub(super) has_room: bool,
}

impl Verdict {
    /// For a result of this `norm`, with a likely error and a bound on it.
    pub fn of(norm: f64, estimate: f64, bound: f64) -> Self {
        Self { norm, estimate, bound, squares: Vec::new(), has_room: false }
    }

    /// Allows for the result's being rounded into an array like `info`.
    pub fn add_storage_error(&mut self, info: &ArrayInfo) {
        if info.dtype.is_exact() {
            // Integers were exact all along.
            *self = Self::of(self.norm, 0.0, 0.0);
            return;
        }
        let len = info.bytes() / info.dtype.size() as f64;
        let error = storage_error(info.dtype, self.norm, len);
        // A warning blames the type only if storing does more harm than all that went before.
        self.has_room = error > self.bound;
        self.estimate += error;
        self.bound += error;
    }

    /// Its figures, for a report.
    pub(crate) fn figures(&self) -> ErrorFigures {
        ErrorFigures { norm: self.norm, estimate: self.estimate, bound: self.bound }
    }

    pub(super) fn meets(&self, tolerance: Tolerance) -> bool {
        self.bound <= tolerance.allowed(self.norm) && self.norm.is_finite()
    }
}

/// The relative error to report, if it is finite, and the warning, if there is to be one. The result
/// has type `dtype`, and `is_wide` if all of it was computed in `f64`.
pub fn judge(
    verdict: &Verdict,
    tolerance: Tolerance,
    is_wide: bool,
    dtype: DType,
) -> (Option<f64>, Option<Message>) {
    let relative = if verdict.estimate == 0.0 { 0.0 } else { verdict.estimate / verdict.norm };
    let warning = (!verdict.meets(tolerance)).then(|| warning(verdict, tolerance, is_wide, dtype));
    (relative.is_finite().then_some(relative), warning)
}

/// Why the tolerance is not known to be met, and the way out.
fn warning(verdict: &Verdict, tolerance: Tolerance, is_wide: bool, dtype: DType) -> Message {
    let Tolerance { rtol, atol } = tolerance;
    let asked = if atol == 0.0 {
        format!("rtol {rtol:e}")
    } else {
        format!("rtol {rtol:e} with atol {atol:e}")
    };
    if !verdict.norm.is_finite() {
        return message!(
            "the result has a NaN or an infinity, so {asked} cannot hold; look for one in the \
             operands, for a division by zero, or for an overflow of {dtype}"
        );
    }
    if !verdict.estimate.is_finite() {
        return message!(
            "{asked} is not shown to be met: no bound on the error can be had, because an operand \
             or a step is not finite, or leaves the range of f64; the result may be good all the same"
        );
    }
    let relative = verdict.estimate / verdict.norm;
    let error = if relative.is_finite() {
        format!("a relative error of {relative:.1e}")
    } else {
        format!("an error of {:.1e}", verdict.estimate)
    };
    if !is_wide {
        message!(
            "{asked} is not shown to be met: that precision gave {error}; leave out ",
            OptionName::Precision
        )
    } else if verdict.has_room {
        message!(
            "{asked} may not be met: storing the result as {dtype} may give {error}; ask for a wider ",
            OptionName::Dtype
        )
    } else {
        message!(
            "{asked} may not be met: even f64 may give {error}; loosen it, or give ",
            OptionName::Atol,
            " if terms cancel"
        )
    }
}
