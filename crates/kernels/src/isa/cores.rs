//! What the vector units of a kind of core can do, where its instruction set does not say.
//!
//! Without VNNI, products of 16-bit integers take two instructions: one multiplies pairs, and one adds. A
//! vector then has twice the products that one of `f32` has. What that gains depends on the ports that
//! those instructions go to, which differ between cores with the same instruction set:
//!
//! | Core | Vectors of pairs a cycle | Vectors of `f32` a cycle | Gain |
//! |---|---|---|---|
//! | AMD from Zen 3 on: the additions have ports of their own | 2 | 2 | 2 |
//! | Intel from Skylake on, with AVX2: three ports do both instructions | 1.5 | 2 | 1.5 |
//! | The same with AVX-512: two ports do both | 1 | 2 | 1 |
//! | Haswell, Broadwell, and AMD up to Zen 2: one port multiplies | 1 | 2 | 1 |
//!
//! A table gives every processor of one type the same plans, and so the same bits. Timing would not.

use std::sync::OnceLock;

/// A kind of x86-64 core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Core {
    AmdFromZen3,
    IntelFromSkylake,
    /// An older one, or one of another maker.
    Other,
}

impl Core {
    /// That of this processor.
    pub fn present() -> Self {
        // A hypervisor takes long to answer CPUID.
        static CORE: OnceLock<Core> = OnceLock::new();
        *CORE.get_or_init(Self::detect)
    }

    #[cfg(target_arch = "x86_64")]
    fn detect() -> Self {
        use std::arch::x86_64::{__cpuid, __cpuid_count};

        let names = __cpuid(0);
        let vendor = [names.ebx, names.edx, names.ecx].map(u32::to_le_bytes);
        // CLFLUSHOPT came with Skylake, whose model numbers are many.
        let has_clflushopt = names.eax >= 7 && __cpuid_count(7, 0).ebx & (1 << 23) != 0;
        Self::of(vendor.as_flattened(), __cpuid(1).eax, has_clflushopt)
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn detect() -> Self {
        Self::Other
    }

    /// From what CPUID tells: the vendor's name, the signature with the family, and one feature.
    fn of(vendor: &[u8], signature: u32, has_clflushopt: bool) -> Self {
        const ZEN_3_FAMILY: u32 = 0x19;
        let family = ((signature >> 8) & 0xf) + ((signature >> 20) & 0xff);
        match vendor {
            b"AuthenticAMD" if family >= ZEN_3_FAMILY => Self::AmdFromZen3,
            b"GenuineIntel" if has_clflushopt => Self::IntelFromSkylake,
            _ => Self::Other,
        }
    }

    /// The gain of the table above, in vectors of `vector_bytes`.
    pub fn gain_of_pairs(self, vector_bytes: usize) -> f64 {
        match self {
            Self::AmdFromZen3 => 2.0,
            Self::IntelFromSkylake if vector_bytes < 64 => 1.5,
            Self::IntelFromSkylake | Self::Other => 1.0,
        }
    }

    /// Whether it streams from memory at about twice the typical rate, in vectors of `vector_bytes`. Zen 5
    /// draws 30 GB/s, while Intel's server cores gained no bandwidth with their wider vectors.
    pub fn has_fast_streams(self, vector_bytes: usize) -> bool {
        self == Self::AmdFromZen3 && vector_bytes >= 64
    }
}

#[test]
fn cores_are_told_by_their_signatures() {
    let gain = |vendor: &[u8], signature, has_clflushopt, vector_bytes| {
        Core::of(vendor, signature, has_clflushopt).gain_of_pairs(vector_bytes)
    };
    // EPYC Rome, Milan and Turin.
    assert_eq!(gain(b"AuthenticAMD", 0x0083_0f10, true, 32), 1.0);
    assert_eq!(gain(b"AuthenticAMD", 0x00a0_0f11, true, 32), 2.0);
    assert_eq!(gain(b"AuthenticAMD", 0x00b0_0f21, true, 32), 2.0);
    // Xeons with Haswell's cores, and with Skylake's in both widths.
    assert_eq!(gain(b"GenuineIntel", 0x0003_06f2, false, 32), 1.0);
    assert_eq!(gain(b"GenuineIntel", 0x0005_0654, true, 32), 1.5);
    assert_eq!(gain(b"GenuineIntel", 0x0005_0654, true, 64), 1.0);
}
