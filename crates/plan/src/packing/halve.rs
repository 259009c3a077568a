//! The rule under which a packed array is read once, although its pairs must be unpacked.
//!
//! A symmetric X is L + Lᵀ, where L is its lower [half](Triangle::Half). An einsum of X is therefore the sum
//! of two einsums of L, which can ride on one pass over it. That pass reads the file in order, and skips
//! the tiles above the diagonal as zeros.

use einstream_tensor::{Binary, IndexMap, Medium, Triangle};

use super::einsum::{Axis, Einsum, Factor, add_binary, add_packings, add_view, indices};
use super::{Rewriter, Strategy};
use crate::graph::{Node, NodeId, NodeKind};

/// Each pair that is halved doubles the number of einsums.
const MAX_HALVED_PAIRS: usize = 2;

/// The way down to a pair: an axis of the factor, and then one of two at each level.
type Way = Vec<usize>;

impl Rewriter {
    /// Adds `einsum` with the pairs of its largest packed file halved, if it has one.
    pub(super) fn add_halved(&mut self, einsum: &Einsum) -> Option<NodeId> {
        let info_of = |factor: &Factor| match self.graph.node(factor.node).kind {
            NodeKind::Source(number) => Some(&self.graph.sources()[number]),
            _ => None,
        };
        let bytes = |at: &usize| info_of(&einsum.factors[*at]).map_or(0.0, |info| info.bytes());
        let holder = (0..einsum.factors.len()).max_by(|a, b| bytes(a).total_cmp(&bytes(b)))?;
        let factor = &einsum.factors[holder];
        let info = info_of(factor)?;
        let is_halvable = info.dtype == info.dtype.arithmetic() && !info.dtype.is_exact();
        let is_alone = einsum.factors.iter().filter(|other| other.node == factor.node).count() == 1;
        let mut ways = Vec::new();
        find_pairs(&factor.axes, &Way::new(), &mut ways);
        // The last pair is unpacked whole in each tile, unless it is all that there is.
        let mut last = vec![factor.axes.len().checked_sub(1)?];
        while let Axis::Pair(_, halves) = axis_at(&mut factor.axes.clone(), &last)
            && matches!(halves[1], Axis::Pair(..))
        {
            last.push(1);
        }
        ways.retain(|way| *way != last || indices(&factor.axes).len() == 2);
        if self.strategy == Strategy::HalveOuter {
            ways.retain(|way| indices(&[axis_at(&mut factor.axes.clone(), way).clone()]).len() > 2);
        }
        let suits =
            is_halvable && is_alone && info.medium == Medium::Plain && !einsum.dtype.is_exact();
        if !suits || !(1..=MAX_HALVED_PAIRS).contains(&ways.len()) {
            return None;
        }
        let plain =
            einsum.with(einsum.factors.clone(), Factor::plain(0, &indices(&einsum.output)).axes);
        let sum = self.add_halves(plain, holder, &ways);
        Some(add_packings(&mut self.graph, sum, 0, &einsum.output))
    }

    /// Adds `einsum`, with the pairs at `ways` of the factor `holder` halved, the outermost first.
    fn add_halves(&mut self, mut einsum: Einsum, holder: usize, ways: &[Way]) -> NodeId {
        let Some((way, later_ways)) = ways.split_first() else {
            let kept = if self.strategy == Strategy::HalveOuter {
                self.add_kept_packed(&einsum)
            } else {
                None
            };
            return kept.unwrap_or_else(|| einsum.add_to(&mut self.graph));
        };
        let Axis::Pair(triangle, halves) = axis_at(&mut einsum.factors[holder].axes, way) else {
            unreachable!("a way leads to a pair")
        };
        *triangle = Triangle::Half;
        let halves = (**halves).clone();
        if let [Axis::Index(p), Axis::Index(q)] = halves
            && let Some(sum) = self.add_without_second_half(&einsum, holder, [p, q], later_ways)
        {
            return sum;
        }
        // The other half: the same views, with the two sides' indices swapped.
        let mut mirrored = einsum.clone();
        if let Axis::Pair(_, swapped) = axis_at(&mut mirrored.factors[holder].axes, way) {
            swapped.swap(0, 1);
        }
        let origins = mirrored.as_transpose_of(&einsum);
        let lower = self.add_halves(einsum, holder, later_ways);
        let upper = match origins {
            Some(origins) => add_view(&mut self.graph, IndexMap::Axes(origins), lower),
            None => self.add_halves(mirrored, holder, later_ways),
        };
        add_binary(&mut self.graph, Binary::Add, lower, upper)
    }

