"""`einsum` and its keywords, `tensordot`, `matmul` and `plan`."""

import os

import h5py
import numpy as np
import pytest

import einstream as es
from expressions import KNOWN_FAULTS, MATRIX, random_expression
from references import DTYPES, MIB, assert_close, assert_einsum, folder_contents, sample


@pytest.fixture
def a(rng):
    return sample(rng, (37, 41))


@pytest.fixture
def b(rng):
    return sample(rng, (41, 29))


@pytest.mark.parametrize("name", KNOWN_FAULTS)
def test_known_fault(name, backend):
    expr, operands, expected = KNOWN_FAULTS[name]
    got = es.einsum(expr, *operands, backend=backend)
    np.testing.assert_array_equal(got, expected, strict=True)
    out = np.full_like(expected, 77)
    es.einsum(expr, *operands, out=out, backend=backend)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("seed", range(100, 160))
def test_random_expression(seed, least):
    rng = np.random.default_rng(seed)
    expr, shapes = random_expression(rng)
    dtypes = rng.choice(DTYPES if seed % 2 else ["float64"], len(shapes))
    operands = [sample(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes)]
    operands = [np.flip(np.flip(x).copy(order="F")) if rng.random() < 0.5 else x for x in operands]
    for backend in es.backends():
        options = {"backend": backend, "threads": int(rng.choice([1, 2, 5]))}
        assert_einsum(es.einsum(expr, *operands, **options), expr, *operands)
        options |= {"out": f"{backend}.npy"}
        memory = least(es.einsum(expr, *operands, lazy=True), **options)
        es.einsum(expr, *operands, memory=memory, **options)
        assert_einsum(np.load(f"{backend}.npy"), expr, *operands)


def test_interleaved_form_with_many_labels(rng):
    matrices = [np.linalg.qr(sample(rng, (3, 3)))[0] for _ in range(70)]
    args = [item for i, matrix in enumerate(matrices) for item in (matrix, [i, i + 1])]
    assert_close(es.einsum(*args, [70, 0]), np.linalg.multi_dot(matrices).T)


def test_a_scalar_result_is_a_numpy_scalar(a):
    assert type(es.einsum("ij->", a)) is np.float64
    assert type(es.einsum("ij->", a.astype("f4"))) is np.float32
    assert type(es.einsum("i->", [True, True])) is np.int64


@pytest.mark.parametrize("expr", ["ij", "ji", "ii->i", "..."])
def test_a_result_is_never_a_view(rng, expr):
    square = sample(rng, (5, 5))
    square.flags.writeable = False
    got = es.einsum(expr, square)
    assert got.flags.writeable
    assert not np.may_share_memory(got, square)
    np.testing.assert_array_equal(got, np.einsum(expr, square))


@pytest.mark.parametrize("order", ["C", "F"])
def test_order(a, b, order):
    got = es.einsum("ik,kj->ij", a, b, order=order)
    assert got.flags[f"{order}_CONTIGUOUS"]
    assert_close(got, a @ b)


def test_dtype_and_casting(a, b):
    with pytest.raises(TypeError):
        es.einsum("ik,kj->ij", a, b, dtype="float32")
    with pytest.raises(TypeError):
        es.einsum("ik,kj->ij", a, b, out=np.empty((37, 29), "int64"), casting="same_kind")
    narrow = es.einsum("ik,kj->ij", a, b, dtype="float32", casting="same_kind")
    assert narrow.dtype == np.float32
    assert_close(narrow, a @ b, 1e-5)
    a, b = a.astype("f4"), b.astype("f4")
    assert_close(es.einsum("ik,kj->ij", a, b, dtype="float64"), a.astype("f8") @ b.astype("f8"))


def test_an_explicit_path_is_followed(rng):
    operands = [sample(rng, (50, 50)), sample(rng, (50, 50)), sample(rng, 50)]
    for first, flops in [((0, 1), 2 * 50**3 + 2 * 50**2), ((1, 2), 4 * 50**2)]:
        plan = es.plan("ij,jk,k->i", *operands, optimize=["einsum_path", first, (0, 1)])
        assert plan.flops == flops
        assert_einsum(plan.run(), "ij,jk,k->i", *operands)


