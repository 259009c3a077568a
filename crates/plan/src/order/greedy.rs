//! A quick order for many operands: always the pair that shrinks the network most.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use einstream_tensor::Dims;

use super::{Network, Path};
use crate::term::Label;

/// A label on more operands than this pairs each only with the latest few.
const MAX_PARTNERS: usize = 16;

pub fn order(network: &Network<'_>) -> Path {
    let size =
        |labels: &[Label]| labels.iter().map(|&l| network.extents[l] as f64).product::<f64>();
    let mut tensors: Vec<Option<Dims<Label>>> = Vec::new();
    let mut holders: Vec<Vec<usize>> = vec![Vec::new(); network.extents.len()];
    let mut counts = vec![0; network.extents.len()];
    network.inputs.iter().flatten().chain(network.output).for_each(|&label| counts[label] += 1);
    let joined = |a: &[Label], b: &[Label], counts: &[usize]| -> Dims<Label> {
        let kept = a.iter().filter(|&&label| !b.contains(&label) || counts[label] > 2);
        kept.chain(b.iter().filter(|label| !a.contains(label))).copied().collect()
    };

    let (mut heap, mut path) = (BinaryHeap::new(), Path::new());
    let mut by_size = BinaryHeap::new();
    let mut pending: Vec<Dims<Label>> = network.inputs.iter().rev().cloned().collect();
    loop {
        while let Some(labels) = pending.pop() {
            let id = tensors.len();
            for &label in &labels {
                holders[label].retain(|&other| tensors[other].is_some());
                for &other in holders[label].iter().rev().take(MAX_PARTNERS) {
                    let Some(theirs) = &tensors[other] else { continue };
                    let growth =
                        size(&joined(theirs, &labels, &counts)) - size(theirs) - size(&labels);
                    heap.push(Reverse((ordered(growth), other, id)));
                }
                holders[label].push(id);
            }
            by_size.push(Reverse((ordered(size(&labels)), id)));
            tensors.push(Some(labels));
        }
        let is_live = |&(a, b): &(usize, usize)| tensors[a].is_some() && tensors[b].is_some();
        let connected =
            std::iter::from_fn(|| heap.pop()).map(|Reverse((_, a, b))| (a, b)).find(is_live);
        // What shares no label is joined by outer products, the smallest first.
        let smallest = || {
            let ids = std::iter::from_fn(|| by_size.pop()).map(|Reverse((_, id))| id);
            let mut left = ids.filter(|&id| tensors[id].is_some());
            left.next().zip(left.next())
        };
        let Some((a, b)) = connected.or_else(smallest) else { return path };
        let [left, right] = [a, b].map(|id| tensors[id].take().unwrap_or_default());
        pending.push(joined(&left, &right, &counts));
        left.iter().filter(|label| right.contains(label)).for_each(|&label| counts[label] -= 1);
        path.push((a, b));
    }
}

/// An integer that orders as `value` does.
fn ordered(value: f64) -> i64 {
    let bits = value.to_bits() as i64;
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}
