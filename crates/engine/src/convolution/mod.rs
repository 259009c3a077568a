//! Two-dimensional convolution, of images in NCHW order with filters in OIHW order.
//!
//! There are two routes. Codes of 8 bits go to a kernel of their own (`integers.rs`). Anything else is
//! an einsum over a view of the images' windows (`windows.rs`). Both take the images in batches that
//! fit the budget. The result is the caller's, and does not count against it.

mod integers;
mod windows;

use std::ops::Range;

use einstream_runtime::Pass;
use einstream_tensor::{DType, Error, Layout, Result, ViewMut, checked_bytes, format_shape};

use crate::options::Options;
use crate::session::Session;
use crate::tensor::Tensor;

/// A convolution, but for its images and filters. Each pair is for height and width.
#[derive(Clone, Debug)]
pub struct Conv2d<'a> {
    /// A number to add to each output channel.
    pub bias: Option<Tensor<'a>>,
    /// The step from one output pixel to the next.
    pub stride: [usize; 2],
    /// The zeros on each side.
    pub padding: [usize; 2],
    /// The step from one tap to the next.
    pub dilation: [usize; 2],
    /// The channels and the filters are cut into this many groups, which do not meet.
    pub groups: usize,
    /// Of these, `memory`, `threads`, `backend` and `precision` apply.
    pub options: Options,
}

impl Default for Conv2d<'_> {
    fn default() -> Self {
        Self {
            bias: None,
            stride: [1; 2],
            padding: [0; 2],
            dilation: [1; 2],
            groups: 1,
            options: Options::default(),
        }
    }
}

/// The extents of a convolution. Each pair is for height and width.
struct Sizes {
    images: usize,
    channels: usize,
    pixels: [usize; 2],
    padded_pixels: [usize; 2],
    filters: usize,
    /// The channels that one filter sees.
    group_channels: usize,
    taps: [usize; 2],
    output_pixels: [usize; 2],
}

impl Sizes {
    fn output_shape(&self, images: usize) -> [usize; 4] {
        [images, self.filters, self.output_pixels[0], self.output_pixels[1]]
    }

    fn output_len_per_image(&self) -> usize {
        self.output_shape(1).iter().product()
    }
}

/// One call of a convolution.
struct Call<'c> {
    conv: &'c Conv2d<'c>,
    sizes: Sizes,
    images: Tensor<'c>,
    filters: Tensor<'c>,
    session: Session,
    /// Its pool holds all that the call allocates outside the session's runs.
    pass: Pass,
}

impl Call<'_> {
    /// The images in batches, if each needs `bytes_per_image` while its batch is worked on. A batch takes
    /// at most half of what is left of the budget, or else is one image.
    fn batches(&self, bytes_per_image: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let pool = self.pass.pool();
        let room_bytes = (pool.limit_bytes() - pool.used_bytes()) / 2;
        let batch_len = (room_bytes / bytes_per_image.max(1)).max(1);
        let images = self.sizes.images;
        (0..images).step_by(batch_len).map(move |first| first..images.min(first + batch_len))
    }

    /// The part of `output` that the images `batch` give.
    fn output_of<'o>(&self, batch: &Range<usize>, output: &'o mut ViewMut<'_>) -> ViewMut<'o> {
        let dtype = output.layout.dtype;
        let image_bytes = self.sizes.output_len_per_image() * dtype.size();
        ViewMut {
            bytes: &mut output.bytes[batch.start * image_bytes..batch.end * image_bytes],
            layout: Layout::row_major(dtype, &self.sizes.output_shape(batch.len())),
        }
    }

    /// Computes `tensor` into `view`, in what the pool has left.
    fn compute_into(
        &self,
        session: &Session,
        tensor: &Tensor<'_>,
        view: ViewMut<'_>,
    ) -> Result<()> {
        let computation = tensor.astype(view.layout.dtype).computation();
        session.compute_into(&computation, view, self.pass.pool().used_bytes()).map(drop)
    }

    /// The session for work around the convolution itself, which the forced precision is not for.
    fn plain_session(&self) -> Session {
        self.session.with_options(self.session.options().without_accuracy())
    }
}