@pytest.mark.parametrize("dtype", ["<f8", ">f8", "complex128"])
def test_out_with_strides_is_written_and_nothing_around_it(a, b, dtype):
    whole = np.full((60, 80), np.nan, dtype)
    out = whole[58:0:-2, 3:77:2].T
    assert es.einsum("ik,kj->ij", a, b, out=out) is out
    assert_close(out, a @ b)
    assert np.isnan(whole).sum() == whole.size - out.size


@pytest.mark.parametrize(
    "box", [np.s_[:300], np.s_[1:301], np.s_[299::-1], np.s_[100:]], ids=lambda box: str(box)
)
@pytest.mark.parametrize("expr", ["ij,jk->ik", "ij,ji->ij", "ij,ij->ji"])
def test_out_may_overlap_an_operand(rng, expr, box):
    whole = sample(rng, (400, 300))
    operand, before = whole[:300], whole[:300].copy()
    es.einsum(expr, operand, operand, out=whole[box])
    assert_einsum(whole[box], expr, before, before)


def test_the_output_file_may_be_an_input():
    np.save("a.npy", MATRIX)
    es.einsum("ij,jk->ik", "a.npy", "a.npy", out="./a.npy", overwrite=True)
    assert np.load("a.npy").tolist() == [[7, 10], [15, 22]]


def test_an_unsuitable_out_is_left_alone(a, b):
    frozen = np.full((37, 29), 0.5)
    frozen.flags.writeable = False
    for out in [frozen, np.full((29, 37), 0.5)]:
        with pytest.raises(ValueError):
            es.einsum("ik,kj->ij", a, b, out=out)
        assert (out == 0.5).all()


def test_out_as_a_location(a, b, folder):
    got = es.einsum("ik,kj->ij", a, b, out="c.h5:/g/C", chunks=(8, 9), compress="gzip")
    assert isinstance(got, es.Tensor)
    assert (got.shape, got.dtype, got.chunks) == ((37, 29), np.float64, (8, 9))
    assert_close(got, a @ b)
    with h5py.File("c.h5", "r") as file:
        assert (file["g/C"].chunks, file["g/C"].compression) == ((8, 9), "gzip")
        assert_close(file["g/C"], a @ b)
    es.einsum("ij->ji", got, out=folder / "t.npy", order="F")
    assert np.load("t.npy").flags.f_contiguous
    assert_close(np.load("t.npy"), (a @ b).T)


def test_alpha_and_beta_in_memory(rng, a, b, backend):
    assert_close(es.einsum("ik,kj->ij", a, b, alpha=-0.75, backend=backend), -0.75 * a @ b)
    out = sample(rng, (37, 29))
    expected = 1.5 * a @ b + 0.25 * out
    es.einsum("ik,kj->ij", a, b, out=out, alpha=1.5, beta=0.25, backend=backend)
    assert_close(out, expected)
    out[:] = np.nan
    es.einsum("ik,kj->ij", a, b, out=out, beta=0, backend=backend)
    assert_close(out, a @ b)


def test_beta_scales_out_when_the_sum_is_empty(a):
    expected = 0.5 * a
    es.einsum("ik,kj->ij", np.ones((37, 0)), np.ones((0, 41)), out=a, beta=0.5)
    assert_close(a, expected)


@pytest.mark.parametrize("out", ["c.npy", "c.h5:/C"])
def test_beta_adds_to_a_file(a, b, out):
    es.einsum("ik,kj->ij", a, b, out=out)
    assert_close(es.einsum("ik,kj->ij", a, b, out=out, alpha=1.5, beta=0.25), 1.75 * a @ b)


@pytest.mark.parametrize(
    ("left", "right", "axes"),
    [
        ((3, 4, 5), (4, 5, 6), 2),
        ((3, 4), (4, 2), 1),
        ((3,), (2, 2), 0),
        ((3, 4, 5), (4, 3, 2), ([1, 0], [0, 1])),
        ((3, 4), (2, 4), (-1, -1)),
        ((3, 4), (3, 4), 2),
    ],
)
def test_tensordot(rng, left, right, axes):
    x, y = sample(rng, left), sample(rng, right, "complex128")
    assert_close(es.tensordot(x, y, axes=axes), np.tensordot(x, y, axes))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (5, 4, 6)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul(rng, left, right):
    x, y = sample(rng, left), sample(rng, right)
    assert_close(es.matmul(x, y), x @ y)
    assert_close(es.open(x) @ es.open(y), x @ y)


