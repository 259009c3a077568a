//! A quantized tensor in memory.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use einstream_kernels::Filters;
use einstream_tensor::{
    Allocation, DType, Encoded, Error, Grid, Integers, Layout, LineFormat, LineParts, Region,
    Result, View, ViewMut,
};

use crate::descriptor::Descriptor;
use crate::encode::PartsMut;
use crate::levels::Codebook;
use crate::{Encoder, Excerpt, Format, Host, Input, Parts, Scheme, bits, rotated};

/// Codes, scales and zero points. Cloning is cheap.
#[derive(Clone)]
pub struct Quantized {
    descriptor: Descriptor,
    /// In the order of [`Parts::each`].
    bytes: Arc<[Allocation; 4]>,
    line_format: Option<LineFormat>,
    /// The layout that the kernels for layers have made of it.
    prepared: Arc<OnceLock<Allocation>>,
    filters: Arc<OnceLock<Option<Filters>>>,
}

/// Room for all of a tensor's parts.
pub(crate) fn allocate(descriptor: &Descriptor) -> Result<[Allocation; 4]> {
    let spans = descriptor.spans(0..descriptor.count()).each();
    let [scales, zero_points, kept, codes] = spans.map(|span| Allocation::new(span.len()));
    Ok([scales?, zero_points?, kept?, codes?])
}

/// `values`, which `layout` describes in elements, in row-major order.
fn row_major<T: bytemuck::Pod>(values: Vec<T>, mut layout: Layout) -> Vec<T> {
    layout.dtype = if size_of::<T>() == 4 { DType::I32 } else { DType::F64 };
    layout.strides.iter_mut().for_each(|stride| *stride *= size_of::<T>() as isize);
    if layout.strides.is_sorted_by(|slower, faster| slower >= faster) || values.is_empty() {
        return values;
    }
    let mut sorted = vec![T::zeroed(); values.len()];
    ViewMut {
        bytes: bytemuck::cast_slice_mut(&mut sorted),
        layout: Layout::row_major(layout.dtype, &layout.shape),
    }
    .copy_from(&View { bytes: bytemuck::cast_slice(&values), layout });
    sorted
}

impl Quantized {
    /// Takes parts of the lengths that `descriptor` gives, and checks that they decode to numbers.
    pub fn new(descriptor: Descriptor, bytes: [Allocation; 4]) -> Result<Self> {
        let tensor = Self::trusted(descriptor, bytes);
        let descriptor = &tensor.descriptor;
        let parts = tensor.parts();
        if matches!(descriptor.format, Format::Fp8E4M3 | Format::Fp8E5M2) {
            let book = Codebook::of(descriptor.format);
            if let Some(at) =
                parts.codes.iter().position(|&code| book.values[usize::from(code)].is_nan())
            {
                return Err(Error::request(format!(
                    "code number {at} stands for NaN or an infinity"
                )));
            }
        }
        for group in 0..descriptor.groups() {
            let uniform = descriptor.uniform(group / descriptor.blocks());
            let grid = descriptor.grid(&parts, group, uniform.zero_point);
            if !grid.scale.is_finite() || !(uniform.min..=uniform.max).contains(&grid.zero_point) {
                return Err(Error::request(format!(
                    "the scale or the zero point number {group} is out of range"
                )));
            }
        }
        Ok(tensor)
    }

    pub(crate) fn trusted(descriptor: Descriptor, bytes: [Allocation; 4]) -> Self {
        Self {
            line_format: descriptor.line_format(),
            descriptor,
            bytes: Arc::new(bytes),
            prepared: Arc::default(),
            filters: Arc::default(),
        }
    }

    /// Quantizes `input`. The result does not count against the budget of `host`.
    pub fn encode(scheme: &Scheme, input: &mut dyn Input, host: &dyn Host) -> Result<Self> {
        let mut encoder = Encoder::new(scheme, input, host)?;
        let descriptor = encoder.descriptor();
        let mut bytes = allocate(&descriptor)?;
        let mut rest = PartsMut::of(&mut bytes);
        for slab in descriptor.slabs(input.slab_len()) {
            let into = rest.take(&encoder.spans(slab.clone()));
            encoder.encode(slab.clone(), input.read(&descriptor.order, slab)?, into, host)?;
        }
        Ok(Self::trusted(encoder.descriptor(), bytes))
    }

    /// A tensor of `shape` from packed `codes`, with the scales that `scheme` gives.
    pub fn from_packed(
        scheme: &Scheme,
        codes: &[u8],
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        let descriptor = scheme.describe(shape, dtype)?;
        if descriptor.format == Format::Mixed && scheme.widths.is_none() {
            return Err(Error::request("codes in the mixed format need their widths"));
        }
        if !descriptor.kept.is_empty() {
            return Err(Error::request("packed codes lack the elements that are kept as floats"));
        }
        let needed = descriptor.code_bytes();
        if codes.len() != needed {
            return Err(Error::request(format!(
                "that shape and format need {needed} bytes of codes, not {}",
                codes.len()
            )));
        }
        let fits =
            scheme.given(&descriptor)?.ok_or_else(|| Error::request("codes need their scales"))?;
        let mut bytes = allocate(&descriptor)?;
        let mut into = PartsMut::of(&mut bytes);
        into.codes.copy_from_slice(codes);
        fits.into_iter().enumerate().for_each(|(group, fit)| into.set(&descriptor, group, fit));
        Self::new(descriptor, bytes)
    }

