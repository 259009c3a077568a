//! The norms of a result's parts, which are kept with it so that a later job need not read it for them.
//!
//! They lie in an extended attribute, and name the content that they are about, so they are void once another
//! program has written there. They only save time: where they cannot be kept, or read, there are none.
//!
//! | Bytes | Little-endian |
//! |---|---|
//! | 8 | The layout's version, 1 |
//! | 8 | The stamp of the content |
//! | 8 | The key: a hash of the array's name and of how it is cut into parts |
//! | The rest | A Zstandard frame with 2 bytes for each part: the first 16 bits of its norm as an `f64` |

use std::path::Path;
use std::time::Duration;

use crate::bytes::Origin;
use crate::bytes::local::{Stamps, os, rest_of_tick};
use crate::commit::Site;

const ATTRIBUTE: &str = "user.einstream.norms";
const VERSION: u64 = 1;

/// This much fits beside the receipts, in the 4 KiB that ext4 has for all of a file's attributes.
const MAX_BYTES: usize = 2560;

/// So many bits of a norm are not stored.
const DROPPED_BITS: u32 = 48;

/// The longest that a run waits for the file system's clock.
const MAX_WAIT: Duration = Duration::from_millis(20);

/// Upper bounds on the norms of an array's parts.
#[derive(Clone, Debug)]
pub struct PartNorms {
    /// A hash of the array's name, and of how it is cut.
    pub key: u64,
    /// By part.
    pub norms: Vec<f64>,
}

impl PartNorms {
    /// The least norm that can be stored and is no less than `norm`. It is infinite for a NaN.
    pub fn rounded_up(norm: f64) -> f64 {
        if norm.is_nan() {
            return f64::INFINITY;
        }
        f64::from_bits(norm.abs().to_bits().next_multiple_of(1 << DROPPED_BITS))
    }

    fn encoded(&self, content: u64) -> Option<Vec<u8>> {
        let code = |&norm: &f64| (Self::rounded_up(norm).to_bits() >> DROPPED_BITS) as u16;
        let codes: Vec<u8> = self.norms.iter().map(code).flat_map(u16::to_le_bytes).collect();
        Some([header(content, self.key), zstd::bulk::compress(&codes, 1).ok()?].concat())
    }

    /// Attaches them to the whole result at `aside`, if they fit.
    pub(super) fn attach(&self, aside: &Path) {
        let stamps = Stamps::of(aside);
        // Until the clock has ticked, another program's write would leave the stamp as it is.
        let wait = rest_of_tick(stamps.last_written);
        let bytes = self.encoded(stamps.content).filter(|bytes| bytes.len() <= MAX_BYTES);
        if let Some(bytes) = bytes.filter(|_| wait <= MAX_WAIT) {
            std::thread::sleep(wait);
            os::set_attribute(aside, ATTRIBUTE, &bytes);
        }
    }
}

fn header(content: u64, key: u64) -> Vec<u8> {
    [VERSION, content, key].into_iter().flat_map(u64::to_le_bytes).collect()
}

/// The `count` norms in `bytes`, if those are about this `content` and have this `key`.
fn decoded(bytes: &[u8], content: u64, key: u64, count: usize) -> Option<Vec<f64>> {
    let frame = bytes.strip_prefix(&header(content, key)[..])?;
    let codes = zstd::bulk::decompress(frame, 2 * count).ok()?;
    let norm =
        |&code: &[u8; 2]| f64::from_bits(u64::from(u16::from_le_bytes(code)) << DROPPED_BITS);
    (codes.len() == 2 * count).then(|| codes.as_chunks().0.iter().map(norm).collect())
}

impl Site {
    /// The `count` norms that are kept under `key`, if the array here is still the one that was opened
    /// from `origins`.
    pub fn part_norms(&self, origins: &[Origin], key: u64, count: usize) -> Option<Vec<f64>> {
        let bytes = os::attribute(&self.place, ATTRIBUTE)?;
        let stamps = Stamps::of(&self.place);
        let is_as_opened = origins.iter().any(|origin| origin.stamp() == stamps.strict);
        decoded(&bytes, stamps.content, key, count).filter(|_| is_as_opened)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The norms 0, 1 and 2.5 in version 1, for the content 7 and the key 9.
    const SAMPLE: &[u8] = b"\x01\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\
        \x28\xb5\x2f\xfd\x20\x06\x31\0\0\0\0\xf0\x3f\x04\x40";

    #[test]
    fn version_1_is_read_for_its_own_content_and_key() {
        assert_eq!(decoded(SAMPLE, 7, 9, 3), Some(vec![0.0, 1.0, 2.5]));
        for (content, key, count) in [(8, 9, 3), (7, 8, 3), (7, 9, 2), (7, 9, 4)] {
            assert_eq!(decoded(SAMPLE, content, key, count), None);
        }
    }

    #[test]
    fn no_norm_is_rounded_down() {
        let norms = vec![5e-324, 1e-200, 0.3, f64::MAX, f64::NAN];
        let bytes = PartNorms { key: 9, norms: norms.clone() }.encoded(7).unwrap();
        let stored = decoded(&bytes, 7, 9, norms.len()).unwrap();
        assert!(stored[0] > 0.0 && stored[3..] == [f64::INFINITY; 2]);
        assert!((1..3).all(|at| (1.0..1.07).contains(&(stored[at] / norms[at]))));
    }
}
