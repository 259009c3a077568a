"""The keywords of everything that plans or computes, and the check of their types."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from einstream._errors import KindError


class Keywords(TypedDict, total=False):
    """`einsum` explains them."""

    memory: int | str | None
    threads: int | None
    backend: str | Sequence[str] | None
    rebalance: bool | None
    precision: str | None
    rtol: float | None
    atol: float | None
    scratch: str | os.PathLike[str] | Literal[False] | None
    storage_options: Mapping[str, Any] | None
    chunks: Sequence[int] | None
    shard_shape: Sequence[int] | None
    compress: str | bool | None
    drop_below: float | None
    dims: Sequence[str] | None
    attrs: Mapping[str, Any] | None
    overwrite: bool
    resume: bool
    alpha: complex
    beta: complex
    progress: bool | Callable[[float], object] | None
    report: str | os.PathLike[str] | None
    trace: str | os.PathLike[str] | None
    shard: tuple[int, int] | None


# What a value must be, in words and as a test.
_Kind = tuple[str, Callable[[Any], bool]]


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer))


def _is_real(value: Any) -> bool:
    return hasattr(value, "__float__") and np.ndim(value) == 0


def _is_list(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, (list, tuple, range)) and all(map(test, value))


def _is_attribute(item: tuple[Any, Any]) -> bool:
    name, value = item
    is_number = _is_real(value) or _is_list(value, _is_real)
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuf"
    return isinstance(name, str) and (isinstance(value, str) or is_number or is_vector)


_INTEGER: _Kind = ("an integer", _is_integer)
_INTEGERS: _Kind = ("a tuple of integers", lambda own: _is_list(own, _is_integer))
_REAL: _Kind = ("a number", _is_real)
_NUMBER: _Kind = ("a number", lambda own: isinstance(own, complex) or _is_real(own))
_TRUTH: _Kind = ("True or False", lambda own: isinstance(own, (bool, np.bool_)))
_PATH: _Kind = ("a path", lambda own: isinstance(own, (str, os.PathLike)))

_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(["threads", "shards", "groups", "concat", "k", "passes"], _INTEGER),
    **dict.fromkeys(["chunks", "shard_shape", "shard", "shape"], _INTEGERS),
    **dict.fromkeys(["rtol", "atol", "bits", "drop_below"], _REAL),
    **dict.fromkeys(["alpha", "beta"], _NUMBER),
    **dict.fromkeys(["rebalance", "overwrite", "resume"], _TRUTH),
    **dict.fromkeys(["report", "trace"], _PATH),
    "scratch": ("a path or False", lambda own: own is False or _PATH[1](own)),
    "dims": ("a tuple of names", lambda own: _is_list(own, lambda name: isinstance(name, str))),
    "attrs": (
        "a dict from names to text, numbers or lists of numbers",
        lambda own: isinstance(own, Mapping) and all(map(_is_attribute, own.items())),
    ),
    "storage_options": ("a dict", lambda value: isinstance(value, Mapping)),
    "sign": ("1 or -1", lambda own: _is_integer(own) and abs(own) < 2**63),
    "symmetry": ('"s4" or "s8"', lambda own: isinstance(own, str)),
    "memory": ('bytes, or text such as "1GiB"', lambda own: isinstance(own, str) or _is_real(own)),
    "backend": (
        "a name, or a list of names",
        lambda own: isinstance(own, str) or _is_list(own, lambda name: isinstance(name, str)),
    ),
    "precision": ('text such as "f32"', lambda own: isinstance(own, str)),
    "compress": ('True, "gzip" or "zstd"', lambda own: isinstance(own, (str, bool))),
    "progress": ("True, False or a function", lambda own: isinstance(own, bool) or callable(own)),
    "client": ("a dask.distributed.Client", lambda own: hasattr(own, "nthreads")),
}
_NEVER_NONE = ("alpha", "beta", "overwrite", "resume", "shape", "groups", "sign", "k", "passes")

# What `einsum` takes besides, for the advice on a misspelt keyword.
_OTHERS = ("out", "dtype", "order", "casting", "optimize", "lazy", "client", "shards")


def check_types(**values: Any) -> None:
    """An error that names the first argument whose type is wrong."""
    for name, value in values.items():
        wanted, test = _KINDS[name]
        if (value is not None or name in _NEVER_NONE) and not test(value):
            # Storage options may hold secrets.
            shown = f"a {type(value).__name__}" if name == "storage_options" else repr(value)
            raise KindError(f"{name} must be {wanted}, not {shown}")


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """An error for a keyword that is not one of `Keywords`, or has the wrong type."""
    known = Keywords.__annotations__
    for name in keywords.keys() - known.keys():
        near = difflib.get_close_matches(name, {*known, *_OTHERS} - {name}, 1, 0.7)
        advice = f"the nearest is {near[0]!r}" if near else f"the options are {', '.join(known)}"
        raise KindError(f"unexpected keyword {name!r}; {advice}")
    check_types(**keywords)
