"""How well five kinds of job use all cores: the time on one core over that on all, per thread."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import einstream as es
import numpy as np
import zarr

from benchmarks import machine
from benchmarks.harness import Array, Settings, check_equal, sample, timed
from benchmarks.inputs import cached, random_array, torus
from benchmarks.rows import Row

# Runs on so many threads.
Job = Callable[[int], Array]


def _product(settings: Settings) -> Job:
    a, b = (random_array((settings.size(8192, 256),) * 2, seed) for seed in range(2))
    return lambda threads: es.matmul(a, b, threads=threads)


def _batch(settings: Settings) -> Job:
    a, b = (random_array(settings.size((500, 256, 256), (9, 32, 32)), seed) for seed in range(2))
    return lambda threads: es.matmul(a, b, threads=threads)


def _transform(settings: Settings) -> Job:
    """Noise in the shapes of benzene in cc-pVDZ, from a file in the page cache."""
    n, occupied = settings.size((114, 21), (12, 3))

    def make(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, random_array((n,) * 4, 0))

    integrals = cached(settings.data / f"integrals-{n}.npy", make)
    orbitals = [random_array((n, occupied), 1), random_array((n, n - occupied), 2)] * 2
    return lambda threads: es.einsum(
        "pqrs,pi,qa,rj,sb->iajb", integrals, *orbitals, memory="128MiB", threads=threads
    )


def _compressed_sum(memory: str, settings: Settings) -> Job:
    shape = settings.size((2190, 180, 360), (40, 18, 36))
    path = settings.data / f"temperatures-{shape[0]}.zarr"
    values = random_array(shape, 0, "float32").round(2)
    zarr.create_array(path, data=values, chunks=(10, *shape[1:]), overwrite=True)
    return lambda threads: es.einsum("tij->ij", path, memory=memory, threads=threads)


def _network(settings: Settings) -> Job:
    network = torus(4, settings.size(8, 3))
    return lambda threads: es.einsum(*network, memory="256MiB", threads=threads)


PRODUCT, BATCH, NETWORK = "8192³ f64 product", "500 products of 256³", "sliced 4×4 lattice"
JOBS: dict[str, Callable[[Settings], Job]] = {
    PRODUCT: _product,
    BATCH: _batch,
    "four-index transform in 128 MiB": _transform,
    "sum over a zstd Zarr array in 256 MiB": functools.partial(_compressed_sum, "256MiB"),
    # This has room for each of 128 threads to decode a chunk.
    "sum over a zstd Zarr array in 2 GiB": functools.partial(_compressed_sum, "2GiB"),
    NETWORK: _network,
}


def run(settings: Settings) -> Iterator[Row]:
    for name, prepare in JOBS.items():
        if settings.wants(name):
            yield _measure(settings, name, prepare(settings))


def one_core_seconds(job: Job) -> float:
    """The processor time of a run on one thread. Its I/O threads would get cores of their own."""
    start = time.process_time()
    job(1)
    return time.process_time() - start


def _measure(settings: Settings, name: str, job: Job) -> Row:
    threads = machine.threads()
    check_equal(sample(job(threads)), sample(job(1)), "one thread")
    sides = [timed(settings, lambda: job(threads)), lambda: one_core_seconds(job)]
    rounds = [[side() for side in sides] for _ in range(settings.pairs)]
    efficiencies = [alone / together / threads for together, alone in rounds]
    together, alone = map(statistics.median, zip(*rounds, strict=True))
    return Row(
        name,
        f"one core's time over {threads}",
        ours=together,
        peer=alone / threads,
        ratio=statistics.median(efficiencies),
        spread=(min(efficiencies), max(efficiencies)),
        note=f"{alone / together:.1f} times as fast as one core",
    )
