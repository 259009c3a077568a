"""Requests and files that are refused by name, and leave every file as it was."""

import json
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

from references import ROOT


@pytest.fixture(autouse=True)
def files(folder):
    a = np.arange(64.0).reshape(8, 8)
    np.save("a.npy", a)
    np.save("long.npy", np.ones(3000))
    safetensors.numpy.save_file({"a": a, "b": a}, "two.safetensors")
    with h5py.File("f.h5", "w") as file:
        file["plain"] = a
        file["empty"], file["link"] = h5py.Empty("f8"), h5py.SoftLink("/")
        file["wide"] = a.astype(np.longdouble)
        file["circle"] = h5py.ExternalLink("f.h5", "/circle")
        options = {"chunks": (8, 8), "compression": 32013, "allow_unknown_filter": True}
        file.create_dataset("zfp", (8, 8), "f8", **options)
    zarr.open_group("g.zarr", mode="w").create_array("x", data=a, chunks=(2, 2), shards=(4, 4))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("einsum i,j long.npy long.npy", "too many to print"),
        ("einsum ij a.npy --chunks 4,4", "need an output file"),
        ("einsum ij a.npy --resume", "needs an output file"),
        ("einsum ij a.npy --threads 0", "--threads must be from 1"),
        ("einsum ij a.npy -o c.npy --report r.txt", "end the name of the report"),
        ("einsum ij a.npy -o c.npy --report absent/r.json", "a folder that exists"),
        ("einsum ij a.npy -o f.h5:/plain --beta 1 --dtype f32", "keeps the output's type"),
        ("einsum ij a.npy -o f.h5:/plain --beta 1 --chunks 4,4", "keeps its chunks"),
        ("einsum i,j,k long.npy long.npy long.npy -o c.h5 --chunks 3000,3000,99", "under 4 GiB"),
        ("convert a.npy f.h5:/link/a", "is a link"),
        ("convert a.npy c.h5 --drop-below=-1", "0 or more"),
        ("convert a.npy c.npy --drop-below 1", "a format with chunks"),
        ("convert a.npy c.npz", "only read"),
        ("convert a.npy c.npy --dtype bf16", "npy cannot hold"),
        ("convert a.npy c.zarr --dtype bf16", "Zarr cannot hold"),
        ("convert a.npy c.h5 --dtype fp8_e4m3", "8-bit floats"),
        ("convert a.npy c.safetensors --dtype c128", "safetensors cannot hold"),
        ("convert a.npy c.safetensors --chunks 4,4", "no chunks"),
        ("convert a.npy g.zarr:/x/a", "not a group"),
        ("convert a.npy g.zarr:/../a", "cannot be part of a name"),
        ("convert f.h5:/empty c.npy", "empty placeholder"),
        ("convert f.h5:/wide c.npy", "non-standard"),
        ("convert f.h5:/circle c.npy", "in a circle"),
        ("convert f.h5:/zfp c.npy", "filter 32013"),
        ("convert ftp://127.0.0.1/a.npy c.npy", "kind of URL is not supported"),
        ("plan ij a.npy --workers 2 --bandwidth 0", "more than zero"),
        ("quantize two.safetensors q.h5:/q --format int8", "holds several arrays"),
        ("quantize a.npy q.npy --format int8 --bits 4", "choose the format"),
        ("quantize a.npy q.npy --format int8 --per block:0", "what shares a scale"),
        ("quantize a.npy q.npy --format mixed --per tensor", "needs --per axis:N"),
        ("quantize a.npy q.npy --format rotated --per block:5", "has blocks of"),
        ("demo --basis 1", "from 2 to 1000"),
        ("bench --only nothing", "the cases are"),
    ],
)
def test_requests(cli, line, message):
    assert message in cli.refusal(*line.split())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk_key_encoding": {"name": "hashed"}}, "chunk key encoding"),
        ({"codecs": [{"name": "bytes"}, {"name": "vlen-utf8"}]}, "in that place"),
        ({"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [3, 3]}}}, "whole"),
    ],
)
def test_zarr_metadata(cli, change, message):
    path = Path("g.zarr/x/zarr.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in cli.refusal("convert", "g.zarr:/x", "c.npy")


def test_the_index_of_a_model_stays_in_its_folder(cli):
    index = {"weight_map": {"a": "../two.safetensors"}}
    Path("m").mkdir()
    Path("m/model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside the model" in cli.refusal(
        "convert", "m/model.safetensors.index.json:a", "c.npy"
    )


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack("<IQQ", 1, 0, 0), "versions 2 and 3"),
        (struct.pack("<IQQQ", 3, 1, 0, 2**40), "implausibly long"),
        (struct.pack("<IQQQcI", 3, 0, 1, 1, b"k", 99), "unknown type"),
        (struct.pack("<IQQQcI", 3, 1, 0, 1, b"t", 99), "too many axes"),
    ],
)
def test_a_gguf_header(cli, header, message):
    Path("m.gguf").write_bytes(b"GGUF" + header + bytes(1000))
    assert message in cli.refusal("info", "m.gguf")


def test_a_benchmark_that_got_slower(cli):
    old = json.loads((ROOT / "tests/samples/bench-1.json").read_text())
    old["cases"][0] |= {"seconds": 1e-9, "max_seconds": 1e-9, "roofline_share": 1e9}
    Path("old.json").write_text(json.dumps(old))
    line = ["bench", "--only", "product-f32", "--runs", 1, "--compare", "old.json"]
    done = cli.attempt(*line, "--report", "b.html")
    assert (done.returncode, "REGRESSION" in done.stdout) == (1, True)
    assert "History" in Path("b.html").read_text("utf-8")
    Path("old.json").write_text(json.dumps(old | {"schema": 99}))
    assert "newer version" in cli.refusal(*line)
