//! Every row's claims, held against the row's own definition. A new row is tested with no new code.

use std::cell::RefCell;

use super::*;
use crate::DType;
use crate::types::Complex64;

/// Arguments to try: small and large, of either sign, real and complex.
const SAMPLES: [Complex64; 9] = [
    Complex64::new(0.02, 0.0),
    Complex64::new(17.5, 0.0),
    Complex64::new(0.4, 0.0),
    Complex64::new(1.03, 0.0),
    Complex64::new(2.6, 0.0),
    Complex64::new(-0.7, 0.0),
    Complex64::new(-1.9, 0.0),
    Complex64::new(0.8, 0.3),
    Complex64::new(1.2, -0.6),
];

/// Room for second-order terms, and for the tests' own rounding.
const SLACK: f64 = 1.0 + 1e-4;

/// Every choice of samples for the arguments of `operation`.
fn argument_lists(operation: Elementwise) -> Vec<Vec<Complex64>> {
    let types = operation.row().types;
    let mut samples = SAMPLES.to_vec();
    samples.retain(|sample| sample.im == 0.0 || types.takes(DType::C128));
    if !types.takes(DType::F64) {
        samples.iter_mut().for_each(|sample| sample.re = (10.0 * sample.re).ceil());
    }
    let mut lists = vec![Vec::new()];
    for _ in 0..operation.arity() {
        for list in std::mem::take(&mut lists) {
            lists.extend(samples.iter().map(|&sample| [&list, &[sample][..]].concat()));
        }
    }
    lists
}

fn is_real(values: &[Complex64]) -> bool {
    values.iter().all(|value| value.im == 0.0 && !value.re.is_nan())
}

/// A calculator whose quantities are plain numbers.
#[derive(Default)]
struct Numbers {
    values: RefCell<Vec<Complex64>>,
    /// The quantity that counts as a constant of the expression.
    constant: Option<usize>,
}

impl Numbers {
    fn add(&self, value: Complex64) -> usize {
        self.values.borrow_mut().push(value);
        self.values.borrow().len() - 1
    }

    fn get(&self, id: usize) -> Complex64 {
        self.values.borrow()[id]
    }
}

impl Calculator for Numbers {
    fn unary(&self, operation: Unary, a: usize) -> usize {
        self.add((operation.row().definition)(&[self.get(a)]))
    }

    fn binary(&self, operation: Binary, a: usize, b: usize) -> usize {
        self.add((operation.row().definition)(&[self.get(a), self.get(b)]))
    }

    fn ternary(&self, operation: Ternary, arguments: [usize; 3]) -> usize {
        self.add((operation.row().definition)(&arguments.map(|id| self.get(id))))
    }

    fn number(&self, value: f64, _beside: usize) -> usize {
        self.add(value.into())
    }

    fn widened(&self, a: usize) -> usize {
        a
    }

    fn is_constant(&self, a: usize) -> bool {
        self.constant == Some(a)
    }
}

/// One use of an operation.
#[derive(Debug)]
struct Case {
    operation: Elementwise,
    values: Vec<Complex64>,
    magnitudes: Vec<f64>,
    /// The argument that is a constant, and so has no error.
    constant: Option<usize>,
}

