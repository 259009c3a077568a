"""What numpy's functions do with a tensor.

With an `Array` among its arguments, a function that has a lazy form gives an `Array`. With plain
tensors it gives a numpy array, for which they are streamed; only arithmetic, four reductions and a
few views give a `Tensor`. A function without a lazy form gets whole arrays, after a warning if they
are large.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from einstream import _elementwise, _functions, _native, _reductions, _sources, _streamed, _tensor
from einstream._errors import BudgetError, Error, NotLazyError, RequestError, warn_of_memory
from einstream._native import Node

if TYPE_CHECKING:
    from einstream._array import Array

# What gives a `Tensor` for a plain one.
_TENSOR_UFUNCS = frozenset([*_native.ufuncs(1), *_native.ufuncs(2), "matmul"])
_TENSOR_REDUCTIONS = {"amin": "min", "amax": "max"} | {
    name: name for name in ("sum", "mean", "min", "max")
}
# numpy's own code for these uses nothing but a tensor's attributes, views and arithmetic.
_BY_METHODS = frozenset(
    [
        "shape",
        "ndim",
        "size",
        "result_type",
        "can_cast",
        "common_type",
        "iscomplexobj",
        "isrealobj",
        "flip",
        "moveaxis",
        "rollaxis",
        "transpose",
        "unstack",
        "linalg.matmul",
    ]
)
_BY_METHODS_OF_ARRAYS = frozenset(["split", "array_split"])
_UFUNC_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "minimum": "min",
    "maximum": "max",
    "logical_or": "any",
    "logical_and": "all",
}
# These change their first argument, which would be a copy that is then lost.
_IN_PLACE = ("copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal")
# These give an array where there is one element and no axis, and the others a number.
_KEEP_ARRAYS = re.compile(
    r"where|reshape|squeeze|broadcast_\w+|copy|tensordot|real|imag|roll|pad|astype|\w+_like"
)

# A tensor is large if it takes this much, or this share of the budget.
_LARGE_BYTES = 256 << 20
_LARGE_SHARE = 1 / 4

_NO_LAZY_FORM = (
    "it has no lazy form for these arguments. Give it a slice, or use functions that stay lazy on "
    "einstream.asarray(...). Calling compute() first loads the data without this notice"
)
_GIVES_ARRAY = (
    "it gives a numpy array for a Tensor. It stays lazy on einstream.asarray(tensor), and "
    "compute(out=...) then writes the result to a file"
)


def is_array(value: Any) -> TypeGuard[Array]:
    """Whether `value` is an `Array`."""
    return isinstance(value, _tensor.Tensor) and value._stays_lazy


def defers_to(value: Any) -> bool:
    """Whether `value` wraps arrays, and so takes over any operation with one."""
    kinds = ("DataArray", "Dataset", "Variable")
    return any(_sources.is_instance(value, "xarray", kind) for kind in kinds)


def _tensors_in(values: Any) -> Iterator[_tensor.Tensor]:
    if isinstance(values, _tensor.Tensor):
        yield values
    elif isinstance(values, (list, tuple)):
        for value in values:
            yield from _tensors_in(value)


def _are_small_and_plain(arguments: Sequence[Any]) -> bool:
    """numpy then has the last word on a call that the lazy form refuses: it is more lenient."""
    return all(_streamed.is_small(own) and not is_array(own) for own in _tensors_in(arguments))


def announce(name: str, tensors: Sequence[_tensor.Tensor], reason: str = _NO_LAZY_FORM) -> None:
    """Warns if the function `name` is about to hold much, and raises if that is over the budget."""
    size = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)
    budget = _native.budget(None)
    amount = f"{name} must hold {size / 2**20:.1f} MiB in memory"
    if size > budget:
        raise BudgetError(f"{amount}, but the budget is {budget / 2**20:.1f} MiB: {reason}")
    if size > min(_LARGE_BYTES, _LARGE_SHARE * budget):
        warn_of_memory(f"{amount}: {reason}")


def on_whole_arrays(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Calls `function` with a numpy array in the place of each tensor."""
    tensors = {id(tensor): tensor for tensor in _tensors_in([*args, *keywords.values()])}
    announce(name, list(tensors.values()))
    arrays = {key: np.asarray(tensor) for key, tensor in tensors.items()}

    def loaded(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(loaded, value))
        return arrays.get(id(value), value)

    return function(*map(loaded, args), **{key: loaded(own) for key, own in keywords.items()})


def _computed(name: str, node: Node, is_view: bool = False) -> Any:
    """The result of the function `name`, as numpy would give it."""
    result = _tensor.Tensor(node)
    announce(name, [result], _GIVES_ARRAY)
    values = result.compute()
    if "nanarg" in name and np.any(values < 0):
        raise RequestError(f"{name} met a slice that is all NaN")
    return np.asarray(values) if is_view else values


def _into(out: Any, node: Node) -> Any:
    """The result in `out`, which is an `Array` or a numpy array."""
    fits = isinstance(out, (np.ndarray, _tensor.Tensor)) and list(out.shape) == node.shape
    if not fits or not np.can_cast(_elementwise.type_of(node), out.dtype, "same_kind"):
        raise NotLazyError("out has another shape or kind than the result")
    if isinstance(out, np.ndarray):
        if type(out) not in (np.ndarray, np.memmap):
            raise NotLazyError(f"a {type(out).__name__} cannot be written to")
        return _tensor.Tensor(_elementwise.cast(node, out.dtype)).compute(out)
    out._assign(_elementwise.cast(node, out.dtype))
    return out


