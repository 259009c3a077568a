"""`rtol` and `atol`: a result meets them or comes with a warning, and easy data gets no warning."""

import functools
import math
import types
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import einstream as es
from references import MIB

PRODUCT = "ik,kj->ij"
CHAIN = "ik,kl,lj->ij"

# Most lie where a rung below f64 may or may not do.
RTOLS = [*np.geomspace(1e-1, 1e-6, 12).tolist(), 1e-7, 1e-8, 1e-10, 1e-12]
SMALL_RTOLS = [10.0**-digits for digits in range(1, 13)]


def exact_product(a, b):
    """`a @ b` with some 20 bits more than f64 has, rounded once. No einstream is used."""
    if np.iscomplexobj(a) or np.iscomplexobj(b):
        parts = np.concatenate([a.real, a.imag], -1)
        real = exact_product(parts, np.concatenate([b.real, -b.imag], -2))
        return real + 1j * exact_product(parts, np.concatenate([b.imag, b.real], -2))

    def exponent(x, axis):
        return np.frexp(np.abs(x).max(axis, keepdims=True))[1]

    def head(x, axis):
        """So few leading bits that products of them add up without rounding."""
        unit = exponent(x, axis) - (52 - a.shape[-1].bit_length()) // 2
        return np.ldexp(np.rint(np.ldexp(x, -unit)), unit)

    a, b = a.astype("float64"), b.astype("float64")
    shift = (exponent(a, -2) - exponent(b, -1).swapaxes(-1, -2)) // 2
    a, b = np.ldexp(a, -shift), np.ldexp(b, shift.swapaxes(-1, -2))
    left, right = head(a, -1), head(b, -2)
    return left @ right + (left @ (b - right) + (a - left) @ b)


def relative_error(got, exact):
    """In the Frobenius norm, at any scale."""
    assert np.shape(got) == np.shape(exact)
    scale = np.abs(exact).max()
    return np.linalg.norm((got - exact) / scale) / np.linalg.norm(exact / scale)


def run(*job, **options):
    """What comes of an einsum, or of a lazy tensor, on one thread."""
    planner = job[0].plan if isinstance(job[0], es.Tensor) else functools.partial(es.plan, *job)
    plan = planner(**{"threads": 1, **options})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = plan.run()
    count = sum(own.category is es.AccuracyWarning for own in caught)
    assert count == (plan.report["warning"] is not None)
    assert plan.report["peak_memory"] <= plan.peak_memory
    rungs = {step["precision"] for step in plan.report["steps"]}
    return types.SimpleNamespace(
        result=result, is_low=bool(rungs - {"f64", "c128"}), rungs=rungs, **plan.report
    )


def met(exact, *job, rtol, **options):
    """A run that meets `rtol`, and gives no warning."""
    done = run(*job, rtol=rtol, **options)
    assert done.warning is None
    assert relative_error(done.result, exact) <= rtol
    return done


def honest(exact, *job, rtol, **options):
    """A run that meets `rtol`, or gives a warning."""
    done = run(*job, rtol=rtol, **options)
    if done.warning is None:
        error = relative_error(done.result, exact)
        assert error <= rtol, f"off by {error:.1e}; the estimate is {done.error_estimate}"
    return done


@pytest.fixture(scope="module")
def side():
    """The side of a product that is long enough, on this processor, to be run below f64."""
    for side in (512, 640, 768, 1024):
        a = np.empty((side, side))
        steps = es.plan(PRODUCT, a, a.copy(), rtol=1e-4, threads=1).steps
        if steps[0]["precision"] == "f32":
            return side
    pytest.fail("no product is planned in f32")


def normal(rng, n):
    return tuple(rng.normal(size=(2, n, n)))


def scaled(left, right, dtype="float64"):
    return lambda rng, n: [(x * s).astype(dtype) for x, s in zip(normal(rng, n), (left, right))]


def outlier_columns(rng, n):
    a, b = normal(rng, n)
    a[:, rng.choice(n, 4)] *= 1e3
    b[:, rng.choice(n, 4)] *= 1e3
    return a, b


def graded(rng, n):
    (a, b), grades = normal(rng, n), np.geomspace(1e-12, 1e12, n)
    return a * grades, b / grades[:, None]


