//! Writing a quantized tensor as an array of bytes.

use einstream_quant::{Descriptor, Encoder, Parts, Sections, Spans, Workers, write_header};
use einstream_store::{Claim, Destination, Sink, WriteOptions, check_space, folder_of};
use einstream_tensor::{Layout, Region, View};

use super::Quantization;
use super::reader::Reader;
use crate::{DType, Location, Result, Tensor};

/// The bytes that a tensor takes in a file.
pub fn stored_len(descriptor: &Descriptor) -> usize {
    write_header(descriptor).1.codes.end
}

pub fn destination(location: &Location, len: usize, overwrite: bool) -> Result<Destination> {
    Destination::new(
        location,
        DType::U8,
        &[len],
        &WriteOptions { overwrite, ..WriteOptions::default() },
    )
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
    sink.commit(&|_| claim.check())?;
    Tensor::open(destination.location())
}

fn put(sink: &dyn Sink, start: usize, bytes: &[u8]) -> Result<()> {
    let data = View { bytes, layout: Layout::row_major(DType::U8, &[bytes.len()]) };
    sink.write(
        &Region::new(&[start], &[bytes.len()]),
        &data,
        &mut vec![0; sink.info().workspace_bytes],
    )
    .map(drop)
}

/// Writes some parts of a tensor where they belong.
pub fn put_parts(
    sink: &dyn Sink,
    sections: &Sections,
    spans: &Spans,
    parts: &Parts<'_>,
) -> Result<()> {
    put(sink, sections.scales.start + spans.scales.start, parts.scales)?;
    put(sink, sections.zero_points.start + spans.zero_points.start, parts.zero_points)?;
    put(sink, sections.codes.start + spans.codes.start, parts.codes)
}

/// Writes all that comes before the parts, and zeros between them.
pub fn put_header(sink: &dyn Sink, descriptor: &Descriptor) -> Result<()> {
    let (mut header, sections) = write_header(descriptor);
    header.resize(sections.scales.start, 0);
    put(sink, 0, &header)?;
    let gaps = [
        sections.scales.end..sections.zero_points.start,
        sections.zero_points.end..sections.codes.start,
    ];
    gaps.into_iter().try_for_each(|gap| put(sink, gap.start, &vec![0; gap.len()]))
}

/// Quantizes all of `reader` into `sink`.
pub fn stream(
    encoder: Encoder,
    reader: &mut Reader<'_>,
    sink: &dyn Sink,
    workers: Workers<'_>,
) -> Result<Quantization> {
    let sections = write_header(&encoder.descriptor()).1;
    let descriptor =
        encoder.stream(reader, workers, |spans, parts| put_parts(sink, &sections, spans, parts))?;
    put_header(sink, &descriptor).map(|()| Quantization::of(&descriptor))
}
