//! The tile registry: whether a tile of an input is zero, resident, or only stored.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use einstream_store::Source;
use einstream_tensor::{Dims, Region};

use crate::pool::Buffer;

/// The most tiles that are remembered to be zero, which takes about a mebibyte.
const MAX_ZEROS: usize = 7000;

/// Where a tile is.
pub enum State {
    /// Nowhere: it is all zeros.
    Zero,
    /// In memory, and now pinned.
    Resident(Arc<Buffer>),
    /// In its file.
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

/// A load, and the corner of a tile.
type Key = (usize, Dims<usize>);

/// The tile with the greatest rank is evicted first: one of unknown use before one of known use,
/// then the least recently used or the last to be needed.
type Rank = (bool, u64, u64);

/// The resident tiles that no task has pinned.
pub struct Registry {
    free_bytes: usize,
    tiles: HashMap<Key, (Rank, Arc<Buffer>)>,
    ranking: BTreeMap<Rank, Key>,
    clock: u64,
    /// Stored tiles that turned out to be zero.
    zeros: HashSet<Key>,
}

impl Registry {
    pub fn new(capacity_bytes: usize) -> Self {
        Self {
            free_bytes: capacity_bytes,
            tiles: HashMap::new(),
            ranking: BTreeMap::new(),
            clock: 0,
            zeros: HashSet::new(),
        }
    }

    /// Looks up the tile `region` of the load at `term`.
    pub fn claim(&mut self, term: usize, region: &Region, source: &dyn Source) -> State {
        let key = (term, region.start.clone());
        match self.remove(&key) {
            Some(buffer) => State::Resident(buffer),
            None if self.zeros.contains(&key) || source.is_zero(region) => State::Zero,
            None => State::Stored,
        }
    }

    /// Remembers that a tile which was read is zero, so that it is not read again.
    pub fn found_zero(&mut self, term: usize, region: &Region) {
        if self.zeros.len() < MAX_ZEROS {
            self.zeros.insert((term, region.start.clone()));
        }
    }

    /// Takes a tile that is no longer pinned, and evicts those that there is no room for.
    pub fn release(
        &mut self,
        term: usize,
        region: &Region,
        buffer: Arc<Buffer>,
        next_use: NextUse,
    ) {
        self.clock += 1;
        let rank = match next_use {
            NextUse::At(time) => (false, time.to_bits(), self.clock),
            NextUse::Unknown => (true, u64::MAX - self.clock, 0),
        };
        let key = (term, region.start.clone());
        self.remove(&key);
        while self.free_bytes < buffer.len() {
            let worst = self.ranking.last_key_value().filter(|worst| *worst.0 > rank);
            let Some(victim) = worst.map(|worst| worst.1.clone()) else { return };
            self.remove(&victim);
        }
        self.free_bytes -= buffer.len();
        self.ranking.insert(rank, key.clone());
        self.tiles.insert(key, (rank, buffer));
    }

    fn remove(&mut self, key: &Key) -> Option<Arc<Buffer>> {
        let (rank, buffer) = self.tiles.remove(key)?;
        self.ranking.remove(&rank);
        self.free_bytes += buffer.len();
        Some(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Pool;

    /// Which of three tiles are left in a registry with room for two.
    fn survivors(uses: [NextUse; 3]) -> Vec<usize> {
        let (pool, mut registry) = (Pool::for_plan(24), Registry::new(16));
        for (term, next_use) in uses.into_iter().enumerate() {
            registry.release(
                term,
                &Region::default(),
                Arc::new(pool.take(8, "a test").unwrap()),
                next_use,
            );
        }
        (0..3).filter(|&term| registry.remove(&(term, Dims::new())).is_some()).collect()
    }

    #[test]
    fn evicts_the_last_needed_or_else_the_least_recently_used() {
        assert_eq!(survivors([0.5, 0.9, 0.7].map(NextUse::At)), [0, 2]);
        assert_eq!(survivors([0.5, 0.7, 0.9].map(NextUse::At)), [0, 1]);
        assert_eq!(survivors([NextUse::Unknown; 3]), [1, 2]);
    }
}
