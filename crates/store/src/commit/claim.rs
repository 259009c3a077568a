//! The right to write an output, which one run has at a time, and the step that publishes its result.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;

use einstream_tensor::{Error, ErrorKind, Result};

use super::holder::taken_over_error;
use super::site::{LEASE, PART, SPOOL, SUMS};
use super::{BucketLease, BucketSite, Lease, PartNorms, Receipt, Site, open_hidden};
use crate::bytes::Caller;
use crate::{Built, Sink};

/// The right to write an output. When it is dropped the hidden files go, unless the journal holds
/// something.
pub struct Claim {
    site: Site,
    journal: File,
    /// Dropped last.
    lock: Lock,
}

enum Lock {
    Local(Lease),
    InBucket(BucketLease, BucketSite),
}

fn busy_error(path: &Path) -> Error {
    let path = path.display();
    Error::new(
        ErrorKind::Busy,
        format!("{path} is being written by another run; wait for it or choose another output"),
    )
}

impl Claim {
    /// Takes the claim on `site`, unless another run has it. Messages call the output `path`.
    pub(crate) fn take_site(mut site: Site, path: &Path) -> Result<Self> {
        if let Some(mut in_bucket) = site.in_bucket.take() {
            let lease = BucketLease::take(&in_bucket.bucket, &site.hidden(LEASE), path)?;
            let lease = lease.ok_or_else(|| busy_error(path))?;
            let journal = lease.open_journal(&site.journal())?;
            in_bucket.tenure = Some(Arc::clone(lease.tenure()));
            site.in_bucket = Some(in_bucket.clone());
            return Ok(Self { site, journal, lock: Lock::InBucket(lease, in_bucket) });
        }
        let failed = |cause: io::Error| Error::io(ErrorKind::Output, "write", path, &cause);
        let lease =
            Lease::take(&site.hidden(LEASE)).map_err(failed)?.ok_or_else(|| busy_error(path))?;
        let journal = open_hidden(&site.journal()).map_err(failed)?;
        // Where locks work, they also keep out a run that has stalled for longer than its lease.
        if let Err(TryLockError::WouldBlock) = journal.try_lock() {
            return Err(busy_error(path));
        }
        if let Some(shared) = &site.shared_lease {
            Lease::clear_if_dead(shared);
        }
        Ok(Self { site, journal, lock: Lock::Local(lease) })
    }

    /// Makes the array in `sink` durable and puts it in place, unless another run has taken the claim
    /// over.
    pub fn publish(&self, sink: Box<dyn Sink>) -> Result<()> {
        sink.commit(&|_| self.check())
    }

    /// The same, and the result carries `receipt` and any `norms`. A receipt is vital if it is worth a hidden
    /// file, on a file system with no extended attributes.
    pub fn publish_with_receipt(
        &self,
        sink: Box<dyn Sink>,
        receipt: Receipt,
        is_vital: bool,
        norms: Option<&PartNorms>,
    ) -> Result<()> {
        sink.commit(&|built| {
            if let (Some(norms), Built::At(aside)) = (norms, built) {
                norms.attach(aside);
            }
            self.check()?;
            self.site.issue(built, receipt, is_vital)
        })
    }

    /// An error if this run has stalled for so long that another took its claim over.
    pub fn check(&self) -> Result<()> {
        match &self.lock {
            Lock::Local(lease) if lease.is_held() => Ok(()),
            Lock::Local(_) => Err(taken_over_error(&self.site.place)),
            Lock::InBucket(lease, _) => lease.tenure().count(),
        }
    }

    /// Where the files are.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// The journal.
    pub fn journal(&self) -> &File {
        &self.journal
    }

    /// Whether an earlier run left a result that is partly built.
    pub fn has_part(&self) -> Result<bool> {
        match &self.lock {
            Lock::Local(_) => Ok(self.site.hidden(PART).symlink_metadata().is_ok()),
            Lock::InBucket(_, site) => site.has_part(),
        }
    }

    /// Throws away what is built so far. The journal goes first: it must never outlive its data. In a bucket that
    /// takes requests, which are left until the claim is dropped.
    pub fn clear(&self) {
        if matches!(&self.lock, Lock::Local(lease) if !lease.is_held()) {
            return;
        }
        if self.journal.metadata().is_ok_and(|journal| journal.len() > 0) {
            _ = self.journal.set_len(0);
        }
        if let Lock::Local(_) = self.lock {
            for path in [PART, SPOOL, SUMS].map(|kind| self.site.hidden(kind)) {
                _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
        }
    }

    /// The same for a run that is about to build anew, and so must know that nothing is left.
    pub(crate) fn clear_now(&self) -> Result<()> {
        self.clear();
        if let Lock::InBucket(lease, site) = &self.lock {
            lease.tenure().copy_journal(true)?;
            site.tidy()?;
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let has_no_work = self.journal.metadata().is_ok_and(|journal| journal.len() == 0);
        match &mut self.lock {
            Lock::Local(lease) => {
                if has_no_work && lease.is_held() {
                    self.clear();
                    _ = fs::remove_file(self.site.journal());
                }
                // A forked child shares the lock, and must not keep the next run out.
                _ = self.journal.unlock();
            }
            Lock::InBucket(lease, site) => {
                lease.stop_counting();
                let leave = || {
                    lease.tenure().copy_journal(true)?;
                    if has_no_work { site.tidy() } else { Ok(()) }
                };
                // The user may be waiting after Ctrl-C, for a server that does not answer.
                if Caller::current().in_haste().enter(leave).is_err() {
                    lease.abandon();
                }
            }
        }
    }
}
