"""Two-dimensional convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from einstream import _native
from einstream._errors import RequestError
from einstream._keywords import check_types
from einstream._sources import to_node


class Layer(NamedTuple):
    """A convolution, but for its images and filters. Each pair is for height and width."""

    bias: _native.Node | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def _pair(name: str, value: int | Sequence[int]) -> Sequence[int]:
    pair = (value, value) if isinstance(value, (int, np.integer)) else value
    if len(pair) != 2 or not 0 <= min(pair) <= max(pair) < 2**31:
        raise RequestError(f"{name} must be a number or two, from 0 to 2**31, not {value!r}")
    return pair


def conv2d(
    images: Any,
    filters: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    precision: str | None = None,
    *,
    threads: int | None = None,
    backend: str | None = None,
) -> NDArray[Any]:
    """Convolves NCHW images with OIHW filters in memory, as neural networks do.

    If both are quantized to 8-bit integers, or with `precision="int8"`, it runs on integers, and
    each sum of up to 33,025 terms is exact. Floats are then quantized for each image and each filter;
    filters that are quantized beforehand, per tensor or `"axis:0"`, are prepared only once.
    All that it allocates besides the result stays within the `memory` that `config` sets.

    >>> es.conv2d(np.ones((1, 1, 2, 3)), np.ones((1, 1, 2, 2)), padding=(0, 1))
    array([[[[2., 4., 4., 2.]]]])
    """
    check_types(groups=groups, precision=precision, threads=threads, backend=backend)
    if groups < 0 or (threads or 0) < 0:
        raise RequestError("groups and threads cannot be negative")
    nodes = to_node(images), to_node(filters)
    layer = Layer(
        bias=None if bias is None else to_node(bias),
        stride=_pair("stride", stride),
        padding=_pair("padding", padding),
        dilation=_pair("dilation", dilation),
        groups=groups,
    )
    options = {"precision": precision, "threads": threads, "backend": backend}
    return _native.conv2d(*nodes, layer, options)
