//! Any tensor, read a slab at a time within a budget.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use einstream_quant::{Input, Values, Workers};
use einstream_store::Sink;
use einstream_tensor::Block;
use einstream_tensor::{Layout, Region, View, ViewMut};

use crate::settings::Settings;
use crate::{DType, Einsum, Error, ErrorKind, Result, Tensor};

/// Larger slabs gain nothing, unless they spare a file's being read against its grain.
const SLAB_BYTES: [usize; 2] = [16 << 20, 1 << 30];

/// What a thread holds while it quantizes.
const THREAD_BYTES: usize = 384 << 10;

const MIN_BUDGET_BYTES: usize = 2 << 20;

/// The memory and the threads for a pass over a tensor, and who hears how far it is.
#[derive(Clone, Default)]
pub struct Limits {
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    pub progress: Option<Arc<dyn Fn(f64) -> ControlFlow<()> + Send + Sync>>,
}

impl Limits {
    fn budget_bytes(&self) -> usize {
        // `with_workers` reports a configuration that is wrong.
        self.memory
            .unwrap_or_else(|| crate::config::current().map_or(usize::MAX, |own| own.values.memory))
    }

    /// Runs `body` with as many threads as a quarter of the budget has room for.
    pub fn with_workers<T>(&self, body: impl FnOnce(Workers<'_>) -> Result<T>) -> Result<T> {
        if self.budget_bytes() < MIN_BUDGET_BYTES {
            return Err(Error::new(
                ErrorKind::Memory,
                "that memory budget is too small to quantize; it needs --memory 2MiB or more",
            ));
        }
        let threads = Settings { threads: self.threads, ..Settings::default() }.threads()?;
        let threads = threads.min(self.budget_bytes() / 4 / THREAD_BYTES);
        einstream_runtime::with_team(|team| body(Workers { team, threads }))
    }

    /// A quarter of the budget, and half of that again for the codes.
    fn slab_bytes(&self, tensor: &Tensor<'_>) -> usize {
        (self.budget_bytes() / 4).min(SLAB_BYTES[usize::from(tensor.location().is_some())])
    }

    /// Computes `region` of `tensor` into `into`, in what the slab and its codes leave over.
    fn compute(&self, tensor: &Tensor<'_>, region: &Region, into: ViewMut<'_>) -> Result<()> {
        let part = (0..region.shape.len()).try_fold(tensor.clone(), |part, axis| {
            part.slice(axis, region.start[axis]..region.end(axis), 1)
        })?;
        let job = Einsum::from(part)
            .keeping_versions()
            .memory(self.budget_bytes())
            .reserving(self.budget_bytes() / 8 * 3);
        self.threads.into_iter().fold(job, Einsum::threads).plan_into(into)?.execute().map(drop)
    }

    fn pulse(&self, share: f64) -> Result<()> {
        match self.progress.as_ref().is_some_and(|hear| hear(share).is_break()) {
            true => Err(Error::stopped()),
            false => Ok(()),
        }
    }

    /// Writes all of `tensor` to `sink`.
    pub fn copy(&self, tensor: &Tensor<'_>, sink: &dyn Sink) -> Result<()> {
        let (info, whole) = (sink.info(), Region::whole(tensor.shape()));
        let len = whole.len().min(self.slab_bytes(tensor).min(SLAB_BYTES[0]) / info.dtype.size());
        let (mut bytes, mut workspace) =
            (Block::new(len * info.dtype.size())?, vec![0; info.workspace_bytes]);
        for slab in whole.slabs(len) {
            self.pulse(slab.start.first().map_or(0.0, |&row| row as f64 / whole.shape[0] as f64))?;
            let layout = Layout::row_major(info.dtype, &slab.shape);
            self.compute(tensor, &slab, ViewMut { bytes: &mut bytes, layout: layout.clone() })?;
            sink.write(&slab, &View { bytes: &bytes, layout }, &mut workspace)?;
        }
        Ok(())
    }
}

/// A tensor as the input of quantization.
pub struct Reader<'a> {
    tensor: Tensor<'a>,
    limits: &'a Limits,
    buffer: Option<Block>,
    /// The order of the axes, and the elements, that the buffer holds.
    held: (Vec<usize>, Range<usize>),
}

impl<'a> Reader<'a> {
    pub fn new(tensor: Tensor<'a>, limits: &'a Limits) -> Self {
        Self { tensor, limits, buffer: None, held: Default::default() }
    }

    /// The bytes of all the elements, if they lie in memory as they are wanted.
    fn in_place(&self, order: &[usize]) -> Option<&[u8]> {
        let (bytes, layout) =
            self.tensor.memory().filter(|memory| memory.1.dtype == self.dtype().arithmetic())?;
        let wanted = Layout::dense(layout.dtype, &layout.shape, order);
        let is_so = (0..order.len())
            .all(|axis| layout.shape[axis] == 1 || layout.strides[axis] == wanted.strides[axis]);
        Some(&bytes[layout.offset..])
            .filter(|bytes| is_so && bytes.as_ptr().addr().is_multiple_of(layout.dtype.size()))
    }

    fn fetch(&mut self, order: &[usize], range: Range<usize>) -> Result<()> {
        let (tensor, dtype) = (self.tensor.transpose(order)?, self.dtype().arithmetic());
        self.held = Default::default();
        self.buffer.take_if(|buffer| buffer.len() < range.len() * dtype.size());
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            empty => empty.insert(Block::new(range.len() * dtype.size())?),
        };
        let mut next = range.start;
        while next < range.end {
            let region = Region::first_box(tensor.shape(), next..range.end);
            let bytes = &mut buffer[(next - range.start) * dtype.size()..];
            self.limits.compute(
                &tensor,
                &region,
                ViewMut { bytes, layout: Layout::row_major(dtype, &region.shape) },
            )?;
            next += region.len();
        }
        self.held = (order.into(), range);
        Ok(())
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
        self.limits.slab_bytes(&self.tensor) / self.dtype().arithmetic().size()
    }

    fn read(&mut self, order: &[usize], range: Range<usize>) -> Result<Values<'_>> {
        self.limits
            .pulse(range.start as f64 / self.shape().iter().product::<usize>().max(1) as f64)?;
        let is_held = self.held.0 == order
            && self.held.1.start <= range.start
            && range.end <= self.held.1.end;
        if self.in_place(order).is_none() && !is_held {
            self.fetch(order, range.clone())?;
        }
        let dtype = self.dtype().arithmetic();
        let held = || (self.buffer.as_deref().unwrap_or_default(), self.held.1.start);
        let (bytes, first) = self.in_place(order).map_or_else(held, |bytes| (bytes, 0));
        let bytes =
            &bytes[(range.start - first) * dtype.size()..(range.end - first) * dtype.size()];
        Ok(if dtype == DType::F32 {
            Values::F32(bytemuck::cast_slice(bytes))
        } else {
            Values::F64(bytemuck::cast_slice(bytes))
        })
    }
}
