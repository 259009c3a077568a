"""A product of dense matrices whose entries decay, under a tolerance, against h5py and numpy."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import einstream as es
import h5py
import numpy as np

from benchmarks.harness import MIB, Settings, checked_error, race
from benchmarks.inputs import cached
from benchmarks.rows import Row

RTOL = 1e-8
DECAY_LENGTH = 20
NOISE = 1e-14
SLAB_ROWS = 256


def run(settings: Settings) -> Iterator[Row]:
    n, memory_mib = settings.size((8192, 192), (1024, 8))
    name = f"{n}² f64 that decays, rtol {RTOL:g}, {memory_mib} MiB"
    if not settings.wants(name):
        return
    source = cached(settings.data / f"decaying-{n}.h5", lambda path: make(path, n))
    our_result, peer_result = (settings.data / f"screening-{side}.h5" for side in ("ours", "peer"))
    report = settings.data / "screening-report.json"

    def ours() -> float:
        our_result.unlink(missing_ok=True)
        start = time.perf_counter()
        operands = (f"{source}:/A", f"{source}:/B")
        options = {"rtol": RTOL, "memory": memory_mib * MIB, "report": report}
        es.einsum("ik,kj->ij", *operands, out=f"{our_result}:/C", **options)
        return time.perf_counter() - start

    def peer() -> float:
        peer_result.unlink(missing_ok=True)
        start = time.perf_counter()
        with h5py.File(source) as file, h5py.File(peer_result, "w") as result:
            result["C"] = file["A"][:] @ file["B"][:]
        return time.perf_counter() - start

    ours(), peer()
    with h5py.File(our_result) as found, h5py.File(peer_result) as exact:
        error = checked_error(found["C"][:], exact["C"][:], RTOL, "einstream")
    share = json.loads(report.read_text())["flops"] / (2 * n**3)
    raced = race(settings, ours, {"h5py + numpy": peer}, 3 * 8 * n * n)
    note = f"{share:.1%} of the flops, error {error:.0e}; the peer leaves out nothing"
    yield raced.row(name, 5.0, note=note)
    for path in (our_result, peer_result):
        path.unlink()


def make(path: Path, n: int) -> None:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name in "AB":
            matrix = file.create_dataset(name, (n, n), "f8")
            for start in range(0, n, SLAB_ROWS):
                distance = abs(np.arange(start, start + SLAB_ROWS)[:, None] - np.arange(n))
                size = np.exp(-distance / DECAY_LENGTH) + NOISE
                matrix[start : start + SLAB_ROWS] = size * rng.standard_normal(size.shape)
