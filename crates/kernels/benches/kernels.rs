//! Micro-benchmarks of the kernels and of packing, on one thread with operands in cache.
//!
//! `cargo bench -p einstream-kernels` times every case on every instruction set. With
//! `-- --once CASE` it runs one case once on the fastest set, for counting instructions.

use std::time::Instant;

use einstream_kernels::{
    CacheSizes, InstructionSet, Resources, Task, Team, ideal_workspace_bytes, run,
};
use einstream_tensor::{
    Arithmetic, DType, Layout, Operation, Presence, Program, Reduction, Role, Scalar, View, ViewMut,
};

/// A name, a type, the extents of the axes, and the axes of each input and of the output.
type Case = (&'static str, DType, &'static [usize], &'static [&'static [usize]]);

const CASES: [Case; 12] = [
    ("product-f64", DType::F64, &[192, 192, 192], &[&[0, 2], &[2, 1], &[0, 1]]),
    ("product-f32", DType::F32, &[192, 192, 192], &[&[0, 2], &[2, 1], &[0, 1]]),
    ("product-c128", DType::C128, &[96, 96, 96], &[&[0, 2], &[2, 1], &[0, 1]]),
    ("product-batched", DType::F64, &[2000, 8, 8, 8], &[&[0, 1, 3], &[0, 3, 2], &[0, 1, 2]]),
    ("pack-runs", DType::F64, &[8, 384, 256], &[&[0, 2], &[2, 1], &[0, 1]]),
    ("pack-across-rows", DType::F64, &[8, 384, 256], &[&[0, 2], &[1, 2], &[0, 1]]),
    ("pack-across-lanes", DType::F64, &[8, 48, 48, 32], &[&[0, 3], &[1, 3, 2], &[0, 2, 1]]),
    ("transpose-f64", DType::F64, &[200, 200], &[&[1, 0], &[0, 1]]),
    ("transpose-f32", DType::F32, &[200, 200], &[&[1, 0], &[0, 1]]),
    ("matrix-vector", DType::F64, &[200, 400], &[&[0, 1], &[1], &[0]]),
    ("vector-matrix", DType::F64, &[200, 400], &[&[0, 1], &[0], &[1]]),
    ("outer-product", DType::F64, &[200, 400], &[&[0], &[1], &[0, 1]]),
];

/// The product of the first two `operands` into the third.
fn product(dtype: DType, rank: usize, operands: &[&[usize]]) -> Operation {
    let role = |axis: usize| {
        let [left, right, output] = [0, 1, 2].map(|operand| operands[operand].contains(&axis));
        Role::of(Presence { left, right, output })
    };
    Operation::Product {
        left: Program::input(0, dtype),
        right: Program::input(1, dtype),
        finish: None,
        roles: (0..rank).map(role).collect(),
        arithmetic: Arithmetic::Plain,
    }
}

/// The least of `rounds` times, in seconds.
fn time(
    (_, dtype, shape, operands): Case,
    set: InstructionSet,
    caches: CacheSizes,
    rounds: usize,
) -> f64 {
    let array = |axes: &&[usize]| {
        let extents: Vec<usize> = axes.iter().map(|&axis| shape[axis]).collect();
        let mut bytes = vec![0; extents.iter().product::<usize>() * dtype.size()];
        bytes.chunks_mut(dtype.size()).for_each(|element| Scalar::Real(0.5).write(dtype, element));
        (bytes, Layout::row_major(dtype, &extents).along(axes.iter().copied().map(Some), shape))
    };
    let mut arrays: Vec<_> = operands.iter().map(array).collect();
    let (output, inputs) = arrays.split_last_mut().expect("a case has an output");
    let inputs: Vec<_> =
        inputs.iter().map(|(bytes, layout)| View { bytes, layout: layout.clone() }).collect();
    let operation = match inputs.len() {
        1 => Operation::Sweep { program: Program::input(0, dtype), reduction: Reduction::Sum },
        _ => product(dtype, shape.len(), operands),
    };
    let team = &mut Team::default();
    team.caches = caches;
    let workspace = &mut vec![0; ideal_workspace_bytes(1)];
    let round = |_| {
        let output = ViewMut { bytes: &mut output.0, layout: output.1.clone() };
        let task = Task::whole(&inputs, output);
        let start = Instant::now();
        run(set, &operation, task, Resources { team, threads: 1, workspace, watch: &|_| true });
        start.elapsed().as_secs_f64()
    };
    (0..rounds).map(round).fold(f64::INFINITY, f64::min)
}

fn main() {
    let sets = InstructionSet::available();
    if let Some(name) = std::env::args().skip_while(|argument| argument != "--once").nth(1) {
        // The counts must not depend on the machine.
        let caches = CacheSizes { l1_bytes: 32 << 10, l2_bytes: 256 << 10 };
        time(*CASES.iter().find(|case| case.0 == name).expect("no such case"), sets[0], caches, 1);
        return println!("{}", sets[0].name());
    }
    println!("points of the loop nest per nanosecond (for a real product, GFLOP/s ÷ 2)");
    for case in CASES {
        let points = case.2.iter().product::<usize>() as f64;
        let rates = sets.iter().map(|&set| {
            format!(
                "{:>8} {:6.2}",
                set.name(),
                points / time(case, set, CacheSizes::detected(), 200) / 1e9
            )
        });
        println!("{:18}{}", case.0, rates.collect::<String>());
    }
}
