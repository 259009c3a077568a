//! The builder: what to compute, and under which limits.

use std::ops::ControlFlow;
use std::path::PathBuf;

use einstream_engine::job::Together;
use einstream_engine::shard::ShardNumber;
use einstream_engine::{Contraction, Job, Monitor, Options, Session};

use crate::{
    Compression, DType, Element, Location, Number, Operand, Order, Outcome, Plan, Precision,
    Report, Result, Tensor, Verification,
};

/// An einsum, or any lazy [`Tensor`], with the options for computing it.
///
/// Defaults come from the [configuration](crate::config()). Options are checked, and locations opened,
/// by the methods that return a [`Result`].
#[must_use]
pub struct Einsum<'a> {
    contraction: Contraction<'a>,
    beta: Option<Number>,
    options: Options,
    monitor: Monitor<'a>,
}

impl<'a> From<Tensor<'a>> for Einsum<'a> {
    /// The job of computing or copying `tensor`.
    fn from(tensor: Tensor<'a>) -> Self {
        Self::of(Contraction::of(tensor.0), Options::default())
    }
}

impl<'a> From<&Tensor<'a>> for Einsum<'a> {
    /// The job of computing or copying `tensor`.
    fn from(tensor: &Tensor<'a>) -> Self {
        tensor.clone().into()
    }
}

impl<'a> Einsum<'a> {
    fn of(contraction: Contraction<'a>, options: Options) -> Self {
        Self { contraction, beta: None, options, monitor: Monitor::default() }
    }

