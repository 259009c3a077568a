"""Jobs that no probe can check as a whole: their bound holds, and costs no second pass."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import einstream as es

pytestmark = pytest.mark.filterwarnings("error::einstream.AccuracyWarning")

ROWS, DEPTH, COLUMNS = 3000, 500, 400
# A job with a tolerance samples its files, to see whether they are worth screening.
SAMPLING = 1.01


def softmax(x):
    exponentials = np.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def covariance(x):
    centred = x - x.mean(axis=0)
    return centred.T @ centred


def distances(x, w):
    return np.sqrt((x * x).sum(axis=1)[:, None] + (w * w).sum(axis=0) - 2 * (x @ w))


def weighted_mean(x, w):
    """As xarray has it: the weights of the missing elements are left out, and may sum to zero."""
    weights = abs(w[:, 0])
    total = (~np.isnan(x) * weights).sum(axis=1)
    return (np.where(np.isnan(x), 0, x) * weights).sum(axis=1) / np.where(total != 0, total, np.nan)


# Each takes a matrix and weights, as numpy arrays or as lazy ones.
JOBS = {
    "exp": lambda x, w: np.exp(x),
    "sigmoid": lambda x, w: 1 / (1 + np.exp(-x)),
    "softmax": lambda x, w: softmax(x),
    "log-sum-exp": lambda x, w: np.log(np.exp(x).sum(axis=0)),
    "polynomial": lambda x, w: x * x * 0.3 + x,
    "sum of positives": lambda x, w: np.where(x > 0, x, 0).sum(axis=0),
    "nanmean": lambda x, w: np.nanmean(x, axis=0),
    "std": lambda x, w: x.std(axis=0),
    "standardized": lambda x, w: (x - x.mean(axis=0)) / x.std(axis=0),
    "norms": lambda x, w: np.linalg.norm(x, axis=1),
    "max": lambda x, w: x.max(axis=0),
    "cumsum": lambda x, w: np.cumsum(x, axis=1),
    "tanh of a product": lambda x, w: np.tanh(x @ w + 0.1),
    "exp of a product": lambda x, w: np.exp(x @ w),
    "max of a product": lambda x, w: (x @ w).max(axis=1),
    "loss": lambda x, w: ((x @ w - x[:, :COLUMNS]) ** 2).sum(),
    "two layers": lambda x, w: np.maximum(x @ w, 0) @ w.T,
    "attention": lambda x, w: softmax(x @ w),
    "distances": distances,
    "picked rows": lambda x, w: x[np.arange(ROWS, 0, -3) - 1].sum(axis=0),
    "product of halves": lambda x, w: (x[: ROWS // 2] * x[ROWS // 2 :]).sum(axis=0),
    "weighted mean": weighted_mean,
    "narrow product": lambda x, w: x @ w[:, :32],
    "sums of groups": lambda x, w: np.stack([x[at::40].sum(axis=0) for at in range(40)]),
    "covariance": lambda x, w: covariance(x),
    "batch of products": lambda x, w: x.reshape(-1, 50, 20) @ x.reshape(-1, 20, 50),
}


def operands(rng, dtype):
    x = rng.standard_normal((ROWS, DEPTH))
    w = rng.standard_normal((DEPTH, COLUMNS)) / DEPTH**0.5
    return x.astype(dtype), w.astype(dtype)


def lazy(job, x, w):
    np.save("x.npy", x)
    return es.open(job(es.asarray("x.npy"), es.asarray(w)))


def run(tensor, **options):
    plan = tensor.plan(**{"threads": 2, "memory": "256MiB"} | options)
    found = plan.run()
    return np.load(options["out"]) if "out" in options else np.asarray(found), plan.report


def with_warnings(tensor, **options):
    """The result, and whether it came with a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, _ = run(es.open(tensor), **options)
    return found, any(each.category is es.AccuracyWarning for each in caught)


def relative_error(found, exact):
    return np.linalg.norm(np.ravel(found - exact)) / np.linalg.norm(np.ravel(exact))


def precisions_of_products(report):
    largest = max(step["flops"] for step in report["steps"])
    return {step["precision"] for step in report["steps"] if step["flops"] > largest / 2}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 1e-3), ("f8", 1e-8)])
