//! What is known of an array without reading its data.

use crate::{DType, Dims, Error, Layout, Link, Order, Result, format_shape};

/// The most axes that a stored array may have.
pub const MAX_RANK: usize = 64;

/// Working memory for picking elements out of a larger read.
pub const SIEVE_BYTES: usize = 128 << 10;

/// How an array's elements are reached, which decides what a box of it costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Medium {
    /// In memory: used where it lies.
    Memory,
    /// In a file, as plain elements: any run can be read or written alone.
    Plain,
    /// In chunks that are decoded, encoded or computed whole.
    Coded,
}

/// The facts about an array that planning needs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArrayInfo {
    /// The type of the elements.
    pub dtype: DType,
    /// The extent of each axis.
    pub shape: Dims<usize>,
    /// The axes from slowest to fastest as stored. Boxes are best read in the same order.
    pub order: Dims<usize>,
    /// Where the elements lie in memory or in the file, if strides can say it.
    pub layout: Option<Layout>,
    /// The shape of a stored chunk, if the array is stored in chunks.
    pub chunks: Option<Dims<usize>>,
    /// How the elements are reached.
    pub medium: Medium,
    /// What reaching them costs, if they are on a server.
    pub link: Option<Link>,
    /// How many in a million of its chunks are not stored, and are known to be zero.
    pub absent_millionths: u32,
    /// Bytes that are stored for a thousand elements, if they are codes with scales.
    pub encoded_millibytes: Option<u32>,
    /// Bytes of working memory that one read or write needs.
    pub workspace_bytes: usize,
    /// Bytes of index that are held in memory while the array is in use.
    pub index_bytes: usize,
    /// The axes that are unpacked from triangles. A box that is whole along them reads no element twice.
    pub paired_axes: Dims<usize>,
}

impl ArrayInfo {
    /// An unchunked row-major array.
    pub fn new(dtype: DType, shape: &[usize], medium: Medium) -> Self {
        Self {
            dtype,
            shape: shape.into(),
            order: Order::RowMajor.axes(shape.len()),
            layout: None,
            chunks: None,
            medium,
            link: None,
            absent_millionths: 0,
            encoded_millibytes: None,
            workspace_bytes: 0,
            index_bytes: 0,
            paired_axes: Dims::new(),
        }
    }

    /// An array that `layout` describes.
    pub fn strided(layout: Layout, medium: Medium) -> Self {
        let plain = Self::new(layout.dtype, &layout.shape, medium);
        Self { order: layout.order(), layout: Some(layout), ..plain }
    }

    /// Notes the share of the chunks that are stored. The others hold `fill`.
    pub fn set_stored_share(&mut self, share: f64, fill: &[u8]) {
        let is_zero = fill.iter().all(|&byte| byte == 0);
        self.absent_millionths = if is_zero { ((1.0 - share) * 1e6).ceil() as u32 } else { 0 };
    }

    /// Whether some chunks are known to be zero.
    pub fn is_sparse(&self) -> bool {
        self.absent_millionths > 0
    }

    /// Whether its axes are stored in their own order.
    pub fn is_row_major(&self) -> bool {
        self.order.iter().filter(|&&axis| self.shape[axis] > 1).is_sorted()
    }

    /// Bytes that are stored for each byte of elements.
    pub fn stored_ratio(&self) -> f64 {
        self.encoded_millibytes
            .map_or(1.0, |stored| f64::from(stored) / 1e3 / self.dtype.size() as f64)
    }

    /// The size of one chunk, if it has chunks.
    pub fn chunk_bytes(&self) -> Option<usize> {
        let chunk = self.chunks.as_ref()?;
        Some(chunk.iter().copied().fold(self.dtype.size(), usize::saturating_mul))
    }

    /// The working memory that a read needs if it also holds a decoded chunk aside.
    pub fn staged_workspace_bytes(&self) -> Option<usize> {
        Some(self.chunk_bytes()?.saturating_add(self.workspace_bytes))
    }

    /// The size of all the elements together.
    pub fn bytes(&self) -> f64 {
        self.shape.iter().map(|&extent| extent as f64).product::<f64>() * self.dtype.size() as f64
    }
}

/// The size of an array in bytes, or an error if no file or memory could hold it.
pub fn checked_bytes(dtype: DType, shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        let rank = shape.len();
        return Err(Error::request(format!("an array has {rank} axes; the limit is {MAX_RANK}")));
    }
    // Empty axes count as 1, so that the strides of an empty array cannot overflow either.
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &n| bytes.checked_mul(n.max(1)));
    match bytes.filter(|&bytes| bytes < 1 << 62) {
        Some(_) if shape.contains(&0) => Ok(0),
        Some(bytes) => Ok(bytes),
        None => Err(Error::request(format!(
            "an array of shape {} is larger than the limit of 4 EiB",
            format_shape(shape)
        ))),
    }
}
