"""Products on the `cuda` plugin, against PyTorch on the same GPU and against the processor.

Operands and results are in the host's memory on every side, so the copies are part of the time.
"""

import importlib.util
from collections.abc import Iterator

import einstream as es
import numpy as np

from benchmarks.harness import Array, Settings, race_calls
from benchmarks.inputs import random_array
from benchmarks.rows import Row

DTYPES = {"f32": "float32", "f64": "float64", "complex128": "complex128"}


def run(settings: Settings) -> Iterator[Row]:
    if "cuda" not in es.backends() or not importlib.util.find_spec("torch"):
        print("skipped: this needs the cuda plugin, a GPU and PyTorch; see scripts/check-gpu")
        return
    for n in settings.size([4096, 8192], [256]):
        for label, dtype in DTYPES.items():
            if settings.wants(name := f"{n}³ {label}"):
                yield from _rows(settings, name, n, dtype)


def _rows(settings: Settings, name: str, n: int, dtype: str) -> Iterator[Row]:
    import torch

    a, b = (random_array((n, n), seed, dtype) for seed in range(2))
    processor = es.backends()[0]

    def with_torch() -> Array:
        return np.asarray((torch.from_numpy(a).cuda() @ torch.from_numpy(b).cuda()).cpu())

    peers = {"PyTorch": with_torch, processor: lambda: es.matmul(a, b, backend=processor)}
    for peer_name, peer in peers.items():
        race = race_calls(
            settings, lambda: es.matmul(a, b, backend="cuda"), {peer_name: peer}, a.nbytes
        )
        gflop = (8 if dtype.startswith("complex") else 2) * n**3 / 1e9
        yield race.row(name, None, note=f"ours {gflop / min(race.ours):.0f} GFLOP/s")
