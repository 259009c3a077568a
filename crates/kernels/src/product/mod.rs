//! Products: `C[batch, row, column] = Σ A[batch, row, depth] × B[batch, depth, column]`, where each
//! of the four indices is a group of any number of axes, at any strides.
//!
//! From the outside in:
//!
//! | File | Its job |
//! |---|---|
//! | this one | Picks the loops that suit the product's shape |
//! | `form` | Groups the axes by their roles, and picks which factor is A |
//! | `sharing` | Decides what each thread takes: batches, cells of a grid, or parts of the sum |
//! | `blocking` | Sizes the blocks (BLIS's MC, KC and NC), with a worked example |
//! | `driver` | Loops over the blocks, and hands them to the threads |
//! | `worker` | Packs and multiplies single blocks, on one thread |
//! | `micro`, `store` | The micro-kernel: sums in registers, and their way into C |
//! | `gauging` | Measures the matrices' norms on the way, for the check of a tolerance |
//!
//! `narrow` (many tiny products), `thin` (`f32` times a few columns of `f64`),
//! `symmetric` (a matrix times its transpose), `whole` (narrow integers),
//! `reduced` (less than the result's precision), and `fast` (fewer multiplications) are
//! special cases, and can be read last.

mod blocking;
mod driver;
mod fast;
mod form;
mod gauging;
mod micro;
mod narrow;
pub mod reduced;
mod schedule;
mod sharing;
mod store;
mod symmetric;
mod thin;
mod whole;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use einstream_tensor::{Arithmetic, DType, Dims, Precision, Program, Reduction, Role};

pub use micro::{BlockProduct, MicroKernel, add_products};
pub use store::{ImageLines, RowScale, Scales};
pub use thin::ThinKernel;

use crate::context::Context;
use crate::nest::Nest;
use crate::split::{self, Joining};
use crate::sweep::{self, Gauge, Sweep};
use crate::weights;
use blocking::{Blocking, Room};
use form::MatrixForm;
use reduced::{ExactFactor, MIN_REDUCED_BYTES, WordPacking};
use sharing::{Sharing, Size, THREAD_GRAIN};

/// Narrow products are bound by memory, so their work is counted as if each side were this much
/// longer.
const SIDE_OVERHEAD: usize = 8;

/// What to compute over a nest. The fields are those of the operation and its task.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: &'a Program,
    pub right: &'a Program,
    /// `None` also while the sums are not complete.
    pub finish: Option<&'a Program>,
    /// By axis of the nest.
    pub roles: &'a [Role],
    pub arithmetic: Arithmetic,
    pub accumulate: bool,
    pub is_symmetric: bool,
    /// By operand, as far as it goes: what measures it, in plain arithmetic.
    pub gauges: &'a [Option<&'a Gauge>],
}

impl Product<'_> {
    /// The precision of the words that the factors are packed into, unless they are packed as they are.
    fn word_precision(&self) -> Option<Precision> {
        match self.arithmetic {
            Arithmetic::Plain | Arithmetic::Fast { .. } => None,
            Arithmetic::Reduced(rung) => Some(rung),
            Arithmetic::ExactBytes => Some(Precision::Int8),
        }
    }
}

/// Something for each of the three matrices.
#[derive(Clone, Copy, Debug)]
struct PerMatrix<T> {
    a: T,
    b: T,
    c: T,
}

impl<T> PerMatrix<T> {
    #[inline(always)]
    fn map<U>(self, function: impl Fn(T) -> U) -> PerMatrix<U> {
        PerMatrix { a: function(self.a), b: function(self.b), c: function(self.c) }
    }
}

/// Computes a product, and returns the arithmetic that it ran in.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests), and the programs pass [`Program::check`] for
/// its inputs.
pub unsafe fn run(nest: &Nest<'_>, product: &Product<'_>, mut context: Context<'_>) -> Arithmetic {
    let dtype = nest.output().dtype;
    assert!(product.left.dtype() == dtype && product.right.dtype() == dtype);
    assert!(product.roles.len() == nest.rank(), "a product needs a role for each axis");
    let is_rounded = product.arithmetic == Arithmetic::Reduced(Precision::Int8);
    if is_rounded || product.arithmetic == Arithmetic::Plain {
        // SAFETY: passed on to the caller.
        unsafe {
            if weights::run(nest, product, is_rounded, context.reborrow()) {
                finish(nest, product.finish, context);
                return product.arithmetic;
            }
        }
    }
    // The plan's arithmetic stands, unless these operands would make it wrong.
    let is_possible = match product.arithmetic {
        Arithmetic::Plain => true,
        // SAFETY: passed on to the caller.
        Arithmetic::Fast { .. } => return unsafe { fast::run(nest, product, context) },
        Arithmetic::Reduced(_) => !dtype.is_exact(),
        Arithmetic::ExactBytes => {
            let is_bytes = |factor| ExactFactor::of(nest, factor).is_some();
            dtype.is_exact() && is_bytes(product.left) && is_bytes(product.right)
        }
    };
    // SAFETY: passed on to the caller.
    unsafe {
        match product.word_precision() {
            Some(precision) if is_possible => reduced::run(nest, product, precision, context),
            _ => blocked(nest, &Product { arithmetic: Arithmetic::Plain, ..*product }, context),
        }
    }
}

/// [`Nest::simplified`], with the roles of the axes that remain.
fn simplified<'a>(nest: &Nest<'a>, roles: &[Role]) -> (Nest<'a>, Dims<Role>) {
    let (nest, origins) = nest.simplified_with_origins();
    (nest, origins.iter().map(|&axis| roles[axis]).collect())
}

