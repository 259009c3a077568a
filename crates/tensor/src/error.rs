//! The one error type.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use crate::{Message, OptionName, format_size, message};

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
    message: Message,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// Set while the budget that the message names is a guess: planning under it may ask for more.
    shortfall: Option<Box<Shortfall>>,
}

/// What a job needs, where its budget is too small.
#[derive(Clone, Debug)]
struct Shortfall {
    least_budget_bytes: usize,
    /// The part of the message that asks for that much.
    demand: Message,
}

/// A result with einstream's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::of_kind(kind, message.into())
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
    /// An error whose message may name options.
    pub fn of_kind(kind: ErrorKind, message: impl Into<Message>) -> Self {
        Self { kind, message: message.into(), cause: None, shortfall: None }
    }

    pub fn request(message: impl Into<Message>) -> Self {
        Self::of_kind(ErrorKind::Request, message)
    }

    pub fn input(message: impl Into<Message>) -> Self {
        Self::of_kind(ErrorKind::Input, message)
    }

    /// The message, for a front end that spells options in its own way.
    pub fn message(&self) -> &Message {
        &self.message
    }

    pub fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "stopped before the result was complete")
    }

    /// The error for a budget of `given` bytes, where `least` are needed. `advice` ends the message.
    pub fn over_budget(given: usize, least: f64, advice: impl Into<Message>) -> Self {
        let (unit_bytes, unit) =
            if least < f64::from(4 << 20) { (1 << 10, "KiB") } else { (1 << 20, "MiB") };
        let count = (least / unit_bytes as f64).ceil() as usize;
        let budget = OptionName::Memory.set_to(format_args!("{count}{unit}"));
        let shortfall = Shortfall {
            least_budget_bytes: count.saturating_mul(unit_bytes),
            demand: message!("it needs ", budget, " or more", advice),
        };
        let error = too_small(given, &shortfall);
        Self { shortfall: Some(Box::new(shortfall)), ..error }
    }

    /// The budget that an [`over_budget`](Self::over_budget) error names.
    pub fn least_budget(&self) -> Option<usize> {
        self.shortfall.as_ref().map(|shortfall| shortfall.least_budget_bytes)
    }

    /// The same error, said of a budget of `given` bytes, and with a need that is known to be enough.
    pub fn settled(self, given: usize) -> Self {
        match &self.shortfall {
            Some(shortfall) => too_small(given, shortfall),
            None => self,
        }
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
    pub fn advising(self, advice: impl Into<Message>) -> Self {
        Self { message: message!(self.message, "; ", advice), ..self }
    }

    /// The same error, said to have happened in `place`.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: message!("{place}: ", self.message), ..self }
    }
}

fn too_small(budget_bytes: usize, shortfall: &Shortfall) -> Error {
    let budget = format_size(budget_bytes as f64);
    let refusal = message!("a memory budget of {budget} is too small for this job; ");
    Error::of_kind(ErrorKind::Memory, refusal.then(shortfall.demand.clone()))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}
