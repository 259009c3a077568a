"""One expression on many sets of operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from einstream import _native
from einstream._einsum import einsum
from einstream._errors import BudgetError, KindError, RequestError
from einstream._keywords import check_types


def einsum_many(
    expression: str,
    operands: Iterable[Sequence[Any]],
    *,
    memory: int | str | None = None,
    threads: int | None = None,
) -> list[Any]:
    """The einsum of each tuple in `operands`. Their shapes may differ.

    Small ones, as the blocks of a block-sparse tensor are, run side by side on the threads.
    `memory` covers all the results together.

    >>> blocks = [(np.ones((2, 3)), np.ones(3)), (np.ones((1, 5)), np.ones(5))]
    >>> es.einsum_many("ik,k->i", blocks)
    [array([3., 3.]), array([5.])]
    """
    check_types(memory=memory, threads=threads)
    if not isinstance(expression, str):
        raise KindError(f"the expression must be text, not {type(expression).__name__}")
    if threads is not None and threads < 0:
        raise RequestError("threads cannot be negative")
    items = [item if type(item) is tuple else _as_tuple(item) for item in operands]
    whole_budget = budget = _native.budget(None if memory is None else str(memory))
    results: list[Any] = _native.direct_many(expression, items, budget, threads)
    left = [place for place, result in enumerate(results) if result is None or not result.ndim]
    if left:
        budget -= sum(result.nbytes for result in results if result is not None)
    for place in left:
        if results[place] is not None:
            results[place] = results[place][()]
            continue
        if budget <= 0:
            raise BudgetError(f"the results before item {place} fill the budget; raise memory=")
        try:
            results[place] = einsum(expression, *items[place], memory=budget, threads=threads)
        except RequestError as error:
            raise RequestError(f"item {place}: {error}") from None
        except BudgetError as error:
            taken = f"{whole_budget - budget} bytes that other results take"
            raise BudgetError(f"item {place}, beside the {taken}: {error}") from None
        budget -= results[place].nbytes
    return results


def _as_tuple(item: Any) -> tuple[Any, ...]:
    if not isinstance(item, (list, tuple)):
        raise KindError(f"each item must be a tuple of operands, not {type(item).__name__}")
    return tuple(item)
