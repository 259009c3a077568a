//! Sizes and shapes as people write them.

use crate::{Error, Result};

/// Parses a number of bytes: `512MiB`, `2GB` (decimal), `1.5g` (GiB) or a plain count.
pub fn parse_size(text: &str) -> Result<usize> {
    let wrong = || {
        Error::request(format!(
            "'{text}' is not a size; write it like 512MiB, 2GB, 1.5g or a number of bytes"
        ))
    };
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let factor = match &lower.as_bytes()[digits.len()..] {
        [] | [b'b'] => 1.0,
        [prefix, rest @ ..] => {
            let power = b"kmgtp".iter().position(|p| p == prefix).ok_or_else(wrong)? as i32 + 1;
            match rest {
                b"" | b"i" | b"ib" => 1024f64.powi(power),
                b"b" => 1000f64.powi(power),
                _ => return Err(wrong()),
            }
        }
    };
    let bytes = digits.trim().replace('_', "").parse::<f64>().map_err(|_| wrong())? * factor;
    if (0.0..=isize::MAX as f64).contains(&bytes) { Ok(bytes as usize) } else { Err(wrong()) }
}

/// A number of bytes to three figures, in binary units.
pub fn format_size(bytes: f64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = (1..UNITS.len()).take_while(|&p| bytes >= 1024f64.powi(p as i32)).count();
    let value = bytes / 1024f64.powi(power as i32);
    let decimals =
        if power == 0 { 0 } else { [100.0, 10.0].iter().filter(|&&x| value < x).count() };
    format!("{value:.decimals$} {}", UNITS[power])
}

/// A shape as Python prints it.
pub fn format_shape(shape: &[usize]) -> String {
    let extents: Vec<_> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", extents.join(", "), if shape.len() == 1 { "," } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse() {
        for (text, bytes) in [
            ("512MiB", 512 << 20),
            ("2GB", 2_000_000_000),
            ("1.5g", 3 << 29),
            (" 64 kib ", 65536),
            ("1000", 1000),
            ("1e6", 1_000_000),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "MiB", "-1g", "1,5g", "3 parsecs", "nan", "1e30", "1é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print() {
        assert_eq!(format_size(1023.0), "1023 B");
        assert_eq!(format_size(1.5 * 1048576.0), "1.50 MiB");
        assert_eq!(format_size(192.0 * 1048576.0), "192 MiB");
    }
}
