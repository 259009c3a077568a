//! Memory between two pages that may not be touched.
#![allow(unsafe_code, reason = "mapping and protecting pages")]

use std::ops::{Deref, DerefMut, Range};

/// What fills the part of the pages that the bytes leave over.
const CANARY: u8 = 0xa5;

/// Which end of the bytes touches a guard page. Only one can, unless they fill whole pages.
#[derive(Clone, Copy, Debug)]
pub enum Flush {
    Start,
    End,
}

impl Flush {
    pub fn random(rng: &mut fastrand::Rng) -> Self {
        // Most faults run past the end.
        if rng.u8(..3) == 0 { Self::Start } else { Self::End }
    }
}

/// Bytes with a guard page at one end. Any access past that end is a fault, and a write past the other
/// fails an assertion when this is dropped.
pub struct Guarded {
    pages: Pages,
    /// Where the bytes are in the pages.
    range: Range<usize>,
}

impl Guarded {
    pub fn copy_of(bytes: &[u8], flush: Flush) -> Self {
        let mut guarded = Self::filled(bytes.len(), 0, flush);
        guarded.copy_from_slice(bytes);
        guarded
    }

    pub fn filled(len: usize, byte: u8, flush: Flush) -> Self {
        let mut pages = pages_for(len);
        let start = match flush {
            Flush::Start => 0,
            Flush::End => pages.len() - len,
        };
        pages.fill(CANARY);
        pages[start..start + len].fill(byte);
        Self { pages, range: start..start + len }
    }
}

impl Deref for Guarded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages[self.range.clone()]
    }
}

impl DerefMut for Guarded {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[self.range.clone()]
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let mut slack = self.pages[..self.range.start].iter().chain(&self.pages[self.range.end..]);
        let is_intact = slack.all(|&byte| byte == CANARY);
        assert!(is_intact || std::thread::panicking(), "a write outside the memory");
    }
}

/// Where there is no `mprotect`, only the canaries guard.
#[cfg(not(unix))]
type Pages = Vec<u8>;

#[cfg(not(unix))]
fn pages_for(len: usize) -> Pages {
    vec![0; len + 4096]
}

#[cfg(unix)]
fn pages_for(len: usize) -> Pages {
    Pages::new(len)
}

/// Whole pages, with a guard page before and after.
#[cfg(unix)]
struct Pages {
    /// The first guard page.
    mapping: *mut u8,
    /// Without the guards.
    len: usize,
}

#[cfg(unix)]
impl Pages {
    fn new(len: usize) -> Self {
        use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
        let page = rustix::param::page_size();
        let len = len.max(1).next_multiple_of(page);
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping, and then the pages between its first and its last.
        unsafe {
            let mapping =
                mmap_anonymous(anywhere, len + 2 * page, ProtFlags::empty(), MapFlags::PRIVATE);
            let mapping = mapping.unwrap();
            mprotect(mapping.add(page), len, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
            Self { mapping: mapping.cast(), len }
        }
    }

    fn parts(&self) -> (*mut u8, usize) {
        (self.mapping.wrapping_add(rustix::param::page_size()), self.len)
    }
}

#[cfg(unix)]
impl Drop for Pages {
    fn drop(&mut self) {
        let len = self.len + 2 * rustix::param::page_size();
        // SAFETY: the whole mapping, which nothing borrows any more.
        unsafe { rustix::mm::munmap(self.mapping.cast(), len).unwrap() };
    }
}

#[cfg(unix)]
impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let (start, len) = self.parts();
        // SAFETY: the pages are readable for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(start, len) }
    }
}

#[cfg(unix)]
impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.parts();
        // SAFETY: they are writable too, and borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}

/// The guards must be able to fail. This test runs itself again, in a process that reads one byte
/// too far.
#[cfg(unix)]
#[test]
fn a_read_past_either_end_kills_the_process() {
    use std::os::unix::process::ExitStatusExt;
    const NAME: &str = "guarded::a_read_past_either_end_kills_the_process";

    if let Ok(end) = std::env::var("TEST_OVERRUN") {
        let (flush, offset) = if end == "start" { (Flush::Start, -1) } else { (Flush::End, 100) };
        let bytes = Guarded::filled(100, 0, flush);
        // SAFETY: it is not. The read is to be stopped by the guard page.
        unsafe { bytes.as_ptr().wrapping_offset(offset).read_volatile() };
        return;
    }
    for end in ["start", "end"] {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let outcome = child.args(["--exact", NAME]).env("TEST_OVERRUN", end).output().unwrap();
        assert!(outcome.status.signal().is_some(), "past the {end}: {outcome:?}");
    }
}

#[test]
#[should_panic(expected = "a write outside the memory")]
fn a_write_past_the_unguarded_end_is_noticed() {
    Guarded::filled(100, 0, Flush::Start).pages[100] = 0;
}
