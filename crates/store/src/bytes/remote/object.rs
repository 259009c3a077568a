//! An object on a server. Every response is checked to be of the version that was opened.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use einstream_tensor::Result;
use http::StatusCode;
use object_store::GetRange;
use object_store::path::Path as Key;

use super::client::Client;
use super::failure::{Answer, Failure};
use super::inquiry::Inquiry;
use super::ranges::{ReadAhead, add_range};
use super::requests::{Fetched, stamp_of};
use super::tasks::Pending;
use crate::bytes::{
    Caller, Fetch, Object, Origin, Portion, Ranges, RemoteWitness, Version, changed_error,
};

/// While metadata is read, a request fetches at least this much. That holds most headers whole.
pub const BLOCK_BYTES: u64 = 64 << 10;

/// A block that follows the last is twice as long, up to this.
const MAX_BLOCK_BYTES: u64 = 1 << 20;

/// The blocks that an object keeps meanwhile take at most this much.
const MAX_HELD_BYTES: usize = 3 << 20;

/// What is fetched at a place that a reader [looks ahead](Object::look_ahead) to: a node of a tree.
const NODE_BYTES: u64 = 8 << 10;

/// A server that has no ranges sends a file from its start for each. That is borne up to this length.
const MAX_BYTES_WITHOUT_RANGES: u64 = 16 << 20;

/// An object that is being opened, with the request for its first bytes in flight.
pub struct Opening {
    key: Key,
    pending: Pending<Fetched>,
    /// The most bytes that are fetched.
    len: u64,
}

impl Opening {
    /// The most bytes that opening with `portion` fetches, if a request should have at most `max_len`.
    pub fn len_of(portion: &Portion, max_len: u64) -> u64 {
        match portion {
            Portion::Whole(len) => max_len.min(*len),
            Portion::Range(range) => max_len.min(range.end - range.start),
            Portion::Last(len) => max_len.min(*len),
        }
    }

    pub fn start(client: &Arc<Client>, key: Key, portion: &Portion, max_len: u64) -> Self {
        let len = Self::len_of(portion, max_len);
        let range = match portion {
            Portion::Whole(whole_len) if *whole_len == len => None,
            Portion::Whole(_) => Some(GetRange::Bounded(0..len)),
            Portion::Range(range) => Some(GetRange::Bounded(range.start..range.start + len)),
            Portion::Last(_) if client.has_suffix_ranges() => Some(GetRange::Suffix(len)),
            Portion::Last(_) => Some(GetRange::Bounded(0..1)),
        };
        Self { pending: client.get(key.clone(), range, 0..len), key, len }
    }

    /// The object, which messages call `path`.
    pub fn wait(
        self,
        client: &Arc<Client>,
        path: &Path,
        inquiry: Weak<Inquiry>,
    ) -> Answer<RemoteObject> {
        let answer = self.pending.wait();
        let lacks_ranges = matches!(answer, Err(Failure::NoRanges));
        let fetched = match answer {
            // An empty object has no range.
            Err(failure)
                if lacks_ranges || failure.has_status(StatusCode::RANGE_NOT_SATISFIABLE) =>
            {
                client.get(self.key.clone(), None, 0..self.len).wait()?
            }
            answer => answer?,
        };
        Ok(RemoteObject {
            client: Arc::clone(client),
            path: path.into(),
            key: self.key,
            len: fetched.meta.size,
            stamp: stamp_of(&fetched.meta),
            lacks_ranges,
            mark: fetched.mark,
            is_web_page: fetched.is_web_page && fetched.bytes.trim_ascii_start().starts_with(b"<"),
            blocks: Mutex::new(VecDeque::from([Arc::new(fetched)])),
            inquiry,
            is_settled: AtomicBool::new(false),
        })
    }
}

pub struct RemoteObject {
    client: Arc<Client>,
    path: PathBuf,
    key: Key,
    len: u64,
    stamp: u64,
    /// Whether its server sends only whole files, as Python's `http.server` does.
    lacks_ranges: bool,
    pub mark: Option<u64>,
    pub is_web_page: bool,
    /// The bytes that came with opening it, and those that were read ahead in its metadata. The newest is last.
    blocks: Mutex<VecDeque<Arc<Fetched>>>,
    /// The inquiry that it was opened in, if any.
    inquiry: Weak<Inquiry>,
    /// Whether that has ended.
    is_settled: AtomicBool,
}

impl RemoteObject {
    fn blocks(&self) -> MutexGuard<'_, VecDeque<Arc<Fetched>>> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees its blocks at the end of its inquiry, unless it is all in one small one.
    pub fn settle(&self) {
        self.is_settled.store(true, Relaxed);
        self.blocks().retain(|block| block.range() == (0..self.len) && self.len <= BLOCK_BYTES);
    }

    fn inquiry(&self) -> Option<Arc<Inquiry>> {
        self.inquiry.upgrade().filter(|_| !self.is_settled.load(Relaxed))
    }

