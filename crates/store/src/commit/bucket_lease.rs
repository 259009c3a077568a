//! The lock on an output in a bucket, and the journal that goes with it.
//!
//! The lock is an object that says who holds it, as a [`Lease`](super::Lease)'s file does. It is only ever
//! written by conditional puts: made if there is none, counted up if it is still this holder's, and taken over
//! if it is still the dead holder's.
//!
//! An object cannot be appended to. So the journal is a nameless local file, which is copied to the bucket
//! whenever the lock is counted up.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use einstream_tensor::{Error, ErrorKind, Result};

use super::holder::{BEAT, Holder, LEASE, taken_over_error};
use crate::bytes::local::os;
use crate::bytes::{Caller, SharedBucket, Tag, fingerprint};

/// The time between two looks at a holder.
const GLANCE: Duration = Duration::from_millis(200);

/// For this long after a count, nobody can have taken the lock over.
const SAFE_TIME: Duration = Duration::from_secs(LEASE.as_secs() / 2);

/// The longest wait for a lock that is held only for a moment.
const PATIENCE: Duration = LEASE.saturating_mul(4);

/// A long journal is copied less often, so as not to take more than this of the bandwidth.
const JOURNAL_BYTES_PER_SECOND: f64 = 1e5;

/// The lock, held until it is dropped.
pub struct BucketLease {
    tenure: Arc<Tenure>,
    heart: Option<Heart>,
}

/// The thread that counts.
struct Heart {
    /// Dropping this ends it after its present request, and setting `is_stopped` ends it at once.
    goes_on: Sender<()>,
    is_stopped: Arc<AtomicBool>,
    /// Disconnects when it has ended.
    ended: Receiver<()>,
}

/// What the holder's threads share.
pub struct Tenure {
    bucket: SharedBucket,
    path: PathBuf,
    /// What messages call the output.
    output: PathBuf,
    /// What was last put. It stays locked during a put.
    written: Mutex<(Holder, Tag)>,
    /// When the last count that succeeded was sent; `None` once the lock is lost.
    counted: Mutex<Option<Instant>>,
    journal: Mutex<Option<JournalCopy>>,
}

/// A local journal and its copy.
struct JournalCopy {
    file: File,
    path: PathBuf,
    /// A hash of what the copy holds.
    hash: u64,
    copied: Instant,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tenure {
    /// An error unless the lock is still held. Whoever writes asks first, since a run that has stalled must not
    /// go on in another's result. That takes a request only if the count is overdue.
    pub fn check(&self) -> Result<()> {
        let is_safe = locked(&self.counted).is_some_and(|counted| counted.elapsed() < SAFE_TIME);
        if is_safe { Ok(()) } else { self.count() }
    }

    /// Counts the lock up; an error if another run has it.
    pub fn count(&self) -> Result<()> {
        let mut written = locked(&self.written);
        let (holder, tag) = &mut *written;
        while locked(&self.counted).is_some() {
            let start = Instant::now();
            holder.count += 1;
            if let Some(new_tag) = self.bucket.put_if(&self.path, &holder.to_bytes(), Some(tag))? {
                *tag = new_tag;
                *locked(&self.counted) = Some(start);
                return Ok(());
            }
            // What is in the way may be an earlier count, which seemed to fail.
            match self.bucket.get(&self.path)? {
                Some((seen, found)) if holder.has_written(&seen) && found != *tag => *tag = found,
                _ => *locked(&self.counted) = None,
            }
        }
        Err(taken_over_error(&self.output))
    }

    /// Brings the journal's copy up to date: now if it `is_urgent`, and else if that is due.
    pub fn copy_journal(&self, is_urgent: bool) -> Result<()> {
        let mut journal = locked(&self.journal);
        let Some(journal) = journal.as_mut() else { return Ok(()) };
        let failed = |cause| Error::io(ErrorKind::Io, "read", &journal.path, &cause);
        let len = journal.file.metadata().map_err(failed)?.len();
        if !is_urgent
            && journal.copied.elapsed().as_secs_f64() * JOURNAL_BYTES_PER_SECOND < len as f64
        {
            return Ok(());
        }
        let mut bytes = vec![0; len as usize];
        os::read_exact_at(&journal.file, &mut bytes, 0).map_err(failed)?;
        let hash = fingerprint(&bytes);
        if hash == journal.hash {
            return Ok(());
        }
        self.check()?;
        // A put that seems to fail may have happened.
        journal.hash = 0;
        if bytes.is_empty() {
            self.bucket.remove_many(std::slice::from_ref(&journal.path))?;
        } else {
            self.bucket.replace(&journal.path, &bytes)?;
        }
        journal.hash = hash;
        journal.copied = Instant::now();
        Ok(())
    }
}

/// Whether the holder whose object at `path` has `tag` and holds `seen` is still counting.
fn is_alive(bucket: &SharedBucket, path: &Path, seen: &[u8], tag: &Tag) -> Result<bool> {
    // A process that lives may yet have failed to remove its lock, so only its death settles anything.
    if Holder::read(seen).is_some_and(|holder| holder.is_running() == Some(false)) {
        return Ok(false);
    }
    let deadline = Instant::now() + LEASE;
    while Instant::now() < deadline {
        pause()?;
        match bucket.get(path)? {
            Some((_, now)) if now == *tag => {}
            now => return Ok(now.is_some()),
        }
    }
    Ok(false)
}

fn pause() -> Result<()> {
    std::thread::sleep(GLANCE);
    if Caller::current().is_stopped() { Err(Error::stopped()) } else { Ok(()) }
}

impl BucketLease {
    /// Takes the lock at `path` on `output`, unless a holder that lives has it.
    pub fn take(bucket: &SharedBucket, path: &Path, output: &Path) -> Result<Option<Self>> {
        let holder = Holder::new();
        let mut dead_holders_tag = None;
        loop {
            let start = Instant::now();
            if let Some(tag) =
                bucket.put_if(path, &holder.to_bytes(), dead_holders_tag.take().as_ref())?
            {
                let tenure = Tenure {
                    bucket: Arc::clone(bucket),
                    path: path.into(),
                    output: output.into(),
                    written: Mutex::new((holder, tag)),
                    counted: Mutex::new(Some(start)),
                    journal: Mutex::new(None),
                };
                return Self::hold(tenure).map(Some);
            }
            match bucket.get(path)? {
                Some((seen, tag)) if is_alive(bucket, path, &seen, &tag)? => return Ok(None),
                Some((_, tag)) => dead_holders_tag = Some(tag),
                None => pause()?,
            }
        }
    }

