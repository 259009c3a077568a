"""Large networks: in memory a slice at a time, under a budget, and from other libraries."""

import cotengra
import numpy as np
import opt_einsum
import opt_einsum.testing
import pytest
import quimb.tensor as qtn

import einstream as es
from references import sample

OPTIONS = [{}, {"threads": 1}, {"threads": 5, "memory": "1GiB"}, {"order": "F"}, {"alpha": 1}]


def assert_near(got, expected):
    error = np.linalg.norm(np.ravel(got - expected)) / np.linalg.norm(np.ravel(expected))
    assert got.shape == expected.shape
    assert error < 1000 * np.finfo(got.dtype).eps


def gates_on_a_state(rng, extents, count, dtype):
    """The interleaved operands, and the result of applying them in turn."""
    state = sample(rng, extents, dtype)
    wires = list(range(len(extents)))
    arguments = [state, list(wires)]
    fresh = iter(range(len(wires), 10**6))
    for _ in range(count):
        axes = [int(axis) for axis in rng.choice(len(wires), rng.integers(1, 4), replace=False)]
        shape = [extents[axis] for axis in axes]
        before = [wires[axis] for axis in axes]
        moved = np.moveaxis(state, axes, range(len(axes)))
        if rng.random() < 0.3:
            diagonal = 1 + sample(rng, shape, dtype) / 4
            arguments += [diagonal, before]
            moved = (moved.T * diagonal.T).T
        else:
            gate = np.linalg.qr(sample(rng, [np.prod(shape)] * 2, dtype))[0].reshape(shape * 2)
            for axis in axes:
                wires[axis] = next(fresh)
            arguments += [gate, [wires[axis] for axis in axes] + before]
            moved = np.tensordot(gate, moved, len(axes))
        state = np.moveaxis(moved, range(len(axes)), axes)
    return [*arguments, wires], state


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("extents", [[2] * 18, [3] * 11, [37, 2, 5, 1, 3, 2, 4, 2, 7, 3]], ids=len)
def test_gates_on_a_state(rng, extents, dtype):
    arguments, expected = gates_on_a_state(rng, extents, 24, dtype)
    in_turn = [(0, 1)] + [(0, last) for last in range(23, 0, -1)]
    for options in [*OPTIONS, {"optimize": in_turn}]:
        assert_near(es.einsum(*arguments, **options), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_with_batches_and_lone_sums(rng, seed):
    inputs, output, _, extents = cotengra.utils.rand_equation(
        14 + seed, 3, n_out=seed % 3, n_hyper_in=2, n_hyper_out=seed % 2, d_max=4, seed=seed
    )
    terms = ["".join(term) for term in inputs]
    extents |= {"甲": 3, "乙": 37 * (seed % 2) + 1}
    terms[0] += "甲"
    terms[1::2] = [term + "乙" for term in terms[1::2]]
    expression = ",".join(terms) + "->" + "".join(output) + "乙"
    operands = [rng.random([extents[label] for label in term[::-1]]).T for term in terms]
    expected = opt_einsum.contract(expression, *operands)
    for options in [*OPTIONS, {"order": "C"}]:
        assert_near(es.einsum(expression, *operands, **options), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_labels_that_many_operands_share(rng, dtype):
    """As in a quantum Fourier transform, each summed label is tied to all the outputs so far."""
    count = 17
    arguments = []
    expected = np.ones((), dtype)
    for summed in range(count):
        factor = np.ones(2, dtype)
        for kept in range(summed + 1):
            tie = (0.5 + rng.random((2, 2))).astype(dtype)
            arguments += [tie, [kept, count + summed]]
            factor = factor[..., None, :] * tie
        expected = expected[..., None] * factor.sum(-1)
    arguments.append(list(range(count)))
    assert es.plan(*arguments).flops < (100 if "x" in dtype else 25) * expected.size
    for options in OPTIONS:
        assert_near(es.einsum(*arguments, **options), expected)


def test_a_wide_tree_has_the_same_bits_on_every_call(rng):
    matrices = list(rng.random((64, 48, 48)) / 24)
    arguments = [own for n, matrix in enumerate(matrices) for own in (matrix, [n, n + 1])]
    first = es.einsum(*arguments, optimize=[(0, 1)] * 63)
    assert_near(first, np.linalg.multi_dot(matrices))
    for _ in range(5):
        np.testing.assert_array_equal(es.einsum(*arguments, optimize=[(0, 1)] * 63), first)


def test_twenty_thousand_operands(rng):
    matrices = np.linalg.qr(rng.standard_normal((20_000, 2, 2)))[0]
    expected = np.eye(2)
    arguments = []
    for n, matrix in enumerate(matrices):
        arguments += [matrix, [n, n + 1]]
        expected = expected @ matrix
    np.testing.assert_allclose(es.einsum(*arguments), expected, atol=1e-10)
    with pytest.raises(MemoryError, match="so many operations"):
        es.einsum(*arguments, memory="18MiB", threads=2)


def test_a_tight_budget_adds_little_work(rng):
    inputs, _, shapes, _ = cotengra.utils.lattice_equation([6, 6], cyclic=True, d_min=3)
    expression = ",".join(map("".join, inputs)) + "->"
    operands = [rng.random(shape) for shape in shapes]
    roomy = es.plan(expression, *operands, memory="8GiB")
    tight = es.plan(expression, *operands, memory="2MiB", scratch=False, threads=2)
    assert roomy.peak_memory > 4 * tight.peak_memory
    assert tight.flops < 10 * roomy.flops
    assert_near(tight.run(), opt_einsum.contract(expression, *operands, optimize=roomy.path))


@pytest.mark.parametrize("slices", [1, 8])
@pytest.mark.parametrize("open_labels", [0, 3])
def test_cotengra(rng, slices, open_labels):
    inputs, output, shapes, extents = cotengra.utils.rand_equation(14, 3, open_labels, 1, seed=1)
    operands = [rng.random(shape) for shape in shapes]
    tree = cotengra.array_contract_tree(inputs, output, extents, optimize="greedy")
    expected = tree.contract(operands)
    assert_near(es.einsum(tree.get_eq(), *operands, optimize=tree), expected)
    if slices > 1:
        tree = tree.slice(target_slices=slices, seed=0)
        tree = tree.remove_ind(tree.output[1]) if open_labels else tree
    got = tree.contract(operands, backend="einstream")
    assert isinstance(got, es.Tensor) == bool(set(tree.sliced_inds) & set(tree.output))
    assert_near(np.asarray(got), expected)
    mantissa, exponent = tree.contract(operands, backend="einstream", strip_exponent=True)
    assert_near(np.asarray(mantissa * 10**exponent), expected)


def lowest_energy():
    hamiltonian = qtn.MPO_ham_heis(8)
    solver = qtn.DMRG2(hamiltonian, bond_dims=[16], p0=qtn.MPS_rand_state(8, 16, seed=0))
    solver.solve(tol=1e-10)
    return solver.energy


def evolved_state():
    evolution = qtn.TEBD(qtn.MPS_neel_state(6), qtn.ham_1d_heis(6), progbar=False)
    evolution.update_to(0.5, dt=0.1)
    return evolution.pt.to_dense()


def norm_by_boundary():
    return qtn.PEPS.rand(3, 3, 2, seed=0).make_norm().contract_boundary(max_bond=16)


def circuit_state():
    circuit = qtn.Circuit(5)
    for qubit in [*range(4), *range(4)]:
        circuit.apply_gate("U3", 0.3 + qubit, 0.5, 0.7, qubit)
        circuit.apply_gate("CNOT", qubit, qubit + 1)
    return np.append(
        circuit.to_dense(optimize="greedy"), circuit.amplitude("01011", optimize="greedy")
    )


@pytest.mark.parametrize("job", [lowest_energy, evolved_state, norm_by_boundary, circuit_state])
def test_quimb(job, monkeypatch):
    expected = job()
    calls = []
    for name in ("direct_tensordot", "direct_einsum"):
        function = getattr(es._native, name)
        monkeypatch.setattr(
            es._native, name, lambda *own, function=function: calls.append(1) or function(*own)
        )
    with qtn.contract_backend("einstream"), qtn.tensor_linop_backend("einstream"):
        np.testing.assert_allclose(job(), expected, atol=1e-8)
    assert calls