    pub fn start_range(&self, range: Range<u64>) -> Pending<Fetched> {
        if self.lacks_ranges && range.end <= MAX_BYTES_WITHOUT_RANGES {
            return self.client.get(self.key.clone(), None, range);
        }
        let len = range.end - range.start;
        self.client.get(self.key.clone(), Some(GetRange::Bounded(range)), 0..len)
    }

    pub fn await_range(&self, pending: Pending<Fetched>) -> Result<Fetched> {
        let error = match pending.wait() {
            Ok(fetched) if stamp_of(&fetched.meta) == self.stamp => return Ok(fetched),
            Err(failure)
                if !failure.is_absent()
                    && !failure.has_status(StatusCode::RANGE_NOT_SATISFIABLE) =>
            {
                failure.error("read", &self.path, &self.client.settings)
            }
            _ => changed_error(&self.path),
        };
        // A format may take a header that cannot be read for one of another format.
        if let Some(inquiry) = self.inquiry() {
            inquiry.note_error(&error);
        }
        Err(error)
    }

    fn block_at(&self, offset: u64) -> Option<Arc<Fetched>> {
        self.blocks().iter().rfind(|block| block.range().contains(&offset)).cloned()
    }

    fn keep(&self, block: Fetched) -> Arc<Fetched> {
        let block = Arc::new(block);
        let mut blocks = self.blocks();
        blocks.push_back(Arc::clone(&block));
        while blocks.iter().map(|block| block.bytes.len()).sum::<usize>() > MAX_HELD_BYTES {
            blocks.pop_front();
        }
        block
    }

    /// Fetches a block of metadata that begins with the `len` bytes at `offset`.
    fn fetch_block(&self, offset: u64, len: u64) -> Result<Arc<Fetched>> {
        let before =
            self.block_at(offset.saturating_sub(1)).map_or(0, |block| block.bytes.len() as u64);
        let end = self.len.min(offset + (2 * before).max(len).clamp(BLOCK_BYTES, MAX_BLOCK_BYTES));
        Ok(self.keep(self.await_range(self.start_range(offset..end))?))
    }

    /// The requests for what the blocks lack of `ranges`.
    fn requests_for(&self, ranges: Ranges<'_>) -> Vec<Range<u64>> {
        let max_len = Caller::current().window.request_bytes() as u64;
        let mut requests = Vec::new();
        (ranges.list)(&mut |range| {
            let start = self.block_at(range.start).map_or(range.start, |block| block.range().end);
            if start < range.end.min(self.len) {
                add_range(&mut requests, start..range.end.min(self.len), max_len);
            }
        });
        requests
    }
}

impl Object for RemoteObject {
    fn path(&self) -> &Path {
        &self.path
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn version(&self) -> Version {
        Version { stamp: self.stamp, last_written: None }
    }

    fn origin(&self) -> Option<Origin> {
        let client = Arc::clone(&self.client);
        let key = self.key.clone();
        let path = self.path.clone();
        let present_stamp = move || {
            let opening = Opening::start(&client, key.clone(), &Portion::Range(0..1), 1);
            match opening.wait(&client, &path, Weak::new()) {
                Ok(present) => Ok(Some(present.stamp)),
                Err(failure) if failure.is_absent() => Ok(None),
                Err(failure) => Err(failure.error("read", &path, &client.settings)),
            }
        };
        Some(RemoteWitness::origin(&self.path, self.stamp, present_stamp))
    }

    fn read_ranges(
        &self,
        ranges: Ranges<'_>,
        consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
    ) -> Result<()> {
        let requests = self.requests_for(ranges);
        let is_short = requests.iter().map(|request| request.end - request.start).sum::<u64>()
            <= MAX_BLOCK_BYTES;
        let reads_blocks = is_short && self.inquiry().is_some();
        let mut ahead = ReadAhead::new(self, requests);
        consume(&mut |mut offset, mut into| {
            if !into.is_empty() {
                self.require(offset.saturating_add(into.len() as u64))?;
            }
            while !into.is_empty() {
                let block = match self.block_at(offset) {
                    None if reads_blocks => Some(self.fetch_block(offset, into.len() as u64)?),
                    block => block,
                };
                let bytes = match &block {
                    Some(block) => &block.bytes[(offset - block.start) as usize..],
                    None => ahead.bytes_from(offset)?,
                };
                let len = bytes.len().min(into.len());
                let (filled, rest) = into.split_at_mut(len);
                filled.copy_from_slice(&bytes[..len]);
                into = rest;
                offset += len as u64;
            }
            Ok(())
        })
    }

    fn look_ahead(&self, offsets: &[u64]) {
        if self.inquiry().is_none() {
            return;
        }
        let is_missing = |&&offset: &&u64| offset < self.len && self.block_at(offset).is_none();
        let start = |&offset: &u64| self.start_range(offset..self.len.min(offset + NODE_BYTES));
        let most = einstream_tensor::Link::MAX_IN_FLIGHT;
        let pending: Vec<_> = offsets.iter().filter(is_missing).take(most).map(start).collect();
        // The inquiry has heard of any failure.
        _ = pending
            .into_iter()
            .try_for_each(|pending| self.await_range(pending).map(|block| _ = self.keep(block)));
    }
}
