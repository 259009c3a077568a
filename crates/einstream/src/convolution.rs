//! Two-dimensional convolution.

use einstream_engine as engine;
use einstream_tensor::{Allocation, ViewMut, checked_bytes};

use crate::{DType, Operand, Precision, Result, Tensor};

/// A convolution as neural networks have it: images in NCHW order, and filters in OIHW order that
/// are not flipped. Each pair is for height and width. The result is in memory.
/// All else that it allocates stays within the [configured](crate::config()) budget.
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
pub struct Conv2d<'a>(engine::convolution::Conv2d<'a>);

#[expect(clippy::derivable_impls, reason = "deriving would change the released signature")]
impl Default for Conv2d<'_> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<'a> Conv2d<'a> {
    /// A convolution with a stride of 1, no padding and no bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one number to each output channel.
    pub fn bias(mut self, bias: Tensor<'a>) -> Self {
        self.0.bias = Some(bias.0);
        self
    }

    /// The step from one output pixel to the next.
    pub fn stride(mut self, stride: [usize; 2]) -> Self {
        self.0.stride = stride;
        self
    }

    /// The zeros on each side.
    pub fn padding(mut self, padding: [usize; 2]) -> Self {
        self.0.padding = padding;
        self
    }

    /// The step from one tap to the next.
    pub fn dilation(mut self, dilation: [usize; 2]) -> Self {
        self.0.dilation = dilation;
        self
    }

    /// Cuts the channels and the filters into this many groups, which do not meet.
    pub fn groups(mut self, groups: usize) -> Self {
        self.0.groups = groups;
        self
    }

    /// Forces the arithmetic.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.0.options.precision = Some(precision);
        self
    }

    /// The most compute threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.0.options.threads = Some(threads);
        self
    }

    /// Forces one of the [`backends`](crate::backends).
    pub fn backend(mut self, name: impl Into<String>) -> Self {
        self.0.options.backend = Some(name.into());
        self
    }

    /// Computes the convolution of `images` with `filters`.
    pub fn apply(
        &self,
        images: impl Into<Operand<'a>>,
        filters: impl Into<Operand<'a>>,
    ) -> Result<Tensor<'static>> {
        let images = images.into().0.resolve(DType::F64)?;
        let filters = filters.into().0.resolve(DType::F64)?;
        let layout = self.0.layout(&images, &filters)?;
        let mut bytes = Allocation::new(checked_bytes(layout.dtype, &layout.shape)?)?;
        self.0.apply_into(
            &images,
            &filters,
            ViewMut { bytes: &mut bytes, layout: layout.clone() },
        )?;
        engine::Tensor::from_bytes(bytes, layout).map(Tensor)
    }
}
