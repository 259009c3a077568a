//! Input tiles that stay in memory because they will be read again.
//!
//! The cache has the memory that the plan leaves over. Since the plan knows the order of all reads, it
//! evicts the tile that is needed last, which is the best possible rule (Belady's). With sparse inputs
//! some reads will be skipped, so that order is unknown, and it evicts the least recently used.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use einstream_store::Source;
use einstream_tensor::{Dims, Region};

use crate::pool::Buffer;

/// The most tiles that are remembered to be zero, which takes about a mebibyte.
const MAX_ZERO_TILES: usize = 7000;

/// Where a tile is.
pub enum Lookup {
    /// Nowhere: it is all zeros.
    Zero,
    /// In this buffer, which has left the cache.
    Cached(Buffer),
    /// Only in its file.
    Stored,
}

/// When a tile will be needed again.
#[derive(Clone, Copy, Debug)]
pub enum NextUse {
    /// At this share of the stage.
    At(f64),
    /// Perhaps: the tasks that would read it may be skipped.
    Unknown,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct TileId {
    /// The load's position in the stage.
    term: usize,
    corner: Dims<usize>,
}

impl TileId {
    fn new(term: usize, region: &Region) -> Self {
        Self { term, corner: region.start.clone() }
    }
}

/// The tile of the greatest rank is evicted first. Ticks make all ranks differ.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// `time_bits` are those of a float that is not negative, which sort as the floats do.
    Known {
        time_bits: u64,
        tick: u64,
    },
    Unknown {
        tick: Reverse<u64>,
    },
}

struct Entry {
    buffer: Buffer,
    rank: Rank,
}

/// The tiles in memory that no task is using.
pub struct TileCache {
    free_bytes: usize,
    entries: HashMap<TileId, Entry>,
    ranking: BTreeMap<Rank, TileId>,
    /// How many tiles have been offered.
    tick: u64,
    /// Stored tiles that turned out to be zero.
    zero_tiles: HashSet<TileId>,
}

impl TileCache {
    pub fn new(capacity_bytes: usize) -> Self {
        Self {
            free_bytes: capacity_bytes,
            entries: HashMap::new(),
            ranking: BTreeMap::new(),
            tick: 0,
            zero_tiles: HashSet::new(),
        }
    }

    /// Looks for the tile `region` of the load `term`, whose array is `source`.
    pub fn take(&mut self, term: usize, region: &Region, source: &dyn Source) -> Lookup {
        let id = TileId::new(term, region);
        match self.remove(&id) {
            Some(buffer) => Lookup::Cached(buffer),
            None if self.zero_tiles.contains(&id) || source.is_zero(region) => Lookup::Zero,
            None => Lookup::Stored,
        }
    }

    /// Remembers that a tile which was read is zero, so that it is not read again.
    pub fn note_zero(&mut self, term: usize, region: &Region) {
        if self.zero_tiles.len() < MAX_ZERO_TILES {
            self.zero_tiles.insert(TileId::new(term, region));
        }
    }

    /// Keeps a tile if room can be made by evicting only tiles that are worth less.
    pub fn offer(&mut self, term: usize, region: &Region, buffer: Buffer, next_use: NextUse) {
        self.tick += 1;
        let rank = match next_use {
            NextUse::At(time) => Rank::Known { time_bits: time.to_bits(), tick: self.tick },
            NextUse::Unknown => Rank::Unknown { tick: Reverse(self.tick) },
        };
        let id = TileId::new(term, region);
        // The same box may have been read again while this tile was still in use.
        self.remove(&id);
        while self.free_bytes < buffer.len() {
            match self.ranking.last_key_value() {
                Some((&worst, victim)) if worst > rank => self.remove(&victim.clone()),
                _ => return,
            };
        }
        self.free_bytes -= buffer.len();
        self.ranking.insert(rank, id.clone());
        self.entries.insert(id, Entry { buffer, rank });
    }

    fn remove(&mut self, id: &TileId) -> Option<Buffer> {
        let Entry { buffer, rank } = self.entries.remove(id)?;
        self.ranking.remove(&rank);
        self.free_bytes += buffer.len();
        Some(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Pool;

    /// Which of three tiles are left in a cache with room for two.
    fn survivors(uses: [NextUse; 3]) -> Vec<usize> {
        let pool = Pool::for_plan(24);
        let mut cache = TileCache::new(16);
        let region = Region::default();
        for (term, next_use) in uses.into_iter().enumerate() {
            cache.offer(term, &region, pool.take(8, "a test").unwrap(), next_use);
        }
        (0..3).filter(|&term| cache.remove(&TileId::new(term, &region)).is_some()).collect()
    }

    #[test]
    fn evicts_the_last_needed_or_else_the_least_recently_used() {
        assert_eq!(survivors([0.5, 0.9, 0.7].map(NextUse::At)), [0, 2]);
        assert_eq!(survivors([0.5, 0.7, 0.9].map(NextUse::At)), [0, 1]);
        assert_eq!(survivors([NextUse::Unknown; 3]), [1, 2]);
    }
}
