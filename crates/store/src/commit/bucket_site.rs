//! What a [`Site`](super::Site) has besides if it is in a bucket.
//!
//! Nothing can be renamed there. So a format builds its result out of sight in a way of its own, perhaps in the
//! output's very folder, and tells through an [`Upkeep`] what it has left.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use einstream_tensor::Result;

use super::bucket_lease::Tenure;
use crate::bytes::SharedBucket;

/// What only the format knows of the output at a path.
#[derive(Clone, Copy)]
pub struct Upkeep {
    /// A number that changes with its content, and that its writer can tell before it appears. Zero if there is none.
    pub stamp: fn(&SharedBucket, &Path) -> Result<u64>,
    /// Whether a run has left anything there that is not part of it.
    pub has_leavings: fn(&SharedBucket, &Path) -> Result<bool>,
    /// Removes that.
    pub remove_leavings: fn(&SharedBucket, &Path) -> Result<()>,
}

impl Upkeep {
    /// For an output that is one object.
    pub const OF_OBJECT: Self = Self {
        stamp: |bucket, path| Ok(bucket.mark(path)?.unwrap_or(0)),
        has_leavings: |_, _| Ok(false),
        remove_leavings: |_, _| Ok(()),
    };
}

#[derive(Clone)]
pub struct BucketSite {
    pub bucket: SharedBucket,
    pub(super) upkeep: Upkeep,
    /// The output.
    pub(super) place: PathBuf,
    /// The hidden folder for what is built aside.
    pub part: PathBuf,
    /// The lock, if this is the site of a claim.
    pub(super) tenure: Option<Arc<Tenure>>,
    /// Whether nothing unfinished is there, as is known after [`Self::tidy`].
    pub(super) is_tidy: Arc<AtomicBool>,
}

impl BucketSite {
    /// Call this before each write. It is an error if another run has taken the claim over.
    pub fn before_writing(&self) -> Result<()> {
        self.is_tidy.store(false, Relaxed);
        self.tenure.as_deref().map_or(Ok(()), Tenure::check)
    }

    pub(super) fn stamp(&self) -> Result<u64> {
        (self.upkeep.stamp)(&self.bucket, &self.place)
    }

    /// Whether a result is partly built.
    pub(super) fn has_part(&self) -> Result<bool> {
        let mut has_object = false;
        let is_complete = self.bucket.inventory(&self.part, 1, &mut |_| {
            has_object = true;
            Ok(())
        })?;
        Ok(has_object || !is_complete || (self.upkeep.has_leavings)(&self.bucket, &self.place)?)
    }

    /// Removes all that runs have left and that is not part of the output.
    pub fn tidy(&self) -> Result<()> {
        if self.is_tidy.load(Relaxed) {
            return Ok(());
        }
        self.before_writing()?;
        if (self.upkeep.has_leavings)(&self.bucket, &self.place)? {
            (self.upkeep.remove_leavings)(&self.bucket, &self.place)?;
        }
        self.bucket.remove_below(&self.part, &|_| true)?;
        self.is_tidy.store(true, Relaxed);
        Ok(())
    }
}
