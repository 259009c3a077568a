"""The tensor that stands in for a numpy array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from einstream import (
    _chunking,
    _dispatch,
    _elementwise,
    _functions,
    _groups,
    _indexing,
    _job,
    _keys,
    _sources,
)
from einstream._arrays import as_dtype, engine_name, name_of
from einstream._errors import KindError
from einstream._keywords import Keywords
from einstream._native import Node
from einstream._tensor import Axes, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """The method of `ndarray` that does what this function of numpy does."""

    def method(self: Array, *args: Any, **keywords: Any) -> Any:
        return function(self, *args, **keywords)

    method.__name__ = function.__name__
    method.__doc__ = f"`numpy.{function.__name__}` of this array."
    return method


def _in_place(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def operate(self: Array, other: Any) -> Array:
        value = self._operate(ufunc, self, other)
        if value is NotImplemented:
            return NotImplemented  # type: ignore[no-any-return]
        if not np.can_cast(value.dtype, self.dtype, "same_kind"):
            raise KindError(f"an array of {self.dtype} cannot take {value.dtype} in place")
        self._assign(self._node.assigned(_elementwise.operand(value)))
        return self

    return operate


class Array(Tensor):
    """A `Tensor` with the attributes, methods and result types of a numpy array.

    `asarray` makes one. Comparisons and numpy's own functions stay lazy on it, and what is derived
    from one is one. Assigning to it changes this object alone: no file, and no view of it.

    >>> x = es.asarray(np.array([[1.0, np.nan], [3.0, 4.0]]))
    >>> means = np.nanmean(np.where(x > 1, x, 2 * x), axis=1)
    >>> means
    Array(shape=(2,), dtype=float64, lazy)
    >>> means.compute(memory="16MiB")
    array([2. , 3.5])
    """

    __slots__ = ("_chunk_shape", "_group", "_members")

    _stays_lazy = True
    # Above those of numpy's own classes, and below xarray's.
    __array_priority__ = 20

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        # The chunks that xarray has been asked for.
        self._chunk_shape: tuple[int, ...] | None = None
        # What it is known to be, for the sums of groups.
        self._group: _groups.Group | None = None
        self._members: _groups.Members | None = None

    def _derived(self, node: Node, *others: Any) -> Array:
        result = Array(node)
        if node.shape == self._node.shape:
            result._chunk_shape = self._chunk_shape
        if node is self._node:
            result._group, result._members = self._group, self._members
        return result

    def _ufunc_result(self, ufunc: np.ufunc, node: Node, inputs: Sequence[Any]) -> Array:
        """The result of `ufunc(*inputs)`, which is `node`."""
        result = self._derived(
            _groups.product(inputs[0], inputs[1], node) if ufunc is np.matmul else node
        )
        if ufunc is np.equal:
            result._members = _groups.members(*inputs)
        return result

    def _reshaped(self, node: Node) -> Array:
        """A result that has this array's elements in their order, and perhaps more axes."""
        result = self._derived(node)
        if self._group is not None and self._group.reduction and result.size == self.size:
            result._group = self._group
        return result

    def _result_of(
        self, name: str, node: Node, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Array:
        """The result of numpy's function `name`, which knows if it is that of a group."""
        if not args or id(args[0]) != id(self):
            return self._derived(node)
        if name in ("reshape", "expand_dims", "broadcast_to"):
            return self._reshaped(node)
        if name not in _groups.REDUCTIONS:
            return self._derived(node)
        axes = _indexing.axes_in(args[1] if len(args) > 1 else keywords.get("axis"), self.ndim)
        if name == "sum" and self._members and axes == [self._members.axis]:
            return self._derived(
                _elementwise.cast(self._members.sizes(), node.dtype).reshape(node.shape)
            )
        result = self._derived(node)
        if node.dtype == self._node.dtype:
            result._group = _groups.reduced(self._group, name, axes)
        return result

    def _assign(self, node: Node) -> None:
        self._node, self._group, self._members = node, None, None

    def _operate(self, ufunc: np.ufunc, left: Any, right: Any) -> Any:
        if _dispatch.defers_to(left) or _dispatch.defers_to(right):
            return NotImplemented
        return ufunc(_as_operand(left), _as_operand(right))

    def _unary(self, ufunc: np.ufunc) -> Array:
        is_unchanged = ufunc is np.conjugate and self.dtype.kind != "c"
        return self._derived(self._node if is_unchanged else _elementwise.apply(ufunc, self))

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:  # type: ignore[override]
        """For each axis the extents of its chunks, as Dask has them. They follow the inputs'."""
        return _chunking.extents(self.shape, self._chunk_shape or _chunking.suggested(self._node))

    @property
    def itemsize(self) -> int:
        """The bytes of an element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that the computed array takes."""
        return self.size * self.itemsize

    @property
    def mT(self) -> Tensor:
        """The array with its last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def compute(
        self, out: _job.Out = None, *, order: str = "C", **keywords: Unpack[Keywords]
    ) -> Any:
        """Computes the array, as `Tensor.compute` does. A result in a file is an `Array` too."""
        result = super().compute(out, order=order, **keywords)
        return Array(result._node) if isinstance(result, Tensor) else result

    def __getitem__(self, key: Any) -> Array:
        items, are_adjacent = _keys.parsed(key, self._node.shape)
        node = _keys.selected(self._node, items, are_adjacent)
        ranges = [item for item in items if isinstance(item, range) and item.step == 1]
        is_basic = len(ranges) + sum(item is None for item in items) == len(items)
        if is_basic and tuple(map(len, ranges)) == self.shape:
            return self._reshaped(self._node if node.shape == self._node.shape else node)
        result = self._derived(node)
        result._group = _groups.selection(self._node, items)
        if all(isinstance(item, range) for item in items):
            result._chunk_shape = self._chunk_shape
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        self._assign(_keys.assigned(self._node, key, value))

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> Array:
        """The same elements in another shape. One extent may be -1."""
        if order == "F":
            return asarray(self.T.reshape(_indexing.integers(shape)[::-1]).T)
        if order != "C":
            raise KindError(f"order must be 'C' or 'F', not {order!r}")
        return self._reshaped(super().reshape(*shape)._node)

    def transpose(self, *axes: Axes) -> Tensor:
        """The array with its axes in this order, or reversed."""
        is_given = bool(axes) and axes[0] is not None
        if is_given and _indexing.integers(axes) == list(range(self.ndim)):
            return self.copy()
        result = self._derived(super().transpose(*axes)._node) if is_given else self.T
        result._members = self._members and self._members.transposed()
        return result

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        result = self._derived(self._node.transpose(range(self.ndim)[::-1]))
        result._members = self._members and self._members.transposed()
        return result

    def ravel(self, order: str = "C") -> Array:
        """The elements along one axis."""
        return self.reshape(self.size, order=order)

    flatten = ravel

    def astype(
        self,
        dtype: DTypeLike,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        """The elements converted to `dtype`. For a type that the engine lacks, a numpy array."""
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise KindError(f"casting={casting!r} does not allow {self.dtype} to become {dtype}")
        if engine_name(as_dtype(dtype)) is None:
            return _dispatch.on_whole_arrays("astype", np.ndarray.astype, [self, dtype], {})
        result = self._derived(_elementwise.cast(self._node, dtype))
        result._members = self._members
        return result

    def copy(self, order: str = "C") -> Array:
        """An array that later assignments to this one leave alone. Nothing is computed."""
        return self._derived(self._node)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, _: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (Tensor(self._node),)

    def view(self, dtype: DTypeLike | None = None) -> Any:
        """The same array; or its bytes as another type, for which it is computed."""
        if dtype is None or as_dtype(dtype) == self.dtype:
            return self.copy()
        return _dispatch.on_whole_arrays("view", np.ndarray.view, [self, dtype], {})

    def fill(self, value: Any) -> None:
        """Makes every element `value`."""
        self._assign(_elementwise.operand(np.full_like(self, value)))

    def tolist(self) -> Any:
        """The elements, as nested lists."""
        return _dispatch.on_whole_arrays("tolist", np.ndarray.tolist, [self], {})

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        """`numpy.compress` of this array."""
        return np.compress(condition, self, axis)

    conjugate = Tensor.conj
    sum, mean, prod = _method(np.sum), _method(np.mean), _method(np.prod)
    min, max = _method(np.min), _method(np.max)
    any, all = _method(np.any), _method(np.all)
    var, std = _method(np.var), _method(np.std)
    argmin, argmax = _method(np.argmin), _method(np.argmax)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    clip, round = _method(np.clip), _method(np.round)
    dot, trace, diagonal = _method(np.dot), _method(np.trace), _method(np.diagonal)
    take, repeat = _method(np.take), _method(np.repeat)
    nonzero, argsort = _method(np.nonzero), _method(np.argsort)

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__, __ipow__ = _in_place(np.bitwise_xor), _in_place(np.power)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, decimals: int | None = None) -> Any:
        return round(self._only_element(), decimals)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise KindError("only an integer without axes can be used as one")
        return operator.index(self._only_element())

    def __format__(self, form: str) -> str:
        return format(self._only_element(), form) if form else str(self)

    def __repr__(self) -> str:
        return "Array" + repr(self._node).removeprefix("Tensor")


def _as_operand(value: Any) -> Any:
    """Numbers as they are, and a tensor for anything else that `einsum` takes."""
    is_kept = isinstance(value, (Tensor, np.generic, *_elementwise.NUMBERS))
    return value if is_kept or type(value) is np.ndarray else Tensor(_sources.to_node(value))


def asarray(source: Any, dtype: DTypeLike | None = None) -> Array:
    """Anything that `open` takes, as an `Array`. No data is read or copied.

    >>> float(np.log(es.asarray([1.0, np.e])).sum())
    1.0
    """
    array = source if isinstance(source, Array) else Array(_sources.to_node(source))
    return (
        array if dtype is None else array._derived(_elementwise.cast(array._node, name_of(dtype)))
    )


def _result(node: Node, operands: Sequence[Any]) -> Tensor:
    return Array(node) if any(isinstance(own, Array) for own in operands) else Tensor(node)


def _parts(tensors: Sequence[Any]) -> list[Any]:
    if _sources.as_location(tensors) is not None:
        raise KindError("give a list of tensors; for a pattern, use open(pattern, concat=axis)")
    return [_as_operand(tensor) for tensor in tensors]


def concatenate(tensors: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Operands of any kind one after another along `axis`, without a copy.

    >>> es.concatenate([np.ones((2, 3)), np.zeros((4, 3))]).shape
    (6, 3)
    """
    parts = _parts(tensors)
    return _result(_functions.join("concatenate", parts, axis), parts)


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Operands of one shape along a new `axis`, without a copy.

    >>> es.stack([np.ones(3), np.zeros(3)], axis=1).shape
    (3, 2)
    """
    parts = _parts(tensors)
    return _result(_functions.join("stack", parts, axis), parts)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """Lazily, `a` where `condition` holds and `b` elsewhere. All three broadcast.

    >>> x = es.asarray([1.0, -2.0])
    >>> es.where(x > 0, x, 0).compute()
    array([1., 0.])
    """
    operands = [_as_operand(value) for value in (condition, a, b)]
    return _result(_elementwise.where(*operands), operands)
