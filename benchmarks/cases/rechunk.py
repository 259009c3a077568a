"""From chunks of whole rows to chunks of whole columns under a budget, against peers with no limit.

Dask and tensorstore get each way of doing it that might be their best, and the fastest is compared.
"""

import functools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import h5py
import zarr

from benchmarks.commands import Command, Convert, DaskRechunk, Job, TensorstoreRechunk
from benchmarks.harness import MIB, Race, Settings, check_equal, race
from benchmarks.inputs import cached, row_chunks
from benchmarks.rows import Row

# Stored chunks in each of Dask's blocks. Larger blocks make fewer tasks: with one chunk
# in each, it takes six times as long.
BLOCK_CHUNKS = (4, 16)

PIECE_BYTES = 8 * MIB


def run(settings: Settings) -> Iterator[Row]:
    n, width, memory_mib = settings.size((16384, 64, 128), (1024, 16, 4))
    name = f"{n * n * 8 // MIB} MiB, rows to columns in {memory_mib} MiB"
    size_bytes = n * n * 8
    source = functools.cache(lambda: row_chunks(settings, n, width))
    job = functools.cache(lambda: Job("ij->ij", source(), ["A"], result_chunks=(n, width)))
    ours = functools.cache(lambda: Convert(job(), memory_mib * MIB))

    if settings.wants(f"{name}, Dask"):
        dask = {
            f"Dask to {store}, blocks of {count * width}": DaskRechunk(job(), count * width, suffix)
            for store, suffix in [("HDF5", ".h5"), ("Zarr", ".zarr")]
            for count in settings.size(BLOCK_CHUNKS, BLOCK_CHUNKS[-1:])
        }
        result = _race(settings, ours(), dask)
        best = dask[result.peer_name]
        yield result.row(f"{name}, Dask", 2.0, note=best.rss_note())
        synced = DaskRechunk(job(), best.block, best.suffix, syncs=True)
        result = _race(settings, ours(), {f"{result.peer_name}, synced": synced})
        yield result.row(f"{name}, both synced", 2.0)
    if settings.wants(row := f"{name}, tensorstore"):
        in_zarr = cached(source().with_suffix(".zarr"), functools.partial(_to_zarr, source()))
        tensorstore = {
            f"tensorstore, blocks of {block}": TensorstoreRechunk(job(), in_zarr, block)
            for block in (n // 4, n)
        }
        result = _race(settings, ours(), tensorstore)
        yield result.row(row, None, note=tensorstore[result.peer_name].rss_note())
    if settings.wants(row := f"{name}, the disk alone"):
        pieces = [os.urandom(PIECE_BYTES)] * (size_bytes // PIECE_BYTES)
        disk = {"writing and syncing as many bytes": lambda: _write(pieces, settings.data)}
        yield race(settings, ours(), disk, 2 * size_bytes).row(row, None)
    if settings.wants(row := f"{name}, a plain copy"):
        copy = {"copying and syncing the file": lambda: _write(_pieces(source()), settings.data)}
        yield race(settings, ours(), copy, 2 * size_bytes).row(row, 0.9)
        yield ours().rss_row("peak RSS")


def _race(settings: Settings, ours: Command, peers: Mapping[str, Command]) -> Race:
    ours()
    for peer_name, peer in peers.items():
        peer()
        check_equal(ours.sample, peer.sample, peer_name)
    fresh_bytes = max(peer.peak_rss_bytes for peer in peers.values()) + ours.result_bytes
    return race(settings, ours, peers, fresh_bytes)


def _to_zarr(source: Path, path: Path) -> None:
    with h5py.File(source) as file:
        zarr.create_array(path, data=file["A"][...], chunks=file["A"].chunks, compressors=None)


def _pieces(source: Path) -> Iterator[memoryview]:
    """Through a buffer, as a file system that shares blocks between files would not copy."""
    piece = bytearray(PIECE_BYTES)
    with source.open("rb", buffering=0) as file:
        while length := file.readinto(piece):
            yield memoryview(piece)[:length]


def _write(pieces: Iterable[bytes | memoryview], folder: Path) -> float:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.perf_counter()
        for piece in pieces:
            offset = file.tell()
            file.write(piece)
            # Starts the disk on this piece.
            os.posix_fadvise(file.fileno(), offset, len(piece), os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())
        return time.perf_counter() - start
