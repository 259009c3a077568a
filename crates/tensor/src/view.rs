//! Strided views of memory.

use crate::{DType, Dims, Region, advance};

/// The order in which an array's elements are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The last axis varies fastest, as in C.
    #[default]
    RowMajor,
    /// The first axis varies fastest, as in Fortran.
    ColumnMajor,
}

impl Order {
    /// The axes from slowest to fastest.
    #[doc(hidden)]
    pub fn axes(self, rank: usize) -> Dims<usize> {
        match self {
            Self::RowMajor => (0..rank).collect(),
            Self::ColumnMajor => (0..rank).rev().collect(),
        }
    }
}

/// Where each element of an array lies in a run of bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The type of the elements, which need not be aligned.
    pub dtype: DType,
    /// The extent of each axis.
    pub shape: Dims<usize>,
    /// Bytes from one index to the next on each axis; may be zero or negative.
    pub strides: Dims<isize>,
    /// The byte at which the element with all indices zero begins.
    pub offset: usize,
}

impl Layout {
    /// A layout without gaps, whose axes run from slowest to fastest as listed in `order`.
    pub fn dense(dtype: DType, shape: &[usize], order: &[usize]) -> Self {
        let mut strides = Dims::from_elem(0, shape.len());
        let mut stride = dtype.size();
        for &axis in order.iter().rev() {
            strides[axis] = stride as isize;
            stride = stride.saturating_mul(shape[axis].max(1));
        }
        Self { dtype, shape: shape.into(), strides, offset: 0 }
    }

    /// A row-major layout without gaps.
    pub fn row_major(dtype: DType, shape: &[usize]) -> Self {
        Self::dense(dtype, shape, &Order::RowMajor.axes(shape.len()))
    }

    /// The axes from the largest stride to the smallest. Axes that never move come first.
    pub fn order(&self) -> Dims<usize> {
        let mut axes: Dims<usize> = (0..self.shape.len()).collect();
        axes.sort_by_key(|&axis| {
            let moves = self.shape[axis] > 1 && self.strides[axis] != 0;
            (moves, std::cmp::Reverse(self.strides[axis].unsigned_abs()))
        });
        axes
    }

    /// The byte at which the element at `index` begins.
    pub fn position(&self, index: &[usize]) -> usize {
        let steps = index.iter().zip(&self.strides).map(|(&i, stride)| i as isize * stride);
        self.offset.wrapping_add_signed(steps.sum())
    }

    /// The layout of a box of this array.
    pub fn slice(&self, region: &Region) -> Self {
        let offset = if region.is_empty() { self.offset } else { self.position(&region.start) };
        Self { shape: region.shape.clone(), offset, ..self.clone() }
    }