/// Picks the loops that suit the product's shape, and runs them. Returns the arithmetic that ran.
///
/// # Safety
/// The nest must be valid.
unsafe fn blocked(nest: &Nest<'_>, product: &Product<'_>, context: Context<'_>) -> Arithmetic {
    let (nest, roles) = &simplified(nest, product.roles);
    let product = &Product { roles, ..*product };
    let has_room_for_words = context.bytes_per_thread() >= MIN_REDUCED_BYTES;
    let word_precision = product.word_precision().filter(|_| has_room_for_words);
    // Words have the micro-tile of `f32`.
    let packed_dtype = if word_precision.is_some() { DType::F32 } else { nest.output().dtype };
    let kernels = context.kernels;
    let whole_kernel = kernels.whole.as_ref().filter(|_| word_precision.is_none());
    let whole_factors = whole_kernel.and_then(|_| whole::factors(nest, product));
    let form = match whole_kernel.zip(whole_factors.as_ref()) {
        Some((kernel, [left, right])) => {
            let form = MatrixForm::new(nest, &Product { left, right, ..*product }, kernel);
            form.map(|form| MatrixForm { max_depth: whole::MAX_DEPTH, ..form })
        }
        None => MatrixForm::new(nest, product, kernels.micro_kernel(packed_dtype)),
    };
    let Some(mut form) = form else {
        // SAFETY: passed on to the caller.
        unsafe { as_sweep(nest, product, context) };
        return Arithmetic::Plain;
    };
    let mut arithmetic = Arithmetic::Plain;
    if let Some(precision) = word_precision {
        let packing = WordPacking::choose(nest, &form, precision, kernels);
        form.kernel = kernels.word_kernel(packing.format);
        form.words = Some(packing);
        arithmetic = product.arithmetic;
    }

    let size = Size::of(&form);
    let Size { batches, rows, columns, depth } = size;
    let padded = |side: usize| (side + SIDE_OVERHEAD) as f64;
    let work = batches as f64 * padded(rows) * padded(columns) * padded(depth);
    let mut context = context.limited(work, THREAD_GRAIN);
    let threads = context.threads();
    let room = Room::of(&context, size);
    // SAFETY: the nest is valid, and the form and the blocking are made from it.
    unsafe {
        if narrow::run(nest, product, &form, context.reborrow()) {
            return arithmetic;
        }
        if size.is_deep(threads)
            && let Some(arithmetic) = split_depth(nest, product, context.reborrow())
        {
            return arithmetic;
        }
        if thin::run(nest, product, &form, context.reborrow()) {
            return arithmetic;
        }
        if let Sharing::BatchParts(parts) = size.sharing(threads, work) {
            let blocking = Blocking::new(nest, product, form, room.of_one_thread(parts));
            driver::batches_in_parallel(nest, &blocking, parts, context);
        } else {
            let blocking = Blocking::new(nest, product, form, room);
            driver::batches_in_turn(nest, &blocking, context);
        }
    }
    arithmetic
}

/// Computes a product that lacks rows, columns or depth, and so gains nothing from blocks.
///
/// # Safety
/// The nest must be valid.
unsafe fn as_sweep(nest: &Nest<'_>, product: &Product<'_>, mut context: Context<'_>) {
    let program = &product.left.times(product.right);
    let sweep = Sweep { program, reduction: Reduction::Sum, accumulate: product.accumulate };
    // SAFETY: passed on to the caller.
    unsafe {
        sweep::run(nest, &sweep, context.reborrow());
        finish(nest, product.finish, context);
    }
}

/// Gives each thread parts of the sum. Returns the arithmetic that ran; or `None`, having done
/// nothing, if there is no room for copies of the result.
///
/// # Safety
/// The nest must be valid.
unsafe fn split_depth(
    nest: &Nest<'_>,
    product: &Product<'_>,
    mut context: Context<'_>,
) -> Option<Arithmetic> {
    // The parts' sums are not the result.
    let gauges = &product.gauges[..product.gauges.len().min(nest.output_position())];
    let partial = Product { finish: None, accumulate: false, gauges, ..*product };
    let used_words = AtomicBool::new(false);
    let run_part = |part: &Nest<'_>, solo: Context<'_>| {
        // SAFETY: `split::reduce` gives out valid nests.
        if unsafe { blocked(part, &partial, solo) } != Arithmetic::Plain {
            used_words.store(true, Relaxed);
        }
    };
    let joining = Joining { reduction: Reduction::Sum, accumulate: product.accumulate };
    // SAFETY: passed on to the caller.
    unsafe {
        if !split::reduce(nest, joining, context.reborrow(), run_part) {
            return None;
        }
        finish(nest, product.finish, context);
    }
    Some(if used_words.into_inner() { product.arithmetic } else { Arithmetic::Plain })
}

/// Applies `program`, if there is one, to the complete sums in the nest's output, in place.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn finish(nest: &Nest<'_>, program: Option<&Program>, mut context: Context<'_>) {
    let Some(program) = program else { return };
    let mut nest = nest.kept();
    nest.add_input(nest.output().clone());
    // SAFETY: the new input is the output itself, point for point. A sweep that reduces nothing gives
    // each point to one thread, which reads it before it writes it.
    unsafe { sweep::run(&nest, &Sweep::map(program), context.uncounted()) };
}
