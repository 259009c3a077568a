"""The page and the trace of a run. tests/browser looks at the page itself."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import einstream as es
import pages


def test_a_compute_bound_run():
    pages.compute_bound("run.html", trace="trace.json", threads=2)
    page = pages.data("run.html")
    assert re.match(r"Compute-bound: .* rtol of 1e-5", page["verdict"])
    assert pages.HOSTILE in page["listing"]
    assert re.search("estimated|measured", dict(page["facts"])["energy"])
    assert re.search("estimated|measured", page["table"][0][-1])

    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    threads = {own["args"]["name"] for own in events if own["name"] == "thread_name"}
    assert {"compute 0", "compute 1", "I/O 0"} <= threads
    assert {"compute", "read"} <= {own["cat"] for own in events if own["ph"] == "X"}
    assert 0 < max(own["args"]["bytes"] for own in events if own["ph"] == "C") <= 24 << 20


def test_the_advice_for_a_disk_bound_run_holds():
    before = pages.disk_bound("run.html")
    pattern = r"Disk-bound: .* a budget of (.*) would cut the traffic to (\d+)%"
    budget, percent = re.match(pattern, pages.data("run.html")["verdict"]).groups()
    after = pages.disk_bound("run.html", budget)
    traffic = [own["bytes_read"] + own["bytes_written"] for own in (before, after)]
    assert 100 * traffic[1] / traffic[0] == pytest.approx(int(percent), abs=3)
    pages.disk_bound("run.html", "1GiB")
    assert "more memory would not help" in pages.data("run.html")["verdict"]


def test_the_page_follows_a_run_to_its_failure():
    def watching(_):
        first = pages.data("run.html")
        assert first["is_live"]
        while pages.data("run.html") == first:
            time.sleep(0.1)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        es.from_function(watching, (9,), "f8").sum().compute(report="run.html")
    assert not pages.data("run.html")["is_live"]


def test_a_report_in_json():
    es.matmul(np.eye(50), np.eye(50), report="run.json")
    report = json.loads(Path("run.json").read_text())
    assert 0 < report["steps"][0]["seconds"] <= report["seconds"]


def test_a_lost_trace_does_not_hide_why_the_run_failed():
    def failing(_):
        shutil.rmtree("traces", ignore_errors=True)
        raise ZeroDivisionError

    Path("traces").mkdir()
    with pytest.raises(ZeroDivisionError):
        es.from_function(failing, (9,), "f8").sum().compute(trace="traces/run.json")
