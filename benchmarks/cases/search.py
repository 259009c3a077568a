"""Nearest neighbours, a step of k-means and a Gram matrix of genotypes, beside numpy in blocks."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import einstream as es
import numpy as np

from benchmarks.harness import MIB, Array, Settings, check_equal, race, race_calls, timed
from benchmarks.inputs import cached
from benchmarks.rows import Row

OPTIONS: dict[str, Any] = {"memory": 128 * MIB, "scratch": False}
WIDTH = 384
QUERIES = 256
TOP = 10
# The peer's blocks, in rows or columns. The fastest counts.
BLOCKS = (4096, 32768)


def _vectors(settings: Settings, dtype: str) -> Path:
    count = settings.size(1_000_000, 5000)

    def make(path: Path) -> None:
        rng = np.random.default_rng(0)
        array = np.lib.format.open_memmap(path, "w+", dtype, (count, WIDTH))
        for start in range(0, count, 5000):
            values = rng.standard_normal((5000, WIDTH), np.float32)
            array[start : start + 5000] = np.rint(values * 20) if dtype == "int8" else values

    return cached(settings.data / f"vectors-{count}-{dtype}.npy", make)


def _genotypes(settings: Settings) -> Path:
    people, variants = settings.size((2000, 150_000), (100, 3000))

    def make(path: Path) -> None:
        rng = np.random.default_rng(0)
        frequencies = rng.uniform(0.1, 0.5, variants)
        array = np.lib.format.open_memmap(path, "w+", np.int8, (people, variants))
        for row in array:
            row[:] = (rng.random((2, variants)) < frequencies).sum(0)

    return cached(settings.data / f"genotypes-{people}.npy", make)


def _top_in_blocks(path: Path, queries: Array, block: int) -> Array:
    vectors = np.load(path, mmap_mode="r")
    candidates, indices = [], []
    for start in range(0, len(vectors), block):
        scores = queries @ vectors[start : start + block].T
        best = np.argpartition(scores, -TOP, axis=1)[:, -TOP:]
        candidates.append(np.take_along_axis(scores, best, 1))
        indices.append(best + start)
    order = np.argsort(-np.hstack(candidates), axis=1)[:, :TOP]
    np.take_along_axis(np.hstack(indices), order, 1)
    return np.take_along_axis(np.hstack(candidates), order, 1)


def _top(path: Path, queries: Array) -> Any:
    return es.compute(*(queries @ es.asarray(path).T).topk(TOP), **OPTIONS)[0]


def _kmeans_in_blocks(path: Path, centres: Array, sorts: bool, block: int) -> Array:
    """The sums are of runs after sorting, or a product with a matrix of members."""
    vectors = np.load(path, mmap_mode="r")
    sums, counts = np.zeros_like(centres), np.zeros(len(centres), np.float32)
    halves = (centres * centres).sum(1) / 2
    for start in range(0, len(vectors), block):
        part = vectors[start : start + block]
        scores = part @ centres.T
        scores -= halves
        labels = scores.argmax(1)
        sizes = np.bincount(labels, minlength=len(centres))
        counts += sizes
        if sorts:
            starts = (np.cumsum(sizes) - sizes)[sizes > 0]
            sums[sizes > 0] += np.add.reduceat(part[labels.argsort()], starts)
        else:
            members = np.zeros_like(scores)
            members[np.arange(len(part)), labels] = 1
            sums += members.T @ part
    return sums / counts[:, None]


def _kmeans(path: Path, centres: Array) -> Any:
    x = es.asarray(path)
    labels = (x @ centres.T - (centres * centres).sum(1) / 2).argmax(1)
    members = (labels[:, None] == np.arange(len(centres))).astype(np.float32)
    return ((members.T @ x) / members.sum(0)[:, None]).compute(**OPTIONS)


def _gram_in_blocks(path: Path, block: int) -> Array:
    genotypes = np.load(path, mmap_mode="r")
    gram = np.zeros((len(genotypes),) * 2, np.float32)
    for start in range(0, genotypes.shape[1], block):
        part = genotypes[:, start : start + block].astype(np.float32)
        part -= part.mean(0)
        part /= np.sqrt(np.einsum("ij,ij->j", part, part) / len(part))
        gram += part @ part.T
    return gram


def _gram(path: Path) -> Any:
    g = es.asarray(path, np.float32)
    z = (g - g.mean(0)) / g.std(0)
    return (z @ z.T).compute(**OPTIONS)


def run(settings: Settings) -> Iterator[Row]:
    queries = np.random.default_rng(1).standard_normal((QUERIES, WIDTH), np.float32)

    def in_blocks(function: Any, *arguments: Any) -> dict[str, Any]:
        return {f"numpy in blocks of {n}": lambda n=n: function(*arguments, n) for n in BLOCKS}

    if settings.wants(name := "top 10 of 256 queries"):
        path = _vectors(settings, "float32")
        peers = in_blocks(_top_in_blocks, path, queries)
        yield race_calls(settings, lambda: _top(path, queries), peers, 0).row(name, 1.5)

    if settings.wants(name := "k-means step"):
        path = _vectors(settings, "float32")
        centres = queries
        peers = in_blocks(_kmeans_in_blocks, path, centres, False)
        peers["numpy, sorting"] = lambda: _kmeans_in_blocks(path, centres, True, BLOCKS[0])
        times = race(
            settings,
            timed(settings, lambda: _kmeans(path, centres)),
            {key: timed(settings, peer) for key, peer in peers.items()},
            0,
        )
        # A vector that is as near to two centres as rounding can tell may go to either.
        expected = _kmeans_in_blocks(path, centres, False, BLOCKS[0])
        check_equal(_kmeans(path, centres), expected, "numpy", rtol=1e-2)
        yield times.row(name, 1.3)

    for narrow, wide in (("float16", "float32"), ("int8", "float16")):
        if settings.wants(name := f"one query, {narrow}"):
            sides = [
                timed(settings, functools.partial(_top, _vectors(settings, dtype), queries[0]))
                for dtype in (narrow, wide)
            ]
            yield race(settings, sides[0], {f"the same in {wide}": sides[1]}, 0).row(name, 1.0)

    if settings.wants(name := "Gram matrix of genotypes"):
        path = _genotypes(settings)
        peers = in_blocks(_gram_in_blocks, path)
        yield race_calls(settings, lambda: _gram(path), peers, 0).row(name, 1.3)
