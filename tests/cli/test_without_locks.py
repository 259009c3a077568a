"""Shards on a file system where `flock` fails, or locks nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from references import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes LD_PRELOAD and /proc")

GRID = np.arange(1.0, 401).reshape(20, 20)


def load(path):
    if path.endswith("zarr"):
        return zarr.open_array(path)[:]
    with h5py.File(path) as file:
        return file["result"][:]


@pytest.fixture(scope="module", params=["noflock", "localflock"])
def lustre(request, tmp_path_factory):
    """The environment of a process on such a file system."""
    library = tmp_path_factory.mktemp("shim") / "no_locks.so"
    flags = ["-DLOCAL"] if request.param == "localflock" else []
    source = ROOT / "tests" / "no_locks.c"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", library, "-ldl"], check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


@pytest.mark.parametrize("out", ["c.zarr", "c.h5"])
def test_shards_that_end_together_merge_once(cli, lustre, out):
    np.save("a.npy", GRID)
    cli.run("convert", "a.npy", out, "--chunks", "2,2")
    for times in (2, 3, 4):
        os.utime("a.npy", (times, times))
        job = cli.line("einsum", "ij->ij", "a.npy", "-o", out, "--beta", 1, "--shard")
        shards = [subprocess.Popen([*job, f"{index % 3}/3"], env=lustre) for index in range(5)]
        assert [shard.wait(120) for shard in shards] == [0] * 5
        np.testing.assert_array_equal(load(out), times * GRID)


def test_a_dead_merger_is_replaced(cli, lustre):
    np.save("a.npy", GRID)
    job = ["einsum", "ij->ij", "a.npy", "-o", "c.h5", "--chunks", "2,2", "--shard"]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as merger:
        process = {
            "machine": f"{boot} {os.readlink('/proc/self/ns/pid')}",
            "number": merger.pid,
            "start": int(Path(f"/proc/{merger.pid}/stat").read_text().split()[21]),
        }
        lease = {"token": 1, "process": process, "count": 0}
        Path(".c.h5.einstream-lease").write_text(json.dumps(lease))
        for shard in ("0/2", "1/2"):
            cli.run(*job, shard, env=lustre)
        assert not os.path.exists("c.h5")
    cli.run(*job, "0/2", env=lustre)
    np.testing.assert_array_equal(load("c.h5"), GRID)
    assert sorted(os.listdir()) == ["a.npy", "c.h5"]
