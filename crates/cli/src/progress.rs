//! The progress bar, and the signals that stop a run.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use einstream_engine::{Job, Monitor, PlannedJob};
use einstream_store::bytes::add_interrupt_check;
use einstream_tensor::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

/// A run that ends sooner than this shows no bar.
const DELAY: Duration = Duration::from_millis(200);

const STEPS: u64 = 1_000_000;

/// Catches Ctrl-C and SIGTERM from now on. The result says whether to go on. A second signal ends
/// the process at once.
pub fn until_signalled() -> impl Fn() -> ControlFlow<()> + Send + Sync {
    static IS_SIGNALLED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
    add_interrupt_check(|| IS_SIGNALLED.load(Relaxed));
    let is_signalled = Arc::clone(&IS_SIGNALLED);
    for signal in [SIGINT, SIGTERM] {
        // Without a handler the signal kills the run, which loses nothing either.
        _ = signal_hook::flag::register_conditional_default(signal, Arc::clone(&is_signalled));
        _ = signal_hook::flag::register(signal, Arc::clone(&is_signalled));
    }
    // Caught, a write past `ulimit -f` is an error like a full disk.
    #[cfg(unix)]
    drop(signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default()));
    move || {
        if is_signalled.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Plans `job` with `plan`, so that it runs with a bar until it ends or a signal stops it.
pub fn watched<'a>(
    job: Job<'a>,
    plan: impl FnOnce(Job<'a>) -> Result<PlannedJob<'a>>,
) -> Result<PlannedJob<'a>> {
    let mut planned = plan(job)?;
    // Only now: while the job is planned no file changes, and a signal may simply end the process.
    planned.monitor = Monitor::with_progress(watcher());
    Ok(planned)
}

/// A callback that shows a bar, and stops the work at a signal.
pub fn watcher() -> impl Fn(f64) -> ControlFlow<()> + Send + Sync {
    let keep_going = until_signalled();
    let show = bar();
    move |share| {
        show(share);
        keep_going()
    }
}

/// Shows the share that is done and the time left, if standard error is a terminal.
fn bar() -> impl Fn(f64) + Send + Sync {
    let style =
        ProgressStyle::with_template("{wide_bar} {percent:>3}%  {elapsed} gone, {eta} left");
    let bar =
        ProgressBar::new(STEPS).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let bar = bar.with_finish(ProgressFinish::AndClear);
    move |share| {
        if bar.elapsed() >= DELAY {
            bar.set_position((share * STEPS as f64) as u64);
        }
    }
}
