"""Each operation of a lazy tensor, against numpy's."""

import operator
import os

import h5py
import numpy as np
import pytest

import einstream as es
from references import assert_close, folder_contents, sample

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow]


def assert_lazy(tensor, expected, tolerance=None):
    """`tensor` is still lazy, knows its shape and type, and has the values of `expected`."""
    expected = np.asarray(expected)
    assert isinstance(tensor, es.Tensor)
    assert (tensor.shape, tensor.ndim) == (expected.shape, expected.ndim)
    got = np.asarray(tensor)
    assert tensor.dtype == got.dtype == expected.dtype
    if expected.dtype.kind in "fc":
        assert_close(got, expected, tolerance or 64 * float(np.finfo(expected.dtype).eps))
    else:
        np.testing.assert_array_equal(got, expected)


@pytest.fixture(params=["memory", "npy", "hdf5", "computed"])
def wrap(request):
    """A function that makes a tensor of an array."""

    def in_npy(values):
        np.save(path := f"{len(os.listdir())}.npy", values)
        return es.open(path)

    def in_hdf5(values):
        with h5py.File(path := f"{len(os.listdir())}.h5", "w") as file:
            chunks = tuple(min(extent, 4) for extent in values.shape)
            file.create_dataset("x", data=values, chunks=chunks, compression="gzip")
        return es.open(path)

    makers = {"memory": es.open, "npy": in_npy, "hdf5": in_hdf5, "computed": lambda x: -es.open(-x)}
    return makers[request.param]


@pytest.mark.parametrize(
    "index",
    [
        np.s_[2],
        np.s_[-1, 3, np.int64(-2)],
        np.s_[1:5, ::2],
        np.s_[::-1, 8:1:-3, ::5],
        np.s_[..., 4],
        np.s_[None, 1, ..., None, 2:],
        np.s_[-100:100, 3:3],
        np.s_[5:2, ..., ::-1],
        np.s_[:, 4:5, ::100],
        np.s_[...],
        (),
    ],
    ids=str,
)
def test_indexing(rng, wrap, index):
    values = sample(rng, (7, 9, 11))
    assert_lazy(wrap(values)[index], values[index])


@pytest.mark.parametrize("index", [7, -8, (0, 9), (0, 0, 0), (..., ...), 1.5], ids=str)
def test_bad_index(index):
    with pytest.raises(IndexError):
        es.open(np.ones((7, 9)))[index]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x.transpose(),
        lambda x: x.transpose(1, 2, 0),
        lambda x: x.transpose((-1, 0, 1)),
        lambda x: x.reshape(-1),
        lambda x: x.reshape(60, 8),
        lambda x: x.reshape((2, 3, 1, 10, -1, 2)),
        lambda x: x.reshape(15, 32),
        lambda x: x.T.reshape(16, 30)[::-3, 1::4].reshape(4, -1).T,
        lambda x: x[::2, ::-1][1:, 7::-2].transpose(2, 0, 1)[3],
        lambda x: x[:0].reshape(0, 5),
        lambda x: x[1, 2, 3].reshape(1, 1),
    ],
)
def test_views(rng, wrap, view):
    values = sample(rng, (6, 10, 8))
    assert_lazy(view(wrap(values)), view(values))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.reshape(5, 5),
        lambda x: x.reshape(-1, -1),
        lambda x: x.transpose(0, 0),
        lambda x: x.transpose(0),
        lambda x: x.sum(axis=(0, 0)),
        lambda x: x + np.ones(3),
        lambda x: x @ x,
        lambda x: x[:0].max(),
        lambda x: x.unpack_tril(1),
    ],
)
def test_bad_shapes_are_refused_before_any_work(operation):
    with pytest.raises(ValueError):
        operation(es.open(np.ones((6, 4))))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("operation", ARITHMETIC)
def test_arithmetic(rng, operation, dtype):
    x, y = sample(rng, (5, 1, 19), dtype) + 1.5, sample(rng, (7, 19), dtype) + 1.5
    assert_lazy(operation(es.open(x), es.open(y)), operation(x, y))
    for other in [y, y.astype("complex128"), 2, 0.5, -1, 1.25, 0.5 + 0.25j, np.float64(1.25)]:
        assert_lazy(operation(es.open(x), other), operation(x, other))
        if not (operation is operator.pow and np.all(other == -1)):
            assert_lazy(operation(other, es.open(x)), operation(other, x))


