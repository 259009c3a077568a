"""Generated operands, in memory and in files."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.harness import Array, Settings

_SLAB_ROWS = 256


@functools.cache
def _noise() -> Array:
    # A prime length, so that no axis lines up with the repeats.
    return np.random.default_rng(0).standard_normal(1_000_003)


def random_array(shape: tuple[int, ...], seed: int, dtype: str = "float64") -> Array:
    """Repeats one block of noise, which is far quicker than drawing gigabytes of it."""
    array = np.empty(shape, dtype)
    values = array.reshape(-1).view(array.real.dtype)
    noise = np.roll(_noise(), 104_729 * seed)
    for start in range(0, values.size, noise.size):
        values[start : start + noise.size] = noise[: values.size - start]
    return array


def random_operands(expr: str, sizes: Mapping[str, int]) -> list[Array]:
    terms = expr.split("->")[0].split(",")
    return [
        random_array(tuple(sizes[label] for label in term), seed) for seed, term in enumerate(terms)
    ]


def footprint_bytes(expr: str, sizes: Mapping[str, int]) -> int:
    """Room for a copy of each f64 operand and two of the result, as numpy's einsum may take."""
    operands, result = expr.split("->")
    terms = [*operands.split(","), result, result]
    return 8 * sum(math.prod(sizes[label] for label in term) for term in terms)


def torus(side: int, bond: int) -> list[Any]:
    """A square lattice of random tensors, in the interleaved form."""
    rng, job = np.random.default_rng(0), list[Any]()
    for i, j in np.ndindex(side, side):
        edges = [(0, i, j), (0, (i + 1) % side, j), (1, i, j), (1, i, (j + 1) % side)]
        labels = [(kind * side + row) * side + column for kind, row, column in edges]
        job += [rng.uniform(0, 2, (bond,) * 4) / bond**2, labels]
    # One open index, so that the result has an axis to sample.
    return [*job, np.ones(2), [999], [999]]


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes the file unless it is there. An interrupted one is never taken for whole."""
    if not path.exists():
        partial = path.with_suffix(".partial")
        make(partial)
        os.sync()  # Or its write-back would slow the first timed runs.
        partial.rename(path)
    return path


def matrices(settings: Settings, n: int, gzip_chunks: tuple[int, int] | None = None) -> Path:
    """An HDF5 file with the n × n f64 matrices A and B, contiguous or compressed."""

    def make(path: Path) -> None:
        rng = np.random.default_rng(0)
        layout = {"chunks": gzip_chunks, "compression": "gzip", "compression_opts": 1}
        with h5py.File(path, "w") as file:
            for name in "AB":
                matrix = file.create_dataset(name, (n, n), "f8", **(layout if gzip_chunks else {}))
                for start in range(0, n, _SLAB_ROWS):
                    slab = rng.standard_normal((min(_SLAB_ROWS, n - start), n))
                    # Full mantissas would leave gzip nothing to do.
                    matrix[start : start + _SLAB_ROWS] = slab.astype("f2") if gzip_chunks else slab

    suffix = "-gzip-{}x{}".format(*gzip_chunks) if gzip_chunks else ""
    return cached(settings.data / f"matrices-{n}{suffix}.h5", make)


def sparse_matrices(settings: Settings, n: int, chunk: int, share: float) -> Path:
    """An HDF5 file with the n × n f64 matrices A and B, a random `share` of whose chunks exist."""

    def make(path: Path) -> None:
        rng, grid = np.random.default_rng(0), n // chunk
        with h5py.File(path, "w") as file:
            for name in "AB":
                matrix = file.create_dataset(name, (n, n), "f8", chunks=(chunk, chunk))
                for index in sorted(rng.choice(grid**2, round(share * grid**2), replace=False)):
                    box = tuple(slice(at * chunk, (at + 1) * chunk) for at in divmod(index, grid))
                    matrix[box] = rng.standard_normal((chunk, chunk))

    return cached(settings.data / f"sparse-{n}-{chunk}-{share}.h5", make)


def row_chunks(settings: Settings, n: int, rows: int) -> Path:
    """An HDF5 file with the n × n f64 matrix A, in chunks of `rows` whole rows."""

    def make(path: Path) -> None:
        with h5py.File(path, "w") as file:
            matrix = file.create_dataset("A", (n, n), "f8", chunks=(rows, n))
            for seed, start in enumerate(range(0, n, rows)):
                matrix[start : start + rows] = random_array((rows, n), seed)

    return cached(settings.data / f"rows-{n}-{rows}.h5", make)
