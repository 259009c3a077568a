"""What a tolerance saves: passes over files, and multiplications."""

import numpy as np
import pytest

import einstream as es
from references import sample


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("out", [None, "c.npy"])
def test_a_check_in_f64_reads_no_file_again(rng, dtype, out):
    a, b = sample(rng, (700, 300), dtype), sample(rng, (300,), dtype)
    np.save("a.npy", a)
    np.save("b.npy", b)
    options = {"out": out, "memory": "16MiB", "overwrite": True}
    reports = []
    for operands, rtol in [(("a.npy", "b.npy"), None), (("a.npy", "b.npy"), 1e-5), ((a, b), 1e-5)]:
        plan = es.plan("ij,j->ij", *operands, rtol=rtol, **options)
        assert relative_error(np.asarray(plan.run()), a * b) < 1e-5
        reports.append(plan.report)
    unchecked, checked, in_memory = reports
    assert checked["bytes_read"] == unchecked["bytes_read"]
    assert checked["error_estimate"] == pytest.approx(in_memory["error_estimate"], rel=1e-9, abs=0)


def test_a_file_that_is_read_many_times_counts_once_in_the_bound(rng):
    a, b = sample(rng, (600, 500)), sample(rng, (500, 700))
    np.save("a.npy", a)
    np.save("b.npy", b)
    estimates = []
    for operands in [("a.npy", "b.npy"), (a, b)]:
        plan = es.plan(
            "ik,kj->ij", *operands, out="c.npy", overwrite=True, rtol=1e-10, memory="1MiB"
        )
        plan.run()
        estimates.append(plan.report["error_estimate"])
        if operands[0] is not a:
            assert plan.report["bytes_read"] > 1.5 * (a.nbytes + b.nbytes)
    assert estimates[0] == pytest.approx(estimates[1], rel=1e-9, abs=0)


@pytest.mark.parametrize("scale", [1e-170, 1.0, 1e170])
def test_cancellation_in_a_file_is_still_found(scale):
    np.save("a.npy", scale * np.tile([2.0**70, 1.0, -(2.0**70)], (50, 1)))
    with pytest.warns(es.AccuracyWarning):
        es.einsum("ij->i", "a.npy", rtol=1e-3)


def fast_side():
    """The least side, in steps of 256, at which a complex product gets fewer multiplications."""
    for side in range(512, 8192, 256):
        square = np.broadcast_to(np.complex128(1), (side, side))
        plan = es.plan("ik,kj->ij", square, square, rtol=1e-12, threads=2)
        if "fewer multiplications" in str(plan):
            return side
    raise AssertionError("no product gets fewer multiplications")


def test_fewer_multiplications_come_only_with_a_tolerance_and_meet_it(rng):
    side = fast_side()
    a, b = (sample(rng, (side, side), "complex128") for _ in range(2))
    assert "fewer" not in str(es.plan("ik,kj->ij", a, b, threads=2))
    plan = es.plan("ik,kj->ij", a, b, rtol=1e-12, threads=2)
    fast = plan.run()
    assert plan.report["retries"] == 0
    assert [step["precision"] for step in plan.report["steps"]] == ["f64"]
    assert 0 < relative_error(fast[::17], a[::17] @ b) < 1e-14


def test_a_corner_that_is_read_does_not_stand_for_an_array_in_memory():
    values = np.ones((4, 4))
    values[3] = [2.0**70, 1, 1, -(2.0**70)]
    np.save("v.npy", np.ones(4))
    x = es.open(values)
    with pytest.warns(es.AccuracyWarning):
        (x @ es.open("v.npy") + x[:2, :2].reshape(4)).compute(rtol=1e-10)


