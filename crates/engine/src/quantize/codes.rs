//! Quantized tensors in memory: getting them from tensors and bytes, and back.

use std::sync::OnceLock;

use einstream_plan::NodeKind;
use einstream_quant::{Format, MAGIC, Per, Quantized, Scheme, read_header, write_header};
use einstream_store::{Backing, LoadedBlocks, Location, QuantizedMemory, Source};
use einstream_tensor::{
    Allocation, ArrayInfo, DType, Error, IndexMap, Layout, Medium, Region, Result, ViewMut,
};

use super::storing::{self, SectionWriter};
use super::{Quantization, Quantizer};
use crate::tensor::{Operand, Tensor};

/// The rotated format's size is counted in sixteenths of a bit.
const RATE_PER_BIT: f64 = 16.0;

/// Elements in one of its blocks.
const ROTATED_BLOCK: usize = 256;

/// The values of `codes`, as a lazy tensor.
pub fn tensor_of(codes: &Quantized) -> Tensor<'static> {
    Tensor::from_source(QuantizedMemory::from(codes.clone()))
}

/// How `tensor` is quantized, if it is a quantized array in a file or in memory.
pub fn quantization_of(tensor: &Tensor<'_>) -> Option<Quantization> {
    Some(Quantization::of(tensor.array()?.source().quantized()?.descriptor()))
}

/// The memory of the layout that products have made of `tensor`, and that is kept with it.
pub fn prepared_bytes(tensor: &Tensor<'_>) -> usize {
    match tensor.array().and_then(|array| array.source().backing()) {
        Some(Backing::Encoded(decoder)) => {
            decoder.prepared().and_then(OnceLock::get).map_or(0, |panels| panels.len())
        }
        _ => 0,
    }
}

/// The format, size and error of `codes`.
pub fn summary(codes: &Quantized) -> Quantization {
    Quantization::of(codes.descriptor())
}

/// The codes of a quantized tensor, or of a slice, a reshape or a transpose of one. The values stay the
/// same, if need be with more scales; only the rotated format is quantized anew.
pub fn from_tensor(tensor: &Tensor<'_>) -> Result<Quantized> {
    let tensor = tensor.refreshed()?;
    let mut base = &tensor;
    // The views between the array and the tensor, the innermost first.
    let mut views = Vec::new();
    while let (NodeKind::View(view), [inner]) = (&base.node().kind, base.arguments()) {
        views.insert(0, view.clone());
        base = inner;
    }
    let not_quantized = || base.blamed(Error::request("the tensor is not quantized"));
    let array = base.array().ok_or_else(not_quantized)?;
    let mut whole = array.source().quantized().ok_or_else(not_quantized)?.load()?;
    array.check_unchanged(false)?;

    // A transpose changes only the descriptor.
    while let Some(axes) = views.first().and_then(|view| permutation(view, &whole)) {
        whole = whole.transposed(&axes);
        views.remove(0);
    }
    if views.is_empty() {
        return Ok(whole);
    }
    let positions = stored_positions(&whole, &views, tensor.shape())?;
    if let Some(selected) = whole.select(tensor.shape(), &positions) {
        return selected;
    }
    let Some(kept) = whole.kept_in(tensor.shape(), &positions)? else {
        return requantize(&whole, tensor.into());
    };
    let per = Per::Block { len: ROTATED_BLOCK, axis: kept.axis as isize };
    let scheme = Scheme { per: Some(per), kept: kept.indices, ..scheme_of(&whole) };
    Quantizer { scheme, ..Quantizer::default() }.quantize(tensor.into())
}

