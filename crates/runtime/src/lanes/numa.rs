//! Keeps each lane on one NUMA node, so that its tiles, which it touches first, are in local memory.
//! Only Linux is asked; elsewhere there is one node. This has never run on a machine with several.

use einstream_plan::Lanes;

/// The number of NUMA nodes that `threads` threads are spread over: one if they fit in one, and else all.
pub fn memory_nodes(threads: usize) -> usize {
    let nodes = system::nodes();
    if nodes.iter().any(|cpus| threads <= cpus.len()) { 1 } else { nodes.len().max(1) }
}

/// Binds this thread, and those that it starts, to the node of `lane`, until the result is dropped. Does
/// nothing unless the lanes divide evenly among several nodes.
pub fn bind(lane: usize, lanes: Lanes) -> Option<system::Binding> {
    let node_count = memory_nodes(lanes.count * lanes.threads);
    if node_count == 1 || !lanes.count.is_multiple_of(node_count) {
        return None;
    }
    system::Binding::to(&system::nodes()[lane * node_count / lanes.count])
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub enum Binding {}

    impl Binding {
        pub fn to(_cpus: &[usize]) -> Option<Self> {
            None
        }
    }

    pub fn nodes() -> &'static [Vec<usize>] {
        &[]
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::path::Path;
    use std::sync::OnceLock;

    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// The processors that a thread could use before it was bound.
    pub struct Binding(CpuSet);

    impl Binding {
        /// Binds this thread to those of `cpus` that it may use now.
        pub fn to(cpus: &[usize]) -> Option<Self> {
            let before = sched_getaffinity(None).ok()?;
            let mut set = CpuSet::new();
            for &cpu in cpus.iter().filter(|&&cpu| before.is_set(cpu)) {
                set.set(cpu);
            }
            sched_setaffinity(None, &set).ok()?;
            Some(Self(before))
        }
    }

    impl Drop for Binding {
        fn drop(&mut self) {
            _ = sched_setaffinity(None, &self.0);
        }
    }

    /// By node: those of its processors that this process may use. Nodes with none are left out.
    pub fn nodes() -> &'static [Vec<usize>] {
        static NODES: OnceLock<Vec<Vec<usize>>> = OnceLock::new();
        NODES.get_or_init(|| match sched_getaffinity(None) {
            Ok(allowed) => nodes_in("/sys/devices/system/node".as_ref(), &allowed),
            Err(_) => Vec::new(),
        })
    }

    fn nodes_in(folder: &Path, allowed: &CpuSet) -> Vec<Vec<usize>> {
        let mut nodes = Vec::new();
        for node in read_list(&folder.join("online")) {
            let mut cpus = read_list(&folder.join(format!("node{node}/cpulist")));
            cpus.retain(|&cpu| allowed.is_set(cpu));
            if !cpus.is_empty() {
                nodes.push(cpus);
            }
        }
        nodes
    }

    /// The numbers in a file that reads like `0-3,8`, as far as a set of processors can hold them.
    fn read_list(path: &Path) -> Vec<usize> {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
        };
        text.trim().split(',').filter_map(range).flatten().collect()
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn nodes_have_the_allowed_processors_of_their_lists() {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("online"), "0-2,4\n").unwrap();
            for (node, list) in [(0, "0-1,4-5\n"), (1, "\n"), (2, "2-3,6-7\n"), (4, "8\n")] {
                let node = folder.path().join(format!("node{node}"));
                std::fs::create_dir(&node).unwrap();
                std::fs::write(node.join("cpulist"), list).unwrap();
            }
            let mut allowed = CpuSet::new();
            (1..7).for_each(|cpu| allowed.set(cpu));
            assert_eq!(nodes_in(folder.path(), &allowed), [[1, 4, 5], [2, 3, 6]]);
        }

        #[test]
        fn a_binding_passes_to_new_threads_and_ends_when_dropped() {
            let count = || sched_getaffinity(None).unwrap().count();
            let allowed = sched_getaffinity(None).unwrap();
            let cpu = (0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap();
            let binding = Binding::to(&[cpu]).unwrap();
            assert_eq!([count(), std::thread::spawn(count).join().unwrap()], [1, 1]);
            drop(binding);
            assert_eq!(count(), allowed.count());
        }
    }
}
