//! A quantized tensor in memory.

use std::sync::{Arc, OnceLock};

use einstream_kernels::Filters;
use einstream_tensor::{
    Allocation, DType, Encoded, Error, Grid, Integers, Layout, Region, Result, View, ViewMut,
};

use crate::descriptor::{Descriptor, ScaleType, Spans};
use crate::encode::PartsMut;
use crate::levels::Codebook;
use crate::{Encoder, Format, Host, Input, Parts, Scheme, bits, rotated};

/// Codes, scales and zero points. Cloning is cheap.
#[derive(Clone)]
pub struct Quantized {
    descriptor: Descriptor,
    /// The three, in that order.
    bytes: Arc<[Allocation; 3]>,
    filters: Arc<OnceLock<Option<Filters>>>,
}

/// Room for all of a tensor's parts.
pub(crate) fn allocate(descriptor: &Descriptor) -> Result<[Allocation; 3]> {
    let Spans { codes, scales, zero_points } = descriptor.spans(0..descriptor.count());
    Ok([
        Allocation::new(codes.len())?,
        Allocation::new(scales.len())?,
        Allocation::new(zero_points.len())?,
    ])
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
    pub fn new(descriptor: Descriptor, bytes: [Allocation; 3]) -> Result<Self> {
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

    pub(crate) fn trusted(descriptor: Descriptor, bytes: [Allocation; 3]) -> Self {
        Self { descriptor, bytes: Arc::new(bytes), filters: Arc::default() }
    }

    /// Quantizes `input`. The result does not count against the budget of `host`.
    pub fn encode(scheme: &Scheme, input: &mut dyn Input, host: &dyn Host) -> Result<Self> {
        let mut encoder = Encoder::new(scheme, input, host)?;
        let descriptor = encoder.descriptor();
        let [mut codes, mut scales, mut zero_points] = allocate(&descriptor)?;
        let mut rest =
            PartsMut { codes: &mut codes, scales: &mut scales, zero_points: &mut zero_points };
        for slab in descriptor.slabs(input.slab_len()) {
            let into = rest.take(&encoder.spans(slab.clone()));
            encoder.encode(slab.clone(), input.read(&descriptor.order, slab)?, into, host)?;
        }
        Ok(Self::trusted(encoder.descriptor(), [codes, scales, zero_points]))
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
        let needed = descriptor.code_bytes();
        if codes.len() != needed {
            return Err(Error::request(format!(
                "that shape and format need {needed} bytes of codes, not {}",
                codes.len()
            )));
        }
        let fits =
            scheme.given(&descriptor)?.ok_or_else(|| Error::request("codes need their scales"))?;
        let [mut copied, mut scales, mut zero_points] = allocate(&descriptor)?;
        copied.copy_from_slice(codes);
        let mut into =
            PartsMut { codes: &mut [], scales: &mut scales, zero_points: &mut zero_points };
        fits.into_iter().enumerate().for_each(|(group, fit)| into.set(&descriptor, group, fit));
        Self::new(descriptor, [copied, scales, zero_points])
    }

    /// What it is.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Its bytes.
    pub fn parts(&self) -> Parts<'_> {
        Parts { codes: &self.bytes[0], scales: &self.bytes[1], zero_points: &self.bytes[2] }
    }

    /// The same codes as the tensor whose axis `i` is this one's `axes[i]`.
    pub fn transposed(&self, axes: &[usize]) -> Self {
        Self {
            descriptor: self.descriptor.transposed(axes),
            bytes: Arc::clone(&self.bytes),
            filters: Arc::default(),
        }
    }

    /// The codes as they are stored, signed if the format is.
    pub(crate) fn stored_codes(&self) -> Vec<i32> {
        let descriptor = &self.descriptor;
        let mut all = Vec::with_capacity(self.descriptor.count());
        let mut codes = vec![0; descriptor.columns];
        for row in 0..descriptor.rows {
            let bytes = |column| &self.bytes[0][(descriptor.bit(row, column) / 8) as usize..];
            if descriptor.format == Format::Rotated {
                for (block, to) in codes.chunks_mut(rotated::BLOCK).enumerate() {
                    to.copy_from_slice(
                        &rotated::codes(bytes(block * rotated::BLOCK), descriptor.rate)[..to.len()],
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
        let &Descriptor { format, columns, block, is_asymmetric, scale_type, factor, .. } =
            &self.descriptor;
        let has_halves =
            scale_type == ScaleType::F16 && !is_asymmetric && (factor as f32).is_normal();
        (format.is_integer() && matches!(format.bits(), 4 | 8) && self.count() > 0).then(|| {
            Integers {
                codes: &self.bytes[0],
                bits: format.bits(),
                min_code: self.descriptor.uniform(0).min,
                is_symmetric: !is_asymmetric,
                columns,
                block,
                halves: has_halves.then(|| (self.bytes[1].as_chunks().0, factor as f32)),
            }
        })
    }

    fn grid(&self, index: usize) -> Grid {
        self.group_grid(self.descriptor.group_of(index))
    }

    fn grids(&self, start: usize, step: usize, scales: &mut [f32], zero_points: &mut [f32]) {
        let descriptor = &self.descriptor;
        let parts = self.parts();
        let mut group = descriptor.group_of(start);
        let mut done = 0;
        let middle = descriptor.uniform(0).zero_point;
        let mut count =
            (descriptor.block - start % descriptor.columns % descriptor.block).div_ceil(step);
        while done < scales.len() {
            let grid = descriptor.grid(&parts, group, middle);
            let run = done..scales.len().min(done + count);
            scales[run.clone()].fill(grid.scale as f32);
            zero_points[run.clone()].fill(grid.zero_point as f32);
            (group, done, count) = (group + 1, run.end, descriptor.block / step);
        }
    }
}
