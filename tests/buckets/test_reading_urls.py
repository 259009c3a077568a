"""Every format, written by its own library, is read from a bucket and from a web server."""

from pathlib import Path

import gguf
import h5py
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import xarray
import zarr

import einstream as es
import einstream.xarray
from references import assert_close, sample

SHAPE = (384, 512)


def zarr_array(values, **options):
    array = zarr.create_array("a.zarr", shape=values.shape, dtype=values.dtype, **options)
    array[...] = values
    return "a.zarr", ""


def zarr_group(values, zarr_format):
    group = zarr.create_group("a.zarr", zarr_format=zarr_format)
    group.create_group("g").create_array("x", data=values, chunks=(100, 200))
    group.create_array("other", data=np.arange(3))
    zarr.consolidate_metadata("a.zarr")
    return "a.zarr", ":/g/x"


def hdf5(values, libver=None, **options):
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.create_dataset("g/x", data=values, **options)
    return "a.h5", ":/g/x"


def netcdf(values, format):
    with netCDF4.Dataset("a.nc", "w", format=format) as file:
        file.createDimension("time", None)
        file.createDimension("place", values.shape[1])
        file.createVariable("x", values.dtype, ("time", "place"))[:] = values
    return "a.nc", ":x"


def npy(values):
    np.save("a.npy", values)
    return "a.npy", ""


def tensors(values):
    safetensors.numpy.save_file({"first": np.ones(5), "x": values}, "a.safetensors")
    return "a.safetensors", ":x"


