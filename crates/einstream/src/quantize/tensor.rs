//! A quantized tensor in memory.

use std::fmt;

use einstream_plan::NodeKind;
use einstream_quant::{Format, MAGIC, Quantized, Sections, read_header, write_header};
use einstream_store::{QuantizedMemory, Source};
use einstream_tensor::{ArrayInfo, Block, IndexMap, Layout, Medium, Region, ViewMut, format_shape};

use super::storing::{put_header, put_parts, store};
use super::{Quantization, Quantizer};
use crate::tensor::file::check_unchanged;
use crate::{DType, Error, Location, Operand, Result, Tensor};

/// Packed codes with their scales, which a [`Quantizer`] makes. Cloning is cheap.
///
/// As an operand or as a [`Tensor`] it is decoded piece by piece, never whole. Arithmetic,
/// reductions and views go through [`tensor`](Self::tensor), and a quantizer takes their result back.
#[derive(Clone)]
pub struct QuantizedTensor(pub(crate) Quantized);

/// The number of each element of an array as it is stored.
struct Numbers(ArrayInfo, Layout);

impl Source for Numbers {
    fn info(&self) -> &ArrayInfo {
        &self.0
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let own = self.1.slice(region);
        for index in Region::whole(&region.shape).indices() {
            into.bytes[into.layout.position(&index)..][..8]
                .copy_from_slice(&(own.position(&index) as u64).to_ne_bytes());
        }
        Ok(0)
    }
}

