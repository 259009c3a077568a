//! What a format gives back when it has opened an array.

use einstream_tensor::Result;

use super::cf::{self, Decoding};
use super::quantized;
use crate::bytes::Object;
use crate::{Location, Origin, Source};

/// Hears of each array of a file: its name, and the array or why it cannot be read.
pub type Visitor<'a> = &'a mut dyn FnMut(Option<String>, Result<Opened>);

/// What a command may take beside its budget leaves room for this much of a file's header.
const FREE_HEADER_BYTES: usize = 4 << 20;

/// The part of the budget that is set aside for a header which takes `bytes` in memory.
pub fn header_charge(bytes: usize) -> usize {
    bytes.saturating_sub(FREE_HEADER_BYTES)
}

/// An array, and what `info` says of it besides.
pub struct Opened {
    pub source: Box<dyn Source>,
    /// The names of the filters that its chunks went through.
    pub filters: Vec<String>,
    /// The share of its chunks that are in the file.
    pub stored_share: f64,
    /// What a user should know about how it is read.
    pub note: Option<&'static str>,
    /// What its stored numbers stand for, if not for themselves.
    pub decoding: Option<Decoding>,
    /// The name of each axis, if the file gives any.
    pub dimensions: Vec<Option<String>>,
    /// The files that its values come from.
    pub origins: Vec<Origin>,
    /// Whether its values are those of arrays with other names, as through a link.
    pub is_indirect: bool,
    /// The [charge](header_charge) for what was read to find it.
    pub header_bytes: usize,
}

impl Opened {
    /// An array that has no file of its own.
    pub fn new(source: Box<dyn Source>) -> Self {
        Self {
            source,
            filters: Vec::new(),
            stored_share: 1.0,
            note: None,
            decoding: None,
            dimensions: Vec::new(),
            origins: Vec::new(),
            is_indirect: false,
            header_bytes: 0,
        }
    }

    /// An array whose values come from `file`.
    pub fn in_file(source: impl Source + 'static, file: &dyn Object) -> Self {
        Self { origins: file.origin().into_iter().collect(), ..Self::new(Box::new(source)) }
    }

    /// The array as its writer meant it: unpacked, masked or dequantized.
    pub fn interpreted(mut self, location: &Location) -> Result<Self> {
        match self.decoding.take() {
            Some(decoding) => {
                Ok(Self { source: decoding.apply(self.source), note: Some(cf::NOTE), ..self })
            }
            None => quantized::interpret(self, location),
        }
    }
}
