"""The cost of the order found for a tensor network, against the best of cotengra's searches.

einstream searches once. cotengra gets 10 seconds with each of three settings, and then twice more with the
one that did best. Both sides count 2 flops a multiply-add.
"""

import dataclasses
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import cotengra
import einstream as es
import numpy as np

from benchmarks import machine
from benchmarks.harness import SHARED_DATA, Settings, check_equal
from benchmarks.rows import Row, cost

SEARCH_SECONDS = 10.0
# No one is best for every network: many plain trials win on a lattice, and few refined ones on a circuit.
PEER_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"reconf_opts": None, "simulated_annealing_opts": None},
    "annealed": {"reconf_opts": {}, "simulated_annealing_opts": {}},
    "random-greedy, annealed": {
        "methods": ["random-greedy", "kahypar"],
        "reconf_opts": {},
        "simulated_annealing_opts": {},
    },
}
# Networks cheaper than this are contracted too, to compare their values.
CONTRACTED_FLOPS = 1e10


def run(settings: Settings) -> Iterator[Row]:
    folder = SHARED_DATA / "networks"
    if not folder.exists():
        print(f"skipped: {folder} is absent")
        return
    for path in sorted(folder.glob(settings.size("*.json", "rtree*.json"))):
        if settings.wants(path.stem):
            yield from _measure(settings, path)


def _search(settings: Settings, network: dict[str, Any], setting: str) -> Any:
    # With a pool of our own, no trial runs on into the next timing.
    with ProcessPoolExecutor(machine.threads()) as pool:
        optimizer = cotengra.HyperOptimizer(
            minimize="flops",
            max_time=settings.size(SEARCH_SECONDS, 0.2),
            max_repeats=10**9,  # The default would end the search before its time is up.
            optlib="cmaes",
            parallel=pool,
            **{"methods": ["greedy", "kahypar"], **PEER_SETTINGS[setting]},
        )
        return optimizer.search(network["inputs"], network["output"], network["sizes"])


def _measure(settings: Settings, path: Path) -> Iterator[Row]:
    network = json.loads(path.read_text(encoding="utf-8"))
    inputs, output, sizes = network["inputs"], network["output"], network["sizes"]
    shapes = [tuple(sizes[label] for label in term) for term in inputs]
    # Some of the files' labels, such as '÷', are not letters; all CJK ideographs are.
    letters = {ord(label): 0x4E00 + index for index, label in enumerate(sizes)}
    expr = (",".join(map("".join, inputs)) + "->" + "".join(output)).translate(letters)

    # Another budget makes another plan, from the order that the first left in the cache folder.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        times = [time.perf_counter()]
        for memory in (2**61, 2**62):
            plan = es.plan(expr, *(np.broadcast_to(0.0, shape) for shape in shapes), memory=memory)
            times.append(time.perf_counter())
    our_seconds, cached_seconds = np.diff(times).tolist()

    trees = {name: _search(settings, network, name) for name in PEER_SETTINGS}
    setting = min(trees, key=lambda name: trees[name].contraction_cost())
    repeats = [_search(settings, network, setting) for _ in range(2)]
    tree = min([trees[setting], *repeats], key=lambda tree: tree.contraction_cost())
    peer_flops = 2.0 * tree.contraction_cost()

    note = "planned only"
    if max(plan.flops, peer_flops) < CONTRACTED_FLOPS:
        # Positive, so that nothing cancels, and scaled so that the total stays near 1.
        rng = np.random.default_rng(0)
        operands = [rng.uniform(0, 2, shape) / math.sqrt(math.prod(shape)) for shape in shapes]
        ours, expected = es.einsum(expr, *operands), tree.contract(operands)
        check_equal(np.asarray(ours), np.asarray(expected), "cotengra")
        note = "values agree"

    target = 10.0 if peer_flops > 1e15 else 2.0
    flops = cost(f"{path.stem} flops", "cotengra", plan.flops, peer_flops, "flops", target)
    yield dataclasses.replace(flops, note=f"{setting}; {note}")
    yield cost(f"{path.stem} search", "the limit", our_seconds, SEARCH_SECONDS, "seconds", 1.0)
    if our_seconds > 1:
        yield cost(
            f"{path.stem} cached", "its search", cached_seconds, our_seconds, "seconds", 0.05
        )
