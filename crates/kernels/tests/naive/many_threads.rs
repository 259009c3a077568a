//! Tasks that are large enough for 64 threads, shared out in each of the ways that the kernels know.
//!
//! On a machine with few cores, the first threads would finish before the others start. So each thread
//! that reports progress is held until many have.

use std::collections::HashSet;
use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use einstream_kernels::{InstructionSet, Resources, Task, Team, ideal_workspace_bytes, run};
use einstream_tensor::{
    Arithmetic, DType, Layout, Operation, Precision, Program, Reduction, Role, View, ViewMut,
};
use fastrand::Rng;

use crate::guarded::{Flush, Guarded};
use crate::products::plain_product;

const THREADS: usize = 64;

/// How many threads must be inside a task at once.
const QUORUM: usize = 24;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Meeting {
    arrived: Mutex<HashSet<ThreadId>>,
    grown: Condvar,
}

impl Meeting {
    /// Waits for the quorum. Returns whether it came.
    fn attend(&self) -> bool {
        let mut arrived = self.arrived.lock().unwrap();
        if arrived.insert(thread::current().id()) {
            self.grown.notify_all();
        }
        let waited = self.grown.wait_timeout_while(arrived, PATIENCE, |all| all.len() < QUORUM);
        !waited.unwrap().1.timed_out()
    }
}

/// The extents of a batch of products, which are also the axes of its nest.
#[derive(Clone, Copy, Debug)]
struct Size {
    batches: usize,
    rows: usize,
    columns: usize,
    depth: usize,
}

/// Eighths between -1 and 1, whose sums are exact in any order.
fn eighths(rng: &mut Rng, len: usize) -> Vec<f64> {
    (0..len).map(|_| f64::from(rng.i8(-8..=8)) / 8.0).collect()
}

/// Checks `operation`, which sums `a[batch, row, depth] × b[batch, column, depth]`. The error of each
/// element may be `rounding` times the root of the depth.
fn check(operation: &Operation, size: Size, rounding: f64) {
    let Size { batches, rows, columns, depth } = size;
    let rng = &mut Rng::with_seed(1);
    let a = eighths(rng, batches * rows * depth);
    let b = eighths(rng, batches * columns * depth);
    let mut expected: Vec<f64> = Vec::new();
    for (a, b) in a.chunks(rows * depth).zip(b.chunks(columns * depth)) {
        for row in a.chunks(depth) {
            let dot = |column: &[f64]| row.iter().zip(column).map(|(x, y)| x * y).sum::<f64>();
            expected.extend(b.chunks(depth).map(dot));
        }
    }

    let shape = [batches, rows, columns, depth];
    let layout_over = |axes: [usize; 3]| {
        Layout::row_major(DType::F64, &axes.map(|axis| shape[axis])).along(axes.map(Some), &shape)
    };
    let [a, b] = [a, b].map(|values| Guarded::copy_of(bytemuck::cast_slice(&values), Flush::End));
    let inputs = &[
        View { bytes: &a, layout: layout_over([0, 1, 3]) },
        View { bytes: &b, layout: layout_over([0, 2, 3]) },
    ];
    let team = &mut Team::default();
    let workspace = &mut Guarded::filled(ideal_workspace_bytes(THREADS), 0xff, Flush::End);
    for &set in InstructionSet::available() {
        let mut found = Guarded::filled(size_of_val(&expected[..]), 0xff, Flush::End);
        let output = ViewMut { bytes: &mut found, layout: layout_over([0, 1, 2]) };
        let task = Task::whole(inputs, output);
        let meeting = Meeting::default();
        let watch = &|points| points == 0.0 || meeting.attend();
        run(set, operation, task, Resources { team, threads: THREADS, workspace, watch });

        let context = format!("{size:?} on {}", set.name());
        let threads_seen = meeting.arrived.into_inner().unwrap().len();
        assert!(threads_seen >= QUORUM, "only {threads_seen} threads shared {context}");
        for (found, expected) in bytemuck::cast_slice::<u8, f64>(&found).iter().zip(&expected) {
            let is_close = (found - expected).abs() <= rounding * (depth as f64).sqrt();
            assert!(is_close, "{found} for {expected} in {context}");
        }
    }
}

