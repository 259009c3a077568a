"""The TCCG contractions (Springer and Bientinesi), against the better of numpy and TBLIS."""

import json
import math
import statistics
import time
from collections.abc import Iterator

import einstream as es
import numpy as np
import pytblis

from benchmarks.harness import SHARED_DATA, Array, Settings, race_calls
from benchmarks.inputs import footprint_bytes, random_operands
from benchmarks.rows import Row, quantity, summary


def run(settings: Settings) -> Iterator[Row]:
    path = SHARED_DATA / "tccg" / "tccg.json"
    if not path.exists():
        print(f"skipped: {path} is absent")
        return
    rows = []
    for case in json.loads(path.read_text()):
        if settings.wants(case["name"]):
            sizes = {label: settings.size(n, 3 + n % 5) for label, n in case["sizes"].items()}
            rows.append(_measure(settings, case["name"], case["expr"], sizes))
            yield rows[-1]
    yield from summary(rows, "the better of numpy and TBLIS", 1.5)


def _measure(settings: Settings, name: str, expr: str, sizes: dict[str, int]) -> Row:
    a, b = random_operands(expr, sizes)
    view_seconds = []

    def with_numpy() -> Array:
        start = time.perf_counter()
        view = np.einsum(expr, a, b, optimize=True)
        view_seconds.append(time.perf_counter() - start)
        return np.ascontiguousarray(view)

    def with_einstream() -> Array:
        result = np.asarray(es.einsum(expr, a, b, order="C"))
        if not result.flags.c_contiguous:
            raise AssertionError(f"our result of {expr} is not in C order")
        return result

    peers = {"numpy": with_numpy, "TBLIS": lambda: pytblis.einsum(expr, a, b, order="C")}
    race = race_calls(settings, with_einstream, peers, footprint_bytes(expr, sizes))
    rate = 2 * math.prod(sizes.values()) / statistics.median(race.ours) / 1e9
    view = quantity(statistics.median(view_seconds[1:]), "seconds")  # The first was the warm-up.
    return race.row(name, 0.9, note=f"numpy's view {view}; ours {rate:.0f} GFLOP/s")
