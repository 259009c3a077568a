//! An expression bound to its operands' shapes.

use einstream_tensor::{Dims, Error, Result, format_shape};

use crate::parse::{Expression, Subscript, spell};

/// An einsum with its ellipses expanded and its indices numbered from zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subscripts {
    /// The index on each axis of each operand. An axis of extent 1 may have a longer index.
    pub inputs: Vec<Dims<usize>>,
    pub output: Dims<usize>,
    /// The extent of each index.
    pub extents: Vec<usize>,
    /// The letter of each index that has one.
    pub letters: Vec<Option<char>>,
}

/// A label, or with `Ellipsis` the broadcast axis that is this far from the last.
type Key = (Subscript, usize);

impl Subscripts {
    /// Checks `expression` against `shapes`. `name` describes an operand for messages.
    pub fn bind(
        expression: &Expression,
        shapes: &[&[usize]],
        name: &dyn Fn(usize) -> String,
    ) -> Result<Self> {
        if shapes.len() != expression.operands() || shapes.is_empty() {
            return Err(Error::request(format!(
                "the expression has subscripts for {} operands, but {} given",
                expression.operands(),
                if shapes.len() == 1 { "1 was".into() } else { format!("{} were", shapes.len()) },
            )));
        }
        let mut terms = Vec::with_capacity(shapes.len());
        for (operand, (term, shape)) in expression.inputs.iter().zip(shapes).enumerate() {
            let labelled = term.iter().filter(|&&s| s != Subscript::Ellipsis).count();
            if shape.len() < labelled || (shape.len() > labelled && labelled == term.len()) {
                return Err(Error::request(format!(
                    "'{}' has {labelled} indices, but {} has {} axes, of shape {}",
                    spell(term),
                    name(operand),
                    shape.len(),
                    format_shape(shape),
                )));
            }
            terms.push(expand(term, shape.len() - labelled));
        }
        let mut keys: Vec<Key> = terms.iter().flatten().copied().collect();
        keys.sort_unstable();
        keys.dedup();
        let broadcast = keys.iter().take_while(|key| key.0 == Subscript::Ellipsis).count();
        if broadcast > 0 && !expression.output.contains(&Subscript::Ellipsis) {
            return Err(Error::request(
                "the operands have axes under '...', so the output needs '...' too",
            ));
        }
        let number =
            |term: &Dims<Key>| term.iter().map(|key| keys.partition_point(|k| k < key)).collect();
        let inputs: Vec<Dims<usize>> = terms.iter().map(number).collect();

        // For each index, the operand and axis that set its extent.
        let mut setters: Vec<Option<(usize, usize)>> = vec![None; keys.len()];
        // For each index, the last operand that had it, and its first axis there.
        let mut firsts = setters.clone();
        for (operand, indices) in inputs.iter().enumerate() {
            for (axis, &index) in indices.iter().enumerate() {
                let extent = shapes[operand][axis];
                // Only different operands broadcast: a diagonal must be square.
                let twin = firsts[index].filter(|&(o, _)| o == operand);
                firsts[index] = twin.or(Some((operand, axis)));
                let rival =
                    twin.or(setters[index].filter(|&(o, a)| extent != 1 && shapes[o][a] != 1));
                if let Some((other, other_axis)) = rival.filter(|&(o, a)| shapes[o][a] != extent) {
                    let what = match keys[index].0 {
                        Subscript::Ellipsis => "an axis under '...'".into(),
                        label => format!("index '{label}'"),
                    };
                    return Err(Error::request(format!(
                        "{what} is {} in {} (axis {other_axis}) but {extent} in {} (axis {axis})",
                        shapes[other][other_axis],
                        name(other),
                        name(operand),
                    )));
                }
                if setters[index].is_none_or(|(o, a)| shapes[o][a] == 1) {
                    setters[index] = Some((operand, axis));
                }
            }
        }
        let letter =
            |key: &Key| if let Subscript::Letter(letter) = key.0 { Some(letter) } else { None };
        Ok(Self {
            output: number(&expand(&expression.output, broadcast)),
            inputs,
            extents: setters
                .iter()
                .flatten()
                .map(|&(operand, axis)| shapes[operand][axis])
                .collect(),
            letters: keys.iter().map(letter).collect(),
        })
    }
}

fn expand(term: &[Subscript], broadcast: usize) -> Dims<Key> {
    let count = |subscript| if subscript == Subscript::Ellipsis { broadcast } else { 1 };
    term.iter().flat_map(|&s| (0..count(s)).rev().map(move |from_end| (s, from_end))).collect()
}
