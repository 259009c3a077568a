//! One shard of a job that many processes share through a file system. None waits for another:
//! each writes its part, and whichever then finds them all there puts the result in place.

mod account;
mod cut;
mod merge;
mod mosaic;
mod scaling;

use einstream_store::{Claim, Destination, Shards, Site, WriteOptions, content_stamp, fingerprint};

use crate::accuracy::Tolerance;
use crate::identity::Identity;
use crate::plan::Target;
use crate::settings::{Planned, Settings, within_budget};
use crate::witness::Witness;
use crate::{DType, Error, ErrorKind, Plan, Precision, Report, Result, Tensor, resume};
use account::Account;
use cut::Shares;

pub struct Shard<'a> {
    index: usize,
    shares: Shares<'a>,
    parts: Shards,
    /// Where this shard's part goes, if it has one.
    part: Option<Destination>,
    /// The type that parts are stored in.
    part_type: DType,
    whole: Destination,
    identity: Identity,
    tolerance: Option<Tolerance>,
}

fn check_count(index: usize, count: usize) -> Result<()> {
    match count {
        1..=Shards::MAX_COUNT if index < count => Ok(()),
        1..=Shards::MAX_COUNT => Err(Error::request(format!(
            "there is no shard {index} of {count}; they are numbered from 0 to {}",
            count - 1
        ))),
        _ => Err(Error::request(format!(
            "a job has from 1 to {} shards or workers, not {count}",
            Shards::MAX_COUNT
        ))),
    }
}

/// Plans the shard `index` of `count`. `open` gives the output, if it may be replaced or not.
pub fn plan<'a>(
    mut settings: Settings<'a>,
    result: &Tensor<'a>,
    (index, count): (usize, usize),
    (open, overwrite): (&dyn Fn(bool) -> Result<Box<Destination>>, bool),
) -> Result<Plan<'a>> {
    check_count(index, count)?;
    let whole = *open(true)?;
    let (site, chunks) = (Site::of(whole.location())?, whole.chunks());
    let (identity, shares) = (
        Identity::of(&settings, result, &site, &whole),
        Shares::new(result, &chunks, count, &settings.interrupt),
    );
    if settings.resume || identity.is_certain {
        identity.check_decidable(&site, whole.location())?;
    }
    if let Err(refusal) = open(overwrite) {
        identity.finished(&site).ok_or(refusal)?;
    }
    let boxes: Vec<_> = shares
        .cut
        .boxes
        .iter()
        .map(|own| own.as_ref().map(|own| (&own.start, &own.shape)))
        .collect();
    let parts = Shards::of(&site, fingerprint(&(identity.hash(), boxes)), count);

    // Blocks that meet these meet the tolerance together. Partial sums may cancel, so they stay wide.
    let (tolerance, mut sum_type) = (settings.tolerance, result.dtype().arithmetic());
    if let Some(own) = &mut settings.tolerance {
        own.atol /= (count as f64).sqrt();
        if shares.cut.slices_sum && !sum_type.is_exact() {
            sum_type = DType::promote([sum_type, DType::F64]);
            settings.precision.get_or_insert(Precision::F64);
        }
    }
    let mut options = WriteOptions { overwrite: true, ..WriteOptions::default() };
    if whole.adopts() && !shares.cut.slices_sum {
        options = WriteOptions { overwrite: true, ..whole.options().clone() };
    }
    options.chunks = Some(chunks.to_vec());
    let part_type = if shares.cut.slices_sum { sum_type } else { result.dtype() };
    // Zarr has no type that numpy lacks.
    let part_type = if part_type.numpy_kind().is_some() { part_type } else { DType::F32 };
    let tensor = shares.part(index, sum_type)?.map(|tensor| tensor.astype(part_type));
    let part = tensor
        .as_ref()
        .map(|tensor| Destination::new(&parts.part(index), part_type, tensor.shape(), &options))
        .transpose()?;
    let tensor = tensor.unwrap_or_else(|| result.number(0.0));
    let output = match &part {
        Some(part) => {
            settings.basis =
                settings.resume.then(|| resume::basis_at(&settings, &tensor, part)).flatten();
            part.info().clone()
        }
        None => Destination::describe(tensor.dtype(), &[], &WriteOptions::default())?,
    };
    let shard = Shard { index, shares, parts, part, part_type, whole, identity, tolerance };
    // Any shard may turn out to be the last.
    let planned = within_budget(settings.budget_bytes(), |budget_bytes| {
        let planned = settings.plan_under(budget_bytes, &tensor, output.clone(), 0)?;
        shard.check_merge_fits(&settings, &planned.platform)?;
        Ok(planned)
    })?;
    Ok(Plan::new(planned, Target::Shard(Box::new(shard)), settings))
}

