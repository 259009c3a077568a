//! One shard of a job that many processes share through a file system. None waits for another:
//! each writes its part, and whichever then finds them all there puts the result in place.

mod account;
mod cut;
mod mosaic;
mod scaling;

use std::time::Instant;

use einstream_store::{Claim, Destination, Shards, Site, WriteOptions, fingerprint};

use crate::accuracy::{self, Tolerance};
use crate::plan::Target;
use crate::resume::{self, Identity};
use crate::settings::{Planned, Settings};
use crate::{DType, Einsum, Error, ErrorKind, Plan, Precision, Report, Result, Tensor};
use account::Account;
use cut::Shares;

pub struct Shard<'a> {
    index: usize,
    shares: Shares<'a>,
    parts: Shards,
    /// Where this shard's part goes, if it has one.
    own: Option<Destination>,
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
    let (identity, shares) =
        (Identity::of(&settings, result, &site, &whole), Shares::new(result, &chunks, count));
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
    let part = shares.part(index, sum_type)?.map(|part| match part.dtype().numpy_kind() {
        // Zarr has no such type.
        None => part.astype(DType::F32),
        Some(_) => part,
    });
    let own = part
        .as_ref()
        .map(|part| Destination::new(&parts.part(index), part.dtype(), part.shape(), &options))
        .transpose()?;
    let part = part.unwrap_or_else(|| result.number(0.0));
    let output = match &own {
        Some(own) => {
            settings.basis =
                settings.resume.then(|| resume::basis_at(&settings, &part, own)).flatten();
            own.info().clone()
        }
        None => Destination::describe(part.dtype(), &[], &WriteOptions::default())?,
    };
    let planned = settings.plan(&part, output, 0)?;
    Ok(Plan::new(
        planned,
        Target::Shard(Box::new(Shard { index, shares, parts, own, whole, identity, tolerance })),
        settings,
    ))
}

