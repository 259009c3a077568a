//! Putting the parts together, which the last shard does.

use std::path::Path;
use std::time::Instant;

use einstream_plan::Rungs;
use einstream_runtime::Output;
use einstream_store::bytes::visit_together;
use einstream_store::{Claim, folder_of};
use einstream_tensor::{
    ArrayInfo, DType, Layout, Medium, Precision, Region, Result, SIEVE_BYTES, ViewMut,
};

use super::Shard;
use super::account::{self, Account};
use super::mosaic::{Mosaic, Part};
use crate::accuracy;
use crate::array::Array;
use crate::options::Tolerance;
use crate::report::Report;
use crate::resume::Finished;
use crate::session::{BoundPlan, Monitor, OutputSpec, Platform, Session};
use crate::tensor::Tensor;

/// The most that the list of a part's files takes for each.
const INDEX_BYTES_PER_CHUNK: usize = 32;

impl Shard<'_> {
    /// Puts the result in place, and gives the report of all the shards. All the parts must be there.
    pub(super) fn merge(
        &self,
        platform: &Platform,
        claim: &Claim,
        monitor: &mut Monitor<'_>,
    ) -> Result<Report> {
        let start = Instant::now();
        let session = self.merging_session();
        monitor.held_share = Some(1.0);
        let shards = Vec::from_iter(0..self.parts.count);
        let accounts = visit_together(&shards, self.output.location().is_remote(), |&shard| {
            self.account(shard)
        })?;
        let mut report = Report::new();
        for account in &accounts {
            account.add_to(&mut report);
        }

        let joined = self.joined(|shard, _| Array::open(&self.parts.part(shard), false))?;
        if let Some(tolerance) = self.tolerance {
            let norm = match &joined {
                Some(joined) if self.rounds() => Some(self.norm(platform, joined, monitor)?),
                _ => None,
            };
            self.judge(tolerance, &accounts, norm, &mut report);
        }

        claim.clear();
        let sink = self.output.begin(claim, false)?;
        if let Some(joined) = joined {
            let copy = self.plan_copy(platform, &joined)?;
            let output = Output::Sink(&*sink, None);
            let copied = session.run(&copy, output, Some(self.folder()), monitor)?;
            // Its time is added below, and not weighed against that of the slowest shard.
            Account::new(&Report { seconds: 0.0, ..copied }, Default::default())
                .add_to(&mut report);
            accuracy::note_dropped(&mut report, &self.output, self.tolerance);
        } else {
            for (shard, region) in self.regions() {
                sink.adopt(self.parts.part(shard).path(), &region)?;
            }
        }
        let receipt = self.identity.receipt(Finished::of(&report));
        claim.publish_with_receipt(sink, receipt, true, None)?;
        // The result is in place, and parts that stay do it no harm.
        _ = self.parts.clear(true);
        report.seconds += start.elapsed().as_secs_f64();
        Ok(report)
    }

    /// Plans the merge on stand-ins for the parts, so that a budget is refused before any work is done.
    pub(super) fn check_merge_fits(&self, platform: &Platform) -> Result<()> {
        let chunks = self.output.chunks();
        let chunk_bytes = chunks.iter().product::<usize>() * self.part_type.size();
        let stand_in = |_, region: &Region| {
            let chunk_count = Region::whole(&region.shape).cells(&chunks).len();
            Ok(Array::stand_in(&ArrayInfo {
                workspace_bytes: SIEVE_BYTES.min(chunk_bytes),
                index_bytes: INDEX_BYTES_PER_CHUNK * chunk_count,
                chunks: Some(chunks.clone()),
                link: self.output.info().link,
                ..ArrayInfo::new(self.part_type, &region.shape, Medium::Plain)
            }))
        };
        let Some(joined) = self.joined(stand_in)? else { return Ok(()) };
        self.plan_copy(platform, &joined)?;
        if self.tolerance.is_some() && self.rounds() {
            self.plan_norm(platform, &joined)?;
        }
        Ok(())
    }

    /// Merging only copies and adds, so it has no precision and no check of its own.
    fn merging_session(&self) -> Session {
        self.session.with_options(self.session.options().without_accuracy())
    }

    fn folder(&self) -> &Path {
        folder_of(self.output.location().path())
    }

    /// The shards that have a part, each with the box of the result that it gives or adds to.
    fn regions(&self) -> impl Iterator<Item = (usize, Region)> {
        (0..self.parts.count).filter_map(|shard| Some((shard, self.shares.region(shard)?)))
    }

    /// The result, from the parts that `open` gives; `None` if the output takes their chunks as they are.
    fn joined(
        &self,
        open: impl Fn(usize, &Region) -> Result<Array<'static>>,
    ) -> Result<Option<Tensor<'static>>> {
        if !self.shares.slices_sum() && self.output.adopts() {
            return Ok(None);
        }
        let mut parts = Vec::new();
        for (shard, region) in self.regions() {
            parts.push(Part { array: open(shard, &region)?, region });
        }
        let whole = self.output.info();
        let joined = if self.shares.slices_sum() {
            let mut terms = parts.into_iter().map(|part| Tensor::from(part.array));
            let first = terms.next().expect("the first shard has a part");
            terms.try_fold(first, |sum, term| &sum + term)?
        } else {
            Tensor::from_source(Mosaic::new(&whole.shape, parts))
        };
        Ok(Some(joined.astype(whole.dtype)))
    }

    /// Whether the merge rounds, so that the shards' own checks do not cover the result.
    fn rounds(&self) -> bool {
        self.shares.slices_sum() || self.part_type != self.output.info().dtype
    }

    fn plan_copy(
        &self,
        platform: &Platform,
        joined: &Tensor<'static>,
    ) -> Result<BoundPlan<'static>> {
        let output = OutputSpec::new(self.output.info().clone());
        self.merging_session().plan(platform, &joined.computation(), output, Rungs::default())
    }

    fn plan_norm(
        &self,
        platform: &Platform,
        joined: &Tensor<'static>,
    ) -> Result<BoundPlan<'static>> {
        let all_axes: Vec<usize> = (0..joined.shape().len()).collect();
        let norm = joined.widened().norm(&all_axes)?;
        let output = OutputSpec::in_memory(Layout::row_major(DType::F64, &[]), 0);
        self.merging_session().plan(platform, &norm.computation(), output, Rungs::default())
    }

    fn norm(
        &self,
        platform: &Platform,
        joined: &Tensor<'static>,
        monitor: &mut Monitor<'_>,
    ) -> Result<f64> {
        let bound = self.plan_norm(platform, joined)?;
        let mut norm = 0.0_f64;
        let layout = Layout::row_major(DType::F64, &[]);
        let output = Output::Memory(ViewMut { bytes: bytemuck::bytes_of_mut(&mut norm), layout });
        self.merging_session().run(&bound, output, Some(self.folder()), monitor)?;
        Ok(norm)
    }

    /// Says in `report` what the error of the whole is, and warns if it misses `tolerance`. `norm` is
    /// the result's, if the merge has rounded it.
    fn judge(
        &self,
        tolerance: Tolerance,
        accounts: &[Account],
        norm: Option<f64>,
        report: &mut Report,
    ) {
        let whole = self.output.info();
        let mut verdict = account::verdict(accounts, norm);
        if norm.is_some() {
            verdict.add_storage_error(whole);
        }
        let forced = self.session.options().precision;
        let is_wide = forced.is_none_or(|precision| precision == Precision::F64);
        let (estimate, warning) = accuracy::judge(&verdict, tolerance, is_wide, whole.dtype);
        report.error_estimate = estimate;
        report.error_figures = verdict.figures();
        report.set_warning(warning);
    }
}
