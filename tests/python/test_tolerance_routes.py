"""A tolerance holds however it is given, and good results get no warning."""

import warnings

import numpy as np
import pytest

import einstream as es

pytestmark = pytest.mark.filterwarnings("error::einstream.AccuracyWarning")


def error(found, exact):
    return np.linalg.norm(np.ravel(np.asarray(found, "f8") - exact)) / np.linalg.norm(
        np.ravel(exact)
    )


@pytest.mark.parametrize("route", ["keyword", "config", "lazy", "astype", "shards"])
def test_operands_are_not_rounded_to_a_narrow_type(rng, route):
    # Rounding the offset to f32 would leave an error of 1e-4.
    a, b = rng.standard_normal((2, 100, 100))
    a, b = a + 1000, b - b.mean(0)
    narrow = {"dtype": "float32", "casting": "same_kind"}
    with es.config(rtol=None if route == "keyword" else 1e-6):
        if route == "lazy":
            found = es.einsum("ik,kj->ij", a, b, lazy=True, **narrow).compute()
        elif route == "astype":
            found = (es.open(a).astype("f4") @ es.open(b).astype("f4")).compute()
        elif route == "shards":
            for index in range(2):
                found = es.einsum("ik,kj->ij", a, b, out="c.npy", shard=(index, 2), **narrow)
        else:
            found = es.einsum(
                "ik,kj->ij", a, b, rtol=1e-6 if route == "keyword" else None, **narrow
            )
    assert found.dtype == "float32"
    assert error(found, a @ b) <= 1e-6


def test_without_a_tolerance_a_conversion_rounds():
    assert float(es.open(np.array(1.0001)).astype("f2").astype("f8").compute(precision="f64")) == 1


@pytest.mark.parametrize(
    ("expr", "dtype", "words"),
    [("ki->i", "float16", "overflow of f"), ("ki->ki", "bfloat16", "wider dtype")],
)
def test_the_merge_of_shards_answers_for_its_rounding(rng, expr, dtype, words):
    job = {"out": "c.h5", "dtype": dtype, "casting": "unsafe", "rtol": 1e-3}
    values = 30 + rng.random((4000, 8))
    es.einsum(expr, values, shard=(0, 2), **job)
    with pytest.warns(es.AccuracyWarning, match=words):
        es.einsum(expr, values, shard=(1, 2), **job)


def time_steps(a, b):
    state = b[0]
    for _ in range(200):
        state = state + 1e-3 * (abs(a[:, :20]) @ state)
    return state


GOOD = {
    "squared difference": lambda a, b: ((a - b) ** 2).mean(),
    "root of a difference": lambda a, b: abs(a - b) ** 0.5,
    "distance": lambda a, b: np.sqrt(((a - b) ** 2).sum(1)),
    "cube at zero": lambda a, b: (a - a) ** 3 + b,
    "weighted sum": lambda a, b: sum((a + day) * (1 / 300) for day in range(300)),
    "masked softmax": lambda a, b: np.exp(a + np.where(np.eye(20), -np.inf, 0)).sum(1),
    "time steps": time_steps,
}


@pytest.mark.parametrize("name", GOOD)
def test_a_good_result_gets_no_warning(rng, name):
    a, b = 1 + rng.random((2, 20, 20))
    b[0] = a[0]
    found = GOOD[name](es.open(a), es.open(b)).compute(rtol=1e-6)
    assert error(found, GOOD[name](a, b)) <= 1e-6


def test_where_there_is_no_bound_that_is_said_in_words():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert (es.open(np.array([1.0, np.inf])) * 2).min().compute(rtol=1e-3) == 2
    (message,) = [str(warning.message) for warning in seen]
    assert "no bound" in message
    assert not {"NaN", "inf"} & set(message.replace(";", "").split())


def test_checking_a_norm_repeats_no_product(rng):
    a, b = rng.standard_normal((2, 200, 200), "f4")
    plan = (es.open(a) @ b).norm().plan(rtol=1e-5)
    assert error(plan.run(), np.linalg.norm(a.astype("f8") @ b)) <= 1e-5
    assert plan.report["flops"] < 1.1 * 2 * 200**3


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f2", 200), ("f4", 1e20), ("f4", 1e-25), ("c8", 1e20), ("c8", 1e-25)]
)
def test_a_norm_neither_overflows_nor_vanishes(dtype, unit):
    found = es.open(np.array([3 * unit, 4 * unit], dtype)).norm().compute()
    assert found.dtype == np.empty(0, dtype).real.dtype
    assert float(found) == pytest.approx(5 * unit, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: (-1 / s).exp(),
        lambda s: (-1 / (s + 1e-30)).exp(),
        lambda s: (-(s**-1.0)).exp(),
        lambda s: (1e4 * (s - 1)).exp(),
        lambda s: (s + 1e-30) ** -0.5,
        lambda s: s.astype("complex128") ** 1.5,
        lambda s: s.norm(),
    ],
)
def test_a_function_of_a_sum_that_has_cancelled_is_not_taken_for_exact(function):
    # The sum is 1, and comes out as 0.
    terms = es.open(np.array([[2.0**70], [1], [-(2.0**70)]]))
    total = abs(terms[0] + terms[1] + terms[2])
    with pytest.warns(es.AccuracyWarning):
        function(total).compute(rtol=1e-6)


@pytest.mark.parametrize("masked", [-np.inf, -1e30, -1e9])
def test_the_exponential_of_a_mask_is_an_exact_zero(rng, masked):
    scores = rng.standard_normal((40, 40))
    mask = np.triu(np.full((40, 40), masked), 1)
    found = (2 * es.open(scores) + mask).exp().compute(rtol=1e-10)
    assert error(found, np.exp(2 * scores + mask)) < 1e-10
