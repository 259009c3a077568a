//! `einstream verify` with no arguments: whether this machine computes what it should.

use einstream::{Complex64, Einsum, Result, Tensor, backends};
use einstream_tensor::Region;
use fastrand::Rng;
use serde::Serialize;

/// One check on one back end.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// What is checked.
    pub name: &'static str,
    /// The back end.
    pub backend: String,
    /// The largest error that was found.
    pub error: f64,
    /// The largest that is right.
    pub allowed_error: f64,
    /// Whether it was within that.
    pub passed: bool,
}

type Array = Tensor<'static>;
type Test = fn(&mut Machine<'_>) -> Result<f64>;

const TESTS: [(&str, Test, f64); 5] = [
    ("determinism", determinism, 0.0),
    ("gradients", gradients, 1e-9),
    ("norm through unitary gates", unitarity, 1e-12),
    ("trace under a change of basis", trace, 1e-11),
    ("random expressions", random_expressions, 1e-12),
];

struct Machine<'a> {
    backend: &'a str,
    rng: Rng,
}

impl Machine<'_> {
    fn random(&mut self, shape: &[usize]) -> Result<Array> {
        Tensor::from_vec((0..shape.iter().product()).map(|_| self.rng.f64() - 0.5).collect(), shape)
    }

    fn job(&self, expression: &str, operands: &[Array]) -> Result<Einsum<'static>> {
        Ok(crate::plain_einsum(expression, operands)?.backend(self.backend))
    }

    fn compute(&self, expression: &str, operands: &[Array]) -> Result<Array> {
        Ok(self.job(expression, operands)?.compute()?.tensor)
    }

    fn number(&self, expression: &str, operands: &[Array]) -> Result<f64> {
        Ok(self.compute(expression, operands)?.to_vec()?[0])
    }

    /// A random reflection, which is orthogonal.
    fn reflection(&mut self, side: usize) -> Result<Vec<f64>> {
        let normal = self.random(&[side])?.to_vec::<f64>()?;
        let square: f64 = normal.iter().map(|x| x * x).sum();
        let entry = |at: usize| {
            f64::from(at / side == at % side) - 2.0 * normal[at / side] * normal[at % side] / square
        };
        Ok((0..side * side).map(entry).collect())
    }
}

/// The largest of some errors; NaN if one is.
fn worst(errors: impl IntoIterator<Item = f64>) -> f64 {
    errors.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
}

fn determinism(machine: &mut Machine<'_>) -> Result<f64> {
    let operands = [machine.random(&[200, 900])?, machine.random(&[900, 200])?];
    let runs = (0..4)
        .map(|_| machine.compute("ik,kj->ij", &operands)?.to_vec::<f64>())
        .collect::<Result<Vec<_>>>()?;
    Ok(worst(runs.iter().flat_map(|run| run.iter().zip(&runs[0]).map(|(a, b)| a - b))))
}

/// The result is linear in each operand, so central differences are exact but for rounding.
fn gradients(machine: &mut Machine<'_>) -> Result<f64> {
    let operands =
        [machine.random(&[9, 9, 40])?, machine.random(&[40, 30])?, machine.random(&[30, 7])?];
    let cotangent = machine.random(&[9, 30])?;
    let mut errors = Vec::new();
    for (at, gradient) in
        machine.job("iik,kj,jl->ij", &operands)?.vjp(&cotangent)?.into_iter().enumerate()
    {
        let direction = machine.random(operands[at].shape())?;
        let moved = |step: f64| {
            let mut all = [&operands[..], std::slice::from_ref(&cotangent)].concat();
            all[at] = (&all[at] + (&direction * step)?)?;
            machine.number("iik,kj,jl,ij->", &all)
        };
        let slope = (moved(0.01)? - moved(-0.01)?) / 0.02;
        let flat =
            [gradient, direction].map(|tensor| tensor.reshape(&[tensor.shape().iter().product()]));
        errors
            .push(slope - machine.number("i,i->", &flat.into_iter().collect::<Result<Vec<_>>>()?)?);
    }
    Ok(worst(errors))
}

