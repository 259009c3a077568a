"""Large square products in memory, against numpy's OpenBLAS."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import einstream as es

from benchmarks import machine
from benchmarks.harness import Race, Settings, race_calls
from benchmarks.inputs import random_array
from benchmarks.rows import Row

DTYPES = {"f32": "float32", "f64": "float64", "complex128": "complex128"}


def run(settings: Settings) -> Iterator[Row]:
    n = settings.size(4096, 128)
    for label, dtype in DTYPES.items():
        if settings.wants(name := f"{n}³ {label}"):
            race = _race(settings, n, dtype, "numpy")
            yield race.row(name, 1.0, charted=True, note=_rates(race, n, dtype))

    if not machine.has_feature("avx2"):
        print("the AVX2 rows are skipped: this CPU has no AVX2")
        return
    for label, dtype in DTYPES.items():
        if settings.wants(name := f"{n}³ {label}, AVX2"):
            # OpenBLAS chooses its kernel as it loads, so both sides move to a new process.
            with (
                mock.patch.dict(os.environ, OPENBLAS_CORETYPE="Haswell"),
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
            ):
                race = child.submit(_race_avx2, settings, n, dtype).result()
            yield race.row(name, 0.95, charted=True, note=_rates(race, n, dtype))


def _race(settings: Settings, n: int, dtype: str, peer_name: str, **options: Any) -> Race:
    a, b = (random_array((n, n), seed, dtype) for seed in range(2))
    return race_calls(
        settings,
        lambda: es.einsum("ik,kj->ij", a, b, **options),
        {peer_name: lambda: a @ b},
        fresh_bytes=2 * a.nbytes,
    )


def _race_avx2(settings: Settings, n: int, dtype: str) -> Race:
    if not (kernel := machine.openblas_kernel()).startswith("Haswell"):
        raise RuntimeError(f"OpenBLAS was asked for its Haswell kernel, but reports: {kernel}")
    return _race(settings, n, dtype, "OpenBLAS Haswell", backend="avx2")


def _rates(race: Race, n: int, dtype: str) -> str:
    gflop = (8 if dtype.startswith("complex") else 2) * n**3 / 1e9
    return f"best {gflop / min(race.ours):.0f} vs {gflop / min(race.peer):.0f} GFLOP/s"
