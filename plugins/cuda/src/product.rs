//! Products: both factors go to the device, cuBLASLt multiplies them, and the sums come back.

use einstream_sdk::{Result, abi, sizes};

use crate::Gpu;
use crate::cublas::{Gemm, Matrices, byte_extent};
use crate::memory::{Rows, copy_rows};

/// Some of cuBLASLt's kernels give each matrix a layer of their grid, which has under 2¹⁶.
const MAX_BATCH: usize = 1 << 15;

/// A factor that is held is in its buffer since the last call. It has the same size, so reserving room for
/// it again moves nothing.
pub fn multiply(
    gpu: &mut Gpu,
    job: &abi::Product,
    (a, b, c): (&[u8], &[u8], &mut [u8]),
    [a_is_held, b_is_held]: [bool; 2],
) -> Result<()> {
    let (factor_size, sum_size) = sizes(job.dtype);
    let padded = |extent| if job.dtype == abi::I8 { byte_extent(extent) } else { extent };
    let depth = padded(job.depth);
    let columns = padded(job.columns);
    let row_bytes = job.depth * factor_size;
    let pitch = depth * factor_size;

    // B gets no extra columns of its own. Each matrix borrows them from the next, and the last from
    // spare room; the sums that come of them are cut off again.
    let a_address = gpu.a.reserve(job.batch * job.rows * pitch)?;
    let b_address = gpu.b.reserve(((job.batch - 1) * job.columns + columns) * pitch)?;
    let c_address = gpu.c.reserve(job.batch * job.rows * columns * sum_size)?;
    // SAFETY: each buffer was reserved for the rows that are written to it and read from it.
    unsafe {
        if !a_is_held {
            gpu.upload_rows(a, row_bytes, Rows { address: a_address, pitch }, job.threads)?;
        }
        if !b_is_held {
            gpu.upload_rows(b, row_bytes, Rows { address: b_address, pitch }, job.threads)?;
        }
        for first in (0..job.batch).step_by(MAX_BATCH) {
            let from_first = |address: usize, stride: usize, size: usize| Matrices {
                address: address + first * stride * size,
                stride,
            };
            let gemm = Gemm {
                dtype: job.dtype,
                batch: MAX_BATCH.min(job.batch - first),
                rows: job.rows,
                columns,
                depth,
                a: from_first(a_address, job.rows * depth, factor_size),
                b: from_first(b_address, job.columns * depth, factor_size),
                c: from_first(c_address, job.rows * columns, sum_size),
            };
            gpu.cublas.start(&gemm, gpu.stream)?;
        }
        let mut sums = Rows { address: c_address, pitch: columns * sum_size };
        if columns > job.columns {
            let cut = Rows { address: gpu.spare.reserve(c.len())?, pitch: job.columns * sum_size };
            copy_rows(sums, cut, job.batch * job.rows, gpu.stream)?;
            sums = cut;
        }
        gpu.wait()?;
        gpu.bus.download(sums.address, c, job.threads)
    }
}
