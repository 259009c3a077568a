"""The full state of a random circuit, against qsim in the same precision.

The circuit has the pattern of Google's Sycamore experiments, on the first qubits of a grid. The peer
is qsim with the fastest of its limits on fused gates. einstream is given one operand for each gate.
"""

import functools
import os
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from unittest import mock

import einstream as es
import numpy as np
import opt_einsum

from benchmarks import machine
from benchmarks.harness import Array, Call, Settings, Side, check_equal, race, timed
from benchmarks.rows import Row

QUBITS = 26
GRID_WIDTH = 5


def run(settings: Settings) -> Iterator[Row]:
    if not find_spec("qsimcirq"):
        print("skipped: it needs qsimcirq")
        return
    qubits = settings.size(QUBITS, 8)
    for cycles in (8, 20):
        if settings.wants(name := f"{qubits} qubits, {cycles} cycles"):
            yield _measure(settings, name, random_circuit(qubits, cycles))


def random_circuit(count: int, cycles: int) -> Any:
    import cirq

    qubits = [cirq.GridQubit(*divmod(number, GRID_WIDTH)) for number in range(count)]
    return cirq.experiments.random_rotations_between_grid_interaction_layers_circuit(
        qubits,
        cycles,
        two_qubit_op_factory=lambda a, b, _: cirq.FSimGate(np.pi / 2, np.pi / 6)(a, b),
        seed=0,
    )


def as_einsum(circuit: Any) -> tuple[str, list[Array]]:
    import cirq

    wires = {
        qubit: opt_einsum.get_symbol(n) for n, qubit in enumerate(sorted(circuit.all_qubits()))
    }
    terms = list(wires.values())
    operands = [np.array([1, 0], np.complex64) for _ in wires]
    label_count = len(wires)
    for gate in circuit.all_operations():
        before = "".join(wires[qubit] for qubit in gate.qubits)
        for qubit in gate.qubits:
            wires[qubit] = opt_einsum.get_symbol(label_count)
            label_count += 1
        terms.append("".join(wires[qubit] for qubit in gate.qubits) + before)
        operands.append(cirq.unitary(gate).astype(np.complex64).reshape([2] * len(terms[-1])))
    return ",".join(terms) + "->" + "".join(wires.values()), operands


def _measure(settings: Settings, name: str, circuit: Any) -> Row:
    import qsimcirq

    def simulate(fused_qubits: int) -> Any:
        options = qsimcirq.QSimOptions(
            max_fused_gate_size=fused_qubits, cpu_threads=machine.threads()
        )
        return qsimcirq.QSimSimulator(options).simulate_into_1d_array(circuit)[1]

    expression, operands = as_einsum(circuit)
    ours = functools.partial(es.einsum, expression, *operands)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        start = time.perf_counter()
        state = ours().ravel()
        note = (
            f"the first call, which searches for an order, took {time.perf_counter() - start:.1f} s"
        )
    check_equal(state[::1021], simulate(4)[::1021], "qsim")
    del state
    peers = {
        f"qsim, fusing {n}": _repeated(settings, functools.partial(simulate, n)) for n in (3, 4, 5)
    }
    return race(settings, _repeated(settings, ours), peers, 0).cost_row(name, 1.5, note=note)


def _repeated(settings: Settings, call: Call) -> Side:
    """Times the second of two calls, which gets the pages that the first has just freed.

    On a virtual machine, other pages for a state can take longer to fault in than the circuit does.
    """
    side = timed(settings, call)

    def second() -> float:
        call()
        return side()

    return second
