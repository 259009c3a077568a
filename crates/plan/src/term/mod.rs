//! Terms: the graph after lowering, with a label on every axis.
//!
//! Terms live in a list, a forest's or a stage's, and name their inputs by position in it.

mod zeros;

use einstream_tensor::{
    ArrayInfo, Binary, DType, Dims, IndexMap, Op, Operation, Program, Reduction, Summary,
};

use crate::plan::{ArrayId, Placement};

/// The number of an index. An axis of extent 1 has no label, since no loop runs over it.
pub type Label = usize;

/// An array that is read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    /// The array.
    pub array: ArrayId,
    /// Views of it, the innermost first.
    pub views: Vec<IndexMap>,
    /// The label on each axis of the outermost view. Two axes with one label give a diagonal.
    pub axes: Dims<Option<Label>>,
    /// The shape, order and chunks of the outermost view, which decide what a box of it costs.
    pub info: ArrayInfo,
    /// The array itself, if one of the views is triangular. It is then what a box costs that counts.
    pub packed: Option<ArrayInfo>,
}

impl Load {
    /// The load of `array`, which is like `stored`, through `views`.
    pub(crate) fn new(
        array: ArrayId,
        stored: &ArrayInfo,
        views: Vec<IndexMap>,
        axes: Dims<Option<Label>>,
    ) -> Self {
        let packed = views.iter().any(IndexMap::is_triangular).then(|| stored.clone());
        Self { array, info: viewed(stored, &views), views, axes, packed }
    }
}

/// What an array like `stored` is like through `views`.
pub fn viewed(stored: &ArrayInfo, views: &[IndexMap]) -> ArrayInfo {
    views.iter().fold(stored.clone(), |info, view| view.describe(&info))
}

/// An operation on other terms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// The work.
    pub operation: Operation,
    /// The positions of the terms that it reads. A program's input `n` is the term `inputs[n]`.
    pub inputs: Dims<usize>,
    /// The labels that it reduces.
    pub reduced: Dims<Label>,
}

impl Step {
    /// The step that evaluates `program` at each point, and reduces nothing.
    pub(crate) fn element_wise(program: Program, inputs: Dims<usize>) -> Self {
        let operation = Operation::Sweep { program, reduction: Reduction::Sum };
        Self { operation, inputs, reduced: Dims::new() }
    }

    /// How partial results are joined, if they can be.
    pub fn reduction(&self) -> Option<Reduction> {
        match self.operation {
            Operation::Sweep { reduction, .. } => Some(reduction),
            Operation::Product { .. }
            | Operation::Summary { summary: Summary::GroupSums { .. }, .. } => Some(Reduction::Sum),
            Operation::Summary { .. } => None,
        }
    }
}

/// How a term gets its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "the cost model reads steps in its innermost loop")]
pub enum TermKind {
    /// From an array.
    Load(Box<Load>),
    /// From other terms.
    Step(Step),
}

/// A tensor with labelled axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    /// How it gets its value.
    pub kind: TermKind,
    /// The type of its elements.
    pub dtype: DType,
    /// Its distinct labels, from slowest to fastest in memory.
    pub labels: Dims<Label>,
}

impl Term {
    /// The term that reads `load`.
    pub(crate) fn load(load: Load) -> Self {
        let mut labels = Dims::new();
        // A diagonal's label is on several axes, and takes the place of the fastest.
        for label in load.info.order.iter().filter_map(|&axis| load.axes[axis]) {
            labels.retain(|known| *known != label);
            labels.push(label);
        }
        Self { dtype: load.info.dtype, labels, kind: TermKind::Load(Box::new(load)) }
    }

    /// The term as a step, if it is one.
    pub fn as_step(&self) -> Option<&Step> {
        if let TermKind::Step(step) = &self.kind { Some(step) } else { None }
    }

    /// The term as a load, if it is one.
    pub fn as_load(&self) -> Option<&Load> {
        if let TermKind::Load(load) = &self.kind { Some(load) } else { None }
    }

