"""Tiles that cannot matter are left out, and the result still meets its tolerance."""

import json
import os
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import einstream as es
from references import packed

N = 768
FULL_FLOPS = 2 * N**3


class Stop(Exception):
    pass


def decaying(rng, length=4.0, shape=(N, N), dtype="f8"):
    rows, columns = (np.linspace(0, N, extent) for extent in shape)
    size = np.exp(-abs(rows[:, None] - columns) / length) + 1e-14
    values = size * rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * size * rng.standard_normal(shape)
    return values.astype(dtype)


def stored(rng, name, values):
    kind = rng.choice(["memory", "npy", "fortran", "h5", "zarr"])
    chunks = tuple(int(rng.integers(20, 70)) for _ in values.shape)
    if kind == "memory":
        return es.open(values)
    if kind == "zarr":
        zarr.create_array(f"{name}.zarr", data=values, chunks=chunks)
    elif kind == "h5":
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=chunks)
    else:
        np.save(f"{name}.npy", np.asfortranarray(values) if kind == "fortran" else values)
    return es.open(f"{name}.{'npy' if kind == 'fortran' else kind}")


def reported(tensor, *out, **options):
    result = tensor.compute(*out, report="report.json", **options)
    return np.asarray(result), json.loads(Path("report.json").read_text())


