//! The right to write an output, which one run has at a time, and the step that publishes its result.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use einstream_tensor::{Error, ErrorKind, Result};

use super::site::{LEASE, PART, SPOOL, SUMS};
use super::{Lease, PartNorms, Receipt, Site, open_hidden};
use crate::Sink;

/// The right to write an output. When it is dropped the hidden files go, unless the journal holds
/// something.
pub struct Claim {
    site: Site,
    journal: File,
    /// Dropped last.
    lease: Lease,
}

impl Claim {
    /// Takes the claim on `site`, unless another run has it. Messages call the output `path`.
    pub(crate) fn take_site(site: Site, path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| Error::io(ErrorKind::Output, "write", path, &cause);
        let busy = || {
            let message = format!(
                "{} is being written by another run; wait for it or choose another output",
                path.display()
            );
            Error::new(ErrorKind::Busy, message)
        };
        let lease = Lease::take(&site.hidden(LEASE)).map_err(failed)?.ok_or_else(busy)?;
        let journal = open_hidden(&site.journal()).map_err(failed)?;
        // Where locks work, they also keep out a run that has stalled for longer than its lease.
        if let Err(TryLockError::WouldBlock) = journal.try_lock() {
            return Err(busy());
        }
        if let Some(shared) = &site.shared_lease {
            Lease::clear_if_dead(shared);
        }
        Ok(Self { site, journal, lease })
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
        sink.commit(&|aside| {
            if let Some(norms) = norms {
                norms.attach(aside);
            }
            self.check()?;
            self.site.issue(aside, receipt, is_vital)
        })
    }

    /// An error if this run has stalled for so long that another took its claim over.
    pub fn check(&self) -> Result<()> {
        if self.lease.is_held() {
            return Ok(());
        }
        let message = format!(
            "another run took {} over while this one stalled; wait for that run",
            self.site.place.display()
        );
        Err(Error::new(ErrorKind::Busy, message))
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
    pub fn has_part(&self) -> bool {
        self.site.hidden(PART).symlink_metadata().is_ok()
    }

    /// Throws away what is built so far. The journal goes first: it must never outlive its data.
    pub fn clear(&self) {
        if !self.lease.is_held() {
            return;
        }
        if self.journal.metadata().is_ok_and(|journal| journal.len() > 0) {
            _ = self.journal.set_len(0);
        }
        for path in [PART, SPOOL, SUMS].map(|kind| self.site.hidden(kind)) {
            _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.journal.metadata().is_ok_and(|journal| journal.len() == 0) && self.lease.is_held() {
            self.clear();
            _ = fs::remove_file(self.site.journal());
        }
        // A forked child shares the lock, and must not keep the next run out.
        _ = self.journal.unlock();
    }
}