fn unitarity(machine: &mut Machine<'_>) -> Result<f64> {
    const QUBITS: usize = 14;
    let norm = |state: &Array| Ok::<f64, einstream::Error>(state.norm(&[0, 1, 2])?.to_vec()?[0]);
    let mut state = machine.random(&[1, 1, 1 << QUBITS])?;
    let before = norm(&state)?;
    for _ in 0..30 {
        let phases = [(); 4].map(|()| Complex64::cis(6.0 * machine.rng.f64()));
        let entries = machine
            .reflection(4)?
            .into_iter()
            .enumerate()
            .map(|(at, entry)| phases[at / 4] * entry);
        let gate = Tensor::from_vec(entries.collect(), &[4, 4])?;
        let first = machine.rng.usize(..QUBITS - 1);
        state = machine.compute(
            "pq,aqb->apb",
            &[gate, state.reshape(&[1 << first, 4, 1 << (QUBITS - 2 - first)])?],
        )?;
    }
    Ok((norm(&state)? / before - 1.0).abs())
}

fn trace(machine: &mut Machine<'_>) -> Result<f64> {
    let matrix = machine.random(&[150, 150])?;
    let basis = Tensor::from_vec(machine.reflection(150)?, &[150, 150])?;
    let changed = machine.compute("pi,pq,qj->ij", &[basis.clone(), matrix.clone(), basis])?;
    Ok((machine.number("ii->", &[changed])? - machine.number("ii->", &[matrix])?).abs())
}

/// Against a plain loop.
fn random_expressions(machine: &mut Machine<'_>) -> Result<f64> {
    let mut errors = Vec::new();
    for _ in 0..30 {
        let rng = &mut machine.rng;
        let extents = [rng.usize(1..40), rng.usize(1..20), rng.usize(1..20), rng.usize(1..5)];
        let mut terms: Vec<Vec<usize>> = (0..rng.usize(1..4))
            .map(|_| (0..rng.usize(1..4)).map(|_| rng.usize(..4)).collect())
            .collect();
        let used: Vec<usize> = (0..4).filter(|index| terms.concat().contains(index)).collect();
        let mut output: Vec<usize> = used.iter().copied().filter(|_| rng.bool()).collect();
        rng.shuffle(&mut output);
        let spell = |term: &Vec<usize>| {
            term.iter().map(|&index| char::from(b'a' + index as u8)).collect::<String>()
        };
        let expression = format!(
            "{}->{}",
            terms.iter().map(spell).collect::<Vec<_>>().join(","),
            spell(&output)
        );
        let shape_of =
            |term: &Vec<usize>| term.iter().map(|&index| extents[index]).collect::<Vec<_>>();
        let operands =
            terms.iter().map(|term| machine.random(&shape_of(term))).collect::<Result<Vec<_>>>()?;
        let values = operands.iter().map(Tensor::to_vec::<f64>).collect::<Result<Vec<_>>>()?;
        let mut rest = machine.compute(&expression, &operands)?.to_vec::<f64>()?;
        terms.push(output);
        for point in Region::whole(
            &[0, 1, 2, 3].map(|index| if used.contains(&index) { extents[index] } else { 1 }),
        )
        .indices()
        {
            let at = |term: usize| {
                terms[term].iter().fold(0, |at, &index| at * extents[index] + point[index])
            };
            rest[at(values.len())] -=
                values.iter().enumerate().map(|(term, operand)| operand[at(term)]).product::<f64>();
        }
        errors.extend(rest);
    }
    Ok(worst(errors))
}

/// Runs every check on every back end.
pub fn check_machine() -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for backend in backends()? {
        for (name, test, allowed_error) in TESTS {
            let error = test(&mut Machine { backend: &backend, rng: Rng::with_seed(1) })?;
            checks.push(Check {
                name,
                backend: backend.clone(),
                error,
                allowed_error,
                passed: error <= allowed_error,
            });
        }
    }
    Ok(checks)
}
