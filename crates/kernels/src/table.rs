//! Offset tables: a block of a tensor seen as one axis of a matrix.

use einstream_tensor::Dims;

/// How an operand moves through a block: extents and strides, fastest first, with axes merged
/// where they continue each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Walk(Dims<(usize, isize)>);

impl Walk {
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut merged: Dims<(usize, isize)> = Dims::new();
        for (extent, stride) in axes.into_iter().filter(|&(extent, _)| extent != 1) {
            match merged.last_mut() {
                Some(last) if last.0 as isize * last.1 == stride => last.0 *= extent,
                _ => merged.push((extent, stride)),
            }
        }
        Self(merged)
    }

    /// The same walk over the real and imaginary parts, of `part_bytes` each, of complex elements.
    pub fn by_parts(&self, part_bytes: usize) -> Self {
        Self::new([(2, part_bytes as isize)].into_iter().chain(self.0.iter().copied()))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|axis| axis.0).product()
    }

    /// The step from each point to the next, if it is always the same. Zero for a single point.
    pub fn step(&self) -> Option<isize> {
        match self.0[..] {
            [] => Some(0),
            [(_, stride)] => Some(stride),
            _ => None,
        }
    }

    /// The length of the runs in which elements of `size` bytes are neighbours.
    pub fn run(&self, size: usize) -> usize {
        self.0.first().filter(|axis| axis.1 == size as isize).map_or(1, |axis| axis.0)
    }

    /// The axis along which elements of `size` bytes are neighbours, wherever it stands.
    pub fn unit_axis(&self, size: usize) -> Option<UnitAxis> {
        let at = self.0.iter().position(|axis| axis.1 == size as isize)?;
        Some(UnitAxis { pitch: self.0[..at].iter().map(|a| a.0).product(), extent: self.0[at].0 })
    }
}

/// An axis of unit stride: `extent` neighbours in memory, `pitch` points apart in the walk.
#[derive(Clone, Copy, Debug, Default)]
pub struct UnitAxis {
    pub pitch: usize,
    pub extent: usize,
}

/// The offset in bytes of every point of a walk.
#[derive(Debug, Default)]
pub struct Table {
    pub walk: Walk,
    pub offsets: Vec<isize>,
}

impl Table {
    /// Makes this the table of `walk`. Returns whether it changed: most blocks are alike.
    pub fn set(&mut self, walk: Walk) -> bool {
        if walk == self.walk && !self.offsets.is_empty() {
            return false;
        }
        self.offsets.clear();
        self.offsets.reserve(walk.len());
        let (extent, stride) = walk.0.first().copied().unwrap_or((1, 0));
        self.offsets.extend((0..extent as isize).map(|i| i * stride));
        for &(extent, stride) in walk.0.iter().skip(1) {
            let len = self.offsets.len();
            for i in 1..extent {
                self.offsets.extend_from_within(..len);
                self.offsets[i * len..]
                    .iter_mut()
                    .for_each(|offset| *offset += i as isize * stride);
            }
        }
        self.walk = walk;
        true
    }
}
