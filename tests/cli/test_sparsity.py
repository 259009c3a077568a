"""Absent chunks are neither read, computed nor written, and the result is still numpy's."""

import functools
import itertools

import numpy as np
import pytest

from blocks import (
    BLOCK,
    STORES,
    output_in,
    product_flops,
    random_mask,
    read_blocks,
    sparse,
    spread,
    store_blocks,
)
from layouts import load
from references import assert_close, sample

GRID = (8, 8)
SIDE = GRID[0] * BLOCK
BLOCK_BYTES = 8 * BLOCK**2
CHUNKED = ["--chunks", f"{BLOCK},{BLOCK}"]
CHAINS = {3: "ij,jk,kl->il", 4: "ij,jk,kl,lm->im"}

pytestmark = pytest.mark.parametrize("store", STORES)


def operands(rng, store, masks, **options):
    """The locations and the values of an array for each mask."""
    made = [sparse(rng, f"in{n}.{store}", mask, **options) for n, mask in enumerate(masks)]
    return zip(*made, strict=True)


def scattered(rng):
    """One block in each row and column, as a product of such arrays also has."""
    return rng.permutation(np.eye(GRID[0], dtype=bool))


@pytest.mark.parametrize("memory", ["2MiB", "64MiB"])
def test_a_product(cli, rng, store, memory):
    masks = [random_mask(rng, GRID, 0.15) for _ in range(2)]
    locations, (a, b) = operands(rng, store, masks)
    output = output_in(store)
    report = cli.report("ik,kj->ij", *locations, "-o", output, *CHUNKED, "--memory", memory)
    values, stored = read_blocks(output)
    assert_close(values, a @ b)
    np.testing.assert_array_equal(stored, masks[0] @ masks[1])
    assert report["flops"] == product_flops(*masks)
    assert report["bytes_read"] <= 2 * BLOCK_BYTES * report["flops"] / (2 * BLOCK**3)
    assert report["tiles_skipped"] > 0


@pytest.mark.parametrize("memory", ["2MiB", "6MiB", "128MiB"])
@pytest.mark.parametrize("length", CHAINS)
def test_a_chain(cli, rng, store, length, memory):
    masks = [scattered(rng) for _ in range(length)]
    locations, arrays = operands(rng, store, masks)
    output = output_in(store)
    job = [CHAINS[length], *locations, "-o", output, *CHUNKED, "--memory", memory]
    plan, report = cli.plan(*job), cli.report(*job)
    values, stored = read_blocks(output)
    assert_close(values, functools.reduce(np.matmul, arrays))
    np.testing.assert_array_equal(stored, functools.reduce(np.matmul, masks))
    # The blocks that meet are a 64th of the dense work; tiles of two blocks a side make it an 8th.
    dense_flops = (length - 1) * 2 * SIDE**3
    assert max(plan["flops"], report["flops"]) <= dense_flops / 8
    assert report["bytes_read"] <= length * 8 * SIDE**2 / 2
    assert report["tiles_skipped"] > 0


