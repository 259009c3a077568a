//! Readies the summed index for rounding, from a sample of each factor.
//!
//! Scales follow rows and columns, so they cannot help where sizes differ along the sum. Such an
//! index is balanced by powers of two, which change no digit. In 8 bits or fewer, the few indices
//! that stand far out are left to a product of their own in full precision, as in LLM.int8().

use einstream_tensor::{Binary, DType, Dims, Op, Precision, Program, Reduction, Scalar, Unary};

use super::pack::Exact;
use super::round::{exponent, power_of_two};
use crate::address::Address;
use crate::crew::Crew;
use crate::group::Group;
use crate::nest::{Nest, Operand};
use crate::product::roles::Roles;
use crate::product::{Product, blocked};
use crate::sweep::{self, Sweep};

/// A sample has this many runs of this many lanes.
const SAMPLE: [usize; 2] = [8, 16];

/// An index stands out if it is this many times the median.
const OUTLIER_RATIO: f64 = 4.0;
const MAX_OUTLIERS: usize = 128;

/// Workspace for each summed index: two sizes, two factors, and room to sort.
pub const BYTES_PER_INDEX: usize = 40;

/// Numbers along the summed axes, as an operand.
fn along_depth(nest: &Nest, depth: &Group, numbers: &mut [f64], dtype: DType) -> Operand {
    Operand::dense(Address(numbers.as_mut_ptr().cast()), dtype, &nest.extents, &depth.axes)
}

/// For each summed index, the largest absolute value of `program` on some of `lanes`, and if asked
/// the sum. Each lane is taken relative to its own largest, as it will be when it is scaled.
fn sample(
    nest: &Nest,
    program: &Program,
    [lanes, other, depth]: [&Group; 3],
    into: &mut [f64],
    sums: Option<&mut [f64]>,
    crew: Crew<'_>,
) {
    let mut nest = nest.clone();
    *nest.output_mut() = along_depth(&nest, depth, into, DType::F64);
    other.axes.iter().for_each(|&axis| nest.extents[axis] = 1);
    let mut axes = lanes.axes.clone();
    axes.sort_by_key(|&axis| std::cmp::Reverse(nest.extents[axis]));
    let ([runs, run], extent) = (SAMPLE, nest.extents[axes[0]]);
    let mut room = runs * run;
    for &axis in &axes {
        nest.extents[axis] = nest.extents[axis].min(room);
        room /= nest.extents[axis];
    }
    if extent > runs * run {
        nest.extents[axes[0]] = run;
        nest.extents.push(runs);
        let step = ((extent - run) / (runs - 1)) as isize;
        nest.operands.iter_mut().for_each(|o| o.strides.push(o.strides[axes[0]] * step));
    }
    let mut program = program.clone();
    let dtype = program.dtype();
    program.append(|last| Op::Unary(Unary::Abs, last), dtype);
    let reduce = |nest: &Nest, program: &Program, reduction| {
        sweep::run(nest, &Sweep { program, reduction, accumulate: false }, crew.uncounted());
    };
    let (mut by_lane, mut sizes) = (nest.clone(), [0.0f64; SAMPLE[0] * SAMPLE[1]]);
    axes.extend((extent > runs * run).then_some(nest.extents.len() - 1));
    *by_lane.output_mut() =
        Operand::dense(Address(sizes.as_mut_ptr().cast()), DType::F64, &nest.extents, &axes);
    reduce(&by_lane, &program, Reduction::Max);
    sizes.iter_mut().filter(|size| **size == 0.0).for_each(|size| *size = 1.0);
    let (input, size) = (nest.operands.len() - 1, program.instructions.len() - 1);
    nest.operands.insert(
        input,
        Operand { address: Address(sizes.as_mut_ptr().cast()), ..by_lane.output().clone() },
    );
    program.append(|_| Op::Input(input), dtype);
    program.append(|own| Op::Binary(Binary::Divide, size, own), dtype);
    reduce(&nest, &program, Reduction::Max);
    if let Some(sums) = sums {
        nest.output_mut().address = Address(sums.as_mut_ptr().cast());
        reduce(&nest, &program, Reduction::Sum);
    }
}

/// The median of the `values` that are positive and finite.
fn median(values: impl Iterator<Item = f64>, spare: &mut [f64]) -> Option<f64> {
    let usable = values.filter(|value| value.is_normal());
    let len = spare.iter_mut().zip(usable).map(|(to, value)| *to = value).count();
    (len > 0).then(|| *spare[..len].select_nth_unstable_by(len / 2, f64::total_cmp).1)
}

/// The indices that stand out by either measure of the two factors' sizes along the sum.
fn outliers(measures: [[&[f64]; 2]; 2], spare: &mut [f64]) -> Vec<usize> {
    let len = spare.len();
    let [first, second] = measures.map(|[left, right]| {
        let weight = move |index: usize| left[index].sqrt() * right[index].sqrt();
        let typical = median((0..len).map(weight), spare).unwrap_or(f64::INFINITY);
        move |index: usize| weight(index) / typical
    });
    let excess = |index: usize| first(index).max(second(index));
    let mut found: Vec<usize> =
        (0..len).filter(|&index| excess(index) > OUTLIER_RATIO.sqrt()).collect();
    found.sort_by(|&x, &y| excess(y).total_cmp(&excess(x)));
    found.truncate(MAX_OUTLIERS.min(len / 8));
    found
}

