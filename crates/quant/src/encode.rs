//! From numbers to codes, a slab at a time.

use std::ops::Range;
use std::sync::Arc;

use einstream_tensor::{Allocation, Error, OptionName, Result, message};

use crate::descriptor::{Descriptor, Spans};
use crate::feedback::{self, Covariance, Feedback};
use crate::fit::{Fit, Fitter};
use crate::kept::WithoutKept;
use crate::levels::{Rounder, with_rounder};
use crate::pieces::PIECE_LEN;
use crate::{
    Calibration, Format, Host, Input, Room, Scheme, Values, bits, host, rotated, survey,
    vectorised, with_values,
};

/// Room for the bytes that [`Encoder::spans`] names.
pub struct PartsMut<'a> {
    pub codes: &'a mut [u8],
    pub scales: &'a mut [u8],
    pub zero_points: &'a mut [u8],
    pub kept: &'a mut [u8],
}

impl<'a> PartsMut<'a> {
    /// All of a tensor's parts, which are in the order of [`Spans::each`].
    pub fn of([scales, zero_points, kept, codes]: &'a mut [Allocation; 4]) -> Self {
        Self { codes, scales, zero_points, kept }
    }

    /// Takes off the front as much as `spans` are long.
    pub fn take(&mut self, spans: &Spans) -> Self {
        Self {
            codes: self.codes.split_off_mut(..spans.codes.len()).unwrap_or_default(),
            scales: self.scales.split_off_mut(..spans.scales.len()).unwrap_or_default(),
            zero_points: self
                .zero_points
                .split_off_mut(..spans.zero_points.len())
                .unwrap_or_default(),
            kept: self.kept.split_off_mut(..spans.kept.len()).unwrap_or_default(),
        }
    }

    /// Stores the fit of the group number `index` of these.
    #[inline(always)]
    pub fn set(&mut self, descriptor: &Descriptor, index: usize, (scale, zero_point): Fit) {
        descriptor.scale_type.write(scale, self.scales, index);
        match descriptor.zero_point_size() {
            0 => {}
            1 => self.zero_points[index] = zero_point as u8,
            _ => self.zero_points.as_chunks_mut().0[index] = (zero_point as u16).to_le_bytes(),
        }
    }
}

/// Quantizes one tensor, which it has looked through already.
pub struct Encoder {
    descriptor: Descriptor,
    calibration: Calibration,
    seed: Option<u64>,
    /// By group, if they are known before its values are coded.
    fits: Option<Vec<Fit>>,
    /// Weights along the fastest axis.
    importance: Option<Vec<f32>>,
    /// What error feedback is made of when coding begins: a model's encoders all exist at once.
    covariance: Option<Arc<Covariance>>,
    feedback: Option<Feedback>,
    /// The sums of the squares of the errors and of the values so far.
    squares: [f64; 2],
    /// For [`Self::table_bytes`].
    _room: Room,
}

/// A number in 0..1 for the element `index`, whichever thread asks (SplitMix64).
#[inline(always)]
fn draw(seed: u64, index: usize) -> f32 {
    let mix = |x: u64| {
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    (mix(mix(seed).wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))) >> 40)
        as f32
        / 16_777_216.0
}

/// The sum of the squares of `values`, in an order that no vector width changes.
#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f64 {
    let mut sums = [0.0f64; 16];
    let (runs, rest) = values.as_chunks::<16>();
    for run in runs {
        (0..16).for_each(|lane| sums[lane] += f64::from(run[lane]).powi(2));
    }
    sums.iter().sum::<f64>() + rest.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
}

