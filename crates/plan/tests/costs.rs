//! What plans cost. Nothing here fixes a path or a tile, which are the planner's to choose.

use einstream_plan::{Expression, Graph, Machine, Node, Plan, Request, Task, Tasks};
use einstream_tensor::{ArrayInfo, DType, Layout, Medium};

const MIB: usize = 1 << 20;

fn file(shape: &[usize]) -> ArrayInfo {
    ArrayInfo::strided(Layout::row_major(DType::F64, shape), Medium::Plain)
}

fn compressed(shape: &[usize], chunks: &[usize]) -> ArrayInfo {
    let workspace_bytes = 24 * chunks.iter().product::<usize>();
    ArrayInfo {
        chunks: Some(chunks.into()),
        workspace_bytes,
        ..ArrayInfo::new(DType::F64, shape, Medium::Coded)
    }
}

fn plan(expression: &str, operands: &[ArrayInfo], budget_bytes: usize) -> Plan {
    let mut graph = Graph::default();
    let arguments = operands.iter().map(|info| graph.add_source(info)).collect();
    let nodes: Vec<_> = operands.iter().map(Node::source).collect();
    let expression = Expression::parse(expression).unwrap();
    let node = Node::contract(&expression, &nodes.iter().collect::<Vec<_>>(), None, None, &|_| {
        String::new()
    })
    .unwrap();
    let output = file(&node.shape);
    graph.add(node, arguments);
    let request = Request {
        side_outputs: Vec::new(),
        restrictions: einstream_plan::Restrictions::default(),
        rungs: einstream_plan::Rungs::default(),
        graph,
        output,
        budget_bytes,
        reserved_bytes: 0,
        machine: Machine::typical(2),
    };
    let plan = einstream_plan::plan(&request).unwrap();
    assert!(plan.peak_bytes <= budget_bytes);
    plan
}

#[test]
fn a_product_reads_near_its_lower_bound() {
    for (n, budget) in [
        (8192, 192 * MIB),
        (8192, 24 * MIB),
        (6000, 100 * MIB),
        (20_000, 1024 * MIB),
        (100_000, 4096 * MIB),
    ] {
        let plan = plan("ik,kj->ij", &[file(&[n, n]), file(&[n, n])], budget);
        let bound = 8.0 * 2.0 * (n as f64).powi(3) / (budget as f64 / 8.0).sqrt();
        assert_eq!(plan.totals.flops, 2.0 * (n as f64).powi(3));
        assert!(
            plan.totals.bytes_read <= 1.5 * bound,
            "{n} in {budget}: {}",
            plan.totals.bytes_read / bound
        );
    }
}

#[test]
fn an_operand_that_fits_is_read_once() {
    let operands = [file(&[1_000_000, 500]), file(&[500, 700])];
    let once = operands.iter().map(ArrayInfo::bytes).sum::<f64>();
    assert!(plan("ik,kj->ij", &operands, 64 * MIB).totals.bytes_read <= 1.001 * once);
}

#[test]
fn a_four_index_transform_streams() {
    let shape = [114; 4];
    for integrals in
        [file(&shape), compressed(&shape, &[1, 6, 114, 114]), compressed(&shape, &[16; 4])]
    {
        let occupied = file(&[114, 21]);
        let empty = file(&[114, 93]);
        let padded = if integrals.chunks.is_some() { 1.6 } else { 1.001 };
        let operands = [integrals, occupied.clone(), empty.clone(), occupied, empty];
        let plan = plan("pqrs,pi,qa,rj,sb->iajb", &operands, 128 * MIB);
        assert!(plan.totals.bytes_read <= padded * operands[0].bytes());
        assert_eq!(plan.scratch_bytes, 0.0);
        assert!(plan.totals.flops < 1.1e10);
    }
}

