//! Running a plan into a file, so that a later run can take up what this one does not finish.

use std::time::Instant;

use einstream_plan::Machine;
use einstream_runtime::{Activity, Journal, Output};
use einstream_store::{
    Claim, Destination, Site, check_space, content_stamp, fingerprint, folder_of,
};
use einstream_tensor::format_size;
use serde::{Deserialize, Serialize};

use crate::identity::{Identity, anonymous_receipt};
use crate::settings::{Planned, Settings};
use crate::tensor::file::check_unchanged;
use crate::witness::Witness;
use crate::{Error, ErrorKind, Location, Report, Result, Tensor};

/// Unless resuming is asked for, operands in memory are hashed only up to this size, and this much
/// more for each second that the job takes. That is a twentieth of its time.
const HASHED_BYTES: (f64, f64) = (64e6, 4e8);

/// All that a plan is made from, besides the job. The planner is pure, so this is the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    pub budget_bytes: usize,
    pub machine: Machine,
    pub backend: String,
}

/// What a journal is about.
#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    /// A hash of the graph, the inputs' places and the output's options.
    job: u64,
    /// By source: a number that changes when it does.
    inputs: Vec<u64>,
    /// The same for the output, whose other arrays were copied.
    output: u64,
    basis: Basis,
    /// A hash of the plan and of einstream's version.
    plan: u64,
    #[serde(default)]
    witness: Witness,
}

impl Header {
    fn read(site: &Site) -> Option<Self> {
        serde_json::from_slice(&Journal::header_at(&site.journal())?).ok()
    }
}

/// If the output holds this job's result, and doing it again would be wrong or be refused: whether that
/// missed its tolerance.
pub fn finished(
    settings: &Settings<'_>,
    result: &Tensor<'_>,
    destination: &Destination,
    overwrite: bool,
) -> Result<Option<bool>> {
    let site = Site::of(destination.location())?;
    let identity = Identity::of(settings, result, &site, destination);
    if (overwrite && !identity.reads_output()) || site.receipts().is_empty() {
        return Ok(None);
    }
    let identity = identity.with_values(result)?;
    identity.check_decidable(&site, destination.location())?;
    Ok(identity.finished(&site))
}

/// What the plan of this job's unfinished run was made from.
pub fn basis_at(
    settings: &Settings<'_>,
    result: &Tensor<'_>,
    destination: &Destination,
) -> Option<Basis> {
    let site = Site::of(destination.location()).ok()?;
    let header = Header::read(&site)?;
    (header.job == Identity::of(settings, result, &site, destination).job).then_some(header.basis)
}

/// Clears away what a run left that was killed just after it had put its result in place.
pub fn tidy(settings: &Settings<'_>, result: &Tensor<'_>, destination: &Destination) -> Result<()> {
    let claim = Claim::take(destination.location())?;
    let identity = Identity::of(settings, result, claim.site(), destination);
    if Header::read(claim.site()).is_none_or(|header| header.job == identity.job) {
        claim.clear();
    }
    Ok(())
}

/// The warning for a finished result that missed its tolerance.
pub fn missed_warning(location: &Location) -> String {
    format!(
        "the run that wrote {location} could not show that the tolerance is met; loosen it, or give --atol if terms cancel"
    )
}

/// Whether the run that `old` describes goes on as `new`, or an error if the user must decide.
fn goes_on(old: &Header, new: &Header, planned: &Planned<'_>, output: &Location) -> Result<bool> {
    let changed = (old.inputs.iter().zip(&new.inputs)).position(|(old, new)| old != new);
    let why = match changed {
        _ if old.job != new.job => {
            "it had another expression, other operands or other options".into()
        }
        Some(number) => match planned.sources[number].location() {
            Some(location) => format!("{location} has changed since"),
            None => "an operand in memory has changed since".into(),
        },
        None if old.basis != new.basis || old.plan != new.plan => {
            "it was planned by another version of einstream".into()
        }
        None if !old.witness.agrees_with(&new.witness) => {
            "an operand that is computed on demand has changed since".into()
        }
        None => return Ok(old.output == new.output),
    };
    Err(Error::request(format!(
        "cannot resume the unfinished run on {output}: {why}; leave out --resume to start afresh"
    )))
}

