//! Text that is safe to show.

/// `text` without the control characters that could steer a terminal. Names come from files, and may
/// hold any. Line breaks and tabs stay.
pub fn printable(text: String) -> String {
    let steers = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    if text.contains(steers) { text.replace(steers, "\u{fffd}") } else { text }
}
