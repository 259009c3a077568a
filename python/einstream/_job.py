"""Plans, and running them."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einstream import _native, _sources, _tensor
from einstream._arrays import name_of
from einstream._errors import BudgetError, KindError, RequestError, warn_if_inaccurate
from einstream._keywords import Keywords, check_keywords

if TYPE_CHECKING:
    from einstream._einsum import _Repetition

Out: TypeAlias = str | os.PathLike[str] | NDArray[Any] | None


@dataclasses.dataclass
class Request:
    """What the native module is told of a job, besides its result and its output."""

    # The fields of the engine's `Options`, by name. The engine refuses any other.
    options: _native.Options
    # That option too, but apart: a path need not be valid text.
    scratch: str | os.PathLike[str] | None
    beta: complex
    progress: bool | Callable[[float], object] | None
    report: str | os.PathLike[str] | None
    trace: str | os.PathLike[str] | None
    shard: tuple[int, int] | None
    # Whether a file that has changed since it was opened is an error, and is not opened anew.
    keeps_versions: bool = False
    # The plan to run, once one has been shown. It overrides the options and the configuration.
    kept_plan: _native.KeptPlan | None = None


def scaled(node: _native.Node, alpha: complex) -> _native.Node:
    """`alpha` times the node."""
    return node if alpha == 1 else node.binary("multiply", node.number(alpha))


def _attribute(value: Any) -> Any:
    """Text, a number or a list of numbers, in Python's own types."""
    if isinstance(value, str):
        return str(value)
    numbers = np.asarray(value)
    return numbers.astype(np.int64 if np.can_cast(numbers.dtype, np.int64) else float).tolist()


def request_for(order: str, keywords: Keywords, *, writes_files: bool) -> Request:
    """The request that `keywords` make, but for `alpha` and `storage_options`."""
    check_keywords(keywords)
    if order not in ("C", "F"):
        raise RequestError(f"order must be 'C' or 'F', not {order!r}")
    given: dict[str, Any] = dict(keywords)
    given.pop("alpha", None)
    given.pop("storage_options", None)
    if given.get("memory") is not None:
        given["memory"] = _native.budget(str(given["memory"]))
    if isinstance(given.get("backend"), (list, tuple)):
        given["backend"] = ",".join(given["backend"])
    if isinstance(given.get("compress"), bool):
        given["compress"] = "default" if given["compress"] else None
    if (attrs := given.pop("attrs", None)) is not None:
        given["attrs"] = {name: _attribute(value) for name, value in attrs.items()}
    if given.get("scratch") is False:
        given.update(scratch=None, forbids_scratch=True)
    for key in ("scratch", "report", "trace"):
        if given.get(key) is not None:
            given[key] = os.path.expanduser(given[key])
    counts = [
        given.get("threads") or 0,
        *(given.get("chunks") or ()),
        *(given.get("shard_shape") or ()),
        *(given.get("shard") or ()),
    ]
    if any(count < 0 for count in counts):
        raise RequestError("threads, chunks and shards cannot be negative")
    if given.get("shard") is not None and (len(given["shard"]) != 2 or not writes_files):
        raise RequestError("shard must be (index, count), and needs a file as out=")
    return Request(
        scratch=given.pop("scratch", None),
        beta=given.pop("beta", 0),
        progress=given.pop("progress", None),
        report=given.pop("report", None),
        trace=given.pop("trace", None),
        shard=given.pop("shard", None),
        options={**given, "order": order},
    )


class Job:
    """A result to compute, where it goes, and how."""

    def __init__(self, node: _native.Node, out: Out, order: str, keywords: Keywords) -> None:
        writes_file = not isinstance(out, np.ndarray) and _sources.as_location(out) is not None
        self._request = request_for(order, keywords, writes_files=writes_file)
        self._node = scaled(node, keywords.get("alpha", 1))
        self._out = _sources.reached(out, keywords.get("storage_options"), node)
        if isinstance(out, np.ndarray):
            self._check_array(out)
        elif out is not None and not writes_file:
            raise KindError(f"out must be a numpy array or a location, not {type(out).__name__}")

    def _check_array(self, out: NDArray[Any]) -> None:
        if not out.flags.writeable:
            raise RequestError("the out array is read-only")
        options = self._request.options
        for_files = ("chunks", "shard_shape", "compress", "drop_below")
        if any(options.get(key) is not None for key in for_files):
            raise RequestError("chunks and compression need an output file")
        # An array that the engine cannot write in place gets the result by way of a copy.
        self._is_indirect = not out.dtype.isnative or self._node.reads(out, name_of(out.dtype))
        if self._is_indirect:
            budget = options.get("memory") or _native.budget(None)
            if out.nbytes >= budget:
                raise BudgetError(
                    "out overlaps an operand or is byte-swapped, so the result needs a copy of "
                    f"{out.nbytes} bytes; raise memory=, or choose another out="
                )
            options["memory"] = budget - out.nbytes

    def _target(self, keeps_values: bool) -> _native.Out:
        out = self._out
        if not isinstance(out, np.ndarray):
            return _sources.as_location(out)
        if self._is_indirect:
            native = out.dtype.newbyteorder("=")
            out = out.astype(native) if keeps_values else np.empty_like(out, native)
        return out, name_of(out.dtype)

    def keeping_versions(self) -> Job:
        """The job as one of many that read the same files in parts."""
        self._request.keeps_versions = True
        return self

    def following(self, earlier: Job) -> Job:
        """The job by the plan that `earlier` has shown."""
        self._request.kept_plan = earlier._request.kept_plan
        return self

    def forecast(self) -> tuple[dict[str, Any], str, list[list[int]]]:
        """The plan's figures, its text and its order. From now on, the job runs by that plan."""
        figures, text, kept, path = _native.forecast(self._node, self._target(False), self._request)
        self._request.kept_plan = kept
        return json.loads(figures), text, path

    def run_shard(self) -> str:
        """The report as JSON, and no warning of accuracy."""
        return _native.run(self._node, self._target(False), self._request)[1]

    def restart(self) -> None:
        """Forgets all earlier runs of a shard's job."""
        _native.restart(self._node, self._target(False), self._request)

    def emit(self, target: str) -> str:
        """The plan as a program."""
        return _native.emit(self._node, self._target(False), self._request, target)

    def verify(self, result: _native.Node) -> tuple[dict[str, Any], str]:
        """What a check of `result` finds, and that as text."""
        found, text = _native.verify(self._node, result, self._request)
        return json.loads(found), text

    def run(self) -> tuple[Any, str]:
        """The result, and the report as JSON."""
        target: Any = self._target(self._request.beta != 0)
        result, report = _native.run(self._node, target, self._request)
        if isinstance(self._out, np.ndarray) and self._is_indirect:
            self._out[...] = target[0]
        if '"warning":null' not in report:
            warn_if_inaccurate(json.loads(report)["warning"])
        if isinstance(self._out, np.ndarray):
            return self._out, report
        if self._request.shard is not None:
            return None if json.loads(report)["missing_shards"] else _sources.open(
                self._out
            ), report
        if self._out is not None:
            return _tensor.Tensor(result), report
        return result[()] if result.ndim == 0 else result, report


