"""`--rtol`, `--atol` and `--precision` on files: retries, budgets, resuming and exit statuses."""

import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from command import TIMEOUT_SECONDS
from references import MIB
from scenes import finished_tiles, read_arrays, write_arrays

PRODUCT = "ik,kj->ij"
# With files to read again for the check, a rung pays only on a long sum.
SIDE, TERMS = 1024, 4096

OUTPUTS = {
    "npy": ["c.npy"],
    "npy column-major": ["c.npy", "--order", "F"],
    "hdf5": ["c.h5:C"],
    "hdf5 chunked": ["c.h5:C", "--chunks", "100,90"],
    "hdf5 gzip": ["c.h5:C", "--chunks", "100,90", "--compress", "gzip"],
    "zarr": ["c.zarr:C", "--chunks", "100,90"],
    "zarr zstd": ["c.zarr:C", "--chunks", "100,90", "--compress", "zstd"],
    "safetensors": ["c.safetensors:C"],
}


def save_pair(folder, bad_rows=(), has_bad_tile=False):
    """Whole numbers, whose product is exact in f64. In `bad_rows`, huge terms cancel to zero."""
    rng, third = np.random.default_rng(5), TERMS // 3
    a = rng.integers(-1000, 1000, (SIDE, TERMS)).astype("float64")
    b = rng.integers(-1000, 1000, (TERMS, SIDE)).astype("float64")
    b[third : 2 * third], b[2 * third : 3 * third] = b[:third], -b[:third]
    for rows in bad_rows:
        p, q = rng.integers(-(1 << 26), 1 << 26, (2, len(a[rows]), third))
        a[rows] = 0
        a[rows, : 3 * third] = np.hstack([p, q, p + q])
    if has_bad_tile:
        # It is in one strip whichever way they run, and far from where the rung is predicted.
        tile, (p, q) = np.s_[-9:-5], rng.integers(1 << 26, size=(2, 4, 10)) << 20
        a[tile], a[:, :30], b[:, tile], b[:30] = 0, 0, 0, 0
        a[tile, :30], b[:20, tile], b[20:30, tile] = np.hstack([p, q, p + q]), 777, -777
    np.save(folder / "a.npy", a)
    np.save(folder / "b.npy", b)
    return [PRODUCT, folder / "a.npy", folder / "b.npy"], a @ b


@pytest.fixture
def small(backends):
    """A small budget, and one back end everywhere, since what pays depends on its speed."""
    if "avx2" not in backends:
        pytest.skip("the sizes are chosen for AVX2, and this processor has no avx2")
    return ["--backend", "avx2", "--threads", 1, "--memory", "6MiB"]


@pytest.fixture(scope="module")
def easy(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("easy"))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("faulty"), has_bad_tile=True)


def stored(location):
    path, _, name = location.partition(":")
    return read_arrays(Path(path))[name]


def error(location, exact):
    return np.linalg.norm(stored(location) - exact) / np.linalg.norm(exact)


def rungs(report):
    return {step["precision"] for step in report["steps"]}


@pytest.mark.parametrize("rtol", [1e-2, 1e-11])
def test_easy_data_runs_once_on_the_rung_that_was_planned(cli, small, easy, rtol):
    job, exact = easy
    plan = cli.plan(*job, "-o", "c.npy", "--rtol", rtol, *small)
    report = cli.report(*job, "-o", "c.npy", "--rtol", rtol, *small)
    assert rungs(report) == rungs(plan)
    assert ("f64" in rungs(report)) == (rtol < 1e-6)
    assert (report["retries"], report["warning"]) == (0, None)
    assert error("c.npy", exact) <= 1.2 * report["error_estimate"] <= rtol
    assert report["peak_memory"] <= plan["peak_memory"] <= 6 * MIB


@pytest.mark.parametrize("kind", OUTPUTS)
def test_only_the_strips_at_fault_are_written_again(cli, small, faulty, kind):
    (job, exact), output = faulty, OUTPUTS[kind]
    report = cli.report(*job, "-o", *output, "--rtol", 1e-2, *small)
    assert error(output[0], exact) <= 1e-2
    assert report["retries"] >= 1
    assert "int16" in rungs(report)
    assert 1 < report["flops"] / (2 * SIDE**2 * TERMS) < 1.8
    assert report["peak_memory"] <= 6 * MIB
    assert not list(Path().glob(".*einstream-[!r]*"))