/// Whether an unasked journal is worth having. Of a function's values, only a sample can be checked.
fn is_checkable(planned: &Planned<'_>) -> bool {
    let in_memory = planned.sources.iter().filter(|source| source.location().is_none());
    let bytes = in_memory.map(|source| {
        let codes = || Some(source.quantization()?.nbytes as f64);
        source.memory().map(|memory| memory.0.len() as f64).or_else(codes).unwrap_or(f64::INFINITY)
    });
    bytes.sum::<f64>() <= HASHED_BYTES.0 + HASHED_BYTES.1 * planned.stages.totals.seconds
}

/// Runs `planned` into `destination`.
pub fn run(
    settings: &mut Settings<'_>,
    planned: &Planned<'_>,
    destination: &Destination,
) -> Result<Report> {
    let (start, location, result) = (Instant::now(), destination.location(), &planned.result);
    let folder = folder_of(location.path());
    check_space(folder, 0.0, "the result")?;
    let claim = Claim::take(location)?;
    let site = claim.site();
    let identity = match (settings.resume, is_checkable(planned)) {
        (true, _) => Some(Identity::of(settings, result, site, destination).with_values(result)?),
        (false, true) => Some(Identity::of(settings, result, site, destination)),
        (false, false) => None,
    };
    let witness =
        if identity.is_some() { Witness::of(&planned.sources)? } else { Witness::default() };
    let header = identity.as_ref().map(|identity| Header {
        job: identity.job,
        inputs: identity.inputs.clone(),
        output: content_stamp(site.place()),
        basis: planned.platform.basis.clone(),
        plan: fingerprint(&(env!("CARGO_PKG_VERSION"), format!("{:?}", planned.stages))),
        witness,
    });
    let resumes = match (Header::read(site).filter(|_| settings.resume), &header) {
        (Some(old), Some(new)) => goes_on(&old, new, planned, location)? && claim.has_part(),
        _ => false,
    };
    if resumes && planned.stages.peak_bytes > settings.budget_bytes() {
        let kib = planned.stages.peak_bytes.div_ceil(1024);
        let message = format!(
            "the unfinished run on {location} was planned for {}; resume it with --memory {kib}KiB or more, or leave out --resume to start afresh",
            format_size(planned.stages.peak_bytes as f64)
        );
        return Err(Error::new(ErrorKind::Memory, message));
    }
    if !resumes {
        claim.clear();
        let beside = if settings.scratch.is_none() { planned.stages.scratch_bytes } else { 0.0 };
        let is_sparse = planned
            .sources
            .iter()
            .filter_map(Tensor::source)
            .any(|source| source.info().is_sparse());
        check_space(folder, destination.needed_bytes(is_sparse) + beside, "the result")?;
    }
    settings.scratch_folder(planned, Some(folder))?;
    let sink = destination.begin(&claim, resumes)?;
    let header = header.as_ref().map(serde_json::to_vec).transpose().map_err(Error::caused_by)?;
    let journal = header.map(|header| Journal::open(&claim, &header)).transpose();
    let journal = journal.inspect_err(|_| claim.clear())?;
    let outcome = settings.run(planned, Output::Sink(&*sink, journal.as_ref()), Some(folder));
    let outcome = outcome.and_then(|mut report| {
        let receipt = match &identity {
            Some(identity) => identity.receipt(report.warning.is_some()),
            None => anonymous_receipt(destination),
        };
        let is_vital = identity.as_ref().is_some_and(Identity::reads_output);
        let start = Instant::now();
        sink.commit(&|aside| claim.check().and_then(|()| site.issue(aside, receipt, is_vital)))?;
        let seconds = start.elapsed().as_secs_f64();
        settings
            .timeline
            .iter()
            .for_each(|timeline| timeline.add((Activity::Wait, 0, ""), start, seconds));
        report.wait_seconds += seconds;
        Ok(report)
    });
    let can_go_on = |error: &Error| {
        matches!(error.kind(), ErrorKind::Stopped | ErrorKind::Io)
            && check_unchanged(&planned.sources, false).is_ok()
    };
    let has_work = journal.as_ref().is_some_and(|journal| !journal.is_empty());
    match outcome {
        Err(error) if can_go_on(&error) && has_work => {
            Err(error.advising("the finished tiles are kept, so run it again with --resume"))
        }
        Err(error) => {
            claim.clear();
            Err(match error.kind() {
                ErrorKind::Stopped => {
                    error.advising("no tile was finished, so --resume starts afresh")
                }
                _ => error,
            })
        }
        Ok(mut report) => {
            claim.clear();
            report.bytes_written += destination.copied_bytes();
            report.seconds = start.elapsed().as_secs_f64();
            settings.record(planned, &report);
            Ok(report)
        }
    }
}
