"""What a tolerance costs on jobs where it cannot gain much: the time with it over that without."""

import functools
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import einstream as es
import numpy as np

from benchmarks.harness import Settings, check_equal, race, sample, timed
from benchmarks.inputs import cached, random_array
from benchmarks.rows import Row

TARGET = 1.15
# Planning and starting a check take a millisecond or two, so a quicker job than this has no target.
LEAST_SECONDS = 0.01

# Makes the lazy tensor to compute.
Job = Callable[[Settings], Any]


def _factors(settings: Settings, n: int, dtype: str = "float64") -> list[Any]:
    side = settings.size(n, 128)
    return [es.open(random_array((side, side), seed, dtype)) for seed in range(2)]


def product(n: int, dtype: str = "float64") -> Job:
    return lambda settings: np.matmul(*_factors(settings, n, dtype))


def _heavy_tails(settings: Settings) -> Any:
    side = settings.size(2048, 128)
    a, b = np.random.default_rng(0).standard_cauchy((2, side, side))
    return es.open(a) @ es.open(b)


def _gram(settings: Settings) -> Any:
    x = es.open(random_array(settings.size((8192, 1024), (512, 64)), 0))
    return x.T @ x


def _matrix_vector(settings: Settings) -> Any:
    matrix = _factors(settings, 8192)[0]
    return matrix @ es.open(random_array(matrix.shape[1:], 2))


def _element_wise(n: int, dtype: str) -> Job:
    def job(settings: Settings) -> Any:
        a, b = _factors(settings, n, dtype)
        return a * b + a

    return job


def layer(function: Callable[[Any], Any], dtype: str, n: int = 2048) -> Job:
    """`function` of an n³ product whose elements are of size 1."""

    def job(settings: Settings) -> Any:
        side = settings.size(n, 128)
        x, weights = (random_array((side, side), seed, dtype) for seed in range(2))
        return es.open(function(es.asarray(x) @ (weights / side**0.5)))

    return job


def _softmax(x: Any) -> Any:
    exponentials = np.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def _shaped_product(left: tuple[int, ...], right: tuple[int, ...], dtype: str) -> Job:
    def job(settings: Settings) -> Any:
        shapes = [[settings.size(n, min(n, 64)) for n in shape] for shape in (left, right)]
        a, b = (random_array(tuple(shape), seed, dtype) for seed, shape in enumerate(shapes))
        return es.open(a) @ es.open(b)

    return job


def _distances(dtype: str, settings: Settings) -> Any:
    x = es.asarray(random_array(settings.size((20000, 256), (200, 64)), 0, dtype))
    centres = es.asarray(random_array(settings.size((1024, 256), (100, 64)), 1, dtype))
    squares = (x * x).sum(axis=1)[:, None] + (centres * centres).sum(axis=1) - 2 * (x @ centres.T)
    return es.open(np.sqrt(squares))


def _weighted_mean(x: Any) -> Any:
    """Of each row, as xarray writes it."""
    weights = np.linspace(0.1, 1, x.shape[1])
    total = (~np.isnan(x) * weights).sum(axis=1)
    return (np.where(np.isnan(x), 0, x) * weights).sum(axis=1) / np.where(total != 0, total, np.nan)


