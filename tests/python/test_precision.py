"""`precision` forces a rung: it really runs, and its error is what the docs say at any scale."""

import numpy as np
import pytest

import einstream as es

PRODUCT = "ik,kj->ij"

# The least and the most relative error on normal data.
BANDS = {
    "f64": (0, 2e-15),
    "f32": (2e-8, 1e-6),
    "int16": (1e-5, 5e-4),
    "f16": (1e-4, 6e-4),
    "bf16": (1e-3, 4e-3),
    "int8": (4e-3, 2e-2),
    "fp8": (2e-2, 6e-2),
    "int4": (8e-2, 3e-1),
}

each_rung = pytest.mark.parametrize("precision", BANDS)
each_kind = pytest.mark.parametrize("dtype", ["float64", "complex128"])


def normal(rng, shape, dtype="float64"):
    values = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return values.astype(dtype)


def pair(rng, dtype="float64", m=131, k=257, n=109):
    return normal(rng, (m, k), dtype), normal(rng, (k, n), dtype)


def assert_in_band(got, exact, precision, slack=1):
    floor, ceiling = BANDS[precision]
    assert got.shape == exact.shape
    scale = np.abs(exact).max()
    error = np.linalg.norm((got - exact) / scale) / np.linalg.norm(exact / scale)
    assert floor <= error <= slack * ceiling


@each_rung
@each_kind
def test_a_rung_runs_and_is_named(rng, backend, precision, dtype):
    a, b = pair(rng, dtype)
    plan = es.plan(PRODUCT, a, b, precision=precision, backend=backend)
    got = plan.run()
    assert got.dtype == dtype
    assert_in_band(got, a @ b, precision)
    for steps in (plan.steps, plan.report["steps"]):
        assert [step["precision"] for step in steps] == [precision]
    assert (plan.report["backend"], plan.report["error_estimate"]) == (backend, None)


@each_rung
@each_kind
@pytest.mark.parametrize("memory", ["1MiB", "1GiB"])
def test_a_matrix_times_its_transpose(rng, backend, precision, dtype, memory):
    a = normal(rng, (2100, 131), dtype)
    np.save("a.npy", a)
    x = es.open("a.npy")
    got = (x.T @ x).compute(precision=precision, backend=backend, memory=memory)
    # The diagonal is large, and would hide the other elements' errors.
    off_diagonal = 1 - np.eye(131)
    assert_in_band(got * off_diagonal, (a.T @ a) * off_diagonal, precision, slack=2)
    assert np.allclose(np.diag(got), np.diag(a.T @ a), rtol=0, atol=2100 * 10 * BANDS[precision][1])


@each_rung
@each_kind
def test_extreme_scales(rng, backend, precision, dtype):
    a, b = pair(rng, dtype, 40, 150, 50)
    for scales in [(1e45, 1e45), (1e-25, 1e-25), (1e300, 1e-300), (1e150, 1e150), (1e-305, 1e100)]:
        x, y = a * scales[0], b * scales[1]
        got = es.einsum(PRODUCT, x, y, precision=precision, backend=backend)
        assert_in_band(got, x @ y, precision)


@each_rung
@each_kind
@pytest.mark.parametrize("bits", [20, 200])
def test_each_row_and_column_has_its_own_scale(rng, backend, precision, dtype, bits):
    a, b = pair(rng, dtype)
    rows, columns = (2.0 ** rng.integers(-bits, bits, shape) for shape in [(131, 1), 109])
    got = es.einsum(PRODUCT, a * rows, b * columns, precision=precision, backend=backend)
    assert_in_band(got / rows / columns, a @ b, precision)


@each_rung
@each_kind
@pytest.mark.parametrize("reach", [1e6, 1e100])
def test_a_graded_summed_index_is_balanced(rng, backend, precision, dtype, reach):
    a, b = pair(rng, dtype)
    grades = rng.permutation(np.geomspace(1 / reach, reach, len(b)))
    got = es.einsum(PRODUCT, a * grades, b / grades[:, None], precision=precision, backend=backend)
    assert_in_band(got, a @ b, precision, slack=2)


@each_rung
@each_kind
def test_zeros_stay_zeros(rng, backend, precision, dtype):
    a, b = pair(rng, dtype)
    a[[0, 77, 130]], a[:, 5], b[9], b[:, [3, 108]] = 0, 0, 0, 0
    got = es.einsum(PRODUCT, a, b, precision=precision, backend=backend)
    assert_in_band(got, a @ b, precision)
    assert not got[[0, 77, 130]].any()
    assert not got[:, [3, 108]].any()
    assert not es.einsum(PRODUCT, 0 * a, b, precision=precision, backend=backend).any()


@each_rung
@each_kind
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column(rng, backend, precision, dtype, value):
    a, b = pair(rng, dtype)
    exact, is_spoilt = a @ b, np.zeros((len(a), b.shape[1]), bool)
    a[17, 200] = b[3, 40] = value
    is_spoilt[17] = is_spoilt[:, 40] = True
    got = es.einsum(PRODUCT, a, b, precision=precision, backend=backend)
    np.testing.assert_array_equal(np.isfinite(got), ~is_spoilt)
    assert_in_band(got[~is_spoilt], exact[~is_spoilt], precision)