def test_matmul_with_an_array_on_either_side(rng):
    x, y = sample(rng, (5, 7)), sample(rng, (7, 3))
    assert_lazy(es.open(x) @ y, x @ y)
    assert_lazy(x @ es.open(y), x @ y)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_functions(rng, dtype):
    x = sample(rng, (9, 37), dtype) * 3
    root = x if x.dtype.kind == "c" else abs(x)
    tolerance = 8 * float(np.finfo(dtype).eps)
    for function in [operator.neg, abs, np.abs, np.exp, lambda x: x.conj()]:
        assert_lazy(function(es.open(x)), function(x), tolerance)
    assert_lazy(es.open(x).exp(), np.exp(x), tolerance)
    assert_lazy(es.open(root).sqrt(), np.sqrt(root), tolerance)
    assert_lazy(np.sqrt(es.open(root)), np.sqrt(root), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values(dtype, backend):
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, -1.5, 1e-40, 88, -87, 709, -700, 1e30], dtype)
    for function in [np.exp, np.sqrt, abs, lambda x: 1 / x, lambda x: x * 0]:
        with np.errstate(all="ignore"):
            expected = function(x)
        got = function(es.open(x)).compute(backend=backend)
        np.testing.assert_allclose(got, expected, rtol=8 * np.finfo(dtype).eps)
    for reduction in ["min", "max", "sum"]:
        assert np.isnan(getattr(es.open(x), reduction)().compute(backend=backend))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64"])
def test_integers_and_booleans_count_as_int64(rng, dtype):
    values = sample(rng, (9, 300), dtype)
    x, wide = es.open(values), values.astype("int64")
    assert_lazy(x * 1000 * x - x + x**2, wide * 1000 * wide - wide + wide**2)
    assert_lazy(x @ x.T, wide @ wide.T)
    assert_lazy(x.sum(axis=1), wide.sum(axis=1))
    assert_lazy(x / 4, wide / 4)
    assert_lazy(x.mean(axis=0), wide.mean(axis=0))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128", "int32", "int8", "bool"])
def test_astype_rounds_even_in_the_middle_of_a_graph(rng, dtype):
    values = sample(rng, (9, 37)) * 100
    values[0] = 0
    assert_lazy(es.open(values).astype(dtype), values.astype(dtype))
    assert_lazy(es.open(values).astype(dtype) - values, values.astype(dtype) - values)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1, 0), ()], ids=str)
def test_reductions(rng, wrap, axis, keepdims):
    values = sample(rng, (7, 9, 21)) - 1.25
    x, options = wrap(values), {"axis": axis, "keepdims": keepdims}
    for name in ["sum", "mean", "min", "max"]:
        assert_lazy(getattr(x, name)(**options), getattr(values, name)(**options))
    assert_lazy((-x).min(**options), (-values).min(**options))
    assert_lazy(x.norm(**options), np.sqrt((values**2).sum(**options)))


def test_the_norm_of_complex_numbers_is_real(rng):
    values = sample(rng, (7, 9), "complex64")
    assert_lazy(es.open(values).norm(axis=0), np.linalg.norm(values, axis=0))
    assert float(es.open(values).norm()) == pytest.approx(np.linalg.norm(values), rel=1e-6)