def model(values):
    writer = gguf.GGUFWriter("a.gguf", "llama")
    writer.add_tensor("x", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return "a.gguf", ":x"


WRITERS = {
    "zarr 3": lambda values: zarr_array(values, chunks=(100, 200)),
    "zarr 2": lambda values: zarr_array(values, chunks=(100, 200), zarr_format=2),
    "raw zarr": lambda values: zarr_array(values, chunks=(384, 256), compressors=None),
    "sharded": lambda values: zarr_array(values, chunks=(50, 64), shards=(200, 256)),
    "consolidated 3": lambda values: zarr_group(values, 3),
    "consolidated 2": lambda values: zarr_group(values, 2),
    "hdf5": hdf5,
    "gzip hdf5": lambda values: hdf5(values, chunks=(16, 32), compression="gzip"),
    "latest hdf5": lambda values: hdf5(values, "latest", chunks=(16, 32)),
    "netcdf 4": lambda values: netcdf(values, "NETCDF4"),
    "netcdf 3": lambda values: netcdf(values, "NETCDF3_64BIT_OFFSET"),
    "npy": npy,
    "column-major npy": lambda values: npy(np.asfortranarray(values)),
    "safetensors": tensors,
    "gguf": model,
}

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(params=["bucket", "web"])
def publish(request):
    """A function that gives a local file's URL. It has the server that hears of it as `server`."""
    if request.param == "web":
        server = request.getfixturevalue("web")

        def publish(name):
            return f"{server.url}/{name}"
    else:
        request.getfixturevalue("reach")
        server = request.getfixturevalue("proxy")

        def publish(name):
            return request.getfixturevalue("bucket").upload(name)

    publish.server = server
    return publish


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_is_read_with_few_requests(rng, publish, kind):
    values = sample(rng, SHAPE, "float32")
    name, inner = WRITERS[kind](values)
    tensor = es.open(publish(name) + inner)
    assert len(publish.server.requests) <= 12
    np.testing.assert_array_equal(tensor.compute(), values)
    np.testing.assert_array_equal(tensor[90:310:3, 7:401].compute(), values[90:310:3, 7:401])
    assert_close(tensor.sum(axis=0).compute(memory="8MiB"), values.sum(axis=0, dtype="f8"), 1e-5)


@pytest.mark.parametrize("shards", [None, (200, 256)])
def test_absent_chunks_hold_the_fill_value(rng, publish, shards):
    array = zarr.create_array(
        "a.zarr", shape=SHAPE, dtype="f8", chunks=(50, 64), shards=shards, fill_value=7
    )
    array[60:120, 100:200] = sample(rng, (60, 100))
    np.testing.assert_array_equal(es.open(publish("a.zarr")).compute(), array[...])


@pytest.mark.parametrize("shards", [None, (1024, 768)])
@pytest.mark.parametrize("memory", ["16MiB", "256MiB"])
def test_chunks_that_are_decoded_in_pieces(rng, publish, shards, memory):
    values = sample(rng, (1100, 700))
    zarr.create_array("a.zarr", data=values, chunks=(512, 384), shards=shards)
    assert_close(es.einsum("ij->j", publish("a.zarr"), memory=memory), values.sum(axis=0))


def test_a_part_of_a_large_file_takes_few_bytes(rng, publish):
    values = sample(rng, (2000, 1000))
    np.save("a.npy", values)
    plan = es.open(publish("a.npy"))[1500:1510].plan()
    np.testing.assert_array_equal(plan.run(), values[1500:1510])
    assert values[1500:1510].nbytes <= plan.report["bytes_downloaded"] < values.nbytes / 50


def test_the_plan_and_the_report_count_what_the_server_sees(rng, publish):
    values = sample(rng, (1024, 1024))
    zarr_array(values, chunks=(128, 256), compressors=None)
    plan = es.plan("ij->j", publish("a.zarr"), memory="16MiB")
    assert "network" in repr(plan)
    assert plan.bytes_downloaded == values.nbytes
    publish.server.requests.clear()
    assert_close(plan.run(), values.sum(axis=0))
    seen = len(publish.server.requests)
    assert 32 <= plan.requests <= plan.report["requests"] <= seen <= plan.requests + 8
    assert values.nbytes <= plan.report["bytes_downloaded"] < 1.01 * values.nbytes


@pytest.mark.parametrize("keywords", [{}, {"rtol": 1e-5}], ids=["exact", "checked"])
def test_an_array_that_is_needed_again_is_downloaded_once(rng, publish, keywords):
    values = sample(rng, (1536, 1536))
    zarr_array(values, chunks=(256, 256), compressors=None)
    url = publish("a.zarr")
    plan = es.plan("ik,kj->ij", url, url, out="c.npy", memory="12MiB", **keywords)
    plan.run()
    assert_close(np.load("c.npy"), values @ values, 1e-5)
    assert plan.report["bytes_downloaded"] < 1.01 * values.nbytes


def test_a_pattern_joins_objects_in_natural_order(rng, bucket, reach):
    parts = [sample(rng, (3, 4)) for _ in range(11)]
    for number, part in enumerate(parts):
        np.save(f"part-{number}.npy", part)
        bucket.upload(f"part-{number}.npy")
    joined = es.open(f"{bucket.url}/part-*.npy", concat=0)
    np.testing.assert_array_equal(joined.compute(), np.concatenate(parts))


def test_names_with_spaces_and_accents(rng, publish):
    values = sample(rng, (5, 6))
    Path("année 1").mkdir()
    np.save("année 1/a+b=c.npy", values)
    np.testing.assert_array_equal(es.open(publish("année 1/a+b=c.npy")).compute(), values)


def test_a_file_url_is_a_path(rng, folder):
    values = sample(rng, (5, 6))
    np.save("a b.npy", values)
    es.einsum("ij->ji", (folder / "a b.npy").as_uri(), out=(folder / "c d.npy").as_uri())
    np.testing.assert_array_equal(np.load("c d.npy"), values.T)


def test_a_server_without_ranges_gives_small_files_only(rng, web):
    web.has_ranges = False
    values = sample(rng, SHAPE)
    np.save("small.npy", values)
    np.testing.assert_array_equal(es.open(f"{web.url}/small.npy").compute(), values)
    np.save("large.npy", np.zeros(3 << 20))
    with pytest.raises(OSError, match="does not send parts"):
        es.open(f"{web.url}/large.npy").compute()


def test_info_lists_a_groups_arrays(cli, rng, publish):
    zarr_group(sample(rng, SHAPE), 3)
    url = publish("a.zarr")
    found = {array["location"]: array["shape"] for array in cli.arrays(url)}
    assert found == {f"{url}:/g/x": list(SHAPE), f"{url}:/other": [3]}


def test_a_model_is_quantized_from_a_url(rng, publish):
    tensors(sample(rng, SHAPE, "float32"))
    quantizer = es.Quantizer("int8", per="axis:0")
    quantizer.write_model("a.safetensors", "local.safetensors")
    quantizer.write_model(publish("a.safetensors"), "q.safetensors")
    assert Path("q.safetensors").read_bytes() == Path("local.safetensors").read_bytes()
    found = es.open(publish("q.safetensors") + ":x").dequantize()
    np.testing.assert_array_equal(found, es.open("q.safetensors:x").dequantize())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["2.zarr", "3.zarr", "a.nc"])
