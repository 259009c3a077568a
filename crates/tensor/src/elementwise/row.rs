//! The columns of the table of operations.

use super::ErrorBound;
use crate::DType;
use crate::types::Complex64;

/// The type of [`Row::definition`].
pub type Definition = fn(&[Complex64]) -> Complex64;

/// All that is known about one element-wise operation.
#[derive(Debug)]
pub struct Row {
    /// Its name: that of numpy's ufunc, if there is one. Python asks for it by this name.
    pub name: &'static str,
    /// Whether numpy's ufunc of this name stays lazy when it is given a Python `Tensor`.
    pub is_lazy_ufunc: bool,
    /// What it computes, written plainly. Only tests call this, to hold the other columns and the
    /// kernels' loops against it. A real argument has an imaginary part of zero.
    pub definition: Definition,
    /// The types that it takes and gives.
    pub types: Types,
    /// What it makes of zeros.
    pub at_zero: AtZero,
    /// Whether it makes an infinity or a NaN of some finite arguments, as `log` and `/` do. An overflow
    /// does not count. Zero times such a result is not zero.
    pub has_pole: bool,
    /// What it makes of rounding errors.
    pub error: ErrorBound,
    /// What the planner takes it to cost.
    pub cost: Cost,
    /// How exported source code writes it. Without one, an export refuses it by name.
    pub spelling: Option<Spelling>,
}

impl Row {
    /// The most that the kernels' result is off by, in roundings, for arguments of type `dtype`.
    pub const fn roundings(&self, dtype: DType) -> f64 {
        /// A series, and the reduction of its argument.
        const OF_TRANSCENDENTAL: f64 = 8.0;
        /// Each part of a complex result takes a few real operations.
        const COMPLEX_FACTOR: f64 = 4.0;
        let real = if self.cost.is_worth_storing { OF_TRANSCENDENTAL } else { 1.0 };
        if !self.error.rounds {
            0.0
        } else if dtype.is_complex() {
            COMPLEX_FACTOR * real
        } else {
            real
        }
    }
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
    /// The same, without complex numbers.
    RealFloatToSame,
    /// It takes real floats or integers, and gives the same.
    RealToSame,
    /// It takes integers only, and gives the same.
    IntegerToSame,
    /// It takes any type, and gives a boolean.
    AnyToBool,
    /// The same, without complex numbers.
    RealToBool,
}

impl Types {
    /// Whether it takes arguments that promote to `promoted`.
    pub const fn takes(self, promoted: DType) -> bool {
        match self {
            Self::AnyToSame | Self::AnyToReal | Self::FloatToSame | Self::AnyToBool => true,
            Self::RealFloatToSame | Self::RealToSame | Self::RealToBool => !promoted.is_complex(),
            Self::IntegerToSame => promoted.is_exact(),
        }
    }

    /// The type of the result, if the arguments promote to `promoted`.
    pub const fn result(self, promoted: DType) -> DType {
        if self.gives_bool() { DType::Bool } else { self.computed(promoted) }
    }

    /// The type in which a program holds that result. A boolean is a 0 or a 1 in its arguments' own real
    /// type, so that `(x > 0) * x` converts nothing.
    pub const fn computed(self, promoted: DType) -> DType {
        match self {
            Self::FloatToSame | Self::RealFloatToSame if promoted.is_exact() => DType::F64,
            _ if self.takes_result_type() => promoted,
            _ => promoted.real(),
        }
    }

    /// Whether the arguments are converted to the result's type before the operation is applied.
    pub const fn takes_result_type(self) -> bool {
        !matches!(self, Self::AnyToReal) && !self.gives_bool()
    }

    /// Whether it is a test.
    pub const fn gives_bool(self) -> bool {
        matches!(self, Self::AnyToBool | Self::RealToBool)
    }
}

/// When an operation's result is certain to be zero, given that its other arguments are finite.
///
/// A sparse file leaves out its chunks of zeros. Where this column promises a zero, the runtime
/// computes nothing, so a false promise gives a wrong result. [`AtZero::NotZero`] is always safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtZero {
    /// Where all its arguments are zero: `sqrt(0)` and `0 + 0`.
    ZeroIfAllAre,
    /// Where any of its arguments is zero: `0 * b`.
    ZeroIfAnyIs,
    /// Where the first argument is zero, if the second is a constant other than zero: `0 / 2`.
    ZeroIfDividendIs,
    /// Where the last argument is zero, and one of the others is too: `where(0, a, 0)` and `where(c, 0, 0)`.
    ZeroIfChosenIs,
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
    /// One flop for each real part. Computing it again is quicker than storing it and reading it back.
    pub const CHEAP: Self = Self { real_flops: 1.0, complex_flops: 2.0, is_worth_storing: false };

    /// Counted as one flop for each real part too, but it takes many instructions, so it is computed once.
    pub const TRANSCENDENTAL: Self = Self { is_worth_storing: true, ..Self::CHEAP };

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