    /// The layout whose axis `i` is this one's `axes[i]`.
    pub fn select(&self, axes: &[usize]) -> Self {
        Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
            ..*self
        }
    }

    /// The array as seen from a loop nest of `shape`, in which axis `i` follows loop `loops[i]`.
    /// Two axes on one loop give a diagonal; the array stands still in loops that none follows.
    pub fn along(&self, loops: impl IntoIterator<Item = Option<usize>>, shape: &[usize]) -> Self {
        let mut strides = Dims::from_elem(0, shape.len());
        for (target, stride) in loops.into_iter().zip(&self.strides) {
            if let Some(target) = target {
                strides[target] += stride;
            }
        }
        Self { shape: shape.into(), strides, ..*self }
    }

    /// The bytes that the elements cover, relative to the first element; `None` on overflow.
    pub fn reach(&self) -> Option<std::ops::Range<isize>> {
        if self.shape.contains(&0) {
            return Some(0..0);
        }
        let mut reach = 0..self.dtype.size() as isize;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides) {
            let span = isize::try_from(extent - 1).ok()?.checked_mul(stride)?;
            let side = if span < 0 { &mut reach.start } else { &mut reach.end };
            *side = side.checked_add(span)?;
        }
        Some(reach)
    }

    /// Whether every element lies within the first `len` bytes.
    pub fn fits(&self, len: usize) -> bool {
        self.reach().is_some_and(|reach| {
            reach.is_empty()
                || self.offset.checked_add_signed(reach.start).is_some()
                    && self.offset.checked_add_signed(reach.end).is_some_and(|end| end <= len)
        })
    }

    /// Whether no two elements share a byte, leaving aside axes of stride zero.
    pub fn is_disjoint(&self) -> bool {
        let mut covered = self.dtype.size();
        self.order().iter().rev().all(|&axis| {
            let stride = self.strides[axis].unsigned_abs();
            let clear = self.shape[axis] <= 1 || stride == 0 || stride >= covered;
            covered += self.shape[axis].saturating_sub(1) * stride;
            clear
        })
    }

    /// The bytes in each run of elements that are neighbours in memory.
    pub fn run_bytes(&self) -> usize {
        let mut run = self.dtype.size();
        for &axis in self.order().iter().rev() {
            if self.strides[axis] != run as isize {
                break;
            }
            run *= self.shape[axis];
        }
        run
    }

    /// How a file with this layout is read: the fastest axes, gaps and all, in one span. Returns
    /// the slower axes, along which the spans repeat, and the bytes in a span.
    pub fn spans(&self) -> (Dims<usize>, usize) {
        /// Reading a gap of this size costs as much as another system call.
        const MAX_GAP_BYTES: usize = 2048;
        self.spans_with_gaps(MAX_GAP_BYTES)
    }

    /// The same where gaps of up to `max_gap_bytes` are read along.
    pub fn spans_with_gaps(&self, max_gap_bytes: usize) -> (Dims<usize>, usize) {
        let mut axes = self.order();
        axes.retain(|axis| self.shape[*axis] > 1);
        let mut span = self.dtype.size();
        while let Some(&axis) = axes.last()
            && self.strides[axis].unsigned_abs() <= span + max_gap_bytes
        {
            span += (self.shape[axis] - 1) * self.strides[axis].unsigned_abs();
            axes.pop();
        }
        (axes, span)
    }

    /// Calls `visit(here, there, bytes)` for each run that is contiguous both in this layout and
    /// in `other`, which has the same shape and type, in the order that this one is stored.
    pub fn try_for_each_run<E>(
        &self,
        other: &Self,
        mut visit: impl FnMut(usize, usize, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.shape.contains(&0) {
            return Ok(());
        }
        let mut axes = self.order();
        axes.retain(|axis| self.shape[*axis] > 1);
        let mut run = self.dtype.size();
        while let Some(&axis) = axes.last()
            && self.strides[axis] == run as isize
            && other.strides[axis] == run as isize
        {
            run *= self.shape[axis];
            axes.pop();
        }
        let (count, step, other_step) =
            axes.pop().map_or((1, 0, 0), |a| (self.shape[a], self.strides[a], other.strides[a]));
        let this = self.select(&axes);
        let other = other.select(&axes);
        let mut index: Dims<usize> = Dims::from_elem(0, axes.len());
        loop {
            let mut here = this.position(&index);
            let mut there = other.position(&index);
            for _ in 0..count {
                visit(here, there, run)?;
                here = here.wrapping_add_signed(step);
                there = there.wrapping_add_signed(other_step);
            }
            if !advance(&mut index, &this.shape) {
                return Ok(());
            }
        }
    }

    /// [`Self::try_for_each_run`] for a visitor that cannot fail.
    pub fn for_each_run(&self, other: &Self, mut visit: impl FnMut(usize, usize, usize)) {
        let Ok(()) = self.try_for_each_run(other, |here, there, len| {
            visit(here, there, len);
            Ok::<(), std::convert::Infallible>(())
        });
    }
}

/// Whether all of `bytes` are zero. Stops soon after the first that is not.
pub fn is_all_zero(bytes: &[u8]) -> bool {
    bytes.chunks(256).all(|run| run.iter().fold(0, |any, byte| any | byte) == 0)
}

/// The number whose bytes these are, the least significant first.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// An array in borrowed memory.
#[derive(Clone, Debug)]
pub struct View<'a> {
    /// The memory.
    pub bytes: &'a [u8],
    /// Where the elements lie in it.
    pub layout: Layout,
}

