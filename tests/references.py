"""Seeded inputs, and what numpy says that they should give."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"

KIB = 1 << 10
MIB = 1 << 20

INEXACT_DTYPES = ["float16", "float32", "float64", "complex64", "complex128"]
EXACT_DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = INEXACT_DTYPES + EXACT_DTYPES

# The roundings that a sum may suffer, each relative to the sum of its terms' magnitudes.
ROUNDINGS = 32


def sample(rng, shape, dtype="float64"):
    """Fractions between -1 and 1; or small integers, for a type that has no fractions."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 10)}[dtype.kind]
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    values = rng.uniform(-1, 1, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(-1, 1, shape)
    return np.asarray(values).astype(dtype)


def result_dtype(*operands):
    """numpy's result type, except that integers and booleans give int64."""
    dtypes = [np.asarray(operand).dtype for operand in operands]
    if all(dtype.kind in "biu" for dtype in dtypes):
        return np.dtype("int64")
    # Not all at once: int64 and uint64 must not meet before a float does.
    inexact = np.result_type(*(dtype for dtype in dtypes if dtype.kind not in "biu"))
    return np.result_type(*(np.result_type(inexact, dtype) for dtype in dtypes))


def assert_einsum(got, expr, *operands):
    """`got` has the right type and shape, and differs from numpy's only by rounding."""
    got, dtype = np.asarray(got), result_dtype(*operands)
    wide = {"i": "int64", "f": "float64", "c": "complex128"}[dtype.kind]
    operands = [np.asarray(operand).astype(wide) for operand in operands]
    expected = np.asarray(np.einsum(expr, *operands, optimize="greedy"))
    assert (got.dtype, got.shape) == (dtype, expected.shape), expr
    if dtype.kind == "i":
        np.testing.assert_array_equal(got, expected, err_msg=expr)
        return
    stored, arithmetic = np.finfo(dtype), np.finfo(np.result_type(dtype, "float32"))
    magnitude = np.einsum(expr, *map(np.abs, operands), optimize="greedy")
    allowed = float(stored.eps) * np.abs(expected) + float(stored.smallest_subnormal)
    allowed = allowed + ROUNDINGS * float(arithmetic.eps) * magnitude
    with np.errstate(over="ignore"):
        right = (np.abs(got - expected) <= allowed) | (got == expected.astype(dtype))
    wrong = ~np.asarray(right)
    assert not wrong.any(), f"{expr}: {wrong.sum()} wrong: {got[wrong]} for {expected[wrong]}"


def assert_close(got, expected, tolerance=1e-12):
    """The shapes agree, and the values do to `tolerance` of the largest."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    scale = float(np.abs(expected).max(initial=0))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def least_budget(message):
    """The budget that a refusal names, in bytes."""
    match = re.search(r"needs\D*([\d.]+) ?([KMG]iB|B)?", message)
    assert match, f"no least budget in {message!r}"
    return int(float(match[1]) * {"KiB": KIB, "MiB": MIB, "GiB": 1 << 30}.get(match[2], 1))


def shared_cases(name, select):
    """Test parameters from a JSON file of the shared data; one that skips if it is absent."""
    path = SHARED_DATA / name
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{path} is absent"))]
    return select(json.loads(path.read_text()))


def still_rejected(cases):
    """The expressions that numpy rejects, but for those with digits, which are labels here."""
    return [case for case in cases["rejected"] if not any(map(str.isdigit, case["expr"]))]


def folder_contents(folder):
    """The bytes of every file under `folder`, hidden ones too, but for a killed run's locks."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
        if not path.name.endswith(".einstream-lease")
    }


def unpacked(x, axis, sign=1):
    """`Tensor.unpack_tril`, of a numpy array too."""
    if not isinstance(x, np.ndarray):
        return x.unpack_tril(axis, sign)
    side = int(np.sqrt(2 * x.shape[axis])) + (sign < 0)
    rows, columns = np.tril_indices(side, -(sign < 0))
    x = np.moveaxis(x.astype("i8") if sign < 0 and x.dtype.kind in "biu" else x, axis, 0)
    square = np.zeros((side, side, *x.shape[1:]), x.dtype)
    square[columns, rows] = -x if sign < 0 else x
    square[rows, columns] = x
    return np.moveaxis(square, (0, 1), (axis, axis + 1))


def packed(x, axis, sign=1):
    """`Tensor.pack_tril`, of a numpy array too."""
    if not isinstance(x, np.ndarray):
        return x.pack_tril(axis, sign)
    return x[(slice(None),) * axis + np.tril_indices(x.shape[axis], -(sign < 0))]
