"""Large products with `rtol=1e-12`, which allows fewer multiplications. The check is included."""

from collections.abc import Iterator

import einstream as es

from benchmarks.harness import Race, Settings, check_equal, race, sample, timed
from benchmarks.inputs import random_array
from benchmarks.rows import Row

RTOL = 1e-12
# The least gain over the plain kernel that makes a method worth having.
LEAST_GAIN = 1.08
# Each with its target against numpy.
CASES = [(8192, "float64", 1.15), (4096, "complex128", None)]


def run(settings: Settings) -> Iterator[Row]:
    for n, dtype, target in CASES:
        if settings.wants(name := f"{n}³ {dtype}, rtol={RTOL:g}"):
            yield from _measure(settings, name, settings.size(n, 128), dtype, target)


def _measure(
    settings: Settings, name: str, n: int, dtype: str, target: float | None
) -> Iterator[Row]:
    a, b = (random_array((n, n), seed, dtype) for seed in range(2))
    rows = slice(None, None, n // 64 | 1)
    check_equal(sample(es.matmul(a, b, rtol=RTOL)[rows]), sample(a[rows] @ b), "numpy", RTOL)
    fast = timed(settings, lambda: es.matmul(a, b, rtol=RTOL))
    time_plain = timed(settings, lambda: es.matmul(a, b))
    plain: list[float] = []

    def fast_after_plain() -> float:
        plain.append(time_plain())
        return fast()

    times = race(settings, fast_after_plain, {"numpy": timed(settings, lambda: a @ b)}, a.nbytes)
    yield times.row(name, target)
    yield Race(times.ours, plain, "einstream with no rtol").row(name, LEAST_GAIN)
