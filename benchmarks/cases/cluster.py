"""One job on a local Dask cluster, and in shards one after another."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import einstream as es
import h5py
import numpy as np

from benchmarks.harness import MIB, Settings, Side, check_equal, race, sample
from benchmarks.inputs import matrices, sparse_matrices, torus
from benchmarks.rows import Row, cost

SHARDS = 8
WORKER_MIB = 2048


class _Dataset:
    """A matrix that Dask's workers open for themselves."""

    def __init__(self, path: Path, name: str, n: int) -> None:
        self.path, self.name, self.shape, self.dtype, self.ndim = (
            path,
            name,
            (n, n),
            np.dtype("f8"),
            2,
        )

    def __getitem__(self, box: Any) -> Any:
        with h5py.File(self.path) as file:
            return file[self.name][box]


def _side(out: Path, work: Callable[[], object], samples: list[Any]) -> Side:
    def side() -> float:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        samples.append(sample(es.open(out)))
        check_equal(samples[-1], samples[0], "the first run")
        shutil.rmtree(out)
        return seconds

    return side


def _on_dask(settings: Settings, out: Path, source: Path, n: int) -> Iterator[Row]:
    job, samples = ("ik,kj->ij", f"{source}:/A", f"{source}:/B"), list[Any]()
    fresh_bytes = 2 * WORKER_MIB * MIB
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": WORKER_MIB * MIB}
    with (
        distributed.LocalCluster(
            **options, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        a, b = (da.from_array(_Dataset(source, name, n), n // 4, name=False) for name in "AB")
        plan = es.plan(*job, out=out, client=client)
        ours = _side(out, plan.run, samples)
        # The workers import what they need.
        es.einsum("i->", np.ones(2), client=client, scratch=out.parent)
        local = _side(
            out, lambda: es.einsum(*job, out=out, threads=2, memory=WORKER_MIB * MIB), samples
        )
        yield race(settings, ours, {"one run on two threads": local}, fresh_bytes).row(
            "two workers", 0.85
        )
        assert plan.report
        yield cost(
            "a worker's memory",
            "its budget",
            plan.report["peak_memory"],
            WORKER_MIB * MIB / 2,
            "bytes",
            1.0,
        )
        peer = _side(out, lambda: (a @ b).to_zarr(str(out)), samples)
        yield race(settings, ours, {"dask.array": peer}, fresh_bytes).row(
            "two workers, against Dask", 1.3
        )


def _in_turn(
    settings: Settings, name: str, out: Path, job: list[Any], target: float | None
) -> Iterator[Row]:
    samples, times = list[Any](), list[list[float]]()

    def shards() -> None:
        times.append([])
        for index in range(SHARDS):
            start = time.perf_counter()
            es.einsum(*job, out=out, shard=(index, SHARDS), memory="1GiB")
            times[-1].append(time.perf_counter() - start)

    whole = _side(out, lambda: es.einsum(*job, out=out, memory="1GiB"), samples)
    result = race(settings, _side(out, shards, samples), {"unsharded": whole}, 0)
    ours, peer = statistics.median(result.ours), statistics.median(result.peer)
    yield cost(f"{name}, {SHARDS} shards in turn", "unsharded", ours, peer, "seconds", target)
    each = [min(own) for own in zip(*times)]
    yield cost(
        f"{name}, the slowest", "their mean", max(each), statistics.mean(each), "seconds", target
    )


def run(settings: Settings) -> Iterator[Row]:
    n, chunk = settings.size((8192, 512), (768, 64))
    dense, sparse = matrices(settings, n), sparse_matrices(settings, n, chunk, 0.1)
    with tempfile.TemporaryDirectory(dir=settings.data) as folder:
        out = Path(folder, "c.zarr")
        if settings.wants("two workers"):
            yield from _on_dask(settings, out, dense, n)
        for name, job, target in [
            ("dense", ["ik,kj->ij", f"{dense}:/A", f"{dense}:/B"], 1.15),
            ("block-sparse", ["ik,kj->ij", f"{sparse}:/A", f"{sparse}:/B"], None),
            ("network", torus(4, settings.size(8, 3)), None),
        ]:
            if settings.wants(name):
                yield from _in_turn(settings, name, out, job, target)