def _lazy_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: Any) -> Node:
    if method == "__call__" and not keywords:
        return _elementwise.apply(ufunc, *inputs)
    name = _UFUNC_REDUCTIONS.get(ufunc.__name__)
    takes = {"axis", "keepdims", *(["dtype"] if name in ("sum", "prod") else [])}
    if method == "reduce" and name and keywords.keys() <= takes:
        return _reductions.reduce(name, _elementwise.operand(inputs[0]), **{"axis": 0, **keywords})
    raise NotLazyError(f"numpy.{ufunc.__name__}.{method} has no lazy form with {list(keywords)}")


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: Any) -> Any:
    """`__array_ufunc__`."""
    name = f"numpy.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
    (out, *_) = keywords.get("out", (None,))
    others = {key: value for key, value in keywords.items() if key != "out"}
    array = next(filter(is_array, [*inputs, out]), None)
    if array is not None and any(map(defers_to, inputs)):
        return NotImplemented
    if isinstance(out, _tensor.Tensor) and not is_array(out):
        return NotImplemented
    if array is None and ufunc.__name__ in _TENSOR_UFUNCS and method == "__call__" and not others:
        tensor = next(_tensors_in(inputs))
        result = tensor._unary(ufunc) if ufunc.nin == 1 else tensor._operate(ufunc, *inputs)
        return result if out is None else result.compute(out)
    try:
        is_masked = is_array(out) and method == "__call__" and "where" in others
        mask = others.pop("where") if is_masked else None
        node = _lazy_ufunc(ufunc, method, inputs, others)
        if is_masked:
            node = _elementwise.where(mask, node, out)
        if out is not None:
            return _into(out, node)
    except NotLazyError:
        if is_array(out) or (method == "at" and is_array(inputs[0])):
            raise
        return on_whole_arrays(name, getattr(ufunc, method), inputs, keywords)
    except (Error, TypeError):
        if not _are_small_and_plain(inputs):
            raise
        return on_whole_arrays(name, getattr(ufunc, method), inputs, keywords)
    if array is None:
        return _computed(name, node)
    return (
        array._ufunc_result(ufunc, node, inputs) if method == "__call__" else array._derived(node)
    )


def compare(ufunc: np.ufunc, name: str, tensor: _tensor.Tensor, other: Any) -> Any:
    """The operator `name`, such as `"lt"`. Unlike its ufunc, it takes anything on the other side."""
    array = next(filter(is_array, [tensor, other]), None)
    if array is not None and defers_to(other):
        return NotImplemented
    try:
        node = _elementwise.apply(ufunc, tensor, other)
    except (NotLazyError, OverflowError):
        return on_whole_arrays("a comparison", getattr(operator, name), [tensor, other], {})
    if array is None:
        return _computed("a comparison", node)
    return array._ufunc_result(ufunc, node, [tensor, other])


def contains(tensor: _tensor.Tensor, value: Any) -> bool:
    """`value in tensor`."""
    try:
        is_equal = _elementwise.apply(np.equal, tensor, value)
    except (NotLazyError, OverflowError):
        return bool(on_whole_arrays("in", operator.contains, [tensor, value], {}))
    return bool(_tensor.Tensor(_reductions.reduce("any", is_equal)))


_signature = functools.cache(inspect.signature)


def _lazy_function(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    function = _functions.LAZY.get(name)
    if function is None:
        raise NotLazyError(f"numpy.{name} has no lazy form")
    try:
        _signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise NotLazyError(f"numpy.{name} has no lazy form for this call: {error}") from None
    return function(*args, **keywords)


def call_function(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """`__array_function__`."""
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    out = keywords.get("out")
    others = {key: value for key, value in keywords.items() if key != "out"}
    arguments = [*args, *keywords.values()]
    array = next(filter(is_array, _tensors_in(arguments)), None)
    if name in _BY_METHODS or (array is not None and name in _BY_METHODS_OF_ARRAYS):
        return function._implementation(*args, **keywords)
    if array is None and args and isinstance(args[0], _tensor.Tensor):
        is_simple = len(args) <= 2 and keywords.keys() <= {"axis", "keepdims"}
        if name in _TENSOR_REDUCTIONS and is_simple:
            return getattr(args[0], _TENSOR_REDUCTIONS[name])(*args[1:], **keywords)
        if name == "trim_zeros":
            return function._implementation(*args, **keywords)
        if name == "diff" and keywords.get("n", args[1] if len(args) > 1 else 1) == 0:
            return args[0]
    try:
        result = _lazy_function(name, args, others)
        if out is not None:
            return _into(out, result)
    except NotLazyError:
        if is_array(out) or (name in _IN_PLACE and args and is_array(args[0])):
            raise
        return on_whole_arrays(f"numpy.{name}", function, args, keywords)
    except (Error, TypeError):
        if not _are_small_and_plain(arguments):
            raise
        return on_whole_arrays(f"numpy.{name}", function, args, keywords)

    if name in ("allclose", "array_equal"):
        return bool(_tensor.Tensor(result))
    if array is not None and isinstance(result, Node):
        return array._result_of(name, result, args, others)
    is_view = bool(_KEEP_ARRAYS.fullmatch(name))
    computed = functools.partial(_computed, f"numpy.{name}", is_view=is_view)
    finish = computed if array is None else array._derived
    return tuple(map(finish, result)) if isinstance(result, tuple) else finish(result)
