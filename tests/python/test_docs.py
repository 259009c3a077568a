"""The manual's Python snippets run, and its links lead somewhere."""

import contextlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import distributed
import h5py
import numpy as np
import pytest

import einstream as es
from climate import sea_temperatures
from manual import LESSONS, PAGES, follow, snippets
from references import ROOT


# Those for PyTorch run in tests/models.
@pytest.mark.parametrize(
    "text", [own for own in snippets("python") if "einstream.torch" not in own.values[0]]
)
def test_python(rng, text):
    a, b, g, w, x, other = rng.standard_normal((6, 64, 64))
    co, cv = rng.standard_normal((4, 2)), rng.standard_normal((4, 2))
    names = {"es": es, "np": np, "a": a, "b": b, "g": g, "w": w, "x": x, "co": co, "cv": cv}
    names |= {"gaps": 2.0, "batches": [a, b]}
    names["other"] = es.Calibrator("percentile")
    names["other"].update(other)
    np.save("b.npy", b)
    with h5py.File("a.h5", "w") as file, h5py.File("eri.h5", "w") as integrals:
        file["A"], integrals["eri"] = a, rng.standard_normal((10, 10))
    if "sst_" in text:
        for year in (2001, 2002):
            sea_temperatures(rng, f"{year}-01-01", 60).to_netcdf(f"sst_{year}.nc")
    with contextlib.ExitStack() as stack:
        if "client" in text:
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1}
            names["client"] = stack.enter_context(distributed.Client(**options))
        Path("snippet.py").write_text(text, "utf-8")
        runpy.run_path("snippet.py", names)


# The guide to models runs in tests/models, and that to Rust among the crate's tests.
@pytest.mark.parametrize(
    "page",
    [page for page in LESSONS if page.stem not in ("models", "rust")],
    ids=lambda page: page.stem,
)
def test_lessons_run_as_pasted(page):
    follow(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [own.lower().replace("`", "").replace(" ", "-") for own in headings]


def test_the_circuit_example():
    line = [sys.executable, ROOT / "examples/circuit.py", "--qubits", "12", "--depth", "6"]
    subprocess.run(line, check=True)
