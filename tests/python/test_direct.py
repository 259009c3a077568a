"""Small einsums that run with no plan, plans that are called, and `einsum_many`."""

import itertools
import string
import threading

import numpy as np
import opt_einsum.testing
import pytest

import einstream as es
from references import assert_einsum

TYPES = ["float32", "float64", "complex64", "complex128"]


def strided(rng, shape, dtype):
    """An array in any order, perhaps with gaps or reversed axes."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    steps = rng.choice([1, 1, 1, 1, 1, 1, 2, -1], len(shape))
    stored = [shape[axis] * abs(step) for axis, step in zip(order, steps)]
    values = rng.standard_normal(stored) + (1j * rng.standard_normal(stored) if "x" in dtype else 0)
    view = np.array(values, dtype)[(*(slice(None, None, step) for step in steps), ...)]
    return view.transpose(np.argsort(order))


def random_einsum(rng, count, dtype, most_points):
    """It may have batches, diagonals, and indices that one operand sums alone."""
    labels = list(string.ascii_letters[: rng.integers(1, 8)])
    most = max(3, int(1.6 * most_points ** (1 / len(labels))))
    extents = {label: int(rng.integers(1, most)) for label in labels}
    terms = []
    for _ in range(count):
        size = rng.integers(0, min(len(labels), 4) + 1)
        terms.append("".join(rng.choice(labels, size, replace=most < 30 and rng.random() < 0.1)))
    output = [label for label in rng.permutation(labels) if label in "".join(terms)]
    expression = ",".join(terms) + "->" + "".join(own for own in output if rng.random() < 0.6)
    return expression, [strided(rng, [extents[own] for own in term], dtype) for term in terms]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("count", "points"), [(2, 100), (2, 3e4), (2, 1e6), (3, 1e4), (6, 1e5)])
def test_random_einsums(rng, dtype, count, points):
    for _ in range(60):
        expression, operands = random_einsum(rng, count, dtype, points)
        got = es.einsum(expression, *operands)
        assert got.dtype == dtype
        assert_einsum(got, expression, *operands)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_edge_of_a_tile(rng, dtype):
    for rows, columns in np.ndindex(9, 70):
        a, b = strided(rng, (rows + 1, 3), dtype), strided(rng, (3, columns + 1), dtype)
        np.testing.assert_allclose(es.einsum("ik,kj->ij", a, b), a @ b, atol=1e-5)


def test_special_values_stay_in_their_places():
    a, b = np.ones((5, 3)), np.ones((3, 7))
    a[1, 2], b[0, 4] = np.nan, np.inf
    np.testing.assert_array_equal(es.einsum("ik,kj->ij", a, b), np.einsum("ik,kj->ij", a, b))


def test_one_expression_serves_other_ranks_and_broadcasts(rng):
    for left, right in [((3,), (3,)), ((2, 3), (3,)), ((2, 3), (4, 1, 3)), ((2, 3), (1,))]:
        a, b = rng.random(left), np.broadcast_to(rng.random(), right)
        assert_einsum(es.einsum("...k,...k->...", a, b), "...k,...k->...", a, b)
    with pytest.raises(es.Error, match="is 3 in operand 0"):
        es.einsum("...k,...k->...", np.ones(3), np.ones(4))


@pytest.mark.parametrize("axes", [0, 1, 2, (1, 0), [(-1, 0), [1, -1]], ((), ()), (np.int8(1), 0)])
def test_tensordot(rng, axes):
    a, b = strided(rng, (3, 3, 3), "complex128"), strided(rng, (3, 3, 3), "complex128")
    np.testing.assert_allclose(es.tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)


@pytest.mark.parametrize(
    "axes", [3, (2, 0), (0, -3), ((0, 0), (0, 1)), ((0, 1), (0, 0)), ((0, 1), 0)]
)
def test_tensordot_refuses_bad_axes(axes):
    with pytest.raises(es.Error):
        es.tensordot(np.ones((2, 2)), np.ones((2, 2)), axes)


def test_a_long_chain_reuses_its_memory_rightly(rng):
    extents = rng.integers(1, 40, 61)
    matrices = [rng.random(shape) / shape[0] for shape in itertools.pairwise(extents)]
    letters = [opt_einsum.get_symbol(n) for n in range(61)]
    expression = ",".join(map("".join, itertools.pairwise(letters))) + f"->a{letters[-1]}"
    halves = [(0, 1)] * 59
    for optimize in (None, halves):
        got = es.einsum(expression, *matrices, optimize=optimize)
        np.testing.assert_allclose(got, np.linalg.multi_dot(matrices))


def test_the_configured_budget_still_holds():
    with es.config(memory="1MiB"), pytest.raises(MemoryError):
        es.einsum("i,j->ij", np.ones(1000), np.ones(1000))


@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"order": "F"}, {"alpha": 2}], ids=str)
@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_plan_from_shapes_is_called(rng, options, count):
    for _ in range(15):
        expression, operands = random_einsum(rng, count, "complex64", 1e4)
        shapes = [operand.shape for operand in operands]
        plan = es.plan(expression, *shapes, shapes=True, dtype="complex64", **options)
        for own in (operands, [np.array(operand.real, "float64") for operand in operands]):
            got = plan(*own)
            assert np.asarray(got).flags["F" if "order" in options else "C"]
            assert_einsum(got / options.get("alpha", 1), expression, *own)


def test_a_plans_path_is_what_it_runs(rng):
    for seed in range(10):
        expression, shapes = opt_einsum.testing.rand_equation(
            4 + 2 * seed, 3, 1, seed=seed, d_max=4
        )
        plan = es.plan(expression, *shapes, shapes=True)
        again = es.plan(expression, *shapes, shapes=True, optimize=plan.path)
        assert (again.path, again.flops) == (plan.path, plan.flops)
        operands = [rng.random(shape) for shape in shapes]
        expected = opt_einsum.contract(expression, *operands, optimize=plan.path)
        np.testing.assert_allclose(plan(*operands), expected)


def test_a_plan_takes_files_too_and_refuses_other_shapes(rng):
    a, b = rng.random((2, 5, 5))
    np.save("a.npy", a)
    plan = es.plan((5, 5), [0, 1], (5, 5), [1, 2], shapes=True)
    np.testing.assert_allclose(plan("a.npy", b), a @ b)
    for call, cause in [
        (lambda: plan(a), "2 operands"),
        (lambda: plan(a, b[:, :4]), "operand 1"),
        (plan.run, "from shapes"),
        (es.open(a).plan(), "run"),
        (lambda: es.plan("i->", a, shapes=True), "shape"),
    ]:
        with pytest.raises(es.Error, match=cause):
            call()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("expression", ["ik,kj->ij", "ik,kj,ij->", "ik,kj,ij->ji"])
def test_many(rng, expression, threads):
    items = []
    for number in range(700):
        i, j, k = rng.integers(0, 300 if number % 100 == 0 else 20, 3)
        dtype = rng.choice([*TYPES, "int32"])
        shapes = [(i, k), (k, j), (i, j)][: expression.count(",") + 1]
        items.append([strided(rng, shape, dtype) for shape in shapes])
    for got, item in zip(
        es.einsum_many(expression, iter(items), threads=threads), items, strict=True
    ):
        assert type(got) is type(es.einsum(expression, *item))
        assert_einsum(got, expression, *item)


def test_many_names_a_bad_item_and_keeps_to_the_budget():
    good = (np.ones((300, 2)), np.ones((2, 300)))
    assert es.einsum_many("ik,kj->ij", []) == []
    with pytest.raises(ValueError, match="item 1"):
        es.einsum_many("ik,kj->ij", [good, good[:1]])
    with pytest.raises(TypeError, match="tuple of operands"):
        es.einsum_many("ik,kj->ij", good)
    for memory in ("4MiB", "40MiB"):
        with pytest.raises(MemoryError, match="item"):
            es.einsum_many("ik,kj->ij", [good] * 100, memory=memory)


def test_threads_call_at_once(rng):
    blocks = [tuple(rng.random((2, n, n))) for n in range(1, 120, 3)]
    results = []

    def work():
        results.append(es.einsum_many("ik,kj->ij", blocks))
        results.append([es.tensordot(a, b, 1) for a, b in blocks])

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(results) == 8
    for products in results:
        for got, (a, b) in zip(products, blocks):
            np.testing.assert_allclose(got, a @ b)


@pytest.mark.parametrize(
    "expression", ["01,12->02", "#',\"#->\"'", "\\{,{}->}\\", "21,10", "÷ ×,×ø"]
)
def test_any_character_is_a_label(rng, expression):
    a, b = rng.random((2, 4, 4))
    expected = opt_einsum.contract(expression, a, b)
    for options in ({}, {"threads": 1}):
        np.testing.assert_allclose(es.einsum(expression, a, b, **options), expected)
    compile(es.plan(expression, a, b).emit("torch"), "exported", "exec")


def test_labels_that_count_through_unicodes_spaces(rng):
    letters = [chr(code) for code in range(0x1FFF, 0x2030)]
    matrices = list(rng.random((len(letters) - 1, 2, 2)))
    expression = (
        ",".join(map("".join, itertools.pairwise(letters))) + f"->{letters[0]}{letters[-1]}"
    )
    np.testing.assert_allclose(es.einsum(expression, *matrices), np.linalg.multi_dot(matrices))
    assert es.einsum("i\u2009,\u00a0i", np.ones(3), np.ones(3)) == 3


def test_the_interleaved_form_takes_any_hashable(rng):
    a, b = rng.random((2, 3)), rng.random((3, 4))
    bond = frozenset([1])
    np.testing.assert_allclose(
        es.einsum(a, ["x", bond], b, [bond, (0, 1)], [(0, 1), "x"]), (a @ b).T
    )
    np.testing.assert_allclose(es.einsum(a, ["up", "k"], b, ["k", "down"]), (a @ b).T)
    with pytest.raises(TypeError, match="hashed"):
        es.einsum(a, [[0], [1]])


def test_an_optimiser_is_asked_and_an_unknown_name_warns(rng):
    class Backwards(opt_einsum.paths.PathOptimizer):
        def __call__(self, inputs, output, size_dict, memory_limit=None):
            assert [[size_dict[label] for label in term] for term in inputs] == [
                [9, 9],
                [9, 9],
                [9],
            ]
            return [(0, 1), (0, 1)]

    operands = "ij,jk,k->i", rng.random((9, 9)), rng.random((9, 9)), rng.random(9)
    assert es.plan(*operands, optimize=Backwards()).path == [(0, 1), (0, 1)]
    for optimize in (opt_einsum.RandomGreedy(), opt_einsum.DynamicProgramming(), "auto-hq"):
        assert es.plan(*operands, optimize=optimize).path == [(1, 2), (0, 1)]
    with pytest.warns(es.BackendWarning, match="'gredy'"):
        assert_einsum(es.einsum(*operands, optimize="gredy"), *operands)


def test_integer_labels_may_be_negative_huge_or_numpys(rng):
    a, b = rng.random((2, 3)), rng.random((3, 4))
    np.testing.assert_allclose(es.einsum(a, [-1, 1], b, [1, -2], [-1, -2]), a @ b)
    np.testing.assert_allclose(es.einsum(a, [2**70, 1], b, [1, -2]), (a @ b).T)
    np.testing.assert_allclose(es.einsum(a, [np.array(0), 1], b, np.array([1, 2])), a @ b)


def test_errors_name_the_labels_that_were_given():
    a = np.ones((3, 4))
    with pytest.raises(es.Error, match="'rihgt' is in no operand"):
        es.einsum(a, ["left", "right"], ["rihgt"])
    with pytest.raises(es.Error, match=r"\('bond', 1\) is 4"):
        es.einsum(a, ["left", ("bond", 1)], a, [("bond", 1), "right"])


def test_a_result_of_too_many_axes_is_refused():
    a = np.ones((1,) * 33)
    letters = "".join(map(opt_einsum.get_symbol, range(66)))
    with pytest.raises(es.Error, match="66 axes"):
        es.tensordot(a, a, 0)
    with pytest.raises(es.Error, match="66 axes"):
        es.einsum_many(f"{letters[:33]},{letters[33:]}", [(a, a)])
    assert es.tensordot(a, a, 1).shape == (1,) * 64


def test_a_called_plan_keeps_the_precision_that_it_was_made_with(rng):
    a = rng.standard_normal((64, 64), np.float32)
    with es.config(precision="bf16"):
        plan = es.plan("ij,jk", a, a)
    np.testing.assert_array_equal(plan(a, a), plan.run())
    assert abs(plan(a, a) - a @ a).max() > 1e-3


def test_a_path_serves_types_that_numpy_computes():
    a = np.arange(4, dtype=object).reshape(2, 2)
    got = es.einsum("ij,jk,kl", a, a, a, optimize=[(0, 1), (0, 1)])
    np.testing.assert_array_equal(got, a @ a @ a)


def test_malformed_paths_axes_and_shapes_are_our_errors():
    a = np.ones((2, 2))
    for call in [
        lambda: es.einsum("ij,jk,kl", a, a, a, optimize=np.einsum_path("ij,jk,kl", a, a, a)),
        lambda: es.einsum("ij,jk", a, a, optimize=[(0.0, 1.0)]),
        lambda: es.tensordot(a, a, None),
        lambda: es.tensordot(a, a, ([0], [0], [1])),
        lambda: es.plan("ij->", (10**10, 10**10), shapes=True),
    ]:
        with pytest.raises(es.Error):
            call()
