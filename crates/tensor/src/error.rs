//! The one error type.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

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
}

/// A result with einstream's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), cause: None }
    }

    /// An error of the caller's own, such as one in a function that computes an operand. It comes
    /// back as the [`source`](std::error::Error::source) of the error that ends the run.
    pub fn caused_by(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { kind: ErrorKind::Io, message: cause.to_string(), cause: Some(Arc::new(cause)) }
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
        Self { message: format!("{}; {advice}", self.message), ..self }
    }

    /// The same error, said to have happened in `place`.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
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
