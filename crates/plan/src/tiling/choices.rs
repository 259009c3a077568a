//! The tile extents that the search may give a label.

use einstream_tensor::{ArrayInfo, Medium};

use super::Tree;
use crate::term::Label;

/// From one choice to the next, the number of tiles grows by itself divided by this. A finer ladder
/// fills the budget more closely, and takes longer to search.
const COUNT_GROWTH_DIVISOR: usize = 6;

/// Even tiles are rounded up to a multiple of this, so that their rows are whole vectors.
const ALIGNMENT: usize = 8;
/// Shorter tiles than this are not rounded, which would make them too uneven.
const MIN_ALIGNED_TILE: usize = 64;

/// The tile extents for `label`, largest first. They cut it evenly, or at the edges of an array's
/// chunks, or into powers of two. The first is the whole extent.
pub fn tile_choices(tree: &Tree, label: Label) -> Vec<usize> {
    let extent = tree.extents[label];
    let mut chunks: Vec<usize> =
        tree.loads().filter_map(|load| chunk_along(&load.info, &load.axes, label)).collect();
    chunks.extend(chunk_along(&tree.target, &tree.target_axes, label));

    let mut tiles = vec![extent, 1];
    let mut count = 2;
    while count < extent {
        let even = extent.div_ceil(count);
        tiles.push(if even >= MIN_ALIGNED_TILE { even.next_multiple_of(ALIGNMENT) } else { even });
        tiles.extend(chunks.iter().map(|&chunk| even.next_multiple_of(chunk.max(1))));
        tiles.push(1 << even.ilog2());
        count += count.div_ceil(COUNT_GROWTH_DIVISOR);
    }

    let least = least_tile(tree, label);
    for tile in &mut tiles {
        *tile = tile.next_multiple_of(least).min(extent);
    }
    tiles.sort_unstable_by(|a, b| b.cmp(a));
    tiles.dedup();
    tiles
}

/// The least tile extent for `label`, of which all others but the whole are multiples. It is 1 unless
/// the target is compressed: such a chunk is written whole, and so must lie within one tile.
/// A summary's slots are never cut.
pub fn least_tile(tree: &Tree, label: Label) -> usize {
    if tree.terms.iter().any(|term| term.slot_label() == Some(label)) {
        return tree.extents[label];
    }
    match chunk_along(&tree.target, &tree.target_axes, label) {
        Some(chunk) if tree.target.medium == Medium::Coded => chunk.min(tree.extents[label]),
        _ => 1,
    }
}

/// The extent of an array's chunks along `label`, if it has chunks and that label.
fn chunk_along(info: &ArrayInfo, axes: &[Option<Label>], label: Label) -> Option<usize> {
    let chunk = info.chunks.as_ref()?;
    let axis = axes.iter().position(|&axis| axis == Some(label))?;
    Some(chunk[axis])
}
