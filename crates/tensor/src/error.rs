//! The one error type.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use crate::{format_size, printable};

/// What went wrong, broadly. The message has the particulars.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The expression, an option or the combination of operands is wrong.
    Request,
    /// A file or an array does not exist.
    NotFound,
    /// An input is damaged, or uses a feature that is not supported.
    Input,
    /// The output exists, and replacing it was not asked for.
    Exists,
    /// The memory budget is too small, or memory ran out.
    Memory,
    /// The output cannot be made where it was asked for: no room, no permission, or in use.
    Output,
    /// Another run of einstream is writing the output.
    Busy,
    /// Reading or writing failed while the job ran.
    Io,
    /// The caller stopped the run.
    Stopped,
}

/// An error whose message names the cause and, where there is one, the way out.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// The budget that the message names, if planning under it may still ask for more.
    least_budget: Option<usize>,
}

/// A result with einstream's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: printable(message.into()), cause: None, least_budget: None }
    }

    /// An error of the caller's own, such as one in a function that computes an operand. It comes
    /// back as the [`source`](std::error::Error::source) of the error that ends the run.
    pub fn caused_by(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        let error = Self::new(ErrorKind::Io, cause.to_string());
        Self { cause: Some(Arc::new(cause)), ..error }
    }

    /// The broad class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Shorthands for einstream's own crates.
#[doc(hidden)]
impl Error {
    pub fn request(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Request, message)
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "stopped before the result was complete")
    }

    /// The error for a budget of `given` bytes, where `least` are needed. `advice` ends the message.
    pub fn over_budget(given: usize, least: f64, advice: &str) -> Self {
        let (unit, name) =
            if least < f64::from(4 << 20) { (1 << 10, "KiB") } else { (1 << 20, "MiB") };
        let count = (least / unit as f64).ceil() as usize;
        let message =
            format!("{}; it needs --memory {count}{name} or more{advice}", too_small(given));
        Self {
            least_budget: Some(count.saturating_mul(unit)),
            ..Self::new(ErrorKind::Memory, message)
        }
    }

    /// The budget that an [`over_budget`](Self::over_budget) error names.
    pub fn least_budget(&self) -> Option<usize> {
        self.least_budget
    }

    /// The same error, said of a budget of `given` bytes, and with a need that is known to be enough.
    pub fn settled(self, given: usize) -> Self {
        let need = self.message.split_once("; ").map_or("", |(_, need)| need);
        Self::new(self.kind, format!("{}; {need}", too_small(given)))
    }

    pub fn io(kind: ErrorKind, action: &str, path: &Path, cause: &io::Error) -> Self {
        let advice = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "; free some space or choose another disk"
            }
            _ => "",
        };
        Self::new(kind, format!("cannot {action} {}: {cause}{advice}", path.display()))
    }

    /// The same error, followed by what to do about it.
    pub fn advising(self, advice: &str) -> Self {
        Self { message: printable(format!("{}; {advice}", self.message)), ..self }
    }

    /// The same error, said to have happened in `place`.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: printable(format!("{place}: {}", self.message)), ..self }
    }
}

fn too_small(budget: usize) -> String {
    format!("a memory budget of {} is too small for this job", format_size(budget as f64))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}
