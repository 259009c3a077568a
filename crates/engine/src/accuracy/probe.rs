//! Random probes. A result times a few Gaussian vectors is compared with the expression times the
//! same vectors, which the planner contracts with the operands first, at a fraction of the cost.

use einstream_plan::{Expression, Subscript};

use super::expression::Terms;
use super::jobs::Jobs;
#[allow(unused_imports)]
use super::prelude::*;

/// The number of vectors.
pub const COLUMNS: usize = 32;

/// The error is over this many times what the probes show with a chance of at most 9e-11.
pub const MARGIN: f64 = 3.0;

/// Gaussian vectors over some axes of a result.
pub struct Probe<'a> {
    axes: &'a [usize],
    /// Along those axes, and then the vectors.
    vectors: Tensor<'static>,
}

impl<'a> Probe<'a> {
    /// What the vectors take for each point of their axes.
    pub const BYTES_PER_POINT: usize = COLUMNS * size_of::<f64>();

    /// The vectors that `seed` gives.
    pub fn new(shape: &[usize], axes: &'a [usize], seed: u32) -> Self {
        let own: Vec<usize> = axes.iter().map(|&axis| shape[axis]).chain([COLUMNS]).collect();
        let (mut rng, mut values) = (
            fastrand::Rng::with_seed(0x7072_6f62 + u64::from(seed)),
            vec![0.0; own.iter().product()],
        );
        // Marsaglia's polar method.
        for pair in values.as_chunks_mut::<2>().0 {
            *pair = loop {
                let [x, y] = [(); 2].map(|()| 2.0 * rng.f64() - 1.0);
                if let square @ f64::MIN_POSITIVE..1.0 = x * x + y * y {
                    let gain = (-2.0 * square.ln() / square).sqrt();
                    break [x * gain, y * gain];
                }
            };
        }
        Self {
            axes,
            vectors: Tensor::from_vec(values, &own).expect("the vectors fill their shape"),
        }
    }

    /// A probe with the same shape and no values of its own, for planning.
    pub fn blank(shape: &[usize], axes: &'a [usize]) -> Result<Self> {
        let own: Vec<usize> = axes.iter().map(|&axis| shape[axis]).chain([COLUMNS]).collect();
        let layout = einstream_tensor::Layout {
            dtype: DType::F64,
            shape: own[..].into(),
            strides: own.iter().map(|_| 0).collect(),
            offset: 0,
        };
        Ok(Self {
            axes,
            vectors: Tensor::from_bytes(bytemuck::cast_slice::<f64, u8>(&[0.0]), layout)?,
        })
    }

    pub fn bytes(&self) -> usize {
        8 * self.vectors.shape().iter().product::<usize>()
    }

    /// `tensor` times the vectors: its other axes, and then theirs.
    fn of_tensor<'t>(&self, tensor: &Tensor<'t>) -> Result<Tensor<'t>> {
        let rank = tensor.shape().len();
        let labels =
            |axes: &mut dyn Iterator<Item = usize>| axes.map(Subscript::Number).collect::<Vec<_>>();
        let inputs =
            vec![labels(&mut (0..rank)), labels(&mut self.axes.iter().copied().chain([rank]))];
        let output = labels(&mut (0..=rank).filter(|axis| !self.axes.contains(axis)));
        let expression = Some(Expression::new(inputs, Some(output))?);
        let operands = vec![tensor.into(), self.vectors.clone().into()];
        Contraction { expression, operands, ..Contraction::default() }.lazy()
    }

    fn of_terms<'t>(&self, terms: &Terms<'t>) -> Result<Tensor<'t>> {
        let each = terms.iter().map(|(factor, term)| &self.of_tensor(term)? * factor);
        each.reduce(|sum, term| &sum? + term?).expect("a sum has a term")
    }

    /// What the probes show of the error of `stored`, times `gain`: its norm at each index of `kept`.
    pub fn errors<'t>(
        &self,
        terms: &Terms<'t>,
        stored: &Tensor<'t>,
        gain: f64,
        kept: Option<usize>,
    ) -> Result<Tensor<'t>> {
        let difference = (&(&self.of_terms(terms)? - self.of_tensor(stored)?)?
            * (gain / (COLUMNS as f64).sqrt()))?;
        let kept =
            kept.map(|axis| axis - self.axes.iter().filter(|&&probed| probed < axis).count());
        difference.norm(
            &(0..difference.shape().len()).filter(|&axis| Some(axis) != kept).collect::<Vec<_>>(),
        )
    }

    /// The likely error of `stored`, which has this `norm`; and its square relative to that at each
    /// index of the axis `kept`.
    pub fn residual<'t>(
        &self,
        jobs: &mut Jobs<'_, '_>,
        terms: &Terms<'t>,
        stored: &Tensor<'t>,
        norm: f64,
        kept: Option<usize>,
    ) -> Result<(f64, Vec<f64>)> {
        // Squares of errors must neither overflow nor vanish.
        let unit = norm.max(1e-300);
        let mut squares = jobs.holding(self.bytes(), |jobs| {
            jobs.values(&self.errors(terms, stored, 1.0 / unit, kept)?)
        })?;
        squares.iter_mut().for_each(|error| *error *= *error);
        Ok((
            unit * squares.iter().sum::<f64>().sqrt(),
            if kept.is_some() { squares } else { Vec::new() },
        ))
    }

    /// The likely norm of a sum.
    pub fn size(&self, jobs: &mut Jobs<'_, '_>, terms: &Terms<'_>) -> Result<f64> {
        Ok(jobs.holding(self.bytes(), |jobs| jobs.norm(&self.of_terms(terms)?))?
            / (COLUMNS as f64).sqrt())
    }
}
