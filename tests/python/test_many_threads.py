"""Jobs that are planned for far more threads than the machine has: lanes, and reads that fan out."""

import re
import threading
import time

import h5py
import numpy as np
import pytest
import zarr

import einstream as es
from references import assert_close, sample

# The budget has no room for tiles of many chunks, so only lanes can keep the threads decoding.
SHAPE, CHUNKS = (403, 96, 130), (2, 96, 130)
# With the scalar back end, every processor gets the same plans.
OPTIONS = {"memory": "24MiB", "threads": 16, "backend": "scalar"}


class UnavailableError(Exception):
    pass


def lanes(plan):
    """What the lanes of the plan's stages share."""
    return re.findall(r"lanes of \d+ threads? share (.*)", str(plan))


def run(tensor, shared, **options):
    plan = tensor.plan(**OPTIONS | options)
    assert shared in lanes(plan), plan
    result = np.asarray(plan.run())
    assert plan.report["peak_memory"] <= 24 << 20
    return result, plan.report


@pytest.fixture
def values(rng):
    return sample(rng, SHAPE)


@pytest.fixture
def stored(values):
    zarr.create_array("x.zarr", data=values, chunks=CHUNKS)
    return es.open("x.zarr")


@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
@pytest.mark.parametrize("out", [None, "c.npy", "c.zarr"])
def test_lanes_share_a_reduction_and_repeat_its_bits(values, stored, reduction, out):
    tensor = getattr(stored, reduction)(axis=0)
    first, report = run(tensor, "the sum", out=out)
    assert_close(first, getattr(values, reduction)(axis=0))
    assert report["flops"] == values.size
    assert report["bytes_read"] > 0.9 * values.nbytes
    again, _ = run(tensor, "the sum", out=out, overwrite=True)
    assert again.tobytes() == first.tobytes()


@pytest.mark.parametrize("out", ["memory", "reversed", "c.npy", "c.h5:/C"])
def test_lanes_share_the_tiles_of_a_result(rng, values, stored, out):
    weights = sample(rng, (130, 7))
    np.save("w.npy", weights)
    outputs = {"memory": None, "reversed": np.full((403, 96, 7), np.nan)[::-1]}
    found, _ = run(stored @ es.open("w.npy"), "the tiles", out=outputs.get(out, out))
    assert_close(found, values @ weights)


def test_a_tolerance_is_checked_on_what_the_lanes_read(values, stored):
    found, report = run(stored.sum(axis=0), "the sum", rtol=1e-9)
    assert_close(found, values.sum(axis=0))
    assert 0 < report["error_estimate"] < 1e-9
    assert report["bytes_read"] < 1.1 * values.nbytes


class Function:
    """An operand in chunks that fails from some index of its first axis on."""

    def __init__(self, values, fails_from=None, pause=0):
        self.values, self.fails_from, self.pause = values, fails_from, pause
        self.threads = set()
        self.tensor = es.from_function(self.compute, values.shape, values.dtype, chunks=(1, 8192))

    def compute(self, box):
        self.threads.add(threading.get_ident())
        if self.fails_from is not None and box[0].stop > self.fails_from:
            raise UnavailableError
        time.sleep(self.pause)
        return self.values[box]


@pytest.mark.parametrize(("axis", "shared"), [(0, "the sum"), (1, "the tiles")])
def test_an_error_on_one_lane_ends_the_run_which_then_resumes(rng, axis, shared):
    values = np.broadcast_to(sample(rng, (6000, 1)), (6000, 8192))
    options = {"out": "c.npy", "resume": True, "memory": ["8MiB", "24MiB"][axis]}
    whole = Function(values)
    expected, _ = run(whole.tensor.sum(axis=axis), shared, **options | {"out": "whole.npy"})
    assert_close(expected, values.sum(axis=axis))
    assert len(whole.threads) > 1

    # The pause makes the work so far worth saving.
    with pytest.raises(UnavailableError):
        run(Function(values, 5500, 2e-3).tensor.sum(axis=axis), shared, **options)
    found, report = run(Function(values).tensor.sum(axis=axis), shared, **options)
    assert found.tobytes() == expected.tobytes()
    assert report["tiles_reused"] > 0
    assert report["flops"] < values.size


def test_progress_is_heard_on_the_calling_thread_and_can_stop_the_lanes(rng):
    values = np.broadcast_to(sample(rng, (6000, 1)), (6000, 8192))
    function = Function(values, pause=0.01)

    def stop(_share):
        assert threading.current_thread() is threading.main_thread()
        raise UnavailableError

    with pytest.raises(UnavailableError):
        run(function.tensor.sum(axis=0), "the sum", progress=stop)
    assert function.threads
    assert threading.get_ident() not in function.threads


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("name", ["x.zarr", "x.h5:/x"])
def test_an_array_one_chunk_high_is_decoded_and_encoded_across(rng, name, flip):
    values = sample(rng, (150, 5003))
    zarr.create_array("x.zarr", data=values, chunks=(150, 230))
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(150, 230), compression="gzip")
    tensor, expected = (es.open(name)[::-1, 7:], values[::-1, 7:]) if flip else (name, values)
    es.einsum("ij->ij", tensor, out="c.h5:/c", chunks=(150, 170), compress="gzip", threads=8)
    with h5py.File("c.h5") as file:
        np.testing.assert_array_equal(file["c"], expected)
