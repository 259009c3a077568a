//! `einstream doctor`.

use std::ffi::OsStr;

use einstream_backend::Capabilities;
use einstream_tensor::{Error, ErrorKind, Result, format_size};
use einstream_tools::doctor::{Diagnosis, diagnose, latest_release};

use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also ask the package index, through pip, for a newer release
    #[arg(long)]
    check_updates: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, python: &OsStr) -> Result<()> {
    let mut diagnosis = diagnose(python);
    let latest = arguments.check_updates.then(|| latest_release(python)).transpose();
    let latest =
        latest.inspect_err(|error| diagnosis.problems.push(error.to_string())).ok().flatten();
    if arguments.json {
        let mut document = serde_json::to_value(&diagnosis).map_err(Error::caused_by)?;
        document["latest_version"] = serde_json::json!(latest.map(|(version, _)| version));
        output::print(output::json(&document)?)?;
    } else {
        lines(&diagnosis).iter().map(|line| output::plain(line)).try_for_each(output::print)?;
        match latest {
            Some((version, true)) => {
                output::print(format_args!("{version} is out: pip install -U einstream"))?
            }
            Some(_) => output::print("There is no newer release.")?,
            None => {}
        }
    }
    match &diagnosis.problems[..] {
        [] => Ok(()),
        problems => Err(Error::new(ErrorKind::Io, problems.join("; "))),
    }
}

fn abilities(capabilities: &Capabilities) -> String {
    let others = [
        (capabilities.mixed_precision, "bf16"),
        (capabilities.int8_product, "int8"),
        (capabilities.int8_convolution, "int8 convolution"),
        (capabilities.per_channel_scales, "quantization"),
    ];
    let types = capabilities.dtypes.iter().map(|dtype| dtype.short_name());
    let all: Vec<_> =
        types.chain(others.iter().filter_map(|&(has, name)| has.then_some(name))).collect();
    format!(
        "{} ({}): {}",
        capabilities.description,
        format!("{:?}", capabilities.kind).to_uppercase(),
        all.join(", ")
    )
}

fn lines(found: &Diagnosis) -> Vec<String> {
    let or_none =
        |items: Vec<String>| if items.is_empty() { "none found".into() } else { items.join("; ") };
    let limits = found
        .memory_limits
        .iter()
        .map(|(name, &bytes)| format!("{} ({name})", format_size(bytes as f64)));
    let [l1_cache, l2_cache] =
        [found.l1_cache, found.l2_cache].map(|bytes| format_size(bytes as f64));
    let speeds: Vec<String> =
        found.rung_speeds.iter().map(|(rung, speed)| format!("{rung} {speed:.1}")).collect();
    let mut lines = vec![
        format!("einstream     {}", found.version),
        format!("processor     {} × {}: {}", found.processors, found.cpu, found.features.join(" ")),
        format!("caches        {l1_cache} and {l2_cache} for each core"),
        format!("rungs         {} times as fast as f64", speeds.join(", ")),
        format!("memory        {}", or_none(limits.collect())),
        format!("accelerators  {}", or_none(found.accelerators.clone())),
        String::new(),
    ];
    lines.extend(found.backends.iter().map(|backend| {
        let details = backend.capabilities.as_ref().map(abilities).or(backend.reason.clone());
        format!(
            "{:13} {:4} {}",
            backend.name,
            if backend.available { "yes" } else { "no" },
            details.unwrap_or_default()
        )
    }));
    lines.push(String::new());
    lines.extend(found.software.iter().map(|package| {
        let advice = package.advice.map(|advice| {
            format!("for {}, {} or later: {advice}", package.needed_for, package.least)
        });
        format!(
            "{:13} {:14} {}",
            package.name,
            package.version.as_deref().unwrap_or("not found"),
            advice.as_deref().unwrap_or("works")
        )
    }));
    lines.extend([
        String::new(),
        format!("self-test     {}", if found.problems.is_empty() { "passed" } else { "FAILED" }),
    ]);
    lines
}
