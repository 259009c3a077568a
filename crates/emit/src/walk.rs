//! From a plan's stages to steps on whole arrays. The order and the fusion stay, and the tiles go.

use einstream_plan::{ArrayId, Function, Graph, Label, NodeKind, Plan, TermKind};
use einstream_tensor::{
    ArrayInfo, DType, Dims, IndexMap, Op, Operation, Program, Reduction, Scalar,
};

/// A row-major array.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Dims<usize>,
}

/// An array as a step reads it.
#[derive(Clone)]
pub struct Access {
    pub array: usize,
    /// The innermost first.
    pub views: Vec<IndexMap>,
    /// The label on each axis of the outermost. Two axes with one label give a diagonal.
    pub axes: Dims<Option<Label>>,
}

pub struct Step {
    pub operation: Operation,
    pub inputs: Vec<Access>,
    /// The result's labels, slowest first.
    pub kept: Dims<Label>,
    pub reduced: Dims<Label>,
    /// By label.
    pub extents: Vec<usize>,
}

/// A whole computation.
pub struct Script {
    /// The operands, and then each step's result. The last is the script's.
    pub arrays: Vec<Array>,
    pub steps: Vec<Step>,
}

impl Script {
    pub fn operands(&self) -> &[Array] {
        &self.arrays[..self.arrays.len() - self.steps.len()]
    }

    /// Each step with the number of its result.
    pub fn numbered(&self) -> impl Iterator<Item = (usize, &Step)> {
        (self.operands().len()..).zip(&self.steps)
    }
}

/// The node of each operand. A plain einsum has one for each place in its expression, also if an
/// array is given twice; any other graph has one for each array.
fn operands(graph: &Graph) -> Vec<usize> {
    let nodes = graph.nodes();
    let all = |is_kind: fn(&NodeKind) -> bool| {
        (0..nodes.len()).filter(move |&at| is_kind(&nodes[at].0.kind))
    };
    let sources: Vec<usize> = all(|kind| matches!(kind, NodeKind::Source(_))).collect();
    let uncast = |&at: &usize| {
        if nodes[at].0.kind == NodeKind::Map(Function::Cast) { nodes[at].1[0] } else { at }
    };
    let mut places: Vec<usize> =
        match all(|kind| matches!(kind, NodeKind::Contract(..))).collect::<Vec<_>>()[..] {
            [einsum] => nodes[einsum].1.iter().map(uncast).collect(),
            _ => Vec::new(),
        };
    if !places.iter().all(|at| sources.contains(at)) {
        places.clear();
    }
    places.extend(sources.iter().filter(|at| !places.contains(at)).collect::<Vec<_>>());
    places
}

pub fn walk(plan: &Plan, graph: &Graph, output: &ArrayInfo) -> Script {
    let operands: Vec<_> = operands(graph).into_iter().map(|at| &graph.nodes()[at].0).collect();
    let mut arrays: Vec<Array> = operands
        .iter()
        .map(|node| Array { dtype: node.dtype, shape: node.shape.clone() })
        .collect();
    let (mut steps, mut temporaries) = (Vec::new(), vec![0; plan.temporaries.len()]);
    for stage in &plan.stages {
        let mut accesses: Vec<Access> = Vec::new();
        for (at, term) in stage.terms.iter().enumerate() {
            accesses.push(match &term.kind {
                TermKind::Load(load) => {
                    let array = match load.array {
                        ArrayId::Source(number) => {
                            operands.iter().position(|node| node.kind == NodeKind::Source(number))
                        }
                        ArrayId::Temporary(number) => Some(temporaries[number]),
                        ArrayId::Output => None,
                    };
                    Access {
                        array: array.expect("only operands and temporaries are read"),
                        views: load.views.clone(),
                        axes: load.axes.clone(),
                    }
                }
                TermKind::Step(step) => {
                    let is_last = at + 1 == stage.terms.len();
                    let axes: Dims<_> = if is_last {
                        stage.target_axes.clone()
                    } else {
                        term.labels.iter().copied().map(Some).collect()
                    };
                    let shape = axes
                        .iter()
                        .map(|axis| axis.map_or(1, |label| stage.extents[label]))
                        .collect();
                    arrays.push(Array { dtype: term.dtype, shape });
                    steps.push(Step {
                        operation: step.operation.clone(),
                        inputs: step.inputs.iter().map(|&input| accesses[input].clone()).collect(),
                        kept: axes.iter().flatten().copied().collect(),
                        reduced: step.reduced.clone(),
                        extents: stage.extents.clone(),
                    });
                    Access { array: arrays.len() - 1, views: Vec::new(), axes }
                }
            });
        }
        if let ArrayId::Temporary(number) = stage.target {
            temporaries[number] = arrays.len() - 1;
        }
    }
    // An empty result has no stages.
    if steps.is_empty() {
        let mut program = Program::default();
        program.push(Op::Constant(Scalar::Int(0)), output.dtype.arithmetic());
        arrays.push(Array { dtype: output.dtype, shape: output.shape.clone() });
        let (operation, kept) = (
            Operation::Sweep { program, reduction: Reduction::Sum },
            (0..output.shape.len()).collect(),
        );
        steps.push(Step {
            operation,
            inputs: Vec::new(),
            kept,
            reduced: Dims::new(),
            extents: output.shape.to_vec(),
        });
    }
    Script { arrays, steps }
}
