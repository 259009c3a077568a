//! Enclosures of whole jobs, against an evaluator that rounds every node as the kernels may.

use einstream_tensor::{Reduction, Ternary};
use fastrand::Rng;

use super::super::naive::{Array, Bench, evaluate, evaluate_all, evaluate_graph, rounded};
use super::super::{Reference, Rewritten};
use super::*;

const ROUNDINGS: Roundings = Roundings { likely: 8.0, worst: 16.0 };

/// Of either sign or of one, and of a size at which `f32` is comfortable, overflows, or underflows.
fn random_array(rng: &mut Rng, shape: &[usize]) -> Array {
    let scale = [1.0, 1.0, 1.0, 30.0, 1e-22, 1e22][rng.usize(..6)];
    let centre = [0.0, 0.0, 1.0, 1000.0][rng.usize(..4)];
    Array::from_fn(shape, |_| f64::from((scale * (centre + 2.0 * rng.f64() - 1.0)) as f32).into())
}

/// A job of a few operations in `f32`, on matrices of 4 by 4 and what is reduced from them.
fn random_job(rng: &mut Rng) -> (Graph, Vec<Array>) {
    let mut bench = Bench::default();
    let mut nodes: Vec<NodeId> =
        (0..2).map(|_| bench.array(random_array(rng, &[4, 4]), DType::F32)).collect();
    let operations: Vec<_> =
        Elementwise::all().filter(|each| each.row().types.takes(DType::F32)).collect();
    let arithmetic = [Binary::Add, Binary::Subtract, Binary::Multiply, Binary::Divide];
    for _ in 0..rng.usize(1..6) {
        let a = nodes[nodes.len() - 1];
        let [b, c] = [(); 2].map(|()| nodes[rng.usize(..nodes.len())]);
        let rank = |id: NodeId| bench.builder.node(id).shape.len();
        let operation = match rng.u8(..8) {
            0 if rank(a) == 2 && rank(b) == 2 => {
                nodes.push(bench.einsum("ik,kj->ij", &[a, b]));
                continue;
            }
            1 if rank(a) > 0 => {
                let reduction = [Reduction::Sum, Reduction::Sum, Reduction::Max][rng.usize(..3)];
                nodes.push(bench.builder.reduce(reduction, a, &[0]).unwrap());
                continue;
            }
            2 => {
                let number = [0.1, 2.0, 0.5, -1.0][rng.usize(..4)];
                nodes.push(
                    bench.builder.with_number(arithmetic[rng.usize(..4)], a, number).unwrap(),
                );
                continue;
            }
            3 | 4 => Elementwise::Binary(arithmetic[rng.usize(..4)]),
            _ => operations[rng.usize(..operations.len())],
        };
        let builder = &mut bench.builder;
        let node = match operation {
            Elementwise::Unary(function) => builder.unary(function, a),
            Elementwise::Binary(function) => builder.binary(function, b, a).unwrap(),
            Elementwise::Ternary(Ternary::Select) => {
                let condition = builder.binary(Binary::Less, b, c).unwrap();
                builder.select([condition, a, b]).unwrap()
            }
        };
        nodes.push(builder.astype(node, DType::F32));
    }
    bench.finish(nodes[nodes.len() - 1])
}

/// The value that a kernel would hold of `node`: a real one, in its type.
fn held(node: &Node, value: Complex64) -> Complex64 {
    rounded(if value.im.abs() > 1e-9 * value.norm() { f64::NAN.into() } else { value }, node.dtype)
}

#[test]
fn the_bound_covers_the_error_whatever_was_measured() {
    let rng = &mut Rng::with_seed(0);
    let mut sharp_cases = 0;
    for _ in 0..20_000 {
        let (job, sources) = random_job(rng);
        let Some(rewritten) = in_own_types(&job, false) else { continue };
        let sources = rewritten.pick(&sources);
        let graph = &rewritten.graph;
        let exact = Reference::of(graph).exact();
        let exact = evaluate_all(&exact.graph, &exact.pick(&sources), held).pop().unwrap();
        let computed = evaluate_all(graph, &sources, held);
        let result = &computed[graph.result_id()];
        if !(exact.norm().is_finite() && result.norm().is_finite()) {
            continue;
        }

        let enclosing = Enclosing { graph, rungs: Rungs::default(), has_probes: false };
        let mut evidence =
            Evidence { result_norm: result.norm(), ..enclosing.no_evidence(ROUNDINGS) };
        for (id, array) in computed.iter().enumerate() {
            let sizes = || array.values.iter().map(|value| value.norm());
            if sizes().any(f64::is_nan) {
                continue;
            }
            if rng.bool() {
                evidence.note(Witness::Peak(id), sizes().fold(0.0, f64::max));
            }
            if rng.bool() {
                evidence.note(Witness::Least(id), sizes().fold(f64::INFINITY, f64::min));
            }
        }
        let bound = enclosing.error(&evidence);
        let error = Array::from_fn(&exact.shape, |at| result.at(at) - exact.at(at)).norm();
        assert!(error <= bound, "{error} > {bound}: {graph:?} of {sources:?}");
        sharp_cases += usize::from(bound < 1e-4 * exact.norm());
    }
    assert!(sharp_cases > 6000, "only {sharp_cases} bounds were of use");
}

