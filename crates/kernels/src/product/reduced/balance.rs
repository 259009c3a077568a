//! Readies the summed index for rounding, from a sample of each factor.
//!
//! Scales follow rows and columns, so they cannot help where sizes differ along the sum. If column k
//! of A is 1000 times the others and row k of B a thousandth, the one drowns its row of A and the
//! other is rounded to zero. Such an index is *balanced*: A's column is divided by 1024 and B's row
//! multiplied by it. Powers of two change no digit, and the product stays the same.
//!
//! In 8 bits or fewer, the few indices whose terms stand far out are *outliers*. They are left to a
//! product of their own in full precision, as in LLM.int8().

use einstream_tensor::{
    Arithmetic, Binary, DType, Dims, Op, Precision, Program, Reduction, Scalar, Unary,
};

use super::pack::ExactFactor;
use super::round::{exponent, power_of_two};
use crate::address::Address;
use crate::context::Context;
use crate::group::Group;
use crate::nest::{Nest, Operand};
use crate::product::form::{MatrixForm, Side};
use crate::product::{Product, blocked, finish};
use crate::sweep::{self, Sweep};

/// A sample has this many runs of lanes, spread evenly over the factor.
const SAMPLE_RUNS: usize = 8;
/// Lanes in one of those runs.
const SAMPLE_RUN_LEN: usize = 16;
const SAMPLE_LANES: usize = SAMPLE_RUNS * SAMPLE_RUN_LEN;

/// An index stands out if its terms are this many times the median.
const OUTLIER_RATIO: f64 = 4.0;

/// The most outliers, in number and as one in so many indices. More would gain accuracy, and lose the
/// speed for which the rung was chosen.
const MAX_OUTLIERS: usize = 128;
const INDICES_PER_OUTLIER: usize = 8;

/// Workspace for each summed index: two [`Profile`]s of two numbers, and one for finding medians.
pub const BYTES_PER_INDEX: usize = 5 * size_of::<f64>();

/// How large one factor is at each summed index. Each lane of the sample counts relative to its own
/// largest value, as it will when it is scaled.
struct Profile<'a> {
    /// The largest absolute value among the lanes.
    largest: &'a mut [f64],
    /// The sum of their absolute values. It is measured only to find outliers.
    sums: &'a mut [f64],
}

/// Numbers along the summed axes, as an operand.
fn along_depth(nest: &Nest<'_>, depth: &Group, numbers: &mut [f64], dtype: DType) -> Operand {
    Operand::dense(Address::of_mut(numbers), dtype, &nest.extents, &depth.axes)
}

/// Cuts `nest` down to at most [`SAMPLE_LANES`] of `lanes`. Returns the axes of the lanes that remain.
fn keep_sample(nest: &mut Nest<'_>, lanes: &Group) -> Dims<usize> {
    let mut axes = lanes.axes.clone();
    axes.sort_by_key(|&axis| std::cmp::Reverse(nest.extents[axis]));
    let longest = axes[0];
    let longest_extent = nest.extents[longest];
    let mut room = SAMPLE_LANES;
    for &axis in &axes {
        nest.extents[axis] = nest.extents[axis].min(room);
        room /= nest.extents[axis];
    }
    if longest_extent > SAMPLE_LANES {
        // A new axis steps from run to run.
        let step = ((longest_extent - SAMPLE_RUN_LEN) / (SAMPLE_RUNS - 1)) as isize;
        nest.extents[longest] = SAMPLE_RUN_LEN;
        axes.push(nest.rank());
        nest.extents.push(SAMPLE_RUNS);
        for operand in &mut nest.operands {
            operand.strides.push(operand.strides[longest] * step);
        }
    }
    axes
}

impl Profile<'_> {
    /// Measures a sample of the factor on `side`. The sums are left as they are unless `with_sums`.
    ///
    /// # Safety
    /// The nest must be valid, `form` be made from it, and both lists be as long as its depth.
    unsafe fn measure(
        &mut self,
        nest: &Nest<'_>,
        form: &MatrixForm<'_>,
        side: Side,
        with_sums: bool,
        mut context: Context<'_>,
    ) {
        let mut nest = nest.clone();
        nest.pin(&form.outer(side.other()).axes);
        let lane_axes = keep_sample(&mut nest, form.outer(side));
        let mut program = form.factor(side).program.clone();
        let dtype = program.dtype();
        program.append(|last| Op::Unary(Unary::Abs, last), dtype);
        let mut reduce = |nest: &Nest<'_>, program: &Program, reduction| {
            let sweep = Sweep { program, reduction, accumulate: false };
            // SAFETY: the inputs are points of the valid nest, or `lane_sizes`. Each output below is
            // a list with a number for each of its indices.
            unsafe { sweep::run(nest, &sweep, context.uncounted()) };
        };

        let mut lane_sizes = [0.0f64; SAMPLE_LANES];
        let by_lane = Operand::dense(Address::NULL, DType::F64, &nest.extents, &lane_axes);
        *nest.output_mut() = by_lane.at(Address::of_mut(&mut lane_sizes));
        reduce(&nest, &program, Reduction::Max);
        for size in lane_sizes.iter_mut().filter(|size| **size == 0.0) {
            *size = 1.0;
        }

        let absolute = program.instructions.len() - 1;
        let input = nest.add_input(by_lane.at(Address::of(&lane_sizes)));
        program.append(|_| Op::Input(input), dtype);
        program.append(|lane_size| Op::Binary(Binary::Divide, absolute, lane_size), dtype);
        *nest.output_mut() = along_depth(&nest, &form.depth, self.largest, DType::F64);
        reduce(&nest, &program, Reduction::Max);
        if with_sums {
            nest.output_mut().address = Address::of_mut(self.sums);
            reduce(&nest, &program, Reduction::Sum);
        }
    }
}

