//! Numbers that change when a file, or anything in a folder, does. No data is read.

use std::hash::{Hash, Hasher};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3Default;

use crate::os;
use crate::trail::Trail;

/// A hash that is the same in every process.
pub fn fingerprint(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// From sizes and the times of writing, which a rename leaves alone. Zero if nothing is there.
pub fn content_stamp(path: &Path) -> u64 {
    stamp(path, false, &Trail::default())
}

/// Also from the times of any other change, which a program cannot set back.
pub fn strict_stamp(path: &Path) -> u64 {
    stamp(path, true, &Trail::default())
}

fn stamp(path: &Path, is_strict: bool, trail: &Trail) -> u64 {
    match path.metadata() {
        Ok(found) if found.is_dir() => {
            let Some(trail) = trail.enter(path) else { return 1 };
            let entries = path.read_dir().into_iter().flatten().flatten();
            // A sum, because entries come in any order.
            entries.fold(1, |sum: u64, entry| {
                let own = stamp(&entry.path(), is_strict, &trail);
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
