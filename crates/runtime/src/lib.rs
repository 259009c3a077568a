//! The runtime: runs a plan within its memory.
//!
//! The planner has decided the stages, the tiles, and how many buffers each term has. This crate carries
//! that out, less the work on tiles that turn out to be zero or that an earlier run has done.
//!
//! I/O threads read ahead and write behind, while the compute threads work on
//! one task at a time:
//!
//! ```text
//! I/O threads       read A0 B0 | read A1 B1 | read A2 B2 | write C0, read A3 B3 |
//! compute threads              | C0 = A0·B0 | C0 += A1·B1 | C1 = A2·B2          | ...
//! ```
//!
//! # How to read it
//!
//! | Module | Its job |
//! |---|---|
//! | `execution` | [`run`]: sets up the pool, and goes through the stages |
//! | `executor` | One stage: draws its tasks, and does each. Start here to see how a stage runs |
//! | `lanes` | Several executors on one stage |
//! | `tiles`, `reading` | The present tile of each term, and the reads of the next ones |
//! | `tile_cache` | Tiles that stay in memory because they will be read again |
//! | `io` | The I/O threads, and how a box is cut into parts for them |
//! | `pool` | All large memory, and its limit |
//! | `gauge` | The norms of the operands and the result, measured on the way for the check of a tolerance |
//! | `survey` | The norms of the parts of an array, for screening |
//! | `striped` | An array in memory that several threads write |
//! | `temporary` | An array between two stages |
//! | `journal`, `recovery`, `unit_set` | Which units are written, so that a run can resume |
//! | `event`, `timeline` | Telling the caller what happens, and hearing a request to stop |
//! | `teams` | Compute threads that are kept between runs |
//! | `pass` | Quantizing and convolution, which are not stages but use the pool and the threads |
//!
//! # Threads
//!
//! An executor's thread is also the first of its compute threads, and alone touches its tiles. With one
//! lane, that is the calling thread. Only that one tells the observer. An I/O thread gets a closure that owns a part of one buffer, and
//! answers through a channel. The pool, the journal and the timeline each have a lock, and no code
//! holds two of them.

mod event;
mod execution;
mod executor;
mod gauge;
mod io;
mod journal;
mod lanes;
mod pass;
mod pool;
mod reading;
mod recovery;
mod striped;
mod survey;
mod teams;
mod temporary;
mod tile_cache;
mod tiles;
mod timeline;
mod unit_set;

pub use event::{Event, Observer, PULSE};
pub use execution::{Execution, Output, run};
pub use gauge::{Norms, SourceNorm, sum_of_squares};
pub use journal::Journal;
pub use lanes::memory_nodes;
pub use pass::{ComputeBox, Elements, Pass, Slab};
pub use pool::{Buffer, Pool, Reservation};
pub use survey::{Measured, Survey};
pub use teams::processors;
pub use timeline::{Activity, MemorySample, Recording, Span, Timeline, Track};
