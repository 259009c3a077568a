//! A GGUF model from a GGUF model, for llama.cpp.

use std::collections::BTreeMap;
use std::path::Path;

use einstream_quant::ggml::{self, BlockType, Squares};
use einstream_quant::{Format, Scheme};
use einstream_store::{Archive, Location, Member, MemberBlocks, Sink, StoredLines};
use einstream_tensor::{DType, Error, Layout, Message, OptionName, Region, Result, View, message};

use super::importance::Importances;
use super::model::{Entry, WrittenModel};
use super::reader::{Passes, Reader};
use super::rules::rule_for;
use super::{Quantization, Quantizer};
use crate::tensor::Tensor;

/// Parts of the names of matrices that llama.cpp needs in floats, or that are too small to matter: norms,
/// experts' gates, positions, and the state of recurrent and convolving layers.
const UNQUANTIZED_NAMES: [&str; 24] = [
    "_norm.weight",
    "ffn_gate_inp.",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "position_embd",
    "token_types",
    "ssm_conv1d",
    "shortconv.conv",
    "time_mix_first",
    "time_mix_w0",
    "time_mix_w1",
    "time_mix_w2",
    "time_mix_v0",
    "time_mix_v1",
    "time_mix_v2",
    "time_mix_a0",
    "time_mix_a1",
    "time_mix_a2",
    "time_mix_g",
    "time_mix_decay_w",
    "time_mix_lerp_fused",
    "attn_rel_b",
    ".patch_embd",
];

/// What stands in for every type of block, where rows fit none.
const COPY: &str = "a copy";

/// No type of block leaves such an error, unless its scales of 16 bits are too coarse for the values.
const RUINOUS_ERROR: f64 = 0.25;

/// Blocks that are copied go in pieces of about this size.
const COPIED_BYTES: usize = 256 << 10;

/// What becomes of one tensor.
#[derive(Clone, Copy)]
enum Treatment {
    /// Its plain numbers are written as this type.
    Plain(DType),
    /// Its blocks are copied. They may be what was asked for.
    Copied {
        kind: &'static BlockType,
        asked: Option<Format>,
    },
    Encoded {
        format: Format,
        asked: Format,
    },
}

fn is_quantized_by_llama_cpp(name: &str) -> bool {
    // The gate of an RWKV layer is an ordinary matrix, unlike the two that begin as its name does.
    let is_left = |part: &&str| name.contains(part) && !name.contains("time_mix_gate");
    name.ends_with("weight") && !UNQUANTIZED_NAMES.iter().any(is_left)
}

fn lines_of<'t>(tensor: &'t Tensor<'_>) -> Option<&'t dyn StoredLines> {
    tensor.array()?.source().lines()
}

fn block_type(format: Format) -> Result<&'static BlockType> {
    format.block_type().ok_or_else(|| {
        Error::request(format!(
            "GGUF cannot hold {format}; use q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl or iq4_xs"
        ))
    })
}

impl Quantizer {
    /// The format for a GGUF file. An error if any option does not apply to one.
    fn gguf_format(&self) -> Result<Format> {
        let Scheme { format, per, is_asymmetric, seed, calibration, bits, .. } = self.scheme;
        let Scheme { importance, kept, scales, statistics, .. } = &self.scheme;
        let has_other_options = per.is_some()
            || is_asymmetric
            || seed.is_some()
            || calibration.is_some()
            || bits.or(self.max_error).is_some()
            || importance.is_some()
            || !kept.is_empty()
            || scales.is_some()
            || statistics.is_some()
            || self.rules.iter().any(|rule| rule.per.is_some());
        let Some(format) = format.filter(|_| !has_other_options) else {
            return Err(Error::request(message!(
                "GGUF's types have blocks and scales of their own; give only ",
                OptionName::Format.set_to("q4_k"),
                " or the like, rules, and ",
                OptionName::Imatrix
            )));
        };
        for format in self.rules.iter().filter_map(|rule| rule.format).chain([format]) {
            block_type(format)?;
        }
        Ok(format)
    }

    fn treatment(&self, name: &str, tensor: &Tensor<'_>, usual: Format) -> Result<Treatment> {
        let stored = lines_of(tensor).and_then(StoredLines::block_type);
        let unchanged = |asked| match stored {
            Some(kind) => Treatment::Copied { kind, asked },
            None => Treatment::Plain(tensor.dtype()),
        };
        let shape = tensor.shape();
        let is_matrix = shape.len() >= 2
            && shape[..shape.len() - 1].iter().product::<usize>() > 1
            && shape[shape.len() - 1] > 0
            && !tensor.dtype().is_exact();
        let asked = rule_for(&self.rules, name).map_or(Some(usual), |rule| rule.format);
        let Some(asked) = asked.filter(|_| is_matrix && is_quantized_by_llama_cpp(name)) else {
            return Ok(unchanged(None));
        };
        for format in [asked, asked.with_short_blocks()] {
            let kind = block_type(format)?;
            if stored.is_some_and(|stored| stored.number == kind.number) {
                return Ok(unchanged(Some(asked)));
            }
            if shape[shape.len() - 1].is_multiple_of(kind.len) {
                return Ok(Treatment::Encoded { format, asked });
            }
        }
        // llama.cpp would take f16, in which a large value becomes an infinity.
        Ok(unchanged(None))
    }

