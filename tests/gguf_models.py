"""GGUF files, made and read by the `gguf` package."""

import gguf
import numpy as np

Kind = gguf.GGMLQuantizationType

# The types that are read, each with the places of its 16-bit factors.
FACTORS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "MXFP4": [],
    "NVFP4": [],
}
WRITTEN = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]


def write_gguf(tensors, alignment=None, path="m.gguf", **options):
    """`tensors` has arrays, or pairs of an array and its type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "bc", ""])
    writer.add_array("tokenizer.ggml.scores", [0.5, 1.5, 2.5])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(rng, kind, shape):
    """Any bytes are valid blocks, if their factors are finite."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // length, size), "uint8")
    for at in FACTORS.get(kind.name, [0]):
        factors = rng.standard_normal((*blocks.shape[:-1], 1)).astype("<f2")
        blocks[..., at : at + 2] = factors.view("uint8")
    if kind == Kind.MXFP4:
        blocks[..., 0] = 120 + blocks[..., 0] % 8
    if kind == Kind.NVFP4:
        blocks[..., :4] %= 128
    return blocks.reshape(*shape[:-1], -1)


def kinds_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def values_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {own.name: np.array(gguf.dequantize(own.data, own.tensor_type)) for own in tensors}


def metadata_in(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
