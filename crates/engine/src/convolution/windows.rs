//! A convolution as an einsum, over a view that shows every window of the padded images.

use std::ops::Range;

use einstream_tensor::{Layout, Region, Result, ViewMut};

use super::{Call, Sizes};
use crate::contraction::Contraction;
use crate::tensor::Tensor;

/// `n` is the image, `g` the group, `c` its channel and `o` its filter; `y` and `x` are the output's
/// pixel, and `a` and `b` the filter's tap.
const EXPRESSION: &str = "ngcyaxb,gocab->ngoyx";

impl Call<'_> {
    pub(super) fn by_windows(&self, output: &mut ViewMut<'_>) -> Result<()> {
        let stored = self.images.dtype();
        let dtype = if stored.is_exact() { stored } else { stored.arithmetic() };
        let Sizes { channels, padded_pixels: [height, width], .. } = self.sizes;
        for batch in self.batches(channels * height * width * dtype.size()) {
            let padded = Layout::row_major(dtype, &[batch.len(), channels, height, width]);
            let windows = self.windows(&batch, &padded)?;
            let sums = self.sums(windows)?;
            let ViewMut { bytes, layout } = self.output_of(&batch, output);
            let layout = Layout::row_major(layout.dtype, sums.shape());
            self.compute_into(&self.session, &sums, ViewMut { bytes, layout })?;
        }
        Ok(())
    }

    /// Copies the images `batch` into memory that is laid out as `padded`, and views that as windows.
    fn windows(&self, batch: &Range<usize>, padded: &Layout) -> Result<Tensor<'static>> {
        let Sizes { group_channels, taps, output_pixels, .. } = self.sizes;
        let images = self.images.slice(0, batch.clone(), 1)?;
        let len_bytes = padded.shape.iter().product::<usize>() * padded.dtype.size();
        let mut bytes = self.pass.pool().take(len_bytes, "the padded images")?;
        bytes.fill(0);
        let [top, left] = self.conv.padding;
        let inside = padded.slice(&Region::new(&[0, 0, top, left], images.shape()));
        let view = ViewMut { bytes: &mut bytes, layout: inside };
        self.compute_into(&self.plain_session(), &images, view)?;

        let &[image, channel, line, pixel] = &padded.strides[..] else {
            unreachable!("images have four axes")
        };
        // Each axis as its extent and its stride. A step that overflows is on an axis of extent 1.
        let every = |count: usize, stride: isize| stride.wrapping_mul(count as isize);
        let axes = [
            (batch.len(), image),
            (self.conv.groups, every(group_channels, channel)),
            (group_channels, channel),
            (output_pixels[0], every(self.conv.stride[0], line)),
            (taps[0], every(self.conv.dilation[0], line)),
            (output_pixels[1], every(self.conv.stride[1], pixel)),
            (taps[1], every(self.conv.dilation[1], pixel)),
        ];
        let (shape, strides) = axes.into_iter().unzip();
        Tensor::from_bytes(bytes, Layout { shape, strides, ..*padded })
    }

    /// The result for `windows`, with its channels as groups and filters.
    fn sums<'t>(&'t self, windows: Tensor<'t>) -> Result<Tensor<'t>> {
        let Sizes { filters, group_channels, taps, .. } = self.sizes;
        let groups = self.conv.groups;
        let grouped = [groups, filters / groups, group_channels, taps[0], taps[1]];
        let operands = vec![windows.into(), self.filters.reshape(&grouped)?.into()];
        let sums = Contraction { operands, ..Contraction::parse(EXPRESSION)? }.lazy()?;
        match &self.conv.bias {
            Some(bias) => &sums + bias.reshape(&[groups, filters / groups, 1, 1])?,
            None => Ok(sums),
        }
    }
}
