//! Fitting the planner's machine to measured runs.

use einstream_engine::tuning::Observation;
use einstream_plan::ByResource;

/// The pull towards the nominal machine, which settles what the runs say nothing of.
const PRIOR: f64 = 0.002;

/// A run whose logarithm is off by much more than this counts less and less: it met something else.
const TOLERANCE: f64 = 0.2;

/// The time that `factors` predict for a run, over what it took.
pub fn ratio(run: &Observation, factors: &ByResource) -> f64 {
    run.nominal.iter().zip(factors).map(|(seconds, factor)| seconds * factor).sum::<f64>()
        / run.seconds
}

/// How many times as long as on the nominal machine each resource takes.
pub fn factors(runs: &[Observation]) -> ByResource {
    let loss = |factors: &ByResource, tolerance: f64| {
        let misses = runs.iter().map(|run| (ratio(run, factors).ln() / tolerance).powi(2).ln_1p());
        tolerance.powi(2) * misses.sum::<f64>()
            + PRIOR * factors.iter().map(|factor| factor.ln().powi(2)).sum::<f64>()
    };
    let mut best = ByResource::default().map(|_| 1.0);
    let mut rng = fastrand::Rng::with_seed(1);
    // At first no run is taken for an outlier, or the fit would settle on those that are near already.
    for tolerance in [10.0, 3.0, 1.0].map(|times| times * TOLERANCE) {
        let mut least = loss(&best, tolerance);
        for _ in 0..3000 {
            let step = 2.0 * rng.f64().powi(3);
            let other = best.map(|factor| {
                if rng.u8(..3) == 0 {
                    (factor * (step * (rng.f64() - 0.5)).exp()).clamp(0.03, 30.0)
                } else {
                    factor
                }
            });
            let other_loss = loss(&other, tolerance);
            if other_loss < least {
                best = other;
                least = other_loss;
            }
        }
    }
    best
}

#[test]
fn known_factors_are_found_despite_an_outlier() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let truth = [0.5, 1.0, 2.0, 3.0, 0.2, 1.5, 1.0];
    let run = |at| {
        let nominal = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0].map(|used| used * rng.f64().powi(6));
        let run = Observation { backend: String::new(), nominal, seconds: 1.0 };
        Observation { seconds: ratio(&run, &truth) * if at == 0 { 50.0 } else { 1.0 }, ..run }
    };
    let found = factors(&(0..40).map(run).collect::<Vec<_>>());
    assert!(
        found.iter().zip(truth).all(|(found, truth)| (found / truth - 1.0).abs() < 0.05),
        "{found:?}"
    );
}
