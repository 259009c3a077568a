//! The sums of the products of a layer's inputs.

use std::ops::Range;

use einstream_tensor::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::pieces::PIECE_LEN;
use crate::rotated;

/// A wider window gains little, and its factoring takes seconds.
const MAX_WINDOW: usize = 4096;

/// The share of a budget that the sums may take. Their factor takes as much again.
const BUDGET_PARTS: usize = 8;

/// What they may take under any budget, of the memory that a command has beside it.
const FREE_BYTES: usize = 2 << 20;

/// `Xᵀ X` of batches `X`, within windows of neighbouring features.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Covariance {
    features: usize,
    /// A power of two, and a multiple of the rotated format's blocks.
    window: usize,
    /// Rows of all the batches.
    samples: u64,
    /// Each window's square in turn. The last may be smaller.
    sums: Vec<f32>,
}

/// The windows of so many features.
pub(super) fn windows(features: usize, window: usize) -> impl Iterator<Item = Range<usize>> {
    (0..features).step_by(window).map(move |start| start..features.min(start + window))
}

pub(super) fn squares_len(features: usize, window: usize) -> usize {
    windows(features, window).map(|window| window.len().pow(2)).sum()
}

/// The widest window, up to `most`, whose squares suit a budget.
pub(super) fn window_within(features: usize, most: usize, budget_bytes: usize) -> Option<usize> {
    let limit = (budget_bytes / BUDGET_PARTS).max(FREE_BYTES);
    let halved = std::iter::successors(Some(most), |window| Some(window / 2));
    halved
        .take_while(|&window| window >= rotated::BLOCK)
        .find(|&window| squares_len(features, window) * size_of::<f32>() <= limit)
}

impl Covariance {
    /// No batches yet. `None` if the features are too many, for feedback or for the budget.
    pub fn new(features: usize, budget_bytes: usize) -> Option<Self> {
        if !(1..=PIECE_LEN).contains(&features) {
            return None;
        }
        let window = window_within(features, MAX_WINDOW, budget_bytes)?;
        Some(Self { features, window, samples: 0, sums: vec![0.0; squares_len(features, window)] })
    }

    /// The extent of the batches' last axis.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.sums[..])
    }

    /// Adds a batch of `samples` rows. `products` fills a square with the `Xᵀ X` of some of its columns.
    pub fn add_batch(
        &mut self,
        samples: u64,
        mut products: impl FnMut(Range<usize>, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let mut square = vec![0.0; self.window.min(self.features).pow(2)];
        let mut rest = &mut self.sums[..];
        for window in windows(self.features, self.window) {
            let square = &mut square[..window.len().pow(2)];
            products(window, square)?;
            add(rest.split_off_mut(..square.len()).unwrap_or_default(), square);
        }
        self.samples = self.samples.saturating_add(samples);
        Ok(())
    }

    /// An error unless `other` can be merged into it.
    pub(crate) fn check_alike(&self, other: &Self) -> Result<()> {
        if self.features == other.features && self.sums.len() == other.sums.len() {
            return Ok(());
        }
        Err(Error::request(format!(
            "covariances of {} and of {} features cannot be merged; gather both from like batches, under one memory budget",
            self.features, other.features
        )))
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        add(&mut self.sums, &other.sums);
        self.samples = self.samples.saturating_add(other.samples);
    }

    /// Whether what was read from a file is what batches could have given.
    pub(crate) fn is_valid(&self) -> bool {
        (1..=PIECE_LEN).contains(&self.features)
            && self.window.is_power_of_two()
            && (rotated::BLOCK..=MAX_WINDOW).contains(&self.window)
            && self.sums.len() == squares_len(self.features, self.window)
            && self.sums.iter().all(|sum| sum.is_finite())
    }

    pub(super) fn window(&self) -> usize {
        self.window
    }

    /// The sums of `feature` with all those of its window, and the first of those.
    pub(super) fn row(&self, feature: usize) -> (&[f32], usize) {
        let first = feature / self.window * self.window;
        let len = self.window.min(self.features - first);
        (&self.sums[first * self.window + (feature - first) * len..][..len], first)
    }

    pub(super) fn diagonal(&self, feature: usize) -> f32 {
        let (row, first) = self.row(feature);
        row[feature - first]
    }

    /// How much of the correlations between features may be chance, from 0 to 1. Those of unrelated features
    /// have a mean square of one over the samples.
    pub(super) fn share_of_chance(&self) -> f32 {
        let gains: Vec<f64> = (0..self.features)
            .map(|feature| 1.0 / f64::from(self.diagonal(feature)))
            .map(|gain| if gain.is_finite() { gain } else { 0.0 })
            .collect();
        let mut squares = 0.0;
        let mut pairs = 0u64;
        for feature in (0..self.features).filter(|&feature| gains[feature] > 0.0) {
            let (row, first) = self.row(feature);
            for (&sum, gain) in row[..feature - first].iter().zip(&gains[first..]) {
                squares += f64::from(sum).powi(2) * gain * gains[feature];
                pairs += u64::from(*gain > 0.0);
            }
        }
        // With no pairs this is NaN, which `min` passes over.
        (pairs as f64 / squares / self.samples as f64).min(1.0) as f32
    }
}

/// Sums that overflow are held at the limit, so that they can be saved. No feedback is made of them.
fn add(sums: &mut [f32], more: &[f32]) {
    for (sum, more) in sums.iter_mut().zip(more) {
        let total = *sum + more;
        *sum = if total.is_finite() { total } else { f32::MAX };
    }
}
