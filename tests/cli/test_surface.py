"""The flags, JSON keys, settings and plugin ABI are those on record."""

import json
import re
from pathlib import Path

import h5py
import numpy as np

from references import ROOT
from snapshot import check_surface


def test_flags(cli):
    listed = cli.run("--help").split("Commands:")[1].split("\n\n")[0]
    entries = []
    for name in set(re.findall(r"^  (\w+)", listed, re.MULTILINE)) - {"help"}:
        text = cli.run(name, "-h")
        entries.append(re.search("Usage: einstream(?:.exe)? (.*)", text)[1])
        for short, long, value in re.findall(
            r"^ +(?:(-\w), )?(--[\w-]+)( \[?<)?", text, re.MULTILINE
        ):
            entries += [f"{name} {flag}{' VALUE' * bool(value)}" for flag in (short, long) if flag]
    check_surface("flags", entries)


def keys(path, value):
    if isinstance(value, dict):
        for key, own in value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", own)
    elif isinstance(value, list):
        for own in value:
            yield from keys(f"{path}[]", own)


def test_json_keys(cli, home, rng):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("A", data=rng.standard_normal((64, 64)), chunks=(32, 32))
    np.save("b.npy", rng.standard_normal((64, 64)))
    job = ["ik,kj->ij", "a.h5", "b.npy"]
    old = json.loads((ROOT / "tests/samples/bench-1.json").read_text())
    old["cases"][0]["max_seconds"] = 1e9
    Path("old.json").write_text(json.dumps(old))
    documents = {"report": cli.report(*job, "-o", "c.npy", "--rtol", 1e-3)}
    for line in [
        ["plan", *job, "-o", "d.zarr", "--workers", 4],
        ["verify", *job, "--result", "c.npy", "--rtol", 1e-2],
        ["quantize", "b.npy", "q.h5:/q", "--format", "int8"],
        ["info", "q.h5"],
        ["demo", "--basis", 16],
        ["config"],
        ["cache"],
        ["doctor"],
        ["tune", "--seconds", 0.01],
        ["bench", "--only", "product-f32", "--runs", 1, "--compare", "old.json"],
    ]:
        documents[line[0]] = json.loads(cli.run(*line, "--json"))
    assert all("schema" in own for own in documents.values())
    assert documents["demo"]["report"].keys() == documents["report"].keys()
    documents["demo"]["report"] = None
    # Which limits there are depends on the machine.
    documents["doctor"]["memory_limits"] = None
    check_surface("json", [key for name, own in documents.items() for key in keys(name, own)])


def test_settings(cli):
    check_surface(
        "settings", [own["key"] for own in json.loads(cli.run("config", "--json"))["settings"]]
    )


def test_plugin_abi():
    header = re.sub(
        r"/\*.*?\*/", "", (ROOT / "plugins/einstream_plugin.h").read_text(), flags=re.DOTALL
    )
    entries = re.findall(r"#define (ES_.*)", header) + re.findall(r"const es_plugin \*.*", header)
    for name, body in re.findall(r"(?:struct (\w+)|enum) \{(.*?)\}", header, re.DOTALL):
        members = [" ".join(own.split()) for own in body.split(";" if name else ",") if own.strip()]
        entries += [f"{name or 'enum'} {at:02} {own}" for at, own in enumerate(members)]
    check_surface("plugin", entries)
