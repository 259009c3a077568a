//! Checksums of four little-endian bytes, before or after the data.

use rust_hdf5::format::messages::filter::{FILTER_FLETCHER32, apply_filters};

use super::single_filter;

pub const LEN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Adler32,
    Crc32,
    Crc32c,
    Fletcher32,
}

impl Checksum {
    pub const ALL: [Self; 4] = [Self::Adler32, Self::Crc32, Self::Crc32c, Self::Fletcher32];

    /// What Zarr calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Adler32 => "adler32",
            Self::Crc32 => "crc32",
            Self::Crc32c => "crc32c",
            Self::Fletcher32 => "fletcher32",
        }
    }

    pub fn of(self, data: &[u8]) -> u32 {
        match self {
            Self::Adler32 => adler2::adler32_slice(data),
            Self::Crc32 => {
                let mut crc = flate2::Crc::new();
                crc.update(data);
                crc.sum()
            }
            Self::Crc32c => crc32c::crc32c(data),
            // The library only offers it as HDF5's filter, which appends it to a copy.
            Self::Fletcher32 => {
                let summed = apply_filters(&single_filter(FILTER_FLETCHER32, &[]), data);
                summed
                    .ok()
                    .and_then(|bytes| bytes.last_chunk().copied())
                    .map_or(0, u32::from_le_bytes)
            }
        }
    }

    /// `stored` without its checksum, if that is right.
    pub fn verified(self, stored: &[u8], is_first: bool) -> Option<&[u8]> {
        let (sum, data) = if is_first {
            stored.split_first_chunk::<LEN>()?
        } else {
            stored.split_last_chunk::<LEN>().map(|(data, sum)| (sum, data))?
        };
        (self.of(data) == u32::from_le_bytes(*sum)).then_some(data)
    }
}