impl Shard<'_> {
    /// Forgets all earlier runs of the job, finished or not.
    pub fn restart(&self) -> Result<()> {
        let site = Site::of(self.whole.location())?;
        self.parts.clear(true);
        [false, true]
            .into_iter()
            .try_for_each(|missed| site.revoke(self.identity.receipt(missed).job))
    }

    pub fn run(&self, settings: &mut Settings<'_>, planned: &Planned<'_>) -> Result<Report> {
        let (site, mut report) = (Site::of(self.whole.location())?, Report::new());
        let mut attempt = || {
            if self.identity.finished(&site).is_some() {
                return Ok(());
            }
            if self.parts.begin()? {
                let location = self.whole.location();
                log::warn!(
                    "{location} also has shards of another job, or of older inputs; those do not count for this one"
                );
            }
            let turn = self.parts.claim(self.index)?;
            if self.parts.note(self.index).is_none() && self.identity.finished(&site).is_none() {
                if let Some(own) = &self.own {
                    report = Report { warning: None, ..resume::run(settings, planned, own)? };
                }
                let note = serde_json::to_vec(&Account::of(&report)).map_err(Error::caused_by)?;
                self.parts.finish(self.index, &note)?;
            }
            drop(turn);
            if self.parts.missing().is_empty() {
                report = self.merge(settings, planned)?;
            }
            Ok::<(), Error>(())
        };
        let outcome = attempt();
        (report.threads, report.backend) =
            (planned.stages.threads, planned.platform.basis.backend.clone());
        report.missing_shards = Some(match (self.identity.finished(&site), outcome) {
            // Whatever went wrong came of another shard's finishing first.
            (Some(missed), _) => {
                self.parts.clear(false);
                report.warning = report
                    .warning
                    .or(missed.then(|| resume::missed_warning(self.whole.location())));
                return Ok(Report { missing_shards: Some(Vec::new()), ..report });
            }
            // Another process is at this shard, or at the merge.
            (None, Err(error)) if error.kind() != ErrorKind::Busy => return Err(error),
            // Until the merge is done, this shard stands for what is left.
            (None, _) => {
                Some(self.parts.missing()).filter(|own| !own.is_empty()).unwrap_or(vec![self.index])
            }
        });
        Ok(report)
    }

    /// Puts the result in place, unless another shard has.
    fn merge(&self, settings: &mut Settings<'_>, planned: &Planned<'_>) -> Result<Report> {
        let (start, claim) = (Instant::now(), Claim::take(self.whole.location())?);
        let mut report = Report::new();
        if self.identity.finished(claim.site()).is_some() {
            return Ok(report);
        }
        let account = |shard| {
            let note = self
                .parts
                .note(shard)
                .and_then(|note| serde_json::from_slice::<Account>(&note).ok());
            note.ok_or_else(|| {
                Error::new(
                    ErrorKind::Io,
                    format!(
                        "the note of shard {shard} is damaged; remove {}",
                        self.parts.part(shard).path().with_extension("done").display()
                    ),
                )
            })
        };
        let accounts = (0..self.parts.count).map(account).collect::<Result<Vec<_>>>()?;
        accounts.iter().for_each(|own| own.add_to(&mut report));
        let blocks: Vec<_> = (0..self.parts.count)
            .filter_map(|shard| Some((self.shares.block(shard)?, self.parts.part(shard))))
            .collect();
        let (info, slices_sum) = (self.whole.info(), self.shares.cut.slices_sum);
        let joined = (slices_sum || !self.whole.adopts()).then(|| {
            let parts = blocks
                .iter()
                .map(|(block, place)| Ok((block.clone(), Tensor::open(place)?)))
                .collect::<Result<Vec<_>>>()?;
            match slices_sum {
                true => parts[1..].iter().try_fold(parts[0].1.clone(), |sum, part| &sum + &part.1),
                false => Ok(mosaic::join(&info.shape, parts)),
            }
        });
        let joined = joined.transpose()?;
        if let Some(tolerance) = self.tolerance {
            let norm = |sum: &Tensor<'_>| {
                let norm = sum.norm(&Vec::from_iter(0..info.shape.len()))?;
                let job = Einsum::from(norm).memory(settings.budget_bytes());
                let outcome = job.threads(settings.threads()?).compute()?;
                outcome.tensor.to_vec::<f64>().map(|own| own[0])
            };
            let mut verdict = account::verdict(
                &accounts,
                joined.as_ref().filter(|_| slices_sum).map(norm).transpose()?,
            );
            if slices_sum {
                verdict.add_storage_error(info);
            }
            (report.error_estimate, report.warning) = accuracy::judge(
                &verdict,
                tolerance,
                settings.precision.is_none_or(|own| own == Precision::F64),
                info.dtype,
            );
        }

        claim.clear();
        let sink = self.whole.begin(&claim, false)?;
        if let Some(joined) = joined {
            let mut plain = Settings {
                memory: settings.memory,
                threads: settings.threads,
                scratch: settings.scratch.clone(),
                progress: settings.progress.take(),
                held_share: Some(1.0),
                ..Settings::default()
            };
            let copy = plain.plan_on(
                &planned.platform,
                &joined.astype(info.dtype),
                info.clone(),
                0,
                Default::default(),
            )?;
            let own = plain.run_bare(
                &copy,
                einstream_runtime::Output::Sink(&*sink, None),
                Some(einstream_store::folder_of(self.whole.location().path())),
            )?;
            Account::of(&Report { seconds: 0.0, ..own }).add_to(&mut report);
        } else {
            blocks.iter().try_for_each(|(block, place)| sink.adopt(place.path(), block))?;
        }
        let (receipt, replaced) =
            (self.identity.receipt(report.warning.is_some()), resume::replaced(&self.whole));
        sink.commit(&|aside| claim.site().issue(aside, Some(receipt), replaced, true))?;
        self.parts.clear(true);
        Ok(Report { seconds: report.seconds + start.elapsed().as_secs_f64(), ..report })
    }
}
