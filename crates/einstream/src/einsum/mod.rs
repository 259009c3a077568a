//! The builder: what to compute, and under which limits.

mod finish;

use std::ops::ControlFlow;
use std::path::PathBuf;

use einstream_plan::{Expression, Interrupt};
use einstream_store::WriteOptions;
use einstream_tensor::Scalar;

use crate::settings::Settings;
use crate::{Compression, DType, Number, Operand, Order, Precision, Result, Tensor};

/// An einsum, or any lazy [`Tensor`], with the options for computing it.
///
/// Defaults come from the [configuration](crate::config()). Options are checked, and locations opened,
/// by the methods that return a [`Result`].
#[must_use]
pub struct Einsum<'a> {
    /// `None` if the one operand is the result.
    expression: Option<Expression>,
    operands: Vec<Operand<'a>>,
    path: Option<Vec<Vec<usize>>>,
    dtype: Option<DType>,
    alpha: Option<Number>,
    beta: Option<Number>,
    /// Whether operands are read as they were opened, even if their files have changed since.
    keeps_versions: bool,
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
            keeps_versions: false,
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
    /// is done. If it breaks, the run ends with [`Stopped`](crate::ErrorKind::Stopped), and can be [resumed](Self::resume).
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
    /// norm, and checks that on the result. If it cannot be shown, [the report](crate::Report::warning) says why.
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

    /// Fails if a file has changed since it was opened, as one of many jobs must that read it in parts.
    #[doc(hidden)]
    pub fn keeping_versions(mut self) -> Self {
        self.keeps_versions = true;
        self
    }

    /// Stops planning once `is_raised` says so. It is asked very often, and must then keep saying so.
    #[doc(hidden)]
    pub fn interrupted_by(mut self, is_raised: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.settings.interrupt = Interrupt::new(is_raised);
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
    /// afresh if there is none. It is an error if an input has changed; of a function, only a
    /// sample is compared. A job that is known to have finished is not applied a second time.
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
}