/// Runs one batch of a real product in `precision`.
pub fn run(
    nest: &Nest,
    product: &Product<'_>,
    roles: &Roles<'_>,
    precision: Precision,
    crew: Crew<'_>,
) {
    let (Roles { a, b, rows, columns, depth, .. }, mut inner) = (roles, crew);
    let is_free = [a, b]
        .map(|factor| precision != Precision::Int8 || Exact::of(nest, factor.program).is_none());
    let [mut sizes, factors] =
        [(); 2].map(|()| [(); 2].map(|()| inner.take_slice::<f64>(depth.len())));
    let spare = inner.take_slice::<f64>(depth.len());
    let is_coarse = matches!(precision, Precision::Int8 | Precision::Int4);
    for (side, (factor, lanes, other)) in
        [(a, rows, columns), (b, columns, rows)].into_iter().enumerate()
    {
        // The factors are made later; until then their memory holds the sums.
        let (largest, sums) = (&mut *sizes[side], &mut *factors[side]);
        if is_free[side] {
            let sums = is_coarse.then_some(sums);
            sample(nest, factor.program, [lanes, other, depth], largest, sums, inner);
        } else {
            largest.fill(1.0);
            sums.fill(1.0);
        }
    }
    let [left, right] = &mut sizes;
    // The largest finds an outlier of few lanes, but one lane without any hides all from it.
    let measures: [[&[f64]; 2]; 2] = [[left, right], [factors[0], factors[1]]];
    let outliers = if is_coarse { outliers(measures, spare) } else { Vec::new() };
    outliers.iter().for_each(|&index| left[index] = 0.0);

    // Half of the difference in exponents goes to each side. Floats have room for much before that.
    let tolerated = if matches!(precision, Precision::F32 | Precision::BF16) { 16 } else { 1 };
    let ratio = |index: usize| right[index].sqrt() / left[index].sqrt();
    let typical = median((0..depth.len()).map(ratio), spare).filter(|_| is_free == [true; 2]);
    let limit = if nest.output().dtype == DType::F32 { 120 } else { 1000 };
    let shift = |index: usize| {
        let relative =
            typical.map(|typical| ratio(index) / typical).filter(|ratio| ratio.is_normal());
        relative.map_or(0, |ratio| exponent(ratio * std::f64::consts::SQRT_2).clamp(-limit, limit))
    };
    let is_graded = (0..depth.len()).any(|index| shift(index).abs() > tolerated);
    if !is_graded && outliers.is_empty() {
        return blocked(nest, product, crew);
    }

    let (mut scaled, dtype) = (nest.clone(), nest.output().dtype);
    let mut programs = [a.program.clone(), b.program.clone()];
    for side in (0..2).filter(|&side| is_free[side]) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(factors[side]);
        let mut set = |index: usize, value| {
            Scalar::Real(value).write(dtype, &mut bytes[index * dtype.size()..])
        };
        let sign = i32::from(is_graded) * [1, -1][side];
        (0..depth.len()).for_each(|index| set(index, power_of_two(sign * shift(index))));
        outliers.iter().for_each(|&index| set(index, 0.0));
        let input = scaled.operands.len() - 1;
        scaled.operands.insert(input, along_depth(nest, depth, factors[side], dtype));
        programs[side] = programs[side].times(&Program::input(input, dtype));
    }
    let [left, right] = &programs;
    blocked(&scaled, &Product { left, right, finish: None, ..*product }, inner);
    if !outliers.is_empty() {
        add_outliers(nest, roles, &outliers, crew.uncounted());
    }
    crate::product::finish(nest, product, crew);
}

/// Adds the terms of the sum at `indices`, in the output's own precision.
fn add_outliers(nest: &Nest, roles: &Roles<'_>, indices: &[usize], mut crew: Crew<'_>) {
    let (Roles { a, b, rows, columns, depth, .. }, dtype) = (roles, nest.output().dtype);
    let len_of =
        |group: &Group| group.axes.iter().map(|&axis| nest.extents[axis]).product::<usize>();
    if (len_of(rows) + len_of(columns)) * indices.len() * dtype.size() > crew.workspace_bytes / 2 {
        let longer = if len_of(rows) > len_of(columns) { rows } else { columns };
        return nest
            .halves(&longer.axes)
            .iter()
            .for_each(|half| add_outliers(half, roles, indices, crew));
    }
    let mut gathered = nest.kept();
    gathered.extents[depth.axes[0]] = indices.len();
    let [left, right] = [(a, rows, columns), (b, columns, rows)].map(|(factor, lanes, other)| {
        let axes: Dims<usize> = lanes.axes.iter().copied().chain([depth.axes[0]]).collect();
        let bytes = len_of(lanes) * dtype.size();
        let copy =
            Operand::dense(crew.take(indices.len() * bytes), dtype, &gathered.extents, &axes);
        let points = depth.clone().pointwise();
        crew.share(indices.len(), |solo, queue| {
            while let Some(item) = queue.take(1) {
                let mut line = nest.clone();
                line.narrow_to(depth, &points.block(indices[item.start]));
                other.axes.iter().for_each(|&axis| line.extents[axis] = 1);
                *line.output_mut() =
                    Operand { address: copy.address.add(item.start * bytes), ..copy.clone() };
                sweep::run(&line, &Sweep::map(factor.program), solo);
            }
        });
        copy
    });
    gathered.operands = [left, right, nest.output().clone()].into_iter().collect();
    let [left, right] = &[0, 1].map(|input| Program::input(input, dtype));
    blocked(
        &gathered.simplified(),
        &Product { left, right, finish: None, accumulate: true, precision: None },
        crew,
    );
}
