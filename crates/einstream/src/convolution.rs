//! Two-dimensional convolution.

use einstream_backend::{Convolution, MAX_FILTER_LEN, Resources};
use einstream_quant::{Format, Per, Quantized};
use einstream_tensor::Block;
use einstream_tensor::{Encoded, Layout, Region, ViewMut, checked_bytes, format_shape};

use crate::settings::Settings;
use crate::{DType, Einsum, Error, Operand, Precision, Quantizer, Result, Tensor};

/// A convolution as neural networks have it: images in NCHW order, and filters in OIHW order that
/// are not flipped. Each pair is for height and width. It works in memory.
///
/// If both are quantized to 8-bit integers, or with [`Precision::Int8`], it runs on integers, and
/// each sum of up to 33,025 terms is exact. Floats are then quantized for each image and each filter.
///
/// ```
/// use einstream::{Conv2d, Tensor};
///
/// let ones = Tensor::from_slice(&[1.0f32; 9], &[1, 1, 3, 3])?;
/// let sums = Conv2d::new().padding([1, 1]).apply(&ones, &ones)?;
/// assert_eq!(sums.to_vec::<f32>()?, [4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0]);
/// # Ok::<(), einstream::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv2d<'a> {
    bias: Option<Tensor<'a>>,
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
    precision: Option<Precision>,
    threads: Option<usize>,
    backend: Option<String>,
}

impl Default for Conv2d<'_> {
    fn default() -> Self {
        let (stride, padding, dilation) = ([1; 2], [0; 2], [1; 2]);
        Self {
            bias: None,
            stride,
            padding,
            dilation,
            groups: 1,
            precision: None,
            threads: None,
            backend: None,
        }
    }
}

/// The tensor's codes, if it is quantized.
fn codes_of(tensor: &Tensor<'_>) -> Result<Option<Quantized>> {
    let tensor = tensor.refreshed()?;
    let codes = tensor.source().and_then(|source| source.quantized()).map(|coded| coded.load());
    crate::tensor::file::check_unchanged(&[tensor], false)?;
    codes.transpose()
}

impl<'a> Conv2d<'a> {
    /// A convolution with a stride of 1, no padding and no bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one number to each output channel.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The step from one output pixel to the next.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// The zeros on each side.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }

