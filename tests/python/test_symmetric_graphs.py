"""Seeded jobs with symmetry and several results, at tiny budgets, against numpy."""

import os
import re
import warnings

import numpy as np
import pytest

import einstream as es
from symmetric_jobs import KINDS, assert_agree, job

FIRST_SEED = int(os.environ.get("FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SEEDS", 12 * len(KINDS))))
MIB = 2**20


class Stop(Exception):
    pass


def within(memory, compute):
    """Calls `compute` with `memory`, or else with the budget that the refusals name.

    Several results may be several jobs, each of which may ask for more.
    """
    for _ in range(3):
        try:
            return compute(memory)
        except MemoryError as error:
            memory = re.search(r'needs memory="(\w+)"', str(error))[1]
    return compute(memory)


def places(rng, expected, formats=("npy", "npy", "h5", "zarr")):
    return [f"out{at}.{rng.choice(formats)}" for at in range(len(expected))]


@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_numpy(seed):
    tensors, expected = job(seed)
    rng = np.random.default_rng(seed)
    out = [place if rng.random() < 0.5 else None for place in places(rng, expected)]
    held = sum(array.nbytes for array, place in zip(expected, out) if place is None)
    options = {"out": out, "threads": int(rng.choice([1, 2, 2, 8])), "overwrite": True}
    if rng.random() < 0.3:
        options["scratch"] = False
    for room in (rng.uniform(0.7, 1.6), rng.uniform(2, 6), 500):
        memory = held + int(room * MIB)
        found = within(memory, lambda memory: es.compute(*tensors, memory=memory, **options))
        assert_agree(found, expected)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_resumed(seed):
    tensors, expected = job(seed)
    rng = np.random.default_rng(seed)
    largest = np.argmax([array.size for array in expected])
    out = [f"out{at}.npy" if at == largest else None for at in range(len(expected))]
    held = sum(array.nbytes for array, place in zip(expected, out) if place is None)
    options = {"out": out, "threads": int(rng.choice([2, 8])), "resume": True}

    def stop(share):
        if 0 < share < 1:
            raise Stop

    def compute(memory):
        try:
            es.compute(*tensors, memory=memory, progress=stop, **options)
        except Stop:
            pass
        return es.compute(*tensors, memory=memory, **options)

    assert_agree(within(held + MIB, compute), expected)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_sharded(seed):
    tensors, expected = job(seed)
    out = places(np.random.default_rng(seed), expected, ("zarr", "h5"))
    for index in (2, 0, 1):
        found = within(
            3 * MIB,
            lambda memory, index=index: es.compute(
                *tensors, out=out, shard=(index, 3), memory=memory
            ),
        )
    assert_agree(found, expected)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_under_a_tolerance(seed):
    tensors, expected = job(seed)
    out = places(np.random.default_rng(seed), expected)
    with warnings.catch_warnings():
        # Some results cancel to zero.
        warnings.simplefilter("ignore", es.AccuracyWarning)
        found = within(
            4 * MIB,
            lambda memory: es.compute(*tensors, out=out, rtol=1e-5, memory=memory, overwrite=True),
        )
    for result, reference in zip(found, expected):
        error = np.linalg.norm(np.asarray(result) - reference)
        assert error <= 1e-5 * np.linalg.norm(reference) + 1e-9
