//! Buffers that are made larger than their tiles, so that they can be reused.
//!
//! The runtime's pool hands an idle buffer only to a request for the same size. Take a chain of results
//! of 64, 64, 32 and 32 MiB, in a loop with room for 128 MiB. Each turn would free the large buffers to map the
//! small ones, and the other way round. The system clears every page that it maps, and unmaps on one thread.
//! If all four ask for 64 MiB, two buffers serve them for good.

use super::memory::{measure, stays};
use crate::plan::{Placement, Rider};
use crate::term::Term;

/// Smaller buffers cost little to map again.
const MIN_BYTES: usize = 1 << 20;

/// Only so many of the largest buffers are looked at, since each takes a walk over all terms.
const MAX_BUFFERS: usize = 64;

/// Gives transient buffers the size of larger ones that are idle whenever they are needed, as far as the peak stays
/// within `room_bytes`.
pub fn match_sizes(
    terms: &[Term],
    riders: &[Rider],
    placements: &mut [Placement],
    room_bytes: f64,
) {
    let is_candidate =
        |&at: &usize| !stays(terms, placements, at) && placements[at].buffer_bytes >= MIN_BYTES;
    let mut candidates: Vec<usize> = (0..terms.len()).filter(is_candidate).collect();
    candidates.sort_by_key(|&at| std::cmp::Reverse(placements[at].buffer_bytes));
    candidates.truncate(MAX_BUFFERS);
    let Some(&largest) = candidates.first() else { return };
    let size = placements[largest].buffer_bytes;

    let peak = |placements: &[Placement]| measure(terms, riders, placements, &mut Vec::new()).peak;
    // The most that buffers of the largest size hold at one time.
    let peak_of_largest = |placements: &[Placement]| {
        let mut only_those = placements.to_vec();
        for placement in only_those.iter_mut().filter(|placement| placement.buffer_bytes != size) {
            placement.buffer_bytes = 0;
        }
        peak(&only_those)
    };
    let needed_anyway = peak_of_largest(placements);
    for at in candidates {
        let before = std::mem::replace(&mut placements[at].buffer_bytes, size);
        if peak(placements) > room_bytes || peak_of_largest(placements) > needed_anyway {
            placements[at].buffer_bytes = before;
        }
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{DType, Program};

    use super::*;
    use crate::example;
    use crate::term::{Step, TermKind};

    /// The sizes in MiB that a chain of steps gets in `room_mib`, between a load and a result that hold nothing.
    fn matched(sizes_mib: &[usize], room_mib: usize) -> Vec<usize> {
        let load = example::product(example::TILES).stage.terms.remove(0);
        let mut terms = vec![load.clone()];
        for input in 0..=sizes_mib.len() {
            let copy = Step::element_wise(Program::input(0, DType::F64), [input][..].into());
            terms.push(Term { kind: TermKind::Step(copy), ..load.clone() });
        }
        let placement = |mib: &usize| Placement {
            buffer_bytes: mib << 20,
            buffers: 1,
            turns: 10.0,
            ..Placement::default()
        };
        let mut placements: Vec<Placement> =
            [&[0], sizes_mib, &[0]].concat().iter().map(placement).collect();
        match_sizes(&terms, &[], &mut placements, (room_mib << 20) as f64);
        placements[1..=sizes_mib.len()]
            .iter()
            .map(|placement| placement.buffer_bytes >> 20)
            .collect()
    }

    #[test]
    fn small_results_take_large_buffers_that_are_idle() {
        assert_eq!(matched(&[64, 64, 32, 32], 128), [64; 4]);
    }

    #[test]
    fn no_further_large_buffer_is_asked_for() {
        assert_eq!(matched(&[64, 32, 16, 8], 256), [64, 32, 64, 8]);
    }

    #[test]
    fn the_peak_stays_within_the_room() {
        assert_eq!(matched(&[64, 8, 40, 40], 80), [64, 8, 40, 40]);
    }
}
