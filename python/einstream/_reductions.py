"""Reductions whose results have the types that numpy gives them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from einstream import _elementwise, _indexing, _keys
from einstream._arrays import as_dtype
from einstream._errors import KindError, NotLazyError, RequestError
from einstream._native import Node

Axes = int | Sequence[int] | None

_AVERAGES = ("mean", "var", "std")
_RANKINGS = ("min", "max", "argmin", "argmax")


@functools.cache
def _result_type(name: str, own: np.dtype[Any], wanted: np.dtype[Any] | None) -> np.dtype[Any]:
    """numpy is asked, with two elements."""
    keywords = {} if wanted is None else {"dtype": wanted}
    return np.asarray(getattr(np, name)(np.ones(2, own), **keywords)).dtype


def _prepared(name: str, node: Node, dtype: DTypeLike | None) -> tuple[Node, np.dtype[Any]]:
    """The terms in the type in which they are joined, and the type of the result."""
    own = _elementwise.type_of(node)
    plain_name = name.removeprefix("nan")
    if plain_name in _RANKINGS and own.kind == "c":
        raise NotLazyError(f"complex numbers have no order, so no {name}; take abs or real first")
    if dtype is None:
        return node, _result_type(name, own, None)
    wanted = as_dtype(dtype)
    is_average = plain_name in _AVERAGES
    loses_nan = name != plain_name and not _elementwise.is_exact(own)
    if _elementwise.is_exact(wanted) and (is_average or loses_nan):
        raise NotLazyError(f"{name} needs a float as its dtype, not {wanted}")
    if own.kind == "c" and wanted.kind != "c":
        raise NotLazyError(f"{name} of complex numbers needs a complex dtype, not {wanted}")
    return _elementwise.cast(node, wanted), _result_type(name, own, wanted)


def keeping(reduced: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """A reduction of a tensor of `shape`, with `axes` back in their places."""
    return reduced.reshape([1 if axis in axes else extent for axis, extent in enumerate(shape)])


def reduce(
    name: str,
    node: Node,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    ddof: float = 0,
) -> Node:
    """The reduction that numpy calls `name`."""
    if "arg" in name and isinstance(axis, (list, tuple)):
        raise KindError(f"{name} takes one axis, or None for all")
    axes = _indexing.distinct_axes(axis, len(node.shape))
    terms, result_type = _prepared(name, node, dtype)
    result = _elementwise.cast(terms.reduce(name, axes, ddof), result_type)
    return keeping(result, node.shape, axes) if keepdims else result


def running(name: str, node: Node, axis: int | None, dtype: DTypeLike | None) -> Node:
    """`cumsum` or `cumprod`, or its `nan` form."""
    if axis is None:
        node, axis = node.reshape([math.prod(node.shape)]), 0
    multiplies = name.endswith("prod")
    if name.startswith("nan"):
        identity = _elementwise.constant(multiplies, _elementwise.type_of(node))
        node = _elementwise.where(_elementwise.apply(np.isnan, node), identity, node)
    terms, result_type = _prepared(name.removeprefix("nan"), node, dtype)
    axis = _indexing.axis_in(axis, len(node.shape))
    if 0 not in terms.shape:
        terms = terms.running(axis, multiplies)
    return _elementwise.cast(terms, result_type)


def differences(node: Node, count: int, axis: int) -> Node:
    """`numpy.diff`."""
    if count < 0:
        raise RequestError(f"the order of a difference cannot be negative, unlike {count}")
    before = (slice(None),) * _indexing.axis_in(axis, len(node.shape))
    ufunc = np.not_equal if node.dtype == "bool" else np.subtract
    for _ in range(count):
        later = _keys.indexed(node, (*before, slice(1, None)))
        earlier = _keys.indexed(node, (*before, slice(None, -1)))
        node = _elementwise.apply(ufunc, later, earlier)
    return node


def average(node: Node, axis: Axes, weights: Any, keepdims: bool) -> tuple[Node, Node]:
    """`numpy.average`, and the sums of the weights."""
    axes = _indexing.distinct_axes(axis, len(node.shape))
    if weights is None:
        means = reduce("mean", node, axes, None, keepdims)
        count = math.prod(node.shape[own] for own in axes)
        return means, _elementwise.constant(count, means.dtype).broadcast_to(means.shape)
    factors = _elementwise.operand(weights)
    if factors.shape != node.shape:
        if axis is None or factors.shape != [node.shape[own] for own in axes]:
            raise RequestError(
                f"weights of shape {tuple(factors.shape)} suit neither the shape "
                f"{tuple(node.shape)} nor its axes {axis}"
            )
        factors = factors.transpose(np.argsort(axes).tolist())
        factors = factors.reshape([n if own in axes else 1 for own, n in enumerate(node.shape)])
    own_type = _elementwise.type_of(node)
    floor = [np.float64] if _elementwise.is_exact(own_type) else []
    dtype = np.result_type(own_type, _elementwise.type_of(factors), *floor)
    factors = _elementwise.cast(factors, dtype)
    if isinstance(weights, (np.ndarray, list, tuple)):
        along = tuple(axes) if np.ndim(weights) == len(node.shape) else None
        if np.any(np.sum(weights, along) == 0):
            raise ZeroDivisionError("the weights sum to zero, so there is no average")
    totals = reduce("sum", factors, axes, None, keepdims)
    sums = reduce("sum", _elementwise.apply(np.multiply, node, factors), axes, None, keepdims)
    return _elementwise.apply(np.divide, sums, totals), totals.broadcast_to(sums.shape)


def norm(node: Node, order: Any, axis: Axes, keepdims: bool) -> Node:
    """`numpy.linalg.norm`, but for those of a matrix that need its singular values."""
    if _elementwise.is_exact(_elementwise.type_of(node)):
        node = _elementwise.cast(node, np.float64)
    axes = _indexing.distinct_axes(axis, len(node.shape))
    sizes = _elementwise.apply(np.absolute, node)
    is_vector = len(axes) == 1 and not isinstance(order, str)
    is_matrix = len(axes) == 2
    if (
        (order is None and (axis is None or is_matrix))
        or (is_matrix and order == "fro")
        or is_vector
        and order in (None, 2)
    ):
        result = node.reduce("norm", axes)
    elif is_vector and order in (np.inf, -np.inf):
        result = sizes.reduce("max" if order > 0 else "min", axes)
    elif is_vector and order == 0:
        result = _elementwise.apply(np.not_equal, node, 0).reduce("sum", axes)
    elif is_vector:
        sums = _elementwise.apply(np.power, sizes, float(order)).reduce("sum", axes)
        result = _elementwise.apply(np.power, sums, 1 / float(order))
    elif is_matrix and order in (1, -1, np.inf, -np.inf):
        summed, ranked = axes if abs(order) == 1 else reversed(axes)
        sums = sizes.reduce("sum", [summed])
        result = sums.reduce("max" if order > 0 else "min", [ranked - (ranked > summed)])
    else:
        raise NotLazyError(f"the norm {order!r} over {len(axes)} axes has no lazy form")
    result = _elementwise.cast(result, sizes.dtype)
    return keeping(result, node.shape, axes) if keepdims else result
