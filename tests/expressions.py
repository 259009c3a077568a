"""Expressions to try: those that other libraries got wrong, and random ones."""

import math

import numpy as np

MATRIX = np.array([[1.0, 2.0], [3.0, 4.0]])

# By name: the expression, its operands and the right result.
KNOWN_FAULTS = {
    "index summed within one operand": (
        "xpk,yk->yx",
        [np.ones((2, 3, 4)), np.ones((5, 4))],
        np.full((5, 2), 12.0),
    ),
    "length 1 broadcasts": (
        "ti,ti->t",
        [np.array([[1.0, 2], [3, 4], [5, 6]]), np.array([[10.0, 100]])],
        np.array([210.0, 430, 650]),
    ),
    "several diagonals and a sum": (
        "tiijj->ij",
        [np.arange(72.0).reshape(2, 2, 2, 3, 3)],
        np.array([[36.0, 44, 52], [90, 98, 106]]),
    ),
    "long sum of narrow floats": ("i,i->", [np.ones(4096, "f2")] * 2, np.array(4096, "f2")),
    "narrow fractions": ("i,i->", [np.array([1.5, 0.25], "f2")] * 2, np.array(2.3125, "f2")),
    "narrow integers": (
        "i,i->",
        [np.full(3, 60000, "u2"), np.ones(3, "u2")],
        np.array(180000, "i8"),
    ),
    "empty sum": ("ik,kj->ij", [np.ones((2, 0)), np.ones((0, 3))], np.zeros((2, 3))),
    "negative strides beside length 1": (
        "a,bca->bc",
        [np.array([2.0]), np.arange(6.0).reshape(3, 2, 1)[::-1, ::-1]],
        np.array([[10.0, 8], [6, 4], [2, 0]]),
    ),
}

# On both sides of the edges of vectors and micro-tiles.
EXTENTS = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 33, 47, 64, 65, 97, 129, 257, 385]
LEAST_ELEMENTS = 20_000
MOST_ELEMENTS = 300_000
MOST_POINTS = 30_000_000


def random_expression(rng):
    """An expression and its operands' shapes, of which one at least is worth tiling."""
    while True:
        labels = list("abcdeF"[: rng.integers(2, 7)])
        extents = {label: int(rng.choice(EXTENTS)) for label in labels}
        terms = [
            "".join(rng.choice(labels, min(rank, len(labels)), replace=rng.random() < 0.25))
            for rank in rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4], rng.choice([1, 2, 2, 2, 3, 3, 4]))
        ]
        used = sorted(set("".join(terms)))
        is_implicit = rng.random() < 0.15
        if is_implicit:
            output = "".join(label for label in used if "".join(terms).count(label) == 1)
        else:
            output = "".join(label for label in rng.permutation(used) if rng.random() < 0.55)
        shapes = []
        for term in terms:
            broadcast = {label for label in used if rng.random() < 0.07}
            shapes.append(tuple(1 if label in broadcast else extents[label] for label in term))
        batch = 3 if rng.random() < 0.15 else 1
        if batch > 1:
            terms[0], shapes[0], output = f"...{terms[0]}", (batch, *shapes[0]), f"{output}..."
        if (
            LEAST_ELEMENTS <= max(map(math.prod, shapes)) <= MOST_ELEMENTS
            and batch * math.prod(extents.get(label, 1) for label in output) <= MOST_ELEMENTS
            and batch * math.prod(extents[label] for label in used) <= MOST_POINTS
        ):
            return ",".join(terms) + ("" if is_implicit else f"->{output}"), shapes


def random_chunks(rng, shape, most=1000):
    """A chunk shape that cuts `shape` into no more than `most` chunks."""
    while True:
        chunks = tuple(math.ceil(extent ** rng.uniform(0, 1)) for extent in shape)
        if math.prod(-(-extent // chunk) for extent, chunk in zip(shape, chunks)) <= most:
            return chunks


def shapes_for(expr):
    """Shapes that suit `expr`: 2 to 4 along each index, and two axes under each ellipsis."""
    terms = expr.split("->")[0].replace(" ", "").replace("...", "01").split(",")
    # An output without an ellipsis allows no axes under one.
    if "->" in expr and "..." not in expr.split("->")[1]:
        terms = [term.replace("01", "") for term in terms]
    return [tuple(2 + ord(label) % 3 for label in term) for term in terms]
