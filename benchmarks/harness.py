"""The method: warm up, check the results, then time all sides in turns under equal conditions."""

import math
import mmap
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from benchmarks.rows import Row

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
MIB = 2**20

# OpenBLAS's threads spin for a while after a call, and would take cores from the next run.
PAUSE_SECONDS = 0.15
# A quicker call is repeated for this long, and its mean is taken.
SAMPLE_SECONDS = 0.05
# A peer that takes this many times the best peer's time is not timed again.
HOPELESS_FACTOR = 3.0

Array = NDArray[Any]
Call = Callable[[], Any]
# Does the job, and returns the seconds that count.
Side = Callable[[], float]
T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    pairs: int
    only: str
    data: Path
    small: bool

    def wants(self, name: str) -> bool:
        return self.only in name

    def size(self, full: T, toy: T) -> T:
        return toy if self.small else full


@dataclass(frozen=True)
class Race:
    """Seconds of each round, ours and the fastest peer's."""

    ours: list[float]
    peer: list[float]
    peer_name: str

    def row(self, name: str, target: float | None, *, note: str = "") -> Row:
        ratios = [peer / ours for ours, peer in zip(self.ours, self.peer, strict=True)]
        return Row(
            name,
            self.peer_name,
            ours=statistics.median(self.ours),
            peer=statistics.median(self.peer),
            ratio=statistics.median(ratios),
            spread=(min(ratios), max(ratios)),
            target=target,
            note=note,
        )

    def cost_row(self, name: str, target: float | None, *, note: str = "") -> Row:
        """A row whose ratios are our time over the peer's."""
        row = Race(self.peer, self.ours, self.peer_name).row(name, target, note=note)
        return replace(row, ours=row.peer, peer=row.ours, is_cost=True)


def race(settings: Settings, ours: Side, peers: Mapping[str, Side], fresh_bytes: int) -> Race:
    """Times sides that are already warmed up. `fresh_bytes` is the most that one allocates."""
    sides = {"einstream": ours, **peers}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    rivals = list(peers)
    for round_ in range(settings.pairs):
        order = ["einstream", *rivals]
        for name in reversed(order) if round_ % 2 else order:
            time.sleep(settings.size(PAUSE_SECONDS, 0))
            _touch_and_free(fresh_bytes)
            seconds[name].append(sides[name]())
        # One slow round may be noise, so a peer gets two.
        if round_ >= 1:
            best = min(min(seconds[name]) for name in rivals)
            rivals = [name for name in rivals if min(seconds[name]) <= HOPELESS_FACTOR * best]
    fastest = min(rivals, key=lambda name: statistics.median(seconds[name]))
    return Race(seconds["einstream"], seconds[fastest], fastest)


def race_calls(settings: Settings, ours: Call, peers: Mapping[str, Call], fresh_bytes: int) -> Race:
    """Races functions that return an array. The calls that check their results warm them up."""
    result = sample(np.asarray(ours()))
    for name, peer in peers.items():
        check_equal(result, sample(np.asarray(peer())), name)
    sides = {name: timed(settings, peer) for name, peer in peers.items()}
    return race(settings, timed(settings, ours), sides, fresh_bytes)


def timed(settings: Settings, call: Call) -> Side:
    least_seconds = settings.size(SAMPLE_SECONDS, 0)

    def side() -> float:
        calls = 0
        start = time.perf_counter()
        while True:
            call()
            calls += 1
            elapsed = time.perf_counter() - start
            if elapsed >= least_seconds:
                return elapsed / calls

    return side


def sample_axis(length: int, rank: int) -> slice:
    """Takes some 2^16 elements of an array. The step is odd, so it meets every lane of a tile."""
    return slice(None, None, (length // math.ceil(2 ** (16 / rank))) | 1)


def sample(array: Any) -> Array:
    """A copy of evenly spread elements of an ndarray or an HDF5 dataset."""
    return np.array(array[tuple(sample_axis(length, array.ndim) for length in array.shape)])


def relative_error(result: Array, expected: Array) -> float:
    if result.shape != expected.shape:
        raise AssertionError(f"a result has the shape {result.shape}, not {expected.shape}")
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def checked_error(result: Array, exact: Array, tolerance: float, side_name: str) -> float:
    error = relative_error(result, exact)
    if not error <= tolerance:
        raise AssertionError(f"{side_name} is off by {error:.1e}, but {tolerance:.1e} is allowed")
    return error


def check_equal(ours: Array, expected: Array, peer_name: str, rtol: float | None = None) -> None:
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"our sample is {ours.dtype}{ours.shape}, "
            f"but that of {peer_name} is {expected.dtype}{expected.shape}"
        )
    tolerance = rtol or (1e-4 if np.finfo(ours.dtype).bits == 32 else 1e-10)
    error = relative_error(ours, expected)
    if not error <= tolerance:
        raise AssertionError(f"our result differs from that of {peer_name} by {error:.1e}")


def _touch_and_free(size_bytes: int) -> None:
    """Leaves the kernel with pages that are quick to fault in.

    A virtual machine may hand memory that has been free for a few seconds back to its host, and
    touching it again is then many times slower. That would penalise the side that allocates more.
    """
    np.empty(size_bytes, np.uint8)[:: mmap.PAGESIZE] = 1
