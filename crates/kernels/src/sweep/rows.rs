//! The innermost loops of a sweep: one function applied to rows of neighbouring elements.
//!
//! They work on short arrays that are loaded whole and stored whole. The compiler turns those into
//! vectors without having to prove anything about aliasing, and the output may be an input.

use std::marker::PhantomData;

use einstream_tensor::types::{Complex32, Complex64};
use einstream_tensor::{Binary, DType, Element, Reduction, Unary, with_element};

use super::fold::{Across, Down};
use super::number::Number;
use crate::address::Address;
use crate::isa::{Kernels, Portable, Routine, TargetFeatures, keep_turns_apart, prefetch};

/// Rows of elements.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub address: Address,
    /// Bytes from one row to the next.
    pub pitch: isize,
    /// Whether a row's first element stands for all of its lanes.
    pub is_splat: bool,
    /// Bytes from an element to one that is read soon after it; zero if the rows are in cache.
    pub ahead: isize,
}

impl Rows {
    pub fn new(address: Address, pitch: isize) -> Self {
        Self { address, pitch, is_splat: false, ahead: 0 }
    }

    /// Asks for what is read soon after the element of type `T` at `lane` of the row at `row`.
    #[inline(always)]
    pub fn prefetch<T>(&self, row: Address, lane: usize) {
        prefetch(row.add(lane * size_of::<T>()).offset(self.ahead));
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> Address {
        self.address.offset(row as isize * self.pitch)
    }
}

/// The arguments of a [`RowFunction`]. At most one of `a` and `b` is a splat.
#[derive(Debug)]
pub struct RowArguments {
    pub out: Rows,
    pub a: Rows,
    pub b: Rows,
    pub rows: usize,
    pub lanes: usize,
}

/// A compiled loop. It is safe to call if its arguments' rows are valid for their types.
pub type RowFunction = unsafe fn(&RowArguments);

/// Which way a reduction runs through the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Each row becomes one element of `out`.
    Across,
    /// Each lane becomes one element of `out`.
    Down,
}

/// What a [`RowFunction`] does.
#[derive(Clone, Copy, Debug)]
pub enum RowOp {
    /// `out = a`, which may be a splat.
    Copy,
    Unary(Unary),
    Binary(Binary),
    /// Joins `a` into `out`.
    Reduce(Reduction, Direction),
    /// Adds `a` times `b`, which may be a splat, into `out`.
    SumProducts(Direction),
}

/// The loop for `op` on arguments of the arithmetic type `dtype`.
pub fn row_function(kernels: &Kernels, op: RowOp, dtype: DType) -> RowFunction {
    (kernels.row_function)(op, dtype).unwrap_or_else(|| match dtype {
        DType::C64 => select::<Portable, Complex32, 4>(op),
        DType::C128 => select::<Portable, Complex64, 2>(op),
        DType::I64 => select::<Portable, i64, 4>(op),
        other => unreachable!("no arithmetic is done in {other}"),
    })
}

/// The loops that gain from wide vectors, compiled for target `T`.
pub fn real_row_function<T: TargetFeatures>(op: RowOp, dtype: DType) -> Option<RowFunction> {
    match dtype {
        DType::F32 => Some(select::<T, f32, 16>(op)),
        DType::F64 => Some(select::<T, f64, 8>(op)),
        _ => None,
    }
}

/// The loop that converts `a`, which is no splat, between two types.
pub fn cast_function(from: DType, to: DType) -> RowFunction {
    unsafe fn cast<A: Element, B: Element>(arguments: &RowArguments) {
        // Copies, which the compiler knows that no store changes.
        let RowArguments { a, out, rows, lanes, .. } = *arguments;
        for row in 0..rows {
            let (from, to) = (a.row(row), out.row(row));
            for lane in 0..lanes {
                // SAFETY: the caller vouches for the rows.
                unsafe {
                    write(to, lane, [B::from_scalar(read::<A, 1>(from, lane)[0].to_scalar())])
                }
            }
        }
    }
    fn via<T: Element>(other: DType) -> [RowFunction; 2] {
        with_element!(other, U => [cast::<U, T>, cast::<T, U>])
    }
    let (arithmetic, other, way) =
        if to == to.arithmetic() { (to, from, 0) } else { (from, to, 1) };
    with_element!(@ arithmetic, T, via::<T>(other)[way],
        I64: i64, F32: f32, F64: f64, C64: Complex32, C128: Complex64)
}

