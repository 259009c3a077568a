//! An expression bound to its operands' shapes.
//!
//! `...ik,kj->...ij` on the shapes (7, 2, 3) and (3, 5) has four indices. Those under the ellipsis
//! come first, and then the letters in order: 0 is the broadcast axis, and 1, 2, 3 are `i`, `j`,
//! `k`. So the inputs are `[0, 1, 3]` and `[3, 2]`, the output is `[0, 1, 2]`, and the extents are
//! `[7, 2, 5, 3]`.

use einstream_tensor::{Dims, Error, Result, format_shape};

use crate::parse::{Expression, Subscript, spell};

/// An einsum with its ellipses expanded and its indices numbered from zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subscripts {
    /// The index on each axis of each operand. An axis of extent 1 may have a longer index.
    pub inputs: Vec<Dims<usize>>,
    /// The index on each axis of the result.
    pub output: Dims<usize>,
    /// The extent of each index.
    pub extents: Vec<usize>,
    /// The letter of each index that has one.
    pub letters: Vec<Option<char>>,
}

/// An index before it has a number. Axes with equal names have one index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct IndexName {
    subscript: Subscript,
    /// Under an ellipsis, how many of its axes follow this one: broadcasting aligns the last axes.
    axes_after: usize,
}

/// One axis of one operand.
#[derive(Clone, Copy)]
struct OperandAxis {
    operand: usize,
    axis: usize,
    extent: usize,
}

/// Where an index has been met so far.
#[derive(Clone, Copy, Default)]
struct Sightings {
    /// The axis that gives it its extent: the first whose extent is not 1, if there is one.
    defining: Option<OperandAxis>,
    /// Its first axis in the latest operand that has it.
    latest: Option<OperandAxis>,
}

impl Subscripts {
    /// The number of terms in each element of the result.
    pub(crate) fn terms(&self) -> f64 {
        let summed = (0..self.extents.len()).filter(|index| !self.output.contains(index));
        summed.map(|index| self.extents[index] as f64).product()
    }

    /// By Cauchy–Schwarz, the norm of the result is at most the product of the operands' norms, times this. An index
    /// that is summed within one operand meets a vector of ones, whose norm is the root of its extent.
    pub(crate) fn norm_of_ones<'s>(&self, shapes: impl Iterator<Item = &'s [usize]>) -> f64 {
        // By index: the number of operands that vary along it.
        let mut holders = vec![0; self.extents.len()];
        for (shape, indices) in shapes.zip(&self.inputs) {
            let mut counted = Dims::new();
            for (&index, &extent) in indices.iter().zip(shape) {
                if extent > 1 && !counted.contains(&index) {
                    counted.push(index);
                    holders[index] += 1;
                }
            }
        }
        let is_lone = |index: &usize| holders[*index] < 2 && !self.output.contains(index);
        (0..self.extents.len())
            .filter(is_lone)
            .map(|index| (self.extents[index] as f64).sqrt())
            .product()
    }

    /// Checks `expression` against `shapes`. `describe` names an operand for messages.
    pub fn bind(
        expression: &Expression,
        shapes: &[&[usize]],
        describe: &dyn Fn(usize) -> String,
    ) -> Result<Self> {
        check_operand_count(expression, shapes.len())?;
        let named_inputs = name_axes(expression, shapes, describe)?;
        // An index's number is the position of its name in this list.
        let mut names: Vec<IndexName> = named_inputs.iter().flatten().copied().collect();
        names.sort_unstable();
        names.dedup();

        let broadcast_axes =
            names.iter().take_while(|name| name.subscript == Subscript::Ellipsis).count();
        if broadcast_axes > 0 && !expression.output.contains(&Subscript::Ellipsis) {
            return Err(Error::request(
                "the operands have axes under '...', so the output needs '...' too",
            ));
        }

        let number_axes = |axes: &Dims<IndexName>| -> Dims<usize> {
            axes.iter().map(|name| names.partition_point(|other| other < name)).collect()
        };
        let inputs: Vec<Dims<usize>> = named_inputs.iter().map(number_axes).collect();
        let output = number_axes(&expand_ellipsis(&expression.output, broadcast_axes));
        let extents = find_extents(&inputs, shapes, &names, describe)?;
        let letters = names.iter().map(IndexName::letter).collect();
        Ok(Self { inputs, output, extents, letters })
    }
}

impl IndexName {
    /// Printed plans and exported code name an index by it, where a digit, a sign or a space would mislead.
    fn letter(&self) -> Option<char> {
        let Subscript::Letter(letter) = self.subscript else { return None };
        (letter.is_ascii_alphabetic() || !(letter.is_ascii() || letter.is_whitespace()))
            .then_some(letter)
    }
}

