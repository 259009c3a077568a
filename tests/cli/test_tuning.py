"""`tune`, the cache, and `verify`."""

import concurrent.futures
import hashlib
import json

import numpy as np
import pytest

from references import assert_close, sample

pytestmark = pytest.mark.usefixtures("home")


def kinds(cli):
    return sorted(own["kind"] for own in json.loads(cli.run("cache", "list", "--json"))["entries"])


def test_runs_are_recorded_but_only_tune_changes_the_model(cli, rng):
    a = sample(rng, (2000, 2000))
    np.save("a.npy", a)
    job = ["ik,kj->ij", "a.npy", "a.npy", "-o", "c.npy", "--overwrite", "--backend", "scalar"]
    job += ["--threads", 1]
    before = cli.plan(*job)
    cli.einsum(*job)
    assert kinds(cli) == ["run"]
    assert cli.plan(*job) == before

    line = ["tune", "--seconds", 0.01, "--objective", "energy", "--backend", "scalar", "--json"]
    found = json.loads(cli.run(*line))
    assert found["runs_fitted"] == found["runs_predicted"] == 1
    assert found["energy_source"].startswith(("estimated", "measured"))
    assert (found["gain"], found["chosen"]["prefetch_depth"]) == (0, 1)
    assert cli.plan(*job)["seconds"] != before["seconds"]
    cli.einsum(*job)
    assert_close(np.load("c.npy"), a @ a)
    cli.run("cache", "clear")
    assert cli.plan(*job) == before


def test_tune_reports_a_front(cli):
    text = cli.run("tune", "--seconds", 4)
    assert "The Pareto front of" in text
    assert " J  depth " in text
    assert "--seconds" in cli.refusal("tune", "--seconds", 0)


def store_tuning(home, **knobs):
    [path] = (home / "cache/einstream").glob("tuning-*")
    tuning = json.loads(path.read_bytes()[64:])
    body = json.dumps({**tuning, "knobs": {**tuning["knobs"], **knobs}}).encode()
    path.write_bytes(hashlib.sha256(body).hexdigest().encode() + body)


@pytest.mark.parametrize(
    "knobs",
    [
        {"depth_bytes": 2048, "panel_percent": 10, "prefetch_depth": 0, "workspace_percent": 3},
        {"depth_bytes": 6144, "panel_percent": 75, "prefetch_depth": 2, "workspace_percent": 25},
    ],
)
def test_the_extreme_settings_compute_rightly(cli, rng, home, knobs, least):
    cli.run("tune", "--seconds", 0.01)
    store_tuning(home, **knobs, threads=1)
    for dtype, flags in [("c16", []), ("f4", []), ("f8", ["--precision", "int16"])]:
        a = sample(rng, (300, 1700), dtype)
        np.save("a.npy", a)
        job = ["ik,jk->ij", "a.npy", "a.npy", "-o", "c.npy", "--overwrite", *flags]
        assert cli.report(*job, least=least)["threads"] == 1
        assert_close(np.load("c.npy"), a @ a.T, 1e-3)
    assert cli.plan(*job, "--threads", 2)["threads"] == 2


def test_a_costly_order_is_kept_and_survives_damage(cli, home):
    np.save("t.npy", np.ones((5,) * 4))
    side = 5
    edge = lambda kind, i, j: chr(0x100 + kind * 50 + i % side * side + j % side)
    terms = [
        edge(0, i, j) + edge(0, i + 1, j) + edge(1, i, j) + edge(1, i, j + 1)
        for i, j in np.ndindex(side, side)
    ]
    job = [",".join(terms) + "->", *["t.npy"] * len(terms)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        plans = list(pool.map(lambda _: cli.plan(*job), range(3)))
    assert plans[0] == plans[1] == plans[2] == cli.plan(*job)
    [path] = (home / "cache/einstream").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-4] + b"0]]")
    assert cli.plan(*job) == plans[0]
    assert path.read_bytes() == whole


def test_the_cache_is_bounded_and_clears_only_its_own(cli, home):
    folder = home / "cache/einstream"
    folder.mkdir(parents=True)
    for number in range(2100):
        (folder / f"order-{number:064x}").touch()
    (folder / "notes.txt").touch()
    cli.run("tune", "--seconds", 0.01)
    assert len(kinds(cli)) == 2048
    assert "tuning" in kinds(cli)
    cli.run("cache", "clear")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_verify(cli, rng):
    a = sample(rng, (700, 700))
    np.save("a.npy", a)
    c = a @ a
    np.save("c.npy", c)
    line = ["verify", "ik,kj->ij", "a.npy", "a.npy", "--result", "c.npy", "--memory", "4MiB"]
    assert "is right" in cli.run(*line)
    c[100:200, 300:400] = 0
    np.save("c.npy", c)
    done = cli.attempt(*line)
    assert done.returncode == 1
    assert "axis 0 differs at 100:200\naxis 1 differs at 300:400" in done.stdout
    assert json.loads(cli.run(*line, "--rtol", 0.5, "--json"))["passed"]
    assert "--result" in cli.refusal(*line[:4])


def test_this_machine(cli, backends):
    checks = json.loads(cli.run("verify", "--json"))["checks"]
    assert {own["backend"] for own in checks} == set(backends)


def test_emit(cli):
    np.save("a.npy", np.ones((3, 3)))
    assert "dot_general" in cli.run("plan", "ik,kj", "a.npy", "a.npy", "--emit", "stablehlo")
