"""A product of block-sparse matrices from HDF5 to HDF5, against h5py and numpy with no limit."""

from collections.abc import Iterator

from benchmarks.commands import Einstream, H5pyPeer, Job, race_commands
from benchmarks.harness import MIB, Settings
from benchmarks.inputs import sparse_matrices
from benchmarks.rows import Row

STORED_SHARE = 0.1


def run(settings: Settings) -> Iterator[Row]:
    n, chunk, memory_mib = settings.size((8192, 512, 192), (1024, 64, 8))
    name = f"{n}² f64, a tenth of {chunk}² chunks stored"
    if not settings.wants(name):
        return
    source = sparse_matrices(settings, n, chunk, STORED_SHARE)
    job = Job("ik,kj->ij", source, ["A", "B"], result_chunks=(chunk, chunk))
    ours, peer = Einstream(job, memory_mib * MIB), H5pyPeer(job)
    race = race_commands(settings, ours, peer, "h5py + numpy, which skip nothing")
    yield race.row(name, 20.0, note=peer.rss_note())
    yield ours.rss_row(f"peak RSS in {memory_mib} MiB")
