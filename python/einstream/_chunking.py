"""Chunks, as Dask and xarray describe them. The planner has tiles of its own, so these matter only
as the chunks of what xarray writes."""

import math
from collections.abc import Sequence
from typing import Any

from einstream._arrays import dtype_named
from einstream._errors import RequestError
from einstream._native import Node, budget


def chunk_bytes() -> int:
    """The size of a chunk along axes on which no input has any. Writing one takes several times that."""
    return min(4 << 20, budget(None) // 32)


def completed(known: Sequence[int | None], shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The shape of a chunk. Where its extent is not known, the last axes are kept whole first."""
    chunk = [max(1, min(own or 1, extent)) for own, extent in zip(known, shape)]
    for axis in reversed(range(len(shape))):
        if known[axis] is None:
            chunk[axis] = max(1, min(shape[axis], chunk_bytes() // (math.prod(chunk) * itemsize)))
    return tuple(chunk)


def suggested(node: Node) -> tuple[int, ...]:
    """The shape of the inputs' chunks, as far as they have any."""
    return completed(node.inherited_chunks(), node.shape, dtype_named(node.dtype).itemsize)


def requested(
    chunks: Any, shape: Sequence[int], itemsize: int, present: Sequence[int] | None = None
) -> tuple[int, ...]:
    """The shape of a chunk, from any of the forms that Dask takes."""
    if isinstance(chunks, dict):
        chunks = [chunks.get(axis) for axis in range(len(shape))]
    elif not isinstance(chunks, (list, tuple)):
        chunks = [chunks] * len(shape)
    if len(chunks) != len(shape):
        raise RequestError(f"the chunks {chunks} do not suit the shape {tuple(shape)}")

    def extent(axis: int, wish: Any) -> int | None:
        if wish is None:
            return shape[axis] if present is None else present[axis]
        if isinstance(wish, str):
            return None
        return shape[axis] if wish == -1 else int(max(wish) if isinstance(wish, tuple) else wish)

    return completed([extent(axis, wish) for axis, wish in enumerate(chunks)], shape, itemsize)


def extents(shape: Sequence[int], chunk: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """For each axis, the extents of all its chunks."""

    def along(extent: int, own: int) -> tuple[int, ...]:
        whole, rest = divmod(extent, own)
        return (own,) * whole + ((rest,) if rest or not whole else ())

    return tuple(map(along, shape, chunk))
