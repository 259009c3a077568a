//! The job that the docs work through, for the tests that check their numbers.

use einstream_tensor::{ArrayInfo, DType, Layout, Medium};

use crate::tiling::{Estimate, Model, Tiling, Tree};
use crate::{Expression, Graph, Machine, Node, NodeId, Request, Restrictions, Rungs, Stage};

/// The tiles of `i`, `j` and `k` in the docs of `tiling`.
pub const TILES: [usize; 3] = [500, 250, 1000];

/// A stage with tiles of the test's choice, and what the cost model says of it.
pub struct Example {
    pub stage: Stage,
    pub estimate: Estimate,
}

/// A row-major file of `f64`.
pub fn file(shape: &[usize]) -> ArrayInfo {
    ArrayInfo::strided(Layout::row_major(DType::F64, shape), Medium::Plain)
}

/// Adds `ik,jk->ij` of the nodes `a` and `b` to `graph`, and asks for it in a file, in ample memory.
pub fn request_product(mut graph: Graph, a: NodeId, b: NodeId) -> Request {
    let expression = Expression::parse("ik,jk->ij").unwrap();
    let operands = [a, b].map(|id| graph.node(id));
    let node = Node::contract(&expression, &operands, None, None, &|_| String::new()).unwrap();
    let output = file(&node.shape);
    graph.add(node, [a, b][..].into());
    Request {
        graph,
        output,
        budget_bytes: 1 << 30,
        reserved_bytes: 0,
        machine: Machine::typical(2),
        rungs: Rungs::default(),
        side_outputs: Vec::new(),
        restrictions: Restrictions::default(),
    }
}

/// `ik,jk->ij` on files of 1000 × 1000, with these tiles of `i`, `j` and `k`.
pub fn product(tiles: [usize; 3]) -> Example {
    let mut graph = Graph::default();
    let a = graph.add_source(&file(&[1000, 1000]));
    let b = graph.add_source(&file(&[1000, 1000]));
    let request = request_product(graph, a, b);
    let planned = crate::plan(&request).unwrap().stages.remove(0);
    assert_eq!(planned.letters, ['i', 'j', 'k']);

    let tree = Tree {
        terms: planned.terms.clone(),
        extents: planned.extents.clone(),
        target: request.output.clone(),
        classes: vec![0, 1, 2],
        packed_target: None,
        target_views: Vec::new(),
        target_axes: planned.target_axes.clone(),
        riders: Vec::new(),
        is_literal: false,
    };
    let mut model = Model::new(&tree, &request.machine, request.budget_bytes as f64);
    let estimate = model.estimate(&Tiling::plain(tiles.into(), request.machine.threads));
    let stage = Stage { tiles: tiles.into(), placements: model.placements().into(), ..planned };
    Example { stage, estimate }
}
