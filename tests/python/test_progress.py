"""Progress in a terminal, in a notebook and through a function."""

import os
import pty
import subprocess
import sys
import time
import types

import numpy as np
import pytest

import einstream as es

SLOW_SUM = """
import time, numpy as np, einstream as es
def slow(box):
    time.sleep(0.1)
    return np.full(box[0].stop - box[0].start, 0.5)
print(es.einsum("i->", es.from_function(slow, (2**20,), "f8"), memory="2MiB"))
"""


def slow_operand():
    def slow(box):
        time.sleep(0.1)
        return np.full(box[0].stop - box[0].start, 0.5)

    return es.from_function(slow, (2**20,), "f8")


def test_a_terminal_shows_the_time_left():
    ours, theirs = pty.openpty()
    done = subprocess.run(
        [sys.executable, "-c", SLOW_SUM], stdout=subprocess.PIPE, stderr=theirs, check=True
    )
    os.set_blocking(ours, False)
    assert (float(done.stdout), b"left" in os.read(ours, 1 << 16)) == (2**19, True)
    os.close(ours), os.close(theirs)


def test_a_notebook_gets_one_display_that_is_updated_and_cleared(monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=lambda data, raw: shown.append(data["text/plain"]))
    ipython = types.SimpleNamespace(
        get_ipython=lambda: types.SimpleNamespace(kernel=None),
        display=types.SimpleNamespace(display=lambda data, **_: handle),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    assert es.einsum("i->", slow_operand(), memory="2MiB") == 2**19
    assert shown[-1] == ""


def test_a_function_hears_a_growing_share_and_can_stop_the_run():
    shares = []
    es.einsum("i->", slow_operand(), memory="2MiB", progress=shares.append)
    assert shares == sorted(shares)
    assert 0 < shares[-1] <= 1
    with pytest.raises(ZeroDivisionError):
        es.einsum("i->", slow_operand(), memory="2MiB", progress=lambda _: 1 / 0)
