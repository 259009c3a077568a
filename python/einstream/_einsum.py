"""`einsum` with numpy's signature, and its kin."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from einstream import _indexing, _labels, _layers, _native, _orders, _sources
from einstream._array import Array
from einstream._arrays import as_dtype, dtype_named, engine_name, name_of
from einstream._errors import KindError, RequestError
from einstream._job import Job, Out, Plan, scaled
from einstream._keywords import Keywords, check_keywords, check_types
from einstream._native import Node
from einstream._tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")

# An einsum of more operands is a network, which in memory runs faster with no job.
_MAX_PLANNED_OPERANDS = 10


def einsum(
    *operands: Any,
    out: Out = None,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = None,
    lazy: bool = False,
    client: Any = None,
    shards: int | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Evaluates an Einstein summation, as `numpy.einsum` does, within a memory budget.

    An operand is a location such as `"a.h5:/A"`, a `Tensor`, or any array that numpy, DLPack or
    h5py can describe. `dtype`, `order` and `casting` are numpy's. The contraction order is always
    optimised, unless `optimize` gives a path, or an optimiser or a tree of opt_einsum or cotengra.
    `config` changes the defaults.

    Args:
        out: An array to fill and return; or a location to write, for which a `Tensor` is returned.
        lazy: Return a `Tensor` that is not computed yet. If an operand is an `Array`, and there
            is no `out` and no option, the result is an `Array` in any case.
        client: A `dask.distributed.Client`, whose workers then share the job through a file system
            or a bucket. `memory` is then each worker's, and by default half of its limit.
        shards: How many pieces the job is cut into for them; by default one for each thread.
        shard: `(index, count)`, to compute one piece alone. The call that finishes the last returns
            the result, and the others `None`.
        memory: Bounds all that the call allocates, in bytes or as text such as `"512MiB"`. The
            default is half of the machine's, the container's or the batch job's memory.
        threads: The most compute threads. The default is `OMP_NUM_THREADS`, or all processors.
        backend: One of `backends()`; or a list of them, which then share each large product.
        rebalance: Whether their shares follow their speeds. Rounding then differs between runs.
        rtol: The relative error to accept, in the Frobenius norm. The fastest arithmetic that meets
            it is used, and the result is checked; if it cannot be met, `AccuracyWarning` says so.
        atol: An absolute error to accept besides.
        precision: Forces the arithmetic of products: `"f64"`, `"f32"`, `"int16"`, `"f16"`,
            `"bf16"`, `"int8"`, `"fp8"` or `"int4"`.
        scratch: The folder for tensors that are spilled; or `False`, to compute again what does not
            fit, and to refuse the job if that cannot be done.
        storage_options: The endpoint and the credentials for locations that are URLs, by fsspec's
            names. Without them, `out` is reached like an operand in the same bucket.
        chunks: The shape of the chunks in which a file's array is stored.
        shard_shape: The shape of a Zarr array's shards: files that hold many chunks each.
        compress: `True`, `"gzip"` or `"zstd"`, to compress them.
        drop_below: Chunks whose Frobenius norm is under this are left out, and read as zeros.
        dims: The names of the result's axes, in Zarr or netCDF-4.
        attrs: Its attributes there: text, numbers or lists of numbers.
        overwrite: Whether an array in a file may be replaced.
        resume: Whether to take up an unfinished run of the same job on `out`.
        alpha: A factor for the result.
        beta: A factor for what `out` holds, which is added to the result.
        progress: Whether to show a bar, or a function that hears the share that is done. By
            default a long run shows one in a terminal or a notebook.
        report: A `.json` file for what the run cost, or an `.html` page that also explains it.
        trace: A `.json` file for a trace of the threads, which Perfetto opens.

    >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> es.einsum("ij,jk->ik", a, a)
    array([[ 7., 10.],
           [15., 22.]])
    >>> float(es.einsum(a, [0, 0]))
    5.0
    """
    if (
        out is dtype is client is shards is None
        and casting == "safe"
        and not lazy
        and order in ("K", "C")
    ):
        result = _quickly(operands, order == "K", optimize, keywords)
        if result is not None:
            return result if result.ndim else result[()]
    call = _Call(operands, out, dtype, order, casting, optimize, keywords.get("storage_options"))
    has_array = any(isinstance(operand, Array) for operand in operands)
    is_bare = out is None and not keywords and client is shards is None
    if lazy or (has_array and is_bare and not call.needs_numpy):
        check_keywords(keywords)
        if out is not None or keywords.keys() - {"alpha", "storage_options"} or client is not None:
            raise RequestError("a lazy einsum computes nothing; give its options to compute()")
        if has_array:
            return Array(scaled(call.node_in_numpys_type(), keywords.get("alpha", 1)))
        return Tensor(scaled(call.node(keywords), keywords.get("alpha", 1)))
    if call.needs_numpy and not keywords:
        return call.through_numpy()
    if client is shards is None and (result := call.directly(keywords)) is not None:
        return result if result.ndim else result[()]
    return call.job(keywords, client, shards).run()[0]


