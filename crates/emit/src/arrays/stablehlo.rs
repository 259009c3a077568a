//! StableHLO, as MLIR text.

use einstream_tensor::elementwise::ArrayCall;
use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Reduction, Scalar};

use super::{Call, Dialect, Variable};
use crate::syntax::{list, ranges};

#[derive(Default)]
pub struct StableHlo {
    /// The statements so far.
    lines: Vec<String>,
}

/// A type such as `tensor<2x3xf32>`.
fn tensor_type(dtype: DType, shape: &[usize]) -> String {
    let element = match dtype {
        DType::Bool => "i1".into(),
        DType::F8E4M3 => "f8E4M3FN".into(),
        DType::F8E5M2 => "f8E5M2".into(),
        _ if dtype.is_complex() => format!("complex<{}>", dtype.real().short_name()),
        _ => dtype.short_name().replace('u', "ui"),
    };
    let extents: String = shape.iter().map(|extent| format!("{extent}x")).collect();
    format!("tensor<{extents}{element}>")
}

fn type_of(variable: &Variable) -> String {
    tensor_type(variable.array.dtype, &variable.array.shape)
}

fn name_of(variable: &Variable) -> String {
    format!("%x{}", variable.number)
}

/// Floats are given by their bits, which is exact, and spells infinities too.
fn constant(value: Scalar, dtype: DType) -> String {
    let bits = |x: f64| match dtype.real() {
        DType::F32 => format!("0x{:08X}", (x as f32).to_bits()),
        _ => format!("0x{:016X}", x.to_bits()),
    };
    let Complex64 { re, im } = Complex64::from_scalar(value);
    let number = if dtype.is_exact() {
        i64::from_scalar(value).to_string()
    } else if dtype.is_complex() {
        format!("({}, {})", bits(re), bits(im))
    } else {
        bits(re)
    };
    format!("stablehlo.constant dense<{number}> : {}", tensor_type(dtype, &[]))
}

impl StableHlo {
    /// Writes `name = stablehlo.operation : (from) -> to`, where `from` is a list of types.
    fn define(&mut self, name: &str, operation: &str, from: &str, to: &str) {
        self.lines.push(format!("{name} = stablehlo.{operation} : ({from}) -> {to}"));
    }

    /// StableHLO has no conjugate, so `x` is taken apart and put together again.
    fn conjugate(&mut self, result: &Variable, x: &str) {
        let name = name_of(result);
        let complex = type_of(result);
        let part = tensor_type(result.array.dtype.real(), &result.array.shape);
        self.define(&format!("{name}_real"), &format!("real {x}"), &complex, &part);
        self.define(&format!("{name}_imag"), &format!("imag {x}"), &complex, &part);
        self.lines.push(format!("{name}_flipped = stablehlo.negate {name}_imag : {part}"));
        let operation = format!("complex {name}_real, {name}_flipped");
        self.define(&name, &operation, &list([&part, &part]), &complex);
    }

    /// A gather of whole slices of `from`, one for each of `indices` along `axis`.
    fn take(&mut self, result: &Variable, axis: usize, from: &Variable, indices: &Variable) {
        let rank = indices.array.shape.len();
        let other_axes =
            (0..result.array.shape.len()).filter(|other| !(axis..axis + rank).contains(other));
        let mut slice = from.array.shape.clone();
        slice[axis] = 1;
        self.lines.push(format!(
            "{} = \"stablehlo.gather\"({}, {}) {{dimension_numbers = #stablehlo.gather<offset_dims = [{}], \
             collapsed_slice_dims = [{axis}], start_index_map = [{axis}], index_vector_dim = {rank}>, \
             slice_sizes = array<i64: {}>}} : ({}, {}) -> {}",
            name_of(result), name_of(from), name_of(indices), list(other_axes), list(slice),
            type_of(from), type_of(indices), type_of(result),
        ));
    }

