"""Views of quantized tensors, operations on them, and einsum with them."""

import copy
import operator
import pickle

import numpy as np
import pytest

import einstream as es
from codes import FORMATS, relative_error
from references import MIB, assert_close, assert_einsum

SCHEMES = [
    *({"format": format} for format in FORMATS),
    {"format": "int4", "per": "block:5", "asymmetric": True},
    {"format": "int4", "per": "block:32@0", "calibration": "mse"},
    {"format": "uint8", "per": "axis:1", "asymmetric": True},
    {"format": "binary", "per": "axis:-1"},
]
VIEWS = [
    lambda x: x[2],
    lambda x: x[1, 2, 3],
    lambda x: x[:, 1:, 3:36],
    lambda x: x[::-2, :, ::3],
    lambda x: x[..., None, 7],
    lambda x: x[:, :0],
    lambda x: x.T,
    lambda x: x.transpose(1, 2, 0),
    lambda x: x.reshape(-1),
    lambda x: x.reshape(37, 24),
    lambda x: x.T.reshape(4, -1)[1:, 5:],
]


@pytest.fixture(params=SCHEMES, ids=lambda scheme: "-".join(map(str, scheme.values())))
def scheme(request):
    return request.param


@pytest.mark.parametrize("out", [None, "q.npy"])
def test_views_keep_their_values(rng, scheme, out):
    q = es.quantize(rng.standard_normal((6, 4, 37), "float32"), out=out, **scheme)
    values = q.dequantize()
    for at, view in enumerate(VIEWS):
        assert isinstance(view(q), es.QuantizedTensor)
        np.testing.assert_array_equal(view(q).dequantize(), view(values), err_msg=str(at))
        assert view(q).codes.shape == view(values).shape
        view(q).save(f"{at}.npy")
        saved = es.open(f"{at}.npy")
        assert saved.format in (q.format, "int8" if q.format == "mixed" else None)
        if q.format == "rotated":
            assert relative_error(saved, view(values)) < 0.15
        else:
            np.testing.assert_array_equal(saved.dequantize(), view(values), err_msg=str(at))


def test_operators_and_reductions_are_exact(rng, scheme):
    q = es.quantize(rng.standard_normal((9, 37), "float32"), **scheme)
    r = es.quantize(rng.standard_normal(37, "float32"), "int8")
    a, b = q.dequantize(), r.dequantize()
    for function in [operator.add, operator.sub, operator.mul]:
        np.testing.assert_array_equal(np.asarray(function(q, r)), function(a, b))
        np.testing.assert_array_equal(np.asarray(function(2.5, q)), function(2.5, a))
    for name in ["sum", "mean", "min", "max"]:
        assert_close(getattr(q, name)(axis=0), getattr(a, name)(axis=0), 1e-5)
    assert_close(q.norm(), np.linalg.norm(a), 1e-5)


@pytest.mark.parametrize(
    ("name", "in_place"),
    [("add", operator.iadd), ("subtract", operator.isub), ("multiply", operator.imul)],
)
def test_results_in_the_same_format(rng, scheme, name, in_place):
    q = es.quantize(rng.standard_normal((9, 70), "float32"), **scheme)
    other, before, view = 5 * rng.standard_normal(70, "float32"), q.dequantize(), q[1]
    exact = getattr(np, name)(before, other)
    result = getattr(q, name)(other)
    assert (result.format, result.per, result.asymmetric) == (q.format, q.per, q.asymmetric)
    assert result.nbytes <= q.nbytes * 1.02
    afresh = es.quantize(exact, **scheme | {"calibration": None})
    assert relative_error(result, exact) <= 1.3 * afresh.error + 1e-7
    np.testing.assert_array_equal(q.dequantize(), before)
    assert in_place(q, other) is q
    np.testing.assert_array_equal(q.dequantize(), result.dequantize())
    np.testing.assert_array_equal(view.dequantize(), before[1])


