//! Every row's enclosure, held against the row's own definition. A new row is tested with no new code.

use fastrand::Rng;

use super::*;
use crate::DType;
use crate::types::Complex64;

const LEN: usize = 6;

/// Room for the test's own rounding, and for definitions such as `exp(x) - 1` that lose digits.
const SLACK: f64 = 1e-9;

/// An array as it should be, and as it was computed.
#[derive(Debug)]
struct Pair {
    exact: Vec<Complex64>,
    computed: Vec<Complex64>,
}

fn norm(sizes: impl Iterator<Item = f64>) -> f64 {
    sizes.fold(0.0, f64::hypot)
}

impl Pair {
    /// Of one sign or both, near zero or not, and exact or off in proportion or by a fixed amount.
    fn random(rng: &mut Rng, is_complex: bool) -> Self {
        let scale = [0.01, 0.5, 3.0, 40.0][rng.usize(..4)];
        let centre = [0.0, 1.0, -1.0, 3.0][rng.usize(..4)];
        let [share, amount] = [[0.0, 0.0], [1e-3, 0.0], [0.03, 0.0], [0.0, 1e-2]][rng.usize(..4)];
        let mut noise = || {
            let [re, im] = [(); 2].map(|()| 2.0 * rng.f64() - 1.0);
            Complex64::new(re, if is_complex { im } else { 0.0 })
        };
        let exact: Vec<_> = (0..LEN).map(|_| scale * (centre + noise())).collect();
        let computed = exact.iter().map(|x| x + (share * x.norm() + amount) * noise()).collect();
        Self { exact, computed }
    }

    fn errors(&self) -> impl Iterator<Item = f64> {
        self.exact.iter().zip(&self.computed).map(|(a, b)| (a - b).norm())
    }

    /// The sharpest that holds of it.
    fn enclosure(&self, is_complex: bool) -> Enclosure {
        let all = || self.exact.iter().chain(&self.computed);
        let signed = || all().map(|x| if is_complex { x.norm() } else { x.re });
        let norms = [&self.exact, &self.computed].map(|x| norm(x.iter().map(|x| x.norm())));
        let shares = self.errors().zip(&self.exact).map(|(error, x)| error / x.norm());
        let range = Range {
            low: signed().fold(f64::INFINITY, f64::min),
            high: signed().fold(f64::NEG_INFINITY, f64::max),
            least: all().map(|x| x.norm()).fold(f64::INFINITY, f64::min),
            norm: norms[0].max(norms[1]),
        };
        let error = Deviation {
            relative: shares.fold(0.0, f64::max),
            floor: 0.0,
            peak: self.errors().fold(0.0, f64::max),
            norm: norm(self.errors()),
            sum: self.errors().sum(),
        };
        Enclosure { range, error, ..Enclosure::exact(LEN as f64, is_complex) }.tightened()
    }

    fn lies_in(&self, enclosure: Enclosure) -> bool {
        let Enclosure { range, error, .. } = enclosure;
        let found = self.enclosure(enclosure.is_complex);
        let slack = SLACK * found.range.norm;
        let is_within = |(off, x): (f64, &Complex64)| {
            off <= times(error.relative, x.norm()) + error.floor + slack
        };
        range.low <= found.range.low + slack
            && range.high >= found.range.high - slack
            && range.least <= found.range.least + slack
            && range.norm >= found.range.norm - slack
            && error.peak >= found.error.peak - slack
            && error.norm >= found.error.norm - slack
            && error.sum >= found.error.sum - slack
            && (error.relative.is_infinite() || self.errors().zip(&self.exact).all(is_within))
    }
}

#[test]
fn the_result_lies_in_its_enclosure() {
    let format = Format::of(DType::F64);
    let rng = &mut Rng::with_seed(0);
    for operation in Elementwise::all().filter(|each| each.row().types.takes(DType::F64)) {
        let row = operation.row();
        let mut bounded_cases = 0;
        for _ in 0..3000 {
            let is_complex = row.types.takes(DType::C128) && rng.usize(..4) == 0;
            let arguments: Vec<_> =
                (0..operation.arity()).map(|_| Pair::random(rng, is_complex)).collect();
            let apply = |side: fn(&Pair) -> &Vec<Complex64>| -> Vec<Complex64> {
                let values = |at: usize| arguments.iter().map(|x| side(x)[at]).collect::<Vec<_>>();
                (0..LEN).map(|at| (row.definition)(&values(at))).collect()
            };
            let result = Pair { exact: apply(|x| &x.exact), computed: apply(|x| &x.computed) };
            let given: Vec<_> = arguments.iter().map(|x| x.enclosure(is_complex)).collect();
            let enclosure = (row.error.enclosure)(&given, format).tightened();

            // Where a definition leaves the real numbers, the kernels give NaN.
            let is_defined = |x: &Complex64| x.is_finite() && (is_complex || x.im == 0.0);
            if !result.exact.iter().all(is_defined) {
                continue;
            }
            if !result.computed.iter().all(is_defined) {
                assert!(!enclosure.is_intact(), "{} of {arguments:?}", row.name);
                continue;
            }
            assert!(result.lies_in(enclosure), "{} of {arguments:?}: {enclosure:?}", row.name);
            bounded_cases += usize::from(enclosure.error.norm.is_finite());
        }
        assert!(bounded_cases > 10, "{} has no bound even for exact arguments", row.name);
    }
}

#[test]
fn a_measurement_narrows_an_enclosure_that_still_holds() {
    let format = Format::of(DType::F32);
    let rng = &mut Rng::with_seed(1);
    for _ in 0..3000 {
        let mut pair = Pair::random(rng, false);
        let before = Enclosure { range: Range::ANY, ..pair.enclosure(false) };
        pair.computed.iter_mut().for_each(|x| x.re = f64::from(x.re as f32));
        let sizes = || pair.computed.iter().map(|x| x.norm());
        let measured = Measurement {
            peak: sizes().fold(0.0, f64::max),
            least: sizes().fold(f64::INFINITY, f64::min),
            norm: norm(sizes()),
        };
        let after = before.rounded(format, 1.0, measured);
        assert!(pair.lies_in(after) && after.range.norm.is_finite(), "{pair:?}: {after:?}");
    }
}

#[test]
fn an_overflow_is_hidden_only_where_it_does_no_harm() {
    let format = Format::of(DType::F32);
    let apply = |operation: Elementwise, arguments: &[Enclosure]| {
        let row = operation.row();
        let roundings = row.roundings(DType::F32);
        (row.error.enclosure)(arguments, format).rounded(format, roundings, Measurement::NONE)
    };
    let any = Enclosure::exact(1.0, false);
    let one = Enclosure { range: Range::between(1.0, 1.0), ..any }.tightened();
    let exponential = apply(Elementwise::Unary(Unary::Exp), &[any]);
    let divisor = apply(Elementwise::Binary(Binary::Add), &[one, exponential]);
    let sigmoid = apply(Elementwise::Binary(Binary::Divide), &[one, divisor]);
    assert!(sigmoid.error.peak < 1e-6, "{sigmoid:?}");

    // An infinity times a tiny number is no longer near the exact value.
    let scaled = apply(Elementwise::Binary(Binary::Multiply), &[exponential, any]);
    for hiding in [Unary::Tanh, Unary::Exp, Unary::IsFinite] {
        assert_eq!(apply(Elementwise::Unary(hiding), &[scaled]).error.norm, f64::INFINITY);
    }
}
