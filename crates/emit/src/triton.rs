//! Triton, with a block of the result in each program.

use einstream_tensor::{Binary, DType, Scalar, Unary, format_shape};

use crate::kernels::{Dialect, Kernel};
use crate::walk::Script;
use crate::{list, lower_case, python};

pub struct Triton;

const HEAD: &str = r#""""Made by einstream. Set TRITON_INTERPRET=1 to run it without a GPU."""

import torch
import triton
import triton.language as tl

BLOCK = tl.constexpr(256)


@triton.jit
def power(a, b):
    size = tl.where(b == 0, 1, tl.exp(b * tl.log(tl.abs(a))))
    sign = tl.where(tl.floor(b) != b, float("nan"), tl.where(tl.floor(b / 2) * 2 == b, 1.0, -1.0))
    return tl.where(a < 0, sign * size, size)
"#;

impl Dialect for Triton {
    const QUOTIENT: &str = "//";

    fn type_name(&self, dtype: DType) -> Option<String> {
        match dtype {
            DType::Bool => Some("tl.int1".into()),
            DType::C64 | DType::C128 | DType::F8E4M3 | DType::F8E5M2 => None,
            _ => Some(format!("tl.{dtype}")),
        }
    }

    fn assign(&self, _: Option<&str>, name: &str, value: &str) -> String {
        format!("{name} = {value}")
    }

    /// The index is made a block, also where it is the same for all.
    fn load(&self, array: usize, index: &str) -> String {
        format!("tl.load(x{array} + (at * 0 + {index}))")
    }

    fn constant(&self, value: Scalar, dtype: DType, type_name: &str) -> String {
        format!("tl.full([BLOCK], {}, {type_name})", python::number(value, dtype))
    }

    fn convert(&self, value: &str, type_name: &str) -> String {
        format!("{value}.to({type_name})")
    }

    fn function(&self, function: Unary, value: &str) -> String {
        format!("tl.{}({value})", lower_case(function))
    }

    fn function_of_two(&self, function: Binary, dtype: DType, [a, b]: [&str; 2]) -> String {
        match function {
            Binary::Min => format!("tl.where(({a} < {b}) | ({a} != {a}), {a}, {b})"),
            Binary::Max => format!("tl.where(({a} > {b}) | ({a} != {a}), {a}, {b})"),
            _ if dtype.is_exact() => format!(
                "tl.floor(power({a}.to(tl.float64), {b}.to(tl.float64)) + 0.5).to(tl.int64)"
            ),
            _ => format!("power({a}, {b})"),
        }
    }

    fn finish(&self, script: &Script, _: &[String], kernels: &[Kernel]) -> String {
        let (mut definitions, mut body) = (String::new(), String::new());
        for (at, array) in script.operands().iter().enumerate() {
            body += &format!(
                "    x{at} = torch.as_tensor(operands[{at}], dtype=torch.{}).contiguous()\n",
                array.dtype
            );
            body += &format!("    assert x{at}.shape == {}\n", format_shape(&array.shape));
        }
        for kernel in kernels {
            let (Kernel { result, arrays, len, turns, value, .. }, array) =
                (kernel, &script.arrays[kernel.result]);
            let arguments = list(arrays.iter().chain([result]).map(|at| format!("x{at}")));
            // Indices wrap around, so that those past the end read something and need no mask.
            definitions += &format!(
                "

@triton.jit
def step{result}({arguments}):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
{}    for count in range({turns}):
        turn = at * 0 + count
{}{}    tl.store(x{result} + at, {value}, mask=at < {len})
",
                kernel.part(0, 1),
                kernel.part(1, 2),
                kernel.part(2, 1),
            );
            body += &format!(
                "    x{result} = torch.empty({}, dtype=torch.{}, device=x0.device)\n",
                format_shape(&array.shape),
                array.dtype
            );
            body += &format!("    step{result}[({},)]({arguments})\n", len.div_ceil(256));
            body.extend(kernel.last_reads(script, kernels).map(|at| format!("    del x{at}\n")));
        }
        format!(
            "{HEAD}{definitions}\n\ndef contract(*operands):\n{body}    return x{}\n",
            script.arrays.len() - 1
        )
    }
}