#[inline(always)]
pub unsafe fn read<T, const N: usize>(row: Address, lane: usize) -> [T; N] {
    // SAFETY: passed on to the caller.
    unsafe { row.add(lane * size_of::<T>()).0.cast::<[T; N]>().read_unaligned() }
}

#[inline(always)]
pub unsafe fn write<T, const N: usize>(row: Address, lane: usize, values: [T; N]) {
    // SAFETY: passed on to the caller.
    unsafe { row.add(lane * size_of::<T>()).0.cast::<[T; N]>().write_unaligned(values) }
}

/// Reads `N` lanes, or repeats the first if `SPLAT`.
#[inline(always)]
pub unsafe fn read_or_splat<T: Copy, const N: usize, const SPLAT: bool>(
    row: Address,
    lane: usize,
) -> [T; N] {
    // SAFETY: passed on to the caller.
    unsafe { if SPLAT { [read::<T, 1>(row, 0)[0]; N] } else { read(row, lane) } }
}

/// A function of two elements, as a type. Unary ones ignore the second.
pub trait Function<T> {
    type Output: Element;
    const READS_BOTH: bool;
    const TAKES_SPLATS: bool;
    fn apply(a: T, b: T) -> Self::Output;
}

macro_rules! functions {
    ($($name:ident, $both:expr, $splats:expr, $output:ty, |$a:ident, $b:pat_param| $body:expr;)*) => {$(
        pub struct $name;
        impl<T: Number> Function<T> for $name {
            type Output = $output;
            const READS_BOTH: bool = $both;
            const TAKES_SPLATS: bool = $splats;
            #[inline(always)]
            fn apply($a: T, $b: T) -> $output {
                $body
            }
        }
    )*};
}

functions! {
    First, false, true, T, |a, _| a;
    Add, true, true, T, |a, b| a.add(b);
    Subtract, true, true, T, |a, b| a.subtract(b);
    Multiply, true, true, T, |a, b| a.multiply(b);
    Divide, true, true, T, |a, b| a.divide(b);
    Power, true, true, T, |a, b| a.power(b);
    Min, true, true, T, |a, b| a.min(b);
    Max, true, true, T, |a, b| a.max(b);
    Negate, false, false, T, |a, _| a.negate();
    Abs, false, false, T::Real, |a, _| a.abs();
    AbsSquared, false, false, T::Real, |a, _| a.abs_squared();
    Conj, false, false, T, |a, _| a.conj();
    Exp, false, false, T, |a, _| a.exp();
    Sqrt, false, false, T, |a, _| a.sqrt();
}

