"""Products in int8 and bf16 against oneDNN's. Both sides write into an array that is there."""

from collections.abc import Iterator

import einstream as es
import ml_dtypes
import numpy as np

from benchmarks import onednn_peer
from benchmarks.harness import Settings, checked_error, race, timed
from benchmarks.rows import Row


def run(settings: Settings) -> Iterator[Row]:
    if not onednn_peer.library():
        print("skipped: set ONEDNN_ROOT to the prefix of oneDNN 3 (conda-forge: onednn)")
        return
    n, rng = settings.size(4096, 256), np.random.default_rng(0)
    # Seven bits, or without VNNI the peer's sums saturate. Unsigned × signed is its fastest.
    codes = rng.integers(0, 128, (n, n), np.uint8), rng.integers(-128, 128, (n, n), np.int8)
    floats = rng.standard_normal((2, n, n), np.float32).astype(ml_dtypes.bfloat16)
    for precision, (a, b), own, theirs in [
        ("int8", codes, "int64", "int32"),
        ("bf16", floats, "float32", "float32"),
    ]:
        if not settings.wants(name := f"{n}^3 {precision}"):
            continue
        peer, peer_name = onednn_peer.matmul(a, b, theirs), "oneDNN"
        if peer is None:
            peer = onednn_peer.matmul(a.astype(theirs), b.astype(theirs), theirs)
            peer_name = "oneDNN in f32, having no bf16 on this processor"
        assert peer
        plan = es.plan("ik,kj->ij", a, b, out=np.zeros((n, n), own), precision=precision)
        checked_error(plan.run(), peer(), 0 if precision == "int8" else 1e-5, "einstream")
        sides = timed(settings, plan.run), {peer_name: timed(settings, peer)}
        yield race(settings, *sides, 0).row(name, 0.95)
