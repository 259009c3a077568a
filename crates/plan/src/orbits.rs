//! Orbits: the tiles that permuting some labels takes to each other.
//!
//! Where `i` and `j` have equal tiles, swapping them takes the tile (1, 2) to (2, 1). Going through a
//! stage's units, or the turns of its sum, an orbit at a time saves work in two ways:
//!
//! - If the swap is a *symmetry*, only one tile of the orbit is computed. A unit is then written to its
//!   mirror image too, and a turn counts twice.
//! - If the stage reads both `t` and its transpose, the two turns need the same two tiles of `t`. They are
//!   run one after the other, and those tiles are *remembered* in between.
//!
//! A *point* is the number of a tile for each label. An orbit is gone through where the loops come to its
//! first point, and its other points are passed over.

use einstream_tensor::Dims;

use crate::term::Label;

/// The most permutations in a group.
const MAX_GROUP: usize = 720;

/// A permutation of labels: each that it moves with its image, in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Permutation(Dims<(Label, Label)>);

impl Permutation {
    /// The one that takes each of `labels` to the one at its position in `images`.
    pub(crate) fn new(labels: &[Label], images: &[Label]) -> Self {
        let pairs = labels.iter().copied().zip(images.iter().copied());
        let mut moves: Dims<_> = pairs.filter(|(label, image)| label != image).collect();
        moves.sort_unstable();
        Self(moves)
    }

    /// The image of `label`.
    pub fn of(&self, label: Label) -> Label {
        self.0.iter().find(|&&(moved, _)| moved == label).map_or(label, |&(_, image)| image)
    }

    /// The labels that it moves, each with its image.
    pub(crate) fn moves(&self) -> &[(Label, Label)] {
        &self.0
    }

    fn after(&self, other: &Self) -> Self {
        let mut labels: Dims<Label> =
            self.0.iter().chain(&other.0).map(|&(label, _)| label).collect();
        labels.sort_unstable();
        labels.dedup();
        let images: Dims<Label> = labels.iter().map(|&label| self.of(other.of(label))).collect();
        Self::new(&labels, &images)
    }

    /// What it does to the labels that are `tiled`, which it must take to each other.
    fn on(&self, tiled: &[Label]) -> Self {
        Self(self.0.iter().copied().filter(|(label, _)| tiled.contains(label)).collect())
    }

    /// The point at which each of `loops` is where its image is at `point`.
    fn applied(&self, loops: &[Label], point: &[usize]) -> Dims<usize> {
        let depth_of = |label| loops.iter().position(|&known| known == self.of(label));
        loops
            .iter()
            .map(|&label| point[depth_of(label).expect("loops are closed under a group")])
            .collect()
    }
}

/// All the products of `generators`, the identity first; or `None` if they are too many.
pub fn generated_group(generators: &[Permutation]) -> Option<Vec<Permutation>> {
    let mut group = vec![Permutation::default()];
    let mut used: Vec<&Permutation> = Vec::new();
    for generator in generators {
        if group.contains(generator) {
            continue;
        }
        used.push(generator);
        let mut next = 0;
        while next < group.len() {
            for factor in &used {
                let product = factor.after(&group[next]);
                if !group.contains(&product) {
                    group.push(product);
                }
            }
            next += 1;
            if group.len() > MAX_GROUP {
                return None;
            }
        }
    }
    Some(group)
}

/// How one nest of loops is gone through. By default that is in order, and nothing is passed over.
#[derive(Clone, Debug, Default)]
pub struct Orbits {
    /// The permutations of the loops that make the orbits; none if each is one point.
    group: Vec<Permutation>,
    /// A symmetry for each of them that comes of one. It may also move labels that have no loops.
    symmetries: Vec<Permutation>,
}

/// A point that is computed.
pub struct Visit {
    /// By loop.
    pub point: Dims<usize>,
    /// The other points that it stands for, each as the symmetry that leads there.
    pub mirrors: Vec<Permutation>,
}

impl Orbits {
    /// The orbits of `loops` under those of `group` that suit the `tiles`. `symmetries` is a subgroup.
    pub(crate) fn new(
        group: &[Permutation],
        symmetries: &[Permutation],
        loops: &[Label],
        tiles: &[usize],
    ) -> Self {
        let distinct_on_loops = |permutations: &[Permutation]| {
            let mut actions = Vec::new();
            let mut chosen = Vec::new();
            for permutation in permutations {
                if permutation.0.iter().all(|&(label, image)| tiles[label] == tiles[image]) {
                    let action = permutation.on(loops);
                    if !actions.contains(&action) {
                        actions.push(action);
                        chosen.push(permutation.clone());
                    }
                }
            }
            (actions, chosen)
        };
        let group = distinct_on_loops(group).0;
        if group.len() <= 1 {
            return Self::default();
        }
        Self { group, symmetries: distinct_on_loops(symmetries).1 }
    }

