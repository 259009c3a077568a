"""numpy's ways to rearrange and to join arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einstream import _elementwise, _indexing
from einstream._errors import RequestError
from einstream._native import Node

Axes = int | Sequence[int] | None


def flat(node: Node) -> Node:
    """The elements in row-major order."""
    return node.reshape([math.prod(node.shape)])


def swapaxes(node: Node, first: int, second: int) -> Node:
    """`numpy.swapaxes`."""
    axes = list(range(len(node.shape)))
    first, second = _indexing.axes_in((first, second), len(axes))
    axes[first], axes[second] = second, first
    return node.transpose(axes)


def moved(node: Node, source: int, destination: int) -> Node:
    """The node with one axis in another place."""
    axes = [axis for axis in range(len(node.shape)) if axis != source]
    axes.insert(destination, source)
    return node if source == destination else node.transpose(axes)


def squeeze(node: Node, axis: Axes) -> Node:
    """`numpy.squeeze`."""
    shape = node.shape
    axes = _indexing.distinct_axes(axis, len(shape))
    if axis is not None and any(shape[own] != 1 for own in axes):
        raise RequestError(f"only axes of extent 1 can go, unlike {axis} of {tuple(shape)}")
    return node.reshape([n for own, n in enumerate(shape) if n != 1 or own not in axes])


def expand_dims(node: Node, axis: int | Sequence[int]) -> Node:
    """`numpy.expand_dims`."""
    rank = len(node.shape) + np.size(axis)
    axes = _indexing.distinct_axes(axis, rank)
    extents = iter(node.shape)
    return node.reshape([1 if own in axes else next(extents) for own in range(rank)])


def broadcast_to(node: Node, shape: int | Sequence[int]) -> Node:
    """`numpy.broadcast_to`."""
    extents = _indexing.integers((shape,))
    if not all(0 <= extent < 2**62 for extent in extents):
        raise RequestError(f"{shape} is not a shape")
    return node if extents == node.shape else node.broadcast_to(extents)


def concatenate(arrays: Sequence[Any], axis: int | None) -> Node:
    """`numpy.concatenate`."""
    parts = [_elementwise.operand(array) for array in arrays]
    if not parts:
        raise RequestError("there is nothing to join")
    if axis is None:
        parts, axis = [flat(part) for part in parts], 0
    return _elementwise.joined(parts, _indexing.axis_in(axis, len(parts[0].shape)))


def stack(arrays: Sequence[Any], axis: int) -> Node:
    """`numpy.stack`."""
    parts = [_elementwise.operand(array) for array in arrays]
    shapes = {tuple(part.shape) for part in parts}
    if len(shapes) > 1:
        raise RequestError(f"only arrays of one shape can be stacked, unlike {sorted(shapes)}")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def at_least(rank: int, node: Node) -> Node:
    """The node with axes of extent 1 in front, to have at least `rank`."""
    return node.reshape([1] * (rank - len(node.shape)) + node.shape)


def roll(node: Node, shift: int, axis: int) -> Node:
    """`numpy.roll`, along one axis."""
    axis = _indexing.axis_in(axis, len(node.shape))
    extent = node.shape[axis]
    moved_count = shift % max(extent, 1)
    if moved_count == 0:
        return node
    kept_count = extent - moved_count
    return node.take_runs(axis, [(kept_count, 1, moved_count), (0, 1, kept_count)])
