//! Every instruction set, and the lookalikes of all, against naive loops on seeded random nests.
//!
//! Every operand and workspace lies against a page that may not be touched (see `guarded`), so a
//! kernel that reads or writes past its memory stops the tests.

mod array;
mod casts;
mod convolutions;
mod guarded;
mod many_threads;
mod misuse;
mod operations;
mod pairs;
mod products;
mod reference;
mod sweeps;
mod weights;

use einstream_kernels::InstructionSet;
use einstream_tensor::DType;

const ARITHMETIC: [DType; 5] = [DType::F32, DType::F64, DType::C64, DType::C128, DType::I64];

/// The first `count` seeds; or under an emulator, one in TEST_SEED_STEP of them.
fn seeds(count: u64) -> impl Iterator<Item = u64> {
    (0..count).step_by(std::env::var("TEST_SEED_STEP").map_or(1, |step| step.parse().unwrap()))
}

fn sets() -> impl Iterator<Item = InstructionSet> {
    // An emulator is there for its own instructions, and the lookalikes are the same everywhere.
    let is_emulated = std::env::var_os("TEST_SEED_STEP").is_some();
    let lookalikes = InstructionSet::lookalikes().filter(move |_| !is_emulated);
    InstructionSet::available().iter().copied().chain(lookalikes)
}