def graded_unevenly(rng, n):
    """Half of the rows are graded one way and half the other, so no balance suits both."""
    (a, b), grades = normal(rng, n), np.geomspace(1e-3, 1e3, n)
    a[::2] *= grades
    a[1::2] /= grades
    return a, b * rng.permutation(grades)[:, None]


def cancelling(left_over, rows=slice(None), gain=1.0):
    """In `rows`, the second half of each sum takes away all but `left_over` of the first."""

    def make(rng, n):
        (a, b), half = normal(rng, n), n // 2
        b[half:] = -b[:half]
        a[rows, half:] = a[rows, :half] + left_over * a[rows, half:]
        a[rows] *= gain
        # Equal numbers would be rounded alike, and cancel on any rung.
        uneven = rng.uniform(1, 2, n)
        return a * uneven, b / uneven[:, None]

    return make


def one_bad_element(rng, n):
    """An error of rank one, which probes are the likeliest to miss."""
    a, b = normal(rng, n)
    b[:2] = 0
    a[3, :2], b[:2, 5] = (1e4 * math.pi, 1e4 * math.e), (1e4 * math.e, -1e4 * math.pi)
    return a, b


def complex_pair(make):
    return lambda rng, n: [x * np.exp(2j * rng.random()) for x in make(rng, n)]


def batch(rng, n):
    a, b = rng.normal(size=(2, 2, n, n))
    a[1] *= 1e-30
    b[1] *= 1e30
    return a, b


# How to make the operands, and the least `rtol` that must not warn.
FAMILIES = {
    "normal": (normal, 1e-12),
    "positive": (lambda rng, n: rng.random((2, n, n)), 1e-12),
    "cauchy": (lambda rng, n: rng.standard_cauchy((2, n, n)), 1e-12),
    "log-normal": (lambda rng, n: rng.lognormal(0, 4, (2, n, n)), 1e-12),
    "outlier columns": (outlier_columns, 1e-12),
    "constant": (lambda _, n: [np.full((n, n), 0.1), np.full((n, n), 1 / 3)], 1e-12),
    "graded": (graded, 1e-12),
    "graded unevenly": (graded_unevenly, 1e-12),
    "cancelling to 1e-3": (cancelling(1e-3), 1e-8),
    "cancelling to 1e-11": (cancelling(1e-11), 1e-1),
    "cancelling in a few rows": (cancelling(1e-5, slice(9, 12), 1e5), 1e-7),
    "one bad element": (one_bad_element, 1e-8),
    "near 1e45": (scaled(1e45, 1e45), 1e-12),
    "near 1e-25": (scaled(1e-25, 1e-25), 1e-12),
    "f32": (scaled(1, 1, "float32"), 1e-7),
    "f32 near 1e-25": (scaled(1e-25, 1e-18, "float32"), 1e-1),
    "complex": (lambda rng, n: rng.normal(size=(2, n, n, 2)).view(complex)[..., 0], 1e-12),
    "complex cancelling": (complex_pair(cancelling(1e-4)), 1e-7),
    "chain": (lambda rng, n: rng.normal(size=(3, n, n)), 1e-10),
    "cancelling chain": (lambda rng, n: [*cancelling(1e-4)(rng, n), normal(rng, n)[0]], 1e-6),
    "batch": (batch, 1e-12),
}

SLOW_FAMILIES = ["complex", "complex cancelling", "chain", "cancelling chain", "batch"]
LARGE_RTOLS = {name: RTOLS[::3] if name in SLOW_FAMILIES else RTOLS for name in FAMILIES}
SMALL_SIDES = [32, 64, 130]


def sweep(operands, rtols, quiet_rtol):
    """Tries each tolerance, and returns the share of runs that ended below f64."""
    expr = CHAIN if len(operands) == 3 else "...ik,...kj->...ij"
    exact, low = functools.reduce(exact_product, operands), 0
    for rtol in rtols:
        check = met if rtol >= quiet_rtol else honest
        low += check(exact, expr, *operands, rtol=rtol).is_low
    return low / len(rtols)


