//! Arrays side by side, read as one.

use einstream_store::Source;
use einstream_tensor::{ArrayInfo, Region, Result, ViewMut};

use crate::array::Array;

/// An array, and the box of the whole that it fills.
pub struct Part {
    pub region: Region,
    pub array: Array<'static>,
}

pub struct Mosaic {
    info: ArrayInfo,
    parts: Vec<Part>,
}

impl Mosaic {
    /// The array of `shape` that `parts` cover. They are stored alike, and there is one at least.
    pub fn new(shape: &[usize], parts: Vec<Part>) -> Self {
        let info = ArrayInfo {
            shape: shape.into(),
            index_bytes: parts.iter().map(|part| part.array.info().index_bytes).sum(),
            absent_millionths: 0,
            ..parts[0].array.info().clone()
        };
        Self { info, parts }
    }
}

impl Source for Mosaic {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut bytes_read = 0;
        for part in &self.parts {
            let overlap = part.region.intersect(region);
            if !overlap.is_empty() {
                let within_part = overlap.relative_to(&part.region);
                let into = into.slice(&overlap.relative_to(region));
                bytes_read += part.array.source().read(&within_part, into, workspace)?;
            }
        }
        Ok(bytes_read)
    }
}
