//! Any tensor as the input of quantization, read a slab at a time under the pool.
//!
//! A quarter of the budget goes to the slab, and half as much to its codes. The rest is for the ordinary
//! run that computes each box of the slab, and between those runs for the quantizing threads.

use std::ops::Range;

use einstream_quant::{Input, Values};
use einstream_runtime::{Elements, Output, Pass, Slab};
use einstream_store::Sink;
use einstream_tensor::{DType, Error, Layout, Region, Result, ViewMut};

use super::SharedProgress;
use crate::options::Options;
use crate::session::{Monitor, Session};
use crate::tensor::Tensor;

/// A larger slab gains nothing…
const MAX_SLAB_BYTES: usize = 16 << 20;

/// …unless the tensor is in a file, which a small slab may make us read against its grain.
const MAX_FILE_SLAB_BYTES: usize = 1 << 30;

/// Tables of scales, samples and a writer's workspace are not charged to the budget up to this size,
/// which fits in what a command may take beside its budget. Small budgets would else have no room.
const UNCHARGED_BYTES: usize = 8 << 20;

/// The budget, the threads and the listener of all the passes that one call makes over its tensors.
pub struct Passes {
    session: Session,
    pub pass: Pass,
    progress: Option<SharedProgress>,
}

impl Passes {
    pub fn new(options: &Options, progress: Option<SharedProgress>) -> Result<Self> {
        let session = Session::new(options.without_accuracy())?;
        let pass = Pass::new(session.budget_bytes(), session.threads()?).allowing(UNCHARGED_BYTES);
        Ok(Self { session, pass, progress })
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    /// How much of the budget is taken.
    pub fn charged_bytes(&self) -> usize {
        self.pass.pool().used_bytes().saturating_sub(UNCHARGED_BYTES)
    }

    /// Writes all of `tensor` to `sink`.
    pub fn copy(&self, tensor: &Tensor<'_>, sink: &dyn Sink) -> Result<()> {
        let slab_len = self.slab_bytes(tensor).min(MAX_SLAB_BYTES) / sink.info().dtype.size();
        self.pass.copy_to(sink, slab_len, &mut |region, into| {
            let rows_done = region.start.first().copied().unwrap_or(0);
            let rows = tensor.shape().first().copied().unwrap_or(1);
            self.tell(rows_done as f64 / rows as f64)?;
            self.compute(tensor, region, into)
        })
    }

    fn slab_bytes(&self, tensor: &Tensor<'_>) -> usize {
        let most = if tensor.location().is_some() { MAX_FILE_SLAB_BYTES } else { MAX_SLAB_BYTES };
        (self.session.budget_bytes() / 4).min(most)
    }

    /// Computes `region` of `tensor` into `into`, in what the pool has left.
    fn compute(&self, tensor: &Tensor<'_>, region: &Region, into: ViewMut<'_>) -> Result<()> {
        let part = tensor.slice_to(region)?.astype(into.layout.dtype).computation();
        // With room for a full slab and its codes always set aside, every pass plans a box alike, and
        // so sees the same bits in it.
        let slab_and_codes_bytes = self.session.budget_bytes() / 8 * 3;
        let reserved_bytes = slab_and_codes_bytes.max(self.charged_bytes());
        let planned = self.session.plan_into(&part, &into.layout, reserved_bytes);
        let bound = planned.map_err(|refusal| match refusal.least_budget() {
            // A larger budget sets more aside too, and leaves only five eighths for the run.
            Some(bytes) => {
                let budget_bytes = self.session.budget_bytes();
                Error::over_budget(budget_bytes, bytes as f64 * 8.0 / 5.0, "").settled(budget_bytes)
            }
            None => refusal,
        })?;
        let _room = self.pass.admit(&bound.plan)?;
        self.session.run(&bound, Output::Memory(into), None, &mut Monitor::default()).map(drop)
    }

    /// Tells the listener the `share` of the present pass that is done. An error if it says to stop.
    pub fn tell(&self, share: f64) -> Result<()> {
        match &self.progress {
            Some(callback) if callback(share).is_break() => Err(Error::stopped()),
            _ => Ok(()),
        }
    }
}

/// A tensor as the input of quantization.
pub struct Reader<'a> {
    tensor: &'a Tensor<'a>,
    passes: &'a Passes,
    slab: Slab,
}

impl<'a> Reader<'a> {
    pub fn new(tensor: &'a Tensor<'a>, passes: &'a Passes) -> Self {
        Self { tensor, passes, slab: passes.pass.slab() }
    }

    /// The bytes of all the elements, if they lie in memory just as they are wanted.
    fn in_place(&self, wanted: &Elements<'_>) -> Option<&'a [u8]> {
        let (bytes, layout) = self.tensor.memory()?;
        let dense = Layout::dense(wanted.dtype, wanted.shape, wanted.order);
        let has_dense_stride =
            |axis: usize| layout.shape[axis] == 1 || layout.strides[axis] == dense.strides[axis];
        let bytes = &bytes[layout.offset..];
        let is_usable = layout.dtype == wanted.dtype
            && (0..wanted.shape.len()).all(has_dense_stride)
            && bytes.as_ptr().addr().is_multiple_of(wanted.dtype.size());
        is_usable.then_some(bytes)
    }
}

impl Input for Reader<'_> {
    fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    /// Integers count as the least float that holds them, and 8-bit floats as `f32`.
    fn dtype(&self) -> DType {
        let dtype = self.tensor.dtype();
        DType::promote([dtype, if dtype.is_exact() { DType::F32 } else { dtype }])
    }

    fn slab_len(&self) -> usize {
        self.passes.slab_bytes(self.tensor) / self.dtype().arithmetic().size()
    }

    fn read(&mut self, order: &[usize], range: Range<usize>) -> Result<Values<'_>> {
        let Self { tensor, passes, .. } = *self;
        let len: usize = tensor.shape().iter().product();
        passes.tell(range.start as f64 / len.max(1) as f64)?;

        let dtype = self.dtype().arithmetic();
        let byte_range = range.start * dtype.size()..range.end * dtype.size();
        let wanted = Elements { dtype, shape: tensor.shape(), order, range };
        let bytes = match self.in_place(&wanted) {
            Some(all) => &all[byte_range],
            None => self.slab.read(&wanted, &mut |region, into| {
                passes.compute(&tensor.transpose(order)?, region, into)
            })?,
        };
        Ok(if dtype == DType::F32 {
            Values::F32(bytemuck::cast_slice(bytes))
        } else {
            Values::F64(bytemuck::cast_slice(bytes))
        })
    }
}
