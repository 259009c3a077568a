//! Locations, and the bytes of objects on servers, for the libraries that read their metadata.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use einstream_engine::tensor::matching;
use einstream_store::bytes::{Kind, Refusals, SharedBucket, SharedFolder, inquire};
use einstream_store::{Location, StorageOptions};
use einstream_tensor::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::error::Result;
use crate::node::Node;

/// A location as text, or a path and a name that need no parsing, and perhaps storage options in JSON.
#[derive(FromPyObject)]
pub enum PyLocation {
    Text(String),
    Parts(PathBuf, Option<String>),
    Reached(PathBuf, Option<String>, #[pyo3(from_py_with = options_in)] StorageOptions),
}

fn options_in(json: &Bound<'_, PyAny>) -> PyResult<StorageOptions> {
    Ok(StorageOptions::from_json(json.extract()?).map_err(crate::error::Failure::from)?)
}

impl From<PyLocation> for Location {
    fn from(location: PyLocation) -> Self {
        match location {
            PyLocation::Text(text) => text.into(),
            PyLocation::Parts(path, name) => Self::new(path, name.as_deref()),
            PyLocation::Reached(path, name, options) => {
                Self::new(path, name.as_deref()).with_storage_options(&options)
            }
        }
    }
}

/// A path, a name and storage options. The path is text, since `pathlib` would spoil a URL.
pub type Parts = (OsString, Option<String>, String);

pub fn parts_of(location: &Location) -> Parts {
    (
        location.path().into(),
        location.name().map(String::from),
        location.storage_options().to_json(),
    )
}

/// What `location` stands for in any working folder, with `options` added. If it then has none, it gets those of an
/// array of `result` in the same bucket.
#[pyfunction]
#[pyo3(signature = (location, options="{}", result=None))]
pub fn locate(location: PyLocation, options: &str, result: Option<&Node>) -> Result<Parts> {
    let mut location = Location::from(location)
        .absolute()
        .with_storage_options(&StorageOptions::from_json(options)?);
    if let Some(result) = result {
        for file in result.0.computation().leaves().filter_map(|array| array.file()) {
            location = location.reached_like(&file.absolute);
        }
    }
    Ok(parts_of(&location))
}

/// What `pattern` matches, in natural order.
#[pyfunction]
pub fn matching_paths(py: Python<'_>, pattern: PyLocation) -> Result<Vec<OsString>> {
    let found = py.detach(|| matching(&pattern.into()))?;
    Ok(found.iter().map(|location| location.path().into()).collect())
}

/// A bucket or a web server.
#[pyclass(frozen, module = "einstream._native")]
pub struct Server {
    folder: SharedFolder,
    bucket: SharedBucket,
    /// The object that was read last, which a library will read in many small pieces.
    last_object: Mutex<Option<einstream_store::bytes::SharedObject>>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(location: PyLocation) -> Result<Self> {
        let folder = Location::from(location).folder()?;
        let bucket = folder.bucket().ok_or_else(|| Error::request("a server needs a URL"))?;
        Ok(Self { folder, bucket, last_object: Mutex::default() })
    }

    /// The length of the object at `path`, unless the server says that there is none.
    fn length(&self, py: Python<'_>, path: PathBuf) -> Result<Option<u64>> {
        match py.detach(|| self.folder.open(&path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => {
                let object = opened?;
                *self.last_object.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some(Arc::clone(&object));
                Ok(Some(object.len()))
            }
        }
    }

    /// `len` bytes of it.
    fn read(&self, py: Python<'_>, path: PathBuf, start: u64, len: u64) -> Result<Vec<u8>> {
        let last_object = self.last_object.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let known = last_object.filter(|object| object.path() == path);
        Ok(py.detach(|| known.map_or_else(|| self.folder.open(&path), Ok)?.read_vec(start, len))?)
    }

    /// The names in the folder at `path`, or none if it cannot be listed.
    fn names(&self, py: Python<'_>, path: PathBuf) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut note = |name: &str, _: Kind| {
            names.push(name.into());
            Ok(())
        };
        let list = || {
            if self.bucket.can_list(&path) { self.folder.list(&path, &mut note) } else { Ok(()) }
        };
        py.detach(|| inquire(&*self.folder, Refusals::Explain, list))?;
        Ok(names)
    }

    /// Removes all that is below `path`.
    fn remove_below(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| self.bucket.remove_below(&path, &|_| true))?)
    }
}
