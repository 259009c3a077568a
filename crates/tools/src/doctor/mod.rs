//! `einstream doctor`: what this machine has, and whether einstream works on it.

mod accelerators;
mod ask;
mod software;

use std::collections::BTreeMap;
use std::path::PathBuf;

use einstream::{Capabilities, DType, Einsum, Precision, Result, Tensor, mib};
use einstream_backend::{CacheSizes, Unavailable, self_test};
use einstream_engine::{Options, Session, backends, config, limits};
use serde::Serialize;

pub use software::{Package, latest_release};

/// The plugins that come with einstream's source, and what each is for.
const PLUGINS: [(&str, &str); 4] = [
    ("onednn", "oneDNN"),
    ("tblis", "TBLIS"),
    ("wgpu", "any GPU with Vulkan, Metal or DX12"),
    ("cuda", "NVIDIA GPUs"),
];

/// All the findings.
#[derive(Serialize)]
#[allow(missing_docs, reason = "docs/troubleshooting.md explains the keys")]
pub struct Diagnosis {
    schema: u32,
    pub version: &'static str,
    pub cpu: String,
    pub processors: usize,
    pub features: Vec<&'static str>,
    pub l1_cache: usize,
    pub l2_cache: usize,
    /// Each rung that a tolerance may choose, with its speed over that of `f64`.
    pub rung_speeds: BTreeMap<&'static str, f64>,
    pub memory_limits: BTreeMap<&'static str, usize>,
    pub accelerators: Vec<String>,
    pub backends: Vec<BackendState>,
    pub software: Vec<Package>,
    /// What is wrong with einstream itself, or with its configuration.
    pub problems: Vec<String>,
}

/// Whether a back end works here.
#[derive(Serialize)]
pub struct BackendState {
    /// Its name.
    pub name: String,
    /// Whether it passed its self-test.
    pub available: bool,
    /// Why not.
    pub reason: Option<String>,
    /// A plugin's file.
    pub path: Option<PathBuf>,
    /// What it can do.
    pub capabilities: Option<Capabilities>,
}

/// The built-in back ends of this architecture, with what each needs.
fn built_in() -> &'static [(&'static str, &'static str)] {
    match std::env::consts::ARCH {
        "x86_64" => &[
            ("avx512", "AVX-512"),
            ("avxvnni", "AVX-VNNI"),
            ("avx2", "AVX2, FMA and F16C"),
            ("avx", "AVX"),
        ],
        _ => &[],
    }
}

fn backends(problems: &mut Vec<String>) -> Result<Vec<BackendState>> {
    let mut states = Vec::new();
    for entry in backends::registry(&*config::current()?).entries() {
        let tested = entry.ready().and_then(|backend| {
            let faulty = |why| Unavailable::Faulty(format!("failed its self-test: {why}"));
            self_test(backend).map(|()| backend).map_err(faulty)
        });
        if let Err(Unavailable::Faulty(why)) = &tested {
            problems.push(format!("the back end {} {why}", entry.name));
        }
        states.push(BackendState {
            available: tested.is_ok(),
            capabilities: tested.as_ref().ok().map(|backend| backend.capabilities().clone()),
            reason: tested.err().map(|(Unavailable::Absent(why) | Unavailable::Faulty(why))| why),
            path: entry.path,
            name: entry.name,
        });
    }
    let lacking =
        built_in().iter().map(|(name, needs)| (name, format!("this processor lacks {needs}")));
    let unbuilt = PLUGINS.iter().map(|(name, purpose)| {
        (name, format!("the plugin for {purpose} is in no configured folder; `plugins/build {name}` builds it"))
    });
    for (&name, reason) in lacking.chain(unbuilt) {
        if states.iter().all(|state| state.name != name) {
            states.push(BackendState {
                name: name.into(),
                available: false,
                reason: Some(reason),
                path: None,
                capabilities: None,
            });
        }
    }
    Ok(states)
}

/// The speeds that plans are made with: those of this kind of core, or those that `tune` has
/// measured.
fn rung_speeds() -> Result<BTreeMap<&'static str, f64>> {
    let session = Session::new(Options::default())?;
    let machine = session.platform(DType::F64, session.budget_bytes())?.basis.machine;
    let speed =
        |rung: Precision| (rung.name(), f64::from(machine.rung_percents[rung as usize]) / 100.0);
    Ok([Precision::F32, Precision::Int16, Precision::BF16, Precision::Int8].map(speed).into())
}

/// A product from file to file, in a budget smaller than its operand. Says what went wrong.
fn round_trip() -> std::result::Result<(), Box<dyn std::error::Error>> {
    const SIDE: usize = 400;
    let folder = tempfile::tempdir()?;
    let entry = |at: usize| (at % 13) as f64 - 6.5;
    let matrix = Tensor::from_vec((0..SIDE * SIDE).map(entry).collect(), &[SIDE, SIDE])?;
    let stored = Einsum::from(matrix).memory(mib(4)).write_to(folder.path().join("a.h5"))?.tensor;
    let square = Einsum::from(stored.matmul(&stored)?)
        .memory(mib(1))
        .write_to(folder.path().join("c.npy"))?;
    let found = square.tensor.to_vec::<f64>()?;
    let exact = |at: usize| {
        (0..SIDE).map(|k| entry(at / SIDE * SIDE + k) * entry(k * SIDE + at % SIDE)).sum::<f64>()
    };
    match (0..SIDE * SIDE).step_by(37).find(|&at| found[at] != exact(at)) {
        Some(at) => Err(format!("element {at} is {}, not {}", found[at], exact(at)).into()),
        None => Ok(()),
    }
}

/// Looks at the machine, and tests every back end. `python` is the interpreter to ask for versions.
pub fn diagnose(python: &std::ffi::OsStr) -> Diagnosis {
    let mut problems = Vec::new();
    let backends = backends(&mut problems).unwrap_or_else(|error| {
        problems.push(error.to_string());
        Vec::new()
    });
    if !backends.is_empty() {
        problems.extend(
            round_trip().err().map(|error| format!("a product from file to file failed: {error}")),
        );
    }
    let (accelerators, cuda) = accelerators::find();
    Diagnosis {
        schema: 1,
        version: env!("CARGO_PKG_VERSION"),
        cpu: limits::processor_name(),
        processors: limits::processors(),
        features: limits::features(),
        l1_cache: CacheSizes::detected().l1_bytes,
        l2_cache: CacheSizes::detected().l2_bytes,
        rung_speeds: rung_speeds().unwrap_or_default(),
        memory_limits: limits::memory_limits().into_iter().collect(),
        accelerators,
        backends,
        software: software::packages(python, cuda),
        problems,
    }
}
