//! Standard output, and results as text.

use std::io::{self, Write};

use einstream_engine::Tensor;
use einstream_tensor::{DType, Error, ErrorKind, Result, Scalar, printable};

/// The version of the JSON that the commands themselves put together.
pub const SCHEMA: u32 = 1;

/// Prints a line. A reader that has seen enough and closed the pipe is no error.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", printable(text.to_string())) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Io, format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Names come from files, and must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    let text = serde_json::to_string_pretty(value)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot write JSON: {cause}")))?;
    // JSON need not escape the control characters from DEL on, but terminals obey them too.
    let escaped = |letter: char| match letter {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.into(),
    };
    Ok(text.chars().map(escaped).collect())
}

/// A tensor in memory as nested lists, with every digit. Real ones are valid JSON, if finite.
pub fn nested_lists(tensor: &Tensor<'_>) -> String {
    fn list(tensor: &Tensor<'_>, index: &mut Vec<usize>) -> String {
        let Some(&extent) = tensor.shape().get(index.len()) else {
            let element = tensor.memory().map(|(bytes, layout)| {
                Scalar::read(layout.dtype, &bytes[layout.position(index)..])
            });
            return element.map_or_else(String::new, |value| number(value, tensor.dtype()));
        };
        let is_row = index.len() + 1 == tensor.shape().len();
        let separator = if is_row { ", ".into() } else { format!(",\n{:1$}", "", index.len() + 1) };
        let items = (0..extent).map(|at| {
            index.push(at);
            let item = list(tensor, index);
            index.pop();
            item
        });
        format!("[{}]", items.collect::<Vec<_>>().join(&separator))
    }
    list(tensor, &mut Vec::new())
}

fn number(value: Scalar, dtype: DType) -> String {
    let real = |x: f64| {
        if x == f64::INFINITY {
            "Infinity".into()
        } else if x == f64::NEG_INFINITY {
            "-Infinity".into()
        } else if dtype.real() == DType::F64 {
            format!("{x:?}")
        } else {
            format!("{:?}", x as f32)
        }
    };
    match value {
        Scalar::Int(x) => x.to_string(),
        Scalar::Unsigned(x) => x.to_string(),
        Scalar::Real(x) => real(x),
        Scalar::Complex(re, im) => format!(
            "{}{}{}j",
            real(re),
            if im.is_sign_negative() { '-' } else { '+' },
            real(im.abs())
        ),
    }
}