def test_the_reference_is_exact_where_f64_is_not(rng):
    a, b = cancelling(1e-11)(rng, 64)
    truth = [sum(Fraction(x) * Fraction(y) for x, y in zip(a[0], column)) for column in b.T]
    truth = np.array(truth, "float64")
    assert relative_error(exact_product(a, b)[0], truth) < 1e-9 < relative_error(a[0] @ b, truth)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_large_job_is_never_silently_wrong(rng, side, name):
    make, quiet_rtol = FAMILIES[name]
    share = sweep(list(make(rng, side)), LARGE_RTOLS[name], quiet_rtol)
    if quiet_rtol <= 1e-10:
        assert share >= 0.4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_small_job_runs_in_f64_and_is_never_silently_wrong(rng, name):
    make, quiet_rtol = FAMILIES[name]
    for n in SMALL_SIDES:
        assert sweep(list(make(rng, n)), SMALL_RTOLS, quiet_rtol) == 0


def test_those_are_over_a_thousand_cases():
    small = len(FAMILIES) * len(SMALL_SIDES) * len(SMALL_RTOLS)
    assert small + sum(map(len, LARGE_RTOLS.values())) >= 1000


@pytest.mark.parametrize("layer", ["h.0.attn.c_attn", "h.2.mlp.c_proj", "h.11.attn.c_proj"])
def test_layers_of_gpt2(layer):
    hub, safetensors = map(pytest.importorskip, ["huggingface_hub", "safetensors"])
    try:
        path = hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"GPT-2 is neither cached nor downloadable: {error}")
    with safetensors.safe_open(path, "numpy") as file:
        x = file.get_slice("wte.weight")[:768] + file.get_slice("wpe.weight")[:768]
        w = file.get_tensor(f"{layer}.weight")[:768, :768]
    assert sweep([x, w], RTOLS[::3], 1e-7) >= 0.5


def test_benzene_with_diffuse_functions():
    """Each step is accurate in f32, and the last ones magnify the error of the first."""
    pytest.importorskip("pyscf")
    from pyscf import ao2mo, gto, scf

    atoms = [
        (element, (radius * math.cos(k * math.pi / 3), radius * math.sin(k * math.pi / 3), 0))
        for element, radius in [("C", 1.397), ("H", 2.481)]
        for k in range(6)
    ]
    molecule = gto.M(atom=atoms, basis="6-31+g", verbose=0)
    _, orbitals = scf.hf.eig(scf.hf.get_hcore(molecule), molecule.intor("int1e_ovlp"))
    # Those with the largest coefficients are the ones that cancel.
    c = orbitals[:, np.argsort(np.linalg.norm(orbitals, axis=0))[-16:]]
    packed = ao2mo.restore(4, molecule.intor("int2e", aosym="s8"), molecule.nao)
    # PySCF's f64 is good to about 1e-6 here.
    exact = ao2mo.full(packed, c, compact=False).reshape((16,) * 4)
    job = ("pqrs,pi,qj,rk,sl->ijkl", es.open(packed).unpack_tril(1).unpack_tril(0), c, c, c, c)
    forced = run(*job, rtol=1e-3, precision="f32", memory="128MiB")
    assert relative_error(forced.result, exact) > 1e-3
    assert forced.warning
    chosen = run(*job, rtol=1e-3, memory="128MiB")
    assert relative_error(chosen.result, exact) <= 1e-3
    # The allowance for rounding in f64 is 1.4e-3 here, so only a looser tolerance is shown to hold.
    loose = run(*job, rtol=1e-2, memory="128MiB")
    assert loose.warning is None
    assert relative_error(loose.result, exact) <= 1e-2


@pytest.mark.parametrize("rtol", [1e-1, 1e-4, 1e-12])
@pytest.mark.parametrize("precision", [None, "f64", "f32"])
def test_a_term_that_f64_loses_is_not_lost_silently(rng, side, rtol, precision):
    terms = np.array([2.0**70, 1, -(2.0**70)])
    honest(np.float64(1), "k,k->", terms, np.ones(3), rtol=rtol, precision=precision)
    a, b = normal(rng, side)
    a[:, :3], b[:3] = 0, 1
    exact = a @ b + 1
    a[:, :3] = terms
    honest(exact, PRODUCT, a, b, rtol=rtol, precision=precision)


@pytest.mark.parametrize("rtol", [5e-15, 1e-14, 2e-14])
def test_nor_are_many_terms_that_each_vanish(rtol):
    a = np.full((40, 257), 2.0**-53)
    a[:, 0] = 1
    honest(np.full((40, 40), 1 + 2.0**-45), PRODUCT, a, np.ones((257, 40)), rtol=rtol)


