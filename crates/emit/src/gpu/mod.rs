//! A script as plain GPU kernels: a thread for each element of a step's result, and a loop for its sum.
//!
//! `body.rs` writes the statements of one kernel. `cuda.rs` and `triton.rs` spell them, and add the
//! code that launches the kernels. In every language a kernel has this form:
//!
//! ```text
//! at = the number of this thread's element
//! before the loop:  the indices that `at` stands for; sum = 0
//! for turn in 0..turns:
//!     in the loop:  the indices that `turn` stands for; sum += the term there
//! after the loop:   work on the finished sum
//! result[at] = value
//! ```

mod body;
pub mod cuda;
pub mod triton;

use einstream_tensor::elementwise::{Code, Spelling};
use einstream_tensor::{DType, Error, Result, Scalar};

use crate::script::Script;
use crate::syntax::list;

/// The elements of a result that one block of threads computes. It is a whole number of warps on
/// every GPU, and within every GPU's limit.
const BLOCK_LEN: usize = 256;

/// One step's code.
pub struct Kernel {
    /// The number of the array that it writes.
    pub result: usize,
    /// The numbers of the arrays that it reads, in ascending order.
    pub inputs: Vec<usize>,
    /// The number of the result's elements.
    pub len: usize,
    /// The number of terms in each.
    pub turns: usize,
    pub before_loop: Vec<String>,
    pub in_loop: Vec<String>,
    pub after_loop: Vec<String>,
    /// The expression to store.
    pub value: String,
}

/// The words of one language.
pub trait Dialect {
    /// The operator that divides integers.
    fn integer_division(&self) -> &'static str;
    /// Its column among an operation's spellings.
    fn code(&self, spelling: &Spelling) -> Code;
    /// The name of a type, if the language has it.
    fn type_name(&self, dtype: DType) -> Option<String>;
    /// The statement that gives a new variable its first value.
    fn declare(&self, type_name: &str, name: &str, value: &str) -> String;
    /// The statement that gives a variable a later value.
    fn assign(&self, name: &str, value: &str) -> String;
    /// The expression for an element of an array.
    fn load(&self, array: usize, index: &str) -> String;
    /// The expression that is `then` where `condition` holds, and else `otherwise`.
    fn choose(&self, condition: &str, then: &str, otherwise: &str) -> String;
    /// The expression for a number.
    fn constant(&self, value: Scalar, dtype: DType, type_name: &str) -> String;
    /// The expression for `value` in another type.
    fn convert(&self, value: &str, type_name: &str) -> String;
    /// The whole source. `type_names` has the name of each array's type.
    fn source(&self, script: &Script, type_names: &[String], kernels: &[Kernel]) -> String;
}

/// The source of `script` in `dialect`.
pub fn print(script: &Script, dialect: &dyn Dialect) -> Result<String> {
    let mut type_names = Vec::new();
    for array in &script.arrays {
        type_names.push(type_name(dialect, array.dtype)?);
    }
    let mut kernels = Vec::new();
    for (result, step) in script.numbered_steps() {
        kernels.push(body::kernel(dialect, script, step, result)?);
    }
    Ok(dialect.source(script, &type_names, &kernels))
}

fn type_name(dialect: &dyn Dialect, dtype: DType) -> Result<String> {
    dialect.type_name(dtype).ok_or_else(|| {
        Error::request(format!("its kernels have no {dtype}; use stablehlo, jax or torch"))
    })
}

/// `statements` as lines, each indented by `depth` levels.
fn indented(statements: &[String], depth: usize) -> String {
    statements.iter().map(|statement| format!("{}{statement}\n", "    ".repeat(depth))).collect()
}

impl Kernel {
    /// The names of the arrays that it reads, and then of the one that it writes.
    fn arguments(&self) -> String {
        list(self.inputs.iter().chain([&self.result]).map(|array| format!("x{array}")))
    }

    /// The intermediates that can be freed after it, since no later one of `kernels` reads them.
    fn last_reads(&self, script: &Script, kernels: &[Self]) -> Vec<usize> {
        let is_read_later = |array: usize| {
            kernels.iter().any(|other| other.result > self.result && other.inputs.contains(&array))
        };
        let is_intermediate = |array: usize| array >= script.operands().len();
        let inputs = self.inputs.iter().copied();
        inputs.filter(|&array| is_intermediate(array) && !is_read_later(array)).collect()
    }
}