#[test]
fn a_job_in_its_own_types_has_the_same_exact_value() {
    let exact_value = |graph: &Graph, sources: &[Array]| {
        let exact = Reference::of(graph).exact();
        evaluate_all(&exact.graph, &exact.pick(sources), held).pop().unwrap()
    };
    let rng = &mut Rng::with_seed(1);
    let mut cases_as_good_as_f64 = 0;
    for _ in 0..20_000 {
        let (job, sources) = random_job(rng);
        let Some(rewritten) = in_own_types(&job, false) else { continue };
        let exact = exact_value(&job, &sources);
        if !exact.norm().is_finite() {
            continue;
        }
        let sources = rewritten.pick(&sources);
        let graph = &rewritten.graph;
        assert_eq!(exact_value(graph, &sources).values, exact.values, "{job:?}");
        if rounds_only_its_result(graph) {
            let computed = evaluate_all(graph, &sources, held).pop().unwrap();
            let stored: Vec<_> = exact.values.iter().map(|&x| rounded(x, DType::F32)).collect();
            assert_eq!(computed.values, stored, "{job:?}");
            cases_as_good_as_f64 += 1;
        }
    }
    assert!(cases_as_good_as_f64 > 100, "only {cases_as_good_as_f64} cases");
}

/// `tanh(a @ b)` in `f32`, with sides that are long enough to probe.
fn tanh_of_product() -> (Graph, Vec<Array>) {
    let mut bench = Bench::default();
    let [a, b] = [[97, 96], [96, 96]].map(|shape| bench.random(&shape, DType::F32));
    let product = bench.einsum("ik,kj->ij", &[a, b]);
    let result = bench.builder.unary(Unary::Tanh, product);
    bench.finish(result)
}

#[test]
fn a_probe_shows_the_error_of_its_product_alone() {
    let (graph, mut sources) = tanh_of_product();
    let enclosing = Enclosing { graph: &graph, rungs: Rungs::default(), has_probes: true };
    let vectors = Array::from_fn(&[96, 2], |at| [3.0, 4.0][at[1]].into());
    let joint = enclosing.with_witnesses(&[], &[&vectors.info(DType::F64)]).unwrap();
    sources.push(vectors);

    // Every element of the product is off by a half, so each row of the residual is 48 times (3, 4).
    let off = |node: &Node, value: Complex64| {
        let is_product = matches!(node.kind, NodeKind::Contract(..)) && node.dtype == DType::F32;
        if is_product { value + 0.5 } else { value }
    };
    let values = evaluate_all(&joint, &sources, off);
    let &[total, greatest] = joint.side_results() else { panic!("{joint:?}") };
    values[total].assert_near(&Array::real(&[], &[97.0 * 240.0 * 240.0]));
    values[greatest].assert_near(&Array::real(&[], &[240.0 * 240.0]));
}

#[test]
fn sums_move_to_double_precision_and_the_value_stays() {
    let mut bench = Bench::default();
    let [a, b] = [[5, 6], [6, 4]].map(|shape| bench.random(&shape, DType::F32));
    let product = bench.einsum("ik,kj->ij", &[a, b]);
    let exponentials = bench.builder.unary(Unary::Exp, product);
    let sums = bench.builder.reduce(Reduction::Sum, exponentials, &[0]).unwrap();
    let (graph, sources) = bench.finish(sums);
    let expected = evaluate_graph(&graph, &sources);

    // The product is too small to probe, but not to be allowed its worst case.
    for (has_probes, product_type) in [(false, DType::F32), (true, DType::F64)] {
        let rewritten: Rewritten = in_own_types(&graph, has_probes).unwrap();
        let type_of = |is_it: fn(&NodeKind) -> bool| {
            rewritten.graph.nodes().iter().find(|(node, _)| is_it(&node.kind)).unwrap().0.dtype
        };
        assert_eq!(type_of(|kind| matches!(kind, NodeKind::Contract(..))), product_type);
        assert_eq!(type_of(|kind| matches!(kind, NodeKind::Reduce(..))), DType::F64);
        assert_eq!(rewritten.graph.result().dtype, DType::F32);
        let found = evaluate(&rewritten, &sources);
        assert!((found.norm() / expected.norm() - 1.0).abs() < 1e-6);
    }
}

#[test]
fn a_job_gets_the_witnesses_that_it_needs() {
    let choice = |graph: &Graph, rtol: f64| {
        let outlook =
            Outlook { allowed: &|norm| rtol * norm, product_error: 1e-5, roundings: ROUNDINGS };
        Enclosing { graph, rungs: Rungs::default(), has_probes: true }.choose_witnesses(outlook)
    };
    let (graph, _) = tanh_of_product();
    assert_eq!(choice(&graph, 1e-3), Some((Vec::new(), true)));
    assert_eq!(choice(&graph, 1e-5), None);

    // Each of these exponentials has a small relative error, whatever its size, unless their sum underflows.
    let mut bench = Bench::default();
    let x = bench.random(&[50, 60], DType::F32);
    let exponentials = bench.builder.unary(Unary::Exp, x);
    let sums = bench.builder.reduce(Reduction::Sum, exponentials, &[0]).unwrap();
    let shares = bench.builder.binary(Binary::Divide, exponentials, sums).unwrap();
    let graph = in_own_types(&bench.finish(shares).0, true).unwrap().graph;
    let (witnesses, needs_norms) = choice(&graph, 1e-4).unwrap();
    let divisor = graph.arguments(graph.result_id())[1];
    assert!(witnesses.contains(&Witness::Least(divisor)) && !needs_norms, "{witnesses:?}");
}
