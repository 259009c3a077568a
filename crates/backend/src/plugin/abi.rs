//! The structs of `plugins/einstream_plugin.h`, which says what each field means.

use std::ffi::{c_char, c_void};

pub const ABI_VERSION: usize = 1;

pub const F32: usize = 1;
pub const F64: usize = 2;
pub const C64: usize = 4;
pub const C128: usize = 8;
pub const BF16: usize = 16;
pub const I8: usize = 32;

/// Null, or what went wrong.
pub type Status = *const c_char;

#[repr(C)]
pub struct Product {
    pub size: usize,
    pub threads: usize,
    pub dtype: usize,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub a: *const c_void,
    pub b: *const c_void,
    pub c: *mut c_void,
    pub stamps: [usize; 2],
}

#[repr(C)]
pub struct Convolution {
    pub size: usize,
    pub threads: usize,
    pub images: usize,
    pub groups: usize,
    pub channels: usize,
    pub filters: usize,
    pub input: [usize; 2],
    pub taps: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub output: [usize; 2],
    pub pixels: *const i8,
    pub weights: *const i8,
    pub sums: *mut i32,
}

#[repr(C)]
pub struct Quantization {
    pub size: usize,
    pub rows: usize,
    pub columns: usize,
    pub values: *mut f32,
    pub codes: *mut i8,
    pub scales: *mut f32,
}

#[repr(C)]
pub struct Device {
    pub size: usize,
    pub recall: Option<unsafe extern "C" fn(*const c_char) -> *const c_char>,
    pub remember: Option<unsafe extern "C" fn(*const c_char, *const c_char)>,
    pub kind: usize,
    pub description: *const c_char,
    pub dtypes: usize,
    pub max_elements: usize,
    pub min_flops: f64,
    pub flops_per_second: f64,
    pub multiply: Option<unsafe extern "C" fn(*const Product) -> Status>,
    pub convolve: Option<unsafe extern "C" fn(*const Convolution) -> Status>,
    pub quantize: Option<unsafe extern "C" fn(*const Quantization) -> Status>,
    pub dequantize: Option<unsafe extern "C" fn(*const Quantization) -> Status>,
}

#[repr(C)]
pub struct Plugin {
    pub size: usize,
    pub abi_version: usize,
    pub name: *const c_char,
    pub open: Option<unsafe extern "C" fn(*mut Device) -> Status>,
}
