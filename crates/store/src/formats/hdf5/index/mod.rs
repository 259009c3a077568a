//! Which chunks of a dataset are stored, and where. Only the index is read, never the data.

mod arrays;
mod trees;
pub mod write;

use einstream_tensor::{Dims, Region};
use rust_hdf5::format::FormatResult;
use rust_hdf5::format::messages::data_layout::{ChunkIndexType, DataLayoutMessage};

use super::dataset::Dataset;
use super::objects::{Objects, invalid};

/// Where one chunk's bytes are.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// From the start of the file.
    pub offset: u64,
    pub len: u32,
    /// A bit for each filter that was skipped.
    pub filter_mask: u32,
}

/// What an index says of a chunk of a dataset that has filters.
#[derive(Clone, Copy)]
struct Filtered {
    len: u64,
    filter_mask: u32,
}

/// Chunks that follow each other both in the grid and in the file, as unfiltered ones mostly do.
#[derive(Clone, Copy, Debug)]
struct Run {
    first: u64,
    count: u64,
    stored: Stored,
}

/// The stored chunks of one dataset.
pub struct Index {
    /// The number of chunks along each axis.
    grid: Dims<u64>,
    runs: Vec<Run>,
}

/// What a walk through an index needs to know, and what it has found.
pub struct Walk<'a> {
    objects: &'a Objects,
    chunk_shape: &'a [usize],
    chunk_bytes: u32,
    /// The number of chunks along each axis at the dataset's largest; `None` for no limit.
    largest_grid: Dims<Option<u64>>,
    index: Index,
    /// How many more chunks the file could possibly list, which stops a damaged index.
    allowance: u64,
}

impl Index {
    /// Reads the index of `dataset`, whose chunks have this shape and size.
    pub fn read(
        objects: &Objects,
        dataset: &Dataset,
        chunk_shape: &[usize],
        chunk_bytes: u32,
    ) -> FormatResult<Self> {
        let Dataset { shape, largest_shape, layout, .. } = dataset;
        let count = |extent: u64, chunk: &usize| extent.div_ceil(*chunk as u64);
        let grid = shape
            .iter()
            .zip(chunk_shape)
            .map(|(&extent, chunk)| count(extent as u64, chunk))
            .collect();
        let largest_grid = largest_shape
            .iter()
            .zip(chunk_shape)
            .map(|(n, chunk)| n.map(|n| count(n, chunk)))
            .collect();
        let index = Self { grid, runs: Vec::new() };
        let allowance = objects.file.len();
        let mut walk = Walk { objects, chunk_shape, chunk_bytes, largest_grid, index, allowance };
        let is_defined = |address: u64| {
            address != u64::MAX >> (64 - 8 * u32::from(objects.context.sizeof_addr))
                && address != u64::MAX
        };
        match *layout {
            DataLayoutMessage::ChunkedV3 { b_tree_address, .. } if is_defined(b_tree_address) => {
                walk.old_tree(b_tree_address, None)?
            }
            DataLayoutMessage::ChunkedV4 {
                index_address: address,
                index_type,
                ref single_chunk_filter,
                ..
            } if is_defined(address) => match index_type {
                ChunkIndexType::SingleChunk => {
                    let filtered = single_chunk_filter.as_ref().map(|filter| Filtered {
                        len: filter.nbytes,
                        filter_mask: filter.filter_mask,
                    });
                    walk.add_numbered(0, address, filtered)?;
                }
                ChunkIndexType::Implicit => {
                    let counts = walk.largest_grid.iter().flatten().copied();
                    for number in 0..counts.fold(1, u64::saturating_mul) {
                        walk.add_numbered(
                            number,
                            address.saturating_add(number.saturating_mul(chunk_bytes.into())),
                            None,
                        )?;
                    }
                }
                ChunkIndexType::FixedArray => walk.fixed_array(address)?,
                ChunkIndexType::ExtensibleArray => walk.extensible_array(address)?,
                ChunkIndexType::BTreeV2 => walk.new_tree(address)?,
            },
            _ => {}
        }
        walk.index.runs.sort_unstable_by_key(|run| run.first);
        if walk.index.runs.windows(2).any(|pair| pair[0].first + pair[0].count > pair[1].first) {
            return invalid("a chunk is listed twice");
        }
        walk.index.runs.shrink_to_fit();
        Ok(walk.index)
    }