    fn with_signs(&mut self, result: &Variable, value: &Variable, signs: &Variable) {
        let name = name_of(result);
        let [values, integers] = [value, signs].map(type_of);
        let truths = tensor_type(DType::Bool, &result.array.shape);
        for (part, like) in [("zero", value), ("no_sign", signs)] {
            let dtype = like.array.dtype;
            self.lines.push(format!("{name}_{part}_alone = {}", constant(Scalar::Int(0), dtype)));
            let operation = format!("broadcast_in_dim {name}_{part}_alone, dims = []");
            self.define(
                &format!("{name}_{part}"),
                &operation,
                &tensor_type(dtype, &[]),
                &type_of(like),
            );
        }
        for comparison in ["GT", "LT"] {
            let operation = format!("compare {comparison}, {}, {name}_no_sign", name_of(signs));
            self.define(
                &format!("{name}_{comparison}"),
                &operation,
                &list([&integers, &integers]),
                &truths,
            );
        }
        let x = name_of(value);
        let choices = list([&truths, &values, &values]);
        self.lines.push(format!("{name}_negated = stablehlo.negate {x} : {values}"));
        self.define(
            &format!("{name}_rest"),
            &format!("select {name}_LT, {name}_negated, {name}_zero"),
            &choices,
            &values,
        );
        self.define(&name, &format!("select {name}_GT, {x}, {name}_rest"), &choices, &values);
    }

    /// A reduction names the value that it starts from, and the function that joins two values.
    fn reduce(&mut self, result: &Variable, reduction: Reduction, rows: &Variable) {
        let ArrayCall::Named { stablehlo: join, .. } =
            reduction.binary().row().spelling.expect(crate::script::CHECKED).arrays
        else {
            unreachable!("a reduction joins values with one function")
        };
        let name = name_of(result);
        let dtype = result.array.dtype;
        self.lines.push(format!("{name}_start = {}", constant(reduction.identity(dtype), dtype)));
        let operation = format!(
            "reduce({} init: {name}_start) applies stablehlo.{join} across dimensions = [1]",
            name_of(rows)
        );
        let from = list([type_of(rows), tensor_type(dtype, &[])]);
        self.define(&name, &operation, &from, &type_of(result));
    }
}

impl Dialect for StableHlo {
    fn assign(&mut self, result: &Variable, call: Call<'_>, arguments: &[&Variable]) {
        let name = name_of(result);
        let x = list(arguments.iter().copied().map(name_of));
        let operation = match call {
            Call::Constant(value) => {
                return self
                    .lines
                    .push(format!("{name} = {}", constant(value, result.array.dtype)));
            }
            Call::Integers(numbers) => {
                return self.lines.push(format!(
                    "{name} = stablehlo.constant dense<{numbers:?}> : {}",
                    type_of(result)
                ));
            }
            Call::Take(axis) => return self.take(result, axis, arguments[0], arguments[1]),
            Call::WithSigns => return self.with_signs(result, arguments[0], arguments[1]),
            Call::Conjugate => return self.conjugate(result, &x),
            Call::Reduce(reduction) => return self.reduce(result, reduction, arguments[0]),
            Call::Slice(strides) => format!("slice {x} [{}]", ranges(strides)),
            Call::Reverse(axes) => format!("reverse {x}, dims = {axes:?}"),
            Call::Transpose(axes) => format!("transpose {x}, dims = {axes:?}"),
            Call::Reshape => format!("reshape {x}"),
            Call::Broadcast => {
                format!("broadcast_in_dim {x}, dims = [{}]", list(0..result.array.shape.len()))
            }
            Call::Convert => format!("convert {x}"),
            Call::RealPart => format!("real {x}"),
            Call::Function { stablehlo, .. } => format!("{stablehlo} {x}"),
            Call::Matmul => format!(
                "dot_general {x}, batching_dims = [0] x [0], contracting_dims = [2] x [1], \
                 precision = [HIGHEST, HIGHEST]"
            ),
        };
        let from = list(arguments.iter().copied().map(type_of));
        self.define(&name, &operation, &from, &type_of(result));
    }

    fn source(&self, operands: &[Variable], result: &Variable) -> String {
        let declare = |operand: &Variable| format!("{}: {}", name_of(operand), type_of(operand));
        format!(
            "// Made by einstream.
module {{
  func.func public @main({parameters}) -> {result_type} {{
    {body}
    return {result} : {result_type}
  }}
}}
",
            parameters = list(operands.iter().map(declare)),
            body = self.lines.join("\n    "),
            result_type = type_of(result),
            result = name_of(result),
        )
    }
}
