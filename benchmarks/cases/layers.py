"""Linear layers on quantized weights at the batch sizes of inference, against ONNX Runtime.

Both sides get the same codes and scales. Each layer is multiplied in memory, after `save`, `open`
and `load`, and streamed from its file in the page cache, which the peer does not do.
"""

import functools
import os
from collections.abc import Iterator
from typing import Any

import einstream as es
import numpy as np

from benchmarks import onnx_peer
from benchmarks.harness import Array, Call, Settings, checked_error, race, timed
from benchmarks.inputs import random_array
from benchmarks.rows import Row

ROWS = (1, 8, 16, 64, 512)
FORMATS = {"int8": "axis:0", "int4": "block:32"}
EXPRESSION = "mk,nk->mn"

# Rounding a Gaussian row to 8 bits costs 1%. Without VNNI the peer's sums saturate.
TOLERANCE = 0.015
PEER_TOLERANCE = 0.25


def run(settings: Settings) -> Iterator[Row]:
    for shape in settings.size([(4096, 4096), (1536, 576)], [(96, 64)]):
        weights = random_array(shape, 1, "float32")
        size = f"{shape[0]} × {shape[1]}"
        for format, per in FORMATS.items():
            held = es.quantize(weights, format, per=per)
            path = settings.data / f"layer-{format}-{shape[0]}.safetensors"
            held.save(path, overwrite=True)
            # A file that is this young is looked at again for every call.
            os.utime(path, (0, 0))
            stored: Any = es.open(path)
            ways = {"held": held, "loaded": stored.load(), "streamed": stored}
            for rows in settings.size(ROWS, (1, 8)):
                x = random_array((rows, shape[1]), 0, "float32")
                for way, codes in ways.items():
                    if settings.wants(name := f"{size}, {format}, {rows} rows, {way}"):
                        yield _layer(settings, name, x, codes, held)
        for rows in settings.size(ROWS, (1,)):
            for precision in (None, "int8"):
                name = f"{size}, bits=4.5, {rows} rows, in {precision or 'f32'}"
                if settings.wants(name):
                    yield _rotated(settings, name, weights, rows, precision)


def _peer(x: Array, codes: es.QuantizedTensor) -> dict[str, Call]:
    if codes.format == "int8":
        return onnx_peer.int8_layer(x, codes.T)
    return onnx_peer.int4_layer(x, codes)


def _layer(settings: Settings, name: str, x: Array, codes: Any, held: es.QuantizedTensor) -> Row:
    ours = functools.partial(es.einsum, EXPRESSION, x, codes, precision="int8")
    peers = _peer(x, held)
    exact = x[:8].astype(np.float64) @ held.dequantize().T
    error = checked_error(ours()[:8], exact, TOLERANCE, "einstream")
    errors = {
        peer: checked_error(call()[0][:8], exact, PEER_TOLERANCE, peer)
        for peer, call in peers.items()
    }
    sides = {peer: timed(settings, call) for peer, call in peers.items()}
    times = race(settings, timed(settings, ours), sides, 0)
    peer_error = errors[times.peer_name]
    # A peer whose sums saturate does less work, and its error shows that.
    target = 0.8 if held.format == "int8" and not onnx_peer.has_vnni() else 1.0
    target /= 2 if name.endswith("streamed") else 1
    return times.row(name, target, note=f"error {error:.1e} vs {peer_error:.1e}")


@functools.lru_cache(maxsize=1)
def _rotated_codes(shape: tuple[int, ...]) -> es.QuantizedTensor:
    return es.quantize(random_array(shape, 1, "float32"), bits=4.5)


def _rotated(
    settings: Settings, name: str, weights: Array, rows: int, precision: str | None
) -> Row:
    codes = _rotated_codes(weights.shape)
    x = random_array((rows, weights.shape[1]), 0, "float32")
    ours = functools.partial(es.einsum, EXPRESSION, x, codes, precision=precision)
    exact = x[:8].astype(np.float64) @ codes.dequantize().T
    checked_error(ours()[:8], exact, TOLERANCE if precision else 1e-5, "einstream")
    peers = {"numpy f32": timed(settings, lambda: x @ weights.T)}
    return race(settings, timed(settings, ours), peers, 0).row(name, 1.5 if rows == 1 else None)
