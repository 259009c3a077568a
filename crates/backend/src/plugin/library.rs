//! The calls into a plugin, made safe: lengths are checked, and calls take turns.
#![allow(unsafe_code, reason = "the foreign-function edge")]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use einstream_tensor::DType;

use super::abi;
use crate::shape::Extents;
use crate::{Capabilities, DeviceKind, cache};

const TYPES: [(DType, usize); 6] = [
    (DType::F32, abi::F32),
    (DType::F64, abi::F64),
    (DType::C64, abi::C64),
    (DType::C128, abi::C128),
    (DType::BF16, abi::BF16),
    (DType::I8, abi::I8),
];

type Call<T> = Option<unsafe extern "C" fn(*const T) -> abi::Status>;

/// A plugin that is loaded.
pub struct Library {
    pub name: String,
    open: unsafe extern "C" fn(*mut abi::Device) -> abi::Status,
}

/// A plugin whose device is open.
pub struct Device {
    pub capabilities: Capabilities,
    pub flops_per_second: f64,
    multiply: Call<abi::Product>,
    convolve: Call<abi::Convolution>,
    quantize: Call<abi::Quantization>,
    dequantize: Call<abi::Quantization>,
    turn: Mutex<()>,
}

/// # Safety
/// `pointer` must be null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: passed on to the caller.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })?;
    Some(text.to_string_lossy().replace(char::is_control, " "))
}

/// # Safety
/// `key` must be a C string.
unsafe extern "C" fn recall(key: *const c_char) -> *const c_char {
    thread_local!(static RECALLED: RefCell<Option<CString>> = const { RefCell::new(None) });
    // SAFETY: passed on to the caller.
    let found = cache::get("kernels", &unsafe { CStr::from_ptr(key) }.to_string_lossy());
    RECALLED.set(found.and_then(|text| CString::new(text).ok()));
    RECALLED.with_borrow(|text| text.as_deref().map_or(std::ptr::null(), CStr::as_ptr))
}

/// # Safety
/// Both must be C strings.
unsafe extern "C" fn remember(key: *const c_char, text: *const c_char) {
    // SAFETY: passed on to the caller.
    let [key, text] = [key, text].map(|string| unsafe { CStr::from_ptr(string) }.to_string_lossy());
    cache::put("kernels", &key, &text);
}

/// The type of the sums of products in `dtype`.
pub fn sum_type(dtype: DType) -> DType {
    if dtype == DType::I8 { DType::I32 } else { dtype.arithmetic() }
}

impl Library {
    /// Loads the file at `path`, which must be absolute, or says why it is no plugin.
    pub fn load(path: &Path) -> Result<Self, String> {
        let explain = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        // SAFETY: the user vouches for a library by naming its folder, and the header says what
        // the symbol is. Every version of the struct begins with its size and its version.
        unsafe {
            let library =
                std::mem::ManuallyDrop::new(libloading::Library::new(path).map_err(explain)?);
            let entry =
                library.get::<unsafe extern "C" fn() -> *const abi::Plugin>(b"einstream_plugin");
            let plugin = entry.map_err(explain)?();
            if plugin.is_null() {
                return Err("einstream_plugin() returned NULL".into());
            }
            let size = (*plugin).size;
            let version = (*plugin).abi_version;
            if version != abi::ABI_VERSION {
                return Err(format!(
                    "it was built for version {version} of the plugin ABI, and this einstream has version {}; rebuild it with this one's header",
                    abi::ABI_VERSION
                ));
            } else if size < size_of::<abi::Plugin>() {
                return Err(format!("its es_plugin says that it has only {size} bytes"));
            }
            let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
            let name =
                text((*plugin).name).filter(|name| !name.is_empty() && name.chars().all(is_letter));
            Ok(Self {
                name: name.ok_or("its name must be lower-case letters, digits and underscores")?,
                open: (*plugin).open.ok_or("it has no open()")?,
            })
        }
    }

    /// Starts the device. To be called once.
    pub fn open(&self) -> Result<Device, String> {
        use DeviceKind::*;
        // SAFETY: zeros are a valid device, and the header says what `open` does with it.
        let (device, description) = unsafe {
            let mut device = abi::Device {
                size: size_of::<abi::Device>(),
                recall: Some(recall),
                remember: Some(remember),
                ..std::mem::zeroed()
            };
            text((self.open)(&mut device)).map_or(Ok(()), Err)?;
            let description = text(device.description).unwrap_or_default();
            (device, description)
        };
        let abi::Device { multiply, convolve, quantize, dequantize, flops_per_second, .. } = device;
        let has = |bit: usize| multiply.is_some() && device.dtypes & bit != 0;
        let capabilities = Capabilities {
            kind: [Cpu, Gpu, Npu, Tpu, Fpga].get(device.kind).copied().unwrap_or(Other),
            description,
            dtypes: TYPES[..4]
                .iter()
                .filter(|&&(_, bit)| has(bit))
                .map(|&(dtype, _)| dtype)
                .collect(),
            int8_product: has(abi::I8),
            int8_convolution: convolve.is_some(),
            per_channel_scales: quantize.is_some() && dequantize.is_some(),
            mixed_precision: has(abi::BF16),
            max_elements: Some(device.max_elements).filter(|&limit| limit > 0),
            min_flops: device.min_flops.max(0.0),
        };
        let turn = Mutex::default();
        Ok(Device {
            capabilities,
            flops_per_second,
            multiply,
            convolve,
            quantize,
            dequantize,
            turn,
        })
    }
}

