//! Many ranges of one object, fetched ahead of the thread that consumes them.
//!
//! Neighbours are merged, and what is then long is split, so that each request is of a good size:
//!
//! ```text
//! ranges     |--| |--| |--|            |------------------------------|
//! requests   |------------|            |---------|---------|----------|
//! ```
//!
//! As many requests are in flight as the caller's window has room for. One thread may so have a hundred.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use einstream_tensor::{Error, ErrorKind, Link, Result};

use super::object::RemoteObject;
use super::requests::Fetched;
use super::tasks::Pending;
use crate::bytes::window::{Body, Room, Window};
use crate::bytes::{Caller, Object};

/// Adds `range` to `requests`, none of which is to have more than `max_len` bytes.
pub fn add_range(requests: &mut Vec<Range<u64>>, mut range: Range<u64>, max_len: u64) {
    if let Some(last) = requests.last_mut()
        && (last.start..=last.end + Link::MAX_GAP_BYTES as u64).contains(&range.start)
    {
        if range.end - last.start <= max_len {
            last.end = last.end.max(range.end);
            return;
        }
        range.start = range.start.max(last.end);
    }
    let len = range.end.saturating_sub(range.start);
    let pieces = len.div_ceil(max_len);
    let edge = |piece: u64| {
        range.start + (u128::from(len) * u128::from(piece) / u128::from(pieces)) as u64
    };
    requests.extend((0..pieces).map(|piece| edge(piece)..edge(piece + 1)));
}

/// A request that is in flight, or whose bytes have come.
struct Held {
    number: usize,
    pending: Option<Pending<Fetched>>,
    bytes: Vec<u8>,
    room: Arc<Room>,
}

pub struct ReadAhead<'a> {
    object: &'a RemoteObject,
    requests: Vec<Range<u64>>,
    window: Arc<Window>,
    /// The oldest first.
    held: VecDeque<Held>,
    /// The number of the request that was read last.
    present: usize,
    /// Whether the reader has gone through the requests in order. One that has not, as along a reversed axis,
    /// gets nothing fetched ahead, and what it has passed is kept while there is room.
    is_in_order: bool,
}

impl<'a> ReadAhead<'a> {
    pub fn new(object: &'a RemoteObject, requests: Vec<Range<u64>>) -> Self {
        let window = Caller::current().window;
        Self { object, requests, window, held: VecDeque::new(), present: 0, is_in_order: true }
    }

    /// The bytes from `offset` to the end of the request that has it.
    pub fn bytes_from(&mut self, offset: u64) -> Result<&[u8]> {
        let mut numbers = (self.present..self.requests.len()).chain((0..self.present).rev());
        let Some(number) = numbers.find(|&number| self.requests[number].contains(&offset)) else {
            let path = self.object.path().display();
            return Err(Error::new(
                ErrorKind::Io,
                format!("byte {offset} of {path} was not asked for"),
            ));
        };
        self.is_in_order &= number >= self.present;
        self.present = number;
        if self.is_in_order {
            while self.held.pop_front_if(|held| held.number < number).is_some() {}
            let next = self.held.back().map_or(number, |held| held.number + 1);
            _ = (next..self.requests.len()).all(|number| self.try_start(number));
        } else if !self.held.iter().any(|held| held.number == number) {
            while !self.try_start(number) {
                self.held.pop_front();
            }
        }
        let held = self.held.iter_mut().find(|held| held.number == number).expect("it is started");
        if let Some(pending) = held.pending.take() {
            held.room.hurry();
            held.bytes = self.object.await_range(pending)?.bytes;
        }
        let rest = held.bytes.get((offset - self.requests[number].start) as usize..);
        // The reader may go on after an error, and ask for the same bytes again.
        rest.filter(|rest| !rest.is_empty()).ok_or_else(|| {
            Error::new(ErrorKind::Io, format!("cannot read {}", self.object.path().display()))
        })
    }

    /// Starts a request if the window has room, as it always has for the only one.
    fn try_start(&mut self, number: usize) -> bool {
        let range = self.requests[number].clone();
        let len = (range.end - range.start) as usize;
        let Some(room) = self.window.take(Body::Download(len), self.held.is_empty()) else {
            return false;
        };
        let pending = Some(Caller::start_in(&room, || self.object.start_range(range)));
        self.held.push_back(Held { number, pending, bytes: Vec::new(), room });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_cover_the_ranges_and_none_is_too_long() {
        let rng = &mut fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let max_len = rng.u64(1 << 16..1 << 20);
            let mut requests = Vec::new();
            let mut ranges = Vec::new();
            for _ in 0..rng.usize(..20) {
                let start = rng.u64(..1 << 21);
                ranges.push(start..start + (rng.u64(..1 << 21) >> rng.u32(..20)));
                add_range(&mut requests, ranges[ranges.len() - 1].clone(), max_len);
            }
            assert!(requests.iter().all(|request| request.end - request.start <= max_len));
            for mut range in ranges {
                while !range.is_empty() {
                    range.start =
                        requests.iter().find(|request| request.contains(&range.start)).unwrap().end;
                }
            }
        }
    }

    #[test]
    fn neighbours_are_merged_and_long_ranges_split_evenly() {
        let mut requests = Vec::new();
        for range in [0..10, 20..30, 1 << 20..(1 << 20) + 300] {
            add_range(&mut requests, range, 200);
        }
        assert_eq!(requests, [0..30, 1 << 20..(1 << 20) + 150, (1 << 20) + 150..(1 << 20) + 300]);
    }
}
