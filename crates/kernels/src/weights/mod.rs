//! Rows of floats times quantized weights, as in a model's linear layer: `mk,nk->mn`.
//!
//! A general product decodes and packs the weights on every call, which for a few rows costs many times
//! the arithmetic. Here they are laid out once, as *panels* of codes that the micro-kernels read where they
//! lie, and the panels are kept with the tensor. Weights that come from a file are laid out a few panels at
//! a time, in the cache, and then meet the same micro-kernels. So both give the same bits.
//!
//! There are two kinds of arithmetic. *Rounded*, for `precision="int8"`, rounds the rows to bytes and
//! multiplies integers. *Plain* expands the codes to `f32` in the first-level cache.
//!
//! | File | Its job |
//! |---|---|
//! | this one | The entries: from a product's nest, or from a caller with no plan |
//! | `panel` | The layout of the weights, and making it |
//! | `rows` | The rows, made ready for that layout: rotated, reordered and rounded |
//! | `driver` | The loops, and what each thread takes |
//! | `micro` | The two micro-kernels |
//! | `expand` | From the codes of a panel to floats, or from rotated codes to bytes |

mod driver;
mod expand;
mod micro;
mod panel;
mod rows;

use std::ops::Range;

use einstream_tensor::{DType, Encoded, LineCodes, LineFormat, Program};

pub use expand::LevelRun;
pub use micro::{RoundedKernel, WeightKernels, Words};
#[cfg(target_arch = "x86_64")]
pub use panel::Transposition;

use crate::Resources;
use crate::address::Address;
use crate::context::Context;
use crate::isa::InstructionSet;
use crate::nest::{Nest, Operand};
use crate::product::Product;
use crate::sweep::{self, Sweep};
use driver::{Output, Work};

/// With more rows, plain arithmetic repays decoding integer codes for the general product.
const MAX_PLAIN_ROWS: usize = 256;

/// Weights that are not in memory. The compute threads fetch them, so that they arrive in the right cache.
pub trait LineStream: Sync {
    /// What their lines are like.
    fn format(&self) -> &LineFormat;

    /// The workspace that fetching so many lines needs.
    fn workspace_bytes(&self, count: usize) -> usize;

    /// Reads `lines` into `workspace`. If that fails, the stream notes it, and the result is undefined.
    fn fetch(&self, lines: Range<usize>, workspace: &mut [u8]);

    /// A decoder of what was fetched, whose elements count from the first of `lines`.
    fn decoder<'a>(&'a self, lines: Range<usize>, workspace: &'a [u8]) -> Box<dyn Encoded + 'a>;
}

/// Where the weights of a [`Layer`] are.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    /// In memory.
    Held(&'a dyn Encoded),
    /// Somewhere else.
    Streamed(&'a dyn LineStream),
}

impl<'a> Weights<'a> {
    fn format(self) -> Option<&'a LineFormat> {
        match self {
            Self::Held(decoder) => decoder.line_format(),
            Self::Streamed(stream) => Some(stream.format()),
        }
    }
}

/// A product of dense rows with all the lines of some weights.
pub struct Layer<'a> {
    /// One row after another, each as long as a line.
    pub rows: &'a [f32],
    /// The weights.
    pub weights: Weights<'a>,
    /// How many lines they have.
    pub lines: usize,
    /// A number to add for each line, or none.
    pub bias: &'a [f32],
    /// Whether the rows are rounded to bytes.
    pub is_rounded: bool,
}

/// Computes `layer` into the row-major `output`. Returns false, having done nothing, if these kernels do not
/// serve it or the workspace is too small.
///
/// # Panics
/// If the lengths disagree.
pub fn multiply_layer(
    set: InstructionSet,
    layer: &Layer<'_>,
    output: &mut [f32],
    resources: Resources<'_>,
) -> bool {
    let &Layer { rows, weights, lines, bias, is_rounded } = layer;
    let Some(format) = weights.format() else { return false };
    let row_count = rows.len() / format.len;
    assert!(row_count * format.len == rows.len() && row_count * lines == output.len());
    assert!(bias.is_empty() || bias.len() == lines);
    let output = Output {
        address: Address::of_mut(output),
        row_stride: (lines * size_of::<f32>()) as isize,
        line_stride: size_of::<f32>() as isize,
        accumulate: false,
        bias,
    };
    let work = Work {
        weights,
        format,
        lines: 0..lines,
        depth: 0..format.len,
        row_count,
        read_row: &|row, into, _| into.copy_from_slice(&rows[row * format.len..][..format.len]),
        output,
        is_rounded,
    };
    // SAFETY: the output has an element for each row and line, and is borrowed mutably.
    suits(&work) && unsafe { driver::run(&work, Context::new(set, resources)) }
}