def test_xarray_datasets(rng, publish, name):
    times = xarray.date_range("2020-01-01", periods=40)
    dataset = xarray.Dataset({"sst": (("time", "x"), sample(rng, (40, 30)))}, {"time": times})
    dataset.sst.encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -9999}
    if name == "a.nc":
        dataset.to_netcdf(name)
    else:
        with pytest.warns(UserWarning) if name == "3.zarr" else np.errstate():
            dataset.to_zarr(name, zarr_format=int(name[0]))
    expected = xarray.open_dataset(name).groupby("time.month").mean()
    found = einstream.xarray.open_dataset(publish(name))
    assert isinstance(found.sst.data, es.Array)
    xarray.testing.assert_allclose(found.groupby("time.month").mean().compute(), expected)


def test_xarray_is_not_given_classic_netcdf(publish):
    xarray.Dataset({"x": ("t", np.arange(3.0))}).to_netcdf("a.nc", format="NETCDF3_CLASSIC")
    with pytest.raises(es.Error, match="classic netCDF; open its variables"):
        einstream.xarray.open_dataset(publish("a.nc"))


def test_a_signature_is_not_passed_on_to_xarray(web):
    with pytest.raises(es.Error, match=r"absent\.nc") as caught:
        einstream.xarray.open_dataset(f"{web.url}/absent.nc?signature=hunter2")
    assert "hunter2" not in str(caught.value)


def test_xarray_joins_a_pattern_with_storage_options(rng, bucket, proxy):
    whole = xarray.Dataset({"sst": (("time", "x"), sample(rng, (9, 5)))}, {"time": np.arange(9)})
    for number in range(3):
        whole.isel(time=slice(3 * number, 3 * number + 3)).to_netcdf(f"{number}.nc")
        bucket.upload(f"{number}.nc")
    found = einstream.xarray.open_dataset(f"{bucket.url}/*.nc", storage_options=proxy.options)
    xarray.testing.assert_equal(found.compute(), whole)


@pytest.mark.parametrize("name", ["a.zarr", "a.nc"])
def test_the_chunks_of_a_packed_variable_are_asked_for_together(rng, publish, name):
    values = sample(rng, (64, 300, 1000), "float32")
    values[3, 5, 7] = np.nan
    dataset = xarray.Dataset({"sst": (("time", "y", "x"), values)})
    encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -9999}
    if name == "a.nc":
        dataset.to_netcdf(name, encoding={"sst": encoding | {"chunksizes": (1, 300, 1000)}})
    else:
        dataset.to_zarr(name, encoding={"sst": encoding | {"chunks": (1, 300, 1000)}})
    tensor = es.open(publish(name) + ":/sst")
    server = publish.server
    crowds = []
    server.fault_for = lambda _: crowds.append(len(server.unanswered))
    server.delay = 0.1
    found = tensor.compute(memory="1GiB", threads=1)
    np.testing.assert_allclose(found, xarray.open_dataset(name).sst, rtol=1e-12)
    # One chunk at a time on each of eight threads would take eight rounds.
    assert len(crowds) / max(crowds) < 4
