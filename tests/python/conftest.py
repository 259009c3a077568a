import subprocess
import sys
import textwrap

import pytest

import einstream as es
from references import least_budget


@pytest.fixture(params=es.backends())
def backend(request):
    return request.param


@pytest.fixture
def least():
    """A function that gives the least budget in which a lazy tensor can be computed."""

    def budget(tensor, **options):
        with pytest.raises(MemoryError) as refusal:
            tensor.plan(memory=1, **options)
        return least_budget(str(refusal.value))

    return budget


@pytest.fixture
def python():
    """A function that runs a script in an interpreter of its own, and returns what it printed."""

    def run(script):
        line = [sys.executable, "-c", textwrap.dedent(script)]
        # The limit is only there to end a run that hangs.
        done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
