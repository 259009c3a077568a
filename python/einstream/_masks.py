"""Masked arrays, whose masked elements count as NaN."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einstream._errors import KindError


def is_masked_array(values: object) -> bool:
    """Without importing `numpy.ma`: if it is not loaded, there are none."""
    return isinstance(values, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def has_gaps(values: Any) -> bool:
    """Whether any element is masked."""
    return is_masked_array(values) and bool(np.ma.is_masked(values))


def with_nan(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest type that holds the values of `dtype`, and NaN."""
    return np.result_type(dtype, np.float32) if dtype.kind in "biu" else dtype


def filled(values: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """`values` as a plain array with NaN where it is masked, which `dtype` must have room for."""
    if not has_gaps(values):
        return np.asarray(values)
    if dtype is not None and dtype.kind in "biu":
        raise KindError(f"an operand of {dtype} has masked elements; convert it to floats first")
    array: NDArray[Any] = values.astype(with_nan(values.dtype)).filled(np.nan)
    return array


def filled_as(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The same, converted to `dtype`."""
    return filled(values, dtype).astype(dtype, copy=False)


def filled_within(items: Any) -> Any:
    """Nested lists, with the masked arrays among them filled. numpy would drop their masks."""
    if isinstance(items, (list, tuple)):
        return [item if type(item) in (float, int) else filled_within(item) for item in items]
    return filled(items) if is_masked_array(items) else items