def test_a_packed_triangle_counts_as_the_matrix_that_it_stands_for(rng):
    packed = sample(rng, (5, 40 * 41 // 2))
    es.einsum("ij->ij", packed, out="p.zarr", chunks=(5, 100))
    estimates = []
    for operand in ["p.zarr", packed]:
        plan = es.open(operand).unpack_tril(1).sum(axis=2).plan(rtol=1e-10)
        plan.run()
        estimates.append(plan.report["error_estimate"])
    assert estimates[0] == pytest.approx(estimates[1], rel=1e-9, abs=0)


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("expr", ["ij->j", "ij->", "ij->ji", "ij,j->i", "ij,ij->i", "ij,j->ij"])
def test_an_array_in_memory_is_measured_in_the_pass_that_uses_it(rng, expr, dtype, threads):
    shapes = {"ij": (600, 700), "j": (700,)}
    operands = [sample(rng, shapes[axes], dtype) for axes in expr.split("->")[0].split(",")]
    names = [f"{at}.npy" for at in range(len(operands))]
    for name, operand in zip(names, operands, strict=True):
        np.save(name, operand)
    exact = np.einsum(expr, *(operand.astype("complex128") for operand in operands))
    reports = []
    for given in (operands, names):
        plan = es.plan(expr, *given, rtol=1e-5, threads=threads)
        assert relative_error(plan.run(), exact) < 1e-5
        reports.append(plan.report)
    in_memory, in_files = reports
    assert in_memory["error_estimate"] == pytest.approx(in_files["error_estimate"], rel=1e-6, abs=0)
    # A pass for a norm takes two flops or more for each element. Only the small arrays get one.
    unchecked = es.plan(expr, *operands, threads=threads)
    unchecked.run()
    assert in_memory["flops"] < unchecked.report["flops"] + operands[0].size


@pytest.mark.parametrize("scale", [1e-170, 1.0, 1e170])
@pytest.mark.parametrize("order", "CF")
def test_cancellation_in_memory_is_still_found(scale, order):
    rows = np.array(scale * np.tile([2.0**70, 1.0, -(2.0**70)], (5000, 1)), order=order)
    with pytest.warns(es.AccuracyWarning):
        es.einsum("ij->i", rows, rtol=1e-3)


def test_a_diagonal_that_is_measured_does_not_stand_for_its_array():
    values = np.ones((4, 4))
    values[3] = [2.0**70, 1, -(2.0**70), 1]
    x = es.open(values)
    with pytest.warns(es.AccuracyWarning):
        (es.einsum("ii->i", x, lazy=True) + (x @ es.open(np.ones((4, 2)))).sum(axis=1)).compute(
            rtol=1e-10
        )


SIZES = {
    "abs": (abs, np.abs),
    "norm": (lambda x: x.norm(), np.linalg.norm),
    "norms": (lambda x: x.norm(axis=1), lambda x: np.linalg.norm(x, axis=1)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("size", SIZES)
def test_the_size_of_a_product_is_checked_by_way_of_the_product(rng, size, dtype):
    ours, by_numpy = SIZES[size]
    a, b = (sample(rng, (1200, 1200), dtype) for _ in range(2))
    exact = by_numpy(a.astype(np.result_type(a, "f8")) @ b)
    plan = ours(es.open(a) @ es.open(b)).plan(rtol=1e-5, threads=2)
    assert "held whole" in str(plan)
    found = plan.run()
    assert found.dtype == a.real.dtype
    assert plan.report["steps"][0]["precision"] == "f32"
    assert relative_error(found, exact) < 3 * plan.report["error_estimate"] < 1e-5


@pytest.mark.parametrize("size", SIZES)
def test_the_size_of_a_product_that_cancels_climbs_or_warns(rng, size):
    ours, by_numpy = SIZES[size]
    half, b = sample(rng, (1200, 600)), sample(rng, (600, 1200))
    for remainder, warns in [(1e-5, False), (1e-14, True)]:
        a = np.hstack([half, -(1 + remainder) * half])
        job = ours(es.open(a) @ es.open(np.vstack([b, b])))
        if warns:
            with pytest.warns(es.AccuracyWarning):
                job.compute(rtol=1e-5, threads=2)
        else:
            exact = by_numpy((a[:, :600] + a[:, 600:]) @ b)
            assert relative_error(job.compute(rtol=1e-5, threads=2), exact) < 1e-5


def test_a_norm_that_overflows_its_type_warns_though_its_product_does_not(rng):
    a = 1e17 * sample(rng, (1200, 1200), "float32")
    b = 1e18 * sample(rng, (1200, 1200), "float32")
    with pytest.warns(es.AccuracyWarning, match="infinity"):
        (es.open(a) @ es.open(b)).norm().compute(rtol=1e-5, threads=2)


def test_a_product_that_the_budget_cannot_hold_is_not_stored(rng):
    a, b = (sample(rng, (1200, 1200), "float32") for _ in range(2))
    plan = (es.open(a) @ es.open(b)).norm().plan(rtol=1e-5, threads=2, memory="8MiB")
    assert relative_error(plan.run(), np.linalg.norm(a.astype("f8") @ b)) < 1e-5
    assert plan.report["steps"][0]["precision"] == "f64"
    assert plan.report["peak_memory"] <= 8 << 20


@pytest.mark.parametrize("expr", ["iij,ijj->i", "ijj,iij->i"])
def test_two_diagonals_of_one_tile_are_both_measured(expr):
    x = np.ones((4, 4, 4))
    x[0, 1, 1], x[0, 3, 3] = 2.0**70, -(2.0**70)
    np.save("x.npy", x)
    t = es.open("x.npy")
    with pytest.warns(es.AccuracyWarning):
        es.einsum(expr, t, t, rtol=1e-10)


@pytest.mark.parametrize("columns", [1, 2, 3, 5, 8, 16, 40])
@pytest.mark.parametrize("source", ["memory", "thin tiles"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_long_sum_of_equal_terms_is_within_its_bound(columns, source, is_weighted):
    """All its roundings go one way, so its error shows how long its chains of additions are."""
    rows = 2**18
    matrix = np.full((rows, columns), 0.1)
    np.save("a.npy", matrix)
    operand, options = (matrix, {}) if source == "memory" else ("a.npy", {"memory": "1MiB"})
    operands = ("ij,i->j", operand, np.ones(rows)) if is_weighted else ("ij->j", operand)
    plan = es.plan(*operands, rtol=1e-10, threads=1, **options)
    assert relative_error(plan.run(), np.full(columns, 0.1 * rows)) <= plan.report["error_estimate"]
