//! Arrays whose values exist: in a file, in memory, or from a function that computes any box.

mod file;
pub mod function;
mod joined;

use std::sync::Arc;

use einstream_store::{Backing, Location, Memory, Source};
use einstream_tensor::{
    ArrayInfo, DType, Error, ErrorKind, Layout, Region, Result, ViewMut, checked_bytes,
};

pub use file::InFile;
pub use joined::{Joined, Part};

/// A source of values, and where they come from. Cloning is cheap.
#[derive(Clone)]
pub struct Array<'a>(Arc<Shared<'a>>);

struct Shared<'a> {
    source: Box<dyn Source + 'a>,
    file: Option<Box<InFile>>,
    joined: Option<Arc<Joined<'a>>>,
}

impl<'a> Array<'a> {
    /// Whether `other` is a clone of it.
    pub(crate) fn is(&self, other: &Array<'_>) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.0), Arc::as_ptr(&other.0))
    }

    /// The array that `source` reads, which is not in a file that could change.
    pub fn from_source(source: impl Source + 'a) -> Self {
        Self(Arc::new(Shared { source: Box::new(source), file: None, joined: None }))
    }

    /// The elements that `layout` describes within `bytes`, used where they lie.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'a, layout: Layout) -> Result<Self> {
        checked_bytes(layout.dtype, &layout.shape)?;
        Ok(Self::from_source(Memory::new(bytes, layout)?))
    }

    /// An array like `info` that is not written yet. It can be planned on, but not read.
    pub fn stand_in(info: &ArrayInfo) -> Self {
        Self::from_source(StandIn(info.clone()))
    }

    /// What reads it.
    pub fn source(&self) -> &dyn Source {
        &*self.0.source
    }

    /// Its shape and storage, and the type that reading gives.
    pub fn info(&self) -> &ArrayInfo {
        self.source().info()
    }

    /// The type that it counts as. Codes that were made from narrow floats count as those floats,
    /// although reading decodes them to `f32`.
    pub fn dtype(&self) -> DType {
        match self.source().quantized() {
            Some(coded) => coded.descriptor().dtype,
            None => self.info().dtype,
        }
    }

    /// Where it was opened, if it is in a file.
    pub fn file(&self) -> Option<&InFile> {
        self.0.file.as_deref()
    }

    /// Where it is stored, as the user wrote it.
    pub fn location(&self) -> Option<&Location> {
        self.file().map(|file| &file.location)
    }

    /// Its bytes and their layout, if it is plain elements in memory.
    pub fn memory(&self) -> Option<(&[u8], &Layout)> {
        match self.source().backing()? {
            Backing::Memory(bytes) => Some((bytes, self.info().layout.as_ref()?)),
            _ => None,
        }
    }

    /// Whether any of its values are computed on demand.
    pub fn is_function(&self) -> bool {
        self.leaves().any(|leaf| {
            let source = leaf.source();
            leaf.file().is_none() && source.backing().is_none() && source.quantized().is_none()
        })
    }

    /// `error`, said to be about this array if it is about its values and the array has a location.
    pub fn blamed(&self, error: Error) -> Error {
        match self.location() {
            Some(location) if error.kind() == ErrorKind::Request => error.within(location),
            _ => error,
        }
    }
}

struct StandIn(ArrayInfo);

impl Source for StandIn {
    fn info(&self) -> &ArrayInfo {
        &self.0
    }

    fn read(&self, _: &Region, _: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        Err(Error::request("the result is not written yet"))
    }
}
