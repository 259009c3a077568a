"""Large products in memory, against the better of numpy's OpenBLAS and MKL."""

import math
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import einstream as es

from benchmarks import machine, mkl_peer
from benchmarks.harness import Call, Race, Settings, race_calls
from benchmarks.inputs import random_array
from benchmarks.rows import Row

DTYPES = {"f32": "float32", "f64": "float64", "complex128": "complex128"}

# Rows, columns and depth.
Shape = tuple[int, int, int]
UNEVEN: list[Shape] = [(2000, 2000, 2000), (3001, 2999, 3003), (2000, 4096, 3000)]


def run(settings: Settings) -> Iterator[Row]:
    n = settings.size(4096, 128)
    if not mkl_peer.is_available():
        print("MKL is not installed, so OpenBLAS is the only peer")
    cube = (n, n, n)
    for shape in [cube, *settings.size(UNEVEN, [(65, 63, 67)])]:
        size = f"{n}³" if shape == cube else "×".join(map(str, shape))
        for label, dtype in DTYPES.items():
            if settings.wants(name := f"{size} {label}"):
                race = _race(settings, shape, dtype, "numpy", with_mkl=mkl_peer.is_available())
                yield race.row(name, 1.0, note=_rates(race, shape, dtype))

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
            yield race.row(name, 0.95, note=_rates(race, cube, dtype))


def _race(
    settings: Settings, shape: Shape, dtype: str, peer_name: str, *, with_mkl: bool, **options: Any
) -> Race:
    rows, columns, depth = shape
    a, b = random_array((rows, depth), 0, dtype), random_array((depth, columns), 1, dtype)
    peers: dict[str, Call] = {peer_name: lambda: a @ b}
    if with_mkl:
        peers["MKL"] = lambda: mkl_peer.matmul(a, b)
    return race_calls(
        settings, lambda: es.einsum("ik,kj->ij", a, b, **options), peers, fresh_bytes=2 * a.nbytes
    )


def _race_avx2(settings: Settings, n: int, dtype: str) -> Race:
    if not (kernel := machine.openblas_kernel()).startswith("Haswell"):
        raise RuntimeError(f"OpenBLAS was asked for its Haswell kernel, but reports: {kernel}")
    return _race(settings, (n, n, n), dtype, "OpenBLAS Haswell", with_mkl=False, backend="avx2")


def _rates(race: Race, shape: Shape, dtype: str) -> str:
    gflop = (8 if dtype.startswith("complex") else 2) * math.prod(shape) / 1e9
    return f"best {gflop / min(race.ours):.0f} vs {gflop / min(race.peer):.0f} GFLOP/s"
