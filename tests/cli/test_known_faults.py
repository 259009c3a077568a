"""Cases that other libraries got wrong, on every back end, with and without room."""

import os

import h5py
import numpy as np
import pytest

from expressions import KNOWN_FAULTS, MATRIX
from layouts import load, save_all
from references import MIB, least_budget


@pytest.mark.parametrize("name", KNOWN_FAULTS)
def test_expression(cli, name, backend, least):
    expr, operands, expected = KNOWN_FAULTS[name]
    np.save("out.npy", np.full(expected.shape, np.nan))
    flags = ["-o", "out.npy", "--overwrite", "--backend", backend]
    cli.einsum(expr, *save_all(operands), *flags, least=least)
    np.testing.assert_array_equal(load("out.npy"), expected, strict=True)


@pytest.mark.parametrize("prefix", ["", "./", "link-to-"])
@pytest.mark.parametrize("location", ["a.npy", "a.h5:/A"])
def test_the_output_is_an_input(cli, location, prefix, backend, least):
    np.save("a.npy", MATRIX)
    with h5py.File("a.h5", "w") as file:
        file["A"] = MATRIX
    for path in ["a.npy", "a.h5"]:
        os.symlink(path, f"link-to-{path}")
    flags = ["-o", prefix + location, "--overwrite", "--backend", backend]
    cli.einsum("ij,jk->ik", location, location, *flags, least=least)
    assert load(location).tolist() == [[7, 10], [15, 22]]
    assert load(prefix + location).tolist() == [[7, 10], [15, 22]]


@pytest.fixture(scope="module")
def large_chunks(tmp_path_factory):
    path = tmp_path_factory.mktemp("large-chunks") / "a.h5"
    values = np.random.default_rng(0).integers(0, 64, (2048, 2048)) / 16
    with h5py.File(path, "w") as file:
        file.create_dataset("A", data=values, chunks=(1024, 1024), compression=1)
    return f"{path}:/A", values.sum()


def test_decompression_is_within_the_budget(cli, large_chunks, backend, least):
    location, total = large_chunks
    job = ["ij->", location, "--threads", 8, "--backend", backend, "-o", "sum.npy"]
    budget = cli.least_budget(*job) if least else 24 * MIB
    if cli.least_budget(*job) > budget:
        assert least_budget(cli.refusal("einsum", *job, "--memory", budget)) > budget
    else:
        assert cli.peak_resident_bytes("einsum", *job, "--memory", budget) < budget + 32 * MIB
        assert load("sum.npy") == total


@pytest.mark.parametrize("compress", [[], ["--compress", "gzip"]], ids=["plain", "gzip"])
def test_writers_that_share_a_chunk_leave_no_holes(cli, compress, backend, least):
    values = np.arange(1.0, 901).reshape(30, 30)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("A", data=values, chunks=(1, 30))
    flags = ["--chunks", "7,7", *compress, "--threads", 8, "--backend", backend]
    for attempt in range(5):
        cli.einsum("ij->ji", "a.h5:/A", "-o", f"{attempt}.h5:/T", *flags, least=least)
        np.testing.assert_array_equal(load(f"{attempt}.h5:/T"), values.T)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_an_absent_chunk_is_its_fill_value(cli, libver, backend, least):
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.create_dataset("A", (4,), "f8", chunks=(2,), fillvalue=7)[:2] = [1, 2]
    assert cli.printed("i->", "a.h5:/A", "--backend", backend, least=least) == 17


def test_a_missing_virtual_source_is_an_error(cli, backend, least):
    with h5py.File("source.h5", "w") as file:
        file["x"] = [1.0, 2.0, 3.0]
    layout = h5py.VirtualLayout((3,), "f8")
    layout[:] = h5py.VirtualSource("source.h5", "x", (3,))
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    job = ["i->", "virtual.h5:/v", "--backend", backend]
    assert cli.printed(*job, least=least) == 6
    os.rename("source.h5", "moved.h5")
    assert "source.h5" in cli.refusal("einsum", *job)
