"""`einstream info`, `demo` and the help."""

import json
import os

import h5py
import numpy as np
import pytest

from references import sample


@pytest.fixture
def three_arrays(rng):
    with h5py.File("a.h5", "w") as file:
        file["plain"] = sample(rng, (3, 4), ">i2")
        values = sample(rng, (20, 30), "f4")
        file.create_dataset("g/packed", data=values, chunks=(7, 9), compression=4, shuffle=True)
        file.create_dataset("g/sparse", (40, 10), "c16", chunks=(10, 10))[:10] = 0.5j


def test_npy(cli, rng):
    np.save("a.npy", sample(rng, (5, 6, 7), "float32"))
    info = json.loads(cli.run("info", "a.npy", "--json"))
    assert "schema" in info
    [array] = info["arrays"]
    assert array["format"].lower() == "npy"
    assert (array["location"], array["name"]) == ("a.npy", None)
    assert (array["shape"], array["dtype"]) == ([5, 6, 7], "float32")
    assert (array["chunks"], array["compression"], array["stored_share"]) == (None, [], 1)


@pytest.mark.usefixtures("three_arrays")
def test_hdf5(cli):
    arrays = {array["name"]: array for array in cli.arrays("a.h5")}
    keys = ["shape", "dtype", "chunks", "stored_share"]
    assert {name: [array[key] for key in keys] for name, array in arrays.items()} == {
        "/plain": [[3, 4], "int16", None, 1],
        "/g/packed": [[20, 30], "float32", [7, 9], 1],
        "/g/sparse": [[40, 10], "complex128", [10, 10], 0.25],
    }
    assert sorted(arrays["/g/packed"]["compression"]) == ["gzip", "shuffle"]
    for array in arrays.values():
        assert array["format"].lower() == "hdf5"
        assert cli.arrays(array["location"]) == [array]


@pytest.mark.usefixtures("three_arrays")
def test_text(cli):
    text = cli.run("info", "a.h5")
    assert all(word in text for word in ["/plain", "/g/packed", "/g/sparse", "gzip"]), text


def test_help_lists_the_commands(cli):
    text = cli.run("--help")
    assert all(command in text for command in ["einsum", "plan", "info", "demo"]), text


def test_demo_reports_and_cleans_up(cli):
    text = cli.run("demo").lower()
    assert "memory" in text
    assert "flop" in text
    assert os.listdir() == []


def test_demo_takes_no_accuracy_from_the_configuration(cli, monkeypatch):
    monkeypatch.setenv("EINSTREAM_PRECISION", "bf16")
    assert json.loads(cli.run("demo", "--basis", 16, "--json"))["passed"]