impl Encoder {
    /// Reads `input` once or twice, to check it and to find what depends on all of it.
    pub fn new(scheme: &Scheme, input: &mut dyn Input, host: &dyn Host) -> Result<Self> {
        let mut descriptor = scheme.describe(input.shape(), input.dtype())?;
        let calibration = scheme.calibration();
        let needs_widths = descriptor.format == Format::Mixed && scheme.widths.is_none();
        let needs_group_ranges = needs_widths || descriptor.has_large_groups();
        let room = host.reserve(Self::table_bytes(scheme, &descriptor), "the table of scales")?;
        let mut without_kept;
        let input = if descriptor.kept.is_empty() {
            input
        } else {
            without_kept = WithoutKept::new(input, &descriptor, host)?;
            &mut without_kept
        };
        let ranges = survey::ranges(&descriptor, input, needs_group_ranges, host)?;
        if needs_widths {
            descriptor.choose_widths(&ranges.by_group, scheme.bits, host)?;
        }
        let mut fits = scheme.given(&descriptor)?;
        if let Some(statistics) = &scheme.statistics {
            descriptor.set_factor(statistics.largest());
            fits = Some(statistics.fits(&descriptor, calibration)?);
        } else if fits.is_none() {
            descriptor.set_factor(ranges.largest());
        }
        let importance = match &scheme.importance {
            Some(weights) => Some(Self::weights(&descriptor, weights)?),
            None => None,
        };
        if fits.is_none() && descriptor.has_large_groups() {
            fits =
                Some(survey::fit_large(&descriptor, input, &ranges.by_group, calibration, host)?);
        }
        let seed = scheme.seed;
        let covariance = scheme.covariance.clone().filter(|covariance| {
            seed.is_none()
                && descriptor.order.last().map(|&axis| descriptor.shape[axis])
                    == Some(covariance.features())
        });
        Ok(Self {
            descriptor,
            calibration,
            seed,
            fits,
            importance,
            covariance,
            feedback: None,
            squares: [0.0; 2],
            _room: room,
        })
    }

    /// The bytes that an encoder keeps for its life: `fits`, `importance` and the mixed format's widths.
    fn table_bytes(scheme: &Scheme, descriptor: &Descriptor) -> usize {
        let has_fits =
            scheme.scales.is_some() || scheme.statistics.is_some() || descriptor.has_large_groups();
        let fits = if has_fits { descriptor.groups() } else { 0 };
        let weights = scheme.importance.as_ref().map_or(0, Vec::len);
        let widths = if descriptor.format == Format::Mixed { descriptor.rows } else { 0 };
        fits * size_of::<Fit>() + weights * size_of::<f32>() + widths * size_of::<(u8, usize)>()
    }

    /// The most that a thread allocates to code a piece of `len` elements: their values, codes and
    /// weights, and a sorted copy or a histogram of one group.
    fn thread_bytes(&self, len: usize) -> usize {
        let weight_bytes = if self.importance.is_some() { size_of::<f32>() } else { 0 };
        // With feedback also their targets, and for the rotated format a copy that padding may double.
        let target_bytes = if self.feedback.is_some() { 4 * size_of::<f32>() } else { 0 };
        len * (size_of::<f32>() + size_of::<u16>() + weight_bytes + target_bytes)
            + PIECE_LEN * size_of::<f32>()
    }

    fn weights(descriptor: &Descriptor, weights: &[f64]) -> Result<Vec<f32>> {
        let Descriptor { shape, per, .. } = descriptor;
        // The axis that a product sums: the blocks', or the last that is not the channels'.
        let axis = descriptor.order.last().copied();
        if axis.is_none_or(|axis| shape[axis] != weights.len()) {
            let len = weights.len();
            let shape = einstream_tensor::format_shape(shape);
            return Err(Error::request(format!(
                "the activations have {len} features, but axis {} of the shape {shape} does not; with '{per}' they meet that axis",
                axis.unwrap_or(0)
            )));
        }
        if descriptor.format == Format::Rotated && descriptor.columns != weights.len() {
            return Err(Error::request(message!(
                "with activations, the rotated format needs blocks along their axis; leave out ",
                OptionName::Per
            )));
        }
        if descriptor.has_large_groups() {
            return Err(Error::request(message!(
                "weighting by activations needs at most {PIECE_LEN} elements to a scale; use ",
                OptionName::Per.set_to("axis:N"),
                " or block:N"
            )));
        }
        // A feature that was never active must not be rounded anyhow.
        let largest = weights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        Ok(weights.iter().map(|weight| (weight / largest).max(1e-6) as f32).collect())
    }

    /// The tensor, with the error of what has been coded.
    pub fn descriptor(&self) -> Descriptor {
        let [errors, values] = self.squares;
        let error = if errors == 0.0 { 0.0 } else { (errors / values).sqrt() };
        Descriptor {
            error: Some(error).filter(|error| error.is_finite()),
            norm: values.sqrt() * self.descriptor.factor,
            ..self.descriptor.clone()
        }
    }

    /// What a slab or a piece writes: its codes, and the fits of the groups that begin in it.
    pub(crate) fn spans(&self, range: Range<usize>) -> Spans {
        let descriptor = &self.descriptor;
        let mut spans = self.descriptor.spans(range.clone());
        if descriptor.group(descriptor.group_of(range.start)).start < range.start {
            spans.scales.start += descriptor.scale_type.size();
            spans.zero_points.start += descriptor.zero_point_size();
        }
        spans
    }