@pytest.mark.parametrize("kind", ["hdf5 gzip", "zarr"])
def test_a_chunk_that_turns_out_to_be_zeros_loses_its_first_values(cli, small, folder, kind):
    job, exact = save_pair(folder, [np.s_[:400], np.s_[600:]])
    output = OUTPUTS[kind]
    report = cli.report(*job, "-o", *output, "--rtol", 1e-2, *small)
    assert report["retries"] >= 1
    assert error(output[0], exact) <= 1e-2


@pytest.mark.parametrize("kind", ["npy", "hdf5", "zarr"])
def test_a_retry_adds_beta_once_and_spares_other_arrays(cli, small, rng, faulty, kind):
    (job, exact), location = faulty, OUTPUTS[kind][0]
    path, old = Path(location.split(":")[0]), 1e7 * rng.normal(size=(SIDE, SIDE))
    others = {} if kind == "npy" else {"X": rng.normal(size=(90, 90))}
    write_arrays(path, {"C": old, **others}, kind)
    report = cli.report(*job, "-o", location, "--rtol", 1e-2, "--alpha", 2, "--beta", 0.5, *small)
    # With a Zarr array to add to, no rung pays at this size.
    assert report["retries"] >= 1 or kind == "zarr"
    assert error(location, 2 * exact + old / 2) <= 1e-2
    for name, values in others.items():
        np.testing.assert_array_equal(read_arrays(path)[name], values)


@pytest.mark.parametrize(("threads", "mebibytes"), [(1, 3), (2, 12)])
def test_the_check_and_the_retries_stay_within_the_budget(cli, faulty, threads, mebibytes):
    job, exact = faulty
    flags = ["--rtol", 1e-2, "--threads", threads, "--memory", mebibytes * MIB]
    peak = cli.peak_resident_bytes("einsum", *job, "-o", "c.npy", *flags)
    assert peak <= (mebibytes + 32) * MIB
    assert error("c.npy", exact) <= 1e-2


@pytest.mark.parametrize("kind", ["npy", "hdf5 gzip", "zarr zstd"])
@pytest.mark.parametrize("flags", [[], ["--precision", "f32"]], ids=["chosen", "forced"])
def test_the_least_budget_is_enough_for_the_check(cli, rng, kind, flags):
    a, output = rng.normal(size=(300, 300)), OUTPUTS[kind]
    np.save("a.npy", a)
    cli.einsum(PRODUCT, "a.npy", "a.npy", "-o", *output, "--rtol", 1e-3, *flags, least=True)
    assert error(output[0], a @ a) <= 1e-3


def test_a_run_gives_the_same_bytes_again(cli, faulty):
    for name in ("first.npy", "second.npy"):
        cli.einsum(*faulty[0], "-o", name, "--rtol", 1e-2, "--threads", 2, "--memory", "8MiB")
    assert Path("first.npy").read_bytes() == Path("second.npy").read_bytes()


def kill_midway(cli, *args):
    """Leaves an unfinished run into c.npy. One that ends too soon is started again."""
    for _ in range(20):
        with subprocess.Popen(cli.line("einsum", *args)) as process:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while (
                finished_tiles(".") < 2 and process.poll() is None and time.monotonic() < deadline
            ):
                time.sleep(0.0005)
            process.kill()
        if process.returncode == -signal.SIGKILL and not Path("c.npy").exists():
            return
        for path in Path().iterdir():
            path.unlink()
    pytest.fail("no run was caught midway")


