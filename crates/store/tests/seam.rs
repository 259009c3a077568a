//! The crate's layers stay apart. These tests read its source.

use std::fs;
use std::path::{Path, PathBuf};

/// A line of code, and where it is.
struct Line {
    /// From `src`.
    file: PathBuf,
    text: String,
}

/// The lines at or under `path` in `src`, but for comments and unit tests.
fn code_under(path: &Path) -> Vec<Line> {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(path);
    if full.is_dir() {
        let names = full.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        return names.flat_map(|name| code_under(&path.join(name))).collect();
    }
    let source = fs::read_to_string(full).unwrap();
    let code = source.lines().take_while(|line| *line != "#[cfg(test)]");
    let code = code.filter(|line| !line.trim_start().starts_with("//"));
    code.map(|text| Line { file: path.into(), text: text.into() }).collect()
}

/// Whether `text` has `word`, and not only as the end of a longer name.
fn has_word(text: &str, word: &str) -> bool {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut starts = text.match_indices(word).map(|(at, _)| at);
    starts.any(|at| !word.starts_with(is_in_name) || !text[..at].ends_with(is_in_name))
}

/// Asserts that no code in the folder `within` has any of `words`, but at or under `exceptions`.
#[track_caller]
fn assert_absent(within: &str, words: &[&str], exceptions: &[&str]) {
    let lines = code_under(Path::new(within));
    assert!(!lines.is_empty(), "{within} has no code");
    for Line { file, text } in lines {
        if !exceptions.iter().any(|exception| file.starts_with(exception)) {
            let found = words.iter().find(|word| has_word(&text, word));
            assert_eq!(found, None, "in {}: {text}", file.display());
        }
    }
}

#[test]
fn no_format_opens_a_file() {
    let modules = ["std::fs", "fs::", "File::", "OpenOptions", "os::", "tempfile", "rustix"];
    let local = ["local::", "local_folder", "followed(", "open_hidden", ".handle()"];
    let methods_of_paths = [
        ".exists()",
        ".try_exists()",
        ".is_file()",
        ".is_dir()",
        ".is_symlink()",
        ".metadata()",
        ".symlink_metadata()",
        ".read_dir()",
        ".read_link()",
        ".canonicalize()",
    ];
    assert_absent("formats", &[&modules[..], &local, &methods_of_paths].concat(), &[]);
}

#[test]
fn one_file_gives_a_library_a_path() {
    assert_absent("formats", &["local_path", "H5File::"], &["formats/hdf5/library.rs"]);
}

#[test]
fn only_the_table_names_a_format_from_outside() {
    assert_absent("", &["zarr::"], &["formats/table.rs", "formats/zarr"]);
    assert_absent("", &["hdf5::"], &["formats/table.rs", "formats/hdf5", "formats/mod.rs"]);
    assert_absent("", &["FORMAT.", "FORMAT)", "::FORMAT"], &["formats"]);
}

#[test]
fn lower_layers_know_nothing_of_higher_ones() {
    assert_absent("bytes", &["commit::", "formats::", "Location", "Source", "Sink"], &[]);
    assert_absent("commit", &["formats::", "Location", "Claim::take("], &[]);
}
