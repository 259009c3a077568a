"""Gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einstream._einsum import einsum
from einstream._errors import RequestError
from einstream._job import Out
from einstream._sources import to_node
from einstream._tensor import Tensor


def vjp(
    *operands: Any,
    cotangent: Any,
    out: Sequence[Out] | None = None,
    lazy: bool = False,
    **keywords: Any,
) -> tuple[Any, ...]:
    """For each operand, the gradient of `(einsum(*operands) * cotangent).sum()`.

    Each is an einsum of its own, planned within the budget, and takes `einsum`'s keywords. `out`
    has an array, a location or `None` for each operand. With `lazy`, they are `Tensor`s, so that
    only those that are needed get computed. For complex numbers the other operands are conjugated,
    as in PyTorch.

    >>> es.vjp("i,i->", [1.0, 2.0], [3.0, 5.0], cotangent=2.0)
    (array([ 6., 10.]), array([2., 4.]))
    """
    product = einsum(*operands, lazy=True)._node
    is_number = type(cotangent) in (int, float, complex)
    weights = product.number(cotangent) if is_number else to_node(cotangent)
    gradients = [Tensor(node) for node in product.vjp(weights)]
    if lazy:
        if out is not None or keywords:
            raise RequestError("a lazy gradient computes nothing; give its options to compute()")
        return tuple(gradients)
    places = [None] * len(gradients) if out is None else out
    if not isinstance(places, (list, tuple)) or len(places) != len(gradients):
        raise RequestError(f"out must list a place for each of the {len(gradients)} operands")
    return tuple(own.compute(place, **keywords) for own, place in zip(gradients, places))
