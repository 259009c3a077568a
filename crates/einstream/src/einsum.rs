//! The builder: what to compute, and under which limits.

use std::ops::ControlFlow;
use std::path::PathBuf;

use einstream_plan::{Expression, Node, path_from_positions};
use einstream_store::{Destination, WriteOptions};
use einstream_tensor::{ArrayInfo, Layout, Medium, Scalar, ViewMut, checked_bytes, format_shape};

use crate::operand::Kind;
use crate::plan::Target;
use crate::settings::Settings;
use crate::tensor::math::check_conversion;
use crate::tensor::sources::dense;
use crate::update::Update;
use crate::{
    Compression, DType, Element, Error, ErrorKind, Location, Number, Operand, Order, Outcome, Plan,
    Precision, Report, Result, Tensor, Verification, resume,
};

/// An einsum, or any lazy [`Tensor`], with the options for computing it.
///
/// Defaults come from the [`configuration`](crate::configuration). Options are checked, and locations opened, by the methods that return a [`Result`].
#[must_use]
pub struct Einsum<'a> {
    /// `None` if the one operand is the result.
    expression: Option<Expression>,
    operands: Vec<Operand<'a>>,
    path: Option<Vec<Vec<usize>>>,
    dtype: Option<DType>,
    alpha: Option<Number>,
    beta: Option<Number>,
    write: WriteOptions,
    settings: Settings<'a>,
}

impl<'a> From<Tensor<'a>> for Einsum<'a> {
    /// The job of computing or copying `tensor`.
    fn from(tensor: Tensor<'a>) -> Self {
        Self::with_expression(None).operand(tensor)
    }
}

impl<'a> From<&Tensor<'a>> for Einsum<'a> {
    /// The job of computing or copying `tensor`.
    fn from(tensor: &Tensor<'a>) -> Self {
        tensor.clone().into()
    }
}

impl<'a> Einsum<'a> {
    /// An einsum in numpy's language, such as `ik,kj->ij`. Any Unicode letter is an index.
    pub fn new(expression: &str) -> Result<Self> {
        Self::with_expression(Some(Expression::parse(expression)?)).configured()
    }

    /// Takes `rtol`, `atol` and `precision` from the configuration. They apply only to jobs that the
    /// user asks for, and not to those that einstream makes for itself.
    #[doc(hidden)]
    pub fn configured(mut self) -> Result<Self> {
        let config = &crate::config::current()?.values;
        self.settings.precision = config.precision;
        Ok(config.atol.into_iter().fold(config.rtol.into_iter().fold(self, Self::rtol), Self::atol))
    }

    #[doc(hidden)]
    pub fn with_expression(expression: Option<Expression>) -> Self {
        let (write, settings) = Default::default();
        Self {
            expression,
            operands: Vec::new(),
            path: None,
            dtype: None,
            alpha: None,
            beta: None,
            write,
            settings,
        }
    }

    /// Adds the next operand: a [`Tensor`] or a location.
    pub fn operand(mut self, operand: impl Into<Operand<'a>>) -> Self {
        self.operands.push(operand.into());
        self
    }

