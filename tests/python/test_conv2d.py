"""Convolution against a loop over the filter's taps."""

import numpy as np
import pytest

import einstream as es
from codes import relative_error
from references import assert_close


def looped(x, w, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    x = np.pad(np.asarray(x, "float64"), [(0, 0), (0, 0), *[(p, p) for p in padding]])
    w = np.asarray(w, "float64")
    rows, columns = (
        np.arange(0, x.shape[2 + at] - dilation[at] * (w.shape[2 + at] - 1), stride[at])
        for at in (0, 1)
    )
    y = np.zeros((len(x), len(w), len(rows), len(columns)))
    for o, c, i, j in np.ndindex(w.shape):
        plane = x[:, o // (len(w) // groups) * w.shape[1] + c]
        y[:, o] += (
            w[o, c, i, j] * plane[:, rows[:, None] + i * dilation[0], columns + j * dilation[1]]
        )
    return y if bias is None else y + bias[:, None, None]


def random_case(rng, dtype="float32"):
    def pair(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    groups, taps, padding, dilation = int(rng.integers(1, 4)), pair(1, 4), pair(0, 4), pair(1, 3)
    inputs, outputs = rng.choice([1, 3, 4, 7]), groups * rng.choice([1, 2, 7, 17])
    size = np.maximum(1, np.multiply(dilation, np.subtract(taps, 1)) + 1 - 2 * np.array(padding))
    x = rng.normal(0.5, 1, (rng.integers(1, 4), groups * inputs, *(size + pair(0, 19))))
    w = rng.normal(0.2, 1, (outputs, inputs, *taps))
    bias = rng.standard_normal(outputs).astype(dtype) if rng.random() < 0.5 else None
    options = {"stride": pair(1, 4), "padding": padding, "dilation": dilation, "groups": groups}
    return x.astype(dtype), w.astype(dtype), {"bias": bias, **options}


@pytest.mark.parametrize("case", range(40))
def test_codes(rng, case):
    *floats, options = random_case(rng)
    x, w = (
        es.quantize(
            values,
            str(rng.choice(["int8", "uint8"])),
            per=str(rng.choice(["tensor", "axis:0"])),
            asymmetric=rng.random() < 0.5,
        )
        for values in floats
    )
    got = [es.conv2d(x, w, backend=name, threads=1 + case % 3, **options) for name in es.backends()]
    assert got[0].dtype == "float32"
    assert_close(got[0], looped(x, w, **options), 1e-6)
    for other in got[1:]:
        np.testing.assert_array_equal(other, got[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", range(6))
def test_floats(rng, dtype, case):
    x, w, options = random_case(rng, dtype)
    if case % 2:
        x, w = np.asfortranarray(x), es.quantize(w, "nf4")
    expected = looped(x, w, **options)
    for name in es.backends():
        got = es.conv2d(x, w, backend=name, **options)
        assert got.dtype == dtype
        assert_close(got, expected, 100 * np.finfo(dtype).eps)
        got = es.conv2d(x, w, precision="int8", backend=name, **options)
        assert got.dtype == dtype
        assert relative_error(got, expected) < 0.03


def test_padding_is_the_zero_point(backend):
    quantizer = es.Quantizer("uint8", asymmetric=True, scales=1, zero_points=5)
    x = quantizer.from_packed(bytes([6] * 9), (1, 1, 3, 3))
    w = es.quantize(np.ones((1, 1, 3, 3), "float32"), "int8", scales=1)
    assert es.conv2d(x, w, padding=1, backend=backend)[0, 0].tolist() == [
        [4, 6, 4],
        [6, 9, 6],
        [4, 6, 4],
    ]


@pytest.mark.parametrize("channels", [64, 9000])
def test_deep_sums_of_extreme_codes(backend, channels):
    quantizer = es.Quantizer("int8", asymmetric=True, scales=1, zero_points=127)
    x = quantizer.from_packed(b"\x80" * (9 * channels), (1, channels, 3, 3))
    assert es.conv2d(x, x, backend=backend).item() == pytest.approx(9 * channels * 255**2, rel=1e-5)


def test_arrays_of_bytes_are_exact(rng, backend):
    x = rng.integers(0, 256, (2, 5, 6, 7), "uint8")
    w = rng.integers(-128, 128, (3, 5, 2, 3), "int8")
    for precision in [None, "int8"]:
        got = es.conv2d(x, w, precision=precision, backend=backend)
        np.testing.assert_array_equal(got, looped(x, w))


def test_prepared_filters_follow_the_call_and_updates(rng):
    w = es.quantize(rng.standard_normal((6, 2, 3, 3), "float32"), "int8", per="axis:0")
    for groups, name in zip([1, 2, 3, 3], es.backends() * 4):
        x = es.quantize(rng.standard_normal((1, 2 * groups, 5, 6), "float32"), "int8")
        for filters in [w, w[::-1], w.transpose(0, 1, 3, 2)]:
            got = es.conv2d(x, filters, groups=groups, backend=name)
            assert_close(got, looped(x, filters, groups=groups), 1e-6)
        if groups == 3:
            w *= -2


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_operands(precision, batch, inputs, outputs):
    x, w = np.ones((batch, inputs, 4, 4)), np.ones((outputs, inputs, 2, 2))
    got = es.conv2d(x, w, np.ones(outputs), precision=precision)
    np.testing.assert_array_equal(got, np.ones((batch, outputs, 3, 3)), strict=True)


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize(
    "change",
    [
        {"images": np.ones((4, 5, 5))},
        {"filters": np.ones((6, 3, 3, 3))},
        {"filters": np.ones((6, 4, 6, 3))},
        {"filters": np.ones((3, 2, 3, 3)), "groups": 2},
        {"bias": np.ones(5)},
        {"stride": 0},
        {"stride": (1, 1, 1)},
        {"padding": -1},
        {"padding": 2**31 - 1},
        {"dilation": 0},
        {"dilation": 3},
        {"groups": 0},
        {"precision": "int3"},
        {"backend": "abacus"},
    ],
    ids=lambda change: "-".join(change),
)
def test_wrong_arguments_are_refused(precision, change):
    call = {
        "images": np.ones((1, 4, 5, 5)),
        "filters": np.ones((6, 4, 3, 3)),
        "precision": precision,
    }
    with pytest.raises(es.Error):
        es.conv2d(**call | change)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("route", ["floats", "forced", "codes"])
def test_images_go_in_batches_that_fit_the_budget(rng, route, dtype):
    x = rng.standard_normal((37, 8, 96, 96)).astype(dtype)
    w, bias = rng.standard_normal((8, 8, 3, 3)).astype(dtype), rng.standard_normal(8).astype(dtype)
    expected = looped(x[::12], w, bias, padding=(1, 1))
    if route == "codes":
        x, w = es.quantize(x, "uint8", per="axis:0", asymmetric=True), es.quantize(w, "int8")
    options = {"bias": bias, "padding": 1, "precision": None if route == "floats" else "int8"}
    at_once = es.conv2d(x, w, **options)
    with es.config(memory="6MiB"):
        in_batches = es.conv2d(x, w, **options)
    if route == "floats":
        assert_close(in_batches, at_once, 1e-5)
    else:
        assert np.array_equal(in_batches, at_once)
    assert relative_error(in_batches[::12], expected) < (1e-5 if route == "floats" else 0.03)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_an_image_that_is_over_the_budget_is_refused(precision):
    x, w = np.ones((1, 8, 1000, 1000), "float32"), np.ones((1, 8, 3, 3), "float32")
    with es.config(memory="4MiB"), pytest.raises(MemoryError, match="4.00 MiB.*memory="):
        es.conv2d(x, w, precision=precision)
