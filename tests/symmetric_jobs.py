"""Seeded jobs with packed triangles, transposes and several results, for numpy and for einstream.

Each kind of job is a function of a `Maker`, which hands out operands, and returns its results. It
is called twice with one seed: on numpy arrays, and on tensors that hold the same values.
"""

from itertools import permutations

import h5py
import numpy as np
import zarr

import einstream as es
from references import packed, unpacked


class Maker:
    """Draws sizes, choices and operands. With `lazy`, the operands are tensors."""

    def __init__(self, seed, lazy):
        self.rng = np.random.default_rng(seed)
        self.lazy = lazy
        self.name = f"job{seed}"
        self.count = 0
        self.dtype = self.pick("f8", "f8", "f8", "c16", "i8")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def operand(self, *shape):
        values = self.rng.uniform(-1, 1, shape) * (4 if self.dtype == "i8" else 1)
        if self.dtype == "c16":
            values = values + 1j * self.rng.uniform(-1, 1, shape)
        values = values.astype(self.dtype)
        kind = self.pick("memory", "npy", "npy", "npy", "fortran", "chunked", "sparse", "zarr")
        chunks = tuple(self.size(max(1, extent // 6), max(1, extent // 2)) for extent in shape)
        if kind == "sparse":
            values[: shape[0] // 2] = 0
        return self._stored(values, kind, chunks) if self.lazy else values

    def _stored(self, values, kind, chunks):
        self.count += 1
        name = f"{self.name}-{self.count}"
        if kind == "memory" or not values.size:
            return es.open(values)
        if kind in ("npy", "fortran"):
            np.save(f"{name}.npy", np.asfortranarray(values) if kind == "fortran" else values)
            return es.open(f"{name}.npy")
        if kind == "zarr":
            zarr.create_array(f"{name}.zarr", data=values, chunks=chunks)
            return es.open(f"{name}.zarr")
        with h5py.File(f"{name}.h5", "w") as file:
            array = file.create_dataset("x", values.shape, values.dtype, chunks=chunks)
            first = len(values) // 2 if kind == "sparse" else 0
            array[first:] = values[first:]
        return es.open(f"{name}.h5")

    def einsum(self, expression, *operands):
        if self.lazy:
            return es.einsum(expression, *operands, lazy=True)
        return np.einsum(expression, *operands, optimize=True)

    def square(self, side, *others, sign=1):
        """An operand whose first two axes are unpacked."""
        return unpacked(self.operand(pairs(side, sign), *others), 0, sign)


def pairs(side, sign=1):
    return side * (side + sign) // 2


def four_index(make, n):
    kind = make.pick("s8", "s4", "a4", "mixed")
    if kind == "s8":
        return unpacked(unpacked(unpacked(make.operand(pairs(pairs(n))), 0), 1), 0)
    first, second = {"s4": (1, 1), "a4": (-1, -1), "mixed": (1, -1)}[kind]
    stored = make.operand(pairs(n, first), pairs(n, second))
    return unpacked(unpacked(stored, 1, second), 0, first)


def random_einsum_of_triangles(make):
    n = make.size(9, 22)
    letters = "".join(make.rng.permutation(list("pqrs")))
    terms, operands, kept, rest = ["pqrs"], [four_index(make, n)], "", letters
    while rest:
        how = make.pick("keep", "transform", "transform", "pair", "square", "sum")
        count = 2 if how in ("pair", "square") and len(rest) > 1 else 1
        taken, rest = rest[:count], rest[count:]
        if how == "keep":
            kept += taken
        elif how == "square" and count == 2:
            terms.append(taken)
            operands.append(make.square(n, sign=make.pick(1, -1)))
        elif how != "sum":
            new = taken[0].upper() if how == "transform" or make.pick(True, False) else ""
            terms.append(taken + new)
            operands.append(make.operand(*[n] * count, *[make.pick(n, 5)] * len(new)))
            kept += new
    kept = "".join(make.rng.permutation(list(kept))) if make.pick(True, False) else kept
    result = make.einsum(f"{','.join(terms)}->{kept}", *operands)
    for axis in reversed(range(len(kept) - 1)):
        if result.shape[axis] == result.shape[axis + 1] and make.pick(True, False):
            result = packed(result, axis, make.pick(1, 1, -1))
    return [result]


def transform(make):
    n = make.size(10, 22)
    c = make.operand(n, make.pick(n, n - 3))
    result = make.einsum("pqrs,pi,qj,rk,sl->ijkl", four_index(make, n), c, c, c, c)
    result = packed(packed(result, 2), 0)
    return [packed(result, 0) if make.pick(True, False) else result]


def coulomb_and_exchange(make):
    n = make.size(12, 26)
    eri, density = four_index(make, n), make.operand(n, n)
    j = make.einsum("pqrs,rs->pq", eri, density)
    k = make.einsum("pqrs,qr->ps", eri, density)
    return make.pick([j, k], [2 * j - k], [k, packed(j, 0), (j * density).sum()])


def fitted(make):
    n, count = make.size(15, 40), make.size(40, 200)
    b = unpacked(make.operand(count, pairs(n)), 1)
    density, c = make.operand(n, n), make.operand(n, make.size(2, 9))
    j = make.einsum("Ppq,Prs,rs->pq", b, b, density)
    k = make.einsum("Ppr,ri,Pqs,si->pq", b, c, b, c)
    return make.pick([j, k], [j - k], [k], [j, k, b.sum(axis=(1, 2))])


def matrix_views(make):
    n, sign = make.size(60, 400), make.pick(1, -1)
    s, x = make.square(n, sign=sign), make.operand(n, make.size(1, 30))
    cut = make.size(1, n // 2)
    return [make.pick(s @ x, s[cut:, ::-2], x.T @ s @ x, (s * s).sum(), packed(s + 1, 0, sign), s)]


def gram(make):
    x = make.operand(make.size(60, 300), make.size(20, 600))
    x = make.pick(x, x, x * x + x, x @ make.operand(x.shape[1], 280))
    g = x @ x.T
    return make.pick([g], [packed(g, 0)], [(g * g).sum()], [g, x.sum(axis=0)], [g + g.T * 2])


def with_transposes(make):
    n = make.size(80, 320)
    t = make.operand(n, 12) @ make.operand(12, n)
    t = make.pick(t, t, make.operand(n, n))
    weights = make.operand(n, n)
    return [make.pick(t - t.T, t + t.T, (t * (2 * t - t.T) * weights).sum(), (t * t.T).sum(axis=0))]


def pair_energy(make):
    o, v = make.size(5, 12), make.size(14, 40)
    factor = make.operand(make.size(5, 30), o, v)
    t = make.einsum("Pia,Pjb->iajb", factor, factor)
    gap = make.operand(o, v)
    # The second is not symmetric, although it looks it.
    gaps = gap[:, :, None, None] + make.pick(gap, make.operand(o, v))
    amplitudes = (2 * t - t.transpose(0, 3, 2, 1)) * gaps
    return make.pick([(t * amplitudes).sum()], [amplitudes], [abs(t * gaps).max()])


def triples(make):
    o, v = make.size(2, 4), make.size(9, 17)
    t2 = make.operand(o, o, v, v)
    w = make.einsum("iabf,kjcf->ijkabc", make.operand(o, v, v, v), t2)
    w = w - make.einsum("iajm,mkbc->ijkabc", make.operand(o, v, o, o), t2)
    orders = list(permutations(range(3)))
    orders = make.pick(orders, orders, orders[:2], [orders[0], orders[3], orders[4]], orders[:4])
    w = sum(w.transpose(*p, *(3 + q for q in p)) for p in orders)
    r = 4 * w + w.transpose(1, 2, 0, 3, 4, 5) + w.transpose(2, 0, 1, 3, 4, 5)
    return [make.pick((w * r).sum(), w, (w * r).sum(axis=(3, 4, 5)))]


def statistics(make):
    rows, columns = make.size(100, 500), make.size(100, 500)
    a, x, y = make.operand(rows, columns), make.operand(columns), make.operand(rows, 7)
    real = abs(a)
    results = [a @ x, a.T @ y, a.sum(axis=0), real.max(axis=1), (-real).max(), a * 2 + 1]
    results += [a.mean(axis=1), a.T @ a, (a * a).sum(), a @ make.operand(columns, 150)]
    results += [real.min(axis=0), a.T @ (a @ x), a[: rows // 2].sum(axis=0), a]
    return [results[at] for at in make.rng.permutation(len(results))[: make.size(2, 5)]]


def sum_of_products(make):
    rows, columns = make.size(50, 300), make.size(50, 300)
    total = 0
    for _ in range(make.size(2, 4)):
        depth = make.size(2, 400)
        product = make.operand(rows, depth) @ make.operand(depth, columns)
        total = make.pick(total + product, total - product, 3 * product - total)
    return [
        make.pick(total, total.T, (total * total).sum(axis=1), total @ make.operand(columns, 9))
    ]


def renamed(make):
    n = make.size(16, 24)
    a, b = make.operand(n, n, n), make.operand(n, n, n)

    def product():
        """One of a few products, under random letters and with its axes in any order."""
        i, j, k, m, s = make.rng.permutation(list("pqrst"))
        terms = [i + s + j, make.pick(s + k + m, s + k + m, k + s + m)]
        operands = [a, b]
        if make.pick(True, False):
            terms[0], operands[0] = terms[0][::-1], a.T
        step = make.pick(1, -1)
        kept = "".join(make.rng.permutation([i, j, k])) + m
        return make.einsum(f"{','.join(terms[::step])}->{kept}", *operands[::step])

    return make.pick([product() * product() - product()], [product().sum(axis=0), product()])


KINDS = [
    random_einsum_of_triangles,
    random_einsum_of_triangles,
    renamed,
    transform,
    coulomb_and_exchange,
    fitted,
    matrix_views,
    gram,
    with_transposes,
    pair_energy,
    triples,
    statistics,
    sum_of_products,
]


def job(seed):
    """The tensors of a job, and the arrays that they must come to."""
    kind = KINDS[seed % len(KINDS)]
    return kind(Maker(seed, lazy=True)), [np.asarray(x) for x in kind(Maker(seed, lazy=False))]


def assert_agree(found, expected, tolerance=1e-11):
    for result, reference in zip(found, expected, strict=True):
        scale = max(np.abs(reference).max(initial=0), 1)
        np.testing.assert_allclose(np.asarray(result), reference, rtol=0, atol=tolerance * scale)
