//! A product on a plugin, in *pieces*: boxes of the product whose matrices fit the workspace.
//!
//! For each piece, the processor evaluates the factors into dense matrices ([`pack`]), the device
//! multiplies those, a few of its sums are computed again ([`spot_check`]), and only then are the sums
//! added to the output. So a plugin knows nothing of views, programs or codes, and the processor can
//! take over at any piece.

mod pack;
mod spot_check;
mod stamps;

use einstream_tensor::{
    Arithmetic, Binary, DType, Dims, Layout, Op, Operation, Program, Reduction, Region, Role,
    Scalar, View, ViewMut,
};

use super::Plugin;
use super::library::sum_type;
use crate::shape::{Extents, Matrices, points, sliced};
use crate::{Backend, MIN_WORKSPACE_BYTES, Outcome, Resources, Task, cpu};
use pack::{Packed, Side};
use stamps::Stamps;

const CACHE_LINE_BYTES: usize = 64;

/// A sum of this many products of bytes fits 32 bits.
const MAX_INT8_DEPTH: usize = (1 << 17) - 1;

/// The code of a row's largest value, when floats are rounded to bytes.
const MAX_INT8_CODE: f64 = 127.0;

/// The processor's kernels get one part in so many of the workspace, and the device's matrices the rest.
const WORKSPACE_PARTS: usize = 8;

/// The processor's kernels have no use for more than this.
const MAX_KERNEL_WORKSPACE_BYTES: usize = 16 << 20;

/// For each row of a factor: a scale of at most 8 bytes, and the `f32` step of its codes.
const ROW_BYTES: usize = 12;

/// A piece has at most nine arrays, each of which starts on a cache line.
const ALIGNMENT_BYTES: usize = 10 * CACHE_LINE_BYTES;

/// A product that a plugin has the arithmetic for.
pub struct DeviceProduct<'a> {
    pub plugin: &'a Plugin,
    pub operation: &'a Operation,
    pub matrices: &'a Matrices<'a>,
    /// The type that the device multiplies.
    pub factor_type: DType,
}

/// Memory that a piece's arrays are cut from.
struct Staging<'a>(&'a mut [u8]);

impl<'a> Staging<'a> {
    /// The next `len` bytes that start on a cache line.
    fn take(&mut self, len: usize) -> &'a mut [u8] {
        let skip = self.0.as_ptr().align_offset(CACHE_LINE_BYTES);
        &mut self.0.split_off_mut(..skip + len).expect("the piece was cut to fit")[skip..]
    }
}

