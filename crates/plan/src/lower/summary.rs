//! Lowers a summary: one step, which takes in the element-wise work below it as a sweep does.

use einstream_tensor::{DType, Dims, Numbering, Operation, Stride, Summary};

use super::value::Value;
use super::walk::labels_of;
use super::{Axis, Lowered, Lowering, MustStore};
use crate::graph::NodeId;
use crate::term::{Label, Step};

impl Lowering<'_> {
    pub(super) fn summarise(
        &mut self,
        id: NodeId,
        summary: Summary,
        reduced: &[usize],
        axes: &[Axis],
    ) -> Lowered<Value> {
        self.visit(id, 1)?;
        let (own, kept_axes) = axes.split_first().expect("a summary has an axis of its own");
        let kept = labels_of(kept_axes);
        // All its slots are computed together, so a part of them must be taken from a temporary.
        let is_whole = own.picks.is_none() && own.indices == Stride::whole(summary.slots());
        if !is_whole || own.label.is_some_and(|label| kept.contains(&label)) {
            return Err(MustStore(id));
        }
        let arguments = self.graph.arguments(id);
        let argument = self.graph.node(arguments[0]);
        let mut argument_axes = Dims::from(kept_axes);
        for &axis in reduced {
            argument_axes.insert(axis, self.new_axis(argument.shape[axis], None));
        }
        let reduced_axes: Dims<Axis> = reduced.iter().map(|&axis| argument_axes[axis]).collect();

        let value = self.node(arguments[0], &argument_axes)?;
        let value = self.argument_in(value, arguments[0], self.rungs.arithmetic(argument.dtype));
        let Value { program, mut inputs, labels } = value;
        if let Some(&groups) = arguments.get(1) {
            let groups = self.node(groups, &reduced_axes)?.converted(DType::I64);
            inputs.push(self.settled(groups).inputs[0]);
        }
        let kept_as_stored = labels.into_iter().filter(|label| kept.contains(label));
        let labels: Dims<Label> = own.label.into_iter().chain(kept_as_stored).collect();
        let reduced = labels_of(&reduced_axes);
        let extents: Dims<usize> =
            reduced.iter().map(|&label| self.forest.extents[label]).collect();
        let dtype =
            summary.result_type(program.dtype()).expect("the node has checked its argument");
        let operation =
            Operation::Summary { program, summary, numbering: Numbering::row_major(&extents) };
        let term = self.add_step(Step { operation, inputs, reduced }, labels, dtype);
        Ok(self.value_of(term))
    }
}
