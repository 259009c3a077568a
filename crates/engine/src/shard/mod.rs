//! One shard of a job that many processes share through a file system or a bucket.
//!
//! Every process cuts the job in the same way, into [`Shares`]. Its own part is then an ordinary job,
//! whose output is a hidden Zarr array. That gives it a journal, a claim and an atomic commit for
//! nothing, and no two shards ever write one file. None waits for another: each leaves a note when its
//! part is written, and whichever then finds all the notes merges the parts into the result.

mod account;
mod merge;
mod mosaic;
mod shares;

use einstream_store::{
    Caller, Claim, Destination, Labels, Shards, Site, WriteOptions, fingerprint,
};
use einstream_tensor::{DType, Error, ErrorKind, Precision, Result};

use crate::accuracy::CheckedPlan;
use crate::computation::Computation;
use crate::options::{Options, Tolerance};
use crate::report::Report;
use crate::resume::{self, Finished, Identity, Witness};
use crate::session::{BoundPlan, Monitor, OutputSpec, Session};
use crate::tensor::Number;
use account::Account;

pub(crate) use shares::Shares;

/// Which shard of how many.
#[derive(Clone, Copy, Debug)]
pub struct ShardNumber {
    /// From 0.
    pub index: usize,
    /// The number of shards that the job is cut into.
    pub count: usize,
}

impl ShardNumber {
    pub(crate) fn check(self) -> Result<()> {
        let Self { index, count } = self;
        let most = Shards::MAX_COUNT;
        if !(1..=most).contains(&count) {
            let refusal = format!("a job has from 1 to {most} shards or workers, not {count}");
            return Err(Error::request(refusal));
        }
        if index >= count {
            let last = count - 1;
            return Err(Error::request(format!(
                "there is no shard {index} of {count}; they are numbered from 0 to {last}"
            )));
        }
        Ok(())
    }
}

/// One process's view of a sharded job.
pub(crate) struct Shard<'a> {
    index: usize,
    /// The whole job's output, and the tolerance that that is to meet.
    output: Destination,
    identity: Identity,
    tolerance: Option<Tolerance>,
    shares: Shares<'a>,
    /// The hidden folder of all the shards' parts and notes.
    parts: Shards,
    /// The type that parts are stored in.
    part_type: DType,
    /// Where this shard's part goes, unless it has nothing to do.
    part: Option<Destination>,
    /// The options for that part.
    session: Session,
}

impl<'a> Shard<'a> {
    /// Plans one shard of computing `result`. `destination` gives the whole job's output, as one that
    /// may be replaced or not.
    pub fn plan(
        session: &Session,
        result: &Computation<'a>,
        number: ShardNumber,
        destination: &dyn Fn(bool) -> Result<Destination>,
    ) -> Result<(Self, CheckedPlan<'a>)> {
        number.check()?;
        let options = session.options();
        let output = destination(true)?;
        let site = Site::of(output.location())?;
        let identity = Identity::of(options, result, &site, &output)?;
        let shares = Shares::new(result, &output.chunks(), number.count, session.interrupt());
        if options.resume || identity.is_certain {
            identity.check_decidable(&site, output.location())?;
        }
        // An output that exists is in the way, unless the other shards of this job have just made it.
        if let Err(refusal) = destination(options.overwrite)
            && identity.finished(&site)?.is_none()
        {
            return Err(refusal);
        }
        let boxes = shares.index_ranges().iter().map(Option::as_ref);
        let boxes: Vec<_> =
            boxes.map(|region| region.map(|region| (&region.start, &region.shape))).collect();
        let job = fingerprint(&(identity.hash(), boxes));
        let parts = Shards::of(output.location(), &site, job, number.count)?;

        let arithmetic = PartArithmetic::new(options, result.dtype(), &shares, number.count);
        let mut part_session = session.with_options(arithmetic.options);
        let part_type = arithmetic.part_type;
        let mut part = None;
        let (computation, part_info) = match shares.part(number.index, arithmetic.sum_type)? {
            Some(computation) => {
                let computation = computation.astype(part_type);
                let storage = part_storage(&output, &shares);
                let location = parts.part(number.index);
                let file = Destination::new(&location, part_type, computation.shape(), &storage)?;
                if options.resume {
                    part_session = resume::following_journal(part_session, &computation, &file)?;
                }
                (computation, part.insert(file).info().clone())
            }
            // A shard with nothing to do still needs a platform, in case it is the one to merge.
            None => {
                let zero = Number::from(0.0).beside(result.dtype()).computation();
                let dtype = zero.dtype();
                (zero, Destination::describe(dtype, &[], &WriteOptions::default())?)
            }
        };

        let shard = Self {
            index: number.index,
            output,
            identity,
            tolerance: options.tolerance(),
            shares,
            parts,
            part_type,
            part,
            session: part_session,
        };
        let part_spec = OutputSpec::new(part_info);
        let checked = shard.session.within_budget(|budget_bytes| {
            let checked =
                CheckedPlan::under(budget_bytes, &shard.session, &computation, &part_spec)?;
            // Any shard may turn out to be the last.
            shard.check_merge_fits(&checked.bound.platform)?;
            Ok(checked)
        })?;
        Ok((shard, checked))
    }

