"""Zarr, npz, safetensors, netCDF and HDF5's plugin filters, against their own libraries."""

import json
import os

import h5py
import hdf5plugin
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import zarr
from zarr import codecs

from references import assert_close, folder_contents, sample

SHAPE = (61, 47, 30)
CHUNKS = (20, 16, 30)


def read_back(cli, location, *options):
    cli.run("convert", location, "copy.npy", "--overwrite", "--memory", "3MiB", *options)
    return np.load("copy.npy")


def smooth(rng, dtype="float64"):
    """Values that compress, so that codecs do not store them plain."""
    return (rng.integers(0, 50, SHAPE) / 4).astype(dtype)


ZARR_3 = {
    "plain": {"compressors": None},
    "zstd": {},
    "gzip and crc": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [codecs.TransposeCodec(order=(2, 0, 1))], "compressors": None},
    "sharded": {"shards": (40, 32, 30)},
    "index first": {"shards": {"shape": (40, 32, 30), "index_location": "start"}},
    "dotted keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
} | {
    f"blosc {name} {shuffle}": {"compressors": codecs.BloscCodec(cname=name, shuffle=shuffle)}
    for name in ["zstd", "lz4", "zlib", "blosclz"]
    for shuffle in ["shuffle", "bitshuffle"]
}
ZARR_2 = {
    f"version 2, {name}": {"zarr_format": 2, **options}
    for name, options in {
        "zlib": {"compressors": numcodecs.Zlib()},
        "lz4": {"compressors": numcodecs.LZ4()},
        "blosc": {"compressors": numcodecs.Blosc("zstd"), "order": "F"},
        "nested": {"compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    }.items()
}


@pytest.mark.parametrize("fill", [0, 7.5])
@pytest.mark.parametrize("name", ZARR_3 | ZARR_2)
def test_reading_zarr(cli, rng, name, fill):
    options = (ZARR_3 | ZARR_2)[name]
    array = zarr.create_array(
        "a.zarr", name="g/x", shape=SHAPE, chunks=CHUNKS, dtype="f8", fill_value=fill, **options
    )
    array[20:, :20] = smooth(rng)[20:, :20]
    np.testing.assert_array_equal(read_back(cli, "a.zarr"), array[...])
    total = json.loads(cli.run("einsum", "ijk->j", "a.zarr:/g/x"))
    assert_close(np.array(total), array[...].sum((0, 2)))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float16", "float32", "complex128"])
@pytest.mark.parametrize(
    "options", [[], ["--compress"], ["--compress", "gzip", "--chunks", "7,9,11"], ["--order", "F"]]
)
def test_writing_zarr(cli, rng, dtype, options):
    np.save("a.npy", values := sample(rng, SHAPE, dtype))
    cli.run("convert", "a.npy", "b.zarr:/g/x", "--memory", "8MiB", *options)
    np.testing.assert_array_equal(zarr.open_group("b.zarr")["g/x"][...], values, strict=True)
    assert sorted(os.listdir()) == ["a.npy", "b.zarr"]


@pytest.mark.parametrize("out", ["c.zarr:/C", "c.safetensors:C"])
def test_replacing_and_adding_to_one_array_among_others(cli, rng, out):
    np.save("a.npy", a := sample(rng, (9, 9)))
    other = out.replace(out[-1], "other")
    cli.run("convert", "a.npy", other, "--dtype", "f32")
    cli.run("convert", "a.npy", out)
    assert "exists" in cli.refusal("convert", "a.npy", out)
    cli.run("einsum", "ij->ji", out, "-o", out, "--overwrite")
    cli.run("einsum", "ij", "a.npy", "-o", out, "--beta", "0.5")
    path = out.split(":")[0]
    arrays = zarr.open_group(path) if "zarr" in out else safetensors.numpy.load_file(path)
    assert_close(arrays["C"][...], a + 0.5 * a.T)
    np.testing.assert_array_equal(arrays["other"][...], a.astype("f4"))


def test_an_unsupported_codec_is_named(cli):
    zarr.create_array("a.zarr", data=np.ones(4), zarr_format=2, compressors=numcodecs.LZMA())
    assert "lzma" in cli.refusal("info", "a.zarr")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(cli, rng, save):
    arrays = {"a": smooth(rng), "b": np.asfortranarray(smooth(rng, ">f4"))}
    save("both.npz", **arrays)
    for name, values in arrays.items():
        np.testing.assert_array_equal(read_back(cli, f"both.npz:{name}"), values)
    assert "a, b" in cli.refusal("einsum", "ijk->", "both.npz")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_code_of_a_narrow_float_in_a_sharded_model(cli, dtype):
    size = np.dtype(getattr(ml_dtypes, dtype)).itemsize
    values = np.arange(256**size).astype(f"u{size}").view(getattr(ml_dtypes, dtype))
    safetensors.numpy.save_file({"w": values, "b": np.ones(3)}, "part-1.safetensors")
    with open("model.safetensors.index.json", "w") as file:
        json.dump({"weight_map": {"w": "part-1.safetensors"}}, file)
    found = read_back(cli, "model.safetensors.index.json:w", "--dtype", "f32")
    np.testing.assert_array_equal(found, values.astype("f4"))


@pytest.mark.parametrize(
    "options",
    [hdf5plugin.Zstd(), hdf5plugin.LZ4(), hdf5plugin.Blosc("zstd"), hdf5plugin.Blosc("lz4")],
    ids=["zstd", "lz4", "blosc zstd", "blosc lz4"],
)
@pytest.mark.parametrize("extra", [{}, {"shuffle": True, "fletcher32": True}], ids=str)
def test_hdf5_plugin_filters(cli, rng, options, extra):
    # If netCDF4 was imported first, h5py has found its Blosc, which belongs to another libhdf5.
    hdf5plugin.register(force=True)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("A", data=(values := smooth(rng)), chunks=CHUNKS, **options, **extra)
    np.testing.assert_array_equal(read_back(cli, "a.h5"), values)


def assert_zstd(dataset, values):
    pipeline = dataset.id.get_create_plist()
    filters = [pipeline.get_filter(number)[0] for number in range(pipeline.get_nfilters())]
    assert filters[-1] == hdf5plugin.Zstd.filter_id
    assert dataset.id.get_storage_size() < values.nbytes / 2
    np.testing.assert_array_equal(dataset[...], values, strict=True)


@pytest.mark.parametrize("chunks", [[], ["--chunks", "20,16,30"]], ids=["own chunks", "ragged"])
@pytest.mark.parametrize("libver", [None, "earliest", "latest"], ids=["new", "earliest", "latest"])
def test_zstd_is_written_to_hdf5(cli, rng, libver, chunks):
    np.save("a.npy", values := smooth(rng))
    others = {"plain": smooth(rng), "packed": smooth(rng)} if libver else {}
    if libver:
        with h5py.File("b.h5", "w", libver=libver) as file:
            file["plain"] = others["plain"]
            file.create_dataset("packed", data=others["packed"], **hdf5plugin.Zstd())

    def check(expected):
        with h5py.File("b.h5", "r") as file:
            assert set(file) == {"B", *others}
            assert_zstd(file["B"], expected)
            for name, other in others.items():
                np.testing.assert_array_equal(file[name], other)

    cli.run("convert", "a.npy", "b.h5:B", "--compress", "zstd", *chunks)
    check(values)
    cli.einsum("ijk->ijk", "a.npy", "-o", "b.h5:B", "--beta", 2)
    check(3 * values)
    for name, flags in {"later": [], "later zstd": ["--compress", "zstd"]}.items():
        cli.run("convert", "a.npy", f"b.h5:{name}", *flags)
        others[name] = values
        check(3 * values)
    np.testing.assert_array_equal(read_back(cli, "b.h5:B"), 3 * values)

    with h5py.File("b.h5", "r+") as file:
        file["B"][...] = values
    check(values)


def test_beta_onto_the_zstd_of_hdf5plugin(cli, rng):
    np.save("a.npy", values := smooth(rng))
    with h5py.File("b.h5", "w") as file:
        file.create_dataset("B", data=values, chunks=CHUNKS, **hdf5plugin.Zstd())
    cli.einsum("ijk->ijk", "a.npy", "-o", "b.h5:B", "--beta", 1)
    with h5py.File("b.h5", "r") as file:
        assert_zstd(file["B"], 2 * values)


def test_netcdf_is_unpacked_unless_raw(cli):
    codes = np.array([[3, -7, 99], [99, 0, 12]], "int16")
    with h5py.File("a.nc", "w") as file:
        file["t"] = codes
        attributes = {"scale_factor": 0.25, "add_offset": 200.0, "_FillValue": np.int16(99)}
        file["t"].attrs.update(attributes | {"_Netcdf4Dimid": 0})
    expected = np.where(codes == 99, np.nan, codes * 0.25 + 200)
    np.testing.assert_array_equal(read_back(cli, "a.nc"), expected, strict=True)
    np.testing.assert_array_equal(read_back(cli, "a.nc", "--raw"), codes, strict=True)


@pytest.mark.parametrize("out", ["b.h5", "b.zarr"])
def test_dropping_small_chunks_makes_a_product_sparse(cli, rng, out):
    n, chunk = 1024, 128
    is_large = np.kron(rng.random((8, 8)) < 0.15, np.ones((chunk, chunk))) > 0
    np.save("a.npy", values := sample(rng, (n, n)) * np.where(is_large, 1, 1e-9))
    cli.run("convert", "a.npy", out, "--chunks", "128,128", "--drop-below", "1e-3")
    assert cli.arrays(out)[0]["stored_share"] == is_large.mean()

    options = ["--chunks", "128,128", "--report", "run.json"]
    cli.run("einsum", "ik,kj->ij", out, out, "-o", "c" + out, *options)
    kept = values * is_large
    assert_close(read_back(cli, "c" + out), kept @ kept)
    assert cli.arrays("c" + out)[0]["stored_share"] == ((is_large * 1.0) @ is_large > 0).mean()
    with open("run.json") as file:
        assert json.load(file)["flops"] < 0.15 * 2 * n**3


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.h5", "a.zarr"])
def test_damage_is_an_error_and_never_a_panic(cli, rng, name):
    values = smooth(rng)[:9, :8, :7]
    if name == "a.npz":
        np.savez_compressed(name, values)
    elif name == "a.zarr":
        blosc = codecs.BloscCodec(cname="zstd")
        zarr.create_array(name, data=values, chunks=(5, 8, 7), shards=(10, 8, 7), compressors=blosc)
    else:
        np.save("source.npy", values)
        cli.run("convert", "source.npy", name, *(["--chunks", "3,3,3"] if name == "a.h5" else []))
    files = [name] if os.path.isfile(name) else [f"{name}/zarr.json", f"{name}/c/0/0/0"]
    refusals = 0
    for round_ in range(60):
        with open(files[round_ % len(files)], "r+b") as file:
            whole = file.read()
            damaged = bytearray(whole[: rng.integers(len(whole))] if round_ % 5 == 0 else whole)
            for at in rng.integers(0, min(len(whole), 1500), 3):
                damaged[at : at + 1] = rng.bytes(1)
            file.seek(0), file.write(damaged), file.truncate(), file.flush()
            before = folder_contents(".")
            done = cli.attempt("einsum", "ijk->", name, "--memory", "16MiB")
            assert done.returncode in (0, 2) and "panicked" not in done.stderr, done.stderr
            assert folder_contents(".") == before
            refusals += done.returncode == 2
            file.seek(0), file.write(whole), file.truncate()
    assert refusals >= 12
