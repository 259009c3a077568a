//! The micro-kernel of Winograd's transform. Its sums are short, so it does all sixteen points in one
//! call, on filters that lie in the order that it reads them.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX2 has the kernel"))]

use std::marker::PhantomData;

use super::winograd::{POINTS, TILES};
use crate::address::Address;
use crate::isa::{MultiplyAdd, Routine, prefetch};
use crate::product::add_products;

/// Filters in a strip.
pub const ROWS: usize = 6;

/// How far ahead filters are asked for: they are read once for each panel, from far away.
const AHEAD_BYTES: usize = 768;

/// A strip of filters times a panel of tiles. All elements are words.
pub struct Strip {
    /// Words of channels.
    pub depth: usize,
    /// By point, word and filter.
    pub filters: Address,
    /// By point, word and tile, with `point_bytes` from one point to the next.
    pub tiles: Address,
    pub point_bytes: usize,
    /// How many of the tiles count.
    pub count: usize,
    /// By point, filter and tile.
    pub sums: Address,
}

/// Computes a [`Strip`] in vectors of half a panel.
pub struct Points<V>(PhantomData<V>);

impl<V: MultiplyAdd> Routine for Points<V> {
    type Arguments = Strip;

    #[inline(always)]
    unsafe fn run(strip: &Strip) {
        const { assert!(2 * V::LANES == TILES) };
        // SAFETY: passed on to the caller.
        unsafe {
            if strip.count > V::LANES { multiply::<V, 2>(strip) } else { multiply::<V, 1>(strip) }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
unsafe fn multiply<V: MultiplyAdd, const NV: usize>(strip: &Strip) {
    let Strip { depth, mut filters, tiles, point_bytes, sums: to, .. } = *strip;
    // SAFETY: the caller vouches for the arrays that `Strip` describes.
    unsafe {
        for point in 0..POINTS {
            let mut sums = [[V::zero(); NV]; ROWS];
            let mut from = tiles.add(point * point_bytes);
            for _ in 0..depth {
                prefetch(filters.add(AHEAD_BYTES));
                add_products(&mut sums, &std::array::from_fn(|i| filters.add(4 * i)), 0, from);
                (filters, from) = (filters.add(4 * ROWS), from.add(4 * TILES));
            }
            for i in 0..ROWS {
                for v in 0..NV {
                    sums[i][v].store(to.add(4 * ((point * ROWS + i) * TILES + v * V::LANES)));
                }
            }
        }
    }
}
