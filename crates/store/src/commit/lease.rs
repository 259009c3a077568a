//! A lock that needs only an atomic create, which every shared file system has. `flock` will not do:
//! Lustre is often mounted so that it fails, or so that it locks only within one machine.
//!
//! The holder's file says who it is, and gets a new count every second. A holder is dead if it was a
//! process of this machine that is gone, or if its count stands still for half a minute. No clocks are
//! compared, since those of two machines differ.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::holder::{BEAT, Holder, LEASE};
use crate::bytes::fingerprint;
use crate::bytes::local::os;

/// The same for a file with nothing in it yet, which its creator fills at once.
const EMPTY_LEASE: Duration = Duration::from_secs(3);

/// The longest wait for a lock that is held only for a moment: long enough to outlast a few holders
/// that die one after another.
const PATIENCE: Duration = LEASE.saturating_mul(4);

/// The time between two looks at a holder.
const GLANCE: Duration = Duration::from_millis(20);

/// The lock, held until it is dropped.
pub struct Lease {
    path: PathBuf,
    holder: Holder,
    /// The thread that counts, which ends when its sender is dropped.
    heart: Option<(Sender<()>, JoinHandle<()>)>,
}

/// What is in the file at `path`; `None` if there is no file. It is opened anew each time, which makes
/// NFS ask its server.
fn look(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let read = || {
        let found = path.symlink_metadata()?;
        let bytes = if found.is_file() { fs::read(path)? } else { Vec::new() };
        // Every holder's file is empty at first, and one must not be taken for another.
        let description = || format!("{:?} {:?}", os::identity(&found), found.modified().ok());
        Ok::<_, io::Error>(if bytes.is_empty() { description().into() } else { bytes })
    };
    match read() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}

/// What has become of a holder.
enum Fate {
    Alive,
    Dead,
    /// It has let go.
    Gone,
}

/// Watches the holder whose file holds `seen`, until its fate is known.
fn watch(path: &Path, seen: &[u8]) -> io::Result<Fate> {
    let holder = Holder::read(seen);
    if let Some(is_alive) = holder.as_ref().and_then(Holder::is_running) {
        return Ok(if is_alive { Fate::Alive } else { Fate::Dead });
    }
    let deadline = Instant::now() + if holder.is_some() { LEASE } else { EMPTY_LEASE };
    while Instant::now() < deadline {
        std::thread::sleep(GLANCE);
        match look(path)? {
            Some(now) if now == seen => {}
            Some(_) => return Ok(Fate::Alive),
            None => return Ok(Fate::Gone),
        }
    }
    Ok(Fate::Dead)
}

/// The lock that it takes to remove a dead holder's file at `path`. Several may find the holder dead,
/// and the second must not remove what the first puts in its place.
fn ending_lock(path: &Path) -> PathBuf {
    path.with_file_name(format!(".einstream-ending-{:016x}", fingerprint(&path.file_name())))
}

impl Lease {
    /// Takes the lock at `path`, unless a holder that lives has it.
    pub fn take(path: &Path) -> io::Result<Option<Self>> {
        let ending = ending_lock(path);
        loop {
            match File::create_new(path) {
                Ok(file) => {
                    let lease = Self::hold(path, file)?;
                    Self::clear_if_dead(&ending);
                    return Ok(Some(lease));
                }
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(cause),
            }
            let Some(seen) = look(path)? else { continue };
            match watch(path, &seen)? {
                Fate::Alive => return Ok(None),
                Fate::Gone => continue,
                Fate::Dead => {}
            }
            let Some(_turn) = Self::take(&ending)? else { return Ok(None) };
            if look(path)?.is_some_and(|now| now == seen) {
                fs::remove_file(path)?;
            }
        }
    }

    /// Removes the lock at `path` if its holder was killed, by taking it and letting go. A run that was
    /// killed just after it removed such a lock has left only the ending lock, which goes the same way.
    pub fn clear_if_dead(path: &Path) {
        if path.exists() || ending_lock(path).exists() {
            _ = Self::take(path);
        }
    }

    /// Takes the lock at `path`, which others hold only for a moment.
    pub fn wait_for(path: &Path) -> io::Result<Self> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(lease) = Self::take(path)? {
                return Ok(lease);
            }
            std::thread::sleep(GLANCE);
        }
        Err(io::Error::other(format!("another run has held {} for minutes", path.display())))
    }

    fn hold(path: &Path, file: File) -> io::Result<Self> {
        let mut holder = Holder::new();
        let as_it_began = holder.clone();
        let write = |file: &File, holder: &Holder| os::write_all_at(file, &holder.to_bytes(), 0);
        let start = || {
            write(&file, &holder)?;
            let (sender, stopped) = mpsc::channel();
            let beat = move || {
                while stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                    holder.count += 1;
                    // Other machines see a write only once it is sent.
                    _ = write(&file, &holder).and_then(|()| file.sync_data());
                }
            };
            let thread = std::thread::Builder::new().name("einstream-lease".into()).spawn(beat)?;
            Ok(Self { path: path.into(), holder: as_it_began, heart: Some((sender, thread)) })
        };
        start().inspect_err(|_| _ = fs::remove_file(path))
    }

    /// Whether it is still this one's. Another run takes it over from one that stalls.
    pub fn is_held(&self) -> bool {
        look(&self.path).is_ok_and(|seen| seen.is_some_and(|seen| self.holder.has_written(&seen)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.heart.take() {
            drop(sender);
            _ = thread.join();
        }
        if self.is_held() {
            _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    /// The file of a holder on this machine that has died.
    #[cfg(target_os = "linux")]
    fn abandon(path: &Path) {
        fs::write(path, Holder::dead().to_bytes()).unwrap();
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn of_many_that_find_a_dead_holder_one_at_a_time_follows() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("lease");
        let holders = &AtomicUsize::new(0);
        for _ in 0..20 {
            abandon(path);
            std::thread::scope(|scope| {
                for _ in 0..8 {
                    scope.spawn(|| {
                        let lease = Lease::wait_for(path).unwrap();
                        assert_eq!(holders.fetch_add(1, SeqCst), 0);
                        std::thread::yield_now();
                        assert!(lease.is_held());
                        holders.fetch_sub(1, SeqCst);
                    });
                }
            });
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn one_that_died_while_it_ended_another_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lease");
        abandon(&ending_lock(&path));
        drop(Lease::take(&path).unwrap().unwrap());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);

        abandon(&ending_lock(&path));
        Lease::clear_if_dead(&path);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn a_holder_elsewhere_lives_while_it_counts() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lease");
        let _lease = Lease::take(&path).unwrap().unwrap();
        let holder = Holder::read(&fs::read(&path).unwrap()).unwrap();
        fs::write(&path, holder.elsewhere().to_bytes()).unwrap();
        assert!(Lease::take(&path).unwrap().is_none());
    }

    #[test]
    fn a_holder_that_was_replaced_leaves_the_new_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lease");
        let stalled = Lease::take(&path).unwrap().unwrap();
        fs::remove_file(&path).unwrap();
        let successor = Lease::take(&path).unwrap().unwrap();
        assert!(!stalled.is_held());
        drop(stalled);
        assert!(successor.is_held());
    }
}
