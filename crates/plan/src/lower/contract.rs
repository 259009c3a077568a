//! Lowers an einsum to a tree of steps that each multiply two values.
//!
//! `ij,jk,kl->il` becomes, say, `ij,jk->ik` and then `ik,kl->il`. Each such pair is a product if it
//! has rows, columns and depth, and otherwise a sweep. This is also where a product gets the roles
//! of its axes and its arithmetic, which everything after lowering only reads.

use std::collections::HashMap;

use einstream_tensor::{
    Arithmetic, Binary, DType, Dims, Elementwise, Operation, Precision, Presence, Program,
    Reduction, Role,
};

use super::value::{MIN_FUSED_BLOCK, Value};
use super::{Axis, Lowered, Lowering};
use crate::graph::{NodeId, NodeKind};
use crate::order::Network;
use crate::rungs::ProductSize;
use crate::term::{Label, Step};

/// A matrix with at most this many elements is tiny. If the batch is the fastest axis of such
/// matrices, a sweep that vectorises along the batch is better than a product.
const MAX_TINY_MATRIX_LEN: f64 = 256.0;

/// From this side and depth on, half of a Gram matrix's arithmetic is worth a pass that stores its factor.
const MIN_GRAM_SIDE: f64 = 256.0;

/// The labels of a pair of values by role, each in the order that its value is stored.
///
/// Here the larger value stands on the left. Swapping the two only swaps rows and columns.
#[derive(Default)]
struct PairLabels {
    batch: Dims<Label>,
    /// Those that only the larger value has.
    rows: Dims<Label>,
    /// Those that only the smaller value has.
    columns: Dims<Label>,
    depth: Dims<Label>,
}

