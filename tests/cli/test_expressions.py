"""The einsum language and the element types, against numpy."""

import ast
import itertools
import string

import numpy as np
import pytest

from expressions import random_chunks, random_expression, shapes_for
from layouts import HDF5_LAYOUTS, NPY_LAYOUTS, load, save_all, store
from references import DTYPES, assert_close, assert_einsum, sample, shared_cases, still_rejected

COMMON_DTYPES = ["float64", "float32", "complex128", "complex64"]


@pytest.mark.parametrize("seed", range(60))
def test_random_expression_types_and_layouts(cli, seed, backends):
    rng = np.random.default_rng(seed)
    expr, shapes = random_expression(rng)
    if rng.random() < 0.5:
        dtypes = [rng.choice(COMMON_DTYPES)] * len(shapes)
    else:
        dtypes = rng.choice(DTYPES, len(shapes))
    operands = [sample(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes)]
    layouts = [rng.choice(NPY_LAYOUTS if rng.random() < 0.3 else HDF5_LAYOUTS) for _ in shapes]
    locations = [store(f"in{i}", x, layouts[i], rng) for i, x in enumerate(operands)]

    output, flags = "out.npy", ["--order", rng.choice(["C", "F"])]
    if rng.random() < 0.6:
        output, flags = "out.h5:/out", []
        shape = np.einsum(expr, *map(np.ones, shapes), optimize="greedy").shape
        if shape and rng.random() < 0.7:
            flags = ["--chunks", ",".join(map(str, random_chunks(rng, shape)))]
            flags += ["--compress", "gzip"] if rng.random() < 0.4 else []

    for backend in backends:
        job = [expr, *locations, "-o", output, "--overwrite", *flags, "--backend", backend]
        job += ["--threads", rng.choice([1, 2, 3, 8])]
        least = cli.least_budget(*job)
        for budget in [least, int(least * rng.choice([1.5, 3, 1000]))]:
            print(*job, "--memory", budget, shapes, dtypes, layouts)
            report = cli.report(*job, "--memory", budget)
            assert_einsum(load(output), expr, *operands)
            assert report["peak_memory"] <= budget


@pytest.mark.parametrize("dtype", COMMON_DTYPES)
def test_product_of_many_tiles(cli, rng, dtype, backend):
    operands = [sample(rng, shape, dtype) for shape in [(389, 517), (517, 263)]]
    cli.einsum("ik,kj->ij", *save_all(operands), "-o", "c.npy", "--backend", backend, least=True)
    assert_einsum(load("c.npy"), "ik,kj->ij", *operands)


@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("ab,bc,cd,de->ae", [(401, 389), (389, 417), (417, 395), (395, 403)]),
        ("ab,bc,cd,da->", [(401, 389), (389, 417), (417, 395), (395, 401)]),
        ("pqrs,pi,qa,rj,sb->iajb", [(23,) * 4, (23, 19), (23, 21), (23, 19), (23, 21)]),
    ],
)
def test_chain_whose_intermediates_do_not_fit(cli, rng, folder, expr, shapes, backend):
    operands = [sample(rng, shape) for shape in shapes]
    (folder / "scratch").mkdir()
    flags = ["-o", "out.npy", "--scratch", "scratch", "--backend", backend]
    cli.einsum(expr, *save_all(operands), *flags, least=True)
    assert_einsum(load("out.npy"), expr, *operands)
    assert list((folder / "scratch").iterdir()) == []


@pytest.mark.parametrize("expr", shared_cases("exprs/exprs.json", lambda all: all["accepted"]))
def test_expression_that_numpy_accepts(cli, rng, expr):
    operands = [sample(rng, shape) for shape in shapes_for(expr)]
    cli.einsum("-o", "out.npy", "--", expr, *save_all(operands))
    assert_einsum(load("out.npy"), expr, *operands)


@pytest.mark.parametrize("case", shared_cases("exprs/exprs.json", still_rejected))
def test_expression_that_numpy_rejects(cli, rng, case):
    locations = save_all([sample(rng, shape) for shape in case["shapes"]])
    assert "Usage" not in cli.refusal("einsum", "-o", "out.npy", "--", case["expr"], *locations)


@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("ik,kj->ij", [(0, 4), (4, 3)]),
        ("ij->", [(0, 3)]),
        ("ij,j->i", [(3, 0), (1,)]),
        ("ii->i", [(0, 0)]),
        ("i,j->ij", [(3,), (0,)]),
    ],
)
@pytest.mark.parametrize("output", ["out.npy", "out.h5:/out"])
def test_empty_axes(cli, rng, expr, shapes, output):
    operands = [sample(rng, shape) for shape in shapes]
    cli.einsum(expr, *save_all(operands), "-o", output)
    np.testing.assert_array_equal(load(output), np.einsum(expr, *operands), strict=True)


@pytest.mark.parametrize("first", DTYPES)
def test_mixed_types(cli, rng, first):
    for second in DTYPES:
        operands = [sample(rng, (5, 7), first), sample(rng, (7, 3), second)]
        cli.einsum("ik,kj->ij", *save_all(operands), "-o", f"{second}.npy")
        assert_einsum(load(f"{second}.npy"), "ik,kj->ij", *operands)


def test_integers_are_exact_beyond_the_reach_of_floats(cli, backend):
    locations = save_all([np.array([2**53 + 1, 2]), np.array([3, 1])])
    assert cli.printed("i,i->", *locations, "--backend", backend) == 3 * (2**53 + 1) + 2


def test_infinities_and_nans_stay_in_their_rows(cli, rng, backend):
    a, b = sample(rng, (37, 41)), sample(rng, (41, 29))
    a[3, 40], a[36, 0] = np.inf, np.nan
    cli.einsum("ik,kj->ij", *save_all([a, b]), "-o", "c.npy", "--backend", backend)
    np.testing.assert_allclose(load("c.npy"), np.einsum("ik,kj->ij", a, b), atol=1e-13)


def test_any_letter_is_a_label(cli, rng):
    a, b = sample(rng, (3, 4)), sample(rng, (4, 5))
    assert_close(cli.printed("α字,字ж->жα", *save_all([a, b])), (a @ b).T)


def test_more_than_52_labels(cli, rng):
    labels = string.ascii_letters + "αβγδεζηθικλμ"
    matrices = [np.linalg.qr(sample(rng, (3, 3)))[0] for _ in labels[1:]]
    expr = ",".join(map("".join, itertools.pairwise(labels))) + f"->{labels[0]}{labels[-1]}"
    assert_close(cli.printed(expr, *save_all(matrices)), np.linalg.multi_dot(matrices))


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int64"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3)], ids=str)
def test_a_small_result_is_printed_in_full(cli, rng, shape, dtype):
    values = sample(rng, shape, dtype)
    assert ast.literal_eval(cli.einsum("...", *save_all([values])).strip()) == values.tolist()


def test_the_same_run_gives_the_same_bits(cli, rng, backend):
    locations = save_all([sample(rng, (67, 5003), "float32"), sample(rng, (5003, 59), "float32")])
    flags = ["--threads", 4, "--backend", backend]
    for run in range(4):
        cli.einsum("ik,kj->ij", *locations, "-o", f"{run}.npy", *flags, least=True)
    assert len({load(f"{run}.npy").tobytes() for run in range(4)}) == 1
