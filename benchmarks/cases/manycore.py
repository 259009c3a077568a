"""The jobs of `scaling`, and some of `tolerance`, on far more threads than this machine has cores.

The rows marked as predicted come from `benchmarks/replay.py`. The others are measured: with too
many threads, a job shows what its finer division costs.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import machine, replay
from benchmarks.cases import scaling, tolerance
from benchmarks.harness import Settings, check_equal, race, sample, timed
from benchmarks.rows import Row

# By cores: the bandwidth of such a server's memory, in bytes a second. These are three quarters of
# the peaks of 8 channels of DDR4-3200, and of 12 and 24 channels of DDR5-4800.
BANDWIDTHS = {16: 150e9, 64: 345e9, 128: 690e9}
TARGET_CORES = 64
EFFICIENCY_TARGETS = {scaling.PRODUCT: 0.8, scaling.BATCH: 0.8, scaling.NETWORK: 0.6}
# The other jobs are to run at this share of what the cores and the bandwidth allow.
LIMIT_TARGET = 0.8

SHORT_SECONDS = 10

CROWD, CROWD_TARGET = 32, 0.85

# These jobs with a tolerance still take over 10 ms on so many cores.
CHECKED_CORES = 16
CHECKED_JOBS = {
    "4096³ f32": (tolerance.product(4096, "float32"), 1e-5),
    "4096³ f64": (tolerance.product(4096), 1e-12),
    "f32 tanh of a 4096³ product": (tolerance.layer(np.tanh, "float32", 4096), 1e-4),
    "Gram matrix of an f32 file": tolerance.JOBS["Gram matrix of an f32 file"],
    "2J - K from a packed file": tolerance.JOBS["2J - K from a packed file"],
}


def run(settings: Settings) -> Iterator[Row]:
    for name, prepare in scaling.JOBS.items():
        crowded_name = f"{name}, {CROWD} threads"
        predicted = {cores: f"{name}, {cores} cores, predicted" for cores in BANDWIDTHS}
        if not any(map(settings.wants, [crowded_name, *predicted.values()])):
            continue
        job = prepare(settings)
        expected = sample(job(machine.threads()))
        if settings.wants(crowded_name):
            check_equal(sample(job(CROWD)), expected, "fewer threads")
            yield _crowded(settings, crowded_name, job)
        if wanted := {cores: row for cores, row in predicted.items() if settings.wants(row)}:
            alone = min(scaling.one_core_seconds(job) for _ in range(2))
            # One slow item spoils the replay of a short job, so that is recorded several times.
            recordings = settings.pairs if alone < SHORT_SECONDS else 1
            for cores, row_name in wanted.items():
                check_equal(sample(job(cores)), expected, "fewer threads")
                rows = [_predicted(row_name, name, job, cores, alone) for _ in range(recordings)]
                yield min(rows, key=lambda row: row.ours or math.inf)
    for label, (make, rtol) in CHECKED_JOBS.items():
        if settings.wants(name := f"{label}, rtol={rtol:g}, {CHECKED_CORES} cores, predicted"):
            yield _predicted_cost(settings, name, make(settings), rtol)


def _predicted_cost(settings: Settings, name: str, tensor: Any, rtol: float) -> Row:
    def seconds(rtol: float | None) -> float:
        log = replay.record(lambda: tensor.compute(threads=CHECKED_CORES, rtol=rtol))
        return replay.replay(log, CHECKED_CORES, BANDWIDTHS[CHECKED_CORES]).seconds

    # The first pair also fills the caches of plans and of memory.
    pairs = [(seconds(rtol), seconds(None)) for _ in range(settings.pairs + 1)]
    checked, plain = (min(side) for side in zip(*pairs, strict=True))
    return Row(
        name,
        "no rtol",
        ours=checked,
        peer=plain,
        ratio=checked / plain,
        target=tolerance.TARGET,
        is_cost=True,
    )


def _crowded(settings: Settings, name: str, job: scaling.Job) -> Row:
    threads = machine.threads()
    peers = {f"{threads} threads": timed(settings, lambda: job(threads))}
    return race(settings, timed(settings, lambda: job(CROWD)), peers, 0).row(name, CROWD_TARGET)


def _predicted(name: str, job_name: str, job: scaling.Job, cores: int, alone: float) -> Row:
    log = replay.record(lambda: job(cores))
    prediction = replay.replay(log, cores, BANDWIDTHS[cores])
    # A slow run on one thread must not flatter the prediction.
    alone = min(alone, prediction.work_seconds)
    span = replay.replay(log, 2**30, math.inf).seconds
    memory_seconds = prediction.bytes / BANDWIDTHS[cores]
    is_efficiency = job_name in EFFICIENCY_TARGETS
    bound = alone / cores if is_efficiency else max(alone / cores, memory_seconds)
    target = EFFICIENCY_TARGETS.get(job_name, LIMIT_TARGET)
    return Row(
        name,
        "one core's time over the cores" if bound == alone / cores else "the memory's bandwidth",
        ours=prediction.seconds,
        peer=bound,
        ratio=bound / prediction.seconds,
        target=target if cores == TARGET_CORES else None,
        note=(
            f"{alone / prediction.seconds:.1f} times one core; work "
            f"{prediction.work_seconds / alone:.2f} times its, span {span * 1e3:.1f} ms, "
            f"serial {prediction.serial_seconds * 1e3:.1f} ms, "
            f"{prediction.bytes / 1e9:.1f} GB at {BANDWIDTHS[cores] / 1e9:.0f} GB/s"
        ),
    )
