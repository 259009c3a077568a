//! What it costs to move all of an array once, a tile at a time.

use einstream_tensor::{ArrayInfo, Dims, Layout, Medium};

use crate::machine::Machine;

/// A request to the disk costs as much as this many writes to the page cache.
const REQUEST_ACCESSES: f64 = 10.0;

/// One pass over an array.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    /// Bytes that move, with those that come along unwanted.
    pub bytes: f64,
    pub seconds: f64,
}

/// The pass over `info` in boxes of `tile`. Reads skip small gaps by reading them; writes cannot.
pub fn transfer(info: &ArrayInfo, tile: &[usize], is_write: bool, machine: &Machine) -> Transfer {
    let size = info.dtype.size();
    let chunks = info.chunks.as_ref().unwrap_or(&info.shape);
    // Each axis is cut wherever a tile or a chunk ends.
    let cuts = |axis: usize| {
        let (extent, tile, chunk) = (info.shape[axis], tile[axis], chunks[axis].max(1));
        if chunk >= extent {
            return extent.div_ceil(tile);
        }
        extent.div_ceil(tile) + extent.div_ceil(chunk) - extent.div_ceil(lcm(tile, chunk))
    };
    let cuts: Dims<usize> = (0..tile.len()).map(cuts).collect();
    let pieces: f64 = cuts.iter().map(|&count| count as f64).product();
    let access = machine.access_nanoseconds as f64 * 1e-9 * if is_write { 10.0 } else { 1.0 };
    let disk = if is_write { machine.write_bytes_per_second } else { machine.disk_bytes_per_second }
        as f64;
    if info.medium == Medium::Coded {
        let bytes = match &info.chunks {
            Some(chunks) => {
                pieces * chunks.iter().map(|&c| c as f64).product::<f64>() * size as f64
            }
            None => info.bytes(),
        };
        let decode = (machine.decode_bytes_per_second * machine.threads as u64) as f64;
        return Transfer { bytes, seconds: bytes / disk + bytes / decode + 4.0 * pieces * access };
    }

    // A scratch file has no layout yet: it will be chunked like the tiles that are written.
    let chunks =
        if is_write && info.layout.is_none() && info.chunks.is_none() { tile } else { chunks };
    let mut piece =
        info.layout.clone().unwrap_or_else(|| Layout::dense(info.dtype, chunks, &info.order));
    for axis in 0..tile.len() {
        piece.shape[axis] = info.shape[axis].div_ceil(cuts[axis]);
    }
    let len: f64 = piece.shape.iter().map(|&extent| extent as f64).product();
    let (slower, span) = piece.spans();
    let spans: f64 = slower.iter().map(|&axis| piece.shape[axis] as f64).product();
    let run = piece.run_bytes() as f64;
    if info.medium == Medium::Memory {
        // A short run wastes the rest of its cache lines, and the prefetcher's start.
        let bandwidth = machine.memory_bytes_per_second as f64 * machine.threads as f64;
        return Transfer { bytes: 0.0, seconds: info.bytes() * (1.0 + 256.0 / run) / bandwidth };
    }
    let (bytes, accesses) = match is_write {
        true => (info.bytes(), info.bytes() / run),
        false => (
            info.bytes() * spans * span as f64 / (len * size as f64),
            info.bytes() / size as f64 / len * spans,
        ),
    };
    // Codes and their scales are read apart, and decoded.
    let (stored, decoded) =
        (bytes * info.stored_ratio(), f64::from(info.encoded_millibytes.is_some()));
    let decoding =
        decoded * (bytes / machine.memory_bytes_per_second as f64 + 3.0 * accesses * access);
    // Parts of a chunk reach the disk at different times, each as a request of its own.
    let whole = |axis: usize| info.shape[axis].div_ceil(chunks[axis].max(1)) as f64;
    let requests = match is_write && info.chunks.is_some() {
        true => pieces - (0..tile.len()).map(whole).product::<f64>(),
        false => 0.0,
    };
    let seconds = stored / disk + (accesses + REQUEST_ACCESSES * requests) * access + decoding;
    Transfer { bytes: stored, seconds }
}

fn lcm(a: usize, b: usize) -> usize {
    let (mut x, mut y) = (a, b);
    while y != 0 {
        (x, y) = (y, x % y);
    }
    (a / x).saturating_mul(b)
}
