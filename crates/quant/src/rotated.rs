//! The rotated format. A block is taken to a Hadamard basis, where any data is nearly normal, and
//! coded along the best path of an eight-state trellis (Marcellin and Fischer, 1990). That has a
//! fifth less error than the best codebook for single values.
//!
//! A code of b bits picks among 2^(b+1) levels. Its lowest bit, with those of the three codes
//! before it, picks every fourth level; its other bits pick one of those.

use std::ops::Range;

use einstream_tensor::Rotation;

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
pub struct Curve {
    a: f32,
    b: f32,
    count: f32,
}

impl Curve {
    #[inline(always)]
    pub fn new(bits: usize) -> Self {
        let [a, b] = CURVES[bits.min(CURVES.len()) - 1];
        Self { a, b, count: (2 << bits) as f32 }
    }

    #[inline(always)]
    pub fn level(self, index: f32) -> f32 {
        let u = (2.0 * index + 1.0) / self.count - 1.0;
        self.a * u / (1.0 - self.b * u * u).sqrt()
    }

    /// The inverse of [`Self::level`].
    #[inline(always)]
    pub fn index(self, value: f32) -> f32 {
        (value / (self.a * self.a + self.b * value * value).sqrt() + 1.0) * self.count / 2.0 - 0.5
    }

    /// Which of the levels of a `subset` is nearest to `index`.
    #[inline(always)]
    pub fn pick(self, index: f32, subset: f32) -> f32 {
        ((index - subset) / 4.0 + 0.5).floor().max(0.0).min(self.count / 4.0 - 1.0)
    }
}

/// A block's length is a multiple of this.
pub const UNIT: usize = 32;

/// The kernels for layers look up sizes by 7 bits.
const MAX_TABLED_BITS: usize = 7;

/// One block of codes. Only the last of a row may be shorter than [`BLOCK`].
#[derive(Clone, Copy)]
pub struct Block {
    pub len: usize,
    pub rate: usize,
}

/// Which quarter of the levels a code picks from, given the lowest bits of it and the three before.
#[inline(always)]
pub const fn subset(code: usize, [first, second, third]: [usize; 3]) -> usize {
    2 * ((code ^ first ^ third) & 1) + (second & 1)
}

/// The Walsh–Hadamard transform of each `N` values, which is its own inverse.
#[inline(always)]
fn hadamard_by<const N: usize>(values: &mut [f32]) {
    let gain = 1.0 / (N as f32).sqrt();
    for block in values.as_chunks_mut::<N>().0 {
        // Each pass moves the index's lowest bit to the top, so after the last all are in place.
        for _ in 0..N.ilog2() {
            let old = *block;
            for i in 0..N / 2 {
                block[i] = old[2 * i] + old[2 * i + 1];
                block[i + N / 2] = old[2 * i] - old[2 * i + 1];
            }
        }
        block.iter_mut().for_each(|value| *value *= gain);
    }
}

/// The transform of a block, in pieces of the largest power of two that divides its length.
#[inline(always)]
fn hadamard(block: &mut [f32]) {
    match block.len().trailing_zeros() {
        5 => hadamard_by::<32>(block),
        6 => hadamard_by::<64>(block),
        7 => hadamard_by::<128>(block),
        _ => hadamard_by::<BLOCK>(block),
    }
}

/// Signs whose own transform is flat, so that a constant block is spread out too.
#[inline(always)]
fn flip(block: &mut [f32]) {
    const SIGNS: [f32; BLOCK] = {
        let mut signs = [1.0; BLOCK];
        let mut i = 0;
        while i < BLOCK {
            signs[i] -= 2.0 * ((i & i >> 4).count_ones() % 2) as f32;
            i += 1;
        }
        signs
    };
    block.iter_mut().zip(&SIGNS).for_each(|(value, sign)| *value *= sign);
}

/// Takes whole blocks to the basis that they are coded in. That keeps all dot products.
pub fn rotate(values: &mut [f32]) {
    crate::vectorised(
        #[inline(always)]
        || {
            for block in values.chunks_mut(BLOCK) {
                flip(block);
                hadamard(block);
            }
        },
    );
}

/// The number of the level that each of `codes` picks.
#[inline(always)]
fn indices(codes: &[u16; BLOCK]) -> [u16; BLOCK] {
    let mut history = [0; BLOCK + 3];
    let mut indices = [0; BLOCK];
    history[3..].copy_from_slice(codes);
    for i in 0..BLOCK {
        let [third, second, first, code] = [0, 1, 2, 3].map(|back| usize::from(history[i + back]));
        indices[i] = (4 * (code >> 1) + subset(code, [first, second, third])) as u16;
    }
    indices
}

impl Block {
    /// How many of its codes have one bit more than the others.
    fn wide_len(self) -> usize {
        self.rate % 16 * self.len / 16 / 16 * 16
    }

    /// Its runs that have one width, with their bits: the wider codes come first.
    #[inline(always)]
    pub fn runs(self) -> [(Range<usize>, usize); 2] {
        let wide = self.wide_len();
        [(0..wide, self.rate / 16 + 1), (wide..self.len, self.rate / 16)]
    }