    fn number(&self, position: impl IntoIterator<Item = u64>) -> Option<u64> {
        position
            .into_iter()
            .zip(&self.grid)
            .try_fold(0, |number, (at, &count)| (at < count).then(|| number * count + at))
    }

    /// The chunk at `position` in the grid, if it is stored.
    pub fn find(&self, position: &[usize]) -> Option<Stored> {
        let number = self.number(position.iter().map(|&at| at as u64))?;
        let run = self.runs[..self.runs.partition_point(|run| run.first <= number)].last()?;
        let skipped = number - run.first;
        (skipped < run.count).then(|| Stored {
            offset: run.stored.offset + skipped * u64::from(run.stored.len),
            ..run.stored
        })
    }

    /// Whether any of the chunks at the positions in `cells` is stored.
    pub fn has_any(&self, cells: &Region) -> bool {
        let number = |position: &[usize]| self.number(position.iter().map(|&at| at as u64));
        cells.holds_any(&|first, last| {
            number(first).zip(number(last)).is_some_and(|(first, last)| {
                let next = self.runs.partition_point(|run| run.first + run.count <= first);
                self.runs.get(next).is_some_and(|run| run.first <= last)
            })
        })
    }

    /// The memory that the index takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.runs[..])
    }

    /// The length of the longest stored chunk.
    pub fn longest(&self) -> usize {
        self.runs.iter().map(|run| run.stored.len as usize).max().unwrap_or(0)
    }

    /// The share of the grid's chunks that are stored.
    pub fn stored_share(&self) -> f64 {
        let all: f64 = self.grid.iter().map(|&count| count as f64).product();
        if all == 0.0 {
            1.0
        } else {
            self.runs.iter().map(|run| run.count as f64).sum::<f64>() / all
        }
    }
}

impl Walk<'_> {
    /// Adds a chunk. `filtered` has its length and filter mask, if the dataset has filters.
    fn add(
        &mut self,
        position: impl IntoIterator<Item = u64>,
        address: u64,
        filtered: Option<Filtered>,
    ) -> FormatResult<()> {
        let plain = Filtered { len: self.chunk_bytes.into(), filter_mask: 0 };
        let Filtered { len, filter_mask } = filtered.unwrap_or(plain);
        let offset = self.objects.base.saturating_add(address);
        if self.allowance == 0 || offset.saturating_add(len) > self.objects.file.len() {
            return invalid("a chunk lies beyond the end of the file");
        }
        self.allowance -= 1;
        let Ok(len) = u32::try_from(len) else { return invalid("a chunk is larger than 4 GiB") };
        // A dataset that has shrunk may keep chunks outside its shape.
        let Some(number) = self.index.number(position) else { return Ok(()) };
        match self.index.runs.last_mut() {
            Some(run)
                if (run.first + run.count, run.stored.len, run.stored.filter_mask)
                    == (number, len, filter_mask)
                    && run.stored.offset + run.count * u64::from(len) == offset =>
            {
                run.count += 1;
            }
            _ => self.index.runs.push(Run {
                first: number,
                count: 1,
                stored: Stored { offset, len, filter_mask },
            }),
        }
        Ok(())
    }

    /// Adds a chunk by its number in the largest grid, where an unlimited axis is the slowest.
    fn add_numbered(
        &mut self,
        mut number: u64,
        address: u64,
        filtered: Option<Filtered>,
    ) -> FormatResult<()> {
        let mut position = Dims::from_elem(0, self.largest_grid.len());
        for (at, count) in position.iter_mut().zip(&self.largest_grid).rev() {
            if let Some(count) = count.map(|count| count.max(1)) {
                *at = number % count;
                number /= count;
            }
        }
        if let Some(unlimited) = self.largest_grid.iter().position(Option::is_none) {
            position[unlimited] = number;
        }
        self.add(position, address, filtered)
    }
}
