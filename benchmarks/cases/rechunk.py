"""From chunks of whole rows to chunks of whole columns under a budget, against Dask with no limit.

Dask gets each way of doing it that might be its best, and the fastest is compared.
"""

from collections.abc import Iterator

from benchmarks.commands import Convert, DaskRechunk, Job
from benchmarks.harness import MIB, Settings, check_equal, race
from benchmarks.inputs import row_chunks
from benchmarks.rows import Row

# Stored chunks in each of Dask's blocks. Larger blocks make fewer tasks.
BLOCK_CHUNKS = (1, 4, 16)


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
    yield ours.rss_row("peak RSS")
