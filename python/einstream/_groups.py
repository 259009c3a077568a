"""Sums and means of groups, in one pass and with an addition for each element.

xarray, like anyone with a loop, takes each group's indices, reduces them and joins the results.
Done as written, that decodes a chunk once for each group that has an element in it. So an `Array`
remembers if it is such a selection or its reduction, and joining a set of them makes one
operation of them all.

A step of k-means multiplies by a matrix of zeros and ones, `labels[:, None] == arange(k)`. An
`Array` remembers if it is that too, and the product becomes the same operation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einstream import _elementwise, _keys, _reductions, _views
from einstream._native import Node

REDUCTIONS = ("sum", "nansum", "mean", "nanmean")
# With fewer groups, a product is as fast as sums.
_MIN_GROUPS = 32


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


@dataclasses.dataclass(frozen=True)
class Members:
    """A matrix that has a one where an element's label is a group's number, and else zeros."""

    labels: Node
    count: int
    # The matrix's axis along which the elements lie.
    axis: int

    def transposed(self) -> Members:
        """The matrix with its axes exchanged."""
        return dataclasses.replace(self, axis=1 - self.axis)

    def sums(self, values: Node, axis: int) -> Node:
        """The sums of each group along `axis`, and last that of the elements that are in none."""
        labels = _elementwise.cast(self.labels, np.int64)
        bounds = [(np.greater_equal, 0), (np.less, self.count)]
        are_within = [_elementwise.apply(ufunc, labels, bound) for ufunc, bound in bounds]
        is_member = _elementwise.apply(np.logical_and, *are_within)
        labels = _elementwise.where(is_member, labels, self.count)
        return values.group_sums(axis, labels, self.count + 1)

    def sizes(self) -> Node:
        """The number of elements in each group."""
        ones = _elementwise.constant(1.0).broadcast_to(self.labels.shape)
        return self.sums(ones, 0).slice(0, 0, self.count, 1)


def members(left: Any, right: Any) -> Members | None:
    """What `left == right` is, if a tensor of labels is compared with the numbers of the groups."""
    labels, numbers = (right, left) if isinstance(left, np.ndarray) else (left, right)
    if type(numbers) is not np.ndarray or not hasattr(labels, "_node") or labels.ndim != 2:
        return None
    if labels.dtype.kind not in "iu" or numbers.size < _MIN_GROUPS or 1 not in labels.shape:
        return None
    axis = 0 if labels.shape[1] == 1 else 1
    shapes = [(numbers.size, 1)] if axis else [(numbers.size,), (1, numbers.size)]
    if numbers.shape not in shapes or not np.array_equal(numbers.ravel(), np.arange(numbers.size)):
        return None
    return Members(_views.flat(labels._node), numbers.size, axis)


def product(left: Any, right: Any, plain: Node) -> Node:
    """`plain`, which is `left @ right`; as sums of groups if either is a matrix of members."""
    on_left, on_right = (getattr(own, "_members", None) for own in (left, right))
    if on_left is not None and on_left.axis == 1:
        found, values, axis = on_left, _elementwise.operand(right), 0
    elif on_right is not None and on_right.axis == 0:
        found, values, axis = on_right, _elementwise.operand(left), 1
    else:
        return plain
    if len(values.shape) != 2 or plain.dtype not in ("float32", "float64"):
        return plain
    apply = _elementwise.apply
    sums = found.sums(_elementwise.cast(values, plain.dtype), axis)
    # As in the product, where it meets a zero, a NaN or an infinity spoils the other groups' sums.
    is_spoilt = apply(np.logical_not, apply(np.isfinite, sums))
    spoilt_count = _reductions.reduce("sum", is_spoilt, axis, None, keepdims=True)
    sums = _elementwise.where(apply(np.less, is_spoilt, spoilt_count), np.nan, sums)
    return _elementwise.cast(sums.slice(axis, 0, found.count, 1), plain.dtype)