    /// Bounds all the memory that the run allocates. The default is half of the machine's, the
    /// container's or the batch job's.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.settings.memory = Some(bytes);
        self
    }

    /// The most compute threads. The default is `OMP_NUM_THREADS`, or else all processors.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// Forces one of the [`backends`](crate::backends); or several, with commas between, which then
    /// share each large product.
    pub fn backend(mut self, name: impl Into<String>) -> Self {
        self.settings.backend = Some(name.into());
        self
    }

    /// Whether the shares of several back ends follow their speeds during the run. The result's
    /// rounding then differs from run to run.
    pub fn rebalance(mut self, rebalance: bool) -> Self {
        self.settings.rebalance = Some(rebalance);
        self
    }

    /// The folder for tensors that are spilled. The default is the output's, or else the system's.
    pub fn scratch(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.scratch = Some(folder.into());
        self
    }

    /// Calls `callback` on the calling thread many times a second, with the share of the work that
    /// is done. If it breaks, the run ends with [`ErrorKind::Stopped`], and can be [resumed](Self::resume).
    pub fn on_progress(mut self, callback: impl FnMut(f64) -> ControlFlow<()> + Send + 'a) -> Self {
        self.settings.progress = Some(Box::new(callback));
        self
    }

    /// Fixes the contraction order, as `numpy.einsum_path` writes it: each step takes operands at
    /// these positions out of the list, and appends their product.
    pub fn path(mut self, steps: Vec<Vec<usize>>) -> Self {
        self.path = Some(steps);
        self
    }

    /// The type of the result, and of an einsum's arithmetic (`f32` at least).
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Uses the fastest arithmetic for which ‖result − exact‖ ≤ `atol` + `rtol`·‖exact‖ in the Frobenius
    /// norm, and checks that on the result. If it cannot be shown, [`Report::warning`] says why.
    pub fn rtol(mut self, rtol: f64) -> Self {
        self.settings.tolerance.get_or_insert_default().rtol = rtol;
        self
    }

    /// The absolute part of the tolerance; see [`rtol`](Self::rtol).
    pub fn atol(mut self, atol: f64) -> Self {
        self.settings.tolerance.get_or_insert_default().atol = atol;
        self
    }

    /// Forces the arithmetic of products. Other steps, which memory bounds, stay in the result's type.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings.precision = Some(precision);
        self
    }

    /// Uses `tuning` in place of what is stored.
    #[doc(hidden)]
    pub fn tuning(mut self, tuning: crate::tuning::Tuning) -> Self {
        self.settings.tuning = Some(tuning);
        self
    }

    /// Counts `bytes` of the budget as taken.
    pub(crate) fn reserving(mut self, bytes: usize) -> Self {
        self.settings.reserved_bytes = bytes;
        self
    }

    /// Multiplies the result by `alpha`.
    pub fn alpha(mut self, alpha: impl Into<Number>) -> Self {
        self.alpha = Some(alpha.into())
            .filter(|alpha| ![Scalar::Int(1), Scalar::Real(1.0)].contains(&alpha.0));
        self
    }

    /// Adds `beta` times what the output holds, unless `beta` is zero. The output keeps its type.
    pub fn beta(mut self, beta: impl Into<Number>) -> Self {
        self.beta = Some(beta.into()).filter(|beta| !beta.0.is_zero());
        self
    }

    /// The order in which the result's elements are stored.
    pub fn order(mut self, order: Order) -> Self {
        self.write.order = order;
        self
    }

    /// Whether an array at the output may be replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.write.overwrite = overwrite;
        self
    }

    /// Takes up an unfinished run of the same job on the output file, following its plan, or starts
    /// afresh if there is none. It is an error if an input has changed; a function is trusted not
    /// to have. A job that finished is not applied a second time.
    pub fn resume(mut self, resume: bool) -> Self {
        self.settings.resume = resume;
        self
    }

    /// Stores the result in chunks of this shape.
    pub fn chunks(mut self, chunks: &[usize]) -> Self {
        self.write.chunks = Some(chunks.into());
        self
    }

    /// Compresses the result's chunks.
    pub fn compress(mut self, compression: Compression) -> Self {
        self.write.compression = Some(compression);
        self
    }

    /// Leaves out the result's chunks whose Frobenius norm is under `norm`; they read as zeros.
    pub fn drop_below(mut self, norm: f64) -> Self {
        self.write.drop_below = Some(norm);
        self
    }

    /// The result as a tensor that is not computed yet. Of the options, only `path`, `dtype` and
    /// `alpha` apply.
    pub fn lazy(mut self) -> Result<Tensor<'a>> {
        self.result(None)
    }

    /// For each operand, the gradient of the sum of the result times `cotangent`, as a tensor that is
    /// not computed yet. For complex numbers the other operands are conjugated, as in PyTorch.
    ///
    /// ```
    /// use einstream::{Einsum, Tensor};
    ///
    /// let [a, b] = [[1.0, 2.0], [3.0, 5.0]].map(|own| Tensor::from_vec(own.into(), &[2]));
    /// let gradients = Einsum::new("i,i->")?.operand(a?).operand(b?).vjp(2.0)?;
    /// assert_eq!(gradients[0].to_vec::<f64>()?, [6.0, 10.0]);
    /// # Ok::<(), einstream::Error>(())
    /// ```
    pub fn vjp(mut self, cotangent: impl Into<Operand<'a>>) -> Result<Vec<Tensor<'a>>> {
        let alpha = self.alpha.take();
        let product = Self { dtype: None, ..self }.lazy()?;
        let cotangent = cotangent.into().resolve(product.dtype())?;
        let scaled = alpha.map(|alpha| &cotangent * product.number(alpha).conj());
        crate::gradient::of_operands(&product, &scaled.unwrap_or(Ok(cotangent))?)
    }

    /// Checks a stored `result`, whoever computed it, with random probes where those are cheaper than
    /// computing it again. It must meet `rtol` and `atol`, or else be as good as its type allows.
    pub fn verify(mut self, result: impl Into<Operand<'a>>) -> Result<Verification> {
        let product = self.result(None)?;
        let stored = result.into().resolve(product.dtype())?;
        check_shape(&product, stored.shape()).map_err(|error| stored.blamed(error))?;
        crate::accuracy::verify(self.settings, &product, &stored)
    }

    /// Computes the result into memory, which counts against the budget.
    pub fn compute(self) -> Result<Outcome> {
        self.plan()?.run()
    }

    /// Computes the result into a file, where it appears only when it is whole.
    pub fn write_to(self, location: impl Into<Location>) -> Result<Outcome> {
        self.plan_to(location)?.run()
    }

    /// Computes the shard `index`, from 0, of `count`. Processes that share a file system may run the
    /// shards in any order, and more than once. The result appears when the last has ended.
    pub fn write_shard_to(
        self,
        location: impl Into<Location>,
        index: usize,
        count: usize,
    ) -> Result<Report> {
        self.plan_shard_to(location, Some((index, count)))?.execute()
    }

    /// Computes the result into `elements`, converted to their type. They do not count against
    /// the budget.
    pub fn write_into<T: Element>(mut self, elements: &'a mut [T]) -> Result<Report> {
        let product = self.product()?;
        let shape = dense::<T>(elements.len(), product.shape())?.shape;
        let layout = Layout::dense(T::DTYPE, &shape, &self.write.order.axes(shape.len()));
        self.finish_into(product, ViewMut { bytes: bytemuck::cast_slice_mut(elements), layout })?
            .execute()
    }

    /// Plans computing the result into `view`, which [`Plan::execute`] does.
    #[doc(hidden)]
    pub fn plan_into(mut self, view: ViewMut<'a>) -> Result<Plan<'a>> {
        let product = self.product()?;
        self.finish_into(product, view)
    }

    /// Plans [`compute`](Self::compute), reading no data. If the result would not fit the budget,
    /// the plan is that for writing it to a file, and cannot be run.
    pub fn plan(mut self) -> Result<Plan<'a>> {
        let result = self.result(None)?;
        let bytes = checked_bytes(result.dtype(), result.shape())?;
        let layout = Layout::dense(
            result.dtype(),
            result.shape(),
            &self.write.order.axes(result.shape().len()),
        );
        if self.write.chunks.is_some()
            || self.write.compression.is_some()
            || self.write.drop_below.is_some()
        {
            return Err(Error::request("chunks and compression need an output file"));
        }
        if self.settings.resume {
            return Err(Error::request("--resume needs an output file"));
        }
        let budget = self.settings.budget_bytes();
        // A result of a few pages is not what a budget is too small for.
        let is_large = 2 * bytes > budget.max(256 << 10);
        if bytes <= budget || !is_large {
            let output = ArrayInfo::strided(layout.clone(), Medium::Memory);
            match self.settings.plan(&result, output, bytes) {
                Err(error) if error.kind() == ErrorKind::Memory && is_large => {}
                planned => {
                    return Ok(Plan::new(planned?, Target::Memory(layout), self.settings));
                }
            }
        }
        self.finish_for_some_file(result)
    }

    /// Plans writing the result to a file that is not named yet. The plan cannot be run.
    #[doc(hidden)]
    pub fn plan_to_some_file(mut self) -> Result<Plan<'a>> {
        let result = self.result(None)?;
        self.finish_for_some_file(result)
    }

    /// Plans [`write_to`](Self::write_to), reading no data and changing no file.
    pub fn plan_to(self, location: impl Into<Location>) -> Result<Plan<'a>> {
        self.plan_shard_to(location, None)
    }

    /// The same for one shard of some, which [`Plan::execute`] runs.
    #[doc(hidden)]
    pub fn plan_shard_to(
        mut self,
        location: impl Into<Location>,
        shard: Option<(usize, usize)>,
    ) -> Result<Plan<'a>> {
        let location = location.into();
        let old = self
            .beta
            .map(|_| {
                Tensor::open(&location)
                    .map_err(|error| error.within("beta adds to an output that exists"))
            })
            .transpose()?;
        self.write.updates = old.is_some();
        let result = self.result(old)?;
        let open = |options: &WriteOptions| {
            Destination::new(&location, result.dtype(), result.shape(), options).map(Box::new)
        };
        if let Some(shard) = shard {
            let open = |overwrite| open(&WriteOptions { overwrite, ..self.write.clone() });
            return crate::shard::plan(
                self.settings,
                &result,
                shard,
                (&open, self.write.overwrite),
            );
        }
        if self.settings.resume {
            let destination = open(&WriteOptions { overwrite: true, ..self.write.clone() })?;
            if resume::is_finished(&self.settings, &result, &destination, self.write.overwrite) {
                let planned = self.settings.plan(&result, destination.info().clone(), 0)?;
                return Ok(Plan::new(planned, Target::Finished(destination), self.settings));
            }
            self.settings.basis = resume::basis_at(&self.settings, &result, &destination);
        }
        let destination = open(&self.write)?;
        let planned = self.settings.plan(&result, destination.info().clone(), 0)?;
        Ok(Plan::new(planned, Target::File(destination), self.settings))
    }

    fn finish_for_some_file(self, result: Tensor<'a>) -> Result<Plan<'a>> {
        let output = Destination::describe(result.dtype(), result.shape(), &self.write)?;
        let planned = self.settings.plan(&result, output, 0)?;
        Ok(Plan::new(planned, Target::Unnamed, self.settings))
    }

    fn finish_into(mut self, product: Tensor<'a>, view: ViewMut<'a>) -> Result<Plan<'a>> {
        check_shape(&product, &view.layout.shape)?;
        let is_broadcast = view
            .layout
            .shape
            .iter()
            .zip(&view.layout.strides)
            .any(|(&extent, &stride)| extent > 1 && stride == 0);
        if !view.layout.shape.contains(&0) && (is_broadcast || !view.layout.is_disjoint()) {
            return Err(Error::request(
                "the output's elements overlap in memory; give it memory of its own",
            ));
        }
        let (result, output, target) = match self.beta {
            None => {
                let output = ArrayInfo::strided(view.layout.clone(), Medium::Memory);
                (product.astype(output.dtype), output, Target::Borrowed(view))
            }
            Some(beta) => {
                let update = Update::new(view);
                self.settings.reads_output = true;
                let result = add_scaled(&product, beta, &Tensor::from_source(update.clone()))?;
                (
                    result,
                    einstream_store::Sink::info(&update).clone(),
                    Target::Updated(Box::new(update)),
                )
            }
        };
        Ok(Plan::new(self.settings.plan(&result, output, 0)?, target, self.settings))
    }

    /// `alpha` times the einsum, plus `beta` times `old`.
    fn result(&mut self, old: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
        let product = self.product()?;
        match (self.beta, old) {
            (None, _) => Ok(product),
            (Some(_), None) => Err(Error::request("beta adds to an output, so it needs one")),
            (Some(_), Some(old)) if self.dtype.is_some_and(|dtype| dtype != old.dtype()) => {
                Err(Error::request(format!(
                    "beta keeps the output's type, {}; leave the type out",
                    old.dtype()
                )))
            }
            (Some(beta), Some(old)) => add_scaled(&product, beta, &old),
        }
    }

    /// `alpha` times the einsum.
    fn product(&mut self) -> Result<Tensor<'a>> {
        self.settings.complete()?;
        let mut operands: Vec<Tensor<'a>> = Vec::with_capacity(self.operands.len());
        let mut opened: Vec<(Location, usize)> = Vec::new();
        for operand in self.operands.drain(..) {
            // A location that is given twice is one array, and can be read once.
            if let Kind::Location(location) = &operand.0 {
                if let Some((_, earlier)) = opened.iter().find(|known| known.0 == *location) {
                    operands.push(operands[*earlier].clone());
                    continue;
                }
                opened.push((location.clone(), operands.len()));
            }
            operands.push(operand.resolve(DType::I64)?);
        }
        let mut product = match &self.expression {
            None if operands.len() == 1 => operands.remove(0),
            None => {
                return Err(Error::request("a tensor takes no further operands; use Einsum::new"));
            }
            Some(expression) => {
                let nodes: einstream_tensor::Dims<&Node> =
                    operands.iter().map(Tensor::node).collect();
                let name = |operand: usize| {
                    operands[operand]
                        .location()
                        .map_or_else(|| format!("operand {operand}"), Location::to_string)
                };
                let path = self
                    .path
                    .as_ref()
                    .map(|steps| path_from_positions(steps, nodes.len()))
                    .transpose()?;
                if let Some(dtype) = self.dtype {
                    check_conversion(DType::promote(nodes.iter().map(|node| node.dtype)), dtype)?;
                }
                let node = Node::contract(expression, &nodes, self.dtype, path, &name)?;
                drop(nodes);
                Tensor::new(node, operands)
            }
        };
        if let Some(alpha) = self.alpha {
            product = (&product * alpha)?;
            self.dtype.map(|dtype| check_conversion(product.dtype(), dtype)).transpose()?;
        }
        Ok(match self.dtype {
            // Integers are computed in 64 bits, and what uses the result must see them wrapped.
            Some(dtype) if dtype.is_exact() && dtype != DType::I64 => product.rounded(dtype),
            Some(dtype) => product.astype(dtype),
            None => product,
        })
    }
}

fn check_shape(product: &Tensor<'_>, output: &[usize]) -> Result<()> {
    if product.shape() == output {
        return Ok(());
    }
    let (result, output) = (format_shape(product.shape()), format_shape(output));
    Err(Error::request(format!("the result has shape {result}, but the output has {output}")))
}

/// `product + beta * old`, in the type of `old`.
fn add_scaled<'a>(product: &Tensor<'a>, beta: Number, old: &Tensor<'a>) -> Result<Tensor<'a>> {
    let place = |error: Error| old.location().into_iter().fold(error, Error::within);
    check_shape(product, old.shape()).map_err(place)?;
    let mut sum = old.clone();
    sum.assign((product + (old * beta)?)?)?;
    Ok(sum)
}