def test_nor_in_one_element_of_a_large_product(rng, side):
    a, b = normal(rng, side)
    a[:, :3], b[:3] = 0, 0
    exact = a @ b
    a[7, :3], b[:3, 9] = [2.0**70, 1e4, -(2.0**70)], 1
    exact[7, 9] += 1e4
    for rtol in (1e-1, 1e-4):
        honest(exact, PRODUCT, a, b, rtol=rtol)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("is_large", [False, True])
def test_what_is_not_finite_warns_and_stays_in_its_row(rng, side, value, is_large):
    a, b = normal(rng, side if is_large else 20)
    a[3, 5] = value
    done = run(PRODUCT, a, b, rtol=1e-2)
    assert "NaN or an infinity" in done.warning
    assert done.error_estimate is None
    np.testing.assert_array_equal(done.result[3], value * b[5])
    assert relative_error(done.result[4:], a[4:] @ b) <= 1e-2


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e160, "f8"), (1e-160, "f8"), (1e-170, "f8"), (1e25, "f4"), (1e-25, "f4")]
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_beyond_its_types_range_warns(rng, side, scale, dtype, is_large):
    a, b = scaled(scale, scale, dtype)(rng, side if is_large else 20)
    assert run(PRODUCT, a, b, rtol=1e-8 if scale == 1e-160 else 1e-2).warning


@pytest.mark.parametrize("scales", [(1e150, 1e150), (1e-140, 1e-140), (1e300, 1e-300)], ids=str)
def test_a_result_near_the_ends_of_the_range_does_not(rng, side, scales):
    a, b = scaled(*scales)(rng, side)
    for rtol in (1e-2, 1e-5, 1e-11):
        met(a @ b, PRODUCT, a, b, rtol=rtol)


@pytest.mark.parametrize("how", ["chain", "alpha", "norm"])
def test_an_underflow_on_the_way_is_not_silent(rng, how):
    a, b = normal(rng, 8)
    if how == "chain":
        job = [CHAIN, a * 1e-200, b * 1e-200, np.full((8, 30), 1e300)]
        honest(a @ b @ np.full((8, 30), 1e-100), *job, rtol=1e-3)
    elif how == "alpha":
        honest(a @ b * 1e-100, PRODUCT, a * 1e-200, b * 1e-200, alpha=1e300, rtol=1e-3)
    else:
        honest(np.linalg.norm(a) * 1e-170, es.open(a * 1e-170).norm(), rtol=1e-3)


@pytest.mark.parametrize("expr", ["k,k->", "k->", "ik,k->i", "ki,k->i", "ik,jk->ij"])
def test_long_sums_of_equal_terms_whose_roundings_all_go_one_way(expr):
    k, terms = 500_000, expr.split("->")[0].split(",")
    operands = [np.full([k if index == "k" else 4 for index in term], 0.7) for term in terms]
    exact = np.full((4,) * len(expr.split("->")[1]), k * 0.7 ** len(terms))
    for rtol in (1e-12, 1e-13, 3e-14, 1e-14):
        honest(exact, expr, *operands, rtol=rtol)


@pytest.mark.parametrize("rtol", [1e-1, 1e-2, 1e-3, 1e-5])
@pytest.mark.parametrize("name", ["normal", "outlier columns", "complex"])
def test_the_estimate_is_near_the_error(rng, side, name, rtol):
    a, b = FAMILIES[name][0](rng, side)
    done = met(exact := a @ b, PRODUCT, a, b, rtol=rtol)
    assert done.is_low
    assert done.error_estimate == pytest.approx(relative_error(done.result, exact), rel=0.5)


def with_bad_rows(rng, side):
    """A few rows, away from the middle where the sample is, that only f64 gets right."""
    return cancelling(1e-7, slice(9, 12), 1e7)(rng, side)


@pytest.mark.parametrize("memory", [None, 16 * MIB])
def test_only_the_strips_at_fault_are_computed_again(rng, side, memory):
    a, b = with_bad_rows(rng, 2 * side)
    done = met(a @ b, PRODUCT, a, b, rtol=1e-4, memory=memory, out=np.empty_like(a))
    assert done.retries >= 1
    assert {"f32", "f64"} <= done.rungs
    assert 1 < done.flops / (2 * len(a) ** 3) < 1.6
    assert done.peak_memory <= (memory or math.inf)


