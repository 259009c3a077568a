//! A set of an array's elements, counted in row-major order.
//!
//! A virtual dataset pairs two such sets: the nth element of one is the nth of the other. They need not
//! have the same shape, or even as many axes. That count is called an element's ordinal here.

use einstream_tensor::{Dims, Region};
use rust_hdf5::{Hyperslab, HyperslabBlock, RegularHyperslab};

/// The indices that are selected on the slowest axis, each with what is selected on the other axes.
/// With no axes left it is one element.
pub struct Selection {
    spans: Vec<Span>,
    len: usize,
}

/// Indices on one axis that all select the same of the other axes.
struct Span {
    comb: Comb,
    /// The elements in earlier spans.
    before: usize,
    inner: Selection,
}

/// `count` indices, in blocks of `block` neighbours that begin `stride` apart. The last may be short.
#[derive(Clone, Copy)]
pub struct Comb {
    pub start: usize,
    pub stride: usize,
    pub block: usize,
    pub count: usize,
}

impl Comb {
    fn range(start: usize, len: usize) -> Self {
        Self { start, stride: len.max(1), block: len.max(1), count: len }
    }

    /// The comb on `axis` of `slab`; `None` if its blocks overlap. Where `slab` has no end, the count
    /// is `usize::MAX`.
    pub fn of(slab: &RegularHyperslab, axis: usize) -> Option<Self> {
        let [start, stride, blocks, block] = [&slab.start, &slab.stride, &slab.count, &slab.block]
            .map(|values| values.get(axis).map(|&value| value as usize));
        let count = blocks?.saturating_mul(block?);
        if blocks? <= 1 || stride == block || count == 0 {
            return Some(Self::range(start?, count));
        }
        (stride > block).then_some(Self { start: start?, stride: stride?, block: block?, count })
    }

    /// How many of its indices are under `index`.
    pub fn count_below(self, index: usize) -> usize {
        let distance = index.saturating_sub(self.start);
        let whole_blocks = distance / self.stride;
        (whole_blocks * self.block + (distance % self.stride).min(self.block)).min(self.count)
    }

    /// Its `nth` index.
    fn index(self, nth: usize) -> usize {
        (nth / self.block)
            .saturating_mul(self.stride)
            .saturating_add(self.start)
            .saturating_add(nth % self.block)
    }

    /// How many neighbours it has from the `nth` index on.
    fn run_from(self, nth: usize) -> usize {
        (self.block - nth % self.block).min(self.count - nth)
    }

    /// One past its last index.
    pub fn end(self) -> usize {
        self.count.checked_sub(1).map_or(0, |last| self.index(last).saturating_add(1))
    }
}

impl Selection {
    const ELEMENT: Self = Self { spans: Vec::new(), len: 1 };

    /// All of an array.
    pub fn whole(shape: &[usize]) -> Self {
        let combs: Vec<Comb> = shape.iter().map(|&extent| Comb::range(0, extent)).collect();
        Self::product(&combs)
    }

    /// Every combination of an index from each of `combs`.
    pub fn product(combs: &[Comb]) -> Self {
        combs.iter().rev().fold(Self::ELEMENT, |inner, &comb| Self {
            len: comb.count.saturating_mul(inner.len),
            spans: vec![Span { comb, before: 0, inner }],
        })
    }

    /// The elements of `slab`, in an array of `rank` axes; `None` if it is malformed.
    pub fn of(slab: &Hyperslab, rank: usize) -> Option<Self> {
        match slab {
            Hyperslab::Regular(slab) => {
                let combs: Option<Vec<Comb>> = (0..rank).map(|axis| Comb::of(slab, axis)).collect();
                Some(Self::product(&combs?))
            }
            Hyperslab::Blocks(blocks) => Self::of_blocks(&mut Vec::from_iter(blocks), 0, rank),
        }
    }

