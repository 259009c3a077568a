"""Results in buckets, as zarr-python and numpy read them."""

import json
import threading

import numpy as np
import pytest
import xarray
import zarr

import einstream as es
from references import assert_close, sample

pytestmark = pytest.mark.usefixtures("reach")

SHAPE = (330, 410)

LAYOUTS = {
    "plain": {},
    "chunked": {"chunks": (100, 128)},
    "compressed": {"chunks": (100, 128), "compress": True},
    "sharded": {"chunks": (50, 64), "shard_shape": (200, 256), "compress": True},
}


@pytest.fixture
def stored(bucket, tmp_path_factory):
    """A function that opens what the bucket now holds under a name, with its format's library."""

    def load(name, inner=""):
        path = bucket.download(name, tmp_path_factory.mktemp("copy"))
        return np.load(path) if name.endswith(".npy") else zarr.open(path, path=inner, mode="r")

    return load


def leftovers(bucket):
    """The hidden objects, but for the receipts that say which job wrote an output."""
    keys = bucket.keys()
    return [key for key in keys if ".einstream" in key and "-receipts" not in key]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zarr(rng, bucket, stored, layout):
    a, b = sample(rng, (SHAPE[0], 50)), sample(rng, (50, SHAPE[1]))
    plan = es.plan("ik,kj->ij", a, b, out=f"{bucket.url}/c.zarr", memory="8MiB", **LAYOUTS[layout])
    assert_close(plan.run().compute(), a @ b)
    array = stored("c.zarr")
    assert_close(array[...], a @ b)
    assert array.shards == LAYOUTS[layout].get("shard_shape")
    assert plan.report["bytes_uploaded"] > 0.9 * array.nbytes
    assert not leftovers(bucket)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int16", "bool"])
@pytest.mark.parametrize("compress", [False, "gzip", "zstd"])
def test_local_shards(rng, dtype, compress):
    values = sample(rng, (33, 41, 7), dtype)
    values[:10] = 0
    options = {"chunks": (5, 8, 7), "shard_shape": (10, 24, 7), "compress": compress}
    es.open(values).compute("c.zarr", **options)
    assert zarr.open("c.zarr").shards == (10, 24, 7)
    np.testing.assert_array_equal(zarr.open("c.zarr")[...], values)


def test_shards_must_hold_whole_chunks_of_zarr(rng):
    tensor = es.open(sample(rng, SHAPE))
    for out, shard_shape in [("c.zarr", (15, 20)), ("c.zarr", (20,)), ("c.h5", (20, 20))]:
        with pytest.raises(ValueError, match="shard"):
            tensor.compute(out, chunks=(10, 10), shard_shape=shard_shape)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), SHAPE, (1500, 1500)])
@pytest.mark.parametrize("name", ["c.npy", "c.zarr"])
def test_any_shape_is_written_and_replaced(rng, bucket, stored, shape, name):
    for overwrite in (False, True):
        values = sample(rng, shape)
        es.open(values).compute(f"{bucket.url}/{name}", overwrite=overwrite, memory="32MiB")
        np.testing.assert_array_equal(stored(name)[...], values)
        assert not leftovers(bucket)


def test_a_column_major_npy(rng, bucket, stored):
    values = sample(rng, (30, 40, 50))
    es.open(values).compute(f"{bucket.url}/c.npy", order="F")
    assert stored("c.npy").flags.f_contiguous
    np.testing.assert_array_equal(stored("c.npy"), values)


@pytest.mark.parametrize("name", ["c.zarr", "c.npy", "g.zarr:/x"])
def test_what_exists_is_kept_unless_the_user_says(rng, bucket, name):
    values = sample(rng, SHAPE)
    es.open(values).compute(f"{bucket.url}/{name}")
    with pytest.raises(FileExistsError, match="overwrite"):
        es.open(-values).compute(f"{bucket.url}/{name}")
    np.testing.assert_array_equal(es.open(f"{bucket.url}/{name}").compute(), values)


def test_objects_that_are_no_array_are_never_replaced(bucket):
    bucket.put("c.zarr/thesis.tex", b"years of work")
    with pytest.raises(es.Error, match="c.zarr"):
        es.open(np.ones(3)).compute(f"{bucket.url}/c.zarr", overwrite=True)
    assert bucket.get("c.zarr/thesis.tex") == b"years of work"


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_variable_joins_a_dataset(rng, bucket, tmp_path_factory, zarr_format):
    values = sample(rng, SHAPE)
    xarray.Dataset({"a": (("y", "x"), values)}).to_zarr("d.zarr", zarr_format=zarr_format)
    url = bucket.upload("d.zarr")
    for factor in (2, 3):
        (factor * es.open(f"{url}:/a")).compute(f"{url}:/b", dims=["y", "x"], overwrite=True)
        dataset = xarray.open_zarr(bucket.download("d.zarr", tmp_path_factory.mktemp("copy")))
        np.testing.assert_array_equal(dataset.a, values)
        np.testing.assert_array_equal(dataset.b, factor * values)


