//! An einsum as a tree of pairs.

use std::collections::HashMap;

use einstream_tensor::{Binary, DType, Dims, Medium, Operation, Precision, Program, Reduction};

use super::value::{MIN_FUSED_BLOCK, Value};
use super::{Axis, Lowered, Lowering};
use crate::graph::{NodeId, NodeKind};
use crate::order::Network;
use crate::term::{Label, Step};

impl Lowering<'_> {
    /// Lowers an einsum, and sums also those of its axes whose labels are not in `kept`.
    pub(super) fn contract(
        &mut self,
        id: NodeId,
        axes: &[Axis],
        kept: Dims<Label>,
    ) -> Lowered<Value> {
        let node = &self.graph.nodes[id].0;
        let dtype = self.rungs.arithmetic(node.dtype);
        let mut operands = Vec::new();
        if !self.gather(id, axes, dtype, &mut operands)? {
            return Ok(Value::zeros(kept, dtype));
        }
        // How many operands have each label. The output counts as one.
        let mut holders: HashMap<Label, usize> = HashMap::new();
        for &label in operands.iter().flat_map(|value| &value.labels).chain(&kept) {
            *holders.entry(label).or_default() += 1;
        }
        let mut values: Vec<Option<Value>> = Vec::with_capacity(2 * operands.len());
        for value in operands {
            let shared: Dims<Label> =
                value.labels.iter().copied().filter(|label| holders[label] > 1).collect();
            values.push(Some(self.reduced(value, Reduction::Sum, &shared)));
        }
        let path = match &node.kind {
            NodeKind::Contract(_, Some(path)) => path.clone(),
            _ => {
                let inputs = values.iter().flatten().map(|value| value.labels.clone()).collect();
                let network = Network { inputs, output: &kept, extents: &self.forest.extents };
                self.orders.find(&network)
            }
        };
        for (a, b) in path {
            let (Some(a), Some(b)) = (values[a].take(), values[b].take()) else {
                unreachable!("a path uses each operand once");
            };
            for &label in a.labels.iter().filter(|label| b.labels.contains(label)) {
                holders.entry(label).and_modify(|count| *count -= 1);
            }
            values.push(Some(self.pair(a, b, |label| holders[&label] > 1)));
        }
        Ok(values.pop().flatten().expect("a path ends with one value"))
    }

    /// Adds the einsum's operands, and those of einsums among them, so that all are ordered
    /// together. Returns false if a sum is empty.
    fn gather(
        &mut self,
        id: NodeId,
        axes: &[Axis],
        dtype: DType,
        operands: &mut Vec<Value>,
    ) -> Lowered<bool> {
        self.visit(id, 1)?;
        let (node, arguments) = &self.graph.nodes[id];
        let NodeKind::Contract(subscripts, path) = &node.kind else {
            unreachable!("not an einsum")
        };
        if subscripts.extents.contains(&0) {
            return Ok(false);
        }
        let indices: Vec<Axis> = (subscripts.extents.iter().zip(&subscripts.letters).enumerate())
            .map(|(index, (&extent, &letter))| {
                let Some(at) = subscripts.output.iter().position(|&i| i == index) else {
                    return self.new_axis(extent, letter);
                };
                if let Some(label) = axes[at].label {
                    self.forest.letters[label] = self.forest.letters[label].or(letter);
                }
                axes[at]
            })
            .collect();
        for (&argument, own) in arguments.iter().zip(&subscripts.inputs) {
            let own = own.iter().zip(&self.graph.nodes[argument].0.shape);
            let own: Dims<Axis> = own
                .map(|(&i, &extent)| if extent == 1 { Axis::FIRST } else { indices[i] })
                .collect();
            if path.is_some() || !self.is_mergeable(argument, dtype) {
                operands.push(self.node(argument, &own)?.converted(dtype));
            } else if !self.gather(argument, &own, dtype, operands)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The product of two values, summed over the labels that are no longer needed.
    fn pair(&mut self, a: Value, b: Value, is_needed: impl Fn(Label) -> bool) -> Value {
        let len_of = |labels: &[Label]| self.forest.len_of(labels);
        let (large, small) =
            if len_of(&a.labels) >= len_of(&b.labels) { (&a, &b) } else { (&b, &a) };
        let only = |value: &Value, other: &Value| -> Dims<Label> {
            value.labels.iter().copied().filter(|label| !other.labels.contains(label)).collect()
        };
        let (many, few) = (only(large, small), only(small, large));
        let shared = large.labels.iter().copied().filter(|label| small.labels.contains(label));
        let (batch, reduced): (Dims<Label>, Dims<Label>) =
            shared.partition(|&label| is_needed(label));

        // Tiny matrices whose batch is the fastest axis are better vectorised along the batch.
        let fastest = large.labels.last().copied();
        let is_batch_fastest = fastest.is_some_and(|label| batch.contains(&label));
        let is_tiny = is_batch_fastest && len_of(&reduced) * len_of(&few) <= 256.0;
        let precision = self.rungs.of_product(
            a.program.dtype(),
            [&batch, &many, &few, &reduced].map(|labels| len_of(labels)),
        );
        // A vector times codes has a kernel of its own among the products.
        let is_coded = |&term: &usize| {
            self.forest.terms[term].as_load().is_some_and(|load| {
                load.info.encoded_millibytes.is_some() && load.info.medium == Medium::Memory
            })
        };
        let has_rows = !few.is_empty()
            || (precision == Some(Precision::Int8) && large.inputs.iter().any(is_coded));
        if many.is_empty() || !has_rows || reduced.is_empty() || (is_tiny && precision.is_none()) {
            let product = self.combine(Binary::Multiply, a, b);
            return self.reduced(product, Reduction::Sum, &[batch, many, few].concat());
        }
        // The larger operand keeps its fastest axis if it can; else it is read along its rows.
        let keeps_fastest = fastest.is_some_and(|label| many.contains(&label));
        let labels =
            if keeps_fastest { [&batch[..], &few, &many] } else { [&batch[..], &many, &few] }
                .concat();

        let (dtype, batches) = (a.program.dtype(), len_of(&batch));
        let mut inputs = Dims::new();
        let [left, right] = [a, b].map(|value| {
            let is_fused = self.forest.len_of(&value.labels) / batches >= MIN_FUSED_BLOCK;
            let value = if is_fused { value } else { self.settled(value) };
            let mut program = Program::default();
            value.splice_into(&mut program, &mut inputs);
            program
        });
        let operation = Operation::Product { left, right, finish: None, precision };
        let term = self.add_step(Step { operation, inputs, reduced }, labels.into(), dtype);
        self.value_of(term)
    }
}