fn suits(work: &Work<'_>) -> bool {
    let is_rotated = matches!(work.format.codes, LineCodes::Rotated(_));
    let suits_plain = work.format.is_exact && (is_rotated || work.row_count <= MAX_PLAIN_ROWS);
    let is_empty = work.row_count == 0 || work.lines.is_empty() || work.depth.is_empty();
    !is_empty && (work.is_rounded || suits_plain)
}

/// A product whose one factor is a run of neighbouring lines, or the same part of each.
struct LayerInNest<'a> {
    decoder: &'a dyn Encoded,
    format: &'a LineFormat,
    /// The number of the first element that is used.
    first: usize,
    /// The other factor.
    rows: &'a Program,
    depth_axis: usize,
    line_axis: usize,
    /// `None` for a single row.
    row_axis: Option<usize>,
}

impl<'a> LayerInNest<'a> {
    fn recognise(nest: &Nest<'a>, weights: &Program, rows: &'a Program) -> Option<Self> {
        let weights = &nest.operands[weights.as_input()?];
        let decoder = nest.decoder(weights)?;
        let format = decoder.line_format()?;
        let output = nest.output();
        let moves_rows = |axis: usize| rows.inputs().any(|input| nest.operands[input].moves(axis));
        let depth_axis = nest.reduced_axes().find(|&axis| weights.is_contiguous(axis))?;
        let kept_axes = || (0..nest.rank()).filter(|&axis| output.moves(axis));
        let line_axis = kept_axes().find(|&axis| weights.moves(axis) && !moves_rows(axis))?;
        let row_axis = kept_axes().find(|&axis| !weights.moves(axis));
        let first = weights.index(weights.address);

        // Rows that are codes or bytes themselves are multiplied exactly, by the general product.
        let are_integers = |input: usize| {
            let operand = &nest.operands[input];
            operand.decoder.is_some() || operand.dtype.is_exact()
        };
        let applies = output.dtype == DType::F32
            && weights.dtype == DType::F32
            && !rows.as_input().is_some_and(are_integers)
            && nest.rank() == 2 + usize::from(row_axis.is_some())
            && weights.strides[line_axis] == (size_of::<f32>() * format.len) as isize
            && first % format.len + nest.extents[depth_axis] <= format.len;
        applies.then_some(Self { decoder, format, first, rows, depth_axis, line_axis, row_axis })
    }

    /// Evaluates one row.
    ///
    /// # Safety
    /// The nest must be valid, and the one that this was recognised in. `into` must be as long as its depth.
    unsafe fn read_row(
        &self,
        nest: &Nest<'_>,
        row: usize,
        into: &mut [f32],
        mut solo: Context<'_>,
    ) {
        let mut copy = nest.clone();
        copy.pin(&[self.line_axis]);
        if let Some(axis) = self.row_axis {
            copy.narrow(axis, row, 1);
        }
        *copy.output_mut() =
            Operand::dense(Address::of_mut(into), DType::F32, &copy.extents, &[self.depth_axis]);
        // SAFETY: a box of the inputs, into memory that is borrowed mutably.
        unsafe { sweep::run(&copy, &Sweep::map(self.rows), solo.uncounted()) };
    }
}

/// Runs the product, but for its `finish`, if these kernels serve it. Returns whether they did.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub(crate) unsafe fn run(
    nest: &Nest<'_>,
    product: &Product<'_>,
    is_rounded: bool,
    context: Context<'_>,
) -> bool {
    if nest.operands.iter().all(|operand| operand.decoder.is_none()) {
        return false;
    }
    let nest = &nest.simplified();
    let found = LayerInNest::recognise(nest, product.right, product.left)
        .or_else(|| LayerInNest::recognise(nest, product.left, product.right));
    let Some(layer) = found else { return false };
    let first_line = layer.first / layer.format.len;
    let start_in_line = layer.first % layer.format.len;
    let output = nest.output();
    let work = Work {
        weights: Weights::Held(layer.decoder),
        format: layer.format,
        lines: first_line..first_line + nest.extents[layer.line_axis],
        depth: start_in_line..start_in_line + nest.extents[layer.depth_axis],
        row_count: layer.row_axis.map_or(1, |axis| nest.extents[axis]),
        // SAFETY: the driver asks for `depth` of a row below `row_count`.
        read_row: &|row, into, solo| unsafe { layer.read_row(nest, row, into, solo) },
        output: Output {
            address: output.address,
            row_stride: layer.row_axis.map_or(0, |axis| output.strides[axis]),
            line_stride: output.strides[layer.line_axis],
            accumulate: product.accumulate,
            bias: &[],
        },
        is_rounded,
    };
    // SAFETY: the output is that of a valid nest.
    suits(&work) && unsafe { driver::run(&work, context) }
}
