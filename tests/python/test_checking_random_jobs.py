"""Random jobs on files, large enough to keep their own types, meet their tolerance or warn."""

import warnings

import numpy as np
import pytest

import einstream as es

SIDE = 960

UNARY = [np.exp, np.tanh, np.sin, np.abs, np.negative, np.square, np.arctan, np.sign, np.expm1]
UNARY += [lambda x: np.sqrt(abs(x)), lambda x: np.log(abs(x)), lambda x: np.log1p(x * x)]
UNARY += [lambda x: 0.375 * x, lambda x: x / 3, lambda x: x + 1000, lambda x: 1 / x, lambda x: x**3]
UNARY += [lambda x: np.maximum(x, 0), lambda x: np.where(x > 0.25, x, 0), lambda x: x.T]
UNARY += [lambda x: x[::-1], lambda x: np.concatenate([x[100:], 2 * x[:100]])]
UNARY += [lambda x: np.cumsum(x, axis=1), lambda x: x - x.mean(axis=0), lambda x: x / x.std(axis=0)]
UNARY += [lambda x: x - x.max(axis=1, keepdims=True), lambda x: x / x.sum(axis=1, keepdims=True)]
BINARY = [np.add, np.subtract, np.multiply, np.divide, np.minimum, np.hypot, np.matmul]
BINARY += [lambda x, y: x @ y / 30, lambda x, y: x[:, :8] @ y[:8]]
ENDINGS = [lambda x: x, lambda x: x, np.sum, np.linalg.norm, lambda x: x.sum(axis=0)]
ENDINGS += [lambda x: x.max(axis=1), lambda x: x.var(axis=1), lambda x: x[5:700:3, 17:]]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def operand(rng, name):
    """Its values in f64, and the lazy array."""
    values = rng.standard_normal((SIDE, SIDE), dtype="f4")
    values = (values + pick(rng, [0, 0, 0, 4, 1e4])) * pick(rng, [1, 1, 1, 1, 30, 1e-20, 1e18])
    dtype = pick(rng, ["f4", "f4", "f4", "f4", "f8", "f2"])
    values = values.astype(dtype)
    if rng.random() < 0.15:
        values[: SIDE // 3] = 0
        es.open(values).compute(f"{name}.zarr", chunks=(160, 240), overwrite=True)
        return values.astype("f8"), es.asarray(f"{name}.zarr")
    np.save(f"{name}.npy", values)
    return values.astype("f8"), es.asarray(f"{name}.npy")


def random_job(rng):
    """Its exact value, as far as f64 gives that, and the lazy array."""
    pairs = [operand(rng, name) for name in "ab"]
    for _ in range(rng.integers(1, 5)):
        is_binary = rng.random() < 0.4
        function = pick(rng, BINARY if is_binary else UNARY)
        arguments = [pairs[-1], pick(rng, pairs)][: 1 + is_binary]
        pairs.append(tuple(function(*side) for side in zip(*arguments, strict=True)))
    return tuple(map(pick(rng, ENDINGS), pairs[-1]))


def norm(x):
    largest = np.max(abs(x))
    return largest * np.linalg.norm(np.ravel(x / largest)) if largest else 0.0


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_a_result_without_a_warning_meets_the_tolerance(first):
    passed_in_f32 = 0
    for seed in range(first, first + 30):
        rng = np.random.default_rng(seed)
        with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
            warnings.simplefilter("always")
            exact, lazy = random_job(rng)
            rtol = pick(rng, [1e-2, 1e-3, 1e-4, 1e-5, 2e-6])
            memory = pick(rng, ["1GiB", "40MiB", "12MiB"])
            plan = es.open(lazy).plan(rtol=rtol, memory=memory, threads=2)
            found = np.asarray(plan.run())
        if any(each.category is es.AccuracyWarning for each in caught):
            continue
        assert norm(found - exact) <= rtol * norm(exact), f"seed {seed}"
        passed_in_f32 += any(step["precision"] == "f32" for step in plan.report["steps"])
    assert passed_in_f32 >= 3
