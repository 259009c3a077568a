//! Calibration over batches.

use std::io::Write;
use std::path::Path;

use einstream_quant::{Calibration, Format, Per, Statistics};

use super::reader::{Limits, Reader};
use crate::{DType, Error, ErrorKind, Operand, Result};

/// Finds ranges from batches of any shapes, in a fixed amount of memory. The order of the batches,
/// and how the values are cut into them, make no difference.
#[derive(Clone, Debug)]
pub struct Calibrator(pub(super) Statistics);

impl Calibrator {
    /// One range for all values, or one for each index of an axis.
    pub fn new(method: Calibration, per: Per) -> Result<Self> {
        Statistics::new(method, per).map(Self)
    }

    /// Adds a batch: a tensor, or the array at a location.
    pub fn update<'a>(&mut self, batch: impl Into<Operand<'a>>) -> Result<()> {
        let (batch, limits) = (batch.into().resolve_present(DType::F64)?, Limits::default());
        self.0.update(&mut Reader::new(batch.clone(), &limits)).map_err(|error| batch.blamed(error))
    }

    /// Adds all that `other` has seen.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.0.merge(&other.0)
    }

    /// What shares a range.
    pub fn per(&self) -> Per {
        self.0.per
    }

    /// The number of values seen.
    pub fn count(&self) -> u64 {
        self.0.count()
    }

    /// For the tensor or for each channel, the part of the values' range that `format` would cover.
    /// It always holds zero.
    pub fn ranges(&self, format: Format, asymmetric: bool) -> Result<Vec<(f64, f64)>> {
        self.0.ranges(format, asymmetric)
    }

    /// The mean square at each index of the batches' last axis.
    pub fn mean_squares(&self) -> Result<Vec<f64>> {
        self.0.mean_squares()
    }

    /// What [`save`](Self::save) writes.
    #[doc(hidden)]
    pub fn to_json(&self) -> String {
        self.0.to_json()
    }

    #[doc(hidden)]
    pub fn from_json(text: &str) -> Result<Self> {
        Statistics::from_json(text.as_bytes()).map(Self)
    }

    /// Writes it as JSON, which replaces what is at `path` in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let write = || {
            let mut file = tempfile::Builder::new()
                .make_in(einstream_store::folder_of(path), |path| {
                    std::fs::File::create_new(path)
                })?;
            file.write_all(self.0.to_json().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|failure| failure.error)
        };
        write().map_err(|cause| Error::io(ErrorKind::Output, "write", path, &cause))
    }

    /// Reads what [`save`](Self::save) wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause: std::io::Error| {
            let kind = if cause.kind() == std::io::ErrorKind::NotFound {
                ErrorKind::NotFound
            } else {
                ErrorKind::Input
            };
            Error::io(kind, "read", path, &cause)
        };
        Statistics::from_json(&std::fs::read(path).map_err(failed)?)
            .map(Self)
            .map_err(|error| error.within(path.display()))
    }
}
