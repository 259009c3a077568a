"""Element-wise operations whose results have the types that numpy gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from einstream import _sources, _streamed, _tensor
from einstream._arrays import as_dtype, dtype_named, engine_name
from einstream._errors import KindError, NotLazyError, RequestError
from einstream._native import Node, operations

# Python's own numbers, which take on the precision of the other operand.
NUMBERS = (bool, int, float, complex)

_ROWS = frozenset(operations())
_COMPARISONS = frozenset(["equal", "not_equal", "less", "less_equal"])
# The engine has these under another name, with the operands the other way round.
_MIRRORED = {"greater": np.less, "greater_equal": np.less_equal}


def lazy_name(dtype: DTypeLike) -> str:
    """The engine's name for `dtype`."""
    name = engine_name(as_dtype(dtype))
    if name is None:
        raise NotLazyError(f"einstream cannot compute with {dtype}; convert it to float64")
    return name


def type_of(node: Node) -> np.dtype[Any]:
    """The node's type, as numpy has it."""
    return dtype_named(node.dtype)


def is_exact(dtype: np.dtype[Any]) -> bool:
    """Whether it is a type of integers or of booleans."""
    return dtype.kind in "biu"


def cast(node: Node, dtype: DTypeLike) -> Node:
    """The node in this type, which is the node itself if it has it."""
    name = lazy_name(dtype)
    return node if node.dtype == name else node.astype(name)


def constant(value: Any, dtype: DTypeLike | None = None) -> Node:
    """A number that the planner knows, so that it can tell what absent chunks become."""
    with np.errstate(over="ignore"):
        element = np.asarray(value, dtype)
    native = element.astype(element.dtype.newbyteorder("="))
    return Node.constant(native.tobytes(), lazy_name(native.dtype))


def operand(value: Any) -> Node:
    """An argument of one of numpy's functions. Text is no location there."""
    if isinstance(value, Node):
        return value
    if isinstance(value, _tensor.Tensor):
        return value._node
    is_plain = type(value) in (np.ndarray, np.memmap, list, tuple, range, *NUMBERS)
    if not is_plain and not isinstance(value, np.generic):
        raise NotLazyError(
            f"a {type(value).__name__} is no operand here; pass einstream.asarray(it)"
        )
    if isinstance(value, (list, tuple)) and any(isinstance(own, _tensor.Tensor) for own in value):
        parts = [operand(own) for own in value]
        return joined([part.reshape([1, *part.shape]) for part in parts], 0)
    array = np.asarray(value)
    lazy_name(array.dtype)
    if not array.ndim:
        return constant(array)
    # A loop may fill the same buffer again before this is computed.
    return _sources.array_node(array.copy("K") if _streamed.is_small(array) else array)


def joined(parts: list[Node], axis: int) -> Node:
    """The parts one after another along `axis`, in their common type."""
    common = np.result_type(*{type_of(part) for part in parts})
    return cast(Node.concatenate([cast(part, common) for part in parts], axis), common)


def _is_weak(value: Any) -> bool:
    return type(value) in (int, float, complex)


def _number(value: complex, dtype: np.dtype[Any], name: str) -> Node:
    """A Python number as an operand of the function `name`, whose loop takes `dtype`."""
    if name in _COMPARISONS and is_exact(dtype):
        # An integer can be compared with one that its own type cannot hold.
        return constant(value, np.uint64 if value.real >= 2**63 else np.int64)
    return constant(value, dtype)


def apply(ufunc: np.ufunc, *values: Any) -> Node:
    """`ufunc(*values)`."""
    name = ufunc.__name__
    if getattr(np, name, None) is not ufunc:
        raise NotLazyError(f"{name} is not one of numpy's own functions")
    if name in _MIRRORED:
        return apply(_MIRRORED[name], *reversed(values))
    if name not in _ROWS and name not in _COMPOSED:
        raise NotLazyError(f"numpy.{name} has no lazy form")
    given = [value if _is_weak(value) else operand(value) for value in values]
    types = [type_of(own) if isinstance(own, Node) else type(own) for own in given]
    try:
        *loop, result_type = ufunc.resolve_dtypes((*types, None))
    except TypeError as error:
        raise KindError(str(error)) from None
    nodes = [
        own if isinstance(own, Node) else _number(own, dtype, name)
        for own, dtype in zip(given, loop)
    ]
    # The engine widens to the widest operand by itself, and a product is faster without casts.
    if not is_exact(loop[0]) and all(type_of(node) != loop[0] for node in nodes):
        nodes = [cast(node, dtype) for node, dtype in zip(nodes, loop)]
    if name == "power" and is_exact(result_type) and _is_weak(values[1]) and values[1] < 0:
        raise RequestError("integers have no negative powers; convert them to floats first")
    if name == "invert" and result_type.kind == "b":
        name = "logical_not"
    try:
        if name not in _ROWS:
            return cast(_COMPOSED[name](*nodes), result_type)
        result = nodes[0].unary(name) if len(nodes) == 1 else nodes[0].binary(name, nodes[1])
    except RequestError as error:
        if loop[0].kind == "c":
            raise NotLazyError(str(error)) from None
        raise
    return cast(result, result_type)


