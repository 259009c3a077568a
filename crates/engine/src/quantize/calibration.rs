//! Gathering a calibrator's statistics over batches, and keeping them in a file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use einstream_quant::{Covariance, Statistics};
use einstream_store::folder_of;
use einstream_tensor::{DType, Error, ErrorKind, Layout, Result, ViewMut};

use super::reader::{Passes, Reader};
use crate::options::Options;
use crate::session::Session;
use crate::tensor::{Operand, Tensor};

/// Adds a `batch` to `statistics`, under the budget and the threads of `options`. After an error nothing has
/// changed.
pub fn add_batch(statistics: &mut Statistics, batch: Operand<'_>, options: &Options) -> Result<()> {
    let batch = batch.resolve_present(DType::F64)?;
    let passes = Passes::new(options, None)?;
    let mut add = || {
        let mut more = Statistics::new(statistics.calibration, statistics.per)?;
        more.add_batch(&mut Reader::new(&batch, &passes))?;
        more.gathers_covariance = statistics.gathers_covariance;
        if more.gathers_covariance && more.count() > 0 {
            more.covariance = covariance_of(&batch, passes.session())?.map(Arc::new);
        }
        statistics.merge(&more)
    };
    add().map_err(|error| batch.blamed(error))
}

/// Of the features along the last axis of `batch`, unless they are too many.
fn covariance_of(batch: &Tensor<'_>, session: &Session) -> Result<Option<Covariance>> {
    let Some((&features, leading)) = batch.shape().split_last() else { return Ok(None) };
    let Some(mut covariance) = Covariance::new(features, session.budget_bytes()) else {
        return Ok(None);
    };
    let samples: usize = leading.iter().product();
    let rows = batch.reshape(&[samples, features])?.astype(DType::F32);
    // The sums, and one window of them again. A small budget has them beside it.
    let reserved_bytes = (2 * covariance.bytes()).min(session.budget_bytes() / 4);
    covariance.add_batch(samples as u64, |window, square| {
        let layout = Layout::row_major(DType::F32, &[window.len(); 2]);
        let columns = rows.slice(1, window, 1)?;
        let products = columns.transpose(&[1, 0])?.matmul((&columns).into())?;
        let view = ViewMut { bytes: bytemuck::cast_slice_mut(square), layout };
        session.compute_into(&products.computation(), view, reserved_bytes).map(drop)
    })?;
    Ok(Some(covariance))
}

/// Writes `statistics` as JSON, which replaces what is at `path` in one step.
pub fn save(statistics: &Statistics, path: &Path) -> Result<()> {
    let write = || {
        // Made with the usual permissions, and not the private ones of a temporary file.
        let create = |draft: &Path| File::create_new(draft);
        let mut draft = tempfile::Builder::new().make_in(folder_of(path), create)?;
        draft.write_all(statistics.to_json().as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|cause| Error::io(ErrorKind::Output, "write", path, &cause))
}

/// Reads what [`save`] wrote.
pub fn load(path: &Path) -> Result<Statistics> {
    let json = std::fs::read(path).map_err(|cause| {
        let is_missing = cause.kind() == io::ErrorKind::NotFound;
        let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::Input };
        Error::io(kind, "read", path, &cause)
    })?;
    Statistics::from_json(&json).map_err(|error| error.within(path.display()))
}
