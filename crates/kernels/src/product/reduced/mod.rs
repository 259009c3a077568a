//! Products in less than their result's precision. They run on the same driver as any other, with
//! another way to pack and another to store.
//!
//! Packing scales each row of a block of A, and each column of a block of B, and rounds it into
//! *words* ([`WordFormat`](crate::isa::WordFormat)). The store undoes the scales. In these files a
//! *lane* is such a row or column.
//!
//! This file cuts a product down to single real batches. `balance` readies the summed index of one,
//! `pack` packs a block, and `round` rounds a lane.

mod balance;
mod pack;
mod round;

use einstream_tensor::{Arithmetic, Binary, DType, Op, Precision, Program, Scalar};

pub use pack::{ExactFactor, MAX_INTEGER_DEPTH, WordBlock, WordPacking};
pub use round::{Lane, Round};

use super::form::MatrixForm;
use super::{Product, blocked, finish, simplified};
use crate::context::Context;
use crate::nest::Nest;

/// The workspace that a thread needs. With less, a product runs in its result's own precision.
pub const MIN_REDUCED_BYTES: usize = 64 << 10;

/// A batch of fewer multiply-adds does not repay a look at its summed index.
const MIN_BALANCED_POINTS: f64 = 4e6;

/// Runs a product on words of `precision`, as far as its shape and the workspace allow. Returns the
/// arithmetic that ran.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn run(
    nest: &Nest<'_>,
    product: &Product<'_>,
    precision: Precision,
    context: Context<'_>,
) -> Arithmetic {
    let (nest, roles) = &simplified(nest, product.roles);
    let product = &Product { roles, ..*product };
    let dtype = nest.output().dtype;
    // SAFETY: each call below is given the valid nest, or one box of it after another.
    unsafe {
        // Twice the least, because balancing takes some of it.
        let threads_with_room = context.workspace_bytes() / (2 * MIN_REDUCED_BYTES);
        let form = MatrixForm::new(nest, product, context.kernels.micro_kernel(DType::F32));
        let Some(form) = form.filter(|_| threads_with_room > 0) else {
            return blocked(nest, &Product { arithmetic: Arithmetic::Plain, ..*product }, context);
        };
        let mut context = context.with_at_most(threads_with_room);
        let unfinished = Product { finish: None, ..*product };

        if dtype.is_complex() {
            let arithmetic = by_parts(nest, &unfinished, precision, context.reborrow());
            finish(nest, product.finish, context);
            return arithmetic;
        }
        let batches = form.batch.len();
        let has_small_batches = batches > 1 && nest.points() < MIN_BALANCED_POINTS * batches as f64;
        if dtype.is_exact() || has_small_batches {
            return blocked(nest, product, context);
        }
        // Balancing takes one batch, with a depth that its lists have room for.
        if batches > 1 {
            let [first, second] = &nest.halves(&form.batch.axes);
            let arithmetic = run(first, product, precision, context.reborrow());
            return arithmetic.joined(run(second, product, precision, context));
        }
        if form.depth.len() * balance::BYTES_PER_INDEX > context.workspace_bytes() / 4 {
            let [first, second] = &nest.halves(&form.depth.axes);
            let adding = Product { accumulate: true, ..unfinished };
            let first = run(first, &unfinished, precision, context.reborrow());
            let second = run(second, &adding, precision, context.reborrow());
            finish(nest, product.finish, context);
            return first.joined(second);
        }
        balance::run(nest, product, &form, precision, context)
    }
}

/// A real number that is read from a complex factor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Real,
    Imaginary,
    NegatedImaginary,
}

/// A complex product as four real ones. Returns the arithmetic that ran.
///
/// # Safety
/// The nest must be valid.
unsafe fn by_parts(
    nest: &Nest<'_>,
    product: &Product<'_>,
    precision: Precision,
    mut context: Context<'_>,
) -> Arithmetic {
    // The first two make the real part of the output, and the last two its imaginary part.
    let terms = [
        (Part::Real, Part::Real),
        (Part::NegatedImaginary, Part::Imaginary),
        (Part::Real, Part::Imaginary),
        (Part::Imaginary, Part::Real),
    ];
    let real = nest.output().dtype.real();
    let mut arithmetic = Arithmetic::Plain;
    for (index, (left_part, right_part)) in terms.into_iter().enumerate() {
        let mut real_nest = nest.clone();
        let output = real_nest.output_mut();
        output.address = output.address.add(index / 2 * real.size());
        output.dtype = real;
        let term = Product {
            left: &part_of(product.left, left_part),
            right: &part_of(product.right, right_part),
            accumulate: product.accumulate || index % 2 == 1,
            ..*product
        };
        // All four have the same points, which count once.
        let context = if index == 0 { context.reborrow() } else { context.uncounted() };
        // SAFETY: the nest's output is one half of each element of a valid nest's.
        arithmetic = arithmetic.joined(unsafe { run(&real_nest, &term, precision, context) });
    }
    arithmetic
}

/// The program that gives one part of the complex result of `program`.
fn part_of(program: &Program, part: Part) -> Program {
    let dtype = program.dtype();
    let mut program = program.clone();
    // A cast keeps the real part, and that of `z × -i` is the imaginary part of `z`.
    if part != Part::Real {
        let sign = if part == Part::Imaginary { -1.0 } else { 1.0 };
        let value = program.instructions.len() - 1;
        program.append(|_| Op::Constant(Scalar::Complex(0.0, sign)), dtype);
        program.append(|constant| Op::Binary(Binary::Multiply, value, constant), dtype);
    }
    program.append(|last| Op::Cast(last, dtype.real()), dtype.real());
    program
}