/// A GGUF tensor's blocks in memory, if `tensor` is one in its file.
pub fn load_blocks(tensor: &Tensor<'_>) -> Result<Option<Tensor<'static>>> {
    let tensor = tensor.refreshed()?;
    let Some(array) = tensor.array() else { return Ok(None) };
    let loaded = LoadedBlocks::of(array.source());
    array.check_unchanged(false)?;
    Ok(loaded?.map(Tensor::from_source))
}

/// The order of the axes that `view` gives `codes`, if it does nothing else.
fn permutation(view: &IndexMap, codes: &Quantized) -> Option<Vec<usize>> {
    let IndexMap::Axes(axes) = view else { return None };
    let axes: Vec<usize> = axes.iter().copied().collect::<Option<_>>()?;
    (axes.len() == codes.descriptor().shape.len()).then_some(axes)
}

/// For each element of `views` of `codes`, which have `shape`: its position among the stored codes.
fn stored_positions(codes: &Quantized, views: &[IndexMap], shape: &[usize]) -> Result<Vec<u64>> {
    let descriptor = codes.descriptor();
    let all_positions = Positions {
        info: ArrayInfo::new(DType::U64, &descriptor.shape, Medium::Plain),
        stored: Layout::dense(DType::U8, &descriptor.shape, &descriptor.order),
    };
    let view = einstream_store::view(&all_positions, views);
    let region = Region::whole(shape);
    let mut positions = vec![0u64; region.len()];
    let layout = Layout::row_major(DType::U64, shape);
    let into = ViewMut { bytes: bytemuck::cast_slice_mut(&mut positions), layout };
    view.read(&region, into, &mut vec![0; view.info().workspace_bytes])?;
    Ok(positions)
}

/// The array in which each element is its own position in the stored order.
struct Positions {
    info: ArrayInfo,
    /// With elements of one byte, so that an offset is a position.
    stored: Layout,
}

impl Source for Positions {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let stored = self.stored.slice(region);
        for index in Region::whole(&region.shape).indices() {
            let position = (stored.position(&index) as u64).to_ne_bytes();
            into.bytes[into.layout.position(&index)..][..position.len()].copy_from_slice(&position);
        }
        Ok(0)
    }
}

/// The format of `model`, and its way of sharing scales.
fn scheme_of(model: &Quantized) -> Scheme {
    let Quantization { format, per, asymmetric, bits, .. } = summary(model);
    Scheme {
        format: Some(format),
        per: Some(per),
        is_asymmetric: asymmetric,
        rate: (format == Format::Rotated).then_some((RATE_PER_BIT * bits) as usize),
        ..Scheme::default()
    }
}

/// `value` in the format and the sizes of `model`, with scales of its own.
pub fn requantize(model: &Quantized, value: Operand<'_>) -> Result<Quantized> {
    let Quantization { format, per, dtype, .. } = summary(model);
    let descriptor = model.descriptor();
    let value = value.resolve(dtype)?;
    let is_alike = value.shape() == &descriptor.shape[..];
    let mut scheme = scheme_of(model);
    if format == Format::Rotated {
        // Its blocks were chosen to suit the shape.
        scheme.per = scheme.per.filter(|_| is_alike);
    }
    if is_alike && !descriptor.kept().is_empty() {
        scheme.kept = descriptor.kept().to_vec();
        // A transposed tensor with one scale would be stored anew in another order, and keep the wrong axis.
        let order = &descriptor.order;
        if per == Per::Tensor && !order.is_sorted() {
            let mut back: Vec<usize> = (0..order.len()).collect();
            back.sort_by_key(|&place| order[place]);
            let stored = requantize(&model.transposed(order), value.transpose(order)?.into())?;
            return Ok(stored.transposed(&back));
        }
    }
    if format == Format::Mixed && is_alike {
        scheme.widths = Some(model.descriptor().widths());
    }
    Quantizer { scheme, ..Quantizer::default() }.quantize(value.into())
}

/// The bytes that `codes` have in a file.
pub fn to_bytes(codes: &Quantized) -> Vec<u8> {
    let (mut bytes, sections) = write_header(codes.descriptor());
    for (section, part) in sections.each().into_iter().zip(codes.parts().each()) {
        bytes.resize(section.start, 0);
        bytes.extend_from_slice(part);
    }
    bytes
}

/// What [`to_bytes`] was given.
pub fn from_bytes(bytes: &[u8]) -> Result<Quantized> {
    if !bytes.starts_with(MAGIC) {
        return Err(Error::input("these are not the bytes of a quantized tensor"));
    }
    let (descriptor, sections) = read_header(bytes.len(), &|range| Ok(bytes[range].into()))?;
    let copy = |section: &[u8]| -> Result<Allocation> {
        let mut copied = Allocation::new(section.len())?;
        copied.copy_from_slice(section);
        Ok(copied)
    };
    let [scales, zero_points, kept, codes] = sections.each().map(|section| copy(&bytes[section]));
    Quantized::new(descriptor, [scales?, zero_points?, kept?, codes?])
}

/// Writes `codes` to a file, where they appear only when they are whole.
pub fn save(codes: &Quantized, location: &Location, overwrite: bool) -> Result<()> {
    let descriptor = codes.descriptor();
    storing::store(location, descriptor, overwrite, |sink| {
        let mut workspace = vec![0; sink.info().workspace_bytes];
        let mut writer = SectionWriter::new(sink, descriptor, &mut workspace);
        writer.put_header(descriptor)?;
        writer.put_parts(&descriptor.spans(0..descriptor.count()), &codes.parts())
    })?;
    Ok(())
}
