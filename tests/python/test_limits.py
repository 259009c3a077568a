"""What grows with a graph, a header or an array's empty space stays within the budget, or is refused."""

import os
import signal

import h5py
import numpy as np
import pytest
import zarr

import einstream as es
from references import MIB, assert_close, least_budget

SIDE = 10**6


def test_a_long_graph_counts_against_the_budget(python):
    if not os.path.exists("/proc/self/status"):
        pytest.skip("this system does not tell a process its peak size")
    script = """
        import re, numpy as np, einstream as es
        def size(key):
            return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        x = es.open(np.ones((4000, 8, 8)))
        total = sum(x[i] @ x[i].T for i in range(4000))
        before = size("VmRSS")
        try:
            total.compute(memory="16MiB")
        except MemoryError as refusal:
            budget = int(re.search(r"needs\\D*(\\d+)MiB", str(refusal))[1]) << 20
        print(size("VmHWM") - before, total.compute(memory=budget)[0, 0], size("VmHWM") - before, budget)
    """
    refused, value, computed, budget = map(float, python(script).split())
    assert refused < 32 * MIB
    assert value == 32000
    assert computed < budget / 2


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_convolution_stays_within_the_configured_budget(python, precision):
    if not os.path.exists("/proc/self/status"):
        pytest.skip("this system does not tell a process its peak size")
    script = f"""
        import re, numpy as np, einstream as es
        def size(key):
            return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        images, filters = np.ones((256, 16, 64, 64)), np.ones((16, 16, 1, 1))
        es.config(memory="16MiB")
        before = size("VmRSS")
        result = es.conv2d(images, filters, precision={precision!r})
        print(size("VmHWM") - before - result.nbytes, result.min(), result.max())
    """
    allocated, least, greatest = map(float, python(script).split())
    assert allocated < 24 * MIB
    assert least == greatest == pytest.approx(16)


@pytest.mark.parametrize("seed", range(24))
def test_the_budget_that_is_named_is_enough(rng, seed):
    side = int(rng.integers(50, 300))
    a = rng.random((int(rng.choice([side, 3000])), side))
    np.save("a.npy", a)
    options = {
        "out": str(rng.choice(["c.npy", "c.h5", "c.zarr"])),
        "rtol": [None, 1e-3, 1e-9][seed % 3],
    }
    options["compress"] = "npy" not in options["out"] and seed % 2 == 1 and "zstd"
    shards = [None] if seed % 4 < 2 else [(index, 3) for index in range(3)]
    job = ("ki,kj->ij", "a.npy", "a.npy")
    with pytest.raises(MemoryError) as refusal:
        es.einsum(*job, memory=1024, shard=shards[0], **options)
    assert os.listdir() == ["a.npy"]
    for shard in shards:
        found = es.einsum(*job, memory=least_budget(str(refusal.value)), shard=shard, **options)
    assert_close(found, a.T @ a, 1e-3)


@pytest.mark.parametrize("side", [100, 300, 2000])
def test_the_budget_that_is_named_has_room_for_the_result(side):
    a = np.ones((side, 20))
    with pytest.raises(MemoryError) as refusal:
        es.einsum("ik,jk->ij", a, a, memory=1024)
    assert (es.einsum("ik,jk->ij", a, a, memory=least_budget(str(refusal.value))) == 20).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_job_of_years_warns_before_it_starts():
    def never(box):
        raise AssertionError

    vast = es.from_function(never, (10**7, 10**7), "f8")
    with pytest.raises(RuntimeWarning, match="years"):
        (vast @ vast).max().compute()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timers")
@pytest.mark.parametrize("options", [{}, {"out": "c.npy", "shard": (0, 2)}])
def test_a_signal_stops_planning(options):
    """The search for this network's order is long. Had it ended, the order would be in the cache."""
    side = 14
    bond = {key: at for at, key in enumerate(np.ndindex(side, side, 2))}
    arguments = []
    for i, j in np.ndindex(side, side):
        ends = [(i, j, 0), (i, j, 1), ((i + 1) % side, j, 0), (i, (j + 1) % side, 1)]
        arguments += [np.ones((3,) * 4), [bond[end] for end in ends]]

    def stop(*_):
        raise KeyboardInterrupt

    def orders():
        return sum(len(names) for _, _, names in os.walk(os.environ["XDG_CACHE_HOME"]))

    tensor, before = es.einsum(*arguments, [], lazy=True), orders()
    handler = signal.signal(signal.SIGVTALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            tensor.plan(**options)
    finally:
        signal.signal(signal.SIGVTALRM, handler)
    assert orders() == before


@pytest.fixture(params=["a.h5", "a.zarr"])
def vast(request, rng):
    """A matrix of 10⁸ chunks, and the five that are stored, by their corners."""
    corners = 100 * rng.choice(SIDE // 100, (5, 2), replace=False)
    corners[0] = SIDE - 100
    blocks = {tuple(corner): rng.standard_normal((100, 100)) for corner in corners}
    described = {"shape": (SIDE, SIDE), "dtype": "f8", "chunks": (100, 100)}
    with h5py.File("a.h5", "w") as file:
        arrays = [file.create_dataset("x", **described), zarr.create_array("a.zarr", **described)]
        for array in arrays:
            for (row, column), block in blocks.items():
                array[row : row + 100, column : column + 100] = block
    return es.open(request.param), blocks


def test_absent_chunks_are_passed_over_together(vast):
    """Were they met one by one, this would take hours."""
    tensor, blocks = vast
    stored = np.array(list(blocks.values()))
    assert_close(tensor.sum().compute(memory="64MiB"), stored.sum())
    assert_close(tensor.norm().compute(memory="64MiB"), np.linalg.norm(stored.ravel()))
    assert tensor.max().compute(memory="64MiB") == stored.max()
    assert abs(tensor).min().compute(memory="64MiB") == 0

    sums = np.zeros(SIDE)
    for (row, _), block in blocks.items():
        sums[row : row + 100] += block.sum(1)
    assert_close((tensor @ np.ones(SIDE)).compute(memory="64MiB"), sums)

    for index in range(2):
        (2 * tensor.T).compute("turned.zarr", chunks=(100, 100), memory="64MiB", shard=(index, 2))
    turned = zarr.open_array("turned.zarr")
    for (row, column), block in blocks.items():
        np.testing.assert_array_equal(turned[column : column + 100, row : row + 100], 2 * block.T)
    assert sum(len(names) for _, _, names in os.walk("turned.zarr/c")) == len(blocks)
