//! Arrays in files, which other programs may change at any time.
//!
//! A job reads one version of each. It begins by opening anew those that have changed, and fails if
//! one changes before it ends.

use std::sync::{Arc, Mutex, PoisonError};

use einstream_store::{FLUSH_IF_HELD, Input, Location, Origin, changed_error};
use einstream_tensor::{Error, Result, format_shape};

use super::{Array, Shared};

/// Where an array was opened, and what it was like then.
pub struct InFile {
    /// As the user gave it.
    pub location: Location,
    /// The same, for any working folder.
    pub absolute: Location,
    /// Whether it gives the stored numbers, with no scale, mask or codes applied.
    pub is_raw: bool,
    /// Whether it lets go of its file while others are read.
    is_shelved: bool,
    /// The name of each axis, if the file gives any.
    pub dimensions: Vec<Option<String>>,
    /// The files that its values come from, as they were then.
    pub origins: Vec<Origin>,
    /// Whether its values are those of arrays with other names, as through a link.
    pub is_indirect: bool,
    /// The part of the budget that is set aside for the file's header.
    pub header_bytes: usize,
    /// The latest version that was opened since.
    successor: Mutex<Option<Array<'static>>>,
}

impl InFile {
    fn changed_origin(&self, is_thorough: bool) -> Result<Option<&Origin>> {
        for origin in &self.origins {
            if origin.has_changed(is_thorough)? {
                return Ok(Some(origin));
            }
        }
        Ok(None)
    }
}

impl Array<'_> {
    /// Opens the array at `location`, and reads none of its data.
    pub fn open(location: &Location, is_raw: bool) -> Result<Self> {
        Ok(Self::of_input(einstream_store::open(location, is_raw)?, is_raw, false))
    }

    /// The same for one of very many, which cannot all keep their files open.
    pub fn open_shelved(location: &Location, is_raw: bool) -> Result<Self> {
        Ok(Self::of_input(einstream_store::open_shelved(location, is_raw)?, is_raw, true))
    }

    /// Opens the array of `file` again. Messages go on calling it as the user did.
    fn open_again(file: &InFile) -> Result<Self> {
        let open =
            if file.is_shelved { einstream_store::open_shelved } else { einstream_store::open };
        let mut array =
            Self::of_input(open(&file.absolute, file.is_raw)?, file.is_raw, file.is_shelved);
        if let Some(again) = Arc::get_mut(&mut array.0).and_then(|shared| shared.file.as_mut()) {
            again.location = file.location.clone();
        }
        Ok(array)
    }

    fn of_input(input: Input, is_raw: bool, is_shelved: bool) -> Self {
        let Input { source, location, dimensions, origins, is_indirect, header_bytes } = input;
        let file = InFile {
            absolute: location.absolute(),
            location,
            is_shelved,
            is_raw,
            dimensions,
            origins,
            is_indirect,
            header_bytes,
            successor: Mutex::default(),
        };
        Self(Arc::new(Shared { source, file: Some(Box::new(file)), joined: None }))
    }

    /// An error if it is in a file that is no longer as it was opened.
    pub fn check_unchanged(&self, is_thorough: bool) -> Result<()> {
        let Some(file) = self.file() else { return Ok(()) };
        match file.changed_origin(is_thorough)? {
            Some(origin) => Err(changed_error(origin.path())),
            None => Ok(()),
        }
    }

    /// The present version of this array, unless it is this one.
    pub(crate) fn successor(&self) -> Result<Option<Self>> {
        if let Some(joined) = self.joined() {
            return joined.successor();
        }
        let Some(file) = self.file() else { return Ok(None) };
        let slot = || file.successor.lock().unwrap_or_else(PoisonError::into_inner);
        let known = slot().clone();
        let latest = known.as_ref().and_then(Array::file).unwrap_or(file);
        if let Some(flush) = FLUSH_IF_HELD.get().filter(|_| !file.absolute.is_remote()) {
            flush(file.absolute.path());
        }
        // A file that was opened just after it was written may change again within one tick of the
        // file system's clock, and look the same.
        let may_have_changed = latest.origins.iter().any(Origin::is_young);
        let has_changed = latest.changed_origin(false)?.is_some();
        if !has_changed && !may_have_changed {
            return Ok(known);
        }
        let preface = format!("{} has changed since it was opened", file.location);
        let present = match Array::open_again(file) {
            Ok(present) => present,
            Err(_) if !has_changed => return Ok(known),
            Err(error) => return Err(error.within(preface)),
        };
        if present.dtype() != self.dtype() || present.info().shape != self.info().shape {
            let before = self.shape_and_type();
            let after = present.shape_and_type();
            return Err(Error::input(format!(
                "{preface}, from {before} to {after}; open it again"
            )));
        }
        *slot() = Some(present.clone());
        Ok(Some(present))
    }

    fn shape_and_type(&self) -> String {
        format!("{} {}", format_shape(&self.info().shape), self.dtype())
    }
}
