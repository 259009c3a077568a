//! The rotated format. A block is taken to a Hadamard basis, where any data is nearly normal, and
//! coded along the best path of an eight-state trellis (Marcellin and Fischer, 1990). That has a
//! fifth less error than the best codebook for single values.
//!
//! A code of b bits picks among 2^(b+1) levels. Its lowest bit, with those of the three codes
//! before it, picks every fourth level; its other bits pick one of those.

use crate::bits;

/// Elements in a block.
pub const BLOCK: usize = 256;

/// The rate is counted in sixteenths of a bit, within this range.
pub const RATES: std::ops::RangeInclusive<usize> = 16..=240;

/// From this rate on, the rounding of a 16-bit scale would show, so scales have 32 bits.
pub const FINE_RATE: usize = 8 * 16;

/// By bits from 1: `a` and `b` in the levels `a·u / √(1 − b·u²)`, for `u` evenly spread over ±1.
/// The first eight were fitted to normal data. The rest reach further into its tails, and wider
/// codes use the last.
pub const CURVES: [[f32; 2]; 12] = [
    [1.45, 0.31],
    [1.5, 0.66],
    [1.58, 0.73],
    [1.61, 0.78],
    [1.57, 0.84],
    [1.62, 0.85],
    [1.6, 0.86],
    [1.61, 0.87],
    [1.63, 0.9],
    [1.66, 0.92],
    [1.68, 0.94],
    [1.7, 0.96],
];

/// The levels for codes of some width.
#[derive(Clone, Copy)]
struct Curve {
    a: f32,
    b: f32,
    count: f32,
}

impl Curve {
    #[inline(always)]
    fn new(bits: usize) -> Self {
        let [a, b] = CURVES[bits.min(CURVES.len()) - 1];
        Self { a, b, count: (2 << bits) as f32 }
    }

    #[inline(always)]
    fn level(self, index: f32) -> f32 {
        let u = (2.0 * index + 1.0) / self.count - 1.0;
        self.a * u / (1.0 - self.b * u * u).sqrt()
    }

    /// The inverse of [`Self::level`].
    #[inline(always)]
    fn index(self, value: f32) -> f32 {
        (value / (self.a * self.a + self.b * value * value).sqrt() + 1.0) * self.count / 2.0 - 0.5
    }
}

/// The runs of a block that have one width: the wider codes come first.
#[inline(always)]
fn runs(rate: usize) -> [(std::ops::Range<usize>, usize); 2] {
    let wide = rate % 16 * 16;
    [(0..wide, rate / 16 + 1), (wide..BLOCK, rate / 16)]
}

/// Which quarter of the levels a code picks from, given the lowest bits of it and the three before.
#[inline(always)]
const fn subset(code: usize, [first, second, third]: [usize; 3]) -> usize {
    2 * ((code ^ first ^ third) & 1) + (second & 1)
}

/// The Walsh–Hadamard transform, which is its own inverse.
#[inline(always)]
fn hadamard(block: &mut [f32; BLOCK]) {
    // Each pass moves the index's lowest bit to the top, so after eight all are in place.
    for _ in 0..BLOCK.ilog2() {
        let old = *block;
        for i in 0..BLOCK / 2 {
            (block[i], block[i + BLOCK / 2]) =
                (old[2 * i] + old[2 * i + 1], old[2 * i] - old[2 * i + 1]);
        }
    }
    block.iter_mut().for_each(|value| *value /= 16.0);
}

/// Signs whose own transform is flat, so that a constant block is spread out too.
#[inline(always)]
fn flip(block: &mut [f32; BLOCK]) {
    const SIGNS: [f32; BLOCK] = {
        let mut signs = [1.0; BLOCK];
        let mut i = 0;
        while i < BLOCK {
            signs[i] -= 2.0 * ((i & i >> 4).count_ones() % 2) as f32;
            i += 1;
        }
        signs
    };
    block.iter_mut().zip(SIGNS).for_each(|(value, sign)| *value *= sign);
}

