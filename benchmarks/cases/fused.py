"""Fused element-wise work, and the overhead of a repeated small call."""

from collections.abc import Iterator

import einstream as es
import numpy as np

from benchmarks.harness import Settings, race_calls
from benchmarks.inputs import random_array
from benchmarks.rows import Row


def run(settings: Settings) -> Iterator[Row]:
    if settings.wants(name := "(a*b + c*d).sum(axis=0)"):
        shape = settings.size((8192, 4096), (256, 128))
        a, b, c, d = (random_array(shape, seed) for seed in range(4))
        race = race_calls(
            settings,
            lambda: (es.open(a) * b + es.open(c) * d).sum(axis=0).compute(),
            {"numpy": lambda: (a * b + c * d).sum(axis=0)},
            fresh_bytes=3 * a.nbytes,
        )
        yield race.row(name, 3.0)

    if settings.wants(name := "repeated 8×8 product"):
        x, y = (random_array((8, 8), seed) for seed in range(2))
        race = race_calls(
            settings,
            lambda: es.einsum("ik,kj->ij", x, y),
            {"einsum(optimize)": lambda: np.einsum("ik,kj->ij", x, y, optimize=True)},
            fresh_bytes=0,
        )
        yield race.row(name, 1.0)
