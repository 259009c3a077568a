"""The cost of small calls, as tensor-network libraries make them."""

import functools
import time
from collections.abc import Iterator
from importlib.util import find_spec

import einstream as es
import numpy as np

from benchmarks.harness import Array, Settings, check_equal, race, race_calls, timed
from benchmarks.rows import Row, cost

PREPARED_SECONDS = 4e-6
SITES = 40


def run(settings: Settings) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    extents = np.ndindex(*[settings.size(8, 2)] * 4)
    pairs = [
        (rng.random((i + 1, j + 1, k + 1)), rng.random((k + 1, n + 1))) for i, j, k, n in extents
    ]
    peers = {"np.tensordot": lambda: [np.tensordot(a, b, (2, 0)) for a, b in pairs][-1]}
    for name, ours in [
        ("es.einsum", lambda: [es.einsum("ijk,kn->ijn", a, b) for a, b in pairs][-1]),
        ("es.tensordot", lambda: [es.tensordot(a, b, (2, 0)) for a, b in pairs][-1]),
    ]:
        if settings.wants(name := f"{name}, {len(pairs)} shapes in turn"):
            yield race_calls(settings, ours, peers, 0).row(name, 1)

    for expression in ("ik,kj->ij", "ik,kl,lj->ij"):
        if settings.wants(name := f"a prepared plan, {expression} at 8"):
            operands = list(rng.random((expression.count(",") + 1, 8, 8)))
            call = functools.partial(es.plan(expression, *operands), *operands)
            check_equal(call(), np.einsum(expression, *operands), "numpy")
            seconds = float(np.median([timed(settings, call)() for _ in range(settings.pairs)]))
            yield cost(name, "the limit", seconds, PREPARED_SECONDS, "seconds", 1)

    for most in (8, 32, 96):
        if settings.wants(name := f"3000 blocks of 1 to {most} a side"):
            sides = rng.integers(1, most + 1, (settings.size(3000, 30), 3))
            yield _blocks(
                settings, name, [(rng.random((m, k)), rng.random((k, n))) for m, k, n in sides]
            )

    if settings.wants(name := "DMRG2 in quimb, bond 96") and find_spec("quimb"):
        yield _dmrg(settings, name)


def _blocks(settings: Settings, name: str, blocks: list[tuple[Array, Array]]) -> Row:
    peers = {"a loop of @": lambda: [a @ b for a, b in blocks][-1]}
    return race_calls(settings, lambda: es.einsum_many("ik,kj->ij", blocks)[-1], peers, 0).row(
        name, 1
    )


def _dmrg(settings: Settings, name: str) -> Row:
    import quimb.tensor as qtn

    hamiltonian = qtn.MPO_ham_heis(settings.size(SITES, 6))
    bond = settings.size(96, 4)
    energies = {}

    def sweep(backend: str) -> float:
        start_state = qtn.MPS_rand_state(hamiltonian.L, bond, seed=0)
        solver = qtn.DMRG2(hamiltonian, bond_dims=[bond], cutoffs=0.0, p0=start_state)
        start = time.perf_counter()
        with qtn.contract_backend(backend), qtn.tensor_linop_backend(backend):
            solver.solve(tol=0.0, max_sweeps=4)
        energies[backend] = np.array(solver.energy)
        return time.perf_counter() - start

    ours, peer = (functools.partial(sweep, backend) for backend in ("einstream", "numpy"))
    ours(), peer()
    check_equal(energies["einstream"], energies["numpy"], "numpy", 1e-7)
    return race(settings, ours, {"numpy": peer}, 0).row(name, 1.1)
