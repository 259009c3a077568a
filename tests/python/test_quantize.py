"""Making quantized tensors: formats, options and goals."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

import einstream as es
from codes import BITS, FORMATS, INTEGER_FORMATS, relative_error

PERS = ["tensor", "axis:0", "axis:-1", "block:32", "block:5", "block:3@0"]
METHODS = ["minmax", "percentile", "percentile:99", "entropy", "mse"]

# The most error that a format may have on values between -1 and 1.
ERRORS = {
    **{name: 2.6 / 2 ** BITS[name] for name in INTEGER_FORMATS},
    "binary": 0.75,
    "nf4": 0.17,
    "fp8_e4m3": 0.07,
    "fp8_e5m2": 0.13,
    "mxfp4": 0.26,
    "log8": 0.05,
    "log4": 0.34,
    "mixed": 0.6,
    "rotated": 0.17,
}


def pers_of(format):
    return {"mixed": ["axis:0", "axis:-1"], "rotated": [None]}.get(format, PERS)


def checked(x, format, **options):
    """The quantized tensor, if it has the input's shape and tells the truth about its error."""
    q = es.quantize(x, format, **options)
    values = q.dequantize()
    context = (x.shape, options)
    assert (q.shape, values.shape, q.codes.shape) == (x.shape,) * 3, context
    assert values.dtype == q.dtype
    assert np.isfinite(values).all(), context
    rounding = float(ml_dtypes.finfo(q.dtype).eps)
    error = relative_error(values, x)
    if abs(values).max(initial=0) == ml_dtypes.finfo(q.dtype).max:
        # Decoding saturates there, which only brings values nearer.
        assert 0.95 * q.error - rounding <= error <= 1.001 * q.error + rounding, context
    else:
        assert q.error == pytest.approx(error, rel=1e-3, abs=rounding), context
    return q


def by_element(parameters, shape, per):
    """A scale or a zero point for each element."""
    kind, _, rest = per.partition(":")
    if kind == "axis":
        parameters = np.moveaxis(parameters.reshape(-1, *[1] * (len(shape) - 1)), 0, int(rest))
    elif kind == "block":
        size, _, axis = rest.partition("@")
        axis = int(axis or -1)
        parameters = parameters.take(np.arange(shape[axis]) // int(size), axis)
    return np.broadcast_to(parameters, shape).astype("float64")


@pytest.mark.parametrize("format", FORMATS)
def test_every_combination_of_options(rng, format):
    symmetries = [False, True] if format in INTEGER_FORMATS else [False]
    for per, asymmetric in itertools.product(pers_of(format), symmetries):
        for method in METHODS if format != "rotated" else ["minmax", "mse"]:
            x = rng.uniform(-1, 1, (7, 2, 37)).astype("float32")
            q = checked(x, format, per=per, asymmetric=asymmetric, calibration=method)
            assert (q.format, q.asymmetric) == (format, asymmetric)
            clipping = 0.02 if "percentile" in method else 0
            assert q.error < ERRORS[format] + clipping, (per, asymmetric, method)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(1,), (1, 1), (33,), (3, 1), (1, 65), (2, 33001)], ids=str)
def test_odd_shapes(rng, format, shape):
    x = rng.uniform(-1, 1, shape).astype("float32")
    for per, method in zip(pers_of(format), itertools.cycle(["minmax", "mse"])):
        q = checked(x, format, per=per, calibration=method)
        assert q.error < ERRORS[format] * (1 if x.size > 100 else 2), (per, method)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3)], ids=str)
def test_empty_tensors(format, shape):
    for per in pers_of(format):
        checked(np.zeros(shape, "float32"), format, per=per).save("q.npy", overwrite=True)
        assert es.open("q.npy").dequantize().shape == shape


