//! One buffer that several I/O threads fill at once, each its own part.
//!
//! `split_at_mut` cannot do this: the parts go to other threads, and outlive the call that starts
//! the read.
#![allow(unsafe_code, reason = "several I/O threads fill disjoint parts of one buffer")]

use std::sync::Arc;

use einstream_tensor::{Layout, Region, View};

use super::Buffer;

/// A buffer that is being filled in parts, and cannot be read until they are all dropped.
pub struct Filling {
    buffer: Arc<Buffer>,
    /// The bytes that no part has been given yet.
    rest: Part,
}

/// Bytes of a buffer that one thread has to itself.
pub struct Part {
    /// Keeps the bytes alive, also if the run fails and drops the [`Filling`] first.
    _owner: Arc<Buffer>,
    start: *mut u8,
    len: usize,
}

/// A box of a buffer that one thread has to itself. Its bytes lie between those of other boxes, so it is
/// only ever written run by run.
pub struct BoxPart {
    /// All of the buffer, which is never made a slice.
    whole: Part,
    layout: Layout,
}

// SAFETY: a part is the only way to its bytes, as a `&mut [u8]` is, and its owner keeps them alive on
// whichever thread it is.
unsafe impl Send for Part {}

impl Filling {
    pub fn new(mut buffer: Buffer) -> Self {
        let start = buffer.as_mut_ptr();
        let len = buffer.len();
        let buffer = Arc::new(buffer);
        let rest = Part { _owner: Arc::clone(&buffer), start, len };
        Self { buffer, rest }
    }

    /// The next `len` bytes.
    pub fn next_part(&mut self, len: usize) -> Part {
        assert!(len <= self.rest.len, "a part reaches past its buffer");
        let start = self.rest.start;
        self.rest.start = start.wrapping_add(len);
        self.rest.len -= len;
        Part { _owner: Arc::clone(&self.buffer), start, len }
    }

    /// All the bytes that are left, as the `boxes` of the array that `layout` describes in them.
    ///
    /// # Panics
    /// If two boxes overlap, or one leaves the array.
    pub fn boxes(&mut self, layout: &Layout, boxes: &[Region]) -> Vec<BoxPart> {
        let rest = self.next_part(self.rest.len);
        assert!(layout.fits(rest.len) && layout.is_disjoint() && !layout.strides.contains(&0));
        let mut parts = Vec::with_capacity(boxes.len());
        for (number, region) in boxes.iter().enumerate() {
            assert!(region.intersect(&Region::whole(&layout.shape)) == *region);
            assert!(boxes[..number].iter().all(|earlier| earlier.intersect(region).is_empty()));
            let whole = Part { _owner: Arc::clone(&self.buffer), start: rest.start, len: rest.len };
            parts.push(BoxPart { whole, layout: layout.slice(region) });
        }
        parts
    }

    /// The buffer, unless a part is still alive.
    pub fn finish(self) -> Option<Buffer> {
        drop(self.rest);
        Arc::into_inner(self.buffer)
    }
}

impl Part {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: parts never overlap, the owner keeps the bytes alive and in place, and nothing
        // reads the buffer until `Filling::finish` has seen that no part is left.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl BoxPart {
    /// Copies `values` into `region`, which is counted from the corner of this box.
    pub fn write(&mut self, region: &Region, values: &View<'_>) {
        assert!(region.intersect(&Region::whole(&self.layout.shape)) == *region);
        assert!(values.layout.shape == region.shape && values.layout.dtype == self.layout.dtype);
        self.layout.slice(region).for_each_run(&values.layout, |to, from, len| {
            let run = &values.bytes[from..from + len];
            // SAFETY: the run is within this box, which `Filling::boxes` has checked to lie in the buffer
            // and to share no byte with another.
            unsafe { self.whole.start.add(to).copy_from_nonoverlapping(run.as_ptr(), len) };
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pool;

    #[test]
    fn the_buffer_comes_back_only_when_no_part_is_left() {
        let pool = Pool::for_plan(8);
        let mut filling = Filling::new(pool.take(4, "a test").unwrap());
        filling.next_part(1).bytes().fill(1);
        filling.next_part(3).bytes().fill(2);
        assert_eq!(*filling.finish().unwrap(), [1, 2, 2, 2]);

        let mut filling = Filling::new(pool.take(4, "a test").unwrap());
        let part = filling.next_part(1);
        assert!(filling.finish().is_none());
        assert_eq!(pool.used_bytes(), 4);
        drop(part);
        assert_eq!(pool.used_bytes(), 0);
    }
}
