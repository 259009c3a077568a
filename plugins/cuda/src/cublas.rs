//! One call of cuBLASLt, on matrices that are on the device.

use std::ffi::c_void;

use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cudaDataType_t::*,
};
use cudarc::driver::sys::CUstream;
use einstream_sdk::{Result, abi};

use crate::memory::{Buffer, DeviceAddress};

/// What NVIDIA recommends for Hopper, which needs the most.
const WORKSPACE_BYTES: usize = 32 << 20;

/// The least extent from `extent` on that cuBLASLt takes as the depth or columns of a product of
/// bytes. It needs a multiple of 4. Tensor cores need one of 16, which would swell small matrices.
pub fn byte_extent(extent: usize) -> usize {
    extent.next_multiple_of(if extent < 64 { 4 } else { 16 })
}

/// A batch of row-major matrices without gaps between their rows.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub address: DeviceAddress,
    /// Elements from the start of one matrix to that of the next.
    pub stride: usize,
}

/// `c = a bᵀ`, for each of `batch` matrices.
pub struct Gemm {
    pub dtype: usize,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
}

pub struct Cublas {
    handle: sys::cublasLtHandle_t,
    workspace: Buffer,
}

fn pointer<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

/// A description of matrices, in cuBLAS's column-major terms.
struct Layout(sys::cublasLtMatrixLayout_t);

impl Layout {
    fn new(
        kind: sys::cudaDataType,
        [fast, slow]: [usize; 2],
        batch: usize,
        stride: usize,
    ) -> Result<Self> {
        let layout = Self(lt::create_matrix_layout(kind, fast as u64, slow as u64, fast as i64)?);
        let count = i32::try_from(batch)?;
        let stride = stride as i64;
        // SAFETY: the attributes have the sizes that cuBLASLt documents.
        unsafe {
            let set = lt::set_matrix_layout_attribute;
            set(layout.0, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, pointer(&count), 4)?;
            set(layout.0, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, pointer(&stride), 8)?;
        }
        Ok(layout)
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // SAFETY: it was created by `new`, and cuBLASLt keeps no reference to it.
        _ = unsafe { lt::destroy_matrix_layout(self.0) };
    }
}

impl Cublas {
    pub fn new() -> Result<Self> {
        Ok(Self { handle: lt::create_handle()?, workspace: Buffer::default() })
    }

    /// Starts `gemm` on `stream`.
    ///
    /// # Safety
    /// Its three arrays must have its extents.
    pub unsafe fn start(&mut self, gemm: &Gemm, stream: CUstream) -> Result<()> {
        // Each with the bits of 1 in the type of the sums. These kinds of compute never round to TF32.
        let (factor, sum, compute, one): (_, _, _, u128) = match gemm.dtype {
            abi::I8 => (CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I, 1),
            abi::BF16 => (CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
            abi::F32 => (CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
            abi::C64 => (CUDA_C_32F, CUDA_C_32F, CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
            abi::F64 => (CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F, 1f64.to_bits().into()),
            _ => (CUDA_C_64F, CUDA_C_64F, CUBLAS_COMPUTE_64F, 1f64.to_bits().into()),
        };
        let zero = 0u128;
        let workspace = self.workspace.reserve(WORKSPACE_BYTES)?;
        // In cuBLAS's column-major view this is Cᵀ = B Aᵀ, with B stored transposed.
        let b = Layout::new(factor, [gemm.depth, gemm.columns], gemm.batch, gemm.b.stride)?;
        let a = Layout::new(factor, [gemm.depth, gemm.rows], gemm.batch, gemm.a.stride)?;
        let c = Layout::new(sum, [gemm.columns, gemm.rows], gemm.batch, gemm.c.stride)?;
        let description = lt::create_matmul_desc(compute, sum)?;
        // SAFETY: the attribute has the size that cuBLASLt documents; the caller vouches for the arrays.
        unsafe {
            let transposed = 1i32;
            let attribute = CUBLASLT_MATMUL_DESC_TRANSA;
            lt::set_matmul_desc_attribute(description, attribute, pointer(&transposed), 4)?;
            let outcome = lt::matmul(
                self.handle,
                description,
                pointer(&one),
                pointer(&zero),
                gemm.b.address as _,
                b.0,
                gemm.a.address as _,
                a.0,
                gemm.c.address as _,
                c.0,
                gemm.c.address as _,
                c.0,
                std::ptr::null(),
                workspace as _,
                WORKSPACE_BYTES,
                stream.cast(),
            );
            lt::destroy_matmul_desc(description)?;
            Ok(outcome?)
        }
    }
}