/// The median of those `values` that are normal numbers. `spare` must have room for them all.
fn median(values: impl Iterator<Item = f64>, spare: &mut [f64]) -> Option<f64> {
    let mut len = 0;
    for value in values.filter(|value| value.is_normal()) {
        spare[len] = value;
        len += 1;
    }
    (len > 0).then(|| *spare[..len].select_nth_unstable_by(len / 2, f64::total_cmp).1)
}

/// The indices whose terms stand out, the largest first.
fn outliers(a: &Profile<'_>, b: &Profile<'_>, spare: &mut [f64]) -> Vec<usize> {
    let len = spare.len();
    // Square roots keep the product of two sizes from overflowing.
    let by_largest = |index: usize| a.largest[index].sqrt() * b.largest[index].sqrt();
    let by_sums = |index: usize| a.sums[index].sqrt() * b.sums[index].sqrt();
    let typical_largest = median((0..len).map(by_largest), spare).unwrap_or(f64::INFINITY);
    let typical_sum = median((0..len).map(by_sums), spare).unwrap_or(f64::INFINITY);
    // The largest values show an outlier that few lanes have, but one lane without any outlier hides
    // all from them. The sums have the opposite strengths.
    let excess =
        |index: usize| (by_largest(index) / typical_largest).max(by_sums(index) / typical_sum);
    let mut found: Vec<usize> =
        (0..len).filter(|&index| excess(index) > OUTLIER_RATIO.sqrt()).collect();
    found.sort_by(|&x, &y| excess(y).total_cmp(&excess(x)));
    found.truncate(MAX_OUTLIERS.min(len / INDICES_PER_OUTLIER));
    found
}

/// For each summed index, the power of two that A is multiplied and B divided by to balance them.
struct Shifts<'a> {
    a_largest: &'a [f64],
    b_largest: &'a [f64],
    /// The median of [`Self::ratio`], or `None` if nothing is to be shifted.
    typical: Option<f64>,
    /// The largest shift, whose power of two the product's type still holds with room to spare.
    limit: i32,
}

impl Shifts<'_> {
    /// The square root of the ratio of the sizes, since each side takes half of the difference.
    fn ratio(&self, index: usize) -> f64 {
        self.b_largest[index].sqrt() / self.a_largest[index].sqrt()
    }

    fn at(&self, index: usize) -> i32 {
        let Some(typical) = self.typical else { return 0 };
        let relative = self.ratio(index) / typical;
        if !relative.is_normal() {
            return 0;
        }
        // The factor makes this the nearest power of two, not the one below.
        exponent(relative * std::f64::consts::SQRT_2).clamp(-self.limit, self.limit)
    }
}

/// The largest shift that is not worth applying. Floats with a wide exponent have room for much.
fn tolerated_shift(precision: Precision) -> i32 {
    if matches!(precision, Precision::F32 | Precision::BF16) { 16 } else { 1 }
}

