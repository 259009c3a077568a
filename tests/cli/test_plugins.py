"""Plugins that misbehave, the choice of a back end, and several at once."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

import plugins
from references import assert_close, sample

SIDE = 400
FLOPS = 2 * SIDE**3

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def product(cli, rng):
    """A function that runs a product and checks it. It returns the report and standard error."""
    a, b = sample(rng, (SIDE, SIDE)), sample(rng, (SIDE, SIDE))
    np.save("a.npy", a)
    np.save("b.npy", b)

    def run(*flags):
        line = ["ik,kj->ij", "a.npy", "b.npy", "-o", "c.npy", "--overwrite", "--alpha", 3]
        done = cli.attempt("einsum", *line, "--plugins", "folder", "--report", "r.json", *flags)
        assert done.returncode == 0, done.stderr
        assert_close(np.load("c.npy"), 3 * a @ b)
        return json.loads(Path("r.json").read_text()), done.stderr

    return run


@pytest.mark.parametrize(
    ("macros", "why"),
    [
        ({"FAILS_AFTER": FLOPS / 4}, "failed: the device fell off the bus"),
        ({"WRONG_AFTER": FLOPS / 4}, "failed: a sum in float64 came out as"),
        ({"FAILS_AFTER": 0}, "failed its self-test: the device fell off"),
        ({"WRONG_AFTER": 0}, "failed its self-test: a sum in float32"),
    ],
)
@pytest.mark.parametrize("names", ["bad", "scalar,bad"])
def test_a_faulty_plugin_gives_way(product, home, macros, why, names):
    flags = ["--backend", names, "--memory", "2MiB" if names == "bad" else "16MiB"]
    if names != "bad":
        plugins.build("folder", "bad")
        product(*flags)
        store_rates(home, [1e-9, 1e-9])
    plugins.build("folder", "bad", **macros)
    report, said = product(*flags)
    [line] = said.splitlines()
    assert line.startswith(f"warning: the back end bad {why}")
    assert report["fallbacks"] == [line.removeprefix("warning: ")]


def test_a_device_may_keep_a_factor_whose_stamp_repeats(cli, rng):
    plugins.build("folder", "keeper", KEEPS=1, DTYPES="ES_F64", MAX_ELEMENTS=30_000)
    a, b = sample(rng, (700, 90)), sample(rng, (90, 500))
    np.save("a.npy", a)
    np.save("b.npy", b)
    line = ["ik,kj->ij", "a.npy", "b.npy", "-o", "c.npy", "--plugins", "folder"]
    done = cli.attempt("einsum", *line, "--backend", "keeper", "--threads", 2)
    assert done.returncode == 0, done.stderr
    assert_close(np.load("c.npy"), a @ b)
    # No warning that its sums were wrong, and at least one factor that was not sent.
    assert {said[:5] for said in done.stderr.splitlines()} == {"kept "}


def test_a_wrong_version_and_a_broken_library_are_skipped(cli, product):
    plugins.build("folder", "future", VERSION=99)
    Path(f"folder/einstream_torn.{plugins.SUFFIX}").write_text("no library")
    report, said = product()
    assert report["fallbacks"] == []
    assert "version 99 of the plugin ABI" in said
    assert said.count("warning: skipped the plugin") == 2
    message = cli.refusal("einsum", "ij->", "a.npy", "--plugins", "folder", "--backend", "future")
    assert "not available: it was built for version 99" in message
    assert "choose one of" in message


def test_an_absent_device_is_an_error_only_if_it_is_named(cli, product):
    plugins.build("folder", "card", ABSENCE='"plug it in"')
    assert product()[1] == ""
    message = cli.refusal("einsum", "ij->", "a.npy", "--plugins", "folder", "--backend", "card")
    assert "not available: plug it in; choose one of" in message


def test_nothing_is_loaded_from_the_working_directory(cli, home):
    plugins.build(".", "local")
    Path("einstream.toml").write_text(f"plugins = ['{Path.cwd()}']")

    def names(**variables):
        done = cli.attempt("doctor", "--json", env={**os.environ, **variables})
        return [own["name"] for own in json.loads(done.stdout)["backends"]], done.stderr

    found, said = names()
    assert "local" not in found
    assert "plugins is ignored" in said
    found, said = names(EINSTREAM_PLUGINS=".")
    assert "local" not in found
    assert "absolute paths" in said
    Path("einstream.toml").rename(home / "config/einstream/einstream.toml")
    assert "local" in names()[0]


def store_rates(home, seconds_per_point):
    """Rewrites the stored rates, so that no test depends on a timing. The slowest comes last."""
    paths = list((home / "cache/einstream").glob("rates-*"))
    paths.sort(key=lambda path: json.loads(json.loads(path.read_bytes()[64:]))["seconds_per_point"])
    for path, seconds in zip(paths, seconds_per_point, strict=True):
        rates = json.dumps({"seconds_per_point": seconds, "seconds_per_element": 0})
        body = json.dumps(rates).encode()
        path.write_bytes(hashlib.sha256(body).hexdigest().encode() + body)


def test_the_best_is_chosen_by_stored_measurements(product, home):
    plugins.build("folder", "slow", RATE=1e8, DTYPES="ES_F64")
    report, said = product("--log", "info")
    assert "measured slow" in said
    assert f"using the back end {report['backend']}, the fastest" in said
    assert report["backend"] != "slow"
    store_rates(home, [1e-9, 1e-10])
    plugins.build("folder", "slow", DTYPES="ES_F64")
    report, said = product("--log", "info")
    assert report["backend"] == "slow"
    assert "measured" not in said


def test_devices_share_by_their_rates_and_repeat_their_bits(product, home):
    plugins.build("folder", "card", RATE=1e8, DTYPES="ES_F64")
    flags = ["--backend", "scalar,card", "--memory", "256MiB", "--threads", 1]
    product(*flags)
    plugins.build("folder", "card", DTYPES="ES_F64")
    store_rates(home, [1e-9, 3e-9])
    devices = product(*flags)[0]["devices"]
    assert [(own["name"], own["kind"]) for own in devices] == [("scalar", "cpu"), ("card", "fpga")]
    assert [own["share"] for own in devices] == pytest.approx([0.75, 0.25], abs=0.01)
    assert all(0 < own["efficiency"] <= 1 for own in devices)
    first = Path("c.npy").read_bytes()
    product(*flags)
    assert Path("c.npy").read_bytes() == first

    store_rates(home, [1e-9, 1e-6])
    assert [own["share"] for own in product(*flags)[0]["devices"]] == [1, 0]


def test_rebalancing_corrects_a_wrong_model(product, home):
    plugins.build("folder", "card", RATE=5e7, DTYPES="ES_F64")
    flags = ["--backend", "scalar,card", "--memory", "256MiB", "--threads", 1]
    product(*flags)
    store_rates(home, [1e-7, 1e-7])
    assert product(*flags, "--rebalance")[0]["devices"][1]["share"] < 0.4