    fn into_job(self) -> Result<Job<'a>> {
        let Self { contraction, beta, options, monitor } = self;
        Ok(Job { beta, monitor, ..Job::new(contraction, Session::new(options)?) })
    }

    /// An einsum in numpy's language, such as `ik,kj->ij`. Any Unicode letter is an index.
    pub fn new(expression: &str) -> Result<Self> {
        let contraction = Contraction::parse(expression)?;
        let config = einstream_engine::config::current()?;
        Ok(Self::of(contraction, Options::default().with_accuracy_of(&config.defaults)))
    }

    /// Adds the next operand: a [`Tensor`] or a location.
    pub fn operand(mut self, operand: impl Into<Operand<'a>>) -> Self {
        self.contraction.operands.push(operand.into().0);
        self
    }

    /// Bounds all the memory that the run allocates. The default is half of the machine's, the
    /// container's or the batch job's.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.options.memory = Some(bytes);
        self
    }

    /// The most compute threads. The default is `OMP_NUM_THREADS`, or else all processors.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// Forces one of the [`backends`](crate::backends); or several, with commas between, which then
    /// share each large product.
    pub fn backend(mut self, name: impl Into<String>) -> Self {
        self.options.backend = Some(name.into());
        self
    }

    /// Whether the shares of several back ends follow their speeds during the run. The result's
    /// rounding then differs from run to run.
    pub fn rebalance(mut self, rebalance: bool) -> Self {
        self.options.rebalance = Some(rebalance);
        self
    }

    /// The folder for tensors that are spilled. The default is the output's, or else the system's.
    pub fn scratch(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.scratch = Some(folder.into());
        self
    }

    /// Whether tensors may be spilled. If not, what does not fit is computed again, or the job is refused.
    pub fn allow_scratch(mut self, allow: bool) -> Self {
        self.options.forbids_scratch = !allow;
        self
    }

    /// Calls `callback` on the calling thread many times a second, with the share of the work that
    /// is done. If it breaks, the run ends with [`Stopped`](crate::ErrorKind::Stopped), and can be [resumed](Self::resume).
    pub fn on_progress(mut self, callback: impl FnMut(f64) -> ControlFlow<()> + Send + 'a) -> Self {
        self.monitor = Monitor::with_progress(callback);
        self
    }

    /// Fixes the contraction order, as `numpy.einsum_path` writes it: each step takes operands at
    /// these positions out of the list, and appends their product.
    pub fn path(mut self, steps: Vec<Vec<usize>>) -> Self {
        self.contraction.path = Some(steps);
        self
    }

    /// The type of the result, and of an einsum's arithmetic (`f32` at least).
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.contraction.dtype = Some(dtype);
        self
    }

    /// Uses the fastest arithmetic for which ‖result − exact‖ ≤ `atol` + `rtol`·‖exact‖ in the Frobenius
    /// norm, and checks that on the result. If it cannot be shown, [the report](crate::Report::warning) says why.
    pub fn rtol(mut self, rtol: f64) -> Self {
        self.options.rtol = Some(rtol);
        self
    }

    /// The absolute part of the tolerance; see [`rtol`](Self::rtol).
    pub fn atol(mut self, atol: f64) -> Self {
        self.options.atol = Some(atol);
        self
    }

    /// Forces the arithmetic of products. Other steps, which memory bounds, stay in the result's type.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.options.precision = Some(precision);
        self
    }

    /// Multiplies the result by `alpha`.
    pub fn alpha(mut self, alpha: impl Into<Number>) -> Self {
        self.contraction.alpha = Some(alpha.into());
        self
    }

    /// Adds `beta` times what the output holds, unless `beta` is zero. The output keeps its type.
    pub fn beta(mut self, beta: impl Into<Number>) -> Self {
        self.beta = Some(beta.into());
        self
    }

    /// The order in which the result's elements are stored.
    pub fn order(mut self, order: Order) -> Self {
        self.options.order = order;
        self
    }

    /// Whether an array at the output may be replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.options.overwrite = overwrite;
        self
    }

    /// Takes up an unfinished run of the same job on the output file, following its plan, or starts
    /// afresh if there is none. It is an error if an input has changed; of a function, only a
    /// sample is compared. A job that is known to have finished is not applied a second time.
    pub fn resume(mut self, resume: bool) -> Self {
        self.options.resume = resume;
        self
    }

    /// Stores the result in chunks of this shape.
    pub fn chunks(mut self, chunks: &[usize]) -> Self {
        self.options.chunks = Some(chunks.into());
        self
    }

    /// Gathers those chunks into Zarr's shards, each a file of this shape.
    pub fn shard_shape(mut self, shape: &[usize]) -> Self {
        self.options.shard_shape = Some(shape.into());
        self
    }

    /// Names the result's axes, in Zarr or netCDF-4.
    pub fn dims(mut self, names: &[&str]) -> Self {
        self.options.dims = Some(names.iter().map(|&name| name.into()).collect());
        self
    }

    /// Gives the result an attribute there.
    pub fn attr(mut self, name: &str, value: crate::Attribute) -> Self {
        self.options.attrs.insert(name.into(), value);
        self
    }

    /// Compresses the result's chunks.
    pub fn compress(mut self, compression: Compression) -> Self {
        self.options.compress = Some(compression);
        self
    }

    /// Leaves out the result's chunks whose Frobenius norm is under `norm`; they read as zeros.
    pub fn drop_below(mut self, norm: f64) -> Self {
        self.options.drop_below = Some(norm);
        self
    }

    /// The result as a tensor that is not computed yet. Of the options, only `path`, `dtype` and
    /// `alpha` apply.
    pub fn lazy(self) -> Result<Tensor<'a>> {
        self.into_job()?.lazy().map(Tensor)
    }

    /// For each operand, the gradient of the sum of the result times `cotangent`, as a tensor that is
    /// not computed yet. For complex numbers the other operands are conjugated, as in PyTorch.
    ///
    /// ```
    /// use einstream::{Einsum, Tensor};
    ///
    /// let [a, b] = [[1.0, 2.0], [3.0, 5.0]].map(|values| Tensor::from_vec(values.into(), &[2]));
    /// let gradients = Einsum::new("i,i->")?.operand(a?).operand(b?).vjp(2.0)?;
    /// assert_eq!(gradients[0].to_vec::<f64>()?, [6.0, 10.0]);
    /// # Ok::<(), einstream::Error>(())
    /// ```
    pub fn vjp(self, cotangent: impl Into<Operand<'a>>) -> Result<Vec<Tensor<'a>>> {
        let gradients = self.contraction.gradients(cotangent.into().0)?;
        Ok(gradients.into_iter().map(Tensor).collect())
    }

    /// Checks a stored `result`, whoever computed it, with random probes where those are cheaper than
    /// computing it again. It must meet `rtol` and `atol`, or else be as good as its type allows.
    pub fn verify(self, result: impl Into<Operand<'a>>) -> Result<Verification> {
        self.into_job()?.verify(result.into().0)
    }

    /// Computes the result into memory, which counts against the budget.
    pub fn compute(self) -> Result<Outcome> {
        self.plan()?.run()
    }

    /// Computes the result into a file, where it appears only when it is whole.
    pub fn write_to(self, location: impl Into<Location>) -> Result<Outcome> {
        self.plan_to(location)?.run()
    }

    /// Computes the result and `others` together, under these options, so that they share their reads and
    /// their common work. `places` has a file for each, this one first, or `None` for new memory.
    ///
    /// ```
    /// use einstream::{Einsum, Tensor};
    ///
    /// let a = Tensor::from_vec(vec![1.0, 2.0, 3.0, 5.0], &[2, 2])?;
    /// let (results, _report) = Einsum::from(a.sum(&[0])?).compute_with(&[a.max(&[1])?], &[None, None])?;
    /// assert_eq!(results[0].to_vec::<f64>()?, [4.0, 7.0]);
    /// assert_eq!(results[1].to_vec::<f64>()?, [2.0, 5.0]);
    /// # Ok::<(), einstream::Error>(())
    /// ```
    pub fn compute_with(
        self,
        others: &[Tensor<'a>],
        places: &[Option<Location>],
    ) -> Result<(Vec<Tensor<'static>>, Report)> {
        let mut job = self.into_job()?;
        let together = Together {
            monitor: std::mem::take(&mut job.monitor),
            ..Together::new(job.session.clone())
        };
        let results: Vec<_> =
            [job.lazy()?].into_iter().chain(others.iter().map(|other| other.0.clone())).collect();
        let (results, report) = together.compute(&results, places)?;
        Ok((results.into_iter().map(Tensor).collect(), report))
    }

    /// Computes the shard `index`, from 0, of `count`. Processes that share a file system may run the
    /// shards in any order, and more than once. The result appears when the last has ended.
    pub fn write_shard_to(
        self,
        location: impl Into<Location>,
        index: usize,
        count: usize,
    ) -> Result<Report> {
        let shard = ShardNumber { index, count };
        self.into_job()?.plan_to(&location.into(), Some(shard))?.execute()
    }

    /// Computes the result into `elements`, converted to their type. They do not count against
    /// the budget.
    pub fn write_into<T: Element>(self, elements: &'a mut [T]) -> Result<Report> {
        self.into_job()?.plan_into_slice(elements)?.execute()
    }

    /// Plans [`compute`](Self::compute), reading no data. If the result would not fit the budget,
    /// the plan is that for writing it to a file, and cannot be run.
    pub fn plan(self) -> Result<Plan<'a>> {
        self.into_job()?.plan_in_memory().map(Plan)
    }

    /// Plans [`write_to`](Self::write_to), reading no data and changing no file.
    pub fn plan_to(self, location: impl Into<Location>) -> Result<Plan<'a>> {
        self.into_job()?.plan_to(&location.into(), None).map(Plan)
    }
}
