//! The rules under which steps run over a packed index, and so do half the work.

use einstream_tensor::{Binary, Dims, IndexMap, Scalar, Triangle};

use super::einsum::{
    Axis, Einsum, Factor, IndexPair, add_binary, add_view, index_pairs, indices, replace,
};
use super::{Rewriter, Strategy};
use crate::graph::{Node, NodeId};

/// A rule is applied only if it leaves less than this share of the flops. It costs a temporary.
const WINNING_SHARE: f64 = 0.9;

/// Folding costs as much as this many flops for each element of the factor: two reads, a sum and a copy.
const FOLDING_FLOPS: f64 = 4.0;

/// An einsum's factors, as they stand to one pair of one of them.
struct Sides {
    pair: IndexPair,
    /// The einsum, with an index for the packed pair.
    einsum: Einsum,
    packed_index: usize,
    /// The factor that has the pair, with that index in its place.
    holder: Factor,
    /// The other factors that have one of its indices, or both.
    partners: Vec<Factor>,
    /// The rest.
    strangers: Vec<Factor>,
}

impl Sides {
    fn new(einsum: &Einsum, holder: usize, pair: IndexPair) -> Self {
        let mut einsum = einsum.clone();
        let packed_index = einsum.add_packed_index(pair);
        let mut others = einsum.factors.clone();
        let mut holder = others.remove(holder);
        replace(&mut holder.axes, &pair.axis(), &Axis::Index(packed_index));
        let is_partner = |factor: &Factor| pair.indices.iter().any(|&index| factor.has(index));
        let (partners, strangers) = others.into_iter().partition(is_partner);
        Self { pair, einsum, packed_index, holder, partners, strangers }
    }

    /// The holder and the strangers.
    fn packed_side(&self) -> Vec<Factor> {
        [&self.holder].into_iter().chain(&self.strangers).cloned().collect()
    }

    /// The distinct indices of `factors` that the output or `others` have too.
    fn needed_of(&self, factors: &[Factor], others: &[Factor]) -> Dims<usize> {
        let candidates = others.iter().flat_map(|factor| indices(&factor.axes));
        let mut needed = Dims::new();
        for index in indices(&self.einsum.output).into_iter().chain(candidates) {
            if !needed.contains(&index) && factors.iter().any(|factor| factor.has(index)) {
                needed.push(index);
            }
        }
        needed
    }
}

impl Rewriter {
    /// Moves one packing of the output into the factors, if each has both of its indices or neither.
    /// Returns whether it did.
    pub(super) fn pack_early(&mut self, einsum: &mut Einsum) -> bool {
        let suits = |pair: &IndexPair| {
            einsum.factors.iter().all(|factor| {
                let mut sorted = indices(&factor.axes);
                let [has_p, has_q] = pair.indices.map(|index| sorted.contains(&index));
                sorted.sort_unstable();
                has_p == has_q && !(has_p && sorted.windows(2).any(|two| two[0] == two[1]))
            })
        };
        let Some(pair) = index_pairs(&einsum.output).into_iter().find(suits) else { return false };
        let packed = einsum.add_packed_index(pair);
        replace(&mut einsum.output, &pair.axis(), &Axis::Index(packed));
        for factor in einsum.factors.iter_mut().filter(|factor| factor.has(pair.indices[0])) {
            match index_pairs(&factor.axes).into_iter().find(|&stored| pair.is_like(stored)) {
                Some(stored) => replace(&mut factor.axes, &stored.axis(), &Axis::Index(packed)),
                None => *factor = self.add_packed(factor, pair, packed),
            }
        }
        true
    }

    /// Adds `factor` with the indices of `pair` packed into one, where the first of them was.
    fn add_packed(&mut self, factor: &Factor, pair: IndexPair, packed: usize) -> Factor {
        let mut order = indices(&factor.axes);
        let axis = order.iter().take_while(|index| !pair.indices.contains(index)).count();
        order.retain(|index| !pair.indices.contains(index));
        let unpacked_order = [&order[..axis], &pair.indices, &order[axis..]].concat();
        let node = factor.add_in_order(&mut self.graph, &unpacked_order);
        order.insert(axis, packed);
        Factor::plain(
            add_view(&mut self.graph, IndexMap::PackTril(axis, pair.triangle), node),
            &order,
        )
    }

    /// Adds `einsum` with the first pair folded or kept packed for which that pays, if there is one.
    pub(super) fn add_kept_packed(&mut self, einsum: &Einsum) -> Option<NodeId> {
        let mut candidates = Vec::new();
        for (holder, factor) in einsum.factors.iter().enumerate() {
            candidates.extend(
                index_pairs(&factor.axes).into_iter().map(|pair| Sides::new(einsum, holder, pair)),
            );
        }
        if self.strategy == Strategy::KeepLast {
            candidates.reverse();
        }
        let flops_to_beat = WINNING_SHARE * einsum.flops();
        let folded = candidates.iter().find_map(|sides| self.add_folded(sides, flops_to_beat));
        folded.or_else(|| {
            candidates.iter().find_map(|sides| self.add_in_two_steps(sides, flops_to_beat))
        })
    }

