"""The means of groups, in one pass.

xarray, like anyone with a loop, takes each group's indices, reduces them and joins the results.
Done as written, that decodes a chunk once for each group that has an element in it. So an `Array`
remembers if it is such a selection or its reduction, and joining a set of them makes one
operation of them all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einstream import _elementwise, _keys, _views
from einstream._native import Node

REDUCTIONS = ("sum", "nansum", "mean", "nanmean")


@dataclasses.dataclass(frozen=True)
class Group:
    """Some indices along an axis of `whole`; or, with a `reduction`, that along them."""

    whole: Node
    axis: int
    indices: range | NDArray[np.intp]
    reduction: str | None = None


def selection(whole: Node, items: list[_keys.Item]) -> Group | None:
    """The group that a parsed key picks, if it picks along one axis alone."""
    picks = [item for item in items if isinstance(item, range) or np.ndim(item) == 1]  # type: ignore[arg-type]
    if not len(picks) == len(items) == len(whole.shape):
        return None
    partial = [
        Group(whole, axis, item)
        for axis, (item, extent) in enumerate(zip(picks, whole.shape))
        if item is not None and not (isinstance(item, range) and item == range(extent))
    ]
    return partial[0] if len(partial) == 1 else None


def reduced(group: Group | None, name: str, axes: Sequence[int]) -> Group | None:
    """What a reduction makes of a selection."""
    if group is None or group.reduction or name not in REDUCTIONS or list(axes) != [group.axis]:
        return None
    return dataclasses.replace(group, reduction=name)


def stacked(parts: Sequence[Any], axis: int, joined: Node) -> Node:
    """`joined`, which is `parts` along `axis`; in one pass if each is the reduction of a group."""
    groups = [group for part in parts if (group := getattr(part, "_group", None)) is not None]
    if len(groups) < max(len(parts), 2):
        return joined
    first = groups[0]
    whole = first.whole
    are_alike = all(
        own.whole is whole and (own.axis, own.reduction) == (first.axis, first.reduction)
        for own in groups
    )
    shape = whole.shape
    del shape[first.axis]
    shape.insert(axis, len(groups))
    is_float = _elementwise.type_of(whole).kind == "f"
    if not (are_alike and first.reduction and is_float and shape == joined.shape):
        return joined
    indices = np.concatenate([np.asarray(own.indices, np.intp) for own in groups])
    sizes = np.array([len(own.indices) for own in groups])
    order = np.argsort(indices, kind="stable")
    labels = _elementwise.operand(np.repeat(np.arange(len(groups)), sizes)[order])
    if not np.array_equal(indices[order], np.arange(whole.shape[first.axis])):
        whole = _keys.taken(whole, first.axis, indices[order])

    def sums(terms: Node) -> Node:
        return _views.moved(terms.group_sums(first.axis, labels, len(groups)), first.axis, axis)

    if first.reduction.startswith("nan"):
        is_number = _elementwise.apply(np.equal, whole, whole)
        result = sums(_elementwise.where(is_number, whole, 0))
        counts: Any = sums(_elementwise.cast(is_number, np.float32))
    else:
        result = sums(whole)
        counts = sizes.reshape([-1] + [1] * (len(shape) - axis - 1))
    if first.reduction.endswith("mean"):
        result = _elementwise.apply(np.divide, result, counts)
    return _elementwise.cast(result, joined.dtype)
