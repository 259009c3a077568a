//! A plan as source code for other systems.
//!
//! Read it in this order:
//!
//! 1. `script.rs` turns a plan's stages into a *script*: a list of steps on whole arrays. The order of
//!    contraction and the fusion stay, and the tiles go.
//! 2. `arrays/` writes each step as calls to an array library: JAX, PyTorch or StableHLO.
//! 3. `gpu/` writes each step as one loop nest: CUDA, HIP or Triton.
//!
//! In each folder `mod.rs` has a trait with the words that differ between its targets. How a target
//! spells an element-wise operation is not here, but in that operation's row of the table in
//! [`einstream_tensor::elementwise`]. Only numbers reach the code, never a user's names.
#![forbid(unsafe_code)]

mod arrays;
mod gpu;
mod script;
mod syntax;

use einstream_plan::{Graph, Plan};
use einstream_tensor::{ArrayInfo, Error, Result};

use arrays::python::{Library, Python};
use arrays::stablehlo::StableHlo;
use gpu::cuda::Runtime;
use gpu::triton::Triton;
use script::Script;

/// The source for `target` of `plan`, which computes `graph` into an array like `output`.
pub fn emit(target: &str, plan: &Plan, graph: &Graph, output: &ArrayInfo) -> Result<String> {
    let script = Script::of(plan, graph, output);
    script.check_exportable()?;
    let source = match &*target.to_ascii_lowercase() {
        "stablehlo" => arrays::print(&script, &mut StableHlo::default()),
        "jax" => arrays::print(&script, &mut Python::new(Library::Jax)),
        "torch" => arrays::print(&script, &mut Python::new(Library::Torch)),
        "triton" => gpu::print(&script, &Triton),
        "cuda" => gpu::print(&script, &Runtime::Cuda),
        "hip" => gpu::print(&script, &Runtime::Hip),
        _ => {
            return Err(Error::request(format!(
                "unknown target '{target}'; use stablehlo, jax, torch, triton, cuda or hip"
            )));
        }
    };
    source.map_err(|error| error.within(format_args!("cannot emit {target}")))
}