@pytest.mark.parametrize("format", [*BITS, "rotated"])
def test_a_tensor_without_axes(format):
    q = checked(np.array(-0.75, "float32"), format, per="tensor")
    assert float(q) == pytest.approx(-0.75, rel=0.1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("float16", 1),
        ("float16", 65504),
        (ml_dtypes.bfloat16, 1e30),
        ("float32", 3.4e38),
        ("float32", 1e-36),
        ("float64", 1e200),
        ("float64", 1e-200),
        ("int8", 127),
        ("int64", 1e15),
    ],
)
def test_types_and_magnitudes(rng, format, dtype, size):
    x = (rng.uniform(-1, 1, (5, 300)) * size).astype(dtype)
    x[0, 0] = size
    rounding = 0 if x.dtype.kind == "i" else float(ml_dtypes.finfo(dtype).eps)
    symmetries = [False, True] if format in INTEGER_FORMATS else [False]
    for per, asymmetric in itertools.product(pers_of(format)[::3], symmetries):
        q = checked(x, format, per=per, asymmetric=asymmetric)
        assert q.error < ERRORS[format] + rounding, (per, asymmetric)
        assert q.dtype == x.dtype or x.dtype.kind == "i"


@pytest.mark.parametrize("format", FORMATS)
def test_strides_do_not_matter(rng, format):
    x = rng.standard_normal((12, 70), "float32")
    for view in [x.T, x[::-1, ::3], np.broadcast_to(x[0], (4, 70)), x.astype(">f4")]:
        plain = np.ascontiguousarray(view, "float32")
        got, expected = es.quantize(view, format), es.quantize(plain, format)
        np.testing.assert_array_equal(got.dequantize(), expected.dequantize())


@pytest.mark.parametrize("format", BITS)
def test_codes_are_packed(rng, format):
    q = es.quantize(rng.standard_normal((16, 256), "float32"), format, per="block:32")
    assert (q.bits, q.device) == (BITS[format], "cpu")
    assert q.packed.size == 4096 * BITS[format] // 8
    assert q.overhead == 128 * {"mxfp4": 1, "int16": 4, "uint16": 4}.get(format, 2)
    assert q.nbytes == q.packed.size + q.overhead
    assert q.bits_per_element == q.nbytes * 8 / 4096
    assert q.compression_ratio == pytest.approx(4 * 4096 / q.nbytes)
    assert q.range[1] - q.range[0] == 2 ** BITS[format] - 1
    assert q.range[0] <= q.codes.min() <= q.codes.max() <= q.range[1]


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("asymmetric", [False, True])
def test_integer_codes_are_the_nearest(rng, format, asymmetric):
    x = rng.standard_normal((7, 3, 45), "float32") + 0.5
    for per in PERS:
        q = es.quantize(x, format, per=per, asymmetric=asymmetric)
        scales, zeros = (by_element(part, x.shape, per) for part in (q.scales, q.zero_points))
        ideal = np.clip(x / scales + zeros, *q.range)
        assert np.abs(q.codes - ideal).max() <= 0.5 + 2.0 ** (BITS[format] - 22), per
        np.testing.assert_allclose(q.dequantize(), (q.codes - zeros) * scales, rtol=2e-7)


def test_minmax_scales(rng):
    x = rng.standard_normal((6, 50), "float32")
    scales = es.quantize(x, "int8", per="axis:0").scales
    np.testing.assert_allclose(scales, np.abs(x).max(1) / 127, rtol=1e-6)
    scales = es.quantize(x, "uint8", per="axis:0", asymmetric=True).scales
    np.testing.assert_allclose(scales, np.ptp(x, axis=1) / 255, rtol=1e-2)
    q = es.quantize(x, "binary", per="axis:0")
    np.testing.assert_allclose(q.dequantize(), np.sign(x) * np.abs(x).mean(1)[:, None], rtol=1e-5)


@pytest.mark.parametrize("format", ["int4", "int8", "int16"])
@pytest.mark.parametrize("scale", [0.25, 3.0, 7.0, 41.0])
def test_ties_go_to_even_and_the_ends_saturate(format, scale):
    steps = np.arange(-600, 600) / 2
    q = es.quantize((steps * scale).astype("float32"), format, scales=scale)
    np.testing.assert_array_equal(q.codes, np.clip(np.rint(steps), *q.range))


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
        ("mxfp4", ml_dtypes.float4_e2m1fn),
    ],
)
def test_small_floats_equal_those_of_ml_dtypes(format, kind):
    x = np.arange(2**16, dtype="uint16").view("float16").astype("float32")
    x = x[np.isfinite(x)]
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    largest = float(ml_dtypes.finfo(kind).max)
    expected = np.clip(x, -largest, largest).astype(kind)
    q = es.quantize(x, format, scales=1, per="tensor")
    np.testing.assert_array_equal(q.dequantize(), expected.astype("float32"))
    np.testing.assert_array_equal(q.codes, expected.view("uint8"))


