"""The stored layout of quantized tensors, and GGUF."""

import contextlib
from pathlib import Path

import gguf
import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

import einstream as es
from codes import FORMATS, INTEGER_FORMATS, decode, joined, split
from references import ROOT, assert_close, assert_einsum, folder_contents

Kind = gguf.GGMLQuantizationType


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


def test_tensors_of_version_1_are_still_read():
    path = ROOT / "tests" / "samples" / "quantized-1.safetensors"
    arrays = safetensors.numpy.load_file(path)
    names = {name for name in arrays if not name.endswith(".values")}
    assert names >= set(FORMATS)
    for name in names:
        assert split(arrays[name])[0]["version"] == 1
        assert_close(es.open(path, name).dequantize(), arrays[f"{name}.values"], 1e-6)
        assert_close(decode(arrays[name]), arrays[f"{name}.values"], 1e-6)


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


@pytest.mark.parametrize("format", ["int4", "mxfp4", "mixed", "rotated"])
def test_any_damaged_byte_gives_an_error_or_values(rng, format):
    es.quantize(rng.standard_normal((3, 70)), format, out="q.npy")
    raw = np.load("q.npy")
    for at in range(8, len(raw), 3):
        damaged = raw.copy()
        damaged[at] ^= 1 << rng.integers(8)
        np.save(f"{at}.npy", damaged)
        with contextlib.suppress(es.Error):
            tensor = es.open(f"{at}.npy")
            assert tensor.dequantize().shape == tensor.codes.shape == tensor.shape


def write_gguf(tensors, alignment=None):
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_array("tokenizer.ggml.tokens", ["a", "bc", ""])
    writer.add_array("tokenizer.ggml.scores", [0.5, 1.5, 2.5])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(rng, kind, shape):
    """Any bytes are valid blocks, if their 16-bit factors are finite."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // length, size), "uint8")
    for at in {Kind.Q4_K: [0, 2], Kind.Q6_K: [208]}.get(kind, [0]):
        factors = rng.standard_normal((*blocks.shape[:-1], 1)).astype("<f2")
        blocks[..., at : at + 2] = factors.view("uint8")
    return blocks.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("alignment", [None, 256])
def test_gguf_blocks(rng, name, alignment):
    blocks = random_blocks(rng, Kind[name], (2, 7, 768))
    write_gguf({"b": (np.ones(3, "float32"), None), "blk.0.w": (blocks, Kind[name])}, alignment)
    w, expected = es.open("m.gguf:blk.0.w"), gguf.quants.dequantize(blocks, Kind[name])
    assert w.dtype == "float32"
    assert_close(w, expected, 1e-7)
    assert_close(w[1, ::-2, 37:700:3], expected[1, ::-2, 37:700:3], 1e-7)
    x = rng.standard_normal((3, 768), "float32")
    assert_einsum(es.einsum("mk,bnk->bnm", x, w), "mk,bnk->bnm", x, expected)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "F64"])
def test_gguf_floats(rng, name):
    data = expected = rng.standard_normal((5, 7))
    if name != "F64":
        data = gguf.quants.quantize(data.astype("float32"), Kind[name])
        expected = gguf.quants.dequantize(data, Kind[name])
    write_gguf({"w": (data, Kind[name])})
    np.testing.assert_array_equal(es.open("m.gguf").astype("float64"), expected)


def test_an_unsupported_gguf_type_is_named_and_spoils_no_other_tensor(rng):
    blocks = random_blocks(rng, Kind.Q5_K, (2, 256))
    write_gguf({"w": (blocks, Kind.Q5_K), "b": (np.ones(3, "float32"), None)})
    with pytest.raises(es.Error, match="Q5_K"):
        np.asarray(es.open("m.gguf:w"))
    np.testing.assert_array_equal(es.open("m.gguf:b"), np.ones(3))


def test_a_truncated_gguf_file_is_refused(rng):
    write_gguf({"w": (random_blocks(rng, Kind.Q8_0, (4, 128)), Kind.Q8_0)})
    whole = Path("m.gguf").read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        Path("cut.gguf").write_bytes(whole[:length])
        with pytest.raises(es.Error, match="cut.gguf"):
            np.asarray(es.open("cut.gguf:w"))


@pytest.mark.parametrize("out", ["q.h5", "q.zarr", "q.safetensors"])
def test_a_gguf_model_is_quantized_anew(rng, out):
    blocks = random_blocks(rng, Kind.Q6_K, (4, 256))
    write_gguf({"w": (blocks, Kind.Q6_K), "b": (np.ones(3, "float32"), None)})
    facts = es.Quantizer("int8", per="axis:0").write_model("m.gguf", out)
    assert (facts["b"], facts["w"]["format"]) == (None, "int8")
    assert_close(es.open(out, "w"), gguf.quants.dequantize(blocks, Kind.Q6_K), 0.005)
