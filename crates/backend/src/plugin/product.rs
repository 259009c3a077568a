//! A product on a plugin, in pieces that fit the workspace.
//!
//! A piece's factors are evaluated into dense matrices, and its sums join the output only after
//! some were checked. So the processor can take over from a device at any piece.

use einstream_tensor::types::Complex64;
use einstream_tensor::{
    Binary, DType, Dims, Element, Layout, Op, Operation, Program, Reduction, Region, Scalar, Unary,
    View, ViewMut,
};

use super::Plugin;
use super::library::sum_type;
use crate::shape::{BATCH, COLUMNS, DEPTH, Matrices, ROWS, points, sliced};
use crate::{Backend, Fallback, MIN_WORKSPACE_BYTES, Resources, Task, cpu};

const LINE: usize = 64;

/// A sum of this many products of bytes fits 32 bits.
const MAX_INT8_DEPTH: usize = (1 << 17) - 1;

/// The sums of a piece that are computed again here.
const CHECKED_SUMS: usize = 8;

struct Pieces<'a> {
    plugin: &'a Plugin,
    matrices: &'a Matrices<'a>,
    /// The type that the device multiplies.
    factor: DType,
    task: Task<'a>,
}

/// Runs a product whose factors the device takes as `factor`.
pub fn run(
    plugin: &Plugin,
    (operation, matrices, factor): (&Operation, &Matrices<'_>, DType),
    task: Task<'_>,
    mut resources: Resources<'_>,
) -> Fallback {
    let Task { inputs, encodings, output: ViewMut { bytes, layout }, accumulate, last } = task;
    let task = Task { inputs, encodings, output: ViewMut { bytes, layout }, accumulate, last };
    let mut pieces = Pieces { plugin, matrices, factor, task };
    let own_bytes = (resources.workspace.len() / 8).clamp(MIN_WORKSPACE_BYTES, 16 << 20);
    let room = resources.workspace.len() - own_bytes - LINE;
    let (mut fallback, mut open) = (None, vec![Region::whole(&pieces.task.output.layout.shape)]);
    while let Some(region) = open.pop().filter(|_| (resources.watch)(0.0)) {
        if let Some(halves) = pieces.halves(&region, room) {
            open.extend(halves.into_iter().rev());
            continue;
        }
        let accumulate =
            accumulate || matrices.groups[DEPTH].iter().any(|&axis| region.start[axis] > 0);
        let (watch, (workspace, staging)) =
            (resources.watch, resources.workspace.split_at_mut(own_bytes));
        let own = Resources {
            team: resources.team,
            threads: resources.threads,
            workspace,
            watch: &|_| watch(0.0),
        };
        match pieces.offload(&region, accumulate, staging, own) {
            Ok(()) => _ = watch(points(&region.shape)),
            Err(why) => {
                let (inputs, output) =
                    (&sliced(inputs, &region), pieces.task.output.slice(&region));
                let task = Task { inputs, encodings, output, accumulate, last: false };
                cpu::best().run(operation, task, resources.reborrow());
                fallback = Some(why);
            }
        }
    }
    if let (Operation::Product { finish: Some(finish), .. }, true) = (operation, last) {
        einstream_kernels::finish(cpu::best().0, finish, pieces.task, resources);
    }
    fallback
}

/// Sets `bytes` of `staging` aside, at the start of a cache line.
fn take<'a>(staging: &mut &'a mut [u8], bytes: usize) -> &'a mut [u8] {
    let skip = staging.as_ptr().align_offset(LINE);
    &mut staging.split_off_mut(..skip + bytes).expect("the piece was cut to fit")[skip..]
}