impl Device {
    /// # Safety
    /// The pointers in `job` must be valid for what the header says of them.
    unsafe fn call<T>(&self, function: Call<T>, job: &T) -> Result<(), String> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let function = function.ok_or("it has no such operation")?;
        // SAFETY: passed on to the caller; the message is copied before the next call.
        unsafe { text(function(job)) }.map_or(Ok(()), Err)
    }

    /// Sets `c[batch, rows, columns]` to the sums of `a[batch, rows, depth] × b[batch, columns, depth]`.
    pub fn multiply(
        &self,
        dtype: DType,
        extents: Extents,
        [a, b]: [&[u8]; 2],
        stamps: [usize; 2],
        c: &mut [u8],
        threads: usize,
    ) -> Result<(), String> {
        let Extents { batch, rows, columns, depth } = extents;
        assert!([a.len(), b.len()] == [rows, columns].map(|n| batch * n * depth * dtype.size()));
        assert!(c.len() == batch * rows * columns * sum_type(dtype).size());
        let job = abi::Product {
            size: size_of::<abi::Product>(),
            threads,
            dtype: TYPES.iter().find(|&&(known, _)| known == dtype).map_or(0, |&(_, bit)| bit),
            batch,
            rows,
            columns,
            depth,
            a: a.as_ptr().cast(),
            b: b.as_ptr().cast(),
            c: c.as_mut_ptr().cast(),
            stamps,
        };
        // SAFETY: the lengths were checked.
        unsafe { self.call(self.multiply, &job) }
    }

    /// Convolves `pixels`, which are images of the padded size `input`, as `job` says.
    pub fn convolve(
        &self,
        job: &crate::Convolution<'_>,
        (pixels, input): (&[i8], [usize; 2]),
        weights: &[i8],
        sums: &mut [i32],
        threads: usize,
    ) -> Result<(), String> {
        let [filters, channels, down, across] = job.filters.shape();
        let groups = job.groups();
        let images = pixels.len() / (groups * channels * input[0] * input[1]);
        assert!(weights.len() == filters * channels * down * across);
        assert!(sums.len() == images * filters * job.output[0] * job.output[1]);
        let job = abi::Convolution {
            size: size_of::<abi::Convolution>(),
            threads,
            images,
            groups,
            channels,
            filters: filters / groups,
            input,
            taps: [down, across],
            stride: job.stride,
            dilation: job.dilation,
            output: job.output,
            pixels: pixels.as_ptr(),
            weights: weights.as_ptr(),
            sums: sums.as_mut_ptr(),
        };
        // SAFETY: the lengths were checked.
        unsafe { self.call(self.convolve, &job) }
    }

    pub fn quantize(
        &self,
        values: &[f32],
        codes: &mut [i8],
        scales: &mut [f32],
    ) -> Result<(), String> {
        let job = rows(values.as_ptr().cast_mut(), codes, scales, values.len());
        // SAFETY: `rows` checked the lengths, and the values are only read.
        unsafe { self.call(self.quantize, &job) }
    }

    pub fn dequantize(
        &self,
        codes: &[i8],
        scales: &[f32],
        values: &mut [f32],
    ) -> Result<(), String> {
        let codes = std::ptr::from_ref(codes).cast_mut();
        let scales = std::ptr::from_ref(scales).cast_mut();
        let job = rows(values.as_mut_ptr(), codes, scales, values.len());
        // SAFETY: `rows` checked the lengths, and the codes and the scales are only read.
        unsafe { self.call(self.dequantize, &job) }
    }
}

/// `len` values in as many rows as there are scales.
fn rows(values: *mut f32, codes: *mut [i8], scales: *mut [f32], len: usize) -> abi::Quantization {
    let size = size_of::<abi::Quantization>();
    let rows = scales.len();
    assert!(codes.len() == len && len > 0 && len.is_multiple_of(rows));
    abi::Quantization {
        size,
        rows,
        columns: len / rows,
        values,
        codes: codes.cast(),
        scales: scales.cast(),
    }
}
