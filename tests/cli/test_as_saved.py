"""Files as other programs save them give those programs' values, or a message that names the cause."""

import contextlib
import itertools
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import hdf5plugin
import netCDF4
import numcodecs
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from zarr.codecs import numcodecs as wrapped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAN = np.nan


@pytest.fixture
def read(cli):
    def convert(location, **options):
        cli.run("convert", location, "read.npy", "--overwrite", **options)
        return np.load("read.npy")

    return convert


def assert_same(found, expected):
    np.testing.assert_array_equal(found, np.asarray(expected), strict=True)


def netcdf(kind="NETCDF4", **dimensions):
    file = netCDF4.Dataset("a.nc", "w", format=kind)
    for name, length in dimensions.items():
        file.createDimension(name, length)
    return file


# netCDF


def test_a_variable_has_the_length_of_its_unlimited_dimension(read):
    with netcdf(t=None, x=2) as file:
        file.createVariable("long", "f8", ("t", "x"))[:3] = np.ones((3, 2))
        file.createVariable("short", "f8", ("t", "x"), fill_value=-1.0)[0] = [5, 6]
        file.createGroup("g").createVariable("unwritten", "f4", ("x", "t"), fill_value=-1.0)
    assert_same(read("a.nc:short"), [[5, 6], [NAN, NAN], [NAN, NAN]])
    assert_same(read("a.nc:/g/unwritten"), np.full((2, 3), NAN, "f4"))


def test_dimensions_are_no_arrays(cli, read):
    values = np.arange(6.0).reshape(2, 3)
    with netcdf(x=3, y=2) as file:
        file.createVariable("x", "f8", ("y", "x"))[:] = values
    assert_same(read("a.nc:x"), values)
    assert_same(read("a.nc"), values)
    assert "dimension" in cli.refusal("einsum", "i->", "a.nc:y")


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("dtypes", [["i1"], ["i2"], ["i1", "f8", "i2"]])
def test_records_are_padded_unless_there_is_one_variable(read, rng, kind, dtypes):
    arrays = {f"v{dtype}": rng.integers(0, 99, (5, 3)).astype(dtype) for dtype in dtypes}
    with netcdf(kind, t=None, x=3) as file:
        for name, values in arrays.items():
            file.createVariable(name, values.dtype, ("t", "x"))[:5] = values
    for name, values in arrays.items():
        assert_same(read(f"a.nc:{name}"), values)


def test_records_that_were_not_counted(cli, read):
    with netcdf("NETCDF3_CLASSIC", t=None) as file:
        file.createVariable("v", "f4", ("t",))[:3] = [1, 2, 3]
    whole = Path("a.nc").read_bytes()
    Path("a.nc").write_bytes(whole[:4] + b"\xff" * 4 + whole[8:])
    assert_same(read("a.nc"), np.float32([1, 2, 3]))
    Path("a.nc").write_bytes(whole[:-2])
    assert "truncated" in cli.refusal("einsum", "i->", "a.nc")


def test_a_large_record_variable_is_written_in_tiles(cli, rng):
    values = rng.random((300, 70, 50))
    with netcdf("NETCDF3_64BIT_OFFSET", t=None, y=70, x=50, letters=3) as file:
        file.createVariable("name", "S1", ("t", "letters"))[:300] = np.full((300, 3), b"a")
        file.createVariable("v", "f8", ("t", "y", "x"))[:300] = values
    cli.einsum("tyx->txy", "a.nc:v", "-o", "a.nc:turned", "--memory", "1MiB", "--rtol", 1e-9)
    with netCDF4.Dataset("a.nc") as file:
        assert file["turned"].dimensions == ("t", "x", "y")
        assert_same(file["turned"][:].data, values.transpose(0, 2, 1))
        assert_same(file["v"][:].data, values)
        assert (file["name"][:] == b"a").all()
    assert "text" in cli.refusal("einsum", "ij->", "a.nc:name")
    assert "netCDF-3" in cli.refusal("einsum", "ijk->", "a.nc:v", "-o", "a.nc:n", "--dtype", "c64")


