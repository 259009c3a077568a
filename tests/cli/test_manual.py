"""The manual's command lines run."""

import re
import shlex

import h5py
import numpy as np
import pytest
import safetensors.numpy

from gguf_models import write_gguf
from manual import snippets


@pytest.mark.parametrize(
    "text", [own for own in snippets("sh") if re.search("^einstream ", own.values[0], re.MULTILINE)]
)
def test_commands(cli, rng, text):
    a, b = rng.standard_normal((2, 64, 64))
    co, cv = rng.standard_normal((2, 4, 2))
    for name, array in {"b": b, "co": co, "cv": cv}.items():
        np.save(name, array)
    if "--result c.npy" in text:
        np.save("c", a @ b)
    with h5py.File("a.h5", "w") as file, h5py.File("eri.h5", "w") as integrals:
        file["A"], integrals["eri"] = a, rng.standard_normal((4,) * 4)
    safetensors.numpy.save_file({"wte.weight": a.astype("f4")}, "model.safetensors")
    write_gguf({"token_embd.weight": a.astype("f4")}, path="model.gguf")
    for line in text.replace("\\\n", "").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines():
        words = shlex.split(line, comments=True)
        # What `bench` finds depends on timing, so it is only asked whether it takes these flags.
        if words[:2] == ["einstream", "bench"]:
            cli.run(*(words[1 : words.index(">")] if ">" in words else words[1:]), "--help")
        elif words:
            assert words[0] == "einstream"
            cli.run(*words[1:])


@pytest.mark.parametrize("text", snippets("toml"))
def test_configuration(cli, home, text):
    (home / "config/einstream/einstream.toml").write_text(text, "utf-8")
    assert "einstream.toml" in cli.run("config")
