//! The sizes of the processor's caches, from which the blocks of a product follow.
//!
//! The operating system is asked first, and about its first core, so that every run on a machine with
//! two kinds of core gets the same answer.

use std::sync::OnceLock;

/// What one core has of each cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSizes {
    /// The first-level cache for data.
    pub l1_bytes: usize,
    /// The second-level cache; or this core's share of it, where several cores have one together.
    pub l2_bytes: usize,
}

/// One cache, as a system describes it.
#[derive(Clone, Copy, Debug)]
struct Cache {
    level: usize,
    bytes: usize,
    /// How many hardware threads use it.
    threads: usize,
}

impl CacheSizes {
    /// For a system that does not say. Most processors have at least this.
    const ASSUMED: Self = Self { l1_bytes: 32 << 10, l2_bytes: 512 << 10 };

    /// Those of this machine.
    pub fn detected() -> Self {
        static DETECTED: OnceLock<CacheSizes> = OnceLock::new();
        *DETECTED.get_or_init(|| {
            Self::of(&from_system()).or_else(|| Self::of(&from_cpuid())).unwrap_or(Self::ASSUMED)
        })
    }

    /// From a core's data caches, if they include both levels.
    fn of(caches: &[Cache]) -> Option<Self> {
        let at_level = |level| caches.iter().find(|cache| cache.level == level && cache.bytes > 0);
        let first = at_level(1)?;
        let second = at_level(2)?;
        // The threads that share a first-level cache are one core.
        let cores = (second.threads / first.threads.max(1)).max(1);
        Some(Self { l1_bytes: first.bytes, l2_bytes: second.bytes / cores })
    }

    /// The sizes that blocks are made for. A virtual machine may report nonsense, and the workspace has
    /// no room for blocks that would fill a larger second level.
    pub(crate) fn for_blocks(self) -> Self {
        Self {
            l1_bytes: self.l1_bytes.clamp(16 << 10, 128 << 10),
            l2_bytes: self.l2_bytes.clamp(256 << 10, 2 << 20),
        }
    }
}

impl Default for CacheSizes {
    fn default() -> Self {
        Self::detected()
    }
}

#[cfg(target_os = "linux")]
fn from_system() -> Vec<Cache> {
    from_sysfs("/sys/devices/system/cpu/cpu0/cache".as_ref())
}

/// Reads the folders `index0`, `index1` and so on in `folder`, each of which describes one cache.
#[cfg(target_os = "linux")]
fn from_sysfs(folder: &std::path::Path) -> Vec<Cache> {
    let describe = |folder: std::path::PathBuf| {
        let read = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
        if read("type")?.trim() == "Instruction" {
            return None;
        }
        let kibibytes: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        // A bit for each thread, in hexadecimal with commas.
        let map = read("shared_cpu_map")?;
        let threads: u32 =
            map.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
        let level = read("level")?.trim().parse().ok()?;
        Some(Cache { level, bytes: kibibytes.saturating_mul(1 << 10), threads: threads as usize })
    };
    let folders = (0..).map(|index| folder.join(format!("index{index}")));
    folders.take_while(|folder| folder.is_dir()).filter_map(describe).collect()
}

/// Apple's own processors describe their fast cores as `perflevel0`. Intel's are left to CPUID.
#[cfg(target_os = "macos")]
fn from_system() -> Vec<Cache> {
    use std::ffi::{CStr, c_char, c_int, c_void};

    unsafe extern "C" {
        fn sysctlbyname(
            name: *const c_char,
            value: *mut c_void,
            value_len: *mut usize,
            new: *mut c_void,
            new_len: usize,
        ) -> c_int;
    }
    // A name that is missing reads as zero. A value of four bytes fills the low half.
    let read = |name: &CStr| {
        let mut value = 0u64;
        let mut len = size_of::<u64>();
        // SAFETY: the name ends in a zero, and `value` has room for `len` bytes.
        unsafe {
            sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut len, std::ptr::null_mut(), 0)
        };
        value as usize
    };
    if cfg!(target_arch = "x86_64") {
        return Vec::new();
    }
    let threads = read(c"hw.perflevel0.cpusperl2");
    vec![
        Cache { level: 1, bytes: read(c"hw.perflevel0.l1dcachesize"), threads: 1 },
        Cache { level: 2, bytes: read(c"hw.perflevel0.l2cachesize"), threads },
    ]
}