@each_rung
@pytest.mark.parametrize("value", [0.7, -0.7, 0.7 - 0.7j])
def test_long_sums_of_equal_terms_do_not_overflow(backend, precision, value):
    a = np.full((20, 20_000), value)
    got = es.einsum("ik,jk->ij", a, a.copy(), precision=precision, backend=backend)
    # Equal terms are all rounded the same way.
    np.testing.assert_allclose(got, 20_000 * value**2, rtol=min(20 * BANDS[precision][1], 0.3))


@each_rung
@each_kind
def test_the_least_budget(rng, least, backend, precision, dtype):
    a, b = pair(rng, dtype)
    lazy, options = es.einsum(PRODUCT, a, b, lazy=True), {"precision": precision, "threads": 2}
    memory = least(lazy, backend=backend, **options)
    plan = lazy.plan(memory=memory, backend=backend, **options)
    assert_in_band(plan.run(), a @ b, precision)
    assert plan.report["peak_memory"] <= memory


@each_rung
@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("ki,jk->ji", [(150, 61), (47, 150)]),
        ("bik,bkj->bij", [(3, 40, 150), (3, 150, 50)]),
        ("akbl,lck->cab", [(7, 11, 9, 13), (13, 50, 11)]),
        ("ik,kl,lj->ij", [(60, 70), (70, 80), (80, 50)]),
    ],
    ids=["transposed", "batch", "tensors", "chain"],
)
def test_other_contractions(rng, backend, precision, expr, shapes):
    operands = [normal(rng, shape)[::-1] for shape in shapes]
    got = es.einsum(expr, *operands, precision=precision, backend=backend)
    assert_in_band(got, np.einsum(expr, *operands, optimize=True), precision, slack=1.5)


@pytest.mark.parametrize("precision", list(BANDS)[1:])
@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("c8", "c8"), ("f8", "c16"), ("i2", "f8")])
def test_operands_of_other_types(rng, backend, precision, dtypes):
    a = (100 * normal(rng, (60, 200), "c16" if dtypes[0] == "c8" else "f8")).astype(dtypes[0])
    b = normal(rng, (200, 70), dtypes[1])
    got = es.einsum(PRODUCT, a, b, precision=precision, backend=backend)
    assert got.dtype == np.result_type(a, b)
    assert_in_band(got, a.astype("complex128") @ b, precision)


@each_rung
def test_alpha_and_beta(rng, precision):
    a, b = pair(rng)
    old = normal(rng, (len(a), b.shape[1]))
    got = es.einsum(PRODUCT, a, b, precision=precision, alpha=-2, beta=0.5, out=old.copy())
    assert_in_band(got, old / 2 - 2 * (a @ b), precision)


@each_rung
def test_integers_and_work_that_is_bound_by_memory_keep_their_type(rng, precision):
    whole = rng.integers(-30_000, 30_000, (100, 100))
    got = es.einsum(PRODUCT, whole, whole, precision=precision)
    np.testing.assert_array_equal(got, whole @ whole, strict=True)
    a, b = pair(rng)
    assert_in_band(es.einsum("ik,k->i", a, b[:, 0], precision=precision), a @ b[:, 0], "f64")


@pytest.mark.parametrize("precision", list(BANDS)[1:])
@pytest.mark.parametrize("side", [60, 512], ids=["recomputed", "probed"])
def test_a_forced_rung_is_checked_and_kept(rng, precision, side):
    a, b = pair(rng, m=side, k=side, n=side)
    (floor, ceiling), options = BANDS[precision], {"precision": precision, "threads": 1}
    plan = es.plan(PRODUCT, a, b, rtol=floor, **options)
    with pytest.warns(es.AccuracyWarning, match="precision"):
        got = plan.run()
    assert_in_band(got, a @ b, precision)
    error = np.linalg.norm(got - a @ b) / np.linalg.norm(got)
    assert plan.report["error_estimate"] == pytest.approx(error, rel=0.2)
    # A probe is trusted to a factor of three.
    plan = es.plan(PRODUCT, a, b, atol=4 * ceiling * np.linalg.norm(got), **options)
    np.testing.assert_array_equal(plan.run(), got)
    assert (plan.report["warning"], plan.report["retries"]) == (None, 0)


@pytest.mark.parametrize("name", ["", "f128", "int32", "fast"])
def test_an_unknown_rung_is_refused_with_the_choices(name):
    with pytest.raises(ValueError, match="bf16") as refusal:
        es.einsum(PRODUCT, np.eye(3), np.eye(3), precision=name)
    assert isinstance(refusal.value, es.Error)


def test_a_report_names_the_arithmetic_that_ran(rng):
    # The plan sees two matrices. The kernel sees that one is a vector, which gains nothing by a rung.
    a, column = rng.standard_normal((64, 64)), rng.standard_normal((64, 1))
    b = np.broadcast_to(column, (64, 64))
    plan = es.plan("ik,kj->ij", a, b, precision="int8")
    np.testing.assert_allclose(plan.run(), a @ b, atol=1e-12)
    assert " in int8" in str(plan)
    assert [step["precision"] for step in plan.report["steps"]] == ["f64"]
