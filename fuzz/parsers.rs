//! The libFuzzer target for every parser. An input's first byte says what the rest is.
//!
//! A finding is a panic, even one that the store would catch; a hang; or a huge allocation.
#![no_main]

use std::alloc::{self, GlobalAlloc, System};
use std::path::{Path, PathBuf};
use std::{env, fs};

use einstream_store::{Location, Source, list, open};
use einstream_tensor::{Layout, Region, ViewMut};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use parse::Expression;
use rust_hdf5::format::checksum::checksum_metadata;
use subscripts::Subscripts;

// Binding is private to the planner.
#[allow(dead_code)]
#[path = "../crates/plan/src/parse.rs"]
mod parse;
#[path = "../crates/plan/src/subscripts.rs"]
mod subscripts;

/// An array that asks for more workspace is not read, as if the budget had refused it.
const MAX_WORKSPACE_BYTES: usize = 8 << 20;
const MAX_ALLOCATION_BYTES: usize = 256 << 20;
const MAX_BOX_LEN: usize = 512;
const MAX_ARRAYS: usize = 3;

/// libFuzzer sees allocations only through a sanitizer, and pages never touched not at all.
struct Modest;

#[global_allocator]
static ALLOCATOR: Modest = Modest;

// SAFETY: every call goes to `System`. The panic does not unwind, as libFuzzer's hook aborts.
unsafe impl GlobalAlloc for Modest {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        assert!(layout.size() <= MAX_ALLOCATION_BYTES, "an allocation of {} bytes", layout.size());
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        // SAFETY: `pointer` came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fuzz_target!(|input: &[u8]| {
    let Some((kind, bytes)) = input.split_first() else { return };
    fs::create_dir_all(folder()).unwrap();
    match kind % 5 {
        0 => file(bytes),
        1 => zarr(bytes),
        2 => expression(bytes),
        4 => quantized(bytes),
        _ => _ = Location::parse(&String::from_utf8_lossy(bytes)).to_string(),
    }
});

fn folder() -> PathBuf {
    env::temp_dir().join(format!("einstream-fuzz-{}", std::process::id()))
}

fn file(bytes: &[u8]) {
    let path = folder().join("file");
    fs::write(&path, bytes).unwrap();
    read_all(&path);
}

/// A quantized tensor's header and codes, which are put into an npy file of bytes.
fn quantized(bytes: &[u8]) {
    let dict = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({},)}}", bytes.len());
    let len = (dict.len() as u16).to_le_bytes();
    file(&[b"\x93NUMPY\x01\x00", &len[..], dict.as_bytes(), bytes].concat());
}

/// The metadata, a zero byte, and the first chunk, under its key in two dimensions.
fn zarr(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let (metadata, chunk) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let is_old = !metadata.windows(9).any(|word| word == b"node_type");
    let (path, name, key) = match is_old {
        true => (folder().join("2.zarr"), ".zarray", "0.0"),
        false => (folder().join("3.zarr"), "zarr.json", "c/0/0"),
    };
    fs::create_dir_all(path.join(key).parent().unwrap()).unwrap();
    fs::write(path.join(name), metadata).unwrap();
    fs::write(path.join(key), chunk).unwrap();
    read_all(&path);
}

/// The text, a zero byte, and the shapes: a byte for each extent, and a comma between operands.
fn expression(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let text = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let Ok(expression) = Expression::parse(&text) else { return };
    let shapes: Vec<Vec<usize>> = (parts.next().unwrap_or_default().split(|&byte| byte == b','))
        .map(|shape| shape.iter().map(|&extent| extent.into()).collect())
        .collect();
    let shapes: Vec<&[usize]> = shapes.iter().map(Vec::as_slice).collect();
    _ = Subscripts::bind(&expression, &shapes, &|operand| operand.to_string());
}

fn read_all(path: &Path) {
    let entries = list(&path.into()).unwrap_or_default();
    for entry in entries.iter().filter(|entry| entry.info.is_ok()).take(MAX_ARRAYS) {
        if let Ok(input) = open(&entry.location, false) {
            read_corners(&*input.source);
        }
    }
}

