"""Checking a result that is there already."""

from __future__ import annotations

import dataclasses
from typing import Any

from einstream._einsum import einsum
from einstream._job import Job
from einstream._sources import reached, to_node


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found. It is true if the result passed, and prints as a summary."""

    passed: bool
    error_estimate: float | None
    """The error in the Frobenius norm, relative to the result's, if that is finite."""
    allowed_error: float | None
    """The error that was allowed, likewise."""
    flops: float
    """The arithmetic of the check."""
    mismatches: list[list[slice]]
    """For each axis of a result that failed, the indices at which it is wrong."""
    _text: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text


def verify(*operands: Any, result: Any, **keywords: Any) -> Verification:
    """Checks `result`, whoever computed it, against `einsum(*operands)`, whose keywords it takes.

    Random probes make that far cheaper than computing it again. The result must meet `rtol` and
    `atol`, or else be as good as its type allows.

    >>> bool(es.verify("i,i->i", [1.0, 2.0], [3.0, 5.0], result=[3.0, 10.0]))
    True
    """
    options = keywords.get("storage_options")
    expected = einsum(*operands, lazy=True, storage_options=options)._node
    job = Job(expected, None, "C", keywords)  # type: ignore[arg-type]
    found, text = job.verify(to_node(reached(result, options, expected)))
    return Verification(
        **{key: found[key] for key in ("passed", "error_estimate", "allowed_error", "flops")},
        mismatches=[
            [slice(own["start"], own["end"]) for own in axis] for axis in found["mismatches"]
        ],
        _text=text,
    )


def assert_matches(*operands: Any, result: Any, **keywords: Any) -> None:
    """For tests: an `AssertionError` with a map of the mismatches, unless `verify` passes."""
    __tracebackhide__ = True
    if not (found := verify(*operands, result=result, **keywords)):
        raise AssertionError(found)
