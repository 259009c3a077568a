"""Several results from one plan."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from einstream import _native, _sources
from einstream._arrays import name_of
from einstream._errors import KindError, RequestError, warn_if_inaccurate
from einstream._job import Out, request_for, scaled
from einstream._keywords import Keywords
from einstream._tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compute(
    *tensors: Any,
    out: Sequence[Out] | None = None,
    order: str = "C",
    **keywords: Unpack[Keywords],
) -> tuple[Any, ...]:
    """Computes several tensors together, so that they share their reads and their common work.

    Returns a tuple with what `Tensor.compute` would return for each.

    Args:
        out: For each tensor a location, a numpy array, or `None` for a new array.
        order: `"C"` or `"F"`, for new arrays and files.
        keywords: `einsum`'s options, but for `beta`. One budget and one report cover all results.

    >>> a = es.open(np.array([[1.0, 2.0], [3.0, 5.0]]))
    >>> es.compute(a.sum(axis=0), a.max(axis=1))
    (array([4., 7.]), array([2., 5.]))
    """
    lists = (item for item in tensors if isinstance(item, (list, tuple)))
    if any(isinstance(item, Tensor) for items in lists for item in items):
        raise KindError("compute takes each tensor as an argument of its own: compute(*tensors)")
    if out is None:
        out = [None] * len(tensors)
    if not isinstance(out, (list, tuple)):
        raise KindError(f"out must be a list with an item for each tensor, not {out!r}")
    if len(out) != len(tensors):
        raise RequestError(f"out has {len(out)} items, but there are {len(tensors)} tensors")
    is_file = [place is not None and not isinstance(place, np.ndarray) for place in out]
    request = request_for(order, keywords, writes_files=all(is_file))
    if request.beta != 0:
        raise RequestError("compute takes no beta; add what the output holds in the expression")
    if not tensors:
        return ()
    alpha = keywords.get("alpha", 1)
    options = keywords.get("storage_options")
    operands = [_sources.to_node(_sources.reached(tensor, options)) for tensor in tensors]
    results = [Tensor(scaled(operand, alpha)) for operand in operands]
    out = [_sources.reached(place, options, operand) for place, operand in zip(out, operands)]
    _check_arrays(results, out)

    nodes = [result._node for result in results]
    new_arrays, text = _native.run_together(nodes, [_target(place) for place in out], request)
    report = json.loads(text)
    warn_if_inaccurate(report["warning"])

    def outcome(place: Out) -> Any:
        if isinstance(place, np.ndarray):
            return place
        if place is not None:
            return None if report.get("missing_shards") else _sources.open(place)
        array = new_arrays.pop(0)
        return array if array.ndim else array[()]

    return tuple(outcome(place) for place in out)


def _target(place: Out) -> _native.Out:
    if isinstance(place, np.ndarray):
        return place, name_of(place.dtype)
    location = _sources.as_location(place)
    if location is None and place is not None:
        raise KindError(f"out must hold numpy arrays and locations, not {type(place).__name__}")
    return location


def _check_arrays(results: Sequence[Tensor], out: Sequence[Out]) -> None:
    """Each array is written in place while the operands are still read."""
    earlier: list[NDArray[Any]] = []
    for result, array in zip(results, out):
        if not isinstance(array, np.ndarray):
            continue
        result._check_kind(array)
        if not array.flags.writeable or not array.dtype.isnative:
            raise RequestError("an out array is read-only or byte-swapped; pass None in its place")
        is_read = any(other._node.reads(array, name_of(array.dtype)) for other in results)
        if is_read or any(np.may_share_memory(array, other) for other in earlier):
            raise RequestError(
                "an out array overlaps or interleaves with an operand or another; give it its own memory"
            )
        earlier.append(array)
