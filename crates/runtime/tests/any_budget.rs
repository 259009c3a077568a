//! Seeded random einsums over files, at budgets that force many tiles and spills, against a naive
//! loop.

use std::ops::ControlFlow;
use std::path::Path;

use einstream_backend::{Choice, Registry};
use einstream_plan::{Expression, Graph, Machine, Node, Plan, Request, Sharing, Stage};
use einstream_runtime::{Event, Execution, Output};
use einstream_store::{Claim, Compression, Destination, Location, Memory, Source, WriteOptions};
use einstream_tensor::types::Complex64 as C;
use einstream_tensor::*;
use fastrand::Rng;

const REGISTRY: Registry<'_> = Registry { folders: &[] };

const TYPES: [DType; 7] =
    [DType::F64, DType::F64, DType::F32, DType::C128, DType::C64, DType::I16, DType::F16];

struct Array {
    bytes: Vec<u8>,
    layout: Layout,
}

impl Array {
    fn new(dtype: DType, shape: &[usize]) -> Self {
        Self {
            bytes: vec![0xff; checked_bytes(dtype, shape).unwrap()],
            layout: Layout::row_major(dtype, shape),
        }
    }

    fn get(&self, index: &[usize]) -> C {
        C::from_scalar(Scalar::read(self.layout.dtype, &self.bytes[self.layout.position(index)..]))
    }
}

/// A destination in one of the layouts that can be written.
fn destination(rng: &mut Rng, path: &Path, dtype: DType, shape: &[usize]) -> Destination {
    let mut options = WriteOptions { overwrite: true, ..WriteOptions::default() };
    let kind = rng.u8(..5);
    options.order = if kind == 1 { Order::ColumnMajor } else { Order::RowMajor };
    options.chunks = (kind >= 3)
        .then(|| shape.iter().map(|&extent| rng.usize(extent / 4 + 1..extent + 2)).collect());
    options.compression = (kind == 4).then_some(Compression::Gzip);
    let path = path.with_extension(if kind < 2 { "npy" } else { "h5" });
    Destination::new(&Location::new(path, None), dtype, shape, &options).unwrap()
}

fn stored(rng: &mut Rng, path: &Path, array: &Array) -> Box<dyn Source> {
    if rng.u8(..6) == 0 {
        return Box::new(Memory::new(array.bytes.clone(), array.layout.clone()).unwrap());
    }
    let destination = destination(rng, path, array.layout.dtype, &array.layout.shape);
    let claim = Claim::take(destination.location()).unwrap();
    let sink = destination.begin(&claim, false).unwrap();
    let view = View { bytes: &array.bytes, layout: array.layout.clone() };
    sink.write(
        &Region::whole(&view.layout.shape),
        &view,
        &mut vec![0; destination.info().workspace_bytes],
    )
    .unwrap();
    sink.commit(&|_| Ok(())).unwrap();
    einstream_store::open(destination.location(), false).unwrap().source
}

/// The labels of each operand and of the output, and the extent of each label.
fn random_einsum(rng: &mut Rng) -> (Vec<Vec<usize>>, Vec<usize>, Vec<usize>) {
    let count = rng.usize(2..7);
    let mut extents: Vec<usize> = (0..count).map(|_| rng.usize(1..24)).collect();
    while extents.iter().product::<usize>() > 30_000 {
        extents[rng.usize(..count)] = rng.usize(2..8);
    }
    let term = |rng: &mut Rng| (0..rng.usize(1..5)).map(|_| rng.usize(..count)).collect::<Vec<_>>();
    let mut inputs: Vec<_> = (0..rng.usize(1..6)).map(|_| term(rng)).collect();
    for labels in &mut inputs {
        while labels.iter().map(|&label| extents[label]).product::<usize>() > 20_000 {
            labels.pop();
        }
    }
    let mut output: Vec<_> =
        (0..count).filter(|label| inputs.concat().contains(label) && rng.bool()).collect();
    rng.shuffle(&mut output);
    (inputs, output, extents)
}