impl Conv2d<'_> {
    /// The result's type and shape, in row-major order; or what is wrong with the operands.
    pub fn layout(&self, images: &Tensor<'_>, filters: &Tensor<'_>) -> Result<Layout> {
        let sizes = self.sizes(images, filters)?;
        let types = [images.dtype(), filters.dtype()].into_iter();
        let dtype = DType::promote(types.chain(self.bias.as_ref().map(Tensor::dtype)));
        Ok(Layout::row_major(dtype, &sizes.output_shape(sizes.images)))
    }

    /// Computes the result into `output`, which is as [`Self::layout`] says, and aligned.
    pub fn apply_into(
        &self,
        images: &Tensor<'_>,
        filters: &Tensor<'_>,
        mut output: ViewMut<'_>,
    ) -> Result<()> {
        let session = Session::new(self.options.clone())?;
        let bias = self.bias.as_ref().map(Tensor::refreshed).transpose()?;
        let call = Call {
            conv: &Conv2d { bias, options: self.options.clone(), ..*self },
            sizes: self.sizes(images, filters)?,
            images: images.refreshed()?,
            filters: filters.refreshed()?,
            pass: Pass::new(session.budget_bytes(), session.threads()?),
            session,
        };
        match call.integer_operands(output.layout.dtype)? {
            Some(operands) => call.on_integers(operands, &mut output),
            None => call.by_windows(&mut output),
        }
    }

    fn sizes(&self, images: &Tensor<'_>, filters: &Tensor<'_>) -> Result<Sizes> {
        let refuse = |why: &str| {
            let images = format_shape(images.shape());
            let filters = format_shape(filters.shape());
            Err(Error::request(format!(
                "images of shape {images} do not suit filters of shape {filters}: {why}"
            )))
        };
        let (
            &[images, channels, height, width],
            &[filters, group_channels, taps_down, taps_across],
        ) = (images.shape(), filters.shape())
        else {
            return refuse("both need four axes, NCHW and OIHW");
        };
        let groups = self.groups;
        if groups == 0 || self.stride.contains(&0) || self.dilation.contains(&0) {
            return Err(Error::request("stride, dilation and groups must be at least 1"));
        }
        if group_channels.checked_mul(groups) != Some(channels) || !filters.is_multiple_of(groups) {
            return refuse(&format!(
                "with groups={groups}, the images need {groups} × {group_channels} channels, and the filters must number a multiple of {groups}"
            ));
        }
        if self.bias.as_ref().is_some_and(|bias| bias.shape() != [filters]) {
            return refuse(&format!("the bias must have shape ({filters},)"));
        }

        let pixels = [height, width];
        let taps = [taps_down, taps_across];
        let mut padded_pixels = [0; 2];
        let mut output_pixels = [0; 2];
        for axis in 0..2 {
            let extents = || {
                let padded = pixels[axis].checked_add(self.padding[axis].checked_mul(2)?)?;
                // From a filter's first tap to its last.
                let reach = taps[axis].checked_sub(1)?.checked_mul(self.dilation[axis])?;
                let last_start = padded.checked_sub(reach)?.checked_sub(1)?;
                Some((padded, last_start / self.stride[axis] + 1))
            };
            let Some(extents) = extents() else {
                return refuse("a filter must have a tap, and fit the padded image");
            };
            (padded_pixels[axis], output_pixels[axis]) = extents;
        }
        // Past this check, no size in bytes on either route can overflow.
        let largest = [images, channels.max(filters), padded_pixels[0], padded_pixels[1]];
        checked_bytes(DType::C128, &largest)?;
        Ok(Sizes {
            images,
            channels,
            pixels,
            padded_pixels,
            filters,
            group_channels,
            taps,
            output_pixels,
        })
    }
}
