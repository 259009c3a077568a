//! Offset tables: a block of a tensor seen as one axis of a matrix, as in TBLIS.
//!
//! Say that a block has 2 indices of an axis with stride 8 and 3 indices of one with stride 100.
//! That is its [`Walk`], and its [`OffsetTable`] is `[0, 8, 100, 108, 200, 208]`. With one table for
//! the rows and one for the columns, an element lies at the sum of two offsets.

use einstream_tensor::Dims;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct WalkAxis {
    extent: usize,
    /// In bytes.
    stride: isize,
}

/// How an operand moves through a block: its axes, fastest first, merged where they continue each
/// other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Walk(Dims<WalkAxis>);

impl Walk {
    /// The walk over `axes`, each given as its extent and its stride.
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut merged: Dims<WalkAxis> = Dims::new();
        for (extent, stride) in axes.into_iter().filter(|&(extent, _)| extent != 1) {
            match merged.last_mut() {
                Some(last) if last.extent as isize * last.stride == stride => last.extent *= extent,
                _ => merged.push(WalkAxis { extent, stride }),
            }
        }
        Self(merged)
    }

    /// The same walk over the real and imaginary parts, of `part_bytes` each, of complex elements.
    pub fn by_parts(&self, part_bytes: usize) -> Self {
        let axes = self.0.iter().map(|axis| (axis.extent, axis.stride));
        Self::new([(2, part_bytes as isize)].into_iter().chain(axes))
    }

    /// The number of points.
    pub fn len(&self) -> usize {
        self.0.iter().map(|axis| axis.extent).product()
    }

    /// The step from each point to the next, if it is always the same. Zero for a single point.
    pub fn step(&self) -> Option<isize> {
        match self.0[..] {
            [] => Some(0),
            [only] => Some(only.stride),
            _ => None,
        }
    }

    /// The length of the runs in which consecutive elements of `size` bytes are neighbours.
    pub fn run(&self, size: usize) -> usize {
        match self.0.first() {
            Some(first) if first.stride == size as isize => first.extent,
            _ => 1,
        }
    }

    /// The length of the runs in which each element of `size` bytes lies just before the last.
    pub fn reversed_run(&self, size: usize) -> usize {
        match self.0.first() {
            Some(first) if first.stride == -(size as isize) => first.extent,
            _ => 1,
        }
    }

    /// The axis along which elements of `size` bytes are neighbours, wherever it stands.
    pub fn contiguous_axis(&self, size: usize) -> Option<ContiguousAxis> {
        let at = self.0.iter().position(|axis| axis.stride == size as isize)?;
        let pitch = self.0[..at].iter().map(|axis| axis.extent).product();
        Some(ContiguousAxis { pitch, extent: self.0[at].extent })
    }
}

/// `extent` elements that are neighbours in memory, and `pitch` points apart in a walk.
#[derive(Clone, Copy, Debug, Default)]
pub struct ContiguousAxis {
    pub pitch: usize,
    pub extent: usize,
}

/// The offset in bytes of every point of a walk.
#[derive(Debug, Default)]
pub struct OffsetTable {
    pub walk: Walk,
    pub offsets: Vec<isize>,
}

impl OffsetTable {
    /// Makes this the table of `walk`. Returns whether it changed: most blocks are alike.
    pub fn set(&mut self, walk: Walk) -> bool {
        if walk == self.walk && !self.offsets.is_empty() {
            return false;
        }
        self.offsets.clear();
        self.offsets.reserve(walk.len());
        let first = walk.0.first().copied().unwrap_or(WalkAxis { extent: 1, stride: 0 });
        self.offsets.extend((0..first.extent as isize).map(|i| i * first.stride));
        // Each further axis repeats the table so far, shifted.
        for &WalkAxis { extent, stride } in walk.0.iter().skip(1) {
            let len = self.offsets.len();
            for i in 1..extent {
                self.offsets.extend_from_within(..len);
                for offset in &mut self.offsets[i * len..] {
                    *offset += i as isize * stride;
                }
            }
        }
        self.walk = walk;
        true
    }
}

#[test]
fn the_example_in_the_documentation() {
    let mut table = OffsetTable::default();
    assert!(table.set(Walk::new([(2, 8), (3, 100)])));
    assert_eq!(table.offsets, [0, 8, 100, 108, 200, 208]);
}
