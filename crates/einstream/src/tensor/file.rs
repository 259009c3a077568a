//! Arrays in files, which other programs may change at any time.
//!
//! A job reads one version of each. It begins by opening anew those that have changed, and fails if
//! one changes before it ends.

use std::sync::{Mutex, PoisonError};

use einstream_store::{FLUSH_IF_HELD, Input, Origin, changed_error};
use einstream_tensor::{Dims, format_shape};

use super::Tensor;
use crate::{Error, ErrorKind, Location, Result};

/// Where a tensor was opened, and what it was like then.
pub(crate) struct InFile {
    /// As the user gave it.
    pub location: Location,
    /// The same, for any working folder.
    pub absolute: Location,
    pub is_raw: bool,
    /// The name of each axis, if the file gives any.
    pub dimensions: Vec<Option<String>>,
    pub origins: Vec<Origin>,
    /// Whether its values are those of arrays with other names, as through a link.
    pub is_indirect: bool,
    /// The part of the budget that is set aside for the file's header.
    pub header_bytes: usize,
    /// The latest version that was opened since.
    successor: Mutex<Option<Tensor<'static>>>,
}

impl InFile {
    fn changed_origin(&self, is_thorough: bool) -> Option<&Origin> {
        self.origins.iter().find(|origin| origin.has_changed(is_thorough))
    }
}

/// An error if any of `sources` is no longer as it was opened.
pub(crate) fn check_unchanged(sources: &[Tensor<'_>], is_thorough: bool) -> Result<()> {
    let mut files = sources.iter().filter_map(Tensor::file);
    match files.find_map(|file| file.changed_origin(is_thorough)) {
        Some(origin) => Err(changed_error(origin.path())),
        None => Ok(()),
    }
}

impl<'a> Tensor<'a> {
    /// Opens the array at `place`. Messages call it by `shown`, if that is given.
    pub(super) fn open_file(
        place: &Location,
        is_raw: bool,
        shown: Option<&Location>,
    ) -> Result<Self> {
        let Input { source, location, dimensions, origins, is_indirect, header_bytes } =
            einstream_store::open(place, is_raw)?;
        let path = std::path::absolute(location.path()).unwrap_or_else(|_| location.path().into());
        let file = InFile {
            absolute: Location::new(path, location.name()),
            location: shown.cloned().unwrap_or(location),
            is_raw,
            dimensions,
            origins,
            is_indirect,
            header_bytes,
            successor: Mutex::default(),
        };
        Ok(Self::stored(source, Some(Box::new(file))))
    }

    /// The same tensor, on the present version of each of its files.
    #[doc(hidden)]
    pub fn refreshed(&self) -> Result<Self> {
        if !self.0.reads_files {
            return Ok(self.clone());
        }
        let replacement = self.try_fold(|tensor, arguments: Dims<Option<Self>>| {
            if let Some(file) = tensor.file() {
                return tensor.successor(file);
            }
            if arguments.iter().all(Option::is_none) {
                return Ok(None);
            }
            let pairs = arguments.into_iter().zip(tensor.arguments());
            let arguments = pairs.map(|(new, old)| new.unwrap_or_else(|| old.clone()));
            Ok(Some(Self::new(tensor.node().clone(), arguments.collect())))
        })?;
        Ok(replacement.unwrap_or_else(|| self.clone()))
    }

    /// The present version of this array, which is in `file`, unless it is this one.
    fn successor(&self, file: &InFile) -> Result<Option<Self>> {
        let slot = || file.successor.lock().unwrap_or_else(PoisonError::into_inner);
        let known = slot().clone();
        let latest = known.as_ref().and_then(Tensor::file).unwrap_or(file);
        if let Some(flush) = FLUSH_IF_HELD.get() {
            flush(file.absolute.path());
        }
        let has_changed = latest.changed_origin(false).is_some();
        if !has_changed && !latest.origins.iter().any(Origin::is_young) {
            return Ok(known);
        }
        let present = match Tensor::open_file(&file.absolute, file.is_raw, Some(&file.location)) {
            Ok(present) => present,
            Err(_) if !has_changed => return Ok(known),
            Err(error) => {
                return Err(
                    error.within(format_args!("{} has changed since it was opened", file.location))
                );
            }
        };
        if present.node() != self.node() {
            let message = format!(
                "{} has changed since it was opened, from {} {} to {} {}; open it again",
                file.location,
                format_shape(self.shape()),
                self.dtype(),
                format_shape(present.shape()),
                present.dtype()
            );
            return Err(Error::new(ErrorKind::Input, message));
        }
        *slot() = Some(present.clone());
        Ok(Some(present))
    }
}