def test_the_scales_of_mxfp4_are_powers_of_two(rng):
    scales = es.quantize(rng.lognormal(0, 5, (9, 100)), "mxfp4").scales
    np.testing.assert_array_equal(np.frexp(scales)[0], 0.5)


@pytest.mark.parametrize(("format", "sizes", "step"), [("log8", 127, 1 / 8), ("log4", 7, 1)])
def test_logarithmic_levels(format, sizes, step):
    levels = 2.0 ** (-step * np.arange(sizes))
    x = np.concatenate([levels, [0], -levels])
    np.testing.assert_allclose(es.quantize(x, format).dequantize(), x, rtol=1e-6)


def test_nf4_has_the_published_error(rng):
    x = rng.standard_normal((1024, 1024), "float32")
    error = np.abs(es.quantize(x, "nf4", per="block:64").dequantize() - x).mean()
    assert error == pytest.approx(0.0728, abs=2e-4)


@pytest.mark.parametrize(("format", "peer"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_blocks_are_no_worse_than_those_of_gguf(rng, format, peer):
    x, kind = rng.standard_t(5, (64, 512)).astype("float32"), GGMLQuantizationType[peer]
    blocks = quants.quantize(x, kind)
    q = es.quantize(x, format, per="block:32", calibration="mse")
    assert q.nbytes == blocks.nbytes
    assert q.error <= relative_error(quants.dequantize(blocks, kind), x)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_of_zeros_stays_zero(format):
    x = np.array([[0, 0], [1, -1]], "float32")
    if format == "rotated":
        x = x.repeat(128, 1)
    symmetries = [False, True] if format in INTEGER_FORMATS else [False]
    for asymmetric, method in itertools.product(symmetries, ["minmax", "mse"]):
        per = None if format == "rotated" else "axis:0"
        q = checked(x, format, per=per, asymmetric=asymmetric, calibration=method)
        np.testing.assert_array_equal(q.dequantize()[0], 0)
    assert checked(np.zeros((3, 70), "float32"), format).error == 0


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("value", [5.0, -5.0])
def test_a_constant_survives_an_asymmetric_format(format, value):
    q = es.quantize(np.full(9, value), format, asymmetric=True)
    np.testing.assert_allclose(q.dequantize(), value, rtol=1e-6)


def test_zero_points_at_the_ends_of_the_type(backend):
    x = np.arange(-128, 128, dtype="float32")
    q = es.quantize(x, "uint8", asymmetric=True, scales=1, zero_points=128)
    np.testing.assert_array_equal(q.codes, np.arange(256))
    np.testing.assert_array_equal(q.dequantize(backend=backend), x)
    q = es.Quantizer("int8", asymmetric=True, scales=1, zero_points=127).from_packed(b"\x80", [1])
    assert q.dequantize(backend=backend).tolist() == [-255]
    assert es.einsum("i,i->", q, q, precision="int8", backend=backend) == 255**2


@pytest.mark.parametrize("format", ["int4", "uint8", "nf4", "fp8_e4m3", "log4", "mxfp4", "binary"])
@pytest.mark.parametrize("value", [0.3, -0.7])
def test_stochastic_rounding_is_unbiased_and_seeded(format, value):
    x = np.full(40_000, value, "float32")
    a, b, c = (es.quantize(x, format, per="tensor", scales=1, stochastic=s) for s in (0, 0, 1))
    values = a.dequantize("float64")
    assert len(np.unique(values)) == 2
    assert abs(values.mean() - value) < 5 * values.std() / 200
    np.testing.assert_array_equal(a.codes, b.codes)
    assert abs(np.corrcoef(values, c.dequantize())[0, 1]) < 0.03
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4", "stochastic": 7},
        {"format": "int8", "per": "axis:1", "asymmetric": True},
        {"format": "int4", "per": "block:32@0", "calibration": "mse"},
        {"format": "int8", "calibration": "entropy"},
        {"format": "int8", "per": "axis:0", "calibration": "percentile"},
        {"format": "binary"},
        {"format": "mixed"},
        {"format": "rotated", "bits": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(701, 803), (3, 190_001)], ids=str)
def test_codes_do_not_depend_on_threads_or_budget(rng, options, shape):
    x = rng.standard_normal(shape, "float32")
    np.save("x.npy", x)
    one = es.quantize(x, threads=1, **options)
    other = es.quantize("x.npy", out="q.npy", memory="2MiB", threads=3, **options)
    np.testing.assert_array_equal(other.packed, one.packed)
    np.testing.assert_array_equal(other.scales, one.scales)
    assert other.error == pytest.approx(one.error)


@pytest.mark.parametrize("format", [*BITS, "mixed"])
def test_a_tensor_is_rebuilt_from_its_parts(rng, format):
    x = rng.standard_normal((7, 37), "float32")
    asymmetric = format in INTEGER_FORMATS
    for per in pers_of(format):
        q = es.quantize(x, format, per=per, asymmetric=asymmetric)
        parts = {"scales": q.scales, "zero_points": q.zero_points if asymmetric else None}
        quantizer = es.Quantizer(format, per=q.per, asymmetric=asymmetric, widths=q.widths, **parts)
        rebuilt = quantizer.from_packed(q.packed, q.shape)
        np.testing.assert_array_equal(rebuilt.dequantize(), q.dequantize(), err_msg=per)
        np.testing.assert_array_equal(quantizer(x).codes, q.codes, err_msg=per)
        assert rebuilt.error is None


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({}, "format"),
        ({"format": "int5"}, "int5"),
        ({"format": "int8", "per": "row"}, "row"),
        ({"format": "int8", "per": "axis:2"}, "axis"),
        ({"format": "int8", "per": "block:0"}, "block"),
        ({"format": "int8", "per": "block:4@-3"}, "axis"),
        ({"format": "int8", "calibration": "magic"}, "magic"),
        ({"format": "int8", "calibration": "percentile:101"}, "percentile"),
        ({"format": "int8", "calibration": "percentile:nan"}, "percentile"),
        ({"format": "nf4", "asymmetric": True}, "symmetric"),
        ({"format": "int8", "scales": np.nan}, "scale"),
        ({"format": "int8", "scales": np.inf}, "scale"),
        ({"format": "int8", "scales": [1, 2], "per": "axis:0"}, "scale"),
        ({"format": "int8", "scales": [[1, 2, 3], [4, 5, 6]], "per": "block:4"}, "scale"),
        ({"format": "int4", "scales": 1, "zero_points": 8, "asymmetric": True}, "zero point"),
        ({"format": "uint8", "scales": 1, "zero_points": -1, "asymmetric": True}, "zero point"),
        ({"format": "uint8", "scales": 1, "zero_points": 0.5, "asymmetric": True}, "zero point"),
        ({"format": "uint8", "zero_points": 3, "asymmetric": True}, "scale"),
        ({"format": "mixed", "widths": [4, 4]}, "width"),
        ({"format": "mixed", "widths": [4, 4, 9]}, "width"),
        ({"format": "int8", "widths": [4, 4, 4]}, "width"),
        ({"format": "int8", "activations": [[1.0] * 5], "per": "block:4"}, "activations"),
        ({"format": "int8", "stochastic": -1}, "seed"),
        ({"format": "rotated", "bits": 0.5}, "bits"),
        ({"rtol": -1}, "rtol"),
        ({"rtol": np.nan}, "rtol"),
        ({"rtol": 1e-12}, "rtol"),
        ({"bits": 0.5}, "bits"),
    ],
    ids=str,
)
def test_wrong_options_are_named(rng, options, word):
    with pytest.raises(ValueError, match=word) as refusal:
        es.quantize(rng.standard_normal((3, 8)), **options)
    assert isinstance(refusal.value, es.Error)


