//! An order for a network whose results must be small: slicing and annealing take turns.
//!
//! A label that is *sliced* has a loop around the contractions, which then see a shorter tile of it. Those that do not
//! run over the label are repeated in that loop. So the best tree for whole tensors may be a very bad one for slices.
//! Here one tile is halved at a time, and the tree is then annealed to suit the tiles so far.

use super::label_sets::LabelBits;
use super::tree::ContractionTree;
use super::{Annealer, TEMPERATURES, ticks_per_round};
use crate::interrupt::Interrupt;
use crate::order::{Network, Path, Slices};
use crate::term::Label;

/// Annealing begins at this temperature, which mends the tree without melting it.
const WARM: usize = TEMPERATURES / 3;

/// An order, found from `start`, and tiles in which none of its inner results has over `max_len` elements.
/// `allowed_ticks` is as for [`improve`](super::improve). Returns `None` if it is interrupted.
pub fn improve_in_slices(
    network: &Network<'_>,
    start: Path,
    max_len: f64,
    allowed_ticks: impl Fn(f64) -> f64,
    interrupt: &Interrupt,
) -> Option<(Path, Slices)> {
    let labels = network.labels();
    let mut tiles = network.extents.to_vec();
    let mut path = start;
    // The search after each halving, which is known once the unsliced tree has been seen.
    let mut ticks_per_halving = None;
    loop {
        let sliced = Network { inputs: network.inputs.clone(), extents: &tiles, ..*network };
        let bits = LabelBits::new(&sliced);
        let mut tree = ContractionTree::new(&sliced, &bits, &path);
        tree.max_len = tree.largest().1.max(max_len);
        if let Some(ticks) = ticks_per_halving {
            let rounds: f64 = ticks / ticks_per_round(&path, &bits);
            let mut annealer = Annealer::new(tree);
            annealer.run(rounds.ceil() as usize, WARM, interrupt)?;
            tree = annealer.best;
            path = tree.path();
        }

        let (node, len) = tree.largest();
        let halvings = (len / max_len).log2().max(1.0);
        ticks_per_halving.get_or_insert(allowed_ticks(2.0 * tree.cost()) / halvings);
        let can_shrink =
            |&&label: &&Label| len > max_len && tiles[label] > 1 && tree.has(node, label);
        let candidates =
            labels.iter().filter(can_shrink).map(|&label| (label, tree.cost_over(label)));
        let Some((label, _)) = candidates.max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
        tiles[label] = tiles[label].div_ceil(2);
    }
    let sliced = labels.into_iter().filter(|&label| tiles[label] < network.extents[label]);
    Some((path, sliced.map(|label| (label, tiles[label])).collect()))
}
