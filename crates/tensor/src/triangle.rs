//! Packed triangles. A pair of axes (p, q) is stored as one, which holds the lower triangle row by row:
//!
//! ```text
//! with the diagonal      0            without it      .
//!                        1 2                          0 .
//!                        3 4 5                        1 2 .
//! ```

use std::hash::{Hash, Hasher};
use std::ops::Range;

/// What a packed triangle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// A symmetric matrix.
    Symmetric,
    /// An antisymmetric matrix. Its diagonal is zero, and is not stored.
    Antisymmetric,
    /// One half of a symmetric matrix of floats: the diagonal is halved on its way, and there are zeros
    /// above it. The matrix is that half plus its transpose. Only the planner makes such views.
    Half,
}

/// Receipts hold hashes of graphs. Those with symmetric triangles alone must keep theirs.
impl Hash for Triangle {
    fn hash<H: Hasher>(&self, state: &mut H) {
        if *self != Self::Symmetric {
            state.write_u8(*self as u8);
        }
    }
}

impl Triangle {
    /// The triangle of a matrix that is `sign` times its transpose, if that is 1 or -1.
    pub fn of_sign(sign: i64) -> Option<Self> {
        match sign {
            1 => Some(Self::Symmetric),
            -1 => Some(Self::Antisymmetric),
            _ => None,
        }
    }

    /// The number of elements that are stored of `row`.
    pub fn row_len(self, row: usize) -> usize {
        row + usize::from(self != Self::Antisymmetric)
    }

    /// The packed index at which `row` begins. It is also the packed length of a matrix of that side.
    pub fn row_start(self, row: usize) -> usize {
        let row = row as u128;
        let doubled = if self == Self::Antisymmetric { row * row - row } else { row * row + row };
        (doubled / 2) as usize
    }

    /// The row that the packed `index` is in.
    pub fn row_of(self, index: usize) -> usize {
        let with_diagonal = ((8 * index as u128 + 1).isqrt() - 1) / 2;
        with_diagonal as usize + usize::from(self == Self::Antisymmetric)
    }

    /// The rows that the `packed` indices touch. There must be some.
    pub fn rows_of(self, packed: Range<usize>) -> Range<usize> {
        self.row_of(packed.start)..self.row_of(packed.end - 1) + 1
    }

    /// The side of the matrix whose triangle has `len` elements, if there is one.
    pub fn side(self, len: usize) -> Option<usize> {
        let side = self.row_of(len);
        (self.row_start(side) == len).then_some(side)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_follow_each_other() {
        for triangle in [Triangle::Symmetric, Triangle::Antisymmetric] {
            let mut index = 0;
            for row in 0..40 {
                assert_eq!(triangle.row_start(row), index);
                for column in 0..triangle.row_len(row) {
                    assert_eq!(triangle.row_of(index), row);
                    assert_eq!(triangle.side(index), (column == 0).then_some(row));
                    index += 1;
                }
            }
        }
    }
}
