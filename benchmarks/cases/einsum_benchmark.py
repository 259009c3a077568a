"""Instances of the Einsum Benchmark, against opt_einsum on numpy and on PyTorch.

The peer is the fastest of both libraries on all the instance's paths, with its expression built
beforehand. einstream finds its own order, in a call that is not timed.
"""

import functools
import json
import math
import statistics
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import einstream as es
import numpy as np
import opt_einsum

from benchmarks.harness import SHARED_DATA, Array, Call, Settings, race_calls
from benchmarks.rows import Row


def run(settings: Settings) -> Iterator[Row]:
    folder = SHARED_DATA / "einsum-benchmark"
    if not folder.exists() or not find_spec("torch"):
        print(f"skipped: it needs PyTorch, and {folder}")
        return
    ratios = []
    for path in sorted(folder.glob(settings.size("*.json", "*chain*.json"))):
        if settings.wants(path.stem):
            row, *others = _measure(settings, json.loads(path.read_text(encoding="utf-8")))
            ratios.append(row.ratio or math.nan)
            yield from (row, *others)
    if len(ratios) > 1:
        yield Row("geometric mean", "the best", ratio=statistics.geometric_mean(ratios), target=2)


def operands_of(instance: dict[str, Any]) -> list[Array]:
    """Positive, so that nothing cancels, and scaled so that the result's elements stay near 1."""
    rng = np.random.default_rng(0)
    inputs, output = instance["expression"].split("->")
    terms = inputs.split(",")
    operands = []
    for term, shape in zip(terms, instance["shapes"], strict=True):
        summed = [(label, n) for label, n in zip(term, shape) if label not in output]
        scale = math.prod(n ** (1 / inputs.count(label)) for label, n in summed)
        operands.append((rng.uniform(0.5, 1.5, shape) / scale).astype(instance["dtype"]))
    return operands


def _measure(settings: Settings, instance: dict[str, Any]) -> Iterator[Row]:
    import torch

    expression, operands = instance["expression"], operands_of(instance)
    tensors = [torch.from_numpy(operand) for operand in operands]
    peers: dict[str, Call] = {}
    given: dict[str, Call] = {}
    for name, entry in instance["paths"].items():
        path = [tuple(step) for step in entry["path"]]
        built = opt_einsum.contract_expression(expression, *instance["shapes"], optimize=path)
        peers[f"numpy, {name}"] = functools.partial(built, *operands)
        peers[f"PyTorch, {name}"] = functools.partial(built, *tensors, backend="torch")
        given[name] = functools.partial(es.einsum, expression, *operands, optimize=path)
    ours = functools.partial(es.einsum, expression, *operands)
    yield race_calls(settings, ours, peers, 0).row(instance["name"], 1)
    yield race_calls(settings, ours, given, 0).cost_row("  our order over a given one", 1.15)
