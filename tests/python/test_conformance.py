"""The calls that numpy's and opt_einsum's own tests make, from the installed packages."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import opt_einsum
import pytest

import einstream as es
from expressions import shapes_for
from references import assert_einsum, sample, shared_cases, still_rejected

ACCEPTED = shared_cases("exprs/exprs.json", lambda cases: cases["accepted"])
REJECTED = shared_cases("exprs/exprs.json", still_rejected)


@pytest.mark.parametrize(
    ("suite", "function", "least_calls"),
    [
        ("numpy._core.tests.test_einsum", "numpy.einsum", 15_000),
        ("opt_einsum.tests", "opt_einsum.contract", 10_000),
    ],
)
def test_every_call_of_a_peer_suite(suite, function, least_calls):
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    options = ["-q", "-p", "shadow", "-p", "no:cacheprovider", "--noconftest", "--tb=short"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--pyargs", suite],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    found = json.loads(Path("shadow.json").read_text())
    if mismatches := found["mismatches"]:
        shown = "\n".join(line[:400] for line in mismatches[:: len(mismatches) // 60 + 1])
        summary = f"{len(mismatches)} mismatches, all in {Path('shadow.json').resolve()}"
        pytest.fail(f"{summary}:\n{shown}", pytrace=False)
    assert found["calls"][function] >= least_calls


@pytest.mark.parametrize("expr", ACCEPTED)
def test_accepted_by_numpy(rng, expr):
    for dtype in ["float64", "complex64", "int16"]:
        operands = [sample(rng, shape, dtype) for shape in shapes_for(expr)]
        for backend in es.backends():
            assert_einsum(es.einsum(expr, *operands, backend=backend), expr, *operands)


@pytest.mark.parametrize("case", REJECTED)
def test_rejected_by_numpy(rng, case):
    with pytest.raises(ValueError) as refusal:
        es.einsum(case["expr"], *(sample(rng, shape) for shape in case["shapes"]))
    assert isinstance(refusal.value, es.Error)


@pytest.mark.parametrize(
    "expr",
    ["ab,bc->ca", "ab,bc,cd->ad", "abc,bcd,dea", "aab,bcc->ac", "ab,ab,c->", "...a,ab", "ab->ba"],
)
def test_as_a_back_end_of_opt_einsum(rng, expr):
    operands = [sample(rng, shape) for shape in shapes_for(expr)]
    assert_einsum(opt_einsum.contract(expr, *operands, backend="einstream"), expr, *operands)
    compiled = opt_einsum.contract_expression(expr, *map(np.shape, operands))
    assert_einsum(compiled(*operands, backend="einstream"), expr, *operands)
