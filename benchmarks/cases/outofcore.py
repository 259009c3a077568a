"""What it costs to work out of core, measured against einstream itself."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator

import einstream as es
import h5py
import numpy as np

from benchmarks.cases.disk import reads_row
from benchmarks.commands import Einstream, Job, race_commands
from benchmarks.harness import MIB, Array, Settings, check_equal, race, sample, sample_axis, timed
from benchmarks.inputs import matrices
from benchmarks.rows import Row, cost

PRODUCT = "ik,kj->ij"


def run(settings: Settings) -> Iterator[Row]:
    n = settings.size(8192, 1024)
    if settings.wants(name := "data 8× the budget"):
        yield _against_memory(settings, name, n)
    if settings.wants(name := "bytes read, data 64× the budget"):
        yield reads_row(name, _checked_product(settings, n, _budget(n, 64)), n)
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
