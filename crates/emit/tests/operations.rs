//! Every operation that the table spells reaches every target. The Python tests run what is exported.

use einstream_plan::{Graph, Machine, Node, Request, Rungs};
use einstream_tensor::elementwise::{ArrayCall, Spelling};
use einstream_tensor::{ArrayInfo, DType, Elementwise, Layout, Medium, Result};

fn vector(dtype: DType) -> ArrayInfo {
    ArrayInfo::strided(Layout::row_major(dtype, &[5]), Medium::Memory)
}

/// The source for `operation` of vectors of type `dtype`.
fn exported(target: &str, operation: Elementwise, dtype: DType) -> Result<String> {
    let mut graph = Graph::default();
    let arguments = (0..operation.arity()).map(|_| graph.add_source(&vector(dtype))).collect();
    let node = match operation {
        Elementwise::Unary(function) => Node::unary(function, graph.node(0)),
        Elementwise::Binary(function) => {
            Node::binary(function, graph.node(0), graph.node(1)).unwrap()
        }
        Elementwise::Ternary(_) => {
            Node::select(graph.node(0), graph.node(1), graph.node(2)).unwrap()
        }
    };
    let output = vector(node.dtype);
    graph.add(node, arguments);
    let request = Request {
        side_outputs: Vec::new(),
        restrictions: einstream_plan::Restrictions::default(),
        graph,
        output,
        budget_bytes: 64 << 20,
        reserved_bytes: 0,
        machine: Machine::typical(1),
        rungs: Rungs::default(),
    };
    let plan = einstream_plan::plan(&request).unwrap();
    einstream_emit::emit(target, &plan, &request.graph, &request.output)
}

#[test]
fn array_libraries_get_the_calls_that_the_table_names() {
    for operation in Elementwise::all() {
        let Some(spelling) = operation.row().spelling else { continue };
        let [jax, torch, stablehlo] = match spelling.arrays {
            ArrayCall::Named { jax, torch, stablehlo } => [jax, torch, stablehlo],
            ArrayCall::Conjugate => ["conj", "conj_physical", "complex"],
            ArrayCall::AbsTimesItself => ["multiply"; 3],
        };
        for (target, call) in [
            ("jax", format!("jnp.{jax}(x")),
            ("torch", format!("torch.{torch}(x")),
            ("stablehlo", format!("stablehlo.{stablehlo} %x")),
        ] {
            let source = exported(target, operation, DType::C64).unwrap();
            assert!(source.contains(&call), "no {call} in {source}");
        }
    }
}

#[test]
fn kernels_get_the_expressions_that_the_table_has() {
    for operation in Elementwise::all() {
        let Some(Spelling { cuda, triton, .. }) = operation.row().spelling else { continue };
        for (target, code) in [("cuda", cuda), ("hip", cuda), ("triton", triton)] {
            // `v0` is the sum, and the operands are loaded next.
            let expression = code.applied_to(&["v1", "v2"], DType::F32);
            let source = exported(target, operation, DType::F32).unwrap();
            assert!(source.contains(&format!("= {expression}")), "no {expression} in {source}");
        }
    }
}

#[test]
fn an_operation_without_a_spelling_is_refused_by_name() {
    for name in ["log1p", "less", "floor_divide"] {
        let operation = Elementwise::named(name).unwrap();
        for target in ["jax", "stablehlo", "cuda"] {
            let refusal = exported(target, operation, DType::F32).unwrap_err().to_string();
            assert!(refusal.contains(name), "{refusal}");
        }
    }
}
