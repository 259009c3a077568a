//! Batched matrix products over index groups.

mod blocking;
mod driver;
mod micro;
mod narrow;
pub mod reduced;
mod roles;
mod store;
mod symmetric;
mod worker;

use einstream_tensor::{DType, Precision, Program, Reduction};

pub use micro::{BlockProduct, MicroKernel, add_products};
pub use store::{RowScale, Scales};

use crate::crew::Crew;
use crate::nest::Nest;
use crate::split;
use crate::sweep::{self, Sweep};
use blocking::Blocking;
use roles::Roles;

/// Multiply-adds that repay handing work to another thread.
const GRAIN: f64 = 200_000.0;

/// What to compute over a nest.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: &'a Program,
    pub right: &'a Program,
    pub finish: Option<&'a Program>,
    pub accumulate: bool,
    pub precision: Option<Precision>,
}

pub fn run(nest: &Nest, product: &Product<'_>, crew: Crew<'_>) {
    let dtype = nest.output().dtype;
    assert!(product.left.dtype() == dtype && product.right.dtype() == dtype);
    let product = &Product { precision: reduced::precision(nest, product), ..*product };
    match product.precision {
        Some(precision) => reduced::run(nest, product, precision, crew),
        None => blocked(nest, product, crew),
    }
}

/// Picks the loops that suit the product's shape, and runs them.
fn blocked(nest: &Nest, product: &Product<'_>, crew: Crew<'_>) {
    let nest = &nest.simplified();
    let has_room = crew.workspace_bytes / crew.threads >= reduced::MIN_REDUCED_BYTES;
    let precision = product.precision.filter(|_| has_room);
    // Words have the tile of `f32`.
    let dtype = if precision.is_some() { DType::F32 } else { nest.output().dtype };
    let Some(mut roles) = Roles::assign(nest, product, crew.kernels.micro_kernel(dtype)) else {
        let program = &product.left.times(product.right);
        let sweep = Sweep { program, reduction: Reduction::Sum, accumulate: product.accumulate };
        sweep::run(nest, &sweep, crew);
        return finish(nest, product, crew);
    };
    if let Some(precision) = precision {
        let packing = reduced::Packing::choose(nest, &roles, precision, crew.kernels);
        (roles.kernel, roles.packing) = (crew.kernels.word_kernel(packing.words), Some(packing));
    }
    let [batches, rows, columns, depth] =
        [&roles.batch, &roles.rows, &roles.columns, &roles.depth].map(|group| group.len());
    // Narrow products are bound by memory, and count as wider ones.
    let work = batches as f64 * (rows + 8) as f64 * (columns + 8) as f64 * (depth + 8) as f64;
    let crew = crew.limited(work, GRAIN);

    if narrow::run(nest, product, &roles, crew) {
        return;
    }

    let part = Product { finish: None, accumulate: false, ..*product };
    if batches < crew.threads
        && depth >= 16 * crew.threads * rows.max(columns)
        && split::reduce(nest, Reduction::Sum, product.accumulate, crew, |nest, solo| {
            blocked(nest, &part, solo);
        })
    {
        return finish(nest, product, crew);
    }

    let each_is_small = work / batches as f64 <= 16.0 * GRAIN;
    if batches >= 8 * crew.threads || (batches > 1 && each_is_small) {
        let blocking = Blocking::new(
            nest,
            product,
            roles,
            1,
            crew.workspace_bytes / crew.threads,
            crew.block_sizes(),
        );
        driver::batches_in_parallel(nest, &blocking, crew);
    } else {
        let blocking = Blocking::new(
            nest,
            product,
            roles,
            crew.threads,
            crew.workspace_bytes,
            crew.block_sizes(),
        );
        driver::batches_in_turn(nest, &blocking, crew);
    }
}

/// Applies the product's `finish` to the output of `nest`, in place.
fn finish(nest: &Nest, product: &Product<'_>, crew: Crew<'_>) {
    product.finish.into_iter().for_each(|program| finish_with(nest, program, crew));
}

pub fn finish_with(nest: &Nest, program: &Program, crew: Crew<'_>) {
    let mut nest = nest.kept();
    nest.operands.push(nest.output().clone());
    sweep::run(&nest, &Sweep::map(program), crew.uncounted());
}
