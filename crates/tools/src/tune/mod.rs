//! `einstream tune`: fit the planner's machine, measure the rungs, and search the settings.

mod fit;
mod search;
mod trials;

use std::time::Instant;

use einstream_engine::Options;
use einstream_engine::cache::disk as cache;
use einstream_engine::tuning::{Knobs, Observation, Tuning};
use einstream_tensor::{Precision, Result};
use serde::Serialize;

pub use search::Search;
pub use trials::{Cost, Trials};

use crate::bench::Bench;
use crate::bench::cases::{CASES, case};

const MAX_TRIALS: usize = 60;

/// Settings are compared in this many pairs of runs, and must win all but one.
const PAIRS: usize = 7;

/// What is to be least.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Objective {
    Time,
    Energy,
}

/// One setting, and what it cost.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The setting.
    #[serde(flatten)]
    pub knobs: Knobs,
    /// Its cost.
    #[serde(flatten)]
    pub cost: Cost,
}

/// What one rung saves beside `f64`.
#[derive(Clone, Debug, Serialize)]
pub struct Saving {
    /// The rung.
    pub precision: &'static str,
    /// The share of the time.
    pub time: f64,
    /// The share of the energy.
    pub energy: f64,
}

/// What tuning found.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/tuning.md explains the keys")]
pub struct Findings {
    schema: u32,
    pub backend: String,
    pub objective: Objective,
    pub energy_source: &'static str,
    pub runs_fitted: usize,
    pub runs_predicted: usize,
    pub savings: Vec<Saving>,
    pub trials: usize,
    pub pareto_front: Vec<Trial>,
    pub chosen: Knobs,
    pub gain: f64,
}

impl Objective {
    fn of(self, cost: Cost) -> f64 {
        if self == Self::Time { cost.seconds } else { cost.joules }
    }
}

struct Tuner<'a> {
    bench: &'a Bench<'a>,
    trials: Trials<'a>,
    start: Instant,
    seconds: f64,
}

impl Tuner<'_> {
    /// Whether less than `share` of the time has gone.
    fn is_before(&self, share: f64) -> bool {
        self.start.elapsed().as_secs_f64() < share * self.seconds
    }

    /// Runs the standard cases at smaller sizes.
    fn observe(&self) -> Result<Vec<Observation>> {
        let mut runs = Vec::new();
        let cases =
            [4, 2].into_iter().flat_map(|shrink| CASES.iter().map(move |case| (case, shrink)));
        for (case, shrink) in cases.take_while(|_| self.is_before(0.4)) {
            let mut arrays = case.prepare(self.bench.folder, shrink)?;
            let mut plan = arrays.plan(self.bench.trial(
                case.expression,
                Options::default(),
                Tuning::default(),
            )?)?;
            let mut times =
                (0..3).map(|_| Ok(plan.execute()?.seconds)).collect::<Result<Vec<f64>>>()?;
            times.sort_by(f64::total_cmp);
            let run = plan.observation(times[1]);
            log::debug!(
                "{} / {shrink}: {:.4} s against {:.4?}",
                case.name,
                run.seconds,
                run.nominal
            );
            runs.push(run);
        }
        Ok(runs)
    }

    /// Measures the rungs that a tolerance chooses among.
    fn rungs(&mut self, tuning: &mut Tuning) -> Result<Vec<Saving>> {
        use Precision::*;
        const RUNGS: [Precision; 5] = [F64, F32, Int16, BF16, Int8];
        let product = case("rungs", "ik,kj->ij", &[1536; 3]);
        let mut arrays = product.prepare(self.bench.folder, 1)?;
        let mut least = [Cost { seconds: f64::INFINITY, joules: f64::INFINITY }; RUNGS.len()];
        for turn in 0..5 * RUNGS.len() {
            // One round alone is too noisy to change which rung is chosen.
            if !self.is_before(0.55) {
                if turn < 2 * RUNGS.len() {
                    return Ok(Vec::new());
                }
                break;
            }
            let precision = Some(RUNGS[turn % RUNGS.len()]);
            let options = Options { precision, ..Options::default() };
            let job = self.bench.trial(product.expression, options, Tuning::default())?;
            let cost = trials::measure(&mut self.trials.meter, &mut arrays, job)?;
            let best = &mut least[turn % RUNGS.len()];
            *best = Cost {
                seconds: best.seconds.min(cost.seconds),
                joules: best.joules.min(cost.joules),
            };
        }
        let saving = |(rung, cost): (Precision, Cost)| {
            tuning.rung_percents[rung as usize] =
                Some((100.0 * least[0].seconds / cost.seconds).max(1.0) as u16);
            Saving {
                precision: rung.name(),
                time: 1.0 - cost.seconds / least[0].seconds,
                energy: 1.0 - cost.joules / least[0].joules,
            }
        };
        Ok(RUNGS.into_iter().zip(least).skip(1).map(saving).collect())
    }

    /// Searches from `base`. Returns the trials, and the best setting.
    fn search(&mut self, base: &Tuning, objective: Objective) -> Result<(Vec<Trial>, Knobs)> {
        let (all, places): (Vec<Knobs>, Vec<_>) = self.trials.grid.iter().cloned().unzip();
        let mut search = Search::new(places);
        let mut trials = Vec::new();
        let mut next = all.iter().position(|&knobs| knobs == base.knobs);
        while let Some(point) =
            next.filter(|_| trials.is_empty() || (trials.len() < MAX_TRIALS && self.is_before(0.8)))
        {
            let tuning = Tuning { knobs: all[point], ..base.clone() };
            let [first, second] = [self.trials.run(&tuning)?, self.trials.run(&tuning)?];
            let cost = if objective.of(first) < objective.of(second) { first } else { second };
            search.tell(point, objective.of(cost));
            trials.push(Trial { knobs: all[point], cost });
            next = search.ask();
        }
        Ok((trials, search.best().map_or(base.knobs, |point| all[point])))
    }

    /// The share that `new` saves beside `old`, if it clearly saves more than `margin`.
    fn gain(
        &mut self,
        [old, new]: [&Tuning; 2],
        objective: Objective,
        margin: f64,
    ) -> Result<Option<f64>> {
        let mut gains = Vec::new();
        while gains.len() < PAIRS && old != new && self.is_before(1.0) {
            let [old, new] =
                [self.trials.run(old)?, self.trials.run(new)?].map(|cost| objective.of(cost));
            gains.push(1.0 - new / old);
        }
        gains.sort_by(f64::total_cmp);
        Ok((gains.len() == PAIRS && gains[1] > 0.0)
            .then(|| gains[PAIRS / 2])
            .filter(|&gain| gain > margin))
    }
}

