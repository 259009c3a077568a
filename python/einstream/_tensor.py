"""The lazy tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from einstream import _indexing, _job, _sources
from einstream._arrays import as_dtype, dtype_named, name_of
from einstream._errors import KindError, RequestError
from einstream._keywords import Keywords, check_types
from einstream._native import Node, ufuncs

if TYPE_CHECKING:
    from typing_extensions import Unpack

Axes: TypeAlias = int | Sequence[int] | None
Operator: TypeAlias = Callable[["Tensor", Any], "Tensor"]

# The ufuncs of numpy that stay lazy. All but the matrix product are rows of the engine's table.
_UNARY = frozenset(ufuncs(1))
_BINARY = frozenset([*ufuncs(2), "matmul"])


def _binary(name: str, left: Any, right: Any) -> Node:
    """A Python number takes on the precision of the other side, as in numpy."""
    if type(left) in (bool, int, float, complex):
        node = _sources.to_node(right)
        return node.number(left).binary(name, node)
    node = _sources.to_node(left)
    is_number = type(right) in (bool, int, float, complex)
    return node.binary(name, node.number(right) if is_number else _sources.to_node(right))


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """The plain, the reflected and the in-place form."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        value = _binary(name, self, other)
        if not np.can_cast(_kind_of(value), _kind_of(self._node), "same_kind"):
            raise KindError(f"a tensor of {self._node.dtype} cannot take {value.dtype} in place")
        self._assign(self._node.assigned(value))
        return self

    return (
        lambda self, other: Tensor(_binary(name, self, other)),
        lambda self, other: Tensor(_binary(name, other, self)),
        in_place,
    )


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """The engine has no comparisons, so both sides are computed."""
    return lambda self, other: compare(np.asarray(self), other)


def _kind_of(node: Node) -> type:
    return complex if "complex" in node.dtype else float if "float" in node.dtype else int


