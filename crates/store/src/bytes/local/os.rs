//! File operations that differ between systems. Hints do nothing where they do not exist.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::Path;

#[cfg(unix)]
pub fn read_exact_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(unix)]
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
pub fn read_exact_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < into.len() {
        match std::os::windows::fs::FileExt::seek_read(
            file,
            &mut into[done..],
            offset + done as u64,
        )? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

#[cfg(windows)]
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], offset + done as u64)?
        {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// What tells one file from another that later has its name.
#[cfg(unix)]
pub fn identity(metadata: &Metadata) -> (u64, u64) {
    use std::os::unix::fs::MetadataExt;
    (metadata.dev(), metadata.ino())
}

#[cfg(not(unix))]
pub fn identity(_: &Metadata) -> (u64, u64) {
    (0, 0)
}

/// When anything about a file last changed.
#[cfg(unix)]
pub fn changed(metadata: &Metadata) -> (i64, i64) {
    use std::os::unix::fs::MetadataExt;
    (metadata.ctime(), metadata.ctime_nsec())
}

#[cfg(not(unix))]
pub fn changed(_: &Metadata) -> (i64, i64) {
    (0, 0)
}

/// Whether a file may have been written between two looks, by a program that then set its time back
/// as `cp -p` does: something changed, and it was not its owner, its mode or its links.
#[cfg(unix)]
pub fn was_backdated(before: &Metadata, after: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    let explanations = |found: &Metadata| (found.mode(), found.uid(), found.gid(), found.nlink());
    changed(before) != changed(after) && explanations(before) == explanations(after)
}

#[cfg(not(unix))]
pub fn was_backdated(_: &Metadata, _: &Metadata) -> bool {
    false
}

/// An extended attribute of at most 4 KiB.
#[cfg(any(target_os = "linux", target_os = "macos"))]
pub fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 4096];
    let len = rustix::fs::getxattr(path, name, &mut value).ok()?;
    Some(value[..len].into())
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn attribute(_: &Path, _: &str) -> Option<Vec<u8>> {
    None
}

/// Sets an extended attribute. Returns whether the file system could.
#[cfg(any(target_os = "linux", target_os = "macos"))]
pub fn set_attribute(path: &Path, name: &str, value: &[u8]) -> bool {
    rustix::fs::setxattr(path, name, value, rustix::fs::XattrFlags::empty()).is_ok()
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn set_attribute(_: &Path, _: &str, _: &[u8]) -> bool {
    false
}

/// Gives `file` the group and the owner in `from`, as far as this process may.
#[cfg(unix)]
pub fn copy_owner(file: &File, from: &Metadata) {
    use std::os::unix::fs::{MetadataExt, fchown};
    _ = fchown(file, None, Some(from.gid()));
    _ = fchown(file, Some(from.uid()), None);
}

#[cfg(not(unix))]
pub fn copy_owner(_: &File, _: &Metadata) {}

/// Gives `path` the owner, the group and the permissions in `from`, as far as this process may.
pub fn copy_access(path: &Path, from: &Metadata) {
    if let Ok(file) = File::open(path) {
        copy_owner(&file, from);
    }
    _ = std::fs::set_permissions(path, from.permissions());
}

/// Makes all that is in `folder` durable.
pub fn sync_tree(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if path.is_dir() {
            sync_tree(&path)
        } else {
            File::options().write(true).open(path)?.sync_all()
        }?;
    }
    sync_folder(folder);
    Ok(())
}

/// Whether a process of this user on this machine has the file open for writing. Only Linux tells.
pub fn is_open_for_writing(path: &Path) -> bool {
    let Ok(wanted) = path.canonicalize() else { return false };
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let mut descriptors =
        entries(Path::new("/proc")).flat_map(|process| entries(&process.path().join("fd")));
    descriptors.any(|descriptor| {
        // Each is a link, whose own permissions are the mode that it was opened in.
        descriptor.path().read_link().is_ok_and(|target| target == wanted)
            && descriptor.metadata().is_ok_and(|link| !link.permissions().readonly())
    })
}

/// Makes the names in `folder` durable, on a system that can sync a folder.
pub fn sync_folder(folder: &Path) {
    _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Puts the folder `new` at `place`, and what was there at `new`. Without an atomic exchange, a
/// kill between two renames leaves the old folder beside `new`, named `*.old`.
pub fn replace_folder(new: &Path, place: &Path) -> io::Result<()> {
    if !place.exists() {
        return std::fs::rename(new, place);
    }
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        if renameat_with(CWD, new, CWD, place, RenameFlags::EXCHANGE).is_ok() {
            return Ok(());
        }
    }
    let old = new.with_extension("old");
    std::fs::rename(place, &old)?;
    std::fs::rename(new, place).inspect_err(|_| _ = std::fs::rename(&old, place))?;
    std::fs::rename(old, new)
}

/// Bytes that can still be written in `folder`, if that is known.
#[cfg(unix)]
pub fn free_bytes(folder: &Path) -> Option<f64> {
    let stats = rustix::fs::statvfs(folder).ok().filter(|stats| stats.f_blocks > 0)?;
    Some(stats.f_bavail as f64 * stats.f_frsize as f64)
}

#[cfg(not(unix))]
pub fn free_bytes(_: &Path) -> Option<f64> {
    None
}

#[cfg(target_os = "linux")]
mod hints {
    use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
    use rustix::io::{Errno, ReadWriteFlags, preadv2};

    use super::*;

    /// Reads only if that needs no disk. Returns whether it read everything.
    pub fn read_if_cached(file: &File, into: &mut [u8], offset: u64) -> bool {
        let len = into.len();
        preadv2(file, &mut [io::IoSliceMut::new(into)], offset, ReadWriteFlags::NOWAIT) == Ok(len)
    }

    pub fn will_need(file: &File, bytes: Range<usize>) {
        advise(file, bytes, Advice::WillNeed);
    }

    /// Starts writing dirty pages, and frees those that are written.
    pub fn write_back(file: &File, bytes: Range<usize>) {
        advise(file, bytes, Advice::DontNeed);
    }

    /// Whether the file system locks a whole file for each write, as ext4, XFS and tmpfs do. Those of
    /// clusters take writes side by side.
    pub fn writes_in_turn(file: &File) -> bool {
        const MAGIC_NUMBERS: [i128; 3] = [0xef53, 0x5846_5342, 0x0102_1994];
        rustix::fs::fstatfs(file).is_ok_and(|found| MAGIC_NUMBERS.contains(&found.f_type.into()))
    }

    fn advise(file: &File, bytes: Range<usize>, advice: Advice) {
        if let Some(len) = std::num::NonZero::new(bytes.len() as u64) {
            _ = fadvise(file, bytes.start as u64, Some(len), advice);
        }
    }

    pub fn allocate(file: &File, offset: u64, len: u64) -> io::Result<()> {
        match fallocate(file, FallocateFlags::empty(), offset, len) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod hints {
    use super::*;

    pub fn read_if_cached(_: &File, _: &mut [u8], _: u64) -> bool {
        false
    }

    pub fn will_need(_: &File, _: Range<usize>) {}

    pub fn write_back(_: &File, _: Range<usize>) {}

    pub fn writes_in_turn(_: &File) -> bool {
        false
    }

    pub fn allocate(_: &File, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }
}

pub use hints::{allocate, read_if_cached, will_need, write_back, writes_in_turn};
