//! JAX and PyTorch, which differ in a few words.

use std::collections::BTreeMap;

use einstream_tensor::types::Complex64;
use einstream_tensor::{Binary, DType, Element, Reduction, Result, Scalar, Unary, format_shape};

use crate::arrays::{Call, Dialect, Variable, ranges};
use crate::{list, lower_case};

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Jax,
    Torch,
}

pub struct Python {
    library: Library,
    lines: Vec<String>,
    /// By variable: the last line that uses it.
    last_uses: BTreeMap<usize, usize>,
    is_wide: bool,
}

/// A number as Python reads it.
pub fn number(value: Scalar, dtype: DType) -> String {
    let real = |x: f64| if x.is_finite() { format!("{x:?}") } else { format!("float(\"{x}\")") };
    match Complex64::from_scalar(value) {
        _ if dtype.is_exact() => i64::from_scalar(value).to_string(),
        z if dtype.is_complex() => format!("complex({}, {})", real(z.re), real(z.im)),
        z => real(z.re),
    }
}

impl Python {
    pub fn new(library: Library) -> Self {
        Self { library, lines: Vec::new(), last_uses: BTreeMap::new(), is_wide: false }
    }

    fn pick<T>(&self, jax: T, torch: T) -> T {
        if self.library == Library::Jax { jax } else { torch }
    }
}

impl Dialect for Python {
    fn assign(&mut self, result: &Variable, call: Call<'_>, arguments: &[&Variable]) -> Result<()> {
        let (xp, x) = (
            self.pick("jnp", "torch"),
            list(arguments.iter().map(|own| format!("x{}", own.number))),
        );
        let (dtype, shape) =
            (format!("{xp}.{}", result.array.dtype), format_shape(&result.array.shape));
        let function = |name: &str| format!("{xp}.{name}({x})");
        let value = match call {
            Call::Constant(value) => {
                let device = self.pick("", ", device=x0.device");
                format!(
                    "{xp}.asarray({}, dtype={dtype}{device})",
                    number(value, result.array.dtype)
                )
            }
            Call::Slice(strides) => format!("{x}[{}]", ranges(strides)),
            Call::Reverse(axes) => format!("{xp}.flip({x}, {})", format_shape(axes)),
            Call::Transpose(axes) => {
                format!("{x}.{}({})", self.pick("transpose", "permute"), format_shape(axes))
            }
            Call::Reshape => format!("{x}.reshape({shape})"),
            Call::Broadcast => format!("{xp}.broadcast_to({x}, {shape})"),
            Call::Convert => format!("{x}.{}({dtype})", self.pick("astype", "to")),
            Call::RealPart => function("real"),
            Call::Unary(Unary::Negate) => function("negative"),
            Call::Unary(Unary::Conj) => function(self.pick("conj", "conj_physical")),
            Call::Binary(Binary::Power) => function("pow"),
            Call::Binary(Binary::Min) => function("minimum"),
            Call::Binary(Binary::Max) => function("maximum"),
            Call::Unary(other) => function(&lower_case(other)),
            Call::Binary(other) => function(&lower_case(other)),
            Call::Reduce(Reduction::Sum) => format!("{xp}.sum({x}, 1)"),
            Call::Reduce(other) => format!("{xp}.a{}({x}, 1)", lower_case(other)),
            Call::Matmul => format!("{xp}.matmul({x}{})", self.pick(", precision=\"highest\"", "")),
        };
        self.is_wide |=
            arguments.iter().chain([&result]).any(|own| own.array.dtype.real().size() == 8);
        self.last_uses.extend(arguments.iter().map(|own| (own.number, self.lines.len())));
        self.lines.push(format!("x{} = {value}", result.number));
        Ok(())
    }

    fn finish(mut self, operands: &[Variable], result: &Variable) -> Result<String> {
        let (xp, is_wide) =
            (self.pick("jnp", "torch"), self.is_wide || result.array.dtype.real().size() == 8);
        let wide = if is_wide { "\njax.config.update(\"jax_enable_x64\", True)\n" } else { "" };
        let head = self.pick(
            format!("import jax\nimport jax.numpy as jnp\n{wide}\n\n@jax.jit"),
            "import torch\n\n".into(),
        );
        // PyTorch runs line by line, and would hold every intermediate to the end.
        for (&variable, &line) in
            self.last_uses.iter().filter(|own| *own.0 >= operands.len() && *own.0 != result.number)
        {
            if self.library == Library::Torch {
                self.lines[line] += &format!("\n    del x{variable}");
            }
        }
        let taken = operands.iter().map(|own| {
            let (x, shape) = (own.number, format_shape(&own.array.shape));
            format!(
                "x{x} = {xp}.{}(operands[{x}])\n    assert x{x}.shape == {shape}",
                self.pick("asarray", "as_tensor")
            )
        });
        let body: Vec<String> = taken.chain(self.lines.iter().cloned()).collect();
        Ok(format!(
            "\"\"\"Made by einstream.\"\"\"\n\n{head}\ndef contract(*operands):\n    {}\n    return x{}\n",
            body.join("\n    "),
            result.number
        ))
    }
}
