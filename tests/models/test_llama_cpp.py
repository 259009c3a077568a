"""SmolLM2, written by the command, in llama.cpp. The `gguf_files` benchmark compares more closely."""

import types

import pytest
from benchmarks import language_model
from benchmarks.language_model import figure, llama_cpp

from command import Command
from references import MIB

RUN = ["-c", 256, "--chunks", 2]


@pytest.fixture(scope="module")
def files(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    model, logits, imatrix = folder / "f16.gguf", folder / "logits", folder / "imatrix.gguf"
    language_model.write_f16(model)
    calibration, test = folder / "calibration.txt", folder / "test.txt"
    for path, text in zip((calibration, test), language_model.texts(), strict=True):
        path.write_text(text[:20000], encoding="utf-8")
    llama_cpp("perplexity", "-m", model, "-f", test, "--kl-divergence-base", logits, *RUN)
    llama_cpp("imatrix", "-m", model, "-f", calibration, "-o", imatrix, *RUN)
    return types.SimpleNamespace(
        model=model, logits=logits, imatrix=imatrix, calibration=calibration
    )


def divergence(path, files):
    options = ["--kl-divergence-base", files.logits, "--kl-divergence", *RUN]
    return figure(llama_cpp("perplexity", "-m", path, *options), r"Mean\s+KLD:")


@pytest.mark.parametrize("kind", language_model.TYPES)
def test_each_type_runs_as_well_as_llama_cpps_own(files, kind):
    peak = Command().peak_resident_bytes("quantize", files.model, "ours.gguf", "--format", kind)
    assert peak <= 128 * MIB
    language_model.llama_quantize(files.model, "theirs.gguf", kind)
    ours, theirs = language_model.tensors("ours.gguf"), language_model.tensors("theirs.gguf")
    assert {name: own.tensor_type for name, own in ours.items()} == {
        name: own.tensor_type for name, own in theirs.items()
    }
    stored = language_model.tensors(files.model)
    exact = {name: language_model.decoded(own) for name, own in stored.items() if "blk.1" in name}
    errors = [language_model.weights_error(own, exact) for own in (ours, theirs)]
    assert errors[0] <= errors[1] * (1 + 1e-6)
    # So few tokens leave much to chance.
    assert divergence("ours.gguf", files) < 1.3 * divergence("theirs.gguf", files)


def test_both_kinds_of_imatrix_help_alike(files):
    older = ["--in-file", files.imatrix, "--output-format", "dat", "-o", "imatrix.dat"]
    llama_cpp("imatrix", "-m", files.model, *older)
    found = []
    for flags in ([], ["--imatrix", files.imatrix], ["--imatrix", "imatrix.dat"]):
        Command().run("quantize", files.model, "q.gguf", "--format", "q4_0", "--overwrite", *flags)
        found.append(divergence("q.gguf", files))
    assert max(found[1:]) < 0.9 * found[0]


def test_a_model_that_llama_cpp_split_is_read_whole(files):
    llama_cpp("gguf-split", "--split-max-tensors", 100, files.model, "part")
    for source, out in [("part-00001-of-00003.gguf", "joined.gguf"), (files.model, "whole.gguf")]:
        Command().run("quantize", source, out, "--format", "q8_0")
    assert divergence("joined.gguf", files) == divergence("whole.gguf", files)
