"""`optimize=`: contraction orders that are given, or that another library finds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from einstream import _native
from einstream._errors import KindError, warn_of_detour

Path = Sequence[Sequence[int]]

# The searches of numpy, opt_einsum and cotengra. The planner's own stands in for each.
_SEARCHES = re.compile(
    r"auto(-hq)?|greedy|eager|opportunistic|optimal(-outer)?|dp|dynamic-programming|random"
    r"|branch-(all|1|2)|random-greedy(-128)?|hyper(-\w+)?|edgesort"
)

# Unicode has a character at every number from here on.
_FIRST_LETTER = 0x10000


def numbered(
    expression: _native.Expression, shapes: Sequence[Sequence[int]]
) -> tuple[list[str], str, dict[str, int]]:
    """The letters of each operand and of the result, with no ellipsis, and the extent of each."""
    terms, extents = _native.bind(expression, shapes)
    letters = [chr(_FIRST_LETTER + index) for index in range(len(extents))]
    *inputs, output = ("".join(letters[index] for index in term) for term in terms)
    return inputs, output, dict(zip(letters, extents))


def _is_step(step: Any) -> bool:
    is_list = isinstance(step, (list, tuple))
    return is_list and all(hasattr(place, "__index__") and place >= 0 for place in step)


def given_path(optimize: Any) -> Path | None:
    """The path that `optimize` is or holds. None if it names a search, or is one."""
    if isinstance(optimize, type):
        raise KindError(f"optimize is a class; make an optimiser of it: {optimize.__name__}()")
    if hasattr(optimize, "get_path"):
        optimize = list(optimize.get_path())
    if optimize is None or isinstance(optimize, (bool, str)) or callable(optimize):
        return None
    if not isinstance(optimize, (list, tuple)):
        raise KindError(
            f"optimize must be a bool, a name, a path or an optimiser, not {optimize!r}"
        )
    steps = list(optimize)
    if steps[:1] == ["einsum_path"]:
        del steps[0]
    elif steps and isinstance(steps[0], str):
        return None
    if not all(map(_is_step, steps)):
        raise KindError(f"each step of a path lists positions of operands, unlike {optimize!r}")
    return steps


def path_for(
    optimize: Any, expression: _native.Expression, shapes: Sequence[Sequence[int]]
) -> Path | None:
    """The path that `optimize` gives this einsum, or None to leave it to the planner."""
    path = given_path(optimize)
    if path is None and callable(optimize) and len(shapes) > 2:
        inputs, output, extents = numbered(expression, shapes)
        return given_path(list(optimize([tuple(term) for term in inputs], tuple(output), extents)))
    # numpy takes a name with a limit on memory too.
    name = optimize[0] if path is None and isinstance(optimize, (list, tuple)) else optimize
    if isinstance(name, str) and not _SEARCHES.fullmatch(name):
        warn_of_detour(f"optimize={name!r} names no search; einstream's own is used")
    return path
