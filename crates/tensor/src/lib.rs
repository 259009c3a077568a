//! The words that all of einstream's crates share. Nothing here reads a file or starts a thread.
//!
//! # How to read it
//!
//! | About | Modules | Start with |
//! |---|---|---|
//! | Numbers | `dtype`, `element`, `precision` | [`DType`] |
//! | Arrays | `region`, `view`, `info`, `index_map`, `picks` | [`Region`], a box of indices, and [`Layout`], where each lies |
//! | Memory | `allocation`, `encoding`, `lines` | [`Allocation`], and [`Encoded`] for quantized arrays |
//! | Work | [`elementwise`], `program`, `operation`, `summary`, `block_sizes` | [`Operation`], which is all that a kernel is told to do |
//! | Telling the user | `error`, `message`, `size`, `text` | [`Error`] |
#![forbid(unsafe_code)]

mod allocation;
mod block_sizes;
mod dtype;
mod element;
pub mod elementwise;
mod encoding;
mod error;
mod index_map;
mod info;
mod lines;
mod link;
mod message;
mod operation;
mod picks;
mod precision;
mod program;
mod region;
mod size;
mod summary;
mod text;
mod triangle;
mod view;

pub use allocation::Allocation;
pub use block_sizes::BlockSizes;
pub use dtype::DType;
pub use element::{Element, Scalar, types};
pub use elementwise::{Binary, Elementwise, Ternary, Unary};
pub use encoding::{Encoded, Grid, Integers};
pub use error::{Error, ErrorKind, Result};
pub use index_map::{IndexMap, Stride, reshape_groups};
pub use info::{ArrayInfo, MAX_RANK, Medium, SIEVE_BYTES, checked_bytes};
pub use lines::{LineCodes, LineFormat, LineParts, Rotation};
pub use link::Link;
pub use message::{Mention, Message, OptionName, OptionValue};
pub use operation::{Arithmetic, Operation, Presence, Role};
pub use picks::{Picks, Run};
pub use precision::Precision;
pub use program::{Instruction, Op, Program, Reduction};
pub use region::{Region, advance, even_part};
pub use size::{format_shape, format_size, parse_size};
pub use summary::{Numbering, Ranking, Summary, TOP_INDEX_BITS, TOP_LOW_BITS};
pub use text::printable;
pub use triangle::Triangle;
pub use view::{Layout, Order, View, ViewMut, is_all_zero, little_endian};

/// One value per axis, kept on the stack at the usual ranks.
pub type Dims<T> = smallvec::SmallVec<[T; 6]>;
