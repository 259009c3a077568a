//! A panel is 16 lines of weights, side by side.
//!
//! A *word* is 4 bytes of one line's codes. A *step* is the same word of all 16 lines, which is one cache
//! line and one vector of AVX-512. The depth is cut into *segments* that have one scale.
//!
//! ```text
//! | scales: 16 a segment | offsets, if any | codes: step after step | kept floats: 16 a position |
//! ```
//!
//! Codes are unsigned, with zero in their middle. The layout is the same on every processor.

use std::marker::PhantomData;
use std::ops::Range;

use einstream_tensor::{Encoded, LineCodes, LineFormat, LineParts};

use crate::address::{Address, CACHE_LINE, read, write};
use crate::context::Context;
use crate::isa::{Kernels, MAX_TRANSPOSE, Routine, Transpose};

/// Lines in a panel.
pub const PANEL_LINES: usize = 16;

/// Panels in a *strip*, which is what a thread takes at a time and the widest micro-kernel spans.
pub const STRIP_PANELS: usize = 4;
pub const STRIP_LINES: usize = STRIP_PANELS * PANEL_LINES;

pub const WORD_BYTES: usize = 4;
pub const STEP_BYTES: usize = PANEL_LINES * WORD_BYTES;

/// Codes of 4 bits that share their bytes. The sum of their products with bytes still fits 16 bits.
pub const NIBBLE_SEGMENT: usize = 32;

/// The longest segment. Each has its own scale in the rounded rows, so a longer one would be less accurate.
pub const MAX_SEGMENT: usize = 256;

/// The micro-kernel for floats takes this many positions at a time.
pub const FLOAT_STEP: usize = 4;

/// Where the parts of a panel lie. The scales come first.
#[derive(Clone, Copy, Debug)]
pub struct PanelLayout {
    /// Codes of a line, filled up to a multiple of 32.
    pub depth: usize,
    /// Codes in a segment. The last may be shorter.
    pub segment: usize,
    pub bits: usize,
    /// Kept floats of a line, filled up with zeros to a multiple of [`FLOAT_STEP`].
    pub kept: usize,
    pub offsets_at: Option<usize>,
    pub codes_at: usize,
    pub kept_at: usize,
    pub bytes: usize,
}

impl PanelLayout {
    pub fn of(format: &LineFormat) -> Self {
        let depth = format.coded_len.next_multiple_of(NIBBLE_SEGMENT);
        let bits = format.bits();
        let segment = if bits == 4 {
            NIBBLE_SEGMENT
        } else if format.groups() == 1 {
            MAX_SEGMENT
        } else {
            let divides = |&len: &usize| format.group.is_multiple_of(len);
            (16..=MAX_SEGMENT).rev().step_by(16).find(divides).expect("a multiple of 16")
        };
        assert!(format.groups() == 1 || format.group.is_multiple_of(segment));
        let scale_bytes = depth.div_ceil(segment) * STEP_BYTES;
        let codes_at = if format.has_offsets { 2 * scale_bytes } else { scale_bytes };
        let kept_at = codes_at + PANEL_LINES * depth * bits / 8;
        let kept = format.kept.len().next_multiple_of(FLOAT_STEP);
        Self {
            depth,
            segment,
            bits,
            kept,
            offsets_at: format.has_offsets.then_some(scale_bytes),
            codes_at,
            kept_at,
            bytes: kept_at + kept * STEP_BYTES,
        }
    }

    pub fn segments(&self) -> usize {
        self.depth.div_ceil(self.segment)
    }

    /// The positions of some segments.
    pub fn positions(&self, segments: Range<usize>) -> Range<usize> {
        segments.start * self.segment..self.depth.min(segments.end * self.segment)
    }

    /// Where the codes from `position` on begin, which must be the start of a segment.
    pub fn codes_from(&self, position: usize) -> usize {
        self.codes_at + position * self.bits / 8 * PANEL_LINES
    }

