"""With failing requests and with kills, a result has the bits of a calm run."""

import itertools
import os
import signal
import subprocess
import threading

import dask.array as da
import distributed
import numpy as np
import pytest
import zarr

import einstream as es
from command import TIMEOUT_SECONDS
from references import assert_close, sample

SIDE = 1024
FAULTY_SHARE = 0.05
# Stalls are then soon over. A slow answer that passes for one is only tried again.
READ_TIMEOUT_SECONDS = 0.3

LEAST_CHUNK_BYTES = 50_000

OUTPUTS = {
    "zarr": ("c.zarr", "--chunks", "128,128"),
    "sharded": ("c.zarr", "--chunks", "64,64", "--shard-shape", "128,256", "--compress", "zstd"),
    "npy": ("c.npy",),
}


class Product:
    """A product of two arrays in a bucket, written over an older array there."""

    def __init__(self, cli, rng, bucket, tmp_path_factory, kind):
        self.cli = cli
        self.bucket = bucket
        self.new_folder = lambda: tmp_path_factory.mktemp("machine")
        self.name, *layout = OUTPUTS[kind]
        a, b = sample(rng, (SIDE, SIDE)), sample(rng, (SIDE, SIDE))
        zarr.create_array("a.zarr", data=a, chunks=(64, 128), shards=(256, 512))
        zarr.create_array("b.zarr", data=b, chunks=(128, 128))
        self.out = f"{bucket.url}/{self.name}"
        self.line = ["einsum", "ik,kj->ij", bucket.upload("a.zarr"), bucket.upload("b.zarr")]
        self.line += ["-o", self.out, *layout, "--overwrite", "--memory", "14MiB"]
        cli.run(*self.line)
        self.calm = self.stored()
        assert_close(self.calm, a @ b)
        self.old = sample(rng, (300, 200))

    def reset(self):
        es.open(self.old).compute(self.out, overwrite=True)

    def stored(self):
        path = self.bucket.download(self.name, self.new_folder())
        return np.load(path) if self.name.endswith(".npy") else zarr.open(path, mode="r")[...]


def kill_at_write(cli, line, proxy, number):
    """Kills a run at the request that is its `number`th to write. Says whether it got so far."""
    faults = proxy.fault_for
    writes = itertools.count()
    with subprocess.Popen(cli.line(*line), stderr=subprocess.PIPE) as process:

        def kill(request):
            if request.method in ("PUT", "POST", "DELETE") and next(writes) == number:
                process.kill()
            return faults(request)

        proxy.fault_for = kill
        assert process.wait(TIMEOUT_SECONDS) in (0, -signal.SIGKILL), process.stderr.read()
    proxy.fault_for = faults
    proxy.wait_until_idle()
    return process.returncode != 0


@pytest.fixture(params=OUTPUTS)
def product(request, cli, rng, bucket, reach, tmp_path_factory):
    product = Product(cli, rng, bucket, tmp_path_factory, request.param)
    reach(read_timeout=READ_TIMEOUT_SECONDS)
    return product


def test_faults_and_kills(product, proxy, rng):
    proxy.requests.clear()
    faults = proxy.fail_at_random(FAULTY_SHARE, int(rng.integers(1 << 30)))
    product.cli.run(*product.line)
    np.testing.assert_array_equal(product.stored(), product.calm)
    writes = sum(request.method == "PUT" for request in proxy.requests)
    kills = 0
    for share in (0.3, 0.7, 0.9):
        product.reset()
        kills += kill_at_write(product.cli, product.line, proxy, int(share * writes))
        found = product.stored()
        assert np.array_equal(found, product.old) or np.array_equal(found, product.calm)
        product.cli.run(*product.line, "--resume", cwd=product.new_folder())
        np.testing.assert_array_equal(product.stored(), product.calm)
    assert kills >= 2
    assert len(set(faults)) >= 5