impl Shard<'_> {
    /// Forgets all earlier runs of the job, finished or not.
    pub fn restart(&self) -> Result<()> {
        let site = Site::of(self.whole.location())?;
        self.parts.clear(true);
        [false, true].into_iter().try_for_each(|missed| site.revoke(self.identity.receipt(missed)))
    }

    /// The shards that have left no part, or one of other values than `witness` has.
    fn missing(&self, witness: &Witness) -> Vec<usize> {
        if self.identity.is_certain {
            return self.parts.missing();
        }
        let is_there = |&shard: &usize| {
            self.account(shard).is_ok_and(|account| account.witness.agrees_with(witness))
        };
        (0..self.parts.count).filter(|shard| !is_there(shard)).collect()
    }

    /// What a shard that is done has noted.
    fn account(&self, shard: usize) -> Result<Account> {
        let account = self.parts.note(shard).and_then(|note| serde_json::from_slice(&note).ok());
        account.ok_or_else(|| {
            let note = self.parts.part(shard).path().with_extension("done");
            Error::new(
                ErrorKind::Io,
                format!("the note of shard {shard} is damaged; remove {}", note.display()),
            )
        })
    }

    /// Computes this shard's part, unless it is known to be there or `is_finished` says that the whole is.
    fn compute_part(
        &self,
        settings: &mut Settings<'_>,
        planned: &Planned<'_>,
        witness: &Witness,
        is_finished: &dyn Fn() -> bool,
    ) -> Result<Report> {
        let location = self.whole.location();
        if self.parts.begin()? {
            log::warn!(
                "{location} also has shards of another job, or of older inputs; those do not count for this one"
            );
        }
        let _turn = self.parts.claim(self.index)?;
        if !self.identity.is_certain && self.parts.note(self.index).is_some() {
            // Not while another shard is merging it.
            let _merge = Claim::take(location)?;
            self.parts.withdraw(self.index)?;
        }
        let mut report = Report::new();
        if self.parts.note(self.index).is_none() && !is_finished() {
            if let Some(part) = &self.part {
                report = Report { warning: None, ..resume::run(settings, planned, part)? };
            }
            let note = serde_json::to_vec(&Account::of(&report).seeing(witness))
                .map_err(Error::caused_by)?;
            self.parts.finish(self.index, &note)?;
        }
        Ok(report)
    }

    pub fn run(&self, settings: &mut Settings<'_>, planned: &Planned<'_>) -> Result<Report> {
        let site = Site::of(self.whole.location())?;
        let witness = &Witness::of(&self.shares.result.graph().1)?;
        // A receipt that was there before may be for other values of a function.
        let before = (!self.identity.is_certain).then(|| content_stamp(site.place()));
        let finished = || {
            let is_old = before.is_some_and(|before| before == content_stamp(site.place()));
            self.identity.find_receipt(&site).filter(|_| !is_old)
        };
        let is_finished = &|| finished().is_some();
        let mut report = Report::new();
        let mut attempt = || {
            if !is_finished() {
                report = self.compute_part(settings, planned, witness, is_finished)?;
                if self.missing(witness).is_empty() {
                    let claim = Claim::take(self.whole.location())?;
                    if !is_finished() && self.missing(witness).is_empty() {
                        report = self.merge(settings, &planned.platform, &claim)?;
                        return Ok(Some(report.warning.is_some()));
                    }
                }
            }
            Ok::<_, Error>(None)
        };
        let outcome = attempt();
        report.threads = planned.stages.threads;
        report.backend.clone_from(&planned.platform.basis.backend);
        let merged = outcome.as_ref().ok().copied().flatten();
        // Whatever went wrong then came of another shard's finishing first.
        if let Some(missed) = merged.or_else(finished) {
            self.parts.clear(false);
            let warning =
                report.warning.or(missed.then(|| resume::missed_warning(self.whole.location())));
            return Ok(Report { warning, missing_shards: Some(Vec::new()), ..report });
        }
        // If it is busy, another process is at this shard or at the merge.
        if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::Busy) {
            return Err(error);
        }
        // Until the merge is done, this shard stands for what is left.
        let missing = Some(self.missing(witness)).filter(|missing| !missing.is_empty());
        Ok(Report { missing_shards: Some(missing.unwrap_or(vec![self.index])), ..report })
    }
}
