//! Products with fewer multiplications: Strassen's method, and 3M for complex numbers.
//!
//! Both replace one product by a few smaller or real ones, the *terms*. A term multiplies a sum of parts
//! of A by a sum of parts of B, and adds the result to several parts of C. Strassen's first term is
//!
//! ```text
//! (A00 + A11) × (B00 + B11), added to C00 and to C11
//! ```
//!
//! The sums of parts are programs, which are evaluated as blocks are packed. A term's result goes to the
//! workspace, and from there to each part of C in one pass. (Adding each micro-tile to several parts
//! needs no such room, but was a tenth slower: their rows fight for the same sets of the caches.)

use einstream_tensor::{Arithmetic, Binary, DType, Dims, Op, Program, Role, Scalar};

use super::form::MatrixForm;
use super::{Product, blocked, finish, simplified, symmetric};
use crate::context::{Context, MIN_WORKSPACE_BYTES};
use crate::group::Group;
use crate::nest::{Nest, Operand};
use crate::sweep::{self, Sweep};

/// A term's result may take this many quarters of the workspace. A larger one is computed in boxes.
const RESULT_QUARTERS: usize = 3;

/// It is added to C in bands of about this many elements, which stay in cache for all the parts.
const BAND_LEN: usize = 16 << 10;

/// A square of a matrix that is cut into equal ones, with the sign that it takes in a sum.
#[derive(Clone, Copy)]
struct Part {
    row: usize,
    column: usize,
    sign: f64,
}

/// The parts that one of Strassen's terms has of A, B and C. The first of each factor is positive.
#[derive(Clone)]
struct Term<Parts> {
    a: Parts,
    b: Parts,
    c: Parts,
}

const fn plus(row: usize, column: usize) -> Part {
    Part { row, column, sign: 1.0 }
}

const fn minus(row: usize, column: usize) -> Part {
    Part { row, column, sign: -1.0 }
}

#[rustfmt::skip]
const STRASSEN: [Term<&[Part]>; 7] = [
    Term { a: &[plus(0, 0), plus(1, 1)],  b: &[plus(0, 0), plus(1, 1)],  c: &[plus(0, 0), plus(1, 1)] },
    Term { a: &[plus(1, 0), plus(1, 1)],  b: &[plus(0, 0)],              c: &[plus(1, 0), minus(1, 1)] },
    Term { a: &[plus(0, 0)],              b: &[plus(0, 1), minus(1, 1)], c: &[plus(0, 1), plus(1, 1)] },
    Term { a: &[plus(1, 1)],              b: &[plus(1, 0), minus(0, 0)], c: &[plus(0, 0), plus(1, 0)] },
    Term { a: &[plus(0, 0), plus(0, 1)],  b: &[plus(1, 1)],              c: &[minus(0, 0), plus(0, 1)] },
    Term { a: &[plus(1, 0), minus(0, 0)], b: &[plus(0, 0), plus(0, 1)],  c: &[plus(1, 1)] },
    Term { a: &[plus(0, 1), minus(1, 1)], b: &[plus(1, 0), plus(1, 1)],  c: &[plus(0, 0)] },
];

/// One of the real products that make a complex one.
#[derive(Clone, Copy)]
struct RealTerm {
    /// Each factor is the real part of its element times this.
    turn: [f64; 2],
    /// The product is added to C times this.
    weight: [f64; 2],
}

/// With p = re(a) re(b), q = im(a) im(b) and r = (re(a) + im(a)) (re(b) + im(b)), the product of `a` and
/// `b` is p − q + i (r − p − q).
const THREE_M: [RealTerm; 3] = [
    RealTerm { turn: [1.0, 0.0], weight: [1.0, -1.0] },
    RealTerm { turn: [0.0, -1.0], weight: [-1.0, -1.0] },
    RealTerm { turn: [1.0, -1.0], weight: [0.0, 1.0] },
];

const REAL: [RealTerm; 1] = [RealTerm { turn: [1.0, 0.0], weight: [1.0, 0.0] }];

/// The terms after so many `halvings`: each level cuts every part of the one before into four.
fn terms(halvings: u32) -> Vec<Term<Vec<Part>>> {
    let refine = |coarse: &[Part], fine: &[Part]| {
        let mut parts = Vec::new();
        for outer in coarse {
            parts.extend(fine.iter().map(|inner| Part {
                row: 2 * outer.row + inner.row,
                column: 2 * outer.column + inner.column,
                sign: outer.sign * inner.sign,
            }));
        }
        parts
    };
    let whole = vec![plus(0, 0)];
    let mut terms = vec![Term { a: whole.clone(), b: whole.clone(), c: whole }];
    for _ in 0..halvings {
        let mut finer = Vec::new();
        for Term { a, b, c } in &terms {
            finer.extend(STRASSEN.iter().map(|term| Term {
                a: refine(a, term.a),
                b: refine(b, term.b),
                c: refine(c, term.c),
            }));
        }
        terms = finer;
    }
    terms
}