    /// Codes the next of the descriptor's slabs.
    pub(crate) fn encode(
        &mut self,
        slab: Range<usize>,
        values: Values<'_>,
        mut into: PartsMut<'_>,
        host: &dyn Host,
    ) -> Result<()> {
        if let Some(covariance) = self.covariance.take() {
            self.feedback = Feedback::new(&covariance, &self.descriptor, host)?;
        }
        let pieces = self.descriptor.pieces(slab.clone());
        let thread_bytes = self.thread_bytes(pieces.iter().map(Range::len).max().unwrap_or(0));
        let mut squares = vec![[0.0; 2]; pieces.len()];
        let jobs = pieces
            .into_iter()
            .zip(&mut squares)
            .map(|(piece, sums)| (into.take(&self.spans(piece.clone())), piece, sums));
        host::for_each(host, thread_bytes, jobs, |(into, piece, sums)| {
            let values = values.slice(piece.start - slab.start..piece.end - slab.start);
            *sums = vectorised(
                #[inline(always)]
                || self.piece(piece, values, into),
            );
        })?;
        for [errors, values] in squares {
            self.squares = [self.squares[0] + errors, self.squares[1] + values];
        }
        Ok(())
    }

    /// Codes a piece. Returns the sums of the squares of its errors and of its values.
    #[inline(always)]
    fn piece(&self, piece: Range<usize>, values: Values<'_>, into: PartsMut<'_>) -> [f64; 2] {
        let descriptor = &self.descriptor;
        let gain = 1.0 / self.descriptor.factor;
        // The values, which become their errors.
        let mut rest = vec![0.0f32; piece.len()];
        with_values!(values, values => rest.iter_mut().zip(values).for_each(|(to, &x)| *to = (Into::<f64>::into(x) * gain) as f32));
        descriptor.store_kept(piece.clone(), values, into.kept);
        // Taken apart, since they may be too large for `rest`.
        let mut value_squares = 0.0;
        for place in descriptor.kept_places(piece.clone()) {
            value_squares +=
                with_values!(values, values => Into::<f64>::into(values[place]) * gain).powi(2);
            rest[place] = 0.0;
        }
        value_squares += sum_of_squares(&rest);
        let weights = self.importance.as_ref().map(|weights| {
            let repeated = weights.iter().copied().cycle();
            repeated.skip(piece.start % weights.len()).take(piece.len()).collect::<Vec<_>>()
        });
        match &self.feedback {
            Some(feedback) => {
                self.code_with_feedback(feedback, piece.start, &mut rest, weights.as_deref(), into)
            }
            None => self.code(piece.clone(), &mut rest, weights.as_deref(), into),
        }
        descriptor.kept_places(piece).for_each(|place| rest[place] = 0.0);
        [sum_of_squares(&rest), value_squares]
    }

    /// Codes whole rows, which are the elements from `start` on, and leaves their errors.
    fn code_with_feedback(
        &self,
        feedback: &Feedback,
        start: usize,
        values: &mut [f32],
        weights: Option<&[f32]>,
        mut into: PartsMut<'_>,
    ) {
        let descriptor = &self.descriptor;
        let fits = if descriptor.format == Format::Rotated {
            feedback::code_lines(feedback, descriptor, values, into.codes)
        } else {
            let mut codes = vec![0; values.len()];
            let fits =
                feedback::round_lines(feedback, descriptor, start, weights, values, &mut codes);
            for (row, codes) in (start / descriptor.columns..).zip(codes.chunks(descriptor.columns))
            {
                let bits = descriptor.bits(row);
                let bytes = into.codes.split_off_mut(..(codes.len() * bits).div_ceil(8));
                bits::pack(codes, bits, bytes.unwrap_or_default());
            }
            fits
        };
        fits.into_iter().enumerate().for_each(|(index, fit)| into.set(descriptor, index, fit));
    }