impl Pieces<'_> {
    /// Whether rows are divided by their largest value, to keep them within a narrower type's range.
    fn is_scaled(&self) -> bool {
        self.factor != self.matrices.dtype && !self.matrices.dtype.is_exact()
    }

    /// The halves of a box that is too large for `room` bytes, or for the device.
    fn halves(&self, region: &Region, room: usize) -> Option<[Region; 2]> {
        let extents @ [batch, rows, columns, depth] = self.matrices.extents(&region.shape);
        let lens = [rows * depth, columns * depth, rows * columns].map(|len| batch * len);
        // Bytes are rounded from floats.
        let size =
            if self.factor == DType::I8 && self.is_scaled() { 5 } else { self.factor.size() };
        let bytes = (lens[0] + lens[1]) * size + lens[2] * sum_type(self.factor).size();
        let is_deep = self.factor == DType::I8 && depth > MAX_INT8_DEPTH;
        let fits = bytes + 12 * batch * (rows + columns) + 10 * LINE <= room
            && lens.iter().all(|&len| self.plugin.holds(len).is_ok());
        let group = match () {
            () if is_deep => DEPTH,
            () if fits => return None,
            () if batch > 1 => BATCH,
            () => [DEPTH, COLUMNS, ROWS].into_iter().max_by_key(|&group| extents[group])?,
        };
        let axis = *self.matrices.groups[group].iter().find(|&&axis| region.shape[axis] > 1)?;
        let (mut first, mut second) = (region.clone(), region.clone());
        first.shape[axis] = region.shape[axis].div_ceil(2);
        (second.start[axis], second.shape[axis]) = (first.end(axis), region.shape[axis] / 2);
        Some([first, second])
    }

    /// An array without gaps over `groups`, as a box of `shape` sees it.
    fn dense(&self, dtype: DType, groups: &[usize], shape: &[usize]) -> Layout {
        let axes: Dims<usize> =
            groups.iter().flat_map(|&group| self.matrices.groups[group].clone()).collect();
        Layout::dense(dtype, shape, &axes)
    }

    /// Evaluates one factor on `region` as a matrix for the device. Returns that, and if its rows
    /// are scaled, their scales.
    fn pack<'s>(
        &self,
        side: usize,
        region: &Region,
        staging: &mut &'s mut [u8],
        mut resources: Resources<'_>,
    ) -> (&'s [u8], &'s [u8]) {
        let (lanes, other) = [(ROWS, COLUMNS), (COLUMNS, ROWS)][side];
        let (dtype, mut region) = (self.matrices.dtype, region.clone());
        self.matrices.groups[other].iter().for_each(|&axis| region.shape[axis] = 1);
        let (rows, mut inputs) = (
            region.len() / self.matrices.extents(&region.shape)[DEPTH],
            sliced(self.task.inputs, &region),
        );
        let mut sweep = |program, reduction, inputs: &[View<'_>], output: ViewMut<'_>| {
            let task = Task {
                inputs,
                encodings: self.task.encodings,
                output,
                accumulate: false,
                last: true,
            };
            cpu::best().run(&Operation::Sweep { program, reduction }, task, resources.reborrow());
        };
        let mut program = self.matrices.factors[side].clone();
        let layout = |dtype| self.dense(dtype, &[BATCH, lanes, DEPTH], &region.shape);
        let matrix = take(staging, region.len() * self.factor.size());
        if !self.is_scaled() {
            sweep(
                program,
                Reduction::Sum,
                &inputs,
                ViewMut { bytes: matrix, layout: layout(self.factor) },
            );
            return (matrix, &[]);
        }

        let (scales, by_row) =
            (take(staging, rows * dtype.size()), self.dense(dtype, &[BATCH, lanes], &region.shape));
        let (mut size, value) = (program.clone(), program.instructions.len() - 1);
        size.append(|last| Op::Unary(Unary::Abs, last), dtype);
        sweep(size, Reduction::Max, &inputs, ViewMut { bytes: scales, layout: by_row.clone() });
        for scale in
            scales.chunks_mut(dtype.size()).filter(|scale| Scalar::read(dtype, scale).is_zero())
        {
            Scalar::Real(1.0).write(dtype, scale);
        }
        program.append(|_| Op::Input(inputs.len()), dtype);
        program.append(|scale| Op::Binary(Binary::Divide, value, scale), dtype);
        inputs.push(View { bytes: scales, layout: by_row });
        if self.factor == DType::I8 {
            // Every row reaches 1, so the codes all have one step.
            let (values, steps) = (take(staging, 4 * region.len()), take(staging, 4 * rows));
            sweep(
                program,
                Reduction::Sum,
                &inputs,
                ViewMut { bytes: values, layout: layout(DType::F32) },
            );
            let columns = region.len() / rows;
            let each = (bytemuck::cast_slice::<_, f32>(values).chunks(columns))
                .zip(bytemuck::cast_slice_mut::<_, i8>(matrix).chunks_mut(columns))
                .zip(bytemuck::cast_slice_mut::<_, f32>(steps).chunks_mut(1));
            resources.team.for_each(resources.threads, each, |((values, codes), step)| {
                cpu::best().quantize(values, codes, step);
            });
        } else {
            sweep(
                program,
                Reduction::Sum,
                &inputs,
                ViewMut { bytes: matrix, layout: layout(self.factor) },
            );
        }
        (matrix, scales)
    }

    /// Computes one piece on the device. After an error the output is as it was.
    fn offload(
        &mut self,
        region: &Region,
        accumulate: bool,
        mut staging: &mut [u8],
        mut resources: Resources<'_>,
    ) -> Result<(), String> {
        let (dtype, factor, extents) =
            (self.matrices.dtype, self.factor, self.matrices.extents(&region.shape));
        self.plugin.attempt(|_| Ok(()))?;
        let [(a, row_scales), (b, column_scales)] =
            [0, 1].map(|side| self.pack(side, region, &mut staging, resources.reborrow()));
        let sums = take(
            &mut staging,
            extents[..DEPTH].iter().product::<usize>() * sum_type(factor).size(),
        );
        self.plugin.attempt(|device| {
            device.multiply(factor, extents, [a, b], sums, resources.threads)?;
            check(factor, extents, [a, b, sums])
        })?;

        let mut kept = region.clone();
        self.matrices.groups[DEPTH].iter().for_each(|&axis| kept.shape[axis] = 1);
        let view = |bytes, dtype, groups: &[usize]| View {
            bytes,
            layout: self.dense(dtype, groups, &kept.shape),
        };
        let (mut inputs, mut program) =
            (vec![view(sums, sum_type(factor), &[BATCH, ROWS, COLUMNS])], Program::input(0, dtype));
        if self.is_scaled() {
            inputs.extend([
                view(row_scales, dtype, &[BATCH, ROWS]),
                view(column_scales, dtype, &[BATCH, COLUMNS]),
            ]);
            if factor == DType::I8 {
                program.append(|_| Op::Constant(Scalar::Real(1.0 / (127.0 * 127.0))), dtype);
                program.append(|step| Op::Binary(Binary::Multiply, 0, step), dtype);
            }
            program = program.times(&Program::input(1, dtype).times(&Program::input(2, dtype)));
        }
        let output = self.task.output.slice(&kept);
        let task = Task { inputs: &inputs, encodings: &[], output, accumulate, last: true };
        cpu::best().run(&Operation::Sweep { program, reduction: Reduction::Sum }, task, resources);
        Ok(())
    }
}

