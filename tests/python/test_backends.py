"""One suite for every back end: the built-in ones, mock devices, and the plugins in the folder
that TEST_PLUGINS names. Those in TEST_PLUGIN_NAMES must have a device."""

import logging
import os
import warnings

import numpy as np
import pytest

import einstream as es
import plugins
from references import assert_close, sample

REAL = os.environ.get("TEST_PLUGINS")
MOCKS = ["mock", "cramped", "scalar,mock"]
with es.config(plugins=REAL or []):
    NAMES = [*es.backends(), *MOCKS]


@pytest.fixture(scope="module", autouse=True)
def mocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    plugins.build(folder, "mock")
    plugins.build(folder, "cramped", MAX_ELEMENTS=5000)
    plugins.build(folder, "single", DTYPES="ES_F32")
    with es.config(plugins=[folder, *filter(None, [REAL])], backend="scalar"):
        yield


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.mark.skipif(
    "TEST_PLUGIN_NAMES" not in os.environ, reason="scripts/check-plugins builds the real plugins"
)
def test_the_real_plugins_are_among_them():
    assert set(os.environ["TEST_PLUGIN_NAMES"].split()) <= set(NAMES)


def computed(tensor, name, **options):
    """The result on a back end, which may lack the operation but must not fail at it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", es.BackendWarning)
        plan = tensor.plan(backend=name, **options)
        result = plan.run()
    assert plan.report["backend"] == name
    assert all("has no product in" in why for why in plan.report["fallbacks"]), plan.report
    return result


CONTRACTIONS = {
    "ik,kj->ij": [(150, 170), (170, 190)],
    "bik,bjk->bji": [(3, 70, 65), (3, 33, 65)],
    "akbl,clkd->dacb": [(9, 11, 10, 7), (8, 7, 11, 13)],
    "iik,kj->ji": [(40, 40, 50), (50, 60)],
    "ij,jk,kl->il": [(60, 70), (70, 80), (80, 50)],
    "ik,k->i": [(90, 70), (70,)],
}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("expr", CONTRACTIONS)
def test_contractions(rng, name, expr, dtype):
    operands = [sample(rng, shape, dtype)[::-1] for shape in CONTRACTIONS[expr]]
    exact = np.einsum(expr, *(own.astype("c16") for own in operands), optimize=True)
    found = computed(es.einsum(expr, *operands, lazy=True), name)
    assert found.dtype == dtype
    assert np.linalg.norm(found - exact) <= 30 * np.finfo(dtype).eps * np.linalg.norm(exact)


def test_fused_work_and_sums_over_tiles(rng, name):
    a, b, c = (sample(rng, shape, "f4") for shape in [(300, 900), (900, 200), (300, 200)])
    np.save("a.npy", a)
    found = computed(abs((2 * es.open("a.npy") - 1) @ b) * c, name, memory="1MiB")
    assert_close(found, abs((2 * a.astype("f8") - 1) @ b) * c, 1e-5)


@pytest.mark.parametrize("shape", [(130, 300, 170), (3, 140_000, 2)], ids=str)
@pytest.mark.parametrize("fill", [None, (-128, -128), (127, -128), (127, 127)], ids=str)
def test_integer_products_are_exact(rng, name, shape, fill):
    a, b = (rng.integers(-128, 128, own, np.int8) for own in [shape[:2], shape[1:]])
    if fill:
        a[...], b[...] = fill
    exact = (a.astype("f8") @ b.astype("f8")).astype("i8")
    np.testing.assert_array_equal(computed(es.open(a) @ b, name), exact, strict=True)


@pytest.mark.parametrize(("precision", "error"), [("f32", 1e-6), ("bf16", 4e-3), ("int8", 2e-2)])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e100])
def test_rungs(rng, name, precision, error, scale):
    a, b = rng.standard_normal((160, 200)), rng.standard_normal((200, 140))
    a[7] = 0
    found = computed(es.open(a * scale) @ b, name, precision=precision) / scale
    assert error / 100 < np.linalg.norm(found - a @ b) / np.linalg.norm(a @ b) < error


def test_a_quantized_operand(rng, name):
    a, codes = sample(rng, (90, 128), "f4"), es.quantize(sample(rng, (70, 128), "f4"), "nf4")
    found = computed(es.einsum("ik,jk->ij", a, codes, lazy=True), name)
    assert_close(found, a.astype("f8") @ codes.dequantize().T, 1e-5)


def test_a_nan_stays_in_its_row(rng, name):
    a, b = sample(rng, (80, 90), "f4"), sample(rng, (90, 70), "f4")
    a[0, 3] = np.nan
    assert np.isnan(computed(es.open(a) @ b, name)).sum(axis=1).tolist() == [70] + [0] * 79


@pytest.mark.filterwarnings("ignore:.*has no int8 convolution")
@pytest.mark.parametrize(
    "geometry", [{}, {"stride": 2, "padding": 1}, {"dilation": (2, 1), "padding": 2, "groups": 2}]
)
def test_integer_convolutions_are_bit_equal(rng, name, geometry):
    images = es.quantize(rng.random((3, 12, 11, 9), "f4") - 0.2, "uint8", asymmetric=True)
    filters = sample(rng, (10, 12 // geometry.get("groups", 1), 3, 3), "f4")
    filters, bias = es.quantize(filters, "int8", per="axis:0"), sample(rng, (10,), "f4")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*failed", es.BackendWarning)
        found = es.conv2d(images, filters, bias, **geometry, backend=name)
    np.testing.assert_array_equal(found, es.conv2d(images, filters, bias, **geometry))
    floats = [own.dequantize().astype("f8") for own in (images, filters)]
    assert_close(found, es.conv2d(*floats, bias, **geometry), 1e-5)


def test_what_a_back_end_lacks_falls_back_with_one_warning(rng):
    a = sample(rng, (50, 50))
    plans = [es.plan("ik,kj->ij", a, a, backend="single") for _ in range(2)]
    with pytest.warns(es.BackendWarning, match="single has no product in float64") as caught:
        results = [plan.run() for plan in plans]
    assert_close(results[1], a @ a)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(plans[1].report["fallbacks"]) == 1


def test_the_preferred_back_end_can_be_switched(caplog):
    caplog.set_level(logging.INFO, "einstream")
    for name in ["mock", "cramped"]:
        with es.config(backend=name):
            plan = es.plan("ik,kj->ij", np.eye(20), np.eye(20))
            plan.run()
        assert [device["name"] for device in plan.report["devices"]] == [name]
        assert f"using the back end {name}" in caplog.text
    assert es.config()["backend"] == "scalar"


def test_registering_a_plugin(python):
    path = plugins.build(".", "example", "plugins/example/plugin.c")
    script = f"""
    import einstream as es
    assert "example" not in es.backends()
    assert es.register_backend({str(path)!r}) == "example" == es.backends()[-1]
    print(es.matmul([[1.0, 2], [3, 4]], [[0.5, 0], [1, 1]], backend="example").tolist())
    """
    assert python(script) == "[[2.5, 2.0], [5.5, 4.0]]"
    with pytest.raises(es.Error, match="cannot load the plugin.*nothing.so"):
        es.register_backend("nothing.so")
