//! Quantized tensors as sources: in memory, or as an array of bytes in any format.

use std::ops::Range;

use einstream_quant::{Descriptor, MAGIC, Parts, Quantized, Real, Sections, read_header};
use einstream_tensor::{Allocation, ArrayInfo, DType, Error, Layout, Region, Result, ViewMut};

use crate::formats::Opened;
use crate::formats::decoded::{self, RUN_LEN, read_runs};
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
pub struct QuantizedMemory {
    tensor: Quantized,
    info: ArrayInfo,
}

impl From<Quantized> for QuantizedMemory {
    fn from(tensor: Quantized) -> Self {
        let info = ArrayInfo { index_bytes: 0, ..tensor.descriptor().info() };
        Self { tensor, info }
    }
}

impl Coded for QuantizedMemory {
    fn descriptor(&self) -> &Descriptor {
        self.tensor.descriptor()
    }

    fn load(&self) -> Result<Quantized> {
        Ok(self.tensor.clone())
    }
}

impl Source for QuantizedMemory {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(Backing::Encoded(&self.tensor))
    }

    fn quantized(&self) -> Option<&dyn Coded> {
        Some(self)
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        Backing::Encoded(&self.tensor).read(
            self.descriptor().layout().slice(region),
            into,
            workspace,
        )
    }
}

/// A quantized tensor in an array of bytes: a header, then sections of codes, scales and zero points.
struct Stored {
    bytes: Box<dyn Source>,
    descriptor: Descriptor,
    sections: Sections,
    /// What messages call it.
    name: String,
    info: ArrayInfo,
}

/// Reads the bytes from `start` on of an array of bytes.
fn read(source: &dyn Source, start: usize, into: &mut [u8], workspace: &mut [u8]) -> Result<u64> {
    let region = Region::new(&[start], &[into.len()]);
    let layout = Layout::row_major(DType::U8, &[into.len()]);
    source.read(&region, ViewMut { bytes: into, layout }, workspace)
}

fn read_bytes(source: &dyn Source, range: Range<usize>) -> Result<Allocation> {
    let mut bytes = Allocation::new(range.len())?;
    read(source, range.start, &mut bytes, &mut vec![0; source.info().workspace_bytes])
        .map(|_| bytes)
}

/// `opened` as the tensor that it holds, if it is the bytes of a quantized one.
pub fn interpret(opened: Opened, location: &Location) -> Result<Opened> {
    /// An array with larger chunks is not ours, and is not worth decoding one to be sure.
    const MAX_WORKSPACE_BYTES: usize = 16 << 20;
    let source = &*opened.source;
    let info = source.info();
    let [len] = info.shape[..] else { return Ok(opened) };
    if info.dtype != DType::U8 || len < MAGIC.len() || info.workspace_bytes > MAX_WORKSPACE_BYTES {
        return Ok(opened);
    }
    if source.is_slow_to_start()
        || !read_bytes(source, 0..MAGIC.len()).is_ok_and(|start| *start == *MAGIC)
    {
        return Ok(opened);
    }
    let (descriptor, sections) = read_header(len, &|range| Ok(read_bytes(source, range)?.to_vec()))
        .map_err(|error| error.within(location))?;
    let mut values = descriptor.info();
    values.index_bytes += info.index_bytes;
    let info = decoded::describe(values, CODE_BYTES + info.workspace_bytes);
    let name = location.to_string();
    let stored = Stored { bytes: opened.source, descriptor, sections, name, info };
    Ok(Opened { source: Box::new(stored), stored_share: 1.0, ..opened })
}

impl Stored {
    /// Decodes the elements from `start` on. Returns the bytes read.
    fn decode<T: Real>(&self, start: usize, into: &mut [T], workspace: &mut [u8]) -> Result<u64> {
        let spans = self.descriptor.spans(start..start + into.len());
        if spans.codes.len() + spans.scales.len() + spans.zero_points.len() > CODE_BYTES {
            // Short rows take a whole block or a scale each.
            let (first, second) = into.split_at_mut(into.len() / 2);
            return Ok(self.decode(start, first, workspace)?
                + self.decode(start + first.len(), second, workspace)?);
        }
        let (mut room, workspace) = workspace.split_at_mut(CODE_BYTES);
        let mut total = 0;
        let mut fetch = |span: Range<usize>, section: &Range<usize>| {
            let bytes = room.split_off_mut(..span.len()).unwrap_or_default();
            if !bytes.is_empty() {
                total += read(&*self.bytes, section.start + span.start, bytes, workspace)?;
            }
            Ok::<&[u8], Error>(bytes)
        };
        let codes = fetch(spans.codes, &self.sections.codes)?;
        let scales = fetch(spans.scales, &self.sections.scales)?;
        let zero_points = fetch(spans.zero_points, &self.sections.zero_points)?;
        self.descriptor.decode(&Parts { codes, scales, zero_points }, start, into);
        Ok(total)
    }

    fn read_as<T: Real>(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let Some(layout) = &self.info.layout else {
            unreachable!("decoded elements have a layout")
        };
        read_runs::<T>(&layout.slice(region), &mut into, workspace, |start, values, workspace| {
            self.decode(start, values, workspace)
        })
    }
}

impl Source for Stored {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn quantized(&self) -> Option<&dyn Coded> {
        Some(self)
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        match self.info.dtype {
            DType::F32 => self.read_as::<f32>(region, into, workspace),
            _ => self.read_as::<f64>(region, into, workspace),
        }
    }
}

impl Coded for Stored {
    fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    fn load(&self) -> Result<Quantized> {
        let Sections { codes, scales, zero_points } = self.sections.clone();
        let [codes, scales, zero_points] =
            [codes, scales, zero_points].map(|range| read_bytes(&*self.bytes, range));
        Quantized::new(self.descriptor.clone(), [codes?, scales?, zero_points?])
            .map_err(|error| Error::input(format!("{} is damaged: {error}", self.name)))
    }
}