    /// The code that stands for the level zero.
    pub fn zero_code(&self) -> i32 {
        1 << (self.bits - 1)
    }

    pub fn strip_bytes(&self) -> usize {
        STRIP_PANELS * self.bytes
    }
}

/// The bytes that the panels of a tensor with so many `lines` take.
pub fn prepared_bytes(format: &LineFormat, lines: usize) -> usize {
    lines.div_ceil(STRIP_LINES) * PanelLayout::of(format).strip_bytes()
}

/// One thread's means to make panels.
pub struct PanelMaker<'a> {
    kernels: &'static Kernels,
    format: &'a LineFormat,
    layout: PanelLayout,
    /// For the lines of one panel, as the decoder gives them.
    staged: LineParts<'a>,
}

impl<'a> PanelMaker<'a> {
    /// The workspace that [`Self::new`] takes.
    pub fn workspace_bytes(format: &LineFormat) -> usize {
        let floats = 2 * format.groups() + format.kept.len();
        PANEL_LINES * (format.code_bytes() + floats * size_of::<f32>()) + 4 * CACHE_LINE
    }

    pub fn new<'w: 'a>(format: &'a LineFormat, solo: &mut Context<'w>) -> Self {
        let staged = LineParts {
            codes: solo.take_slice(PANEL_LINES * format.code_bytes()),
            scales: solo.take_slice(PANEL_LINES * format.groups()),
            offsets: solo.take_slice(PANEL_LINES * format.groups()),
            kept: solo.take_slice(PANEL_LINES * format.kept.len()),
        };
        Self { kernels: solo.kernels, format, layout: PanelLayout::of(format), staged }
    }

    /// Fills all of `panels` with `lines` of `decoder`. Where the lines run out, the rest is zero.
    pub fn make(&mut self, decoder: &dyn Encoded, lines: Range<usize>, panels: &mut [u8]) {
        let starts = (lines.start..).step_by(PANEL_LINES);
        for (start, panel) in starts.zip(panels.chunks_exact_mut(self.layout.bytes)) {
            let end = lines.end.min(start + PANEL_LINES);
            if end < start + PANEL_LINES {
                panel.fill(0);
            }
            if start < end {
                self.make_one(decoder, start..end, bytemuck::cast_slice_mut(panel));
            }
        }
    }

    fn make_one(&mut self, decoder: &dyn Encoded, lines: Range<usize>, panel: &mut [Step]) {
        let Self { kernels, format, layout, .. } = *self;
        let count = lines.len();
        let code_bytes = count * format.code_bytes();
        let groups = count * format.groups();
        let kept = count * format.kept.len();
        let staged = &mut self.staged;
        let room = LineParts {
            codes: &mut staged.codes[..code_bytes],
            scales: &mut staged.scales[..groups],
            offsets: &mut staged.offsets[..groups],
            kept: &mut staged.kept[..kept],
        };
        let codes = &decoder.lines(lines, room).unwrap_or(staged.codes)[..code_bytes];

        let transposed = |bytes: &[u8], flip: u32, steps: &mut [Step]| {
            transpose(kernels, bytes, count, flip, steps);
        };
        // Turning the top bit over makes two's complement count from the least code.
        let flip = match format.codes {
            LineCodes::Bytes { is_signed: true } => 0x8080_8080,
            LineCodes::Nibbles { is_signed: true, .. } => 0x8888_8888,
            _ => 0,
        };
        let (front, kept_steps) = panel.split_at_mut(layout.kept_at / STEP_BYTES);
        let (by_segment, code_steps) = front.split_at_mut(layout.codes_at / STEP_BYTES);
        transposed(codes, flip, code_steps);
        transposed(bytemuck::cast_slice(&staged.kept[..kept]), 0, kept_steps);
        let by_group = [&staged.scales[..groups], &staged.offsets[..groups]];
        for (numbers, steps) in by_group.into_iter().zip(by_segment.chunks_mut(layout.segments())) {
            transposed(bytemuck::cast_slice(numbers), 0, &mut steps[..format.groups()]);
            if format.groups() < steps.len() {
                // From the end, since each segment's group has a number that is no higher.
                for segment in (0..steps.len()).rev() {
                    let group = segment * layout.segment / format.group;
                    steps[segment] = steps[group.min(format.groups() - 1)];
                }
            }
        }
    }
}

