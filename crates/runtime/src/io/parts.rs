//! How a box is cut into parts, so that several I/O threads can move it together.

use einstream_plan::MIN_PART_BYTES;
use einstream_tensor::{ArrayInfo, Link, Medium, Region};

/// A tile is moved in parts of at most about this size. A run can stop only between parts, and a disk
/// moves this much in some tens of milliseconds.
const PART_BYTES: usize = 8 << 20;

/// So many threads share the encoding of what is uploaded, even if none is then left to read.
const MIN_UPLOADING_THREADS: usize = 2;

/// Which cuts are allowed. None goes through a chunk, so that none is decoded twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cuts {
    /// Only those that leave each part one run of bytes in the tile's buffer.
    Contiguous,
    /// Those, and any between compressed chunks.
    AnyAxis,
}

/// Cuts a box of an array into parts for `threads` threads, from its slowest axis on.
pub fn parts(region: &Region, info: &ArrayInfo, threads: usize, cuts: Cuts) -> Vec<Region> {
    let bytes = region.len() * info.dtype.size();
    let wanted = bytes.div_ceil(PART_BYTES).next_multiple_of(threads.max(1));
    cut(region, info, wanted, cuts)
}

/// The same for reading from a server. A thread has many requests in flight, and can be stopped while it waits.
/// So the threads had better be spread over the tiles.
pub fn parts_on_server(region: &Region, info: &ArrayInfo, threads: usize) -> Vec<Region> {
    cut(region, info, threads.div_ceil(Link::TILES_IN_FLIGHT), Cuts::Contiguous)
}

/// The parts in which a unit is written. Those for a server leave one thread free: it takes long to answer,
/// and meanwhile the next unit's reads would wait.
pub fn parts_to_write(region: &Region, info: &ArrayInfo, threads: usize) -> Vec<Region> {
    if info.link.is_some() && threads > MIN_UPLOADING_THREADS {
        return cut(region, info, threads - 1, Cuts::AnyAxis);
    }
    parts(region, info, threads, Cuts::AnyAxis)
}

fn cut(region: &Region, info: &ArrayInfo, wanted: usize, cuts: Cuts) -> Vec<Region> {
    let mut count = wanted.min(region.len() * info.dtype.size() / MIN_PART_BYTES);
    if count <= 1 {
        return vec![region.clone()];
    }
    let cuts_any_axis = cuts == Cuts::AnyAxis && info.medium == Medium::Coded;
    let mut cell = info.shape.clone();
    let has_whole_pairs =
        info.paired_axes.iter().all(|&axis| region.shape[axis] == info.shape[axis]);
    for &axis in info.order.iter().filter(|&&axis| region.shape[axis] > 1) {
        // Parts of a pair would each read the mirror images of the others.
        if has_whole_pairs && info.paired_axes.contains(&axis) {
            break;
        }
        let chunk_extent = info.chunks.as_ref().map_or(1, |chunks| chunks[axis]);
        cell[axis] = region.shape[axis].div_ceil(count).next_multiple_of(chunk_extent);
        count /= region.shape[axis].div_ceil(cell[axis]);
        if count <= 1 || (cell[axis] > 1 && !cuts_any_axis) {
            break;
        }
    }
    region.pieces(&cell).collect()
}

#[cfg(test)]
mod tests {
    use einstream_tensor::DType;

    use super::*;

    fn shapes(parts: Vec<Region>) -> Vec<Vec<usize>> {
        parts.into_iter().map(|part| part.shape.to_vec()).collect()
    }

    #[test]
    fn a_tile_one_chunk_high_is_cut_across() {
        let chunks = Some([256, 256][..].into());
        let info = ArrayInfo { chunks, ..ArrayInfo::new(DType::F64, &[4096, 2048], Medium::Coded) };
        let tile = &Region::new(&[512, 0], &[256, 2048]);
        assert_eq!(shapes(parts(tile, &info, 4, Cuts::AnyAxis)), [[256, 512]; 4]);
        assert_eq!(shapes(parts(tile, &info, 4, Cuts::Contiguous)), [[256, 2048]]);
    }

    #[test]
    fn a_short_slowest_axis_does_not_limit_the_parts() {
        let info = ArrayInfo::new(DType::F64, &[2, 1 << 18], Medium::Plain);
        let whole = &Region::whole(&info.shape);
        assert_eq!(shapes(parts(whole, &info, 8, Cuts::Contiguous)), [[1, 1 << 16]; 8]);
    }
}
