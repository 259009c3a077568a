//! Quantized tensors as sources: in memory, or as an array of bytes in any format.

use std::ops::Range;

use einstream_quant::{
    Descriptor, Excerpt, MAGIC, Parts, Quantized, Real, Sections, Spans, read_header,
};
use einstream_tensor::{
    Allocation, ArrayInfo, DType, Encoded, Error, Layout, LineFormat, Medium, Region, Result,
    ViewMut,
};

use crate::formats::Opened;
use crate::formats::decoded::{self, RUN_LEN, read_runs};
use crate::{Backing, Location, Source, StoredLines};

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
    line_format: Option<LineFormat>,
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
    let line_format = descriptor.line_format();
    let stored = Stored { bytes: opened.source, descriptor, sections, line_format, name, info };
    Ok(Opened { source: Box::new(stored), stored_share: 1.0, ..opened })
}

impl Stored {
    /// Decodes the elements from `start` on. Returns the bytes read.
    fn decode<T: Real>(&self, start: usize, into: &mut [T], workspace: &mut [u8]) -> Result<u64> {
        let spans = self.descriptor.spans(start..start + into.len());
        if spans.bytes() > CODE_BYTES {
            // Short rows take a whole block or a scale each.
            let (first, second) = into.split_at_mut(into.len() / 2);
            return Ok(self.decode(start, first, workspace)?
                + self.decode(start + first.len(), second, workspace)?);
        }
        let (room, workspace) = workspace.split_at_mut(CODE_BYTES);
        let total = self.read_spans(&spans, room, workspace)?;
        self.descriptor.decode(&Parts::within(room, &spans), start, into);
        Ok(total)
    }

    /// Reads `spans` one after another into `room`. Returns the bytes read.
    fn read_spans(&self, spans: &Spans, mut room: &mut [u8], workspace: &mut [u8]) -> Result<u64> {
        let mut total = 0;
        for (span, section) in spans.each().into_iter().zip(self.sections.each()) {
            let bytes = room.split_off_mut(..span.len()).expect("there is room for the spans");
            if !bytes.is_empty() {
                total += read(&*self.bytes, section.start + span.start, bytes, workspace)?;
            }
        }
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

    fn lines(&self) -> Option<&dyn StoredLines> {
        self.line_format.is_some().then_some(self)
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
        let [scales, zero_points, kept, codes] =
            self.sections.each().map(|range| read_bytes(&*self.bytes, range));
        Quantized::new(self.descriptor.clone(), [scales?, zero_points?, kept?, codes?])
            .map_err(|error| Error::input(format!("{} is damaged: {error}", self.name)))
    }
}

impl StoredLines for Stored {
    fn format(&self) -> &LineFormat {
        self.line_format.as_ref().expect("only an array that has lines offers them")
    }

    fn bytes(&self, count: usize) -> usize {
        self.descriptor.spans(0..count * self.format().len).bytes()
    }

    fn workspace_bytes(&self) -> Option<usize> {
        let info = self.bytes.info();
        (info.medium == Medium::Plain).then_some(info.workspace_bytes)
    }

    fn read_lines(
        &self,
        lines: Range<usize>,
        into: &mut [u8],
        workspace: &mut [u8],
    ) -> Result<u64> {
        let len = self.format().len;
        self.read_spans(&self.descriptor.spans(lines.start * len..lines.end * len), into, workspace)
    }

    fn decoder<'a>(&'a self, lines: Range<usize>, bytes: &'a [u8]) -> Box<dyn Encoded + 'a> {
        Box::new(Excerpt::new(&self.descriptor, self.format(), lines, bytes))
    }
}
