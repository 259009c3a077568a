//! Products on cuBLASLt. B goes to the device whole. A and C go in pieces on two streams in turn,
//! so that one piece's copies overlap the other's arithmetic.

use std::ffi::c_void;
use std::ops::Range;

use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cudaDataType_t::*,
};
use einstream_sdk::{Result, abi, copy_rows, sizes};

use crate::Gpu;
use crate::memory::Lane;

/// Tensor cores want depth and columns in multiples of this, so both are filled up with zeros.
const QUANTUM: usize = 16;

/// A piece has at least this many rows, and a product at most this many pieces.
const PIECES: (usize, usize) = (512, 8);

const WORKSPACE_BYTES: usize = 32 << 20;

/// Starts `c = a bᵀ` for these batches, rows, columns and depth, on arrays at device addresses.
fn start(
    handle: sys::cublasLtHandle_t,
    lane: &mut Lane,
    dtype: usize,
    extents: [usize; 4],
    [a, b, c]: [usize; 3],
) -> Result<()> {
    // Each with the number 1 in the type of the sums. These kinds of compute never round to TF32.
    let (factor, sum, compute, one) = match dtype {
        abi::I8 => (CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I, 1),
        abi::BF16 => (CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
        abi::F32 => (CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
        abi::C64 => (CUDA_C_32F, CUDA_C_32F, CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
        abi::F64 => (CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F, 1f64.to_bits().into()),
        _ => (CUDA_C_64F, CUDA_C_64F, CUBLAS_COMPUTE_64F, 1f64.to_bits().into()),
    };
    let ([batch, rows, columns, depth], scalars): (_, [u128; 2]) = (extents, [one, 0]);
    let workspace = lane.workspace.reserve(WORKSPACE_BYTES)?;
    fn pointer<T>(value: &T) -> *const c_void {
        std::ptr::from_ref(value).cast()
    }
    // SAFETY: attributes have the sizes that cuBLASLt documents, and the arrays these extents.
    unsafe {
        // In cuBLAS's column-major view, Cᵀ = B Aᵀ with B stored transposed.
        let layout = |kind, fast: usize, slow: usize| -> Result<_> {
            let layout = lt::create_matrix_layout(kind, fast as u64, slow as u64, fast as i64)?;
            lt::set_matrix_layout_attribute(
                layout,
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                pointer(&(batch as i32)),
                4,
            )?;
            let pitch = (fast * slow) as i64;
            lt::set_matrix_layout_attribute(
                layout,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                pointer(&pitch),
                8,
            )?;
            Ok(layout)
        };
        let layouts = [
            layout(factor, depth, columns)?,
            layout(factor, depth, rows)?,
            layout(sum, columns, rows)?,
        ];
        let (description, transposed) = (lt::create_matmul_desc(compute, sum)?, 1i32);
        lt::set_matmul_desc_attribute(
            description,
            CUBLASLT_MATMUL_DESC_TRANSA,
            pointer(&transposed),
            4,
        )?;
        let outcome = lt::matmul(
            handle,
            description,
            pointer(&scalars[0]),
            pointer(&scalars[1]),
            b as _,
            layouts[0],
            a as _,
            layouts[1],
            c as _,
            layouts[2],
            c as _,
            layouts[2],
            std::ptr::null(),
            workspace as _,
            WORKSPACE_BYTES,
            lane.stream.cast(),
        );
        lt::destroy_matmul_desc(description)?;
        layouts.into_iter().try_for_each(|layout| lt::destroy_matrix_layout(layout))?;
        Ok(outcome?)
    }
}

pub fn multiply(
    gpu: &mut Gpu,
    job: &abi::Product,
    (a, b, c): (&[u8], &[u8], &mut [u8]),
) -> Result<()> {
    let ((factor, sum), [columns, depth]) =
        (sizes(job.dtype), [job.columns, job.depth].map(|n| n.next_multiple_of(QUANTUM)));
    // Bytes in a row on the host, and on the device.
    let (pitch, c_pitch) =
        ((job.depth * factor, depth * factor), (job.columns * sum, columns * sum));
    let b_start = gpu.shared.upload(job.batch * columns * pitch.1, gpu.lanes[0].stream, |to| {
        for (to, from) in to.chunks_mut(columns * pitch.1).zip(b.chunks(job.columns * pitch.0)) {
            copy_rows(from, pitch.0, to, pitch.1);
            to[job.columns * pitch.1..].fill(0);
        }
    })?;
    gpu.lanes[0].wait()?;

    // Rows are counted through all batches. A piece is whole batches, or a part of the only one.
    let all = job.batch * job.rows;
    let step = all.div_ceil(PIECES.1).max(PIECES.0).next_multiple_of(if job.batch > 1 {
        job.rows
    } else {
        QUANTUM
    });
    let pieces: Vec<Range<usize>> =
        (0..all).step_by(step).map(|first| first..all.min(first + step)).collect();
    for turn in 0..pieces.len() + 2 {
        let lane = &mut gpu.lanes[turn % 2];
        if let Some(done) = turn.checked_sub(2).map(|earlier| &pieces[earlier]) {
            lane.wait()?;
            let to = &mut c[done.start * c_pitch.0..done.end * c_pitch.0];
            copy_rows(lane.output.host(done.len() * c_pitch.1)?, c_pitch.1, to, c_pitch.0);
        }
        let Some(piece) = pieces.get(turn) else { continue };
        let from = &a[piece.start * pitch.0..piece.end * pitch.0];
        let a = lane.input.upload(piece.len() * pitch.1, lane.stream, |to| {
            copy_rows(from, pitch.0, to, pitch.1)
        })?;
        let (b, c) = (
            b_start + piece.start / job.rows * columns * pitch.1,
            lane.output.reserve(piece.len() * c_pitch.1)?,
        );
        let rows = piece.len().min(job.rows);
        start(gpu.cublas, lane, job.dtype, [piece.len() / rows, rows, columns, depth], [a, b, c])?;
        lane.output.download(piece.len() * c_pitch.1, lane.stream)?;
    }
    Ok(())
}
