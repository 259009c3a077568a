"""`quantize` and `dequantize`, for an array and for a whole model."""

import json

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

from codes import decode, relative_error, split
from references import MIB, assert_close, assert_einsum, least_budget

MODELS = ["safetensors", "h5", "zarr"]


def read(path, name):
    if path.endswith(".safetensors"):
        return safetensors.numpy.load_file(path)[name]
    if path.endswith(".zarr"):
        return zarr.open_group(path, mode="r")[name][...]
    with h5py.File(path) as file:
        return file[name][()]


@pytest.fixture
def w(rng):
    values = rng.standard_normal((33, 300), "float32")
    np.save("w.npy", values)
    return values


@pytest.fixture
def model(rng):
    arrays = {
        "h.0.weight": rng.standard_normal((40, 70), "float32"),
        "h.0.filters": rng.standard_normal((4, 3, 3, 33)).astype("float16"),
        "h.0.bias": rng.standard_normal(70, "float32"),
        "positions": np.arange(12).reshape(3, 4),
        "step": np.array(0.5),
    }
    safetensors.numpy.save_file(arrays, "m.safetensors", metadata={"format": "pt"})
    return arrays


@pytest.mark.parametrize(
    ("flags", "most_error"),
    [
        ("--format int8", 0.012),
        ("--format uint4 --per block:32@0 --asymmetric --calibration mse", 0.08),
        ("--format int8 --per axis:0 --stochastic 3 --activations w.npy --calibration mse", 0.013),
        ("--bits 4.5", 0.07),
        ("--rtol 0.02", 0.02),
    ],
)
def test_an_array_there_and_back(cli, w, flags, most_error):
    printed = json.loads(cli.run("quantize", "w.npy", "q.npy", *flags.split(), "--json"))
    assert "schema" in printed
    cli.run("dequantize", "q.npy", "back.npy")
    back, (array,) = np.load("back.npy"), cli.arrays("q.npy")
    assert (back.dtype, array["dtype"], array["shape"]) == ("float32", "float32", [33, 300])
    assert_close(back, decode(np.load("q.npy")), 1e-6)
    assert array["quantization"]["error"] == pytest.approx(relative_error(back, w), rel=1e-3)
    assert array["quantization"]["error"] <= most_error
    assert array["quantization"]["format"] in cli.run("info", "q.npy")


def test_a_quantized_file_is_an_operand(cli, w, backend, least):
    cli.run("quantize", "w.npy", "q.h5:/q", "--format", "int4", "--per", "block:32")
    cli.run("convert", "q.h5:/q", "raw.npy", "--raw")
    values = decode(np.load("raw.npy")).astype("float32")
    call = ["mk,nk->mn", "w.npy", "q.h5:/q", "--backend", backend]
    cli.einsum(*call, "-o", "y.npy", least=least)
    assert_einsum(np.load("y.npy"), "mk,nk->mn", w, values)
    cli.einsum(*call, "-o", "z.npy", "--precision", "int8", least=least)
    assert relative_error(np.load("z.npy"), w @ values.T) < 0.02


@pytest.mark.parametrize("suffix", MODELS)
def test_a_model_there_and_back(cli, model, suffix):
    small, back = f"small.{suffix}", f"back.{suffix}"
    printed = cli.run("quantize", "m.safetensors", small, "--format", "int8", "--per", "block:32")
    cli.run("dequantize", small, back)
    assert len(cli.arrays(small)) == len(cli.arrays(back)) == len(model)
    for name, values in model.items():
        assert name in printed
        assert read(back, name).dtype == values.dtype
        if name in ("h.0.weight", "h.0.filters"):
            assert relative_error(decode(read(small, name)), values) < 0.007
            assert_close(read(back, name), decode(read(small, name)), 1e-3)
        else:
            np.testing.assert_array_equal(read(small, name), values, strict=True)
            np.testing.assert_array_equal(read(back, name), values, strict=True)


def test_dequantize_casts_only_floats(cli, model):
    cli.run("quantize", "m.safetensors", "q.h5", "--format", "nf4")
    cli.run("dequantize", "q.h5", "back.h5", "--dtype", "f64")
    assert read("back.h5", "h.0.weight").dtype == "float64"
    np.testing.assert_array_equal(read("back.h5", "positions"), model["positions"], strict=True)


