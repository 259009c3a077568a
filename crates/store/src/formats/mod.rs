//! File formats: from a box of an array to ranges of bytes, and from those bytes to numbers.
//!
//! A format never opens a file. To read, it is handed an [`InputFile`], whose bytes may lie anywhere.
//! To write, it fills a file or a folder that `commit` has staged. `tests/seam.rs` holds the source to
//! that.
//!
//! Read `table` first, which says what a format provides, and then `npy`, the simplest one. `boxes` is
//! how a box becomes ranges. To add a format, write a module with a [`Format`], and add that row to the
//! table.

// What a format is given, and what it gives back.
mod errors;
mod input_file;
mod opened;
mod options;
mod output_array;
mod table;

// The formats.
mod gguf;
mod hdf5;
mod labels;
mod netcdf3;
mod npy;
mod npz;
mod safetensors;
mod zarr;

// Parts that several formats use.
mod big_endian;
pub mod boxes;
mod cf;
mod codec;
mod contiguous;
mod decoded;
mod dimensions;
mod foreign;
mod json;
mod quantized;
mod zipped;

pub use contiguous::file_info;
pub use errors::which_array;
use errors::{damaged, exists_error};
pub use gguf::LoadedBlocks;
pub use hdf5::FLUSH_IF_HELD;
pub use input_file::InputFile;
pub use labels::{Attribute, Labels};
pub use opened::Opened;
use opened::{Visitor, header_charge};
pub use options::{Compression, WriteOptions};
pub use output_array::{Member, MemberBlocks, OutputArray, Prepared};
pub use quantized::{Coded, QuantizedMemory};
pub use table::{Archiver, FileStart, Format, InBucket};
use table::{Writer, Writing};