impl Case {
    /// Cases in which nothing has cancelled in the arguments, and cases in which much has.
    fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for operation in Elementwise::all() {
            for values in argument_lists(operation) {
                // Real numbers have no such result, and the kernels give NaN.
                if is_real(&values) && !is_real(&[(operation.row().definition)(&values)]) {
                    continue;
                }
                for cancellation in [1.0, 50.0] {
                    for constant in [None, Some(values.len() - 1)] {
                        let magnitude = |at: usize| {
                            values[at].norm()
                                * if constant == Some(at) { 1.0 } else { cancellation }
                        };
                        let magnitudes = (0..values.len()).map(magnitude).collect();
                        cases.push(Self {
                            operation,
                            values: values.clone(),
                            magnitudes,
                            constant,
                        });
                    }
                }
            }
        }
        cases
    }

    fn result(&self) -> Complex64 {
        (self.operation.row().definition)(&self.values)
    }

    /// The result's magnitude, as the row states it.
    fn magnitude(&self) -> f64 {
        // The values come first, so that argument `i` is quantity `i`.
        let numbers = Numbers { values: self.values.clone().into(), constant: self.constant };
        let argument = |at: usize| Argument {
            value: Quantity::new(&numbers, at),
            magnitude: Quantity::new(&numbers, numbers.add(self.magnitudes[at].into())),
            is_exact: self.constant == Some(at),
        };
        let arguments: Vec<_> = (0..self.values.len()).map(argument).collect();
        let result = Quantity::new(&numbers, numbers.add(self.result()));
        numbers.get((self.operation.row().error.magnitude)(result, &arguments).id()).re
    }
}

#[test]
fn every_operation_is_found_by_its_name() {
    for operation in Elementwise::all() {
        assert_eq!(Elementwise::named(operation.row().name), Some(operation));
    }
    assert_eq!(Elementwise::named("matmul"), None);
}

#[test]
fn promised_zeros_are_zeros() {
    for operation in Elementwise::all() {
        let row = operation.row();
        for samples in argument_lists(operation) {
            let with_zeros = |positions: std::ops::Range<usize>| {
                let mut values = samples.clone();
                values[positions].fill(Complex64::ZERO);
                (row.definition)(&values)
            };
            let is_kept = match row.at_zero {
                AtZero::ZeroIfAllAre => with_zeros(0..samples.len()) == Complex64::ZERO,
                AtZero::ZeroIfAnyIs => {
                    (0..samples.len()).all(|at| with_zeros(at..at + 1) == Complex64::ZERO)
                }
                AtZero::ZeroIfDividendIs => with_zeros(0..1) == Complex64::ZERO,
                AtZero::ZeroIfChosenIs => {
                    let unchosen =
                        (row.definition)(&[Complex64::ZERO, samples[1], Complex64::ZERO]);
                    with_zeros(1..3) == Complex64::ZERO && unchosen == Complex64::ZERO
                }
                // The angle of the origin is π if it is reached from the left, as -0 is.
                AtZero::NotZero if operation == Elementwise::Binary(Binary::Arctan2) => true,
                AtZero::NotZero => with_zeros(0..samples.len()) != Complex64::ZERO,
            };
            assert!(is_kept, "{} is not {:?} beside {samples:?}", row.name, row.at_zero);
        }
    }
}

#[test]
fn only_a_row_with_a_pole_leaves_the_finite_reals() {
    const POINTS: [f64; 5] = [-2.0, -1.0, 0.0, 0.5, 1.0];
    for operation in Elementwise::all() {
        let row = operation.row();
        let is_finite_at = |point: usize| {
            let values = [point % 5, point / 5, point % 3].map(|at| Complex64::from(POINTS[at]));
            let result = (row.definition)(&values[..operation.arity()]);
            result.is_finite() && result.im.abs() < 1e-12
        };
        assert_eq!(row.has_pole, !(0..25).all(is_finite_at), "{}", row.name);
    }
}

#[test]
fn the_magnitude_covers_the_rounding_of_the_result() {
    for case in Case::all() {
        assert!(case.result().norm() <= SLACK * case.magnitude(), "{case:?}");
    }
}

#[test]
fn the_magnitude_covers_an_error_in_any_argument() {
    const ERROR: f64 = 1e-9;
    for case in Case::all() {
        for at in (0..case.values.len()).filter(|&at| case.constant != Some(at)) {
            let is_exponent = case.operation == Elementwise::Binary(Binary::Power) && at == 1;
            // The row of a power says that it understates this one error, and by how much.
            let understated = if is_exponent { case.values[0].ln().norm().max(1.0) } else { 1.0 };
            let allowed = SLACK * ERROR * case.magnitude() * understated;
            for sign in [-1.0, 1.0] {
                let mut perturbed = case.values.clone();
                perturbed[at] += sign * ERROR * case.magnitudes[at];
                let moved = (case.operation.row().definition)(&perturbed) - case.result();
                assert!(moved.norm() <= allowed, "argument {at}: {case:?}");
            }
        }
    }
}

