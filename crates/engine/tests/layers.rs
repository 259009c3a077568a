//! The engine's modules form layers, so that each can be understood from those before it.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module may use only those before it.
const LAYERS: [&str; 21] = [
    "options",
    "limits",
    "config",
    "cache",
    "tuning",
    "backends",
    "report",
    "array",
    "computation",
    "tensor",
    "contraction",
    "session",
    "accuracy",
    "resume",
    "shard",
    "quantize",
    "convolution",
    "layer",
    "direct",
    "job",
    "listing",
];

fn files_below(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.into()];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| files_below(&entry.unwrap().path())).collect()
}

/// The names that follow `crate::` in the code of `source`, also within braces.
fn modules_used(source: &str) -> Vec<String> {
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join("\n");
    let first_word = |text: &str| -> String {
        text.trim()
            .chars()
            .take_while(|&letter| letter.is_alphanumeric() || letter == '_')
            .collect()
    };
    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{').and_then(|group| group.split_once('}')) {
            Some((group, _)) => modules.extend(group.split(',').map(first_word)),
            None => modules.push(first_word(path)),
        }
    }
    modules.retain(|name| !name.is_empty());
    modules
}

#[test]
fn paths_are_found_in_code_and_not_in_comments() {
    let source =
        "use crate::{cache, config::Config};\n/// crate::job\nfn f() { crate::limits::g() }";
    assert_eq!(modules_used(source), ["cache", "config", "limits"]);
}

#[test]
fn no_module_uses_a_later_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layer_of = |module: &str| LAYERS.iter().position(|&layer| layer == module);
    for file in files_below(&root) {
        let top = file.strip_prefix(&root).unwrap().iter().next().unwrap();
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        if module == "lib" {
            continue;
        }
        let layer = layer_of(module).unwrap_or_else(|| panic!("{module} is in no layer"));
        for used in modules_used(&fs::read_to_string(&file).unwrap()) {
            // A name that the crate's root exports would hide which module it is from.
            let is_earlier = layer_of(&used).is_some_and(|used_layer| used_layer <= layer);
            assert!(is_earlier, "{} uses crate::{used}", file.display());
        }
    }
}
