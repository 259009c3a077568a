//! The runs that one job with a tolerance is made of. They share its budget, threads and report.

use std::ops::Range;
use std::path::Path;

use einstream_plan::Rungs;
use einstream_runtime::Output;
use einstream_store::{Sink, Source};
use einstream_tensor::{ArrayInfo, Block, Layout, Medium, Region, View, ViewMut};

#[allow(unused_imports)]
use super::prelude::*;

pub struct Jobs<'a, 's> {
    settings: &'a Session,
    monitor: &'a mut Monitor<'s>,
    platform: Platform,
    reserved_bytes: usize,
    folder: Option<&'a Path>,
    /// What they have cost so far.
    pub report: Report,
}

/// What has been written to a sink; with none, an array that is only planned on.
struct Written<'a>(Option<&'a dyn Sink>, ArrayInfo);

impl Source for Written<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.1
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.0
            .ok_or_else(|| Error::request("the result is not written yet"))?
            .read_back(region, into, workspace)
    }
}

/// What `output` holds.
pub fn contents<'a>(output: &'a Output<'_>) -> Result<Tensor<'a>> {
    match output {
        Output::Memory(view) => Tensor::from_bytes(&*view.bytes, view.layout.clone()),
        &Output::Sink(sink, _) => Ok(Tensor::from_source(Written(Some(sink), sink.info().clone()))),
    }
}

/// A stand-in for [`contents`], for planning.
pub fn unwritten<'a>(info: &ArrayInfo) -> Tensor<'a> {
    Array::stand_in(info).into()
}

/// A box of a sink, which begins where a chunk does.
struct Window<'a>(&'a dyn Sink, Region, ArrayInfo);

impl Sink for Window<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.2
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let start = region
            .start
            .iter()
            .zip(&self.1.start)
            .map(|(within, corner)| within + corner)
            .collect();
        self.0.write(&Region { start, shape: region.shape.clone() }, data, workspace)
    }
}

impl<'a, 's> Jobs<'a, 's> {
    pub fn new(
        settings: &'a Session,
        monitor: &'a mut Monitor<'s>,
        planned: &BoundPlan<'_>,
        folder: Option<&'a Path>,
    ) -> Self {
        let (platform, reserved_bytes) = (planned.platform.clone(), planned.output.reserved_bytes);
        monitor.held_share = Some(0.0);
        Self { settings, monitor, platform, reserved_bytes, folder, report: Report::new() }
    }

