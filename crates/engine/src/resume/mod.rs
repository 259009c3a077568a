//! Running a plan into a file, so that a later run can take up what this one does not finish.
//!
//! Two records make that safe. While a run lasts, its *journal* lists the units that are written, under
//! a [header](header::Header) that says which job and which plan they are of. Once the result is in
//! place, a *receipt* on the output says which job it holds, so that a job which adds to its output
//! is never applied twice. Both rest on the job's [`Identity`].

mod header;
mod identity;
mod witness;

use std::time::Instant;

use einstream_runtime::{Activity, Journal, Output, Track};
use einstream_store::{Caller, Claim, Destination, Location, Sink, Site, check_space, folder_of};
use einstream_tensor::{Error, ErrorKind, Message, OptionName, Result, format_size, message};

use crate::accuracy::{self, CheckedPlan};
use crate::array::Array;
use crate::computation::Computation;
use crate::options::Options;
use crate::report::Report;
use crate::session::{BoundPlan, Monitor, Session};
use header::Header;

pub use identity::Finished;
pub(crate) use identity::Identity;
pub(crate) use witness::Witness;

/// A journal needs a hash of each operand in memory. Unless resuming is asked for, one is kept only if
/// those operands take at most this many bytes…
const FREELY_HASHED_BYTES: f64 = 64e6;

/// …and this many more for each second that the job is predicted to take. Hashing them is then a
/// twentieth of its time.
const HASHED_BYTES_PER_SECOND: f64 = 4e8;

/// How an earlier run of this job ended, if the output holds its result and doing it again would be
/// wrong or be refused.
pub(crate) fn finished(
    options: &Options,
    result: &Computation<'_>,
    destination: &Destination,
) -> Result<Option<Finished>> {
    let site = Site::of(destination.location())?;
    let identity = Identity::of(options, result, &site, destination)?;
    let can_be_repeated = options.overwrite && !identity.reads_output();
    if can_be_repeated || site.receipts()?.is_empty() {
        return Ok(None);
    }
    let identity = identity.with_values(result)?;
    identity.check_decidable(&site, destination.location())?;
    identity.finished(&site)
}

/// `session`, made to plan as this job's unfinished run did, if there is one.
pub(crate) fn following_journal(
    session: Session,
    result: &Computation<'_>,
    destination: &Destination,
) -> Result<Session> {
    let site = Site::of(destination.location())?;
    Ok(match Header::read(&site)? {
        Some(old)
            if old.job == Identity::of(session.options(), result, &site, destination)?.job =>
        {
            session.following(old.basis)
        }
        _ => session,
    })
}

/// The report for a job that an earlier run has finished.
pub(crate) fn confirm(
    options: &Options,
    bound: &BoundPlan<'_>,
    destination: &Destination,
    finished: Finished,
) -> Result<Report> {
    // That run may have been killed just after it put its result in place, and left its journal.
    let claim = Claim::take(destination.location())?;
    let identity = Identity::of(options, &bound.computation, claim.site(), destination)?;
    if Header::read(claim.site())?.is_none_or(|header| header.job == identity.job) {
        claim.clear();
    }
    let mut report = Report::new();
    report.tiles_reused = bound.plan.units();
    report.backend = bound.platform.basis.backend.clone();
    report.set_warning(warning_about(finished, destination.location()));
    Ok(report)
}

/// The warning for a result at `location` that an earlier run finished, if it missed its tolerance.
pub(crate) fn warning_about(finished: Finished, location: &Location) -> Option<Message> {
    (finished == Finished::MissedTolerance).then(|| {
        message!(
            "the run that wrote {location} could not show that the tolerance is met; ",
            "loosen it, or give ",
            OptionName::Atol,
            " if terms cancel"
        )
    })
}

/// Runs `checked` into `destination`, taking up an unfinished run if the options ask for that.
pub(crate) fn run(
    session: &Session,
    checked: &CheckedPlan<'_>,
    destination: &Destination,
    monitor: &mut Monitor<'_>,
) -> Result<Report> {
    // Putting a result in place in a bucket may move much, and has the run's own window for that.
    let caller = Caller::current().with_window(checked.bound.plan.window_bytes, 1);
    caller.enter(|| Report::with_traffic_of(|| attempt(session, checked, destination, monitor)))
}

fn attempt(
    session: &Session,
    checked: &CheckedPlan<'_>,
    destination: &Destination,
    monitor: &mut Monitor<'_>,
) -> Result<Report> {
    let start = Instant::now();
    let bound = &checked.bound;
    let folder = folder_of(destination.location().path());
    // A folder that is missing or read-only is best reported as that, and not as a failed claim.
    check_space(folder, 0.0, "the result")?;
    let claim = Claim::take(destination.location())?;
    let identity = identify(session.options(), bound, claim.site(), destination)?;
    let attempt = Attempt { session, bound, destination, claim, identity };

    let header = attempt.header()?;
    let resumes = attempt.can_take_up(header.as_ref())?;
    if !resumes {
        attempt.claim.clear();
        check_space(folder, attempt.needed_bytes(), "the result")?;
    }
    session.scratch_folder(bound, Some(folder))?;
    let sink = destination.begin(&attempt.claim, resumes)?;
    let journal = attempt.open_journal(header.as_ref())?;

    let output = Output::Sink(&*sink, journal.as_ref());
    let computed = checked.run(session, output, Some(folder), monitor).map(|mut report| {
        accuracy::note_dropped(&mut report, destination, session.options().tolerance());
        report
    });
    let mut report = match computed.and_then(|report| attempt.commit(sink, report, monitor)) {
        Ok(report) => report,
        Err(error) => return Err(attempt.give_up(error, journal.as_ref())),
    };
    attempt.claim.clear();
    report.bytes_written += destination.copied_bytes();
    report.seconds = start.elapsed().as_secs_f64();
    if !checked.has_check() {
        session.record(bound, &report);
    }
    Ok(report)
}

