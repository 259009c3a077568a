//! The kernels' log of work, for `benchmarks/replay.py`.

use einstream_backend::work_log::{self, Entry, Mark};
use pyo3::prelude::*;

/// A thread, its processor time, the name of a mark, the mark's group, and its threads or its bytes.
type Line = (usize, f64, &'static str, usize, f64);

#[pyfunction]
pub fn start_work_log() {
    work_log::start();
}

#[pyfunction]
pub fn stop_work_log() -> Vec<Line> {
    work_log::stop().into_iter().map(line).collect()
}

fn line(Entry { thread, seconds, mark }: Entry) -> Line {
    let (name, group, amount) = match mark {
        Mark::Fork { group, members } => ("fork", group, members as f64),
        Mark::Submit { group, threads } => ("submit", group, threads as f64),
        Mark::Enter(group) => ("enter", group, 0.0),
        Mark::Item => ("item", 0, 0.0),
        Mark::Leave => ("leave", 0, 0.0),
        Mark::Await(group) => ("await", group, 0.0),
        Mark::Resume => ("resume", 0, 0.0),
        Mark::Traffic(bytes) => ("traffic", 0, bytes),
        Mark::TrafficEnd => ("traffic end", 0, 0.0),
    };
    (thread, seconds, name, group, amount)
}