    /// Forgets all earlier runs of the job, finished or not.
    pub fn restart(&self) -> Result<()> {
        let site = Site::of(self.output.location())?;
        self.parts.clear(true)?;
        self.identity.revoke_receipts(&site)
    }

    /// Computes this shard's part by the plan `checked`, and merges the parts if they are all there.
    pub fn run(&self, checked: &CheckedPlan<'_>, monitor: &mut Monitor<'_>) -> Result<Report> {
        let run = ShardRun::begin(self, checked)?;
        let mut report = Report::new();
        let outcome = run.contribute(&mut report, monitor);
        report.threads = checked.bound.plan.threads;
        report.backend.clone_from(&checked.bound.platform.basis.backend);

        let finished = match &outcome {
            Ok(Some(merged)) => Some(*merged),
            // If the job is done, whatever went wrong here came of another shard's finishing first.
            Err(error) if error.kind() == ErrorKind::Stopped => None,
            Err(_) => run.finished().unwrap_or(None),
            Ok(None) => run.finished()?,
        };
        if let Some(finished) = finished {
            // The result is in place, and parts that stay do it no harm.
            _ = self.parts.clear(false);
            if report.warning.is_none() {
                report.set_warning(resume::warning_about(finished, self.output.location()));
            }
            return Ok(Report { missing_shards: Some(Vec::new()), ..report });
        }
        // If it is busy, another process is at this shard or at the merge.
        if let Err(error) = outcome
            && error.kind() != ErrorKind::Busy
        {
            return Err(error);
        }
        let mut missing = run.missing()?;
        if missing.is_empty() {
            // Until the merge is done, this shard stands for what is left.
            missing.push(self.index);
        }
        Ok(Report { missing_shards: Some(missing), ..report })
    }

    /// What a shard has noted, unless it is not done or its note is damaged.
    fn readable_account(&self, shard: usize) -> Result<Option<Account>> {
        Ok(self.parts.note(shard)?.and_then(|note| serde_json::from_slice(&note).ok()))
    }

    /// What a shard that is done has noted.
    fn account(&self, shard: usize) -> Result<Account> {
        self.readable_account(shard)?.ok_or_else(|| {
            let note = self.parts.part(shard).path().with_extension("done");
            let damage = format!("the note of shard {shard} is damaged; remove {}", note.display());
            Error::new(ErrorKind::Io, damage)
        })
    }
}

/// The options and the types under which the parts together meet what was asked of the whole.
struct PartArithmetic {
    options: Options,
    /// The type in which a partial sum is computed.
    sum_type: DType,
    part_type: DType,
}

impl PartArithmetic {
    fn new(whole: &Options, dtype: DType, shares: &Shares<'_>, count: usize) -> Self {
        let mut options = whole.clone();
        let mut sum_type = dtype.arithmetic();
        if let Some(tolerance) = whole.tolerance() {
            // The errors of boxes add in squares.
            options.atol = Some(tolerance.atol / (count as f64).sqrt());
            // Partial sums may cancel, so no tolerance on one of them says anything of the whole.
            if shares.slices_sum() && !sum_type.is_exact() {
                sum_type = DType::promote([sum_type, DType::F64]);
                options.precision.get_or_insert(Precision::F64);
            }
        }
        let part_type = if shares.slices_sum() { sum_type } else { dtype };
        // Zarr has no type that numpy lacks.
        let part_type = if part_type.numpy_kind().is_some() { part_type } else { DType::F32 };
        Self { options, sum_type, part_type }
    }
}

