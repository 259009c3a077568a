//! Columns that stay in floats: the same few positions of every line.
//!
//! Where a model feeds one input a thousand times the others, rounding that column of its weights costs more
//! than rounding all the rest. Its elements are stored as they are, and are coded as zeros.

use std::ops::Range;

use einstream_tensor::{DType, Error, OptionName, Result, message};

use crate::descriptor::Descriptor;
use crate::{Host, Input, Per, Real, Room, Values, with_values};

/// Their list must fit a header.
const MAX_KEPT: usize = 1 << 16;

impl Descriptor {
    /// Keeps these `positions` of each line, which may be in any order.
    pub(crate) fn set_kept(&mut self, positions: &[usize]) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        // With a scale for each index of one axis, a line is all the other axes together.
        let is_one_axis = self.shape.len() == 2 || !matches!(self.per, Per::Axis(_));
        let Some(&axis) = self.order.last().filter(|_| is_one_axis) else {
            let rank = self.shape.len();
            return Err(Error::request(message!(
                OptionName::Keep,
                " is for matrices, or for blocks along an axis, but this tensor has {rank} axes"
            )));
        };
        let mut kept = positions.to_vec();
        kept.sort_unstable();
        kept.dedup();
        let len = self.shape[axis];
        if let Some(last) = kept.last().filter(|&&last| last >= len) {
            return Err(Error::request(message!(
                OptionName::Keep,
                " has the index {last}, but it counts along axis {axis}, which has {len}"
            )));
        }
        if kept.len() > MAX_KEPT {
            return Err(Error::request(message!(
                OptionName::Keep,
                " takes at most {MAX_KEPT} indices"
            )));
        }
        self.kept = kept.into();
        Ok(())
    }

    /// The indices of the axis that is stored last whose elements are floats.
    pub fn kept(&self) -> &[usize] {
        &self.kept
    }

    /// Bytes in a kept element.
    pub(crate) fn kept_size(&self) -> usize {
        self.dtype.arithmetic().size()
    }

    /// The numbers, among all kept elements, of those in `range`.
    pub(crate) fn kept_within(&self, range: Range<usize>) -> Range<usize> {
        if self.kept.is_empty() {
            return 0..0;
        }
        let len = self.line_len();
        let before = |element: usize| {
            element / len * self.kept.len() + self.kept.partition_point(|&at| at < element % len)
        };
        before(range.start)..before(range.end)
    }

    /// Where the kept elements are within `range`, counted from its start.
    pub(crate) fn kept_places(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let len = self.line_len();
        let count = self.kept.len();
        let start = range.start;
        self.kept_within(range)
            .map(move |number| number / count * len + self.kept[number % count] - start)
    }

    /// Stores the kept ones of `values`, which are the elements `range`, in `bytes`.
    pub(crate) fn store_kept(&self, range: Range<usize>, values: Values<'_>, bytes: &mut [u8]) {
        for (place, to) in self.kept_places(range).zip(bytes.chunks_mut(self.kept_size())) {
            let value: f64 = with_values!(values, values => Into::<f64>::into(values[place]));
            match self.dtype {
                DType::F64 => to.copy_from_slice(&value.to_le_bytes()),
                _ => to.copy_from_slice(&(value as f32).to_le_bytes()),
            }
        }
    }

    /// Puts the kept elements in `bytes` among the decoded ones, which begin at `start`.
    pub(crate) fn restore_kept<T: Real>(&self, start: usize, bytes: &[u8], into: &mut [T]) {
        for (number, place) in self.kept_places(start..start + into.len()).enumerate() {
            into[place] = match self.dtype {
                DType::F64 => T::nearest(f64::from_le_bytes(bytes.as_chunks().0[number])),
                _ => T::from(f32::from_le_bytes(bytes.as_chunks().0[number])),
            };
        }
    }
}

/// An input whose kept elements are zero, so that they have no say in any scale.
pub struct WithoutKept<'a> {
    input: &'a mut dyn Input,
    descriptor: Descriptor,
    slab: Vec<f64>,
    _room: Room,
}

impl<'a> WithoutKept<'a> {
    /// Its slabs are copies, and therefore short.
    const SLAB_LEN: usize = 128 << 10;

    pub fn new(input: &'a mut dyn Input, descriptor: &Descriptor, host: &dyn Host) -> Result<Self> {
        let room = host.reserve(Self::SLAB_LEN * size_of::<f64>(), "a slab of the input")?;
        Ok(Self { input, descriptor: descriptor.clone(), slab: Vec::new(), _room: room })
    }
}

impl Input for WithoutKept<'_> {
    fn shape(&self) -> &[usize] {
        self.input.shape()
    }

    fn dtype(&self) -> DType {
        self.input.dtype()
    }

    fn slab_len(&self) -> usize {
        self.input.slab_len().min(Self::SLAB_LEN)
    }

    fn read(&mut self, order: &[usize], range: Range<usize>) -> Result<Values<'_>> {
        let values = self.input.read(order, range.clone())?;
        self.slab.clear();
        with_values!(values, values => self.slab.extend(values.iter().map(|&x| Into::<f64>::into(x))));
        for place in self.descriptor.kept_places(range) {
            // One that is not finite is left to be found, and refused.
            if self.slab[place].is_finite() {
                self.slab[place] = 0.0;
            }
        }
        Ok(Values::F64(&self.slab))
    }
}
