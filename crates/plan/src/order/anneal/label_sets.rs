//! Sets of labels as bits, laid out so that the number of points in a set is quick to find.
//!
//! A set is a slice of words, and all the labels in one word have the same extent. So a word with n
//! bits set spans its extent to the power n, which is a count of bits and a look-up. A circuit on
//! qubits with 200 labels, all of extent 2, needs four words.

use crate::order::Network;
use crate::term::Label;

const WORD_BITS: usize = u64::BITS as usize;

/// Where a label is in a set.
#[derive(Clone, Copy, Default)]
struct Place {
    word: usize,
    bit: usize,
}

/// The layout of the sets of one network's labels.
pub struct LabelBits {
    /// By word: its labels' extent, to each power from 0 to 64.
    powers: Vec<[f64; WORD_BITS + 1]>,
    /// By label.
    places: Vec<Place>,
}

impl LabelBits {
    pub fn new(network: &Network<'_>) -> Self {
        let extents = network.extents;
        let mut labels = network.labels();
        labels.sort_unstable_by_key(|&label| (extents[label], label));

        let mut powers = Vec::new();
        let mut places = vec![Place::default(); extents.len()];
        for of_one_extent in labels.chunk_by(|&a, &b| extents[a] == extents[b]) {
            let extent = extents[of_one_extent[0]] as f64;
            for of_one_word in of_one_extent.chunks(WORD_BITS) {
                for (bit, &label) in of_one_word.iter().enumerate() {
                    places[label] = Place { word: powers.len(), bit };
                }
                powers.push(std::array::from_fn(|power| extent.powi(power as i32)));
            }
        }
        Self { powers, places }
    }

    /// The number of words in a set.
    pub fn words(&self) -> usize {
        self.powers.len()
    }

    /// Adds `labels` to `set`.
    pub fn insert(&self, set: &mut [u64], labels: &[Label]) {
        for &label in labels {
            let Place { word, bit } = self.places[label];
            set[word] |= 1 << bit;
        }
    }

    pub fn contains(&self, set: &[u64], label: Label) -> bool {
        let Place { word, bit } = self.places[label];
        set[word] >> bit & 1 == 1
    }

    /// The number of points that two sets span together: the multiply-adds of contracting two
    /// tensors with those labels.
    pub fn union_points(&self, a: &[u64], b: &[u64]) -> f64 {
        let mut points = 1.0;
        for ((powers, a), b) in self.powers.iter().zip(a).zip(b) {
            points *= powers[(a | b).count_ones() as usize];
        }
        points
    }
}