class Plan:
    """How a job will be done, and what it will cost. Making one reads no data.

    >>> plan = es.plan("ik,kj->ij", np.ones((20, 30)), np.ones((30, 40)))
    >>> plan.flops
    48000.0
    >>> plan.run().shape
    (20, 40)
    >>> plan.report["peak_memory"] <= plan.peak_memory
    True
    """

    seconds: float
    """The time, which is a rough guess until `einstream tune` has run."""
    flops: float
    """Arithmetic: 2 for a real multiply-add."""
    bytes_read: int
    """Bytes read from files and functions, scratch included."""
    bytes_written: int
    """Bytes written to files, scratch included."""
    requests: int
    """Requests to buckets and web servers."""
    bytes_downloaded: int
    """Bytes that those fetch."""
    bytes_uploaded: int
    """Bytes that those send."""
    peak_memory: int
    """The most memory in use at one time, in bytes. A run never exceeds it."""
    steps: list[dict[str, Any]]
    """Each step's `expr`, `precision`, `flops` and `stage`."""
    report: dict[str, Any] | None
    """What the last `run` cost, with the keys of the command's `--report`."""
    path: list[tuple[int, ...]] | None
    """The order of an einsum's operands, as `optimize=` takes it here, in opt_einsum and in cotengra.
    None for a tensor's plan, for empty operands, and where the planner has merged the einsum
    with another."""

    def __init__(self, job: Job, repetition: _Repetition | None = None) -> None:
        self._job, self._repetition = job, repetition
        figures, self._text, path = job.forecast()
        self.path = self._prepared = None
        if repetition is not None and repetition.operand_count == len(path) + 1:
            self.path = [tuple(step) for step in path] or [(0,)]
            self._prepared = repetition.prepared(self.path)
        self.seconds = figures["seconds"]
        self.flops = figures["flops"]
        self.bytes_read = figures["bytes_read"]
        self.bytes_written = figures["bytes_written"]
        self.requests = figures.get("requests", 0)
        self.bytes_downloaded = figures.get("bytes_downloaded", 0)
        self.bytes_uploaded = figures.get("bytes_uploaded", 0)
        self.peak_memory = figures["peak_memory"]
        self.steps = figures["steps"]
        self.report = None

    def run(self) -> Any:
        """Computes the result by this plan, and returns what `einsum` would.

        A later change of `config` has no effect on it. Only if an input file has been replaced by
        one that is stored differently is the job planned anew, for the same budget and threads.
        """
        if self._repetition is not None and not self._repetition.has_values:
            raise RequestError("the plan was made from shapes; call it with operands")
        result, report = self._job.run()
        self.report = json.loads(report)
        return result

    def __call__(self, *operands: Any) -> Any:
        """Computes the einsum on other operands of the same shapes, and leaves `report` as it is.

        Nothing is planned, unless they are large and of another type or layout.
        """
        if self._prepared is not None and (result := self._prepared.run(operands)) is not None:
            return result if result.ndim else result[()]
        if self._repetition is None:
            raise RequestError("only a plan from es.plan can be called; this one has run()")
        return self._repetition.job_on(operands).run()[0]

    def emit(self, target: str) -> str:
        """The plan as a program for operands in memory.

        `"jax"`, `"torch"` and `"triton"` give a module with a function `contract(*operands)`. The
        other targets are `"stablehlo"`, `"cuda"` and `"hip"`.
        """
        return self._job.emit(target)

    def __repr__(self) -> str:
        return self._text
