"""A job reads one version of each array, and counts as done only if that is known."""

import os
import pickle

import dask.array
import h5py
import numpy as np
import pytest
import zarr

import einstream as es

LOCATIONS = ["a.npy", "a.h5:/x", "a.zarr"]


def save(location, values):
    """Writes in place, as other programs do."""
    if location.endswith("npy"):
        np.save(location, values)
    elif location.endswith("zarr"):
        if not os.path.exists(location):
            zarr.create_array(location, shape=values.shape, dtype="f8", chunks=(2, 2))
        zarr.open_array(location)[...] = values
    else:
        with h5py.File(location.partition(":")[0], "a") as file:
            dataset = file.require_dataset("x", values.shape, "f8", chunks=(2, 2))
            for corner in np.argwhere(values):
                dataset[tuple(corner)] = values[tuple(corner)]


def shards(*arguments, count=2, **options):
    return [es.einsum(*arguments, shard=(index, count), **options) for index in range(count)][-1]


@pytest.mark.parametrize("location", LOCATIONS)
def test_a_tensor_follows_another_programs_writes(location):
    save(location, np.diag([1.0, 1, 0, 0]))
    total = (es.open(location) * 2).sum()
    assert float(total) == 4
    for value in (2.0, 3.0):
        save(location, np.full((4, 4), value))
        assert float(total) == 32 * value


@pytest.mark.parametrize("location", LOCATIONS)
def test_a_tensor_is_one_version_after_our_own_overwrite(location):
    save(location, np.diag([1.0, 1, 0, 0]))
    tensor = es.open(location)
    es.open(np.full((4, 4), 2.0)).compute(location, overwrite=True)
    assert float(tensor.sum()) == (32 if location.endswith("zarr") else 2)


def test_a_tensor_says_that_its_shape_has_changed():
    np.save("a.npy", np.ones(3))
    tensor = es.open("a.npy")
    np.save("a.npy", np.ones(5))
    with pytest.raises(es.Error, match="has changed since it was opened"):
        tensor.compute()


@pytest.mark.parametrize("location", LOCATIONS)
def test_a_tensor_stays_where_it_was_opened(location, monkeypatch):
    save(location, np.ones((4, 4)))
    tensor = es.open(location)
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    save(location, np.full((4, 4), 7.0))
    assert float(tensor.sum()) == float(pickle.loads(pickle.dumps(tensor)).sum()) == 16


@pytest.mark.parametrize("location", LOCATIONS)
def test_an_input_that_changes_during_a_run_fails_it(location):
    save(location, np.ones((4, 4)))

    def meddle(box):
        os.utime(location.partition(":")[0] + ("/c/0/0" if "zarr" in location else ""), (1, 1))
        return np.ones((4, 4))[box]

    with pytest.raises(OSError, match="has changed since") as failure:
        es.einsum("ij,jk->ik", location, es.from_function(meddle, (4, 4), "f8"), out="c.npy")
    assert "resume" not in str(failure.value)
    assert not [name for name in os.listdir() if "c.npy" in name]


def test_the_blocks_of_a_dask_array_are_of_one_version():
    np.save("a.npy", np.ones((4, 4)))
    blocks = es.open("a.npy").to_dask((2, 4))
    np.save("a.npy", np.full((4, 4), 2.0))
    os.utime("a.npy", (1, 1))
    with pytest.raises(OSError, match="has changed since"):
        blocks.compute()


@pytest.mark.parametrize("libver", [None, "latest"])
def test_a_file_that_h5py_holds_gives_its_present_values(libver):
    with h5py.File("a.h5", "w", libver=libver) as file:
        for name in "xy":
            file.create_dataset(name, (4,), "f8", chunks=(2,))[:] = 1
        tensor = es.open("a.h5:/x")
        assert es.einsum("i,i->", "a.h5:/x", "a.h5:/y") == 4
        file["x"][2:] = 5
        assert float(tensor.sum()) == es.einsum("i,i->", "a.h5:/x", "a.h5:/y") == 12
        with pytest.raises(OSError, match="open for writing"):
            tensor.compute("a.h5:/z")


@pytest.mark.parametrize("out", ["c.npy", "c.h5:/c", "c.zarr"])
def test_setting_is_done_again_after_adding(out):
    np.save("a.npy", np.ones((4, 4)))
    for step in (10.0, 10.0, 100.0):
        shards("ij->ij", "a.npy", out=out, overwrite=True)
        assert (
            np.asarray(shards("ij->ij", np.full((4, 4), step), out=out, beta=1)) == 1 + step
        ).all()


@pytest.mark.parametrize("out", ["sum.npy", "sum.zarr", "sum.h5:/s"])
def test_no_number_of_resumed_additions_is_repeated(out):
    es.open(np.zeros(2)).compute(out)
    for _ in range(2):
        for step in range(60):
            es.einsum("i->i", np.array([1.0, step]), out=out, beta=1, resume=True)
        assert np.asarray(es.open(out)).tolist() == [60, 1770]


def test_additions_of_neighbours_are_repeated_only_if_those_change():
    with h5py.File("a.h5", "w") as file:
        file["sum"], file["a"], file["b"] = [0.0], [1.0], [10.0]

    def add_both():
        for name in "ab":
            es.einsum("i->i", f"a.h5:/{name}", out="a.h5:/sum", beta=1, resume=True)
        return float(es.open("a.h5:/sum"))

    assert add_both() == add_both() == 11
    es.open(np.array([100.0])).compute("a.h5:/b", overwrite=True)
    assert add_both() == add_both() == 111


