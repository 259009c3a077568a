//! Where libhdf5 looks for a file that another file names.

use std::path::{Path, PathBuf};

use crate::bytes::{Folder, folder_of};

/// The variables that name further folders, for virtual datasets, for links and for raw data.
pub const VIRTUAL_PREFIX: &str = "HDF5_VDS_PREFIX";
pub const LINK_PREFIX: &str = "HDF5_EXT_PREFIX";
const RAW_PREFIX: &str = "HDF5_EXTFILE_PREFIX";

/// `prefix`, in which `${ORIGIN}` at the start stands for the folder of the file at `from`.
fn expanded(prefix: PathBuf, from: &Path) -> PathBuf {
    match prefix.strip_prefix("${ORIGIN}") {
        Ok(rest) => folder_of(from).join(rest),
        Err(_) => prefix,
    }
}

/// The HDF5 file that the one at `from` calls `name`. `variable` is one of the prefixes.
pub fn referred_file(
    folder: &dyn Folder,
    from: &Path,
    name: &str,
    variable: &str,
) -> Option<PathBuf> {
    let mut name = Path::new(name);
    if name.is_absolute() {
        if folder.has_object(name) {
            return Some(name.into());
        }
        // The files may have moved together.
        name = Path::new(name.file_name()?);
    }
    let prefixes = std::env::var_os(variable).unwrap_or_default();
    let prefixes = std::env::split_paths(&prefixes).filter(|prefix| *prefix != PathBuf::new());
    let mut places: Vec<PathBuf> = prefixes.map(|prefix| expanded(prefix, from)).collect();
    places.extend([from.parent().unwrap_or(Path::new("")).into(), PathBuf::new()]);
    places.extend(folder.resolve(from).ok().map(|real| folder_of(&real).into()));
    places.into_iter().map(|place| place.join(name)).find(|path| folder.has_object(path))
}

/// The file of raw bytes that the HDF5 file at `from` calls `name`. There is only one place to look:
/// by default, the working folder.
pub fn raw_file(from: &Path, name: &str) -> PathBuf {
    expanded(std::env::var_os(RAW_PREFIX).unwrap_or_default().into(), from).join(name)
}