#[test]
fn a_chain_spills_rather_than_repeat_a_product() {
    let n = 8192;
    let plan = plan(
        "ij,jk,kl,lm->im",
        &[file(&[n, n]), file(&[n, n]), file(&[n, n]), file(&[n, n])],
        32 * MIB,
    );
    assert_eq!(plan.totals.flops, 6.0 * (n as f64).powi(3));
    assert!(plan.scratch_bytes > 0.0);
}

#[test]
fn a_file_chunked_against_the_grain_costs_little_more() {
    let n = 8192;
    let cost = |chunks: &[usize]| {
        plan(
            "ik,kj->ij",
            &[compressed(&[n, n], chunks), compressed(&[n, n], &[256, 256])],
            64 * MIB,
        )
        .totals
        .seconds
    };
    assert!(cost(&[8, n]) < 1.5 * cost(&[256, 256]));
}

#[test]
fn ten_million_tiles_come_one_at_a_time() {
    let plan = plan("ik,kj->ij", &[file(&[400_000; 2]), file(&[400_000; 2])], 16 * MIB);
    let stage = plan.stages.last().unwrap();
    assert!(stage.placements.iter().any(|term| term.turns > 1e7));
    assert_eq!(
        Tasks::new(stage, &()).take(3000).filter(|task| matches!(task, Task::Run { .. })).count(),
        1000
    );
}

/// The least flops of a matrix chain, by the textbook's recurrence.
fn chain_optimum(extents: &[usize]) -> f64 {
    let count = extents.len() - 1;
    let mut least = vec![vec![0.0; count]; count];
    for (i, j) in (1..count).flat_map(|span| (0..count - span).map(move |i| (i, i + span))) {
        let split = |k: usize| {
            least[i][k]
                + least[k + 1][j]
                + 2.0 * (extents[i] * extents[k + 1] * extents[j + 1]) as f64
        };
        least[i][j] = (i..j).map(split).fold(f64::INFINITY, f64::min);
    }
    least[0][count - 1]
}

#[test]
fn few_operands_get_the_best_order_and_many_a_good_one() {
    for (seed, (count, slack)) in
        [(3, 1.0), (5, 1.0), (8, 1.0), (10, 1.0), (14, 1.0), (40, 1.2)].into_iter().enumerate()
    {
        let rng = &mut fastrand::Rng::with_seed(seed as u64);
        let extents: Vec<usize> = (0..=count).map(|_| rng.usize(100..4000)).collect();
        let letter = |index: usize| char::from_u32(0x4e00 + index as u32).unwrap();
        let terms: Vec<_> = (0..count).map(|i| format!("{}{}", letter(i), letter(i + 1))).collect();
        let operands: Vec<_> = extents.windows(2).map(file).collect();
        let flops = || plan(&terms.join(","), &operands, 1 << 40).totals.flops;
        assert!(flops() <= slack * chain_optimum(&extents), "{count} operands");
        assert_eq!(flops(), flops());
    }
}

#[test]
fn a_network_that_outgrows_the_budget_is_sliced_cheaply() {
    const SIDE: usize = 6;
    let bond = |row: usize, column: usize, down: usize| {
        char::from_u32((0x4e00 + 2 * (row * SIDE + column) + down) as u32).unwrap()
    };
    let site = |at: usize| {
        let row = at / SIDE;
        let column = at % SIDE;
        let bonds = [
            (column + 1 < SIDE).then(|| bond(row, column, 0)),
            (column > 0).then(|| bond(row, column - 1, 0)),
            (row + 1 < SIDE).then(|| bond(row, column, 1)),
            (row > 0).then(|| bond(row - 1, column, 1)),
        ];
        bonds.into_iter().flatten().collect::<String>()
    };
    let terms: Vec<String> = (0..SIDE * SIDE).map(site).collect();
    let operands: Vec<_> = terms.iter().map(|term| file(&vec![12; term.chars().count()])).collect();
    let roomy = plan(&terms.join(","), &operands, 1 << 40);
    let tight = plan(&terms.join(","), &operands, 8 * MIB);
    assert!(roomy.peak_bytes > 32 * MIB);
    assert!(tight.totals.flops < 3.0 * roomy.totals.flops);
}
