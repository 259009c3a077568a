"""The lazy tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from einstream import _dispatch, _elementwise, _indexing, _job, _keys, _reductions, _sources, _views
from einstream._arrays import as_dtype, dtype_named, name_of
from einstream._errors import KindError, RequestError
from einstream._keywords import Keywords, check_types
from einstream._native import Node, load_blocks

if TYPE_CHECKING:
    from typing_extensions import Unpack

Axes: TypeAlias = int | Sequence[int] | None
Operator: TypeAlias = Callable[["Tensor", Any], "Tensor"]


def _operators(ufunc: np.ufunc) -> tuple[Operator, Operator, Operator]:
    """The plain, the reflected and the in-place form."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        value = self._operate(ufunc, self, other)
        if not np.can_cast(_kind_of(value._node), _kind_of(self._node), "same_kind"):
            raise KindError(f"a tensor of {self._node.dtype} cannot take {value.dtype} in place")
        self._assign(self._node.assigned(value._node))
        return self

    return (
        lambda self, other: self._operate(ufunc, self, other),
        lambda self, other: self._operate(ufunc, other, self),
        in_place,
    )


def _further_operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The plain and the reflected form of `//`, `%` and the logical operators."""

    def operate(self: Tensor, other: Any, *operands: Any) -> Any:
        if _dispatch.defers_to(other):
            return NotImplemented
        # With one of numpy's own on the other side, the result is what numpy's function gives.
        if isinstance(other, (np.ndarray, np.generic)):
            return ufunc(*operands)
        lazy = [item if type(item) in _elementwise.NUMBERS else _opened(item) for item in operands]
        return self._derived(_elementwise.apply(ufunc, *lazy), other)

    return (
        lambda self, other: operate(self, other, self, other),
        lambda self, other: operate(self, other, other, self),
    )


def _opened(operand: Any) -> Tensor:
    return Tensor(_sources.to_node(operand))


def _comparison(ufunc: np.ufunc, name: str) -> Callable[[Tensor, Any], Any]:
    def compare(self: Tensor, other: Any) -> Any:
        return _dispatch.compare(ufunc, name, self, other)

    return compare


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

    # Whether numpy's functions give lazy results for it.
    _stays_lazy = False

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

    def load(self, **keywords: Unpack[Keywords]) -> Tensor:
        """The tensor in memory. One of GGUF's stays quantized, and any other is computed."""
        blocks = load_blocks(self._node)
        return type(self)(blocks or _sources.to_node(np.asarray(self.compute(**keywords))))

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
            known = {"dtype": self.dtype, "previous_chunks": Tensor(self._node).chunks}
            chunks = dask.array.core.normalize_chunks("auto", self.shape, **known)
        boxes = _Boxes(Tensor(self._node.refreshed()))
        return dask.array.from_array(boxes, chunks, name=False, fancy=False, meta=meta)

    def __reduce__(self) -> tuple[Any, ...]:
        if (place := self._node.place()) is None:
            raise KindError("only a Tensor in a file can be pickled; compute it with out= first")
        return _sources.reopen, place

    def _assign(self, node: Node) -> None:
        self._node = node

    def _derived(self, node: Node, *others: Any) -> Tensor:
        """A result of this tensor and `others`. What is derived from an `Array` is one."""
        array = next((other for other in others if _dispatch.is_array(other)), None)
        return Tensor(node) if array is None else array._derived(node)

    def __getitem__(self, key: Any) -> Tensor:
        return self._derived(_keys.indexed(self._node, key))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in row-major order, in another shape. One extent may be -1."""
        return self._derived(
            self._node.reshape(_indexing.full_shape(_indexing.integers(shape), self.size))
        )

    def transpose(self, *axes: Axes) -> Tensor:
        """The tensor with its axes in this order, or reversed."""
        if not axes or axes[0] is None:
            return self.T
        return self._derived(
            self._node.transpose(_indexing.axes_in(_indexing.integers(axes), self.ndim))
        )

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self._derived(self._node.transpose(range(self.ndim)[::-1]))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The tensor with two axes exchanged."""
        return self._derived(_views.swapaxes(self._node, axis1, axis2))

    def squeeze(self, axis: Axes = None) -> Tensor:
        """The tensor without these axes of extent 1, or without all such."""
        return self._derived(_views.squeeze(self._node, axis))

    def ravel(self) -> Tensor:
        """The elements in row-major order, along one axis."""
        return self.reshape(self.size)

    def broadcast_to(self, shape: int | Sequence[int]) -> Tensor:
        """The tensor repeated, without a copy, to have this shape."""
        return self._derived(_views.broadcast_to(self._node, shape))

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
        return self._derived(self._node.unpack_tril(_indexing.axis_in(axis, self.ndim), sign))

    def pack_tril(self, axis: int = -2, sign: int = 1) -> Tensor:
        """Joins `axis` and the next into one, which holds their lower triangle row by row.

        With `sign=-1` the diagonal is left out. Tiles above the diagonal are not computed, and
        nothing checks that they mirror those below.

        >>> es.open(np.array([[1.0, 2.0], [2.0, 3.0]])).pack_tril(0).compute()
        array([1., 2., 3.])
        """
        check_types(sign=sign)
        return self._derived(self._node.pack_tril(_indexing.axis_in(axis, self.ndim), sign))

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The elements converted to `dtype`."""
        return self._derived(self._node.astype(name_of(dtype)))

    def conj(self) -> Tensor:
        """The complex conjugates."""
        return self._unary(np.conjugate)

    @property
    def real(self) -> Tensor:
        """The real parts."""
        return self._derived(_elementwise.part("real", self._node))

    @property
    def imag(self) -> Tensor:
        """The imaginary parts."""
        return self._derived(_elementwise.part("imag", self._node))

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """The elements, moved into the range from `min` to `max`."""
        return self._derived(_elementwise.clip(self, min, max), min, max)

    def round(self, decimals: int = 0) -> Tensor:
        """The elements rounded to so many decimals, halves to even."""
        return self._derived(_elementwise.rounded(self._node, decimals))

    def exp(self) -> Tensor:
        """The exponentials."""
        return self._unary(np.exp)

    def sqrt(self) -> Tensor:
        """The square roots."""
        return self._unary(np.sqrt)

    def abs(self) -> Tensor:
        """The absolute values."""
        return self._unary(np.absolute)

    __abs__ = abs

    def __neg__(self) -> Tensor:
        return self._unary(np.negative)

    def __pos__(self) -> Tensor:
        return self._derived(self._node)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __floordiv__, __rfloordiv__ = _further_operators(np.floor_divide)
    __mod__, __rmod__ = _further_operators(np.remainder)
    __and__, __rand__ = _further_operators(np.bitwise_and)
    __or__, __ror__ = _further_operators(np.bitwise_or)
    __xor__, __rxor__ = _further_operators(np.bitwise_xor)
    __eq__, __ne__ = _comparison(np.equal, "eq"), _comparison(np.not_equal, "ne")
    __lt__, __le__ = _comparison(np.less, "lt"), _comparison(np.less_equal, "le")
    __gt__, __ge__ = _comparison(np.greater, "gt"), _comparison(np.greater_equal, "ge")

    def __invert__(self) -> Tensor:
        return self._derived(_elementwise.apply(np.invert, self))

    def __contains__(self, value: Any) -> bool:
        return _dispatch.contains(self, value)

    def _operate(self, ufunc: np.ufunc, left: Any, right: Any) -> Tensor:
        """Arithmetic in the engine's types. A Python number takes the other side's precision."""
        nodes = [
            self._node.number(item)
            if type(item) in _elementwise.NUMBERS
            else _sources.to_node(item)
            for item in (left, right)
        ]
        return Tensor(nodes[0].binary(ufunc.__name__, nodes[1]))

    def _unary(self, ufunc: np.ufunc) -> Tensor:
        """The same for one operand."""
        return Tensor(self._node.unary(ufunc.__name__))

    def _reduce(self, name: str, axis: Axes, dtype: DTypeLike | None, keepdims: bool) -> Tensor:
        """The same for a reduction."""
        if dtype is not None:
            return self._derived(_reductions.reduce(name, self._node, axis, dtype, keepdims))
        axes = _indexing.axes_in(axis, self.ndim)
        node = self._node.reduce(name, axes)
        return self._derived(_reductions.keeping(node, self.shape, axes) if keepdims else node)

    def sum(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> Tensor:
        """The sums along one axis, several or all."""
        return self._reduce("sum", axis, dtype, keepdims)

    def mean(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> Tensor:
        """The means along one axis, several or all."""
        return self._reduce("mean", axis, dtype, keepdims)

    def prod(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> Tensor:
        """The products along one axis, several or all."""
        return self._derived(_reductions.reduce("prod", self._node, axis, dtype, keepdims))

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The least elements along one axis, several or all. NaN wins."""
        return self._reduce("min", axis, None, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The greatest elements along one axis, several or all. NaN wins."""
        return self._reduce("max", axis, None, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether any element is other than zero, along one axis, several or all."""
        return self._derived(_reductions.reduce("any", self._node, axis, None, keepdims))

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether all elements are other than zero, along one axis, several or all."""
        return self._derived(_reductions.reduce("all", self._node, axis, None, keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first least element along `axis`, or of all. NaN wins."""
        return self._derived(_reductions.reduce("argmin", self._node, axis, None, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first greatest element along `axis`, or of all. NaN wins."""
        return self._derived(_reductions.reduce("argmax", self._node, axis, None, keepdims))

    def var(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Tensor:
        """The variances along one axis, several or all, in one pass."""
        return self._derived(_reductions.reduce("var", self._node, axis, dtype, keepdims, ddof))

    def std(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Tensor:
        """The standard deviations along one axis, several or all, in one pass."""
        return self._derived(_reductions.reduce("std", self._node, axis, dtype, keepdims, ddof))

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """The running sums along `axis`, or over all elements in row-major order."""
        return self._derived(_reductions.running("cumsum", self._node, axis, dtype))

    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """The running products along `axis`, or over all elements in row-major order."""
        return self._derived(_reductions.running("cumprod", self._node, axis, dtype))

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
        """The `k` greatest or least elements along `axis`, in order, and their indices.

        Of equal elements the lower index comes first, and NaN counts as the greatest. Behind a
        product, no more than a tile of it is ever held. `compute` gets both in one pass.

        >>> es.compute(*es.open(np.array([3.0, 7.0, 1.0, 7.0])).topk(3))
        (array([7., 7., 3.]), array([1, 3, 0]))
        """
        check_types(k=k)
        if not 0 < k < 2**62:
            raise RequestError(f"k must be from 1 to the extent of the axis, not {k}")
        values, indices = self._node.topk(k, _indexing.axis_in(axis, self.ndim), bool(largest))
        return self._derived(values.astype(self._node.dtype)), self._derived(indices)

    def as_linear_operator(self, **keywords: Unpack[Keywords]) -> Any:
        """This matrix for `scipy.sparse.linalg`. Each product is a pass, with these options."""
        from einstream._linalg import linear_operator

        return linear_operator(self, keywords)

    def norm(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The Euclidean (Frobenius) norms along one axis, several or all."""
        return Tensor._reduce(self, "norm", axis, None, keepdims)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise RequestError("a Tensor cannot become an array without a copy")
        return np.asarray(self.compute(), None if dtype is None else as_dtype(dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return _dispatch.call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        return _dispatch.call_function(function, args, keywords)

    def _only_element(self) -> Any:
        if self.size != 1:
            raise KindError(f"a tensor of shape {self.shape} is not one number")
        return self.reshape(()).compute()

    def item(self, *index: Any) -> Any:
        """The only element, or that at an index, as a number of Python."""
        if len(index) == 1 and not isinstance(index[0], tuple):
            return self.ravel()[index[0]].item()
        picked = self[index[0] if len(index) == 1 else index] if index else self
        return picked._only_element().item()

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