def test_ordinary_data_takes_one_run_and_no_more_reads(rng, name, dtype, rtol):
    x, w = operands(rng, dtype)
    tensor = lazy(JOBS[name], x, w)
    _, unchecked = run(tensor)
    found, checked = run(tensor, rtol=rtol)
    assert checked["retries"] == 0
    assert checked["bytes_read"] <= SAMPLING * unchecked["bytes_read"]
    assert found.dtype == dtype
    error = relative_error(found, JOBS[name](x.astype("f8"), w.astype("f8")))
    # A probe's estimate scatters, and numpy rounds too.
    assert error <= 1.5 * checked["error_estimate"] + 1e-15
    assert checked["error_estimate"] <= rtol


@pytest.mark.parametrize(
    "name", ["exp", "softmax", "tanh of a product", "max of a product", "batch of products"]
)
def test_single_precision_stays_single(rng, name):
    _, report = run(lazy(JOBS[name], *operands(rng, "f4")), rtol=1e-3)
    assert "f32" in precisions_of_products(report)


def test_a_tolerance_that_f32_cannot_be_shown_to_meet_is_not_tried_in_it(rng):
    x, w = operands(rng, "f4")
    found, report = run(lazy(JOBS["exp of a product"], x, w), rtol=1e-6)
    assert report["retries"] == 0
    assert precisions_of_products(report) == {"f64"}
    assert relative_error(found, np.exp(x.astype("f8") @ w)) < 1e-7


def offset(rng, x, w):
    return x + 3000, w


def cancelling(rng, x, w):
    """Two huge terms of each sum cancel, so that f32 loses the others."""
    x[:, 0] = x[:, 1] = 1e6 * x[:, 0]
    w[1] = -w[0]
    return x, w


def one_bad_row(rng, x, w):
    x[77, :2] = 1e7
    w[1] = -w[0]
    return x, w


