//! A lone linear layer: rows in memory times a quantized matrix, `mk,nk->mn`.
//!
//! A model calls hundreds of these for each token, and many take less time than finding a plan does. There is
//! nothing to plan either: the rows and the result are in memory, and the weights are read once, in order. So
//! a front end may hand such a product straight to the kernels that a plan would have run it on.

use std::ops::Range;
use std::sync::OnceLock;

use einstream_backend::{Layer, LineStream, Weights};
use einstream_runtime::Pass;
use einstream_store::{Backing, StoredLines};
use einstream_tensor::{DType, Encoded, Error, LineFormat, Precision, Result};

use crate::session::Session;
use crate::tensor::Tensor;

/// A product of more multiply-adds takes long enough to want a plan, with its progress and Ctrl-C.
const MAX_POINTS: f64 = 2e10;

/// The same for the weights that are read from a file, which may be on a slow disk.
const MAX_STREAMED_LEN: usize = 1 << 28;

/// A quantized matrix, and the options that it is multiplied under.
pub struct LinearLayer<'a> {
    session: Session,
    weights: Tensor<'a>,
    /// Rows and columns, with the summed axis last.
    pub shape: [usize; 2],
}

impl<'a> LinearLayer<'a> {
    /// The layer that sums over `axis` of `weights`, for `rows` rows of `f32`. `None` if it needs a plan.
    pub fn new(
        session: Session,
        weights: &Tensor<'a>,
        axis: usize,
        rows: usize,
    ) -> Result<Option<Self>> {
        let options = session.options();
        let suits_options = options.tolerance().is_none()
            && matches!(options.precision, None | Some(Precision::Int8));
        let is_codes =
            weights.array().is_some_and(|array| array.info().encoded_millibytes.is_some());
        let (&[first, second], true) = (weights.shape(), suits_options && is_codes) else {
            return Ok(None);
        };
        let shape = if axis == 0 { [second, first] } else { [first, second] };
        let result_bytes = rows as f64 * shape[0] as f64 * size_of::<f32>() as f64;
        let is_small = rows as f64 * (first * second) as f64 <= MAX_POINTS
            && 2.0 * result_bytes <= session.budget_bytes() as f64;
        if !is_small || weights.dtype() == DType::F64 {
            return Ok(None);
        }
        let weights = weights.refreshed()?;
        let is_along_lines =
            weights.array().is_some_and(|array| array.info().order.last() == Some(&axis));
        Ok(is_along_lines.then_some(Self { session, weights, shape }))
    }

    /// Computes `rows` times the weights, plus any `bias`, into `output`, which counts against the budget.
    /// Returns false if the product needs a plan after all.
    ///
    /// # Panics
    /// If the lengths disagree with the shape.
    pub fn multiply(&self, rows: &[f32], bias: &[f32], output: &mut [f32]) -> Result<bool> {
        let Some(array) = self.weights.array() else { return Ok(false) };
        let [lines, len] = self.shape;
        let pass =
            Pass::new(self.session.budget_bytes() - size_of_val(output), self.session.threads()?);
        let scheduler = self.session.scheduler(DType::F32)?;
        let is_rounded = self.session.options().precision.is_some();
        let mut multiply = |weights| {
            pass.multiply_layer(
                &scheduler,
                &Layer { rows, weights, lines, bias, is_rounded },
                output,
            )
        };
        if let Some(Backing::Encoded(decoder)) = array.source().backing() {
            let has_lines = decoder.line_format().is_some_and(|format| format.len == len);
            return Ok(has_lines && multiply(Weights::Held(decoder))?);
        }

        let stored = array
            .source()
            .lines()
            .filter(|stored| stored.format().len == len && lines * len <= MAX_STREAMED_LEN);
        let Some((stored, reading_bytes)) =
            stored.and_then(|stored| Some((stored, stored.workspace_bytes()?)))
        else {
            return Ok(false);
        };
        let stream = FileStream { stored, reading_bytes, failure: OnceLock::new() };
        let is_done = multiply(Weights::Streamed(&stream))?;
        // A file that changes under a read may well look damaged. The change is the real cause.
        array.check_unchanged(stream.failure.get().is_some())?;
        stream.failure.get().map_or(Ok(is_done), |error| Err(error.clone()))
    }
}

/// Weights in a file.
struct FileStream<'a> {
    stored: &'a dyn StoredLines,
    /// What a read needs besides room for its lines.
    reading_bytes: usize,
    /// The first read that failed.
    failure: OnceLock<Error>,
}

impl LineStream for FileStream<'_> {
    fn format(&self) -> &LineFormat {
        self.stored.format()
    }

    fn workspace_bytes(&self, count: usize) -> usize {
        self.stored.bytes(count) + self.reading_bytes
    }

    fn fetch(&self, lines: Range<usize>, workspace: &mut [u8]) {
        let (bytes, workspace) = workspace.split_at_mut(self.stored.bytes(lines.len()));
        if let Err(error) = self.stored.read_lines(lines, bytes, workspace) {
            _ = self.failure.set(error);
        }
    }

    fn decoder<'a>(&'a self, lines: Range<usize>, workspace: &'a [u8]) -> Box<dyn Encoded + 'a> {
        self.stored.decoder(lines, workspace)
    }
}