/// Runs one batch of a real product in `precision`. Returns the arithmetic that ran.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests), and `form` be made from it.
pub unsafe fn run(
    nest: &Nest<'_>,
    product: &Product<'_>,
    form: &MatrixForm<'_>,
    precision: Precision,
    mut context: Context<'_>,
) -> Arithmetic {
    let dtype = nest.output().dtype;
    let depth = form.depth.len();
    // An exact factor must stay on its grid, so it is neither measured nor scaled.
    let is_scalable = |side| {
        precision != Precision::Int8 || ExactFactor::of(nest, form.factor(side).program).is_none()
    };
    let seeks_outliers = matches!(precision, Precision::Int8 | Precision::Int4);

    // The context while the lists are in the workspace.
    let mut inner = context.reborrow();
    let [mut a, mut b] = [Side::A, Side::B]
        .map(|_| Profile { largest: inner.take_slice(depth), sums: inner.take_slice(depth) });
    let spare = inner.take_slice::<f64>(depth);
    for (side, profile) in [(Side::A, &mut a), (Side::B, &mut b)] {
        if is_scalable(side) {
            // SAFETY: passed on to the caller, and the lists are `depth` long.
            unsafe { profile.measure(nest, form, side, seeks_outliers, inner.reborrow()) };
        } else {
            profile.largest.fill(1.0);
            profile.sums.fill(1.0);
        }
    }
    let outliers = if seeks_outliers { outliers(&a, &b, spare) } else { Vec::new() };
    // This keeps the outliers out of the balancing.
    for &index in &outliers {
        a.largest[index] = 0.0;
    }

    let limit = if dtype == DType::F32 { 120 } else { 1000 };
    let mut shifts = Shifts { a_largest: a.largest, b_largest: b.largest, typical: None, limit };
    if is_scalable(Side::A) && is_scalable(Side::B) {
        shifts.typical = median((0..depth).map(|index| shifts.ratio(index)), spare);
    }
    if (0..depth).all(|index| shifts.at(index).abs() <= tolerated_shift(precision)) {
        if outliers.is_empty() {
            // SAFETY: passed on to the caller.
            return unsafe { blocked(nest, product, context) };
        }
        shifts.typical = None;
    }

    // Each factor gets one more input: what to multiply it by at each summed index. That is zero for
    // an outlier. The multipliers take the place of the sums, which are no longer needed.
    let mut scaled = nest.clone();
    let mut scaled_factor = |side: Side, multipliers: &mut [f64]| {
        let program = form.factor(side).program;
        if !is_scalable(side) {
            return program.clone();
        }
        let sign = if side == Side::A { 1 } else { -1 };
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(multipliers);
        for index in 0..depth {
            let multiplier = Scalar::Real(power_of_two(sign * shifts.at(index)));
            multiplier.write(dtype, &mut bytes[index * dtype.size()..]);
        }
        for &index in &outliers {
            Scalar::Real(0.0).write(dtype, &mut bytes[index * dtype.size()..]);
        }
        let input = scaled.add_input(along_depth(nest, &form.depth, multipliers, dtype));
        program.times(&Program::input(input, dtype))
    };
    let left = &scaled_factor(Side::A, a.sums);
    let right = &scaled_factor(Side::B, b.sums);
    let balanced = Product { left, right, finish: None, roles: &form.roles(nest), ..*product };
    // SAFETY: the nest is valid, and the multipliers stay set aside while `inner` is in use.
    unsafe {
        let arithmetic = blocked(&scaled, &balanced, inner);
        if !outliers.is_empty() {
            add_outliers(nest, form, &outliers, context.uncounted());
        }
        finish(nest, product.finish, context);
        arithmetic
    }
}

/// The number of points that `group` has in `nest`, which may be a box of the group's own nest.
fn len_in(nest: &Nest<'_>, group: &Group) -> usize {
    group.axes.iter().map(|&axis| nest.extents[axis]).product()
}

/// Adds the terms of the sum at `indices`, in the output's own precision.
///
/// # Safety
/// The nest must be valid. It must be the one that `form` was made from, or have fewer of its rows
/// and columns. The indices must be within its depth.
unsafe fn add_outliers(
    nest: &Nest<'_>,
    form: &MatrixForm<'_>,
    indices: &[usize],
    mut context: Context<'_>,
) {
    let dtype = nest.output().dtype;
    let rows = len_in(nest, &form.rows);
    let columns = len_in(nest, &form.columns);
    if (rows + columns) * indices.len() * dtype.size() > context.workspace_bytes() / 2 {
        let longer = if rows > columns { &form.rows } else { &form.columns };
        for half in &nest.halves(&longer.axes) {
            // SAFETY: passed on to the caller.
            unsafe { add_outliers(half, form, indices, context.reborrow()) };
        }
        return;
    }

    // Both factors are copied at the outliers, which then lie along the first summed axis.
    let outlier_axis = form.depth.axes[0];
    let mut extents = nest.kept().extents;
    extents[outlier_axis] = indices.len();
    let points = form.depth.clone().pointwise();
    let [a, b] = [Side::A, Side::B].map(|side| {
        let lanes = form.outer(side);
        let axes: Dims<usize> = lanes.axes.iter().copied().chain([outlier_axis]).collect();
        let line_bytes = len_in(nest, lanes) * dtype.size();
        let copy = Operand::dense(context.take(indices.len() * line_bytes), dtype, &extents, &axes);
        context.share(indices.len(), |mut solo, queue| {
            while let Some(number) = queue.take_one() {
                let mut line = nest.clone();
                line.narrow_to(&form.depth, &points.block(indices[number]));
                line.pin(&form.outer(side.other()).axes);
                *line.output_mut() = copy.at(copy.address.add(number * line_bytes));
                // SAFETY: a box of the inputs, into a line of the copy that only this thread has.
                unsafe {
                    sweep::run(&line, &Sweep::map(form.factor(side).program), solo.reborrow())
                };
            }
        });
        copy
    });
    let product = Product {
        gauges: &[],
        left: &Program::input(0, dtype),
        right: &Program::input(1, dtype),
        finish: None,
        roles: &form.roles(nest),
        arithmetic: Arithmetic::Plain,
        accumulate: true,
        is_symmetric: false,
    };
    let gathered = Nest::of(&extents, [a, b, nest.output().clone()]);
    // SAFETY: the copies are set aside, and the output is the valid nest's. `gathered` was cut to it.
    unsafe { blocked(&gathered, &product, context) };
}
