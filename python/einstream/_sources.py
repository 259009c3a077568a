"""Anything that holds or computes an array, as an operand. Nothing here copies one."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from einstream import _tensor
from einstream._arrays import as_dtype, dtype_named, name_of
from einstream._errors import Error, KindError, RequestError
from einstream._keywords import check_types
from einstream._native import Node

if TYPE_CHECKING:
    from einstream._native import Location

# Stored chunks are asked for together up to this size, to repay the cost of a Python call.
_BOX_BYTES = 256 << 10


def open(source: Any, name: str | None = None, *, raw: bool = False) -> _tensor.Tensor:
    """An array in a file or in memory, as a lazy `Tensor`. No data is read or copied.

    `source` is a location such as `"a.h5:/group/name"`, or any array that numpy, DLPack or h5py
    can describe. With `name`, `source` is a path and is not parsed. With `raw`, a netCDF
    variable's `scale_factor`, `add_offset` and `_FillValue` are left unapplied, and a quantized
    tensor is its stored bytes; without, it is a `QuantizedTensor`.

    >>> es.open(np.eye(3)).shape
    (3, 3)
    """
    location = as_location(source) if name is None else (source, name)
    node = to_node(source) if location is None else Node.open(location, raw)
    if node.quantization() is None:
        return _tensor.Tensor(node)
    # Not at the top: that module's class derives from one whose module needs this one.
    from einstream._quantized import QuantizedTensor

    return QuantizedTensor(node)


def from_function(
    fn: Callable[[tuple[slice, ...]], ArrayLike],
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int] | None = None,
) -> _tensor.Tensor:
    """An array that is never stored: `fn(box)` computes the part at a tuple of slices.

    `fn` is called from other threads, and may be called more than once for an element. With
    `chunks`, no box crosses the edge of a chunk, and the planner keeps chunks whole where it can.

    >>> def hilbert(box):
    ...     rows, columns = np.ogrid[box]
    ...     return 1 / (1 + rows + columns)
    >>> float(es.from_function(hilbert, (10**6, 10**6), "float64")[:2, :2].max())
    1.0
    """
    check_types(shape=shape, chunks=chunks)
    return _tensor.Tensor(_function_node(fn, shape, dtype, chunks))


def _function_node(
    fn: Callable[[tuple[slice, ...]], ArrayLike],
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int] | None,
) -> Node:
    name = name_of(dtype)
    if any(operator.index(extent) < 0 for extent in (*shape, *(chunks or ()))):
        raise RequestError(f"the shape {shape} and the chunks {chunks} cannot be negative")

    def compute(start: list[int], extents: list[int]) -> NDArray[Any]:
        box = tuple(slice(first, first + extent) for first, extent in zip(start, extents))
        values = np.asarray(fn(box))
        if values.shape != tuple(extents):
            raise RequestError(f"the function returned shape {values.shape} for the box {box}")
        return values.astype(dtype_named(name), casting="same_kind", copy=False)

    return Node.from_function(compute, shape, name, chunks)


class Place(os.PathLike[str]):
    """A path with an array's name in it, which is never parsed."""

    def __init__(self, path: os.PathLike[str], name: str | None) -> None:
        self.path, self.name = path, name

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def reopen(path: os.PathLike[str], name: str | None, raw: bool) -> _tensor.Tensor:
    """A stored tensor, in another process."""
    return open(Place(path, name), raw=raw)


def as_location(place: object) -> Location | None:
    """`place` for the engine, if it names a file. Only text is parsed."""
    if isinstance(place, str):
        return place
    if isinstance(place, Place):
        return place.path, place.name
    return (place, None) if isinstance(place, os.PathLike) else None


def to_node(operand: Any) -> Node:
    """The engine's view of any operand."""
    found = to_node_or_array(operand)
    return found if isinstance(found, Node) else array_node(found)


def to_node_or_array(operand: Any) -> Node | NDArray[Any]:
    """The operand as a numpy array if it is in memory, or else as a node."""
    if isinstance(operand, np.ndarray):
        return operand
    if isinstance(operand, _tensor.Tensor):
        return operand._node
    if (location := as_location(operand)) is not None:
        return Node.open(location, False)
    if "torch" in sys.modules and is_instance(operand, "torch", "Tensor"):
        return _from_torch(operand)
    if hasattr(operand, "__dlpack__"):
        try:
            return np.from_dlpack(operand)
        except (BufferError, RuntimeError, TypeError):
            # Such as a JAX array of bfloat16, which `__array__` gives as it lies.
            if not hasattr(operand, "__array__"):
                raise
    if is_instance(operand, "h5py", "Dataset"):
        return _open_directly(operand) or _sliced(operand)
    if is_instance(operand, "zarr", "Array"):
        return _sliced(operand)
    if is_instance(operand, "dask.array", "Array"):

        def compute(box: tuple[slice, ...]) -> Any:
            return operand[box].compute(scheduler="synchronous")

        if math.isnan(operand.size):
            raise RequestError("the Dask array's shape is unknown; call compute_chunk_sizes()")
        chunks = [max(1, extent) for extent in operand.chunksize]
        return _function_node(compute, operand.shape, operand.dtype, chunks)
    if operand is None:
        raise KindError("an operand is None")
    if isinstance(operand, Mapping) or is_instance(operand, "zarr", "Group"):
        raise KindError(f"an operand is a {type(operand).__name__}; give one of its arrays")
    try:
        return np.asarray(operand)
    except ValueError as error:
        raise RequestError(f"an operand is no array; give each as an argument ({error})") from None


def array_node(array: NDArray[Any]) -> Node:
    """The array where it lies. One in the other byte order is converted box by box."""
    return Node.from_array(array, name_of(array.dtype)) if array.dtype.isnative else _sliced(array)


def is_instance(operand: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is an instance."""
    return isinstance(operand, getattr(sys.modules.get(module), name, ()))


def _from_torch(tensor: Any) -> Node | NDArray[Any]:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise RequestError(f"the tensor is on {tensor.device}; move it with .cpu()")
    tensor = tensor.detach().resolve_neg()
    if tensor.is_conj():
        return to_node(tensor.conj()).unary("conjugate")
    if tensor.dtype == torch.bfloat16:
        return Node.from_array(np.from_dlpack(tensor.view(torch.int16)), "bfloat16")
    return np.from_dlpack(tensor)


def _open_directly(dataset: Any) -> Node | None:
    """An h5py dataset through our own reader, which is faster, if it must see the same values."""
    file = dataset.file
    if file.mode != "r" or file.driver != "sec2" or file.swmr_mode or dataset.name is None:
        return None
    try:
        if not os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename)):
            return None
        node = Node.open((file.filename, dataset.name), True)
    except (Error, OSError):
        return None
    return node if (tuple(node.shape), node.dtype) == (dataset.shape, dataset.dtype.name) else None


def _sliced(array: Any) -> Node:
    """An array that is read by slicing it."""
    chunks = getattr(array, "chunks", None)
    if chunks is not None:
        chunks = list(chunks)
        for axis in reversed(range(len(chunks))):
            room = _BOX_BYTES // (math.prod(chunks) * as_dtype(array.dtype).itemsize)
            chunks[axis] = max(1, min(chunks[axis] * max(room, 1), array.shape[axis]))
    return _function_node(array.__getitem__, array.shape, array.dtype, chunks)
