"""Runs that write a page."""

import json
import re
import time
from pathlib import Path

import h5py
import numpy as np

import einstream as es

HOSTILE = "</script><b>"


def data(path):
    """What a page was given to show."""
    return json.loads(re.search('id="data">(.*?)</script>', Path(path).read_text("utf-8"))[1])


def compute_bound(path, **options):
    with h5py.File("a.h5", "w") as file:
        file[HOSTILE] = np.random.default_rng(0).standard_normal((900, 900))
    a = es.open("a.h5", HOSTILE)
    es.einsum("ij,jk,kl->il", a, a, a, backend="scalar", memory="24MiB", report=path, **options)


def disk_bound(path, memory="1MiB"):
    def slowly(box):
        values = np.ones([part.stop - part.start for part in box])
        time.sleep(values.nbytes / 30e6)
        return values

    a, b = (es.from_function(slowly, (600, 600), "f8") for _ in range(2))
    plan = es.plan("ik,kj->ij", a, b, out="c.npy", overwrite=True, memory=memory, report=path)
    plan.run()
    return plan.report