@pytest.mark.parametrize("name", ["c.zarr", "c.npy"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_at_every_write_of_a_small_job(cli, rng, bucket, proxy, reach, name, exists):
    """Adding is done exactly once, however the first run ends."""
    values = sample(rng, (20, 20))
    np.save("a.npy", values)
    for number in itertools.count():
        out = f"{bucket.url}/{number}/{name}"
        if exists:
            es.open(values).compute(out)
        line = ["einsum", "ij->ij", "a.npy", "-o", out, *(["--beta", "1"] if exists else [])]
        was_killed = kill_at_write(cli, line, proxy, number)
        if exists or {f"{number}/{name}", f"{number}/{name}/zarr.json"} & set(bucket.keys()):
            found = es.open(out).compute()
            assert np.array_equal(found, values) or np.array_equal(found, (1 + exists) * values)
        cli.run(*line, "--resume")
        np.testing.assert_array_equal(es.open(out).compute(), (1 + exists) * values)
        if not was_killed:
            break
    assert number >= 4


@pytest.mark.parametrize("fault", ["lost", "cut", 500])
@pytest.mark.parametrize("name", ["c.zarr", "c.npy"])
def test_every_request_fails_once(rng, bucket, proxy, reach, name, fault):
    """A conditional put whose answer is lost must not pass for another run's."""
    values = sample(rng, (20, 20))
    has_failed = set()

    def alternate(request):
        attempt = (request.method, request.path, request.headers.get("range"))
        has_failed.symmetric_difference_update([attempt])
        return fault if attempt in has_failed else None

    proxy.fault_for = alternate
    es.open(values).compute(f"{bucket.url}/{name}")
    result = es.open(values).compute(f"{bucket.url}/{name}", beta=1)
    np.testing.assert_array_equal(result.compute(), 2 * values)


def test_a_resumed_run_reuses_tiles(product, proxy):
    """The server holds the later chunks back, and the run is killed a few counts of its lease later."""
    product.reset()
    sizes = []
    counts = threading.Semaphore(0)

    def hold_back(request):
        if request.method != "PUT":
            return None
        size = int(request.headers["content-length"])
        sizes.append(size)
        if sum(sizes) < 0.8 * product.calm.nbytes:
            return None
        if request.path.endswith("lease"):
            counts.release()
        return "stall" if size > LEAST_CHUNK_BYTES else None

    proxy.fault_for = hold_back
    with subprocess.Popen(product.cli.line(*product.line)) as process:
        # The journal is copied to the bucket after each count.
        has_counted = all(counts.acquire(timeout=60) for _ in range(2))
        process.kill()
    assert has_counted
    proxy.wait_until_idle()
    proxy.calm_down()
    np.testing.assert_array_equal(product.stored(), product.old)
    assert product.cli.report(*product.line[1:], "--resume")["tiles_reused"] > 0
    np.testing.assert_array_equal(product.stored(), product.calm)


@pytest.fixture
def client(tmp_path_factory):
    """Two workers, each in a working folder and with a temporary folder of its own."""
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GiB"}
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

    class Apart(distributed.WorkerPlugin):
        def setup(self, worker):
            os.chdir(worker.local_directory)
            os.environ["TMPDIR"] = worker.local_directory

    with (
        distributed.LocalCluster(
            **options, local_directory=tmp_path_factory.mktemp("cluster")
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.register_plugin(Apart())
        yield client


def test_a_cluster_with_only_a_bucket_loses_a_worker(rng, bucket, proxy, client):
    a, b = sample(rng, (SIDE, SIDE)), sample(rng, (SIDE, SIDE))
    zarr.create_array("a.zarr", data=a, chunks=(256, 256))
    np.save("b.npy", b)
    operands = ("ik,kj->ij", bucket.upload("a.zarr"), bucket.upload("b.npy"))
    victim = min(client.run(os.getpid).values())
    chunks = itertools.count()

    def kill_midway(request):
        if request.method == "PUT" and "c.zarr/c/" in request.path and next(chunks) == 12:
            os.kill(victim, signal.SIGKILL)

    proxy.fault_for = kill_midway
    keywords = {"storage_options": proxy.options, "chunks": (128, 128), "memory": "12MiB"}
    es.einsum(*operands, out=f"{bucket.url}/c.zarr", client=client, shards=4, **keywords)
    assert victim not in client.run(os.getpid).values()
    assert_close(zarr.open(bucket.download("c.zarr", "copy"), mode="r")[...], a @ b)

    # What is in no file goes through the bucket too, and is gone afterwards.
    proxy.calm_down()
    before = bucket.keys()
    lazy = da.from_array(b[:200, :50], chunks=100)
    keywords = {"storage_options": proxy.options, "scratch": f"{bucket.url}/scratch"}
    found = es.einsum("ik,kj->ij", a[:90, :200], lazy, client=client, **keywords)
    assert_close(found, a[:90, :200] @ b[:200, :50])
    assert bucket.keys() == before