def error_of(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("memory", ["2MiB", "1GiB"])
@pytest.mark.parametrize("tolerance", [{"rtol": 1e-8}, {"rtol": 1e-3}, {"atol": 1e-6}], ids=str)
def test_a_banded_product_is_screened(rng, tolerance, memory):
    a, b = decaying(rng), decaying(rng)
    np.save("a.npy", a)
    found, report = reported(es.open("a.npy") @ b, "c.npy", memory=memory, **tolerance)
    error = error_of(found, a @ b)
    assert error <= tolerance.get("rtol", 1e-6 / np.linalg.norm(a @ b))
    assert error <= 3 * report["error_estimate"]
    assert report["tiles_skipped"] > 0
    assert report["flops"] < 0.5 * FULL_FLOPS


def test_nothing_is_left_out_without_a_tolerance(rng):
    a, b = decaying(rng), decaying(rng)
    found, report = reported(es.open(a) @ b)
    assert report["flops"] == FULL_FLOPS
    np.testing.assert_allclose(found[0, -64:], (a @ b)[0, -64:], rtol=1e-9)


def test_a_dense_file_is_only_sampled(rng):
    a = rng.standard_normal((N, N))
    np.save("a.npy", a)
    _, report = reported(es.open("a.npy") @ a, rtol=1e-11)
    assert report["bytes_read"] < 1.01 * a.nbytes


@pytest.mark.parametrize("out", [(), ("c.npy",), ("c.zarr",), ("c.h5",)], ids=str)
def test_a_result_that_is_made_of_the_small_parts_is_computed_again(rng, out):
    # The large part of each factor meets only the small part of the other.
    a, b = rng.standard_normal((2, N, N))
    a[:, N // 2 :] *= 1e-12
    b[: N // 2] *= 1e-12
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found, report = reported(es.open(a) @ b, *out, rtol=1e-6)
    assert error_of(found, a @ b) <= 1e-6
    assert report["retries"] > 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("other", ["decaying", "dense"])
def test_no_small_tile_hides_what_is_not_finite(rng, bad, other):
    a = decaying(rng)
    b = decaying(rng) if other == "decaying" else rng.standard_normal((N, N))
    b[5, N - 5] = bad
    with pytest.warns(es.AccuracyWarning):
        found = es.einsum("ik,kj->ij", a, b, rtol=1e-6)
    assert not np.isfinite(found[:, N - 5]).any()
    assert np.isfinite(found[:, : N - 5]).all()


@pytest.mark.parametrize("scale", [1e-150, 1e-60, 1e60, 1e140])
def test_any_scale(rng, scale):
    a, b = decaying(rng), decaying(rng)
    found = es.einsum("ik,kj->ij", a * scale, b / scale, rtol=1e-8)
    assert error_of(found, a @ b) <= 1e-8


def random_job(seed):
    """A function that gives the same job for arrays and for tensors, and operands of both kinds."""
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["f8", "f8", "f4", "c16"])
    n = int(rng.integers(480, 640))
    lengths = rng.choice([1, 3, 10, 1e9], 3, p=[0.4, 0.3, 0.2, 0.1])
    arrays = [
        decaying(rng, length, (n, n), dtype) * 10.0 ** rng.integers(-3, 4) for length in lengths
    ]
    jobs = [
        lambda a, b, c: a @ b,
        lambda a, b, c: a @ a.T,
        lambda a, b, c: a @ b @ c,
        lambda a, b, c: a @ b - b @ a,
        lambda a, b, c: (a @ b) * c + a,
        lambda a, b, c: packed(a @ b @ a.T, 0),
        lambda a, b, c: (a @ b) * (a @ b).T,
        lambda a, b, c: a[::-1] @ (b * c),
        lambda a, b, c: 3 * (a.T @ b).T,
    ]
    job = jobs[seed % len(jobs)]
    tensor = job(*(stored(rng, name, array) for name, array in zip("xyz", arrays)))
    exact = job(*(array.astype("c16" if dtype == "c16" else "f8") for array in arrays))
    rtol = rng.choice([1e-2, 1e-4] if dtype == "f4" else [1e-2, 1e-5, 1e-9])
    options = {
        "rtol": rtol,
        "memory": rng.choice(["6MiB", "12MiB"]),
        "threads": rng.choice([1, 2, 8]),
    }
    return tensor, exact, {name: value.item() for name, value in options.items()}


@pytest.mark.parametrize("seed", range(45))
def test_random_jobs_meet_their_tolerance(seed):
    tensor, exact, options = random_job(seed)
    found, _ = reported(tensor, ("c.npy", "c.h5", "c.zarr")[seed // 9 % 3], **options)
    assert error_of(found, exact) <= options["rtol"]


@pytest.mark.parametrize("seed", range(50, 59))
def test_resumed(seed):
    tensor, exact, options = random_job(seed)

    def stop(share):
        if 0.2 < share < 1:
            raise Stop

    try:
        found = tensor.compute("c.npy", progress=stop, resume=True, **options)
    except Stop:
        found = tensor.compute("c.npy", resume=True, **options)
    assert error_of(np.asarray(found), exact) <= options["rtol"]


@pytest.mark.parametrize("seed", range(60, 69))
def test_sharded(seed):
    tensor, exact, options = random_job(seed)
    for index in (1, 0):
        found = tensor.compute("c.zarr", shard=(index, 2), **options)
    assert error_of(np.asarray(found), exact) <= options["rtol"]


@pytest.mark.parametrize("place", ["c.zarr", "c.h5"])
def test_drop_below_reports_what_it_dropped(rng, place):
    a = decaying(rng)
    found, report = reported(es.open(a) * 2, place, chunks=(64, 64), drop_below=1e-6)
    norms = np.linalg.norm((2 * a).reshape(12, 64, 12, 64), axis=(1, 3))
    is_dropped = norms < 1e-6
    np.testing.assert_array_equal(found, 2 * a * np.kron(~is_dropped, np.ones((64, 64))))
    assert report["chunks_dropped"] == is_dropped.sum()
    assert report["dropped_norm"] == pytest.approx(np.linalg.norm(norms[is_dropped]))


def test_what_is_dropped_counts_toward_the_tolerance(rng):
    a, b = decaying(rng, 20), decaying(rng, 20)
    options = {"chunks": (64, 64), "rtol": 1e-8, "overwrite": True}
    found, report = reported(es.open(a) @ b, "c.zarr", drop_below=1e-8, **options)
    assert error_of(found, a @ b) <= 1e-8
    assert report["chunks_dropped"] > 0
    with pytest.warns(es.AccuracyWarning, match="drop_below"):
        (es.open(a) @ b).compute("c.zarr", drop_below=1.0, **options)


@pytest.mark.parametrize("out", [None, "c.npy"])
def test_drop_below_needs_chunks(out):
    with pytest.raises(es.Error, match="chunks"):
        es.open(np.ones((4, 4))).compute(out, drop_below=1.0)


class TestKeptNorms:
    """A screened job keeps the norms of its result, for the next."""

    SIDE = 1536

    def square(self, location):
        x = es.open(location)
        return reported(x @ x, rtol=1e-8)

    @pytest.fixture(params=["c.npy", "c.h5:/C", "c.zarr"])
    def location(self, request, rng):
        a = decaying(rng, shape=(self.SIDE, self.SIDE))
        es.einsum("ik,kj->ij", a, a, out=request.param, rtol=1e-8)
        return request.param

    def test_they_save_the_survey(self, location):
        values = es.open(location).compute()
        found, report = self.square(location)
        assert error_of(found, values @ values) <= 1e-8

        path = location.split(":")[0]
        os.removexattr(path, "user.einstream.norms")
        surveyed, surveyed_report = self.square(location)
        assert report["bytes_read"] < surveyed_report["bytes_read"]
        np.testing.assert_array_equal(found, surveyed)

    def test_they_end_when_another_program_writes(self, location):
        if location == "c.npy":
            with open(location, "r+b") as file:
                file.seek(-8 * self.SIDE, os.SEEK_END)
                file.write(np.float64(50).tobytes())
        elif location == "c.zarr":
            zarr.open_array(location)[-1, 0] = 50
        else:
            with h5py.File("c.h5", "r+") as file:
                file["C"][-1, 0] = 50
        values = es.open(location).compute()
        assert values[-1, 0] == 50
        assert error_of(self.square(location)[0], values @ values) <= 1e-8

    def test_they_are_not_those_of_a_file_that_took_its_name(self, rng):
        a = decaying(rng, shape=(self.SIDE, self.SIDE))
        np.save("c.npy", a[::-1])
        old = es.open("c.npy")
        es.einsum("ik,kj->ij", a, a, out="c.npy", rtol=1e-8, overwrite=True)
        assert error_of((old @ old).compute(rtol=1e-8), a[::-1] @ a[::-1]) <= 1e-8
