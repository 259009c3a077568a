//! Arrays in files whose elements are decoded a run at a time, into `f32` or `f64`.

use einstream_quant::Real;
use einstream_tensor::{ArrayInfo, Layout, Medium, Result, ViewMut};

/// The most elements that are decoded at a time. Longer runs make fewer reads, and need more workspace.
pub const RUN_LEN: usize = 16 << 10;

/// The room for a run of decoded elements. One more leaves room to align them.
fn values_bytes(element_size: usize) -> usize {
    (RUN_LEN + 1) * element_size
}

/// What reading the array is like. `decoded` describes its decoded elements, and its decoder needs
/// `decoder_bytes` of workspace for [`RUN_LEN`] of them.
pub fn describe(decoded: ArrayInfo, decoder_bytes: usize) -> ArrayInfo {
    let workspace_bytes = values_bytes(decoded.dtype.size()) + decoder_bytes;
    ArrayInfo { medium: Medium::Plain, workspace_bytes, ..decoded }
}

/// Fills `into` with the elements that `layout` describes. Returns the bytes read.
///
/// `decode(start, values, workspace)` fills `values` with at most [`RUN_LEN`] neighbours, from the
/// element number `start` on, and returns the bytes that it read.
pub fn read_runs<T: Real>(
    layout: &Layout,
    into: &mut ViewMut<'_>,
    workspace: &mut [u8],
    mut decode: impl FnMut(usize, &mut [T], &mut [u8]) -> Result<u64>,
) -> Result<u64> {
    let size = size_of::<T>();
    let (values, workspace) = workspace.split_at_mut(values_bytes(size));
    let (_, values, _) = bytemuck::pod_align_to_mut::<u8, T>(values);
    let mut total = 0;
    layout.try_for_each_run(&into.layout, |from, to, len| {
        let mut start = from / size;
        for run in into.bytes[to..to + len].chunks_mut(RUN_LEN * size) {
            let values = &mut values[..run.len() / size];
            total += decode(start, values, workspace)?;
            run.copy_from_slice(bytemuck::cast_slice(values));
            start += RUN_LEN;
        }
        Ok(())
    })?;
    Ok(total)
}
