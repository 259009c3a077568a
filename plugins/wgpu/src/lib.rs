//! Tiled products in `f32` and `int8` on any GPU with Vulkan, Metal or DX12.

use std::sync::{OnceLock, mpsc};

use einstream_sdk::{Export, Result, abi, arrays, copy_rows, sizes, status, text};
use wgpu::BufferUsages as Usage;

/// What `product.wgsl` leaves open, for `f32` and for bytes.
const VARIANTS: [&str; 2] = [
    "alias Word = f32; alias Sum = f32;
    fn times(a: f32, b: vec4<f32>) -> vec4<f32> { return a * b; }",
    "alias Word = u32; alias Sum = i32;
    fn times(a: u32, b: vec4<u32>) -> vec4<i32> {
        return vec4(dot4I8Packed(a, b.x), dot4I8Packed(a, b.y), dot4I8Packed(a, b.z), dot4I8Packed(a, b.w));
    }",
];

/// Rows and columns of a workgroup.
const SIDE: usize = 64;

/// Workgroups along one axis of a dispatch.
const MAX_GROUPS: u32 = 1 << 15;

/// Larger products would run into the time limit that desktops set on a kernel.
const MAX_ELEMENTS: usize = 16 << 20;

struct Gpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipelines: [wgpu::ComputePipeline; 2],
}

static GPU: OnceLock<Gpu> = OnceLock::new();

impl Gpu {
    fn buffer(&self, bytes: usize, usage: Usage) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    /// A buffer with these rows of `pitch` bytes, each filled up to whole words.
    fn upload(&self, rows: &[u8], pitch: usize, usage: Usage) -> wgpu::Buffer {
        let words = pitch.next_multiple_of(4);
        let buffer = self.buffer(rows.len() / pitch * words, usage | Usage::COPY_DST);
        if words == pitch {
            self.queue.write_buffer(&buffer, 0, rows);
        } else {
            let mut padded = vec![0; buffer.size() as usize];
            copy_rows(rows, pitch, &mut padded, words);
            self.queue.write_buffer(&buffer, 0, &padded);
        }
        buffer
    }

    fn multiply(&self, job: &abi::Product, (a, b, c): (&[u8], &[u8], &mut [u8])) -> Result<()> {
        let (pitch, pipeline) =
            (job.depth * sizes(job.dtype).0, &self.pipelines[usize::from(job.dtype == abi::I8)]);
        let tiles = job.batch * job.rows.div_ceil(SIDE) * job.columns.div_ceil(SIDE);
        let shape =
            [job.rows, job.columns, pitch.div_ceil(4), tiles].map(|n| (n as u32).to_le_bytes());
        let buffers = [
            self.upload(shape.as_flattened(), 16, Usage::UNIFORM),
            self.upload(a, pitch, Usage::STORAGE),
            self.upload(b, pitch, Usage::STORAGE),
            self.buffer(c.len(), Usage::STORAGE | Usage::COPY_SRC),
        ];
        let entries: Vec<_> = (0..)
            .zip(&buffers)
            .map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: buffer.as_entire_binding(),
            })
            .collect();
        let layout = &pipeline.get_bind_group_layout(0);
        let bindings = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout,
            entries: &entries,
        });

        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        pass.dispatch_workgroups(
            (tiles as u32).min(MAX_GROUPS),
            (tiles as u32).div_ceil(MAX_GROUPS),
            1,
        );
        drop(pass);
        let readable = self.buffer(c.len(), Usage::MAP_READ | Usage::COPY_DST);
        encoder.copy_buffer_to_buffer(&buffers[3], 0, &readable, 0, None);
        self.queue.submit([encoder.finish()]);

        let (sender, mapped) = mpsc::channel();
        readable.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        mapped.try_recv()??;
        c.copy_from_slice(&readable.get_mapped_range(..)?);
        Ok(())
    }
}

/// Runs `work`, with what the device reports meanwhile as an error rather than a panic.
fn watched<T>(device: &wgpu::Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
    use wgpu::ErrorFilter::*;
    let scopes = [Internal, Validation, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let outcome = work();
    let errors: Vec<_> =
        scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
    errors.first().map_or(outcome, |error| Err(error.to_string().into()))
}

unsafe extern "C" fn multiply(job: *const abi::Product) -> abi::Status {
    // SAFETY: the host passes a job that is valid during the call.
    let job = &unsafe { einstream_sdk::product(job) };
    // SAFETY: likewise.
    let arrays = unsafe { arrays(job) };
    status(|| {
        let gpu = GPU.get().ok_or("the device is not open")?;
        watched(&gpu.device, || gpu.multiply(job, arrays))
    })
}

fn start(description: &mut abi::Device) -> Result<()> {
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = pollster::block_on(instance.request_adapter(&options))
        .map_err(|_| "there is no GPU with Vulkan, Metal or DX12; install its driver")?;
    let (info, limits) = (adapter.get_info(), adapter.limits());
    let most_bytes = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size);
    let wishes = wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&wishes))?;
    let pipeline = |variant: &str| {
        let source =
            wgpu::ShaderSource::Wgsl([variant, include_str!("product.wgsl")].concat().into());
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        })
    };
    let pipelines = watched(&device, || Ok(VARIANTS.map(pipeline)))?;
    _ = GPU.set(Gpu { device, queue, pipelines });

    let is_gpu = info.device_type != wgpu::DeviceType::Cpu;
    description.kind = is_gpu.into();
    description.description = text(&format!("{} on {}", info.name, info.backend)).into_raw();
    description.dtypes = abi::F32 | abi::I8;
    description.max_elements = MAX_ELEMENTS.min(most_bytes as usize / 4);
    description.min_flops = if is_gpu { 2e7 } else { 1e5 };
    description.multiply = Some(multiply);
    Ok(())
}

unsafe extern "C" fn open(device: *mut abi::Device) -> abi::Status {
    // SAFETY: the host passes a struct with at least the first version's fields.
    status(|| start(unsafe { &mut *device }))
}

#[unsafe(no_mangle)]
extern "C" fn einstream_plugin() -> *const abi::Plugin {
    static PLUGIN: Export = Export::new(c"wgpu", open);
    &PLUGIN.0
}