impl Sightings {
    /// Notes that the index is on `new`. The error is an earlier axis whose extent disagrees.
    fn add(&mut self, new: OperandAxis) -> std::result::Result<(), OperandAxis> {
        let in_same_operand = self.latest.filter(|earlier| earlier.operand == new.operand);
        let must_equal = match in_same_operand {
            // A diagonal must be square: an extent of 1 broadcasts only between operands.
            Some(earlier) => Some(earlier),
            None => self.defining.filter(|earlier| earlier.extent != 1 && new.extent != 1),
        };
        if let Some(earlier) = must_equal
            && earlier.extent != new.extent
        {
            return Err(earlier);
        }
        if in_same_operand.is_none() {
            self.latest = Some(new);
        }
        if self.defining.is_none_or(|earlier| earlier.extent == 1) {
            self.defining = Some(new);
        }
        Ok(())
    }
}

fn check_operand_count(expression: &Expression, given: usize) -> Result<()> {
    let expected = expression.operands();
    if given == expected && given > 0 {
        return Ok(());
    }
    let verb = if given == 1 { "was" } else { "were" };
    Err(Error::request(format!(
        "the expression has subscripts for {expected} operands, but {given} {verb} given"
    )))
}

/// By operand: the name of the index on each of its axes.
fn name_axes(
    expression: &Expression,
    shapes: &[&[usize]],
    describe: &dyn Fn(usize) -> String,
) -> Result<Vec<Dims<IndexName>>> {
    let mut named_inputs = Vec::with_capacity(shapes.len());
    for (operand, (subscripts, shape)) in expression.inputs.iter().zip(shapes).enumerate() {
        let has_ellipsis = subscripts.contains(&Subscript::Ellipsis);
        let indices = subscripts.len() - usize::from(has_ellipsis);
        let axes = shape.len();
        if axes < indices || (axes > indices && !has_ellipsis) {
            return Err(Error::request(format!(
                "'{}' has {indices} indices, but {} has {axes} axes, of shape {}",
                spell(subscripts),
                describe(operand),
                format_shape(shape),
            )));
        }
        named_inputs.push(expand_ellipsis(subscripts, axes - indices));
    }
    Ok(named_inputs)
}

/// A name for each axis, where an ellipsis stands for `broadcast_axes` of them.
fn expand_ellipsis(subscripts: &[Subscript], broadcast_axes: usize) -> Dims<IndexName> {
    let mut names = Dims::new();
    for &subscript in subscripts {
        let axes = if subscript == Subscript::Ellipsis { broadcast_axes } else { 1 };
        for axes_after in (0..axes).rev() {
            names.push(IndexName { subscript, axes_after });
        }
    }
    names
}

/// By index: its extent, on which all its axes must agree.
fn find_extents(
    inputs: &[Dims<usize>],
    shapes: &[&[usize]],
    names: &[IndexName],
    describe: &dyn Fn(usize) -> String,
) -> Result<Vec<usize>> {
    let mut sightings = vec![Sightings::default(); names.len()];
    for (operand, indices) in inputs.iter().enumerate() {
        for (axis, &index) in indices.iter().enumerate() {
            let new = OperandAxis { operand, axis, extent: shapes[operand][axis] };
            if let Err(earlier) = sightings[index].add(new) {
                return Err(extents_differ(names[index], earlier, new, describe));
            }
        }
    }
    // Every name came from an axis, so every index has been met.
    Ok(sightings.iter().filter_map(|index| index.defining).map(|axis| axis.extent).collect())
}

fn extents_differ(
    name: IndexName,
    earlier: OperandAxis,
    later: OperandAxis,
    describe: &dyn Fn(usize) -> String,
) -> Error {
    let index = match name.subscript {
        Subscript::Ellipsis => "an axis under '...'".into(),
        subscript => format!("index '{subscript}'"),
    };
    let place = |OperandAxis { operand, axis, extent }| {
        format!("{extent} in {} (axis {axis})", describe(operand))
    };
    Error::request(format!("{index} is {} but {}", place(earlier), place(later)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_in_the_docs_is_numbered_as_they_say() {
        let expression = Expression::parse("...ik,kj->...ij").unwrap();
        let bound = Subscripts::bind(&expression, &[&[7, 2, 3], &[3, 5]], &|_| String::new());
        let bound = bound.unwrap();
        assert_eq!(bound.inputs[0][..], [0, 1, 3]);
        assert_eq!(bound.inputs[1][..], [3, 2]);
        assert_eq!(bound.output[..], [0, 1, 2]);
        assert_eq!(bound.extents, [7, 2, 5, 3]);
    }
}
