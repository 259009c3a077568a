//! StableHLO, as MLIR text.

use einstream_tensor::types::Complex64;
use einstream_tensor::{Binary, DType, Element, Result, Scalar, Unary};

use crate::arrays::{Call, Dialect, Variable, ranges};
use crate::{identity, list, lower_case};

#[derive(Default)]
pub struct StableHlo(Vec<String>);

fn tensor(dtype: DType, shape: &[usize]) -> String {
    let element = match dtype {
        DType::Bool => "i1".into(),
        DType::F8E4M3 => "f8E4M3FN".into(),
        DType::F8E5M2 => "f8E5M2".into(),
        _ if dtype.is_complex() => format!("complex<{}>", dtype.real().short_name()),
        _ => dtype.short_name().replace('u', "ui"),
    };
    format!(
        "tensor<{}{element}>",
        shape.iter().map(|extent| format!("{extent}x")).collect::<String>()
    )
}

fn type_of(own: &Variable) -> String {
    tensor(own.array.dtype, &own.array.shape)
}

/// Floats are given by their bits, which is exact, and spells infinities too.
fn constant(value: Scalar, dtype: DType) -> String {
    let real = |x: f64| match dtype.real() {
        DType::F32 => format!("0x{:08X}", (x as f32).to_bits()),
        _ => format!("0x{:016X}", x.to_bits()),
    };
    let number = match Complex64::from_scalar(value) {
        _ if dtype.is_exact() => i64::from_scalar(value).to_string(),
        z if dtype.is_complex() => format!("({}, {})", real(z.re), real(z.im)),
        z => real(z.re),
    };
    format!("stablehlo.constant dense<{number}> : {}", tensor(dtype, &[]))
}

fn binary(function: Binary) -> String {
    match function {
        Binary::Min => "minimum".into(),
        Binary::Max => "maximum".into(),
        other => lower_case(other),
    }
}

impl Dialect for StableHlo {
    fn assign(&mut self, result: &Variable, call: Call<'_>, arguments: &[&Variable]) -> Result<()> {
        let (name, dtype, to) =
            (format!("%x{}", result.number), result.array.dtype, type_of(result));
        let (x, mut from) = (
            list(arguments.iter().map(|own| format!("%x{}", own.number))),
            list(arguments.iter().map(|own| type_of(own))),
        );
        let operation = match call {
            Call::Constant(value) => {
                self.0.push(format!("{name} = {}", constant(value, dtype)));
                return Ok(());
            }
            Call::Slice(strides) => format!("slice {x} [{}]", ranges(strides)),
            Call::Reverse(axes) => format!("reverse {x}, dims = {axes:?}"),
            Call::Transpose(axes) => format!("transpose {x}, dims = {axes:?}"),
            Call::Reshape => format!("reshape {x}"),
            Call::Broadcast => {
                format!("broadcast_in_dim {x}, dims = [{}]", list(0..result.array.shape.len()))
            }
            Call::Convert => format!("convert {x}"),
            Call::RealPart => format!("real {x}"),
            Call::Unary(Unary::Conj) => {
                let part = tensor(dtype.real(), &result.array.shape);
                self.0.push(format!("{name}_real = stablehlo.real {x} : ({to}) -> {part}"));
                self.0.push(format!("{name}_imag = stablehlo.imag {x} : ({to}) -> {part}"));
                self.0.push(format!("{name}_flipped = stablehlo.negate {name}_imag : {part}"));
                from = list([&part, &part]);
                format!("complex {name}_real, {name}_flipped")
            }
            Call::Unary(Unary::Exp) => format!("exponential {x}"),
            Call::Unary(other) => format!("{} {x}", lower_case(other)),
            Call::Binary(function) => format!("{} {x}", binary(function)),
            Call::Reduce(reduction) => {
                let start = identity(reduction, dtype);
                self.0.push(format!("{name}_start = {}", constant(start, dtype)));
                from = list([from, tensor(dtype, &[])]);
                format!(
                    "reduce({x} init: {name}_start) applies stablehlo.{} across dimensions = [1]",
                    binary(reduction.binary())
                )
            }
            Call::Matmul => {
                format!(
                    "dot_general {x}, batching_dims = [0] x [0], contracting_dims = [2] x [1], precision = [HIGHEST, HIGHEST]"
                )
            }
        };
        self.0.push(format!("{name} = stablehlo.{operation} : ({from}) -> {to}"));
        Ok(())
    }

    fn finish(self, operands: &[Variable], result: &Variable) -> Result<String> {
        let parameters =
            list(operands.iter().map(|own| format!("%x{}: {}", own.number, type_of(own))));
        let (body, to) = (self.0.join("\n    "), type_of(result));
        Ok(format!(
            "// Made by einstream.\nmodule {{\n  func.func public @main({parameters}) -> {to} {{\n    {body}\n    return %x{} : {to}\n  }}\n}}\n",
            result.number
        ))
    }
}
