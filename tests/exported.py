"""Plans to export, each with its operands, and with the result that numpy gives."""

import numpy as np

import einstream as es
from references import sample, unpacked


def _einsum(expr, *shapes, dtype="f8", **options):
    def case(rng):
        operands = [sample(rng, shape, dtype) for shape in shapes]
        wide = [own.astype(np.result_type(own, "i8")) for own in operands]
        expected = options.get("alpha", 1) * np.einsum(expr, *wide, optimize=True)
        return es.plan(expr, *operands, **options), operands, expected

    return case


def _lazy(function, *shapes, dtype="f8"):
    def case(rng):
        operands = [sample(rng, shape, dtype) for shape in shapes]
        return function(*map(es.open, operands)).plan(), operands, function(*operands)

    return case


def _twice(rng):
    a = sample(rng, (5, 5))
    return es.plan("ij,jk->ik", a, a), [a, a], a @ a


def _triangles(a, b):
    square = unpacked(unpacked(a, 1, -1), 0, 1)
    return square[1:, :, ::-1, 2].transpose(1, 0, 2) * unpacked(unpacked(b, 0, 1), 1, 1)[1, 0, 2]


def _shared(a, b):
    t = a @ b
    return (t * (2 * t - t.T)).sum(axis=0) + t.max(axis=1) - t.min()


REAL = {
    "product": _einsum("ik,kj->ji", (20, 7), (7, 19), dtype="f4", alpha=-0.1),
    "chain": _einsum("pqr,pi,qa,rj->jia", (4, 5, 6), (4, 3), (5, 2), (6, 3)),
    "batch": _einsum("bik,bjk->bij", (3, 4, 5), (3, 2, 5)),
    "diagonals": _einsum("tiijj,jj->ij", (2, 2, 2, 3, 3), (3, 3)),
    "broadcast": _einsum("ti,ti,u->tu", (3, 2), (1, 2), (1,)),
    "scalar": _einsum("i,i,->", (9,), (9,), ()),
    "integers": _einsum("ik,kj->ij", (4, 5), (5, 3), dtype="i1"),
    "empty sum": _einsum("ik,kj->ij", (2, 0), (0, 3)),
    "empty result": _einsum("ik,kj->ij", (0, 2), (2, 3)),
    "twice": _twice,
    "fused": _lazy(lambda a, b, c: np.sqrt(abs(np.exp(a) @ b)) / c - c**3, (6, 5), (5, 4), (4,)),
    "views": _lazy(lambda a, b: a[::-2, 1].T @ b.reshape(3, 4)[:, 1:], (6, 2, 5), (12,)),
    "shared": _lazy(_shared, (6, 5), (5, 6)),
    "triangles": _lazy(_triangles, (10, 6), (21,)),
    "casts": _lazy(lambda a: (9 * a).astype("i4") * a.astype("f4") ** 2, (7,)),
}
COMPLEX = {
    "complex": _einsum("ik,kj->ij", (4, 5), (5, 3), dtype="c16", alpha=1j),
    "conjugate": _lazy(lambda a, b: abs(a.conj() @ b) ** 2, (4, 5), (5,), dtype="c8"),
}


def check(case, rng, run):
    """Asserts that `run(plan, operands, result)` gives einstream's result, and numpy's."""
    plan, operands, expected = {**REAL, **COMPLEX}[case](rng)
    ours = np.asarray(plan.run())
    found = np.asarray(run(plan, operands, ours))
    tolerance = 1e-5 if case == "casts" or ours.dtype.char in "fF" else 1e-12
    np.testing.assert_allclose(found, ours, tolerance, tolerance, strict=True)
    np.testing.assert_allclose(found, expected, tolerance, tolerance)
