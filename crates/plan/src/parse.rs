//! The text of an einsum expression, in numpy's language.

use std::collections::HashSet;

use einstream_tensor::{Error, Result};

/// One item of an operand's subscripts. Labels order as their implicit output does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subscript {
    /// `...`: any number of axes, which broadcast.
    Ellipsis,
    /// A letter.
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
    pub(crate) inputs: Vec<Vec<Subscript>>,
    pub(crate) output: Vec<Subscript>,
}

/// Subscripts as text.
pub fn spell(subscripts: &[Subscript]) -> String {
    subscripts.iter().map(Subscript::to_string).collect()
}

impl Expression {
    /// Parses text such as `ik,kj->ij`.
    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let (inputs, output) =
                text.split_once("->").map_or((text, None), |(i, o)| (i, Some(o)));
            let inputs = inputs.split(',').map(parse_term).collect::<Result<_>>()?;
            Self::new(inputs, output.map(parse_term).transpose()?)
        };
        parse().map_err(|error| error.within(format_args!("in the expression '{text}'")))
    }

    /// An expression from its parts. Without `output`, it is the labels that appear once, sorted.
    pub fn new(inputs: Vec<Vec<Subscript>>, output: Option<Vec<Subscript>>) -> Result<Self> {
        for term in inputs.iter().chain(&output) {
            if term.iter().filter(|&&subscript| subscript == Subscript::Ellipsis).count() > 1 {
                return Err(Error::request(format!("'{}' has more than one '...'", spell(term))));
            }
        }
        let mut used: Vec<_> = inputs.iter().flatten().copied().collect();
        used.sort_unstable();
        let output = output.unwrap_or_else(|| {
            let runs = used.chunk_by(|a, b| a == b);
            runs.filter(|run| run.len() == 1 || run[0] == Subscript::Ellipsis)
                .map(|run| run[0])
                .collect()
        });
        let mut seen = HashSet::new();
        for label in output.iter().filter(|&&label| label != Subscript::Ellipsis) {
            if !seen.insert(label) {
                return Err(Error::request(format!("index '{label}' appears twice in the output")));
            }
            if used.binary_search(label).is_err() {
                return Err(Error::request(format!("output index '{label}' is in no operand")));
            }
        }
        Ok(Self { inputs, output })
    }

    /// The number of operands.
    pub(crate) fn operands(&self) -> usize {
        self.inputs.len()
    }
}

fn parse_term(term: &str) -> Result<Vec<Subscript>> {
    let mut subscripts = Vec::with_capacity(term.len());
    let mut rest = term;
    while let Some(next) = rest.chars().next() {
        if let Some(after) = rest.strip_prefix("...") {
            subscripts.push(Subscript::Ellipsis);
            rest = after;
            continue;
        }
        rest = &rest[next.len_utf8()..];
        let advice = match next {
            _ if next.is_whitespace() => continue,
            '.' | '…' => "an ellipsis is three dots, '...'",
            '-' | '>' | '→' => "the output follows a single '->'",
            ',' => "there is only one output",
            // Generators of large networks count through all of Unicode, not only its letters.
            _ if next.is_ascii_alphabetic() || !(next.is_ascii() || next.is_control()) => {
                subscripts.push(Subscript::Letter(next));
                continue;
            }
            _ => "indices are letters",
        };
        return Err(Error::request(format!("unexpected '{}': {advice}", next.escape_debug())));
    }
    Ok(subscripts)
}
