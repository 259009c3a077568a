//! Rows of floats times quantized weights.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use einstream_kernels::{Layer, Resources, Team, Weights, multiply_layer};
use einstream_tensor::{Allocation, Encoded, LineCodes, LineFormat, LineParts, Rotation};
use fastrand::Rng;

use crate::guarded::{Flush, Guarded};
use crate::{seeds, sets};

/// Random weights, which are stored just as the kernels ask for them.
struct RandomLines {
    format: LineFormat,
    lines: usize,
    codes: Guarded,
    scales: Vec<f32>,
    offsets: Vec<f32>,
    kept: Vec<f32>,
    prepared: OnceLock<Allocation>,
}

// SAFETY: nothing writes to the guarded pages after they are filled.
#[allow(unsafe_code, reason = "guarded memory holds a raw pointer")]
unsafe impl Send for RandomLines {}
// SAFETY: likewise.
#[allow(unsafe_code, reason = "guarded memory holds a raw pointer")]
unsafe impl Sync for RandomLines {}

/// An orthonormal map that is its own inverse.
fn mirror(line: &mut [f32]) {
    line.chunks_mut(32).for_each(<[f32]>::reverse);
}

fn signed(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 0.8).collect()
}

fn random_format(rng: &mut Rng) -> LineFormat {
    let len = if rng.bool() { 32 * rng.usize(1..20) } else { rng.usize(32..700) };
    let mut format = LineFormat {
        len,
        coded_len: len,
        group: [len, 32, 64, 96, 320][rng.usize(..5)].min(len),
        codes: LineCodes::Bytes { is_signed: rng.bool() },
        has_offsets: rng.bool(),
        is_exact: true,
        kept: Arc::default(),
    };
    match rng.u8(..4) {
        0 => format.group = 16,
        1 => {
            let is_alternating = rng.bool() || !len.is_multiple_of(32);
            format.codes = LineCodes::Nibbles { is_signed: rng.bool(), is_alternating };
        }
        2 => {
            let narrow = 1 << rng.usize(1..7);
            let sizes =
                |count: usize| (0..count).map(|i| (i as f32 + 0.5) / count as f32).collect();
            format.coded_len = len.next_multiple_of(32);
            let last_len = (format.coded_len - 1) % 256 + 1;
            let wide_len = 16 * rng.usize(..16);
            format.codes = LineCodes::Rotated(Arc::new(Rotation {
                rotate: mirror,
                wide_sizes: sizes(2 * narrow),
                narrow_sizes: sizes(narrow),
                wide_len,
                last_wide_len: wide_len * last_len / 256 / 16 * 16,
            }));
            format.group = 256;
            format.has_offsets = false;
        }
        _ => {}
    }
    if rng.u8(..3) == 0 {
        format.kept = (0..len).filter(|_| rng.u8(..100) == 0).collect();
    }
    format
}

/// The table that the rotated code at `position` picks from.
fn sizes_at<'r>(rotation: &'r Rotation, format: &LineFormat, position: usize) -> &'r [f32] {
    let is_last = position / 256 == (format.coded_len - 1) / 256;
    let wide_len = if is_last { rotation.last_wide_len } else { rotation.wide_len };
    if position % 256 < wide_len { &rotation.wide_sizes } else { &rotation.narrow_sizes }
}

impl RandomLines {
    fn new(rng: &mut Rng) -> Self {
        let format = random_format(rng);
        let lines = rng.usize(1..150);
        let mut codes = Guarded::filled(lines * format.code_bytes(), 0, Flush::random(rng));
        rng.fill(&mut codes);
        if let LineCodes::Rotated(rotation) = &format.codes {
            for (at, code) in codes.iter_mut().enumerate() {
                *code &=
                    0x80 | (sizes_at(rotation, &format, at % format.coded_len).len() - 1) as u8;
            }
        }
        // Whatever the codes, the weights are about 1 in size.
        let most = match format.codes {
            LineCodes::Bytes { .. } => 128.0,
            LineCodes::Nibbles { .. } => 8.0,
            LineCodes::Rotated(_) => 1.0,
        };
        let groups = lines * format.groups();
        Self {
            scales: signed(rng, groups).iter().map(|scale| scale / most).collect(),
            offsets: if format.has_offsets { signed(rng, groups) } else { vec![0.0; groups] },
            kept: signed(rng, lines * format.kept.len()),
            format,
            lines,
            codes,
            prepared: OnceLock::new(),
        }
    }