    pub(super) fn write_gguf(
        &self,
        source: &Location,
        entries: &[Entry],
        destination: &Path,
    ) -> Result<WrittenModel> {
        let usual = self.gguf_format()?;
        let importances = self.importances.as_deref().map(Importances::open).transpose()?;
        let passes = self.passes()?;
        let mut model = WrittenModel::default();
        let mut members = Vec::new();
        let mut treatments = Vec::new();
        // By what was asked and what is taken in its place: how many tensors, and the first.
        let mut fallbacks = BTreeMap::<(&str, &str), (usize, &str)>::new();
        for Entry { location, name } in entries {
            let tensor = Tensor::open(location)?;
            let treatment = self.treatment(name, &tensor, usual)?;
            let asked = rule_for(&self.rules, name).and_then(|rule| rule.format).unwrap_or(usual);
            let taken = match treatment {
                Treatment::Encoded { format, .. } => format.name(),
                Treatment::Plain(_) if self.falls_back_to_floats(name, &tensor) => COPY,
                _ => asked.name(),
            };
            if taken != asked.name() {
                fallbacks.entry((asked.name(), taken)).or_insert((0, name)).0 += 1;
            }
            members.push(member(name, tensor.shape(), treatment)?);
            treatments.push(treatment);
        }
        for ((asked, taken), (count, first)) in fallbacks {
            let len = if taken == COPY { 32 } else { 256 };
            let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            model.warnings.push(Message::from(format!(
                "{taken} stands in for {asked} where rows do not divide by {len}: in {first}{others}"
            )));
        }

        model.count_members(&members);
        let archive = Archive::begin(destination, members, source, self.options.overwrite)?;
        let mut has_used_importances = false;
        for (index, (Entry { location, name }, treatment)) in
            entries.iter().zip(treatments).enumerate()
        {
            let tensor = Tensor::open(location)?;
            let quantization = archive.fill(index, |sink| match treatment {
                Treatment::Plain(_) => passes.copy(&tensor, sink).map(|()| None),
                Treatment::Copied { .. } => copy_blocks(&tensor, sink, &passes).map(|()| None),
                Treatment::Encoded { format, .. } => {
                    let importance = match &importances {
                        Some(importances) => importances.of(name, tensor.shape())?,
                        None => Vec::new(),
                    };
                    has_used_importances |= !importance.is_empty();
                    let squares = encode(&tensor, format, &importance, sink, &passes)?;
                    model.squares.add(squares);
                    if squares.error() > RUINOUS_ERROR {
                        model.warnings.push(Message::from(format!(
                            "{name}: {format} leaves an error of {:.0}%, as its values are too small for 16-bit scales; copy it by a rule",
                            100.0 * squares.error()
                        )));
                    }
                    Ok(Some(Quantization::of_blocks(format, &tensor, squares.error())))
                }
            })?;
            model.add_array(name, &tensor, quantization);
        }
        if importances.is_some() && !has_used_importances {
            return Err(Error::request(message!(
                OptionName::Imatrix,
                " has none of the matrices that are quantized; it is for another model"
            )));
        }
        archive.commit()?;
        Ok(model)
    }

    /// Whether a tensor that is written as plain numbers was to be quantized.
    fn falls_back_to_floats(&self, name: &str, tensor: &Tensor<'_>) -> bool {
        let is_copied = rule_for(&self.rules, name).is_some_and(|rule| rule.format.is_none());
        let has_odd_rows =
            matches!(tensor.shape(), [.., rows, columns] if *rows > 1 && columns % 32 != 0);
        has_odd_rows && !is_copied && !tensor.dtype().is_exact() && is_quantized_by_llama_cpp(name)
    }
}

fn member(name: &str, shape: &[usize], treatment: Treatment) -> Result<Member> {
    let (kind, asked) = match treatment {
        Treatment::Plain(dtype) => return Ok(Member::new(name, dtype, shape)),
        Treatment::Copied { kind, asked } => (kind, asked),
        Treatment::Encoded { format, asked } => (block_type(format)?, Some(asked)),
    };
    let bytes = kind.bytes_of(0..shape.iter().product()).len();
    let blocks = Some(MemberBlocks { kind, asked, shape: shape.into() });
    Ok(Member { blocks, ..Member::new(name, DType::U8, &[bytes]) })
}

fn put(sink: &dyn Sink, start: usize, bytes: &[u8], workspace: &mut [u8]) -> Result<()> {
    let region = Region::new(&[start], &[bytes.len()]);
    sink.write(
        &region,
        &View { bytes, layout: Layout::row_major(DType::U8, &region.shape) },
        workspace,
    )
    .map(drop)
}

fn encode(
    tensor: &Tensor<'_>,
    format: Format,
    importance: &[f32],
    sink: &dyn Sink,
    passes: &Passes,
) -> Result<Squares> {
    let mut workspace = passes.pass.pool().take(sink.info().workspace_bytes, "writing")?;
    let write = |start, bytes: &[u8]| put(sink, start, bytes, &mut workspace);
    let outcome =
        ggml::encode(format, &mut Reader::new(tensor, passes), importance, &passes.pass, write);
    outcome.map_err(|error| tensor.blamed(error))
}

fn copy_blocks(tensor: &Tensor<'_>, sink: &dyn Sink, passes: &Passes) -> Result<()> {
    let (Some(array), Some(lines)) = (tensor.array(), lines_of(tensor)) else {
        return Err(tensor.blamed(Error::request("it has changed since it was listed")));
    };
    let count = tensor.shape().iter().product::<usize>() / lines.format().len;
    let at_once = (COPIED_BYTES / lines.bytes(1)).max(1);
    let mut workspace = passes.pass.pool().take(sink.info().workspace_bytes, "writing")?;
    let mut buffer = passes.pass.pool().take(lines.bytes(at_once), "copying")?;
    for start in (0..count).step_by(at_once) {
        passes.tell(start as f64 / count as f64)?;
        let len = lines.read_lines(start..count.min(start + at_once), &mut buffer, &mut [])?;
        put(sink, lines.bytes(start), &buffer[..len as usize], &mut workspace)?;
    }
    array.check_unchanged(false)
}
