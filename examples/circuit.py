"""Amplitudes of a random quantum circuit, contracted as a tensor network.

Exits with 1 unless they match those of a state-vector simulation in numpy.
"""

import argparse
import itertools
import math
import sys
import time
from typing import Any, NamedTuple

import einstream as es
import numpy as np
from numpy.typing import NDArray

# Left unmeasured, so that one contraction gives 2^4 amplitudes.
OPEN_QUBITS = 4
TOLERANCE = 1e-10

ComplexArray = NDArray[np.complex128]


class Gate(NamedTuple):
    qubits: tuple[int, int]
    unitary: ComplexArray  # Two output axes, then two input axes.


def random_circuit(qubits: int, depth: int, rng: np.random.Generator) -> list[Gate]:
    """Random gates between neighbours on a grid. Four layers in turn cover all its edges."""
    width = math.ceil(math.sqrt(qubits))
    gates = []
    for layer in range(depth):
        vertical, parity = layer % 2, layer // 2 % 2
        for qubit in range(qubits):
            row, column = divmod(qubit, width)
            neighbour = qubit + (width if vertical else 1)
            on_grid = neighbour < qubits and (vertical or column + 1 < width)
            if on_grid and (row if vertical else column) % 2 == parity:
                unitary, _ = np.linalg.qr(rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)))
                gates.append(Gate((qubit, neighbour), unitary.reshape(2, 2, 2, 2)))
    return gates


def by_network(gates: list[Gate], qubits: int, bits: list[int]) -> ComplexArray:
    """The amplitudes of all outcomes whose first qubits read `bits`."""
    basis = np.eye(2, dtype=np.complex128)
    labels = itertools.count()
    wires = [next(labels) for _ in range(qubits)]  # Each qubit's latest label.

    # The interleaved form: each operand, then its labels, which may be any integers.
    arguments: list[Any] = []
    for wire in wires:
        arguments += [basis[0], [wire]]
    for (p, q), unitary in gates:
        inputs = [wires[p], wires[q]]
        wires[p], wires[q] = next(labels), next(labels)
        arguments += [unitary, [wires[p], wires[q], *inputs]]
    for qubit, bit in enumerate(bits):
        arguments += [basis[bit], [wires[qubit]]]
    return np.asarray(es.einsum(*arguments, wires[len(bits) :]))


def by_state_vector(gates: list[Gate], qubits: int, bits: list[int]) -> ComplexArray:
    state = np.zeros((2,) * qubits, np.complex128)
    state[(0,) * qubits] = 1
    for axes, unitary in gates:
        state = np.moveaxis(np.tensordot(unitary, state, ((2, 3), axes)), (0, 1), axes)
    return np.array(state[tuple(bits)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=24)
    parser.add_argument("--depth", type=int, default=12, help="layers of gates (12)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    qubits = arguments.qubits
    if qubits < 2 or arguments.depth < 4:
        parser.error("it takes at least 2 qubits, and a depth of 4 for a gate to reach each")

    rng = np.random.default_rng(arguments.seed)
    gates = random_circuit(qubits, arguments.depth, rng)
    bits = rng.integers(2, size=max(qubits - OPEN_QUBITS, 0)).tolist()
    print(f"{qubits} qubits, {len(gates)} gates, {2 ** (qubits - len(bits))} amplitudes")

    start = time.perf_counter()
    amplitudes = by_network(gates, qubits, bits)
    print(f"tensor network  {time.perf_counter() - start:.2f} s", flush=True)
    start = time.perf_counter()
    expected = by_state_vector(gates, qubits, bits)
    print(f"state vector    {time.perf_counter() - start:.2f} s")

    error = np.linalg.norm(amplitudes - expected) / np.linalg.norm(expected)
    print(f"relative error  {error:.1e} (allowed: {TOLERANCE:.0e})")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
