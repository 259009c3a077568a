"""A lone linear layer, such as `mk,nk->mn` on quantized weights, which needs no plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einstream import _native
from einstream._keywords import check_types
from einstream._quantized import QuantizedTensor
from einstream._tensor import Tensor

_LIMITS = frozenset({"precision", "memory", "threads", "backend"})


@functools.lru_cache(maxsize=256)
def _summed_axis(expression: str, rank: int) -> int | None:
    """The axis of the weights that is summed, if `expression` is a layer on rows of `rank` axes."""
    inputs, _, output = expression.replace(" ", "").partition("->")
    rows, _, weights = inputs.partition(",")
    labels = rows.removeprefix("...")
    has_rank = rank == len(labels) or (labels != rows and rank > len(labels))
    line = output[-1:]
    distinct = labels + line
    is_layer = (
        labels
        and has_rank
        and distinct.isascii()
        and distinct.isalpha()
        and len(set(distinct)) == len(labels) + 1
        and output == rows[:-1] + line
        and weights in (line + rows[-1], rows[-1] + line)
    )
    return weights.index(rows[-1]) if is_layer else None


def einsum(operands: tuple[Any, ...], keywords: Mapping[str, Any]) -> NDArray[Any] | None:
    """The einsum of an expression and two operands, or None if it is no such layer."""
    expression, rows, weights = operands
    # GGUF's tensors are plain ones.
    if type(weights) not in (QuantizedTensor, Tensor) or type(rows) is not np.ndarray:
        return None
    axis = _summed_axis(expression, rows.ndim) if type(expression) is str else None
    precision = keywords.get("precision")
    if axis is None or not (precision is None or (type(precision) is str and precision == "int8")):
        return None
    limits = None
    if len(keywords) > (precision is not None):
        limits = _limits(keywords)
        if limits is None:
            return None
    return _native.linear_layer(rows, weights._node, axis, None, precision is not None, limits)


def _limits(keywords: Mapping[str, Any]) -> _native.Options | None:
    """The options besides the precision, or None if any needs a plan."""
    if not keywords.keys() <= _LIMITS:
        return None
    check_types(**keywords)
    memory, threads, backend = (keywords.get(name) for name in ("memory", "threads", "backend"))
    if (threads or 0) < 0 or not isinstance(backend, str | None):
        return None
    budget = None if memory is None else _native.budget(str(memory))
    return {"memory": budget, "threads": threads, "backend": backend}
