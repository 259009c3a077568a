"""Error feedback from `activations=`, and indices that stay in floats."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import einstream as es
from codes import FORMATS, decode, relative_error

SCHEMES = [
    {"format": "int4", "per": "block:32"},
    {"format": "uint4", "per": "block:48", "asymmetric": True},
    {"format": "int4", "per": "axis:0"},
    {"format": "int8", "per": "axis:0"},
    {"format": "int8"},
    {"format": "nf4"},
    {"format": "int4", "per": "block:32", "keep": [3, 200]},
    {"format": "rotated"},
    {"format": "rotated", "bits": 2.7, "keep": [9]},
    {"bits": 4.5},
]


def correlated(rng, features, samples=4000):
    """Two batches whose variance falls with the rank of its direction, as that of a model's inputs does."""
    basis = np.linalg.qr(rng.standard_normal((features, features)))[0]
    mixing = basis / np.arange(1, features + 1)[:, None] ** 0.7
    return (rng.standard_normal((2, samples, features)) @ mixing).astype("float32")


def output_error(q, w, x):
    return relative_error(x @ q.dequantize().T, x @ w.T)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("features", [256, 330])
def test_feedback_lowers_the_error_on_other_batches(rng, scheme, features):
    seen, unseen = correlated(rng, features)
    w = rng.standard_normal((70, features), "float32")
    plain = es.quantize(w, **scheme)
    q = es.quantize(w, activations=seen, **scheme)
    assert output_error(q, w, unseen) < 0.6 * output_error(plain, w, unseen)
    assert q.error == pytest.approx(relative_error(q.dequantize(), w), rel=1e-3)


def test_it_is_as_good_as_gptq_in_numpy(rng):
    seen, unseen = correlated(rng, 300)
    w = rng.standard_normal((200, 300), "float32")
    q = es.quantize(w, "int4", per="axis:0", activations=seen)
    products = seen.T.astype("float64") @ seen
    products += 0.01 * np.diag(np.diag(products))
    upper = np.linalg.cholesky(np.linalg.inv(products)).T
    rest, scales = w.astype("float64"), np.ravel(q.scales)
    rounded = np.empty_like(rest)
    for k in range(300):
        rounded[:, k] = np.clip(np.rint(rest[:, k] / scales), -8, 7) * scales
        rest[:, k:] -= np.outer((rest[:, k] - rounded[:, k]) / upper[k, k], upper[k, k:])
    assert output_error(q, w, unseen) < 1.03 * relative_error(unseen @ rounded.T, unseen @ w.T)


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[3], SCHEMES[7]], ids=str)
@pytest.mark.parametrize("kind", ["few", "one", "zeros", "dead", "huge", "tiny"])
def test_poor_batches_do_little_harm(rng, scheme, kind):
    x = rng.standard_normal((1000, 288), "float32")
    batch = {
        "few": x[:20],
        "one": x[:1],
        "zeros": 0 * x,
        "dead": x * (np.arange(288) % 50 > 0),
        "huge": 1e25 * x,
        "tiny": 1e-25 * x,
    }[kind]
    w = rng.standard_normal((40, 288), "float32")
    plain = es.quantize(w, **scheme)
    assert es.quantize(w, activations=batch, **scheme).error < 2 * plain.error


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[7]], ids=str)
def test_it_streams_within_a_small_budget(rng, scheme):
    seen, unseen = correlated(rng, 1024, 3000)
    w = rng.standard_normal((1500, 1024), "float32")
    np.save("w.npy", w), np.save("x.npy", seen)
    q = es.quantize("w.npy", activations="x.npy", out="q.npy", memory="8MiB", **scheme)
    assert output_error(q, w, unseen) < 0.7 * output_error(es.quantize(w, **scheme), w, unseen)


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[7]], ids=str)
def test_threads_and_the_layout_change_no_code(rng, scheme):
    seen = es.Calibrator(covariance=True).update(correlated(rng, 288)[0])
    w = rng.standard_normal((700, 288), "float32")
    expected = es.quantize(w, activations=seen, threads=1, **scheme).dequantize()
    for values in (w, np.asfortranarray(w), w.reshape(7, 100, 288)):
        got = es.quantize(values, activations=seen, threads=3, **scheme).dequantize()
        np.testing.assert_array_equal(got.reshape(w.shape), expected)


