"""The four-index transform of real integrals under a budget, against h5py and opt_einsum."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py

from benchmarks.commands import Einstream, H5pyPeer, Job, race_commands
from benchmarks.harness import MIB, ROOT, Settings
from benchmarks.inputs import cached
from benchmarks.rows import Row, cost


def run(settings: Settings) -> Iterator[Row]:
    molecule = settings.size("benzene", "water")
    name = f"{molecule} transform in 128 MiB"
    if not settings.wants(name):
        return

    def make(path: Path) -> None:
        # In a process of its own, PySCF leaves no thread pools behind in this one.
        script = ROOT / "examples" / "integrals.py"
        subprocess.run([sys.executable, script, molecule, path], check=True)

    source = cached(settings.data / f"{molecule}.h5", make)
    with h5py.File(source) as file:
        integral_bytes = file["eri"].nbytes

    job = Job("pqrs,pi,qa,rj,sb->iajb", source, ["eri", "c_occ", "c_vir", "c_occ", "c_vir"])
    ours, peer = Einstream(job, 128 * MIB), H5pyPeer(job)
    race = race_commands(settings, ours, peer, "h5py + opt_einsum")
    yield race.row(name, 1.5, note=peer.rss_note())
    # The margin is for the coefficient matrices, which are read too.
    yield cost(
        "bytes read", "the integrals", ours.report["bytes_read"], integral_bytes, "bytes", 1.01
    )
    spilled_bytes = ours.report["bytes_written"] - ours.result_bytes
    yield cost("bytes spilled", "nothing", spilled_bytes, 0, "bytes", 0)
    yield ours.rss_row("peak RSS")