@pytest.mark.parametrize(
    ("format", "scales", "packed", "shape"),
    [
        ("int4", 1, b"\0", [3]),
        ("int4", 1, b"\0\0\0", [3]),
        ("int4", None, b"\0", [2]),
        ("int4", 1, b"\0", [-2]),
        ("int8", 1, b"", [2**32, 2**32]),
        ("fp8_e4m3", 1, b"\x7f", [1]),
    ],
)
def test_wrong_packed_codes_are_refused(format, scales, packed, shape):
    with pytest.raises(es.Error):
        es.Quantizer(format, scales=scales).from_packed(packed, shape)


def test_complex_values_are_refused():
    with pytest.raises(es.Error, match="complex"):
        es.quantize(np.ones(4, "complex64"), "int8")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_located(folder, format, bad):
    x = np.ones((5, 40, 300), "float32")
    x[3, 17, 299] = bad
    for per, out in zip(pers_of(format), itertools.cycle([None, "q.h5:/q"])):
        with pytest.raises(ValueError, match=r"\(3, 17, 299\)"):
            es.quantize(x, format, per=per, out=out)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("options", [{"rtol": 0.1}, {"bits": 4}, {"format": "int8", "scales": 1}])
def test_nan_is_located_with_a_goal_or_given_scales(options):
    x = np.ones((300, 700), "float32")
    x[299, 5] = np.nan
    with pytest.raises(ValueError, match=r"\(299, 5\)"):
        es.quantize(x, **options)


