"""What it costs to work out of core, measured against einstream itself."""

import dataclasses
import math
import statistics
import threading
import time
from collections.abc import Iterator
from functools import partial

import einstream as es
import h5py
import numpy as np

from benchmarks.cases.disk import reads_row
from benchmarks.commands import Einstream, Job, race_commands
from benchmarks.harness import MIB, Array, Settings, check_equal, race, sample, sample_axis, timed
from benchmarks.inputs import matrices, random_operands
from benchmarks.rows import Row, cost

PRODUCT = "ik,kj->ij"


def run(settings: Settings) -> Iterator[Row]:
    n = settings.size(8192, 1024)
    if settings.wants(name := "data 8× the budget"):
        yield _against_memory(settings, name, n)
    if settings.wants(name := "bytes read, data 64× the budget"):
        yield reads_row(name, _checked_product(settings, n, _budget(n, 64)), n)
    for name, share in [("throttled store, I/O-bound", 2.0), ("throttled store, balanced", 1.0)]:
        if settings.wants(name):
            yield _throttled(settings, name, n // 2, share)
    if settings.wants(name := "gzip chunked by rows, needed by columns"):
        yield _against_the_grain(settings, name, n // 2)
    if settings.wants(name := "peak RSS at 10× the data"):
        yield _growth(settings, name, n)
    if settings.wants(name := "planning with ten million tiles"):
        yield _planning(settings, name)


def _budget(n: int, times_smaller: int) -> int:
    """A share of the three n × n matrices, with a floor that only toy sizes reach."""
    return max(3 * 8 * n**2 // times_smaller, 4 * MIB)


def _checked_product(settings: Settings, n: int, memory_bytes: int) -> Einstream:
    """Runs the command once, and checks its sample against numpy."""
    ours = Einstream(Job(PRODUCT, matrices(settings, n), ["A", "B"]), memory_bytes)
    ours()
    picked = sample_axis(n, rank=2)
    with h5py.File(ours.job.source) as file:
        check_equal(ours.sample, file["A"][picked] @ file["B"][:, picked], "numpy")
    return ours


def _against_memory(settings: Settings, name: str, n: int) -> Row:
    ours = _checked_product(settings, n, _budget(n, 8))
    with h5py.File(ours.job.source) as file:
        a, b = file["A"][()], file["B"][()]

    def in_memory() -> Array:
        return np.asarray(es.einsum(PRODUCT, a, b))

    peer_name = "einstream on arrays in memory"
    check_equal(ours.sample, sample(in_memory()), peer_name)
    peers = {peer_name: timed(settings, in_memory)}
    return race(settings, ours, peers, fresh_bytes=2 * a.nbytes).row(name, 0.9)


class _Link:
    """A store that serves one box at a time, at a fixed rate. It counts the time that it is busy."""

    def __init__(self) -> None:
        self.seconds_per_byte = 0.0
        self.busy_seconds = 0.0
        self._lock = threading.Lock()
        self._free_at = 0.0

    def serve(self, array: Array, box: tuple[slice, ...]) -> Array:
        values = array[box]
        with self._lock:
            seconds = values.nbytes * self.seconds_per_byte
            self.busy_seconds += seconds
            done = self._free_at = max(self._free_at, time.perf_counter()) + seconds
        time.sleep(max(0.0, done - time.perf_counter()))
        return values


def _throttled(settings: Settings, name: str, n: int, io_share: float) -> Row:
    """A product whose reads take `io_share` times as long as the same plan takes unthrottled."""
    a, b = random_operands(PRODUCT, dict.fromkeys("ijk", n))
    link, out = _Link(), np.zeros((n, n))
    operands = [es.from_function(partial(link.serve, x), x.shape, x.dtype) for x in (a, b)]
    plan = es.plan(PRODUCT, *operands, out=out, memory=_budget(n, 8))

    def seconds_at(seconds_per_byte: float) -> float:
        link.seconds_per_byte, link.busy_seconds = seconds_per_byte, 0.0
        start = time.perf_counter()
        plan.run()
        return time.perf_counter() - start

    seconds_at(0.0)
    check_equal(out[:8], a[:8] @ b, "numpy")
    pairs = []
    for _ in range(settings.pairs):
        compute = seconds_at(0.0)
        total = seconds_at(io_share * compute / plan.bytes_read)
        pairs.append((total, max(compute, link.busy_seconds)))
    total, bound = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
    return cost(name, "the larger of I/O and compute time", total, bound, "seconds", 1.15)


def _against_the_grain(settings: Settings, name: str, n: int) -> Row:
    by_rows, by_squares = (
        Einstream(Job(PRODUCT, matrices(settings, n, chunks), ["A", "B"]), _budget(n, 8))
        for chunks in [(256 * 256 // n, n), (256, 256)]
    )
    # Twice the cost is half the speed.
    return race_commands(settings, by_rows, by_squares, "square gzip chunks").row(name, 0.5)


def _growth(settings: Settings, name: str, n: int) -> Row:
    # Even the smaller job is several times this budget, so both can use all of it.
    memory_bytes = _budget(n, 48)
    large, small = (
        _checked_product(settings, side, memory_bytes).peak_rss_bytes
        for side in (n, round(n / math.sqrt(10)))
    )
    # The margin is for tile shapes, which fill the budget a little differently.
    row = cost(name, "peak RSS at 1×", large, small, "bytes", 1.05)
    return dataclasses.replace(row, note=f"budget {memory_bytes // MIB} MiB")


def _planning(settings: Settings, name: str) -> Row:
    def never(box: tuple[slice, ...]) -> Array:
        raise AssertionError(f"planning read {box}")

    chunk, chunks_across = 512, 8
    seconds = []
    for round_ in range(settings.pairs):
        # A new length each round keeps the plan cache out of it.
        m, k = chunk * chunks_across, chunk * (10**7 // chunks_across + round_)
        start = time.perf_counter()
        a = es.from_function(never, (m, k), "float64", (chunk, chunk))
        b = es.from_function(never, (k, m), "float64", (chunk, chunk))
        es.plan(PRODUCT, a, b, memory="32MiB", out=str(settings.data / "never-written.npy"))
        seconds.append(time.perf_counter() - start)
    return cost(name, "one second", statistics.median(seconds), 1.0, "seconds", 1.0)
