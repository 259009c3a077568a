"""Products and convolutions on quantized weights, against ONNX Runtime on as many threads.

Both sides get the same codes and scales, and prepare them once. Errors are measured against f64
arithmetic on the decoded operands. Without VNNI the peer's 16-bit sums saturate, so it is held
only to a tolerance that catches a wrong setup.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import einstream as es
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import onnx_peer
from benchmarks.harness import Array, Call, Settings, checked_error, race, sample_axis, timed
from benchmarks.inputs import random_array
from benchmarks.rows import Row

# Rounding a Gaussian row to 8 bits costs 1%.
ROUNDED_TOLERANCE = 0.015
EXACT_TOLERANCE = 1e-6
PEER_TOLERANCE = 0.25

# Input channels, filters, the image's width, the filter's width and the stride.
RESNET_18 = [
    (3, 64, 224, 7, 2),
    *[(64, 64, 56, 3, 1)] * 4,
    *(
        layer
        for channels, width in ((64, 56), (128, 28), (256, 14))
        for layer in (
            (channels, 2 * channels, width, 3, 2),
            (channels, 2 * channels, width, 1, 2),
            *[(2 * channels, 2 * channels, width // 2, 3, 1)] * 3,
        )
    ),
]

# Turns what a side returns into the values that are compared with the exact ones.
Reader = Callable[[Any], Array]


def run(settings: Settings) -> Iterator[Row]:
    n = settings.size(4096, 128)
    if settings.wants(name := f"{n}³, f32 × int8"):
        yield _product(settings, name, n)
    outputs = settings.size(65536, 512)
    if settings.wants(name := f"1 × {n} × {outputs}, f32 × int4"):
        yield _row_product(settings, name, n, outputs)
    layers = settings.size(RESNET_18, [(3, 8, 16, 7, 2), (8, 16, 8, 1, 2)])
    if settings.wants(name := f"ResNet-18's {len(layers)} convolutions, u8 × int8"):
        yield _convolutions(settings, name, layers)


def _product(settings: Settings, name: str, n: int) -> Row:
    x = random_array((n, n), 0, "float32")
    w = es.quantize(random_array((n, n), 1, "float32"), "int8", per="axis:1")
    some = sample_axis(n, 2)
    return _contest(
        settings,
        name,
        lambda: es.einsum("ik,kj->ij", x, w, precision="int8"),
        onnx_peer.int8_layer(x, w),
        exact=x[some].astype(np.float64) @ w.dequantize()[:, some],
        tolerance=ROUNDED_TOLERANCE,
        readers=(lambda y: y[some, some], lambda ys: ys[0][some, some]),
        fresh_bytes=2 * x.nbytes,
    )


def _row_product(settings: Settings, name: str, n: int, outputs: int) -> Row:
    x = random_array((1, n), 0, "float32")
    w = es.quantize(
        random_array((outputs, n), 1, "float32"), "int4", per=f"block:{onnx_peer.BLOCK}"
    )
    some = sample_axis(outputs, 2)
    return _contest(
        settings,
        name,
        lambda: es.einsum("mk,nk->mn", x, w, precision="int8"),
        onnx_peer.int4_layer(x, w),
        exact=x.astype(np.float64) @ w[some].dequantize().T,
        tolerance=ROUNDED_TOLERANCE,
        readers=(lambda y: y[:, some], lambda ys: ys[0][:, some]),
    )


def _convolutions(settings: Settings, name: str, layers: Sequence[tuple[int, ...]]) -> Row:
    """Each layer has its own NCHW image. The peer runs them as one graph, and writes u8, not f32."""
    rng = np.random.default_rng(0)
    calls, exact, steps, nodes, images = [], [], [], [], {}
    constants: dict[str, Any] = {}
    for i, (channels, filters, width, window, stride) in enumerate(layers):
        after_relu = rng.standard_normal((1, channels, width, width), np.float32).clip(0)
        x = es.quantize(after_relu, "uint8", asymmetric=True)
        w = rng.standard_normal((filters, channels, window, window), np.float32)
        q = es.quantize(w, "int8", per="axis:0")
        padding = window // 2
        calls.append((x, q, None, stride, padding))
        exact.append(_exact_convolution(x.dequantize(), q.dequantize(), stride, padding))
        steps.append(np.float32(np.abs(exact[-1]).max() / 127))

        images[f"x{i}"] = x.codes
        parts = x.scales, x.zero_points, q.codes, q.scales, q.zero_points, steps[-1], np.uint8(128)
        named = {f"c{i}.{j}": part for j, part in enumerate(parts)}
        constants |= named
        options = {"strides": [stride] * 2, "pads": [padding] * 4}
        nodes.append(onnx_peer.node("QLinearConv", [f"x{i}", *named], f"y{i}", **options))

    def joined(results: Sequence[Array]) -> Array:
        return np.concatenate(results, axis=None)

    def decoded(results: Sequence[Array]) -> Array:
        return joined([(y - 128.0) * step for y, step in zip(results, steps, strict=True)])

    return _contest(
        settings,
        name,
        lambda: [es.conv2d(*arguments, precision="int8") for arguments in calls],
        {"QLinearConv": onnx_peer.session(nodes, images, constants)},
        exact=joined(exact),
        tolerance=EXACT_TOLERANCE,
        readers=(joined, decoded),
    )


def _exact_convolution(images: Array, filters: Array, stride: int, padding: int) -> Array:
    padded = np.pad(images.astype(np.float64), [(0, 0)] * 2 + [(padding, padding)] * 2)
    windows = sliding_window_view(padded, filters.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.asarray(np.einsum("nchwyx,ocyx->nohw", windows, filters, optimize=True))


def _contest(
    settings: Settings,
    name: str,
    ours: Call,
    peers: Mapping[str, Call],
    *,
    exact: Array,
    tolerance: float,
    readers: tuple[Reader, Reader],
    fresh_bytes: int = 0,
) -> Row:
    read_ours, read_peer = readers
    error = checked_error(read_ours(ours()), exact, tolerance, "einstream")
    errors = {
        peer: checked_error(read_peer(call()), exact, PEER_TOLERANCE, peer)
        for peer, call in peers.items()
    }
    sides = {peer: timed(settings, call) for peer, call in peers.items()}
    times = race(settings, timed(settings, ours), sides, fresh_bytes)
    peer_error = errors[times.peer_name]
    row = times.row(name, 1.0, note=f"error {error:.1e} vs {peer_error:.1e}")
    return replace(row, error=error, peer_error=peer_error)