# Zarr

CODECS = {
    "shuffle": lambda kinds: kinds.Shuffle(elementsize=4),
    "fletcher32": lambda kinds: kinds.Fletcher32(),
    "adler32": lambda kinds: kinds.Adler32(),
    "zlib": lambda kinds: kinds.Zlib(level=1),
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "names", [["shuffle", "zlib", "fletcher32"], ["adler32", "zlib"], ["fletcher32", "shuffle"]]
)
@pytest.mark.parametrize("first", [None, "delta", "bitround"])
def test_zarr_codecs(read, rng, version, names, first):
    kinds = numcodecs if version == 2 else wrapped
    filters = {
        None: [],
        "delta": [kinds.Delta(dtype="<f4")],
        "bitround": [kinds.BitRound(keepbits=5)],
    }
    codecs = [CODECS[name](kinds) for name in names]
    options = {"filters": filters[first], "compressors": codecs}
    if version == 2:
        options = {"filters": filters[first] + codecs[:-1], "compressors": codecs[-1]}
    values = rng.random((9, 7), "f4")
    zarr.create_array("a.zarr", data=values, chunks=(4, 5), zarr_format=version, **options)
    assert_same(read("a.zarr"), zarr.open_array("a.zarr")[:])


@pytest.mark.parametrize("codec", [numcodecs.Fletcher32(), numcodecs.Adler32()])
def test_zarr_checksums_are_checked(cli, codec):
    zarr.create_array("a.zarr", data=np.arange(9.0), zarr_format=2, compressors=codec)
    chunk = bytearray(Path("a.zarr/0").read_bytes())
    chunk[20] ^= 1
    Path("a.zarr/0").write_bytes(chunk)
    assert "checksum" in cli.attempt("einsum", "i->", "a.zarr").stderr


@pytest.mark.parametrize(("written", "declared"), [("/", "."), (".", "/")])
def test_chunks_that_match_no_key_are_not_zeros(cli, written, declared):
    encoding = {"name": "v2", "separator": written}
    zarr.create_array(
        "a.zarr", data=np.ones((2, 2)), chunks=(1, 2), zarr_format=2, chunk_key_encoding=encoding
    )
    described = json.loads(Path("a.zarr/.zarray").read_text())
    Path("a.zarr/.zarray").write_text(json.dumps(described | {"dimension_separator": declared}))
    assert "separator" in cli.refusal("einsum", "ij->", "a.zarr")


def test_a_zip_store(read, rng):
    values = rng.random((8, 6))
    with zarr.storage.ZipStore("a.zip", mode="w") as store:
        zarr.create_array(store, data=values, chunks=(2, 3), shards=(4, 6))
    assert_same(read("a.zip"), values)


@pytest.mark.skipif(os.name != "posix", reason="this system has no modes")
def test_a_replaced_zarr_array_keeps_its_mode_and_attributes(cli):
    zarr.create_array("a.zarr", data=np.ones(3), attributes={"units": "K"}, dimension_names=["x"])
    os.chmod("a.zarr", 0o700)
    cli.einsum("i->i", "a.zarr", "-o", "a.zarr", "--alpha", 2, "--overwrite")
    array = zarr.open_array("a.zarr")
    assert (array[:].tolist(), dict(array.attrs)) == ([2, 2, 2], {"units": "K"})
    assert array.metadata.dimension_names == ("x",)
    assert os.stat("a.zarr").st_mode & 0o777 == 0o700


# HDF5


@pytest.mark.parametrize("compressor", ["none", "lz4", "zstd"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "c16"])
def test_bitshuffle(read, rng, compressor, dtype):
    values = rng.integers(0, 99, (77, 131)).astype(dtype)
    with h5py.File("a.h5", "w") as file:
        filters = hdf5plugin.Bitshuffle(cname=compressor)
        file.create_dataset("x", data=values, chunks=(71, 131), **filters)
    assert_same(read("a.h5"), values)


