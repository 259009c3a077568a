"""GPT-2's weights and a text for them; in a smoke test, a toy that needs no download."""

import numpy as np

from benchmarks.harness import Settings
from examples import gpt2

_TOY_WIDTH, _TOY_VOCABULARY = 96, 128


def weights(settings: Settings) -> gpt2.Weights:
    if not settings.small:
        return gpt2.load_weights()
    width = _TOY_WIDTH
    layer = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    shapes = {f"h.{i}.{name}": shape for i in range(gpt2.LAYERS) for name, shape in layer.items()}
    shapes |= {"wte": (_TOY_VOCABULARY, width), "wpe": (gpt2.CONTEXT, width), "ln_f": (width,)}
    rng, toy = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        toy[f"{name}.weight"] = 1 + noise if len(shape) == 1 else noise
        toy[f"{name}.bias"] = np.zeros(shape[-1], np.float32)
    return toy


def tokens(settings: Settings) -> list[int]:
    return list(range(16)) if settings.small else gpt2.tokenize(gpt2.TEXT.read_text())
