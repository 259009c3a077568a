"""Rows of floats times quantized weights: in memory, prepared or not, and streamed from a file."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import einstream as es
from codes import relative_error
from references import MIB

LAYER = "mk,nk->mn"
SCHEMES = [
    {"format": "int8", "per": "axis:0"},
    {"format": "int8", "per": "block:16", "calibration": "mse"},
    {"format": "uint8", "per": "block:96", "asymmetric": True},
    {"format": "int8", "per": "block:320", "asymmetric": True},
    {"format": "uint8", "asymmetric": True},
    {"format": "int4", "per": "block:32", "calibration": "mse"},
    {"format": "uint4", "per": "block:64", "asymmetric": True},
    {"format": "int4", "per": "axis:0", "asymmetric": True},
    {"format": "int4", "per": "block:32", "keep": [0, 17, 31]},
    {"format": "nf4"},
    {"format": "mxfp4"},
    {"format": "rotated", "per": "block:256"},
    {"format": "rotated", "per": "block:256", "bits": 2.9},
    {"format": "rotated", "per": "block:256", "bits": 6.8, "keep": [5]},
]
# Both sides of a tile of rows, a run of them, a panel and a strip of lines, and a segment.
SIZES = [
    *zip(
        [1, 2, 3, 4, 5, 6, 7, 13, 97, 200],
        [64, 15, 16, 17, 65, 130, 2, 63, 129, 70],
        [256, 32, 33, 255, 257, 576, 700, 1024, 96, 100],
    )
]


@pytest.fixture(params=SCHEMES, ids=lambda scheme: "-".join(map(str, scheme.values())))
def scheme(request):
    return request.param


def layer(rng, rows, lines, depth, scheme):
    """Rows and weights whose means are not zero, so that every offset counts."""
    q = es.quantize(rng.normal(0.3, 1, (lines, depth)).astype("float32"), **scheme)
    x = rng.normal(0.3, 1, (rows, depth)).astype("float32")
    return x, q, q.dequantize("float64")


def assert_product(got, x, w, precision):
    """Each element's error is within some deviations of what rounding its terms gives."""
    assert got.dtype == np.float32
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1)) / x.shape[1] ** 0.5
    bound = (0.06 if precision else 2e-5) * sizes
    assert (np.abs(got - x.astype("float64") @ w.T) <= bound).all(), (x.shape, w.shape)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_every_size(rng, scheme, backend, precision):
    for sizes in SIZES:
        x, q, w = layer(rng, *sizes, scheme)
        assert_product(
            es.einsum(LAYER, x, q, precision=precision, backend=backend), x, w, precision
        )


@pytest.mark.parametrize("precision", [None, "int8"])
def test_parts_of_the_weights_and_other_layouts(rng, scheme, precision):
    x, q, w = layer(rng, 9, 150, 700, scheme)
    for lines, depth in itertools.product(
        [slice(None), slice(70, 131), slice(3, 5)], [slice(None), slice(37, 300), slice(512, None)]
    ):
        got = es.einsum("mk,nk->nm", 2 * es.open(x)[:, depth], q[lines, depth], precision=precision)
        assert_product(got.T, 2 * x[:, depth], w[lines, depth], precision)


@pytest.mark.parametrize("rows", [1, 20])
def test_the_bits_do_not_depend_on_the_way(rng, scheme, rows):
    x, q, _ = layer(rng, rows, 300, 2080, scheme)
    q.save("q.safetensors")
    stored = es.open("q.safetensors")
    expected = es.einsum(LAYER, x, q, precision="int8")
    for codes in (q, stored, stored.load()):
        for got in [
            es.einsum(LAYER, x, codes, precision="int8"),
            es.einsum(LAYER, x, codes, precision="int8", threads=1, memory="2MiB"),
            es.einsum("mk,kn->mn", x, codes.T, precision="int8", threads=3),
            es.plan(LAYER, x, codes, precision="int8").run(),
        ]:
            np.testing.assert_array_equal(got, expected)
    # No row is rounded otherwise for being among others.
    alone = [es.einsum("k,nk->n", row, q, precision="int8") for row in x]
    np.testing.assert_allclose(alone, expected, rtol=1e-6)


@pytest.mark.parametrize("out", ["q.npy", "q.h5:/q", "q.zarr"])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_file_is_read_once_as_codes(rng, out, precision):
    x, q, w = layer(rng, 3, 3000, 1024, {"format": "int4", "per": "block:32"})
    q.save(out)
    plan = es.plan(LAYER, x, out, precision=precision, memory="32MiB")
    assert_product(plan.run(), x, w, precision)
    assert_product(es.einsum(LAYER, x, es.open(out), precision=precision), x, w, precision)
    if out != "q.zarr":
        assert plan.report["bytes_read"] == q.nbytes