    /// The step from one tap to the next.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Cuts the channels and the filters into this many groups, which do not meet.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Forces the arithmetic.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// The most compute threads.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Forces one of the [`backends`](crate::backends).
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// Computes the convolution of `images` with `filters`.
    pub fn apply(
        &self,
        images: impl Into<Operand<'a>>,
        filters: impl Into<Operand<'a>>,
    ) -> Result<Tensor<'static>> {
        let (images, filters) =
            (images.into().resolve(DType::F64)?, filters.into().resolve(DType::F64)?);
        let layout = self.layout(&images, &filters)?;
        let mut bytes = Block::new(checked_bytes(layout.dtype, &layout.shape)?)?;
        self.apply_into(&images, &filters, ViewMut { bytes: &mut bytes, layout: layout.clone() })?;
        Tensor::from_bytes(bytes, layout)
    }

    /// The result's type and shape, or what is wrong.
    #[doc(hidden)]
    pub fn layout(&self, images: &Tensor<'_>, filters: &Tensor<'_>) -> Result<Layout> {
        let refuse = |why: &str| {
            let (images, filters) = (format_shape(images.shape()), format_shape(filters.shape()));
            Err(Error::request(format!(
                "images of shape {images} do not suit filters of shape {filters}: {why}"
            )))
        };
        let (&[count, channels, height, width], &[outputs, inputs, taps_down, taps_across]) =
            (images.shape(), filters.shape())
        else {
            return refuse("both need four axes, NCHW and OIHW");
        };
        if self.groups == 0 || self.stride.contains(&0) || self.dilation.contains(&0) {
            return Err(Error::request("stride, dilation and groups must be at least 1"));
        }
        if inputs.checked_mul(self.groups) != Some(channels) || !outputs.is_multiple_of(self.groups)
        {
            return refuse(&format!(
                "with groups={groups}, the images need {groups} × {inputs} channels, and the filters must number a multiple of {groups}",
                groups = self.groups
            ));
        }
        if self.bias.as_ref().is_some_and(|bias| bias.shape() != [outputs]) {
            return refuse(&format!("the bias must have shape ({outputs},)"));
        }
        let extent = |axis: usize, size: usize, taps: usize| {
            let padded = size.checked_add(self.padding[axis].checked_mul(2)?)?;
            let reach = taps.checked_sub(1)?.checked_mul(self.dilation[axis])?;
            Some((padded.checked_sub(reach)?.checked_sub(1)? / self.stride[axis] + 1, padded))
        };
        let (Some(down), Some(across)) =
            (extent(0, height, taps_down), extent(1, width, taps_across))
        else {
            return refuse("a filter must have a tap, and fit the padded image");
        };
        let dtype =
            DType::promote([images, filters].into_iter().chain(&self.bias).map(Tensor::dtype));
        checked_bytes(DType::C128, &[count, channels.max(outputs), down.1, across.1])?;
        Ok(Layout::row_major(dtype, &[count, outputs, down.0, across.0]))
    }

    /// Computes the result into `output`, which is as [`Self::layout`] says, and aligned.
    #[doc(hidden)]
    pub fn apply_into(
        &self,
        images: &Tensor<'_>,
        filters: &Tensor<'_>,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let (dtype, is_asked) = (output.layout.dtype, self.precision == Some(Precision::Int8));
        let can = (dtype.arithmetic() == DType::F32 || (is_asked && dtype == DType::F64))
            && !(images.shape().contains(&0) || filters.shape().contains(&0))
            && filters.shape()[1..].iter().product::<usize>() <= MAX_FILTER_LEN;
        if !can || !(is_asked || self.precision.is_none()) {
            return self.by_windows(images, filters, output);
        }
        let is_bytes = |codes: &Quantized| {
            codes.is_integer_by_first_axis() && codes.integers().is_some_and(|own| own.bits == 8)
        };
        let (own_images, own_filters) = (
            codes_of(images)?.filter(is_bytes),
            codes_of(filters)?.filter(|codes| codes.filters().is_some()),
        );
        if !is_asked && (own_images.is_none() || own_filters.is_none()) {
            return self.by_windows(images, filters, output);
        }
        let quantize = |tensor: &Tensor<'_>, format: Format| {
            let quantizer =
                Quantizer::new(format).per(Per::Axis(0)).asymmetric(format == Format::UInt8);
            self.threads
                .into_iter()
                .fold(quantizer, Quantizer::threads)
                .quantize(tensor)
                .map(|codes| codes.0)
        };
        let images = own_images.map_or_else(|| quantize(images, Format::UInt8), Ok)?;
        let filters = own_filters.map_or_else(|| quantize(filters, Format::Int8), Ok)?;
        if dtype == DType::F32 {
            return self.on_integers(
                &images,
                &filters,
                &output.layout.shape,
                bytemuck::cast_slice_mut(output.bytes),
            );
        }
        let (shape, mut singles) =
            (output.layout.shape.clone(), vec![0.0; output.bytes.len() / dtype.size()]);
        self.on_integers(&images, &filters, &shape, &mut singles)?;
        Einsum::from(Tensor::from_vec(singles, &shape)?).plan_into(output)?.execute().map(drop)
    }

    fn on_integers(
        &self,
        images: &Quantized,
        filters: &Quantized,
        shape: &[usize],
        output: &mut [f32],
    ) -> Result<()> {
        let (Some(integers), Some(filters), &[count, channels, height, width]) =
            (images.integers(), filters.filters(), &images.descriptor().shape[..])
        else {
            unreachable!("both were made integers with four axes");
        };
        let bias = match &self.bias {
            Some(bias) => bias.as_slice::<f32>().map_or_else(
                || bias.to_vec(),
                |bias| Ok(bias.iter().map(|&x| x.into()).collect()),
            )?,
            None => Vec::new(),
        };
        let job = Convolution {
            codes: integers.codes,
            is_signed: integers.min_code < 0,
            grids: &(0..count)
                .map(|image| images.grid(image * channels * height * width))
                .collect::<Vec<_>>(),
            shape: [channels, height, width],
            filters,
            bias: &bias,
            stride: self.stride,
            padding: self.padding,
            dilation: self.dilation,
            output: [shape[2], shape[3]],
        };
        let settings = Settings {
            threads: self.threads,
            backend: self.backend.clone(),
            ..Settings::default()
        };
        let (backend, threads) = (settings.scheduler(None, DType::F32)?, settings.threads()?);
        einstream_runtime::with_workspace(threads.min(64) << 20, |workspace| {
            einstream_runtime::with_team(|team| {
                backend.convolve(
                    &job,
                    output,
                    Resources { team, threads, workspace, watch: &|_| true },
                );
            });
            Ok(())
        })
    }

    /// The convolution as an einsum over a view of every window of the padded images.
    fn by_windows(
        &self,
        images: &Tensor<'_>,
        filters: &Tensor<'_>,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let (own, taps, result) = (images.shape(), filters.shape(), output.layout.shape.clone());
        let dtype =
            if images.dtype().is_exact() { images.dtype() } else { images.dtype().arithmetic() };
        let padded = Layout::row_major(
            dtype,
            &[own[0], own[1], own[2] + 2 * self.padding[0], own[3] + 2 * self.padding[1]],
        );
        let mut bytes = Block::new(checked_bytes(dtype, &padded.shape)?)?;
        let inside = padded.slice(&Region::new(&[0, 0, self.padding[0], self.padding[1]], own));
        Einsum::from(images).plan_into(ViewMut { bytes: &mut bytes, layout: inside })?.execute()?;
        let [image, channel, line, pixel] = [0, 1, 2, 3].map(|axis| padded.strides[axis]);
        let step = |stride: isize, count: usize| stride.wrapping_mul(count as isize);
        let windows = Layout {
            shape: [own[0], self.groups, taps[1], result[2], taps[2], result[3], taps[3]][..]
                .into(),
            strides: [
                image,
                step(channel, taps[1]),
                channel,
                step(line, self.stride[0]),
                step(line, self.dilation[0]),
                step(pixel, self.stride[1]),
                step(pixel, self.dilation[1]),
            ][..]
                .into(),
            ..padded
        };
        let each = taps[0] / self.groups;
        let filters = filters.reshape(&[self.groups, each, taps[1], taps[2], taps[3]])?;
        let mut sums = Einsum::new("ngcyaxb,gocab->ngoyx")?
            .operand(Tensor::from_bytes(bytes, windows)?)
            .operand(filters)
            .lazy()?;
        if let Some(bias) = &self.bias {
            sums = (&sums + bias.reshape(&[self.groups, each, 1, 1])?)?;
        }
        let mut job = self.precision.into_iter().fold(Einsum::from(sums), Einsum::precision);
        job = self
            .backend
            .iter()
            .fold(self.threads.into_iter().fold(job, Einsum::threads), Einsum::backend);
        let layout = Layout::row_major(
            output.layout.dtype,
            &[result[0], self.groups, each, result[2], result[3]],
        );
        job.plan_into(ViewMut { bytes: output.bytes, layout })?.execute().map(drop)
    }
}