    /// What it is.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Its bytes.
    pub fn parts(&self) -> Parts<'_> {
        self.bytes.each_ref().map(|part| &part[..]).into()
    }

    /// The same codes as the tensor whose axis `i` is this one's `axes[i]`.
    pub fn transposed(&self, axes: &[usize]) -> Self {
        Self {
            descriptor: self.descriptor.transposed(axes),
            filters: Arc::default(),
            ..self.clone()
        }
    }

    /// The codes as they are stored, signed if the format is.
    pub(crate) fn stored_codes(&self) -> Vec<i32> {
        let descriptor = &self.descriptor;
        let mut all = Vec::with_capacity(self.descriptor.count());
        let mut codes = vec![0; descriptor.columns];
        for row in 0..descriptor.rows {
            let bytes = |column| &self.parts().codes[(descriptor.bit(row, column) / 8) as usize..];
            if descriptor.format == Format::Rotated {
                for (block, to) in codes.chunks_mut(rotated::BLOCK).enumerate() {
                    let column = block * rotated::BLOCK;
                    to.copy_from_slice(
                        &descriptor.rotated_block(column).codes(bytes(column))[..to.len()],
                    );
                }
            } else {
                bits::unpack(bytes(0), 0, descriptor.bits(row), &mut codes);
            }
            let min = descriptor.uniform(row).min;
            all.extend(codes.iter().map(|&code| (i32::from(code) ^ -min) + min));
        }
        all
    }

    /// One code for each element, in row-major order.
    pub fn codes(&self) -> Vec<i32> {
        row_major(
            self.stored_codes(),
            Layout::dense(DType::U8, &self.descriptor.shape, &self.descriptor.order),
        )
    }

    pub(crate) fn group_grid(&self, group: usize) -> Grid {
        let descriptor = &self.descriptor;
        let middle = if descriptor.format.is_integer() {
            descriptor.uniform(group / descriptor.blocks()).zero_point
        } else {
            0
        };
        descriptor.grid(&self.parts(), group, middle)
    }

    /// The scales and the zero points, in row-major order of [`Descriptor::scale_layout`].
    pub fn parameters(&self) -> (Vec<f64>, Vec<i32>) {
        let layout = self.descriptor.scale_layout();
        let groups = self.descriptor.groups();
        // A tensor without elements has no groups, but the shape of its scales may not be empty.
        let all = 0..Region::whole(&layout.shape).len();
        let grids =
            all.map(|group| if group < groups { self.group_grid(group) } else { Grid::default() });
        let (scales, zero_points) = grids.map(|grid| (grid.scale, grid.zero_point)).unzip();
        (row_major(scales, layout.clone()), row_major(zero_points, layout))
    }

    /// Whether each index of the first axis has one grid of at most 256 integers, and is one run.
    pub fn is_integer_by_first_axis(&self) -> bool {
        let Descriptor { order, rows, shape, .. } = &self.descriptor;
        self.integers().is_some_and(|integers| integers.block >= integers.columns)
            && order.is_sorted()
            && (*rows == 1 || *rows == shape[0])
    }

    /// The tensor, of four axes, as the filters of a convolution, if its codes can be such.
    pub fn filters(&self) -> Option<&Filters> {
        let make = || {
            let shape: [usize; 4] = self.descriptor.shape[..]
                .try_into()
                .ok()
                .filter(|_| self.is_integer_by_first_axis())?;
            let len = self.descriptor.count() / shape[0];
            let grids: Vec<Grid> = (0..shape[0]).map(|filter| self.grid(filter * len)).collect();
            let values = self
                .stored_codes()
                .into_iter()
                .enumerate()
                .map(|(at, code)| (code - grids[at / len].zero_point) as i16);
            Some(Filters::new(
                shape,
                values.collect(),
                grids.iter().map(|grid| grid.scale).collect(),
            ))
        };
        self.filters.get_or_init(make).as_ref()
    }

    fn decode<T: crate::Real>(&self, start: usize, into: &mut [T]) {
        if let [only] = into
            && let Some(value) = self.descriptor.decode_one(&self.parts(), start)
        {
            return *only = value;
        }
        self.descriptor.decode(
            &self.parts().slice(self.descriptor.spans(start..start + into.len())),
            start,
            into,
        );
    }
}

impl Encoded for Quantized {
    fn count(&self) -> usize {
        self.descriptor.count()
    }

    fn decode_f32(&self, start: usize, into: &mut [f32]) {
        self.decode(start, into);
    }

    fn decode_f64(&self, start: usize, into: &mut [f64]) {
        self.decode(start, into);
    }

    fn integers(&self) -> Option<Integers<'_>> {
        let &Descriptor { format, columns, block, is_asymmetric, ref kept, .. } = &self.descriptor;
        let is_small_integers = format.is_integer() && matches!(format.bits(), 4 | 8);
        (is_small_integers && kept.is_empty() && self.count() > 0).then(|| Integers {
            codes: self.parts().codes,
            bits: format.bits(),
            min_code: self.descriptor.uniform(0).min,
            is_symmetric: !is_asymmetric,
            columns,
            block,
        })
    }

    fn grid(&self, index: usize) -> Grid {
        self.group_grid(self.descriptor.group_of(index))
    }

    fn line_format(&self) -> Option<&LineFormat> {
        self.line_format.as_ref()
    }

    fn lines(&self, lines: Range<usize>, into: LineParts<'_>) -> Option<&[u8]> {
        Excerpt::whole(&self.descriptor, self.line_format.as_ref()?, self.parts())
            .give_lines(lines, into)
    }

    fn prepared(&self) -> Option<&OnceLock<Allocation>> {
        Some(&self.prepared)
    }
}
