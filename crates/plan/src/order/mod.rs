//! The order in which an einsum's operands are contracted.

mod exhaustive;
mod greedy;

use einstream_tensor::{Dims, Error, Result};

use crate::term::Label;

/// Pairs to contract. The operands are numbered from 0, and each result gets the next number.
pub type Path = Vec<(usize, usize)>;

/// Up to this many operands, the best order is always found.
const ALWAYS_EXHAUSTIVE: usize = 10;

/// An einsum in which every label is on two operands or in the output.
pub struct Network<'a> {
    pub inputs: Vec<Dims<Label>>,
    pub output: &'a [Label],
    /// By label.
    pub extents: &'a [usize],
}

/// The `variant`th best order, and true; or the best and false if there is no such other order.
pub fn find(network: &Network<'_>, variant: usize) -> (Path, bool) {
    match network.inputs.len() {
        0 | 1 => (Path::new(), false),
        2 => (vec![(0, 1)], false),
        count if count <= ALWAYS_EXHAUSTIVE => exhaustive::Subsets::new(network).nth_best(variant),
        _ => (greedy::order(network), false),
    }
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
