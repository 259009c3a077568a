"""A check shares the job's reads of its files, and still sees all of the job's error."""

import warnings

import numpy as np
import pytest

import einstream as es
from blocks import BLOCK, STORES, random_mask, sparse, spread, store_blocks
from references import sample

pytestmark = pytest.mark.filterwarnings("error::einstream.AccuracyWarning")

# A job with a tolerance samples its files, to see whether they are worth screening.
SAMPLING = 1.01


def saved(name, array):
    np.save(name, array)
    return es.open(name)


def run(tensor, **options):
    plan = tensor.plan(threads=2, **options)
    return np.asarray(plan.run()), plan.report


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def product(rng, dtype):
    a, b = sample(rng, (700, 2500), dtype), sample(rng, (2500, 800), dtype)
    return saved("a.npy", a) @ saved("b.npy", b), a.astype("c16") @ b


def gram_matrix(rng, dtype):
    a = sample(rng, (8000, 400), dtype)
    x = saved("a.npy", a)
    return x.T @ x, a.T.astype("c16") @ a


def scaled_sum(rng, dtype):
    a, b = sample(rng, (700, 4000), dtype), sample(rng, (4000, 600), dtype)
    c = sample(rng, (700, 600), dtype)
    return 2 * (saved("a.npy", a) @ b) - c, 2 * (a.astype("c16") @ b) - c


def transform(rng, dtype):
    """The probe's first steps are those of the job, and must not be taken from it."""
    a, c = sample(rng, (160, 160, 160), dtype), sample(rng, (160, 100), dtype)
    expr = "pqr,pi,qj,rk->ijk"
    lazy = es.einsum(expr, saved("a.npy", a), c, c, c, lazy=True)
    return lazy, np.einsum(expr, a.astype("c16"), c, c, c, optimize=True)


@pytest.mark.parametrize("job", [product, gram_matrix, scaled_sum, transform])
@pytest.mark.parametrize(
    ("dtype", "precision", "rtol"),
    [("f8", "int8", 0.5), ("f4", "f32", 1e-4), ("c8", "bf16", 0.1)],
)
def test_a_probe_reads_no_operand_again_and_shows_the_true_error(rng, job, dtype, precision, rtol):
    tensor, exact = job(rng, dtype)
    options = {"precision": precision, "memory": "256MiB"}
    _, unchecked = run(tensor, **options)
    found, checked = run(tensor, rtol=rtol, **options)
    assert checked["bytes_read"] < SAMPLING * unchecked["bytes_read"]
    assert checked["error_estimate"] == pytest.approx(relative_error(found, exact), rel=0.25)
    # The probe's own steps are not reported.
    flops = [sum(step["flops"] for step in report["steps"]) for report in (checked, unchecked)]
    assert flops[0] == pytest.approx(flops[1], rel=1e-3)


def test_factors_that_are_both_read_in_tiles_are_not_read_for_the_probe(rng):
    a, b = sample(rng, (2, 2000, 2000))
    tensor = saved("a.npy", a) @ saved("b.npy", b)
    found, report = run(tensor, out="c.npy", precision="bf16", rtol=0.2, memory="48MiB")
    # The result is read back once.
    assert report["bytes_read"] < SAMPLING * (a.nbytes + b.nbytes + found.nbytes)
    assert report["error_estimate"] == pytest.approx(relative_error(found, a @ b), rel=0.25)


@pytest.mark.parametrize("job", [product, gram_matrix, transform])
def test_a_probe_that_rides_does_not_pass_a_bad_result(rng, job):
    tensor, _ = job(rng, "f8")
    with pytest.warns(es.AccuracyWarning, match="that precision gave"):
        run(tensor, precision="int8", rtol=1e-3, memory="64MiB")


def test_rows_that_a_rung_gets_wrong_are_computed_again(rng):
    a, b = sample(rng, (1500, 1500)), sample(rng, (1500, 1500))
    # In these rows a large offset cancels. The sample that chooses the rung has none of them.
    b -= b.mean(axis=0)
    a[:100] += 1e5
    found, report = run(saved("a.npy", a) @ saved("b.npy", b), rtol=1e-4, memory="64MiB")
    assert report["retries"] > 0
    assert relative_error(found, a @ b) < 1e-4


def coulomb_and_exchange(integrals, density):
    coulomb = es.einsum("pqrs,rs->pq", integrals, density, lazy=True)
    return 2 * coulomb - es.einsum("pqrs,qr->ps", integrals, density, lazy=True)


