//! The memory model: the most that a stage's tiles hold at one time.
//!
//! The runtime's pool refuses to go beyond this figure, so every test of a run tests the model.
//!
//! The buffers of loads, of kept, shared and remembered terms and of the result *stay* for the whole stage. That of any other
//! step is *transient*: it lives from the step's first turn until its reader has run.
//!
//! In the example of the parent module all buffers stay, and the peak is 4 + 2 × 2 + 1 = 9 MB. Now
//! take a chain `load → x → y → z → result` with buffers of 1 MB. The load and the result stay. Of the
//! transient three, `x` is freed before `z` is begun, so the peak is 4 MB. But if the chain runs in a
//! loop, it is *comfortable* only with 5 MB, in which no buffer is freed and mapped again at each turn.

use crate::plan::{Placement, Rider};
use crate::term::Term;

/// Bytes of tiles.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// The most that are in use at one time.
    pub peak: f64,
    /// Enough that a loop never has to free one buffer to map another.
    pub comfortable: f64,
}

/// Whether the buffers of the term at `at` stay for the whole stage.
pub fn stays(terms: &[Term], placements: &[Placement], at: usize) -> bool {
    let placement = &placements[at];
    terms[at].as_load().is_some()
        || placement.stays()
        || placement.orbit_class.is_some()
        || at == terms.len() - 1
}

/// The memory of a stage. `peaks` is working space, which the caller keeps to save allocating it.
pub fn measure(
    terms: &[Term],
    riders: &[Rider],
    placements: &[Placement],
    peaks: &mut Vec<f64>,
) -> Memory {
    let result = terms.len() - 1;
    let stays = |at: usize| stays(terms, placements, at);
    let transient_bytes = |at: usize| if stays(at) { 0.0 } else { placements[at].held_bytes() };

    // By term: the most transient bytes at any time while one tile of it is computed.
    peaks.clear();
    for (at, term) in terms.iter().enumerate() {
        // Inputs are computed in order, and each is held while the later ones are.
        let mut inputs_bytes = 0.0;
        let mut peak_in_inputs: f64 = 0.0;
        for &input in term.inputs() {
            peak_in_inputs = peak_in_inputs.max(inputs_bytes + peaks[input]);
            inputs_bytes += transient_bytes(input);
        }
        // A step that loops holds its partial sum while its inputs are computed again. So does one whose sum
        // starts from an input.
        if !placements[at].loops.is_empty() || term.starts_from_addend(placements) {
            peak_in_inputs += transient_bytes(at);
        }
        let peak_in_step = inputs_bytes + transient_bytes(at);
        peaks.push(peak_in_inputs.max(peak_in_step));
    }

    let mut all_bytes = 0.0;
    let mut staying_bytes = 0.0;
    let mut looping_transient_bytes = 0.0;
    for (at, placement) in placements.iter().enumerate() {
        all_bytes += placement.held_bytes();
        if stays(at) {
            staying_bytes += placement.held_bytes();
        } else if placement.turns > 1.0 {
            looping_transient_bytes += placement.held_bytes();
        }
    }
    // A shared term is computed where it is first needed, which may be on top of anything else.
    let shared_bytes: f64 =
        (0..result).filter(|&at| placements[at].is_shared).map(|at| peaks[at]).sum();
    // The riders run between the result's turns, one at a time.
    let root_bytes = riders.iter().map(|rider| peaks[rider.term]).fold(peaks[result], f64::max);
    let peak = (staying_bytes + root_bytes + shared_bytes).min(all_bytes);
    Memory { peak, comfortable: (peak + looping_transient_bytes).min(all_bytes) }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{DType, Program};

    use super::*;
    use crate::example;
    use crate::term::{Step, TermKind};

    #[test]
    fn the_example_holds_nine_megabytes() {
        assert_eq!(example::product(example::TILES).estimate.memory.peak, 9e6);
    }

    #[test]
    fn a_chain_frees_its_transient_buffers() {
        let load = example::product(example::TILES).stage.terms.remove(0);
        let mut terms = vec![load.clone()];
        for input in 0..4 {
            let copy = Step::element_wise(Program::input(0, DType::F64), [input][..].into());
            terms.push(Term { kind: TermKind::Step(copy), ..load.clone() });
        }
        let measure_with = |turns: f64| {
            let placement =
                Placement { buffer_bytes: 1_000_000, buffers: 1, turns, ..Placement::default() };
            let memory = measure(&terms, &[], &vec![placement; terms.len()], &mut Vec::new());
            [memory.peak, memory.comfortable]
        };
        assert_eq!(measure_with(1.0), [4e6, 4e6]);
        assert_eq!(measure_with(10.0), [4e6, 5e6]);
    }
}
