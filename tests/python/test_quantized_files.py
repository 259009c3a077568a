"""The stored layout of quantized tensors."""

import contextlib

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

import einstream as es
from codes import FORMATS, INTEGER_FORMATS, decode, joined, split
from references import ROOT, assert_close, folder_contents


def read_hdf5():
    with h5py.File("q.h5") as file:
        return file["g/q"][()]


READERS = {
    "q.npy": lambda: np.load("q.npy"),
    "q.h5:/g/q": read_hdf5,
    "q.zarr": lambda: zarr.open_array("q.zarr", mode="r")[:],
    "q.safetensors:q": lambda: safetensors.numpy.load_file("q.safetensors")["q"],
}


@pytest.mark.parametrize("format", FORMATS)
def test_every_container_holds_the_same_bytes(rng, format):
    q = es.quantize(rng.standard_normal((5, 3, 101)).astype("float16"), format)
    for location, read in READERS.items():
        q.save(location)
        np.testing.assert_array_equal(read(), np.load("q.npy"), strict=True)
        np.testing.assert_array_equal(es.open(location, raw=True), read(), strict=True)
        stored = es.open(location)
        assert isinstance(stored, es.QuantizedTensor)
        for fact in ["shape", "dtype", "format", "per", "nbytes", "bits", "error"]:
            assert getattr(stored, fact) == getattr(q, fact), fact
        np.testing.assert_array_equal(stored.dequantize(), q.dequantize(), strict=True)


@pytest.mark.parametrize("format", FORMATS)
def test_the_documentation_decodes_it(rng, format):
    schemes = [
        {"per": per, "asymmetric": asymmetric, "calibration": "mse"}
        for per in ["tensor", "axis:1", "block:32", "block:2@0"]
        for asymmetric in ([False, True] if format in INTEGER_FORMATS else [False])
    ]
    if format == "mixed":
        schemes = [{}, {"per": "axis:2", "bits": 7}, {"widths": [2, 3, 5, 7, 8]}]
    if format == "rotated":
        schemes = [{"bits": bits} for bits in [1.25, 2.0625, 4.5, 9, 13.3, 15]]
    for scheme in schemes:
        x = rng.normal(0.5, 1, (5, 3, 301)) * 1e-9
        q = es.quantize(x, format, out="q.npy", overwrite=True, **scheme)
        assert_close(decode(np.load("q.npy")), q.dequantize(), 1e-6)


@pytest.mark.parametrize(("version", "formats"), [(1, FORMATS), (2, ["int4", "nf4", "rotated"])])
def test_tensors_of_each_version_are_still_read(version, formats):
    path = ROOT / "tests" / "samples" / f"quantized-{version}.safetensors"
    arrays = safetensors.numpy.load_file(path)
    names = {name for name in arrays if not name.endswith(".values")}
    assert names >= set(formats)
    for name in names:
        assert split(arrays[name])[0]["version"] == version
        assert_close(es.open(path, name).dequantize(), arrays[f"{name}.values"], 1e-6)
        assert_close(decode(arrays[name]), arrays[f"{name}.values"], 1e-6)