    fn level(&self, line: usize, position: usize) -> f32 {
        let codes = &self.codes[line * self.format.code_bytes()..];
        match &self.format.codes {
            LineCodes::Bytes { is_signed: true } => f32::from(codes[position] as i8),
            LineCodes::Bytes { is_signed: false } => f32::from(codes[position]) - 128.0,
            &LineCodes::Nibbles { is_signed, is_alternating } => {
                let (byte, half) = if is_alternating {
                    (position / 2, position % 2)
                } else {
                    (position / 32 * 16 + position % 16, position / 16 % 2)
                };
                let nibble = codes[byte] >> (4 * half) & 15;
                f32::from(if is_signed { nibble ^ 8 } else { nibble }) - 8.0
            }
            LineCodes::Rotated(rotation) => {
                let code = codes[position];
                let size = sizes_at(rotation, &self.format, position)[usize::from(code & 0x7f)];
                if code < 0x80 { size } else { -size }
            }
        }
    }

    fn decoded(&self, line: usize) -> Vec<f32> {
        let format = &self.format;
        let value = |position: usize| {
            let group = line * format.groups() + position / format.group;
            self.level(line, position) * self.scales[group] + self.offsets[group]
        };
        let mut values: Vec<f32> = (0..format.coded_len).map(value).collect();
        if matches!(format.codes, LineCodes::Rotated(_)) {
            mirror(&mut values);
        }
        for (&position, &kept) in format.kept.iter().zip(&self.kept[line * format.kept.len()..]) {
            values[position] = kept;
        }
        values.truncate(format.len);
        values
    }
}

impl Encoded for RandomLines {
    fn count(&self) -> usize {
        self.lines * self.format.len
    }

    fn decode_f32(&self, _: usize, _: &mut [f32]) {
        panic!("the kernels must not go through floats");
    }

    fn decode_f64(&self, _: usize, _: &mut [f64]) {
        panic!("the kernels must not go through floats");
    }

    fn line_format(&self) -> Option<&LineFormat> {
        Some(&self.format)
    }

    fn lines(&self, lines: Range<usize>, into: LineParts<'_>) -> Option<&[u8]> {
        let of_lines = |each: usize| lines.start * each..lines.end * each;
        into.scales.copy_from_slice(&self.scales[of_lines(self.format.groups())]);
        into.offsets.copy_from_slice(&self.offsets[of_lines(self.format.groups())]);
        into.kept.copy_from_slice(&self.kept[of_lines(self.format.kept.len())]);
        Some(&self.codes[of_lines(self.format.code_bytes())])
    }

    fn prepared(&self) -> Option<&OnceLock<Allocation>> {
        Some(&self.prepared)
    }
}

#[test]
fn layers() {
    let mut prepared_count = 0;
    for seed in seeds(120) {
        let rng = &mut Rng::with_seed(seed);
        let weights = RandomLines::new(rng);
        let RandomLines { lines, format: LineFormat { len, .. }, .. } = weights;
        let row_count = if seed % 12 == 0 { rng.usize(85..100) } else { rng.usize(1..14) };
        let mut rows = signed(rng, row_count * len);
        // An outlier stays in floats. A true rotation would spread it out instead.
        if !matches!(weights.format.codes, LineCodes::Rotated(_)) {
            rows[rng.usize(..len)] *= 40.0;
        }
        let bias = if rng.bool() { signed(rng, lines) } else { Vec::new() };
        let decoded: Vec<Vec<f32>> = (0..lines).map(|line| weights.decoded(line)).collect();
        let exact = |at: usize| {
            let terms = rows[at / lines * len..].iter().zip(&decoded[at % lines]);
            let sum: f64 = terms.map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
            sum + f64::from(bias.get(at % lines).copied().unwrap_or(0.0))
        };
        let expected: Vec<f64> = (0..row_count * lines).map(exact).collect();

        for (set, is_rounded) in sets().flat_map(|set| [(set, false), (set, true)]) {
            // These bytes are NaNs.
            let mut bytes =
                Guarded::filled(size_of::<f32>() * expected.len(), 0xff, Flush::random(rng));
            let found: &mut [f32] = bytemuck::cast_slice_mut(&mut bytes);
            let mut team = Team::default();
            team.spare_bytes = if rng.u8(..6) == 0 { usize::MAX } else { 0 };
            let resources = Resources {
                team: &mut team,
                threads: rng.usize(1..4),
                workspace: &mut Guarded::filled(1 << 20, 0xff, Flush::random(rng)),
                watch: &|_| true,
            };
            let weights = Weights::Held(&weights);
            let layer = Layer { rows: &rows, weights, lines, bias: &bias, is_rounded };
            assert!(multiply_layer(set, &layer, found, resources));
            // Each term is about 1 in size, and a rounded one is off by up to a hundredth.
            let bound = (len as f64).sqrt() * if is_rounded { 0.04 } else { 2e-5 };
            for (&found, &expected) in found.iter().zip(&expected) {
                let is_close = (f64::from(found) - expected).abs() <= bound;
                let name = set.name();
                assert!(
                    is_close,
                    "seed {seed} on {name}, rounded {is_rounded}: {found} for {expected}"
                );
            }
        }
        prepared_count += usize::from(weights.prepared.get().is_some());
    }
    assert!(prepared_count > 0);
}