/// An argument that should be 1 comes out as next to nothing, or one that should be -1 as hugely
/// negative, since its magnitude is so large. The bound is only of first order, and is multiplied by a
/// few roundings in use. But it must be of the size of the error, or else be no bound at all.
#[test]
fn the_magnitude_covers_an_argument_that_has_cancelled() {
    const ROUNDINGS: f64 = 4.0;
    for operation in Elementwise::all() {
        // The row of a power says that it understates an error in the exponent.
        let is_power = operation == Elementwise::Binary(Binary::Power);
        for at in 0..if is_power { 1 } else { operation.arity() } {
            for mut values in argument_lists(operation) {
                for (exact, computed) in [(1.0, 0.0), (1.0, 1e-30), (-1.0, -1e4)] {
                    values[at] = Complex64::from(exact);
                    let expected = (operation.row().definition)(&values);
                    values[at] = Complex64::from(computed);
                    let mut magnitudes: Vec<f64> = values.iter().map(|x| x.norm()).collect();
                    magnitudes[at] = f64::abs(exact - computed) / UNIT_ROUNDOFF;
                    let case =
                        Case { operation, values: values.clone(), magnitudes, constant: None };
                    // No bound of first order sees a pole from afar. But it must see past an underflow.
                    if !expected.is_finite() || (computed < 0.0 && case.result() != Complex64::ZERO)
                    {
                        continue;
                    }
                    // An exponent scales the bound, and a small one makes it smaller than the error.
                    let scale = if is_power { values[1].norm().min(1.0) } else { 1.0 };
                    let allowed = ROUNDINGS * UNIT_ROUNDOFF * case.magnitude() / scale;
                    let error = (case.result() - expected).norm();
                    assert!(allowed.is_nan() || error <= allowed, "{error} > {allowed}: {case:?}");
                }
            }
        }
    }
}

#[test]
fn the_algebra_is_that_of_the_definition() {
    for case in Case::all() {
        let x = &case.values;
        let expected = match case.operation.row().error.algebra {
            Algebra::Sum => x[0] + x[1],
            Algebra::Difference => x[0] - x[1],
            Algebra::Negation => -x[0],
            Algebra::Conjugation => x[0].conj(),
            Algebra::Product => x[0] * x[1],
            Algebra::Quotient if x[1].im == 0.0 => x[0] / x[1].re,
            Algebra::Quotient => x[0] / x[1],
            Algebra::Nonlinear => continue,
        };
        assert_eq!(case.result(), expected, "{case:?}");
    }
}

#[test]
fn a_result_fits_its_type() {
    for operation in Elementwise::all() {
        let row = operation.row();
        if !row.types.result(DType::C128).is_complex() {
            for values in argument_lists(operation) {
                assert_eq!((row.definition)(&values).im, 0.0, "{} of {values:?}", row.name);
            }
        }
        if row.types.result(DType::I64).is_exact() {
            let result =
                (row.definition)(&[3.0, 2.0, 5.0].map(Complex64::from)[..operation.arity()]);
            assert!((result - result.re.round()).norm() < 1e-12, "{} gives {result}", row.name);
        }
    }
}

#[test]
fn exported_code_names_every_argument_and_no_other() {
    for operation in Elementwise::all() {
        let Some(Spelling { cuda, triton, .. }) = operation.row().spelling else { continue };
        let names = &["v0", "v1", "v2"][..operation.arity()];
        for dtype in [DType::F32, DType::I64] {
            for code in [cuda.applied_to(names, dtype), triton.applied_to(names, dtype)] {
                assert!(names.iter().all(|name| code.contains(name)), "{code}");
                assert!(!code.contains('{'), "{code}");
            }
        }
    }
}