def test_a_run_with_retries_gives_the_same_bits_again(rng, side):
    a, b = with_bad_rows(rng, 2 * side)
    first, second = (run(PRODUCT, a, b, rtol=1e-2, threads=2) for _ in range(2))
    assert first.retries == second.retries >= 1
    assert first.error_estimate == second.error_estimate
    np.testing.assert_array_equal(first.result, second.result)


@pytest.mark.parametrize(
    ("view", "order"), [(np.s_[::-2, 1::2], "C"), (np.s_[::2, ::-2], "F")], ids=["C", "F"]
)
def test_a_retry_writes_only_within_a_strided_out(rng, side, view, order):
    a, b = with_bad_rows(rng, 3 * side)
    whole = np.full((6 * side, 6 * side), 7.0, order=order)
    assert met(a @ b, PRODUCT, a, b, rtol=1e-2, out=whole[view]).retries >= 1
    whole[view] = 7
    assert (whole == 7).all()


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 1e-5), (">f8", 1e-3), ("c16", 1e-3)])
def test_an_out_of_another_type(rng, side, dtype, rtol):
    a, b = with_bad_rows(rng, side)
    met(a @ b, PRODUCT, a, b, rtol=rtol, out=np.empty(a.shape, dtype), casting="same_kind")


def test_an_out_that_is_an_operand(rng, side):
    a, b = with_bad_rows(rng, side)
    met(a @ b, PRODUCT, a, b, rtol=1e-3, out=a)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-9), ("float16", 1e-5)])
def test_an_out_too_narrow_for_the_tolerance_is_named(rng, dtype, rtol):
    a, b = normal(rng, 30)
    done = run(PRODUCT, a, b, rtol=rtol, out=np.empty(a.shape, dtype), casting="same_kind")
    assert f"as {dtype}" in done.warning or f"as f{dtype[-2:]}" in done.warning


def test_integers_stored_as_floats_are_checked(rng):
    a = rng.integers(1 << 20, size=(30, 30))
    product = es.einsum(PRODUCT, a, a, lazy=True)
    honest(a @ a, product, rtol=1e-12, out=np.empty(a.shape, "float32"))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_narrower_dtype_does_not_round_the_operands_silently(rng, side, is_large):
    a, b = cancelling(1e-5)(rng, side if is_large else 30)
    honest(a @ b, PRODUCT, a, b, rtol=1e-4, dtype="float32", casting="same_kind")


@pytest.mark.parametrize("is_large", [False, True])
def test_a_wider_dtype_lets_f32_operands_meet_any_tolerance(rng, side, is_large):
    a, b = scaled(1, 1, "float32")(rng, side if is_large else 30)
    met(exact_product(a, b) * 0.1, PRODUCT, a, b, rtol=1e-12, dtype="float64", alpha=0.1)


@pytest.mark.parametrize("rtol", [1e-2, 1e-5, 1e-11])
@pytest.mark.parametrize("alpha", [-0.3, 1e60, 2j])
def test_alpha(rng, side, alpha, rtol):
    a, b = normal(rng, side)
    done = met(alpha * (a @ b), PRODUCT, a, b, rtol=rtol, alpha=alpha)
    # A complex result costs more to check.
    assert done.is_low == (rtol > 1e-6) or alpha == 2j


@pytest.mark.parametrize("place", ["memory", "file"])
@pytest.mark.parametrize("left_over", [1, 1e-6])
def test_beta_is_added_once_even_where_it_cancels_the_product(rng, side, place, left_over):
    a, b = with_bad_rows(rng, side) if left_over == 1 else normal(rng, side)
    product = exact_product(a, b)
    old = 4 * product + left_over * rng.normal(size=a.shape)
    np.save("c.npy", old)
    out = old.copy() if place == "memory" else "c.npy"
    done = run(PRODUCT, a, b, rtol=1e-3, alpha=2, beta=-0.5, out=out)
    assert done.warning is None
    assert relative_error(np.asarray(done.result), 2 * product - old / 2) <= 1e-3


def test_beta_on_an_f32_array_that_cancels_the_product(rng):
    a, b = scaled(1, 1, "float32")(rng, 40)
    product = exact_product(a, b)
    old = (-10 * product + 1e-4).astype("float32")
    honest(product + 0.1 * old.astype("float64"), PRODUCT, a, b, rtol=1e-3, beta=0.1, out=old)