def test_a_failed_update_changes_nothing():
    q = es.quantize(np.array([1.0, -2.0]), "int8")
    before = q.dequantize()
    for other in [np.array([0, np.nan]), np.ones((2, 2)), 1j]:
        with pytest.raises(es.Error):
            q += other
    np.testing.assert_array_equal(q.dequantize(), before)


def test_conversion_is_quantizing_the_values(rng, scheme):
    q = es.quantize(rng.standard_normal((9, 70), "float32"), "int8", per="block:16@0")
    got, expected = es.quantize(q, **scheme), es.quantize(q.dequantize(), **scheme)
    np.testing.assert_array_equal(got.dequantize(), expected.dequantize())


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_independent(rng, clone):
    q = es.quantize(rng.standard_normal((9, 70), "float32"), "int4", per="block:32")
    before, other = q.dequantize(), clone(q)
    assert (other.nbytes, other.error) == (q.nbytes, q.error)
    np.testing.assert_array_equal(other.dequantize(), before)
    other *= 2
    np.testing.assert_array_equal(q.dequantize(), before)


@pytest.mark.parametrize("out", [None, "q.npy"])
def test_einsum(rng, scheme, backend, out):
    q = es.quantize(rng.standard_normal((67, 67), "float32"), out=out, **scheme)
    w, x = q.dequantize(), rng.standard_normal((19, 67), "float32")
    for expr, operands in [
        ("mk,nk->mn", lambda w: (x, w)),
        ("mk,kn->nm", lambda w: (x.astype("float64"), w)),
        ("k,nk->n", lambda w: (x[0], w.T)),
        ("mk,nk->mn", lambda w: (x[:, :31], w[3::2, 5:36])),
        ("ii,mi->m", lambda w: (w, x)),
        ("ij,jk,ki->i", lambda w: (w, w, w[::-1])),
        ("bik,bk->bi", lambda w: (w[:66].reshape(6, 11, 67), x[:6])),
    ]:
        assert_einsum(es.einsum(expr, *operands(q), backend=backend), expr, *operands(w))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_operand_counts_as_the_type_it_was_made_from(rng, dtype):
    q = es.quantize(rng.standard_normal((9, 70)).astype(dtype), "int8")
    assert es.einsum("ik,jk->ij", q, q).dtype == dtype
    assert q.dequantize("float32").dtype == "float32"


@pytest.mark.parametrize("per", ["tensor", "axis:1", "block:32"])
@pytest.mark.parametrize("out", [None, "q.h5:/q"])
def test_no_decoded_copy_is_made(rng, per, out):
    q = es.quantize(rng.random((2048, 2048), "float32") - 0.5, "int4", per=per, out=out)
    w, x = q.dequantize(), rng.standard_normal((16, 2048), "float32")
    for expr, expected in [("mk,nk->mn", x @ w.T), ("mk,kn->mn", x @ w)]:
        plan = es.plan(expr, x, q, memory="3MiB")
        assert_close(plan.run(), expected, 1e-5)
        assert plan.report["peak_memory"] <= 3 * MIB
        assert plan.report["bytes_read"] < w.nbytes / 2
    if out is None:
        floats = es.plan("mk,nk->mn", x, w).peak_memory
        assert es.plan("mk,nk->mn", x, q).peak_memory < floats + w.nbytes / 4


def unit_codes(codes, format, zero_point=None):
    """A tensor whose values are these integers."""
    options = {} if zero_point is None else {"asymmetric": True, "zero_points": zero_point}
    return es.quantize(codes.astype("float32"), format, scales=1, **options)


