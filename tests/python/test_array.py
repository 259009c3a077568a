"""`Array`: rankings, groups, views, and what they read."""

import copy
import pickle

import h5py
import numpy as np
import pytest
import zarr

import einstream as es


def cost(tensor, **options):
    plan = tensor.plan(**options)
    return plan.run(), plan.report


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint64", "float16"])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
def test_topk_is_a_stable_sort(rng, least, dtype, largest, axis):
    values = rng.integers(0, 50, (70, 300)).astype(dtype)
    if dtype.endswith("int64"):
        values += np.iinfo(dtype).max - 50
    if "float" in dtype:
        values[rng.random(values.shape) < 0.01] = np.nan
    np.save("x.npy", values)
    # Sorting the reversed array, and reversing that, puts NaN and the lower of equal indices first.
    descending = (
        values.shape[axis] - 1 - np.flip(np.flip(values, axis).argsort(axis, "stable"), axis)
    )
    order = (descending if largest else values.argsort(axis, "stable")).take(range(7), axis)
    top, indices = es.open("x.npy").topk(7, axis, largest)
    np.testing.assert_array_equal(indices.compute(memory=least(indices)), order, strict=True)
    np.testing.assert_array_equal(
        top.compute(), np.take_along_axis(values, order, axis), strict=True
    )


def test_a_search_stores_no_scores(rng):
    vectors, queries = rng.standard_normal((20_000, 16)), rng.standard_normal((100, 16))
    np.save("vectors.npy", vectors)
    indices = (queries @ es.asarray("vectors.npy").T).topk(5)[1]
    found, report = cost(indices, memory="2MiB", scratch=False)
    np.testing.assert_array_equal(found, np.argsort(-queries @ vectors.T, axis=1)[:, :5])
    assert report["bytes_read"] < 1.01 * vectors.nbytes


@pytest.mark.parametrize("spoilt", [None, np.nan, np.inf])
def test_a_product_with_members_is_their_sums(rng, spoilt):
    values, labels = rng.standard_normal((3000, 50)), rng.integers(-1, 42, 3000)
    if spoilt is not None:
        values[7, 3] = values[np.argmax(labels == 41), 4] = spoilt
    expected_members = labels[:, None] == np.arange(40)
    with np.errstate(invalid="ignore"):
        expected = (expected_members[:, :, None] * values[:, None]).sum(0)
    members = (es.asarray(labels)[:, None] == np.arange(40)).astype(float)
    found, report = cost(members.T @ es.asarray(values))
    np.testing.assert_allclose(found, expected, atol=1e-11)
    assert report["flops"] < 5 * values.size
    np.testing.assert_allclose(np.dot(values.T, members), expected.T, atol=1e-11)
    np.testing.assert_array_equal(members.sum(0), expected_members.sum(0))
    np.testing.assert_array_equal(members.T.sum(0), expected_members.sum(1))
    other = rng.standard_normal((40, 3))
    np.testing.assert_allclose(members @ other, expected_members @ other)


def test_a_gram_matrix_of_standardised_bytes_computes_half(rng):
    genotypes = rng.integers(0, 3, (300, 4000), dtype="int8")
    np.save("g.npy", genotypes)
    g = es.asarray("g.npy", "float32")
    z = (g - g.mean(0)) / g.std(0)
    expected = (genotypes - genotypes.mean(0)) / genotypes.std(0)
    for memory in ("1MiB", "64MiB"):
        np.testing.assert_allclose(
            (z @ z.T).compute(memory=memory), expected @ expected.T, atol=0.02
        )


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_variance_is_stable_and_takes_one_pass(rng, axis):
    values = (1e4 + rng.standard_normal((3000, 200))).astype("float32")
    np.save("x.npy", values)
    found, report = cost(es.open("x.npy").var(axis, ddof=1), memory="1MiB")
    np.testing.assert_allclose(found, values.astype(float).var(axis, ddof=1), 1e-6)
    assert report["bytes_read"] < 1.01 * values.nbytes


def test_a_long_running_sum(rng):
    values = rng.integers(-9, 9, (3, 10_001))
    np.testing.assert_array_equal(es.open(values).cumsum(1).compute(), values.cumsum(1))
    np.testing.assert_array_equal(es.open(values).cumsum().compute(), values.cumsum())


