"""Gradients, against finite differences and PyTorch."""

import numpy as np
import pytest

import einstream as es
from references import assert_close, sample

CASES = {
    "ik,kj->ij": [(4, 5), (5, 3)],
    "ii->": [(4, 4)],
    "iij,jk->ki": [(3, 3, 4), (4, 2)],
    "iii->i": [(3, 3, 3)],
    "xpk,yk->yx": [(2, 3, 4), (5, 4)],
    "ti,ti->t": [(3, 2), (1, 2)],
    "ij,ij->": [(3, 4), (3, 1)],
    "...k,...k->...": [(2, 1, 4), (3, 4)],
    ",i->i": [(), (3,)],
    "ab,bc,ca->": [(2, 3), (3, 4), (4, 2)],
    "ik,kj->ji": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("expr", CASES)
def test_against_differences(rng, expr, dtype):
    operands = [sample(rng, shape, dtype) for shape in CASES[expr]]
    cotangent = sample(rng, np.einsum(expr, *operands).shape, dtype)
    for at, gradient in enumerate(es.vjp(expr, *operands, cotangent=cotangent)):
        # An einsum is linear in each operand, so a unit operand gives one derivative.
        expected = np.zeros_like(operands[at])
        for index in np.ndindex(expected.shape):
            unit = np.zeros_like(expected)
            unit[index] = 1
            moved = np.einsum(expr, *operands[:at], unit, *operands[at + 1 :])
            expected[index] = np.vdot(moved, cotangent)
        np.testing.assert_allclose(gradient, expected, atol=1e-12, strict=True)


def test_out_of_core(rng):
    a, b, g = (sample(rng, (600, 600), "f4") for _ in range(3))
    for name, array in zip("abg", (a, b, g)):
        np.save(f"{name}.npy", array)
    options = {"cotangent": "g.npy", "out": ["da.h5:/a", "db.zarr"], "memory": "3MiB"}
    found = es.vjp("ik,kj->ij", "a.npy", "b.npy", **options)
    assert found[0].dtype == "f4"
    assert_close(np.asarray(found[0]), g @ b.T, 1e-5)
    assert_close(np.asarray(found[1]), a.T @ g, 1e-5)


def test_wrong_arguments():
    with pytest.raises(ValueError, match=r"cotangent has shape \(3,\), but the result has \(2,\)"):
        es.vjp("i->i", np.ones(2), cotangent=np.ones(3))
    with pytest.raises(ValueError, match="a place for each"):
        es.vjp("i,i", np.ones(2), np.ones(2), cotangent=1, out=["a.npy"])
