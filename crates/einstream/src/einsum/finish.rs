//! The builder's last call: from its options to a tensor, a plan or a result.

use std::collections::HashMap;

use einstream_plan::{Node, path_from_positions};
use einstream_store::{Destination, WriteOptions};
use einstream_tensor::{ArrayInfo, Layout, Medium, ViewMut, checked_bytes, format_shape};

use crate::operand::Kind;
use crate::plan::Target;
use crate::tensor::math::check_conversion;
use crate::tensor::sources::dense;
use crate::update::Update;
use crate::{
    DType, Einsum, Element, Error, ErrorKind, Location, Number, Operand, Outcome, Plan, Report,
    Result, Tensor, Verification, resume,
};

impl<'a> Einsum<'a> {
    /// The result as a tensor that is not computed yet. Of the options, only `path`, `dtype` and
    /// `alpha` apply.
    pub fn lazy(mut self) -> Result<Tensor<'a>> {
        self.keeps_versions = true;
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
        let stored = result.into().resolve_present(product.dtype())?;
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
        let output = ArrayInfo::strided(layout.clone(), Medium::Memory);
        let in_memory = || self.settings.plan(&result, output.clone(), bytes);
        if bytes <= budget || !is_large {
            match in_memory() {
                Err(error) if error.kind() == ErrorKind::Memory && is_large => {}
                planned => return Ok(Plan::new(planned?, Target::Memory(layout), self.settings)),
            }
        }
        let file = Destination::describe(result.dtype(), result.shape(), &self.write)?;
        match self.settings.plan(&result, file, 0) {
            // The budget that is named must be enough for what was asked.
            Err(error) if error.kind() == ErrorKind::Memory => {
                let error = in_memory().err().unwrap_or(error);
                Err(error.advising("writing the result to a file with out= (-o) takes less"))
            }
            planned => Ok(Plan::new(planned?, Target::Unnamed, self.settings)),
        }
    }

    /// Plans writing the result to a file that is not named yet. The plan cannot be run.
    #[doc(hidden)]
    pub fn plan_to_some_file(mut self) -> Result<Plan<'a>> {
        let result = self.result(None)?;
        let output = Destination::describe(result.dtype(), result.shape(), &self.write)?;
        let planned = self.settings.plan(&result, output, 0)?;
        Ok(Plan::new(planned, Target::Unnamed, self.settings))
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
        self.write.dimensions = result.dimensions();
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
            if let Some(missed) =
                resume::finished(&self.settings, &result, &destination, self.write.overwrite)?
            {
                let planned = self.settings.plan(&result, destination.info().clone(), 0)?;
                return Ok(Plan::new(
                    planned,
                    Target::Finished(destination, missed),
                    self.settings,
                ));
            }
            self.settings.basis = resume::basis_at(&self.settings, &result, &destination);
        }
        let destination = open(&self.write)?;
        let planned = self.settings.plan(&result, destination.info().clone(), 0)?;
        Ok(Plan::new(planned, Target::File(destination), self.settings))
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
        let mut opened: HashMap<Location, usize> = HashMap::new();
        let mut has_tensors = false;
        for operand in self.operands.drain(..) {
            has_tensors |= matches!(operand.0, Kind::Tensor(_));
            // A location that is given twice is one array, and can be read once.
            if let Kind::Location(location) = &operand.0 {
                let first = *opened.entry(location.clone()).or_insert(operands.len());
                if first < operands.len() {
                    operands.push(operands[first].clone());
                    continue;
                }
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
        if has_tensors && !self.keeps_versions {
            product = product.refreshed()?;
        }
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
    Err(Error::request(format!("the expression gives shape {result}, but the output has {output}")))
}

/// `product + beta * old`, in the type of `old`.
fn add_scaled<'a>(product: &Tensor<'a>, beta: Number, old: &Tensor<'a>) -> Result<Tensor<'a>> {
    let place = |error: Error| old.location().into_iter().fold(error, Error::within);
    check_shape(product, old.shape()).map_err(place)?;
    let mut sum = old.clone();
    sum.assign((product + (old * beta)?)?)?;
    Ok(sum)
}
