//! Putting the parts together, which the last shard does.

use std::time::Instant;

use einstream_plan::Rungs;
use einstream_runtime::Output;
use einstream_store::{Claim, folder_of};
use einstream_tensor::{ArrayInfo, Layout, Medium, Region, SIEVE_BYTES, ViewMut};

use super::account::{self, Account};
use super::{Shard, mosaic};
use crate::accuracy::{self, Tolerance};
use crate::settings::{Planned, Platform, Settings};
use crate::{DType, Precision, Report, Result, Tensor};

/// The most that the list of a part's files takes for each.
const INDEX_BYTES_PER_CHUNK: usize = 32;

/// The settings for merging, which only copies and adds.
fn plain<'a>(settings: &Settings<'_>) -> Settings<'a> {
    Settings {
        memory: settings.memory,
        threads: settings.threads,
        scratch: settings.scratch.clone(),
        interrupt: settings.interrupt.clone(),
        held_share: Some(1.0),
        ..Settings::default()
    }
}

impl Shard<'_> {
    /// The shards that have a part, each with the box of the result that it gives or adds to.
    fn blocks(&self) -> impl Iterator<Item = (usize, Region)> {
        (0..self.parts.count).filter_map(|shard| Some((shard, self.shares.block(shard)?)))
    }

    /// The result, from the parts that `open` gives; `None` if the output takes their chunks as they are.
    fn joined(
        &self,
        open: impl Fn(usize, &Region) -> Result<Tensor<'static>>,
    ) -> Result<Option<Tensor<'static>>> {
        let info = self.whole.info();
        if !self.shares.cut.slices_sum && self.whole.adopts() {
            return Ok(None);
        }
        let parts =
            self.blocks().map(|(shard, block)| open(shard, &block).map(|part| (block, part)));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let joined = if self.shares.cut.slices_sum {
            parts[1..].iter().try_fold(parts[0].1.clone(), |sum, (_, part)| &sum + part)?
        } else {
            mosaic::join(&info.shape, parts)
        };
        Ok(Some(joined.astype(info.dtype)))
    }

    /// Whether the merge rounds, so that the shards' own checks do not cover the result.
    fn rounds(&self) -> bool {
        self.shares.cut.slices_sum || self.part_type != self.whole.info().dtype
    }

    fn plan_norm(
        settings: &Settings<'_>,
        platform: &Platform,
        joined: &Tensor<'static>,
    ) -> Result<Planned<'static>> {
        let norm = joined.widened().norm(&Vec::from_iter(0..joined.shape().len()))?;
        let output = ArrayInfo::strided(Layout::row_major(DType::F64, &[]), Medium::Memory);
        plain(settings).plan_on(platform, &norm, output, 0, Rungs::default())
    }

    /// Plans the merge on stand-ins for the parts, so that a budget is refused before any work is done.
    pub(super) fn check_merge_fits(
        &self,
        settings: &Settings<'_>,
        platform: &Platform,
    ) -> Result<()> {
        let chunks = self.whole.chunks();
        let stand_in = |_, block: &Region| {
            let info = ArrayInfo {
                workspace_bytes: SIEVE_BYTES
                    .min(chunks.iter().product::<usize>() * self.part_type.size()),
                index_bytes: INDEX_BYTES_PER_CHUNK
                    * Region::whole(&block.shape).cells(&chunks).len(),
                chunks: Some(chunks.clone()),
                ..ArrayInfo::new(self.part_type, &block.shape, Medium::Plain)
            };
            Ok(accuracy::unwritten(&info))
        };
        let Some(joined) = self.joined(stand_in)? else { return Ok(()) };
        plain(settings).plan_on(
            platform,
            &joined,
            self.whole.info().clone(),
            0,
            Rungs::default(),
        )?;
        if self.tolerance.is_some() && self.rounds() {
            Self::plan_norm(settings, platform, &joined)?;
        }
        Ok(())
    }

    /// The error of the whole, and the warning if it misses `tolerance`. `norm` is the result's, if
    /// the merge has rounded it.
    fn judge(
        &self,
        settings: &Settings<'_>,
        tolerance: Tolerance,
        accounts: &[Account],
        norm: Option<f64>,
    ) -> (Option<f64>, Option<String>) {
        let mut verdict = account::verdict(accounts, norm);
        if norm.is_some() {
            verdict.add_storage_error(self.whole.info());
        }
        let is_wide = settings.precision.is_none_or(|precision| precision == Precision::F64);
        accuracy::judge(&verdict, tolerance, is_wide, self.whole.info().dtype)
    }

    /// Puts the result in place. All the parts must be there.
    pub(super) fn merge(
        &self,
        settings: &mut Settings<'_>,
        platform: &Platform,
        claim: &Claim,
    ) -> Result<Report> {
        let start = Instant::now();
        let folder = Some(folder_of(self.whole.location().path()));
        let mut merging = Settings { progress: settings.progress.take(), ..plain(settings) };
        let mut report = Report::new();
        let accounts =
            (0..self.parts.count).map(|shard| self.account(shard)).collect::<Result<Vec<_>>>()?;
        accounts.iter().for_each(|account| account.add_to(&mut report));
        let joined = self.joined(|shard, _| Tensor::open(self.parts.part(shard)))?;
        if let Some(tolerance) = self.tolerance {
            let measure = |joined| {
                let planned = Self::plan_norm(settings, platform, joined)?;
                let mut norm = 0.0_f64;
                let view = ViewMut {
                    bytes: bytemuck::bytes_of_mut(&mut norm),
                    layout: Layout::row_major(DType::F64, &[]),
                };
                merging.run_bare(&planned, Output::Memory(view), folder).map(|_| norm)
            };
            let norm = joined.as_ref().filter(|_| self.rounds()).map(measure).transpose()?;
            (report.error_estimate, report.warning) =
                self.judge(settings, tolerance, &accounts, norm);
        }

        claim.clear();
        let sink = self.whole.begin(claim, false)?;
        if let Some(joined) = joined {
            let copy = merging.plan_on(
                platform,
                &joined,
                self.whole.info().clone(),
                0,
                Rungs::default(),
            )?;
            let copied = merging.run_bare(&copy, Output::Sink(&*sink, None), folder)?;
            Account::of(&Report { seconds: 0.0, ..copied }).add_to(&mut report);
        } else {
            self.blocks()
                .try_for_each(|(shard, block)| sink.adopt(self.parts.part(shard).path(), &block))?;
        }
        let receipt = self.identity.receipt(report.warning.is_some());
        sink.commit(&|aside| {
            claim.check().and_then(|()| claim.site().issue(aside, receipt, true))
        })?;
        self.parts.clear(true);
        Ok(Report { seconds: report.seconds + start.elapsed().as_secs_f64(), ..report })
    }
}