@pytest.mark.parametrize("compressor", ["deflate", "zstd", "lz4"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_filters_in_any_order_and_behind_a_virtual_dataset(read, rng, compressor, order):
    values = rng.integers(0, 9, 1000).astype("f8")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((300,))
    compress = {
        "deflate": lambda: settings.set_deflate(1),
        "zstd": lambda: settings.set_filter(hdf5plugin.ZSTD_ID, 0, (3,)),
        "lz4": lambda: settings.set_filter(hdf5plugin.LZ4_ID, 0, (0,)),
    }
    for step in order:
        [settings.set_shuffle, settings.set_fletcher32, compress[compressor]][step]()
    with h5py.File("s.h5", "w") as file:
        space = h5py.h5s.create_simple((1000,))
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F64LE, space, settings))[:] = (
            values
        )
    virtual("s.h5", 1000)
    assert_same(read("s.h5"), values)
    assert_same(read("v.h5"), values)


def virtual(source, length, path="v.h5"):
    layout = h5py.VirtualLayout((length,), "f8")
    layout[:] = h5py.VirtualSource(source, "x", (length + 1,))[:length]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("v", layout)


def test_a_short_or_missing_virtual_source_is_an_error(cli):
    virtual("s.h5", 3)
    assert "s.h5" in cli.refusal("einsum", "i->", "v.h5")
    with h5py.File("s.h5", "w") as file:
        file["x"] = [1.0, 2.0]
    assert "s.h5" in cli.refusal("einsum", "i->", "v.h5")


@pytest.mark.parametrize("way", ["symlink", "moved", "prefix", "working folder"])
def test_sources_are_found_where_libhdf5_finds_them(read, way):
    os.mkdir("data")
    with h5py.File("s.h5" if way == "working folder" else "data/s.h5", "w") as file:
        file["x"] = [1.0, 2.0, 3.0, 4.0]
    source = "/nowhere/s.h5" if way == "moved" else "s.h5"
    path = "v.h5" if way == "prefix" else "data/v.h5"
    virtual(source, 3, path)
    with h5py.File(path, "a") as file:
        file["link"] = h5py.ExternalLink(source, "x")
    if way == "symlink":
        os.symlink(path, path := "link.h5")
    prefixes = dict.fromkeys(["HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX"], "data")
    env = os.environ | (prefixes if way == "prefix" else {})
    assert_same(read(f"{path}:v", env=env), [1.0, 2.0, 3.0])
    assert_same(read(f"{path}:link", env=env), [1.0, 2.0, 3.0, 4.0])


@pytest.mark.skipif(not hasattr(h5py.h5t, "COMPLEX_IEEE_F64LE"), reason="libhdf5 is before 2.0")
def test_the_native_complex_type(read):
    values = np.array([1 + 2j, 3 - 4j])
    with h5py.File("a.h5", "w", libver="latest") as file:
        kind, space = h5py.h5t.COMPLEX_IEEE_F64LE, h5py.h5s.create_simple((2,))
        h5py.h5d.create(file.id, b"z", kind, space).write(space, space, values, mtype=kind)
    assert_same(read("a.h5"), values)


def test_an_empty_matrix_of_matlab(read):
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["e"] = np.uint64([0, 5])
        file["e"].attrs.update(MATLAB_class=np.bytes_("single"), MATLAB_empty=np.uint8(1))
    assert_same(read("a.mat:e"), np.zeros((5, 0), "f4"))


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "c8", "c16"])
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("is_written", [False, True])
def test_beta_adds_to_every_type(cli, dtype, shape, is_written):
    np.save("one.npy", np.ones(shape, dtype))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", shape, dtype, data=np.ones(shape, dtype) if is_written else None)
    cli.einsum("...->...", "one.npy", "-o", "a.h5:/x", "--beta", 1)
    with h5py.File("a.h5") as file:
        assert_same(file["x"][...], np.full(shape, 1 + is_written).astype(dtype))


