"""A product from HDF5 to HDF5 under a budget, against h5py and numpy with no limit."""

import math
from collections.abc import Iterator

from benchmarks.commands import Einstream, H5pyPeer, Job, race_commands
from benchmarks.harness import MIB, Settings
from benchmarks.inputs import matrices
from benchmarks.rows import Row, cost


def reads_row(name: str, ours: Einstream, n: int) -> Row:
    """Bytes read by an n³ product, over the 2mnk/√S elements that a budget of S calls for."""
    bound_bytes = 8 * 2 * n**3 / math.sqrt(ours.memory_bytes / 8)
    return cost(name, "2mnk/√S", ours.report["bytes_read"], bound_bytes, "bytes", 1.5)


def run(settings: Settings) -> Iterator[Row]:
    n, memory_mib = settings.size((8192, 192), (768, 8))
    for cache in ("warm", "cold"):
        name = f"{n}² f64 in {memory_mib} MiB, {cache} cache"
        if not settings.wants(name):
            continue
        job = Job("ik,kj->ij", matrices(settings, n), ["A", "B"], cold_cache=cache == "cold")
        ours, peer = Einstream(job, memory_mib * MIB), H5pyPeer(job)
        race = race_commands(settings, ours, peer, "h5py + numpy")
        yield race.row(name, 1.0, note=peer.rss_note())
        yield reads_row(f"bytes read, {cache} cache", ours, n)
        yield ours.rss_row(f"peak RSS, {cache} cache")