/// An array in mutably borrowed memory.
#[derive(Debug)]
pub struct ViewMut<'a> {
    /// The memory.
    pub bytes: &'a mut [u8],
    /// Where the elements lie in it.
    pub layout: Layout,
}

impl View<'_> {
    /// Whether every element is known to be neither infinite nor NaN.
    pub fn is_finite(&self) -> bool {
        fn all<const N: usize>(run: &[u8], is_finite: impl Fn([u8; N]) -> bool) -> bool {
            run.as_chunks().0.iter().fold(true, |all, &number| all & is_finite(number))
        }
        let check = |at, _, len| {
            let run = &self.bytes[at..at + len];
            let is_finite = match self.layout.dtype.real() {
                DType::F32 => all(run, |bytes| f32::from_ne_bytes(bytes).is_finite()),
                DType::F64 => all(run, |bytes| f64::from_ne_bytes(bytes).is_finite()),
                _ => false,
            };
            is_finite.then_some(()).ok_or(())
        };
        self.layout.dtype.is_exact() || self.layout.try_for_each_run(&self.layout, check).is_ok()
    }

    /// A box of this array.
    pub fn slice(&self, region: &Region) -> Self {
        Self { bytes: self.bytes, layout: self.layout.slice(region) }
    }
}

impl ViewMut<'_> {
    /// The same array, for a while.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { bytes: self.bytes, layout: self.layout.clone() }
    }

    /// A box of this array.
    pub fn slice(&mut self, region: &Region) -> ViewMut<'_> {
        ViewMut { bytes: self.bytes, layout: self.layout.slice(region) }
    }

    /// Copies in an array of the same shape and type.
    pub fn copy_from(&mut self, source: &View<'_>) {
        debug_assert_eq!(self.layout.shape, source.layout.shape);
        self.layout.for_each_run(&source.layout, |to, from, len| {
            let to = &mut self.bytes[to..to + len];
            let from = &source.bytes[from..from + len];
            // A copy of known length is a single move; strided views copy one element at a time.
            match len {
                4 => to[..4].copy_from_slice(&from[..4]),
                8 => to[..8].copy_from_slice(&from[..8]),
                _ => to.copy_from_slice(from),
            }
        });
    }

    /// Sets every element to the one in `element`.
    pub fn fill(&mut self, element: &[u8]) {
        let zero = element.iter().all(|&byte| byte == 0);
        self.for_each_run(|run| {
            if zero {
                run.fill(0);
            } else {
                run.chunks_exact_mut(element.len()).for_each(|to| to.copy_from_slice(element));
            }
        });
    }

    /// Reverses the byte order of every number.
    pub fn swap_bytes(&mut self) {
        fn swap<const N: usize>(run: &mut [u8]) {
            run.as_chunks_mut::<N>().0.iter_mut().for_each(|number| number.reverse());
        }
        match self.layout.dtype.real().size() {
            2 => self.for_each_run(swap::<2>),
            4 => self.for_each_run(swap::<4>),
            8 => self.for_each_run(swap::<8>),
            _ => {}
        }
    }

    /// Calls `visit` with each contiguous run of elements.
    pub fn for_each_run(&mut self, mut visit: impl FnMut(&mut [u8])) {
        self.layout.for_each_run(&self.layout, |at, _, len| visit(&mut self.bytes[at..at + len]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_between_any_strides() {
        let bytes: Vec<u8> = (0..6).collect();
        let mut layout = Layout::row_major(DType::U8, &[2, 3]);
        (layout.strides[1], layout.offset) = (-1, 2);
        assert!(layout.fits(6) && !layout.fits(5));
        let mut copy = [9; 6];
        ViewMut { bytes: &mut copy, layout: Layout::dense(DType::U8, &[2, 3], &[1, 0]) }
            .copy_from(&View { bytes: &bytes, layout });
        assert_eq!(copy, [2, 5, 1, 4, 0, 3]);
    }

    #[test]
    fn overlap_is_seen() {
        let mut layout = Layout::row_major(DType::F32, &[2, 3]);
        assert!(layout.is_disjoint());
        layout.strides[0] = 8;
        assert!(!layout.is_disjoint());
    }
}
