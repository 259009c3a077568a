//! Whether some program is writing a file. libhdf5 keeps much of what it writes in memory, so such a
//! file on disk may hold old values, or half of its structure.
//!
//! A writer locks the file. In the newest format it also sets a flag in the superblock, and under SWMR
//! it then gives the lock up.

use std::path::Path;
use std::sync::OnceLock;

use einstream_tensor::{Error, ErrorKind, Result, message};

use super::objects::Objects;
use crate::bytes::{Folder, SharedObject, open_for_writing_error};

/// Called before an HDF5 file is read. If a library in this process has the file open for writing, the
/// function has it flush, and returns true.
pub static FLUSH_IF_HELD: OnceLock<fn(&Path) -> bool> = OnceLock::new();

/// Opens the file at `path`, unless libhdf5 would refuse to.
pub fn open_to_read(folder: &dyn Folder, path: &Path) -> Result<Objects> {
    let is_flushed = FLUSH_IF_HELD.get().is_some_and(|flush| flush(path));
    // Opened only now, since a flush may have made it longer.
    let objects = Objects::open(folder.open(path)?)?;
    let minds_locks = !std::env::var("HDF5_USE_FILE_LOCKING")
        .is_ok_and(|setting| setting == "FALSE" || setting == "0");
    if !is_flushed {
        refuse_if_written(&objects, minds_locks, ErrorKind::Input)?;
    }
    objects.require_whole()?;
    Ok(objects)
}

/// Opens `file`, which is to be replaced by a copy. A writer would go on in the old one.
pub fn open_to_join(file: SharedObject) -> Result<Objects> {
    let objects = Objects::open(file)?;
    refuse_if_written(&objects, true, ErrorKind::Output)?;
    objects.require_whole()?;
    Ok(objects)
}

fn refuse_if_written(objects: &Objects, minds_locks: bool, kind: ErrorKind) -> Result<()> {
    let refusal = || open_for_writing_error(kind, objects.file.path());
    if minds_locks && objects.file.is_locked() {
        return Err(refusal());
    }
    if objects.has_writer_flag {
        let after_a_crash = ", or if that program has crashed, run `h5clear -s` on the file";
        return Err(Error::of_kind(kind, message!(refusal().message().clone(), after_a_crash)));
    }
    Ok(())
}
