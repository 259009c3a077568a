//! The members of a zip archive, read where they lie. The `zip` crate reads the table of contents.

use std::collections::BTreeMap;
use std::io::{self, Read};

use einstream_tensor::{Error, Result};
use zip::{CompressionMethod, ZipArchive};

use crate::bytes::{Object, SharedObject, Stream};
use crate::formats::{InputFile, damaged, header_charge};

/// What the library and this module together hold for a member, as measured.
const BYTES_PER_MEMBER: usize = 600;

/// A file in an archive.
#[derive(Clone, Copy)]
pub struct ZipMember {
    /// Its length once it is unpacked.
    pub len: u64,
    start: u64,
    stored_len: u64,
    method: CompressionMethod,
    is_encrypted: bool,
    checksum: u32,
}

pub struct Zipped {
    pub file: SharedObject,
    /// Of two with one name, as Zarr leaves when it writes a chunk again, the later counts.
    members: BTreeMap<String, ZipMember>,
}

impl Zipped {
    pub fn recognises(file: &InputFile) -> bool {
        file.has_magic(0, b"PK\x03\x04") || file.has_magic(0, b"PK\x05\x06")
    }

    pub fn open(file: SharedObject) -> Result<Self> {
        let read = || {
            let mut archive = ZipArchive::new(Stream::buffered(&*file, 0))?;
            let mut members = BTreeMap::new();
            for index in 0..archive.len() {
                let entry = archive.by_index_raw(index)?;
                let member = ZipMember {
                    len: entry.size(),
                    start: entry.data_start().unwrap_or(u64::MAX),
                    stored_len: entry.compressed_size(),
                    method: entry.compression(),
                    is_encrypted: entry.encrypted(),
                    checksum: entry.crc32(),
                };
                members.insert(entry.name()?.into(), member);
            }
            Ok::<_, zip::result::ZipError>(members)
        };
        let members = read().map_err(|cause| damaged(file.path(), cause))?;
        Ok(Self { file, members })
    }

    /// The [charge](header_charge) for the table of contents.
    pub fn header_bytes(&self) -> usize {
        header_charge(BYTES_PER_MEMBER * self.members.len())
    }

    /// The members' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }

    /// The same in the order that they were written.
    pub fn names_as_stored(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.names().collect();
        names.sort_by_cached_key(|&name| self.members[name].start);
        names
    }

    /// The members whose names begin with `prefix`, each with the rest of its name.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, ZipMember)> {
        let from_prefix = self.members.range(prefix.to_owned()..);
        from_prefix.map_while(move |(name, &member)| Some((name.strip_prefix(prefix)?, member)))
    }

    pub fn member(&self, name: &str) -> Option<ZipMember> {
        self.members.get(name).copied()
    }
}

impl ZipMember {
    /// Where its bytes begin in the archive, unless they are compressed.
    pub fn plain_start(&self) -> Option<u64> {
        let is_plain = self.method == CompressionMethod::Stored && !self.is_encrypted;
        (is_plain && self.stored_len == self.len).then_some(self.start)
    }

    /// Its bytes, from the archive `file`. Reading past their end checks their checksum.
    pub fn stream<'a>(&self, file: &'a dyn Object) -> Result<impl Read + use<'a>> {
        let stored = Stream::buffered(file, self.start).take(self.stored_len);
        let bytes: Box<dyn Read + 'a> = match self.method {
            CompressionMethod::Stored if !self.is_encrypted => Box::new(stored),
            CompressionMethod::Deflated if !self.is_encrypted => {
                Box::new(flate2::bufread::DeflateDecoder::new(stored))
            }
            _ => {
                return Err(Error::input(format!(
                    "{} is encrypted, or compressed with another method than deflate; unpack it first",
                    file.path().display()
                )));
            }
        };
        Ok(Checked { bytes: flate2::CrcReader::new(bytes), checksum: self.checksum })
    }
}

struct Checked<R> {
    bytes: flate2::CrcReader<R>,
    checksum: u32,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(into)?;
        if count == 0 && !into.is_empty() && self.bytes.crc().sum() != self.checksum {
            return Err(io::Error::other("a member of the archive fails its checksum"));
        }
        Ok(count)
    }
}
