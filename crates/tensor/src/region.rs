//! Boxes of an array, and the grids that cut them up.

use crate::Dims;

/// A box of an array: a range on every axis.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Region {
    /// The first index on each axis.
    pub start: Dims<usize>,
    /// The number of indices on each axis.
    pub shape: Dims<usize>,
}

/// The part `number` of `0..count`, if that is cut into `parts` whose lengths differ by at most one.
pub fn even_part(count: usize, number: usize, parts: usize) -> std::ops::Range<usize> {
    let edge = |at: usize| (count as u128 * at as u128 / parts as u128) as usize;
    edge(number)..edge(number + 1)
}

/// Steps `index` to the next position in `shape`, last axis fastest. Returns false on wrapping.
#[inline]
pub fn advance(index: &mut [usize], shape: &[usize]) -> bool {
    for (position, &extent) in index.iter_mut().zip(shape).rev() {
        *position += 1;
        if *position < extent {
            return true;
        }
        *position = 0;
    }
    false
}

impl Region {
    /// The box that begins at `start`.
    pub fn new(start: &[usize], shape: &[usize]) -> Self {
        Self { start: start.into(), shape: shape.into() }
    }

    /// All of an array.
    pub fn whole(shape: &[usize]) -> Self {
        Self { start: Dims::from_elem(0, shape.len()), shape: shape.into() }
    }

    /// The cell at `index` of a grid of `cell`-shaped boxes. It may reach past the array.
    pub fn cell(index: &[usize], cell: &[usize]) -> Self {
        Self { start: index.iter().zip(cell).map(|(i, c)| i * c).collect(), shape: cell.into() }
    }

    /// The largest box of an array of `shape` that begins the row-major range `flat`.
    pub fn first_box(shape: &[usize], flat: std::ops::Range<usize>) -> Self {
        let mut region = Self::whole(shape);
        let mut below = 1;
        let mut is_growing = true;
        for axis in (0..shape.len()).rev() {
            region.start[axis] = flat.start / below % shape[axis];
            let room = (shape[axis] - region.start[axis]).min(flat.len() / below);
            region.shape[axis] = if is_growing { room } else { 1 };
            is_growing &= room == shape[axis];
            below *= shape[axis];
        }
        region
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    /// Whether the box holds no element.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// One past the last index on `axis`.
    pub fn end(&self, axis: usize) -> usize {
        self.start[axis] + self.shape[axis]
    }

    /// Whether it holds any point of a set, given a test of whether one lies between two indices in
    /// row-major order. There may be far too many indices to try each, so the box is halved.
    pub fn holds_any(&self, is_any_between: &dyn Fn(&[usize], &[usize]) -> bool) -> bool {
        let last = || (0..self.shape.len()).map(|axis| self.end(axis) - 1).collect::<Dims<_>>();
        if self.is_empty() || !is_any_between(&self.start, &last()) {
            return false;
        }
        let Some(axis) = self.shape.iter().position(|&count| count > 1) else { return true };
        let mut lower = self.clone();
        let mut upper = self.clone();
        lower.shape[axis] /= 2;
        upper.start[axis] = lower.end(axis);
        upper.shape[axis] -= lower.shape[axis];
        lower.holds_any(is_any_between) || upper.holds_any(is_any_between)
    }

    /// The part that the two boxes share.
    pub fn intersect(&self, other: &Self) -> Self {
        let (start, shape) = (0..self.shape.len())
            .map(|axis| {
                let start = self.start[axis].max(other.start[axis]);
                (start, self.end(axis).min(other.end(axis)).saturating_sub(start))
            })
            .unzip();
        Self { start, shape }
    }

    /// The same box, counted from the corner of `outer`.
    pub fn relative_to(&self, outer: &Self) -> Self {
        let start = self.start.iter().zip(&outer.start).map(|(inner, outer)| inner - outer);
        Self { start: start.collect(), shape: self.shape.clone() }
    }

    /// The reverse: this box, which is counted from the corner of `outer`, counted as `outer` is.
    pub fn placed_in(&self, outer: &Self) -> Self {
        let start = self.start.iter().zip(&outer.start).map(|(at, corner)| at + corner);
        Self { start: start.collect(), shape: self.shape.clone() }
    }

    /// Every index in the box, in row-major order.
    pub fn indices(&self) -> impl Iterator<Item = Dims<usize>> + use<> {
        let Self { start, shape } = self.clone();
        let mut offset: Dims<usize> = Dims::from_elem(0, shape.len());
        let mut more = !self.is_empty();
        std::iter::from_fn(move || {
            let index = more.then(|| start.iter().zip(&offset).map(|(s, o)| s + o).collect())?;
            more = advance(&mut offset, &shape);
            Some(index)
        })
    }

    /// The box cut along a grid of `cell`-shaped boxes.
    pub fn pieces(&self, cell: &[usize]) -> impl Iterator<Item = Self> + use<> {
        let region = self.clone();
        let cell = Dims::from(cell);
        self.cells(&cell).indices().map(move |index| Self::cell(&index, &cell).intersect(&region))
    }

    /// The box cut into row-major slabs of at most `limit` elements.
    pub fn slabs(&self, mut limit: usize) -> impl Iterator<Item = Self> + use<> {
        let mut cell = self.shape.clone();
        for extent in cell.iter_mut().rev() {
            *extent = limit.min(*extent).max(1);
            limit /= *extent;
        }
        let corner = self.start.clone();
        Self::whole(&self.shape).pieces(&cell).map(move |mut slab| {
            slab.start.iter_mut().zip(&corner).for_each(|(start, corner)| *start += corner);
            slab
        })
    }

    /// The box cut along `chunks` if there are any, and else into slabs of at most `limit` elements.
    pub fn pieces_or_slabs(
        &self,
        chunks: Option<&[usize]>,
        limit: usize,
    ) -> Box<dyn Iterator<Item = Self>> {
        match chunks {
            Some(chunks) => Box::new(self.pieces(chunks)),
            None => Box::new(self.slabs(limit)),
        }
    }

    /// The indices of the `cell`-shaped grid cells that the box touches.
    pub fn cells(&self, cell: &[usize]) -> Self {
        let (start, shape) = (0..cell.len())
            .map(|axis| {
                let first = self.start[axis] / cell[axis];
                let count = self.end(axis).div_ceil(cell[axis]) - first;
                (first, if self.shape[axis] == 0 { 0 } else { count })
            })
            .unzip();
        Self { start, shape }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_cover_a_box_exactly() {
        let region = Region::new(&[3, 0], &[6, 5]);
        let parts: Vec<_> = (region.cells(&[4, 2]).indices())
            .map(|index| Region::cell(&index, &[4, 2]).intersect(&region))
            .collect();
        assert_eq!(parts.len(), 9);
        assert_eq!(parts.iter().map(Region::len).sum::<usize>(), 30);
        assert_eq!(parts[8], Region::new(&[8, 4], &[1, 1]));
    }

    #[test]
    fn a_scalar_has_one_index_and_an_empty_box_none() {
        assert_eq!(Region::whole(&[]).indices().count(), 1);
        assert_eq!(Region::new(&[3], &[0]).cells(&[2]).indices().count(), 0);
    }
}
