//! A convolution of 8-bit codes, with one scale for each image and each filter. Its sums are exact.

use std::ops::Range;

use einstream_backend::{Convolution, MAX_FILTER_LEN};
use einstream_quant::{Format, Per, Quantized, Scheme};
use einstream_runtime::Reservation;
use einstream_tensor::{DType, Encoded, Layout, Precision, Result, ViewMut};

use super::{Call, Sizes};
use crate::options::Options;
use crate::quantize::Quantizer;
use crate::tensor::Tensor;

/// What a weight takes when it is made ready for the kernel: its code, and that widened to 16 bits.
const BYTES_PER_WEIGHT: usize = 3;

/// Codes, and their room in the budget if the call has had to make or load them.
pub(super) struct Codes {
    codes: Quantized,
    _room: Option<Reservation>,
}

/// The operands that are codes of the right kind already.
pub(super) struct IntegerOperands {
    images: Option<Codes>,
    filters: Option<Codes>,
}

impl Call<'_> {
    /// `None` unless the convolution is to run on integers: because both operands are such codes, or
    /// because that precision is forced.
    pub(super) fn integer_operands(&self, result_type: DType) -> Result<Option<IntegerOperands>> {
        let Sizes { group_channels, taps, .. } = self.sizes;
        let forced = self.session.options().precision;
        let is_forced = forced == Some(Precision::Int8);
        // The kernel gives `f32`, which is not to pass for `f64` unasked.
        let suits_type =
            result_type.arithmetic() == DType::F32 || (is_forced && result_type == DType::F64);
        let is_empty = self.images.shape().contains(&0) || self.filters.shape().contains(&0);
        let sums_fit = group_channels * taps[0] * taps[1] <= MAX_FILTER_LEN;
        if !suits_type || is_empty || !sums_fit || !(is_forced || forced.is_none()) {
            return Ok(None);
        }
        let suits_images = |Codes { codes, .. }: &Codes| {
            let is_bytes = codes.integers().is_some_and(|integers| integers.bits == 8);
            is_bytes && codes.is_integer_by_first_axis()
        };
        let images = self.stored_codes(&self.images)?.filter(suits_images);
        let filters = self.stored_codes(&self.filters)?;
        let filters = filters.filter(|filters| filters.codes.filters().is_some());
        let are_both_codes = images.is_some() && filters.is_some();
        Ok((is_forced || are_both_codes).then_some(IntegerOperands { images, filters }))
    }

    /// The codes of `tensor` in memory, if it is a quantized array.
    fn stored_codes(&self, tensor: &Tensor<'_>) -> Result<Option<Codes>> {
        let Some(array) = tensor.array() else { return Ok(None) };
        let Some(coded) = array.source().quantized() else { return Ok(None) };
        let mut room = None;
        if array.file().is_some() {
            room =
                Some(self.pass.pool().reserve(coded.descriptor().bytes(), "an operand's codes")?);
        }
        let codes = coded.load();
        array.check_unchanged(false)?;
        Ok(Some(Codes { codes: codes?, _room: room }))
    }

    /// Quantizes `tensor` with a scale for each index of its first axis.
    fn quantize(
        &self,
        tensor: &Tensor<'_>,
        format: Format,
        bytes_per_code: usize,
    ) -> Result<Codes> {
        let pool = self.pass.pool();
        let len: usize = tensor.shape().iter().product();
        let room = pool.reserve(len * bytes_per_code, "an operand's codes")?;
        let scheme = Scheme {
            format: Some(format),
            per: Some(Per::Axis(0)),
            is_asymmetric: format == Format::UInt8,
            ..Scheme::default()
        };
        let options = Options {
            memory: Some(pool.limit_bytes() - pool.used_bytes()),
            threads: self.session.options().threads,
            ..Options::default()
        };
        let codes =
            Quantizer { scheme, options, ..Quantizer::default() }.quantize(tensor.into())?;
        Ok(Codes { codes, _room: Some(room) })
    }

    pub(super) fn on_integers(
        &self,
        operands: IntegerOperands,
        output: &mut ViewMut<'_>,
    ) -> Result<()> {
        let filters = match operands.filters {
            Some(filters) => filters,
            None => self.quantize(&self.filters, Format::Int8, BYTES_PER_WEIGHT)?,
        };
        let bias = self.bias()?;
        let Sizes { channels, pixels: [height, width], .. } = self.sizes;
        let mut bytes_per_image = 0;
        if operands.images.is_none() {
            bytes_per_image += channels * height * width;
        }
        if output.layout.dtype != DType::F32 {
            bytes_per_image += self.sizes.output_len_per_image() * size_of::<f32>();
        }

        for batch in self.batches(bytes_per_image) {
            let fresh;
            let (images, within) = match &operands.images {
                Some(all) => (all, batch.clone()),
                None => {
                    fresh =
                        self.quantize(&self.images.slice(0, batch.clone(), 1)?, Format::UInt8, 1)?;
                    (&fresh, 0..batch.len())
                }
            };
            let kernel =
                Kernel { images: &images.codes, within, filters: &filters.codes, bias: &bias };
            self.convolve_batch(&kernel, self.output_of(&batch, output))?;
        }
        Ok(())
    }

    /// By filter, or empty if there is no bias.
    fn bias(&self) -> Result<Vec<f64>> {
        let Some(bias) = &self.conv.bias else { return Ok(Vec::new()) };
        if let Some(singles) = bias.as_slice::<f32>() {
            return Ok(singles.iter().map(|&value| value.into()).collect());
        }
        let mut values = vec![0.0_f64; self.sizes.filters];
        let layout = Layout::row_major(DType::F64, bias.shape());
        let view = ViewMut { bytes: bytemuck::cast_slice_mut(&mut values), layout };
        self.compute_into(&self.plain_session(), bias, view)?;
        Ok(values)
    }

    fn convolve_batch(&self, kernel: &Kernel<'_>, output: ViewMut<'_>) -> Result<()> {
        if output.layout.dtype == DType::F32 {
            return self.run_kernel(kernel, bytemuck::cast_slice_mut(output.bytes));
        }
        let layout = Layout::row_major(DType::F32, &output.layout.shape);
        let len: usize = layout.shape.iter().product();
        let mut singles = self.pass.pool().take(len * size_of::<f32>(), "the sums in f32")?;
        self.run_kernel(kernel, bytemuck::cast_slice_mut(&mut singles))?;
        self.compute_into(&self.plain_session(), &Tensor::from_bytes(singles, layout)?, output)
    }

    fn run_kernel(&self, kernel: &Kernel<'_>, output: &mut [f32]) -> Result<()> {
        let Kernel { images, within, filters, bias } = kernel;
        let Sizes { channels, pixels: [height, width], output_pixels, .. } = self.sizes;
        let image_len = channels * height * width;
        let integers = images.integers().expect("the images are integer codes");
        let grids: Vec<_> = within.clone().map(|image| images.grid(image * image_len)).collect();
        let convolution = Convolution {
            codes: &integers.codes[within.start * image_len..within.end * image_len],
            is_signed: integers.min_code < 0,
            grids: &grids,
            shape: [channels, height, width],
            filters: filters.filters().expect("the filters are integer codes"),
            bias,
            stride: self.conv.stride,
            padding: self.conv.padding,
            dilation: self.conv.dilation,
            output: output_pixels,
        };
        self.pass.convolve(&self.session.scheduler(DType::F32)?, &convolution, output)
    }
}

/// The operands of one run of the kernel.
struct Kernel<'k> {
    images: &'k Quantized,
    /// The images of those codes that the run is for.
    within: Range<usize>,
    filters: &'k Quantized,
    bias: &'k [f64],
}