@pytest.mark.parametrize("share", [1e-1, 1e-2, 1e-5, 1e-10])
def test_atol_alone(rng, side, share):
    a, b = scaled(1e6, 1e3)(rng, side)
    exact = a @ b
    done = run(PRODUCT, a, b, atol=share * np.linalg.norm(exact))
    assert done.warning is None
    assert relative_error(done.result, exact) <= share
    assert done.is_low == (share > 1e-6)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_that_cancels_to_nothing_needs_atol(rng, side, is_large):
    a, b = cancelling(0)(rng, side if is_large else 30)
    assert "atol" in run(PRODUCT, a, b, rtol=1e-3).warning
    for atol in (1e-7, 1e-1):
        done = run(PRODUCT, a, b, rtol=1e-3, atol=atol)
        assert done.warning is None
        assert np.linalg.norm(done.result) <= atol


def test_zeros_need_none(rng, side):
    a, b = normal(rng, side)
    disjoint = [a * (np.arange(side) % 2), b * (1 - np.arange(side) % 2)[:, None]]
    for operands in ([0 * a, b], disjoint):
        done = run(PRODUCT, *operands, rtol=1e-3)
        assert (done.warning, done.error_estimate, done.result.any()) == (None, 0, False)


LINEAR = {
    "sum of products": lambda times, a, b: times(a, b) - 0.5 * times(b, a),
    "plus a row": lambda times, a, b: times(a, b) / 3 + b[0],
    "of sums": lambda times, a, b: times(a + b, a - b),
    "transposed": lambda times, a, b: -times(a, b).T,
    "sliced": lambda times, a, b: times(a, b)[1:, ::-1],
    "reshaped": lambda times, a, b: times(a, b).reshape(4, -1, len(a)),
    "weighted": lambda times, a, b: times(a, b) * a,
    "nearly equal products": lambda times, a, b: times(a + 1e-5 * b, b) - times(a, b),
}
# These are checked by way of their products.
SIZES = {
    "abs": lambda times, a, b: abs(times(a, b)),
    "abs of a difference": lambda times, a, b: abs(times(a + 1e-5 * b, b) - times(a, b)),
}
NOT_LINEAR = {
    "abs, less a number": lambda times, a, b: abs(times(a, b)) - 1,
    "exp": lambda times, a, b: np.exp(times(a, b) / 8),
    "sqrt": lambda times, a, b: np.sqrt(abs(times(a, b)) + 1),
    "quotient": lambda times, a, b: a / (times(a, b) ** 2 + 1),
    "max": lambda times, a, b: times(a, b).max(0),
}


@pytest.mark.parametrize("name", [*LINEAR, *SIZES, *NOT_LINEAR])
def test_lazy_graphs(rng, side, name):
    graph, (a, b) = {**LINEAR, **SIZES, **NOT_LINEAR}[name], normal(rng, side)
    lazy = graph(functools.partial(es.einsum, PRODUCT, lazy=True), es.open(a), es.open(b))
    exact = graph(np.matmul, a, b)
    for rtol in (1e-2, 1e-6):
        assert not met(exact, lazy, rtol=rtol).is_low or name not in NOT_LINEAR


def test_element_wise_work_on_f32_is_not_rounded_on_the_way(rng):
    a, b = scaled(1e6, 1, "float32")(rng, 30)
    met(b, (es.open(a) + b) - a, rtol=1e-6)


def test_a_cast_within_a_graph_counts_the_same_on_every_rung(rng, side):
    """Whether it is rounding or part of what is asked for, two tolerances must agree on it."""
    a, b = normal(rng, side)
    lazy = es.einsum(PRODUCT, es.open(a).astype("float16"), b, lazy=True)
    loose, tight = (run(lazy, rtol=rtol) for rtol in (1e-5, 1e-10))
    assert loose.warning is tight.warning is None
    assert relative_error(loose.result, tight.result) <= 1.1e-5


@pytest.mark.parametrize(("kind", "per"), [("int8", "axis:1"), ("int4", "block:32")])
def test_a_quantized_operand_is_taken_as_stored(rng, side, kind, per):
    a, w = normal(rng, side)
    q = es.quantize(w, kind, per=per)
    exact = a @ np.asarray(q.dequantize())
    for rtol in (1e-1, 1e-3, 1e-5, 1e-11):
        met(exact, PRODUCT, a, q, rtol=rtol)


