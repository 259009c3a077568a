//! Terms: the graph after lowering, with a label on every axis.

use einstream_tensor::{ArrayInfo, DType, Dims, IndexMap, Operation, Reduction};

use crate::plan::ArrayId;

/// The number of an index. Indices of extent 1 have none.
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
    /// What reading the outermost view is like.
    pub info: ArrayInfo,
}

/// An operation on other terms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// The work.
    pub operation: Operation,
    /// The positions of the terms that its programs read.
    pub inputs: Dims<usize>,
    /// The labels that it reduces.
    pub reduced: Dims<Label>,
}

impl Step {
    /// How partial results are joined.
    pub fn reduction(&self) -> Reduction {
        match self.operation {
            Operation::Sweep { reduction, .. } => reduction,
            Operation::Product { .. } => Reduction::Sum,
        }
    }
}

/// How a term gets its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

    /// The chance that what a step adds up is not known to be zero, given that of each term.
    pub(crate) fn stored_share(&self, mut of_term: impl FnMut(usize) -> f64) -> f64 {
        let mut of_input = |input: usize| of_term(self.inputs()[input]);
        match self.as_step().map(|step| &step.operation) {
            Some(Operation::Product { left, right, .. }) => {
                match left.stored_share(&mut of_input) {
                    0.0 => 0.0,
                    share => share * right.stored_share(of_input),
                }
            }
            Some(Operation::Sweep { program, reduction: Reduction::Sum }) => {
                program.stored_share(of_input)
            }
            _ => 1.0,
        }
    }

    /// Whether all that a step adds up is zero, given which of the terms are.
    pub fn adds_zero(&self, mut is_zero: impl FnMut(usize) -> bool) -> bool {
        self.stored_share(|term| f64::from(!is_zero(term))) == 0.0
    }

    /// The same for a step that may also look for a minimum or a maximum.
    pub(crate) fn takes_zero(&self, mut is_zero: impl FnMut(usize) -> bool) -> bool {
        match self.as_step() {
            Some(Step { operation: Operation::Sweep { program, .. }, inputs, .. }) => {
                program.stored_share(|input| f64::from(!is_zero(inputs[input]))) == 0.0
            }
            _ => self.adds_zero(is_zero),
        }
    }

    /// Whether a step has work to do on its complete sums.
    pub fn finishes(&self) -> bool {
        matches!(
            self.as_step(),
            Some(Step { operation: Operation::Product { finish: Some(_), .. }, .. })
        )
    }

    /// Whether a step's result is zero if its sums are, given which of the terms are.
    pub(crate) fn keeps_zero(&self, mut is_zero: impl FnMut(usize) -> bool) -> bool {
        match self.as_step() {
            Some(Step {
                operation: Operation::Product { finish: Some(finish), .. },
                inputs,
                ..
            }) => {
                finish.stored_share(|input| {
                    f64::from(inputs.get(input).is_some_and(|&term| !is_zero(term)))
                }) == 0.0
            }
            _ => true,
        }
    }

    /// The labels that it reduces.
    pub fn reduced(&self) -> &[Label] {
        self.as_step().map_or(&[], |step| &step.reduced)
    }

    /// Flops at each point of a step's loops: 2 for a real multiply-add.
    pub fn flops_per_point(&self) -> f64 {
        use einstream_tensor::{Binary, Op, Program};
        let count = |program: &Program| -> f64 {
            let cost = |instruction: &einstream_tensor::Instruction| match (
                instruction.op,
                instruction.dtype.is_complex(),
            ) {
                (Op::Binary(Binary::Multiply, ..), true) => 6.0,
                (Op::Binary(..) | Op::Unary(..), complex) => 1.0 + f64::from(complex),
                _ => 0.0,
            };
            program.instructions.iter().map(cost).sum()
        };
        let join = if self.dtype.is_complex() { 2.0 } else { 1.0 };
        match self.as_step() {
            None => 0.0,
            Some(Step { operation: Operation::Product { .. }, .. }) => 2.0 * join * join,
            Some(Step { operation: Operation::Sweep { program, .. }, reduced, .. }) => {
                count(program) + if reduced.is_empty() { 0.0 } else { join }
            }
        }
    }
}

/// A term that is computed whole into an array.
#[derive(Clone, Debug)]
pub struct Root {
    pub term: usize,
    /// The label on each axis of the array.
    pub axes: Dims<Option<Label>>,
}

/// All the terms of a graph, each after its inputs.
#[derive(Clone, Debug, Default)]
pub struct Forest {
    pub terms: Vec<Term>,
    /// By label.
    pub extents: Vec<usize>,
    /// By label: the letter that the user gave it.
    pub letters: Vec<Option<char>>,
    /// The temporaries that must be whole before they are read, by number; then the result.
    pub roots: Vec<Root>,
}

impl Forest {
    /// The number of points that `labels` span.
    pub fn len_of<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> f64 {
        labels.into_iter().map(|&label| self.extents[label] as f64).product()
    }
}