    /// Takes the lock at `path`, which others hold only for a moment.
    pub fn wait_for(bucket: &SharedBucket, path: &Path, output: &Path) -> Result<Self> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(lease) = Self::take(bucket, path, output)? {
                return Ok(lease);
            }
        }
        Err(Error::new(
            ErrorKind::Io,
            format!("another run has held {} for minutes", path.display()),
        ))
    }

    fn hold(tenure: Tenure) -> Result<Self> {
        let mut lease = Self { tenure: Arc::new(tenure), heart: None };
        let tenure = Arc::clone(&lease.tenure);
        let (goes_on, ending) = mpsc::channel();
        let (is_running, ended) = mpsc::channel();
        let is_stopped = Arc::new(AtomicBool::new(false));
        let caller = Caller::current().stopped_by(Arc::clone(&is_stopped));
        let beat = move || {
            let _is_running: Sender<()> = is_running;
            while ending.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                // If these go on failing, the next write finds the count overdue, and reports why.
                _ = caller.enter(|| tenure.count().and_then(|()| tenure.copy_journal(false)));
            }
        };
        let thread = std::thread::Builder::new().name("einstream-lease".into()).spawn(beat);
        thread.map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}"))
        })?;
        lease.heart = Some(Heart { goes_on, is_stopped, ended });
        Ok(lease)
    }

    pub fn tenure(&self) -> &Arc<Tenure> {
        &self.tenure
    }

    /// A local file with the journal at `path`, which from now on is kept as its copy.
    pub fn open_journal(&self, path: &Path) -> Result<File> {
        let (bytes, _) = self.tenure.bucket.get(path)?.unwrap_or_default();
        let folder = std::env::temp_dir();
        let failed = |cause| Error::io(ErrorKind::Output, "make a file in", &folder, &cause);
        let file = tempfile::tempfile_in(&folder).map_err(failed)?;
        os::write_all_at(&file, &bytes, 0).map_err(failed)?;
        *locked(&self.tenure.journal) = Some(JournalCopy {
            file: file.try_clone().map_err(failed)?,
            path: path.into(),
            hash: fingerprint(&bytes),
            copied: Instant::now(),
        });
        Ok(file)
    }

    /// Ends the counting, so that no count arrives after the lock is removed.
    pub fn stop_counting(&mut self) {
        let Some(Heart { goes_on, is_stopped, ended }) = self.heart.take() else { return };
        drop(goes_on);
        if ended.recv_timeout(BEAT / 2) == Err(RecvTimeoutError::Timeout) {
            is_stopped.store(true, Relaxed);
            _ = ended.recv();
        }
    }

    /// Leaves the lock to run out, where the server does not answer.
    pub fn abandon(&self) {
        *locked(&self.tenure.counted) = None;
    }
}

impl Drop for BucketLease {
    fn drop(&mut self) {
        self.stop_counting();
        let Tenure { bucket, path, .. } = &*self.tenure;
        let remove =
            || self.tenure.check().and_then(|()| bucket.remove_many(std::slice::from_ref(path)));
        _ = Caller::current().in_haste().enter(remove);
        self.abandon();
    }
}
