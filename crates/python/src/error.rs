//! einstream's errors as Python exceptions.

use std::error::Error as _;

use einstream_tensor::{Mention, Message, OptionValue};
use pyo3::prelude::*;

/// Either side's error.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<einstream_tensor::Error> for Failure {
    /// An exception from a callback comes back as itself.
    fn from(error: einstream_tensor::Error) -> Self {
        if let Some(raised) = crate::progress::take_raised_while_waiting() {
            return Self(raised);
        }
        Python::attach(|py| {
            if let Some(original) = error.source().and_then(|cause| cause.downcast_ref::<PyErr>()) {
                return Self(original.clone_ref(py));
            }
            let arguments = (format!("{:?}", error.kind()), with_keywords(error.message()));
            let made = py
                .import("einstream._errors")
                .and_then(|errors| errors.call_method1("from_native", arguments));
            Self(made.map_or_else(|failure| failure, PyErr::from_value))
        })
    }
}

/// `message` with its options spelled as Python's keywords, such as `memory="4MiB"`.
pub fn with_keywords(message: &Message) -> String {
    message.spelled(|Mention { option, value }| {
        let name = option.name();
        match value {
            Some(OptionValue::Text(text)) => format!("{name}=\"{text}\""),
            Some(OptionValue::Number(number)) => format!("{name}={number}"),
            None if option.is_switch() => format!("{name}=True"),
            None => format!("{name}="),
        }
    })
}
