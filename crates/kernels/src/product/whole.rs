//! Products of narrow integers, computed in `f64`.
//!
//! Few processors multiply vectors of 64-bit integers quickly, and all multiply doubles so. A double
//! holds whole numbers exactly, as long as they are small enough. So if the factors are stored in few
//! enough bits, they are packed as doubles, and each block's sums are added to C as integers. The result
//! is that of integer arithmetic, to the bit.

use einstream_tensor::{DType, Program};

use super::Product;
use crate::nest::Nest;

/// The most bits that the sizes of the two factors may have together: enough for 32 times 8.
const MAX_PRODUCT_BITS: usize = 40;

/// The longest sum in one block. It stays under 2⁵¹, which the store can convert.
pub const MAX_DEPTH: usize = 1 << (51 - MAX_PRODUCT_BITS);

/// The left and the right factor as doubles, if the product is one of integers that are narrow enough.
pub fn factors(nest: &Nest<'_>, product: &Product<'_>) -> Option<[Program; 2]> {
    if nest.output().dtype != DType::I64 {
        return None;
    }
    let inputs = [product.left.as_input()?, product.right.as_input()?];
    let [left, right] = inputs.map(|input| nest.operands[input].dtype);
    let is_narrow =
        left.is_exact() && right.is_exact() && 8 * (left.size() + right.size()) <= MAX_PRODUCT_BITS;
    is_narrow.then(|| inputs.map(|input| Program::input(input, DType::F64)))
}