/// The job's identity, unless working it out would cost more than an unasked journal is worth.
fn identify(
    options: &Options,
    bound: &BoundPlan<'_>,
    site: &Site,
    destination: &Destination,
) -> Result<Option<Identity>> {
    let result = &bound.computation;
    if options.resume {
        return Identity::of(options, result, site, destination)?.with_values(result).map(Some);
    }
    let hashed_bytes: f64 = result.leaves().map(bytes_to_hash).sum();
    let affordable_bytes =
        FREELY_HASHED_BYTES + HASHED_BYTES_PER_SECOND * bound.plan.totals.seconds;
    (hashed_bytes <= affordable_bytes)
        .then(|| Identity::of(options, result, site, destination))
        .transpose()
}

/// The bytes that must be read to tell whether `array` has changed. A file has a stamp; a function
/// would have to be computed whole.
fn bytes_to_hash(array: &Array<'_>) -> f64 {
    if array.file().is_some() {
        0.0
    } else if let Some((bytes, _)) = array.memory() {
        bytes.len() as f64
    } else if let Some(coded) = array.source().quantized() {
        coded.descriptor().bytes() as f64
    } else {
        f64::INFINITY
    }
}

/// One run into a file, from when it has claimed the output.
struct Attempt<'r> {
    session: &'r Session,
    bound: &'r BoundPlan<'r>,
    destination: &'r Destination,
    claim: Claim,
    /// `None` if the run keeps no journal.
    identity: Option<Identity>,
}

impl Attempt<'_> {
    /// The header of this run's journal.
    fn header(&self) -> Result<Option<Header>> {
        let Some(identity) = &self.identity else { return Ok(None) };
        Header::new(identity, self.bound, self.claim.site()).map(Some)
    }

    /// Whether this run, whose header is `new`, goes on from an unfinished one.
    fn can_take_up(&self, new: Option<&Header>) -> Result<bool> {
        let location = self.destination.location();
        let Some(new) = new.filter(|_| self.session.options().resume) else { return Ok(false) };
        let Some(old) = Header::read(self.claim.site())? else { return Ok(false) };
        if !old.goes_on_as(new, &self.bound.computation, location)? || !self.claim.has_part()? {
            return Ok(false);
        }
        // The plan is the earlier run's, and so was made for that run's budget.
        let peak_bytes = self.bound.plan.peak_bytes;
        if peak_bytes > self.session.budget_bytes() {
            let peak = format_size(peak_bytes as f64);
            let refusal = message!(
                "the unfinished run on {location} was planned for {peak}; resume it with ",
                OptionName::Memory.set_to(format_args!("{}KiB", peak_bytes.div_ceil(1024))),
                " or more, or leave out ",
                OptionName::Resume,
                " to start afresh"
            );
            return Err(Error::of_kind(ErrorKind::Memory, refusal));
        }
        Ok(true)
    }

    /// The room that a run from the start needs in the output's folder.
    fn needed_bytes(&self) -> f64 {
        let may_be_sparse =
            self.bound.computation.arrays.iter().any(|array| array.info().is_sparse());
        let spills_here = self.session.chosen_scratch().is_none();
        let scratch_bytes = if spills_here { self.bound.plan.scratch_bytes } else { 0.0 };
        self.destination.needed_bytes(may_be_sparse) + scratch_bytes
    }

    fn open_journal(&self, header: Option<&Header>) -> Result<Option<Journal<'_>>> {
        let Some(header) = header else { return Ok(None) };
        let header = serde_json::to_vec(header).map_err(Error::caused_by)?;
        Journal::open(&self.claim, &header).map(Some).inspect_err(|_| self.claim.clear())
    }

    /// Syncs the result and puts it in place with its receipt. The time counts as waiting.
    fn commit(
        &self,
        sink: Box<dyn Sink>,
        mut report: Report,
        monitor: &Monitor<'_>,
    ) -> Result<Report> {
        let receipt = match &self.identity {
            Some(identity) => identity.receipt(Finished::of(&report)),
            None => identity::anonymous_receipt(self.destination),
        };
        // Without its receipt, a job that reads its own output could be applied twice.
        let is_vital = self.identity.as_ref().is_some_and(Identity::reads_output);
        let start = Instant::now();
        let norms = report
            .cell_norms
            .take()
            .map(|norms| accuracy::norms_to_keep(norms, self.destination.location(), sink.info()));
        self.claim.publish_with_receipt(sink, receipt, is_vital, norms.as_ref())?;
        let seconds = start.elapsed().as_secs_f64();
        if let Some(timeline) = &monitor.timeline {
            timeline.add(Track::new(Activity::Wait, 0), start, seconds);
        }
        report.wait_seconds += seconds;
        Ok(report)
    }

    /// Keeps the finished tiles if a later run could use them, and else clears them away. Returns
    /// `error` with the advice that fits.
    fn give_up(&self, error: Error, journal: Option<&Journal<'_>>) -> Error {
        let may_pass = matches!(error.kind(), ErrorKind::Stopped | ErrorKind::Io);
        let has_work = journal.is_some_and(|journal| !journal.is_empty());
        if may_pass && has_work && self.bound.computation.check_unchanged(false).is_ok() {
            let advice =
                message!("the finished tiles are kept, so run it again with ", OptionName::Resume);
            return error.advising(advice);
        }
        self.claim.clear();
        if error.kind() == ErrorKind::Stopped {
            let advice =
                message!("no tile was finished, so ", OptionName::Resume, " starts afresh");
            return error.advising(advice);
        }
        error
    }
}
