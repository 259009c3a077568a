"""HDF5 datasets whose data is elsewhere, that can grow, or that share a crowded file."""

import json
import os
import resource

import h5py
import numpy as np
import pytest

VALUES = np.arange(36).reshape(6, 6) / 4


def make_virtual(path, source, name, shape=VALUES.shape):
    layout = h5py.VirtualLayout(shape, "f8")
    layout[...] = h5py.VirtualSource(source, name, shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("V", layout)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(None, 6), (None, None)], ids=str)
def test_beta_keeps_the_shape_and_fill_of_a_resizable_dataset(cli, libver, maxshape):
    np.save("a.npy", VALUES)
    with h5py.File("c.h5", "w", libver=libver) as file:
        file.create_dataset("C", data=VALUES, chunks=(4, 4), maxshape=maxshape, fillvalue=7.5)
    cli.run("einsum", "ij->ji", "a.npy", "-o", "c.h5:/C", "--beta", "1")
    with h5py.File("c.h5", "r+") as file:
        np.testing.assert_array_equal(file["C"], VALUES + VALUES.T)
        file["C"].resize(8, axis=0)
        assert (file["C"][6:] == 7.5).all()


def test_beta_keeps_fortran_order(cli):
    np.save("c.npy", np.asfortranarray(VALUES))
    cli.run("einsum", "ij->ji", "c.npy", "-o", "c.npy", "--beta", "2")
    assert np.load("c.npy").flags.f_contiguous
    np.testing.assert_array_equal(np.load("c.npy"), VALUES.T + 2 * VALUES)


def test_a_missing_source_is_found_through_two_virtual_datasets(cli):
    with h5py.File("source.h5", "w") as file:
        file.create_dataset("A", data=VALUES, chunks=(6, 1), compression="gzip")
    make_virtual("inner.h5", "source.h5", "A")
    make_virtual("outer.h5", "inner.h5", "V")
    assert json.loads(cli.run("einsum", "ij->i", "outer.h5")) == VALUES.sum(1).tolist()
    os.remove("source.h5")
    assert "source.h5" in cli.refusal("einsum", "ij->", "outer.h5")


def test_a_short_external_file_is_an_error(cli):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("A", data=VALUES, external=[("raw.bin", 0, VALUES.nbytes)])
    assert json.loads(cli.run("einsum", "ij->", "a.h5")) == VALUES.sum()
    os.truncate("raw.bin", 100)
    assert "raw.bin is truncated" in cli.refusal("einsum", "ij->", "a.h5")


def test_absent_chunks_are_not_summed(cli):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("A", (10**5, 10**5), "f8", chunks=(10, 10))[54321, 12345] = 1.5
    total = cli.run("einsum", "ij->", "a.h5", "--memory", "64MiB", "--report", "run.json")
    with open("run.json") as file:
        assert (json.loads(total), json.load(file)["flops"] < 1e8) == (1.5, True)


def test_the_budget_covers_the_catalogue_of_a_crowded_file(cli):
    with h5py.File("a.h5", "w") as file:
        for number in range(3000):
            file[f"d{number}"] = [0.5, 1.5]
    assert "--memory" in cli.refusal("einsum", "i", "a.h5:d1", "-o", "a.h5:n", "--memory", "2MiB")


def test_a_file_size_limit_is_an_error_that_leaves_nothing(cli):
    np.save("a.npy", np.full((300, 300), 0.5))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    assert "c.npy" in cli.refusal("einsum", "ij->ji", "a.npy", "-o", "c.npy", preexec_fn=limit)
    assert os.listdir() == ["a.npy"]


def test_the_least_budget_for_a_printed_result_works(cli):
    np.save("a.npy", np.full((700, 700), 0.5))
    least = cli.refusal("einsum", "ii->", "a.npy", "--memory", "1").split("--memory ")[1].split()
    assert json.loads(cli.run("einsum", "ii->", "a.npy", "--memory", least[0])) == 350