fn product(arithmetic: Arithmetic) -> Operation {
    plain_product(DType::F64, &[Role::Batch, Role::Row, Role::Column, Role::Depth], arithmetic)
}

fn sum_of_products() -> Operation {
    let program = Program::input(0, DType::F64).times(&Program::input(1, DType::F64));
    Operation::Sweep { program, reduction: Reduction::Sum }
}

#[test]
fn blocks_of_one_product() {
    let plain = &product(Arithmetic::Plain);
    check(plain, Size { batches: 1, rows: 1031, columns: 97, depth: 401 }, 0.0);
    check(plain, Size { batches: 1, rows: 67, columns: 2053, depth: 131 }, 0.0);
    check(plain, Size { batches: 1, rows: 401, columns: 403, depth: 131 }, 0.0);
}

#[test]
fn blocks_of_words() {
    let size = Size { batches: 1, rows: 1031, columns: 97, depth: 401 };
    check(&product(Arithmetic::Reduced(Precision::Int16)), size, 1e-3);
    check(&product(Arithmetic::Reduced(Precision::Int8)), size, 2e-2);
}

#[test]
fn whole_batches() {
    let plain = &product(Arithmetic::Plain);
    check(plain, Size { batches: 601, rows: 33, columns: 31, depth: 35 }, 0.0);
    check(plain, Size { batches: 20_001, rows: 3, columns: 4, depth: 5 }, 0.0);
}

#[test]
fn parts_of_batches() {
    check(
        &product(Arithmetic::Plain),
        Size { batches: 13, rows: 131, columns: 257, depth: 67 },
        0.0,
    );
}

#[test]
fn parts_of_a_long_sum() {
    let size = Size { batches: 1, rows: 11, columns: 13, depth: 70_001 };
    check(&product(Arithmetic::Plain), size, 0.0);
    check(&sum_of_products(), Size { rows: 1, columns: 1, depth: 2_500_001, ..size }, 0.0);
}

#[test]
fn patches_of_a_sweep() {
    check(&sum_of_products(), Size { batches: 1, rows: 1501, columns: 1499, depth: 1 }, 0.0);
    check(&sum_of_products(), Size { batches: 1, rows: 9001, columns: 1, depth: 251 }, 0.0);
}

#[test]
fn columns_of_a_sum_down_a_matrix() {
    let shape = [1500, 4096];
    let values = eighths(&mut Rng::with_seed(1), shape[0] * shape[1]);
    let column_sum = |column: usize| values[column..].iter().step_by(shape[1]).sum();
    let expected: Vec<f64> = (0..shape[1]).map(column_sum).collect();

    let layout = Layout::row_major(DType::F64, &shape);
    let inputs = &[View { bytes: bytemuck::cast_slice(&values), layout }];
    let mut found = vec![f64::NAN; shape[1]];
    let layout = Layout::row_major(DType::F64, &shape[1..]).along([Some(1)], &shape);
    let task = Task::whole(inputs, ViewMut { bytes: bytemuck::cast_slice_mut(&mut found), layout });
    let program = Program::input(0, DType::F64);
    let operation = &Operation::Sweep { program, reduction: Reduction::Sum };
    let team = &mut Team::default();
    let workspace = &mut Guarded::filled(ideal_workspace_bytes(THREADS), 0xff, Flush::End);
    let meeting = Meeting::default();
    let watch = &|points| points == 0.0 || meeting.attend();
    let resources = Resources { team, threads: THREADS, workspace, watch };
    run(InstructionSet::available()[0], operation, task, resources);
    assert!(meeting.arrived.into_inner().unwrap().len() >= QUORUM);
    assert_eq!(found, expected);
}
