"""SmolLM2 in PyTorch, after `quantize_model`. Needs PyTorch, transformers and llama.cpp's tools.

Every linear layer is quantized, the head included. The peer for accuracy has the weights of
`llama-quantize`'s IQ4_NL in the same layers, and floats for its arithmetic.
"""

import copy
import functools
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks import language_model
from benchmarks.harness import Settings, race, timed
from benchmarks.inputs import cached
from benchmarks.language_model import CONTEXT
from benchmarks.rows import Row

CALIBRATION_BATCHES = 16
TEST_BATCHES = 4
NEW_TOKENS = 48


def run(settings: Settings) -> Iterator[Row]:
    has_packages = all(map(find_spec, ["torch", "transformers"]))
    if settings.small or not has_packages or not language_model.has_llama_cpp():
        print("skipped: it needs the real sizes, torch, transformers, and llama.cpp in LLAMA_CPP")
        return
    import torch
    import transformers
    from einstream.torch import quantize_model

    torch.set_grad_enabled(False)
    folder = language_model.folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    calibration, test = (
        tokenizer(text, return_tensors="pt", verbose=False).input_ids.split(CONTEXT, 1)
        for text in language_model.texts()
    )

    @functools.cache
    def expected() -> list[Any]:
        return [model(batch).logits.log_softmax(-1) for batch in test[:TEST_BATCHES]]

    def divergence(other: Any) -> float:
        found = (other(batch).logits.log_softmax(-1) for batch in test[:TEST_BATCHES])
        pairs = zip(expected(), found, strict=True)
        return float(np.mean([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]))

    peer_divergence = functools.cache(lambda: divergence(_in_iq4_nl(settings, model)))
    for name, batches, target in [
        ("KL divergence, bits=4.5", None, None),
        ("KL divergence, bits=4.5, calibrated", calibration[:CALIBRATION_BATCHES], 0.55),
    ]:
        if settings.wants(name):
            start = time.perf_counter()
            quantized = quantize_model(copy.deepcopy(model), bits=4.5, batches=batches)
            seconds = time.perf_counter() - start
            ours, theirs = divergence(quantized), peer_divergence()
            note = f"KL {ours:.4f} vs {theirs:.4f}; quantized in {seconds:.0f} s"
            yield Row(name, "IQ4_NL", ratio=ours / theirs, target=target, is_cost=True, note=note)

    prompt = test[0][:, :16]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, **lengths}
    for bits, target in [(8, 1.5), (4.5, None)]:
        if settings.wants(name := f"generating {NEW_TOKENS} tokens, bits={bits}"):
            quantized = quantize_model(copy.deepcopy(model), bits=bits)
            ours, peer = (
                timed(settings, functools.partial(own.generate, prompt, **options))
                for own in (quantized, model)
            )
            ours(), peer()
            times = race(settings, ours, {"PyTorch f32": peer}, 0)
            yield times.row(name, target, note=f"KL {divergence(quantized):.4f}")


def _in_iq4_nl(settings: Settings, model: Any) -> Any:
    import torch

    source = cached(settings.data / "smollm2-f16.gguf", language_model.write_f16)
    path = settings.data / "theirs.gguf"
    language_model.llama_quantize(source, path, "IQ4_NL")
    stored = language_model.tensors(path)
    peer = copy.deepcopy(model)
    for name, layer in peer.named_modules():
        if isinstance(layer, torch.nn.Linear):
            # The head is the embeddings' matrix.
            key = "model.embed_tokens.weight" if name == "lm_head" else f"{name}.weight"
            rows = language_model.decoded(
                stored[language_model.gguf_name(key, model.config.num_hidden_layers)]
            )
            order = language_model.row_order(key, len(rows), model.config.head_dim)
            layer.weight = torch.nn.Parameter(torch.from_numpy(rows[order.argsort()]))
    return peer
