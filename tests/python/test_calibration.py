"""Ranges from one tensor, and from batches."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import einstream as es
from codes import relative_error
from references import ROOT

METHODS = ["minmax", "percentile:99", "entropy", "mse"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("per", ["tensor", "axis:-1"])
@pytest.mark.parametrize("shapes", [[(2, 8), (5, 8)], [(8,), (0, 8), (9, 50, 8), (700, 8)]])
def test_batches_give_what_their_concatenation_does(rng, method, per, shapes):
    batches = [rng.laplace(1, 3.0**at, shape) for at, shape in enumerate(shapes)]
    whole = np.concatenate([batch.reshape(-1, 8) for batch in batches])
    expected = es.Calibrator(method, per).update(whole)
    streamed, merged = es.Calibrator(method, per), es.Calibrator(method, per)
    for batch, other in zip(batches, batches[::-1]):
        streamed.update(batch)
        merged.merge(es.Calibrator(method, per).update(other))
    merged.save("seen.json")
    for seen in [streamed, merged, es.Calibrator.load("seen.json")]:
        assert seen.count == whole.size
        for asymmetric in [False, True]:
            np.testing.assert_array_equal(
                seen.ranges(asymmetric=asymmetric), expected.ranges(asymmetric=asymmetric)
            )


def test_minmax_by_channel(rng):
    x = rng.standard_normal((20, 3, 11))
    seen = es.Calibrator(per="axis:1").update(x[:5]).update(x[5:].transpose(2, 1, 0))
    np.testing.assert_array_equal(seen.ranges(asymmetric=True), [x.min((0, 2)), x.max((0, 2))])
    scales = es.quantize(x[:1], "int8", per="axis:1", calibration=seen).scales
    np.testing.assert_allclose(scales, np.abs(x).max((0, 2)) / 127, rtol=1e-6)


@pytest.mark.parametrize("percent", [90, 99, 99.9, 100])
@pytest.mark.parametrize("count", [20_000, 100_000])
def test_percentiles_are_those_of_numpy(rng, percent, count):
    x, method = rng.standard_normal(count), f"percentile:{percent}"
    expected = pytest.approx(np.percentile(np.abs(x), percent), abs=0.02)
    assert max(np.abs(es.Calibrator(method).update(x).ranges())) == expected
    assert es.quantize(x, "int8", calibration=method).scales * 127 == expected


@pytest.mark.parametrize("method", ["percentile:99.9", "entropy", "mse"])
@pytest.mark.parametrize("count", [20_000, 100_000])
def test_an_outlier_is_clipped(rng, method, count):
    x = rng.standard_normal(count, "float32")
    x[7] = 30
    for calibration in [method, es.Calibrator(method).update(x)]:
        q = es.quantize(x, "int4", calibration=calibration)
        assert 1.5 < abs(q.scales) * 7 < 10


@pytest.mark.parametrize("format", ["int4", "uint4", "int8", "nf4", "mxfp4", "log4", "fp8_e4m3"])
@pytest.mark.parametrize("per", ["tensor", "axis:0", "block:32"])
def test_mse_is_no_worse_than_minmax(rng, format, per):
    x = rng.laplace(0, 1, (80, 512)).astype("float32")
    options = {"per": per, "asymmetric": format == "uint4"}
    error = es.quantize(x, format, calibration="mse", **options).error
    assert error <= es.quantize(x, format, **options).error * 1.001


def test_mse_is_near_the_best_scale(rng):
    x = rng.laplace(0, 1, 5000)
    steps = np.linspace(0.2, 1.5, 200)
    best = min(relative_error(np.clip(np.rint(x / step), -8, 7) * step, x) for step in steps)
    assert es.quantize(x, "int4", calibration="mse").error < 1.02 * best


@pytest.mark.parametrize("per", ["block:32", "axis:0", "block:32@0"])
def test_activations_lower_the_error_of_the_output(rng, per):
    w = rng.standard_normal((128, 128), "float32")
    x = rng.standard_normal((50, 128)) * rng.lognormal(0, 1.5, 128)

    def error(activations):
        q = es.quantize(w, "int4", per=per, calibration="mse", activations=activations)
        return relative_error(x @ (q.dequantize().T if per != "block:32@0" else q.dequantize()), y)

    y = x @ (w.T if per != "block:32@0" else w)
    assert error(x) < 0.9 * error(None)
    assert error(es.Calibrator().update(x[:9]).update(x[9:])) == pytest.approx(error(x), rel=1e-3)


def test_a_bad_batch_is_located_and_leaves_no_trace():
    seen = es.Calibrator().update(np.array([-1.0, 2.0]))
    with pytest.raises(ValueError, match=r"\(1, 0\)"):
        seen.update(np.array([[50.0, 1.0], [np.inf, 1.0]]))
    assert (seen.count, seen.ranges(asymmetric=True)) == (2, (-1, 2))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda _: es.Calibrator().ranges(),
        lambda _: es.Calibrator(per="block:32"),
        lambda _: es.quantize(np.ones(3), "int8", calibration=es.Calibrator()),
        lambda seen: seen.update(np.ones((2, 4))),
        lambda seen: seen.merge(es.Calibrator().update(np.ones(3))),
        lambda seen: seen.merge(es.Calibrator(per="axis:-1").update(np.ones(4))),
        lambda seen: es.quantize(np.ones((2, 4)), "int8", per="axis:-1", calibration=seen),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(es.Error):
        misuse(es.Calibrator(per="axis:-1").update(np.ones((2, 3))))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_calibrator_and_a_quantizer_can_be_sent_to_a_worker(clone):
    seen = es.Calibrator().update(np.array([-1.0, 2.0]))
    assert clone(seen).update(np.array([5.0])).ranges(asymmetric=True) == (-1, 5)
    assert seen.count == 2
    assert clone(es.Quantizer("int4", scales=0.5))(np.array([1.0])).codes.tolist() == [2]


def test_a_file_of_schema_1_is_still_read():
    seen = es.Calibrator.load(ROOT / "tests" / "samples" / "calibrator-1.json")
    expected = es.Calibrator("percentile:90", "axis:-1").update(
        np.arange(-50.0, 150).reshape(-1, 2)
    )
    assert seen.count == 200
    np.testing.assert_array_equal(seen.ranges(), expected.ranges())


def test_a_file_of_schema_2_is_still_read(rng):
    seen = es.Calibrator.load(ROOT / "tests" / "samples" / "calibrator-2.json")
    batch = np.cumsum(np.sin(np.arange(1600.0) ** 2).reshape(-1, 8), axis=1)
    w = rng.standard_normal((50, 8))
    stored, fresh, without = (
        es.quantize(w, "int4", per="axis:0", activations=given).codes
        for given in (seen, batch, es.Calibrator().update(batch))
    )
    assert (stored != fresh).mean() < 0.02 < (stored != without).mean()


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved.update(schema=3),
        lambda saved: saved.update(calibration="magic"),
        lambda saved: saved.pop("histograms"),
        lambda saved: saved["histograms"][0].update(counts=[1]),
        lambda saved: saved["histograms"][0].update(exponent=2**31 - 1),
        lambda saved: saved["histograms"][0].update(min=9, max=-9),
    ],
)
def test_a_damaged_or_newer_file_is_refused(damage):
    es.Calibrator("mse").update(np.array([-1.0, 2.0])).save("seen.json")
    saved = json.loads(Path("seen.json").read_text())
    damage(saved)
    Path("seen.json").write_text(json.dumps(saved))
    with pytest.raises(es.Error, match="seen.json"):
        es.Calibrator.load("seen.json")


def test_statistics_are_outside_the_budget(rng):
    batch = rng.standard_normal((64, 4096), "float32")
    calibrator = es.Calibrator("percentile", "axis:1")
    with es.config(memory="2MiB"):
        calibrator.update(batch)
    assert calibrator.count == batch.size
