//! Products in less than their result's precision. They run on the same driver as any other, with
//! another way to pack and another to store.

mod balance;
mod nibbles;
mod pack;
mod round;

use einstream_tensor::{Binary, DType, Op, Precision, Program, Scalar};

pub use nibbles::{BLOCK, Grids, RUN, Row, dot};
pub use pack::{Job, MAX_INTEGER_DEPTH, Packing};
pub use round::{Lane, Round};

use super::roles::Roles;
use super::{Product, blocked, finish};
use crate::crew::Crew;
use crate::nest::Nest;
use pack::Exact;

/// The workspace that a thread needs. With less, a product runs in its result's own precision.
pub const MIN_REDUCED_BYTES: usize = 64 << 10;

/// A batch of fewer multiply-adds does not repay a look at its summed index.
const MIN_BALANCED_POINTS: f64 = 4e6;

/// The precision that a product is to run in, unless that is the result's own. Bytes are
/// multiplied as such without being asked, because that is exact.
pub fn precision(nest: &Nest, product: &Product<'_>) -> Option<Precision> {
    let is_exact = |program| Exact::of(nest, program).is_some();
    match (nest.output().dtype.real(), product.precision) {
        (DType::I64, _) => {
            (is_exact(product.left) && is_exact(product.right)).then_some(Precision::Int8)
        }
        (_, Some(Precision::F64)) | (DType::F32, Some(Precision::F32)) => None,
        (_, asked) => asked,
    }
}

/// Runs a product whose precision is set.
pub fn run(nest: &Nest, product: &Product<'_>, precision: Precision, crew: Crew<'_>) {
    let (nest, dtype) = (&nest.simplified(), nest.output().dtype);
    if precision == Precision::Int8 && nibbles::run(nest, product, crew) {
        return finish(nest, product, crew);
    }
    let threads = crew.threads.min(crew.workspace_bytes / (2 * MIN_REDUCED_BYTES));
    let roles = Roles::assign(nest, product, crew.kernels.micro_kernel(DType::F32));
    let Some(roles) = roles.filter(|_| threads > 0) else {
        return blocked(nest, &Product { precision: None, ..*product }, crew);
    };
    let (crew, open) = (crew.limited(threads as f64, 1.0), Product { finish: None, ..*product });
    let batches = roles.batch.len();
    if dtype.is_complex() {
        by_parts(nest, &open, precision, crew);
    } else if dtype.is_exact()
        || (batches > 1 && nest.points() < MIN_BALANCED_POINTS * batches as f64)
    {
        return blocked(nest, product, crew);
    } else if batches > 1 {
        return nest
            .halves(&roles.batch.axes)
            .iter()
            .for_each(|half| run(half, product, precision, crew));
    } else if roles.depth.len() * balance::BYTES_PER_INDEX > crew.workspace_bytes / 4 {
        let [first, second] = &nest.halves(&roles.depth.axes);
        run(first, &open, precision, crew);
        run(second, &Product { accumulate: true, ..open }, precision, crew);
    } else {
        return balance::run(nest, product, &roles, precision, crew);
    }
    finish(nest, product, crew);
}

/// A complex product as four real ones.
fn by_parts(nest: &Nest, product: &Product<'_>, precision: Precision, crew: Crew<'_>) {
    // The real parts of z times these are its imaginary part, and minus that.
    let [imaginary, negated] = [-1.0, 1.0].map(|sign| Some(Scalar::Complex(0.0, sign)));
    let terms = [(None, None), (negated, imaginary), (None, imaginary), (imaginary, None)];
    for (index, (left, right)) in terms.into_iter().enumerate() {
        let (mut part, dtype) = (nest.clone(), nest.output().dtype.real());
        let output = part.output_mut();
        (output.address, output.dtype) = (output.address.add(index / 2 * dtype.size()), dtype);
        let (left, right) = (&real_part(product.left, left), &real_part(product.right, right));
        let accumulate = product.accumulate || index % 2 == 1;
        let crew = if index == 0 { crew } else { crew.uncounted() };
        run(&part, &Product { left, right, accumulate, ..*product }, precision, crew);
    }
}

/// `program` times the number `factor`, and the real part of that.
fn real_part(program: &Program, factor: Option<Scalar>) -> Program {
    let (mut part, dtype) = (program.clone(), program.dtype());
    if let Some(factor) = factor {
        let value = part.instructions.len() - 1;
        part.append(|_| Op::Constant(factor), dtype);
        part.append(|constant| Op::Binary(Binary::Multiply, value, constant), dtype);
    }
    part.append(|last| Op::Cast(last, dtype.real()), dtype.real());
    part
}
