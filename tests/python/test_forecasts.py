"""What plans expect of time and of threads. Nothing here is run or timed."""

import re

import numpy as np
import zarr

import einstream as es


def test_a_transposing_copy_is_expected_to_take_longer_than_a_plain_one():
    a = np.empty((64,) * 4)
    plain, transposing = (es.plan(f"abcd->{to}", a, order="C") for to in ("bacd", "dcba"))
    assert transposing.seconds > 1.25 * plain.seconds


def test_even_a_tiny_file_takes_time_to_put_in_place():
    a = np.ones((4, 4))
    assert es.plan("ij->ji", a, out="c.npy").seconds > 0.005 > es.plan("ij->ji", a).seconds


def test_many_threads_read_a_large_file_in_lanes():
    np.lib.format.open_memmap("eri.npy", "w+", "float64", (114,) * 4)
    orbitals = [np.ones((114, 21)), np.ones((114, 93))] * 2
    for job in [("pqrs->rs", "eri.npy"), ("pqrs,pi,qa,rj,sb->iajb", "eri.npy", *orbitals)]:
        plan = es.plan(*job, memory="192MiB", threads=16, backend="scalar")
        assert re.search("(16|8) lanes", str(plan))
        assert (plan.bytes_read, plan.bytes_written) == (8 * 114**4, 0)


def test_two_threads_each_sum_the_chunks_that_they_decode():
    zarr.create_array(
        "x.zarr", shape=(2190, 180, 360), chunks=(10, 180, 360), dtype="f4", fill_value=1
    )
    assert "2 lanes" in str(es.plan("tij->ij", "x.zarr", threads=2, backend="scalar"))