/// The axes that are cut into parts: the longest of each group.
#[derive(Clone, Copy)]
struct Cuts {
    row: usize,
    column: usize,
    depth: usize,
}

/// Computes a product in [`Arithmetic::Fast`] if that can gain anything, and else plainly. Returns the
/// arithmetic that ran.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn run(nest: &Nest<'_>, product: &Product<'_>, mut context: Context<'_>) -> Arithmetic {
    let (nest, roles) = &simplified(nest, product.roles);
    let plain = &Product { roles, arithmetic: Arithmetic::Plain, ..*product };
    let dtype = nest.output().dtype;
    let form =
        MatrixForm::new(nest, plain, context.kernels.micro_kernel(DType::F64)).filter(|form| {
            let is_stored = |program: &Program| {
                program.as_input().is_some_and(|input| nest.operands[input].decoder.is_none())
            };
            context.workspace_bytes() >= 2 * MIN_WORKSPACE_BYTES
                && dtype.real() == DType::F64
                && is_stored(plain.left)
                && is_stored(plain.right)
                && !symmetric::applies(nest, plain, form)
        });
    // SAFETY: passed on to the caller.
    let Some(form) = form else { return unsafe { blocked(nest, plain, context) } };

    let longest = |group: &Group| {
        group.axes.iter().copied().max_by_key(|&axis| nest.extents[axis]).expect("it has an axis")
    };
    let cuts = Cuts {
        row: longest(&form.rows),
        column: longest(&form.columns),
        depth: longest(&form.depth),
    };
    let axes = [cuts.row, cuts.column, cuts.depth];
    let side = form.rows.len().min(form.columns.len()).min(form.depth.len());
    // Each part keeps at least two indices of the axes that are cut, and so is a product too.
    let halvings = axes.iter().fold(product.arithmetic.halvings(side), |halvings, &axis| {
        halvings.min((nest.extents[axis] / 2).ilog2())
    });
    if halvings == 0 && !dtype.is_complex() {
        // SAFETY: passed on to the caller.
        return unsafe { blocked(nest, plain, context) };
    }

    let roles = &form.roles(nest);
    let unfinished =
        Product { left: form.a.program, right: form.b.program, finish: None, roles, ..*plain };
    // The few indices that do not divide into the parts are peeled off, and done plainly.
    let mut even = nest.clone();
    let mut peeled = Vec::new();
    for axis in axes {
        let extent = even.extents[axis];
        let kept = extent >> halvings << halvings;
        if kept < extent {
            let mut rest = even.clone();
            rest.narrow(axis, kept, extent - kept);
            let accumulate = product.accumulate || axis == cuts.depth;
            peeled.push((rest, Product { accumulate, ..unfinished }));
            even.narrow(axis, 0, kept);
        }
    }
    // SAFETY: each call is given the valid nest, or one box of it after another.
    unsafe {
        by_terms(&even, &unfinished, cuts, halvings, context.reborrow());
        for (rest, product) in &peeled {
            blocked(rest, product, context.reborrow());
        }
        finish(nest, product.finish, context);
    }
    product.arithmetic
}

/// Computes a product term by term.
///
/// # Safety
/// The nest must be valid, and the extents of the `cuts` be multiples of the number of parts.
unsafe fn by_terms(
    nest: &Nest<'_>,
    product: &Product<'_>,
    cuts: Cuts,
    halvings: u32,
    mut context: Context<'_>,
) {
    let output = nest.output();
    let dtype = output.dtype;
    let mut extents = nest.extents.clone();
    for axis in [cuts.row, cuts.column, cuts.depth] {
        extents[axis] >>= halvings;
    }
    // A part of an operand whose rows and columns lie along these axes.
    let part_of = |operand: &Operand, part: &Part, [down, across]: [usize; 2]| {
        let offset = (part.row * extents[down]) as isize * operand.strides[down]
            + (part.column * extents[across]) as isize * operand.strides[across];
        operand.at(operand.address.offset(offset))
    };
    let [a, b] = [product.left, product.right]
        .map(|factor| &nest.operands[factor.as_input().expect("the factors are inputs")]);

    let terms = terms(halvings);
    let real_terms: &[RealTerm] = if dtype.is_complex() { &THREE_M } else { &REAL };
    let points_per_term = nest.points() as usize / (terms.len() * real_terms.len());
    // By part of C: whether it holds something to add to.
    let mut is_begun = vec![product.accumulate; 1 << (2 * halvings)];
    for term in &terms {
        let mut operands = Vec::new();
        operands.extend(term.a.iter().map(|part| part_of(a, part, [cuts.row, cuts.depth])));
        operands.extend(term.b.iter().map(|part| part_of(b, part, [cuts.depth, cuts.column])));
        operands.extend(term.c.iter().map(|part| part_of(output, part, [cuts.row, cuts.column])));
        let parts = &Nest::of(&extents, operands);
        for real_term in real_terms {
            let mut additions = Vec::new();
            for part in &term.c {
                let is_begun = &mut is_begun[(part.row << halvings) + part.column];
                let weight = real_term.weight.map(|weight| weight * part.sign);
                let accumulate = std::mem::replace(is_begun, true);
                additions.push(Addition { program: weighted(weight, dtype), accumulate });
            }
            let term_product = Product {
                left: &sum_of_parts(&term.a, 0, dtype, real_term.turn),
                right: &sum_of_parts(&term.b, term.a.len(), dtype, real_term.turn),
                accumulate: false,
                ..*product
            };
            // SAFETY: all the operands are parts of the valid nest's.
            unsafe { add_term(parts, &term_product, &additions, context.uncounted()) };
            if !context.progress.advance(points_per_term) {
                return;
            }
        }
    }
}