impl PairLabels {
    /// `is_needed` says whether the result or a later pair has a label that both values have. A
    /// label that only one has is always needed, or it would have been summed before.
    fn new(large: &Value, small: &Value, is_needed: impl Fn(Label) -> bool) -> Self {
        let only_in_small = small.labels.iter().filter(|label| !large.labels.contains(label));
        let mut labels = Self::default();
        for &label in large.labels.iter().chain(only_in_small) {
            let left = large.labels.contains(&label);
            let right = small.labels.contains(&label);
            let output = left != right || is_needed(label);
            match Role::of(Presence { left, right, output }) {
                Role::Batch => labels.batch.push(label),
                Role::Row => labels.rows.push(label),
                Role::Column => labels.columns.push(label),
                Role::Depth => labels.depth.push(label),
            }
        }
        labels
    }
}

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

        // By label: how many of the values that are left have it. The output counts as one.
        let mut holders: HashMap<Label, usize> = HashMap::new();
        for &label in operands.iter().flat_map(|value| &value.labels).chain(&kept) {
            *holders.entry(label).or_default() += 1;
        }
        // The operands, then the result of each pair, numbered as a path numbers them.
        let mut values: Vec<Option<Value>> = Vec::with_capacity(2 * operands.len());
        for value in operands {
            // A label that nothing else has is summed at once.
            let shared: Dims<Label> =
                value.labels.iter().copied().filter(|label| holders[label] > 1).collect();
            values.push(Some(self.reduced(value, Reduction::Sum, &shared)));
        }

        let path = if let NodeKind::Contract(_, Some(given)) = &node.kind {
            given.clone()
        } else {
            let inputs = values.iter().flatten().map(|value| value.labels.clone()).collect();
            let network = Network { inputs, output: &kept, extents: &self.forest.extents };
            let (path, slices) = self.orders.find(&network);
            self.forest.slices.extend(slices);
            path
        };
        for &(first, second) in &path {
            let left = values[first].take().expect("a path uses each operand once");
            let right = values[second].take().expect("a path uses each operand once");
            // Two holders of a label become one.
            for &label in left.labels.iter().filter(|label| right.labels.contains(label)) {
                holders.entry(label).and_modify(|count| *count -= 1);
            }
            values.push(Some(self.pair(left, right, |label| holders[&label] > 1)));
        }
        self.forest.path = path;
        Ok(values.pop().flatten().expect("a path ends with one value"))
    }

    /// Adds the einsum's operands, and those of einsums among them, so that all are ordered
    /// together. Returns false if a sum is empty, which makes the whole einsum zero.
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

        // By index of the einsum: the consumer's axis if the output has it, and else a new one.
        let mut indices: Vec<Axis> = Vec::with_capacity(subscripts.extents.len());
        for (index, &extent) in subscripts.extents.iter().enumerate() {
            let letter = subscripts.letters[index];
            let Some(position) = subscripts.output.iter().position(|&kept| kept == index) else {
                indices.push(self.new_axis(extent, letter));
                continue;
            };
            if let Some(label) = axes[position].label {
                self.forest.letters[label] = self.forest.letters[label].or(letter);
            }
            indices.push(axes[position]);
        }

        for (&argument, argument_indices) in arguments.iter().zip(&subscripts.inputs) {
            let shape = &self.graph.nodes[argument].0.shape;
            let mut argument_axes: Dims<Axis> = Dims::new();
            for (&index, &extent) in argument_indices.iter().zip(shape) {
                // An axis of one element is broadcast.
                argument_axes.push(if extent == 1 { Axis::FIRST } else { indices[index] });
            }
            if path.is_some() || !self.is_mergeable(argument, dtype) {
                let value = self.node(argument, &argument_axes)?;
                operands.push(self.argument_in(value, argument, dtype));
            } else if !self.gather(argument, &argument_axes, dtype, operands)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The product of two values, summed over the labels that are no longer needed.
    fn pair(&mut self, left: Value, right: Value, is_needed: impl Fn(Label) -> bool) -> Value {
        let is_left_larger = self.forest.len_of(&left.labels) >= self.forest.len_of(&right.labels);
        let (large, small) = if is_left_larger { (&left, &right) } else { (&right, &left) };
        let PairLabels { batch, rows, columns, depth } = PairLabels::new(large, small, is_needed);
        let size = ProductSize {
            batches: self.forest.len_of(&batch),
            rows: self.forest.len_of(&rows),
            columns: self.forest.len_of(&columns),
            depth: self.forest.len_of(&depth),
        };
        let dtype = left.program.dtype();
        let rung = self.rungs.of_product(dtype, size);

        let fastest = large.labels.last();
        let is_batch_fastest = fastest.is_some_and(|label| batch.contains(label));
        let is_tiny = is_batch_fastest && size.depth * size.columns <= MAX_TINY_MATRIX_LEN;
        // A vector times codes has no columns, but has a kernel of its own among the products.
        let is_plain_layer =
            rung.is_none() && dtype == DType::F32 && large.program.as_input().is_some();
        let multiplies_codes =
            (rung == Some(Precision::Int8) || is_plain_layer) && self.reads_codes(large);
        let has_columns = !columns.is_empty() || multiplies_codes;
        let is_matrix_product = !rows.is_empty() && has_columns && !depth.is_empty();
        if !is_matrix_product || (is_tiny && rung.is_none()) {
            let product = self.apply(Elementwise::Binary(Binary::Multiply), vec![left, right]);
            return self.reduced(product, Reduction::Sum, &[batch, rows, columns].concat());
        }

        // The result has the larger value's fastest label as its own fastest, if that is a row.
        let labels = if fastest.is_some_and(|label| rows.contains(label)) {
            [batch, columns, rows].concat()
        } else {
            [batch, rows, columns].concat()
        };
        let is_wide = size.rows >= MIN_GRAM_SIDE && size.depth >= MIN_GRAM_SIDE;
        let is_gram = is_wide && size.rows == size.columns && self.are_alike(&left, &right);
        let takes_bytes =
            self.is_bytes(&left.program, &left.inputs) && (dtype.is_exact() || rung.is_some());
        // Only stored factors can be seen to be one matrix, of whose product half is then computed.
        let (left, right) = if is_gram && !takes_bytes {
            (self.settled(left), self.settled(right))
        } else {
            (left, right)
        };
        let mut inputs = Dims::new();
        let left = self.factor(left, size.batches, &mut inputs);
        let right = self.factor(right, size.batches, &mut inputs);
        let has_byte_factors = self.is_bytes(&left, &inputs) && self.is_bytes(&right, &inputs);
        let operation = Operation::Product {
            left,
            right,
            finish: None,
            // They follow the order of the labels, so `add_step` fills them in.
            roles: Dims::new(),
            arithmetic: (self.rungs.fast_arithmetic(dtype, size))
                .unwrap_or_else(|| Arithmetic::choose(dtype, rung, has_byte_factors)),
        };
        let term = self.add_step(Step { operation, inputs, reduced: depth }, labels.into(), dtype);
        self.value_of(term)
    }

    /// Whether two values seem to be the same work on the same arrays, but for one label. Only speed rests on it.
    fn are_alike(&self, left: &Value, right: &Value) -> bool {
        let are_alike = |(&a, &b): (&usize, &usize)| {
            let (a, b) = (&self.forest.terms[a], &self.forest.terms[b]);
            match (a.as_load(), b.as_load()) {
                (Some(a), Some(b)) => a.array == b.array && a.views == b.views,
                (None, None) => a.labels.len() == b.labels.len(),
                _ => false,
            }
        };
        let differences = left.labels.iter().zip(&right.labels).filter(|(a, b)| a != b);
        left.program == right.program
            && differences.count() == 1
            && left.inputs.iter().zip(&right.inputs).all(are_alike)
    }

    /// `value` as a factor of a product, whose `inputs` gain the terms that it reads. Its
    /// element-wise work runs in packing if its matrices are large enough, and else in a step before.
    fn factor(&mut self, value: Value, batches: f64, inputs: &mut Dims<usize>) -> Program {
        let is_fused = self.forest.len_of(&value.labels) / batches >= MIN_FUSED_BLOCK;
        let value = if is_fused { value } else { self.settled(value) };
        let mut program = Program::default();
        value.splice_into(&mut program, inputs);
        program
    }

    /// Whether `value` reads a quantized array.
    fn reads_codes(&self, value: &Value) -> bool {
        let mut loads = value.inputs.iter().filter_map(|&term| self.forest.terms[term].as_load());
        loads.any(|load| load.info.encoded_millibytes.is_some())
    }

    /// Whether `factor` only passes on one of `inputs` that is stored as bytes.
    fn is_bytes(&self, factor: &Program, inputs: &[usize]) -> bool {
        let Some(input) = factor.as_input() else { return false };
        Arithmetic::is_byte(self.forest.terms[inputs[input]].dtype)
    }

    /// If `step` is a product, notes the role of each axis of its nest. Those axes are `labels`,
    /// which the result keeps, and then the step's reduced labels.
    pub(super) fn assign_roles(&self, step: &mut Step, labels: &[Label]) {
        let Step { operation, inputs, reduced } = step;
        let Operation::Product { left, right, roles, .. } = operation else { return };
        let has = |factor: &Program, label: &Label| {
            factor.inputs().any(|input| self.forest.terms[inputs[input]].labels.contains(label))
        };
        roles.clear();
        for label in labels.iter().chain(reduced.iter()) {
            roles.push(Role::of(Presence {
                left: has(left, label),
                right: has(right, label),
                output: labels.contains(label),
            }));
        }
    }
}
