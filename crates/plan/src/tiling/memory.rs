//! The memory model: the most that a stage's tiles hold at one time.
//!
//! The runtime's pool refuses to go beyond this figure, so every test of a run tests the model.

use super::Placement;
use crate::term::Term;

/// Bytes of tiles.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// The most that are in use at one time.
    pub peak: f64,
    /// Enough that a loop never has to free one buffer to map another.
    pub comfortable: f64,
}

/// `peaks` is scratch space.
pub fn measure(terms: &[Term], placements: &[Placement], peaks: &mut Vec<f64>) -> Memory {
    // Buffers of loads, of kept terms and of the result stay for the whole stage. Another step's
    // buffer lives from its first turn until its consumer has run.
    let stays = |at: usize| {
        terms[at].as_load().is_some() || placements[at].is_kept || at + 1 == terms.len()
    };
    let bytes = |at: usize| placements[at].buffer_bytes as f64 * placements[at].buffers as f64;
    let passing = |at: usize| if stays(at) { 0.0 } else { bytes(at) };
    peaks.clear();
    for (at, term) in terms.iter().enumerate() {
        let (mut held, mut peak) = (0.0, 0.0f64);
        for &input in term.inputs() {
            peak = peak.max(held + peaks[input]);
            held += passing(input);
        }
        // A step that loops holds its partial sum while its inputs are computed again.
        let while_waiting = if placements[at].loops.is_empty() { 0.0 } else { passing(at) };
        peaks.push((peak + while_waiting).max(held + passing(at)));
    }
    let all = 0..terms.len();
    let peak = all.clone().filter(|&at| stays(at)).map(bytes).sum::<f64>() + peaks[terms.len() - 1];
    let repeated: f64 = all.clone().filter(|&at| placements[at].turns > 1.0).map(passing).sum();
    Memory { peak, comfortable: (peak + repeated).min(all.map(bytes).sum()) }
}
