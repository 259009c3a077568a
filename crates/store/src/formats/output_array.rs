//! What a format is asked to write, and its answer.

use einstream_tensor::{ArrayInfo, DType, Dims, Error, Result, format_shape};

use super::{InputFile, WriteOptions};
use crate::bytes::SharedFolder;
use crate::commit::is_occupied;
use crate::{Location, Sink, Site};

/// The most bytes in a chunk whose shape the user did not choose. Larger chunks compress better and
/// make fewer files; smaller ones waste less when a slice is read.
const DEFAULT_CHUNK_BYTES: usize = 1 << 20;

/// An array that a format is asked to write.
#[derive(Clone)]
pub struct OutputArray {
    /// What the path of `location` counts from.
    pub folder: SharedFolder,
    pub location: Location,
    pub dtype: DType,
    pub shape: Dims<usize>,
    pub options: WriteOptions,
    /// Whether its file may hold arrays of other programs, which it must agree with.
    pub has_neighbours: bool,
}

/// A format's answer: how it would write the array.
pub struct Prepared {
    /// The array's location, with its name filled in.
    pub location: Location,
    pub info: ArrayInfo,
    /// Bytes of an existing file that are copied to keep its other arrays.
    pub copied_bytes: u64,
    /// Starts the array aside, or with `true` takes up the one that an earlier run left there.
    pub begin: fn(&OutputArray, &Site, bool) -> Result<Box<dyn Sink>>,
    /// Whether the chunks are written twice, and so need twice the space.
    pub is_spooled: bool,
    /// Whether its sink can [adopt](Sink::adopt) arrays that were written with the same options.
    pub adopts: bool,
    /// Whether it writes the [`Labels`](super::Labels) of the options.
    pub has_labels: bool,
}

/// One array of an archive.
#[allow(missing_docs, reason = "the names say it all")]
pub struct Member {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// What it stands for, if it is the bytes of a GGUF tensor's blocks.
    pub blocks: Option<MemberBlocks>,
}

/// A tensor of ggml's blocks.
pub struct MemberBlocks {
    /// Their type.
    pub kind: &'static einstream_quant::ggml::BlockType,
    /// The format that was asked for, which may not have suited its rows.
    pub asked: Option<einstream_quant::Format>,
    /// The shape of its elements.
    pub shape: Vec<usize>,
}

impl Member {
    /// An array of plain numbers.
    pub fn new(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), blocks: None }
    }
}

impl OutputArray {
    /// What is at its path now, to be read.
    pub fn existing(&self) -> InputFile {
        InputFile::new(&self.folder, &self.location.path)
    }

    /// Whether there is a file at its path that writing would destroy.
    pub fn is_occupied(&self) -> Result<bool> {
        let path = &self.location.path;
        if self.location.is_remote() { Ok(self.folder.has_object(path)) } else { is_occupied(path) }
    }

    /// Near-cubes of about a mebibyte: the longest axis is halved until the chunk fits.
    pub fn default_chunks(&self) -> Dims<usize> {
        let bytes_of = |chunks: &[usize]| {
            chunks.iter().map(|&extent| extent.max(1)).product::<usize>() * self.dtype.size()
        };
        let mut chunks = self.shape.clone();
        while bytes_of(&chunks) > DEFAULT_CHUNK_BYTES {
            // Of equally long axes the first is cut, which keeps rows long.
            if let Some(longest) = chunks.iter_mut().rev().max() {
                *longest = longest.next_power_of_two() / 2;
            }
        }
        chunks
    }

    /// The chunks that were asked for, cut to the array; or the default, if an option needs some.
    pub fn chunks(&self) -> Result<Option<Dims<usize>>> {
        let Self { shape, options, .. } = self;
        let chunks = match &options.chunks {
            Some(chunks) if chunks.len() != shape.len() || chunks.contains(&0) => {
                return Err(Error::request(format!(
                    "chunks {} do not suit an array of shape {}; give one positive number for each axis",
                    format_shape(chunks),
                    format_shape(shape)
                )));
            }
            Some(chunks) => {
                chunks.iter().zip(shape).map(|(&chunk, &extent)| chunk.min(extent)).collect()
            }
            None if options.compression.is_none() && options.drop_below.is_none() => {
                return Ok(None);
            }
            None => self.default_chunks(),
        };
        Ok(Some(chunks).filter(|_| !shape.is_empty() && !shape.contains(&0)))
    }
}
