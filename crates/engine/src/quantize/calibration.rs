//! Gathering a calibrator's statistics over batches, and keeping them in a file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use einstream_quant::Statistics;
use einstream_store::folder_of;
use einstream_tensor::{DType, Error, ErrorKind, Result};

use super::reader::{Passes, Reader};
use crate::options::Options;
use crate::tensor::Operand;

/// Adds a `batch` to `statistics`, under the configured budget.
pub fn add_batch(statistics: &mut Statistics, batch: Operand<'_>) -> Result<()> {
    let batch = batch.resolve_present(DType::F64)?;
    let passes = Passes::new(&Options::default(), None)?;
    let outcome = statistics.add_batch(&mut Reader::new(&batch, &passes));
    outcome.map_err(|error| batch.blamed(error))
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