    /// The terms that it reads.
    pub fn inputs(&self) -> &[usize] {
        self.as_step().map_or(&[], |step| &step.inputs)
    }

    /// Whether it is a product with element-wise work to do on its complete sums.
    pub fn finishes(&self) -> bool {
        matches!(self.operation(), Some(Operation::Product { finish: Some(_), .. }))
    }

    /// The last input of a product whose `finish` only adds that to the sums, and whose factors do not
    /// read it. The sums might as well start from it.
    pub(crate) fn addend(&self) -> Option<usize> {
        let Operation::Product { left, right, finish, .. } = self.operation()? else { return None };
        let last = self.inputs().len() - 1;
        let ops = finish.as_ref()?.instructions.iter().map(|instruction| instruction.op);
        let only_adds =
            ops.eq([Op::Input(last + 1), Op::Input(last), Op::Binary(Binary::Add, 0, 1)]);
        let is_factor = left.inputs().chain(right.inputs()).any(|input| input == last);
        (only_adds && !is_factor).then(|| self.inputs()[last])
    }

    /// Whether its sums do start from that input, under the `placements` of its stage's terms.
    pub fn starts_from_addend(&self, placements: &[Placement]) -> bool {
        self.inputs().last().is_some_and(|&input| placements[input].owner.is_some())
    }

    /// The summary that it is, if it is one.
    pub fn summary(&self) -> Option<Summary> {
        let Operation::Summary { summary, .. } = self.operation()? else { return None };
        Some(*summary)
    }

    /// The label of a summary's slots, if it has several. That label has no tiles.
    pub(crate) fn slot_label(&self) -> Option<Label> {
        (self.summary()?.slots() > 1).then(|| self.labels[0])
    }

    /// Whether it reduces, and its parts can be computed apart and joined afterwards.
    pub(crate) fn has_joinable_parts(&self) -> bool {
        self.as_step().is_some_and(|step| !step.reduced.is_empty() && step.reduction().is_some())
            && !self.finishes()
    }

    /// The work, if it is a step.
    pub(crate) fn operation(&self) -> Option<&Operation> {
        self.as_step().map(|step| &step.operation)
    }

    /// Whether it is a load of an array some of whose chunks are known to be zero.
    pub(crate) fn is_sparse_load(&self) -> bool {
        self.as_load().is_some_and(|load| load.info.is_sparse())
    }

    /// The labels of a step's loop nest: those of its result, and then those that it reduces.
    pub fn nest_labels(&self) -> impl Iterator<Item = &Label> {
        self.labels.iter().chain(self.reduced())
    }

    /// The labels that it reduces.
    pub fn reduced(&self) -> &[Label] {
        self.as_step().map_or(&[], |step| &step.reduced)
    }

    /// Flops at each point of a step's loops: 2 for a real multiply-add.
    pub fn flops_per_point(&self) -> f64 {
        let Some(step) = self.as_step() else { return 0.0 };
        let is_complex = self.dtype.is_complex();
        let addition_flops = if is_complex { 2.0 } else { 1.0 };
        let multiply_add_flops = if is_complex { 8.0 } else { 2.0 };
        match &step.operation {
            // A product's programs run on its factors and its result, not at each point.
            Operation::Product { .. } => multiply_add_flops,
            Operation::Sweep { program, .. } => {
                let reducing_flops = if step.reduced.is_empty() { 0.0 } else { addition_flops };
                program.flops() + reducing_flops
            }
            // Each value is taken once, and not once for each slot.
            Operation::Summary { program, summary, .. } => {
                (program.flops() + addition_flops) / summary.slots() as f64
            }
        }
    }
}

/// The number of points that `labels` span, given the extent of each label. It is a float because a
/// network's intermediate may have more points than a `usize` can count.
pub fn points<'a>(labels: impl IntoIterator<Item = &'a Label>, extents: &[usize]) -> f64 {
    labels.into_iter().map(|&label| extents[label] as f64).product()
}
