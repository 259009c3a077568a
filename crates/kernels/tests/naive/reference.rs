//! The naive loop, and running a task beside it.

use einstream_kernels::{
    CacheSizes, Gauge, InstructionSet, MIN_WORKSPACE_BYTES, Resources, Task, Team, run_gauged,
};
use einstream_tensor::types::Complex64 as C;
use einstream_tensor::{
    Arithmetic, Binary, DType, Dims, Element, Op, Operation, Program, Reduction, Region, Scalar,
    Unary,
};
use fastrand::Rng;

use crate::array::{Array, GuardedArray, kept_shape, reduced_shape};
use crate::guarded::{Flush, Guarded};
use crate::sets;

fn evaluate(program: &Program, inputs: &[C]) -> C {
    let mut values: Dims<C> = Dims::new();
    for instruction in &program.instructions {
        values.push(match instruction.op {
            Op::Input(i) => inputs[i],
            Op::Constant(value) => C::from_scalar(value),
            Op::Unary(Unary::Conj, a) => values[a].conj(),
            Op::Unary(Unary::AbsSquared, a) => values[a].norm_sqr().into(),
            Op::Binary(Binary::Add, a, b) => values[a] + values[b],
            Op::Binary(Binary::Subtract, a, b) => values[a] - values[b],
            Op::Binary(Binary::Multiply, a, b) => values[a] * values[b],
            other => panic!("the reference lacks {other:?}"),
        });
    }
    values[values.len() - 1]
}

/// One task, on any instruction set.
pub struct Case<'a> {
    pub operation: &'a Operation,
    pub inputs: &'a [&'a Array],
    /// What the output holds before.
    pub output: &'a Array,
    pub accumulate: bool,
}

impl Case<'_> {
    /// Runs the task in guarded memory. Returns the output, and the arithmetic that ran.
    pub fn run(
        &self,
        set: InstructionSet,
        workspace_bytes: usize,
        rng: &mut Rng,
    ) -> (GuardedArray, Arithmetic) {
        self.run_gauged(set, workspace_bytes, &[], rng)
    }

    /// The same with `gauges` for the inputs, and then the output.
    pub fn run_gauged(
        &self,
        set: InstructionSet,
        workspace_bytes: usize,
        gauges: &[Option<&Gauge>],
        rng: &mut Rng,
    ) -> (GuardedArray, Arithmetic) {
        let inputs: Vec<_> =
            self.inputs.iter().map(|input| input.guarded(Flush::random(rng))).collect();
        let views: Vec<_> = inputs.iter().map(GuardedArray::view).collect();
        let mut found = self.output.guarded(Flush::random(rng));
        let workspace = &mut Guarded::filled(workspace_bytes, 0xff, Flush::random(rng));
        let threads = if rng.u8(..4) == 0 { 64 } else { rng.usize(1..5) };
        let team = &mut Team::default();
        team.caches =
            CacheSizes { l1_bytes: rng.usize(8..160) << 10, l2_bytes: rng.usize(128..4096) << 10 };
        let resources = Resources { team, threads, workspace, watch: &|_| true };
        let output = found.view_mut();
        let accumulate = self.accumulate;
        let task = Task {
            inputs: &views,
            encodings: &[],
            output,
            accumulate,
            last: true,
            is_symmetric: false,
        };
        let arithmetic = run_gauged(set, self.operation, task, gauges, resources);
        (found, arithmetic)
    }

    /// The element of the result at `index`.
    fn expected(&self, index: &[usize]) -> C {
        let (term, reduction, finish) = match self.operation {
            Operation::Sweep { program, reduction } => (program.clone(), *reduction, None),
            Operation::Product { left, right, finish, .. } => {
                (left.times(right), Reduction::Sum, finish.as_ref())
            }
            Operation::Summary { .. } => unreachable!("summaries are compared with numpy's"),
        };
        let inputs_at = |point: &[usize]| -> Dims<C> {
            self.inputs.iter().map(|input| input.get(point)).collect()
        };
        let points = Region::new(index, &reduced_shape(&self.output.layout));
        let terms = points.indices().map(|point| evaluate(&term, &inputs_at(&point)));
        let terms = terms.chain(self.accumulate.then(|| self.output.get(index)));
        let total = match reduction {
            Reduction::Sum => terms.sum(),
            Reduction::Product => terms.product(),
            Reduction::Min => terms.map(|t| t.re).fold(f64::INFINITY, f64::min).into(),
            Reduction::Max => terms.map(|t| t.re).fold(-f64::INFINITY, f64::max).into(),
        };
        match finish {
            Some(finish) => evaluate(finish, &[&inputs_at(index)[..], &[total]].concat()),
            None => total,
        }
    }

    /// Holds every instruction set to the naive loop. A stray write fails too.
    pub fn check(&self, seed: u64) {
        let layout = &self.output.layout;
        let kept = Region::whole(&kept_shape(layout));
        let expected: Vec<C> = kept.indices().map(|index| self.expected(&index)).collect();
        let terms = reduced_shape(layout).iter().product::<usize>() as f64 + 8.0;
        let tolerance = terms * if layout.dtype.real() == DType::F32 { 2e-6 } else { 1e-14 };

        let rng = &mut Rng::with_seed(seed);
        for set in sets() {
            let name = set.name();
            let (found, _) = self.run(set, MIN_WORKSPACE_BYTES << rng.usize(..8), rng);
            for (index, expected) in kept.indices().zip(&expected) {
                let value = found.get(&index);
                let is_close = (value - expected).norm() <= tolerance * (1.0 + expected.norm());
                assert!(is_close, "seed {seed} on {name}: {value} for {expected} at {index:?}");
            }
            assert!(found.has_gaps_of(self.output), "seed {seed} on {name}: a stray write");
        }
    }
}

/// `function` of the input `a`, and of the conjugate of three times the input `b`.
pub fn combine(function: Binary, a: usize, b: usize, dtype: DType) -> Program {
    let mut program = Program::input(a, dtype);
    let three = program.push(Op::Constant(Scalar::Int(3)), dtype);
    let b = program.push(Op::Input(b), dtype);
    let scaled = program.push(Op::Binary(Binary::Multiply, b, three), dtype);
    let conjugate = program.push(Op::Unary(Unary::Conj, scaled), dtype);
    program.push(Op::Binary(function, 0, conjugate), dtype);
    program
}