@pytest.mark.parametrize("shape", [(1, 5), (40, 5), ()], ids=str)
def test_matmul_and_tensordot_do_not_broadcast_the_summed_axis(a, shape):
    with pytest.raises(ValueError):
        es.matmul(a, np.ones(shape))
    with pytest.raises((ValueError, IndexError)):
        es.tensordot(a, np.ones(shape), 1)


def test_plan_and_report(rng, backend):
    a, b = sample(rng, (600, 500)), sample(rng, (500, 400))
    np.save("a.npy", a)
    plan = es.plan("ik,kj->ij", "a.npy", b, out="c.npy", memory="2MiB", backend=backend)
    assert os.listdir() == ["a.npy"]
    assert plan.flops == 2 * 600 * 500 * 400
    assert plan.bytes_read >= a.nbytes
    assert plan.bytes_written == pytest.approx(8 * 600 * 400, rel=0.02)
    assert len(plan.steps) == 1
    assert_close(plan.run(), a @ b)

    report = plan.report
    keys = {"schema", "seconds", "bytes_read", "bytes_written", "tiles_skipped", "tiles_reused"}
    assert report.keys() >= keys | {"error_estimate"}
    assert (report["backend"], report["flops"]) == (backend, plan.flops)
    assert 0 < report["peak_memory"] <= plan.peak_memory <= 2 * MIB
    assert report["steps"][0].keys() >= {"expr", "precision"}


def test_a_repeated_call_sees_new_values_strides_and_types(rng):
    for dtype in ["f8", "f8", "f4", "c16", ">f8", "f8"]:
        x, y = sample(rng, (8, 8), dtype), sample(rng, (8, 16), dtype)
        for pair in [(x, x), (x, y[:, :8]), (x.T, y[:, ::2]), (x[::-1], x)]:
            assert_einsum(es.einsum("ik,kj->ij", *pair), "ik,kj->ij", *pair)
            assert_close(es.einsum("ik,kj->ij", *pair, alpha=0.5), 0.5 * pair[0] @ pair[1], 1e-5)


def test_a_repeated_call_sees_a_changed_file(rng):
    for shape in [(5, 6), (5, 6), (7, 3)]:
        np.save("a.npy", values := sample(rng, shape))
        assert_close(es.einsum("ij->j", "a.npy"), values.sum(0))


def test_a_result_too_large_for_the_budget_asks_for_out(rng):
    v = sample(rng, 1024)
    with pytest.raises(MemoryError, match="out=") as refusal:
        es.einsum("i,j->ij", v, v, memory="2MiB")
    assert isinstance(refusal.value, es.Error)
    for out in ["c.npy", np.empty((1024, 1024))]:
        assert_close(es.einsum("i,j->ij", v, v, memory="2MiB", out=out), np.outer(v, v))


@pytest.mark.parametrize(
    ("operand", "options", "kind", "cause"),
    [
        ("absent.npy", {}, FileNotFoundError, "absent.npy"),
        ("a.h5:/absent", {}, FileNotFoundError, "/A"),
        ("text.npy", {}, (ValueError, OSError), "text.npy"),
        ("a.h5:/A", {"out": "a.h5:/A"}, FileExistsError, "overwrite"),
        ("a.h5:/A", {"out": "absent/c.npy"}, OSError, "absent"),
        ("a.h5:/A", {"out": "c.xyz"}, ValueError, "c.xyz"),
        ("a.h5:/A", {"out": "c.npy", "memory": 100}, MemoryError, "memory"),
        ("a.h5:/A", {"memory": "plenty"}, ValueError, "plenty"),
        ("a.h5:/A", {"backend": "abacus"}, ValueError, "scalar"),
        ("a.h5:/A", {"beta": 1}, ValueError, "beta"),
        (np.ones((3, 4)), {}, ValueError, "'j'"),
    ],
)
def test_errors(a, b, folder, operand, options, kind, cause):
    with h5py.File("a.h5", "w") as file:
        file["A"] = a
    (folder / "text.npy").write_text("These are notes, not an array.")
    before = folder_contents(".")
    with pytest.raises(kind, match=cause) as refusal:
        es.einsum("ij,jk->ik", operand, b, **options)
    assert isinstance(refusal.value, es.Error)
    assert folder_contents(".") == before


def test_progress_can_be_silenced(a, b, capfd):
    assert_close(es.einsum("ik,kj->ij", a, b, progress=False), a @ b)
    assert tuple(capfd.readouterr()) == ("", "")
