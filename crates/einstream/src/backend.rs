//! Back ends, as users see them.

use std::path::Path;

use einstream_engine::backends::{names, registry};

use crate::{Capabilities, Error, Result};

/// The names of the back ends that can run here: the built-in ones from the fastest, then plugins.
pub fn backends() -> Result<Vec<String>> {
    names()
}

/// Loads the plugin in the file at `path`, which runs its code. Returns its back end's name.
pub fn register_backend(path: impl AsRef<Path>) -> Result<String> {
    einstream_backend::register(path.as_ref())
}

/// One back end. Contractions and convolutions reach it through [`Einsum::backend`](crate::Einsum::backend)
/// and [`Conv2d::backend`](crate::Conv2d::backend).
///
/// ```
/// let backend = einstream::Backend::named("scalar")?;
/// assert!(backend.capabilities().per_channel_scales);
/// let (codes, scales) = backend.quantize(&[127.0, -3.2, 0.0, 63.5], 2)?;
/// assert_eq!((&codes[..], &scales[..]), (&[127, -3, 0, 127][..], &[1.0, 0.5][..]));
/// assert_eq!(backend.dequantize(&codes, &scales)?, [127.0, -3.0, 0.0, 63.5]);
/// # Ok::<(), einstream::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Backend(&'static dyn einstream_backend::Backend);

impl Backend {
    /// One of [`backends`].
    pub fn named(name: &str) -> Result<Self> {
        let config = einstream_engine::config::current()?;
        Ok(Self(registry(&config).named(name)?.0))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// What it is and can do.
    pub fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }

    /// Rounds `values`, which are `channels` rows, to 8-bit codes with a scale for each row.
    pub fn quantize(&self, values: &[f32], channels: usize) -> Result<(Vec<i8>, Vec<f32>)> {
        check_rows(values.len(), channels)?;
        if let Some(at) = values.iter().position(|value| !value.is_finite()) {
            return Err(Error::request(format!(
                "value number {at} is {}, which has no code",
                values[at]
            )));
        }
        let mut codes = vec![0; values.len()];
        let mut scales = vec![0.0; channels];
        self.warn(self.0.quantize(values, &mut codes, &mut scales));
        Ok((codes, scales))
    }

    /// The values of `codes`, which are a row for each of `scales`.
    pub fn dequantize(&self, codes: &[i8], scales: &[f32]) -> Result<Vec<f32>> {
        check_rows(codes.len(), scales.len())?;
        let mut values = vec![0.0; codes.len()];
        self.warn(self.0.dequantize(codes, scales, &mut values));
        Ok(values)
    }

    fn warn(&self, fallback: Option<String>) {
        if let Some(why) = fallback {
            einstream_backend::fell_back(self.0, &why);
        }
    }
}

fn check_rows(len: usize, rows: usize) -> Result<()> {
    let is_matrix = len > 0 && len.is_multiple_of(rows);
    is_matrix.then_some(()).ok_or_else(|| {
        Error::request(format!("{len} numbers do not make {rows} rows of one length"))
    })
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Backend").field(&self.name()).finish()
    }
}