/// The trials that no other beats in both time and energy, from the fastest.
fn pareto_front(mut trials: Vec<Trial>) -> Vec<Trial> {
    trials.sort_by(|a, b| a.cost.seconds.total_cmp(&b.cost.seconds));
    trials.dedup_by(|next, last| next.cost.joules >= last.cost.joules);
    trials
}

/// Tunes the back end of `bench` for about `seconds` at most, and stores the outcome.
pub fn tune(bench: &Bench<'_>, seconds: f64, objective: Objective) -> Result<Findings> {
    let start = Instant::now();
    // Plugins are measured afresh when they are next needed, which is now.
    cache::clear(Some("rates"))?;
    let backend = bench.backend_name()?;
    let mut tuner = Tuner { bench, trials: Trials::new(bench)?, start, seconds };
    let plain = Tuning::default();
    let runs = [tuner.observe()?, Observation::recorded(&backend)].concat();
    let mut fitted = Tuning { factors: fit::factors(&runs), ..plain.clone() };
    let savings = tuner.rungs(&mut fitted)?;
    let (trials, knobs) = tuner.search(&fitted, objective)?;
    let found = Tuning { knobs, ..fitted.clone() };
    let gain =
        if knobs == plain.knobs { None } else { tuner.gain([&plain, &found], objective, 0.02)? };
    let tuning = match gain {
        Some(_) => found,
        None if tuner.gain([&fitted, &plain], Objective::Time, 0.1)?.is_some() => plain,
        None => fitted,
    };
    tuning.save(&backend)?;
    Ok(Findings {
        schema: 1,
        backend,
        objective,
        energy_source: tuner.trials.meter.source(),
        runs_fitted: runs.len(),
        runs_predicted: runs
            .iter()
            .filter(|run| (fit::ratio(run, &tuning.factors) - 1.0).abs() <= 0.25)
            .count(),
        savings,
        trials: trials.len(),
        pareto_front: pareto_front(trials),
        chosen: tuning.knobs,
        gain: gain.unwrap_or(0.0),
    })
}

#[test]
fn the_front_has_no_trial_that_another_beats() {
    let trial = |(seconds, joules)| Trial {
        knobs: Tuning::default().knobs,
        cost: Cost { seconds, joules },
    };
    let front = pareto_front(
        [(3.0, 4.0), (1.0, 9.0), (2.0, 10.0), (4.0, 5.0), (5.0, 1.0)].map(trial).into(),
    );
    assert_eq!(front.iter().map(|trial| trial.cost.seconds).collect::<Vec<_>>(), [1.0, 3.0, 5.0]);
}
