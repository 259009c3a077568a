//! The versions of the software around einstream, against those that it works with.

use std::ffi::OsStr;

use einstream_tensor::{Error, ErrorKind, Result};
use serde::Serialize;

use super::ask::output_of;

/// The name, what needs it, the least version, and how to get one.
const COMPATIBILITY: [(&str, &str, &str, &str); 4] = [
    ("numpy", "the Python package", "1.24", "pip install -U numpy"),
    ("torch", "PyTorch's tensors and autograd", "2.3", "pip install -U torch"),
    ("distributed", "client=", "2024.1", "pip install -U 'einstream[dask]'"),
    ("CUDA", "the cuda plugin", "12.0", "install an NVIDIA driver of version 525 or later"),
];

/// Prints the packages' versions, without importing them or anything from the working directory.
const SCRIPT: &str = "\
import sys
sys.path[:] = filter(None, sys.path)
from importlib import metadata
for name in sys.argv[1:]:
    print(next((found.version for found in metadata.distributions(name=name)), ''))
";

/// One row of the compatibility table.
#[derive(Serialize)]
pub struct Package {
    /// Its name.
    pub name: &'static str,
    /// What needs it.
    pub needed_for: &'static str,
    /// The version that is installed.
    pub version: Option<String>,
    /// The least that works.
    pub least: &'static str,
    /// What to do, if it is missing or too old.
    pub advice: Option<&'static str>,
}

/// The numbers that a version begins with.
fn numbers(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok()).collect()
}

pub fn packages(python: &OsStr, cuda: Option<String>) -> Vec<Package> {
    let arguments = [&["-c", SCRIPT][..], &COMPATIBILITY.map(|row| row.0)].concat();
    let printed = output_of(python, &arguments).unwrap_or_default();
    let mut lines = printed.lines();
    let package = |(name, needed_for, least, advice)| {
        let found = lines.next().filter(|line| !line.is_empty()).map(String::from);
        let version = if name == "CUDA" { cuda.clone() } else { found };
        let is_good = version.as_ref().is_some_and(|version| numbers(version) >= numbers(least));
        Package { name, needed_for, version, least, advice: (!is_good).then_some(advice) }
    };
    COMPATIBILITY.map(package).into()
}

/// The latest release on the package index that pip is set to, and whether that is newer than this.
pub fn latest_release(python: &OsStr) -> Result<(String, bool)> {
    let script = "import sys, runpy; sys.path[:] = filter(None, sys.path); runpy.run_module('pip', run_name='__main__')";
    let arguments = [
        "-c",
        script,
        "index",
        "versions",
        "einstream",
        "--disable-pip-version-check",
        "--no-input",
        "--retries=1",
        "--timeout=8",
    ];
    let failed = |why: &str| {
        Error::new(ErrorKind::Io, format!("cannot ask the package index through pip: {why}"))
    };
    let printed = output_of(python, &arguments).map_err(|why| failed(&why))?;
    let latest = printed.split(['(', ')']).nth(1).ok_or_else(|| failed("it named no version"))?;
    Ok((latest.into(), numbers(latest) > numbers(env!("CARGO_PKG_VERSION"))))
}
