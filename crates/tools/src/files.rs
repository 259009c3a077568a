//! The files and folders that the tools make.

use std::io::Write;
use std::path::Path;

use einstream_tensor::{Error, ErrorKind, Result};
use tempfile::TempDir;

/// A new folder in `parent`, which is removed when it is dropped.
pub fn temporary_folder(parent: &Path, prefix: &str) -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix(prefix).tempdir_in(parent);
    folder.map_err(|cause| Error::io(ErrorKind::Output, "make a folder in", parent, &cause))
}

/// Puts what `fill` writes at `path`, whole or not at all.
pub fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
) -> Result<()> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{}.part", std::process::id()));
    let write = || {
        let mut file = std::io::BufWriter::new(std::fs::File::create(&draft)?);
        fill(&mut file).and_then(|()| file.flush())?;
        drop(file);
        std::fs::rename(&draft, path)
    };
    write()
        .inspect_err(|_| _ = std::fs::remove_file(&draft))
        .map_err(|cause| Error::io(ErrorKind::Io, "write", path, &cause))
}