def test_lost_receipts_are_not_taken_for_none():
    np.save("sum.npy", np.zeros(1))
    for step in range(50):
        es.einsum("i->i", np.array([1.0 + step]), out="sum.npy", beta=1)
    if not hasattr(os, "listxattr") or not os.listxattr("sum.npy"):
        pytest.skip("this file system has no extended attributes")
    os.remove(".sum.npy.einstream-receipts")
    with pytest.raises(ValueError, match="cannot tell whether"):
        es.einsum("i->i", np.array([1.0]), out="sum.npy", beta=1, resume=True)


def streamed(kind, values):
    if kind == "dask":
        return dask.array.from_array(values, chunks=200)
    return es.from_function(values.__getitem__, values.shape, "f8")


@pytest.mark.parametrize("kind", ["dask", "function"])
def test_a_streamed_operand_is_never_taken_for_the_last_one(kind):
    values = np.ones((400, 400))
    # An element that no sample holds.
    for value in (1.0, 2.0):
        values[399, 399] = value
        result = shards("ij->ij", streamed(kind, values), out="c.npy", overwrite=True)
        np.testing.assert_array_equal(result, values)


@pytest.mark.parametrize("kind", ["dask", "function"])
def test_a_resumed_addition_of_a_small_streamed_operand_goes_by_its_values(kind):
    values = np.ones((400, 400))
    np.save("c.npy", 0 * values)
    for value in (1.0, 1.0, 2.0, 2.0):
        values[399, 399] = value
        es.einsum("ij->ij", streamed(kind, values), out="c.npy", beta=1, resume=True)
    assert np.load("c.npy")[399, 398:].tolist() == [2, 3]


def test_a_large_streamed_operand_is_never_known_to_be_done():
    large = streamed("function", np.broadcast_to(1.0, (3000, 3000)))
    es.einsum("ij->", large, out="c.npy", resume=True)
    with pytest.raises(FileExistsError):
        es.einsum("ij->", large, out="c.npy", resume=True)
    es.einsum("ij->", large, out="c.npy", beta=1, resume=True)
    with pytest.raises(ValueError, match="cannot tell whether"):
        es.einsum("ij->", large, out="c.npy", beta=1, resume=True)
    assert np.load("c.npy") == 18e6


def test_a_part_of_other_values_is_not_merged():
    options = {"out": "c.zarr", "chunks": (2, 2)}
    old, new = (streamed("function", np.full((4, 4), value)) for value in (1.0, 2.0))
    assert es.einsum("ij->ij", old, shard=(0, 2), **options) is None
    assert es.einsum("ij->ij", new, shard=(1, 2), **options) is None
    assert (np.asarray(es.einsum("ij->ij", new, shard=(0, 2), **options)) == 2).all()


def test_staged_copies_are_known_by_their_values():
    import distributed

    stored = zarr.create_array("in.zarr", data=np.ones((4, 4)), chunks=(2, 2))
    np.save("sum.npy", np.zeros(4))
    local = {"processes": False, "n_workers": 1, "threads_per_worker": 4, "dashboard_address": None}
    with distributed.Client(**local) as client:

        def add(**options):
            operand = dask.array.from_zarr("in.zarr")
            job = {"out": "sum.npy", "beta": 1, "resume": True, "client": client, **options}
            return np.asarray(es.einsum("ij->i", operand, **job)).tolist()

        # A worker's threads share this, which is too little. The copy is left behind.
        with pytest.raises(MemoryError):
            add(memory="60KiB")
        stored[:] = 5
        assert add() == add() == [20] * 4
        stored[:] = 1
        assert add() == [24] * 4


@pytest.mark.parametrize("way", ["link", "virtual"])
def test_a_neighbour_under_another_name_is_seen_to_change(way):
    with h5py.File("a.h5", "w") as file:
        file["sum"], file["b"], file["link"] = [0.0], [1.0], h5py.SoftLink("/b")
        layout = h5py.VirtualLayout((1,), "f8")
        layout[:] = h5py.VirtualSource(".", "b", (1,))
        file.create_virtual_dataset("virtual", layout)

    def add():
        return float(es.einsum("i->i", f"a.h5:/{way}", out="a.h5:/sum", beta=1, resume=True))

    assert add() == add() == 1
    es.open(np.array([10.0])).compute("a.h5:/b", overwrite=True)
    assert add() == add() == 11


def test_a_source_outside_the_output_is_seen_to_change():
    layout = h5py.VirtualLayout((4, 4), "f8")
    layout[:] = h5py.VirtualSource("s.h5", "x", (4, 4))
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    for value in (1.0, 2.0):
        save("s.h5:/x", np.full((4, 4), value))
        assert float(shards("ij->", "a.h5:/v", out="a.h5:/sum", overwrite=True)) == 16 * value


def test_an_old_version_of_a_neighbour_is_another_input():
    save("a.h5:/x", np.ones((4, 4)))
    old = es.open("a.h5:/x")
    (2 * old).compute("a.h5:/x", overwrite=True)
    assert float(shards("ij->", old, out="a.h5:/sum", overwrite=True)) == 16
    assert float(shards("ij->", "a.h5:/x", out="a.h5:/sum", overwrite=True)) == 32


def test_stored_numbers_are_another_input_than_their_values():
    packing = {"scale_factor": 0.5}
    zarr.create_array("a.zarr", data=np.ones(4), attributes=packing, dimension_names=["x"])
    for raw, total in [(True, 4), (False, 2)]:
        assert (
            float(shards("i->", es.open("a.zarr", raw=raw), out="c.npy", overwrite=True)) == total
        )