def _quickly(
    arguments: tuple[Any, ...], keeps_order: bool, optimize: Any, keywords: Keywords
) -> NDArray[Any] | None:
    """The result by one of the ways that need no `_Call`, if any takes these arguments."""
    if optimize is not None and type(optimize) is not bool:
        path = _orders.given_path(optimize) if type(optimize) is list and not keywords else None
        return _native.direct_einsum(arguments, keeps_order, path) if path else None
    result = None if keywords else _native.direct_einsum(arguments, keeps_order, None)
    if result is None and len(arguments) == 3:
        result = _layers.einsum(arguments, keywords)
    if result is None and not keywords:
        result = _native.quick_einsum(arguments, keeps_order)
    return result


def plan(
    *operands: Any,
    out: Out = None,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = None,
    client: Any = None,
    shards: int | None = None,
    shapes: bool = False,
    **keywords: Unpack[Keywords],
) -> Plan:
    """The `Plan` for `einsum` with the same arguments. Reads no data and changes no file.

    With `shapes=True`, a shape stands for each operand: a row-major array of `dtype`, or else of
    `float64`. Such a plan is run by calling it.

    >>> es.plan("ij,jk,k->i", np.ones((9, 9)), np.ones((9, 9)), np.ones(9)).flops
    324.0
    >>> plan = es.plan("ij,jk,k->i", (2, 9), (9, 9), (9,), shapes=True)
    >>> plan.path
    [(1, 2), (0, 1)]
    >>> plan(np.ones((2, 9)), np.ones((9, 9)), np.ones(9))
    array([81., 81.])
    """
    if shapes:
        places = _places(operands)
        operands = tuple(
            _placeholder(argument, dtype) if place in places else argument
            for place, argument in enumerate(operands)
        )
        dtype = None
    storage_options = keywords.get("storage_options")
    try:
        call = _Call(operands, out, dtype, order, casting, optimize, storage_options)
        job = call.job(keywords, client, shards)
    except RequestError as error:
        if shapes or not any(isinstance(operands[place], tuple) for place in _places(operands)):
            raise
        raise type(error)(f"{error}; if the tuples are shapes, add shapes=True") from None
    return Plan(job, _Repetition(call, job, keywords, client, shards, has_values=not shapes))


def _places(arguments: tuple[Any, ...]) -> range:
    """Where the operands are among einsum's arguments."""
    is_text = bool(arguments) and isinstance(arguments[0], (str, bytes))
    return range(1, len(arguments)) if is_text else range(0, len(arguments) - 1, 2)


