"""numpy's types by the engine's names, and the arrays that results go into."""

import functools
import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from einstream._errors import KindError

# The types that numpy has only through ml_dtypes.
_EXTENSIONS = frozenset(["bfloat16", "float8_e4m3fn", "float8_e5m2"])
_NAMES = _EXTENSIONS.union(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"],
    [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
)
_SHORT_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"} | {
    "c64": "complex64",
    "c128": "complex128",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
}

# From this size on a result starts on a cache line, so that no vector store straddles two.
_MIN_ALIGNED_BYTES = 1 << 16
_LINE_BYTES = 64


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """The numpy type that the engine calls `name`."""
    if name not in _EXTENSIONS:
        return np.dtype(name)
    try:
        found: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        message = f"numpy has no {name}: install ml_dtypes, or ask for dtype float32"
        raise KindError(message) from None
    return found


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """`dtype` as numpy's. It may also be a short name such as `f32`; `i8` is numpy's int64."""
    if isinstance(dtype, str) and (name := _SHORT_NAMES.get(dtype, dtype)) in _NAMES:
        return dtype_named(name)
    return np.dtype(dtype)


@functools.cache
def engine_name(dtype: np.dtype[Any]) -> str | None:
    """The engine's name for `dtype`, in either byte order, if it has that type."""
    return dtype.name if dtype.name in _NAMES else None


def name_of(dtype: DTypeLike) -> str:
    """The engine's name for `dtype`."""
    name = engine_name(as_dtype(dtype))
    if name is None:
        raise KindError(f"einstream cannot compute with {as_dtype(dtype)}; convert it to float64")
    return name


def allocate(shape: tuple[int, ...], name: str, is_column_major: bool) -> NDArray[Any]:
    """An array for a result."""
    dtype = dtype_named(name)
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype, "F" if is_column_major else "C")
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    offset = -memory.__array_interface__["data"][0] % _LINE_BYTES
    return np.ndarray(shape, dtype, memory, offset, order="F" if is_column_major else "C")