    /// Bytes of its codes.
    pub fn bytes(self) -> usize {
        (self.len * (self.rate / 16) + self.wide_len()) / 8
    }

    /// The levels that `codes` stand for.
    #[inline(always)]
    fn levels(self, codes: &[u16; BLOCK]) -> [f32; BLOCK] {
        let indices = indices(codes);
        let mut levels = [0.0; BLOCK];
        for (run, bits) in self.runs() {
            let curve = Curve::new(bits);
            for (level, &index) in levels[run.clone()].iter_mut().zip(&indices[run]) {
                *level = curve.level(index.into());
            }
        }
        levels
    }

    /// The codes at the start of `bytes`.
    #[inline(always)]
    pub fn codes(self, mut bytes: &[u8]) -> [u16; BLOCK] {
        let mut codes = [0; BLOCK];
        for (run, bits) in self.runs() {
            bits::unpack(bytes, 0, bits, &mut codes[run.clone()]);
            bytes = &bytes[run.len() * bits / 8..];
        }
        codes
    }

    /// Packs `codes` at the start of `bytes`.
    #[inline(always)]
    pub fn pack(self, codes: &[u16; BLOCK], mut bytes: &mut [u8]) {
        for (run, bits) in self.runs() {
            let run_bytes = bytes.split_off_mut(..run.len() * bits / 8).unwrap_or_default();
            bits::pack(&codes[run], bits, run_bytes);
        }
    }

    /// The values at the start of `bytes`, before their scale.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8]) -> [f32; BLOCK] {
        let mut block = self.levels(&self.codes(bytes));
        hadamard(&mut block[..self.len]);
        flip(&mut block);
        block
    }

    /// What the kernels for layers need to know of lines whose last block this is, if they can take them.
    pub fn rotation(self) -> Option<Rotation> {
        let sizes = |bits: usize| -> Vec<f32> {
            let curve = Curve::new(bits);
            (1 << bits..2 << bits).map(|index| curve.level(index as f32)).collect()
        };
        let wide_bits = self.rate.div_ceil(16);
        (wide_bits <= MAX_TABLED_BITS).then(|| Rotation {
            rotate,
            wide_sizes: sizes(wide_bits),
            narrow_sizes: sizes(self.rate / 16),
            wide_len: Self { len: BLOCK, ..self }.wide_len(),
            last_wide_len: self.wide_len(),
        })
    }

    /// The levels in `bytes`, each as a sign bit and the number of its size in that [`Rotation`].
    #[inline(always)]
    pub fn signs_and_sizes(self, bytes: &[u8], into: &mut [u8]) {
        let indices = indices(&self.codes(bytes));
        for (run, bits) in self.runs() {
            let half = 1 << bits;
            for (to, &index) in into[run.clone()].iter_mut().zip(&indices[run]) {
                *to = if index < half { 0x80 | (half - 1 - index) } else { index - half } as u8;
            }
        }
    }

    /// Codes `values`, filled up with zeros, into `bytes`. Returns the best scale for them.
    #[inline(always)]
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) -> f32 {
        let mut block = [0.0; BLOCK];
        block[..values.len()].copy_from_slice(values);
        let squares: f64 = block.iter().map(|&x| f64::from(x).powi(2)).sum();
        let size = (squares / self.len as f64).sqrt();
        if size == 0.0 {
            bytes[..self.bytes()].fill(0);
            return 0.0;
        }
        block.iter_mut().for_each(|value| *value = (f64::from(*value) / size) as f32);
        flip(&mut block);
        hadamard(&mut block[..self.len]);

        // By subset: its nearest level to each value, and the squared distance.
        let mut picks = [[0.0; BLOCK]; 4];
        let mut costs = [[0.0; BLOCK]; 4];
        for (run, bits) in self.runs() {
            let curve = Curve::new(bits);
            for i in run {
                let index = curve.index(block[i]);
                for subset in 0..4 {
                    let pick = curve.pick(index, subset as f32);
                    picks[subset][i] = pick;
                    costs[subset][i] = (curve.level(4.0 * pick + subset as f32) - block[i]).powi(2);
                }
            }
        }
        // A state is the lowest bits of the last three codes, the latest in its own lowest bit.
        let mut totals = [f32::INFINITY; 8];
        let mut came_from_upper = [[false; 8]; BLOCK];
        totals[0] = 0.0;
        for (i, choices) in came_from_upper.iter_mut().enumerate().take(self.len) {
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
        for i in (0..self.len).rev() {
            let third = usize::from(came_from_upper[i][state]);
            codes[i] = (picks[subset(state, [state >> 1, state >> 2, third])][i] as u16) << 1
                | state as u16 & 1;
            state = state >> 1 | third << 2;
        }
        self.pack(&codes, bytes);
        let pairs = self
            .levels(&codes)
            .into_iter()
            .zip(block)
            .map(|(level, value)| (f64::from(level), f64::from(value)));
        let (along, squares) = pairs.fold((0.0, 0.0), |(along, squares), (level, value)| {
            (along + level * value, squares + level * level)
        });
        (size * along / squares) as f32
    }
}