#[cfg(windows)]
fn from_system() -> Vec<Cache> {
    /// `SYSTEM_LOGICAL_PROCESSOR_INFORMATION`, with its union read as a `CACHE_DESCRIPTOR`.
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Relation {
        processor_mask: usize,
        relationship: u32,
        _alignment: [u64; 0],
        level: u8,
        _associativity: u8,
        _line_bytes: u16,
        bytes: u32,
        kind: u32,
        _rest: u32,
    }
    const RELATION_CACHE: u32 = 2;
    const CACHE_INSTRUCTION: u32 = 1;
    /// The call describes at most 64 threads, each of which has a few relations.
    const MAX_RELATIONS: usize = 1024;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetLogicalProcessorInformation(relations: *mut Relation, bytes: *mut u32) -> i32;
    }
    let mut relations = vec![Relation::default(); MAX_RELATIONS];
    let mut bytes = size_of_val(&relations[..]) as u32;
    // SAFETY: the buffer has `bytes`, and any bits are a `Relation`. After a failure it has no caches.
    unsafe { GetLogicalProcessorInformation(relations.as_mut_ptr(), &mut bytes) };
    relations.retain(|relation| {
        let is_of_first_core = relation.processor_mask & 1 == 1;
        relation.relationship == RELATION_CACHE
            && relation.kind != CACHE_INSTRUCTION
            && is_of_first_core
    });
    let describe = |relation: Relation| Cache {
        level: relation.level.into(),
        bytes: relation.bytes as usize,
        threads: relation.processor_mask.count_ones() as usize,
    };
    relations.into_iter().map(describe).collect()
}

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
fn from_system() -> Vec<Cache> {
    Vec::new()
}

/// Intel lists its caches in leaf 4, and AMD in the same form in leaf 0x8000001D. The simpler leaf
/// 0x80000006 will not do: under some hypervisors it gives a fifth of an Intel core's second level.
#[cfg(target_arch = "x86_64")]
fn from_cpuid() -> Vec<Cache> {
    use std::arch::x86_64::{__cpuid, __cpuid_count, CpuidResult};

    const END_OF_LIST: usize = 0;
    const INSTRUCTION_CACHE: usize = 2;
    /// No processor has more, and a faulty hypervisor might never end the list.
    const MAX_CACHES: u32 = 8;

    let field = |register: u32, first_bit: u32, bits: u32| {
        (u64::from(register >> first_bit) & ((1 << bits) - 1)) as usize
    };
    let mut caches = Vec::new();
    for leaf in [4, 0x8000_001d] {
        // The first leaf of each half gives the last that exists there.
        if __cpuid(leaf & 0x8000_0000).eax < leaf {
            continue;
        }
        for index in 0..MAX_CACHES {
            let CpuidResult { eax, ebx, ecx, .. } = __cpuid_count(leaf, index);
            match field(eax, 0, 5) {
                END_OF_LIST => break,
                INSTRUCTION_CACHE => continue,
                _ => {}
            }
            // Each count is stored less one.
            let ways = field(ebx, 22, 10) + 1;
            let partitions = field(ebx, 12, 10) + 1;
            let line_bytes = field(ebx, 0, 12) + 1;
            let sets = field(ecx, 0, 32) + 1;
            caches.push(Cache {
                level: field(eax, 5, 3),
                bytes: (ways * partitions * line_bytes).saturating_mul(sets),
                threads: field(eax, 14, 12) + 1,
            });
        }
    }
    caches
}

#[cfg(not(target_arch = "x86_64"))]
fn from_cpuid() -> Vec<Cache> {
    Vec::new()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// The sizes for a folder with these caches, each as its type, level, size and map.
    fn sizes_for(caches: &[[&str; 4]]) -> Option<CacheSizes> {
        let folder = tempfile::tempdir().unwrap();
        for (index, values) in caches.iter().enumerate() {
            let folder = folder.path().join(format!("index{index}"));
            std::fs::create_dir(&folder).unwrap();
            for (name, value) in ["type", "level", "size", "shared_cpu_map"].iter().zip(values) {
                std::fs::write(folder.join(name), format!("{value}\n")).unwrap();
            }
        }
        CacheSizes::of(&from_sysfs(folder.path()))
    }

    #[test]
    fn two_threads_of_one_core_do_not_halve_its_caches() {
        let both = "00000001,00000001";
        let ice_lake = [
            ["Instruction", "1", "32K", both],
            ["Data", "1", "48K", both],
            ["Unified", "2", "1280K", both],
            ["Unified", "3", "55296K", "ffffffff,ffffffff"],
        ];
        assert_eq!(
            sizes_for(&ice_lake),
            Some(CacheSizes { l1_bytes: 48 << 10, l2_bytes: 1280 << 10 })
        );
    }

    #[test]
    fn cores_that_share_a_second_level_each_get_a_part() {
        let cluster = [["Data", "1", "32K", "01"], ["Unified", "2", "4096K", "0f"]];
        assert_eq!(sizes_for(&cluster), Some(CacheSizes { l1_bytes: 32 << 10, l2_bytes: 1 << 20 }));
    }

    #[test]
    fn a_system_that_lacks_a_size_is_not_believed() {
        assert_eq!(sizes_for(&[]), None);
        assert_eq!(sizes_for(&[["Data", "1", "32K", "1"], ["Unified", "2", "", "1"]]), None);
        assert_eq!(sizes_for(&[["Data", "1", "32K", "1"], ["Unified", "2", "0K", "1"]]), None);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn cpuid_describes_both_levels() {
        let sizes = CacheSizes::of(&from_cpuid()).unwrap();
        assert!((16 << 10..=128 << 10).contains(&sizes.l1_bytes), "{sizes:?}");
        assert!((2 * sizes.l1_bytes..=32 << 20).contains(&sizes.l2_bytes), "{sizes:?}");
    }
}