def test_products_do_not_saturate(backend):
    for a, b, expected in [(np.uint8(255), np.int8(127), 2072640), (*[np.int8(-128)] * 2, 1048576)]:
        for shape in [(1, 64), (40, 64)]:
            x, y = np.full(shape, a), np.full(shape, b)
            codes = unit_codes(x, x.dtype.name, 0), unit_codes(y, "int8")
            for operands in [(x, y), codes]:
                got = es.einsum("mk,nk->mn", *operands, precision="int8", backend=backend)
                np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "kinds", ["int8 int8", "uint8 int8", "int8 uint8", "uint8 uint8", "bool int8"]
)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 67, 35), (37, 131, 53), (14, 4001, 19)], ids=str)
def test_products_of_bytes_are_exact(rng, backend, kinds, sizes):
    (m, k, n), (left, right) = sizes, kinds.split()
    a, b = rng.integers(0, 256, (m, k)).astype(left), rng.integers(0, 256, (k, n)).astype(right)
    for x, y in [(a, b), (np.asfortranarray(a), np.asfortranarray(b)), (a[:, ::-2], b[::2])]:
        got = es.einsum("mk,kn->mn", x, y, precision="int8", backend=backend)
        np.testing.assert_array_equal(got, x.astype("int64") @ y.astype("int64"), strict=True)


def test_a_sum_beyond_32_bits_is_exact(backend):
    a = np.full((14, 40_001), 255, "uint8")
    got = es.einsum("mk,nk->mn", a, a, precision="int8", backend=backend)
    np.testing.assert_array_equal(got, 40_001 * 255**2)


@pytest.mark.parametrize("formats", ["int8 int8", "uint8 int8", "uint8 uint8", "int8 uint4"])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("depth", [77, 3301])
def test_codes_are_used_as_they_are(rng, formats, asymmetric, depth):
    a, b = (
        es.quantize(rng.normal(0.5, 1, (rows, depth)), format, per="axis:0", asymmetric=asymmetric)
        for rows, format in zip([15, 35], formats.split())
    )
    got = [es.einsum("mk,nk->mn", a, b, precision="int8", backend=name) for name in es.backends()]
    assert_close(got[0], a.dequantize() @ b.dequantize().T, 1e-6)
    for other in got[1:]:
        np.testing.assert_array_equal(other, got[0])


@pytest.mark.parametrize("zero_points", [(0, -128), (255, 127), (131, -3)], ids=str)
def test_zero_points_are_exact(rng, backend, zero_points):
    a = rng.integers(0, 256, (17, 203)) - zero_points[0]
    b = rng.integers(-128, 128, (203, 21)) - zero_points[1]
    codes = unit_codes(a, "uint8", zero_points[0]), unit_codes(b, "int8", zero_points[1])
    got = es.einsum("mk,kn->mn", *codes, precision="int8", backend=backend)
    np.testing.assert_array_equal(got, a @ b)


@pytest.mark.parametrize("out", [None, "q.npy"])
def test_floats_are_quantized_for_each_row(rng, scheme, backend, out):
    q = es.quantize(rng.standard_normal((45, 200), "float32"), out=out, **scheme)
    x = rng.standard_normal((20, 200), "float32") * np.logspace(-0.5, 0.5, 20, dtype="f")[:, None]
    x[3] = 0
    plan = es.plan("mk,nk->mn", x, q, precision="int8", backend=backend)
    got, expected = plan.run(), x @ q.dequantize().T
    assert plan.report["steps"][-1]["precision"] == "int8"
    assert max(map(relative_error, got, expected)) < 0.025


@pytest.mark.parametrize("decades", [3, 9])
def test_one_large_row_does_not_spoil_the_others(rng, backend, decades):
    x = rng.standard_normal((20, 200), "float32")
    x[7] *= 10.0**decades
    w = rng.standard_normal((300, 200), "float32")
    got = es.einsum("mk,nk->mn", x, w, precision="int8", backend=backend)
    assert max(map(relative_error, got, x @ w.T)) < 0.015


@pytest.mark.parametrize("rows", [1, 5, 40, 300])
def test_outlier_columns_stay_in_full_precision(rng, backend, rows):
    x = rng.standard_normal((rows, 300), "float32")
    w = rng.standard_normal((50, 300), "float32")
    x[:, [7, 299]] *= 200
    # A few rows without outliers must not hide those of the others.
    x[2::50, [7, 299]] = 0.5
    # Their weights are small, so that the other columns matter.
    w[:, [7, 299]] *= 0.01
    q = es.quantize(w, "int8", per="axis:0")
    got = es.einsum("mk,nk->mn", x, q, precision="int8", backend=backend)
    assert relative_error(got, x @ q.dequantize().T) < 0.015


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e-36), ("float32", 1e36), ("float64", 1e200)]
)
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize(
    "options", [{"format": "int8"}, {"format": "int4", "per": "block:32"}], ids=str
)
def test_integer_products_of_extreme_sizes(rng, backend, dtype, size, rows, options):
    x = (rng.standard_normal((rows, 128)) * size).astype(dtype)
    q = es.quantize((rng.standard_normal((30, 128)) / size).astype(dtype), **options)
    got = es.einsum("mk,nk->mn", x, q, precision="int8", backend=backend)
    assert relative_error(got, x @ q.dequantize().T) < 0.015


