"""The example's forward pass of GPT-2, against the same with numpy's f32 for all its products."""

import functools
from collections.abc import Iterator

import numpy as np

from benchmarks import model
from benchmarks.harness import Array, Settings, checked_error, race, timed
from benchmarks.rows import Row
from examples import gpt2

# Of the logits, less each token's mean, which no probability depends on.
TOLERANCES = {"f32": 1e-4, "int8": 0.1, "int4": 0.4, "bits=4.5": 0.4}


def run(settings: Settings) -> Iterator[Row]:
    length = settings.size(256, 16)
    names = {variant: f"{length} tokens, {variant}" for variant in gpt2.VARIANTS}
    if not (wanted := {variant: name for variant, name in names.items() if settings.wants(name)}):
        return
    weights, tokens = model.weights(settings), model.tokens(settings)[:length]
    matrices = gpt2.linear_layers(weights)
    peer = functools.partial(
        gpt2.forward, weights, lambda x, name: x @ matrices[name].T, tokens, np.matmul
    )
    expected = peer()
    for variant, name in wanted.items():
        product, _ = gpt2.on_einstream(weights, gpt2.VARIANTS[variant])
        ours = functools.partial(gpt2.forward, weights, product, tokens)
        logits = ours()
        error = checked_error(_centred(logits), _centred(expected), TOLERANCES[variant], name)
        note = (
            f"logits off by {error:.1e}, perplexity "
            f"{gpt2.perplexity(logits, tokens):.2f} vs {gpt2.perplexity(expected, tokens):.2f}"
        )
        peers = {"numpy f32": timed(settings, peer)}
        times = race(settings, timed(settings, ours), peers, 2 * logits.nbytes)
        yield times.row(name, 1 if variant == "int8" else None, note=note)


def _centred(logits: Array) -> Array:
    centred: Array = logits - logits.mean(-1, keepdims=True)
    return centred
