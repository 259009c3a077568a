"""Quantization on a real model: GPT-2's perplexity, and the error of its weights beside gguf's."""

import runpy
import types
from pathlib import Path

import numpy as np
import pytest

import einstream as es

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2.py"
LAYERS = ["h.0.attn.c_attn", "h.3.mlp.c_proj", "h.6.attn.c_proj", "h.11.mlp.c_fc"]


@pytest.fixture(scope="module")
def gpt2():
    for package in ("huggingface_hub", "safetensors"):
        pytest.importorskip(package)
    pytest.importorskip("tokenizers", "1.0")
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def weights(gpt2):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "model.safetensors"):
        try:
            hf_hub_download(gpt2.MODEL, name)
        except OSError as error:
            pytest.skip(f"{name} of {gpt2.MODEL} is neither cached nor downloadable: {error}")
    return gpt2.load_weights()


@pytest.fixture(scope="module")
def perplexity(gpt2, weights):
    tokens = gpt2.tokenize(gpt2.TEXT.read_text())

    def of(variant):
        product, _ = gpt2.on_einstream(weights, gpt2.VARIANTS[variant])
        return gpt2.perplexity(gpt2.forward(weights, product, tokens), tokens)

    return of


@pytest.fixture(scope="module")
def in_f32(perplexity):
    return perplexity("f32")


def test_f32_has_the_perplexity_that_numpy_gives(in_f32):
    assert in_f32 == pytest.approx(21.7484, rel=1e-4)


@pytest.mark.parametrize(("variant", "tolerance"), [("int8", 0.01), ("int4", 0.2)])
def test_quantized_weights_keep_the_perplexity(perplexity, in_f32, variant, tolerance):
    assert perplexity(variant) == pytest.approx(in_f32, rel=tolerance)


@pytest.mark.parametrize(
    ("options", "kind", "share"),
    [
        ({"format": "int8", "per": "block:32", "calibration": "mse"}, "Q8_0", 1.0),
        ({"format": "int4", "per": "block:32", "calibration": "mse"}, "Q4_0", 1.0),
        ({"bits": 4.5}, "Q4_0", 0.85),
    ],
)
def test_weights_lose_less_than_in_gguf_at_the_same_size(weights, options, kind, share):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[kind]
    ours, theirs = [], []
    for layer in LAYERS:
        matrix = np.ascontiguousarray(weights[f"{layer}.weight"].T)
        quantized, blocks = es.quantize(matrix, **options), gguf.quantize(matrix, kind)
        assert quantized.nbytes <= blocks.nbytes
        ours.append(np.linalg.norm(quantized.dequantize() - matrix))
        theirs.append(np.linalg.norm(gguf.dequantize(blocks, kind) - matrix))
    assert np.linalg.norm(ours) <= share * np.linalg.norm(theirs)
