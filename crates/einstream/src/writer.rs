//! Creating an array in a file, box by box.

use einstream_engine::tensor::dense_layout;
use einstream_store::{Claim, Destination, Sink, WriteOptions, check_space, folder_of};
use einstream_tensor::{Region, View, format_shape};

use crate::{Compression, DType, Element, Error, Location, Order, Result, Tensor};

/// Describes an array to create. See the [crate's example](crate).
#[derive(Clone, Debug)]
#[must_use]
pub struct Writer {
    location: Location,
    dtype: DType,
    shape: Vec<usize>,
    options: WriteOptions,
}

impl Writer {
    /// An array at `location`, whose extension gives the format.
    pub fn new(location: impl Into<Location>, dtype: DType, shape: &[usize]) -> Self {
        Self {
            location: location.into(),
            dtype,
            shape: shape.into(),
            options: WriteOptions::default(),
        }
    }

    /// Whether an array that is there may be replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.options.overwrite = overwrite;
        self
    }

    /// Stores the array in chunks of this shape. Writing whole chunks is fastest.
    pub fn chunks(mut self, chunks: &[usize]) -> Self {
        self.options.chunks = Some(chunks.into());
        self
    }

    /// Compresses the chunks.
    pub fn compress(mut self, compression: Compression) -> Self {
        self.options.compression = Some(compression);
        self
    }

    /// The order in which the elements are stored. Boxes are given in row-major order regardless.
    pub fn order(mut self, order: Order) -> Self {
        self.options.order = order;
        self
    }

    /// Starts the array aside.
    pub fn begin(self) -> Result<OpenWriter> {
        let destination = Destination::new(&self.location, self.dtype, &self.shape, &self.options)?;
        check_space(folder_of(self.location.path()), destination.needed_bytes(false), "the array")?;
        let workspace = vec![0; destination.info().workspace_bytes];
        let claim = Claim::take(destination.location())?;
        Ok(OpenWriter {
            sink: destination.begin(&claim, false)?,
            claim,
            location: destination.location().clone(),
            workspace,
        })
    }
}

/// An array that is being written. It appears at [`finish`](Self::finish); dropped before that, it
/// leaves no trace. Elements that were never written are zero.
pub struct OpenWriter {
    sink: Box<dyn Sink>,
    /// Dropped after the sink, whose files it removes.
    claim: Claim,
    location: Location,
    workspace: Vec<u8>,
}

impl OpenWriter {
    /// Writes the box of `shape` that begins at `start`, from `elements` in row-major order.
    pub fn write<T: Element>(
        &mut self,
        start: &[usize],
        shape: &[usize],
        elements: &[T],
    ) -> Result<()> {
        let info = self.sink.info();
        let location = &self.location;
        if T::DTYPE != info.dtype {
            return Err(Error::request(format!(
                "{location} holds {}, not {}",
                info.dtype,
                T::DTYPE
            )));
        }
        let rank = info.shape.len();
        let is_inside = |axis: usize| {
            start[axis].checked_add(shape[axis]).is_some_and(|end| end <= info.shape[axis])
        };
        if start.len() != rank || shape.len() != rank || !(0..rank).all(is_inside) {
            let shape = format_shape(shape);
            let whole = format_shape(&info.shape);
            return Err(Error::request(format!(
                "a box of {shape} at {start:?} is not within {location}, of shape {whole}"
            )));
        }
        let data = View {
            bytes: bytemuck::cast_slice(elements),
            layout: dense_layout::<T>(elements.len(), shape)?,
        };
        self.sink.write(&Region::new(start, shape), &data, &mut self.workspace).map(drop)
    }

    /// Syncs the array, puts it in place and opens it.
    pub fn finish(self) -> Result<Tensor<'static>> {
        self.claim.publish(self.sink)?;
        Tensor::open(self.location)
    }
}
