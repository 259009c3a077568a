//! The header of a new GGUF model, which takes its keys and values from the one that it is made of.

use std::collections::BTreeMap;

use einstream_quant::Format;
use einstream_tensor::{DType, Error, Layout, Result, checked_bytes};

use super::header::{Header, UINT32};
use super::{FORMAT, ONLY_FROM_GGUF, PLAIN};
use crate::commit::StagedFile;
use crate::formats::{InputFile, Member};

const VERSION: u32 = 3;

/// The version of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// Keys and values are copied in pieces of this size. A vocabulary takes megabytes.
const PIECE_BYTES: u64 = 1 << 20;

/// Keys that do not hold for the new file: it is in one part, and is quantized anew.
fn is_outdated(key: &str) -> bool {
    key.starts_with("split.")
        || key.starts_with("quantize.")
        || matches!(key, "general.file_type" | "general.quantization_version")
}

/// llama.cpp's number for a model whose matrices are all of the type that was asked for `member`.
fn file_type(member: &Member) -> u32 {
    match member.blocks.as_ref().and_then(|blocks| blocks.asked) {
        Some(Format::Q4_0) => 2,
        Some(Format::Q4_1) => 3,
        Some(Format::Q8_0) => 7,
        Some(Format::Q5_0) => 8,
        Some(Format::Q5_1) => 9,
        Some(Format::Q4K) => 14,
        Some(Format::Q5K) => 16,
        Some(Format::Q6K) => 18,
        Some(Format::IQ4NL) => 25,
        Some(Format::IQ4XS) => 30,
        _ if member.dtype == DType::F32 => 0,
        _ if member.dtype == DType::BF16 => 32,
        _ => 1,
    }
}

fn shape_of(member: &Member) -> &[usize] {
    member.blocks.as_ref().map_or(&member.shape, |blocks| &blocks.shape)
}

/// The file type of the most elements. If any are quantized, only those count.
fn main_file_type(members: &[Member]) -> u32 {
    let mut elements = BTreeMap::<(bool, u32), usize>::new();
    for member in members {
        let is_quantized = member.blocks.as_ref().is_some_and(|blocks| blocks.asked.is_some());
        *elements.entry((is_quantized, file_type(member))).or_default() +=
            shape_of(member).iter().product::<usize>();
    }
    let main = elements.into_iter().max_by_key(|&((is_quantized, _), count)| (is_quantized, count));
    main.map_or(0, |((_, file_type), _)| file_type)
}

fn put_text(text: &str, bytes: &mut Vec<u8>) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

/// Writes the header of a model of `members`, with the keys and values of `origin`. Returns where each goes.
pub fn lay_out(staged: &StagedFile, members: &[Member], origin: &InputFile) -> Result<Vec<Layout>> {
    if !(FORMAT.recognises)(origin) {
        return Err(Error::request(ONLY_FROM_GGUF));
    }
    let old = origin.object()?;
    let Header { mut keys, alignment, part, parts, .. } = Header::read(old, None)?;
    if part > 0 {
        let path = origin.path.display();
        let number = part + 1;
        return Err(Error::request(format!(
            "{path} is part {number} of {parts} of a model; give its first part"
        )));
    }
    keys.retain(|key| !is_outdated(&key.name));
    let new_keys = [
        ("general.quantization_version", QUANTIZATION_VERSION),
        ("general.file_type", main_file_type(members)),
    ];

    let file = staged.file();
    let counts =
        [members.len(), keys.len() + new_keys.len()].map(|count| (count as u64).to_le_bytes());
    let start = [&b"GGUF"[..], &VERSION.to_le_bytes(), counts.as_flattened()].concat();
    file.write_at(0, &start)?;
    let mut end = start.len() as u64;
    for key in keys {
        for from in key.bytes.clone().step_by(PIECE_BYTES as usize) {
            let piece = old.read_vec(from, PIECE_BYTES.min(key.bytes.end - from))?;
            file.write_at(end, &piece)?;
            end += piece.len() as u64;
        }
    }

    let mut rest = Vec::new();
    for (key, value) in new_keys {
        put_text(key, &mut rest);
        rest.extend((UINT32 as u32).to_le_bytes());
        rest.extend(value.to_le_bytes());
    }
    let alignment = alignment as usize;
    let mut layouts = Vec::new();
    let mut data_bytes = 0;
    for member in members {
        let plain = PLAIN.iter().find(|plain| plain.1 == member.dtype).map(|plain| plain.0 as u32);
        let Some(kind) = member.blocks.as_ref().map(|blocks| blocks.kind.number).or(plain) else {
            return Err(Error::request(format!("GGUF cannot hold {}", member.dtype)));
        };
        put_text(&member.name, &mut rest);
        rest.extend((shape_of(member).len() as u32).to_le_bytes());
        rest.extend(
            shape_of(member).iter().rev().flat_map(|&extent| (extent as u64).to_le_bytes()),
        );
        rest.extend(kind.to_le_bytes());
        rest.extend((data_bytes as u64).to_le_bytes());
        layouts
            .push(Layout { offset: data_bytes, ..Layout::row_major(member.dtype, &member.shape) });
        data_bytes += checked_bytes(member.dtype, &member.shape)?.next_multiple_of(alignment);
    }
    file.write_at(end, &rest)?;
    let data_start = (end as usize + rest.len()).next_multiple_of(alignment);
    layouts.iter_mut().for_each(|layout| layout.offset += data_start);
    // The last tensor is padded too.
    file.reserve((data_start + data_bytes) as u64)?;
    Ok(layouts)
}
