"""Narrow types, reversed axes and short axes, each against the best way to write it in numpy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import einstream as es
import numpy as np

from benchmarks.harness import Array, Settings, check_equal, race, sample, timed
from benchmarks.inputs import random_array
from benchmarks.rows import Row, summary

Form = Callable[..., Any]
Shapes = tuple[tuple[int, ...], ...]

# Where both sides can do no better than the memory's bandwidth.
AT_BANDWIDTH = 0.95

MATRIX: Shapes = ((4096, 4096),)
MATRIX_AND_VECTOR: Shapes = ((4096, 4096), (4096,))
FACTORS: Shapes = ((1024, 1024), (1024, 1024))


@dataclass(frozen=True)
class Case:
    name: str
    dtype: str
    shapes: Shapes
    ours: Form
    # Each must give einstream's result: sums of f16 in f32, and of integers in int64.
    forms: Mapping[str, Form]
    target: float = 1.0


def _einsum(expr: str) -> Form:
    return partial(es.einsum, expr)


def _sums(dtype: str, wide: str) -> Iterator[Case]:
    for axis, expr in enumerate(["ij->j", "ij->i"]):
        forms = {
            "sum": partial(np.sum, axis=axis, dtype=wide),
            "einsum": partial(np.einsum, expr, dtype=wide),
        }
        yield Case(f"{dtype} sum over axis {axis}", dtype, MATRIX, _einsum(expr), forms)


def _products(dtype: str, through: str) -> Iterator[Case]:
    """numpy's own products of these types use no BLAS, so its best way is through floats."""
    forms = {f"matmul in {through}": lambda a, b: a.astype(through) @ b.astype(through)}
    yield Case(f"{dtype} matrix × vector", dtype, MATRIX_AND_VECTOR, es.matmul, forms)
    yield Case(f"{dtype} 1024³ product", dtype, FACTORS, es.matmul, forms)


def _reversed(name: str, index: tuple[slice, slice]) -> Iterator[Case]:
    def case(what: str, shapes: Shapes, ours: Form, **forms: Form) -> Case:
        def on_view(form: Form) -> Form:
            return lambda a, *others: form(a[index], *others)

        peers = {label: on_view(form) for label, form in forms.items()}
        return Case(
            f"{what}, {name} reversed", "float64", shapes, on_view(ours), peers, AT_BANDWIDTH
        )

    yield case("copy", MATRIX, partial(es.einsum, "ij->ij", order="C"), copy=np.ascontiguousarray)
    for axis, expr in enumerate(["ij->j", "ij->i"]):
        forms = {"sum": partial(np.sum, axis=axis), "einsum": partial(np.einsum, expr)}
        yield case(f"sum over axis {axis}", MATRIX, _einsum(expr), **forms)
    by_einsum = partial(np.einsum, "ij,j->i")
    yield case("matrix × vector", MATRIX_AND_VECTOR, es.matmul, matmul=np.matmul, einsum=by_einsum)
    yield case("1024³ product", FACTORS, es.matmul, matmul=np.matmul)


def _columns(count: int) -> Iterator[Case]:
    rows = 12_000_000 // count
    ones = np.ones(rows)
    tall: Shapes = ((rows, count),)
    forms: dict[str, Form] = {
        "sum": partial(np.sum, axis=0),
        "einsum": partial(np.einsum, "ij->j"),
        "ones @ a": lambda a: ones[: len(a)] @ a,
    }
    yield Case(f"sum down {count} columns", "float64", tall, _einsum("ij->j"), forms, AT_BANDWIDTH)
    forms = {"einsum": partial(np.einsum, "ij->i"), "a @ ones": lambda a: a @ ones[:count]}
    yield Case(
        f"sum across {count} columns", "float64", tall, _einsum("ij->i"), forms, AT_BANDWIDTH
    )
    forms = {"einsum": partial(np.einsum, "i,ij->j"), "matmul": np.matmul}
    weighted: Shapes = ((rows,), *tall)
    yield Case(
        f"weighted sum down {count} columns", "float64", weighted, es.matmul, forms, AT_BANDWIDTH
    )


def _cases() -> Iterator[Case]:
    yield from _sums("float16", "float32")
    yield Case("float16 a × a", "float16", MATRIX * 2, _einsum("ij,ij->ij"), {"a * b": np.multiply})
    yield from _products("float16", "float32")
    for dtype in ("int8", "int16", "int32"):
        yield from _sums(dtype, "int64")
    yield from _products("int8", "float32")
    yield from _products("int16", "float64")
    yield from _reversed("rows", np.s_[::-1, :])
    yield from _reversed("columns", np.s_[:, ::-1])
    for count in (2, 3, 6, 10):
        yield from _columns(count)


def _operand(settings: Settings, shape: tuple[int, ...], dtype: str, seed: int) -> Array:
    values = random_array(tuple(settings.size(n, min(n, 24)) for n in shape), seed)
    return (20 * values if dtype.startswith("int") else values).astype(dtype, copy=False)


def _measure(settings: Settings, case: Case) -> Row:
    operands = [_operand(settings, shape, case.dtype, at) for at, shape in enumerate(case.shapes)]
    ours = partial(case.ours, *operands)
    peers = {name: partial(form, *operands) for name, form in case.forms.items()}
    rtol = 1e-3 if case.dtype == "float16" else 1e-6
    for name, peer in peers.items():
        check_equal(sample(ours()).astype("f8"), sample(peer()).astype("f8"), name, rtol)
    sides = {name: timed(settings, peer) for name, peer in peers.items()}
    fresh_bytes = 8 * sum(operand.size for operand in operands)
    return race(settings, timed(settings, ours), sides, fresh_bytes).row(case.name, case.target)


def run(settings: Settings) -> Iterator[Row]:
    rows = []
    for case in _cases():
        if settings.wants(case.name):
            rows.append(_measure(settings, case))
            yield rows[-1]
    yield from summary(rows, "numpy's best form", 1.0)