/// How a term's result gets into one part of C.
struct Addition {
    /// What it makes of the result, which is its input.
    program: Program,
    accumulate: bool,
}

/// Computes one real term, and adds it to its parts of C.
///
/// # Safety
/// The operands of `parts` must be the term's inputs and then a part of C for each addition, and make
/// a valid nest with any of those for its output.
unsafe fn add_term(
    parts: &Nest<'_>,
    product: &Product<'_>,
    additions: &[Addition],
    mut context: Context<'_>,
) {
    let (inputs, targets) = parts.operands.split_at(parts.operands.len() - additions.len());
    let kept_axes = targets[0].axes();
    let result_bytes = parts.len_of(&targets[0]) * size_of::<f64>();
    let spare_bytes = context.workspace_bytes() - MIN_WORKSPACE_BYTES;
    // SAFETY: passed on to the caller. The result is set aside, and written before it is read.
    unsafe {
        if result_bytes > spare_bytes / 4 * RESULT_QUARTERS {
            // Cutting a batch costs nothing, while cutting a side has the other factor summed again.
            let is_batch =
                |&axis: &usize| product.roles[axis] == Role::Batch && parts.extents[axis] > 1;
            let batch_axes: Dims<usize> = kept_axes.iter().copied().filter(is_batch).collect();
            for half in &parts.halves(if batch_axes.is_empty() { &kept_axes } else { &batch_axes })
            {
                add_term(half, product, additions, context.reborrow());
            }
            return;
        }
        let result =
            Operand::dense(context.take(result_bytes), DType::F64, &parts.extents, &kept_axes);
        let nest = Nest::of(&parts.extents, inputs.iter().chain([&result]).cloned());
        let threads_with_room = context.workspace_bytes() / MIN_WORKSPACE_BYTES;
        let mut context = context.with_at_most(threads_with_room);
        blocked(&nest, product, context.reborrow());

        let sums = Nest::of(&nest.kept().extents, [&result].into_iter().chain(targets).cloned());
        let slowest = kept_axes[kept_axes.len() - 1];
        let extent = sums.extents[slowest];
        let band_extent = (BAND_LEN * extent / sums.len_of(&result)).max(1);
        context.share(extent.div_ceil(band_extent), |mut solo, queue| {
            while let Some(number) = queue.take_one() {
                let start = number * band_extent;
                let mut band = sums.clone();
                band.narrow(slowest, start, band_extent.min(extent - start));
                for (target, &Addition { ref program, accumulate }) in
                    band.operands[1..].iter().zip(additions)
                {
                    let nest = Nest::of(&band.extents, [band.operands[0].clone(), target.clone()]);
                    sweep::run(
                        &nest,
                        &Sweep { accumulate, ..Sweep::map(program) },
                        solo.reborrow(),
                    );
                }
            }
        });
    }
}

/// Its input times `weight`, which has a real and an imaginary part.
fn weighted(weight: [f64; 2], dtype: DType) -> Program {
    let mut program = Program::input(0, dtype);
    if weight != [1.0, 0.0] {
        let [re, im] = weight;
        let weight = if dtype.is_complex() { Scalar::Complex(re, im) } else { Scalar::Real(re) };
        program.append(|_| Op::Constant(weight), dtype);
        program.append(|weight| Op::Binary(Binary::Multiply, 0, weight), dtype);
    }
    program
}

/// The real part of `turn` times the sum of `parts`, which are the inputs from `first_input` on.
fn sum_of_parts(parts: &[Part], first_input: usize, dtype: DType, turn: [f64; 2]) -> Program {
    let mut program = Program::input(first_input, dtype);
    for (input, part) in (first_input..).zip(parts).skip(1) {
        let operation = if part.sign > 0.0 { Binary::Add } else { Binary::Subtract };
        let sum = program.instructions.len() - 1;
        program.append(|_| Op::Input(input), dtype);
        program.append(|next| Op::Binary(operation, sum, next), dtype);
    }
    if turn != [1.0, 0.0] {
        let sum = program.instructions.len() - 1;
        program.append(|_| Op::Constant(Scalar::Complex(turn[0], turn[1])), dtype);
        program.append(|turn| Op::Binary(Binary::Multiply, sum, turn), dtype);
    }
    if dtype.is_complex() {
        program.append(|last| Op::Cast(last, DType::F64), DType::F64);
    }
    program
}
