"""The streamed SVD and the linear operator, against LAPACK."""

import numpy as np
import pytest
import scipy.sparse.linalg

import einstream as es


def matrix_with(rng, shape, values, dtype):
    def vectors(extent):
        random = rng.standard_normal((2, extent, len(values)))
        return np.linalg.qr(random[0] + 1j * random[1] if "complex" in dtype else random[0])[0]

    return ((vectors(shape[0]) * values) @ vectors(shape[1]).conj().T).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(500, 90), (90, 500)])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_the_stated_accuracy(rng, dtype, shape, scale):
    values = scale / np.arange(1, 81)
    matrix = matrix_with(rng, shape, values, dtype)
    np.save("a.npy", matrix)
    u, s, vh = es.svd("a.npy", 5, tol=1e-4, memory="640KiB")
    assert (u.shape, vh.shape) == ((shape[0], 5), (5, shape[1]))
    assert (u.dtype, s.dtype, vh.dtype) == (matrix.dtype, matrix.real.dtype, matrix.dtype)
    np.testing.assert_allclose(s, values[:5], 1e-4)
    for misses in (matrix @ vh.conj().T - u * s, matrix.conj().T @ u - vh.conj().T * s):
        assert np.linalg.norm(misses / scale, axis=0).max() < 1e-4
    for vectors in (u.T, vh):
        np.testing.assert_allclose(vectors @ vectors.conj().T, np.eye(5), atol=1e-5)


@pytest.mark.parametrize("values", [[3.0, 1.0], [0.0]])
def test_a_rank_under_k(rng, values):
    matrix = matrix_with(rng, (60, 40), values, "float64")
    u, s, vh = es.svd(matrix, 4)
    np.testing.assert_allclose((u * s) @ vh, matrix, atol=1e-12)
    np.testing.assert_allclose(u.T @ u, np.eye(4), atol=1e-12)


def test_an_iteration_is_one_pass_and_too_few_are_told(rng):
    matrix, counts = rng.standard_normal((4000, 100)), []

    def read(box):
        counts.append(matrix[box].size)
        return matrix[box]

    source = es.from_function(read, matrix.shape, "float64", (100, 100))
    with pytest.warns(es.AccuracyWarning, match="3 passes"):
        es.svd(source, 2, tol=1e-9, passes=3, memory="2MiB")
    assert sum(counts) == (3 + 1) * matrix.size


def test_refusals():
    with pytest.raises(ValueError, match="NaN"):
        es.svd(np.array([[1, np.nan], [0, 1]]), 1)
    with pytest.raises(ValueError, match="from 1 to 2"):
        es.svd(np.eye(2), 3)
    with pytest.raises(ValueError, match="needs a matrix"):
        es.svd(np.ones(3), 1)


def test_scipy_solves_with_the_operator(rng):
    matrix = matrix_with(rng, (70, 20), np.linspace(1, 3, 20), "complex128")
    wanted = rng.standard_normal(20)
    np.save("a.npy", matrix)
    operator = es.open("a.npy").as_linear_operator(memory="1MiB")
    found = scipy.sparse.linalg.lsqr(operator, matrix @ wanted, atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(found, wanted, atol=1e-8)
