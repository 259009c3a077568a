//! The vocabulary that einstream's crates share: element types, views, programs and tile grids.
#![forbid(unsafe_code)]

mod block;
mod block_sizes;
mod dtype;
mod element;
pub mod elementwise;
mod encoding;
mod error;
mod index_map;
mod info;
mod message;
mod operation;
mod precision;
mod program;
mod region;
mod size;
mod text;
mod view;

pub use block::Block;
pub use block_sizes::BlockSizes;
pub use dtype::DType;
pub use element::{Element, Scalar, types};
pub use elementwise::{Binary, Elementwise, Unary};
pub use encoding::{Encoded, Grid, Integers};
pub use error::{Error, ErrorKind, Result};
pub use index_map::{IndexMap, Stride, reshape_groups, triangle_side};
pub use info::{ArrayInfo, MAX_RANK, Medium, SIEVE_BYTES, checked_bytes};
pub use message::{Mention, Message, OptionName, OptionValue};
pub use operation::{Arithmetic, Operation, Presence, Role};
pub use precision::Precision;
pub use program::{Instruction, Op, Program, Reduction};
pub use region::{Region, advance};
pub use size::{format_shape, format_size, parse_size};
pub use text::printable;
pub use view::{Layout, Order, View, ViewMut, is_all_zero, little_endian};

/// One value per axis, kept on the stack at the usual ranks.
pub type Dims<T> = smallvec::SmallVec<[T; 6]>;