def test_a_smaller_rtol_takes_more_bytes(rng):
    x = rng.standard_t(5, (32, 256)).astype("float32")
    sizes = []
    for rtol in [0.7, 0.1, 0.01, 1e-4]:
        q = checked(x, None, rtol=rtol)
        assert q.error <= rtol
        sizes.append(q.nbytes)
    assert sizes == sorted(set(sizes))
    assert sizes[2] < es.quantize(x, "int8", per="block:32").nbytes


def test_rtol_holds_on_values_that_a_sample_misses(rng):
    x = np.sign(rng.standard_normal((600, 1024), "float32"))
    x[301, 500:600] = 300 * rng.standard_normal(100)
    assert checked(x, None, rtol=0.02).error <= 0.02


@pytest.mark.parametrize("shape", [(32, 256), (37, 101), (3, 70)], ids=str)
def test_more_bits_give_less_error(rng, shape):
    x = rng.standard_normal(shape, "float32")
    errors = []
    for bits in [1.5, 3, 4.5, 8.5, 17]:
        q = checked(x, None, bits=bits)
        assert q.nbytes * 8 <= bits * x.size
        errors.append(q.error)
    assert errors == sorted(set(errors), reverse=True)


def test_a_size_goal_beats_q4_0(rng):
    x, kind = rng.standard_normal((64, 512), "float32"), GGMLQuantizationType.Q4_0
    peer = relative_error(quants.dequantize(quants.quantize(x, kind), kind), x)
    assert es.quantize(x, bits=4.5).error <= 0.85 * peer


def test_mixed_spends_bits_on_large_channels(rng):
    x = rng.standard_normal((16, 256), "float32")
    x[::4] *= 30
    q = es.quantize(x, "mixed", bits=4.2)
    assert q.bits_per_element <= 4.2
    assert q.widths[::4].min() > q.widths[1::4].max()
    assert q.error < es.quantize(x, "int4", per="axis:0").error / 2


def test_mixed_with_given_widths(rng):
    x, widths = rng.standard_normal((7, 33), "float32"), np.arange(2, 9)
    q = es.quantize(x, "mixed", widths=widths)
    np.testing.assert_array_equal(q.widths, widths)
    assert q.packed.size == (-(-33 * widths // 8)).sum()
    np.testing.assert_array_equal(np.abs(q.codes).max(1), 2 ** (widths - 1) - 1)
    assert (np.abs(q.dequantize() - x) <= 0.5001 * q.scales[:, None]).all()