def packed_shape(side, symmetry):
    pairs = side * (side + 1) // 2
    return (pairs, pairs) if symmetry == "s4" else (pairs * (pairs + 1) // 2,)


@pytest.mark.parametrize("symmetry", ["s4", "s8"])
@pytest.mark.parametrize("memory", ["4MiB", "256MiB"])
def test_packed_integrals_are_measured_as_they_are_read(rng, symmetry, memory):
    np.save("eri.npy", sample(rng, packed_shape(40, symmetry)))
    integrals = es.open("eri.npy", symmetry=symmetry)
    density = sample(rng, (40, 40))
    _, unchecked = run(coulomb_and_exchange(integrals, density), memory=memory)
    _, checked = run(coulomb_and_exchange(integrals, density), memory=memory, rtol=1e-8)
    assert checked["bytes_read"] < SAMPLING * unchecked["bytes_read"]

    # The bound may be looser than that from the true norm, but never tighter.
    _, dense = run(coulomb_and_exchange(integrals.compute(), density), rtol=1e-8)
    assert 0.9 < checked["error_estimate"] / dense["error_estimate"] < 20


def test_a_matrix_that_is_read_in_orbits_is_measured_too(rng):
    a = sample(rng, (900, 900))
    x = saved("a.npy", a)
    options = {"out": "c.npy", "overwrite": True, "memory": "3MiB", "precision": "f64"}
    _, unchecked = run(x @ x.T, **options)
    _, checked = run(x @ x.T, rtol=1e-10, **options)
    assert checked["bytes_read"] < SAMPLING * unchecked["bytes_read"]
    _, in_memory = run(es.open(a) @ a.T, rtol=1e-10, precision="f64")
    assert 0.5 < checked["error_estimate"] / in_memory["error_estimate"] < 20


@pytest.mark.parametrize("symmetry", ["s4", "s8"])
@pytest.mark.parametrize("place", [0, 0.3, 0.999])
def test_a_huge_element_that_cancels_is_found_anywhere_in_a_packed_file(rng, symmetry, place):
    values = sample(rng, packed_shape(30, symmetry))
    values.flat[int(place * values.size)] = 2.0**70
    np.save("eri.npy", values)
    integrals = es.open("eri.npy", symmetry=symmetry)
    ones = np.ones((30, 30))
    total = es.einsum("pqrs,rs->pq", integrals, ones, lazy=True).sum()
    again = es.einsum("pqrs,qr->ps", integrals, ones, lazy=True).sum()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        (total - again + 1).compute(rtol=1e-3, memory="2MiB")
    assert [warning.category for warning in seen] == [es.AccuracyWarning]


SPARSE_JOBS = {
    "sum": lambda a, b: a.sum(axis=0),
    "product": lambda a, b: a @ b,
    "product with itself": lambda a, b: a @ a.T,
    "masked sum": lambda a, b: (a * b).sum(axis=0),
    "function of a product": lambda a, b: abs(a @ b).max(axis=0),
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("job", SPARSE_JOBS)
def test_a_job_that_skips_absent_chunks_reads_no_more_for_its_check(rng, store, job):
    location, a = sparse(rng, f"a.{store}", random_mask(rng, (6, 6), 0.2))
    b = sample(rng, a.shape)
    tensor = SPARSE_JOBS[job](es.open(location), saved("b.npy", b))
    _, unchecked = run(tensor, memory="64MiB")
    found, checked = run(tensor, memory="64MiB", rtol=1e-10)
    assert checked["tiles_skipped"] > 0
    assert checked["bytes_read"] < 1.1 * unchecked["bytes_read"]
    assert relative_error(found, SPARSE_JOBS[job](a, b)) < checked["error_estimate"] < 1e-10


@pytest.mark.parametrize("memory", ["600KiB", "1MiB"])
@pytest.mark.parametrize("block", range(3))
def test_huge_elements_that_cancel_are_found_beside_absent_chunks(rng, block, memory):
    """Their tile is read for several rows of tiles, but skipped for the first."""
    mask = np.eye(3, dtype=bool)
    a = store_blocks("a.h5", spread(mask).astype("f8"), mask)
    b = sample(rng, (3 * BLOCK, 500))
    b[[block * BLOCK, block * BLOCK + 77], 5] = 2.0**70, -(2.0**70)
    with pytest.warns(es.AccuracyWarning):
        es.matmul(a, saved("b.npy", b), out="c.npy", rtol=1e-3, memory=memory, threads=1)
