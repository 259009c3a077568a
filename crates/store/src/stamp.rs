//! Numbers that change when a file, or anything in a folder, does. No data is read.

use std::hash::{Hash, Hasher};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3Default;

use crate::os;

/// A hash that is the same in every process.
pub fn fingerprint(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// From sizes and the times of writing, which a rename leaves alone. Zero if nothing is there.
pub fn content_stamp(path: &Path) -> u64 {
    stamp(path, false, 0)
}

/// Also from the times of any other change, which a program cannot set back.
pub fn strict_stamp(path: &Path) -> u64 {
    stamp(path, true, 0)
}

fn stamp(path: &Path, is_strict: bool, depth: usize) -> u64 {
    /// A folder of chunks has a level for each axis; beyond that, links run in a circle.
    const MAX_DEPTH: usize = einstream_tensor::MAX_RANK + 2;
    match path.metadata() {
        Ok(found) if found.is_dir() && depth < MAX_DEPTH => {
            let entries = path.read_dir().into_iter().flatten().flatten();
            // A sum, because entries come in any order.
            entries.fold(1, |sum: u64, entry| {
                let own = stamp(&entry.path(), is_strict, depth + 1);
                sum.wrapping_add(fingerprint(&(entry.file_name(), own)))
            })
        }
        Ok(found) => fingerprint(&(
            found.len(),
            found.modified().ok(),
            is_strict.then(|| os::changed(&found)),
        )),
        Err(_) => 0,
    }
}
