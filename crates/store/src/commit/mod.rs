//! How a result comes to be in its place whole, or not at all. Nothing here knows a format.
//!
//! 1. **Claim.** A run takes the [`Claim`] on the output's [`Site`], which keeps other runs out. It
//!    rests on a [`Lease`].
//! 2. **Stage.** The format builds the result out of sight, in a [`StagedFile`] or a [`StagedFolder`].
//!    A run that is killed leaves that behind, and the next one resumes it or clears it away.
//! 3. **Publish.** [`Claim::publish`] has the result synced, checks that the claim still holds, attaches
//!    any [`Receipt`] and [`PartNorms`], and has the result renamed into place.
//!
//! For the output `c.npy`, the hidden files are `.c.npy.einstream-lease`, `.c.npy.einstream-part` and
//! so on.
//!
//! A file system has exclusive creation and renaming. A bucket has conditional puts in their place, so there the
//! claim rests on a [`BucketLease`], and the format stages and publishes in a way of its own; see [`BucketSite`].

mod bucket_lease;
mod bucket_site;
mod claim;
mod holder;
mod lease;
mod norms;
mod receipt;
mod site;
mod staged_file;
mod staged_folder;

use std::path::Path;
use std::time::SystemTime;

use einstream_tensor::{Error, ErrorKind};

use crate::bytes::fingerprint;
pub use bucket_lease::BucketLease;
pub use bucket_site::{BucketSite, Upkeep};
pub use claim::Claim;
pub use lease::Lease;
pub use norms::PartNorms;
pub use receipt::{Dependence, Receipt, Receipts};
pub use site::{Site, open_hidden};
pub use staged_file::{StagedFile, is_occupied};
pub use staged_folder::{Replaceable, StagedFolder};

/// The error for an output at `path` that is no longer as the run found it.
pub(crate) fn changed_by_another(path: &Path) -> Error {
    let path = path.display();
    let message = format!(
        "another program changed {path} during the run, so it was left as it is; run again"
    );
    Error::new(ErrorKind::Output, message)
}

/// A number that no other run draws. The thread's generator alone would not do: a forked child shares its state.
pub(crate) fn unique_token() -> u64 {
    fingerprint(&(fastrand::u64(..), std::process::id(), SystemTime::now()))
}
