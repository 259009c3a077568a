"""One job in shards, as a batch system runs them."""

import json
import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from command import TIMEOUT_SECONDS
from references import assert_close, folder_contents, sample

PRODUCT = ["ik,kj->ij", "a.npy", "b.npy"]


def operands(rng, rows=130, depth=90, columns=110, dtype="f8"):
    a, b = sample(rng, (rows, depth), dtype), sample(rng, (depth, columns), dtype)
    np.save("a.npy", a)
    np.save("b.npy", b)
    return a.astype(np.result_type(a, "i8")) @ b


def stored(cli, location):
    cli.run("convert", location, "copy.npy", "--overwrite")
    return np.load("copy.npy")


def in_turn(cli, count, *job):
    return [cli.report(*job, "--shard", f"{index}/{count}") for index in reversed(range(count))]


@pytest.mark.parametrize("count", [1, 3, 8, 40])
@pytest.mark.parametrize("output", ["c.zarr", "c.zarr:/g/c", "c.h5:/c"])
def test_blocks(cli, rng, count, output):
    exact = operands(rng)
    job = [*PRODUCT, "-o", output, "--chunks", "32,25", "--compress", "--alpha", 2]
    reports = in_turn(cli, count, *job)
    assert [own["missing_shards"] for own in reports] == [[*range(n)] for n in range(count)][::-1]
    assert reports[-1]["flops"] >= 2 * 130 * 90 * 110
    assert_close(stored(cli, output), 2 * exact)
    assert not [name for name in os.listdir() if name.startswith(".")]
    if output == "c.zarr":
        assert_close(zarr.open_array(output)[:], 2 * exact)


@pytest.mark.parametrize("dtype", ["f8", "f2", "c8", "i1"])
def test_slices_of_a_sum(cli, rng, dtype):
    exact = operands(rng, 6, 20_000, 5, dtype)
    reports = in_turn(cli, 4, *PRODUCT, "-o", "c.zarr")
    assert all(own["bytes_read"] < 0.3 * reports[-1]["bytes_read"] for own in reports[:-1])
    assert_close(stored(cli, "c.zarr"), exact, {"f2": 1e-3, "c8": 1e-5}.get(dtype, 1e-12))


@pytest.mark.parametrize("shape", [(130, 90, 110), (6, 20_000, 5)], ids=["blocks", "sums"])
def test_running_a_shard_again_is_harmless(cli, rng, shape):
    exact = operands(rng, *shape)
    cli.einsum(*PRODUCT, "-o", "c.zarr", "--chunks", "32,32")
    job = ["einsum", *PRODUCT, "-o", "c.zarr", "--beta", 0.5, "--shard"]
    for index in [2, 0, 0]:
        cli.run(*job, f"{index}/4")
        assert_close(stored(cli, "c.zarr"), exact)
    assert "of 4 shards, these are missing: 1,3" in cli.run("info", "c.zarr")
    runs = [subprocess.Popen(cli.line(*job, f"{index}/4")) for index in [1, 3, 1, 3, 0]]
    assert [run.wait(TIMEOUT_SECONDS) for run in runs] == [0] * 5
    assert_close(stored(cli, "c.zarr"), 1.5 * exact)
    before = folder_contents(".")
    cli.run(*job, "1/4")
    assert folder_contents(".") == before


def test_nothing_shows_until_the_last_shard_ends(cli, rng):
    exact = operands(rng)
    job = [*PRODUCT, "-o", "c.zarr:/c", "--chunks", "32,32"]
    cli.einsum(*job, "--shard", "0/3", "--threads", 1, "--backend", "scalar", "--memory", "1MiB")
    cli.einsum(*job, "--shard", "2/3")
    assert not Path("c.zarr").exists()
    found = json.loads(cli.run("info", "c.zarr", "--json"))
    assert found["unfinished"] == [{"shards": 3, "missing_shards": [1]}]
    cli.einsum(*job, "--shard", "1/3")
    cli.einsum(*job, "--shard", "1/3")
    assert_close(stored(cli, "c.zarr:/c"), exact)
    assert "--overwrite" in cli.refusal("einsum", *job, "--alpha", 2, "--shard", "1/3")