def test_an_operand_with_missing_chunks(rng, side):
    a, b = with_bad_rows(rng, side)
    a[128:512] = 0
    stored = es.einsum("ij->ij", a, out="a.zarr", chunks=(128, 128))
    assert not Path("a.zarr/c/1/0").exists()
    for rtol in (1e-2, 1e-5):
        done = met(a @ b, PRODUCT, stored, b, rtol=rtol, out=np.ones_like(a), memory="4MiB")
        assert done.tiles_skipped > 0
        assert not done.result[128:512].any()


@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        (",->", [(), ()]),
        ("ii->", [(300, 300)]),
        ("ij->ji", [(1500, 1500)]),
        ("ik,kj->", [(700, 700), (700, 700)]),
        ("ik,k->i", [(2000, 2000), (2000,)]),
        ("i,j->ij", [(1500,), (1500,)]),
        (PRODUCT, [(100, 20_000), (20_000, 100)]),
        (PRODUCT, [(3, 1500), (1500, 1500)]),
        (PRODUCT, [(3000, 500), (500, 130)]),
        ("abk,kcd->dbca", [(23, 29, 601), (601, 31, 19)]),
    ],
    ids=str,
)
def test_outputs_of_any_shape(rng, expr, shapes):
    operands = [rng.random(shape) for shape in shapes]
    exact = np.einsum(expr, *operands, optimize=True)
    for rtol in (1e-2, 1e-11):
        assert met(exact, expr, *operands, rtol=rtol).error_estimate <= rtol


@pytest.mark.parametrize(("m", "k", "n"), [(0, 5, 7), (5, 0, 7), (2000, 0, 2000), (0, 0, 0)])
def test_empty_operands(m, k, n):
    done = run(PRODUCT, np.ones((m, k)), np.ones((k, n)), rtol=1e-3)
    assert done.warning is None
    np.testing.assert_array_equal(done.result, np.zeros((m, n)), strict=True)


@pytest.mark.parametrize("rtol", [0, 1e-1])
def test_integers_stay_exact(rng, side, rtol):
    a, b = rng.integers(-30_000, 30_000, (2, side, side), "int16")
    done = run(PRODUCT, a, b, rtol=rtol)
    assert (done.warning, done.error_estimate) == (None, 0)
    np.testing.assert_array_equal(done.result, a.astype("float64") @ b)


@pytest.mark.parametrize("times", [1, 1.5, 3, 8])
@pytest.mark.parametrize("precision", [None, "f32"])
def test_a_budget_that_is_accepted_is_enough_for_the_check(rng, side, least, times, precision):
    a, b = normal(rng, side)
    lazy = es.einsum(PRODUCT, a, b, lazy=True)
    options = {"rtol": 1e-3, "precision": precision, "out": np.empty_like(a)}
    memory = int(times * least(lazy, threads=1, **options))
    assert met(a @ b, lazy, memory=memory, **options).peak_memory <= memory


@pytest.mark.parametrize("name", ["rtol", "atol"])
@pytest.mark.parametrize("value", [-1e-3, np.nan, np.inf, "1e-3", 1j, [1e-3]], ids=str)
def test_a_bad_tolerance_is_refused(name, value):
    kind, text = (ValueError, name) if isinstance(value, float) else (TypeError, None)
    with pytest.raises(kind, match=text):
        es.einsum("i,i->", np.ones(3), np.ones(3), **{name: value})


@pytest.mark.parametrize(
    "call",
    [
        lambda a: es.einsum(PRODUCT, a, a, rtol=0),
        lambda a: es.matmul(a, a, rtol=0),
        lambda a: es.tensordot(a, a, rtol=0),
        lambda a: es.plan(PRODUCT, a, a, rtol=0).run(),
        lambda a: (es.open(a) * a).compute(rtol=0),
    ],
    ids=["einsum", "matmul", "tensordot", "plan", "compute"],
)
def test_the_warning_points_at_the_callers_line(rng, call):
    with pytest.warns(es.AccuracyWarning) as caught:
        call(rng.random((5, 5)))
    assert [(own.filename, own.lineno) for own in caught] == [
        (__file__, call.__code__.co_firstlineno)
    ]
