//! How good the search is: measures the whole grid, and replays 30 trials on it from its worst
//! settings, beside 30 at random.

use std::ops::ControlFlow;

use einstream_engine::tuning::Tuning;
use einstream_tools::bench::Bench;
use einstream_tools::tune::{Search, Trials};

const ROUNDS: usize = 3;
const STARTS: usize = 20;

fn main() -> einstream_tensor::Result<()> {
    let (folder, keep_going) = (&std::env::temp_dir(), &|| ControlFlow::Continue(()));
    let bench = Bench { threads: None, backend: None, only: "", runs: 1, folder, keep_going };
    let (mut trials, rng) = (Trials::new(&bench)?, &mut fastrand::Rng::with_seed(1));
    let (knobs, places): (Vec<_>, Vec<_>) = trials.grid.iter().cloned().unzip();
    let (mut seconds, mut order) =
        (vec![f64::INFINITY; knobs.len()], Vec::from_iter(0..knobs.len()));
    for _ in 0..ROUNDS {
        rng.shuffle(&mut order);
        for &point in &order {
            seconds[point] = seconds[point]
                .min(trials.run(&Tuning { knobs: knobs[point], ..Tuning::default() })?.seconds);
        }
    }
    order.sort_by(|&a, &b| seconds[b].total_cmp(&seconds[a]));
    let (best, mut ours, mut random) = (seconds[order[order.len() - 1]], 0.0, 0.0);
    for &start in &order[..STARTS] {
        let (mut search, mut point, mut least) =
            (Search::new(places.clone()), start, f64::INFINITY);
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
        .position(|&own| own == Tuning::default().knobs)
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
