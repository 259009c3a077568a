//! An object: the bytes of one file, read by ranges.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use einstream_tensor::{Error, Result};

use super::{Origin, Version};

/// An object that several arrays and threads may hold.
pub type SharedObject = Arc<dyn Object>;

/// Fills a buffer with the bytes at an offset. They must lie within one of the call's [`Ranges`].
pub type Fetch<'a> = &'a mut dyn FnMut(u64, &mut [u8]) -> Result<()>;

/// Hears of ranges of bytes, one at a time.
type RangeVisitor<'a> = &'a mut dyn FnMut(Range<u64>);

/// The ranges of bytes that one call reads.
///
/// A box may have millions, so they are not stored. They are worked out when the object asks for them,
/// and a file that is in the page cache never asks.
#[derive(Clone, Copy)]
pub struct Ranges<'a> {
    /// Names each range to its argument, roughly in the order that they are fetched.
    pub list: &'a dyn Fn(RangeVisitor<'_>),
    /// Whether they are pieces with gaps between them, such as the rows of a narrow box. A disk's own
    /// reading ahead does not foresee those.
    pub are_scattered: bool,
}

/// One version of a file, open to be read from several threads at once.
#[allow(clippy::len_without_is_empty, reason = "nothing asks")]
pub trait Object: Send + Sync {
    /// What messages call it.
    fn path(&self) -> &Path;

    /// Its length in bytes, when it was opened.
    fn len(&self) -> u64;

    /// The version that was opened.
    fn version(&self) -> Version;

    /// What tells later whether that is still its version. A run's own files have none.
    fn origin(&self) -> Option<Origin>;

    /// Reads many ranges in one call.
    ///
    /// The object may start on all of `ranges` at once. It then calls `consume`, once, which fetches
    /// them one after another into buffers of its own. So a reader can pass a thousand compressed
    /// chunks through the room for one, and still wait only once for storage that is far away.
    ///
    /// ```
    /// use einstream_store::bytes::{Folder, MemoryFolder, Ranges};
    ///
    /// let folder = MemoryFolder::default();
    /// folder.put("letters".as_ref(), b"abcdefgh").unwrap();
    /// let object = folder.open("letters".as_ref()).unwrap();
    ///
    /// let ranges = Ranges { list: &|name| [0..2, 6..8].into_iter().for_each(name), are_scattered: true };
    /// let mut ends = [0; 4];
    /// let read = object.read_ranges(ranges, &mut |fetch| {
    ///     fetch(0, &mut ends[..2])?;
    ///     fetch(6, &mut ends[2..])
    /// });
    /// read.unwrap();
    /// assert_eq!(&ends, b"abgh");
    /// ```
    fn read_ranges(
        &self,
        ranges: Ranges<'_>,
        consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
    ) -> Result<()>;

    /// Hears that a little metadata at each of `offsets` is about to be read, one after another.
    fn look_ahead(&self, _offsets: &[u64]) {}

    /// Whether another program holds a writer's lock on it.
    fn is_locked(&self) -> bool {
        false
    }

    /// Reads one range: the bytes at `offset` that fill `into`.
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let end = offset.saturating_add(into.len() as u64);
        let ranges = Ranges { list: &|name| name(offset..end), are_scattered: false };
        self.read_ranges(ranges, &mut |fetch| fetch(offset, into))
    }

    /// Reads a piece of metadata. A length that a damaged file claims is checked before it is allocated.
    fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.require(offset.saturating_add(len))?;
        let mut bytes = vec![0; len as usize];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Whether the bytes at `offset` are `magic`.
    fn has_magic(&self, offset: u64, magic: &[u8]) -> bool {
        self.read_vec(offset, magic.len() as u64).is_ok_and(|found| found == magic)
    }

    /// An error unless the object reaches to byte `end`.
    fn require(&self, end: u64) -> Result<()> {
        let len = self.len();
        if end <= len {
            return Ok(());
        }
        let path = self.path().display();
        Err(Error::input(format!(
            "{path} is truncated: it has {len} bytes, but its data runs to byte {end}"
        )))
    }
}
