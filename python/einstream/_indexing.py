"""numpy's ways to name indices, axes and shapes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from einstream._errors import RangeError, RequestError
from einstream._native import Node


def axis_in(axis: int, rank: int) -> int:
    """`axis` counted from the first."""
    if not -rank <= operator.index(axis) < rank:
        raise RangeError(f"axis {axis} is out of range for {rank} axes")
    return operator.index(axis) % rank


def axes_in(axes: int | Sequence[int] | None, rank: int) -> list[int]:
    """One axis, several or all, counted from the first."""
    if axes is None:
        return list(range(rank))
    return [axis_in(axis, rank) for axis in integers((axes,))]


def integers(arguments: tuple[Any, ...]) -> list[int]:
    """Integers that were given one by one, or as one sequence."""
    is_packed = len(arguments) == 1 and np.ndim(arguments[0]) == 1
    return [operator.index(item) for item in (arguments[0] if is_packed else arguments)]


def full_shape(shape: list[int], size: int) -> list[int]:
    """`shape` with its -1 worked out from the number of elements."""
    if size >= 2**62:
        raise RequestError(f"{size} elements are too many to reshape")
    known = math.prod(extent for extent in shape if extent != -1)
    has_no_fit = -1 in shape and (known == 0 or size % known != 0)
    if shape.count(-1) > 1 or any(extent < -1 for extent in shape) or has_no_fit:
        raise RequestError(f"{tuple(shape)} is not a shape for {size} elements")
    return [size // known if extent == -1 else extent for extent in shape]


def indexed(node: Node, key: Any) -> Node:
    """`node[key]`, for integers, slices, `None` and `...`."""
    items = list(key) if isinstance(key, tuple) else [key]
    old = node.shape
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    spare = len(old) - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise RangeError(f"{key!r} has too many indices or ellipses for shape {tuple(old)}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare

    axis, shape = 0, []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            if item.step == 0:
                raise RequestError("a slice's step cannot be zero")
            wanted = range(*item.indices(old[axis]))
            shape.append(len(wanted))
        else:
            wanted = _single(item, axis, old[axis])
        first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        node = node.slice(axis, first, last + 1, wanted.step if len(wanted) > 1 else 1)
        axis += 1
    return node if shape == node.shape else node.reshape(shape)


def _single(item: Any, axis: int, extent: int) -> range:
    if np.ndim(item) != 0 or (type(item) is not int and np.asarray(item).dtype.kind not in "iu"):
        raise RangeError("a Tensor takes integers, slices, None and ... as indices")
    if not -extent <= item < extent:
        raise RangeError(f"index {item} is out of range for axis {axis}, of extent {extent}")
    return range(int(item) % extent, int(item) % extent + 1)