/// Reads a small box at the first corner, and one at the last.
fn read_corners(source: &dyn Source) {
    let info = source.info();
    let whole = Region::whole(&info.shape);
    if whole.is_empty() || info.workspace_bytes > MAX_WORKSPACE_BYTES {
        return;
    }
    source.is_zero(&whole);
    let first = whole.slabs(MAX_BOX_LEN).next().unwrap();
    let mut last = first.clone();
    for axis in 0..info.shape.len() {
        last.shape[axis] = last.shape[axis].min(3);
        last.start[axis] = info.shape[axis] - last.shape[axis];
    }
    let mut workspace = vec![0; info.workspace_bytes];
    for region in [first, last] {
        let mut bytes = vec![0xff; region.len() * info.dtype.size()];
        let layout = Layout::row_major(info.dtype, &region.shape);
        let read = source.read(&region, ViewMut { bytes: &mut bytes, layout }, &mut workspace);
        if source.is_zero(&region) && read.is_ok() {
            assert!(bytes.iter().all(|&byte| byte == 0), "{region:?} is said to be zero");
        }
    }
}

fuzz_mutator!(|data: &mut [u8], len: usize, max_len: usize, seed: u32| {
    let mut random = fastrand::Rng::with_seed(seed.into());
    if len > 64 && data[1..].starts_with(b"\x89HDF") && random.u8(..8) > 0 {
        mutate_hdf5(&mut data[1..len], &mut random);
        return len;
    }
    let changed = (random.u8(..4) == 0).then(|| with_extreme_number(&data[..len], &mut random));
    match changed.flatten().filter(|changed| changed.len() <= max_len) {
        Some(changed) => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => fuzzer_mutate(data, len, max_len),
    }
});

/// A power of two, or a neighbour of one.
fn extreme(random: &mut fastrand::Rng) -> u64 {
    ((1_u128 << random.u8(..=64)) + 1 - random.u128(..3)) as u64
}

/// `text` with one of its decimal numbers replaced.
fn with_extreme_number(text: &[u8], random: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let digits: Vec<_> = (1..text.len()).filter(|&at| text[at].is_ascii_digit()).collect();
    let (before, after) = text.split_at(random.choice(digits)?);
    let end = after.iter().take_while(|byte| byte.is_ascii_digit()).count();
    Some([before, extreme(random).to_string().as_bytes(), &after[end..]].concat())
}

/// HDF5 is full of addresses and checksums, which most of libFuzzer's own mutations only break. So
/// a few bytes are changed in place, and their checksum is mended.
fn mutate_hdf5(file: &mut [u8], random: &mut fastrand::Rng) {
    const WINDOW: usize = 16;
    // Files are mostly padding.
    let used = (0..256).map(|_| random.usize(8..file.len() - WINDOW)).find(|&at| file[at] != 0);
    let Some(at) = used else { return };
    let block = checked_block(file, at);
    if random.bool() {
        fuzzer_mutate(&mut file[at - random.usize(..8)..][..WINDOW], WINDOW, WINDOW);
    } else {
        let width = 1 << random.u8(..4);
        file[at..][..width].copy_from_slice(&extreme(random).to_le_bytes()[..width]);
    }
    if let Some(block) = block {
        let checksum = checksum_metadata(&file[block.clone()]);
        file[block.end..][..4].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// The structure around `at`, from its signature to its checksum, if it has both.
fn checked_block(file: &[u8], at: usize) -> Option<std::ops::Range<usize>> {
    const MAX_LEN: usize = 640;
    let is_signature = |start: &usize| file[*start..][..4].iter().all(u8::is_ascii_uppercase);
    let start = (at.saturating_sub(MAX_LEN)..=at).rfind(is_signature)?;
    let mut ends = at..(start + MAX_LEN).min(file.len() - 3);
    let is_checksum = |&end: &usize| {
        file[end] != 0 && file[end..][..4] == checksum_metadata(&file[start..end]).to_le_bytes()
    };
    Some(start..ends.find(is_checksum)?)
}
