//! Arrays in files and in memory, read and written a box at a time.
//!
//! A *box* is a range of indices on each axis. A [`Source`] is an array whose boxes are read, and a
//! [`Sink`] is one whose boxes are written. Neither allocates anything large: the caller lends the
//! workspace that the array's `ArrayInfo` asks for.
//!
//! Read the modules in this order. Of the numbered ones, each builds only on those before it.
//!
//! 1. `array`: the two traits.
//! 2. [`bytes`]: where bytes are kept, on a local disk, on a server or in memory. It knows nothing of arrays.
//! 3. `commit`: how a result is claimed, built out of sight and put in place. It knows no format.
//! 4. `formats`: one module a file format, which turns boxes into ranges of bytes and decodes them.
//!    A format never opens a file: it is handed objects and folders.
//! 5. `input` and `output`: the entries. [`open`] and [`Destination`] look a format up in the table,
//!    and hand it its bytes.
//!
//! Beside these stand the arrays that need no format: `linked`, `memory`, `scratch`, `shelf` and `views`.
#![forbid(unsafe_code)]
#![cfg_attr(not(feature = "object-storage"), allow(unused, reason = "much serves only that"))]

mod array;
pub mod bytes;
mod commit;
mod formats;
mod input;
mod linked;
mod location;
mod memory;
mod output;
mod scratch;
mod shelf;
mod views;

pub use array::{Backing, Built, Seal, Sink, Source, StoredLines, read_to_vec};
pub use bytes::local::{check_space, followed, strict_stamp};
pub use bytes::{Caller, Origin, StorageOptions, Traffic, changed_error, fingerprint, folder_of};
pub use commit::{Claim, Dependence, PartNorms, Receipt, Receipts, Site, open_hidden};
pub use formats::{
    Attribute, Coded, Compression, FLUSH_IF_HELD, Labels, LoadedBlocks, Member, MemberBlocks,
    QuantizedMemory, WriteOptions,
};
pub use input::{Entry, Input, is_gguf, list, list_in, names, open, open_in};
pub use location::Location;
pub use memory::Memory;
pub use output::{Archive, Destination, Shards};
pub use scratch::Scratch;
pub use shelf::open_shelved;
pub use views::{unpacked, view};
