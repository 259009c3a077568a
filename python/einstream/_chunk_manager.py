"""How xarray computes and stores an `Array`. It finds this through the package's entry point."""

from __future__ import annotations

import importlib
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

from einstream import _chunking, _dispatch, _job, _native, _sources, _streamed, _together
from einstream._array import Array, asarray
from einstream._arrays import engine_name
from einstream._errors import InputError, RequestError
from einstream._tensor import Tensor


class Manager(ChunkManagerEntrypoint):  # type: ignore[misc]
    """xarray's chunk manager for `Array`."""

    def __init__(self) -> None:
        self.array_cls = Array

    def is_chunked_array(self, data: Any) -> bool:
        """xarray takes a plain `Tensor` for one too, and must be able to compute it."""
        return isinstance(data, Tensor)

    def chunks(self, data: Tensor) -> tuple[tuple[int, ...], ...]:
        return asarray(data).chunks

    def normalize_chunks(
        self,
        chunks: Any,
        shape: Sequence[int],
        limit: int | None = None,
        dtype: Any = None,
        previous_chunks: Any = None,
    ) -> tuple[tuple[int, ...], ...]:
        itemsize = np.dtype(dtype).itemsize or 1
        return _chunking.extents(shape, _chunking.requested(chunks, shape, itemsize))

    def get_auto_chunk_size(self) -> int:
        return _chunking.chunk_bytes()

    def from_array(self, data: Any, chunks: Any, **_: Any) -> Any:
        if engine_name(data.dtype) is None:
            return np.asarray(data)
        chunk_shape = _chunking.requested(chunks, data.shape, data.dtype.itemsize)
        is_whole = isinstance(data, np.ndarray) or _streamed.is_small(data)
        array = (
            asarray(np.asarray(data)) if is_whole else Array(_streamed.sliced(data, chunk_shape))
        )
        array._chunk_shape = chunk_shape
        return array

    def rechunk(self, data: Array, chunks: Any, **_: Any) -> Array:
        present = [extents[0] for extents in data.chunks]
        result = data.copy()
        result._chunk_shape = _chunking.requested(chunks, data.shape, data.itemsize, present)
        return result

    def unify_chunks(self, *args: Any, **_: Any) -> tuple[dict[str, Any], list[Array]]:
        pairs = list(zip(args[::2], args[1::2]))
        chunks = {dim: own for array, dims in pairs for dim, own in zip(dims, array.chunks)}
        return chunks, [self.rechunk(array, [chunks[dim] for dim in dims]) for array, dims in pairs]

    def compute(self, *data: Any, **keywords: Any) -> tuple[Any, ...]:
        """All the arrays among `data` are planned together, and share their passes."""
        arrays = [item for item in data if isinstance(item, Tensor)]
        results = iter(_together.compute(*arrays, **keywords))
        return tuple(np.asarray(next(results)) if isinstance(own, Tensor) else own for own in data)

    def persist(self, *data: Any, **keywords: Any) -> tuple[Any, ...]:
        pairs = zip(data, self.compute(*data, **keywords))
        return tuple(asarray(new) if isinstance(old, Array) else old for old, new in pairs)

    @property
    def array_api(self) -> Any:
        return types.SimpleNamespace(full=_full)

    def map_blocks(self, func: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        own = ("dtype", "chunks", "drop_axis", "new_axis")
        passed = {key: value for key, value in keywords.items() if key not in own}
        return _dispatch.on_whole_arrays("xarray's map over blocks", func, args, passed)

    def reduction(self, arr: Array, func: Callable[..., Any], **keywords: Any) -> Any:
        passed = {"axis": keywords.get("axis"), "keepdims": keywords.get("keepdims", False)}
        return _dispatch.on_whole_arrays("xarray's reduction", func, [arr], passed)

    def apply_gufunc(
        self, func: Callable[..., Any], signature: str, *args: Any, **keywords: Any
    ) -> Any:
        function = np.vectorize(func, signature=signature) if keywords.get("vectorize") else func
        return _dispatch.on_whole_arrays("xarray.apply_ufunc", function, args, {})

    def store(
        self,
        sources: Sequence[Any],
        targets: Sequence[Any],
        *,
        regions: Sequence[tuple[slice, ...] | None] | None = None,
        compute: bool = True,
        lock: Any = None,
        flush: bool = True,
        **keywords: Any,
    ) -> None:
        if not compute:
            raise RequestError("compute=False needs Dask; einstream writes at once")
        for source, target, region in zip(sources, targets, regions or [None] * len(sources)):
            if source.size and not _fill_zarr(source, target, keywords):
                _write_boxes(source, target, region, keywords)


def _full(shape: Sequence[int], value: Any, dtype: Any, **_: Any) -> Any:
    if engine_name(np.dtype(dtype)) is None:
        return np.full(shape, value, dtype)
    return np.full_like(asarray(0), value, dtype, shape=shape)


def _request(keywords: Any) -> _job.Request:
    request = _job.request_for("C", keywords, writes_files=False)
    # xarray has by now emptied the target. If that was an input, opening it anew would give nothing
    # but its fill value.
    request.keeps_versions = True
    return request


def _fill_zarr(source: Array, target: Any, keywords: Any) -> bool:
    """Has the engine write `target`, if that is the whole of a local array that it can encode."""
    if not _sources.is_instance(target, "zarr", "Array") or target.shape != source.shape:
        return False
    if not _sources.is_instance(target.store, "zarr.storage", "LocalStore"):
        return False
    request = _request(keywords)
    request.options["fills_array"] = True
    location = (target.store.root, target.path or None)
    node = source.astype(target.dtype)._node
    try:
        request.kept_plan = _native.forecast(node, location, request)[2]
    except (InputError, RequestError):
        return False
    _native.run(node, location, request)
    return True


def _write_boxes(source: Array, target: Any, region: Sequence[slice] | None, keywords: Any) -> None:
    """Writes through the library that owns `target`, a chunk at a time."""
    spans = [range(*own.indices(n)) for own, n in zip(region or (), target.shape)]
    spans += [range(extent) for extent in source.shape[len(spans) :]]
    # A region need not begin at a chunk's edge, so two boxes can share a chunk.
    one_at_a_time = threading.Lock()

    def box(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
        firsts = [span.start + span.step * first for span, first in zip(spans, start)]
        return tuple(
            slice(first, first + span.step * extent, span.step)
            for span, first, extent in zip(spans, firsts, shape)
        )

    def write(start: Sequence[int], values: NDArray[Any]) -> None:
        with one_at_a_time:
            target[box(start, values.shape)] = values

    def read(start: Sequence[int], shape: Sequence[int]) -> NDArray[Any]:
        stored = target.get_array() if hasattr(target, "get_array") else target
        with one_at_a_time:
            return np.asarray(stored[box(start, shape)], source.dtype)

    stored_chunks = getattr(target, "shards", None) or getattr(target, "chunks", None)
    chunks = _streamed.regular_chunks(stored_chunks, source.ndim)
    chunks = chunks or [extents[0] for extents in source.chunks]
    _native.run(source._node, (write, read, chunks), _request(keywords))


def _keep_flox_away() -> None:
    """flox has no way to reduce an `Array`, and xarray hands it every chunked array.

    xarray's own loop over the groups is what `_groups` turns into a single pass.
    """
    aggregations: Any = importlib.import_module("xarray.core._aggregations")
    suits_flox = getattr(aggregations, "contains_only_chunked_or_numpy", None)
    if suits_flox is None:
        return

    def suits_flox_and_is_no_array(labelled: Any) -> bool:
        variables = getattr(labelled, "variables", None) or {None: labelled.variable}
        has_array = any(isinstance(own._data, Array) for own in variables.values())
        return not has_array and bool(suits_flox(labelled))

    aggregations.contains_only_chunked_or_numpy = suits_flox_and_is_no_array


_keep_flox_away()
