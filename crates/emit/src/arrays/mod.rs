//! A script as calls to an array library.
//!
//! `steps.rs` takes each step apart into the few kinds of [`Call`] that every library has, with the
//! help of `writer.rs`. `python.rs` and `stablehlo.rs` spell the calls.

pub mod python;
pub mod stablehlo;
mod steps;
mod writer;

use einstream_tensor::{Reduction, Result, Scalar, Stride};

use crate::script::{Array, Script};
use writer::Writer;

/// A variable in the code.
#[derive(Clone)]
pub struct Variable {
    /// Its name is `x` and this number. The operands come first.
    pub number: usize,
    pub array: Array,
}

/// What a library must be able to do. The arguments of a call never broadcast, and have one type
/// unless it says otherwise.
pub enum Call<'a> {
    /// An array without axes.
    Constant(Scalar),
    /// A vector of these integers.
    Integers(&'a [usize]),
    /// The first argument, with this axis replaced by those of the second, which holds indices along it.
    Take(usize),
    /// The first argument where the second, which holds integers, is positive; its negative where that is
    /// negative; and else zero.
    WithSigns,
    /// A slice, with steps that go forwards.
    Slice(&'a [Stride]),
    /// These axes, backwards.
    Reverse(&'a [usize]),
    /// The axes in this order.
    Transpose(&'a [usize]),
    /// The same elements in the result's shape.
    Reshape,
    /// Axes of extent 1, stretched to the result's.
    Broadcast,
    /// The elements in the result's type. It is never from complex to real.
    Convert,
    /// The real parts of complex numbers.
    RealPart,
    /// The conjugates of complex numbers.
    Conjugate,
    /// An element-wise function, by its name in each library.
    Function { jax: &'static str, torch: &'static str, stablehlo: &'static str },
    /// A reduction along the last of two axes.
    Reduce(Reduction),
    /// The product of two stacks of matrices.
    Matmul,
}

/// The words of one library.
pub trait Dialect {
    /// Notes that `result` is what `call` gives on `arguments`.
    fn assign(&mut self, result: &Variable, call: Call<'_>, arguments: &[&Variable]);

    /// The whole source: a function of `operands` that makes the calls, and returns `result`.
    fn source(&self, operands: &[Variable], result: &Variable) -> String;
}

/// The source of `script` in `dialect`.
pub fn print(script: &Script, dialect: &mut dyn Dialect) -> Result<String> {
    // By array of the script: the variable that holds it.
    let mut variables = Vec::new();
    for (number, array) in script.operands().iter().enumerate() {
        variables.push(Variable { number, array: array.clone() });
    }
    let mut writer = Writer::new(dialect, variables.len());
    for (result, step) in script.numbered_steps() {
        variables.push(steps::write(&mut writer, step, &variables, &script.arrays[result])?);
    }
    Ok(dialect.source(&variables[..script.operands().len()], &variables[script.result()]))
}