/// Computes a few of the sums again, the corners among them, and allows for any order of adding.
fn check(factor: DType, extents: [usize; 4], [a, b, sums]: [&[u8]; 3]) -> Result<(), String> {
    let [batch, rows, columns, depth] = extents;
    let read = |dtype: DType, bytes: &[u8], at: usize| {
        Complex64::from_scalar(Scalar::read(dtype, &bytes[at * dtype.size()..]))
    };
    let (unit, least) = match sum_type(factor).real() {
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        DType::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        _ => (0.0, 0.0),
    };
    let (len, mut rng) = (batch * rows * columns, fastrand::Rng::with_seed(depth as u64));
    let places = [0, len - 1].into_iter().chain(std::iter::repeat_with(|| rng.usize(..len)));
    for at in places.take(CHECKED_SUMS) {
        let (row, column) = (at / columns, at / (rows * columns) * columns + at % columns);
        let terms = (0..depth)
            .map(|k| read(factor, a, row * depth + k) * read(factor, b, column * depth + k));
        let (exact, size) = terms
            .fold((Complex64::ZERO, 0.0), |(sum, size), term| (sum + term, size + term.l1_norm()));
        let found = read(sum_type(factor), sums, at);
        let may_overflow = size.is_nan() || size * least > 1.0;
        let is_near = (found - exact).l1_norm() <= (depth + 8) as f64 * (2.0 * unit * size + least);
        if !may_overflow && !is_near {
            return Err(format!(
                "a sum in {factor} came out as {:e}, but is {:e}",
                found.re, exact.re
            ));
        }
    }
    Ok(())
}