/// The levels that `codes` stand for.
#[inline(always)]
fn levels(codes: &[u16; BLOCK], rate: usize) -> [f32; BLOCK] {
    let mut history = [0; BLOCK + 3];
    let mut levels = [0.0; BLOCK];
    history[3..].copy_from_slice(codes);
    for i in 0..BLOCK {
        let [third, second, first, code] = [0, 1, 2, 3].map(|back| usize::from(history[i + back]));
        levels[i] = (4 * (code >> 1) + subset(code, [first, second, third])) as i32 as f32;
    }
    for (run, bits) in runs(rate) {
        let curve = Curve::new(bits);
        levels[run].iter_mut().for_each(|level| *level = curve.level(*level));
    }
    levels
}

/// The codes in a block's `2 * rate` bytes.
#[inline(always)]
pub fn codes(mut bytes: &[u8], rate: usize) -> [u16; BLOCK] {
    let mut codes = [0; BLOCK];
    for (run, bits) in runs(rate) {
        bits::unpack(bytes, 0, bits, &mut codes[run.clone()]);
        bytes = &bytes[run.len() * bits / 8..];
    }
    codes
}

/// The block in `bytes`, before its scale.
#[inline(always)]
pub fn decode(bytes: &[u8], rate: usize) -> [f32; BLOCK] {
    let mut block = levels(&codes(bytes, rate), rate);
    hadamard(&mut block);
    flip(&mut block);
    block
}

/// Codes `values`, filled up with zeros, into `bytes`. Returns the best scale for them.
#[inline(always)]
pub fn encode(values: &[f32], rate: usize, mut bytes: &mut [u8]) -> f32 {
    let mut block = [0.0; BLOCK];
    block[..values.len()].copy_from_slice(values);
    let size = (block.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / BLOCK as f64).sqrt();
    if size == 0.0 {
        bytes.fill(0);
        return 0.0;
    }
    block.iter_mut().for_each(|value| *value = (f64::from(*value) / size) as f32);
    flip(&mut block);
    hadamard(&mut block);

    // By subset: its nearest level to each value, and the squared distance.
    let mut picks = [[0.0; BLOCK]; 4];
    let mut costs = [[0.0; BLOCK]; 4];
    for (run, bits) in runs(rate) {
        let curve = Curve::new(bits);
        for i in run {
            let index = curve.index(block[i]);
            for subset in 0..4 {
                let pick = ((index - subset as f32) / 4.0 + 0.5)
                    .floor()
                    .max(0.0)
                    .min(curve.count / 4.0 - 1.0);
                picks[subset][i] = pick;
                costs[subset][i] = (curve.level(4.0 * pick + subset as f32) - block[i]).powi(2);
            }
        }
    }
    // A state is the lowest bits of the last three codes, the latest in its own lowest bit.
    let mut totals = [f32::INFINITY; 8];
    let mut came_from_upper = [[false; 8]; BLOCK];
    totals[0] = 0.0;
    for (i, choices) in came_from_upper.iter_mut().enumerate() {
        let old = totals;
        for state in 0..8 {
            let by = |third: usize| {
                old[state >> 1 | third << 2]
                    + costs[subset(state, [state >> 1, state >> 2, third])][i]
            };
            let lower = by(0);
            let upper = by(1);
            (choices[state], totals[state]) =
                (upper < lower, if upper < lower { upper } else { lower });
        }
    }
    let mut state = (0..8).min_by(|&a, &b| totals[a].total_cmp(&totals[b])).unwrap_or(0);
    let mut codes = [0; BLOCK];
    for i in (0..BLOCK).rev() {
        let third = usize::from(came_from_upper[i][state]);
        codes[i] = (picks[subset(state, [state >> 1, state >> 2, third])][i] as u16) << 1
            | state as u16 & 1;
        state = state >> 1 | third << 2;
    }
    for (run, bits) in runs(rate) {
        let run_bytes = bytes.split_off_mut(..run.len() * bits / 8).unwrap_or_default();
        bits::pack(&codes[run], bits, run_bytes);
    }
    let pairs = levels(&codes, rate)
        .into_iter()
        .zip(block)
        .map(|(level, value)| (f64::from(level), f64::from(value)));
    let (along, squares) = pairs.fold((0.0, 0.0), |(along, squares), (level, value)| {
        (along + level * value, squares + level * level)
    });
    (size * along / squares) as f32
}
