//! Bayesian optimisation over a grid: a Gaussian process, and a confidence bound.

/// How far apart two settings must be, in whole ranges, to say little of each other.
const LENGTH: f64 = 0.8;

/// The share of the costs' variance that is taken for noise.
const NOISE: f64 = 0.08;

/// How many standard deviations of benefit an untried setting is given.
const OPTIMISM: f64 = 1.5;

/// The trials so far, on a grid of points with coordinates from 0 to 1.
pub struct Search {
    grid: Vec<Vec<f64>>,
    /// Each one's point, and the logarithm of its cost.
    trials: Vec<(usize, f64)>,
}

/// Matérn's covariance of order 3/2.
fn covariance(a: &[f64], b: &[f64]) -> f64 {
    let distance =
        (3.0 * a.iter().zip(b).map(|(x, y)| (x - y).powi(2)).sum::<f64>()).sqrt() / LENGTH;
    (1.0 + distance) * (-distance).exp()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(x, y)| x * y).sum()
}

/// Solves `lower · x = right`.
fn solve(lower: &[Vec<f64>], right: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut x = Vec::with_capacity(lower.len() + 1);
    for (row, value) in lower.iter().zip(right) {
        x.push((value - dot(row, &x)) / row[x.len()]);
    }
    x
}

impl Search {
    /// A search among the points of `grid`.
    pub fn new(grid: Vec<Vec<f64>>) -> Self {
        Self { grid, trials: Vec::new() }
    }

    /// Notes what `point` cost.
    pub fn tell(&mut self, point: usize, cost: f64) {
        self.trials.push((point, cost.max(f64::MIN_POSITIVE).ln()));
    }

    /// By point: the mean and the standard deviation of its cost, in those of the trials.
    fn posterior(&self) -> Vec<(f64, f64)> {
        let beside = |point: usize| {
            self.trials
                .iter()
                .map(move |&(tried, _)| covariance(&self.grid[tried], &self.grid[point]))
        };
        // The Cholesky factor, a row at a time.
        let mut lower: Vec<Vec<f64>> = Vec::new();
        for &(point, _) in &self.trials {
            let mut row = solve(&lower, beside(point));
            row.push((1.0 + NOISE - dot(&row, &row)).sqrt());
            lower.push(row);
        }
        let count = self.trials.len() as f64;
        let mean = self.trials.iter().map(|(_, cost)| cost).sum::<f64>() / count;
        let spread = (self.trials.iter().map(|(_, cost)| (cost - mean).powi(2)).sum::<f64>()
            / count)
            .sqrt()
            .max(1e-9);
        let weights = solve(&lower, self.trials.iter().map(|(_, cost)| (cost - mean) / spread));
        let of_point = |point| {
            let solved = solve(&lower, beside(point));
            (dot(&solved, &weights), (1.0 - dot(&solved, &solved)).max(0.0).sqrt())
        };
        (0..self.grid.len()).map(of_point).collect()
    }

    fn least(&self, optimism: f64, is_tried: bool) -> Option<usize> {
        let bounds: Vec<f64> =
            self.posterior().into_iter().map(|(mean, spread)| mean - optimism * spread).collect();
        let points = (0..self.grid.len())
            .filter(|&point| self.trials.iter().any(|&(tried, _)| tried == point) == is_tried);
        points.min_by(|&a, &b| bounds[a].total_cmp(&bounds[b]))
    }

    /// The untried point that is most worth a trial.
    pub fn ask(&self) -> Option<usize> {
        self.least(OPTIMISM, false)
    }

    /// The tried point that is likely best, noise aside.
    pub fn best(&self) -> Option<usize> {
        self.least(0.0, true)
    }
}

#[test]
fn thirty_trials_find_a_valley_that_random_ones_miss() {
    let grid: Vec<Vec<f64>> = (0..1024)
        .map(|at| (0..5).map(|axis| f64::from(at >> (2 * axis) & 3) / 3.0).collect())
        .collect();
    let mut ours = 0.0;
    let mut random = 0.0;
    for seed in 0..6 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let centre = &grid[rng.usize(..grid.len())];
        let cost = |point: usize| {
            1.0 + grid[point].iter().zip(centre).map(|(x, y)| (x - y).powi(2)).sum::<f64>() / 2.0
        };
        let mut search = Search::new(grid.clone());
        let mut next = (0..grid.len()).max_by(|&a, &b| cost(a).total_cmp(&cost(b)));
        for _ in 0..30 {
            search.tell(next.unwrap(), cost(next.unwrap()) * (1.0 + 0.02 * rng.f64()));
            next = search.ask();
        }
        ours += cost(search.best().unwrap()) / 6.0;
        random +=
            (0..30).map(|_| cost(rng.usize(..grid.len()))).fold(f64::INFINITY, f64::min) / 6.0;
    }
    assert!(ours < 1.05 && ours < random, "{ours} against {random}");
}
