//! A loop nest over raw operands: the form in which all kernels see a task.
//!
//! For `C[i,j] = Σ A[i,k] B[k,j]` in row-major `f64`, with 2 rows, 3 columns and a depth of 4:
//!
//! ```text
//!                 i    j    k
//! extents         2    3    4
//! strides of A   32    0    8     A stands still along j,
//! strides of B    0    8   24     B along i,
//! strides of C   24    8    0     and the output along the axes that are reduced.
//! ```
//!
//! # Valid nests
//! A nest only describes memory, so making, cutting and changing one is safe. Every function that
//! reads or writes through one is an `unsafe fn`, and asks for a nest that is *valid*:
//!
//! 1. At every point, the element of each input that the work reads is readable, and that of the
//!    output is writable.
//! 2. Two points have the same output element only if they differ in reduced axes alone.
//! 3. During the call nothing else uses those output elements, and nothing writes the inputs.
//!
//! [`Nest::new`] checks the first two and borrows the views for the third. A box of a valid nest is
//! valid, and so is one that is simplified or turned forwards. Threads may run boxes at once if
//! their outputs are disjoint.

use einstream_tensor::{DType, Dims, Encoded, Layout, View, ViewMut};
use smallvec::SmallVec;

use crate::address::Address;
use crate::group::{Block, Group};
use crate::sweep::Gauge;

/// An array seen from a nest: where its first element is, and its step along each loop.
#[derive(Clone, Debug)]
pub struct Operand {
    pub address: Address,
    pub dtype: DType,
    /// In bytes, by axis of the nest.
    pub strides: Dims<isize>,
    /// For a quantized input, the number of its decoder in the nest. Then `address` is no real
    /// address: it counts from zero, and only tells an element's number.
    pub decoder: Option<usize>,
    /// If its norm is measured, the number of its gauge in the nest.
    pub gauge: Option<usize>,
}

impl Operand {
    /// An array in plain memory.
    pub fn new(address: Address, dtype: DType, strides: &[isize]) -> Self {
        Self { address, dtype, strides: strides.into(), decoder: None, gauge: None }
    }

    /// An array without gaps over `axes` of a nest with these `extents`, the fastest axis first.
    pub fn dense(address: Address, dtype: DType, extents: &[usize], axes: &[usize]) -> Self {
        let mut strides = Dims::from_elem(0, extents.len());
        let mut stride = dtype.size();
        for &axis in axes {
            strides[axis] = stride as isize;
            stride *= extents[axis];
        }
        Self { address, dtype, strides, decoder: None, gauge: None }
    }

    /// `layout` in the `len` bytes at `base`, which it must not leave.
    fn checked(base: Address, len: usize, layout: &Layout, extents: &Dims<usize>) -> Self {
        assert!(layout.shape == *extents && layout.strides.len() == extents.len());
        assert!(layout.fits(len), "a view leaves its memory");
        let address = base.add(layout.offset);
        Self::new(address, layout.dtype, &layout.strides)
    }

    /// The same layout at another address.
    pub fn at(&self, address: Address) -> Self {
        Self { address, ..self.clone() }
    }

    /// For a quantized input, the number of the element at `address`.
    pub fn index(&self, address: Address) -> usize {
        address.0.addr() / self.dtype.size()
    }

    /// The axes along which it moves, fastest first.
    pub fn axes(&self) -> Dims<usize> {
        let mut axes: Dims<usize> = (0..self.strides.len()).filter(|&a| self.moves(a)).collect();
        axes.sort_by_key(|&axis| self.strides[axis].unsigned_abs());
        axes
    }

    /// A key that sorts axes from its fastest to its slowest, with those along which it stands
    /// still last of all.
    pub fn slowness(&self, axis: usize) -> usize {
        self.strides[axis].unsigned_abs().wrapping_sub(1)
    }

    pub fn moves(&self, axis: usize) -> bool {
        self.strides[axis] != 0
    }

    /// Whether consecutive indices of `axis` are neighbours in memory.
    pub fn is_contiguous(&self, axis: usize) -> bool {
        self.strides[axis] == self.dtype.size() as isize
    }
}