def test_shards_of_older_inputs_do_not_count(cli, rng):
    job = [*PRODUCT, "-o", "c.zarr", "--chunks", "32,32"]
    operands(rng)
    cli.einsum(*job, "--shard", "0/2")
    exact = operands(rng)
    assert "another job" in cli.attempt("einsum", *job, "--shard", "1/2").stderr
    assert not Path("c.zarr").exists()
    cli.einsum(*job, "--shard", "0/2")
    assert_close(stored(cli, "c.zarr"), exact)


def test_sparse_work_is_balanced(cli, rng):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", (1024, 512), "f8", chunks=(32, 32))[:256] = sample(rng, (256, 512))
        a = file["a"][:]
    np.save("b.npy", b := sample(rng, (512, 32)))
    job = ["ik,kj->ij", "a.h5", "b.npy", "-o", "c.zarr", "--chunks", "32,32"]
    assert all(own["flops"] > 0 for own in in_turn(cli, 4, *job))
    assert_close(stored(cli, "c.zarr"), a @ b)


def test_a_sliced_network(cli, rng):
    tensors = [sample(rng, (6, 6, 6)) for _ in range(12)]
    terms = [f"{'abcdefghijkl'[n]}{'bcdefghijkla'[n]}{'ABCDEF'[n % 6]}" for n in range(12)]
    for number, tensor in enumerate(tensors):
        np.save(f"{number}.npy", tensor)
    expr = ",".join(terms) + "->"
    in_turn(cli, 8, expr, *(f"{number}.npy" for number in range(12)), "-o", "c.zarr")
    assert_close(stored(cli, "c.zarr"), np.einsum(expr, *tensors, optimize=("greedy", 1e7)), 1e-10)


def test_the_tolerance_is_judged_on_the_whole(cli, rng):
    exact = operands(rng, 900, 900, 900)
    report = in_turn(cli, 2, *PRODUCT, "-o", "c.zarr", "--rtol", 1e-3)[-1]
    error = np.linalg.norm(stored(cli, "c.zarr") - exact) / np.linalg.norm(exact)
    assert error / 3 <= report["error_estimate"] <= 1e-3

    np.save("a.npy", np.repeat([1e20, 1, -1e20], 3000))
    job = ["einsum", "i->", "a.npy", "-o", "sum.zarr", "--rtol", 1e-6, "--shard"]
    assert [cli.attempt(*job, f"{index}/3").returncode for index in [0, 1, 2, 0]] == [0, 0, 3, 3]


@pytest.mark.parametrize("shard", ["3/3", "0/0", "1", "a/b", "0/100000"])
def test_a_wrong_shard(cli, rng, shard):
    operands(rng)
    cli.refusal("einsum", *PRODUCT, "-o", "c.zarr", "--shard", shard)


def test_predictions_for_many_workers(cli):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", (32768, 32768), "f8", chunks=(1024, 1024), fillvalue=1)

    def predicted(workers, bandwidth):
        job = ["ik,kj->ij", "a.h5", "a.h5", "--memory", "64GiB", "--threads", 2]
        return cli.plan(*job, "--workers", workers, "--bandwidth", bandwidth)["scaling"]

    few, starved = predicted(16, "100GB/s"), predicted(1024, "1GB")
    assert few["bytes_read"] == 8 * 8 * 32768**2
    assert (few["limit"], starved["limit"]) == ("the workers", "storage bandwidth")
    assert starved["efficiency"] < 0.05
    assert 0.7 < few["efficiency"] <= 1


def test_a_prediction_minds_no_file_in_the_working_directory(cli, rng):
    operands(rng)
    before = cli.plan(*PRODUCT, "--workers", 4)["scaling"]
    cli.einsum(*PRODUCT, "-o", "result.zarr:/c")
    assert cli.plan(*PRODUCT, "--workers", 4)["scaling"] == before