/// The plan at a budget of `slack` above the least.
fn tight_plan(mut request: Request, slack: usize) -> (Plan, usize) {
    let refusal = einstream_plan::plan(&request).unwrap_err().to_string();
    let least =
        refusal.split("--memory ").nth(1).and_then(|rest| rest.split(' ').next()).expect(&refusal);
    request.budget_bytes = parse_size(least).unwrap() + slack;
    (einstream_plan::plan(&request).unwrap(), request.budget_bytes)
}

#[test]
fn any_budget_gives_the_right_answer() {
    let mut spilled = 0;
    let mut tiled = 0;
    // The stages whose lanes share units, and those whose lanes share a sum.
    let mut laned = [0; 2];
    for seed in 0..320 {
        let rng = &mut Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        // Only a job with a large operand gets many threads.
        let many_threads = [64, 4, 7].get(seed as usize % 8).copied();
        let least_len = if many_threads.is_some() { 4000 } else { 0 };
        let (inputs, output, extents) = loop {
            let (inputs, mut output, extents) = random_einsum(rng);
            let len = |labels: &Vec<usize>| labels.iter().map(|&at| extents[at]).product::<usize>();
            if inputs.iter().any(|labels| len(labels) >= least_len) {
                // With a small result, lanes can share only the sum.
                if many_threads.is_some() && rng.bool() {
                    output.truncate(rng.usize(..2));
                }
                break (inputs, output, extents);
            }
        };
        let shape_of =
            |labels: &[usize]| labels.iter().map(|&label| extents[label]).collect::<Vec<_>>();
        let spell = |labels: &Vec<usize>| {
            labels.iter().map(|&label| (b'a' + label as u8) as char).collect::<String>()
        };
        let text = format!(
            "{}->{}",
            inputs.iter().map(spell).collect::<Vec<_>>().join(","),
            spell(&output)
        );

        let mut graph = Graph::default();
        let mut arrays = Vec::new();
        let mut sources = Vec::new();
        for (number, labels) in inputs.iter().enumerate() {
            let mut array = Array::new(TYPES[rng.usize(..TYPES.len())], &shape_of(labels));
            for element in array.bytes.chunks_mut(array.layout.dtype.size()) {
                Scalar::Complex(4.0 * rng.f64() - 1.5, rng.f64() - 0.5)
                    .write(array.layout.dtype, element);
            }
            sources.push(stored(rng, &folder.path().join(number.to_string()), &array));
            graph.add_source(sources[number].info());
            arrays.push(array);
        }
        let nodes: Vec<_> = sources.iter().map(|source| Node::source(source.info())).collect();
        let nodes: Vec<_> = nodes.iter().collect();
        let node = Node::contract(&Expression::parse(&text).unwrap(), &nodes, None, None, &|_| {
            String::new()
        })
        .unwrap();
        let dtype = node.dtype.arithmetic();
        let shape = node.shape.clone();
        graph.add(node, (0..nodes.len()).collect());

        // Each element's exact value, and the sum of its terms' sizes, which bounds its rounding.
        let positions = Layout::row_major(DType::U8, &shape);
        let mut exact = vec![(C::default(), 0.0); shape.iter().product()];
        let used: Vec<_> = (0..extents.len())
            .map(|label| if inputs.concat().contains(&label) { extents[label] } else { 1 })
            .collect();
        for point in Region::whole(&used).indices() {
            let pick =
                |labels: &[usize]| labels.iter().map(|&label| point[label]).collect::<Dims<_>>();
            let term: C = arrays
                .iter()
                .zip(&inputs)
                .map(|(array, labels)| array.get(&pick(labels)))
                .product();
            let entry = &mut exact[positions.position(&pick(&output))];
            *entry = (entry.0 + term, entry.1 + term.norm());
        }

        for backend in REGISTRY.available() {
            let choice = Choice {
                names: Some(backend.name()),
                dtype,
                threads: 1,
                spare_bytes: 0,
                rebalance: false,
            };
            let destination = destination(rng, &folder.path().join("result"), dtype, &shape);
            // A fast disk and slow arithmetic make spilling attractive at these small sizes.
            let threads = many_threads.unwrap_or(rng.usize(1..4));
            let mut machine = Machine { min_tile_bytes: 1024, ..Machine::typical(threads) };
            if rng.bool() {
                (machine.flops_per_second, machine.task_nanoseconds) = (1_000_000, 100);
            }
            // Dear tasks, and room for many threads, make lanes attractive.
            let mut slack = (1 << rng.usize(..20)) - 1;
            if threads > 3 {
                machine.task_nanoseconds = 1_000_000;
                machine.flops_per_second = 10_000;
                machine.decode_bytes_per_second = 10_000;
                machine.remote_nodes = rng.usize(..2);
                slack += rng.usize(..threads << 20);
            }
            let request = Request {
                side_outputs: Vec::new(),
                restrictions: einstream_plan::Restrictions::default(),
                rungs: einstream_plan::Rungs::default(),
                graph: graph.clone(),
                output: destination.info().clone(),
                budget_bytes: 1,
                reserved_bytes: 0,
                machine,
            };
            let (plan, budget) = tight_plan(request, slack);
            let lanes =
                || plan.stages.iter().map(|stage| stage.lanes).filter(|lanes| !lanes.is_single());
            for lanes in lanes() {
                laned[usize::from(lanes.sharing == Sharing::Sum)] += 1;
            }
            spilled += usize::from(plan.scratch_bytes > 0.0);
            tiled += usize::from(
                plan.stages
                    .iter()
                    .any(|stage| stage.placements.iter().any(|term| term.turns >= 8.0)),
            );

            let claim = Claim::take(destination.location()).unwrap();
            let sink = destination.begin(&claim, false).unwrap();
            let mut peak = 0;
            let mut flops = 0.0;
            let observer = &mut |event| {
                match event {
                    Event::PeakMemory(bytes) => peak = bytes,
                    Event::Computed { flops: more, .. } => flops += more,
                    _ => {}
                }
                ControlFlow::Continue(())
            };
            let sources = &sources.iter().map(|source| &**source).collect::<Vec<_>>();
            let output = Output::Sink(&*sink, None);
            let context = format!("seed {seed}, {text} on {}", backend.name());
            einstream_runtime::run(Execution {
                spare_bytes: 0,
                job_threads: plan.threads,
                side_outputs: Vec::new(),
                plan: &plan,
                sources,
                output,
                scheduler: &REGISTRY.select(&choice).unwrap(),
                scratch: folder.path(),
                observer,
                timeline: None,
                norms: None,
            })
            .expect(&context);
            sink.commit(&|_| Ok(())).unwrap();
            assert!(0 < peak && peak <= plan.peak_bytes && plan.peak_bytes <= budget, "{context}");
            // Small integers can make a chunk of zeros, and what is skipped is only estimated. How often
            // lanes make a kept tile anew depends on which of them draws what, and is only bounded.
            let may_repeat = |stage: &Stage| {
                let mut terms = stage.terms.iter().zip(&stage.placements);
                !stage.lanes.is_single()
                    && terms
                        .any(|(term, placement)| term.as_step().is_some() && placement.passes > 1.0)
            };
            if sources.iter().any(|source| source.info().is_sparse())
                || plan.stages.iter().any(may_repeat)
            {
                let dense: f64 = plan.steps().iter().map(|step| step.flops).sum();
                assert!(flops <= dense && plan.totals.flops <= dense, "{context}");
            } else {
                assert_eq!(flops, plan.totals.flops, "{context}");
            }

            let mut found = Array::new(dtype, &shape);
            let result = einstream_store::open(destination.location(), false).unwrap().source;
            let into = ViewMut { bytes: &mut found.bytes, layout: found.layout.clone() };
            result
                .read(&Region::whole(&shape), into, &mut vec![0; result.info().workspace_bytes])
                .unwrap();
            let rounding = if dtype.real() == DType::F32 { 2e-5 } else { 1e-13 };
            for (index, (value, size)) in Region::whole(&shape).indices().zip(&exact) {
                assert!(
                    (found.get(&index) - value).norm() <= rounding * size,
                    "{context} at {index:?}"
                );
            }
        }
    }
    let backends = REGISTRY.available().count();
    assert!(
        spilled >= 5 * backends && tiled >= 40 * backends,
        "only {spilled} spilled and {tiled} had many tiles"
    );
    assert!(laned.iter().all(|&count| count >= backends), "only {laned:?} had lanes");
}