def test_weights_are_prepared_once_and_within_the_budget(rng):
    x, q, _ = layer(rng, 2, 2048, 2048, {"format": "int8", "per": "axis:0"})
    q.dequantize(), q.sum().compute()
    small = [es.einsum(LAYER, x, q, precision="int8", memory="3MiB")]
    small.append(es.plan(LAYER, x, q, precision="int8", memory="3MiB").run())
    assert q.prepared_bytes == 0
    got = es.einsum(LAYER, x, q, precision="int8")
    assert q.prepared_bytes == 4 * MIB + 2048 * 8 * 4
    np.testing.assert_array_equal(small, [got, got])
    es.einsum(LAYER, np.tile(x, (50, 1)), q)
    assert q.prepared_bytes == q.T.load().prepared_bytes == 4 * MIB + 2048 * 8 * 4


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_the_largest_sums_do_not_overflow(backend, format):
    least, most = (-128, 127) if format == "int8" else (-8, 7)
    halves = np.resize([1, 1, -1, -1], 512), np.repeat(np.resize([1, -1], 32), 16)
    signs = np.array(
        [np.ones(512), np.resize([1, -1], 512), np.resize([1] * 4 + [-1] * 4, 512), *halves]
    )
    x = 127 * np.concatenate([signs, -signs]).astype("float32")
    w = np.where(x > 0, most, least).astype("float32")
    q = es.quantize(w, format, scales=1)
    got = es.einsum(LAYER, x, q, precision="int8", backend=backend)
    # Where a pair of products must fit 16 bits, 127 is rounded to 128.
    np.testing.assert_allclose(got, x @ w.T, rtol=0.008)


@pytest.mark.parametrize("size", [30, 1e4, 1e20])
@pytest.mark.parametrize("options", [SCHEMES[0], SCHEMES[5], SCHEMES[6]], ids=str)
def test_outliers_of_any_size_stay_in_floats(rng, backend, options, size):
    w = rng.standard_normal((40, 1000), "float32")
    x = rng.standard_normal((9, 1000), "float32")
    columns = rng.choice(1000, 10, replace=False)
    # Their weights are zero, so only the harm that they do to their neighbours shows.
    w[:, columns] = 0
    x[::2, columns] *= size
    q = es.quantize(w, **options)
    got = es.einsum(LAYER, x, q, precision="int8", backend=backend)
    assert relative_error(got, x.astype("float64") @ q.dequantize().T) < 0.012


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_plain_arithmetic_on_rotated_weights_keeps_infinities(rng, bad):
    x, q, w = layer(rng, 3, 20, 256, {"format": "rotated"})
    x[1, 9] = bad
    with np.errstate(all="ignore"):
        expected = (x.astype("float64") @ w.T).astype("float32")
    np.testing.assert_allclose(es.einsum(LAYER, x, q), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("...k,nk->...n", (64,)),
        ("...k,nk->...n", (2, 3, 64)),
        ("btk, nk -> btn", (2, 3, 64)),
        ("mk,kn->mn", (64, 64)),
        ("mk,nk->nm", (64, 64)),
        ("km,nk->mn", (64, 64)),
        ("kk,nk->kn", (64, 64)),
        ("nk,nk->n", (64, 64)),
        ("mk,nk", (64, 64)),
        ("mk,nk->mn", (5, 1)),
        ("mk,nk->mn", (0, 64)),
    ],
)
def test_what_only_looks_like_a_layer_is_still_an_einsum(rng, expression, shape):
    _, q, w = layer(rng, 1, 64, 64, SCHEMES[0])
    x = rng.standard_normal(shape, "float32")
    for rows in (x, np.asfortranarray(x), x.astype(">f4"), x.astype("float64")):
        np.testing.assert_allclose(
            es.einsum(expression, rows, q), np.einsum(expression, x, w), atol=1e-4
        )


def test_a_layer_refuses_what_einsum_does(rng):
    x, q, _ = layer(rng, 2, 64, 64, SCHEMES[0])
    for expression, rows, options in [
        (LAYER, x[:, :40].copy(), {}),
        (LAYER, x[0], {}),
        (LAYER, x, {"threads": 0}),
        (LAYER, x, {"memory": 10}),
        (LAYER, x, {"backend": "absent"}),
        (LAYER, x, {"threads": "two"}),
    ]:
        with pytest.raises(es.Error):
            es.einsum(expression, rows, q, **options)


def test_a_layer_reads_the_present_version_of_its_file(rng):
    x, first, _ = layer(rng, 2, 64, 64, SCHEMES[0])
    _, second, w = layer(rng, 2, 64, 64, SCHEMES[5])
    first.save("q.npy")
    stored = es.open("q.npy")
    loaded = stored.load()
    second.save("next.npy")
    Path("q.npy").write_bytes(Path("next.npy").read_bytes())
    assert_product(es.einsum(LAYER, x, stored), x, w, None)
    assert_product(es.einsum(LAYER, x, loaded), x, first.dequantize("float64"), None)
    assert loaded.format == "int8"