    /// Codes each of a piece's groups by itself, and leaves their errors in `rest`.
    #[inline(always)]
    fn code(
        &self,
        piece: Range<usize>,
        rest: &mut [f32],
        weights: Option<&[f32]>,
        mut into: PartsMut<'_>,
    ) {
        let descriptor = &self.descriptor;
        let mut codes = vec![0; piece.len().min(descriptor.columns)];
        let mut group = descriptor.group_of(piece.start);
        let mut written = 0;
        for (number, line) in rest.chunks_mut(descriptor.columns).enumerate() {
            let start = piece.start + number * descriptor.columns;
            let row = start / descriptor.columns;
            let column = start % descriptor.columns;
            let fitter = Fitter::new(descriptor, row, self.calibration);
            let uniform = descriptor.uniform(row);
            let bytes = into
                .codes
                .split_off_mut(..descriptor.spans(start..start + line.len()).codes.len())
                .unwrap_or_default();
            let mut at = 0;
            let mut left = descriptor.block - column % descriptor.block;
            while at < line.len() {
                let part = at..line.len().min(at + left);
                let values = &mut line[part.clone()];
                let fit = if descriptor.format == Format::Rotated {
                    let bytes = &mut bytes[at / rotated::BLOCK * 2 * descriptor.rate..];
                    self.rotate(descriptor.rotated_block(column + at), values, bytes)
                } else {
                    let weights =
                        weights.map(|weights| &weights[start - piece.start + at..][..part.len()]);
                    let fit = match &self.fits {
                        Some(fits) => fits[group],
                        None => fitter.of_values(values, weights),
                    };
                    with_rounder!(descriptor.format, Uniform { zero_point: fit.1, ..uniform }, rounder => {
                        self.round(rounder, fit.0, start + at, values, &mut codes[part.clone()]);
                    });
                    fit
                };
                if left == descriptor.block {
                    into.set(descriptor, written, fit);
                    written += 1;
                }
                group += 1;
                at = part.end;
                left = descriptor.block;
            }
            if descriptor.format != Format::Rotated {
                bits::pack(&codes[..line.len()], descriptor.bits(row), bytes);
            }
        }
    }

    /// Codes the `values` from the element `start` on, and leaves their errors.
    #[inline(always)]
    fn round(
        &self,
        rounder: impl Rounder,
        scale: f32,
        start: usize,
        values: &mut [f32],
        codes: &mut [u16],
    ) {
        let divisor = if scale == 0.0 { f32::INFINITY } else { scale };
        match self.seed {
            None => {
                for (value, code) in values.iter_mut().zip(codes) {
                    let (chosen, level) = rounder.nearest(*value / divisor);
                    *code = chosen;
                    *value -= level * scale;
                }
            }
            Some(seed) => {
                for (index, (value, code)) in (start..).zip(values.iter_mut().zip(codes)) {
                    let (chosen, level) = rounder.drawn(*value / divisor, draw(seed, index));
                    *code = chosen;
                    *value -= level * scale;
                }
            }
        }
    }

    /// Codes a block in the rotated format, and leaves its errors.
    fn rotate(&self, block: rotated::Block, values: &mut [f32], bytes: &mut [u8]) -> Fit {
        vectorised(
            #[inline(always)]
            || {
                let scale = self.descriptor.scale_type.rounded(block.encode(values, bytes));
                values
                    .iter_mut()
                    .zip(block.decode(bytes))
                    .for_each(|(value, level)| *value -= level * scale);
                (scale, 0)
            },
        )
    }

    /// Codes all of `input`, and hands `sink` each slab's spans and their bytes. Returns the tensor.
    pub fn stream(
        mut self,
        input: &mut dyn Input,
        host: &dyn Host,
        mut sink: impl FnMut(&Spans, &crate::Parts<'_>) -> Result<()>,
    ) -> Result<Descriptor> {
        let descriptor = self.descriptor.clone();
        let slab_len = input.slab_len();
        let slab_bytes = descriptor.slabs(slab_len).map(|slab| self.spans(slab).bytes());
        let largest_bytes = slab_bytes.max().unwrap_or(0);
        let _room = host.reserve(largest_bytes, "a slab's codes")?;
        let mut buffer = Allocation::new(largest_bytes)?;
        for slab in descriptor.slabs(slab_len) {
            let spans = self.spans(slab.clone());
            let (codes, rest) = buffer.split_at_mut(spans.codes.len());
            let (scales, rest) = rest.split_at_mut(spans.scales.len());
            let (zero_points, rest) = rest.split_at_mut(spans.zero_points.len());
            let kept = &mut rest[..spans.kept.len()];
            let values = input.read(&descriptor.order, slab.clone())?;
            self.encode(slab, values, PartsMut { codes, scales, zero_points, kept }, host)?;
            sink(&spans, &crate::Parts { codes, scales, zero_points, kept })?;
        }
        Ok(self.descriptor())
    }
}
