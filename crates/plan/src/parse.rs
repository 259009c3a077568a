//! The text of an einsum expression, in numpy's language.
//!
//! This checks all that can be checked without the operands. `subscripts` does the rest.

use std::collections::HashSet;

use einstream_tensor::{Error, Result};

/// One item of an operand's subscripts. Items sort as they stand in an implicit output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subscript {
    /// `...`: any number of axes, which broadcast.
    Ellipsis,
    /// A letter, or any other character that can be an index.
    Letter(char),
    /// A number, from the interleaved form.
    Number(usize),
}

impl std::fmt::Display for Subscript {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ellipsis => f.write_str("..."),
            Self::Letter(letter) => write!(f, "{letter}"),
            Self::Number(number) => write!(f, "[{number}]"),
        }
    }
}

/// An expression that is well formed, but has not met its operands yet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expression {
    /// By operand: its subscripts.
    pub(crate) inputs: Vec<Vec<Subscript>>,
    /// The result's subscripts, written out even if the text left them implicit.
    pub(crate) output: Vec<Subscript>,
}

/// Subscripts as text.
pub fn spell(subscripts: &[Subscript]) -> String {
    subscripts.iter().map(Subscript::to_string).collect()
}

impl Expression {
    /// Parses text such as `ik,kj->ij`.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_parts(text)
            .map_err(|error| error.within(format_args!("in the expression '{text}'")))
    }

    fn parse_parts(text: &str) -> Result<Self> {
        let (inputs, output) = match text.split_once("->") {
            Some((inputs, output)) => (inputs, Some(output)),
            None => (text, None),
        };
        let parse_subscripts = |part| parse_subscripts(part, text);
        let inputs = inputs.split(',').map(parse_subscripts).collect::<Result<_>>()?;
        let output = output.map(parse_subscripts).transpose()?;
        Self::new(inputs, output)
    }

    /// An expression from its parts. Without `output`, the result has the indices that appear once,
    /// sorted: `kj,ik` means `kj,ik->ij`.
    pub fn new(inputs: Vec<Vec<Subscript>>, output: Option<Vec<Subscript>>) -> Result<Self> {
        for subscripts in inputs.iter().chain(&output) {
            check_one_ellipsis(subscripts)?;
        }
        let mut used: Vec<Subscript> = inputs.iter().flatten().copied().collect();
        used.sort_unstable();
        let output = output.unwrap_or_else(|| implicit_output(&used));
        check_output(&output, &used)?;
        Ok(Self { inputs, output })
    }

    /// The number of operands.
    pub(crate) fn operands(&self) -> usize {
        self.inputs.len()
    }
}

fn check_one_ellipsis(subscripts: &[Subscript]) -> Result<()> {
    let ellipses = subscripts.iter().filter(|&&subscript| subscript == Subscript::Ellipsis).count();
    if ellipses > 1 {
        return Err(Error::request(format!("'{}' has more than one '...'", spell(subscripts))));
    }
    Ok(())
}

/// The output of an expression without `->`. `used` has all the operands' subscripts, sorted.
fn implicit_output(used: &[Subscript]) -> Vec<Subscript> {
    let mut output = Vec::new();
    for repeats in used.chunk_by(|a, b| a == b) {
        if repeats.len() == 1 || repeats[0] == Subscript::Ellipsis {
            output.push(repeats[0]);
        }
    }
    output
}

/// Checks that the output's indices are distinct, and among the sorted subscripts in `used`.
fn check_output(output: &[Subscript], used: &[Subscript]) -> Result<()> {
    let mut seen = HashSet::new();
    for index in output.iter().filter(|&&subscript| subscript != Subscript::Ellipsis) {
        if !seen.insert(index) {
            return Err(Error::request(format!("index '{index}' appears twice in the output")));
        }
        if used.binary_search(index).is_err() {
            return Err(Error::request(format!("output index '{index}' is in no operand")));
        }
    }
    Ok(())
}

/// Parses the subscripts of one operand, or of the output, which are a part of `whole`.
fn parse_subscripts(text: &str, whole: &str) -> Result<Vec<Subscript>> {
    let mut subscripts = Vec::with_capacity(text.len());
    let mut rest = text;
    while let Some(character) = rest.chars().next() {
        if let Some(after) = rest.strip_prefix("...") {
            subscripts.push(Subscript::Ellipsis);
            rest = after;
            continue;
        }
        rest = &rest[character.len_utf8()..];
        let is_sign = character.is_whitespace() || matches!(character, '…' | '→');
        if is_sign && is_counted_to(character, whole) {
            subscripts.push(Subscript::Letter(character));
        } else if !character.is_whitespace() {
            subscripts.push(parse_letter(character)?);
        }
    }
    Ok(subscripts)
}

/// Whether `whole` seems to have reached `character` by counting. Generators of large networks count through
/// all of Unicode from `À` on, and so pass its spaces, its ellipsis and its arrow.
fn is_counted_to(character: char, whole: &str) -> bool {
    let before = char::from_u32(u32::from(character).wrapping_sub(1));
    character > 'À' && before.is_some_and(|before| whole.contains(before))
}

fn parse_letter(character: char) -> Result<Subscript> {
    let advice = match character {
        '.' | '…' => "an ellipsis is three dots, '...'",
        '-' | '>' | '→' => "the output follows a single '->'",
        ',' => "there is only one output",
        _ if character.is_control() => "indices are letters, digits or signs",
        _ => return Ok(Subscript::Letter(character)),
    };
    Err(Error::request(format!("unexpected '{}': {advice}", character.escape_debug())))
}
