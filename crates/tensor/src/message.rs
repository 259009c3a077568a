//! Messages that name options without knowing how the user spells them.
//!
//! The command says `--memory 4MiB` where Python says `memory="4MiB"`. So a message keeps each option
//! that it names as a [`Mention`], and the front end that shows the message spells it.

use std::fmt;

use crate::printable;

/// An option that a message can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is the option of that name")]
pub enum OptionName {
    Asymmetric,
    Atol,
    Bits,
    Chunks,
    DropBelow,
    Dtype,
    Format,
    Imatrix,
    Keep,
    Memory,
    Output,
    Overwrite,
    Per,
    Precision,
    Resume,
    Rtol,
    Scratch,
    Threads,
}

impl OptionName {
    /// The name in lower case, with an underscore between its words.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Asymmetric => "asymmetric",
            Self::Atol => "atol",
            Self::Bits => "bits",
            Self::Chunks => "chunks",
            Self::DropBelow => "drop_below",
            Self::Dtype => "dtype",
            Self::Format => "format",
            Self::Imatrix => "imatrix",
            Self::Keep => "keep",
            Self::Memory => "memory",
            Self::Output => "out",
            Self::Overwrite => "overwrite",
            Self::Per => "per",
            Self::Precision => "precision",
            Self::Resume => "resume",
            Self::Rtol => "rtol",
            Self::Scratch => "scratch",
            Self::Threads => "threads",
        }
    }

    /// Whether the option is on or off, and so takes no value.
    pub const fn is_switch(self) -> bool {
        matches!(self, Self::Asymmetric | Self::Overwrite | Self::Resume)
    }

    /// The option set to text, such as `4MiB`.
    pub fn set_to(self, text: impl fmt::Display) -> Mention {
        Mention { option: self, value: Some(OptionValue::Text(printable(text.to_string()))) }
    }

    /// The option set to a number.
    pub fn set_to_number(self, number: impl fmt::Display) -> Mention {
        Mention { option: self, value: Some(OptionValue::Number(number.to_string())) }
    }
}

/// A value that a message suggests for an option.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OptionValue {
    /// One that a programming language puts in quotes.
    Text(String),
    /// A number, in digits.
    Number(String),
}

/// An option as a message names it: alone, or with a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mention {
    /// The option.
    pub option: OptionName,
    /// The value to give it, if the message suggests one.
    pub value: Option<OptionValue>,
}

impl Mention {
    /// The command's spelling, such as `--memory 4MiB`.
    pub fn as_flag(&self) -> String {
        let flag = match self.option {
            OptionName::Output => "-o".to_owned(),
            option => format!("--{}", option.name().replace('_', "-")),
        };
        match &self.value {
            Some(OptionValue::Text(value) | OptionValue::Number(value)) => {
                format!("{flag} {value}")
            }
            None => flag,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Option(Mention),
}

/// Text that is safe to print, with options in it. [`message!`](crate::message) makes one.
///
/// `Display` spells the options as the command's flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    parts: Vec<Part>,
}

impl Message {
    /// This message, followed by `more`.
    pub fn then(mut self, more: impl Into<Self>) -> Self {
        self.parts.extend(more.into().parts);
        self
    }

    /// The text, with each option as `spell` gives it.
    pub fn spelled(&self, spell: impl Fn(&Mention) -> String) -> String {
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Text(words) => text.push_str(words),
                Part::Option(mention) => text.push_str(&spell(mention)),
            }
        }
        text
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled(Mention::as_flag))
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self { parts: vec![Part::Text(printable(text))] }
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&String> for Message {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<Mention> for Message {
    fn from(mention: Mention) -> Self {
        Self { parts: vec![Part::Option(mention)] }
    }
}

impl From<OptionName> for Message {
    fn from(option: OptionName) -> Self {
        Mention { option, value: None }.into()
    }
}

/// Joins its arguments into a [`Message`]. A literal is a format string. Anything else is an
/// [`OptionName`], a [`Mention`], a string or another message.
///
/// ```
/// use einstream_tensor::{OptionName, message};
///
/// let file = "c.npy";
/// let message = message!("{file} exists; use ", OptionName::Overwrite, " to replace it");
/// assert_eq!(message.to_string(), "c.npy exists; use --overwrite to replace it");
/// ```
#[macro_export]
macro_rules! message {
    (@part $text:literal) => {
        format!($text)
    };
    (@part $part:expr) => {
        $part
    };
    ($($part:expr),+ $(,)?) => {
        $crate::Message::default()$(.then($crate::message!(@part $part)))+
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_options_are_spelled() {
        let file = "my --memory\u{1b}.npy";
        let message = message!("{file} needs ", OptionName::Memory.set_to("4MiB"));
        assert_eq!(message.to_string(), "my --memory\u{fffd}.npy needs --memory 4MiB");
        let spelled = message.spelled(|mention| mention.option.name().to_uppercase());
        assert_eq!(spelled, "my --memory\u{fffd}.npy needs MEMORY");
    }
}
