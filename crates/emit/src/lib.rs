//! A plan as source code for other systems.
//!
//! One walk turns the stages into a list of steps on whole arrays. [`arrays`] spells each as calls
//! to an array library, and [`kernels`] as a loop nest; a small printer for each target has the words.
//! Only numbers reach the code, never a user's names.
#![forbid(unsafe_code)]

mod arrays;
mod cuda;
mod kernels;
mod python;
mod stablehlo;
mod triton;
mod walk;

use einstream_plan::{Graph, Plan};
use einstream_tensor::{ArrayInfo, DType, Error, Reduction, Result, Scalar};

/// The source for `target` of `plan`, which computes `graph` into an array like `output`.
pub fn emit(target: &str, plan: &Plan, graph: &Graph, output: &ArrayInfo) -> Result<String> {
    let script = &walk::walk(plan, graph, output);
    let source = match &*target.to_ascii_lowercase() {
        "stablehlo" => arrays::print(script, stablehlo::StableHlo::default()),
        "jax" => arrays::print(script, python::Python::new(python::Library::Jax)),
        "torch" => arrays::print(script, python::Python::new(python::Library::Torch)),
        "triton" => kernels::print(script, &triton::Triton),
        "cuda" => kernels::print(script, &cuda::Cuda("cuda")),
        "hip" => kernels::print(script, &cuda::Cuda("hip")),
        _ => {
            return Err(Error::request(format!(
                "unknown target '{target}'; use stablehlo, jax, torch, triton, cuda or hip"
            )));
        }
    };
    source.map_err(|error| error.within(format_args!("cannot emit {target}")))
}

/// The items, with commas between.
fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// A function's name, where the target's is the same as ours.
fn lower_case(function: impl std::fmt::Debug) -> String {
    format!("{function:?}").to_lowercase()
}

/// What a reduction in `dtype` starts from.
fn identity(reduction: Reduction, dtype: DType) -> Scalar {
    let start = match reduction {
        Reduction::Sum => 0.0,
        Reduction::Min => f64::INFINITY,
        Reduction::Max => f64::NEG_INFINITY,
    };
    if dtype.is_exact() { Scalar::Int(start as i64) } else { Scalar::Real(start) }
}

fn no_triangles() -> Error {
    Error::request("a packed triangle cannot be exported; compute unpack_tril first")
}