@pytest.mark.parametrize("layout", ["chunked", "sharded"])
def test_beta_adds_to_what_is_there(rng, bucket, stored, layout):
    values = sample(rng, SHAPE)
    es.open(values).compute(f"{bucket.url}/c.zarr", **LAYOUTS[layout])
    for times in (3, 7):
        es.open(values).compute(f"{bucket.url}/c.zarr", beta=2)
        assert_close(stored("c.zarr")[...], times * values)


@pytest.mark.parametrize("name", ["c.zarr", "c.npy"])
def test_an_array_may_replace_its_own_operand(rng, bucket, stored, name):
    values = sample(rng, (300, 300))
    url = f"{bucket.url}/{name}"
    es.open(values).compute(url)
    es.einsum("ij,jk->ik", url, url, out=url, overwrite=True)
    assert_close(stored(name)[...], values @ values)


@pytest.mark.parametrize("name", ["c.zarr", "c.npy"])
@pytest.mark.parametrize("exists", [False, True])
def test_before_every_write_a_reader_sees_one_whole_array(rng, bucket, proxy, stored, name, exists):
    old, new = sample(rng, (60, 60)), sample(rng, (60, 60))
    options = {"chunks": (30, 20)} if name == "c.zarr" else {}
    if exists:
        es.open(old).compute(f"{bucket.url}/{name}", **options)
    seen = []
    one_at_a_time = threading.Lock()

    def look(request=None):
        if request is None or request.method != "GET":
            with one_at_a_time:
                is_there = {name, f"{name}/zarr.json"} & set(bucket.keys())
                seen.append(stored(name)[...] if is_there else None)

    proxy.fault_for = look
    es.open(new).compute(f"{bucket.url}/{name}", overwrite=True, **options)
    look()
    before = sum(not np.array_equal(array, new) for array in seen)
    assert 0 < before < len(seen)
    assert all(np.array_equal(array, old if exists else None) for array in seen[:before])


@pytest.mark.parametrize("name", ["c.zarr", "c.npy"])
def test_a_run_that_fails_leaves_the_old_array(rng, bucket, stored, name):
    old = sample(rng, (2000, 500))
    es.open(old).compute(f"{bucket.url}/{name}")

    def fail_late(box):
        if box[0].stop == len(old):
            raise ZeroDivisionError
        return -old[box]

    with pytest.raises(ZeroDivisionError):
        failing = es.from_function(fail_late, old.shape, "float64", (100, 500))
        failing.compute(f"{bucket.url}/{name}", overwrite=True, memory="16MiB")
    np.testing.assert_array_equal(stored(name)[...], old)


def test_a_second_writer_is_turned_away(cli, rng, bucket, stored):
    values = sample(rng, SHAPE)
    np.save("a.npy", values)
    refusals = []

    def compete(box):
        refusals.append(cli.attempt("convert", "a.npy", f"{bucket.url}/c.zarr", "--overwrite"))
        return -values[box]

    es.from_function(compete, SHAPE, "float64").compute(f"{bucket.url}/c.zarr")
    assert all("another run" in done.stderr and done.returncode for done in refusals)
    np.testing.assert_array_equal(stored("c.zarr")[...], -values)


@pytest.mark.parametrize("name", ["c.zarr", "c.npy"])
def test_shards_meet_in_the_bucket_alone(cli, rng, bucket, stored, tmp_path_factory, name):
    a, b = sample(rng, (700, 300)), sample(rng, (300, 800))
    np.save("a.npy", a)
    np.save("b.npy", b)
    out = f"{bucket.url}/{name}"
    job = ["einsum", "ik,kj->ij", bucket.upload("a.npy"), bucket.upload("b.npy"), "-o", out]
    for index in (2, 0):
        cli.run(*job, "--shard", f"{index}/3", cwd=tmp_path_factory.mktemp("machine"))
    unfinished = json.loads(cli.run("info", out, "--json"))
    assert not unfinished["arrays"]
    assert unfinished["unfinished"] == [{"shards": 3, "missing_shards": [1]}]
    cli.run(*job, "--shard", "1/3", cwd=tmp_path_factory.mktemp("machine"))
    assert_close(stored(name)[...], a @ b)
    assert not leftovers(bucket)


def test_shards_of_a_sum_are_added_up(rng, bucket, stored):
    values = sample(rng, (2000, 600))
    zarr.create_array("a.zarr", data=values, chunks=(250, 600))
    url = bucket.upload("a.zarr")
    results = [
        es.einsum("ij,ij->", url, url, out=f"{bucket.url}/s.zarr", shard=(at, 3)) for at in range(3)
    ]
    assert results[:2] == [None, None]
    assert_close(stored("s.zarr")[...], (values**2).sum())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"out": "{bucket}/c.h5"}, r"\.zarr"),
        ({"out": "{web}/c.zarr"}, "only read"),
        ({"report": "{bucket}/r.json"}, "local file"),
        ({"scratch": "{bucket}/scratch"}, "folder on a disk"),
    ],
)
def test_what_cannot_be_written_is_refused(bucket, web, keywords, message):
    given = {key: text.format(bucket=bucket.url, web=web.url) for key, text in keywords.items()}
    with pytest.raises(ValueError, match=message):
        es.einsum("i->i", np.ones(3), **given)
    assert not bucket.keys()