@pytest.mark.parametrize("n", [1, 2, 13])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unpack_tril(rng, wrap, axis, n):
    rows, columns = np.tril_indices(n)
    pair = np.zeros((n, n), int)
    pair[rows, columns] = pair[columns, rows] = np.arange(len(rows))
    packed = np.moveaxis(sample(rng, (len(rows), 3, 5)), 0, axis)
    tensor, expected = wrap(packed).unpack_tril(axis), np.take(packed, pair, axis)
    assert_lazy(tensor, expected)
    assert_lazy(tensor[::-1, ::2, n // 6 :].sum(axis=1), expected[::-1, ::2, n // 6 :].sum(axis=1))


@pytest.mark.parametrize("operation", IN_PLACE)
def test_in_place_forms_keep_the_type_and_leave_the_source_alone(rng, wrap, operation):
    values, other = sample(rng, (6, 7), "float32") + 1.5, sample(rng, 7) + 1.5
    tensor, before, files = wrap(values), values.copy(), folder_contents(".")
    assert_lazy(operation(tensor, other), operation(values.copy(), other))
    np.testing.assert_array_equal(values, before)
    assert folder_contents(".") == files


def test_in_place_forms_refuse_another_shape_or_kind():
    x = es.open(np.ones(7))
    with pytest.raises(ValueError):
        x += np.ones((6, 7))
    with pytest.raises(TypeError):
        x *= 0.5j


def test_what_was_made_of_a_tensor_keeps_its_values(rng):
    values = sample(rng, 7)
    x = es.open(values)
    half = x * 0.5
    x += 1
    assert_lazy(half + x, 1.5 * values + 1)


def test_compute(rng):
    values = sample(rng, (6, 7))
    x = es.open(values) * 0.5
    assert x.compute(order="C").flags.c_contiguous
    assert x.compute(order="F").flags.f_contiguous
    assert_close(x.compute(order="F"), values * 0.5)
    assert type(x.sum().compute()) is np.float64
    assert not np.may_share_memory(es.open(values).compute(), values)
    out = np.full((7, 6), np.nan).T
    assert x.compute(out=out) is out
    assert_close(out, values * 0.5)
    assert_lazy(x.compute(out="x.h5:/x", chunks=(2, 3), compress="gzip"), values * 0.5)


def test_a_tensor_may_be_computed_into_its_source(rng):
    values = sample(rng, (300, 300))
    expected, x = values + values.T - values[::-1], es.open(values)
    (x + x.T - x[::-1]).compute(out=values)
    assert_close(values, expected)


def test_reducing_an_empty_sum():
    np.testing.assert_array_equal(es.open(np.ones((100, 100, 0))).sum(2).sum(0), np.zeros(100))
    product = es.open(np.ones((50, 0))) @ np.ones((0, 50))
    np.testing.assert_array_equal(product.max(1), np.zeros(50))


def test_comparisons_compute():
    tensor = es.open(np.array([0.5, 1.5]))
    assert (tensor == 0.5).tolist() == (tensor < 1).tolist() == [True, False]
    assert (tensor != tensor).tolist() == [False, False]  # noqa: PLR0124
    assert 1.5 in tensor


def test_a_negative_power_of_a_tiny_complex_number():
    values = np.array([1e-30, 2e30j], "complex64")
    np.testing.assert_allclose(es.open(values) ** -1, 1 / values, rtol=1e-6)


@pytest.mark.parametrize("view", ["reshape", "unpack_tril"])
def test_a_view_of_compressed_chunks_decodes_them_once(rng, view):
    values = rng.random((595, 595))
    stored = es.open(values).compute("a.h5", chunks=(50, 50), compress=True)
    rows, columns = np.ogrid[:34, :34]
    packed = np.maximum(rows, columns) * (np.maximum(rows, columns) + 1) // 2
    if view == "reshape":
        tensor, expected = stored.reshape(-1)[::7], values.reshape(-1)[::7]
    else:
        tensor, expected = stored.unpack_tril(0).T, values[packed + np.minimum(rows, columns)].T
    plan = tensor.plan("b.npy", memory="2MiB")
    np.testing.assert_array_equal(plan.run(), expected)
    assert plan.report["bytes_read"] < 5 * values.nbytes


@pytest.mark.parametrize("extra", [0, 1, 1023])
@pytest.mark.parametrize("step", [1, -1])
def test_reductions_of_one_long_run(rng, extra, step):
    a, b = rng.random((2, 4 * 2**20 + extra))[:, ::step]
    a[-1], a[1000] = 7, -3
    x = es.open(a)
    assert (float(x.max()), float(x.min())) == (7, -3)
    assert float(x.sum()) == pytest.approx(a.sum(), rel=1e-13)
    total = es.einsum("i,i->", a, b, out=np.array(5.0), beta=1)
    assert total == pytest.approx(5 + a @ b, rel=1e-13)
