//! Quantized tensors as sources: in memory, or as an array of bytes in any format.

use std::ops::Range;

use einstream_quant::{Descriptor, MAGIC, Parts, Quantized, Real, Sections, read_header};
use einstream_tensor::{ArrayInfo, Block, DType, Error, Layout, Region, Result, ViewMut};

use crate::decoded::{Decoded, RUN_LEN, Runs};
use crate::format::Opened;
use crate::{Backing, Location, Source};

/// Room for the codes and the grids of a run.
const CODE_BYTES: usize = 3 * RUN_LEN;

/// A source that is a quantized tensor.
pub trait Coded {
    /// What it is.
    fn descriptor(&self) -> &Descriptor;

    /// All of it in memory.
    fn load(&self) -> Result<Quantized>;
}

/// A quantized tensor in memory, which the kernels decode as they pack.
pub struct QuantizedMemory(Quantized, ArrayInfo);

impl From<Quantized> for QuantizedMemory {
    fn from(tensor: Quantized) -> Self {
        let info = ArrayInfo { index_bytes: 0, ..tensor.descriptor().info() };
        Self(tensor, info)
    }
}

impl Coded for QuantizedMemory {
    fn descriptor(&self) -> &Descriptor {
        self.0.descriptor()
    }

    fn load(&self) -> Result<Quantized> {
        Ok(self.0.clone())
    }
}

impl Source for QuantizedMemory {
    fn info(&self) -> &ArrayInfo {
        &self.1
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(Backing::Encoded(&self.0))
    }

    fn quantized(&self) -> Option<&dyn Coded> {
        Some(self)
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        Backing::Encoded(&self.0).read(self.descriptor().layout().slice(region), into, workspace)
    }
}

struct Stored {
    bytes: Box<dyn Source>,
    descriptor: Descriptor,
    sections: Sections,
    name: String,
}

/// Reads the bytes from `start` on of an array of bytes.
fn read(source: &dyn Source, start: usize, into: &mut [u8], workspace: &mut [u8]) -> Result<u64> {
    let (region, layout) =
        (Region::new(&[start], &[into.len()]), Layout::row_major(DType::U8, &[into.len()]));
    source.read(&region, ViewMut { bytes: into, layout }, workspace)
}

fn read_block(source: &dyn Source, range: Range<usize>) -> Result<Block> {
    let mut bytes = Block::new(range.len())?;
    read(source, range.start, &mut bytes, &mut vec![0; source.info().workspace_bytes])
        .map(|_| bytes)
}

/// `opened` as the tensor that it holds, if it is the bytes of a quantized one.
pub fn interpret(opened: Opened, location: &Location) -> Result<Opened> {
    /// An array with larger chunks is not ours, and is not worth decoding one to be sure.
    const MAX_WORKSPACE_BYTES: usize = 16 << 20;
    let (info, source) = (opened.source.info(), &*opened.source);
    let len = match info.shape[..] {
        [len]
            if info.dtype == DType::U8
                && len >= MAGIC.len()
                && info.workspace_bytes <= MAX_WORKSPACE_BYTES =>
        {
            len
        }
        _ => return Ok(opened),
    };
    if source.is_slow_to_start()
        || !read_block(source, 0..MAGIC.len()).is_ok_and(|start| *start == *MAGIC)
    {
        return Ok(opened);
    }
    let (descriptor, sections) = read_header(len, &|range| Ok(read_block(source, range)?.to_vec()))
        .map_err(|error| error.within(location))?;
    let own = descriptor.info();
    let info = ArrayInfo { index_bytes: own.index_bytes + info.index_bytes, ..own };
    let stored = Stored { bytes: opened.source, descriptor, sections, name: location.to_string() };
    Ok(Opened { source: Box::new(Decoded::new(stored, info)), stored_share: 1.0, ..opened })
}

impl Runs for Stored {
    fn workspace_bytes(&self) -> usize {
        CODE_BYTES + self.bytes.info().workspace_bytes
    }

    fn decode<T: Real>(&self, start: usize, into: &mut [T], workspace: &mut [u8]) -> Result<u64> {
        let (spans, sections, mut total) =
            (self.descriptor.spans(start..start + into.len()), &self.sections, 0);
        if spans.codes.len() + spans.scales.len() + spans.zero_points.len() > CODE_BYTES {
            // Short rows take a whole block or a scale each.
            let (first, second) = into.split_at_mut(into.len() / 2);
            return Ok(self.decode(start, first, workspace)?
                + self.decode(start + first.len(), second, workspace)?);
        }
        let (mut room, workspace) = workspace.split_at_mut(CODE_BYTES);
        let mut fetch = |span: Range<usize>, section: &Range<usize>| {
            let bytes = room.split_off_mut(..span.len()).unwrap_or_default();
            if !bytes.is_empty() {
                total += read(&*self.bytes, section.start + span.start, bytes, workspace)?;
            }
            Ok::<&[u8], Error>(bytes)
        };
        let (codes, scales) =
            (fetch(spans.codes, &sections.codes)?, fetch(spans.scales, &sections.scales)?);
        let zero_points = fetch(spans.zero_points, &sections.zero_points)?;
        self.descriptor.decode(&Parts { codes, scales, zero_points }, start, into);
        Ok(total)
    }

    fn quantized(&self) -> Option<&dyn Coded> {
        Some(self)
    }
}

impl Coded for Stored {
    fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    fn load(&self) -> Result<Quantized> {
        let Sections { codes, scales, zero_points } = self.sections.clone();
        let [codes, scales, zero_points] =
            [codes, scales, zero_points].map(|range| read_block(&*self.bytes, range));
        Quantized::new(self.descriptor.clone(), [codes?, scales?, zero_points?])
            .map_err(|error| Error::input(format!("{} is damaged: {error}", self.name)))
    }
}
