//! A loop nest over raw operands.

use einstream_tensor::{DType, Dims, Encoded, Layout, View, ViewMut};
use smallvec::SmallVec;

use crate::address::Address;
use crate::group::{Block, Group};

/// An array seen from a nest: where its first element is, and its step along each loop.
#[derive(Clone, Debug)]
pub struct Operand {
    pub address: Address,
    pub dtype: DType,
    pub strides: Dims<isize>,
    /// If there is one, `address` counts from zero and only tells an element's number.
    pub decoder: Option<Decoder>,
}

/// An input's decoder, which is borrowed for as long as its nest is used.
#[derive(Clone, Copy)]
pub struct Decoder(&'static dyn Encoded);

impl std::fmt::Debug for Decoder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Decoder")
    }
}

impl Operand {
    /// An array without gaps over `axes` of a nest, fastest first.
    pub fn dense(address: Address, dtype: DType, extents: &[usize], axes: &[usize]) -> Self {
        let mut strides = Dims::from_elem(0, extents.len());
        let mut stride = dtype.size();
        for &axis in axes {
            strides[axis] = stride as isize;
            stride *= extents[axis];
        }
        Self { address, dtype, strides, decoder: None }
    }

    pub fn encoded(&self) -> Option<&dyn Encoded> {
        self.decoder.map(|decoder| decoder.0)
    }

    /// The number of the encoded element at `address`.
    pub fn index(&self, address: Address) -> usize {
        address.0.addr() / self.dtype.size()
    }

    /// The axes along which it moves, fastest first.
    pub fn axes(&self) -> Dims<usize> {
        let mut axes: Dims<usize> = (0..self.strides.len()).filter(|&a| self.moves(a)).collect();
        axes.sort_by_key(|&axis| self.strides[axis].unsigned_abs());
        axes
    }

    pub fn moves(&self, axis: usize) -> bool {
        self.strides[axis] != 0
    }

    /// Whether consecutive indices of `axis` are neighbours in memory.
    pub fn is_contiguous(&self, axis: usize) -> bool {
        self.strides[axis] == self.dtype.size() as isize
    }
}

/// Loops, and the operands that move along them.
#[derive(Clone, Debug)]
pub struct Nest {
    pub extents: Dims<usize>,
    /// The inputs, then the output.
    pub operands: SmallVec<[Operand; 4]>,
}

impl Nest {
    /// Checks the views, which must stay borrowed for as long as the nest is used.
    pub fn new(
        inputs: &[View<'_>],
        encodings: &[Option<&dyn Encoded>],
        output: &mut ViewMut<'_>,
    ) -> Self {
        let extents = output.layout.shape.clone();
        assert!(output.layout.is_disjoint(), "the output overlaps itself");
        // An empty sum still has an output to clear, so reduced axes cannot excuse its bounds.
        let mut kept = output.layout.clone();
        for (extent, &stride) in kept.shape.iter_mut().zip(&output.layout.strides) {
            *extent = if stride == 0 { 1 } else { *extent };
        }
        assert!(kept.fits(output.bytes.len()), "the output leaves its memory");
        let operand = |base: *const u8, len: usize, layout: &Layout| {
            assert!(layout.shape == extents && layout.strides.len() == extents.len());
            assert!(layout.fits(len), "a view leaves its memory");
            let address = Address(base.cast_mut()).add(layout.offset);
            Operand { address, dtype: layout.dtype, strides: layout.strides.clone(), decoder: None }
        };
        let input = |(number, View { bytes, layout }): (usize, &View<'_>)| {
            let Some(encoded) = encodings.get(number).copied().flatten() else {
                return operand(bytes.as_ptr(), bytes.len(), layout);
            };
            assert!(matches!(layout.dtype, DType::F32 | DType::F64));
            // SAFETY: only the lifetime changes, and the decoder stays borrowed as the views do.
            let decoder = Decoder(unsafe {
                std::mem::transmute::<&dyn Encoded, &'static dyn Encoded>(encoded)
            });
            let len = encoded.count() * layout.dtype.size();
            Operand { decoder: Some(decoder), ..operand(std::ptr::null(), len, layout) }
        };
        let mut operands: SmallVec<[Operand; 4]> = inputs.iter().enumerate().map(input).collect();
        operands.push(operand(output.bytes.as_mut_ptr(), output.bytes.len(), &output.layout));
        Self { extents, operands }
    }

    pub fn output(&self) -> &Operand {
        &self.operands[self.operands.len() - 1]
    }

    pub fn output_mut(&mut self) -> &mut Operand {
        let last = self.operands.len() - 1;
        &mut self.operands[last]
    }

    pub fn points(&self) -> f64 {
        self.extents.iter().map(|&extent| extent as f64).product()
    }

    /// The number of distinct elements of `operand`.
    pub fn len_of(&self, operand: &Operand) -> usize {
        let moving = self.extents.iter().zip(&operand.strides).filter(|(_, stride)| **stride != 0);
        moving.fold(1, |len, (&extent, _)| len.saturating_mul(extent))
    }

    /// The same nest with each reduced axis cut to one index.
    pub fn kept(&self) -> Self {
        let kept = |(axis, &extent)| if self.output().moves(axis) { extent } else { 1 };
        Self { extents: self.extents.iter().enumerate().map(kept).collect(), ..self.clone() }
    }

    /// Cuts `axis` to `extent` indices from `start`.
    pub fn narrow(&mut self, axis: usize, start: usize, extent: usize) {
        self.extents[axis] = extent;
        for operand in &mut self.operands {
            operand.address = operand.address.offset(start as isize * operand.strides[axis]);
        }
    }

    /// The nest cut in two along the longest of `axes`, which must have two indices.
    pub fn halves(&self, axes: &[usize]) -> [Self; 2] {
        let axis = axes.iter().copied().max_by_key(|&axis| self.extents[axis]).unwrap_or(0);
        let (extent, mut halves) = (self.extents[axis], [self.clone(), self.clone()]);
        halves[0].narrow(axis, 0, extent / 2);
        halves[1].narrow(axis, extent / 2, extent - extent / 2);
        halves
    }

    /// Cuts the axes of `group` to `block`.
    pub fn narrow_to(&mut self, group: &Group, block: &Block) {
        for (i, &axis) in group.axes.iter().enumerate() {
            self.narrow(axis, block.start[i], block.extents[i]);
        }
    }

    /// The same points in as few loops as possible: no loop of one index, and one loop for two
    /// that every operand walks as one.
    pub fn simplified(&self) -> Self {
        let mut extents = self.extents.clone();
        let mut axes: Dims<usize> = (0..extents.len()).filter(|&a| extents[a] != 1).collect();
        let continues = |inner: usize, extent: usize, outer: usize| {
            let joins =
                |o: &Operand| o.strides[inner].wrapping_mul(extent as isize) == o.strides[outer];
            inner != outer && self.operands.iter().all(joins)
        };
        let mut at = 0;
        while let Some(&inner) = axes.get(at) {
            match axes.iter().position(|&outer| continues(inner, extents[inner], outer)) {
                Some(outer) => {
                    extents[inner] *= extents[axes.remove(outer)];
                    at -= usize::from(outer < at);
                }
                None => at += 1,
            }
        }
        let select = |operand: &Operand| Operand {
            strides: axes.iter().map(|&axis| operand.strides[axis]).collect(),
            ..*operand
        };
        Self {
            extents: axes.iter().map(|&axis| extents[axis]).collect(),
            operands: self.operands.iter().map(select).collect(),
        }
    }
}
