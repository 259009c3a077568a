//! Writing a quantized tensor as an array of bytes: a header, the scales, the zero points, any kept floats,
//! the codes.

use einstream_quant::{Descriptor, Encoder, Parts, Sections, Spans, write_header};
use einstream_runtime::Pass;
use einstream_store::{Claim, Destination, Location, Sink, WriteOptions, check_space, folder_of};
use einstream_tensor::{DType, Layout, Region, Result, View};

use super::reader::Reader;
use crate::tensor::Tensor;

fn sections_of(descriptor: &Descriptor) -> Sections {
    let (_, sections) = write_header(descriptor);
    sections
}

/// The bytes that a tensor takes in a file.
pub fn stored_len(descriptor: &Descriptor) -> usize {
    sections_of(descriptor).codes.end
}

/// The output for an array of `len` bytes.
pub fn destination(location: &Location, len: usize, overwrite: bool) -> Result<Destination> {
    let storage = WriteOptions { overwrite, ..WriteOptions::default() };
    Destination::new(location, DType::U8, &[len], &storage)
}

/// Has `write` fill the array of bytes for a tensor, and puts that in place.
pub fn store(
    location: &Location,
    descriptor: &Descriptor,
    overwrite: bool,
    write: impl FnOnce(&dyn Sink) -> Result<()>,
) -> Result<Tensor<'static>> {
    let destination = destination(location, stored_len(descriptor), overwrite)?;
    check_space(folder_of(location.path()), destination.needed_bytes(false), "the result")?;
    let claim = Claim::take(destination.location())?;
    let sink = destination.begin(&claim, false)?;
    write(&*sink)?;
    claim.publish(sink)?;
    Tensor::open(destination.location())
}

/// Writes the parts of one tensor where they belong in its array of bytes.
pub struct SectionWriter<'a> {
    sink: &'a dyn Sink,
    sections: Sections,
    /// As large as the sink asks.
    workspace: &'a mut [u8],
}

impl<'a> SectionWriter<'a> {
    pub fn new(sink: &'a dyn Sink, descriptor: &Descriptor, workspace: &'a mut [u8]) -> Self {
        Self { sink, sections: sections_of(descriptor), workspace }
    }

    /// Quantizes all of `reader` into `sink`.
    pub fn stream(
        sink: &dyn Sink,
        encoder: Encoder,
        reader: &mut Reader<'_>,
        pass: &Pass,
    ) -> Result<Descriptor> {
        let mut workspace = pass.pool().take(sink.info().workspace_bytes, "writing")?;
        let mut writer = SectionWriter::new(sink, &encoder.descriptor(), &mut workspace);
        let descriptor =
            encoder.stream(reader, pass, |spans, parts| writer.put_parts(spans, parts))?;
        // The header comes last, because it has the measured error.
        writer.put_header(&descriptor)?;
        Ok(descriptor)
    }

    /// Writes `parts`, which are the bytes `spans` of their sections.
    pub fn put_parts(&mut self, spans: &Spans, parts: &Parts<'_>) -> Result<()> {
        for ((section, span), part) in
            self.sections.each().into_iter().zip(spans.each()).zip(parts.each())
        {
            self.put(section.start + span.start, part)?;
        }
        Ok(())
    }

    /// Writes all that comes before the sections, and zeros between them.
    pub fn put_header(&mut self, descriptor: &Descriptor) -> Result<()> {
        let (mut header, Sections { scales, zero_points, kept, codes }) = write_header(descriptor);
        header.resize(scales.start, 0);
        self.put(0, &header)?;
        for gap in
            [scales.end..zero_points.start, zero_points.end..kept.start, kept.end..codes.start]
        {
            self.put(gap.start, &vec![0; gap.len()])?;
        }
        Ok(())
    }

    fn put(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        let region = Region::new(&[start], &[bytes.len()]);
        let data = View { bytes, layout: Layout::row_major(DType::U8, &region.shape) };
        self.sink.write(&region, &data, self.workspace).map(drop)
    }
}