HARD_DATA = {
    "offset": offset,
    "cancelling": cancelling,
    "one bad row": one_bad_row,
    "tiny": lambda rng, x, w: (x * 1e-22, w * 1e-20),
    "huge": lambda rng, x, w: (x * 1e20, w * 1e19),
    "far below zero": lambda rng, x, w: (x - 100, w),
    "heavy tails": lambda rng, x, w: (x / np.flip(x), w),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("data", HARD_DATA)
def test_hard_data_meets_the_tolerance_or_warns(rng, name, data):
    x, w = HARD_DATA[data](rng, *operands(rng, "f4"))
    found, has_warned = with_warnings(lazy(JOBS[name], x, w), rtol=1e-3)
    with np.errstate(all="ignore"):
        exact = JOBS[name](x.astype("f8"), w.astype("f8"))
        error = relative_error(found, exact)
        # The only excuse is that the exact result, once it is put in f32, is not good enough itself.
        is_storable = relative_error(np.asarray(exact).astype("f4"), exact) < 1e-6
    assert error <= 1e-3 or np.array_equal(found, exact) or (has_warned and not is_storable)


def with_hard_data_too(test):
    return pytest.mark.parametrize("change", [lambda rng, x, w: (x, w), cancelling, one_bad_row])(
        test
    )


@with_hard_data_too
def test_the_greatest_values_of_a_product(rng, change):
    x, w = change(rng, *operands(rng, "f4"))
    values, _ = (es.open(x) @ es.open(w)).topk(5)
    found, _ = run(values, rtol=1e-4)
    assert relative_error(found, -np.sort(-x.astype("f8") @ w)[:, :5]) < 1e-4


@with_hard_data_too
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_in_narrow_floats(rng, change, dtype):
    x, w = change(rng, *operands(rng, "f4"))
    w = w.astype(dtype)
    found, _ = run(lazy(JOBS["tanh of a product"], x, w), rtol=1e-4)
    assert relative_error(found, np.tanh(x.astype("f8") @ w.astype("f8") + 0.1)) < 1e-4


@with_hard_data_too
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantized_weights(rng, change, format):
    x, w = change(rng, *operands(rng, "f4"))
    weights = es.quantize(w.T.copy(), format)
    product = es.einsum("ik,jk->ij", x, weights, lazy=True)
    found, _ = run(es.open(np.tanh(es.asarray(product))), rtol=1e-4)
    assert relative_error(found, np.tanh(x.astype("f8") @ weights.dequantize().T)) < 1e-4


@with_hard_data_too
@pytest.mark.parametrize("name", ["tanh of a product", "distances", "loss"])
def test_shards_meet_the_tolerance_together(rng, change, name):
    x, w = change(rng, *operands(rng, "f4"))
    tensor = lazy(JOBS[name], x, w)
    results = [tensor.compute("c.zarr", shard=(index, 3), rtol=1e-4) for index in range(3)]
    exact = JOBS[name](x.astype("f8"), w.astype("f8"))
    assert relative_error(np.asarray(results[-1]), exact) < 1e-4


@pytest.mark.parametrize("spread", [1, 1e-1, 1e-2, 1e-3])
def test_distances_between_near_points(rng, spread):
    """The nearer they are, the more of their squares cancels. Only the result shows how near."""
    centre = rng.standard_normal(DEPTH)
    x = (centre + spread * rng.standard_normal((ROWS, DEPTH))).astype("f4")
    w = (centre + spread * rng.standard_normal((COLUMNS, DEPTH))).T.astype("f4")
    found, report = run(lazy(distances, x, w), rtol=1e-3)
    assert (
        relative_error(found, distances(x.astype("f8"), w.astype("f8")))
        <= report["error_estimate"]
        < 1e-3
    )
    assert precisions_of_products(report) == {"f32" if spread == 1 else "f64"}


def test_indices_and_counts_are_exact_in_f32_unless_a_number_is_not(rng):
    x, _ = operands(rng, "f4")
    x[0] = 0.1
    np.save("x.npy", x)
    tensor = es.open("x.npy")
    found, report = run(tensor.topk(1)[1], rtol=1e-6)
    np.testing.assert_array_equal(found[:, 0], x.argmax(axis=1))
    assert "f64" not in {step["precision"] for step in report["steps"]}
    assert report["error_estimate"] == 0

    # In f32 all of these are equal.
    near = es.open(1 + 1e-12 * np.arange(100.0)).astype("f4")
    assert near.topk(1)[1].compute(rtol=1e-6) == [99]


@pytest.mark.parametrize(
    "parts", [lambda x: (x[:500], x[500:1000]), lambda x: (x[[3, 1]], x[[4, 0]])]
)
def test_small_parts_of_a_large_array_that_underflow_warn(rng, parts):
    x = rng.standard_normal((1500, 300))
    x[:1000] *= 1e-200
    np.save("x.npy", x)
    x = es.asarray("x.npy")
    left, right = parts(x)
    _, has_warned = with_warnings(
        (left * right * 1e300).sum(axis=0) + x[1000:].sum(axis=0) * 1e-120, rtol=1e-6
    )
    assert has_warned


def test_a_guard_against_zero_that_rounding_decides_is_not_trusted(rng):
    x, _ = operands(rng, "f4")
    x = abs(x) + 1
    # In f32 these elements vanish beside the one, and the guard then takes its other branch.
    x[::2] = 1e-9
    difference = (es.asarray(x) + 1) - 1
    found, has_warned = with_warnings(np.where(difference != 0, difference, 7), rtol=1e-4)
    assert not has_warned
    assert relative_error(found, x) < 1e-4


PARTS_OF_A_COPY = {
    "two slices": lambda x: (x.reshape(-1)[:150000], x.reshape(-1)[150000:300000]),
    "one slice": lambda x: (x.reshape(-1)[:150000],) * 2,
    "picks": lambda x: (x.reshape(900, 500)[np.arange(600) * 7 % 600],) * 2,
    "many picks": lambda x: (x.reshape(900, 500)[np.arange(1000) % 600],) * 2,
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", PARTS_OF_A_COPY)
def test_small_parts_of_a_reshaped_array_that_underflow_warn(name, order):
    """In Fortran's order all of the array is copied for the reshape, and measured then."""
    x = np.ones((1500, 300), order=order)
    x[:1000] = 1e-200
    np.save("x.npy", x)
    left, right = PARTS_OF_A_COPY[name](es.asarray("x.npy"))
    found, has_warned = with_warnings(left * right * 1e300, rtol=1e-6)
    assert has_warned or np.allclose(found * 1e100, 1)


def test_a_file_that_failed_in_f32_is_written_again(rng):
    x, w = cancelling(rng, *operands(rng, "f4"))
    job = JOBS["tanh of a product"]
    found, report = run(lazy(job, x, w), rtol=1e-4, out="c.npy", memory="8MiB")
    assert report["retries"] == 1
    assert precisions_of_products(report) == {"f64"}
    assert relative_error(found, job(x.astype("f8"), w)) < 1e-7


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_product_that_does_not_fit_is_probed_on_the_way(rng, threads):
    x = rng.standard_normal((20000, 200)).astype("f4")
    w = (rng.standard_normal((200, 600)) / 14).astype("f4")
    options = {"out": "c.npy", "memory": "24MiB", "scratch": False, "threads": threads}
    tensor = lazy(lambda x, w: np.tanh(x @ w), x, w)
    found, report = run(tensor, rtol=3e-5, **options)
    assert (report["retries"], precisions_of_products(report)) == (0, {"f32"})
    assert report["bytes_read"] <= SAMPLING * x.nbytes
    assert report["peak_memory"] <= 24 << 20
    assert relative_error(found, np.tanh(x.astype("f8") @ w)) <= report["error_estimate"]


class StoppedError(Exception):
    pass


@pytest.mark.parametrize("is_hard", [False, True])
def test_a_resumed_run_still_checks_what_the_first_wrote(rng, is_hard):
    x = rng.standard_normal((20000, 200)).astype("f4")
    w = (rng.standard_normal((200, 600)) / 14).astype("f4")
    if is_hard:
        x, w = one_bad_row(rng, x, w)
    boxes = []
    most_boxes = np.inf

    def read(box):
        boxes.append(box)
        if len(boxes) > most_boxes:
            raise StoppedError
        return x[box]

    tensor = es.open(np.tanh(es.asarray(es.from_function(read, x.shape, x.dtype)) @ w))
    options = {"memory": "24MiB", "rtol": 3e-5, "resume": True}
    run(tensor, out="whole.npy", **options)
    # The next run stops near the end of its pass in f32. With hard data, a pass in f64 follows that.
    ends = [at for at, box in enumerate(boxes) if box[0].stop == len(x)]
    most_boxes = len(boxes) + ends[-2 if is_hard else -1] - 4
    with pytest.raises(StoppedError):
        run(tensor, out="c.npy", **options)
    most_boxes = np.inf
    found, report = run(tensor, out="c.npy", **options)
    assert report["tiles_reused"] > 0
    assert report["retries"] == is_hard
    assert relative_error(found, np.tanh(x.astype("f8") @ w)) <= 3e-5


def test_nans_that_are_skipped_take_no_second_read(rng):
    x, w = operands(rng, "f4")
    x[x > 1] = np.nan
    found, report = run(lazy(JOBS["nanmean"], x, w), rtol=1e-4)
    assert report["bytes_read"] <= SAMPLING * x.nbytes
    assert relative_error(found, np.nanmean(x.astype("f8"), axis=0)) <= report["error_estimate"]


def sea_temperatures(rng, dtype):
    """By day and place. Every fifth place is land, and one is under ice on all days but one."""
    x = 290 + rng.standard_normal((ROWS, DEPTH))
    x[:, ::5] = np.nan
    x[1:, 1] = np.nan
    return x.astype(dtype)


WITH_LAND = {
    "sum": lambda x, w: x.sum(axis=0),
    "std": lambda x, w: x.std(axis=0),
    "nanmean": JOBS["nanmean"],
    "nanmean in other units": lambda x, w: np.nanmean(x, axis=0, keepdims=True) * 1.75 - 459.5,
    "nanstd": lambda x, w: np.nanstd(x, axis=0),
    "nanmax": lambda x, w: np.nanmax(x, axis=0),
    "masked mean": lambda x, w: np.nanmean(np.where(x > 289, x, np.nan), axis=0),
    "anomalies": lambda x, w: x - np.nanmean(x, axis=0),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", WITH_LAND)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_result_with_nans_from_its_operand_is_computed_once(rng, name, dtype):
    x = sea_temperatures(rng, dtype)
    tensor = lazy(WITH_LAND[name], x, x[0])
    _, unchecked = run(tensor, out="unchecked.npy")
    with pytest.warns(es.AccuracyWarning, match="the result has a NaN"):
        found, checked = run(tensor, out="c.npy", rtol=1e-4)
    assert checked["retries"] == 0
    assert checked["bytes_read"] <= SAMPLING * unchecked["bytes_read"]
    # No more than the result's own rounding is lost.
    exact = WITH_LAND[name](x.astype("f8"), None)
    np.testing.assert_allclose(found, exact, rtol=np.finfo("f4").eps, atol=1e-9)


def ratio_of_exponentials(x):
    """It is e, but in f32 both terms overflow at 290."""
    return np.exp(x) / np.exp(x - 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "job",
    [
        lambda x, w: ratio_of_exponentials(x),
        lambda x, w: ratio_of_exponentials(x).mean(axis=0),
        lambda x, w: ratio_of_exponentials(np.nanmean(x, axis=0)),
    ],
)
def test_a_nan_that_f32_has_made_is_mended_beside_those_of_the_operand(rng, job):
    x = sea_temperatures(rng, "f4")
    assert np.isnan(job(x, None)).all()
    with pytest.warns(es.AccuracyWarning, match="the result has a NaN"):
        found, _ = run(lazy(job, x, x[0]), rtol=1e-3)
    exact = job(x.astype("f8"), None)
    assert np.isfinite(exact).mean() > 0.7
    np.testing.assert_allclose(found, exact, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_weights_that_happen_to_be_positive_need_no_magnitude(rng, dtype):
    def job(x, weights):
        total = (~np.isnan(x) * weights).sum(axis=1)
        sums = (np.where(np.isnan(x), 0, x) * weights).sum(axis=1)
        return sums / np.where(total != 0, total, np.nan)

    x = rng.standard_normal((4096, 2048)).astype("f4")
    weights = np.linspace(0.1, 1, x.shape[1], dtype=dtype)
    _, unchecked = run(lazy(job, x, weights))
    found, checked = run(lazy(job, x, weights), rtol=1e-6)
    assert checked["flops"] <= 1.1 * unchecked["flops"]
    assert relative_error(found, job(x.astype("f8"), weights)) <= checked["error_estimate"]


def test_a_mean_of_few_numbers_among_means_of_many_takes_one_run(rng):
    x = np.delete(sea_temperatures(rng, "f4"), np.s_[::5], axis=1)
    found, report = run(lazy(JOBS["nanmean"], x, x[0]), rtol=1e-6)
    assert report["retries"] == 0
    assert relative_error(found, np.nanmean(x.astype("f8"), axis=0)) <= report["error_estimate"]


@pytest.mark.parametrize("column", [0, 54_321, 99_999])
@pytest.mark.parametrize("threads", [1, 2, 16])
def test_a_witness_that_shares_the_pass_sees_every_tile(rng, column, threads):
    """One column hardly varies, so that f32 leaves nothing of its deviations."""
    x = rng.standard_normal((60, 100_000)).astype("f4")
    job = JOBS["standardized"]
    options = {"rtol": 1e-3, "threads": threads, "memory": "24MiB", "out": "c.npy"}
    _, ordinary = run(lazy(job, x, x[0]), **options)
    assert ordinary["retries"] == 0
    assert ordinary["bytes_read"] <= SAMPLING * x.nbytes
    x[:, column] = 1 + 1e-7 * x[:, column]
    found, report = run(lazy(job, x, x[0]), overwrite=True, **options)
    assert report["retries"] == 1
    assert relative_error(found, job(x.astype("f8"), None)) <= report["error_estimate"] <= 1e-3


def test_a_magnitude_that_is_sure_to_be_needed_shares_the_reads(rng):
    """Norms cannot tell how near a jump the elements of a product are."""
    x, w = operands(rng, "f8")
    found, report = run(lazy(lambda x, w: np.where(x @ w > 0.1, x @ w, 0), x, w), rtol=1e-8)
    assert report["bytes_read"] <= SAMPLING * x.nbytes
    assert relative_error(found, np.where(x @ w > 0.1, x @ w, 0)) < 1e-14


@pytest.mark.parametrize("size", [8, 1_000_000])
def test_a_quotient_of_numbers_that_have_underflowed_warns(rng, size):
    x = es.asarray(rng.uniform(-742, -740, size))
    with pytest.warns(es.AccuracyWarning):
        es.open(np.exp(x) / np.exp(x - 1)).compute(rtol=1e-6)


@pytest.mark.parametrize("columns", [256, 512, 768, 1024])
def test_a_factor_that_meets_several_tiles_is_measured_whole(rng, columns):
    """Its last third may be measured three times, and the rest never."""
    a, b = rng.standard_normal((384, 256)), rng.standard_normal((256, columns)) / 16
    b[-1] = -b[0]
    a[:256, 0] = a[:256, -1] = 1e15
    options = {"out": "c.zarr", "chunks": (128, 256), "memory": "10MiB", "threads": 2}
    with pytest.warns(es.AccuracyWarning):
        (es.open(a) @ b).compute(rtol=1e-8, **options)


def test_an_overflow_on_the_way_is_not_hidden(rng):
    """`tanh` makes 1 of an infinity, which a sum or a scaled factor has become."""
    lone_sum = np.einsum("i,j->j", es.asarray(np.full(10000, 1e305)), np.full(4, 1e-309))
    found, has_warned = with_warnings(np.tanh(lone_sum), rtol=1e-8)
    assert has_warned or relative_error(found, np.tanh(np.ones(4))) <= 1e-8

    a, b, c, d = rng.standard_normal((4, 64, 64)) / 8
    c *= 1e-310
    d[0, 0] = 1e306
    chain = es.asarray(a) @ b + 1000 * (es.asarray(c) @ d)
    found, has_warned = with_warnings(np.tanh(chain[None] + np.zeros((2, 1, 1))), rtol=1e-6)
    assert has_warned or relative_error(found[0], np.tanh(a @ b + 1000 * (c @ d))) <= 1e-6


# Each with the least and the greatest argument to try. Their bound is `Row::roundings`.
FUNCTIONS = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh"], (-80, 80)),
    **dict.fromkeys(["sin", "cos", "tan", "tanh", "arctan", "arcsinh"], (-1e7, 1e7)),
    **dict.fromkeys(["log", "log2", "log10"], (1e-30, 1e30)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh"], (-0.999999, 0.999999)),
    "log1p": (-0.999999, 1e30),
    "arccosh": (1, 1e30),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_function_is_within_the_roundings_that_are_allowed_for(rng, backend, name, dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("numpy has no wider type here")
    low, high = FUNCTIONS[name]
    small = 10 ** rng.uniform(-12, 0, 20000) * rng.choice([-1, 1], 20000)
    quarter_turns = np.arange(-2000, 2000) * np.pi / 2
    x = np.concatenate([small, 1 + small, 1 / small, quarter_turns, rng.uniform(-90, 90, 20000)])
    x = x.astype(dtype)
    x = x[(x >= low) & (x <= high)]
    function = getattr(np, name)
    found = es.open(function(es.asarray(x))).compute(backend=backend)
    exact = function(x.astype(np.longdouble))
    assert np.all(abs(found - exact) <= 8 * np.finfo(dtype).eps / 2 * abs(exact))


@pytest.mark.parametrize("seed", range(12))
def test_results_that_share_a_product_agree_with_numpy(seed):
    """Sums of a product may ride on its tiles, in any budget and on any number of threads."""
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.integers([500, 20, 300], [3000, 400, 1200])
    x, w = rng.standard_normal((rows, depth)), rng.standard_normal((depth, columns))
    x[: rng.integers(rows)] *= seed % 3 > 0
    v = rng.standard_normal((columns, 3))

    def results(x, w):
        product = x @ w
        return [np.tanh(product), abs(product).max(), product @ v, (product**2).sum(axis=0)]

    es.open(x).compute("x.zarr", chunks=(100, 64))
    lazies = results(es.asarray("x.zarr" if seed % 2 else x), es.asarray(w))
    options = {"memory": f"{rng.integers(3, 12)}MiB", "threads": int(rng.choice([1, 2, 8]))}
    _, *found = es.compute(*map(es.open, lazies), out=["c.npy", None, None, None], **options)
    for each, exact in zip([np.load("c.npy"), *found], results(x, w), strict=True):
        assert relative_error(each, exact) < 1e-13