    /// libhdf5 lists blocks so that, on the slowest axis, two either have the same range or share no
    /// index; and among those with the same range, likewise on the next axis.
    fn of_blocks(blocks: &mut [&HyperslabBlock], axis: usize, rank: usize) -> Option<Self> {
        if axis == rank {
            return Some(Self::ELEMENT);
        }
        let bounds =
            |block: &HyperslabBlock| Some((*block.start.get(axis)?, *block.end.get(axis)?));
        blocks.sort_by_key(|block| bounds(block));
        let mut selection = Self { spans: Vec::new(), len: 0 };
        for group in blocks.chunk_by_mut(|a, b| bounds(a) == bounds(b)) {
            let (first, last) = bounds(group[0])?;
            let comb =
                Comb::range(first as usize, last.checked_sub(first)?.checked_add(1)? as usize);
            if selection.spans.last().is_some_and(|span| span.comb.end() > comb.start) {
                return None;
            }
            let inner = Self::of_blocks(group, axis + 1, rank)?;
            let before = selection.len;
            selection.len = before.checked_add(comb.count.checked_mul(inner.len)?)?;
            selection.spans.push(Span { comb, before, inner });
        }
        Some(selection)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.spans.iter().map(|span| size_of::<Span>() + span.inner.bytes()).sum()
    }

    /// The least box around it. It must not be empty.
    pub fn bounds(&self) -> Region {
        fn widen(selection: &Selection, axis: usize, ends: &mut Vec<(usize, usize)>) {
            for Span { comb, inner, .. } in &selection.spans {
                match ends.get_mut(axis) {
                    Some(known) => *known = (known.0.min(comb.start), known.1.max(comb.end())),
                    None => ends.push((comb.start, comb.end())),
                }
                widen(inner, axis + 1, ends);
            }
        }
        let mut ends = Vec::new();
        widen(self, 0, &mut ends);
        let (start, shape) = ends.iter().map(|&(start, end)| (start, end - start)).unzip();
        Region { start, shape }
    }

    /// Sets `index` to the element at `ordinal`. Returns how many from it on are neighbours along the
    /// last axis.
    pub fn locate(&self, mut ordinal: usize, index: &mut [usize]) -> usize {
        let mut level = self;
        let mut run = 1;
        for position in index {
            let span = &level.spans[level.spans.partition_point(|span| span.before <= ordinal) - 1];
            let nth = (ordinal - span.before) / span.inner.len;
            ordinal = (ordinal - span.before) % span.inner.len;
            *position = span.comb.index(nth);
            run = span.comb.run_from(nth);
            level = &span.inner;
        }
        run
    }

    /// Calls `visit(ordinal, index, len)` for each run of neighbours along the last axis that lies in
    /// `region`.
    pub fn for_each_run(&self, region: &Region, visit: &mut dyn FnMut(usize, &[usize], usize)) {
        match region.shape.len() {
            0 => visit(0, &[], 1),
            _ => self.descend(region, 0, &mut Dims::new(), visit),
        }
    }

    /// The same below the element `first`, whose slower axes are at `index`.
    fn descend(
        &self,
        region: &Region,
        first: usize,
        index: &mut Dims<usize>,
        visit: &mut dyn FnMut(usize, &[usize], usize),
    ) {
        let axis = index.len();
        let passed = self.spans.partition_point(|span| span.comb.end() <= region.start[axis]);
        let spans =
            self.spans[passed..].iter().take_while(|span| span.comb.start < region.end(axis));
        for Span { comb, before, inner } in spans {
            let mut nth = comb.count_below(region.start[axis]);
            let end = comb.count_below(region.end(axis));
            while nth < end {
                let ordinal = first + before + nth * inner.len;
                index.push(comb.index(nth));
                if index.len() == region.shape.len() {
                    let len = comb.run_from(nth).min(end - nth);
                    visit(ordinal, index, len);
                    nth += len;
                } else {
                    inner.descend(region, ordinal, index, visit);
                    nth += 1;
                }
                index.pop();
            }
        }
    }
}
