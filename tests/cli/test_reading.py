"""Files that other software wrote."""

import os
import shutil
import string

import h5py
import numpy as np
import pytest

from layouts import LAYOUTS, load, store
from references import DTYPES, SHARED_DATA, assert_close, assert_einsum, sample, shared_cases

LIBVERS = ["earliest", "latest"]

# In a recent file, these choose a fixed array, an extensible array or a B-tree as the index.
MAXSHAPES = {
    "fixed": lambda rows, columns: None,
    "fixed with room": lambda rows, columns: (rows + 17, columns + 9),
    "first unlimited": lambda rows, columns: (None, columns),
    "last unlimited": lambda rows, columns: (rows + 17, None),
    "both unlimited": lambda rows, columns: (None, None),
}


def assert_reads_as(cli, location, expected, least=False):
    cli.einsum("...", location, "-o", "copy.npy", "--overwrite", least=least)
    np.testing.assert_array_equal(load("copy.npy"), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(cli, rng, layout, least):
    a, b = sample(rng, (53, 67, 41)), sample(rng, (67, 5))
    np.save("b.npy", b)
    cli.einsum("ijk,jl->kli", store("a", a, layout, rng), "b.npy", "-o", "c.npy", least=least)
    assert_einsum(load("c.npy"), "ijk,jl->kli", a, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "layout", ["npy big-endian", "earliest contiguous", "latest chunked gzip big-endian user-block"]
)
def test_element_type(cli, rng, layout, dtype):
    values = sample(rng, (13, 11), dtype)
    if values.dtype.kind in "iu":
        values[0, :2] = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    location = store("a", values, layout, rng)
    assert_reads_as(cli, location, values)
    assert cli.arrays(location)[0]["dtype"] == dtype


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_npy_version(cli, rng, version):
    values = sample(rng, (3, 4))
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, values, version)
    assert_reads_as(cli, "a.npy", values)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("maxshape", MAXSHAPES)