def test_a_model_keeps_its_metadata(cli, model):
    cli.run("quantize", "m.safetensors", "q.safetensors", "--format", "int8")
    cli.run("dequantize", "q.safetensors", "back.safetensors")
    with safetensors.safe_open("back.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("suffix", MODELS)
def test_nested_groups_keep_their_names(cli, w, suffix):
    with h5py.File("m.h5", "w") as file:
        file["a/b/w"], file["a/bias"] = w, w[0]
    cli.run("quantize", "m.h5", f"q.{suffix}", "--format", "int8")
    assert split(read(f"q.{suffix}", "a/b/w"))[0]["shape"] == [33, 300]
    np.testing.assert_array_equal(read(f"q.{suffix}", "a/bias"), w[0])


@pytest.mark.parametrize("suffix", MODELS)
def test_a_model_with_nan_is_located_and_writes_nothing(cli, model, suffix):
    model["h.0.weight"][39, 2] = np.nan
    safetensors.numpy.save_file(model, "m.safetensors")
    message = cli.refusal("quantize", "m.safetensors", f"q.{suffix}", "--format", "int8")
    assert "h.0.weight" in message
    assert "(39, 2)" in message


@pytest.mark.parametrize("suffix", MODELS)
def test_a_model_is_replaced_only_on_request(cli, model, suffix):
    call = ["quantize", "m.safetensors", f"q.{suffix}", "--format"]
    cli.run(*call, "int8")
    assert "--overwrite" in cli.refusal(*call, "nf4")
    cli.run(*call, "nf4", "--overwrite")
    assert split(read(f"q.{suffix}", "h.0.weight"))[0]["format"] == "nf4"


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("quantize w.npy q.npy", "--format"),
        ("quantize w.npy q.npy --format int5", "int5"),
        ("quantize w.npy q.npy --bits 4 --rtol 0.1", "rtol"),
        ("quantize w.npy q.npy --rtol 1e-12", "rtol"),
        ("quantize w.npy q.npy --format int8 --per axis:2", "axis"),
        ("quantize w.npy q.npy --format nf4 --asymmetric", "symmetric"),
        ("quantize w.npy q.npy --format int8 --memory 1", "--memory"),
        ("quantize w.npy q.gguf --format int8", "GGUF"),
        ("quantize absent.npy q.npy --format int8", "absent.npy"),
        ("quantize w.npy w.npy --format int8", "--overwrite"),
        ("quantize m.safetensors q.npy --format int8", ".safetensors"),
        ("dequantize m.safetensors:absent q.npy", "absent"),
    ],
)
def test_refusals(cli, w, model, line, word):
    assert word in cli.refusal(*line.split())


def test_the_least_budget_that_is_named_will_do(cli, w):
    call = ["quantize", "w.npy", "q.npy", "--format", "int8", "--memory"]
    cli.run(*call, least_budget(cli.refusal(*call, 1)))
    assert relative_error(decode(np.load("q.npy")), w) < 0.012


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model whose codes alone are more than a run may hold."""
    path = tmp_path_factory.mktemp("large") / "m.safetensors"
    w = np.tile(np.random.default_rng(0).standard_normal((64, 4096)).astype("float16"), (80, 1))
    safetensors.numpy.save_file({"w": w, "b": w[0]}, path)
    yield path
    path.unlink()


@pytest.mark.parametrize(
    ("suffix", "per"), [("safetensors", "block:2"), ("h5", "axis:1"), ("zarr", "tensor")]
)
def test_a_model_streams_within_the_budget(cli, large, suffix, per):
    small, budget = f"q.{suffix}", ["--memory", "8MiB"]
    flags = ["--format", "int16", "--per", per]
    assert cli.peak_resident_bytes("quantize", large, small, *flags, *budget) < 40 * MIB
    assert cli.peak_resident_bytes("dequantize", small, "back.h5", *budget) < 40 * MIB
    assert_close(read("back.h5", "w")[-64:], read(str(large), "w")[-64:], 1e-3)


def test_a_mask_is_copied_but_a_nan_is_refused(cli, rng):
    arrays = {"w": rng.standard_normal((8, 8)), "mask": np.triu(np.full((4, 4), -np.inf), 1)}
    safetensors.numpy.save_file(arrays, "m.safetensors")
    assert "mask  copied" in cli.run("quantize", "m.safetensors", "q.h5", "--format", "int8")
    with h5py.File("q.h5") as file:
        np.testing.assert_array_equal(file["mask"], arrays["mask"])
    assert "a float" in cli.refusal("dequantize", "q.h5:/w", "w.npy", "--dtype", "int8")
    arrays["mask"][3, 3] = np.nan
    safetensors.numpy.save_file(arrays, "m.safetensors")
    assert "finite" in cli.refusal("quantize", "m.safetensors", "r.h5", "--format", "int8")


def test_small_tables_and_samples_fit_beside_the_least_budget(cli, rng):
    weights = {f"w{at}": rng.standard_normal((4096, 8), "float32") for at in range(60)}
    safetensors.numpy.save_file(weights, "many.safetensors")
    cli.run("quantize", "many.safetensors", "q.safetensors", "--format=mixed", "--bits=12",
            "--memory=2MiB")  # fmt: skip
    cli.run("dequantize", "q.safetensors", "back.zarr", "--memory=1MiB")
    assert relative_error(zarr.open("back.zarr")["w59"][...], weights["w59"]) < 0.1
