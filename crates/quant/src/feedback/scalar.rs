//! Error feedback for the formats whose values are rounded one by one.

use std::ops::Range;

use super::Feedback;
use super::factor::{BATCH, Window, add_multiple};
use crate::descriptor::Descriptor;
use crate::fit::{Fit, Fitter};
use crate::levels::{Rounder, with_rounder};
use crate::{Calibration, vectorised};

/// Codes whole lines, which are the elements from `start` on. Leaves their errors in `values`, and returns
/// the fit of each of their groups. `importance` weights the values of a group that is whole lines.
pub fn round_lines(
    feedback: &Feedback,
    descriptor: &Descriptor,
    start: usize,
    importance: Option<&[f32]>,
    values: &mut [f32],
    codes: &mut [u16],
) -> Vec<Fit> {
    let len = feedback.pivots.len();
    let block = descriptor.block;
    let first_group = descriptor.group_of(start);
    let fitter =
        |at: usize| Fitter::new(descriptor, (start + at) / descriptor.columns, Calibration::Mse);
    let mut fits = vec![(0.0, 0); descriptor.group_of(start + values.len() - 1) + 1 - first_group];
    let has_blocks = block < len;
    if !has_blocks {
        for (fit, at) in fits.iter_mut().zip((0..).step_by(block)) {
            let weights = importance.map(|weights| &weights[at..at + block]);
            *fit = fitter(at).of_values(&values[at..at + block], weights);
        }
    }

    let mut targets = values.to_vec();
    let mut settled = Vec::new();
    let mut errors = vec![[0.0; BATCH]; values.len() / len];
    for window in &feedback.windows {
        let mut position = window.range.start;
        while position < window.range.end {
            let group_end = if has_blocks { len.min((position / block + 1) * block) } else { len };
            let batch = position..group_end.min(window.range.end).min(position + BATCH);
            for (line, errors) in errors.iter_mut().enumerate() {
                let at = line * len + position;
                let fit = &mut fits[descriptor.group_of(start + at) - first_group];
                if has_blocks && position % block == 0 {
                    settled.clear();
                    settled.extend_from_slice(&targets[at..line * len + group_end]);
                    window.settle(position, &values[at..], &mut settled);
                    *fit =
                        fitter(at).of_values(&settled, Some(&feedback.pivots[position..group_end]));
                }
                let run = Run {
                    window,
                    positions: batch.clone(),
                    values: &mut values[at..],
                    targets: &mut targets[at..],
                    codes: &mut codes[at..],
                };
                let uniform = descriptor.uniform((start + at) / descriptor.columns);
                with_rounder!(descriptor.format, Uniform { zero_point: fit.1, ..uniform }, rounder => {
                    vectorised(#[inline(always)] || run.round(rounder, fit.0));
                });
                errors[..batch.len()].copy_from_slice(&values[at..at + batch.len()]);
            }
            window.pass_on(&errors, batch.clone(), batch.end, &mut targets, len);
            position = batch.end;
        }
    }
    fits
}

/// Some positions of one line, which have one scale. The slices begin at the first.
struct Run<'a> {
    window: &'a Window,
    positions: Range<usize>,
    values: &'a mut [f32],
    targets: &'a mut [f32],
    codes: &'a mut [u16],
}

impl Run<'_> {
    /// Rounds each target in turn, and passes its error on within the run.
    #[inline(always)]
    fn round(self, rounder: impl Rounder, scale: f32) {
        let divisor = if scale == 0.0 { f32::INFINITY } else { scale };
        for (number, position) in self.positions.clone().enumerate() {
            let (code, level) = rounder.nearest(self.targets[number] / divisor);
            self.codes[number] = code;
            self.values[number] -= level * scale;
            let shares = self.window.shares(position, self.positions.end);
            add_multiple(&mut self.targets[number + 1..], self.values[number], shares);
        }
    }
}