@pytest.mark.parametrize(
    "options", [{"format": "int8"}, {"format": "uint4", "per": "block:32"}], ids=str
)
def test_integer_products_in_any_expression(rng, backend, options):
    q = es.quantize(rng.standard_normal((3, 64, 64), "float32"), **options)
    w, x = q.dequantize(), rng.standard_normal((3, 5, 64), "float32")
    for expr, operands in [
        ("bmk,bnk->bnm", lambda w: (x, w)),
        ("bnk,bmk->mn", lambda w: (w, x)),
        ("amk,bnk->mbna", lambda w: (x, w)),
        ("mk,bnk->mbn", lambda w: (x[0, :, ::-1], w[::-1, ::3, ::-1])),
        ("mk,bnk->bn", lambda w: (x[0, :, 32:], w[..., 32:])),
        ("bkk,bmk->bm", lambda w: (w, x)),
        ("mk,nk->mn", lambda w: (x[0, :, :32], w.reshape(-1, 32))),
        ("mk,nk->mn", lambda w: (x.reshape(-1, 192), w.reshape(-1, 192))),
        ("mk,nk,nj->mj", lambda w: (x[0], w[0], w[1])),
    ]:
        got = es.einsum(expr, *operands(q), precision="int8", backend=backend)
        assert relative_error(got, np.einsum(expr, *operands(w))) < 0.025, expr
    for rows in [x[0], x.reshape(15, 64)]:
        out = np.ones((len(rows), 64), "float32", order="F")
        es.einsum("mk,nk->mn", rows, q[1], out=out, alpha=2, beta=30, precision="int8")
        assert relative_error(out, 2 * rows @ w[1].T + 30) < 0.01


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_float_that_is_not_finite_is_not_hidden(rng, backend, bad, rows, format):
    x = rng.standard_normal((rows, 64), "float32")
    x[1, 9] = bad
    q = es.quantize(rng.standard_normal((20, 64), "float32"), format, per="axis:0")
    got = es.einsum("mk,nk->mn", x, q, precision="int8", backend=backend)
    assert not np.isfinite(got[1]).any()
    assert np.isfinite(np.delete(got, 1, 0)).all()


@pytest.mark.parametrize("format", ["int4", "uint4"])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    "per", ["block:32", "block:64", "block:96", "axis:0", "tensor", "block:32@0"]
)
def test_few_rows_times_four_bits(rng, backend, format, asymmetric, per):
    depths = [32, 1, 33, 64, 95, 128, 160, 255, 256, 1000, 2080, 4097, 96]
    for rows, depth in enumerate(depths, 1):
        w = rng.normal(0.3, 1, (rng.integers(1, 40), depth)).astype("float32")
        x = rng.normal(0.3, 1, (rows, depth)).astype("float32")
        options = {"per": per, "asymmetric": asymmetric, "calibration": ["minmax", "mse"][rows % 2]}
        q = (
            es.quantize(w.T, format, **options).T
            if "@" in per
            else es.quantize(w, format, **options)
        )
        for a, b in [(x, q), (x[:, depth // 3 :], q[len(q) // 2 :, depth // 3 :])]:
            got = es.einsum("mk,nk->mn", a, b, precision="int8", backend=backend)
            values = b.dequantize()
            bound = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(values, axis=1))
            assert (np.abs(got - a @ values.T) <= 0.06 * bound / a.shape[1] ** 0.5).all(), depth
