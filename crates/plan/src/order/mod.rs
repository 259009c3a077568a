//! The order in which an einsum's operands are contracted.

mod anneal;
mod exhaustive;
mod greedy;

use std::collections::HashMap;

use einstream_tensor::{Dims, Error, Result};

use crate::Interrupt;
use crate::term::Label;

/// Pairs to contract. The operands are numbered from 0, and each result gets the next number.
pub type Path = Vec<(usize, usize)>;

/// Up to this many operands, the best order is always found.
const ALWAYS_EXHAUSTIVE: usize = 10;

/// Up to this many, it is found if the job is worth the search.
const MAX_EXHAUSTIVE: usize = 16;

/// Annealing takes memory for each pair of an operand and a label, so more keep their greedy order.
const MAX_ANNEALED: usize = 2048;

/// Search effort is counted in steps of about a nanosecond, not timed, so that plans repeat. A job
/// gets a step for this many of its flops, which is about a tenth of its time, up to a limit.
const FLOPS_PER_STEP: f64 = 300.0;
const MIN_STEPS: f64 = 3e6;
const MAX_STEPS: f64 = 2.4e9;

/// Steps for each pair of subsets in the exhaustive search.
const STEPS_PER_SPLIT: f64 = 5.0;

/// An einsum in which every label is on two operands or in the output.
pub struct Network<'a> {
    pub inputs: Vec<Dims<Label>>,
    pub output: &'a [Label],
    /// By label.
    pub extents: &'a [usize],
}

/// Gives the order of the network that `key` describes, from `search` or from an earlier search.
/// One that is interrupted gives none.
pub type Remembered = fn(key: &str, search: &dyn Fn() -> Option<Path>) -> Option<Path>;

/// Finds orders, and keeps the costly ones: a graph may be lowered several times.
pub struct Orders {
    /// Which of the good orders to take: 0 for the best.
    pub variant: usize,
    /// Whether some einsum had an order of that rank.
    pub has_variant: bool,
    /// By the operands' and then the output's labels, with their extents.
    known: HashMap<Vec<Dims<(Label, usize)>>, Path>,
    remembered: Remembered,
    interrupt: Interrupt,
}

impl Orders {
    pub fn new(remembered: Remembered, interrupt: Interrupt) -> Self {
        Self { variant: 0, has_variant: false, known: HashMap::new(), remembered, interrupt }
    }

    /// The order for `network`: of the rank asked for if there is one, and else the best.
    pub fn find(&mut self, network: &Network<'_>) -> Path {
        match network.inputs.len() {
            0 | 1 => Path::new(),
            2 => vec![(0, 1)],
            ..=ALWAYS_EXHAUSTIVE => {
                let (path, exists) = exhaustive::Subsets::new(network).nth_best(self.variant);
                self.has_variant |= exists;
                path
            }
            _ => {
                let terms = network.inputs.iter().map(|labels| &labels[..]).chain([network.output]);
                let key = terms.map(|labels| {
                    labels.iter().map(|&label| (label, network.extents[label])).collect()
                });
                let find = |key: &Vec<_>| {
                    let found = (self.remembered)(&format!("{key:?}"), &|| {
                        search(network, &self.interrupt)
                    });
                    found.unwrap_or_else(|| greedy::order(network))
                };
                self.known.entry(key.collect()).or_insert_with_key(find).clone()
            }
        }
    }
}

fn search(network: &Network<'_>, interrupt: &Interrupt) -> Option<Path> {
    let allowance = |flops: f64| (flops / FLOPS_PER_STEP).clamp(MIN_STEPS, MAX_STEPS);
    let operands = network.inputs.len();
    let exhaustive_steps = if operands <= MAX_EXHAUSTIVE {
        STEPS_PER_SPLIT * 3f64.powi(operands as i32)
    } else {
        f64::INFINITY
    };
    let start = greedy::order(network);
    if operands > MAX_ANNEALED {
        return Some(start);
    }
    let steps = |flops| allowance(flops).min(exhaustive_steps / 4.0);
    let (path, flops) = anneal::improve(network, &start, steps, interrupt)?;
    Some(if exhaustive_steps <= allowance(flops) {
        exhaustive::Subsets::new(network).nth_best(0).0
    } else {
        path
    })
}

/// Converts a path as numpy writes it: positions in a list from which each step removes its
/// operands, and to which it appends its result.
pub fn path_from_positions(steps: &[Vec<usize>], operands: usize) -> Result<Path> {
    let mut list: Vec<usize> = (0..operands).collect();
    let mut path = Path::new();
    for step in steps {
        let mut positions = step.clone();
        positions.sort_unstable();
        positions.dedup();
        if positions.len() != step.len() || positions.last().is_none_or(|&last| last >= list.len())
        {
            return Err(Error::request(format!(
                "the path's step {step:?} must name distinct operands among the {} that are left",
                list.len()
            )));
        }
        let taken: Vec<usize> = positions.iter().rev().map(|&at| list.remove(at)).collect();
        list.extend(taken.into_iter().reduce(|a, b| {
            path.push((b, a));
            operands + path.len() - 1
        }));
    }
    if list.len() > 1 {
        return Err(Error::request(format!("the path leaves {} operands, not one", list.len())));
    }
    Ok(path)
}
