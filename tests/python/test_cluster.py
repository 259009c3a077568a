"""Jobs on a Dask cluster of processes, on loopback."""

import os
import pickle
import signal
from pathlib import Path

import dask.array as da
import distributed
import numpy as np
import pytest

import einstream as es
from references import assert_close, sample

PRODUCT = ("ik,kj->ij", "a.npy", "b.npy")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GiB"}
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    folder = tmp_path_factory.mktemp("cluster")
    with (
        distributed.LocalCluster(**options, local_directory=folder) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def exact(rng):
    a, b = sample(rng, (700, 600)), sample(rng, (600, 800))
    np.save("a.npy", a)
    np.save("b.npy", b)
    return a @ b


def test_a_product_with_one_report(client, exact):
    plan = es.plan(*PRODUCT, out="c.zarr", client=client, memory="8MiB", rtol=1e-9)
    assert_close(np.asarray(plan.run()), exact)
    assert plan.report["shards"] == 2
    assert plan.report["flops"] >= 2 * 700 * 600 * 800
    assert plan.report["peak_memory"] <= 8 << 20
    assert plan.report["error_estimate"] < 1e-9
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "c.zarr"]
    with pytest.raises(FileExistsError):
        plan.run()
    es.einsum(*PRODUCT, out="c.zarr", client=client, rtol=1e-9, resume=True)


def test_beta_applies_once_a_call(client, exact):
    es.einsum(*PRODUCT, out="c.h5:/c")
    for resume, times in [(False, 2), (False, 3), (True, 3)]:
        found = es.einsum(*PRODUCT, out="c.h5:/c", beta=1, client=client, resume=resume)
        assert_close(np.asarray(found), times * exact)


def test_operands_that_are_in_no_file(client, rng):
    a, b, c = sample(rng, (300, 200)), sample(rng, (200, 50)), sample(rng, (50,))
    operands = da.from_array(a, ((100, 150, 50), 70)) * 2, [0, 1], b, [1, 2], es.open(c) + 1, [2]
    assert_close(es.einsum(*operands, [0], client=client, shards=3), 2 * a @ b @ (c + 1))
    assert os.listdir() == []


def test_dask_arrays_without_a_client(rng):
    a = sample(rng, (300, 200))
    assert_close(es.einsum("ij,kj->ik", da.from_array(a, 64) + 1, a), (a + 1) @ a.T)
    assert_close(
        (es.open(a) @ a.T).to_dask(100).sum(0).compute(scheduler="threads"), (a @ a.T).sum(0)
    )


def test_a_stored_tensor_goes_to_the_workers(client, exact):
    tensor = es.einsum(*PRODUCT, out="c.h5:/c", chunks=(100, 100))
    assert_close(client.compute(tensor.to_dask().sum(axis=1), sync=True), exact.sum(axis=1))
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(tensor + 1)


def test_a_warning_and_an_error_come_back(client):
    with pytest.warns(es.AccuracyWarning):
        es.einsum("i->", np.repeat([1e20, 1, -1e20], 3000), rtol=1e-6, client=client)
    with pytest.raises(MemoryError):
        es.einsum("i->", np.ones(90000), memory=10, client=client)
    assert os.listdir() == []


@pytest.mark.parametrize("fault", ["kill", "write"])
def test_a_fault_leaves_the_same_bits(client, rng, fault):
    options = {"client": client, "shards": 2, "backend": "scalar", "memory": "8MiB"}
    a, b = sample(rng, (1500, 1500)), sample(rng, (1500, 1500))
    np.save("a.npy", a)
    np.save("b.npy", b)
    undisturbed = np.asarray(es.einsum(*PRODUCT, out="first.zarr", **options))
    happened = Path("happened").absolute()

    def sabotage():
        """The first shard to report progress meets the fault, while it runs."""
        import resource

        from einstream import _progress

        limit, show, close = resource.RLIMIT_FSIZE, _progress.Bar.show, _progress.Bar.close
        before = resource.getrlimit(limit)

        def strike(*_):
            _progress.Bar.show = show
            if not happened.exists():
                happened.touch()
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                resource.setrlimit(limit, (1000, before[1]))

        def recover(_):
            _progress.Bar.close = close
            resource.setrlimit(limit, before)

        _progress.Bar.show, _progress.Bar.close = strike, recover

    client.wait_for_workers(2)
    client.run(sabotage)
    found = es.einsum(*PRODUCT, out="second.zarr", **options)
    assert happened.exists()
    np.testing.assert_array_equal(np.asarray(found), undisturbed)
    assert_close(undisturbed, a @ b)


def test_a_sum_of_integers_is_rounded_once():
    np.save("a.npy", np.repeat([2049, 0, -2048, 0], [1, 4999, 1, 4999]))
    total = es.open("a.npy").sum().astype("float16")
    results = [total.compute("c.zarr", shard=(index, 2)) for index in range(2)]
    assert float(results[-1]) == 1
