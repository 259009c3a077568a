"""The functions of numpy that have a lazy form.

Each takes those of numpy's arguments that it can honour, and gives a node or a tuple of nodes. A
call with any other argument goes to numpy itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from einstream import _elementwise, _groups, _indexing, _keys, _reductions, _views
from einstream._errors import NotLazyError, RequestError
from einstream._native import Node

# By the name that it has in numpy, such as "linalg.norm".
LAZY: dict[str, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def _lazy(*names: str) -> Callable[[Function], Function]:
    """Enters a function under these names."""

    def enter(function: Function) -> Function:
        LAZY.update(dict.fromkeys(names, function))
        return function

    return enter


def _lazy_family(*names: str) -> Callable[[Function], Function]:
    """The same for a function whose first argument is the name."""

    def enter(function: Function) -> Function:
        LAZY.update({name: functools.partial(function, name) for name in names})
        return function

    return enter


def _node(value: Any) -> Node:
    return _elementwise.operand(value)


def _row_major(order: str | None) -> None:
    if order not in ("C", None):
        raise NotLazyError(f"order={order!r} has no lazy form; transpose instead")


# Element by element.


@_lazy("where")
def _where(condition: Any, x: Any, y: Any, /) -> Node:
    return _elementwise.where(condition, x, y)


@_lazy("clip")
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    return _elementwise.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


@_lazy("round", "around")
def _round(a: Any, decimals: int = 0) -> Node:
    return _elementwise.rounded(_node(a), decimals)


@_lazy_family("real", "imag")
def _part(name: str, val: Any) -> Node:
    return _elementwise.part(name, _node(val))


@_lazy("nan_to_num")
def _nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Node:
    result = _elementwise.nan_to_num(_node(x), nan, posinf, neginf)
    if not copy and getattr(x, "_stays_lazy", False):
        x._assign(result)
    return result


@_lazy("isclose")
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Node:
    return _elementwise.isclose(a, b, rtol, atol, equal_nan)


@_lazy("allclose")
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Node:
    return _reductions.reduce("all", _elementwise.isclose(a, b, rtol, atol, equal_nan))


@_lazy("array_equal")
def _array_equal(a1: Any, a2: Any) -> Node:
    if _node(a1).shape != _node(a2).shape:
        return _elementwise.constant(False)
    return _reductions.reduce("all", _elementwise.apply(np.equal, a1, a2))


@_lazy("astype")
def _astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Node:
    return _elementwise.cast(_node(x), dtype)


@_lazy("copy")
def _copy(a: Any) -> Node:
    return _node(a)


@_lazy("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Node:
    like = _node(a)
    filling = _elementwise.cast(_node(fill_value), like.dtype if dtype is None else dtype)
    return _views.broadcast_to(filling, like.shape if shape is None else shape)


@_lazy_family("zeros_like", "ones_like", "empty_like")
def _filled_like(name: str, a: Any, dtype: Any = None, *, shape: Any = None) -> Node:
    return _full_like(a, name == "ones_like", dtype, shape=shape)


# Reductions.


@_lazy_family("sum", "prod", "mean", "nansum", "nanprod", "nanmean")
def _total(
    name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Node:
    return _reductions.reduce(name, _node(a), axis, dtype, keepdims)


@_lazy_family("min", "max", "amin", "amax", "nanmin", "nanmax", "any", "all")
@_lazy_family("argmin", "argmax", "nanargmin", "nanargmax")
def _extreme(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    plain_name = {"amin": "min", "amax": "max"}.get(name, name)
    return _reductions.reduce(plain_name, _node(a), axis, None, keepdims)


@_lazy_family("var", "std", "nanvar", "nanstd")
def _spread(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    return _reductions.reduce(name, _node(a), axis, dtype, keepdims, ddof)


@_lazy("ptp")
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    extremes = [_extreme(name, a, axis, keepdims=keepdims) for name in ("max", "min")]
    return _elementwise.apply(np.subtract, *extremes)


@_lazy("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return _reductions.reduce("sum", _elementwise.cast(_node(a), bool), axis, None, keepdims)


@_lazy("average")
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    results = _reductions.average(_node(a), axis, weights, keepdims)
    return results if returned else results[0]


@_lazy("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    return _reductions.norm(_node(x), ord, axis, keepdims)


@_lazy_family("cumsum", "cumprod", "nancumsum", "nancumprod")
def _running(name: str, a: Any, axis: int | None = None, dtype: Any = None) -> Node:
    return _reductions.running(name, _node(a), axis, dtype)


@_lazy("diff")
def _diff(a: Any, n: int = 1, axis: int = -1) -> Node:
    return _reductions.differences(_node(a), n, axis)


# Products.


@_lazy("einsum")
def _einsum(*operands: Any, dtype: Any = None, casting: str = "safe", optimize: Any = None) -> Node:
    from einstream._array import Array
    from einstream._einsum import einsum

    arguments = list(operands)
    is_text = isinstance(operands[0], (str, bytes))
    for at in range(1, len(operands)) if is_text else range(0, len(operands) - 1, 2):
        arguments[at] = Array(_node(operands[at]))
    if dtype is not None:
        _elementwise.lazy_name(dtype)
    return _node(einsum(*arguments, dtype=dtype, casting=casting, optimize=optimize))


@_lazy("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Node:
    from einstream._array import Array
    from einstream._einsum import tensordot

    return _node(tensordot(Array(_node(a)), Array(_node(b)), axes))


@_lazy_family("dot", "inner")
def _dot(name: str, a: Any, b: Any) -> Node:
    left, right = _node(a), _node(b)
    if not left.shape or not right.shape:
        return _elementwise.apply(np.multiply, left, right)
    if name == "inner" or len(right.shape) == 1:
        return _tensordot(left, right, (-1, -1))
    return _groups.product(a, b, _tensordot(left, right, (-1, -2)))


@_lazy("vdot")
def _vdot(a: Any, b: Any, /) -> Node:
    left, right = _node(a), _node(b)
    if left.shape != right.shape:
        left, right = _views.flat(left), _views.flat(right)
    if _elementwise.type_of(left).kind == "c":
        left = left.unary("conjugate")
    return _tensordot(left, right, len(left.shape))


@_lazy("outer")
def _outer(a: Any, b: Any) -> Node:
    return _tensordot(_views.flat(_node(a)), _views.flat(_node(b)), 0)


@_lazy("diagonal")
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    node = _node(a)
    rank = len(node.shape)
    axes = _indexing.distinct_axes((axis1, axis2), rank)
    node = node.transpose([*(axis for axis in range(rank) if axis not in axes), *axes])
    row, column = max(-offset, 0), max(offset, 0)
    count = max(0, min(node.shape[-2] - row, node.shape[-1] - column))
    square = _keys.indexed(node, (..., slice(row, row + count), slice(column, column + count)))
    return _elementwise.cast(Node.einsum("...ii->...i", [square], None, None), node.dtype)


@_lazy("trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Node:
    return _reductions.reduce("sum", _diagonal(a, offset, axis1, axis2), -1, dtype)


# Views.


@_lazy("reshape")
def _reshape(a: Any, /, shape: Any, order: str = "C") -> Node:
    _row_major(order)
    return _node(a.reshape(shape))


@_lazy("ravel")
def _ravel(a: Any, order: str = "C") -> Node:
    _row_major(order)
    return _views.flat(_node(a))


@_lazy("squeeze")
def _squeeze(a: Any, axis: Any = None) -> Node:
    return _views.squeeze(_node(a), axis)


@_lazy("expand_dims")
def _expand_dims(a: Any, axis: Any) -> Node:
    return _views.expand_dims(_node(a), axis)


@_lazy("swapaxes")
def _swapaxes(a: Any, axis1: int, axis2: int) -> Node:
    return _views.swapaxes(_node(a), axis1, axis2)


@_lazy("broadcast_to")
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Node:
    return _views.broadcast_to(_node(array), shape)


@_lazy("broadcast_arrays")
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Node, ...]:
    nodes = [_node(array) for array in args]
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    return tuple(_views.broadcast_to(node, shape) for node in nodes)


@_lazy_family("atleast_1d", "atleast_2d")
def _at_least(name: str, array: Any, /) -> Node:
    return _views.at_least(1 if name == "atleast_1d" else 2, _node(array))


@_lazy_family("concatenate", "stack")
def join(name: str, arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Node:
    """`numpy.concatenate` or `numpy.stack`."""
    arrays = list(arrays)
    joined = _views.stack(arrays, axis) if name == "stack" else _views.concatenate(arrays, axis)
    if axis is not None:
        joined = _groups.stacked(arrays, _indexing.axis_in(axis, len(joined.shape)), joined)
    if dtype is not None and not np.can_cast(_elementwise.type_of(joined), dtype, "same_kind"):
        raise NotLazyError(f"{joined.dtype} cannot be joined as {dtype}; use astype")
    return joined if dtype is None else _elementwise.cast(joined, dtype)


@_lazy("vstack")
def _vstack(tup: Sequence[Any]) -> Node:
    return _views.concatenate([_views.at_least(2, _node(array)) for array in tup], 0)


@_lazy("hstack")
def _hstack(tup: Sequence[Any]) -> Node:
    parts = [_views.at_least(1, _node(array)) for array in tup]
    return _views.concatenate(parts, min(len(parts[0].shape) - 1, 1))


def _along(a: Any, axis: int | None) -> tuple[Node, int]:
    """The node and an axis of it; without an axis, all its elements along one."""
    node = _node(a)
    return (
        (_views.flat(node), 0) if axis is None else (node, _indexing.axis_in(axis, len(node.shape)))
    )


@_lazy("take")
def _take(a: Any, indices: Any, axis: int | None = None) -> Node:
    node, axis = _along(a, axis)
    integers = np.asarray(indices)
    if integers.dtype.kind == "b" or integers.size == 0:
        integers = integers.astype(np.intp)
    return _keys.indexed(node, (*[slice(None)] * axis, integers))


@_lazy("compress")
def _compress(condition: Any, a: Any, axis: int | None = None) -> Node:
    if np.ndim(condition) != 1:
        raise RequestError("the condition must have one axis")
    return _take(a, np.flatnonzero(np.asarray(condition)), axis)


@_lazy("repeat")
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Node:
    node, axis = _along(a, axis)
    return _keys.taken(node, axis, np.repeat(np.arange(node.shape[axis]), np.asarray(repeats)))


@_lazy("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Node:
    node = _node(a)
    if axis is None:
        return _views.roll(_views.flat(node), int(np.sum(shift)), 0).reshape(node.shape)
    for own_shift, own_axis in np.broadcast(shift, axis):
        node = _views.roll(node, int(own_shift), int(own_axis))
    return node


@_lazy("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Node:
    node = _node(array)
    if mode != "constant" or np.ndim(constant_values) != 0 or isinstance(pad_width, dict):
        raise NotLazyError("only padding with one constant has a lazy form")
    filling = _elementwise.cast(_node(constant_values), node.dtype)
    for axis, widths in enumerate(np.broadcast_to(pad_width, (len(node.shape), 2)).tolist()):
        before, after = (
            _views.broadcast_to(filling, [*node.shape[:axis], width, *node.shape[axis + 1 :]])
            for width in widths
        )
        node = _views.concatenate([before, node, after], axis) if any(widths) else node
    return node