    /// One einsum does for both halves if `pair` is only in the output, or only in one other factor: the
    /// transpose is then added there.
    fn add_without_second_half(
        &mut self,
        einsum: &Einsum,
        holder: usize,
        pair: [usize; 2],
        later_ways: &[Way],
    ) -> Option<NodeId> {
        let count = |indices: &[usize]| {
            pair.map(|index| indices.iter().filter(|&&own| own == index).count())
        };
        let of_factor = |at: usize| indices(&einsum.factors[at].axes);
        let output = indices(&einsum.output);
        let partners: Vec<usize> = (0..einsum.factors.len())
            .filter(|&at| at != holder && count(&of_factor(at)) != [0, 0])
            .collect();
        if count(&of_factor(holder)) != [1, 1] {
            return None;
        }
        match (&partners[..], count(&output)) {
            ([], [1, 1]) => {
                let lower = self.add_halves(einsum.clone(), holder, later_ways);
                Some(self.add_plus_swapped(lower, &output, pair))
            }
            (&[partner], [0, 0]) if count(&of_factor(partner)) == [1, 1] => {
                let order = of_factor(partner);
                let mut node = einsum.factors[partner].add_in_order(&mut self.graph, &order);
                if let Some(cast) = Node::astype(self.graph.node(node), einsum.dtype) {
                    node = self.graph.add(cast, [node][..].into());
                }
                let mut einsum = einsum.clone();
                einsum.factors[partner] =
                    Factor::plain(self.add_plus_swapped(node, &order, pair), &order);
                Some(self.add_halves(einsum, holder, later_ways))
            }
            _ => None,
        }
    }

    /// Adds `node`, whose axes have these `indices`, plus itself with the axes of `pair` swapped.
    fn add_plus_swapped(&mut self, node: NodeId, indices: &[usize], pair: [usize; 2]) -> NodeId {
        let position = |index: usize| indices.iter().position(|&own| own == index);
        let origin = |(axis, &index): (usize, &usize)| match index {
            _ if index == pair[0] => position(pair[1]),
            _ if index == pair[1] => position(pair[0]),
            _ => Some(axis),
        };
        let origins = indices.iter().enumerate().map(origin).collect();
        let swapped = add_view(&mut self.graph, IndexMap::Axes(origins), node);
        add_binary(&mut self.graph, Binary::Add, node, swapped)
    }
}

/// Lists the ways to the symmetric pairs of `axes`, which are at the end of `way`, each before those in it.
/// The two sides of a pair must be alike, so that swapping their indices keeps the views.
fn find_pairs(axes: &[Axis], way: &Way, ways: &mut Vec<Way>) {
    for (at, axis) in axes.iter().enumerate() {
        if let Axis::Pair(Triangle::Symmetric, halves) = axis
            && are_alike(&halves[0], &halves[1])
        {
            let way = [&way[..], &[at]].concat();
            ways.push(way.clone());
            find_pairs(&halves[..], &way, ways);
        }
    }
}

fn are_alike(a: &Axis, b: &Axis) -> bool {
    match (a, b) {
        (Axis::Index(_), Axis::Index(_)) => true,
        (Axis::Pair(x, a), Axis::Pair(y, b)) => {
            x == y && are_alike(&a[0], &b[0]) && are_alike(&a[1], &b[1])
        }
        _ => false,
    }
}

fn axis_at<'a>(axes: &'a mut [Axis], way: &[usize]) -> &'a mut Axis {
    match (&mut axes[way[0]], &way[1..]) {
        (axis, []) => axis,
        (Axis::Pair(_, halves), rest) => axis_at(&mut halves[..], rest),
        (Axis::Index(_), _) => unreachable!("a way goes through pairs"),
    }
}
