"""From chunks of whole rows to chunks of whole columns under a budget, against Dask with no limit.

Dask gets each way of doing it that might be its best, and the fastest is compared.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import Convert, DaskRechunk, Job
from benchmarks.harness import MIB, Settings, check_equal, race
from benchmarks.inputs import row_chunks
from benchmarks.rows import Row

# Stored chunks in each of Dask's blocks. Larger blocks make fewer tasks: with one chunk
# in each, it takes six times as long.
BLOCK_CHUNKS = (4, 16)


def run(settings: Settings) -> Iterator[Row]:
    n, width, memory_mib = settings.size((16384, 64, 128), (1024, 16, 4))
    name = f"{n * n * 8 // MIB} MiB, rows to columns in {memory_mib} MiB"
    if not settings.wants(name):
        return
    job = Job("ij->ij", row_chunks(settings, n, width), ["A"], result_chunks=(n, width))
    ours = Convert(job, memory_mib * MIB)
    peers = {
        f"Dask to {store}, blocks of {count * width}": DaskRechunk(job, count * width, suffix)
        for store, suffix in [("HDF5", ".h5"), ("Zarr", ".zarr")]
        for count in settings.size(BLOCK_CHUNKS, BLOCK_CHUNKS[-1:])
    }
    ours()
    for peer_name, peer in peers.items():
        peer()
        check_equal(ours.sample, peer.sample, peer_name)
    fresh_bytes = max(peer.peak_rss_bytes for peer in peers.values()) + ours.result_bytes
    result = race(settings, ours, peers, fresh_bytes)
    yield result.row(name, 2.0, charted=True, note=peers[result.peer_name].rss_note())
    best = peers[result.peer_name]
    synced = {f"{result.peer_name}, synced": DaskRechunk(job, best.block, best.suffix, syncs=True)}
    yield race(settings, ours, synced, fresh_bytes).row(f"{name}, both synced", 2.0)
    disk = {"writing and syncing as many bytes": lambda: _write(settings.data, ours.result_bytes)}
    yield race(settings, ours, disk, fresh_bytes).row(f"{name}, the disk alone", None)
    source = row_chunks(settings, n, width)
    copy = {"copying and syncing the file": lambda: _copy(source, settings.data)}
    yield race(settings, ours, copy, fresh_bytes).row(f"{name}, a plain copy", 0.9)
    yield ours.rss_row("peak RSS")


def _write(folder: Path, size_bytes: int) -> float:
    piece = os.urandom(8 * MIB)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.perf_counter()
        for offset in range(0, size_bytes, len(piece)):
            file.write(piece)
            # Starts the disk on this piece.
            os.posix_fadvise(file.fileno(), offset, len(piece), os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())
        return time.perf_counter() - start


def _copy(source: Path, folder: Path) -> float:
    """Copies through a buffer, as a file system that shares blocks between files would not."""
    piece = bytearray(8 * MIB)
    with (
        source.open("rb", buffering=0) as old,
        tempfile.TemporaryFile(dir=folder, buffering=0) as new,
    ):
        start = time.perf_counter()
        while length := old.readinto(piece):
            new.write(memoryview(piece)[:length])
            os.posix_fadvise(new.fileno(), new.tell() - length, length, os.POSIX_FADV_DONTNEED)
        os.fsync(new.fileno())
        return time.perf_counter() - start
