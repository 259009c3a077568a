//! Plans for 64 threads, which most machines that run the tests would never make.

use std::ops::ControlFlow;
use std::path::Path;

use einstream_backend::{Choice, Registry};
use einstream_plan::{Expression, Graph, Machine, Node, Plan, Request, Rungs};
use einstream_runtime::{Event, Execution, Output};
use einstream_store::{Claim, Compression, Destination, Location, WriteOptions, read_to_vec};
use einstream_tensor::{DType, Layout, Region, Result, View};
use fastrand::Rng;

const THREADS: usize = 64;

/// `ij,jk,kl->il`, whose first operand is larger than the budget.
const I: usize = 30_001;
const J: usize = 601;
const K: usize = 23;
const L: usize = 40;
const BUDGET_BYTES: usize = 128 << 20;

/// Eighths between -1 and 1, whose sums are exact in any order.
fn eighths(rng: &mut Rng, len: usize) -> Vec<f64> {
    (0..len).map(|_| f64::from(rng.i8(-8..=8)) / 8.0).collect()
}

fn product(a: &[f64], b: &[f64], columns: usize) -> Vec<f64> {
    let depth = b.len() / columns;
    let mut c = vec![0.0; a.len() / depth * columns];
    for (c_row, a_row) in c.chunks_mut(columns).zip(a.chunks(depth)) {
        for (a, b_row) in a_row.iter().zip(b.chunks(columns)) {
            for (c, b) in c_row.iter_mut().zip(b_row) {
                *c += a * b;
            }
        }
    }
    c
}

fn destination(path: &Path, shape: &[usize], options: &WriteOptions) -> Destination {
    Destination::new(&Location::new(path, None), DType::F64, shape, options).unwrap()
}

fn save(path: &Path, values: &[f64], shape: &[usize]) {
    let destination = destination(path, shape, &WriteOptions::default());
    let claim = Claim::take(destination.location()).unwrap();
    let sink = destination.begin(&claim, false).unwrap();
    let view =
        View { bytes: bytemuck::cast_slice(values), layout: Layout::row_major(DType::F64, shape) };
    let workspace = &mut vec![0; destination.info().workspace_bytes];
    sink.write(&Region::whole(shape), &view, workspace).unwrap();
    sink.commit(&|_| Ok(())).unwrap();
}

/// Runs the job on the operands in `folder` into `destination`, and tells `observer`.
fn run(
    folder: &Path,
    destination: &Destination,
    observer: &mut (dyn FnMut(Event) -> ControlFlow<()> + Send),
) -> Result<Plan> {
    let open = |name| einstream_store::open(&Location::new(folder.join(name), None), false);
    let sources = ["a.npy", "b.npy", "c.npy"].map(|name| open(name).unwrap().source);
    let mut graph = Graph::default();
    let operands = sources.each_ref().map(|source| graph.add_source(source.info()));
    let expression = Expression::parse("ij,jk,kl->il").unwrap();
    let nodes = operands.map(|id| graph.node(id));
    let node = Node::contract(&expression, &nodes, None, None, &|_| String::new()).unwrap();
    graph.add(node, operands[..].into());
    let request = Request {
        side_outputs: Vec::new(),
        restrictions: einstream_plan::Restrictions::default(),
        graph,
        output: destination.info().clone(),
        budget_bytes: BUDGET_BYTES,
        reserved_bytes: 0,
        machine: Machine::typical(THREADS),
        rungs: Rungs::default(),
    };
    let plan = einstream_plan::plan(&request).unwrap();
    assert_eq!(plan.threads, THREADS);
    assert!(plan.io_threads > 1 && plan.units() > 1, "{plan:?}");

    let choice = Choice {
        names: None,
        dtype: DType::F64,
        threads: THREADS,
        spare_bytes: 0,
        rebalance: false,
    };
    let claim = Claim::take(destination.location()).unwrap();
    let sink = destination.begin(&claim, false).unwrap();
    einstream_runtime::run(Execution {
        spare_bytes: 0,
        job_threads: plan.threads,
        side_outputs: Vec::new(),
        plan: &plan,
        sources: &sources.each_ref().map(|source| &**source),
        output: Output::Sink(&*sink, None),
        scheduler: &Registry { folders: &[] }.select(&choice).unwrap(),
        scratch: folder,
        observer,
        timeline: None,
        norms: None,
    })?;
    sink.commit(&|_| Ok(()))?;
    Ok(plan)
}

#[test]
fn a_streamed_chain_is_right_within_its_budget_and_can_be_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let rng = &mut Rng::with_seed(0);
    let [a, b, c] =
        [("a.npy", [I, J]), ("b.npy", [J, K]), ("c.npy", [K, L])].map(|(name, shape)| {
            let values = eighths(rng, shape[0] * shape[1]);
            save(&folder.join(name), &values, &shape);
            values
        });
    let expected = product(&product(&a, &b, K), &c, L);

    let compressed = WriteOptions { compression: Some(Compression::Zstd), ..Default::default() };
    for (name, options) in [("plain.npy", WriteOptions::default()), ("packed.zarr", compressed)] {
        let destination = destination(&folder.join(name), &[I, L], &options);
        let stop_after_a_task = &mut |event| match event {
            Event::Computed { .. } => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        let stopped = run(folder, &destination, stop_after_a_task).unwrap_err();
        assert_eq!(stopped.kind(), einstream_tensor::ErrorKind::Stopped);

        // The same threads go on to the next run.
        let mut peak_bytes = 0;
        let note_peak = &mut |event| {
            if let Event::PeakMemory(bytes) = event {
                peak_bytes = bytes;
            }
            ControlFlow::Continue(())
        };
        let plan = run(folder, &destination, note_peak).unwrap();
        assert!(0 < peak_bytes && peak_bytes <= plan.peak_bytes && plan.peak_bytes <= BUDGET_BYTES);
        let result = einstream_store::open(destination.location(), false).unwrap().source;
        let found = read_to_vec(&*result, &Region::whole(&[I, L])).unwrap();
        assert!(found == bytemuck::cast_slice::<f64, u8>(&expected), "{name}");
    }
}