def test_covariances_are_merged_saved_and_pickled(rng):
    first, second = correlated(rng, 64, 500)
    w = rng.standard_normal((30, 64), "float32")
    seen = es.Calibrator(covariance=True).update(first).update(second)
    merged = es.Calibrator(covariance=True).update(first)
    merged.merge(es.Calibrator(covariance=True).update(second)).save("seen.json")
    assert json.loads(Path("seen.json").read_text())["schema"] == 2
    expected = es.quantize(w, "int4", per="block:32", activations=seen).codes
    for other in (merged, es.Calibrator.load("seen.json"), pickle.loads(pickle.dumps(merged))):
        got = es.quantize(w, "int4", per="block:32", activations=other).codes
        np.testing.assert_array_equal(got, expected)
    es.Calibrator().update(first).save("plain.json")
    assert json.loads(Path("plain.json").read_text())["schema"] == 1


def test_a_goal_for_the_error_is_still_met(rng):
    w = rng.standard_normal((64, 256), "float32")
    q = es.quantize(w, rtol=0.05, activations=correlated(rng, 256)[0])
    assert relative_error(q.dequantize(), w) <= 0.05


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_kept_indices_are_exact_and_have_no_say_in_scales(rng, format, dtype):
    w = rng.standard_normal((20, 300)).astype(dtype)
    w[:, [7, 299]] *= 1000
    q = es.quantize(w, format, keep=[299, 7])
    assert tuple(q.kept) == (7, 299)
    values = q.dequantize()
    np.testing.assert_array_equal(values[:, [7, 299]], w[:, [7, 299]])
    others = np.delete(w, [7, 299], axis=1)
    error = relative_error(np.delete(values, [7, 299], axis=1), others)
    assert error <= 1.3 * es.quantize(others, format).error + np.finfo(dtype).eps

    q.save("q.h5:/q")
    x = rng.standard_normal((3, 300)).astype(dtype)
    for codes in (q, es.open("q.h5:/q"), pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(codes[3:, 5:9].dequantize(), values[3:, 5:9])
        np.testing.assert_array_equal(codes.T.dequantize(), values.T)
        for precision, most in [(None, 1e-3), ("int8", 0.02)]:
            got = es.einsum(
                "mk,nk->mn", x, codes, precision=precision, dtype="float32", casting="unsafe"
            )
            assert relative_error(got, x.astype("float64") @ values.T) < most


VIEWS = [
    np.s_[3:],
    np.s_[:, 5:40],
    np.s_[::2, ::-1],
    np.s_[4],
    np.s_[:, 7],
    np.s_[:, 8:],
    np.s_[None],
]


@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("format", ["int4", "nf4", "mixed", "rotated"])
def test_a_saved_view_keeps_its_floats(rng, format, view):
    w = rng.standard_normal((20, 64), "float32")
    w[:, 7] *= 1000
    q = es.quantize(w, format, keep=[7])
    for part in (q[view], q[view].T, q.reshape(4, 5, 64).transpose(2, 0, 1)):
        part.save("part.npy", overwrite=True)
        # Only `rotated` is coded anew.
        error = 0.4 if format == "rotated" else 0
        for values in (es.open("part.npy").dequantize(), decode(np.load("part.npy"))):
            np.testing.assert_allclose(values, part.dequantize(), rtol=1e-6, atol=error)
    with pytest.raises(es.Error, match="no one axis"):
        q.reshape(20, 8, 8).save("split.npy")


@pytest.mark.parametrize("per", ["tensor", "block:32"])
def test_arithmetic_in_place_keeps_the_same_indices(rng, per):
    w = rng.standard_normal((3, 4, 64), "float32")
    w[..., 7] *= 1000
    q = es.quantize(w, "int8", per=per, keep=[7]).transpose(2, 0, 1)
    q *= 2
    np.testing.assert_allclose(q.dequantize(), 2 * w.transpose(2, 0, 1), atol=0.1)


@pytest.mark.parametrize(
    ("shape", "keep", "cause"),
    [((4, 8), [8], "which has 8"), ((2, 4, 8), [1], "matrices"), ((4, 8), [-1], "whole numbers")],
)
def test_bad_indices_are_refused(shape, keep, cause):
    with pytest.raises(es.Error, match=cause):
        es.quantize(np.ones(shape), "int8", per="axis:0", keep=keep)
