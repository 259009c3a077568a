//! The main job on input of its own: a four-index transform of a tensor far larger than the budget.
//!
//! The tensor is a sum of a few products, `g[pqrs] = Σₜ u[t,pq] v[t,rs]`, as fitted two-electron
//! integrals are. einstream is told nothing of that, but it makes every element of the result cheap
//! to compute a second time, with plain loops.

use std::ops::ControlFlow;
use std::path::Path;

use einstream::{DType, Error, Report, Result, Tensor, Writer};

use crate::files::temporary_folder;

/// The expression that the demo contracts.
pub const EXPRESSION: &str = "pqrs,pi,qa,rj,sb->iajb";

/// Far above rounding, and far below any mistake.
pub const TOLERANCE: f64 = 1e-12;

const TERMS: usize = 3;

/// The sizes of a demo.
#[derive(Clone, Copy, Debug)]
pub struct Demo {
    /// The extent of each axis of the large tensor.
    pub basis: usize,
    /// The memory budget, in bytes.
    pub memory: usize,
}

/// What a demo measured.
#[derive(Clone, Debug)]
pub struct Findings {
    /// The contraction's report.
    pub report: Report,
    /// The result's distance from the reference, relative to the reference, in the Frobenius norm.
    pub error: f64,
}

/// Random numbers of both signs.
fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f64> {
    (0..len).map(|_| rng.f64() - 0.5).collect()
}

/// `out[i,a] = Σ left[p,i] pair[p,q] right[q,a]`, for `n` values of `p` and `q`.
fn transform(pair: &[f64], left: &[f64], right: &[f64], n: usize) -> Vec<f64> {
    let rows = left.len() / n;
    let columns = right.len() / n;
    let half: Vec<f64> = (0..rows * n)
        .map(|iq| (0..n).map(|p| left[p * rows + iq / n] * pair[p * n + iq % n]).sum())
        .collect();
    (0..rows * columns)
        .map(|ia| {
            (0..n).map(|q| half[ia / columns * n + q] * right[q * columns + ia % columns]).sum()
        })
        .collect()
}

/// One row of `Σₜ u[t,row] v[t,·]`.
fn row_of(u: &[Vec<f64>], v: &[Vec<f64>], row: usize) -> Vec<f64> {
    (0..v[0].len()).map(|column| u.iter().zip(v).map(|(u, v)| u[row] * v[column]).sum()).collect()
}

impl Demo {
    /// Bytes in the large tensor.
    pub fn input_bytes(&self) -> f64 {
        (self.basis as f64).powi(4) * size_of::<f64>() as f64
    }

    /// Runs the demo in a folder that it makes in `parent` and removes. `announce` hears of each
    /// phase, and `keep_going` is asked often.
    pub fn run(
        &self,
        parent: &Path,
        announce: impl Fn(&str),
        keep_going: impl Fn() -> ControlFlow<()> + Sync,
    ) -> Result<Findings> {
        let n = self.basis;
        if !(2..=1000).contains(&n) {
            return Err(Error::request(format!("--basis must be from 2 to 1000, not {n}")));
        }
        let folder = temporary_folder(parent, "einstream-demo-")?;
        let occupied = n.div_ceil(5);
        let rng = &mut fastrand::Rng::with_seed(1);
        let [u, v] = [(); 2].map(|()| (0..TERMS).map(|_| random(rng, n * n)).collect::<Vec<_>>());
        let left = random(rng, n * occupied);
        let right = random(rng, n * (n - occupied));

        announce("writing the input");
        let mut writer =
            Writer::new(folder.path().join("input.h5"), DType::F64, &[n; 4]).begin()?;
        for pq in 0..n * n {
            keep_going().continue_value().ok_or_else(Error::stopped)?;
            writer.write(&[pq / n, pq % n, 0, 0], &[1, 1, n, n], &row_of(&u, &v, pq))?;
        }
        let input = writer.finish()?;

        announce("contracting");
        let co = Tensor::from_slice(&left, &[n, occupied])?;
        let cv = Tensor::from_slice(&right, &[n, n - occupied])?;
        let operands = [input, co.clone(), cv.clone(), co, cv];
        let job = crate::plain_einsum(EXPRESSION, &operands)?;
        let outcome = job
            .memory(self.memory)
            .on_progress(|_| keep_going())
            .write_to(folder.path().join("result.h5"))?;

        announce("checking every element");
        let [u, v] = [u, v].map(|terms| {
            terms.iter().map(|pair| transform(pair, &left, &right, n)).collect::<Vec<_>>()
        });
        let pairs = u[0].len();
        let rows = outcome.tensor.reshape(&[pairs, pairs])?;
        let mut distance = 0.0;
        let mut norm = 0.0;
        for first in (0..pairs).step_by(32) {
            let block = rows.slice(0, first..pairs.min(first + 32), 1)?.to_vec::<f64>()?;
            for (row, found) in (first..).zip(block.chunks_exact(pairs)) {
                for (found, exact) in found.iter().zip(row_of(&u, &v, row)) {
                    (distance, norm) = (distance + (found - exact).powi(2), norm + exact * exact);
                }
            }
        }
        Ok(Findings { report: outcome.report, error: (distance / norm).sqrt() })
    }
}