impl QuantizedTensor {
    /// Loads the quantized tensor at `location`. [`Tensor::open`] streams it instead.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        Self::from_tensor(&Tensor::open(location)?)
    }

    /// The codes of a quantized tensor, or of a slice, a reshape or a transpose of one. The values
    /// stay the same, if need be with more scales; only the rotated format is quantized anew.
    pub fn from_tensor(tensor: &Tensor<'_>) -> Result<Self> {
        let tensor = &tensor.refreshed()?;
        let (mut base, mut maps) = (tensor, Vec::new());
        while let (NodeKind::View(map), [inner]) = (&base.node().kind, base.arguments()) {
            maps.insert(0, map.clone());
            base = inner;
        }
        let coded = base.source().and_then(Source::quantized);
        let mut whole = coded
            .ok_or_else(|| base.blamed(Error::request("the tensor is not quantized")))?
            .load()?;
        check_unchanged(std::slice::from_ref(base), false)?;
        while let Some(IndexMap::Axes(axes)) = maps.first()
            && let Some(axes) = axes
                .iter()
                .copied()
                .collect::<Option<Vec<_>>>()
                .filter(|axes| axes.len() == whole.descriptor().shape.len())
        {
            whole = whole.transposed(&axes);
            maps.remove(0);
        }
        if maps.is_empty() {
            return Ok(Self(whole));
        }
        let (descriptor, region) = (whole.descriptor(), Region::whole(tensor.shape()));
        let info = ArrayInfo::new(DType::U64, &descriptor.shape, Medium::Plain);
        let numbers = Numbers(info, Layout::dense(DType::U8, &descriptor.shape, &descriptor.order));
        let (view, mut indices) =
            (einstream_store::view(&numbers, &maps), vec![0u64; region.len()]);
        let into = ViewMut {
            bytes: bytemuck::cast_slice_mut(&mut indices),
            layout: Layout::row_major(DType::U64, &region.shape),
        };
        view.read(&region, into, &mut vec![0; view.info().workspace_bytes])?;
        match whole.select(tensor.shape(), &indices) {
            Some(selected) => selected.map(Self),
            None => Self(whole).requantize(tensor),
        }
    }

    /// `value` in this tensor's format and sizes, with scales of its own.
    pub fn requantize<'a>(&self, value: impl Into<Operand<'a>>) -> Result<Self> {
        let (value, own) = (value.into().resolve(self.dtype())?, self.quantization());
        let quantizer = Quantizer::new(own.format).asymmetric(own.asymmetric);
        let is_alike = value.shape() == self.shape();
        match own.format {
            Format::Rotated if !is_alike => quantizer.at_rate((16.0 * own.bits) as usize),
            Format::Rotated => quantizer.per(own.per).at_rate((16.0 * own.bits) as usize),
            Format::Mixed if is_alike => quantizer.per(own.per).widths(self.widths()),
            _ => quantizer.per(own.per),
        }
        .quantize(value)
    }

    /// The values, as a lazy tensor.
    pub fn tensor(&self) -> Tensor<'static> {
        Tensor::from_source(QuantizedMemory::from(self.0.clone()))
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.descriptor().shape
    }

    /// The float type that it was made from, and that it counts as.
    pub fn dtype(&self) -> DType {
        self.0.descriptor().dtype
    }

    /// Its format, size and error.
    pub fn quantization(&self) -> Quantization {
        Quantization::of(self.0.descriptor())
    }

    /// One code for each element, in row-major order.
    pub fn codes(&self) -> Vec<i32> {
        self.0.codes()
    }

    /// The codes as they are stored.
    pub fn packed(&self) -> &[u8] {
        self.0.parts().codes
    }

    /// The shape of the scales and of the zero points.
    pub fn scale_shape(&self) -> Vec<usize> {
        self.0.descriptor().scale_layout().shape.to_vec()
    }

    /// The scales, in row-major order.
    pub fn scales(&self) -> Vec<f64> {
        self.0.parameters().0
    }

    /// The code that stands for zero under each scale of an integer format; zero for the others.
    pub fn zero_points(&self) -> Vec<i32> {
        self.0.parameters().1
    }

    /// The bits of each channel in the mixed format; empty for the others.
    pub fn widths(&self) -> Vec<u8> {
        self.0.descriptor().widths()
    }

    /// The bytes that it has in a file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let ((mut bytes, sections), parts) = (write_header(self.0.descriptor()), self.0.parts());
        for (section, part) in [
            (sections.scales, parts.scales),
            (sections.zero_points, parts.zero_points),
            (sections.codes, parts.codes),
        ] {
            bytes.resize(section.start, 0);
            bytes.extend_from_slice(part);
        }
        bytes
    }

    /// What [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(Error::input("these are not the bytes of a quantized tensor"));
        }
        let (descriptor, Sections { codes, scales, zero_points }) =
            read_header(bytes.len(), &|range| Ok(bytes[range].into()))?;
        let [codes, scales, zero_points] = [codes, scales, zero_points].map(|range| {
            Block::new(range.len()).map(|mut block| {
                block.copy_from_slice(&bytes[range]);
                block
            })
        });
        Quantized::new(descriptor, [codes?, scales?, zero_points?]).map(Self)
    }

    /// Writes it to a file, where it appears only when it is whole.
    pub fn save(&self, location: impl Into<Location>, overwrite: bool) -> Result<()> {
        let descriptor = self.0.descriptor();
        let (sections, spans) =
            (write_header(descriptor).1, descriptor.spans(0..descriptor.count()));
        let write = |sink: &dyn einstream_store::Sink| {
            put_header(sink, descriptor)
                .and_then(|()| put_parts(sink, &sections, &spans, &self.0.parts()))
        };
        store(&location.into(), descriptor, overwrite, write).map(drop)
    }
}

impl From<&QuantizedTensor> for Tensor<'_> {
    fn from(tensor: &QuantizedTensor) -> Self {
        Tensor::from_source(QuantizedMemory::from(tensor.0.clone()))
    }
}

impl fmt::Debug for QuantizedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Quantization { format, per, dtype, .. } = self.quantization();
        write!(
            f,
            "QuantizedTensor(shape={}, dtype={dtype}, format={format}, per={per})",
            format_shape(self.shape())
        )
    }
}