@pytest.mark.parametrize("dtype", [">i2", ">f8", ">c8"])
@pytest.mark.parametrize("out", ["a.h5:/plain", "a.h5:/chunked", "a.zarr"])
def test_beta_keeps_the_byte_order(cli, rng, dtype, out):
    old, step = rng.integers(0, 99, (2, 300, 200)).astype(dtype)
    np.save("step.npy", step)
    with h5py.File("a.h5", "w") as file:
        file["plain"] = old
        file.create_dataset("chunked", data=old, chunks=(64, 64), compression="gzip")
    zarr.create_array("a.zarr", data=old, chunks=(64, 64), zarr_format=2, fill_value=7)
    cli.einsum("ij->ij", "step.npy", "-o", out, "--beta", 1, "--rtol", 1e-3, least=True)
    with h5py.File("a.h5") as file:
        found = zarr.open_array(out) if out == "a.zarr" else file[out.partition(":")[2]]
        assert_same(found[:], (old + step).astype(dtype))


@contextlib.contextmanager
def writer(is_swmr):
    """Another program, which has not flushed all that it wrote."""
    script = f"""
import h5py
with h5py.File("a.h5", "w", libver="latest" if {is_swmr} else None) as file:
    file["other"] = [1]
    data = file.create_dataset("x", (4,), "f8", chunks=(2,))
    file.flush()
    if {is_swmr}:
        file.swmr_mode = True
    data[:] = 5
    input("ready\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        yield
        child.communicate(b"\n")


@pytest.mark.parametrize("is_swmr", [False, True])
def test_a_file_that_is_being_written_is_refused(cli, read, is_swmr):
    np.save("b.npy", np.ones(3))
    with writer(is_swmr):
        assert "open for writing" in cli.refusal("einsum", "i->", "a.h5:/x")
        assert "open for writing" in cli.refusal("convert", "b.npy", "a.h5:/new")
    assert_same(read("a.h5:/x"), [5.0] * 4)


# What is not read


def save_torch(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
        archive.writestr("model/data/0", bytes(8))


def save_h5ad(path):
    matrix = scipy.sparse.csr_array(np.eye(3))
    with h5py.File(path, "w") as file:
        for part in ("data", "indices", "indptr"):
            file[f"X/{part}"] = getattr(matrix, part)
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (3, 3)})


def save_matlab_object(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["t"] = np.uint32([[0xDD000000, 2, 1, 1, 2, 2]])
        file["t"].attrs.update(MATLAB_class=np.bytes_("datetime"), MATLAB_object_decode=3)


@pytest.mark.parametrize(
    ("location", "save", "words"),
    [
        ("b.mat:t", save_matlab_object, "datetime"),
        ("a.mat", lambda path: scipy.io.savemat(path, {"a": np.eye(2)}), "7.3"),
        ("a.pt", save_torch, "safetensors"),
        ("a.npz", lambda path: scipy.sparse.save_npz(path, scipy.sparse.eye(3).tocsr()), "sparse"),
        ("a.h5ad:X", save_h5ad, "sparse"),
    ],
)
def test_what_is_not_read_is_named(cli, location, save, words):
    save(location.partition(":")[0])
    message = cli.refusal("einsum", "ij->", location)
    assert words in message
    assert "damaged" not in message


def test_names_cannot_steer_the_terminal(cli):
    name = "\x1b[31mred\x9b2J\x07"
    with h5py.File("a.h5", "w") as file:
        file[name] = file["other"] = np.ones(3)
        file["third"] = np.ones(3)
    location = f"a.h5:/{name}"
    for line in [
        ["einsum", "i->", "a.h5"],
        ["einsum", "ij->", location],
        ["plan", "i->", location],
        ["info", "a.h5"],
        ["info", location, "--json"],
    ]:
        done = cli.attempt(*line)
        shown = done.stdout + done.stderr
        assert "red" in shown
        assert not set(shown) & set("\x1b\x9b\x07"), line
    assert cli.arrays(location)[0]["location"] == location
