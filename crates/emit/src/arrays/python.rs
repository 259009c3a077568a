//! JAX and PyTorch, which differ in a few words.

use std::collections::BTreeMap;

use einstream_tensor::{Reduction, format_shape};

use super::{Call, Dialect, Variable};
use crate::syntax::{list, python_number, ranges};

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Jax,
    Torch,
}

pub struct Python {
    library: Library,
    /// The statements so far.
    lines: Vec<String>,
    /// By variable: the last line that reads it.
    last_reads: BTreeMap<usize, usize>,
    /// Whether any call has a 64-bit type, which JAX must be told to allow.
    has_64_bits: bool,
}

fn has_64_bits(variable: &Variable) -> bool {
    variable.array.dtype.real().size() == 8
}

impl Python {
    pub fn new(library: Library) -> Self {
        Self { library, lines: Vec::new(), last_reads: BTreeMap::new(), has_64_bits: false }
    }

    fn pick(&self, jax: &'static str, torch: &'static str) -> &'static str {
        match self.library {
            Library::Jax => jax,
            Library::Torch => torch,
        }
    }

    /// The name under which the library is imported.
    fn module(&self) -> &'static str {
        self.pick("jnp", "torch")
    }

    /// The expression for `call` on the variables with these `names`.
    fn expression(&self, result: &Variable, call: Call<'_>, names: &[String]) -> String {
        let x = list(names);
        let module = self.module();
        let dtype = format!("{module}.{}", result.array.dtype);
        let shape = format_shape(&result.array.shape);
        match call {
            Call::Constant(value) => {
                let number = python_number(value, result.array.dtype);
                let device = self.pick("", ", device=x0.device");
                format!("{module}.asarray({number}, dtype={dtype}{device})")
            }
            Call::Integers(numbers) => {
                format!(
                    "{module}.asarray({numbers:?}, dtype={dtype}{})",
                    self.pick("", ", device=x0.device")
                )
            }
            Call::Take(axis) => format!("{}[{}{}]", names[0], ":, ".repeat(axis), names[1]),
            Call::WithSigns => {
                let [value, sign] = [&names[0], &names[1]];
                format!(
                    "{module}.where({sign} > 0, {value}, {module}.where({sign} < 0, -{value}, 0))"
                )
            }
            Call::Slice(strides) => format!("{x}[{}]", ranges(strides)),
            Call::Reverse(axes) => format!("{module}.flip({x}, {})", format_shape(axes)),
            Call::Transpose(axes) => {
                format!("{x}.{}({})", self.pick("transpose", "permute"), format_shape(axes))
            }
            Call::Reshape => format!("{x}.reshape({shape})"),
            Call::Broadcast => format!("{module}.broadcast_to({x}, {shape})"),
            Call::Convert => format!("{x}.{}({dtype})", self.pick("astype", "to")),
            Call::RealPart => format!("{module}.real({x})"),
            Call::Conjugate => format!("{module}.{}({x})", self.pick("conj", "conj_physical")),
            Call::Function { jax, torch, .. } => format!("{module}.{}({x})", self.pick(jax, torch)),
            Call::Reduce(Reduction::Sum) => format!("{module}.sum({x}, 1)"),
            Call::Reduce(Reduction::Min) => format!("{module}.amin({x}, 1)"),
            Call::Reduce(Reduction::Max) => format!("{module}.amax({x}, 1)"),
            Call::Reduce(Reduction::Product) => unreachable!("{}", crate::script::CHECKED),
            Call::Matmul => {
                format!("{module}.matmul({x}{})", self.pick(", precision=\"highest\"", ""))
            }
        }
    }

    /// What comes before the function.
    fn head(&self, result: &Variable) -> String {
        if self.library == Library::Torch {
            return "import torch\n\n".into();
        }
        let setting = if self.has_64_bits || has_64_bits(result) {
            "\njax.config.update(\"jax_enable_x64\", True)\n"
        } else {
            ""
        };
        format!("import jax\nimport jax.numpy as jnp\n{setting}\n\n@jax.jit")
    }
}

impl Dialect for Python {
    fn assign(&mut self, result: &Variable, call: Call<'_>, arguments: &[&Variable]) {
        let names: Vec<String> =
            arguments.iter().map(|argument| format!("x{}", argument.number)).collect();
        let expression = self.expression(result, call, &names);
        self.has_64_bits |= has_64_bits(result);
        for argument in arguments {
            self.has_64_bits |= has_64_bits(argument);
            self.last_reads.insert(argument.number, self.lines.len());
        }
        self.lines.push(format!("x{} = {expression}", result.number));
    }

    fn source(&self, operands: &[Variable], result: &Variable) -> String {
        let mut body = Vec::new();
        for Variable { number, array } in operands {
            let take = self.pick("asarray", "as_tensor");
            body.push(format!("x{number} = {}.{take}(operands[{number}])", self.module()));
            body.push(format!("assert x{number}.shape == {}", format_shape(&array.shape)));
        }
        let first_call = body.len();
        body.extend_from_slice(&self.lines);
        // PyTorch runs line by line, and would hold every intermediate to the end.
        if self.library == Library::Torch {
            for (&variable, &line) in &self.last_reads {
                if variable >= operands.len() && variable != result.number {
                    body[first_call + line] += &format!("\n    del x{variable}");
                }
            }
        }
        format!(
            r#""""Made by einstream."""

{head}
def contract(*operands):
    {body}
    return x{result}
"#,
            head = self.head(result),
            body = body.join("\n    "),
            result = result.number,
        )
    }
}
