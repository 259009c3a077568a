//! The innermost loops of a sweep: one function applied to rows of neighbouring elements.
//!
//! They work on short arrays that are loaded whole and stored whole. The compiler turns those into
//! vectors without having to prove anything about aliasing, and the output may be an input.

use std::marker::PhantomData;

use einstream_tensor::types::{Complex32, Complex64};
use einstream_tensor::{Binary, DType, Reduction, Ternary, Unary};

use super::casts::Convert;
use super::few::Few;
use super::fold::{Across, Down, Terms, TermsOf};
use super::functions::{
    Add, First, Function, Max, Min, Multiply, Number, Square, SquareOfNumber, binary_loop,
    unary_loop,
};
use super::select::Select;
use crate::address::{Address, read, write};
use crate::isa::{Kernels, Portable, Routine, TargetFeatures, keep_turns_apart, prefetch};

/// A value on a patch: rows whose lanes are neighbours in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rows {
    pub address: Address,
    /// Bytes from one row to the next.
    pub pitch: isize,
    /// Whether this is a *splat*: a row's first element stands for all of its lanes.
    pub is_splat: bool,
    /// Bytes from an element to one that is read soon after it; zero if the rows are in cache.
    pub ahead: isize,
}

impl Rows {
    pub fn new(address: Address, pitch: isize) -> Self {
        Self { address, pitch, is_splat: false, ahead: 0 }
    }