def _placeholder(shape: Any, dtype: DTypeLike | None) -> NDArray[Any]:
    """An array that is never read, and so takes addresses but no memory."""
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        raise KindError(f"with shapes=True each operand is a shape, unlike {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise RequestError(f"the shape {extents} cannot be negative")
    kind = as_dtype("float64" if dtype is None else dtype)
    try:
        return np.empty(extents, kind)
    except MemoryError:
        return np.broadcast_to(np.zeros((), kind), extents)
    except ValueError as error:
        raise RequestError(f"no array can have the shape {extents}: {error}") from None


class _Repetition:
    """A planned call, to be made again on other operands of the same shapes."""

    def __init__(
        self,
        call: _Call,
        job: Job,
        keywords: Keywords,
        client: Any,
        shards: int | None,
        *,
        has_values: bool,
    ) -> None:
        self._call, self._job, self._options = call, job, (keywords, client, shards)
        self.has_values = has_values
        self.operand_count = len(call.shapes)

    def prepared(self, path: _orders.Path) -> _native.Prepared | None:
        """What runs it with no job, if it is small and has no options."""
        call = self._call
        keywords, client, _ = self._options
        kind = call.plain_type()
        if keywords or client is not None or kind is None:
            return None
        return _native.Prepared.of(call.as_text(), call.shapes, kind, path, call.order == "F")

    def job_on(self, operands: tuple[Any, ...]) -> Job:
        """The job on `operands`. It plans anew only if they are stored in another way."""
        if len(operands) != self.operand_count:
            raise RequestError(f"the plan takes {self.operand_count} operands, not {len(operands)}")
        call = self._call.on(operands)
        for number, (shape, planned) in enumerate(zip(call.shapes, self._call.shapes)):
            if shape != planned:
                raise RequestError(f"operand {number} is {shape}, but the plan is for {planned}")
        return call.job(*self._options).following(self._job)


def tensordot(a: Any, b: Any, axes: Any = 2, **keywords: Any) -> Any:
    """Sums the products of two arrays over some axes, as `numpy.tensordot` does.

    Takes `einsum`'s keywords.

    >>> float(es.tensordot(np.eye(3), np.eye(3)))
    3.0
    """
    if not keywords and (result := _native.direct_tensordot(a, b, axes)) is not None:
        return result if result.ndim else result[()]
    operands = [_described(operand, keywords.get("storage_options")) for operand in (a, b)]
    shapes = [operand.shape for operand in operands]
    if isinstance(axes, (int, np.integer)):
        axes = (range(-axes, 0), range(axes))
    if not isinstance(axes, Iterable) or len(axes := tuple(axes)) != 2:
        raise RequestError(f"axes must be a count, or the axes of each of the two, not {axes!r}")
    left, right = (_indexing.axes_in(own, len(shape)) for own, shape in zip(axes, shapes))
    is_repeated = len(set(left)) < len(left) or len(set(right)) < len(right)
    if is_repeated or [shapes[0][axis] for axis in left] != [shapes[1][axis] for axis in right]:
        raise RequestError(f"shapes {shapes[0]} and {shapes[1]} do not agree on the axes {axes}")
    first = list(range(len(shapes[0])))
    paired = dict(zip(right, left))
    second = [paired.get(axis, len(first) + axis) for axis in range(len(shapes[1]))]
    output = [label for label in first + second if label not in left]
    return einsum(operands[0], first, operands[1], second, output, **{"order": "C", **keywords})


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """A view with permuted axes, as `numpy.transpose`. That of a numpy array is one too.

    >>> es.transpose(np.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    operand: Any = a if type(a) is np.ndarray else _described(a)
    return operand.transpose() if axes is None else operand.transpose(axes)


def matmul(a: Any, b: Any, out: Out = None, **keywords: Any) -> Any:
    """The matrix product, as `numpy.matmul`. Takes `einsum`'s keywords.

    >>> es.matmul(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([0.5, 2.0]))
    array([4.5, 9.5])
    """
    a, b = (_described(operand, keywords.get("storage_options")) for operand in (a, b))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise RequestError(f"shapes {a.shape} and {b.shape} do not fit a matrix product")
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    expression = f"...{rows}k,...k{columns}->...{rows}{columns}"
    return einsum(expression, a, b, out=out, **{"order": "C", **keywords})


def _described(
    operand: Any, storage_options: Mapping[str, Any] | None = None
) -> Tensor | NDArray[Any]:
    """The operand as something that has a shape."""
    if isinstance(operand, Tensor):
        return operand
    found = _sources.to_node_or_array(_sources.reached(operand, storage_options))
    return Tensor(found) if isinstance(found, Node) else found


class _Call:
    """The arguments that `numpy.einsum` has too, checked as it checks them."""

    def __init__(
        self,
        arguments: tuple[Any, ...],
        out: Out,
        dtype: DTypeLike | None,
        order: str | None,
        casting: str,
        optimize: Any,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if len(arguments) < 2:
            raise RequestError("einsum needs subscripts and at least one operand")
        self._arguments = arguments
        self._out = out
        self._casting = casting
        self._optimize = optimize
        self._storage_options = storage_options
        self.expression: _native.Expression
        if isinstance(arguments[0], bytes):
            arguments = (arguments[0].decode(), *arguments[1:])
        names: list[Any] = []
        if isinstance(arguments[0], str):
            self.expression, operands = arguments[0], arguments[1:]
        else:
            has_output = len(arguments) % 2
            terms, names = _labels.numbered(
                [*arguments[1::2], *([arguments[-1]] if has_output else [])]
            )
            self.expression = (terms[:-1], terms[-1]) if has_output else (terms, None)
            operands = arguments[:-1:2]
        # An object that is given twice is one array, and can be read once.
        distinct = {id(operand): operand for operand in operands}
        if storage_options is not None:
            distinct = {
                key: _sources.reached(item, storage_options) for key, item in distinct.items()
            }
        found = {key: _sources.to_node_or_array(operand) for key, operand in distinct.items()}
        self._operands = [found[id(operand)] for operand in operands]
        self.shapes = [tuple(operand.shape) for operand in self._operands]
        if names:
            _labels.check(self.expression, self.shapes, names)
        self._path = _orders.path_for(optimize, self.expression, self.shapes)
        self._dtype = None if dtype is None else as_dtype(dtype)

        if casting not in _CASTINGS:
            raise RequestError(f"casting must be one of {_CASTINGS}, not {casting!r}")
        arrays = [operand for operand in self._operands if isinstance(operand, np.ndarray)]
        self.order = self._order(order, arrays)
        types = [array.dtype for array in [*arrays, out] if isinstance(array, np.ndarray)]
        types += [self._dtype] if self._dtype is not None else []
        self.needs_numpy = any(kind.char in "OgG" and not engine_name(kind) for kind in types)

    def _order(self, order: str | None, arrays: list[NDArray[Any]]) -> str:
        letter = "K" if order is None else str(order).upper()
        if letter not in ("C", "F", "A", "K"):
            raise RequestError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
        if letter in "CF":
            return letter
        is_in_memory = len(arrays) == len(self._operands) and not _sources.as_location(self._out)
        if not is_in_memory or not all(array.flags.f_contiguous for array in arrays):
            return "C"
        return "C" if letter == "K" and all(array.flags.c_contiguous for array in arrays) else "F"

    def on(self, operands: Sequence[Any]) -> _Call:
        """The same call, by the same path, on other operands."""
        arguments = list(self._arguments)
        for place, operand in zip(_places(self._arguments), operands):
            # A location that comes first must not pass for the expression.
            is_text = isinstance(operand, str)
            arguments[place] = _described(operand, self._storage_options) if is_text else operand
        return _Call(
            tuple(arguments),
            self._out,
            self._dtype,
            self.order,
            self._casting,
            self._path,
            self._storage_options,
        )

    def as_text(self) -> str:
        """The expression with letters for labels, and no ellipsis."""
        inputs, output, _ = _orders.numbered(self.expression, self.shapes)
        return f"{','.join(inputs)}->{output}"

    def plain_type(self) -> str | None:
        """The type of all its operands, if they are arrays of one, and nothing is converted."""
        kinds = {
            operand.dtype if isinstance(operand, np.ndarray) else None for operand in self._operands
        }
        kind = kinds.pop()
        is_plain = not kinds and self._dtype is None and self._out is None
        return engine_name(kind) if is_plain and kind is not None else None

    def directly(self, keywords: Keywords) -> NDArray[Any] | None:
        """The result with no job, if its operands are in memory and it can do without one."""
        limits = {"memory", "threads"} if len(self.shapes) > _MAX_PLANNED_OPERANDS else set()
        if keywords.keys() - limits or self.order != "C" or self.plain_type() is None:
            return None
        check_keywords(keywords)
        memory, threads = keywords.get("memory"), keywords.get("threads")
        if threads is not None and threads < 1:
            return None
        budget = None if memory is None else _native.budget(str(memory))
        arguments = (self.as_text(), *self._operands)
        return _native.direct_einsum(arguments, False, self._path, budget, threads)

    def through_numpy(self) -> Any:
        """Objects and extended precision have no kernels here, so numpy computes with them."""
        function: Any = np.einsum
        optimize = self._optimize if self._path is None else ["einsum_path", *self._path]
        result = function(
            *self._arguments,
            out=self._out,
            order=self.order,
            casting=self._casting,
            optimize=optimize or False,
            **({} if self._dtype is None else {"dtype": self._dtype}),
        )
        if self._out is not None or not isinstance(result, np.ndarray):
            return result
        return result[()] if result.ndim == 0 else result.copy("K")

    def job(self, keywords: Keywords, client: Any = None, shards: int | None = None) -> Job:
        """The job of computing the result, here or on a cluster."""
        check_types(client=client, shards=shards)
        if client is None:
            if shards is not None:
                raise RequestError("shards= needs client=; without one, run each with shard=")
            return Job(self.node(keywords), self._out, self.order, keywords)
        from einstream._cluster import ClusterJob

        places = _places(self._arguments)
        call = (self._dtype, self.order, self._casting, self._path)
        cluster = (client, shards, list(self._arguments), places, call)
        return ClusterJob(self.node(keywords), self._out, self.order, keywords, cluster)

    def node_in_numpys_type(self) -> Node:
        """The result, in which narrow integers stay narrow and wrap around."""
        node = self.node({})
        if self._dtype is None:
            common = np.result_type(*{as_dtype(operand.dtype) for operand in self._operands})
            if dtype_named(node.dtype) != common:
                self._dtype = common
                return self.node({})
        return node

    def node(self, keywords: Mapping[str, Any]) -> Node:
        """The result, not yet computed."""
        made: dict[int, Node] = {}
        for operand in self._operands:
            if id(operand) not in made:
                is_node = isinstance(operand, Node)
                made[id(operand)] = operand if is_node else _sources.array_node(operand)  # type: ignore[arg-type,assignment]
        nodes = [made[id(operand)] for operand in self._operands]
        out = self._out if isinstance(self._out, np.ndarray) else None
        if self._dtype is None and out is None and self._casting not in ("no", "equiv"):
            return Node.einsum(self.expression, nodes, None, self._path)

        types = [
            operand.dtype if isinstance(operand, np.ndarray) else dtype_named(operand.dtype)
            for operand in self._operands
        ]
        common = self._dtype
        if common is None:
            common = np.result_type(*types, *([] if out is None else [out.dtype]))
        casts = [(own, common) for own in types]
        # numpy converts to `out` unchecked once it is asked to optimise.
        if out is not None and not (self._optimize and len(nodes) > 1):
            casts.append((common, out.dtype))
        casting: Any = self._casting
        for source, target in casts:
            if not np.can_cast(source, target, casting):
                rule = "same_kind" if np.can_cast(source, target, "same_kind") else "unsafe"
                raise KindError(
                    f"casting={casting!r} does not allow {source} to become {target}; "
                    f"casting={rule!r} does"
                )
        name = name_of(common)
        # A tolerance is about the operands as stored, so they are not rounded to a narrower float.
        has_tolerance = any(keywords.get(key) is not None for key in ("rtol", "atol"))
        keeps: Any = "same_kind" if has_tolerance and common.kind in "fc" else "safe"
        is_exact = [np.can_cast(own, common, keeps) for own in types]
        nodes = [node if exact else node.astype(name) for node, exact in zip(nodes, is_exact)]
        is_free = self._dtype is None and out is None
        return Node.einsum(self.expression, nodes, None if is_free else name, self._path)
