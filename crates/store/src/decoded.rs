//! Arrays in files whose elements are decoded a run at a time.

use einstream_quant::Real;
use einstream_tensor::{ArrayInfo, DType, Medium, Region, Result, ViewMut};

use crate::{Coded, Source};

/// Elements that are decoded at a time.
pub const RUN_LEN: usize = 16 << 10;

/// Codes in a file.
pub trait Runs: Send + Sync {
    /// The working memory for [`RUN_LEN`] elements.
    fn workspace_bytes(&self) -> usize;

    /// Decodes at most [`RUN_LEN`] elements from `start` on. Returns the bytes read.
    fn decode<T: Real>(&self, start: usize, into: &mut [T], workspace: &mut [u8]) -> Result<u64>;

    fn quantized(&self) -> Option<&dyn Coded> {
        None
    }
}

pub struct Decoded<R> {
    runs: R,
    info: ArrayInfo,
}

impl<R: Runs> Decoded<R> {
    /// `info` has the layout of the decoded elements, which are `f32` or `f64`.
    pub fn new(runs: R, info: ArrayInfo) -> Self {
        let workspace_bytes = (RUN_LEN + 1) * info.dtype.size() + runs.workspace_bytes();
        Self { runs, info: ArrayInfo { medium: Medium::Plain, workspace_bytes, ..info } }
    }

    fn read_as<T: Real>(
        &self,
        region: &Region,
        into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let (values, workspace) = workspace.split_at_mut((RUN_LEN + 1) * size_of::<T>());
        let (values, mut total) = (bytemuck::pod_align_to_mut::<u8, T>(values).1, 0);
        let Some(layout) = &self.info.layout else {
            unreachable!("decoded elements have a layout")
        };
        layout.slice(region).try_for_each_run(&into.layout, |from, to, len| {
            let runs = into.bytes[to..to + len].chunks_mut(RUN_LEN * size_of::<T>());
            for (run, start) in runs.zip((from / size_of::<T>()..).step_by(RUN_LEN)) {
                let values = &mut values[..run.len() / size_of::<T>()];
                total += self.runs.decode(start, values, workspace)?;
                run.copy_from_slice(bytemuck::cast_slice(values));
            }
            Ok(())
        })?;
        Ok(total)
    }
}

impl<R: Runs> Source for Decoded<R> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn quantized(&self) -> Option<&dyn Coded> {
        self.runs.quantized()
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        match self.info.dtype {
            DType::F32 => self.read_as::<f32>(region, into, workspace),
            _ => self.read_as::<f64>(region, into, workspace),
        }
    }
}
