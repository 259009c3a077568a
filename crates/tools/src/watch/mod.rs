//! Watching a run: its report as JSON or as a page that is kept up to date, and its trace.

mod advice;
mod figures;
mod trace;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use einstream_engine::{PlannedJob, Report};
use einstream_runtime::Timeline;
use einstream_store::bytes::is_url;
use einstream_tensor::{Error, Result};

use crate::energy::Meter;
use crate::files::replace_file;
use figures::Run;

/// The time between two versions of a page.
const REFRESH: Duration = Duration::from_secs(2);

/// The files that are to tell of a run.
#[derive(Clone, Copy, Default)]
pub struct Watch<'a> {
    /// A `.json` or an `.html` file.
    pub report: Option<&'a Path>,
    /// A trace for Perfetto.
    pub trace: Option<&'a Path>,
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Finds out before a run, not after it, that a file has nowhere to go.
pub fn check_place(path: &Path, what: &str, extensions: &[&str]) -> Result<()> {
    if is_url(path) {
        return Err(Error::request(format!("the {what} must be a local file, and not a URL")));
    }
    if !extensions.iter().any(|wanted| has_extension(path, wanted)) {
        return Err(Error::request(format!(
            "end the name of the {what}, {}, in .{}",
            path.display(),
            extensions.join(" or .")
        )));
    }
    if path.is_dir()
        || path.parent().is_some_and(|folder| folder != PathBuf::new() && !folder.is_dir())
    {
        return Err(Error::request(format!(
            "cannot write the {what} to {}; name a file in a folder that exists",
            path.display()
        )));
    }
    Ok(())
}

impl Watch<'_> {
    /// An error if a file could not be written.
    pub fn check(&self) -> Result<()> {
        self.report
            .into_iter()
            .try_for_each(|path| check_place(path, "report", &["json", "html"]))?;
        self.trace.into_iter().try_for_each(|path| check_place(path, "trace", &["json"]))
    }

    /// Has `run` run `plan`, and writes the files. A page and a trace are written for a run that fails too.
    pub fn run<'p, T, E: From<Error>>(
        &self,
        plan: &mut PlannedJob<'p>,
        run: impl FnOnce(&mut PlannedJob<'p>) -> std::result::Result<(T, Report), E>,
    ) -> std::result::Result<(T, Report), E> {
        self.check()?;
        let timeline = Arc::new(Timeline::default());
        let page = self.report.filter(|path| has_extension(path, "html"));
        if page.or(self.trace).is_some() {
            plan.monitor.timeline = Some(Arc::clone(&timeline));
        }
        let outcome = match page {
            Some(path) => with_page(path, &timeline, plan, run),
            None => run(plan),
        };
        if let Some(path) = self.trace {
            let written = replace_file(path, |file| trace::write(&timeline.recording(), file));
            // A full disk fails both, and only the run's own error says how to go on.
            if outcome.is_ok() {
                written?;
            }
        }
        if let Ok((_, report)) = &outcome {
            self.write_json(report)?;
        }
        outcome
    }

    /// Writes `report`, if it is wanted as JSON.
    pub fn write_json(&self, report: &Report) -> Result<()> {
        let Some(path) = self.report.filter(|path| !has_extension(path, "html")) else {
            return Ok(());
        };
        replace_file(path, |file| writeln!(file, "{}", serde_json::to_string_pretty(report)?))
    }
}

fn with_page<'p, T, E: From<Error>>(
    path: &Path,
    timeline: &Timeline,
    plan: &mut PlannedJob<'p>,
    run: impl FnOnce(&mut PlannedJob<'p>) -> std::result::Result<(T, Report), E>,
) -> std::result::Result<(T, Report), E> {
    let known = Run::of(plan, timeline);
    let meter = Mutex::new(Meter::start(&known.forecast.backend));
    let energy = || {
        let mut meter = meter.lock().unwrap_or_else(PoisonError::into_inner);
        (meter.joules(), meter.source())
    };
    let live =
        || known.unfinished("Still running. This page reloads itself.", true, energy()).write(path);
    live()?;
    let outcome = std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(REFRESH) == Err(RecvTimeoutError::Timeout) {
                _ = live();
            }
        });
        run(plan)
    });
    match &outcome {
        Ok((_, report)) => {
            known.finished(report, energy(), advice::bottleneck(plan, report)).write(path)?
        }
        Err(_) => {
            _ = known
                .unfinished("The run ended before its result was complete.", false, energy())
                .write(path)
        }
    }
    outcome
}
