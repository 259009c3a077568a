//! The memory for requests that are in flight, which all the threads of a run share.
//!
//! A download spends most of its time waiting for its first byte, and until then takes only a connection. So it
//! is let in twice: once to be sent, and once more to receive its body. Where there is no room for that, the
//! body is left unread, and TCP holds the server back.
//!
//! Connections and bodies each have a part of the window, since a connection keeps its buffer while it is idle.
//! A request that a thread is waiting for always gets its room, or threads could wait for each other. So the
//! others, the *early* ones, leave room for one such body for each thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use einstream_tensor::Link;

/// However small the window, a request may be this long.
const MIN_REQUEST_BYTES: usize = 64 << 10;

/// However few the threads, the bodies of so many of the longest requests fit.
const MIN_LONG_REQUESTS: usize = 4;

/// Room is left for at most this many threads. A run has more only to decode chunks, and each of those has a
/// workspace as large as its chunk.
const MAX_THREADS: usize = 8;

/// What a connection takes with no body: its task, its headers and its records of TLS.
const CONNECTION_BYTES: usize = 32 << 10;

/// A connection also buffers the body that it receives, up to this much.
const CONNECTION_BUFFER_BYTES: usize = 408 << 10;

/// Bodies have this much before connections get more than half of a window.
const USUAL_BODY_BYTES: usize = 16 << 20;

pub struct Window {
    threads: usize,
    connections: Part,
    bodies: Part,
    /// Those of the bodies that were let in early. They count in both parts.
    early_bodies: Part,
}

struct Part {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
}

/// The bytes that a request moves.
#[derive(Clone, Copy)]
pub enum Body {
    Download(usize),
    Upload(usize),
}

/// The room of one request in a window. It is given back when this is dropped.
pub struct Room {
    window: Arc<Window>,
    connection_bytes: usize,
    body_bytes: usize,
    has_body: AtomicBool,
    /// Whether the body was let in before a thread waited for it.
    is_early: AtomicBool,
    is_awaited: AtomicBool,
}

impl Part {
    fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, used_bytes: AtomicUsize::new(0) }
    }

    /// Takes `bytes` if that leaves `spare_bytes`, or else if they are for a request that `is_awaited`.
    fn take(&self, bytes: usize, spare_bytes: usize, is_awaited: bool) -> bool {
        let grown = |used_bytes: usize| {
            let fits = used_bytes + bytes + spare_bytes <= self.limit_bytes;
            (fits || is_awaited).then_some(used_bytes + bytes)
        };
        self.used_bytes.fetch_update(Relaxed, Relaxed, grown).is_ok()
    }

    fn give_back(&self, bytes: usize) {
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Window {
    pub(super) fn new(limit_bytes: usize, threads: usize) -> Arc<Self> {
        let useful_bytes = Link::MAX_IN_FLIGHT * (CONNECTION_BYTES + CONNECTION_BUFFER_BYTES);
        let connection_bytes =
            (limit_bytes - USUAL_BODY_BYTES.min(limit_bytes / 2)).min(useful_bytes);
        Arc::new(Self {
            threads: threads.clamp(1, MAX_THREADS),
            connections: Part::new(connection_bytes),
            bodies: Part::new(limit_bytes - connection_bytes),
            early_bodies: Part::new(limit_bytes - connection_bytes),
        })
    }

    /// The most bytes that one request should ask for. There is room for one such of each thread, and for a few.
    pub fn request_bytes(&self) -> usize {
        let share = self.bodies.limit_bytes / self.threads.max(MIN_LONG_REQUESTS);
        share.clamp(MIN_REQUEST_BYTES, Link::MAX_REQUEST_BYTES)
    }

    /// Room to send a request, if there is any or if it `is_awaited`.
    pub fn take(self: &Arc<Self>, body: Body, is_awaited: bool) -> Option<Arc<Room>> {
        let (body_bytes, buffer_bytes) = match body {
            Body::Download(len) => (len, len.min(CONNECTION_BUFFER_BYTES)),
            Body::Upload(len) => (len, 0),
        };
        let least_bytes = self.connections.limit_bytes / Link::MAX_IN_FLIGHT;
        let connection_bytes = least_bytes.max(CONNECTION_BYTES + buffer_bytes);
        if !self.connections.take(connection_bytes, 0, is_awaited) {
            return None;
        }
        let room = Room {
            window: Arc::clone(self),
            connection_bytes,
            body_bytes,
            has_body: false.into(),
            is_early: false.into(),
            is_awaited: is_awaited.into(),
        };
        (matches!(body, Body::Download(_)) || room.admits_body()).then(|| Arc::new(room))
    }
}

impl Room {
    /// Hears that a thread now waits for its request.
    pub fn hurry(&self) {
        self.is_awaited.store(true, Relaxed);
    }

    /// Whether the body has its room, or can take it now.
    pub fn admits_body(&self) -> bool {
        if self.has_body.load(Relaxed) {
            return true;
        }
        let Window { threads, bodies, early_bodies, .. } = &*self.window;
        let bytes = self.body_bytes;
        let is_early = !self.is_awaited.load(Relaxed);
        if is_early && !early_bodies.take(bytes, threads * bytes, false) {
            return false;
        }
        if !bodies.take(bytes, 0, !is_early) {
            early_bodies.give_back(bytes);
            return false;
        }
        self.is_early.store(is_early, Relaxed);
        self.has_body.store(true, Relaxed);
        true
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.window.connections.give_back(self.connection_bytes);
        if *self.has_body.get_mut() {
            self.window.bodies.give_back(self.body_bytes);
        }
        if *self.is_early.get_mut() {
            self.window.early_bodies.give_back(self.body_bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn filled(window: &Arc<Window>, body: Body) -> Vec<Arc<Room>> {
        std::iter::from_fn(|| window.take(body, false)).collect()
    }

    #[test]
    fn a_full_window_has_room_for_the_body_that_each_thread_awaits() {
        let window = Window::new(16 * MIB, 4);
        let rooms = filled(&window, Body::Download(MIB));
        assert_eq!(rooms.len(), 18);
        assert_eq!(rooms.iter().filter(|room| room.admits_body()).count(), 4);
        for room in &rooms[4..8] {
            room.hurry();
            assert!(room.admits_body() && room.admits_body());
        }
        assert_eq!(window.bodies.used_bytes.load(Relaxed), 8 * MIB);
        drop(rooms);
        assert_eq!(window.bodies.used_bytes.load(Relaxed), 0);
        assert_eq!(window.connections.used_bytes.load(Relaxed), 0);
    }

    #[test]
    fn awaited_bodies_take_the_room_that_was_left_for_them_and_no_other() {
        let window = Window::new(16 * MIB, 4);
        for (awaited_count, early_count) in [(3, 4), (4, 4), (6, 2), (9, 0), (0, 4)] {
            let awaited: Vec<_> =
                (0..awaited_count).map(|_| window.take(Body::Upload(MIB), true).unwrap()).collect();
            assert_eq!(filled(&window, Body::Upload(MIB)).len(), early_count);
            drop(awaited);
        }
    }

    #[test]
    fn uploads_take_their_bytes_at_once_and_tiny_requests_are_limited_in_number() {
        let window = Window::new(16 * MIB, 4);
        assert_eq!(filled(&window, Body::Upload(MIB)).len(), 4);
        assert!((64..=Link::MAX_IN_FLIGHT).contains(&filled(&window, Body::Download(1)).len()));
    }
}
