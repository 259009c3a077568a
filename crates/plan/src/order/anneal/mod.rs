//! Simulated annealing on the contraction tree, for networks too large to search exhaustively.
//!
//! A *move* turns `((a b) c)` into `((a c) b)`, which changes the cost of two contractions only. It
//! is judged by the ratio of their new cost to their old, not by the change in the total, so that
//! the tree improves at every scale at once (Kalachev, Panteleev and Yung, arXiv:2108.05665).
//!
//! A *round* tries one move at every node. A *run* starts from the best tree so far, and cools
//! through a fixed series of temperatures, with the same number of rounds at each. Short runs come
//! first, since they soon show whether the job is worth long ones.

mod label_sets;
mod slices;
mod tree;

use super::{Network, Path};
use crate::interrupt::Interrupt;
use label_sets::LabelBits;
pub use slices::improve_in_slices;
use tree::ContractionTree;

/// The inverse temperatures between which a run cools. At inverse temperature β, a move that
/// multiplies the local cost by r > 1 is taken with probability r^−β. So at the start, one that
/// doubles it is taken half of the time. At the end, one that adds 3% is.
const HOT: f64 = 1.0;
const COLD: f64 = 24.0;

/// The number of temperatures in a run.
const TEMPERATURES: usize = 64;

/// How many thresholds are prepared at each temperature, so that a move needs no `powf`.
const THRESHOLDS: usize = 512;

/// What preparing a threshold costs.
const TICKS_PER_THRESHOLD: usize = 16;

/// A move's fixed cost. It takes one more tick for each word in a set of labels.
const TICKS_PER_MOVE: usize = 8;

/// Each run is this many times as long as the one before, up to the longest.
const RUN_GROWTH: f64 = 4.0;

/// The longest run takes this share of the allowance: luck matters as much as length.
const LONGEST_RUN_SHARE: f64 = 1.0 / 6.0;

/// Factors by which a move may raise the local cost. Each move draws one at random.
type Thresholds = [f64; THRESHOLDS];

/// The best order that annealing found.
pub struct Annealed {
    pub path: Path,
    /// The flops that would take as long as it does.
    pub flops: f64,
}

/// Improves the best of the orders `starts`. `allowed_ticks` gives the search that a job of so many flops is worth,
/// which shrinks as the order improves. Returns `None` if it is interrupted.
pub fn improve(
    network: &Network<'_>,
    starts: &[Path],
    allowed_ticks: impl Fn(f64) -> f64,
    interrupt: &Interrupt,
) -> Option<Annealed> {
    let bits = LabelBits::new(network);
    let trees = starts.iter().map(|start| ContractionTree::new(network, &bits, start));
    let mut annealer = Annealer::new(trees.min_by(|a, b| a.cost().total_cmp(&b.cost()))?);
    let ticks_per_round = ticks_per_round(&starts[0], &bits);
    let preparing_ticks = (TICKS_PER_THRESHOLD * TEMPERATURES * THRESHOLDS) as f64;

    let mut spent_ticks = 0.0;
    let mut rounds: f64 = 1.0;
    loop {
        annealer.run(rounds as usize, 0, interrupt)?;
        spent_ticks += rounds * ticks_per_round + preparing_ticks;
        let flops = 2.0 * annealer.least_cost;
        let allowance = allowed_ticks(flops);
        let most_rounds = LONGEST_RUN_SHARE * allowance / ticks_per_round;
        rounds = (RUN_GROWTH * rounds).min(most_rounds).floor().max(1.0);
        if spent_ticks + rounds * ticks_per_round > allowance {
            return Some(Annealed { path: annealer.best.path(), flops });
        }
    }
}

/// What one more round at every temperature adds to a run.
fn ticks_per_round(path: &Path, bits: &LabelBits) -> f64 {
    (TEMPERATURES * path.len() * (bits.words() + TICKS_PER_MOVE)) as f64
}

/// What lasts from one run to the next.
struct Annealer<'a> {
    best: ContractionTree<'a>,
    /// That of `best`.
    least_cost: f64,
    rng: fastrand::Rng,
}

impl<'a> Annealer<'a> {
    fn new(start: ContractionTree<'a>) -> Self {
        // The seed is fixed, so that orders repeat.
        Self { least_cost: start.cost(), best: start, rng: fastrand::Rng::with_seed(0) }
    }

    /// One run, with so many rounds at each temperature from the `first`. Returns `None` if it is interrupted.
    fn run(&mut self, rounds: usize, first: usize, interrupt: &Interrupt) -> Option<()> {
        let mut tree = self.best.clone();
        let mut spare_set = tree.empty_set();
        for temperature in first..TEMPERATURES {
            if interrupt.is_raised() {
                return None;
            }
            let thresholds = thresholds(temperature);
            for _ in 0..rounds {
                tree.round(&thresholds, &mut self.rng, &mut spare_set);
            }
            let cost = tree.cost();
            if cost < self.least_cost {
                self.least_cost = cost;
                self.best = tree.clone();
            }
        }
        Some(())
    }
}

/// The thresholds at the temperature of this number: u^(−1/β), for u evenly spread between 0 and 1.
/// One of them is at least r with probability r^−β.
fn thresholds(temperature: usize) -> Thresholds {
    let progress = temperature as f64 / (TEMPERATURES - 1) as f64;
    let beta = HOT * (COLD / HOT).powf(progress);
    std::array::from_fn(|i| ((i as f64 + 0.5) / THRESHOLDS as f64).powf(-1.0 / beta))
}