class _Boxes:
    """A tensor whose slices are arrays."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype, self.ndim = (
            tensor,
            tensor.shape,
            tensor.dtype,
            tensor.ndim,
        )

    def __getitem__(self, box: Any) -> NDArray[Any]:
        job = self.tensor[box]._job(None, "C", {"threads": 1, "progress": False})
        return np.asarray(job.keeping_versions().run()[0])


class Tensor:
    """An array in a file or in memory, or one that is still to be computed from such.

    `open`, `from_function` and `einsum(lazy=True)` make one. Operations on it follow numpy but
    compute nothing: `compute` plans them all together, fuses them, and runs them within a budget.
    `+=` and its kin change the `Tensor`, never the array or the file behind it.

    >>> a = es.open(np.array([[1.0, -2.0], [3.0, 4.0]]))
    >>> total = (abs(a @ a.T) * 0.5).sum(axis=0)
    >>> total
    Tensor(shape=(2,), dtype=float64, lazy)
    >>> total.compute(memory="16MiB")
    array([ 5., 15.])
    """

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise KindError("make a Tensor with einstream.open")
        self._node = node

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return tuple(self._node.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return dtype_named(self._node.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._node.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._node.shape)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the chunks in which it is read, if it is stored in chunks."""
        chunks = self._node.chunks
        return None if chunks is None else tuple(chunks)

    def compute(
        self, out: _job.Out = None, *, order: str = "C", **keywords: Unpack[Keywords]
    ) -> Any:
        """Computes the tensor. Takes `einsum`'s options, and returns what that does."""
        return self._job(out, order, keywords).run()[0]

    def plan(
        self, out: _job.Out = None, *, order: str = "C", **keywords: Unpack[Keywords]
    ) -> _job.Plan:
        """The `Plan` for `compute` with the same arguments."""
        return _job.Plan(self._job(out, order, keywords))

    def _job(self, out: _job.Out, order: str, keywords: Keywords) -> _job.Job:
        if isinstance(out, np.ndarray):
            self._check_kind(out)
        return _job.Job(self._node, out, order, keywords)

    def _check_kind(self, out: NDArray[Any]) -> None:
        kind = _kind_of(Node.from_array(np.empty(0, out.dtype), name_of(out.dtype)))
        if not np.can_cast(_kind_of(self._node), kind, "same_kind"):
            raise KindError(f"out holds {out.dtype}, not {self._node.dtype}; use astype")

    def to_dask(self, chunks: Any = None) -> Any:
        """The tensor as a Dask array, each of whose blocks is read or computed on demand.

        Only an array in a file can go to other processes; any other needs Dask's threads.
        """
        import dask.array

        meta = np.empty((0,) * self.ndim, self.dtype)
        if chunks is None:
            known = {"dtype": self.dtype, "previous_chunks": self.chunks}
            chunks = dask.array.core.normalize_chunks("auto", self.shape, **known)
        boxes = _Boxes(Tensor(self._node.refreshed()))
        return dask.array.from_array(boxes, chunks, name=False, fancy=False, meta=meta)

    def __reduce__(self) -> tuple[Any, ...]:
        if (place := self._node.place()) is None:
            raise KindError("only a Tensor in a file can be pickled; compute it with out= first")
        return _sources.reopen, place

    def _assign(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(_indexing.indexed(self._node, key))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in row-major order, in another shape. One extent may be -1."""
        return Tensor(
            self._node.reshape(_indexing.full_shape(_indexing.integers(shape), self.size))
        )

    def transpose(self, *axes: Axes) -> Tensor:
        """The tensor with its axes in this order, or reversed."""
        if not axes or axes[0] is None:
            return self.T
        return Tensor(self._node.transpose(_indexing.axes_in(_indexing.integers(axes), self.ndim)))

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return Tensor(self._node.transpose(range(self.ndim)[::-1]))

    def unpack_tril(self, axis: int = -1, sign: int = 1) -> Tensor:
        """Shows `axis`, which holds a lower triangle row by row, as two symmetric axes.

        With `sign=-1` they are antisymmetric, and the triangle has no diagonal.

        >>> es.open(np.array([1.0, 2.0, 3.0])).unpack_tril(0).compute()
        array([[1., 2.],
               [2., 3.]])
        >>> es.open(np.array([5.0])).unpack_tril(0, sign=-1).compute()
        array([[ 0., -5.],
               [ 5.,  0.]])
        """
        check_types(sign=sign)
        return Tensor(self._node.unpack_tril(_indexing.axis_in(axis, self.ndim), sign))

    def pack_tril(self, axis: int = -2, sign: int = 1) -> Tensor:
        """Joins `axis` and the next into one, which holds their lower triangle row by row.

        With `sign=-1` the diagonal is left out. Tiles above the diagonal are not computed, and
        nothing checks that they mirror those below.

        >>> es.open(np.array([[1.0, 2.0], [2.0, 3.0]])).pack_tril(0).compute()
        array([1., 2., 3.])
        """
        check_types(sign=sign)
        return Tensor(self._node.pack_tril(_indexing.axis_in(axis, self.ndim), sign))

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The elements converted to `dtype`."""
        return Tensor(self._node.astype(name_of(dtype)))

    def conj(self) -> Tensor:
        """The complex conjugates."""
        return Tensor(self._node.unary("conjugate"))

    def exp(self) -> Tensor:
        """The exponentials."""
        return Tensor(self._node.unary("exp"))

    def sqrt(self) -> Tensor:
        """The square roots."""
        return Tensor(self._node.unary("sqrt"))

    def abs(self) -> Tensor:
        """The absolute values."""
        return Tensor(self._node.unary("absolute"))

    __abs__ = abs

    def __neg__(self) -> Tensor:
        return Tensor(self._node.unary("negative"))

    def __pos__(self) -> Tensor:
        return Tensor(self._node)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __contains__ = _comparison(operator.contains)

    def _reduce(self, name: str, axis: Axes, keepdims: bool) -> Tensor:
        axes = _indexing.axes_in(axis, self.ndim)
        node = self._node.reduce(name, axes)
        kept = [1 if at in axes else extent for at, extent in enumerate(self.shape)]
        return Tensor(node.reshape(kept) if keepdims else node)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The sums along one axis, several or all."""
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The means along one axis, several or all."""
        return self._reduce("mean", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The least elements along one axis, several or all. NaN wins."""
        return self._reduce("min", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The greatest elements along one axis, several or all. NaN wins."""
        return self._reduce("max", axis, keepdims)

    def norm(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The Euclidean (Frobenius) norms along one axis, several or all."""
        return self._reduce("norm", axis, keepdims)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise RequestError("a Tensor cannot become an array without a copy")
        return np.asarray(self.compute(), None if dtype is None else as_dtype(dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """numpy's functions stay lazy if the engine has them, and otherwise get arrays."""
        name, (out, *_) = ufunc.__name__, keywords.get("out", (None,))
        if isinstance(out, Tensor):
            return NotImplemented
        if method != "__call__" or name not in _UNARY | _BINARY or keywords.keys() - {"out"}:
            arrays = [np.asarray(item) if isinstance(item, Tensor) else item for item in inputs]
            return getattr(ufunc, method)(*arrays, **keywords)
        result = Tensor(self._node.unary(name) if name in _UNARY else _binary(name, *inputs))
        return result if out is None else result.compute(out)

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        """`np.sum(tensor)` and its kin would pass the methods keywords that they lack."""
        name = {"amin": "min", "amax": "max"}.get(function.__name__, function.__name__)
        if name in ("sum", "mean", "min", "max") and args and args[0] is self:
            if len(args) <= 2 and keywords.keys() <= {"axis", "keepdims"}:
                return getattr(self, name)(*args[1:], **keywords)
            args = (np.asarray(self), *args[1:])
        implementation = getattr(function, "_implementation", None)
        return NotImplemented if implementation is None else implementation(*args, **keywords)

    def _only_element(self) -> Any:
        if self.size != 1:
            raise KindError(f"a tensor of shape {self.shape} is not one number")
        return self.reshape(()).compute()

    def __float__(self) -> float:
        return float(self._only_element())

    def __complex__(self) -> complex:
        return complex(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __bool__(self) -> bool:
        return bool(self._only_element())

    def __len__(self) -> int:
        if not self.shape:
            raise KindError("a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return repr(self._node)