    /// Σ X[p,q]·F[p,q] is the sum over p ≥ q of X[p,q]·(F[p,q] ± F[q,p]), with the diagonal halved.
    fn add_folded(&mut self, sides: &Sides, flops_to_beat: f64) -> Option<NodeId> {
        let Sides { pair, ref einsum, packed_index, ref partners, .. } = *sides;
        let output = indices(&einsum.output);
        let is_summed = |&index: &usize| {
            !output.contains(&index) && partners.iter().any(|factor| factor.has(index))
        };
        if einsum.dtype.is_exact() || !pair.indices.iter().all(is_summed) {
            return None;
        }
        let mut factors = sides.packed_side();
        if let [partner] = &partners[..]
            && let Some(stored) =
                index_pairs(&partner.axes).into_iter().find(|&stored| pair.is_like(stored))
        {
            // F is packed too, so each packed element just counts as often as it appears.
            let mut partner = partner.clone();
            replace(&mut partner.axes, &stored.axis(), &Axis::Index(packed_index));
            factors.extend([partner, Factor::plain(self.add_counts(sides), &[packed_index])]);
            return Some(self.add_best(einsum.with(factors, einsum.output.clone())));
        }

        let kept = sides.needed_of(partners, &factors);
        let order = [&kept[..], &pair.indices].concat();
        let joined = einsum.with(partners.clone(), Factor::plain(0, &order).axes);
        factors.push(Factor::plain(0, &[&kept[..], &[packed_index]].concat()));
        let mut outer = einsum.with(factors, einsum.output.clone());
        if joined.flops() + FOLDING_FLOPS * einsum.len_of(&order) + outer.flops() >= flops_to_beat {
            return None;
        }
        let joined = self.add_best(joined);
        let sum = self.add_with_transpose(joined, kept.len(), pair.triangle);
        let triangle =
            if pair.triangle == Triangle::Symmetric { Triangle::Half } else { pair.triangle };
        outer.factors.last_mut()?.node =
            add_view(&mut self.graph, IndexMap::PackTril(kept.len(), triangle), sum);
        Some(self.add_best(outer))
    }

    /// Adds `node` plus or minus itself with `axis` and the next swapped.
    fn add_with_transpose(&mut self, node: NodeId, axis: usize, triangle: Triangle) -> NodeId {
        let mut origins: Dims<_> = (0..self.graph.node(node).shape.len()).map(Some).collect();
        origins.swap(axis, axis + 1);
        let transposed = add_view(&mut self.graph, IndexMap::Axes(origins), node);
        let function =
            if triangle == Triangle::Antisymmetric { Binary::Subtract } else { Binary::Add };
        add_binary(&mut self.graph, function, node, transposed)
    }

    /// Adds, by packed index, how often that element is in the matrix: once on the diagonal, else twice.
    fn add_counts(&mut self, sides: &Sides) -> NodeId {
        let Sides { pair, einsum, .. } = sides;
        let shape = pair.indices.iter().map(|&index| einsum.extents[index]).collect();
        let twos = self
            .graph
            .add(Node { shape, ..Node::constant(Scalar::Int(2), einsum.dtype) }, Dims::new());
        let triangle =
            if pair.triangle == Triangle::Symmetric { Triangle::Half } else { pair.triangle };
        add_view(&mut self.graph, IndexMap::PackTril(0, triangle), twos)
    }

    /// First the holder with the strangers, packed; then that, unpacked, with the partners.
    fn add_in_two_steps(&mut self, sides: &Sides, flops_to_beat: f64) -> Option<NodeId> {
        let Sides { pair, packed_index, ref partners, ref holder, .. } = *sides;
        let mut einsum = sides.einsum.clone();
        let factors = sides.packed_side();
        let mut order = sides.needed_of(&factors, partners);
        // The pair stays on the slow side if that is where the holder has it.
        let is_slowest = indices(&holder.axes)[0] == packed_index;
        order.insert(if is_slowest { 0 } else { order.len() }, packed_index);
        let mut inner_output = Factor::plain(0, &order).axes;
        let mut between = inner_output.clone();
        replace(&mut between, &Axis::Index(packed_index), &pair.axis());

        // A pair of the output that the first step completes is packed there.
        for packed in index_pairs(&einsum.output) {
            let is_complete = |&index: &usize| {
                order.contains(&index) && !partners.iter().any(|factor| factor.has(index))
            };
            if packed.indices.iter().all(is_complete) {
                let [first, second] = packed.indices.map(Axis::Index);
                let index = Axis::Index(einsum.add_packed_index(packed));
                replace(&mut einsum.output, &packed.axis(), &index);
                for (axes, new) in [(&mut inner_output, packed.axis()), (&mut between, index)] {
                    axes.retain(|axis| *axis != second);
                    replace(axes, &first, &new);
                }
            }
        }
        let inner = einsum.with(factors, inner_output);
        let outer_factors =
            [Factor { node: 0, axes: between }].into_iter().chain(partners.iter().cloned());
        let mut outer = einsum.with(outer_factors.collect(), einsum.output.clone());
        if inner.flops() + outer.flops() >= flops_to_beat {
            return None;
        }
        outer.factors[0].node = self.add_best(inner);
        Some(self.add_best(outer))
    }
}
