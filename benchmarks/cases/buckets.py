"""Arrays in a bucket of MinIO on loopback, behind a proxy that delays each request.

The server and the proxy take their share of the processors from every side alike.
"""

import json
import math
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import zarr

from benchmarks.commands import RSS_ALLOWANCE_BYTES, launch, program
from benchmarks.harness import MIB, Settings, check_equal, race, sample, sample_axis
from benchmarks.inputs import random_array
from benchmarks.rows import Row, cost, quantity
from tests import servers

DELAY_SECONDS = 0.05

# Of float64, so 1 MiB.
CHUNK = (256, 512)

# Each peer's settings that might be its best: the rows of a block, and the requests in flight.
PEERS = {
    "tensorstore": (1.0, [(256, 64), (256, 128), (1024, 256)]),
    "xarray": (2.0, [(256, 64), (1024, 128)]),
}


class Run:
    """A command, as a side that keeps its highest peak resident size and what it printed last."""

    def __init__(self, port: int, *command: str | Path) -> None:
        self.port = port
        self.command = command
        self.peak_rss_bytes = 0
        self.printed = ""

    def __call__(self) -> float:
        os.environ["EINSTREAM_STORAGE_OPTIONS"] = json.dumps(servers.options_for(self.port))
        seconds, rss_bytes, self.printed = launch(*self.command)
        self.peak_rss_bytes = max(self.peak_rss_bytes, rss_bytes)
        return seconds

    def rss_row(self, name: str, memory_bytes: int) -> Row:
        promise = memory_bytes + RSS_ALLOWANCE_BYTES
        return cost(name, "budget + 32 MiB", self.peak_rss_bytes, promise, "bytes", 1.0)


class PeerSum(Run):
    """A peer, which times itself."""

    def __call__(self) -> float:
        super().__call__()
        seconds, self.printed = self.printed.split(",")
        return float(seconds)


def run(settings: Settings) -> Iterator[Row]:
    if not os.environ.get("MINIO"):
        print("skipped: set MINIO to the path of MinIO's server (conda-forge: minio-server)")
        return
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory(dir=settings.data) as folder,
        chdir(folder),
        servers.s3_server(folder) as port,
        servers.Proxy(port) as proxy,
    ):
        proxy.delay = DELAY_SECONDS
        bucket = servers.Bucket(port, "bench")
        yield from _sums(settings, bucket, proxy.port)
        yield from _products(settings, bucket, {"": port, ", 50 ms": proxy.port})


def _sums(settings: Settings, bucket: servers.Bucket, port: int) -> Iterator[Row]:
    shape, memory_bytes = settings.size(((16384, 8192), 128 * MIB), ((2048, 1024), 16 * MIB))
    job = f"sum of {math.prod(shape) * 8 // MIB} MiB, 50 ms"
    libraries = [library for library in PEERS if settings.wants(f"{job}, {library}")]
    if not libraries:
        return
    values = random_array(shape, 0)
    group = zarr.create_group("sum.zarr")
    group.create_array("a", data=values, chunks=CHUNK, compressors=None, dimension_names=["y", "x"])
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata("sum.zarr")
    exact = values.sum()
    del values
    url = bucket.upload("sum.zarr")
    shutil.rmtree("sum.zarr")
    ours = Run(port, program(), "einsum", "ij->", f"{url}:/a", f"--memory={memory_bytes}")
    script = Path(__file__).parent.parent / "bucket_peer.py"
    for library in libraries:
        target, choices = PEERS[library]
        peers = {
            f"{library}, blocks of {rows} rows, {in_flight} requests": PeerSum(
                port, sys.executable, script, library, bucket.name, "sum.zarr", rows, in_flight
            )
            for rows, in_flight in choices
        }
        for name, side in {"einstream": ours, **peers}.items():
            side()
            if not math.isclose(float(side.printed), exact, rel_tol=1e-9):
                raise AssertionError(f"{name} gives {side.printed}, not {exact}")
        result = race(settings, ours, peers, memory_bytes)
        peer_bytes = quantity(peers[result.peer_name].peak_rss_bytes, "bytes")
        yield result.row(f"{job}, {library}", target, note=f"its peak RSS {peer_bytes}")
    yield ours.rss_row("peak RSS of the sum", memory_bytes)


def _products(settings: Settings, bucket: servers.Bucket, ports: dict[str, int]) -> Iterator[Row]:
    n, memory_bytes = settings.size((8192, 192 * MIB), (1024, 24 * MIB))
    rows = {f"{n}² product, bucket to bucket{delay}": port for delay, port in ports.items()}
    if not any(map(settings.wants, rows)):
        return
    a, b = (random_array((n, n), seed) for seed in range(2))
    picked = sample_axis(n, rank=2)
    exact = a[picked] @ b[:, picked]
    for name, values in [("a.zarr", a), ("b.zarr", b)]:
        zarr.create_array(name, data=values, chunks=(512, 512), compressors=None)
        bucket.upload(name)
    del a, b, values

    def product(port: int, folder: str) -> Run:
        operands = [f"{folder}/a.zarr", f"{folder}/b.zarr", f"--out={folder}/c.zarr"]
        options = ["--overwrite", "--chunks=512,512", f"--memory={memory_bytes}"]
        return Run(port, program(), "einsum", "ik,kj->ij", *operands, *options)

    for name, port in rows.items():
        if not settings.wants(name):
            continue
        ours, local = product(port, bucket.url), product(port, ".")
        ours()
        local()
        for path in (bucket.download("c.zarr", "copy"), "c.zarr"):
            check_equal(sample(zarr.open_array(path, mode="r")), exact, "numpy")
        shutil.rmtree("copy")
        yield race(settings, ours, {"local files": local}, memory_bytes).cost_row(name, 1.25)
        yield ours.rss_row("its peak RSS", memory_bytes)
