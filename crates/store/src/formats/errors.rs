//! Errors that every format words alike.

use std::path::Path;

use einstream_tensor::{Error, ErrorKind, OptionName, message};

use crate::Location;

/// The error for a file whose structure cannot be followed.
pub fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::input(format!("{} is damaged, truncated or not supported: {why}", path.display()))
}

/// An error that lists a file's arrays, for one that was not found or not named.
pub fn which_array(path: &Path, missing: Option<&str>, names: &[Option<String>]) -> Error {
    const SHOWN: usize = 20;
    let mut list: Vec<String> = names.iter().flatten().take(SHOWN).cloned().collect();
    if names.len() > SHOWN {
        list.push(format!("and {} more", names.len() - SHOWN));
    }
    let path = path.display();
    let holds = if list.is_empty() { "no arrays".into() } else { list.join(", ") };
    match (missing, list.first()) {
        (Some(name), _) => Error::new(
            ErrorKind::NotFound,
            format!("{path} has no array '{name}'; it holds {holds}"),
        ),
        (None, Some(first)) => {
            Error::request(format!("{path} holds {holds}; name one, as in {path}:{first}"))
        }
        (None, None) => Error::input(format!("{path} holds no arrays")),
    }
}

/// The error for an array that is there, and may not be replaced.
pub fn exists_error(location: &Location) -> Error {
    let message = message!("{location} exists; use ", OptionName::Overwrite, " to replace it");
    Error::of_kind(ErrorKind::Exists, message)
}
