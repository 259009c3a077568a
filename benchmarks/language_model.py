"""SmolLM2-135M-Instruct as a GGUF file, texts for it, and llama.cpp's tools."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import ml_dtypes  # noqa: F401 - safetensors needs its bfloat16.
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from benchmarks import machine
from benchmarks.harness import ROOT, Array

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")

# Tokens in one run of the model.
CONTEXT = 512


def folder() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


def texts() -> tuple[str, str]:
    """One to calibrate on and one to test on: two parts of Python's reference, the second after fiction."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    prose = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    fiction = (ROOT / "examples" / "alice.txt").read_text(encoding="utf-8")
    return prose[: len(prose) // 2], fiction + prose[len(prose) // 2 :]


def gguf_name(name: str, layers: int) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    return str(names.get_name(name, try_suffixes=(".weight",)))


def row_order(name: str, rows: int, head_size: int) -> Array:
    """llama.cpp rotates neighbouring rows of a head's queries and keys, and PyTorch rows half a head apart."""
    order = np.arange(rows)
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        order = order.reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
    return order


def write_f16(path: Path) -> None:
    source = folder()
    config = json.loads((source / "config.json").read_text())
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [
        gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    for name, weights in load_file(source / "model.safetensors").items():
        ordered = weights[row_order(name, len(weights), head_size)]
        writer.add_tensor(
            gguf_name(name, layers), ordered.astype("f2" if weights.ndim > 1 else "f4")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _program(tool: str) -> Path:
    return Path(os.environ.get("LLAMA_CPP", ""), f"llama-{tool}")


def has_llama_cpp() -> bool:
    return shutil.which(_program("quantize")) is not None


def llama_cpp(tool: str, *arguments: object) -> str:
    """Runs one of llama.cpp's tools, from the folder `LLAMA_CPP` or the path. Returns all that it prints."""
    program = _program(tool)
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
    output = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{output[-2000:]}")
    return output


def figure(output: str, label: str) -> float:
    """The number that follows `label` in a tool's output."""
    found = re.search(rf"{label}\s*(-?[\d.]+)", output)
    if not found:
        raise RuntimeError(f"no '{label}' in:\n{output[-2000:]}")
    return float(found[1])


def tensors(path: Path) -> dict[str, gguf.ReaderTensor]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def decoded(tensor: gguf.ReaderTensor) -> Array:
    return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type))


def weights_error(quantized: dict[str, gguf.ReaderTensor], exact: dict[str, Array]) -> float:
    """Of all the matrices together, in the Frobenius norm."""
    errors = values = 0.0
    for name, matrix in exact.items():
        errors += np.square(decoded(quantized[name]) - matrix).sum(dtype=np.float64)
        values += np.square(matrix).sum(dtype=np.float64)
    return float(np.sqrt(errors / values))


def llama_quantize(source: Path, out: Path, kind: str, *options: object) -> None:
    """Every matrix in one type, or in what llama.cpp falls back to. Its `--pure` would not fall back."""
    llama_cpp(
        "quantize",
        "--tensor-type",
        f"weight={kind}",
        *options,
        source,
        out,
        kind,
        machine.threads(),
    )
