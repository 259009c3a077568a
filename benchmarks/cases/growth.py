"""Whether planning and listing are near linear: their time on a job, over that on a quarter of it."""

import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import einstream as es
import h5py
import numpy as np

from benchmarks.harness import Settings
from benchmarks.rows import Row, cost

# Linear growth would give 4, and quadratic 16.
TARGET = 8


def _views(steps: int) -> es.Tensor:
    tensor = es.open(np.ones((6, 4)))
    for _ in range(steps):
        tensor = tensor.T.reshape(6, 4)[::-1]
    return tensor


def _time_steps(steps: int) -> es.Tensor:
    matrix = es.open(np.eye(8) / steps)
    state = es.open(np.ones(8))
    for _ in range(steps):
        state = state + matrix @ state
    return state


def _products(steps: int) -> es.Tensor:
    stack = es.open(np.ones((steps, 8, 8)))
    return functools.reduce(es.Tensor.__add__, (matrix @ matrix.T for matrix in stack))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _planning(build: Callable[[int], es.Tensor]) -> Callable[[Settings, int], float]:
    # Each size is planned once: a second time it could come from the cache.
    return lambda _, steps: _seconds(build(steps).plan)


def _listing(settings: Settings, count: int) -> float:
    path = settings.data / "many-arrays.h5"
    with h5py.File(path, "w") as file:
        for number in range(count):
            file[f"layer.{number}"] = np.ones(4)
    command = [sys.executable, "-m", "einstream", "info", str(path)]
    return _seconds(lambda: subprocess.run(command, check=True, capture_output=True))


JOBS = {
    "planning chained views": _planning(_views),
    "planning time steps": _planning(_time_steps),
    "planning a sum of products": _planning(_products),
    "listing an HDF5 file": _listing,
}


def run(settings: Settings) -> Iterator[Row]:
    size = settings.size(16_000, 40)
    for name, seconds in JOBS.items():
        if settings.wants(name):
            quarter = seconds(settings, size // 4)
            whole = seconds(settings, size)
            yield cost(f"{name}, {size}", "a quarter as many", whole, quarter, "seconds", TARGET)
