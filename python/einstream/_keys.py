"""What stands between square brackets: integers, slices, index arrays and masks."""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einstream import _elementwise, _views
from einstream._errors import NotLazyError, RangeError, RequestError
from einstream._native import Node

# A new axis, a slice, or the indices to take. An integer is an array of them without axes.
Item: TypeAlias = range | NDArray[np.intp] | None


def _as_item(item: Any) -> Any:
    """An index as an array. A lazy one is computed, as the result's shape can depend on it."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.size == 0 and isinstance(item, (list, tuple)):
        return array.astype(np.intp)
    if array.dtype.kind not in "iub" or (array.dtype.kind == "b" and array.ndim == 0):
        raise RangeError(
            "a Tensor takes integers, slices, None, ..., arrays of integers and masks as indices"
        )
    return array


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype.kind == "b" else 1


def _within(indices: NDArray[Any], axis: int, extent: int) -> NDArray[np.intp]:
    """The indices counted from the first element."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise RangeError(f"index {index} is out of range for axis {axis}, of extent {extent}")
    signed = indices.astype(np.intp)
    return np.where(signed < 0, signed + extent, signed)


def parsed(key: Any, shape: list[int]) -> tuple[list[Item], bool]:
    """An item for each axis and each new one, and whether the arrays among them stand together."""
    given = [_as_item(item) for item in (key if isinstance(key, tuple) else [key])]
    ellipses = [at for at, item in enumerate(given) if item is Ellipsis]
    spare = len(shape) - sum(map(_axes_used, given))
    if spare < 0 or len(ellipses) > 1:
        raise RangeError(f"{key!r} has too many indices or ellipses for shape {tuple(shape)}")
    places = [at for at, item in enumerate(given) if isinstance(item, np.ndarray)]
    are_adjacent = not places or places[-1] - places[0] == len(places) - 1
    at = ellipses[0] if ellipses else len(given)
    given[at : at + 1] = [slice(None)] * spare

    items: list[Item] = []
    axis = 0
    for item in given:
        if item is None:
            items.append(None)
        elif isinstance(item, slice):
            if item.step == 0:
                raise RequestError("a slice's step cannot be zero")
            items.append(range(*item.indices(shape[axis])))
        elif item.dtype.kind == "b":
            if list(item.shape) != shape[axis : axis + item.ndim]:
                raise RangeError(
                    f"a mask of shape {item.shape} does not fit axis {axis} of {tuple(shape)}"
                )
            items += np.nonzero(item)
        else:
            items.append(_within(item, axis, shape[axis]))
        axis += _axes_used(item)
    return items, are_adjacent


def _sliced(node: Node, axis: int, wanted: range) -> Node:
    first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
    return node.slice(axis, first, last + 1, wanted.step if len(wanted) > 1 else 1)


def taken(node: Node, axis: int, indices: NDArray[Any]) -> Node:
    """The elements at `indices`, which are in range, one after another along `axis`."""
    return node.take(axis, np.ascontiguousarray(indices, np.uintp).ravel())


def indexed(node: Node, key: Any) -> Node:
    """`node[key]`."""
    return selected(node, *parsed(key, node.shape))


def selected(node: Node, items: list[Item], are_adjacent: bool) -> Node:
    """The same for a key that has been parsed."""
    arrays: dict[int, NDArray[np.intp]] = {}
    for axis, item in enumerate(item for item in items if item is not None):
        if isinstance(item, range):
            node = _sliced(node, axis, item)
        elif item.ndim == 0:
            node = _sliced(node, axis, range(int(item), int(item) + 1))
        else:
            arrays[axis] = item
    shape = [1 if item is None else len(item) for item in items if not isinstance(item, np.ndarray)]
    if not arrays:
        return node if shape == node.shape else node.reshape(shape)

    try:
        common = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = [array.shape for array in arrays.values()]
        raise RangeError(f"index arrays of the shapes {shapes} do not broadcast") from None
    # As in numpy, the arrays' axes take their place if they stand together, and else come first.
    before = list(itertools.takewhile(lambda own: not isinstance(own, np.ndarray), items))
    before = before if are_adjacent else []
    shape[len(before) : len(before)] = common
    place = sum(item is not None for item in before)
    others = [axis for axis in range(len(node.shape)) if axis not in arrays]
    order = [*others[:place], *arrays, *others[place:]]
    if _is_mesh(list(arrays.values()), common):
        for axis, indices in arrays.items():
            node = taken(node, axis, indices)
        node = node.transpose(order)
    else:
        # Points: their axes become one, along which they are taken.
        extents = [node.shape[axis] for axis in arrays]
        points = np.ravel_multi_index(tuple(arrays.values()), extents)
        node = node.transpose(order)
        merged = [*node.shape[:place], math.prod(extents), *node.shape[place + len(arrays) :]]
        node = taken(node.reshape(merged), place, points)
    return node if shape == node.shape else node.reshape(shape)


def _is_mesh(arrays: list[NDArray[Any]], common: tuple[int, ...]) -> bool:
    """Whether each array varies along axes of its own, in order, as those of `numpy.ix_` do."""
    varying = [
        len(common) - array.ndim + axis
        for array in arrays
        for axis, extent in enumerate(array.shape)
        if extent != 1
    ]
    return all(earlier < later for earlier, later in itertools.pairwise(varying))


def assigned(node: Node, key: Any, value: Any) -> Node:
    """What `node` is after `node[key] = value`."""
    dtype = _elementwise.type_of(node)
    value = value.copy() if isinstance(value, np.ndarray) else value
    is_number = type(value) in _elementwise.NUMBERS
    values = _elementwise.constant(value, dtype) if is_number else _elementwise.operand(value)
    values = _elementwise.cast(values, dtype)
    is_mask = getattr(key, "dtype", None) == np.bool_ and 0 < key.ndim <= len(node.shape)
    if is_mask and not values.shape and list(key.shape) == node.shape[: key.ndim]:
        mask = _elementwise.operand(key).reshape([*key.shape] + [1] * (len(node.shape) - key.ndim))
        return _elementwise.where(mask, values, node)

    items, are_adjacent = parsed(key, node.shape)
    ranks = [item.ndim for item in items if isinstance(item, np.ndarray)]
    if sum(ranks) > 1 or (sum(ranks) == 1 and not are_adjacent):
        raise NotLazyError("only slices and one index array can be assigned to; use numpy.where")
    picks = [item for item in items if item is not None]
    counts = [len(own) if isinstance(own, range) else own.size for own in picks]
    shape = selected(node, items, are_adjacent).shape
    values = _views.squeeze(values, range(len(values.shape) - len(shape)))
    values = _views.broadcast_to(values, shape).reshape(counts)
    if 0 in counts:
        return node
    # The values are spread over the whole shape, and chosen where every axis is picked.
    mask = _elementwise.constant(True)
    for axis, (indices, extent) in enumerate(zip(picks, node.shape)):
        if isinstance(indices, range) and indices == range(extent):
            continue
        sources = np.full(extent, -1)
        sources[np.ravel(indices)] = np.arange(counts[axis])
        if not is_number and counts[axis] > 1:
            values = taken(values, axis, np.maximum(sources, 0))
        is_picked = (sources >= 0).reshape([extent] + [1] * (len(picks) - axis - 1))
        mask = _elementwise.apply(np.logical_and, mask, is_picked)
    values = _elementwise.constant(value, dtype) if is_number else values
    return _elementwise.where(mask, values, node)
