"""Anything that holds or computes an array, as an operand. Nothing here copies a large one."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from einstream import _h5py, _masks, _streamed, _tensor
from einstream._arrays import name_of
from einstream._errors import KindError, RequestError
from einstream._keywords import check_types
from einstream._native import Node, locate

if TYPE_CHECKING:
    from einstream._native import Location

_SPARSE_KINDS = [
    ("scipy.sparse", "sparray"),
    ("scipy.sparse", "spmatrix"),
    ("sparse", "SparseArray"),
]


def open(
    source: Any,
    name: str | None = None,
    *,
    raw: bool = False,
    symmetry: str | None = None,
    concat: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> _tensor.Tensor:
    """An array in a file or in memory, as a lazy `Tensor`. No data is read or copied.

    `source` is a location such as `"a.h5:/group/name"`, or any array that numpy, DLPack or h5py
    can describe. With `name`, `source` is a path and is not parsed. With `raw`, a netCDF or
    Zarr variable's `scale_factor`, `add_offset` and `_FillValue` are left unapplied, and a
    quantized tensor is its stored bytes; without, it is a `QuantizedTensor`.

    With `symmetry`, the array is packed and the tensor has four axes. `"s4"` is short for
    `.unpack_tril(1).unpack_tril(0)`, and `"s8"` for `.unpack_tril(0)` and then those two.

    With `concat`, `source` is a pattern such as `"sst_*.nc:/sst"`, or a list of locations. The
    arrays are joined along that axis, those of a pattern in natural order: 2 comes before 10.

    A location may be a URL, such as `"s3://bucket/a.zarr"`. `storage_options` then holds the
    endpoint and the credentials, by fsspec's names, and the tensor keeps them.

    >>> es.open(np.eye(3)).shape
    (3, 3)
    """
    check_types(symmetry=symmetry, concat=concat)
    if concat is None:
        location = _named(source, name, storage_options)
        node = to_node(source) if location is None else Node.open(location, raw)
    else:
        sources = source if isinstance(source, (list, tuple)) else [source]
        locations = [_named(item, name, storage_options) for item in sources]
        patterns = [location for location in locations if location is not None]
        if len(patterns) < len(sources):
            raise KindError("concat= joins files; join other arrays with einstream.concatenate")
        node = Node.open_many(patterns, concat, raw)
    if symmetry is not None:
        return _tensor.Tensor(node.unpacked(symmetry))
    if node.quantization() is None:
        return _tensor.Tensor(node)
    # Not at the top: that module's class derives from one whose module needs this one.
    from einstream._quantized import QuantizedTensor

    return QuantizedTensor(node)


def _named(source: Any, name: str | None, options: Mapping[str, Any] | None) -> Location | None:
    place = source if name is None else Place(os.path.expanduser(source), name)
    return as_location(reached(place, options))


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
    return _tensor.Tensor(_streamed.function_node(fn, shape, dtype, chunks))


class Place(os.PathLike[str]):
    """A path, which is never parsed, with an array's name in it and storage options in JSON."""

    def __init__(self, path: str | os.PathLike[str], name: str | None, options: str = "{}") -> None:
        self.path = path
        self.name = name
        self.options = options

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def reopen(
    path: str | os.PathLike[str], name: str | None, raw: bool, options: str = "{}"
) -> _tensor.Tensor:
    """A stored tensor, in another process."""
    return open(Place(path, name, options), raw=raw)


def as_location(place: object) -> Location | None:
    """`place` for the engine, if it names a file. Only text is parsed."""
    if isinstance(place, str):
        return os.path.expanduser(place)
    if isinstance(place, Place):
        return place.path, place.name, place.options
    return (os.path.expanduser(place), None) if isinstance(place, os.PathLike) else None


def is_url(place: object) -> bool:
    """Whether `place` is a location that begins with a scheme."""
    if not isinstance(place, (str, os.PathLike)):
        return False
    scheme, separator, _ = os.fsdecode(place).partition("://")
    return bool(separator) and len(scheme) > 1 and scheme.isalnum()


def reached(place: Any, options: Mapping[str, Any] | None, result: Node | None = None) -> Any:
    """A URL as a `Place` with these storage options. Anything else is returned as it is.

    With no options, it gets those of an array of `result` that lies in the same bucket.
    """
    if options is not None:
        check_types(storage_options=options)
    location = as_location(place) if is_url(place) else None
    if location is None:
        return place
    try:
        text = json.dumps(dict(options or {}), default=os.fspath)
    except (TypeError, ValueError):
        raise KindError("storage_options must hold text, numbers, and dicts of those") from None
    return Place(*locate(location, text, result))


def to_node(operand: Any) -> Node:
    """The engine's view of any operand."""
    found = to_node_or_array(operand)
    return found if isinstance(found, Node) else array_node(found)


def to_node_or_array(operand: Any) -> Node | NDArray[Any]:
    """The operand as a numpy array if it is in memory, or else as a node."""
    if isinstance(operand, np.ndarray):
        return _streamed.from_masked(operand) if _masks.is_masked_array(operand) else operand
    if isinstance(operand, _tensor.Tensor):
        return operand._node
    if (location := as_location(operand)) is not None:
        return Node.open(location, False)
    if "torch" in sys.modules and is_instance(operand, "torch", "Tensor"):
        return _from_torch(operand)
    if is_instance(operand, "xarray", "DataArray") or is_instance(operand, "xarray", "Variable"):
        return _from_xarray(getattr(operand, "variable", operand))
    if is_instance(operand, "netCDF4", "Variable"):
        return _streamed.from_netcdf(operand)
    if hasattr(operand, "__dlpack__"):
        try:
            return np.from_dlpack(operand)
        except (BufferError, RuntimeError, TypeError):
            # Such as a JAX array of bfloat16, which `__array__` gives as it lies.
            if not hasattr(operand, "__array__"):
                raise
    if is_instance(operand, "h5py", "Dataset"):
        return _h5py.open_directly(operand) or _streamed.sliced(operand, operand.chunks)
    if is_instance(operand, "zarr", "Array"):
        return _streamed.sliced(operand, operand.chunks)
    if is_instance(operand, "dask.array", "Array"):
        return _streamed.from_dask(operand)
    if any(is_instance(operand, *kind) for kind in _SPARSE_KINDS):
        raise KindError(
            f"an operand is a sparse {type(operand).__name__}, which einstream does not read; make "
            "it dense, or write it to Zarr, where chunks of zeros take no room and no time"
        )
    if operand is None:
        raise KindError("an operand is None")
    if isinstance(operand, Mapping) or is_instance(operand, "zarr", "Group"):
        raise KindError(f"an operand is a {type(operand).__name__}; give one of its arrays")
    if _streamed.is_sliceable(operand):
        chunks = _streamed.regular_chunks(getattr(operand, "chunks", None), len(operand.shape))
        return _streamed.sliced(operand, chunks)
    try:
        return _masks.filled(np.asanyarray(_masks.filled_within(operand)))
    except ValueError as error:
        raise RequestError(f"an operand is no array; give each as an argument ({error})") from None


def array_node(array: NDArray[Any]) -> Node:
    """The array where it lies. One in the other byte order is converted box by box."""
    if array.dtype.isnative:
        return Node.from_array(array, name_of(array.dtype))
    return _streamed.sliced(array)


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


def _from_xarray(variable: Any) -> Node | NDArray[Any]:
    is_in_file = variable.chunks is None and not variable._in_memory
    if is_in_file and not _streamed.is_small(variable):
        return _streamed.from_lazy_xarray(variable)
    return to_node_or_array(variable.data)