fn select<X: TargetFeatures, T: Number, const N: usize>(op: RowOp) -> RowFunction {
    use Direction as D;
    match op {
        RowOp::Copy => X::enter::<Map<T, First, N>>,
        RowOp::Unary(Unary::Negate) => X::enter::<Map<T, Negate, N>>,
        RowOp::Unary(Unary::Abs) => X::enter::<Map<T, Abs, N>>,
        RowOp::Unary(Unary::AbsSquared) => X::enter::<Map<T, AbsSquared, N>>,
        RowOp::Unary(Unary::Conj) => X::enter::<Map<T, Conj, N>>,
        RowOp::Unary(Unary::Exp) => X::enter::<Map<T, Exp, N>>,
        RowOp::Unary(Unary::Sqrt) => X::enter::<Map<T, Sqrt, N>>,
        RowOp::Binary(Binary::Add) => X::enter::<Map<T, Add, N>>,
        RowOp::Binary(Binary::Subtract) => X::enter::<Map<T, Subtract, N>>,
        RowOp::Binary(Binary::Multiply) => X::enter::<Map<T, Multiply, N>>,
        RowOp::Binary(Binary::Divide) => X::enter::<Map<T, Divide, N>>,
        RowOp::Binary(Binary::Power) => Portable::enter::<Map<T, Power, 1>>,
        RowOp::Binary(Binary::Min) => X::enter::<Map<T, Min, N>>,
        RowOp::Binary(Binary::Max) => X::enter::<Map<T, Max, N>>,
        RowOp::Reduce(Reduction::Sum, D::Across) => X::enter::<Across<T, Add, First, N>>,
        RowOp::Reduce(Reduction::Min, D::Across) => X::enter::<Across<T, Min, First, N>>,
        RowOp::Reduce(Reduction::Max, D::Across) => X::enter::<Across<T, Max, First, N>>,
        RowOp::SumProducts(D::Across) => X::enter::<Across<T, Add, Multiply, N>>,
        RowOp::Reduce(Reduction::Sum, D::Down) => X::enter::<Down<T, Add, First, N>>,
        RowOp::Reduce(Reduction::Min, D::Down) => X::enter::<Down<T, Min, First, N>>,
        RowOp::Reduce(Reduction::Max, D::Down) => X::enter::<Down<T, Max, First, N>>,
        RowOp::SumProducts(D::Down) => X::enter::<Down<T, Add, Multiply, N>>,
    }
}

/// `F` applied lane by lane.
#[inline(always)]
pub fn lanewise<T: Copy, F: Function<T>, const N: usize>(a: [T; N], b: [T; N]) -> [F::Output; N] {
    let mut values = [bytemuck::Zeroable::zeroed(); N];
    for i in 0..N {
        values[i] = F::apply(a[i], b[i]);
    }
    values
}

struct Map<T, F, const N: usize>(PhantomData<(T, F)>);

impl<T: Number, F: Function<T>, const N: usize> Routine for Map<T, F, N> {
    type Arguments = RowArguments;

    #[inline(always)]
    unsafe fn run(arguments: &RowArguments) {
        // SAFETY: passed on to the caller.
        unsafe {
            match (arguments.a.is_splat, arguments.b.is_splat) {
                (true, _) if F::TAKES_SPLATS => Self::map::<true, false>(arguments),
                (_, true) if F::TAKES_SPLATS => Self::map::<false, true>(arguments),
                _ => Self::map::<false, false>(arguments),
            }
        }
    }
}

impl<T: Number, F: Function<T>, const N: usize> Map<T, F, N> {
    #[inline(always)]
    unsafe fn map<const A: bool, const B: bool>(arguments: &RowArguments) {
        let RowArguments { out, a: left, b: right, rows, lanes } = *arguments;
        for row in 0..rows {
            let (out, a, b) = (out.row(row), left.row(row), right.row(row));
            let mut lane = 0;
            // SAFETY: every lane is below `lanes`.
            unsafe {
                while lane + N <= lanes {
                    left.prefetch::<T>(a, if A { 0 } else { lane });
                    right.prefetch::<T>(b, if B { 0 } else { lane });
                    let (a, b) =
                        (read_or_splat::<T, N, A>(a, lane), read_or_splat::<T, N, B>(b, lane));
                    write(out, lane, lanewise::<T, F, N>(a, b));
                    lane += N;
                    keep_turns_apart();
                }
                while lane < lanes {
                    let (a, b) =
                        (read_or_splat::<T, 1, A>(a, lane), read_or_splat::<T, 1, B>(b, lane));
                    write(out, lane, lanewise::<T, F, 1>(a, b));
                    lane += 1;
                }
            }
        }
    }
}
