//! A job is what a user asks for: a result, where it goes, and the options.
//!
//! Each `plan_…` method of [`Job`] is for one kind of output, and gives a [`PlannedJob`], which can be
//! printed and run. Planning reads no data and changes no file. [`Together`] makes jobs of several results.

mod planned;
mod scaling;
mod together;
mod update;

use einstream_store::{Destination, Location, Sink, WriteOptions};
use einstream_tensor::{
    ArrayInfo, DType, Element, Error, ErrorKind, Layout, Medium, OptionName, Result, ViewMut,
    checked_bytes, format_shape, message,
};

use crate::accuracy::{self, CheckedPlan, Verification};
use crate::contraction::Contraction;
use crate::resume;
use crate::session::{Monitor, OutputSpec, Session};
use crate::shard::{Shard, ShardNumber};
use crate::tensor::{Number, Operand, Tensor, dense_layout};
use planned::OutputKind;
use update::Update;

pub use planned::{Outcome, PlannedJob};
pub use scaling::Scaling;
pub use together::{Place, Together};

/// A result of at most half this size is never what a budget is too small for.
const SMALL_BUDGET_BYTES: usize = 256 << 10;

/// Computing `contraction + beta * output`.
pub struct Job<'a> {
    /// What to compute.
    pub contraction: Contraction<'a>,
    /// A factor for what the output holds already, which is added. Zero adds nothing, even to a NaN.
    pub beta: Option<Number>,
    /// Whether a file that has changed since it was opened is an error, and is not opened anew. Jobs
    /// that each read a part of one file need that.
    pub keeps_versions: bool,
    /// The options.
    pub session: Session,
    /// Who hears of the run.
    pub monitor: Monitor<'a>,
    /// What else it computes, into the monitor's side outputs.
    pub side_results: Vec<Tensor<'a>>,
    /// The part of the budget that other results have taken.
    pub reserved_bytes: usize,
}

impl<'a> Job<'a> {
    /// The job of computing `contraction`, with nothing added and nobody listening.
    pub fn new(contraction: Contraction<'a>, session: Session) -> Self {
        Self {
            contraction,
            beta: None,
            keeps_versions: false,
            session,
            monitor: Monitor::default(),
            side_results: Vec::new(),
            reserved_bytes: 0,
        }
    }

    /// Plans computing the result into new memory, which counts against the budget. If it would not
    /// fit, the plan is that for writing it to a file, and cannot be run.
    pub fn plan_in_memory(mut self) -> Result<PlannedJob<'a>> {
        let result = self.take_result(None)?.computation();
        let result_bytes = checked_bytes(result.dtype(), result.shape())?;
        let options = self.session.options();
        options.check_suits_memory()?;
        let order = options.order.axes(result.shape().len());
        let layout = Layout::dense(result.dtype(), result.shape(), &order);
        let plan_in_memory = || {
            let output = OutputSpec::in_memory(layout.clone(), result_bytes);
            CheckedPlan::new(&self.session, &result, &output)
        };

