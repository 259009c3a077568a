"""Iterations over a matrix that is streamed once for each."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from einstream import _sources
from einstream._errors import BudgetError, RequestError, warn_if_inaccurate
from einstream._keywords import Keywords, check_types
from einstream._tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Vectors beyond those wanted. The error falls in each pass by the square of the ratio of the first
# singular value that is left out to the last that is wanted.
_MIN_EXTRA_VECTORS = 10
# The kernels work on so many columns at a time, so fewer take no less time.
_VECTORS_AT_ONCE = 16
# Products whose size is further from 1 than this could overflow or vanish when they are squared.
_SAFE_RANGE = 2.0**50
# What rounding leaves of a residual, in units of the last place of the largest square.
_ROUNDING_STEPS = 16


def _matrix(operand: Any, name: str) -> Tensor:
    matrix = Tensor(_sources.to_node(operand))
    if matrix.ndim != 2:
        raise RequestError(f"{name} needs a matrix, not the shape {matrix.shape}; reshape it")
    return matrix


def _float_type(matrix: Tensor) -> np.dtype[Any]:
    """The type of the vectors: at least `float32`, and `float64` for integers."""
    if matrix.dtype.kind in "biu":
        return np.dtype(np.float64)
    return matrix.dtype if matrix.dtype.itemsize >= 4 else np.dtype(np.float32)


def _adjoint(matrix: Tensor) -> Tensor:
    return matrix.conj().T if matrix.dtype.kind == "c" else matrix.T


def linear_operator(operand: Tensor, keywords: Keywords) -> Any:
    """`Tensor.as_linear_operator`."""
    from scipy.sparse.linalg import LinearOperator

    matrix = _matrix(operand, "a linear operator")

    def times(factor: Tensor, vectors: NDArray[Any]) -> Any:
        return (factor @ np.asarray(vectors)).compute(**keywords)

    forward = functools.partial(times, matrix)
    backward = functools.partial(times, _adjoint(matrix))
    return LinearOperator(
        matrix.shape,
        matvec=forward,
        matmat=forward,
        rmatvec=backward,
        rmatmat=backward,
        dtype=_float_type(matrix),
    )


def _there_and_back(matrix: Tensor, basis: NDArray[Any]) -> Tensor:
    """Aᴴ A Q. The planner makes both products from one reading of each block of rows."""
    return _adjoint(matrix) @ (matrix @ basis)


def _seconds(matrix: Tensor, width: int, keywords: Keywords) -> float:
    """The planned time of a pass."""
    basis = np.empty((matrix.shape[1], width), _float_type(matrix))
    try:
        return _there_and_back(matrix, basis).plan(**keywords).seconds
    except BudgetError:
        return np.inf


def _orthonormal(vectors: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """A QR decomposition, which for tall matrices is far faster by way of Cholesky's.

    That squares the condition, so it serves only where the result proves to be orthonormal.
    """
    wide = vectors.astype(np.promote_types(vectors.dtype, np.float64))
    try:
        triangle = np.linalg.cholesky(wide.conj().T @ wide).conj().T
        basis = wide @ np.linalg.inv(triangle)
        defect = abs(basis.conj().T @ basis - np.eye(basis.shape[1])).max()
        if defect <= 16 * np.finfo(vectors.dtype).eps:
            return basis.astype(vectors.dtype), triangle
    except np.linalg.LinAlgError:
        pass
    basis, triangle = np.linalg.qr(wide)
    return basis.astype(vectors.dtype), triangle


def svd(
    matrix: Any,
    k: int,
    *,
    seed: int | None = 0,
    tol: float = 1e-3,
    passes: int = 40,
    **keywords: Unpack[Keywords],
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The `k` leading singular values and vectors `(u, s, vh)`, by randomised subspace iteration.

    Each iteration reads `matrix`, which is any operand, once. They end when, for each triplet, both
    `‖A v - s u‖` and `‖Aᴴ u - s v‖` are at most `tol * s[0]`, so that each value is that close to
    a true one. A last pass then gives the vectors of the other side, and takes all a step further.
    If `passes` iterations do not suffice, `AccuracyWarning` says how close they came. Values under
    `s[0]` times the root of the type's epsilon are not checked.

    Takes `einsum`'s options. A few blocks of some `2 k + 10` vectors are held beside the budget.

    >>> u, s, vh = es.svd(np.diag([1.0, 5.0, 3.0]), 2)
    >>> s.round(6)
    array([5., 3.])
    """
    check_types(k=k, passes=passes)
    given = _matrix(matrix, "svd")
    if not 1 <= k <= min(given.shape):
        raise RequestError(f"k must be from 1 to {min(given.shape)} for this matrix, not {k}")
    if passes < 1 or not tol > 0:
        raise RequestError(f"passes and tol must be positive, unlike {passes} and {tol}")
    wanted = k + max(k // 2, _MIN_EXTRA_VECTORS)
    width = min(wanted + -wanted % _VECTORS_AT_ONCE, *given.shape)
    # Whether blocks of rows or of columns are cheaper depends on how the matrix is stored.
    if _seconds(given, width, keywords) <= _seconds(_adjoint(given), width, keywords):
        u, s, v = _iterate(given, k, width, seed, tol, passes, keywords)
    else:
        v, s, u = _iterate(_adjoint(given), k, width, seed, tol, passes, keywords)
    return u, s, np.ascontiguousarray(v.conj().T)


def _iterate(
    matrix: Tensor,
    k: int,
    width: int,
    seed: int | None,
    tol: float,
    passes: int,
    keywords: Keywords,
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """`u`, `s` and `v`."""
    dtype = _float_type(matrix)
    real = np.finfo(dtype)
    random = np.random.default_rng(seed).standard_normal((matrix.shape[1], width), real.dtype)
    basis = _orthonormal(random.astype(dtype, copy=False))[0]
    returns = _there_and_back(matrix, basis).compute(**keywords)
    if not 1 / _SAFE_RANGE < abs(returns).max() < _SAFE_RANGE:
        size = float(abs(matrix.astype(dtype)).max().compute(**keywords))
        if not np.isfinite(size):
            raise RequestError("the matrix has NaN or infinity; replace them with numpy.nan_to_num")
        exponent = np.clip(np.frexp(size)[1], real.minexp, -real.minexp).item()
        if abs(exponent) > 1 and real.tiny <= size <= 1 / real.tiny:
            scaled = matrix.astype(dtype) * 2.0**-exponent
            u, s, v = _iterate(scaled, k, width, seed, tol, passes, keywords)
            return u, s * 2.0**exponent, v

    for done in range(1, passes + 1):
        # The best vectors within the basis, and how far Aᴴ A turns each from its direction.
        squares, turn = np.linalg.eigh(basis.conj().T @ returns)
        squares, turn = np.maximum(squares[::-1][:k], 0), turn[:, ::-1]
        returns = returns @ turn
        misses = np.linalg.norm(returns[:, :k] - (basis @ turn[:, :k]) * squares, axis=0)
        sizes = np.sqrt(squares[0]) * np.sqrt(squares)
        rounding = _ROUNDING_STEPS * real.eps * squares[0]
        is_open = misses > tol * sizes + rounding
        basis = _orthonormal(returns)[0]
        if not is_open.any():
            break
        if done == passes:
            reached = (misses / np.maximum(sizes, rounding))[is_open].max()
            warn_if_inaccurate(
                f"svd reached {reached:.1e} and not tol={tol} in {passes} passes, as singular "
                "values lie close together; raise passes or k"
            )
            break
        returns = _there_and_back(matrix, basis).compute(**keywords)

    left, triangle = _orthonormal((matrix @ basis).compute(**keywords))
    turn_left, values, turn_right = np.linalg.svd(triangle)
    u = left @ turn_left[:, :k].astype(dtype)
    v = basis @ turn_right[:k].conj().T.astype(dtype)
    return u, values[:k].astype(real.dtype), v
