"""The labels of einsum's interleaved form. The engine knows them as numbers."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Sequence
from typing import Any

from einstream import _native
from einstream._errors import KindError, RequestError


def numbered(all_labels: Sequence[Any]) -> tuple[list[_native.Term], list[Any]]:
    """Lists of labels as numbers, with None for an ellipsis; and the label that each number stands
    for, unless they stand for themselves."""
    try:
        terms = [[_plain(label) for label in labels] for labels in all_labels]
        names = list(dict.fromkeys(label for term in terms for label in term if label is not ...))
    except TypeError:
        raise KindError("each operand needs a list of labels that can be hashed") from None
    if all(type(name) is int and 0 <= name < 2**63 for name in names):
        return [[None if label is ... else label for label in term] for term in terms], []
    # An implicit output has its labels in their own order, if they have one.
    with contextlib.suppress(TypeError):
        names = sorted(names)
    numbers = {name: number for number, name in enumerate(names)}
    return [[numbers.get(label) for label in term] for term in terms], names


def _plain(label: Any) -> Any:
    """An integer of numpy's or PyTorch's as Python's, and any other label as it is."""
    if type(label) is not int and hasattr(label, "__index__"):
        return operator.index(label)
    return label


def check(
    expression: _native.Expression, shapes: Sequence[Sequence[int]], names: Sequence[Any]
) -> None:
    """Raises any error of a numbered expression, with the labels that the caller gave."""

    def spelled(quoted: re.Match[str]) -> str:
        return ", ".join(repr(names[int(number)]) for number in re.findall(r"\d+", quoted[0]))

    try:
        _native.bind(expression, shapes)
    except RequestError as error:
        raise RequestError(re.sub(r"'(\[\d+\]|\.\.\.)+'", spelled, str(error))) from None
