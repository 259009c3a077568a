//! Random operands.

use einstream_tensor::types::Complex64 as C;
use einstream_tensor::{DType, Dims, Element, Layout, Region, Scalar, View, ViewMut};
use fastrand::Rng;

use crate::guarded::{Flush, Guarded};

/// An array over some axes of a nest, in a random order, with gaps and reversed axes.
#[derive(Clone)]
pub struct Array {
    pub bytes: Vec<u8>,
    pub layout: Layout,
}

impl Array {
    pub fn random(rng: &mut Rng, dtype: DType, shape: &[usize], axes: &[usize]) -> Self {
        let scale = if dtype.is_exact() { 9.0 } else { 1.0 };
        let draw = |rng: &mut Rng| Scalar::Complex(scale * (rng.f64() - 0.4), rng.f64() - 0.5);
        Self::drawn(rng, dtype, shape, axes, draw)
    }

    /// One of so few distinct numbers, none of them zero, that sums of their squares are exact even in `f32`.
    pub fn coarse(rng: &mut Rng, dtype: DType, shape: &[usize], axes: &[usize]) -> Self {
        let part = |rng: &mut Rng| [-1.0, -0.5, 0.5, 1.5][rng.usize(..4)];
        Self::drawn(rng, dtype, shape, axes, |rng| Scalar::Complex(part(rng), part(rng)))
    }

    fn drawn(
        rng: &mut Rng,
        dtype: DType,
        shape: &[usize],
        axes: &[usize],
        draw: impl Fn(&mut Rng) -> Scalar,
    ) -> Self {
        let mut axes = axes.to_vec();
        rng.shuffle(&mut axes);
        let strides = Dims::from_elem(0, shape.len());
        let mut layout = Layout { dtype, shape: shape.into(), strides, offset: rng.usize(..2) };
        let mut span = dtype.size() * if rng.u8(..8) == 0 { 2 } else { 1 };
        for axis in axes {
            layout.strides[axis] = span as isize;
            if rng.u8(..10) == 0 {
                layout.strides[axis] *= -1;
                layout.offset += span * shape[axis].saturating_sub(1);
            }
            span *= shape[axis].max(1) + usize::from(rng.u8(..5) == 0);
        }
        let mut bytes = vec![0; span + 1];
        for at in (layout.offset % dtype.size()..span + 2 - dtype.size()).step_by(dtype.size()) {
            draw(rng).write(dtype, &mut bytes[at..]);
        }
        Self { bytes, layout }
    }

    pub fn get(&self, index: &[usize]) -> C {
        C::from_scalar(Scalar::read(self.layout.dtype, &self.bytes[self.layout.position(index)..]))
    }

    /// A copy whose first or last element touches a guard page. An array that is not aligned stays so,
    /// by one byte between the two.
    pub fn guarded(&self, flush: Flush) -> GuardedArray {
        let Layout { dtype, offset, .. } = self.layout;
        let mut start = offset;
        let mut end = offset + dtype.size();
        for (&extent, &stride) in self.layout.shape.iter().zip(&self.layout.strides) {
            let reach = extent.saturating_sub(1) * stride.unsigned_abs();
            if stride < 0 { start -= reach } else { end += reach }
        }
        let skew = vec![0; start % dtype.size()];
        let bytes = [&skew, &self.bytes[start..end], &skew].concat();
        let layout = Layout { offset: offset - start + skew.len(), ..self.layout.clone() };
        GuardedArray { bytes: Guarded::copy_of(&bytes, flush), layout }
    }
}

pub struct GuardedArray {
    pub bytes: Guarded,
    pub layout: Layout,
}

impl GuardedArray {
    pub fn view(&self) -> View<'_> {
        View { bytes: &self.bytes, layout: self.layout.clone() }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut { bytes: &mut self.bytes, layout: self.layout.clone() }
    }

    pub fn get(&self, index: &[usize]) -> C {
        C::from_scalar(Scalar::read(self.layout.dtype, &self.bytes[self.layout.position(index)..]))
    }

    /// Whether all that lies between the elements is as in `before`.
    pub fn has_gaps_of(mut self, before: &Array) -> bool {
        let before = before.guarded(Flush::Start);
        let size = self.layout.dtype.size();
        for index in Region::whole(&kept_shape(&self.layout)).indices() {
            let at = self.layout.position(&index);
            self.bytes[at..at + size].copy_from_slice(&before.bytes[at..at + size]);
        }
        *self.bytes == *before.bytes
    }
}

/// The shape of a nest, with 1 along the axes that are reduced into `output`.
pub fn kept_shape(output: &Layout) -> Vec<usize> {
    let axes = output.shape.iter().zip(&output.strides);
    axes.map(|(&extent, &stride)| if stride == 0 { 1 } else { extent }).collect()
}

/// The same with 1 along the others.
pub fn reduced_shape(output: &Layout) -> Vec<usize> {
    let axes = output.shape.iter().zip(&output.strides);
    axes.map(|(&extent, &stride)| if stride == 0 { extent } else { 1 }).collect()
}

/// Extents on both sides of every vector and tile edge, of at most `points` in all.
pub fn random_shape(rng: &mut Rng, rank: usize, points: usize) -> Vec<usize> {
    const EXTENTS: [usize; 20] =
        [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 23, 24, 25, 48, 49, 130, 400, 2100];
    let mut shape: Vec<_> = (0..rank).map(|_| EXTENTS[rng.usize(..EXTENTS.len())]).collect();
    while shape.iter().map(|&n| n as f64).product::<f64>() > points as f64 {
        let axis = rng.usize(..rank);
        shape[axis] = shape[axis].div_ceil(2);
    }
    shape
}

/// Mostly `dtype`, sometimes a narrower one that converts to it exactly.
pub fn stored_type(rng: &mut Rng, dtype: DType) -> DType {
    match rng.u8(..12) {
        0 => DType::I8,
        1 if !dtype.is_exact() => DType::F16,
        2 => dtype.real(),
        _ => dtype,
    }
}
