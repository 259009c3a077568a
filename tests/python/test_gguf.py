"""Reading and writing GGUF, against the `gguf` package."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import einstream as es
from codes import relative_error
from gguf_models import (
    FACTORS,
    WRITTEN,
    Kind,
    kinds_in,
    metadata_in,
    random_blocks,
    values_in,
    write_gguf,
)
from references import assert_close, assert_einsum, folder_contents

MATRIX = "blk.0.attn_q.weight"


def test_every_type_of_the_package_is_covered():
    decoded = {kind.name for kind in gguf.quants._type_traits}
    assert {name for name in decoded - {*FACTORS, "BF16"} if name[:3] not in "IQ1 IQ2 IQ3"} == set()


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize("alignment", [None, 256])
def test_gguf_blocks(rng, name, alignment):
    blocks = random_blocks(rng, Kind[name], (2, 7, 768))
    write_gguf({"b": np.ones(3, "float32"), "blk.0.w": (blocks, Kind[name])}, alignment)
    w, expected = es.open("m.gguf:blk.0.w"), gguf.quants.dequantize(blocks, Kind[name])
    assert w.dtype == "float32"
    assert_close(w, expected, 1e-7)
    assert_close(w.load(), expected, 1e-7)
    assert_close(w[1, ::-2, 37:700:3], expected[1, ::-2, 37:700:3], 1e-7)
    x = rng.standard_normal((3, 768), "float32")
    assert_einsum(es.einsum("mk,bnk->bnm", x, w), "mk,bnk->bnm", x, expected)


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize(("precision", "error"), [(None, 1e-6), ("int8", 0.015)])
def test_layers_run_on_the_blocks(rng, backend, name, precision, error):
    blocks = random_blocks(rng, Kind[name], (150, 768))
    write_gguf({"w": (blocks, Kind[name])})
    x = rng.normal(0.3, 1, (7, 768)).astype("float32")
    exact = x.astype("float64") @ gguf.quants.dequantize(blocks, Kind[name]).T
    stored = es.open("m.gguf:w")
    options = {"precision": precision, "backend": backend}
    streamed = es.einsum("mk,nk->mn", x, stored, **options)
    assert relative_error(streamed, exact) < error
    np.testing.assert_array_equal(es.einsum("mk,nk->mn", x, stored.load(), **options), streamed)
    plan = es.plan("mk,nk->mn", x, stored, **options)
    np.testing.assert_array_equal(plan.run(), streamed)
    assert plan.report["bytes_read"] == blocks.nbytes


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "F64"])
def test_gguf_floats(rng, name):
    data = expected = rng.standard_normal((5, 7))
    if name != "F64":
        data = gguf.quants.quantize(data.astype("float32"), Kind[name])
        expected = gguf.quants.dequantize(data, Kind[name])
    write_gguf({"w": (data, Kind[name])})
    np.testing.assert_array_equal(es.open("m.gguf").astype("float64"), expected)


def test_an_unsupported_gguf_type_is_named_and_spoils_no_other_tensor(rng):
    blocks = random_blocks(rng, Kind.IQ2_XXS, (2, 256))
    write_gguf({"w": (blocks, Kind.IQ2_XXS), "b": (np.ones(3, "float32"), None)})
    with pytest.raises(es.Error, match="IQ2_XXS"):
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


@pytest.fixture
def parts(rng):
    """A model in three files."""
    tensors = {f"blk.{n}.ffn_up.weight": rng.standard_normal((8, 64), "float32") for n in range(5)}
    write_gguf(tensors, split_max_tensors=2)
    return tensors


def test_the_first_part_of_a_split_model_stands_for_all(parts):
    for name, values in parts.items():
        np.testing.assert_array_equal(es.open("m-00001-of-00003.gguf", name), values)
    es.Quantizer("q8_0").write_model(".", "whole.gguf")
    assert kinds_in("whole.gguf") == dict.fromkeys(parts, "Q8_0")
    metadata = metadata_in("whole.gguf")
    assert metadata["tokenizer.ggml.tokens"] == ["a", "bc", ""]
    assert not any(key.startswith("split.") for key in metadata)


def test_a_missing_part_is_named(parts):
    Path("m-00002-of-00003.gguf").unlink()
    with pytest.raises(es.Error, match="m-00002-of-00003"):
        es.Quantizer("q8_0").write_model("m-00001-of-00003.gguf", "whole.gguf")
    assert not Path("whole.gguf").exists()


# The errors of `llama-quantize` on normal values, and a little.
ERRORS = dict(
    zip(WRITTEN, [0.0055, 0.087, 0.079, 0.0435, 0.0385, 0.0725, 0.0368, 0.018, 0.077, 0.078])
)


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("alignment", [None, 128])
def test_a_written_model_keeps_all_but_its_matrices(rng, name, alignment):
    tensors = {
        "blk.0.attn_norm.weight": rng.standard_normal(512, "float32"),
        MATRIX: rng.standard_normal((130, 512)).astype("float16"),
        "blk.0.ffn_gate_inp.weight": rng.standard_normal((4, 512), "float32"),
        "blk.0.ffn_up_exps.weight": 1e-3 * rng.standard_normal((3, 50, 256), "float32"),
    }
    write_gguf(tensors, alignment)
    facts = es.Quantizer(name.lower()).write_model("m.gguf", "q.gguf", memory="2MiB")
    assert list(kinds_in("q.gguf").items()) == list(zip(tensors, ["F32", name, "F32", name]))
    for key, values in values_in("q.gguf").items():
        error = relative_error(values, tensors[key])
        assert error <= (ERRORS[name] if facts[key] else 0)
        assert error == pytest.approx((facts[key] or {"error": 0})["error"], rel=1e-4)
    before, after = metadata_in("m.gguf"), metadata_in("q.gguf")
    assert gguf.LlamaFileType(after["general.file_type"]).name.startswith(f"MOSTLY_{name}")
    assert after.pop("general.quantization_version") == 2
    assert after == before | {"general.file_type": after["general.file_type"]}
    es.Quantizer(name.lower()).write_model("m.gguf", "again.gguf", threads=1)
    assert Path("again.gguf").read_bytes() == Path("q.gguf").read_bytes()


@pytest.mark.parametrize("name", WRITTEN)
def test_awkward_blocks_are_written_well(rng, name):
    rows = [
        np.zeros(256),
        np.full(256, 3.0),
        np.full(256, -0.02),
        np.eye(256)[7],
        rng.uniform(5, 6, 256),
        rng.standard_normal(256) * 1e4,
        rng.standard_normal(256) * np.repeat([0, 1], 128),
    ]
    write_gguf({MATRIX: np.array([*rows, np.full(256, 1e-30)], "float32")})
    es.Quantizer(name.lower()).write_model("m.gguf", "q.gguf")
    *written, tiny = values_in("q.gguf")[MATRIX]
    assert np.abs(tiny).max() < 1e-7
    for got, exact in zip(written, rows):
        assert relative_error(got, exact) < (0.2 if name.startswith("IQ") else 0.11)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_values_that_blocks_cannot_hold_are_refused(folder, bad):
    values = np.ones((2, 256), "float32")
    values[1, 5] = bad
    write_gguf({MATRIX: values})
    before = folder_contents(folder)
    for name in WRITTEN:
        with pytest.raises(es.Error, match=MATRIX):
            es.Quantizer(name.lower()).write_model("m.gguf", "q.gguf")
    assert folder_contents(folder) == before


@pytest.mark.parametrize(
    ("asked", "taken"), [("Q4_K", "Q5_0"), ("Q5_K", "Q5_1"), ("Q6_K", "Q8_0"), ("IQ4_XS", "IQ4_NL")]
)
def test_rows_of_other_lengths_fall_back_with_a_warning(rng, asked, taken):
    tensors = {f"{n}.weight": rng.standard_normal((4, n), "float32") for n in (256, 576, 70)}
    write_gguf(tensors)
    with pytest.warns(es.AccuracyWarning) as warnings:
        es.Quantizer(asked.lower()).write_model("m.gguf", "q.gguf")
    assert list(kinds_in("q.gguf").values()) == [asked, taken, "F32"]
    said = " ".join(str(warning.message) for warning in warnings)
    for name, kind in [("576.weight", taken), ("70.weight", "a copy")]:
        assert name in said and f"{kind.lower()} stands in for {asked.lower()}" in said


def test_values_too_small_for_the_scales_warn(rng):
    write_gguf({MATRIX: 1e-5 * rng.standard_normal((4, 256), "float32")})
    with pytest.warns(es.AccuracyWarning, match="copy it by a rule"):
        es.Quantizer("q6_k").write_model("m.gguf", "q.gguf")


def test_rules_pick_types_and_blocks_are_copied(rng):
    blocks = random_blocks(rng, Kind.Q4_0, (4, 256))
    tensors = {name: (blocks, Kind.Q4_0) for name in ["a.weight", "b.weight", "c.weight"]}
    write_gguf(tensors | {"d.weight": rng.standard_normal((4, 256), "float32")})
    es.Quantizer("q4_0").write_model("m.gguf", "q.gguf", rules={"b*": "q8_0", "[bcd]*": "copy"})
    assert list(kinds_in("q.gguf").values()) == ["Q4_0", "Q8_0", "Q4_0", "F32"]
    before, after = values_in("m.gguf"), values_in("q.gguf")
    for name, values in before.items():
        assert relative_error(after[name], values) <= (0.006 if name == "b.weight" else 0)


def write_importances(path, importances):
    """As `llama-imatrix` does now, or did."""
    if path.endswith(".gguf"):
        counts = np.full((len(importances), 1), 9, "float32")
        write_gguf({f"{MATRIX}.in_sum2": 9 * importances, f"{MATRIX}.counts": counts}, path=path)
    else:
        head = struct.pack(
            f"<2i{len(MATRIX)}s2i", 1, len(MATRIX), MATRIX.encode(), 9, importances.size
        )
        Path(path).write_bytes(head + (9 * importances).tobytes() + struct.pack("<2i", 9, 0))


@pytest.mark.parametrize("name", WRITTEN[1:])
@pytest.mark.parametrize("path", ["imatrix.gguf", "imatrix.dat"])
def test_an_imatrix_lowers_the_error_where_it_matters(rng, name, path):
    experts = rng.standard_normal((2, 40, 512), "float32")
    importances = rng.lognormal(0, 2, (2, 512)).astype("float32")
    write_gguf({MATRIX: experts})
    write_importances(path, importances)
    errors = []
    for imatrix in (None, path):
        es.Quantizer(name.lower()).write_model("m.gguf", "q.gguf", imatrix=imatrix, overwrite=True)
        squares = (values_in("q.gguf")[MATRIX] - experts) ** 2
        errors.append(np.einsum("enk,ek->e", squares, importances))
    assert (errors[1] < 0.85 * errors[0]).all()


@pytest.mark.parametrize("path", ["imatrix.gguf", "imatrix.dat"])
def test_an_unsuitable_imatrix_is_refused(rng, path):
    write_gguf({MATRIX: rng.standard_normal((4, 64), "float32")})
    write_gguf({"other.weight": rng.standard_normal((4, 64), "float32")}, path="other.gguf")
    write = es.Quantizer("q4_0").write_model
    for importances, model, cause in [
        (np.ones((1, 32)), "m.gguf", "another model"),
        (np.full((1, 64), np.nan), "m.gguf", "not finite"),
        (np.ones((1, 64)), "other.gguf", "another model"),
    ]:
        write_importances(path, importances.astype("float32"))
        with pytest.raises(es.Error, match=cause):
            write(model, "q.gguf", imatrix=path)
    Path(path).write_bytes(Path(path).read_bytes()[:100])
    with pytest.raises(es.Error, match=path):
        write("m.gguf", "q.gguf", imatrix=path)
    assert not Path("q.gguf").exists()


@pytest.mark.parametrize(
    ("options", "source", "out", "cause"),
    [
        ({"format": "int4"}, "m.gguf", "q.gguf", "use q8_0"),
        ({"bits": 4.5}, "m.gguf", "q.gguf", "q4_k"),
        ({"format": "q4_0", "per": "axis:0"}, "m.gguf", "q.gguf", "scales of their own"),
        ({"format": "q4_0"}, "m.gguf", "q.safetensors", "(?i)gguf"),
        ({"format": "q4_0"}, "m.npy", "q.gguf", "(?i)gguf"),
    ],
)
def test_what_gguf_cannot_be_is_refused(options, source, out, cause):
    write_gguf({MATRIX: np.ones((4, 64), "float32")})
    np.save("m.npy", np.ones((4, 64), "float32"))
    with pytest.raises(es.Error, match=cause):
        es.Quantizer(**options).write_model(source, out)
    assert not Path(out).exists()
