"""Gaussian f64 products that ask for an error, check included, against numpy in full precision."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import einstream as es
import numpy as np

from benchmarks.commands import Einstream, H5pyPeer, Job, race_commands
from benchmarks.harness import MIB, Array, Call, Race, Settings, race, relative_error, timed
from benchmarks.inputs import matrices
from benchmarks.rows import Row

EXPR = "ik,kj->ij"
TARGETS = {1e-5: 1.7, 2e-3: None, 5e-2: 4.0}
# At this tolerance the peer is the fastest of these rungs that meets it, with no check.
CHECK_RTOL, CHECK_TARGET, RUNGS = 2e-3, 0.85, ("f32", "int16")
TIGHT_RTOL, TIGHT_COST = 1e-12, 1.15
DISK_RTOL, DISK_TARGET = 2e-3, 3.0

NUMPY_F64, NUMPY_F32 = "numpy f64", "numpy f32"


class Product:
    """Two n × n matrices, and the true error of any product of them."""

    def __init__(self, settings: Settings, n: int) -> None:
        self.settings = settings
        self.a, self.b = np.random.default_rng(0).standard_normal((2, n, n))
        self.by_numpy = self.a @ self.b
        self.some = slice(None, None, n // 64 | 1)
        self.by_long_double = self.a[self.some].astype(np.longdouble) @ self.b[:, self.some]

    def error(self, result: Array) -> float:
        """Against all of numpy's product, and a wider sample that shows f64's own rounding."""
        in_sample = relative_error(result[self.some, self.some], self.by_long_double)
        overall = relative_error(result, self.by_numpy)
        return in_sample if overall < 1e-14 else overall

    def numpy(self) -> Array:
        return np.asarray(self.a @ self.b)

    def einstream(self, **options: Any) -> tuple[Call, float, str]:
        """A call that is warmed up and checked, its error and a note on it."""
        plan = es.plan(EXPR, self.a, self.b, **options)
        error = self.error(plan.run())
        if not error <= options.get("rtol", TIGHT_RTOL):
            raise AssertionError(f"with {options}, our result is off by {error:.1e}")
        assert plan.report
        return lambda: es.einsum(EXPR, self.a, self.b, **options), error, _note(plan.report, error)

    def race(self, ours: Call, peer: Call, peer_name: str) -> Race:
        side = functools.partial(timed, self.settings)
        return race(self.settings, side(ours), {peer_name: side(peer)}, 2 * self.a.nbytes)

    def row(self, name: str, call: Call, error: float, note: str, target: float | None) -> Row:
        times = self.race(call, self.numpy, NUMPY_F64)
        row = times.row(name, target, note=note)
        return replace(row, error=error, peer_error=self.error(self.by_numpy))


def run(settings: Settings) -> Iterator[Row]:
    yield from _in_memory(settings)
    yield from _from_disk(settings)


def _in_memory(settings: Settings) -> Iterator[Row]:
    n = settings.size(4096, 128)
    product = functools.cache(lambda: Product(settings, n))
    if settings.wants(name := f"{n}³ f64, no rtol"):
        yield product().row(name, *product().einstream(), None)
    for rtol, target in TARGETS.items():
        if settings.wants(name := f"{n}³ f64, rtol={_short(rtol)}"):
            yield product().row(name, *product().einstream(rtol=rtol), target)

    if settings.wants(name := f"{n}³ f64, rtol={_short(CHECK_RTOL)}, over its rung unchecked"):
        checked, _, note = product().einstream(rtol=CHECK_RTOL)
        forced = functools.partial(es.einsum, EXPR, product().a, product().b)
        rungs = {rung: timed(settings, functools.partial(forced, precision=rung)) for rung in RUNGS}
        times = race(settings, timed(settings, checked), rungs, 2 * product().a.nbytes)
        yield times.row(name, CHECK_TARGET, note=note)

    if settings.wants(name := f"{n}³, {NUMPY_F32}"):
        a, b = product().a.astype(np.float32), product().b.astype(np.float32)
        error = product().error(a @ b)
        note = f"not einstream; casts are not timed; error {error:.1e}"
        yield product().row(name, lambda: a @ b, error, note, None)

    if settings.wants(name := f"{n}³ f64, cost of rtol={_short(TIGHT_RTOL)}"):
        checked, _, note = product().einstream(rtol=TIGHT_RTOL)
        unchecked, _, _ = product().einstream()
        times = product().race(checked, unchecked, "einstream with no rtol")
        yield times.cost_row(name, TIGHT_COST, note=note)


def _from_disk(settings: Settings) -> Iterator[Row]:
    n, memory_mib = settings.size((8192, 192), (768, 8))
    if not settings.wants(name := f"{n}² f64 in {memory_mib} MiB, rtol={_short(DISK_RTOL)}"):
        return
    job = Job(EXPR, matrices(settings, n), ["A", "B"], rtol=DISK_RTOL)
    ours, peer = Einstream(job, memory_mib * MIB), H5pyPeer(job)
    times = race_commands(settings, ours, peer, "h5py + numpy")
    error = relative_error(ours.sample, peer.sample)
    note = f"{_note(ours.report, error)}; {peer.rss_note()}"
    yield replace(times.row(name, DISK_TARGET, note=note), error=error)
    yield ours.rss_row("peak RSS")


def _note(report: dict[str, Any], error: float) -> str:
    rungs = " + ".join(step["precision"] for step in report["steps"])
    estimate = report["error_estimate"]
    return f"{rungs}, error {error:.1e}" + (f", estimated {estimate:.1e}" if estimate else "")


def _short(rtol: float) -> str:
    return np.format_float_scientific(rtol, trim="-", exp_digits=1)
