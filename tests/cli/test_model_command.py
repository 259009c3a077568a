"""`quantize` on whole models: rules, folders, warnings, the closing line, and GGUF."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from codes import decode, relative_error, split
from gguf_models import kinds_in, values_in, write_gguf
from references import MIB


@pytest.fixture
def model(rng):
    names = ["embed.weight", "h.0.weight", "h.1.weight", "head.weight"]
    arrays = {name: rng.standard_t(3, (100, 256)).astype("float32") for name in names}
    Path("hub").mkdir()
    Path("hub/config.json").write_text("{}")
    safetensors.numpy.save_file(arrays, "hub/model.safetensors")
    return arrays


def test_the_first_matching_rule_counts(cli, model):
    rules = ["embed*=int8:axis:0", "head*=copy", "h.1.*=rotated", "h.1*=nf4"]
    flags = [word for rule in rules for word in ("--rule", rule)]
    printed = cli.run(
        "quantize", "hub", "q.safetensors", "--format", "int4", "--per", "block:32", *flags
    )
    stored = safetensors.numpy.load_file("q.safetensors")
    np.testing.assert_array_equal(stored["head.weight"], model.pop("head.weight"))
    headers = [split(stored[name])[0] for name in model]
    assert [header["format"] for header in headers] == ["int8", "int4", "rotated"]
    assert [header["per"] for header in headers[:2]] == ["axis:0", "block:32@1"]

    error = relative_error([decode(stored[name]) for name in model], list(model.values()))
    bits = 8 * sum(array.nbytes for array in stored.values()) / (4 * 100 * 256)
    total = re.fullmatch(
        r"total .* from 400 KiB, (\S+) bits, error (\S+)", printed.splitlines()[-1]
    )
    assert [float(total[1]), float(total[2])] == pytest.approx([bits, error], rel=0.01)


def test_a_folder_of_shards_is_one_model(cli, model):
    Path("hub/model.safetensors").unlink()
    files = {name: f"model-0000{n + 1}-of-00004.safetensors" for n, name in enumerate(model)}
    for name, file in files.items():
        safetensors.numpy.save_file({name: model[name]}, f"hub/{file}")
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    printed = json.loads(cli.run("quantize", "hub", "q.safetensors", "--bits", 6, "--json"))
    stored = safetensors.numpy.load_file("q.safetensors")
    assert printed["total"]["nbytes"] == sum(array.nbytes for array in stored.values())
    error = relative_error([decode(stored[name]) for name in model], list(model.values()))
    assert printed["total"]["error"] == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("source", ["hub", "hub/model.safetensors:h.0.weight"])
def test_a_ruinous_setting_names_a_better_one(cli, model, source):
    quantize = ["quantize", source, "q.safetensors", "--overwrite"]
    done = cli.attempt(*quantize, "--format", "int4")
    assert done.returncode == 0
    advice = re.search(r"error of \d\d%; use (--per \S+), or .* (--bits \S+)", done.stderr)
    for flags in (f"--format int4 {advice[1]}", advice[2]):
        done = cli.attempt(*quantize, *flags.split(), "--json")
        assert (done.returncode, done.stderr) == (0, "")
        assert json.loads(done.stdout)["arrays"][0]["quantization"]["error"] < 0.15


def test_a_rule_that_matches_nothing_warns(cli, model):
    done = cli.attempt("quantize", "hub", "q.h5", "--bits", 5, "--rule", "typo*=copy")
    assert done.returncode == 0 and "typo*" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rule embed", "GLOB=FORMAT"),
        ("--rule [=int8", "pattern"),
        ("--rule *=int5", "int5"),
        ("--rule *=q4_0", "(?i)gguf"),
        ("--imatrix hub/config.json", ".gguf"),
        ("--keep 256", "which has 256"),
    ],
)
def test_bad_flags_are_refused(cli, model, flags, cause):
    assert re.search(
        cause, cli.refusal("quantize", "hub", "q.h5", "--format", "int8", *flags.split())
    )


def test_a_folder_of_two_models_is_refused(cli, model):
    for name in "ab":
        safetensors.numpy.save_file(model, f"{name}.safetensors")
    assert "several models" in cli.refusal("quantize", ".", "q.h5", "--bits", 5)


def test_gguf_is_written_within_the_budget(cli, rng):
    tensors = {
        "token_embd.weight": np.tile(rng.standard_normal((256, 1024)).astype("float16"), (160, 1)),
        "blk.0.attn_q.weight": rng.standard_normal((64, 576)).astype("float16"),
    }
    write_gguf(tensors)
    flags = ["--format", "Q6_K", "--memory", "8MiB"]
    assert cli.peak_resident_bytes("quantize", "m.gguf", "q.gguf", *flags) < 32 * MIB
    assert list(kinds_in("q.gguf").values()) == ["Q6_K", "Q8_0"]
    for name, values in values_in("q.gguf").items():
        assert relative_error(values[-64:], tensors[name][-64:]) < 0.02
    assert "--overwrite" in cli.refusal("quantize", "m.gguf", "q.gguf", *flags)
