//! Orders that the user gives, in numpy's notation.

use einstream_tensor::{Error, Result};

use super::Path;

/// Converts a path as numpy writes it: positions in a list from which each step removes its
/// operands, and to which it appends its result.
///
/// ```
/// // B·v is number 3 in our notation, but is at position 1 in numpy's list, which is then [A, B·v].
/// let path = einstream_plan::path_from_positions(&[vec![1, 2], vec![0, 1]], 3).unwrap();
/// assert_eq!(path, [(1, 2), (0, 3)]);
/// ```
pub fn path_from_positions(steps: &[Vec<usize>], operands: usize) -> Result<Path> {
    let mut list: Vec<usize> = (0..operands).collect();
    let mut path = Path::new();
    for step in steps {
        let mut positions = step.clone();
        positions.sort_unstable();
        positions.dedup();
        let are_distinct = positions.len() == step.len();
        let last = positions.pop().filter(|&last| are_distinct && last < list.len());
        let Some(last) = last else {
            return Err(Error::request(format!(
                "the path's step {step:?} must name distinct operands among the {} that are left",
                list.len()
            )));
        };
        // A step may name any number of operands. They are taken from the last, so that removing
        // one does not move the others.
        let mut result = list.remove(last);
        for &position in positions.iter().rev() {
            path.push((list.remove(position), result));
            result = operands + path.len() - 1;
        }
        list.push(result);
    }
    if list.len() > 1 {
        return Err(Error::request(format!("the path leaves {} operands, not one", list.len())));
    }
    Ok(path)
}

/// The inverse of [`path_from_positions`].
pub fn positions_of_path(path: &Path) -> Vec<[usize; 2]> {
    let operands = path.len() + 1;
    // It stays sorted, since each result has a higher number than all before it.
    let mut list: Vec<usize> = (0..operands).collect();
    let mut steps = Vec::with_capacity(path.len());
    for (result, &(a, b)) in (operands..).zip(path) {
        let positions =
            [a.min(b), a.max(b)].map(|tensor| list.partition_point(|&other| other < tensor));
        list.remove(positions[1]);
        list.remove(positions[0]);
        list.push(result);
        steps.push(positions);
    }
    steps
}