/// Loops, and the operands that move along them. It cannot outlive the views that it was made from.
#[derive(Clone)]
pub struct Nest<'a> {
    pub extents: Dims<usize>,
    /// The inputs, then the output.
    pub operands: SmallVec<[Operand; 4]>,
    /// By input of the task.
    decoders: &'a [Option<&'a dyn Encoded>],
    /// By operand of the task, as far as it goes.
    gauges: &'a [Option<&'a Gauge>],
}

impl<'a> Nest<'a> {
    /// The valid nest of a task's views.
    ///
    /// # Panics
    /// If the views disagree in shape or leave their memory, or the output overlaps itself.
    pub fn new(
        inputs: &'a [View<'a>],
        decoders: &'a [Option<&'a dyn Encoded>],
        output: &'a mut ViewMut<'_>,
    ) -> Self {
        let extents = output.layout.shape.clone();
        assert!(output.layout.is_disjoint(), "the output overlaps itself");
        // An empty sum still has an output to clear, so reduced axes cannot excuse its bounds.
        let mut kept = output.layout.clone();
        for (extent, &stride) in kept.shape.iter_mut().zip(&output.layout.strides) {
            if stride == 0 {
                *extent = 1;
            }
        }
        assert!(kept.fits(output.bytes.len()), "the output leaves its memory");

        let mut operands = SmallVec::new();
        for (number, View { bytes, layout }) in inputs.iter().enumerate() {
            if let Some(Some(decoder)) = decoders.get(number) {
                assert!(matches!(layout.dtype, DType::F32 | DType::F64));
                let len = decoder.count() * layout.dtype.size();
                let operand = Operand::checked(Address::NULL, len, layout, &extents);
                operands.push(Operand { decoder: Some(number), ..operand });
            } else {
                operands.push(Operand::checked(Address::of(bytes), bytes.len(), layout, &extents));
            }
        }
        let len = output.bytes.len();
        operands.push(Operand::checked(
            Address::of_mut(output.bytes),
            len,
            &output.layout,
            &extents,
        ));
        Self { extents, operands, decoders, gauges: &[] }
    }

    /// The same nest, whose sweeps measure each operand that has one of `gauges`.
    ///
    /// # Panics
    /// If a gauge does not [suit](Gauge::suits) its operand.
    pub fn with_gauges(mut self, gauges: &'a [Option<&'a Gauge>]) -> Self {
        for (number, (operand, gauge)) in self.operands.iter_mut().zip(gauges).enumerate() {
            assert!(gauge.is_none() || Gauge::suits(operand.dtype));
            operand.gauge = gauge.map(|_| number);
        }
        Self { gauges, ..self }
    }

    /// A nest over arrays in plain memory: the inputs, then the output. Nothing is checked.
    pub fn of(extents: &[usize], operands: impl IntoIterator<Item = Operand>) -> Self {
        Self {
            extents: extents.into(),
            operands: operands.into_iter().collect(),
            decoders: &[],
            gauges: &[],
        }
    }

    /// The decoder of one of the operands, if it is quantized.
    pub fn decoder(&self, operand: &Operand) -> Option<&'a dyn Encoded> {
        self.decoders[operand.decoder?]
    }

    /// The gauge of one of the operands, if it has one.
    pub fn gauge(&self, operand: &Operand) -> Option<&'a Gauge> {
        self.gauges[operand.gauge?]
    }

    /// The number of loops.
    pub fn rank(&self) -> usize {
        self.extents.len()
    }

    /// The position of the output among the operands, which is also the number of inputs.
    pub fn output_position(&self) -> usize {
        self.operands.len() - 1
    }

    pub fn output(&self) -> &Operand {
        &self.operands[self.output_position()]
    }

    pub fn output_mut(&mut self) -> &mut Operand {
        let position = self.output_position();
        &mut self.operands[position]
    }

    /// Adds an input after the others, and returns its number.
    pub fn add_input(&mut self, input: Operand) -> usize {
        let number = self.output_position();
        self.operands.insert(number, input);
        number
    }

    pub fn points(&self) -> f64 {
        self.extents.iter().map(|&extent| extent as f64).product()
    }

    /// The number of distinct elements of `operand`.
    pub fn len_of(&self, operand: &Operand) -> usize {
        let mut len: usize = 1;
        for (&extent, &stride) in self.extents.iter().zip(&operand.strides) {
            if stride != 0 {
                len = len.saturating_mul(extent);
            }
        }
        len
    }

    /// The axes along which the output stands still.
    pub fn reduced_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.rank()).filter(|&axis| !self.output().moves(axis))
    }

    /// The same nest with each reduced axis cut to one index.
    pub fn kept(&self) -> Self {
        let mut kept = self.clone();
        for axis in self.reduced_axes() {
            kept.extents[axis] = 1;
        }
        kept
    }

    /// Cuts each of `axes` to its first index.
    pub fn pin(&mut self, axes: &[usize]) {
        for &axis in axes {
            self.extents[axis] = 1;
        }
    }

    /// Cuts `axis` to `extent` indices from `start`.
    pub fn narrow(&mut self, axis: usize, start: usize, extent: usize) {
        self.extents[axis] = extent;
        for operand in &mut self.operands {
            operand.address = operand.address.offset(start as isize * operand.strides[axis]);
        }
    }

    /// Cuts the axes of `group` to `block`.
    pub fn narrow_to(&mut self, group: &Group, block: &Block) {
        for (i, &axis) in group.axes.iter().enumerate() {
            self.narrow(axis, block.start[i], block.extents[i]);
        }
    }

    /// The nest cut in two along the longest of `axes`, which must have two indices.
    pub fn halves(&self, axes: &[usize]) -> [Self; 2] {
        let axis = axes.iter().copied().max_by_key(|&axis| self.extents[axis]).unwrap_or(0);
        let extent = self.extents[axis];
        let mut halves = [self.clone(), self.clone()];
        halves[0].narrow(axis, 0, extent / 2);
        halves[1].narrow(axis, extent / 2, extent - extent / 2);
        halves
    }

    /// Reverses the loops that mostly run backwards through memory, since vectors are read forwards.
    /// The output decides where it moves, and else the inputs with the most bytes do.
    pub fn turn_forwards(&mut self) {
        for axis in 0..self.rank() {
            if self.operands.iter().all(|operand| operand.strides[axis] >= 0) {
                continue;
            }
            let vote = |operand: &Operand| {
                let bytes = self.len_of(operand) as f64 * operand.dtype.size() as f64;
                bytes * operand.strides[axis].signum() as f64
            };
            let is_backwards = match self.output().strides[axis] {
                0 => self.operands.iter().map(vote).sum::<f64>() < 0.0,
                stride => stride < 0,
            };
            if is_backwards && self.extents[axis] > 1 {
                let last = self.extents[axis] as isize - 1;
                for operand in &mut self.operands {
                    operand.address = operand.address.offset(last * operand.strides[axis]);
                    operand.strides[axis] = -operand.strides[axis];
                }
            }
        }
    }

    /// The same points in as few loops as possible: no loop of one index, and one loop for two that
    /// every operand walks as one. A copy of a row-major 2 × 1 × 3 array becomes one loop of 6.
    pub fn simplified(&self) -> Self {
        self.simplified_with_origins().0
    }

    /// [`Self::simplified`], and for each of its axes the axis of this nest whose strides it has.
    pub fn simplified_with_origins(&self) -> (Self, Dims<usize>) {
        let mut extents = self.extents.clone();
        let mut axes: Dims<usize> = (0..self.rank()).filter(|&axis| extents[axis] != 1).collect();
        // Whether, in every operand, one step along `outer` is `extent` steps along `inner`.
        let continues = |inner: usize, extent: usize, outer: usize| {
            let joins = |operand: &Operand| {
                operand.strides[inner].wrapping_mul(extent as isize) == operand.strides[outer]
            };
            inner != outer && self.operands.iter().all(joins)
        };
        let mut at = 0;
        while let Some(&inner) = axes.get(at) {
            match axes.iter().position(|&outer| continues(inner, extents[inner], outer)) {
                Some(merged) => {
                    extents[inner] *= extents[axes.remove(merged)];
                    // Stay with `inner`, which yet another axis may continue.
                    if merged < at {
                        at -= 1;
                    }
                }
                None => at += 1,
            }
        }
        let select = |operand: &Operand| Operand {
            strides: axes.iter().map(|&axis| operand.strides[axis]).collect(),
            ..*operand
        };
        let simplified = Self {
            extents: axes.iter().map(|&axis| extents[axis]).collect(),
            operands: self.operands.iter().map(select).collect(),
            decoders: self.decoders,
            gauges: self.gauges,
        };
        (simplified, axes)
    }
}