/// How a part is stored: exactly as `output` is if that will take over its chunks, and else plainly.
fn part_storage(output: &Destination, shares: &Shares<'_>) -> WriteOptions {
    let is_adopted = output.adopts() && !shares.slices_sum();
    let storage = if is_adopted { output.options().clone() } else { WriteOptions::default() };
    WriteOptions {
        overwrite: true,
        chunks: Some(output.chunks().to_vec()),
        labels: Labels::default(),
        ..storage
    }
}

/// One run of a shard.
struct ShardRun<'r> {
    shard: &'r Shard<'r>,
    checked: &'r CheckedPlan<'r>,
    site: Site,
    /// Of the whole job's functions, as they are now.
    witness: Witness,
    /// If the job has functions, the stamp that the output had when the run began. A receipt that was
    /// there already may be for other values of them.
    stamp_before: Option<u64>,
}

impl<'r> ShardRun<'r> {
    fn begin(shard: &'r Shard<'r>, checked: &'r CheckedPlan<'r>) -> Result<Self> {
        let site = Site::of(shard.output.location())?;
        let witness = Witness::of(&shard.shares.whole.arrays)?;
        let stamp_before =
            (!shard.identity.is_certain).then(|| site.content_stamp()).transpose()?;
        Ok(Self { shard, checked, site, witness, stamp_before })
    }

    /// How the whole job ended, if any shard has put its result in place.
    fn finished(&self) -> Result<Option<Finished>> {
        if self.stamp_before.is_some() && self.stamp_before == Some(self.site.content_stamp()?) {
            return Ok(None);
        }
        self.shard.identity.find_receipt(&self.site)
    }

    /// The shards that have left no part, or one of other values than this run sees.
    fn missing(&self) -> Result<Vec<usize>> {
        let Shard { identity, parts, .. } = self.shard;
        if identity.is_certain {
            return parts.missing();
        }
        let mut missing = Vec::new();
        for shard in 0..parts.count {
            let account = self.shard.readable_account(shard)?;
            if !account.is_some_and(|account| account.witness.agrees_with(&self.witness)) {
                missing.push(shard);
            }
        }
        Ok(missing)
    }

    /// Does what is left for this shard to do. Returns how the job ended, if this run merged it.
    /// `report` is of the part, and after a merge of the whole.
    fn contribute(
        &self,
        report: &mut Report,
        monitor: &mut Monitor<'_>,
    ) -> Result<Option<Finished>> {
        if self.finished()?.is_some() {
            return Ok(None);
        }
        *report = self.compute_part(monitor)?;
        if !self.missing()?.is_empty() {
            return Ok(None);
        }
        let claim = Claim::take(self.shard.output.location())?;
        // Before the claim was taken, another shard may have merged the parts, or withdrawn its own.
        if self.finished()?.is_some() || !self.missing()?.is_empty() {
            return Ok(None);
        }
        let BoundPlan { plan, platform, .. } = &self.checked.bound;
        let merge = || Report::with_traffic_of(|| self.shard.merge(platform, &claim, monitor));
        *report = Caller::current().with_window(plan.window_bytes, 1).enter(merge)?;
        Ok(Some(Finished::of(report)))
    }

    /// Computes this shard's part and leaves its note, unless the part or the whole is known to be there.
    fn compute_part(&self, monitor: &mut Monitor<'_>) -> Result<Report> {
        let Shard { index, output, identity, parts, part, session, .. } = self.shard;
        let location = output.location();
        if parts.begin()? {
            log::warn!(
                "{location} also has shards of another job, or of older inputs; those do not count for this one"
            );
        }
        let _turn = parts.claim(*index)?;
        if !identity.is_certain && parts.note(*index)?.is_some() {
            // The part may be of other values, so it goes; but not while another shard is merging it.
            let _merge = Claim::take(location)?;
            parts.withdraw(*index)?;
        }
        let mut report = Report::new();
        if parts.note(*index)?.is_some() || self.finished()?.is_some() {
            return Ok(report);
        }
        if let Some(part) = part {
            report = resume::run(session, self.checked, part, monitor)?;
            // Only the whole is judged, by the merge.
            report.set_warning(None);
        }
        let account = Account::new(&report, self.witness.clone());
        parts.finish(*index, &serde_json::to_vec(&account).map_err(Error::caused_by)?)?;
        Ok(report)
    }
}
