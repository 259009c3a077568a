"""Contractions that are no big product, each against the best way to write it in numpy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import einstream as es
import numpy as np

from benchmarks.harness import Array, Settings, race_calls
from benchmarks.inputs import footprint_bytes, random_operands
from benchmarks.rows import Row, summary

Form = Callable[..., Array]

# Where both sides can do no better than the memory's bandwidth.
AT_BANDWIDTH = 0.95


@dataclass(frozen=True)
class Shape:
    name: str
    expr: str
    sizes: Mapping[str, int]
    # The ways to write it beside numpy.einsum, which is always tried.
    forms: Mapping[str, Form] = field(default_factory=dict)
    target: float = 1.0
    # "C" where a view would do no work; otherwise each side picks its result's layout.
    order: Literal["C", "K"] = "K"
    # One array stands for both operands.
    is_gram: bool = False


def _batched(batch: int, n: int) -> Shape:
    sizes = {"b": batch, "i": n, "j": n, "k": n}
    return Shape(f"{batch} products of {n}³", "bik,bkj->bij", sizes, {"matmul": np.matmul})


def _sum(name: str, expr: str, sizes: Mapping[str, int], forms: Mapping[str, Form]) -> Shape:
    labels, kept = expr.split("->")
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return Shape(name, expr, sizes, {"sum": partial(np.sum, axis=axes), **forms}, AT_BANDWIDTH)


def _permutation(expr: str, n: int) -> Shape:
    sizes = dict.fromkeys(expr.split("->")[0], n)
    return Shape(f"permutation {expr} of {n}^{len(sizes)}", expr, sizes, order="C")


def _mttkrp_by_khatri_rao(x: Array, b: Array, c: Array) -> Array:
    product: Array = x.reshape(len(x), -1) @ (b[:, None] * c).reshape(-1, c.shape[1])
    return product


def _mttkrp_by_matmul(x: Array, b: Array, c: Array) -> Array:
    partial_sums = (x.reshape(-1, len(c)) @ c).reshape(len(x), *b.shape)
    product: Array = np.einsum("ijr,jr->ir", partial_sums, b)
    return product


_MATRIX = {"i": 8192, "j": 8192}

SHAPES = [
    _batched(1_000_000, 4),
    _batched(200_000, 8),
    _batched(10_000, 32),
    Shape(
        "attention scores",
        "bhqd,bhkd->bhqk",
        {"b": 8, "h": 12, "q": 512, "k": 512, "d": 64},
        {"matmul": lambda q, k: q @ k.mT},
    ),
    Shape("matrix × vector", "ij,j->i", _MATRIX, {"matmul": np.matmul}, AT_BANDWIDTH),
    Shape("vector × matrix", "i,ij->j", _MATRIX, {"matmul": np.matmul}, AT_BANDWIDTH),
    Shape(
        "tall Gram matrix",
        "ki,kj->ij",
        {"k": 500_000, "i": 128, "j": 128},
        {"matmul (syrk)": lambda a, b: a.T @ b},
        is_gram=True,
    ),
    Shape(
        "MTTKRP",
        "ijk,jr,kr->ir",
        {"i": 400, "j": 400, "k": 400, "r": 32},
        {"Khatri-Rao + matmul": _mttkrp_by_khatri_rao, "matmul + einsum": _mttkrp_by_matmul},
    ),
    Shape(
        "bilinear form bi,ij,bj->b",
        "bi,ij,bj->b",
        {"b": 200_000, "i": 128, "j": 128},
        {
            "matmul + vecdot": lambda x, a, y: np.vecdot(x @ a, y),
            "matmul + einsum": lambda x, a, y: np.einsum("bj,bj->b", x @ a, y),
        },
    ),
    Shape(
        "outer product",
        "i,j->ij",
        {"i": 6000, "j": 6000},
        {"outer": np.outer, "dot": lambda x, y: np.dot(x[:, None], y[None])},
        AT_BANDWIDTH,
    ),
    _sum("sum over axis 0", "ij->j", _MATRIX, {"ones @ a": lambda a: np.ones(len(a)) @ a}),
    _sum("sum over axis 1", "ij->i", _MATRIX, {"a @ ones": lambda a: a @ np.ones(a.shape[1])}),
    _sum(
        "sum over the middle axis",
        "ijk->ik",
        dict.fromkeys("ijk", 400),
        {"ones @ a": lambda a: np.ones(a.shape[1]) @ a},
    ),
    _sum("sum of all", "ij->", _MATRIX, {"ones @ a": lambda a: (np.ones(len(a)) @ a).sum()}),
    _permutation("ij->ji", 6000),
    _permutation("ijkl->lkji", 76),
    _permutation("ijkl->kilj", 76),
]


def run(settings: Settings) -> Iterator[Row]:
    rows = []
    for shape in SHAPES:
        if settings.wants(shape.name):
            rows.append(_measure(settings, shape))
            yield rows[-1]
    yield from summary(rows, "numpy's best form", 1.5)


def _measure(settings: Settings, shape: Shape) -> Row:
    sizes = {label: settings.size(n, min(n, 12)) for label, n in shape.sizes.items()}
    operands = random_operands(shape.expr, sizes)
    if shape.is_gram:
        operands[1] = operands[0]

    forms = dict(shape.forms)
    forms["einsum(optimize)"] = partial(np.einsum, shape.expr, optimize=True)
    # Unoptimised, einsum is one naive loop nest: a contender only where there is little to do.
    if np.prod(list(sizes.values()), dtype=float) < 5e8:
        forms["einsum"] = partial(np.einsum, shape.expr)

    def laid_out(form: Form) -> Array:
        return np.asarray(form(*operands), order=shape.order)

    suffix = " + ascontiguousarray" if shape.order == "C" else ""
    race = race_calls(
        settings,
        partial(laid_out, partial(es.einsum, shape.expr, order=shape.order)),
        {name + suffix: partial(laid_out, form) for name, form in forms.items()},
        footprint_bytes(shape.expr, sizes),
    )
    return race.row(shape.name, shape.target)