def _sum_of_picked_rows(x: Any) -> Any:
    return x[np.random.default_rng(0).permutation(len(x))[: len(x) // 2]].sum(axis=0)


def _of_file(function: Callable[[Any], Any], dtype: str) -> Job:
    return lambda settings: es.open(function(es.asarray(_file(settings, dtype))))


def _file(settings: Settings, dtype: str) -> Any:
    shape = settings.size((8192, 8192), (256, 256))

    def make(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, random_array(shape, 0, dtype))

    return es.open(cached(settings.data / f"noise-{shape[0]}-{dtype}.npy", make))


def _of_sea(function: Callable[[Any], Any]) -> Job:
    """`function` of a file of temperatures in f32, by day and place, with NaN on land."""

    def job(settings: Settings) -> Any:
        shape = settings.size((2048, 32768), (64, 1024))

        def make(path: Path) -> None:
            temperatures = 290 + random_array(shape, 0, "float32")
            temperatures[:, np.arange(shape[1]) % 360 < 100] = np.nan
            with path.open("wb") as file:
                np.save(file, temperatures)

        file = es.open(cached(settings.data / f"sea-{shape[0]}.npy", make))
        return es.open(function(es.asarray(file)))

    return job


def _gram_of_file(settings: Settings) -> Any:
    x = _file(settings, "float32").reshape(-1, settings.size(1024, 64))
    return x.T @ x


def _packed_fock_matrix(settings: Settings) -> Any:
    side = settings.size(114, 12)
    pairs = side * (side + 1) // 2

    def make(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, random_array((pairs * (pairs + 1) // 2,), 0))

    integrals = es.open(cached(settings.data / f"packed-{side}.npy", make), symmetry="s8")
    density = random_array((side, side), 1)
    coulomb = es.einsum("pqrs,rs->pq", integrals, density, lazy=True)
    return 2 * coulomb - es.einsum("pqrs,qr->ps", integrals, density, lazy=True)


JOBS: dict[str, tuple[Job, float]] = {
    "1024³ f32": (product(1024, "float32"), 1e-5),
    "2048³ f32": (product(2048, "float32"), 1e-5),
    "768³ f64": (product(768), 1e-12),
    "2048³ f64": (product(2048), 1e-12),
    "2048³ f64, heavy tails": (_heavy_tails, 2e-3),
    "Gram matrix": (_gram, 1e-5),
    "abs of an f64 product": (lambda settings: abs(product(2048)(settings)), 1e-5),
    "norm of an f64 product": (lambda settings: product(2048)(settings).norm(), 1e-5),
    "abs of an f32 product": (lambda settings: abs(product(2048, "float32")(settings)), 1e-3),
    "norm of an f32 product": (lambda settings: product(2048, "float32")(settings).norm(), 1e-3),
    "sum over an f64 file": (lambda settings: _file(settings, "float64").sum(axis=0), 1e-5),
    "sum over an f32 file": (lambda settings: _file(settings, "float32").sum(axis=0), 1e-5),
    "Gram matrix of an f32 file": (_gram_of_file, 1e-5),
    "2J - K from a packed file": (_packed_fock_matrix, 1e-8),
    "sum in memory": (lambda settings: _factors(settings, 8192)[0].sum(axis=0), 1e-5),
    "f32 sum in memory": (
        lambda settings: _factors(settings, 8192, "float32")[0].sum(axis=0),
        1e-5,
    ),
    "matrix × vector": (_matrix_vector, 1e-5),
    "a * b + a": (_element_wise(4096, "float64"), 1e-5),
    "f32 a * b + a": (_element_wise(6000, "float32"), 1e-4),
    "f64 exp of a product": (layer(np.exp, "float64"), 1e-9),
    "f32 exp of a product": (layer(np.exp, "float32"), 1e-3),
    "f32 exp of a product, too tight for f32": (layer(np.exp, "float32"), 1e-4),
    "f32 tanh of a product": (layer(np.tanh, "float32"), 1e-4),
    "f32 max of a product": (layer(lambda x: x.max(axis=1), "float32"), 1e-4),
    "f64 softmax of a product": (layer(_softmax, "float64"), 1e-9),
    "f32 softmax of a product": (layer(_softmax, "float32"), 1e-3),
    "f64 distances": (functools.partial(_distances, "float64"), 1e-9),
    "f32 distances": (functools.partial(_distances, "float32"), 1e-4),
    "f64 sum of exp over a file": (_of_file(lambda x: np.exp(x).sum(axis=0), "float64"), 1e-9),
    "f32 sum of exp over a file": (_of_file(lambda x: np.exp(x).sum(axis=0), "float32"), 1e-4),
    "f32 std over a file": (_of_file(lambda x: x.std(axis=0), "float32"), 1e-4),
    "f32 nanmean over a file": (_of_file(lambda x: np.nanmean(x, axis=0), "float32"), 1e-4),
    "f32 weighted mean over a file": (_of_file(_weighted_mean, "float32"), 1e-4),
    "f32 argmax over a file": (_of_file(lambda x: x.argmax(axis=1), "float32"), 1e-4),
    "f32 mean with NaN on land": (_of_sea(lambda x: np.nanmean(x, axis=0)), 1e-4),
    "f32 std with NaN on land": (_of_sea(lambda x: np.nanstd(x, axis=0)), 1e-4),
    "f32 anomalies with NaN on land": (_of_sea(lambda x: x - np.nanmean(x, axis=0)), 1e-4),
    "sum of picked rows of a file": (_of_file(_sum_of_picked_rows, "float64"), 1e-9),
    "f64 batch of 64³": (_shaped_product((4000, 64, 64), (4000, 64, 64), "float64"), 1e-9),
    "f32 batch of 64³": (_shaped_product((8000, 64, 64), (8000, 64, 64), "float32"), 1e-4),
    "f64 product with 32 columns": (_shaped_product((20000, 2048), (2048, 32), "float64"), 1e-9),
    "f32 product with 32 columns": (_shaped_product((40000, 2048), (2048, 32), "float32"), 1e-4),
    "f32 product with 128 columns": (_shaped_product((40000, 2048), (2048, 128), "float32"), 1e-4),
    "f32 product of depth 200,000": (
        _shaped_product((100, 200000), (200000, 100), "float32"),
        1e-4,
    ),
}


def run(settings: Settings) -> Iterator[Row]:
    for label, (job, rtol) in JOBS.items():
        if settings.wants(name := f"{label}, rtol={rtol:g}"):
            yield _measure(settings, name, job(settings), rtol)


def _measure(settings: Settings, name: str, tensor: Any, rtol: float) -> Row:
    def checked() -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*the result has a NaN", es.AccuracyWarning)
            return tensor.compute(rtol=rtol)

    result, expected = (sample(np.atleast_1d(call())) for call in (checked, tensor.compute))
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    is_number = ~np.isnan(expected)
    check_equal(result[is_number], expected[is_number], "no tolerance", max(3 * rtol, 1e-10))
    peers = {"no rtol": timed(settings, tensor.compute)}
    times = race(settings, timed(settings, checked), peers, 2 * result.nbytes)
    return times.cost_row(name, TARGET if statistics.median(times.peer) > LEAST_SECONDS else None)
