//! An object as a stream, for parsers that read from start to end.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use super::Object;

/// A position in an object. Any number of streams can read one object at once.
pub struct Stream<'a> {
    object: &'a dyn Object,
    position: u64,
}

impl<'a> Stream<'a> {
    /// A buffered stream of `object`, from `offset` on.
    pub fn buffered(object: &'a dyn Object, offset: u64) -> BufReader<Self> {
        BufReader::new(Self { object, position: offset })
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.object.len().saturating_sub(self.position).min(into.len() as u64);
        if count > 0 {
            let into = &mut into[..count as usize];
            self.object.read_at(self.position, into).map_err(io::Error::other)?;
        }
        self.position += count;
        Ok(count as usize)
    }
}

impl Seek for Stream<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.object.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