@pytest.fixture
def chunked(rng):
    values = rng.standard_normal((120, 50, 40))
    zarr.create_array("x.zarr", data=values, chunks=(10, 50, 40))
    return values


def test_an_index_array_reads_only_its_chunks(chunked):
    x = es.asarray("x.zarr")
    whole = cost(x.sum())[1]["bytes_read"]
    found, report = cost(x[[3, 5, 118, 111]])
    np.testing.assert_array_equal(found, chunked[[3, 5, 118, 111]])
    assert report["bytes_read"] < whole * 2.1 / 12


def test_splitting_an_axis_makes_no_copy(chunked):
    years = es.asarray("x.zarr").reshape(4, 30, 50, 40)
    found = (years - years.mean(0)).compute("anomalies.npy", memory="2MiB", scratch=False)
    expected = chunked.reshape(4, 30, 50, 40)
    np.testing.assert_allclose(found, expected - expected.mean(0), atol=1e-14)


def test_stacked_means_of_groups_take_one_pass(chunked):
    x = es.asarray("x.zarr")
    groups = [np.arange(first, 117, 7) for first in range(7)]
    found, report = cost(np.stack([x[group].mean(0) for group in groups], 1))
    np.testing.assert_allclose(
        found, np.stack([chunked[own].mean(0) for own in groups], 1), atol=1e-14
    )
    assert report["bytes_read"] < 1.1 * cost(x.sum())[1]["bytes_read"]


@pytest.mark.parametrize(
    "function",
    [
        np.log,
        np.cos,
        np.isfinite,
        lambda x: x == 0,
        lambda x: x * np.log(x),
        lambda x: x / x,
        np.tanh,
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_absent_chunks_are_zeros_under_any_function(rng, least, function):
    values = np.zeros((40, 40))
    with h5py.File("x.h5", "w") as file:
        stored = file.create_dataset("x", (40, 40), "f8", chunks=(8, 8))
        stored[8:16, 16:24] = values[8:16, 16:24] = rng.uniform(1, 2, (8, 8))
    sums = function(es.asarray("x.h5")).sum(0)
    np.testing.assert_allclose(sums.compute(memory=least(sums)), function(values).sum(0))


def test_more_files_than_may_be_open(rng, python):
    parts = rng.standard_normal((300, 2, 5))
    for number, part in enumerate(parts):
        np.save(f"part{number}.npy", part)
    python("""
        import resource, einstream as es
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        es.open("part*.npy", concat=0).compute("whole.npy")
    """)
    np.testing.assert_array_equal(np.load("whole.npy"), np.concatenate(parts))


def test_files_that_do_not_fit_are_named():
    np.save("a1.npy", np.ones((2, 3)))
    np.save("a2.npy", np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"a2\.npy"):
        es.open("a*.npy", concat=0)
    with pytest.raises(FileNotFoundError, match=r"b\*"):
        es.open("b*.npy", concat=0)


def test_assignment_changes_only_the_array():
    values = np.arange(6.0)
    x = es.asarray(values)
    kept = copy.deepcopy(x)
    x[x > 3] = -1
    x[1:3] += 10
    x *= 2
    assert x.tolist() == [0, 22, 24, 6, -2, -2]
    assert kept.tolist() == values.tolist() == [0, 1, 2, 3, 4, 5]


def test_it_passes_for_a_number_and_a_stored_one_pickles():
    np.save("x.npy", np.array([[1, 5], [7, 2]], "int16"))
    x = pickle.loads(pickle.dumps(es.asarray("x.npy")))
    assert (type(x), x.nbytes, x.item(2), f"{x.mean():.2f}") == (es.Array, 8, 7, "3.75")
    assert "abcd"[x.argmax()] == "c"


def test_a_buffer_may_be_filled_again():
    x, buffer = es.asarray(np.zeros((2, 2))), np.ones((1, 2))
    x[0] = buffer
    y = x + buffer
    buffer *= 7
    assert y.tolist() == [[2, 2], [1, 1]]
    assert np.divide(1, y, out=np.zeros_like(y), where=y > 1).tolist() == [[0.5, 0.5], [0, 0]]
    assert round(y.mean() / 7, 2) == 0.21


def test_numpy_is_lenient_with_a_plain_tensor():
    number = es.open(np.array(2.0))
    assert np.prod(number, axis=0) == np.add.reduce(number) == 2
    assert type(np.roll(number, 1)) is np.ndarray
