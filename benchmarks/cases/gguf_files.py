"""SmolLM2 written in each of GGUF's types, against `llama-quantize`. Needs llama.cpp's tools.

Both sides give every matrix the same type. llama.cpp measures each model's Kullback–Leibler
divergence from the one in f16, on a text that the importance matrix has not seen.
"""

import functools
import time
from collections.abc import Iterator
from pathlib import Path

import einstream as es

from benchmarks import language_model, machine
from benchmarks.harness import Settings
from benchmarks.inputs import cached
from benchmarks.language_model import llama_cpp
from benchmarks.rows import Row

# Runs of the model's context, for calibrating and for testing.
CHUNKS = 8


def run(settings: Settings) -> Iterator[Row]:
    if settings.small or not language_model.has_llama_cpp():
        print("skipped: it needs the real sizes, and llama.cpp's tools in the folder LLAMA_CPP")
        return
    source = cached(settings.data / "smollm2-f16.gguf", language_model.write_f16)
    calibration, test = settings.data / "calibration.txt", settings.data / "test.txt"
    for path, text in zip((calibration, test), language_model.texts(), strict=True):
        path.write_text(text, encoding="utf-8")
    common = ["-c", language_model.CONTEXT, "--chunks", CHUNKS, "-t", machine.threads()]
    logits, imatrix = settings.data / "smollm2.logits", settings.data / "smollm2-imatrix.gguf"
    llama_cpp("perplexity", "-m", source, "-f", test, "--kl-divergence-base", logits, *common)
    llama_cpp("imatrix", "-m", source, "-f", calibration, "-o", imatrix, *common)
    stored = language_model.tensors(source)
    exact = {
        name: language_model.decoded(own) for name, own in stored.items() if len(own.shape) > 1
    }

    def quality(path: Path) -> tuple[float, float]:
        options = ["--kl-divergence-base", logits, "--kl-divergence", *common]
        output = llama_cpp("perplexity", "-m", path, *options)
        error = language_model.weights_error(language_model.tensors(path), exact)
        return language_model.figure(output, r"Mean\s+KLD:"), error

    ours, theirs = settings.data / "ours.gguf", settings.data / "theirs.gguf"
    for kind in language_model.TYPES:
        for name, given in ((kind, None), (f"{kind} with an imatrix", imatrix)):
            if not settings.wants(name) or (given and kind == "Q8_0"):
                continue
            write = es.Quantizer(kind).write_model
            options = ["--imatrix", given] if given else []
            seconds = []
            for call in (
                functools.partial(write, source, ours, imatrix=given, overwrite=True),
                functools.partial(language_model.llama_quantize, source, theirs, kind, *options),
            ):
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
            (divergence, error), (peer_divergence, peer_error) = quality(ours), quality(theirs)
            note = (
                f"KL {divergence:.4f} vs {peer_divergence:.4f}; weights' error {error:.5f} vs "
                f"{peer_error:.5f}; written in {seconds[0]:.1f} s vs {seconds[1]:.1f} s"
            )
            ratio = divergence / peer_divergence
            yield Row(
                f"KL divergence, {name}",
                "llama-quantize",
                ratio=ratio,
                target=1.02,
                is_cost=True,
                note=note,
            )
