//! Triton. Each of its programs computes a block of the result, so every variable is such a block.

use einstream_tensor::elementwise::{Code, Spelling};
use einstream_tensor::{DType, Scalar, format_shape};

use super::{BLOCK_LEN, Dialect, Kernel, indented};
use crate::script::{Array, Script};
use crate::syntax::python_number;

pub struct Triton;

/// Functions that the table's spellings may call, beside those of the language.
const HELPERS: &str = r#"@triton.jit
def power(a, b):
    size = tl.where(b == 0, 1, tl.exp(b * tl.log(tl.abs(a))))
    sign = tl.where(tl.floor(b) != b, float("nan"), tl.where(tl.floor(b / 2) * 2 == b, 1.0, -1.0))
    return tl.where(a < 0, sign * size, size)
"#;

impl Dialect for Triton {
    fn integer_division(&self) -> &'static str {
        "//"
    }

    fn code(&self, spelling: &Spelling) -> Code {
        spelling.triton
    }

    fn type_name(&self, dtype: DType) -> Option<String> {
        match dtype {
            DType::Bool => Some("tl.int1".into()),
            DType::C64 | DType::C128 | DType::F8E4M3 | DType::F8E5M2 => None,
            _ => Some(format!("tl.{dtype}")),
        }
    }

    fn declare(&self, _type_name: &str, name: &str, value: &str) -> String {
        self.assign(name, value)
    }

    fn assign(&self, name: &str, value: &str) -> String {
        format!("{name} = {value}")
    }

    /// `at * 0` makes the index a block, also where it is the same for all elements.
    fn load(&self, array: usize, index: &str) -> String {
        format!("tl.load(x{array} + (at * 0 + {index}))")
    }

    fn choose(&self, condition: &str, then: &str, otherwise: &str) -> String {
        format!("tl.where({condition}, {then}, {otherwise})")
    }

    fn constant(&self, value: Scalar, dtype: DType, type_name: &str) -> String {
        format!("tl.full([BLOCK], {}, {type_name})", python_number(value, dtype))
    }

    fn convert(&self, value: &str, type_name: &str) -> String {
        format!("{value}.to({type_name})")
    }

    fn source(&self, script: &Script, _type_names: &[String], kernels: &[Kernel]) -> String {
        let mut body = Vec::new();
        for (at, Array { dtype, shape }) in script.operands().iter().enumerate() {
            body.push(format!(
                "x{at} = torch.as_tensor(operands[{at}], dtype=torch.{dtype}).contiguous()"
            ));
            body.push(format!("assert x{at}.shape == {}", format_shape(shape)));
        }
        for kernel in kernels {
            body.extend(launch(kernel, script, kernels));
        }
        format!(
            r#""""Made by einstream. Set TRITON_INTERPRET=1 to run it without a GPU."""

import torch
import triton
import triton.language as tl

BLOCK = tl.constexpr({BLOCK_LEN})


{HELPERS}{definitions}

def contract(*operands):
{body}    return x{result}
"#,
            definitions = kernels.iter().map(definition).collect::<String>(),
            body = indented(&body, 1),
            result = script.result(),
        )
    }
}

/// The host's statements for `kernel`: allocate its result, run it, and free what is done with.
fn launch(kernel: &Kernel, script: &Script, kernels: &[Kernel]) -> Vec<String> {
    let result = kernel.result;
    let Array { dtype, shape } = &script.arrays[result];
    let shape = format_shape(shape);
    let mut statements = vec![
        format!("x{result} = torch.empty({shape}, dtype=torch.{dtype}, device=x0.device)"),
        format!("step{result}[({},)]({})", kernel.len.div_ceil(BLOCK_LEN), kernel.arguments()),
    ];
    for array in kernel.last_reads(script, kernels) {
        statements.push(format!("del x{array}"));
    }
    statements
}

/// Indices wrap around, so elements past the end read something, and only the store needs a mask.
fn definition(kernel: &Kernel) -> String {
    let Kernel { result, len, turns, value, .. } = kernel;
    format!(
        "

@triton.jit
def step{result}({arguments}):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
{before_loop}    for count in range({turns}):
        turn = at * 0 + count
{in_loop}{after_loop}    tl.store(x{result} + at, {value}, mask=at < {len})
",
        arguments = kernel.arguments(),
        before_loop = indented(&kernel.before_loop, 1),
        in_loop = indented(&kernel.in_loop, 2),
        after_loop = indented(&kernel.after_loop, 1),
    )
}
