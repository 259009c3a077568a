//! What the machine has.

use std::sync::OnceLock;

pub use einstream_runtime::processors;
use sysinfo::{MemoryRefreshKind, System};

/// The limits on this process's memory, each with what sets it.
pub fn memory_limits() -> Vec<(&'static str, usize)> {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let limits = [
        ("machine", Some(system.total_memory() as usize)),
        ("cgroup", cgroup_limit()),
        ("SLURM", slurm_limit()),
        ("ulimit -v", address_limit()),
    ];
    limits
        .into_iter()
        .filter_map(|(name, bytes)| {
            Some((name, bytes.filter(|bytes| (1..usize::MAX / 4).contains(bytes))?))
        })
        .collect()
}

/// Half of the least of them.
pub fn default_memory() -> usize {
    memory_limits().into_iter().map(|limit| limit.1).min().unwrap_or(2 << 30) / 2
}

/// The processor's name.
pub fn processor_name() -> String {
    let mut system = System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    let name = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|name| !name.is_empty());
    name.unwrap_or(std::env::consts::ARCH).into()
}

/// What measurements hold for. Virtual machines give many processors one name.
pub fn hardware() -> &'static str {
    static HARDWARE: OnceLock<String> = OnceLock::new();
    HARDWARE.get_or_init(|| format!("{} {:?}", processor_name(), features()))
}

/// The features of the processor that the kernels use.
pub fn features() -> Vec<&'static str> {
    #[allow(unused_macros, reason = "some processors have no kernels of their own")]
    macro_rules! detected {
        ($test:ident: $($name:tt)*) => { [$(($name, std::arch::$test!($name))),*] };
    }
    #[cfg(target_arch = "x86_64")]
    let features = detected!(is_x86_feature_detected: "sse4.2" "avx" "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512vnni" "avx512bf16");
    #[cfg(target_arch = "aarch64")]
    let features = detected!(is_aarch64_feature_detected: "neon" "dotprod");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let features: [(&str, bool); 0] = [];
    features.into_iter().filter_map(|(name, is_there)| is_there.then_some(name)).collect()
}

/// The first of the numbers in an environment variable.
pub fn number_in(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.split(',').next()?.trim().parse().ok()
}

/// The least limit on this process's control group and those above it, in version 1 or 2.
fn cgroup_limit() -> Option<usize> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &std::path::Path| {
            std::fs::read_to_string(format!("{root}{}/{file}", group.display()))
                .ok()?
                .trim()
                .parse::<usize>()
                .ok()
        };
        std::path::Path::new(path).ancestors().filter_map(limit).min()
    });
    limits.min()
}

fn slurm_limit() -> Option<usize> {
    let per_cpu = || {
        number_in("SLURM_MEM_PER_CPU")?.checked_mul(number_in("SLURM_CPUS_ON_NODE").unwrap_or(1))
    };
    number_in("SLURM_MEM_PER_NODE")
        .or_else(per_cpu)
        .map(|mebibytes| mebibytes.saturating_mul(1 << 20))
}

/// The limit that `ulimit -v` sets.
fn address_limit() -> Option<usize> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    limits
        .lines()
        .find_map(|line| line.strip_prefix("Max address space"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}