    /// One element that stands for all lanes of all rows.
    pub fn constant(address: Address) -> Self {
        Self { address, pitch: 0, is_splat: true, ahead: 0 }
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

/// The arguments of a [`RowFunction`]. At most one of `a` and `b` is a splat, unless the loop takes three.
#[derive(Debug)]
pub struct RowArguments {
    pub out: Rows,
    pub a: Rows,
    pub b: Rows,
    /// The third argument, for [`RowOp::Ternary`].
    pub c: Rows,
    pub rows: usize,
    pub lanes: usize,
    /// For [`RowOp::GaugedSum`]: the `f64` that the squares of `a` are added to.
    pub squares: Address,
}

impl RowArguments {
    /// Those of any loop but a gauged one.
    pub fn new(out: Rows, a: Rows, b: Rows, rows: usize, lanes: usize) -> Self {
        Self { out, a, b, c: b, rows, lanes, squares: Address::NULL }
    }
}

/// A compiled loop.
///
/// # Safety
/// The rows of the arguments must be readable, and those of `out` writable by this thread alone, as the
/// types that the loop was chosen for.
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
    Ternary(Ternary),
    /// Joins `a` into `out`.
    Reduce(Reduction, Direction),
    /// Adds terms into `out`.
    Sum(Summand, Direction),
    /// The same where the arguments are `f32`, and the terms and `out` are `f64`.
    WideningSum(Summand, Direction),
    /// Adds `a`, or `a` times `b`, into an `out` of `f64`, and also sums the squares of `a`.
    GaugedSum {
        is_product: bool,
        direction: Direction,
    },
    /// Adds the squares in each row of `a` into an `out` of `f64`, and leaves out the NaNs.
    SquaresOfNumbers,
    /// The same as `Sum`, for real numbers in rows of [`FEW_LANES`](super::few::FEW_LANES).
    SumOfFew(Summand, Direction),
}

/// The terms of a sum.
#[derive(Clone, Copy, Debug)]
pub enum Summand {
    /// `a` itself.
    Value,
    /// `a` times `b`, which may be a splat.
    Product,
    /// `a` times `a`.
    Square,
}

/// The loop for `op` on arguments of the arithmetic type `dtype`.
pub fn row_function(kernels: &Kernels, op: RowOp, dtype: DType) -> RowFunction {
    (kernels.row_function)(op, dtype).unwrap_or_else(|| match dtype {
        DType::C64 => select::<Portable, Complex32, 4>(op),
        DType::C128 => select::<Portable, Complex64, 2>(op),
        other => unreachable!("no arithmetic is done in {other}"),
    })
}

/// The loops that gain from wide vectors, compiled with the features `T`. Each turn takes 64 bytes.
pub fn real_row_function<T: TargetFeatures>(op: RowOp, dtype: DType) -> Option<RowFunction> {
    match (op, dtype) {
        (RowOp::WideningSum(summand, direction), _) => {
            Some(sum_loop::<T, f32, f64, 8>(summand, direction))
        }
        (RowOp::GaugedSum { is_product, direction }, DType::F32) => {
            Some(gauged_loop::<T, f32>(is_product, direction))
        }
        (RowOp::GaugedSum { is_product, direction }, DType::F64) => {
            Some(gauged_loop::<T, f64>(is_product, direction))
        }
        (RowOp::SquaresOfNumbers, DType::F32) => {
            Some(T::enter::<Across<TermsOf<f32, f64, SquareOfNumber>, Add, 8>>)
        }
        (RowOp::SquaresOfNumbers, DType::F64) => {
            Some(T::enter::<Across<TermsOf<f64, f64, SquareOfNumber>, Add, 8>>)
        }
        (RowOp::SumOfFew(summand, direction), DType::F32) => {
            Some(few_loop::<T, f32>(summand, direction))
        }
        (RowOp::SumOfFew(summand, direction), DType::F64) => {
            Some(few_loop::<T, f64>(summand, direction))
        }
        (_, DType::F32) => Some(select::<T, f32, 16>(op)),
        (_, DType::F64) => Some(select::<T, f64, 8>(op)),
        (_, DType::I64) => Some(select::<T, i64, 8>(op)),
        _ => None,
    }
}

/// Reads `N` lanes, or repeats the first if `SPLAT`.
///
/// # Safety
/// What is read must be readable.
#[inline(always)]
pub unsafe fn read_or_splat<T: Copy, const N: usize, const SPLAT: bool>(
    row: Address,
    lane: usize,
) -> [T; N] {
    // SAFETY: passed on to the caller.
    unsafe { if SPLAT { [read::<T, 1>(row, 0)[0]; N] } else { read(row, lane) } }
}

/// The loop for `op` on elements of type `T`, which takes `N` at a time with the features `X`.
fn select<X: TargetFeatures, T: Number, const N: usize>(op: RowOp) -> RowFunction {
    match op {
        RowOp::Copy => X::enter::<Map<T, First, N>>,
        RowOp::Unary(function) => unary_loop::<X, T, N>(function),
        RowOp::Binary(function) => binary_loop::<X, T, N>(function),
        RowOp::Ternary(Ternary::Select) => X::enter::<Select<T, N>>,
        RowOp::Reduce(Reduction::Product, direction) => {
            fold_loop::<X, TermsOf<T, T, First>, Multiply, N>(direction)
        }
        RowOp::Reduce(Reduction::Sum, direction) => {
            sum_loop::<X, T, T, N>(Summand::Value, direction)
        }
        RowOp::Reduce(Reduction::Min, direction) => {
            fold_loop::<X, TermsOf<T, T, First>, Min, N>(direction)
        }
        RowOp::Reduce(Reduction::Max, direction) => {
            fold_loop::<X, TermsOf<T, T, First>, Max, N>(direction)
        }
        RowOp::Sum(summand, direction) | RowOp::SumOfFew(summand, direction) => {
            sum_loop::<X, T, T, N>(summand, direction)
        }
        RowOp::WideningSum(..) | RowOp::GaugedSum { .. } | RowOp::SquaresOfNumbers => {
            unreachable!("these are only for real floats")
        }
    }
}

/// The loop that sums as `T` what is stored as `A`.
fn sum_loop<X: TargetFeatures, A: Convert<T>, T: Number, const N: usize>(
    summand: Summand,
    direction: Direction,
) -> RowFunction {
    match summand {
        Summand::Value => fold_loop::<X, TermsOf<A, T, First>, Add, N>(direction),
        Summand::Product => fold_loop::<X, TermsOf<A, T, Multiply>, Add, N>(direction),
        Summand::Square => fold_loop::<X, TermsOf<A, T, Square>, Add, N>(direction),
    }
}

/// The loop of [`RowOp::GaugedSum`] for arguments that are stored as `A`.
fn gauged_loop<X: TargetFeatures, A: Convert<f64>>(
    is_product: bool,
    direction: Direction,
) -> RowFunction {
    if is_product {
        fold_loop::<X, TermsOf<A, f64, Multiply, true>, Add, 8>(direction)
    } else {
        fold_loop::<X, TermsOf<A, f64, First, true>, Add, 8>(direction)
    }
}

/// The loop that joins the terms `S` by `J`.
fn fold_loop<X, S, J, const N: usize>(direction: Direction) -> RowFunction
where
    X: TargetFeatures,
    S: Terms,
    J: Function<S::Value, Output = S::Value>,
{
    match direction {
        Direction::Across => X::enter::<Across<S, J, N>>,
        Direction::Down => X::enter::<Down<S, J, N>>,
    }
}

/// The loop for rows of few lanes. Only weighted sums down gain from the features `X`, so the other loops
/// serve every instruction set.
fn few_loop<X: TargetFeatures, T: Number>(summand: Summand, direction: Direction) -> RowFunction {
    fn of<S: Terms, DownFeatures: TargetFeatures>(direction: Direction) -> RowFunction {
        match direction {
            Direction::Across => Portable::enter::<Few<S, false>>,
            Direction::Down => DownFeatures::enter::<Few<S, true>>,
        }
    }
    match summand {
        Summand::Value => of::<TermsOf<T, T, First>, Portable>(direction),
        Summand::Product => of::<TermsOf<T, T, Multiply>, X>(direction),
        Summand::Square => of::<TermsOf<T, T, Square>, Portable>(direction),
    }
}

/// `F` applied lane by lane.
#[inline(always)]
pub fn lanewise<T: Copy, F: Function<T>, const N: usize>(a: [T; N], b: [T; N]) -> [F::Output; N] {
    let mut values = [bytemuck::Zeroable::zeroed(); N];
    for i in 0..N {
        values[i] = F::apply(a[i], b[i]);
    }
    if F::HAS_HARD_CASES {
        let mut has_hard_case = false;
        for i in 0..N {
            has_hard_case |= F::is_hard(a[i], b[i]);
        }
        if has_hard_case {
            return with_hard_cases::<T, F, N>(a, b, values);
        }
    }
    values
}

/// `values`, put right in the lanes where `a` and `b` are a hard case of `F`.
#[cold]
#[inline(never)]
fn with_hard_cases<T: Copy, F: Function<T>, const N: usize>(
    a: [T; N],
    b: [T; N],
    mut values: [F::Output; N],
) -> [F::Output; N] {
    for i in (0..N).filter(|&i| F::is_hard(a[i], b[i])) {
        values[i] = F::apply_hard(a[i], b[i]);
    }
    values
}

/// The loop that applies `F` to elements of type `T`, `N` at a time.
pub struct Map<T, F, const N: usize>(PhantomData<(T, F)>);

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
    /// # Safety
    /// As for a [`RowFunction`].
    #[inline(always)]
    unsafe fn map<const A_IS_SPLAT: bool, const B_IS_SPLAT: bool>(arguments: &RowArguments) {
        let RowArguments { out, a, b, rows, lanes, .. } = *arguments;
        for row in 0..rows {
            let out_row = out.row(row);
            let a_row = a.row(row);
            let b_row = b.row(row);
            let mut lane = 0;
            // SAFETY: every lane is below `lanes`.
            unsafe {
                while lane + N <= lanes {
                    a.prefetch::<T>(a_row, if A_IS_SPLAT { 0 } else { lane });
                    b.prefetch::<T>(b_row, if B_IS_SPLAT { 0 } else { lane });
                    let left = read_or_splat::<T, N, A_IS_SPLAT>(a_row, lane);
                    let right = read_or_splat::<T, N, B_IS_SPLAT>(b_row, lane);
                    write(out_row, lane, lanewise::<T, F, N>(left, right));
                    lane += N;
                    keep_turns_apart();
                }
                while lane < lanes {
                    let left = read_or_splat::<T, 1, A_IS_SPLAT>(a_row, lane);
                    let right = read_or_splat::<T, 1, B_IS_SPLAT>(b_row, lane);
                    write(out_row, lane, lanewise::<T, F, 1>(left, right));
                    lane += 1;
                }
            }
        }
    }
}
