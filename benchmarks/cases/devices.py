"""The processor and a throttled mock device together, against each alone.

The mock computes on the second core, so the built-in back end gets one thread.
"""

import os
import statistics
import tempfile
from collections.abc import Iterator
from unittest import mock

import einstream as es
import numpy as np

from benchmarks.harness import Call, Settings, race_calls, timed
from benchmarks.rows import Row
from tests import plugins


def run(settings: Settings) -> Iterator[Row]:
    n = settings.size(1536, 256)
    a, b = np.random.default_rng(0).standard_normal((2, n, n))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=folder),
    ):
        plugins.build(folder, "card", RATE=4e9, DTYPES="ES_F64")
        plugins.build(folder, "snail", RATE=1e8, DTYPES="ES_F64")

        def on(names: str) -> Call:
            return lambda: es.matmul(a, b, backend=names, threads=1)

        with es.config(plugins=folder):
            for cpu in ["scalar", es.backends()[0]]:
                if settings.wants(name := f"{cpu} with a device of 4 GFLOP/s"):
                    on(f"{cpu},card")()
                    sides = [timed(settings, on(own)) for own in [f"{cpu},card", cpu, "card"]]
                    rounds = [[side() for side in sides] for _ in range(settings.pairs)]
                    ratios = [1 / both / (1 / one + 1 / other) for both, one, other in rounds]
                    both, alone, _ = map(statistics.median, zip(*rounds))
                    yield Row(
                        name,
                        "their summed rates",
                        ours=both,
                        ratio=statistics.median(ratios),
                        spread=(min(ratios), max(ratios)),
                        target=0.85,
                        note=f"{alone / both:.2f} times the processor alone",
                    )
            if settings.wants(name := f"{cpu} with a device of 0.1 GFLOP/s"):
                result = race_calls(settings, on(f"{cpu},snail"), {cpu: on(cpu)}, a.nbytes)
                yield result.row(name, 0.95)
