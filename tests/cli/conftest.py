import re

import numpy as np
import pytest

from command import Command


@pytest.fixture(scope="session")
def cli():
    return Command()


@pytest.fixture(scope="session")
def backends(cli, tmp_path_factory):
    """The back ends that this processor runs, as the refusal of another lists them."""
    operand = tmp_path_factory.mktemp("backends") / "a.npy"
    np.save(operand, np.full(2, 0.5))
    done = cli.attempt("einsum", "i->", operand, "--backend", "abacus")
    assert done.returncode == 2
    names = re.findall(r"\w+", done.stderr.split("choose one of ")[1].splitlines()[0])
    assert "scalar" in names
    return names


@pytest.fixture(params=["scalar", "avx", "avx2", "avxvnni", "avx512", "neon"])
def backend(request, backends):
    if request.param not in backends:
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.fixture(params=[False, True], ids=["default budget", "least budget"])
def least(request):
    return request.param