@pytest.mark.parametrize("seed", range(3))
def test_random_chains_with_ragged_edges(cli, rng, store, seed, least):
    made = []
    for number, shape in enumerate(itertools.pairwise(rng.integers(60, 200, 5).tolist())):
        block = int(rng.choice([24, 32, 50]))
        mask = random_mask(rng, [-(-side // block) for side in shape], 0.4)
        made.append(sparse(rng, f"in{number}.{store}", mask, shape, block=block))
    locations, arrays = zip(*made, strict=True)
    cli.einsum(CHAINS[4], *locations, "-o", "c.npy", least=least)
    assert_close(load("c.npy"), functools.reduce(np.matmul, arrays))


@pytest.mark.parametrize("expr", ["ij,j->i", "ij,i->j"])
def test_a_matrix_and_a_vector(cli, rng, store, expr):
    location, a = sparse(rng, f"a.{store}", mask := random_mask(rng, GRID, 0.15))
    np.save("x.npy", x := sample(rng, SIDE))
    report = cli.report(expr, location, "x.npy", "-o", "y.npy", "--memory", "2MiB")
    assert_close(load("y.npy"), np.einsum(expr, a, x))
    assert report["bytes_read"] <= mask.sum() * (BLOCK_BYTES + x.nbytes)
    assert report["flops"] <= 2 * a.size / 2


@pytest.mark.parametrize("expr", ["ij->", "ij->j", "ij->ji", "ii->i", "ij,ij->ij", "ij,ji->"])
def test_sums_and_element_wise_products(cli, rng, store, expr, least):
    mask = random_mask(rng, (4, 4), 0.2) | np.diag([True, False, False, True])
    locations, arrays = operands(rng, store, [mask] * (1 + expr.count(",")))
    report = cli.report(expr, *locations, "-o", "c.npy", least=least)
    assert_close(load("c.npy"), np.einsum(expr, *arrays), 1e-10)
    assert report["bytes_read"] < sum(array.nbytes for array in arrays)


def test_alpha_and_beta(cli, rng, store):
    masks = [scattered(rng) for _ in range(2)]
    locations, (a, b) = operands(rng, store, masks)
    output, c = sparse(rng, f"c.{store}", held := scattered(rng))
    scales = ["--alpha", "-1.5", "--beta", "0.5"]
    report = cli.report("ik,kj->ij", *locations, "-o", output, *scales, "--memory", "3MiB")
    values, stored = read_blocks(output)
    assert_close(values, -1.5 * (a @ b) + 0.5 * c)
    np.testing.assert_array_equal(stored, masks[0] @ masks[1] | held)
    assert report["flops"] <= 2 * SIDE**3 / 8


@pytest.mark.parametrize("fill", [0.25, np.nan])
def test_an_absent_chunk_is_its_fill_value(cli, rng, store, fill, least):
    mask = np.array([[1, 1, 1], [0, 1, 0], [0, 0, 0]], bool)
    filled, a = sparse(rng, f"a.{store}", mask, fill=fill)
    np.save("b.npy", b := sample(rng, a.shape))
    cli.einsum("ik,kj->ij", filled, "b.npy", "-o", "c.npy", least=least)
    np.testing.assert_allclose(load("c.npy"), a @ b, rtol=0, atol=1e-11)


def test_beta_onto_a_fill_value(cli, rng, store):
    """A chunk that comes out as zeros must not be left to read as the fill value."""
    output, c = sparse(rng, f"c.{store}", random_mask(rng, (3, 3), 0.3), fill=0.25)
    np.save("a.npy", a := np.where(spread(np.eye(3, dtype=bool)), -c, 0))
    cli.einsum("ij->ij", "a.npy", "-o", output, "--beta", 1)
    np.testing.assert_array_equal(read_blocks(output)[0], a + c)


def test_operands_whose_blocks_never_meet(cli, rng, store):
    first_column = np.broadcast_to(np.arange(GRID[1]) == 0, GRID)
    locations, _ = operands(rng, store, [first_column, first_column.T[::-1]])
    report = cli.report("ik,kj->ij", *locations, "-o", output_in(store), *CHUNKED)
    values, stored = read_blocks(output_in(store))
    assert not values.any()
    assert not stored.any()
    assert (report["flops"], report["bytes_read"]) == (0, 0)


def test_stored_zeros_are_read_once(cli, rng, store):
    everything = np.ones((6, 6), bool)
    full, b = sparse(rng, f"b.{store}", everything)
    zeros = [store_blocks(f"{name}.{store}", np.zeros_like(b), everything) for name in "yz"]
    options = ["-o", "c.npy", "--overwrite", "--memory", "2MiB"]
    dense = cli.report("ik,kj->ij", full, sparse(rng, f"a.{store}", everything)[0], *options)
    report = cli.report("ik,kj->ij", *zeros, *options)
    assert not load("c.npy").any()
    assert report["bytes_read"] <= 2 * b.nbytes < dense["bytes_read"]
    assert report["flops"] < dense["flops"]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("expr", ["ik,kj->ij", "kj,ik->ij"])
def test_a_nan_beside_stored_zeros_is_kept(cli, rng, store, expr, poison, least):
    everything = np.ones((4, 4), bool)
    a = np.where(spread(np.eye(4, dtype=bool)), sample(rng, (4 * BLOCK,) * 2), 0)
    b = sample(rng, a.shape)
    b[3, 5] = b[-1, -2] = poison
    stored = {"ik": store_blocks(f"a.{store}", a, everything)}
    stored["kj"] = store_blocks(f"b.{store}", b, everything)
    cli.einsum(expr, stored[expr[:2]], stored[expr[3:5]], "-o", "c.npy", least=least)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(load("c.npy"), a @ b, rtol=0, atol=1e-11)


def test_a_nan_beside_an_absent_tile_does_not_reach_the_result(cli, rng, store):
    mask = np.zeros(GRID, bool)
    mask[0, 0] = True
    location, a = sparse(rng, f"a.{store}", mask)
    b = sample(rng, a.shape)
    b[0, 7] = np.nan
    np.save("b.npy", np.where(np.arange(SIDE)[:, None] == SIDE - 1, np.nan, b))
    cli.einsum("ik,kj->ij", location, "b.npy", "-o", "c.npy", "--memory", "2MiB")
    c = load("c.npy")
    np.testing.assert_allclose(c[:BLOCK], a[:BLOCK] @ b, rtol=0, atol=1e-11)
    assert not c[SIDE // 2 :].any()
