"""Other libraries' arrays that are not in memory, as operands that are read a box at a time."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from einstream import _masks
from einstream._arrays import as_dtype, dtype_named, name_of
from einstream._errors import RequestError
from einstream._native import Node

# Stored chunks are asked for together up to this size, to repay the cost of a Python call.
_BOX_BYTES = 256 << 10

# Up to this size an array is read at once, and so outlasts its file.
_SMALL_BYTES = 1 << 20

# netCDF's library must not be entered by two threads.
_NETCDF_LOCK = threading.RLock()

# With any of these, netCDF4 may mask a variable's elements.
_MASKING_ATTRIBUTES = {"_FillValue", "missing_value", "valid_min", "valid_max", "valid_range"}


def function_node(
    fn: Callable[[tuple[slice, ...]], ArrayLike],
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int] | None,
    rest: Callable[[], None] | None = None,
) -> Node:
    """The array whose boxes `fn` gives. `rest` is called when a run has ended."""
    name = name_of(dtype)
    if any(operator.index(extent) < 0 for extent in (*shape, *(chunks or ()))):
        raise RequestError(f"the shape {shape} and the chunks {chunks} cannot be negative")

    def compute(start: list[int], extents: list[int]) -> NDArray[Any]:
        box = tuple(slice(first, first + extent) for first, extent in zip(start, extents))
        values = _masks.filled(fn(box), dtype_named(name))
        if values.shape != tuple(extents):
            raise RequestError(f"the function returned shape {values.shape} for the box {box}")
        return values.astype(dtype_named(name), casting="same_kind", copy=False)

    return Node.from_function(compute, shape, name, chunks, rest)


def is_small(array: Any) -> bool:
    """Whether it is better read at once."""
    return math.prod(array.shape) * getattr(array.dtype, "itemsize", 0) <= _SMALL_BYTES


def sliced(
    array: Any,
    chunks: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    read: Callable[[tuple[slice, ...]], ArrayLike] | None = None,
) -> Node:
    """An array that is read by slicing it, or by `read`. It is stored in `chunks`."""
    dtype = as_dtype(array.dtype if dtype is None else dtype)
    if chunks is not None:
        chunks = list(chunks)
        for axis in reversed(range(len(chunks))):
            room = _BOX_BYTES // (math.prod(chunks) * dtype.itemsize)
            chunks[axis] = max(1, min(chunks[axis] * max(room, 1), array.shape[axis]))
    return function_node(read or array.__getitem__, array.shape, dtype, chunks)


def regular_chunks(chunks: Any, rank: int) -> Sequence[int] | None:
    """`chunks`, if it is the shape of a chunk."""
    is_shape = isinstance(chunks, (list, tuple)) and len(chunks) == rank
    return chunks if is_shape and all(isinstance(n, int) and n > 0 for n in chunks) else None


def from_masked(array: Any) -> Node | NDArray[Any]:
    """A `numpy.ma` array, with NaN where it is masked."""
    if is_small(array) or not _masks.has_gaps(array):
        return _masks.filled(array)
    return sliced(array, dtype=_masks.with_nan(array.dtype))


def from_dask(array: Any) -> Node:
    """A Dask array, whose blocks are computed in this process."""
    from einstream._dask import Blocks

    if math.isnan(array.size):
        raise RequestError("the Dask array's shape is unknown; call compute_chunk_sizes()")
    is_masked = _masks.is_masked_array(array._meta)
    dtype = _masks.with_nan(array.dtype) if is_masked else array.dtype
    blocks = Blocks(array, dtype)
    chunks = [max(1, extent) for extent in array.chunksize]
    return function_node(blocks, array.shape, dtype, chunks, blocks.rest)


def from_netcdf(variable: Any) -> Node | NDArray[Any]:
    """A `netCDF4.Variable`, unpacked and masked as it is set to do that."""

    def read(box: Any) -> Any:
        # Another operand may be read through xarray meanwhile, under the lock that that has.
        backend = sys.modules.get("xarray.backends.netCDF4_")
        with _NETCDF_LOCK, getattr(backend, "NETCDF4_PYTHON_LOCK", contextlib.nullcontext()):
            return variable[box]

    if is_small(variable):
        return _masks.filled(read(...))
    dtype = read((slice(0, 1),) * variable.ndim).dtype
    if variable.mask and _MASKING_ATTRIBUTES.intersection(variable.ncattrs()):
        dtype = _masks.with_nan(dtype)
    return sliced(variable, regular_chunks(variable.chunking(), variable.ndim), dtype, read)


def from_lazy_xarray(variable: Any) -> Node:
    """An `xarray.Variable` that is still in its file."""
    stored = variable.encoding.get("preferred_chunks", {})
    chunks = regular_chunks([stored.get(name) for name in variable.dims], variable.ndim)
    return sliced(variable, chunks, read=lambda box: variable[box].values)


def is_sliceable(operand: Any) -> bool:
    """Whether an object of unknown kind is large, is not in memory, and gives boxes as numpy does."""
    is_described = isinstance(getattr(operand, "dtype", None), np.dtype) and hasattr(
        operand, "shape"
    )
    # pandas would take the slices for labels.
    is_in_memory = hasattr(operand, "__array_interface__") or hasattr(operand, "iloc")
    if not is_described or is_in_memory or is_small(operand):
        return False
    rank = len(operand.shape)
    try:
        return bool(np.shape(operand[(slice(0, 1),) * rank]) == (1,) * rank)
    except (TypeError, ValueError, LookupError, NotImplementedError):
        return False
