//! From a plan's stages to steps on whole arrays. The order and the fusion stay, and the tiles go.

use einstream_plan::{ArrayId, Function, Graph, Label, NodeId, NodeKind, Plan, Stage, TermKind};
use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, IndexMap, Op, Operation, Program, Reduction, Result, Scalar,
    Summary,
};

/// A whole computation. The code calls array number `n` of it `xn`.
pub struct Script {
    /// The operands, and then each step's result. The last is the script's.
    pub arrays: Vec<Array>,
    pub steps: Vec<Step>,
}

/// A row-major array.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Dims<usize>,
}

/// A product or a sweep that makes one array.
pub struct Step {
    pub operation: Operation,
    pub inputs: Vec<Access>,
    /// The result's labels, slowest first.
    pub kept: Dims<Label>,
    /// The labels that are summed, or otherwise reduced.
    pub reduced: Dims<Label>,
    /// The same labels as `kept`, in the order of a product's roles.
    pub kept_as_planned: Dims<Label>,
    /// By label.
    pub extents: Vec<usize>,
}

/// An array as a step reads it.
#[derive(Clone)]
pub struct Access {
    /// Its number in the script.
    pub array: usize,
    /// The views of it, the innermost first.
    pub views: Vec<IndexMap>,
    /// The label on each axis of the outermost view. Two axes with one label give a diagonal.
    pub axes: Dims<Option<Label>>,
}

impl Script {
    /// The script of `plan`, which computes `graph` into an array like `output`.
    pub fn of(plan: &Plan, graph: &Graph, output: &ArrayInfo) -> Self {
        let mut script = Self { arrays: Vec::new(), steps: Vec::new() };
        // Where the script has each array that the plan reads.
        let mut places: Vec<(ArrayId, usize)> = Vec::new();
        for operand in operand_nodes(graph) {
            let node = graph.node(operand);
            if let NodeKind::Source(number) = node.kind {
                places.push((ArrayId::Source(number), script.arrays.len()));
            }
            script.arrays.push(Array { dtype: node.dtype, shape: node.shape.clone() });
        }
        for stage in &plan.stages {
            script.add_stage(stage, &places);
            places.push((stage.target, script.result()));
        }
        // An empty result has no stages.
        if script.steps.is_empty() {
            script.add_zeros(output);
        }
        script
    }

    /// An error that names the first operation which no target has.
    pub fn check_exportable(&self) -> Result<()> {
        match self.steps.iter().find_map(Step::unexportable) {
            Some(name) => Err(Error::request(format!(
                "{name} cannot be exported; compute it first, and export what follows"
            ))),
            None => Ok(()),
        }
    }

    pub fn operands(&self) -> &[Array] {
        &self.arrays[..self.arrays.len() - self.steps.len()]
    }

    /// The number of the last array.
    pub fn result(&self) -> usize {
        self.arrays.len() - 1
    }

    /// Each step with the number of its result.
    pub fn numbered_steps(&self) -> impl Iterator<Item = (usize, &Step)> {
        (self.operands().len()..).zip(&self.steps)
    }

    fn add_stage(&mut self, stage: &Stage, places: &[(ArrayId, usize)]) {
        // By term: how a later step reads it.
        let mut accesses: Vec<Access> = Vec::new();
        for (at, term) in stage.terms.iter().enumerate() {
            let access = match &term.kind {
                TermKind::Load(load) => {
                    let place = places.iter().find(|(id, _)| *id == load.array);
                    let &(_, array) = place.expect("only operands and temporaries are read");
                    Access { array, views: load.views.clone(), axes: load.axes.clone() }
                }
                TermKind::Step(step) => {
                    let axes: Dims<Option<Label>> = if at + 1 == stage.terms.len() {
                        stage.target_axes.clone()
                    } else {
                        term.labels.iter().copied().map(Some).collect()
                    };
                    let extent =
                        |axis: &Option<Label>| axis.map_or(1, |label| stage.extents[label]);
                    let shape = axes.iter().map(extent).collect();
                    self.arrays.push(Array { dtype: term.dtype, shape });
                    self.steps.push(Step {
                        operation: step.operation.clone(),
                        inputs: step.inputs.iter().map(|&input| accesses[input].clone()).collect(),
                        kept: axes.iter().flatten().copied().collect(),
                        reduced: step.reduced.clone(),
                        kept_as_planned: term.labels.clone(),
                        extents: stage.extents.clone(),
                    });
                    Access { array: self.result(), views: Vec::new(), axes }
                }
            };
            accesses.push(access);
        }
    }

