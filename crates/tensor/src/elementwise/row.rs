//! The columns of the table of operations.

use super::ErrorBound;
use crate::DType;
use crate::types::Complex64;

/// All that is known about one element-wise operation.
#[derive(Debug)]
pub struct Row {
    /// Its name: that of numpy's ufunc, if there is one. Python asks for it by this name.
    pub name: &'static str,
    /// Whether numpy's ufunc of this name stays lazy when it is given a Python `Tensor`.
    pub is_lazy_ufunc: bool,
    /// What it computes, written plainly. Only tests call this, to hold the other columns and the
    /// kernels' loops against it. A real argument has an imaginary part of zero.
    pub definition: fn(&[Complex64]) -> Complex64,
    /// The types that it takes and gives.
    pub types: Types,
    /// What it makes of zeros.
    pub at_zero: AtZero,
    /// What it makes of rounding errors.
    pub error: ErrorBound,
    /// What the planner takes it to cost.
    pub cost: Cost,
    /// How exported source code writes it.
    pub spelling: Spelling,
}

/// The types that an operation takes and gives. Its arguments are first promoted to one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Types {
    /// It takes any type and gives the same, as `a + b` does.
    AnyToSame,
    /// It takes any type and gives the matching real one: `abs` of `complex64` is `float32`.
    AnyToReal,
    /// It takes real or complex floats and gives the same. Integers first become `float64`.
    FloatToSame,
}

impl Types {
    /// The type of the result, if the arguments promote to `promoted`.
    pub const fn result(self, promoted: DType) -> DType {
        match self {
            Self::AnyToSame => promoted,
            Self::AnyToReal => promoted.real(),
            Self::FloatToSame if promoted.is_exact() => DType::F64,
            Self::FloatToSame => promoted,
        }
    }

    /// Whether the arguments are converted to the result's type before the operation is applied.
    pub const fn takes_result_type(self) -> bool {
        match self {
            Self::AnyToSame | Self::FloatToSame => true,
            Self::AnyToReal => false,
        }
    }
}

/// When an operation's result is certain to be zero, given that its other arguments are finite.
///
/// A sparse file leaves out its chunks of zeros. Where this column promises a zero, the runtime
/// computes nothing, so a false promise gives a wrong result. [`AtZero::NotZero`] is always safe.
///
/// No row says that a result is infinite. So `x * (1 / x)` is zero in the tiles of `x` that are skipped,
/// where numpy gives NaN; `docs/files.md` tells users so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtZero {
    /// Where all its arguments are zero: `sqrt(0)` and `0 + 0`.
    ZeroIfAllAre,
    /// Where any of its arguments is zero: `0 * b`.
    ZeroIfAnyIs,
    /// Where the first argument is zero, if the second is a constant other than zero: `0 / 2`.
    ZeroIfDividendIs,
    /// Nowhere: `exp(0)` is 1, and `log(0)` is minus infinity.
    NotZero,
}

/// What one element costs, for the planner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// Flops for a real result.
    pub real_flops: f64,
    /// Flops for a complex result.
    pub complex_flops: f64,
    /// Whether a result that is needed twice is better stored than computed again.
    pub is_worth_storing: bool,
}

impl Cost {
    /// Flops for a result of type `dtype`.
    pub const fn flops(self, dtype: DType) -> f64 {
        if dtype.is_complex() { self.complex_flops } else { self.real_flops }
    }
}

/// How each target of an export writes an operation.
#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    /// For JAX, PyTorch and StableHLO, which work on whole arrays.
    pub arrays: ArrayCall,
    /// For CUDA and HIP.
    pub cuda: Code,
    /// For Triton.
    pub triton: Code,
}

/// An operation on whole arrays.
#[derive(Clone, Copy, Debug)]
pub enum ArrayCall {
    /// Each library has a function for it.
    Named {
        /// What follows `jnp.`.
        jax: &'static str,
        /// What follows `torch.`.
        torch: &'static str,
        /// What follows `stablehlo.`.
        stablehlo: &'static str,
    },
    /// Nothing for a real array. StableHLO takes a complex one apart and negates one part.
    Conjugate,
    /// The absolute value, times itself.
    AbsTimesItself,
}

/// An expression in a GPU kernel, in which `{a}` and `{b}` stand for the arguments. Exported kernels
/// have no complex numbers.
#[derive(Clone, Copy, Debug)]
pub enum Code {
    /// One expression serves all types.
    Any(&'static str),
    /// Integers need another than floats.
    ByType {
        /// For floats.
        float: &'static str,
        /// For integers.
        integer: &'static str,
    },
}

impl Code {
    /// The expression for a result of type `dtype`, on the variables named `arguments`.
    pub fn applied_to(self, arguments: &[&str], dtype: DType) -> String {
        let template = match self {
            Self::Any(template) => template,
            Self::ByType { integer, .. } if dtype.is_exact() => integer,
            Self::ByType { float, .. } => float,
        };
        let mut code = template.to_owned();
        for (letter, argument) in ('a'..).zip(arguments) {
            code = code.replace(&format!("{{{letter}}}"), argument);
        }
        code
    }
}
