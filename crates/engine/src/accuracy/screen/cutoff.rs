//! How small a cell must be, to be left out.
//!
//! In any job, each operand may lose its smallest cells, up to a share of its norm. In a lone product of A and
//! B, more can go: each pair of cells whose norms have a small product. To bound those, A's cells are sorted into
//! *levels* by their norms. All that is left out of one level's product is that level times B's cells under
//! some norm, and is at most the product of the norms of those two sets.

use std::collections::BTreeMap;

use super::grid::Grid;

/// This share is added to any that is left out, for elements whose squares vanished in the survey.
const UNSEEN_SHARE: f64 = 1e-40;

/// The products of norms that are tried fall by a factor of 2, at most so many times.
const MAX_HALVINGS: i32 = 200;

/// What is left out of one operand.
#[derive(Clone, Copy)]
pub struct Cutoff {
    /// Cells whose norms are under this count as zero.
    pub norm: f64,
    /// The norm of a cell whose weight is 1, if pairs are screened.
    pub unit_norm: Option<f64>,
}

pub struct Cutoffs {
    pub by_source: BTreeMap<usize, Cutoff>,
    /// The result moves as if at most this share of each operand's norm were left out.
    pub share: f64,
}

/// The norms of an array's cells, in ascending order.
struct Sorted {
    norms: Vec<f64>,
    /// By count: the norm of so many of the smallest cells together.
    running: Vec<f64>,
}

impl Sorted {
    fn of(grid: &Grid) -> Self {
        let mut norms = grid.norms.clone();
        norms.sort_by(f64::total_cmp);
        let mut running = vec![0.0];
        for &norm in &norms {
            running.push(f64::hypot(running[running.len() - 1], norm));
        }
        Self { norms, running }
    }

    fn total(&self) -> f64 {
        self.running[self.norms.len()]
    }

    fn largest(&self) -> f64 {
        self.norms[self.norms.len() - 1]
    }

    /// The norm of all cells that are under `limit`.
    fn under(&self, limit: f64) -> f64 {
        self.running[self.norms.partition_point(|&norm| norm < limit)]
    }

    /// The levels: runs of cells within a factor of 2, each as its least norm and the norm of all of it.
    fn levels(&self) -> Vec<(f64, f64)> {
        let mut levels: Vec<(f64, f64)> = Vec::new();
        for &norm in self.norms.iter().filter(|&&norm| norm > 0.0) {
            match levels.last_mut() {
                Some((least, all)) if norm <= 2.0 * *least => *all = all.hypot(norm),
                _ => levels.push((norm, norm)),
            }
        }
        levels
    }
}

/// The cutoffs that leave out at most `share` of the norm of each of `grids`, which are by source.
pub fn of_each(grids: &BTreeMap<usize, Grid>, share: f64) -> Cutoffs {
    let mut cutoffs = Cutoffs { by_source: BTreeMap::new(), share: UNSEEN_SHARE };
    for (&number, grid) in grids {
        let sorted = Sorted::of(grid);
        let count = sorted.running.partition_point(|&norm| norm <= share * sorted.total()) - 1;
        // The least that stays. Any that are equal to it stay too.
        let norm = sorted.norms[count];
        cutoffs.share = cutoffs.share.max(sorted.under(norm) / sorted.total() + UNSEEN_SHARE);
        cutoffs.by_source.insert(number, Cutoff { norm, unit_norm: None });
    }
    cutoffs
}

/// The cutoffs for a lone product of two `factors`, which move it no more than leaving out `share` of each
/// might. Nothing is left out of the other `grids`.
pub fn of_pairs(grids: &BTreeMap<usize, Grid>, factors: [usize; 2], share: f64) -> Cutoffs {
    let [a, b] = factors.map(|number| Sorted::of(&grids[&number]));
    let levels = a.levels();
    let share_under = |product: f64| {
        let left_out: f64 = levels.iter().map(|&(least, all)| all * b.under(product / least)).sum();
        // A share of each of two factors is twice that share of their product.
        left_out / (2.0 * a.total() * b.total())
    };
    let mut products =
        (1..=MAX_HALVINGS).map(|halvings| a.largest() * b.largest() * 0.5f64.powi(halvings));
    let product = products.find(|&product| share_under(product) <= share).unwrap_or(0.0);

    let mut by_source: BTreeMap<_, _> =
        grids.keys().map(|&number| (number, Cutoff { norm: 0.0, unit_norm: None })).collect();
    for (number, other) in factors.into_iter().zip([&b, &a]) {
        by_source.insert(
            number,
            Cutoff { norm: product / other.largest(), unit_norm: Some(product.sqrt()) },
        );
    }
    Cutoffs { by_source, share: share_under(product) + UNSEEN_SHARE }
}