impl DeviceProduct<'_> {
    /// Runs the product, on the processor wherever the device fails.
    pub fn run(&self, mut task: Task<'_>, mut resources: Resources<'_>) -> Outcome {
        let watch = resources.watch;
        let kernel_bytes = (resources.workspace.len() / WORKSPACE_PARTS)
            .clamp(MIN_WORKSPACE_BYTES, MAX_KERNEL_WORKSPACE_BYTES);
        let staging_bytes = resources.workspace.len() - kernel_bytes - CACHE_LINE_BYTES;
        let mut outcome = Outcome { arithmetic: Arithmetic::Plain, fallback: None };
        let mut stamps = Stamps::default();
        // The boxes that are still to do, the next one last.
        let mut boxes = vec![Region::whole(&task.output.layout.shape)];
        while let Some(region) = boxes.pop()
            && watch(0.0)
        {
            if let Some([first, second]) = self.halves(&region, staging_bytes) {
                boxes.extend([second, first]);
                continue;
            }
            let continues_sum =
                self.matrices.axes(Role::Depth).iter().any(|&axis| region.start[axis] > 0);
            let mut piece = Task {
                inputs: &sliced(task.inputs, &region),
                encodings: task.encodings,
                output: task.output.slice(&region),
                accumulate: task.accumulate || continues_sum,
                last: false,
                is_symmetric: false,
            };
            let (workspace, staging) = resources.workspace.split_at_mut(kernel_bytes);
            // Packing is not progress, but it can be stopped.
            let packing = Resources {
                team: resources.team,
                threads: resources.threads,
                workspace,
                watch: &|_| watch(0.0),
            };
            let factor_boxes = [Role::Column, Role::Row].map(|role| self.factor_box(role, &region));
            let stamps = stamps.of(factor_boxes);
            let arithmetic = match self.offload(&mut piece, stamps, Staging(staging), packing) {
                Ok(()) => {
                    watch(points(&region.shape));
                    self.matrices.arithmetic
                }
                Err(why) => {
                    outcome.fallback = Some(why);
                    cpu::best().run(self.operation, piece, resources.reborrow()).arithmetic
                }
            };
            outcome.arithmetic = outcome.arithmetic.joined(arithmetic);
        }
        if task.last
            && let Operation::Product { finish: Some(finish), .. } = self.operation
        {
            einstream_kernels::finish(cpu::best().instruction_set, finish, task, resources);
        }
        outcome
    }

    /// The box that the piece `region` has of the factor which lacks the axes of `absent`.
    fn factor_box(&self, absent: Role, region: &Region) -> Region {
        let mut factor = region.clone();
        for &axis in self.matrices.axes(absent) {
            factor.start[axis] = 0;
            factor.shape[axis] = 1;
        }
        factor
    }

    /// Whether rows are divided by their largest value, to keep them within a narrower type's range.
    fn is_scaled(&self) -> bool {
        self.factor_type != self.matrices.dtype && !self.matrices.dtype.is_exact()
    }

    /// Whether a piece fits both `staging_bytes` and the device.
    fn fits(&self, extents: Extents, staging_bytes: usize) -> bool {
        let mut factor_size = self.factor_type.size();
        if self.factor_type == DType::I8 && self.is_scaled() {
            // The codes are rounded from a copy in floats.
            factor_size += size_of::<f32>();
        }
        let bytes = (extents.left_len() + extents.right_len()) * factor_size
            + extents.sums_len() * sum_type(self.factor_type).size()
            + extents.batch * (extents.rows + extents.columns) * ROW_BYTES
            + ALIGNMENT_BYTES;
        let longest = extents.left_len().max(extents.right_len()).max(extents.sums_len());
        bytes <= staging_bytes && self.plugin.holds(longest).is_ok()
    }

    /// The halves of a box that is too large to be a piece.
    fn halves(&self, region: &Region, staging_bytes: usize) -> Option<[Region; 2]> {
        let extents = self.matrices.extents(&region.shape);
        let role = if self.factor_type == DType::I8 && extents.depth > MAX_INT8_DEPTH {
            Role::Depth
        } else if self.fits(extents, staging_bytes) {
            return None;
        } else if extents.batch > 1 {
            Role::Batch
        } else if extents.rows >= extents.columns.max(extents.depth) {
            Role::Row
        } else if extents.columns >= extents.depth {
            Role::Column
        } else {
            Role::Depth
        };
        let axis = *self.matrices.axes(role).iter().find(|&&axis| region.shape[axis] > 1)?;
        let mut first = region.clone();
        first.shape[axis] = region.shape[axis].div_ceil(2);
        let mut second = region.clone();
        second.start[axis] = first.end(axis);
        second.shape[axis] = region.shape[axis] / 2;
        Some([first, second])
    }

    /// An array without gaps over the axes of `roles`, slowest first, as a box of `shape` sees it.
    fn dense(&self, dtype: DType, roles: &[Role], shape: &[usize]) -> Layout {
        let axes: Dims<usize> =
            roles.iter().flat_map(|&role| self.matrices.axes(role)).copied().collect();
        Layout::dense(dtype, shape, &axes)
    }

    /// Computes one piece on the device. After an error the output is as it was.
    fn offload(
        &self,
        piece: &mut Task<'_>,
        stamps: [usize; 2],
        mut staging: Staging<'_>,
        mut resources: Resources<'_>,
    ) -> Result<(), String> {
        // A device that has failed is not worth packing for.
        self.plugin.attempt(|_| Ok(()))?;
        let extents = self.matrices.extents(&piece.output.layout.shape);
        let left = self.pack(Side::Left, piece, &mut staging, resources.reborrow());
        let right = self.pack(Side::Right, piece, &mut staging, resources.reborrow());
        let sums = staging.take(extents.sums_len() * sum_type(self.factor_type).size());
        self.plugin.attempt(|device| {
            let factors = [left.matrix, right.matrix];
            device.multiply(self.factor_type, extents, factors, stamps, sums, resources.threads)?;
            spot_check::check(self.factor_type, extents, factors, sums)
        })?;
        self.add_to_output(piece, sums, [left, right], resources);
        Ok(())
    }

    /// Undoes the factors' scales in the device's `sums`, and stores them in the piece's output.
    fn add_to_output(
        &self,
        piece: &mut Task<'_>,
        sums: &[u8],
        [left, right]: [Packed<'_>; 2],
        resources: Resources<'_>,
    ) {
        let dtype = self.matrices.dtype;
        let region = self.matrices.without(Role::Depth, &Region::whole(&piece.output.layout.shape));
        let view = |bytes, dtype, roles: &[Role]| View {
            bytes,
            layout: self.dense(dtype, roles, &region.shape),
        };
        let sum_roles = [Role::Batch, Role::Row, Role::Column];
        let mut inputs = vec![view(sums, sum_type(self.factor_type), &sum_roles)];
        let mut program = Program::input(0, dtype);
        if self.is_scaled() {
            inputs.push(view(left.scales, dtype, &[Role::Batch, Role::Row]));
            inputs.push(view(right.scales, dtype, &[Role::Batch, Role::Column]));
            if self.factor_type == DType::I8 {
                let both_steps = Scalar::Real(1.0 / (MAX_INT8_CODE * MAX_INT8_CODE));
                program.append(|_| Op::Constant(both_steps), dtype);
                program.append(|steps| Op::Binary(Binary::Multiply, 0, steps), dtype);
            }
            program = program.times(&Program::input(1, dtype).times(&Program::input(2, dtype)));
        }
        let task = Task {
            inputs: &inputs,
            encodings: &[],
            output: piece.output.slice(&region),
            accumulate: piece.accumulate,
            last: true,
            is_symmetric: false,
        };
        cpu::best().run(&Operation::Sweep { program, reduction: Reduction::Sum }, task, resources);
    }
}

/// Evaluates `program` on `inputs` into `output`, on the processor. The inputs begin with the piece's.
fn sweep(
    program: Program,
    reduction: Reduction,
    piece: &Task<'_>,
    inputs: &[View<'_>],
    output: ViewMut<'_>,
    resources: Resources<'_>,
) {
    let task = Task {
        inputs,
        encodings: piece.encodings,
        output,
        accumulate: false,
        last: true,
        is_symmetric: false,
    };
    cpu::best().run(&Operation::Sweep { program, reduction }, task, resources);
}
