"""GPT-2's forward pass in numpy, with every product on einstream and weights in f32, int8 or 4 bits.

Needs huggingface_hub, safetensors and tokenizers 1, and downloads the model (550 MB) once.
Exits with 1 unless the perplexity in int8 is within 1% of that in f32.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import einstream as es
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
LAYERS, HEADS, CONTEXT = 12, 12, 1024
# The opening of "Alice's Adventures in Wonderland" (Lewis Carroll, 1865; public domain).
TEXT = Path(__file__).with_name("alice.txt")
TOLERANCE = 0.01
# The last norm's gain makes a few of the head's 768 inputs up to 700 times the median, so
# rounding their weights would alone cost 5% of perplexity in int8. Those columns stay in f32.
HEAD_OUTLIERS = 8

Array = NDArray[np.float32]
Weights = dict[str, Array]
# Multiplies activations by the matrix of the named layer.
Product = Callable[[Array, str], Array]
# Multiplies two stacks of matrices.
Matmul = Callable[[Array, Array], Any]


class Variant(NamedTuple):
    # Of `es.quantize`.
    options: dict[str, Any] | None
    precision: str | None


VARIANTS = {
    "f32": Variant(None, None),
    "int8": Variant({"format": "int8", "per": "axis:0"}, "int8"),
    "int4": Variant({"format": "int4", "per": "block:32", "calibration": "mse"}, "int8"),
    "bits=4.5": Variant({"bits": 4.5}, "int8"),
}


def load_weights() -> Weights:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def tokenize(text: str) -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    return list(tokenizer.encode(text).ids[:CONTEXT])


def linear_layers(weights: Weights) -> Weights:
    """Each layer's matrix, with a row for each output. The head shares the token embeddings."""
    matrices = {
        name.removesuffix(".weight"): np.ascontiguousarray(matrix.T)
        for name, matrix in weights.items()
        if ".c_" in name and name.endswith(".weight")
    }
    return {**matrices, "head": weights["wte.weight"]}


def on_einstream(weights: Weights, variant: Variant) -> tuple[Product, int]:
    """Quantizes the matrices once. Returns the product with them, and their size in bytes."""
    options, precision = variant
    stored: dict[str, Any] = dict(linear_layers(weights))
    if options:
        kept = {"head": np.argsort(weights["ln_f.weight"])[-HEAD_OUTLIERS:]}
        stored = {
            name: es.quantize(matrix, keep=kept.get(name, ()), **options)
            for name, matrix in stored.items()
        }

    def product(x: Array, name: str) -> Array:
        return np.asarray(es.einsum("ti,oi->to", x, stored[name], precision=precision))

    return product, sum(matrix.nbytes for matrix in stored.values())


def stacked_product(left: Array, right: Array) -> Any:
    return es.einsum("hik,hkj->hij", left, right)


def attention(qkv: Array, matmul: Matmul) -> Array:
    length = len(qkv)
    q, k, v = qkv.reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = matmul(q / math.sqrt(q.shape[-1]), k.transpose(0, 2, 1))
    scores += np.triu(np.full((length, length), -np.inf, np.float32), 1)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed: Array = matmul(shares, v) / shares.sum(-1, keepdims=True)
    return mixed.transpose(1, 0, 2).reshape(length, -1)


def gelu(x: Array) -> Array:
    gate: Array = 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return gate * x


def forward(
    weights: Weights, product: Product, tokens: list[int], matmul: Matmul = stacked_product
) -> Array:
    """The logits of the token that follows each of `tokens`."""

    def norm(x: Array, name: str) -> Array:
        z: Array = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return z * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x: Array, name: str) -> Array:
        return product(x, name) + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        x += linear(attention(qkv, matmul), f"{h}.attn.c_proj")
        x += linear(gelu(linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    return product(norm(x, "ln_f"), "head")


def perplexity(logits: Array, tokens: list[int]) -> float:
    shifted = logits[:-1] - logits[:-1].max(-1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(shifted)), tokens[1:]]
    return math.exp(losses.mean(dtype=np.float64))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=TEXT, help="its first 1024 tokens are read")
    tokens = tokenize(parser.parse_args().text.read_text(encoding="utf-8"))
    if len(tokens) < 2:
        parser.error("the text must have at least 2 tokens")
    weights = load_weights()

    print(f"{len(tokens)} tokens\nweights   perplexity   change  matrices  forward pass")
    scores: dict[str, float] = {}
    for name, variant in VARIANTS.items():
        product, size_bytes = on_einstream(weights, variant)
        start = time.perf_counter()
        logits = forward(weights, product, tokens)
        seconds = time.perf_counter() - start
        scores[name] = perplexity(logits, tokens)
        print(
            f"{name:<9} {scores[name]:10.3f} {scores[name] / scores['f32'] - 1:+8.2%}"
            f" {size_bytes / 2**20:5.0f} MiB {seconds:11.2f} s",
            flush=True,
        )
    return 0 if abs(scores["int8"] / scores["f32"] - 1) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
