"""The error of all GPT-2's weight matrices together, against gguf's quantizers at the same size."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import einstream as es
import gguf
import numpy as np

from benchmarks import model
from benchmarks.harness import Array, Settings
from benchmarks.rows import Row, cost
from examples import gpt2

# Our options, gguf's format, and the most that our error may be of its error.
CONTESTS = {
    "int8, block:32, mse": (es.Quantizer("int8", per="block:32", calibration="mse"), "Q8_0", 1.0),
    "int4, block:32, mse": (es.Quantizer("int4", per="block:32", calibration="mse"), "Q4_0", 1.0),
    "bits=4.5": (es.Quantizer(bits=4.5), "Q4_0", 0.85),
}

# Quantizes a matrix, and returns its decoded values and its size in bytes.
RoundTrip = Callable[[Array], tuple[Array, int]]


def run(settings: Settings) -> Iterator[Row]:
    if not (names := [name for name in CONTESTS if settings.wants(name)]):
        return
    weights = model.weights(settings)
    # Blocks lie along the summed axis, as in a GGUF file.
    matrices = [*gpt2.linear_layers(weights).values(), weights["wpe.weight"]]
    by_gguf = functools.cache(lambda kind: _measure(matrices, functools.partial(_gguf, kind)))
    for name in names:
        quantizer, kind, target = CONTESTS[name]
        error, bits = _measure(matrices, functools.partial(_einstream, quantizer))
        peer_error, peer_bits = by_gguf(kind)
        if bits > peer_bits:
            raise AssertionError(f"{name} takes {bits} bits an element, {kind} only {peer_bits}")
        note = f"{len(matrices)} matrices, {bits:.3f} vs {peer_bits:.3f} bits an element"
        yield replace(cost(name, f"gguf {kind}", error, peer_error, "error", target), note=note)


def _einstream(quantizer: es.Quantizer, matrix: Array) -> tuple[Array, int]:
    quantized = quantizer(matrix)
    return quantized.dequantize(), quantized.nbytes


def _gguf(kind: str, matrix: Array) -> tuple[Array, int]:
    blocks = gguf.quantize(matrix, gguf.GGMLQuantizationType[kind])
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]), blocks.nbytes


def _measure(matrices: Sequence[Array], round_trip: RoundTrip) -> tuple[float, float]:
    """The relative error of the matrices together, and their bits for each element."""
    lost = total = size_bytes = 0.0
    for matrix in matrices:
        decoded, nbytes = round_trip(matrix)
        lost += np.square(decoded - matrix).sum(dtype=np.float64)
        total += np.square(matrix).sum(dtype=np.float64)
        size_bytes += nbytes
    return math.sqrt(lost / total), 8 * size_bytes / sum(matrix.size for matrix in matrices)
