"""The layers of the configuration, and `doctor`."""

import functools
import http.server
import json
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import plugins
from references import ROOT

pytestmark = pytest.mark.usefixtures("home")


def settings(cli, *flags):
    found = json.loads(cli.run("config", "--json", *flags))["settings"]
    return {own["key"]: (own["value"], own["source"]) for own in found}


def test_a_file_of_the_first_release(cli, home):
    user = home / "config/einstream/einstream.toml"
    user.write_bytes((ROOT / "tests/samples/einstream-1.toml").read_bytes())
    assert {key: own[0] for key, own in settings(cli).items() if own[1] == str(user)} == {
        "memory": 3 << 29,
        "threads": 3,
        "backend": "scalar",
        "rebalance": True,
        "plugins": [str(user.with_name("plugins"))],
        "scratch": str(user.with_name("spill")),
        "rtol": 1e-3,
        "atol": 0.25,
        "precision": "f32",
        "log": "error",
    }


def test_each_layer_overrides_those_below(cli, home, monkeypatch):
    user, local = home / "config/einstream/einstream.toml", Path("einstream.toml").absolute()
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert settings(cli)["threads"][1] == "default"
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    assert settings(cli)["threads"] == (3, "OMP_NUM_THREADS")
    user.write_text("threads = 4\nmemory = '3MiB'\nscratch = 'spill'")
    assert settings(cli)["threads"] == (4, str(user))
    local.write_text("threads = 5\nbackend = 'scalar'")
    assert settings(cli)["threads"] == (5, str(local))
    monkeypatch.setenv("EINSTREAM_THREADS", "6")
    found = settings(cli, "--log", "off")
    assert found["threads"] == (6, "EINSTREAM_THREADS")
    assert found["scratch"] == (str(user.with_name("spill")), str(user))
    assert found["log"] == ("off", "flag")
    assert "EINSTREAM_THREADS" in cli.run("config")

    np.save("a.npy", np.ones((300, 300)))
    plan = cli.plan("ik,kj->ij", "a.npy", "a.npy")
    assert (plan["threads"], plan["memory"], plan["backend"]) == (6, 3 << 20, "scalar")
    assert cli.plan("ik,kj->ij", "a.npy", "a.npy", "--threads", 2)["threads"] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(cli, encoding):
    text = '# Größe\r\nmemory = "1.5g"\r\nrtol = 1e-3\r\n'
    Path("einstream.toml").write_bytes(text.encode(encoding))
    found = settings(cli)
    assert (found["memory"][0], found["rtol"][0]) == (3 << 29, 1e-3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"memroy = 1", ["'memroy'", "nearest is 'memory'"]),
        (b"Threads = 1", ["nearest is 'threads'"]),
        (b"threads = 'many'", ["threads must be from 1", "'many'"]),
        (b"threads = [1]", ["threads takes no such value"]),
        (b"memory = 1GiB", ["line 1"]),
        (b"[einstream]\nthreads = 1", ["remove the line [einstream]"]),
        (b'scratch = "C:\\temp"', ["single quotes"]),
        (b"scratch = 'Gr\xf6\xdfe'", ["not UTF-8"]),
    ],
)
def test_a_wrong_file_is_named(cli, text, words):
    Path("einstream.toml").write_bytes(text)
    message = cli.refusal("config")
    assert all(word in message for word in ["einstream.toml", *words]), message
    assert cli.attempt("doctor").returncode == 1


def test_a_mistyped_variable_is_named(cli, monkeypatch):
    monkeypatch.setenv("EINSTREAM_THREDS", "1")
    assert "nearest is 'threads'" in cli.attempt("config").stderr


@pytest.fixture
def this_python(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("this_python")
def test_doctor(cli):
    plugins.build("folder", "card", CACHES=1)
    Path("importlib.py").write_text("raise SystemExit")
    for description in ["a mock", "a mock, cached"]:
        found = json.loads(cli.run("doctor", "--json", "--plugins", "folder"))
        backends = {own["name"]: own for own in found["backends"]}
        assert backends["card"]["capabilities"]["description"] == description
    assert backends["scalar"]["available"]
    for name in ["onednn", "tblis", "wgpu", "cuda"]:
        assert f"plugins/build {name}" in backends[name]["reason"]
    [numpy] = [own for own in found["software"] if own["name"] == "numpy"]
    assert (numpy["version"], numpy["advice"]) == (np.__version__, None)
    assert found["memory_limits"]["machine"] > 0
    assert found["latest_version"] is None

    plugins.build("folder", "bad", WRONG_AFTER=0)
    done = cli.attempt("doctor", "--plugins", "folder")
    assert done.returncode == 1
    assert "failed its self-test" in done.stdout


@pytest.mark.usefixtures("this_python")
def test_the_index_is_asked_only_on_request(cli, monkeypatch):
    Path("einstream").mkdir()
    Path("einstream/einstream-99.0-py3-none-any.whl").touch()
    asked = []

    class Index(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Index, directory=os.getcwd())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            cli.run("doctor")
            assert asked == []
            assert "99.0 is out" in cli.run("doctor", "--check-updates")
            os.rename("einstream", "gone")
            done = cli.attempt("doctor", "--check-updates")
        finally:
            server.shutdown()
    assert done.returncode == 1
    assert "cannot ask the package index" in done.stderr
