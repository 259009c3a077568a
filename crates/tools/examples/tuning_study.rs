//! How good the search is: measures the whole grid, and replays 30 trials on it from its worst
//! settings, beside 30 at random.

use std::ops::ControlFlow;

use einstream_engine::tuning::Tuning;
use einstream_tools::bench::Bench;
use einstream_tools::tune::{Search, Trials};

const ROUNDS: usize = 3;
const STARTS: usize = 20;

fn main() -> einstream_tensor::Result<()> {
    let folder = &std::env::temp_dir();
    let keep_going = &|| ControlFlow::Continue(());
    let bench = Bench { threads: None, backend: None, only: "", runs: 1, folder, keep_going };
    let mut trials = Trials::new(&bench)?;
    let rng = &mut fastrand::Rng::with_seed(1);
    let (knobs, places): (Vec<_>, Vec<_>) = trials.grid.iter().cloned().unzip();
    let mut seconds = vec![f64::INFINITY; knobs.len()];
    let mut order = Vec::from_iter(0..knobs.len());
    for _ in 0..ROUNDS {
        rng.shuffle(&mut order);
        for &point in &order {
            seconds[point] = seconds[point]
                .min(trials.run(&Tuning { knobs: knobs[point], ..Tuning::default() })?.seconds);
        }
    }
    order.sort_by(|&a, &b| seconds[b].total_cmp(&seconds[a]));
    let best = seconds[order[order.len() - 1]];
    let mut ours = 0.0;
    let mut random = 0.0;
    for &start in &order[..STARTS] {
        let mut search = Search::new(places.clone());
        let mut point = start;
        let mut least = f64::INFINITY;
        for _ in 0..30 {
            search.tell(point, seconds[point]);
            (least, point) = (least.min(seconds[point]), search.ask().unwrap_or(point));
        }
        ours += least / best / STARTS as f64;
        random +=
            (0..30).map(|_| seconds[rng.usize(..seconds.len())]).fold(f64::INFINITY, f64::min)
                / best
                / STARTS as f64;
    }
    let default = knobs
        .iter()
        .position(|&knobs| knobs == Tuning::default().knobs)
        .map_or(f64::NAN, |at| seconds[at]);
    println!(
        "{} settings; the best takes {best:.3} s: {:?}",
        knobs.len(),
        knobs[order[order.len() - 1]]
    );
    println!(
        "over that: worst {:.2}, default {:.3}, search {ours:.3}, random {random:.3}",
        seconds[order[0]] / best,
        default / best
    );
    Ok(())
}