    fn plan<'t>(
        &self,
        tensor: &Tensor<'t>,
        info: &ArrayInfo,
        rungs: Rungs,
    ) -> Result<BoundPlan<'t>> {
        let output =
            OutputSpec { reserved_bytes: self.reserved_bytes, ..OutputSpec::new(info.clone()) };
        self.settings.plan(&self.platform, &tensor.computation(), output, rungs)
    }

    /// Returns the time of each step.
    fn run(&mut self, planned: &BoundPlan<'_>, output: Output<'_>) -> Result<Report> {
        let (own, all) =
            (self.settings.run(planned, output, self.folder, self.monitor)?, &mut self.report);
        (all.flops, all.peak_memory) =
            (all.flops + own.flops, all.peak_memory.max(own.peak_memory));
        (all.bytes_read, all.bytes_written) =
            (all.bytes_read + own.bytes_read, all.bytes_written + own.bytes_written);
        (all.tiles_skipped, all.tiles_reused) =
            (all.tiles_skipped + own.tiles_skipped, all.tiles_reused + own.tiles_reused);
        all.wait_seconds += own.wait_seconds;
        Ok(own)
    }

    /// Runs `body` with `bytes` less of the budget.
    pub fn holding<T>(
        &mut self,
        bytes: usize,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.reserved_bytes += bytes;
        let outcome = body(self);
        self.reserved_bytes -= bytes;
        outcome
    }

    /// The predicted time for `tensor` in `f64`.
    pub fn seconds(&self, tensor: &Tensor<'_>, info: &ArrayInfo) -> f64 {
        self.plan(tensor, info, Rungs::WIDE)
            .map_or(f64::INFINITY, |planned| planned.plan.totals.seconds)
    }

    /// Computes the whole result for the first time, which is what progress is shown of.
    pub fn main(
        &mut self,
        result: &Tensor<'_>,
        like: &BoundPlan<'_>,
        rungs: Rungs,
        output: &mut Output<'_>,
    ) -> Result<Vec<Step>> {
        let planned = self.plan(result, &like.output.info, rungs)?;
        let output = match output {
            Output::Memory(view) => {
                Output::Memory(ViewMut { bytes: view.bytes, layout: view.layout.clone() })
            }
            &mut Output::Sink(sink, journal) => Output::Sink(sink, journal),
        };
        self.monitor.held_share = None;
        let seconds = self.run(&planned, output)?;
        self.monitor.held_share = Some(1.0);
        Ok(report::measured_steps(&planned.plan, &seconds))
    }

    /// Computes the result again: all of it, or a range of one axis.
    pub fn redo(
        &mut self,
        result: &Tensor<'_>,
        part: Option<(usize, Range<usize>)>,
        rungs: Rungs,
        output: &mut Output<'_>,
    ) -> Result<Vec<Step>> {
        let (mut region, mut tensor) = (Region::whole(result.shape()), result.clone());
        if let Some((axis, range)) = part {
            (region.start[axis], region.shape[axis]) = (range.start, range.len());
            tensor = tensor.slice(axis, range, 1)?;
        }
        let window;
        let (info, output) = match output {
            Output::Memory(view) => (
                ArrayInfo::strided(view.layout.slice(&region), Medium::Memory),
                Output::Memory(view.slice(&region)),
            ),
            &mut Output::Sink(sink, _) => {
                let layout = sink.info().layout.as_ref().map(|layout| layout.slice(&region));
                let info = ArrayInfo { shape: region.shape.clone(), layout, ..sink.info().clone() };
                window = Window(sink, region, info.clone());
                (info, Output::Sink(&window, None))
            }
        };
        let planned = self.plan(&tensor, &info, rungs)?;
        self.run(&planned, output).map(|seconds| report::measured_steps(&planned.plan, &seconds))
    }

    /// A small tensor, computed into memory.
    pub fn computed<'t>(&mut self, tensor: &Tensor<'_>, rungs: Rungs) -> Result<Tensor<'t>> {
        let dtype = if rungs.is_wide {
            DType::promote([tensor.dtype(), DType::F64])
        } else {
            tensor.dtype()
        };
        let layout = Layout::row_major(dtype, tensor.shape());
        let mut bytes = Block::new(einstream_tensor::checked_bytes(dtype, tensor.shape())?)?;
        self.holding(bytes.len(), |jobs| {
            let planned =
                jobs.plan(tensor, &ArrayInfo::strided(layout.clone(), Medium::Memory), rungs)?;
            jobs.run(
                &planned,
                Output::Memory(ViewMut { bytes: &mut bytes, layout: layout.clone() }),
            )
        })?;
        Tensor::from_bytes(bytes, layout)
    }

    /// The elements of a small real tensor.
    pub fn values(&mut self, tensor: &Tensor<'_>) -> Result<Vec<f64>> {
        Ok(self.computed(tensor, Rungs::WIDE)?.as_slice().unwrap_or_default().into())
    }

    /// The Frobenius norm, also where squares would overflow or vanish.
    pub fn norm(&mut self, tensor: &Tensor<'_>) -> Result<f64> {
        let (tensor, axes) = (tensor.widened(), (0..tensor.shape().len()).collect::<Vec<_>>());
        let plain = self.values(&tensor.norm(&axes)?)?[0];
        let gain = match plain {
            ..1e-130 => 2f64.powi(600),
            f64::INFINITY => 2f64.powi(-600),
            _ => return Ok(plain),
        };
        Ok(self.values(&(&tensor * gain)?.norm(&axes)?)?[0] / gain)
    }
}