@pytest.mark.parametrize(
    ("scheme", "columns", "version"),
    [
        ({"format": "int4", "per": "block:32"}, 576, 1),
        ({"format": "rotated"}, 512, 1),
        ({"format": "rotated"}, 576, 2),
        ({"format": "rotated", "per": "block:256", "bits": 3.3}, 330, 2),
        ({"format": "rotated", "per": "block:256", "bits": 5.9, "keep": [3]}, 640, 2),
        ({"format": "uint4", "per": "block:32", "asymmetric": True, "keep": [40, 2]}, 70, 2),
        ({"format": "int8", "per": "axis:1", "keep": [4]}, 70, 2),
        ({"format": "mixed", "keep": [0]}, 70, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_version_2_is_written_only_where_needed(rng, scheme, columns, version, dtype):
    q = es.quantize(rng.standard_normal((5, columns)).astype(dtype), out="q.npy", **scheme)
    raw = np.load("q.npy")
    assert split(raw)[0]["version"] == version
    assert_close(decode(raw), q.dequantize("float64"), 1e-6)


def test_a_copy_that_another_library_compressed_is_read(rng):
    q = es.quantize(rng.standard_normal((50, 101)), "int4", per="block:32", out="q.npy")
    with h5py.File("q.h5", "w") as file:
        file.create_dataset("q", data=np.load("q.npy"), chunks=(100,), compression="gzip")
    np.testing.assert_array_equal(es.open("q.h5:/q")[7:, 3:], q.dequantize()[7:, 3:])


@pytest.mark.parametrize("location", READERS)
def test_nothing_is_replaced_unasked(folder, location):
    q = es.quantize(np.array([1.0, -1.0]), "int8", out=location)
    before = folder_contents(folder)
    with pytest.raises(FileExistsError):
        q.save(location)
    with pytest.raises(FileExistsError):
        es.quantize(np.ones(3), "int8", out=location)
    assert folder_contents(folder) == before
    es.quantize(q, "binary", out=location, overwrite=True)
    assert es.open(location).format == "binary"
    assert_close(es.open(location), [1, -1], 1e-6)


@pytest.fixture
def stored(rng):
    x = rng.standard_normal((3, 70), "float32")
    es.quantize(x, "int4", per="block:32", asymmetric=True, out="q.npy")
    return np.load("q.npy")


def test_a_newer_version_is_refused(stored):
    header, rest = split(stored)
    np.save("same.npy", joined(header, rest))
    np.testing.assert_array_equal(es.open("same.npy"), es.open("q.npy").dequantize())
    np.save("newer.npy", joined({"version": 3}, rest))
    with pytest.raises(es.Error, match=r"newer.npy.*version 3"):
        es.open("newer.npy")


@pytest.mark.parametrize(
    "change",
    [
        {"version": 0},
        {"format": "int5"},
        {"format": "int8"},
        {"shape": [3, 700]},
        {"shape": [2**40, 2**40]},
        {"shape": [-3, 70]},
        {"per": "block:0@1"},
        {"per": "axis:7"},
        {"dtype": "complex64"},
        {"scale_type": "float8"},
        {"exponent": 2**31 - 1},
        {"codes": [0, 1]},
        {"codes": [2**64 - 1, 105]},
        {"scales": [10**6, 18]},
        {"zero_points": None},
        {"version": 2},
        {"version": 2, "trimmed": True, "kept": []},
        {"version": 2, "trimmed": False, "kept": [1]},
        {"version": 2, "trimmed": False, "kept": [70]},
    ],
    ids=str,
)
def test_a_damaged_header_is_refused(stored, change):
    header, rest = split(stored)
    np.save("bad.npy", joined(header | change, rest))
    with pytest.raises(es.Error, match="bad.npy"):
        es.open("bad.npy").dequantize()


def test_a_truncated_tensor_is_refused(stored):
    for length in [17, 40, len(stored) - 110, len(stored) - 1]:
        np.save("bad.npy", stored[:length])
        with pytest.raises(es.Error, match="bad.npy"):
            np.asarray(es.open("bad.npy"))


@pytest.mark.parametrize("keep", [[], [1, 69]], ids=str)
@pytest.mark.parametrize("format", ["int4", "mxfp4", "mixed", "rotated"])
def test_any_damaged_byte_gives_an_error_or_values(rng, format, keep):
    es.quantize(rng.standard_normal((3, 70)), format, keep=keep, out="q.npy")
    raw = np.load("q.npy")
    for at in range(8, len(raw), 3):
        damaged = raw.copy()
        damaged[at] ^= 1 << rng.integers(8)
        np.save(f"{at}.npy", damaged)
        with contextlib.suppress(es.Error):
            tensor = es.open(f"{at}.npy")
            assert tensor.dequantize().shape == tensor.codes.shape == tensor.shape