    /// Whether every point is an orbit by itself.
    pub fn is_trivial(&self) -> bool {
        self.group.is_empty()
    }

    /// Whether some points are not computed, since others stand for them.
    pub fn has_mirrors(&self) -> bool {
        self.symmetries.len() > 1
    }

    /// The most points in an orbit.
    pub(crate) fn len(&self) -> usize {
        self.group.len().max(1)
    }

    /// The most points of an orbit that are computed.
    pub(crate) fn visit_count(&self) -> usize {
        self.len() / self.symmetries.len().max(1)
    }

    /// Whether `label` is moved.
    pub(crate) fn moves(&self, label: Label) -> bool {
        self.group.iter().any(|permutation| permutation.of(label) != label)
    }

    /// Whether one of the permutations takes each of `labels` to the one at its position in `images`.
    pub(crate) fn relates(&self, labels: &[Label], images: &[Label]) -> bool {
        let takes = |permutation: &Permutation| {
            labels.iter().zip(images).all(|(&a, &b)| permutation.of(a) == b)
        };
        self.group.iter().any(takes)
    }

    /// The share of the points of `loops` that are computed. They may be only the outer ones of the nest.
    ///
    /// By Burnside's lemma, the number of those is the mean number of points that a symmetry leaves in place.
    pub(crate) fn computed_share(&self, loops: &[Label], tile_count: impl Fn(Label) -> f64) -> f64 {
        let mut shares = 0.0;
        let mut count = 0.0;
        for symmetry in &self.symmetries {
            if loops.iter().all(|&label| loops.contains(&symmetry.of(label))) {
                // A point stays if each label is where the least of its cycle is.
                let is_least_of_cycle = |label: Label| {
                    let cycle = std::iter::successors(Some(symmetry.of(label)), |&at| {
                        Some(symmetry.of(at))
                    });
                    cycle.take_while(|&at| at != label).all(|at| at > label)
                };
                let bound = loops.iter().filter(|&&label| !is_least_of_cycle(label));
                shares += bound.map(|&label| 1.0 / tile_count(label)).product::<f64>();
                count += 1.0;
            }
        }
        if count == 0.0 { 1.0 } else { shares / count }
    }

    /// What is done when `loops` come to `point`: nothing, unless it is the first of its orbit.
    pub(crate) fn visits(&self, loops: &[Label], point: &[usize]) -> Vec<Visit> {
        let mut points: Vec<Dims<usize>> = vec![point.into()];
        for permutation in &self.group {
            let image = permutation.applied(loops, point);
            if image[..] < *point {
                return Vec::new();
            }
            points.push(image);
        }
        points.sort_unstable();
        let mut covered: Vec<Dims<usize>> = Vec::new();
        let mut visits = Vec::new();
        for point in points {
            if covered.contains(&point) {
                continue;
            }
            covered.push(point.clone());
            let mut mirrors = Vec::new();
            for symmetry in &self.symmetries {
                let image = symmetry.applied(loops, &point);
                if !covered.contains(&image) {
                    covered.push(image);
                    mirrors.push(symmetry.clone());
                }
            }
            visits.push(Visit { point, mirrors });
        }
        visits
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::Region;

    use super::*;

    #[test]
    fn every_point_is_covered_once_and_the_share_is_exact() {
        let loops = [2, 0, 1];
        let swap = Permutation::new(&[0, 1], &[1, 0]);
        let rotation = Permutation::new(&[0, 1, 2], &[1, 2, 0]);
        let all = generated_group(&[swap.clone(), rotation.clone()]).unwrap();
        assert_eq!(all.len(), 6);
        for generators in [vec![], vec![swap], vec![rotation], all.clone()] {
            let symmetries = generated_group(&generators).unwrap();
            let orbits = Orbits::new(&all, &symmetries, &loops, &[1; 3]);
            let grid = Region::whole(&[4; 3]);
            let visits: Vec<Visit> =
                grid.indices().flat_map(|point| orbits.visits(&loops, &point)).collect();
            let mut covered = Vec::new();
            for Visit { point, mirrors } in &visits {
                covered.push(point.clone());
                covered.extend(mirrors.iter().map(|mirror| mirror.applied(&loops, point)));
            }
            covered.sort_unstable();
            assert!(covered.into_iter().eq(grid.indices()));
            let predicted = 64.0 * orbits.computed_share(&loops, |_| 4.0);
            assert_eq!(predicted.round() as usize, visits.len());
        }
    }
}