        let budget_bytes = self.session.budget_bytes();
        let is_large = 2 * result_bytes > budget_bytes.max(SMALL_BUDGET_BYTES);
        if result_bytes <= budget_bytes || !is_large {
            match plan_in_memory() {
                Err(error) if error.kind() == ErrorKind::Memory && is_large => {}
                Err(error) => return Err(error),
                Ok(checked) => return Ok(self.planned(checked, OutputKind::NewMemory(layout))),
            }
        }
        let file = Destination::describe(result.dtype(), result.shape(), &options.write_options())?;
        match CheckedPlan::new(&self.session, &result, &OutputSpec::new(file)) {
            Ok(checked) => Ok(self.planned(checked, OutputKind::UnnamedFile)),
            Err(error) if error.kind() == ErrorKind::Memory => {
                // The budget that the error names must be enough for what was asked.
                let error = plan_in_memory().err().unwrap_or(error);
                let advice = message!(
                    "writing the result to a file with ",
                    OptionName::Output,
                    " takes less"
                );
                Err(error.advising(advice))
            }
            Err(error) => Err(error),
        }
    }

    /// Plans computing the result into the caller's `view`, which does not count against the budget.
    pub fn plan_into(mut self, view: ViewMut<'a>) -> Result<PlannedJob<'a>> {
        let product = self.take_product()?;
        self.plan_product_into(&product, view)
    }

    /// The same for the caller's `elements`, in the order that the options give.
    pub fn plan_into_slice<T: Element>(mut self, elements: &'a mut [T]) -> Result<PlannedJob<'a>> {
        let product = self.take_product()?;
        let shape = dense_layout::<T>(elements.len(), product.shape())?.shape;
        let order = self.session.options().order.axes(shape.len());
        let layout = Layout::dense(T::DTYPE, &shape, &order);
        let view = ViewMut { bytes: bytemuck::cast_slice_mut(elements), layout };
        self.plan_product_into(&product, view)
    }

    fn plan_product_into(self, product: &Tensor<'a>, view: ViewMut<'a>) -> Result<PlannedJob<'a>> {
        check_shape(product, &view.layout.shape)?;
        check_no_overlap(&view.layout)?;
        let Some(beta) = self.effective_beta() else {
            let result = product.astype(view.layout.dtype).computation_with(&self.side_results);
            let output = self.output_spec(ArrayInfo::strided(view.layout.clone(), Medium::Memory));
            let checked = CheckedPlan::new(&self.session, &result, &output)?;
            return Ok(self.planned(checked, OutputKind::CallersMemory(view)));
        };
        let update = Update::new(view);
        let result = add_scaled(product, beta, &Tensor::from_source(update.clone()))?.computation();
        let output = OutputSpec { is_also_read: true, ..OutputSpec::new(update.info().clone()) };
        let checked = CheckedPlan::new(&self.session, &result, &output)?;
        Ok(self.planned(checked, OutputKind::Sink(Box::new(update))))
    }

    /// Plans handing the result to `sink`, a box at a time. It is converted to the sink's type.
    pub fn plan_into_sink(mut self, sink: Box<dyn Sink + 'a>) -> Result<PlannedJob<'a>> {
        let result = self.take_result(None)?;
        check_shape(&result, &sink.info().shape)?;
        let result = result.astype(sink.info().dtype).computation();
        let checked =
            CheckedPlan::new(&self.session, &result, &OutputSpec::new(sink.info().clone()))?;
        Ok(self.planned(checked, OutputKind::Sink(sink)))
    }

    /// Plans writing the result to a file that is not named yet. The plan cannot be run.
    pub fn plan_to_unnamed_file(mut self) -> Result<PlannedJob<'a>> {
        let result = self.take_result(None)?.computation();
        let storage = self.session.options().write_options();
        let file = Destination::describe(result.dtype(), result.shape(), &storage)?;
        let checked = CheckedPlan::new(&self.session, &result, &OutputSpec::new(file))?;
        Ok(self.planned(checked, OutputKind::UnnamedFile))
    }

    /// Plans writing the result to `location`: all of it, or the part that one `shard` computes.
    pub fn plan_to(
        mut self,
        location: &Location,
        shard: Option<ShardNumber>,
    ) -> Result<PlannedJob<'a>> {
        let mut old = None;
        if self.effective_beta().is_some() {
            let opened = Tensor::open(location);
            old = Some(opened.map_err(|error| error.within("beta adds to an output that exists"))?);
        }
        let updates = old.is_some() || self.session.options().fills_array;
        let result = self.take_result(old)?;
        let storage = WriteOptions {
            updates,
            dimensions: result.dimensions(),
            ..self.session.options().write_options()
        };
        let result = result.computation_with(&self.side_results);
        let destination = |overwrite: bool| {
            let storage = WriteOptions { overwrite, ..storage.clone() };
            Destination::new(location, result.dtype(), result.shape(), &storage)
        };

        if let Some(number) = shard {
            let (shard, checked) = Shard::plan(&self.session, &result, number, &destination)?;
            return Ok(self.planned(checked, OutputKind::Shard(Box::new(shard))));
        }
        if self.session.options().resume {
            // The output may exist because this very job wrote it, which is no reason to refuse.
            let existing = destination(true)?;
            if let Some(finished) = resume::finished(self.session.options(), &result, &existing)? {
                let output = self.output_spec(existing.info().clone());
                let checked = CheckedPlan::new(&self.session, &result, &output)?;
                return Ok(
                    self.planned(checked, OutputKind::FinishedFile(Box::new(existing), finished))
                );
            }
            self.session = resume::following_journal(self.session, &result, &existing)?;
        }
        let file = destination(storage.overwrite)?;
        let checked =
            CheckedPlan::new(&self.session, &result, &self.output_spec(file.info().clone()))?;
        Ok(self.planned(checked, OutputKind::File(Box::new(file))))
    }

    /// The result as a tensor that is not computed yet.
    pub fn lazy(mut self) -> Result<Tensor<'a>> {
        self.keeps_versions = true;
        self.take_result(None)
    }

    /// Checks a `stored` result against the job, whoever computed it.
    pub fn verify(mut self, stored: Operand<'a>) -> Result<Verification> {
        let result = self.take_result(None)?;
        let stored = stored.resolve_present(result.dtype())?;
        check_shape(&result, stored.shape()).map_err(|error| stored.blamed(error))?;
        accuracy::verify(
            &self.session,
            &result.computation(),
            &stored.computation(),
            &mut self.monitor,
        )
    }

    fn planned(self, checked: CheckedPlan<'a>, output_kind: OutputKind<'a>) -> PlannedJob<'a> {
        PlannedJob::new(self.session, self.monitor, checked, output_kind)
    }

    fn output_spec(&self, info: ArrayInfo) -> OutputSpec {
        let side_outputs = self
            .monitor
            .side_outputs
            .iter()
            .map(|view| ArrayInfo::strided(view.layout.clone(), Medium::Memory));
        OutputSpec {
            reserved_bytes: self.reserved_bytes,
            side_outputs: side_outputs.collect(),
            ..OutputSpec::new(info)
        }
    }

    fn effective_beta(&self) -> Option<Number> {
        self.beta.filter(|beta| !beta.is_zero())
    }

    /// The contraction as a tensor. It can be taken only once.
    fn take_product(&mut self) -> Result<Tensor<'a>> {
        let contraction = std::mem::take(&mut self.contraction);
        if self.keeps_versions { contraction.lazy() } else { contraction.present() }
    }

    /// The same, plus `beta` times `old`, which is what the output holds.
    fn take_result(&mut self, old: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
        let asked_type: Option<DType> = self.contraction.dtype;
        let product = self.take_product()?;
        let Some(beta) = self.effective_beta() else { return Ok(product) };
        let Some(old) = old else {
            return Err(Error::request("beta adds to an output, so it needs one"));
        };
        let dtype = old.dtype();
        if asked_type.is_some_and(|asked| asked != dtype) {
            let refusal = format!("beta keeps the output's type, {dtype}; leave the type out");
            return Err(Error::request(refusal));
        }
        add_scaled(&product, beta, &old)
    }
}

fn check_shape(result: &Tensor<'_>, output_shape: &[usize]) -> Result<()> {
    if result.shape() == output_shape {
        return Ok(());
    }
    let result = format_shape(result.shape());
    let output = format_shape(output_shape);
    Err(Error::request(format!("the expression gives shape {result}, but the output has {output}")))
}

fn check_no_overlap(output: &Layout) -> Result<()> {
    let mut axes = output.shape.iter().zip(&output.strides);
    let is_broadcast = axes.any(|(&extent, &stride)| extent > 1 && stride == 0);
    let is_empty = output.shape.contains(&0);
    if !is_empty && (is_broadcast || !output.is_disjoint()) {
        let refusal = "the output's elements overlap in memory; give it memory of its own";
        return Err(Error::request(refusal));
    }
    Ok(())
}

/// `product + beta * old`, in the type of `old`.
fn add_scaled<'a>(product: &Tensor<'a>, beta: Number, old: &Tensor<'a>) -> Result<Tensor<'a>> {
    check_shape(product, old.shape()).map_err(|error| old.blamed(error))?;
    let sum = (product + (old * beta)?)?;
    old.assigned(&sum)
}