    /// Adds a step that fills an array like `output` with zeros.
    fn add_zeros(&mut self, output: &ArrayInfo) {
        let mut program = Program::default();
        program.push(Op::Constant(Scalar::Int(0)), output.dtype.arithmetic());
        let kept: Dims<Label> = (0..output.shape.len()).collect();
        self.arrays.push(Array { dtype: output.dtype, shape: output.shape.clone() });
        self.steps.push(Step {
            operation: Operation::Sweep { program, reduction: Reduction::Sum },
            inputs: Vec::new(),
            kept_as_planned: kept.clone(),
            kept,
            reduced: Dims::new(),
            extents: output.shape.to_vec(),
        });
    }
}

impl Step {
    /// The name of something in it that no target has.
    fn unexportable(&self) -> Option<&'static str> {
        let programs = match &self.operation {
            // These three are one operation by now.
            Operation::Summary { summary: Summary::Top { .. }, .. } => {
                return Some("argmax, argmin or topk");
            }
            Operation::Summary { summary, .. } => return Some(summary.name()),
            Operation::Sweep { reduction: Reduction::Product, .. } => return Some("prod"),
            Operation::Sweep { program, .. } => vec![program],
            Operation::Product { left, right, finish, .. } => {
                [left, right].into_iter().chain(finish).collect()
            }
        };
        let instructions = programs.into_iter().flat_map(|program| &program.instructions);
        let mut rows =
            instructions.filter_map(|instruction| Some(instruction.op.elementwise()?.row()));
        let mut views = self.inputs.iter().flat_map(|access| &access.views);
        let picks =
            views.any(|view| matches!(view, IndexMap::Take(..))).then_some("an index array");
        rows.find(|row| row.spelling.is_none()).map(|row| row.name).or(picks)
    }

    /// The extent of each of `labels`.
    pub fn shape_of(&self, labels: &[Label]) -> Dims<usize> {
        labels.iter().map(|&label| self.extents[label]).collect()
    }

    /// The number of points that `labels` run over together.
    pub fn len_of(&self, labels: &[Label]) -> usize {
        self.shape_of(labels).iter().product()
    }
}

/// The source nodes that are the code's parameters, in order. A plain einsum has one for each place in
/// its expression, also if an array is given twice. Any other graph has one for each array.
fn operand_nodes(graph: &Graph) -> Vec<NodeId> {
    let mut sources = Vec::new();
    let mut einsums = Vec::new();
    for (id, (node, _)) in graph.nodes().iter().enumerate() {
        match node.kind {
            NodeKind::Source(_) => sources.push(id),
            NodeKind::Contract(..) => einsums.push(id),
            NodeKind::Constant(_)
            | NodeKind::View(_)
            | NodeKind::Map(_)
            | NodeKind::Reduce(..)
            | NodeKind::Summarise(..) => {}
        }
    }
    let [einsum] = einsums[..] else { return sources };
    let before_conversion = |&id: &NodeId| {
        let is_conversion = graph.node(id).kind == NodeKind::Map(Function::Cast);
        if is_conversion { graph.arguments(id)[0] } else { id }
    };
    let mut operands: Vec<NodeId> = graph.arguments(einsum).iter().map(before_conversion).collect();
    if !operands.iter().all(|id| sources.contains(id)) {
        return sources;
    }
    // What is left is used outside the einsum, as the output is that `beta` adds to.
    sources.retain(|id| !operands.contains(id));
    operands.append(&mut sources);
    operands
}

/// The error for a step that packs a triangle, which no target can.
pub fn no_packing() -> Error {
    Error::request("pack_tril cannot be exported; export the tensor before it is packed")
}

/// Why the targets never meet what [`Script::check_exportable`] refuses.
pub const CHECKED: &str = "the script was checked";