def test_a_resumed_run_is_checked_and_gives_the_bits_of_an_unbroken_one(cli, small, faulty):
    job, exact = faulty
    job = [*job, "--rtol", 1e-2, *small]
    kill_midway(cli, *job, "-o", "c.npy")
    report = cli.report(*job, "-o", "c.npy", "--resume")
    assert report["tiles_reused"] >= 2
    assert report["error_estimate"] <= 1e-2
    assert error("c.npy", exact) <= 1e-2
    cli.einsum(*job, "-o", "unbroken.npy")
    np.testing.assert_array_equal(stored("c.npy"), stored("unbroken.npy"))


@pytest.mark.parametrize("flags", [["--rtol", 1e-11], []], ids=["tighter", "none"])
def test_rough_tiles_are_not_taken_up_by_a_more_accurate_job(cli, small, easy, flags):
    job = [*easy[0], "-o", "c.npy", *small]
    kill_midway(cli, *job, "--rtol", 1e-2)
    assert "--resume" in cli.refusal("einsum", *job, *flags, "--resume")


@pytest.mark.parametrize("kind", ["npy", "hdf5 gzip", "zarr"])
def test_a_miss_has_status_3_and_keeps_the_result(cli, rng, kind):
    a, output = rng.normal(size=(200, 200)), OUTPUTS[kind]
    np.save("a.npy", a)
    job = ["einsum", PRODUCT, "a.npy", "a.npy", "-o", *output, "--rtol", 1e-17]
    done = cli.attempt(*job, "--report", "report.json")
    assert done.returncode == 3
    assert json.loads(Path("report.json").read_text())["warning"] in done.stderr
    assert error(output[0], a @ a) <= 1e-14


def test_resuming_a_job_that_missed_does_not_say_that_all_is_well(cli, rng):
    np.save("a.npy", rng.normal(size=(20, 20)))
    job = ["einsum", PRODUCT, "a.npy", "a.npy", "-o", "c.npy", "--rtol", 1e-17, "--resume"]
    assert [cli.attempt(*job).returncode for _ in range(2)] == [3, 3]


def test_a_miss_is_still_printed(cli):
    np.save("a.npy", [2.0**70, 1, -(2.0**70)])
    np.save("b.npy", np.ones(3))
    done = cli.attempt("einsum", "k,k->", "a.npy", "b.npy", "--rtol", 0.1)
    assert (done.returncode, json.loads(done.stdout)) in [(3, 0), (3, 1), (0, 1)]
    assert cli.printed("k,k->", "a.npy", "b.npy", "--atol", 1e7) in (0, 1)


def test_a_forced_rung_is_checked_only_with_a_tolerance(cli, small, easy):
    job = [*easy[0], "-o", "c.npy", "--precision", "int8", "--overwrite", *small]
    report = cli.report(*job)
    assert (rungs(report), report["error_estimate"]) == ({"int8"}, None)
    unchecked = error("c.npy", easy[1])
    done = cli.attempt("einsum", *job, "--rtol", 1e-4)
    assert done.returncode == 3
    assert "--precision" in done.stderr
    # The probe that rides on the job may change its tiles, and so its bits, but not its rung.
    assert error("c.npy", easy[1]) == pytest.approx(unchecked, rel=0.2)
    assert 1e-3 < unchecked < 2e-2


@pytest.mark.parametrize(("dtype", "rtol", "status"), [("f32", 1e-5, 0), ("f32", 1e-9, 3)])
def test_a_narrow_result_of_operands_that_cancel(cli, small, faulty, dtype, rtol, status):
    job, exact = faulty
    done = cli.attempt("einsum", *job, "-o", "c.npy", "--dtype", dtype, "--rtol", rtol, *small)
    assert done.returncode == status, done.stderr
    assert error("c.npy", exact) <= 1e-5


@pytest.mark.parametrize(
    ("flag", "value"),
    [(flag, value) for flag in ("--rtol", "--atol") for value in ("-0.1", "nan", "inf", "1%", "")]
    + [("--precision", "f128"), ("--precision", "")],
)
def test_a_bad_value_is_refused(cli, flag, value):
    np.save("a.npy", np.eye(3))
    job = [PRODUCT, "a.npy", "a.npy", "-o", "c.npy", f"{flag}={value}"]
    assert flag[2:] in cli.refusal("einsum", *job)
    assert flag[2:] in cli.refusal("plan", *job)
