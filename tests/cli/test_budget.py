"""The promise on memory, and what plans predict."""

import math
import os

import h5py
import numpy as np
import pytest

from layouts import load, save_all, save_hollow
from references import MIB, assert_close, least_budget, sample

# What the program's code, stacks and allocator may take besides the budget.
ALLOWANCE = 32 * MIB
PLAN_KEYS = {"schema", "flops", "bytes_read", "bytes_written", "peak_memory", "steps"}
REPORT_KEYS = PLAN_KEYS | {"seconds", "backend", "tiles_skipped", "tiles_reused", "error_estimate"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """An array that is larger than the budget and the allowance together, stored three ways."""
    folder = tmp_path_factory.mktemp("large")
    values = np.random.default_rng(0).integers(-64, 64, (3000, 2500)) / 32
    np.save(folder / "a.npy", values)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("chunked", data=values, chunks=(100, 125))
        file.create_dataset("gzip", data=values, chunks=(200, 250), compression=1, shuffle=True)
    yield folder, values
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.parametrize("location", ["a.npy", "a.h5:/chunked", "a.h5:/gzip"])
@pytest.mark.parametrize("job", ["product", "transpose"])
def test_peak_resident_size(cli, rng, large, location, job):
    folder, values = large
    if job == "product":
        thin = sample(rng, (2500, 64))
        args, expected = ["ik,kj->ij", folder / location, *save_all([thin])], values @ thin
    else:
        args, expected = ["ij->ji", folder / location, "--chunks", "128,128"], values.T
    flags = ["-o", "out.h5:/out", "--threads", 8, "--memory", "8MiB"]
    assert cli.peak_resident_bytes("einsum", *args, *flags) < 8 * MIB + ALLOWANCE
    assert_close(load("out.h5:/out"), expected)
    os.remove("out.h5")


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("ik,kj->ij", [(601, 555), (555, 487)]),
        ("ijk->kji", [(71, 83, 67)]),
        ("ij,ij->j", [(701, 555), (701, 555)]),
        ("ab,bc,cd->ad", [(401, 389), (389, 417), (417, 395)]),
    ],
)
def test_a_run_stays_within_its_plan(cli, rng, expr, shapes, threads):
    locations = save_all([sample(rng, shape) for shape in shapes])
    job = [expr, *locations, "-o", "out.npy", "--overwrite", "--threads", threads]
    least = cli.least_budget(*job)
    assert least <= 4 * MIB
    for budget in [least, 2 * least + 1, 5 * least, 256 * MIB]:
        plan, report = cli.plan(*job, "--memory", budget), cli.report(*job, "--memory", budget)
        assert 0 < report["peak_memory"] <= plan["peak_memory"] <= budget


def test_a_budget_below_the_least_is_refused(cli, rng):
    job = ["ik,kj->ij", *save_all([sample(rng, (300, 300))] * 2), "-o", "c.npy"]
    least = cli.least_budget(*job)
    for command in ["einsum", "plan"]:
        assert least_budget(cli.refusal(command, *job, "--memory", least // 2)) == least


def test_report(cli, rng, backend):
    a, b = sample(rng, (300, 200)), sample(rng, (200, 100))
    report = cli.report("ik,kj->ij", *save_all([a, b]), "-o", "c.npy", "--backend", backend)
    assert report.keys() >= REPORT_KEYS
    assert report["backend"] == backend
    assert report["flops"] == 2 * 300 * 200 * 100
    assert report["bytes_read"] == pytest.approx(a.nbytes + b.nbytes, rel=0.02)
    assert report["bytes_written"] == pytest.approx((a @ b).nbytes, rel=0.02)
    assert (report["tiles_skipped"], report["tiles_reused"]) == (0, 0)
    assert report["error_estimate"] is None
    [step] = report["steps"]
    assert "->" in step["expr"]
    assert "64" in step["precision"]


def test_absent_tiles_cost_nothing(cli, rng):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("A", (2048, 2048), "f8", chunks=(128, 128))
        dataset[128:256, 128:256] = block = sample(rng, (128, 128))
    report = cli.report("ik,kj->ij", "a.h5:/A", "a.h5:/A", "-o", "c.npy", "--memory", "4MiB")
    assert report["tiles_skipped"] > 0
    assert report["bytes_read"] < 2048 * 2048 * 8 / 4
    assert_close(load("c.npy"), np.pad(block @ block, (128, 2048 - 256)))
    os.remove("c.npy")


def test_a_plan_writes_nothing(cli, rng):
    job = ["ik,kj->ij", *save_all([sample(rng, (30, 20)), sample(rng, (20, 10))]), "-o", "c.h5"]
    plan = cli.plan(*job)
    assert plan.keys() >= PLAN_KEYS
    assert isinstance(plan["flops"], float)
    assert plan["flops"] == 2 * 30 * 20 * 10
    assert "in0.npy" in cli.run("plan", *job)
    assert sorted(os.listdir()) == ["in0.npy", "in1.npy"]


def test_a_large_product_reads_near_the_lower_bound(cli):
    n, budget = 8192, 192 * MIB
    a, b = save_hollow("a.npy", (n, n)), save_hollow("b.npy", (n, n))
    plan = cli.plan("ik,kj->ij", a, b, "-o", "c.npy", "--memory", "192MiB")
    assert plan["flops"] == 2 * n**3
    assert 2 * n * n <= plan["bytes_read"] / 8 <= 1.5 * 2 * n**3 / math.sqrt(budget / 8)
    assert plan["peak_memory"] <= budget


def test_a_four_index_transform_reads_once_and_spills_nothing(cli):
    n, occupied, virtual = 114, 21, 93
    eri = save_hollow("eri.npy", (n,) * 4)
    co, cv = save_hollow("co.npy", (n, occupied)), save_hollow("cv.npy", (n, virtual))
    job = ["pqrs,pi,qa,rj,sb->iajb", eri, co, cv, co, cv, "-o", "mo.npy"]
    plan = cli.plan(*job, "--memory", "128MiB")
    assert plan["bytes_read"] == pytest.approx(8 * n**4, rel=0.01)
    assert plan["bytes_written"] == pytest.approx(8 * (occupied * virtual) ** 2, rel=0.01)
    assert plan["peak_memory"] <= 128 * MIB


def test_the_order_of_a_chain_is_chosen(cli):
    n = 4096
    a, v = save_hollow("a.npy", (n, n)), save_hollow("v.npy", (n,))
    assert cli.plan("ij,jk,kl,l->i", a, a, a, v, "-o", "c.npy")["flops"] <= 1.1 * 3 * 2 * n * n


def test_a_plan_may_be_for_a_larger_machine(cli):
    a, b = save_hollow("a.npy", (8192, 8192)), save_hollow("b.npy", (8192, 8192))
    plan = cli.plan("ik,kj->ij", a, b, "-o", "c.npy", "--memory", "100000GB")
    assert plan["bytes_read"] == pytest.approx(2 * 8 * 8192**2, rel=0.01)


@pytest.mark.parametrize(
    ("size", "count"), [("6MiB", 6 * MIB), ("5MB", 5_000_000), ("0.0078125g", 8 * MIB)]
)
def test_sizes(cli, size, count):
    a = save_hollow("a.npy", (2048, 2048))
    job = ["ik,kj->ij", a, a, "-o", "c.npy", "--memory"]
    peak = cli.plan(*job, size)["peak_memory"]
    assert peak == cli.plan(*job, count)["peak_memory"] <= count