type Step = [u32; PANEL_LINES];

/// Makes `steps` of the words of `count` lines, which are all of `bytes`, with the bits of `flip` turned over.
/// Past the end of a line, they are zero.
fn transpose(kernels: &Kernels, bytes: &[u8], count: usize, flip: u32, steps: &mut [Step]) {
    let line_bytes = bytes.len() / count;
    let whole_words = if count == PANEL_LINES { line_bytes / WORD_BYTES } else { 0 };
    let (quick, rest) = steps.split_at_mut(whole_words / MAX_TRANSPOSE * MAX_TRANSPOSE);
    let job = Transposition {
        from: Address::of(bytes),
        line_bytes,
        to: Address::of_mut(quick),
        words: quick.len(),
        flip,
    };
    // SAFETY: the kernels were detected. If there are any words, 16 lines have them, and each has a step.
    unsafe { (kernels.weights.transpose)(&job) };
    for (word, step) in (quick.len()..).zip(rest) {
        for (line, to) in step[..count].iter_mut().enumerate() {
            let line = &bytes[line * line_bytes..][..line_bytes];
            let tail = line.get(word * WORD_BYTES..).unwrap_or_default();
            *to = match tail.first_chunk() {
                Some(&whole) => u32::from_ne_bytes(whole) ^ flip,
                None if tail.is_empty() => 0,
                None => einstream_tensor::little_endian(tail) as u32 ^ flip,
            };
        }
    }
}

/// The first words of 16 lines, on their way into steps.
pub struct Transposition {
    pub from: Address,
    pub line_bytes: usize,
    pub to: Address,
    /// A multiple of [`MAX_TRANSPOSE`].
    pub words: usize,
    pub flip: u32,
}

/// Does a [`Transposition`] in squares of the vector `P`, whose lanes have 4 bytes.
pub struct TransposeWords<P>(PhantomData<P>);

impl<P: Transpose> Routine for TransposeWords<P> {
    type Arguments = Transposition;

    #[inline(always)]
    unsafe fn run(&Transposition { from, line_bytes, to, words, flip }: &Transposition) {
        /// So many steps stay in the first-level cache until all the lines have filled them.
        const BLOCK_WORDS: usize = 128;
        // SAFETY: every square lies within the lines and the steps that the caller vouches for.
        unsafe {
            let blocks = (0..words).step_by(BLOCK_WORDS);
            let lines = (0..PANEL_LINES).step_by(P::LANES);
            for (first, line) in
                blocks.flat_map(|first| lines.clone().map(move |line| (first, line)))
            {
                for word in (first..words.min(first + BLOCK_WORDS)).step_by(P::LANES) {
                    let mut square = [P::zero(); MAX_TRANSPOSE];
                    for (row, vector) in square.iter_mut().enumerate().take(P::LANES) {
                        *vector = P::load(from.add((line + row) * line_bytes + word * WORD_BYTES));
                    }
                    P::transpose(&mut square);
                    for (row, vector) in square.iter_mut().enumerate().take(P::LANES) {
                        let lanes = Address::of_mut(std::slice::from_mut(vector));
                        for lane in 0..P::LANES {
                            let [bits] = read::<u32, 1>(lanes, lane);
                            write(lanes, lane, [bits ^ flip]);
                        }
                        vector.store(to.add((word + row) * STEP_BYTES + line * WORD_BYTES));
                    }
                }
            }
        }
    }
}