@pytest.mark.parametrize("libver", LIBVERS)
def test_an_index_of_many_chunks_with_gaps(cli, rng, libver, maxshape, compression):
    shape = (201, 151)
    options = {"chunks": (2, 3), "maxshape": MAXSHAPES[maxshape](*shape), "fillvalue": -2.5}
    with h5py.File("a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("x", shape, "f8", compression=compression, **options)
        # The gap is wider than two pages of an index.
        dataset[:45] = sample(rng, (45, 151))
        dataset[150:, 20:] = sample(rng, (51, 131))
    assert_reads_as(cli, "a.h5:/x", load("a.h5:/x"), least=True)


def test_an_extensible_array_long_enough_to_be_paged(cli, rng):
    with h5py.File("a.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("x", (150_000,), "f4", chunks=(1,), maxshape=(None,))
        expected = np.zeros(dataset.shape, "f4")
        for start in [0, 70_000, 131_000, 134_100, 149_800]:
            box = slice(start, start + 200)
            dataset[box] = expected[box] = sample(rng, 200, "f4")
    assert_reads_as(cli, "a.h5:/x", expected)


@pytest.mark.parametrize("fill", [0, 0.75])
@pytest.mark.parametrize("chunks", [None, (16, 16)], ids=["contiguous", "chunked"])
@pytest.mark.parametrize("libver", LIBVERS)
def test_a_dataset_that_was_never_written(cli, libver, chunks, fill):
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.create_dataset("x", (40, 50), ">f8", chunks=chunks, fillvalue=fill)
    assert_reads_as(cli, "a.h5:/x", np.full((40, 50), fill))


@pytest.mark.parametrize("fill", [0, 0.75])
def test_a_product_with_absent_chunks(cli, rng, fill, least):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("x", (500, 500), "f8", chunks=(64, 64), fillvalue=fill)
        for row, column in [(0, 0), (128, 320), (320, 128), (436, 436)]:
            dataset[row : row + 64, column : column + 64] = sample(rng, (64, 64))
    cli.einsum("ik,kj->ij", "a.h5:/x", "a.h5:/x", "-o", "c.h5:/c", least=least)
    assert_close(load("c.h5:/c"), load("a.h5:/x") @ load("a.h5:/x"))


@pytest.mark.parametrize("libver", LIBVERS)
def test_a_dataset_that_shrank_and_grew(cli, rng, libver):
    with h5py.File("a.h5", "w", libver=libver) as file:
        values = sample(rng, (30, 30))
        dataset = file.create_dataset("x", data=values, chunks=(7, 7), maxshape=(None, None))
        dataset.resize((10, 25))
        dataset.resize((33, 26))
    assert_reads_as(cli, "a.h5:/x", load("a.h5:/x"))


@pytest.mark.parametrize(
    "name", ["/g/x", "g/x", "/hard", "/soft", "/g/relative", "/alias/x", "/external", "/far/x"]
)
@pytest.mark.parametrize("libver", LIBVERS)
def test_links(cli, rng, libver, name):
    os.mkdir("data")
    with h5py.File("data/other.h5", "w", libver=libver) as file:
        file.create_dataset("g/x", data=sample(rng, (9, 8)), chunks=(4, 4), compression="gzip")
    with h5py.File("data/a.h5", "w", libver=libver) as file:
        file["hard"] = file.create_dataset("g/x", data=sample(rng, (7, 6)), chunks=(4, 4))
        file["soft"] = h5py.SoftLink("/g/x")
        file["g/relative"] = h5py.SoftLink("x")
        file["alias"] = h5py.SoftLink("/g")
        file["external"] = h5py.ExternalLink("other.h5", "/g/x")
        file["far"] = h5py.ExternalLink("other.h5", "/g")
    assert_reads_as(cli, f"data/a.h5:{name}", load(f"data/a.h5:{name}"))


@pytest.mark.parametrize("track_order", [False, True])
@pytest.mark.parametrize("libver", LIBVERS)
def test_a_group_of_many_members(cli, libver, track_order):
    with h5py.File("a.h5", "w", libver=libver) as file:
        group = file.create_group("g", track_order=track_order)
        for number in range(700):
            group[f"member {number}"] = [number + 0.25]
    for number in [0, 9, 350, 699]:
        assert cli.printed("i->", f"a.h5:/g/member {number}") == number + 0.25
    assert len(cli.arrays("a.h5")) == 700


def test_the_only_array_needs_no_name(cli, rng):
    with h5py.File("a.h5", "w") as file:
        file["deep/down/x"] = values = sample(rng, (3, 4))
    assert_reads_as(cli, "a.h5", values)


@pytest.mark.parametrize("layout", ["npy", "latest contiguous"])
@pytest.mark.parametrize("path", ["no extension", "wrong.npy", "wrong.h5", "at 12:30.h5:x"])
def test_the_format_comes_from_the_content(cli, rng, layout, path):
    values = sample(rng, (3, 4))
    shutil.move(store("a", values, layout, rng).split(":")[0], path)
    assert_reads_as(cli, path, values)


def readable(entries):
    return [pytest.param(entry, id=f"{entry['file']}:{entry['dataset']}") for entry in entries]


@pytest.mark.parametrize("entry", shared_cases("files/index.json", readable))
def test_a_file_from_other_software(cli, entry):
    location = str(SHARED_DATA / "files" / entry["file"])
    location += f":/{entry['dataset']}" if entry["dataset"] else ""
    if "dimension without a variable" in entry["feature"]:
        assert "dimension" in cli.refusal("info", location)
        return
    [array] = cli.arrays(location)
    # The index has the values as they are stored, which only netCDF's attributes change.
    assert array["shape"] == entry["shape"]
    assert array["dtype"] == entry["dtype"] or "netCDF" in array["note"]
    if "sum_unpacked" in entry:
        cli.run("convert", location, "unpacked.npy")
        assert np.isnan(np.load("unpacked.npy")).sum() == entry["fill_count"]
        assert np.nansum(np.load("unpacked.npy")) == pytest.approx(entry["sum_unpacked"])

    shape = entry["shape"]
    labels = string.ascii_lowercase[: len(shape)]
    np.save("sum.npy", np.ones(shape))
    np.save("weighted.npy", (1.0 + np.arange(np.prod(shape, dtype=int)) % 7).reshape(shape))
    for key in ["sum", "weighted"]:
        got = cli.einsum(f"{labels},{labels}->", location, f"{key}.npy", "--raw")
        expected = complex(*np.atleast_1d(entry[key]))
        assert complex(got) == pytest.approx(expected, rel=1e-10, abs=1e-10)
