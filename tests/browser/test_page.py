"""The pages in headless Chromium. scripts/check-pages runs this."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pages
from references import ROOT


def rendered(path):
    """The body after the scripts have run, without them."""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom user-data-dir=profile"
    flags += " no-sandbox" * (os.geteuid() == 0)
    line = [shutil.which("chromium"), *(f"--{flag}" for flag in flags.split())]
    done = subprocess.run([*line, Path(path).absolute().as_uri()], capture_output=True, check=True)
    return re.sub("<script.*?</script>", "", done.stdout.decode(), flags=re.DOTALL)


def test_a_run():
    pages.compute_bound("run.html")
    page = rendered("run.html")
    assert re.findall("<h2>(.*?)</h2>", page) == ["Timeline", "Memory", "Roofline", "Time by step"]
    assert page.count('class="plot-container') == 4
    assert ">compute 0<" in page
    assert "a.h5:&lt;/script&gt;&lt;b&gt;" in page
    assert "<b>" not in page


def test_benchmarks():
    old = (ROOT / "tests/samples/bench-1.json").read_text()
    Path("old.json").write_text(old.replace('"0.1.0"', f'"{pages.HOSTILE}"'))
    line = "bench --only product-f32 --runs 1 --report bench.html --history old.json"
    subprocess.run([ROOT / "target/release/einstream", *line.split()], check=True)
    page = rendered("bench.html")
    assert page.count('class="plot-container') == 2
    assert ">1: &lt;/script&gt;&lt;b&gt;</text>" in page
