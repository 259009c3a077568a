//! The planner: from a graph of operations and a memory budget to loop nests over tiles.
//!
//! [`plan`] turns a [`Request`] into a [`Plan`], and [`Tasks`] turns each of the plan's stages into
//! the reads, steps and writes that the runtime carries out. The planner sees shapes and never data.
//! It does no I/O and reads no clock, so one request always gives one plan. Resumed runs and shards
//! rely on that.
//!
//! # Words
//!
//! | Word | Meaning | In `ik,jk->ij` |
//! |---|---|---|
//! | label | An index, by its number | `i`, `j`, `k` |
//! | term | A tensor with a label on each axis: a load or a step | A, B and their product |
//! | load | A term that is read from an array | A and B |
//! | step | A term that is computed from others, by a product or a sweep | the product |
//! | stage | A tree of terms that runs as one loop nest, and writes one array | all three terms |
//! | cut | A term that is stored whole, and so ends a stage | none |
//! | tile | A box of a term that the runtime holds in memory | some rows of A |
//! | turn | One iteration of a loop over tiles | |
//! | pass | Reading or computing each of a term's tiles once | |
//! | unit | One tile of a stage's result, and all the work for it | |
//! | task | One read, one step on its inputs' tiles, or one write | |
//! | lane | One of several executors that share a stage, each with its own threads and tiles | |
//! | class | The terms that are equal but for their labels | A and B, if they are one array |
//! | twin | A term whose tile is always that of another of its class, and is not made again | then B, if only `k` is tiled |
//! | orbit | Tiles that permuting some labels takes to each other | the result's (1, 2) and (2, 1) |
//! | rider | A small result that is added up in memory while a stage runs for another | A's column sums |
//! | chunk | A file's unit of storage | |
//! | shard | A part of a job that one process runs | |
//!
//! # How to read it
//!
//! Start with what goes in and what comes out: `request`, `graph`, `term` and `plan`. Then follow a
//! request from `planner`:
//!
//! 1. `packing` makes other forms of a graph with packed triangles. `lower` turns the graph into
//!    terms, and fuses element-wise work into steps. It asks `order` in which order to contract each
//!    einsum's operands.
//! 2. `stages` chooses the cuts, and shares the budget among threads, temporaries and tiles.
//! 3. `tiling` chooses each stage's tiles and its `lanes`, by a model of memory and a model of time.
//!    It shares tiles within `classes`, and goes through them in the `orbits` that `symmetry` finds.
//! 4. `tasks` walks a finished stage's loops.
//!
//! The first three are nested searches: each order is tried with several sets of cuts, and each of
//! their stages with many tilings. `effort` says when to stop. The docs of `tiling` and `tasks` work
//! one small product through with numbers, which their tests check.
//!
//! Off that path, `parse` and `subscripts` read an einsum expression, `shards` divides a job among
//! processes, and `print` shows a plan. `machine` and `rungs` are parts of a request.
#![forbid(unsafe_code)]

mod bands;
mod classes;
mod effort;
#[cfg(test)]
mod example;
mod forecast;
mod forest;
mod graph;
mod interrupt;
mod lanes;
mod lower;
mod machine;
mod orbits;
mod order;
mod packing;
mod parse;
mod plan;
mod planner;
mod print;
mod request;
pub mod rewrite;
mod rungs;
mod shards;
mod stages;
mod subscripts;
mod symmetry;
mod tasks;
mod term;
mod tiling;

pub use graph::{Function, Graph, Node, NodeId, NodeKind};
pub use interrupt::Interrupt;
pub use lanes::{Lanes, Sharing};
pub use machine::rates::{ArithmeticRates, Bf16Kernel, IntegerKernels};
pub use machine::{ByResource, Machine, Resource};
pub use orbits::Orbits;
pub use order::{OrderCache, Path, best_path, path_from_positions, positions_of_path};
pub use parse::{Expression, Subscript};
pub use plan::{ArrayId, Placement, Plan, Rider, Stage, Temporary, Totals};
pub use planner::{plan, plan_with};
pub use print::StepSummary;
pub use request::{Request, Restrictions, UNCHARGED_PLANNING_BYTES};
pub use rungs::Rungs;
pub use shards::{IndexSpace, Sharding};
pub use subscripts::Subscripts;
pub use tasks::{Known, Mirror, Task, Tasks, UNIT_IS_WRITTEN};
pub use term::{Label, Load, Step, Term, TermKind};
pub use tiling::MIN_PART_BYTES;
