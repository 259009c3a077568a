"""A run that is killed loses nothing, and shows no partial result."""

import os
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from command import TIMEOUT_SECONDS
from layouts import load
from references import MIB, folder_contents, sample


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    """A product whose first tiles are written long before its last."""
    path = tmp_path_factory.mktemp("long") / "a.npy"
    np.save(path, sample(np.random.default_rng(0), (8192, 512), "float32"))
    return ["ik,jk->ij", path, path, "--backend", "scalar", "--threads", 1, "--memory", "4MiB"]


def wait_until_writing(process, aside):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (aside.exists() and aside.stat().st_blocks * 512 > MIB):
        assert process.poll() is None, "the run ended before it could be killed"
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("output", ["new.npy", "old.npy", "new.h5:/C", "old.h5:/C", "old.h5:/A"])
def test_kill(cli, rng, long_job, output):
    values = sample(rng, (5, 4))
    np.save("old.npy", values)
    with h5py.File("old.h5", "w") as file:
        file["A"] = file["B"] = values
    before = folder_contents(".")
    aside = Path(f".{output.split(':')[0]}.einstream-part")

    with subprocess.Popen(cli.line("einsum", *long_job, "-o", output, "--overwrite")) as process:
        try:
            wait_until_writing(process, aside)
        finally:
            process.kill()
    assert set(os.listdir()) <= {*before, aside.name}
    assert {name: Path(name).read_bytes() for name in before} == before

    # What the dead run left does not hinder the next, which clears it away.
    cli.einsum("ij->ji", "old.npy", "-o", output, "--overwrite")
    np.testing.assert_array_equal(load(output), values.T)
    np.testing.assert_array_equal(load("old.h5:/B"), values)
    assert not aside.exists()
