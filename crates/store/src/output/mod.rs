//! Writing arrays in any format. This is where a row of the format table meets `commit`.
//!
//! One array goes through four calls:
//!
//! 1. [`Destination::new`] checks all that can be known without writing, and says how the array would be
//!    stored. A plan needs no more.
//! 2. [`Claim::take`] keeps other runs out.
//! 3. [`Destination::begin`] gives the sink, to which the boxes are written.
//! 4. [`Claim::publish`] puts the array in place.
//!
//! An [`Archive`] is a new file of many arrays. [`Shards`] holds the parts that several processes write
//! of one result.

mod archive;
mod destination;
mod shards;
mod upload;

use einstream_tensor::Result;

pub use archive::Archive;
pub use destination::Destination;
pub use shards::Shards;

use crate::commit::Upkeep;
use crate::formats::{Format, InBucket};
use crate::{Claim, Location, Site, followed};

impl Site {
    /// The site of the output at `location`.
    pub fn of(location: &Location) -> Result<Self> {
        let folder = location.folder()?;
        let format = Format::for_output(&folder, &location.path)?;
        let root = followed(&location.path);
        let site = match format.writer().ok().and_then(|writer| writer.site_of_array) {
            Some(site_of_array) => site_of_array(&*folder, &Location::new(root, location.name()))?,
            None => Self::beside(&root),
        };
        let Some(bucket) = folder.bucket() else { return Ok(site) };
        Ok(match format.in_bucket(&location.path)? {
            InBucket::Objects(upkeep) => site.within(bucket, upkeep),
            InBucket::OneObject(_) => site.within(bucket, Upkeep::OF_OBJECT),
        })
    }
}

impl Claim {
    /// Takes the claim on the output at `location`, unless another run has it.
    pub fn take(location: &Location) -> Result<Self> {
        Self::take_site(Site::of(location)?, &location.path)
    }
}
