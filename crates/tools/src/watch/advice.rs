//! What held a run back, and what to change.

use einstream_engine::{PlannedJob, Report};
use einstream_tensor::format_size;

/// A run that waited for more than this share of its time is bound by storage.
const MAX_WAIT_SHARE: f64 = 0.35;

pub fn bottleneck(plan: &PlannedJob<'_>, report: &Report) -> String {
    let forecast = plan.forecast();
    let waited = report.wait_seconds / report.seconds;
    if waited > MAX_WAIT_SHARE {
        let budget = forecast.memory as usize;
        let traffic = (forecast.bytes_read + forecast.bytes_written - forecast.bytes_copied) as f64;
        let larger = (1..=12).filter_map(|doublings| budget.checked_mul(1 << doublings));
        let shares: Vec<(usize, f64)> = larger
            .filter_map(|bytes| Some((bytes, plan.traffic_under(bytes).ok()? / traffic)))
            .collect();
        // The least budget that halves the traffic, or else gets all there is to get.
        let aim = shares.iter().map(|(_, share)| share + 0.01).fold(1.0, f64::min).max(0.5);
        let remedy = match shares.iter().find(|&&(_, share)| share <= aim && share < 0.85) {
            Some(&(bytes, share)) => format!("a budget of {} would cut the traffic to {:.0}%", format_size(bytes as f64), 100.0 * share),
            None => "more memory would not help, but faster storage, a narrower type or chunks that are quicker to decode would".into(),
        };
        return format!(
            "Disk-bound: arithmetic waited {:.0}% of the time; {remedy}.",
            100.0 * waited
        );
    }
    let busy: f64 = report.steps.iter().filter_map(|step| step.seconds).sum();
    let Some(longest) = report
        .steps
        .iter()
        .max_by(|a, b| a.seconds.unwrap_or(0.0).total_cmp(&b.seconds.unwrap_or(0.0)))
    else {
        return "There was nothing to compute.".into();
    };
    if busy < 0.3 * report.seconds {
        return "Bound by overhead: most of the time went into starting, checking or tiny tiles. A larger job or budget has less of that.".into();
    }
    let seconds = longest.seconds.unwrap_or(busy);
    let expr = &longest.expr;
    let rate = longest.flops / seconds;
    let share = 100.0 * seconds / report.seconds;
    let machine = plan.machine();
    if report.flops / plan.array_bytes()
        < machine.flops_per_second as f64 / machine.memory_bytes_per_second as f64
    {
        return format!(
            "Memory-bound: {expr} took {share:.0}% of the time, and does little with each byte; a narrower type would help, or fusing it into a lazy expression."
        );
    }
    let remedy = match (longest.precision, report.error_estimate) {
        ("f64", None) => "an rtol of 1e-5 would allow f32, at about twice the speed",
        ("f32", None) => "an rtol of 2e-3 would allow 16-bit integers",
        _ => "a looser tolerance, more threads or another back end would help",
    };
    format!(
        "Compute-bound: {expr} took {share:.0}% of the time, at {:.0} GFLOP/s; {remedy}.",
        rate / 1e9
    )
}
