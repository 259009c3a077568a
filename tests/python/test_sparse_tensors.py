"""Absent chunks through views, element-wise work, chains and scratch."""

import numpy as np
import pytest

import einstream as es
from blocks import BLOCK, STORES, output_in, random_mask, read_blocks, sparse, store_blocks
from references import assert_close, sample

GRID = (8, 8)
SIDE = GRID[0] * BLOCK
DENSE_FLOPS = 2 * SIDE**3

pytestmark = pytest.mark.parametrize("store", STORES)

# Each takes a tensor or an ndarray, and keeps zero at zero.
KEEPING_ZEROS = {
    "transposed": lambda x: x.T,
    "whole blocks": lambda x: x[BLOCK:, : 7 * BLOCK],
    "across blocks": lambda x: x[37:-5, 61:],
    "steps": lambda x: x[::2, 1::3],
    "backwards": lambda x: x[::-1, ::-2],
    "split and joined": lambda x: x.reshape(8, BLOCK, 8, BLOCK)[::-1].reshape(SIDE, SIDE),
    "scaled": lambda x: -2.5 * x,
    "absolute": lambda x: np.sqrt(abs(x)),
    "squared": lambda x: x * x,
    "sum": lambda x: x + x[::-1],
}
SPOILING_ZEROS = {
    "exp": np.exp,
    "plus one": lambda x: x + 1,
    "zeroth power": lambda x: x**0,
    "reciprocal": lambda x: 1 / (x + 2),
    "zero by zero": lambda x: x / x,
    "reversed difference": lambda x: 1 - x,
    "max": lambda x: (-abs(x)).max(axis=0),
    "min": lambda x: abs(x).min(axis=1),
    "mean": lambda x: x.mean(axis=0),
}


def scattered(rng, path):
    """A tensor with one block in each row and column, its values and its mask."""
    mask = rng.permutation(np.eye(GRID[0], dtype=bool))
    location, values = sparse(rng, path, mask)
    return es.open(location), values, mask


def run(tensor, out="c.npy", **options):
    """The values and the report."""
    plan = tensor.plan(out=out, overwrite=True, **options)
    return np.asarray(plan.run()), plan.report


@pytest.mark.parametrize("name", KEEPING_ZEROS)
def test_zeros_pass_into_a_product(rng, store, name, least):
    change = KEEPING_ZEROS[name]
    tensor, values, _ = scattered(rng, f"a.{store}")
    expected = change(values)
    dense = sample(rng, (expected.shape[1], 200))
    product = change(tensor) @ dense
    found, report = run(product, memory="3MiB")
    assert_close(found, expected @ dense)
    assert report["tiles_skipped"] > 0
    assert report["flops"] <= 0.6 * 2 * expected.size * 200
    assert_close(run(product, memory=least(product, out="d.npy"))[0], expected @ dense)


def test_joined_rows_cost_no_more_than_dense_ones(rng, store):
    tensor, values, _ = scattered(rng, f"a.{store}")
    shape, dense = (SIDE // 2, 2 * SIDE), sample(rng, (2 * SIDE, 200))
    found, report = run(tensor.reshape(shape) @ dense, memory="3MiB")
    assert_close(found, values.reshape(shape) @ dense)
    assert report["flops"] <= 1.05 * 2 * values.size * 200


@pytest.mark.parametrize("name", SPOILING_ZEROS)
def test_work_that_makes_something_of_zero(rng, store, name):
    location, values = sparse(rng, f"a.{store}", random_mask(rng, (4, 4), 0.2))
    with np.errstate(all="ignore"):
        expected = SPOILING_ZEROS[name](values)
    found, _ = run(SPOILING_ZEROS[name](es.open(location)), memory="2MiB")
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("seed", range(4))
def test_random_views_of_small_blocks(rng, store, seed):
    shape = (50, 44, 37)
    location, values = sparse(rng, f"a.{store}", random_mask(rng, (5, 4, 4), 0.15), shape, block=12)
    for _ in range(10):
        steps = rng.choice([1, 1, 2, 5, 13, -1, -3], 3).tolist()
        box = tuple(slice(int(rng.integers(15, 30)), None, step) for step in steps)
        axes = rng.permutation(3).tolist()
        view, expected = (x[box].transpose(*axes) for x in (es.open(location), values))
        view, expected = (x.reshape(-1, x.shape[2]) for x in (view, expected))
        assert_close(run(view.T @ view, memory="1MiB")[0], expected.T @ expected)


@pytest.mark.parametrize(("memory", "spills"), [("2MiB", True), ("128MiB", False)])
def test_zeros_pass_through_a_shared_intermediate(rng, store, memory, spills):
    (a, a_values, a_mask), (b, b_values, b_mask) = (scattered(rng, f"{n}.{store}") for n in "ab")
    middle, values, mask = abs(a @ b), abs(a_values @ b_values), a_mask @ b_mask
    output, chunks = output_in(store), (BLOCK, BLOCK)
    plan = (middle @ middle).plan(out=output, chunks=chunks, memory=memory)
    assert ("in scratch" in str(plan)) == spills
    plan.run()
    found, stored = read_blocks(output)
    assert_close(found, values @ values)
    np.testing.assert_array_equal(stored, mask @ mask)
    assert plan.report["flops"] <= 2 * DENSE_FLOPS / 8
    assert plan.report["bytes_written"] <= values.nbytes


def test_a_chain_that_ends_in_a_vector(rng, store):
    tensors, arrays, _ = zip(*(scattered(rng, f"{n}.{store}") for n in "abc"), strict=True)
    x = sample(rng, SIDE)
    found, report = run(es.einsum("ij,jk,kl,l->i", *tensors, x, lazy=True), memory="2MiB")
    assert_close(found, arrays[0] @ (arrays[1] @ (arrays[2] @ x)))
    assert report["bytes_read"] <= sum(array.nbytes for array in arrays) / 4


@pytest.mark.parametrize("beta", [0, 0.5])
def test_skipped_tiles_of_an_array_in_memory_are_still_set(rng, store, beta):
    (a, a_values, _), (b, b_values, _) = (scattered(rng, f"{n}.{store}") for n in "ab")
    out = sample(rng, (SIDE, SIDE))
    expected = -1.5 * (a_values @ b_values) + beta * out
    es.einsum("ik,kj->ij", a, b, out=out, alpha=-1.5, beta=beta, memory="32MiB")
    assert_close(out, expected)


def test_a_nan_meets_stored_zeros_but_not_absent_ones(rng, store):
    zeros, everything = np.zeros((4 * BLOCK, 4 * BLOCK)), np.ones((4, 4), bool)
    dense = sample(rng, zeros.shape)
    dense[-1, 3] = np.nan
    stored = es.open(store_blocks(f"stored.{store}", zeros, everything))
    absent = es.open(store_blocks(f"absent.{store}", zeros, ~everything))
    np.testing.assert_array_equal(run(stored @ dense, memory="1MiB")[0], zeros @ dense)
    np.testing.assert_array_equal(run(absent @ dense, memory="1MiB")[0], zeros)
