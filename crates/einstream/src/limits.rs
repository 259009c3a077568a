//! The default budget and threads. Each is looked up once: a small job takes less time than that.

use std::sync::OnceLock;

use sysinfo::{MemoryRefreshKind, System};

/// Half of the machine's, the container's or the batch job's memory, whichever is least.
pub fn default_memory() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    *BYTES.get_or_init(|| {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let limits =
            [Some(system.total_memory() as usize), cgroup_limit(), slurm_limit(), address_limit()];
        limits.into_iter().flatten().filter(|&bytes| bytes > 0).min().unwrap_or(2 << 30) / 2
    })
}

/// `OMP_NUM_THREADS`, or else the processors that this process may use.
pub fn default_threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| {
        let available = || std::thread::available_parallelism().map_or(1, usize::from);
        number_in("OMP_NUM_THREADS").filter(|&threads| threads > 0).unwrap_or_else(available)
    })
}

fn number_in(variable: &str) -> Option<usize> {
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
    number_in("SLURM_MEM_PER_NODE").or_else(per_cpu).map(crate::mib)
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