def _ignoring_nan(ufunc: np.ufunc) -> Callable[[Node, Node], Node]:
    """`fmax` from `maximum`, or `fmin` from `minimum`."""

    def extreme(a: Node, b: Node) -> Node:
        return where(apply(np.isnan, a), b, where(apply(np.isnan, b), a, apply(ufunc, a, b)))

    return extreme


def _reciprocal(node: Node) -> Node:
    if is_exact(type_of(node)):
        raise NotLazyError("the reciprocal of integers has no lazy form; write 1 / x")
    return apply(np.divide, 1, node)


# The functions that are no row of the engine's table.
_COMPOSED: dict[str, Callable[..., Node]] = {
    "matmul": lambda a, b: a.binary("matmul", b),
    "positive": lambda x: x,
    "square": lambda x: x.binary("multiply", x),
    "invert": lambda x: x.binary("bitwise_xor", constant(-1, np.int64)),
    "reciprocal": _reciprocal,
    "fabs": lambda x: x.unary("absolute"),
    "fmax": _ignoring_nan(np.maximum),
    "fmin": _ignoring_nan(np.minimum),
    **dict.fromkeys(["deg2rad", "radians"], lambda x: apply(np.multiply, x, np.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: apply(np.multiply, x, 180 / np.pi)),
}


def where(condition: Any, chosen: Any, other: Any) -> Node:
    """`numpy.where`."""
    given = [value if _is_weak(value) else operand(value) for value in (chosen, other)]
    common = np.result_type(*(type_of(own) if isinstance(own, Node) else own for own in given))
    # Here alone, numpy lets an integer wrap around to fit.
    choices = [
        cast(own, common) if isinstance(own, Node) else constant(np.asarray(own).astype(common))
        for own in given
    ]
    return cast(operand(condition).select(*choices), common)


def clip(values: Any, least: Any, greatest: Any) -> Node:
    """`numpy.clip`."""
    node = operand(values)
    if type_of(node).kind in "iu":
        # A bound that no element can pass need not fit the type.
        limits = np.iinfo(type_of(node))
        least = None if type(least) is int and least <= limits.min else least
        greatest = None if type(greatest) is int and greatest >= limits.max else greatest
    if least is not None:
        node = apply(np.maximum, node, least)
    return node if greatest is None else apply(np.minimum, node, greatest)


def part(name: str, node: Node) -> Node:
    """The `"real"` or the `"imag"` part."""
    dtype = type_of(node)
    if dtype.kind == "c":
        return node.unary(name)
    return node if name == "real" else constant(0, dtype).broadcast_to(node.shape)


def _on_parts(function: Callable[[Node], Node], node: Node) -> Node:
    """`function` of the real and of the imaginary part. It must give finite numbers."""
    imaginary = apply(np.multiply, function(part("imag", node)), 1j)
    return apply(np.add, function(part("real", node)), imaginary)


def rounded(node: Node, decimals: int) -> Node:
    """`numpy.round`, by its own steps: scale, round to an integer, and scale back."""
    dtype = type_of(node)
    if dtype.kind in "iu" and decimals >= 0:
        return node
    if decimals == 0:
        return apply(np.rint, node)
    if dtype.kind == "c" or dtype.itemsize < 4 and not is_exact(dtype):
        raise NotLazyError(f"{dtype} cannot be rounded to decimals lazily; convert it to float32")
    factor = 10.0 ** abs(decimals)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    return cast(apply(back, apply(np.rint, apply(there, node, factor)), factor), dtype)


def nan_to_num(node: Node, nan: float, posinf: float | None, neginf: float | None) -> Node:
    """`numpy.nan_to_num`."""
    dtype = type_of(node)
    if is_exact(dtype):
        return node
    if (
        dtype.kind == "V"
        or not np.isfinite([nan, posinf or 0, neginf or 0]).all()
        and dtype.kind == "c"
    ):
        raise NotLazyError(f"nan_to_num has no lazy form for {dtype} and these values")
    if dtype.kind == "c":
        return _on_parts(lambda own: nan_to_num(own, nan, posinf, neginf), node)
    largest = np.finfo(dtype).max
    result = where(apply(np.isnan, node), constant(nan, dtype), node)
    for infinity, given, default in ((np.inf, posinf, largest), (-np.inf, neginf, -largest)):
        replacement = constant(default if given is None else given, dtype)
        result = where(apply(np.equal, node, infinity), replacement, result)
    return result


def isclose(a: Any, b: Any, rtol: float, atol: float, equal_nan: bool) -> Node:
    """`numpy.isclose`."""
    if not _is_weak(b):
        b = cast(operand(b), np.result_type(type_of(operand(b)), 1.0))
        limit: Any = apply(np.add, atol, apply(np.multiply, rtol, apply(np.absolute, b)))
    else:
        limit = atol + rtol * abs(b)
    is_near = apply(np.less_equal, apply(np.absolute, apply(np.subtract, a, b)), limit)
    is_near = apply(np.logical_and, is_near, apply(np.isfinite, operand(b)))
    result = apply(np.logical_or, is_near, apply(np.equal, a, b))
    if not equal_nan:
        return result
    are_nan = apply(np.logical_and, apply(np.isnan, operand(a)), apply(np.isnan, operand(b)))
    return apply(np.logical_or, result, are_nan)
