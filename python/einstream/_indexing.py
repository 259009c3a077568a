"""numpy's ways to name axes and shapes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from einstream._errors import RangeError, RequestError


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


def distinct_axes(axes: int | Sequence[int] | None, rank: int) -> list[int]:
    """The same, of which none may be named twice."""
    found = axes_in(axes, rank)
    if len(set(found)) < len(found):
        raise RequestError(f"{axes} names an axis twice")
    return found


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
