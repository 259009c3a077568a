"""Shared passes, orbits and symmetry: the work that they save, as plans and reports count it."""

import json
from itertools import permutations
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest

import einstream as es
from references import packed, unpacked
from symmetric_jobs import assert_agree, pairs


def lazy(expression, *operands):
    return es.einsum(expression, *operands, lazy=True)


def saved(name, array):
    np.save(name, array)
    return es.open(name)


def reported(*tensors, **options):
    """The results of `tensors`, and their report."""
    results = es.compute(*tensors, report="report.json", threads=2, **options)
    return results, json.loads(Path("report.json").read_text())


def unread(*shape):
    """A tensor that can be planned with, however large."""
    return es.from_function(lambda box: pytest.fail("it was read"), shape, "f8")


class TestSharedPasses:
    def test_statistics_take_one_pass(self, rng):
        a, x, y = rng.standard_normal((1500, 900)), rng.random(900), rng.random(1500)
        t = saved("a.npy", a)
        results, report = reported(t @ x, y @ t, t.max(axis=0), (t * t).sum(), memory="2MiB")
        assert_agree(results, [a @ x, y @ a, a.max(axis=0), (a * a).sum()])
        assert report["bytes_read"] == a.nbytes

    def test_small_results_accumulate_beside_a_streamed_one(self, rng):
        a = rng.standard_normal((1500, 900))
        t = saved("a.npy", a)
        out = ["b.npy", None, None]
        results, report = reported(2 * t + 1, t.sum(axis=0), t.min(), out=out, memory="2MiB")
        assert_agree(results, [2 * a + 1, a.sum(axis=0), a.min()])
        assert report["bytes_read"] == report["bytes_written"] == a.nbytes

    def test_the_terms_of_one_result_share_a_pass(self, rng):
        a, x = rng.standard_normal((1200, 1200)), rng.random(1200)
        t = saved("a.npy", a)
        results, report = reported(t @ x - x @ t, memory="2MiB")
        assert_agree(results, [a @ x - x @ a])
        assert report["bytes_read"] == a.nbytes

    def test_equal_work_is_found_under_other_letters(self, rng):
        a, b = rng.standard_normal((2, 100, 100))
        twice = lazy("ik,kj->ij", a, b) * lazy("pq,rp->qr", b, a).T
        assert twice.plan().flops < 1.1 * 2 * 100**3
        assert_agree([twice.compute()], [(a @ b) ** 2])

    def test_equal_work_is_found_within_one_einsum(self, rng):
        b, c = rng.standard_normal((30, 60, 60)), rng.standard_normal((60, 5))
        exchange = lazy("Ppr,ri,Pqs,si->pq", b, c, b, c)
        one_step = 2 * 30 * 60 * 60 * 5
        assert exchange.plan().flops <= 2 * one_step
        assert_agree([exchange.compute()], [np.einsum("Ppi,Pqi->pq", b @ c, b @ c)])

    def test_a_sum_of_products_accumulates_in_place(self, rng):
        a, b = rng.standard_normal((4, 600, 40)), rng.standard_normal((4, 40, 600))
        total = sum(lazy("ik,kj->ij", x, y) for x, y in zip(a, b))
        (found,), report = reported(total)
        assert_agree([found], [(a @ b).sum(axis=0)])
        assert (
            report["peak_memory"] < found.nbytes + lazy("ik,kj->ij", a[0], b[0]).plan().peak_memory
        )

    @pytest.mark.parametrize("side", [3, 100])
    @pytest.mark.parametrize("out", [None, ["b.npy", "c.npy", None]], ids=["memory", "files"])
    @pytest.mark.parametrize(
        "result", [lambda x: x @ x, lambda x: x.max(axis=0), lambda x: packed(x @ x.T, 0)]
    )
    def test_one_result_may_be_wanted_twice(self, rng, result, out, side):
        a = rng.random((side, side))
        x = es.open(a)
        y = result(x)
        assert_agree(es.compute(y, y[:], result(x), out=out), [result(a)] * 3)

    def test_a_list_of_tensors_is_refused(self):
        x = es.open(np.ones(3))
        with pytest.raises(TypeError, match="an argument of its own"):
            es.compute([x, x])

    def test_an_out_array_is_filled(self, rng):
        a, out = rng.random((30, 20)), np.zeros(20)
        t = es.open(a)
        sums, largest = es.compute(t.sum(axis=0), t.max(), out=[out, None])
        assert sums is out
        assert_agree([out, largest], [a.sum(axis=0), a.max()])
        assert es.compute() == ()

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            (lambda a: {"out": [None]}, "out has 1 items, but there are 2"),
            (lambda a: {"out": "c.npy"}, "a list with an item for each"),
            (lambda a: {"out": [None, 3]}, "numpy arrays and locations"),
            (lambda a: {"out": ["c.npy", "c.npy"]}, "c.npy"),
            (lambda a: {"out": [a[0], None]}, "overlaps"),
            (lambda a: {"out": [np.zeros(5), None]}, "shape"),
            (lambda a: {"beta": 1}, "no beta"),
        ],
    )
    def test_slips_are_explained(self, options, message):
        a = np.ones((4, 4))
        t = es.open(a)
        with pytest.raises(es.Error, match=message):
            es.compute(t.sum(axis=0), t.sum(axis=1), **options(a))
        assert not Path("c.npy").exists()

    def test_results_go_into_one_file(self, rng):
        a = rng.random((30, 20))
        t = es.open(a)
        es.compute(t * 2, t.sum(axis=0), out=["c.h5:/twice", "c.h5:/sums"])
        with h5py.File("c.h5") as file:
            assert_agree([file["twice"][:], file["sums"][:]], [a * 2, a.sum(axis=0)])


class TestOrbits:
    def test_a_matrix_and_its_transpose_are_read_once(self, rng):
        a = rng.standard_normal((1200, 1200))
        t = saved("a.npy", a)
        results, report = reported((t * (t - 2 * t.T)).sum(), memory="2MiB")
        assert_agree(results, [(a * (a - 2 * a.T)).sum()])
        assert report["bytes_read"] == a.nbytes

    def test_a_product_and_its_transpose_are_computed_once_and_not_stored(self, rng):
        a, b = rng.standard_normal((1200, 64)), rng.standard_normal((64, 1200))
        t = lazy("ik,kj->ij", a, b)
        results, report = reported((t * t.T).sum(), memory="3MiB")
        assert_agree(results, [((a @ b) * (a @ b).T).sum()])
        assert report["bytes_written"] == 0
        assert report["flops"] < 1.1 * 2 * 64 * 1200**2

    @pytest.mark.parametrize("threads", [1, 2, 4, 16, 64])
    def test_pair_energies_of_a_large_molecule_need_no_scratch(self, threads):
        o, v, fitted = 200, 2000, 6000
        factor, gap = unread(fitted, o, v), unread(o, v)
        t = lazy("Pia,Pjb->iajb", factor, factor)
        energy = (t * (2 * t - t.transpose(0, 3, 2, 1)) / (gap[:, :, None, None] + gap)).sum()
        plan = energy.plan(memory="32GiB", threads=threads)
        assert plan.bytes_written == 0
        # The product is symmetric.
        assert plan.flops < 0.6 * 2 * fitted * (o * v) ** 2

    def test_six_permutations_need_no_scratch(self, rng):
        x, y = rng.standard_normal((4, 20, 20, 20)), rng.standard_normal((4, 4, 20, 20))

        def energy(w):
            w = sum(w.transpose(*p, *(3 + q for q in p)) for p in permutations(range(3)))
            return (w * (4 * w + w.transpose(1, 2, 0, 3, 4, 5))).sum()

        expression = "iabf,kjcf->ijkabc"
        results, report = reported(energy(lazy(expression, x, y)), memory="2MiB")
        assert_agree(results, [energy(np.einsum(expression, x, y, optimize=True))])
        assert report["bytes_written"] == 0

    def test_without_scratch_what_does_not_fit_is_computed_again(self, rng):
        a, b = rng.standard_normal((2, 700, 700)) / 30
        t = np.exp(lazy("ik,kj->ij", a, b))
        expected = np.exp(a @ b) @ np.exp(a @ b)
        squares = ((t @ t) ** 2).sum(axis=0)
        assert squares.plan(memory="2MiB").bytes_written > 0
        results, report = reported(squares, memory="2MiB", scratch=False)
        assert_agree(results, [(expected**2).sum(axis=0)])
        assert report["bytes_written"] == 0


class TestSymmetry:
    @pytest.mark.parametrize("symmetry", ["s4", "s8"])
    def test_pyscf_layouts(self, water, symmetry):
        np.save("eri.npy", water.integrals(symmetry))
        eri = es.open("eri.npy", symmetry=symmetry)
        np.testing.assert_allclose(eri.compute(), water.integrals("s1"), rtol=0, atol=1e-14)

    @pytest.mark.parametrize("sign", [1, -1])
    @pytest.mark.parametrize(
        "dtype", ["i1", "i8", "f2", ml_dtypes.bfloat16, "f4", ">f8", "c8", "c16"]
    )
    def test_packing_undoes_unpacking(self, rng, dtype, sign):
        values = rng.integers(-9, 9, (3, pairs(37, sign), 2)).astype(dtype)
        square = es.open(values).unpack_tril(1, sign)
        np.testing.assert_array_equal(square.compute(), unpacked(values, 1, sign))
        np.testing.assert_array_equal(square.pack_tril(1, sign).compute(), values)
        np.testing.assert_array_equal(
            es.open(square.compute()).pack_tril(1, sign).compute(), values
        )

    @pytest.mark.parametrize("dtype", ["f2", "f8", "c8"])
    def test_an_antisymmetric_matrix_of_one_element_is_zero(self, dtype):
        stored = es.open(np.ones((3, 0), dtype))
        ones = es.open(np.ones((3, 1, 1), dtype))
        for empty in (stored, (ones + ones).pack_tril(1, -1)):
            square = empty.unpack_tril(1, -1)
            np.testing.assert_array_equal(square.compute(), np.zeros((3, 1, 1), dtype), strict=True)
            assert es.einsum("kij,kij->", square + 1, ones) == 3

    @pytest.mark.parametrize("dtype", ["u1", "u8", "?"])
    def test_a_type_without_signs_is_negated_rightly(self, dtype):
        values = np.array([1, 0, 1], dtype)
        found = es.open(values).unpack_tril(0, -1).compute()
        np.testing.assert_array_equal(found, unpacked(values.astype("i8"), 0, -1))

    @pytest.mark.parametrize(
        ("slip", "message"),
        [
            (lambda: es.open(np.ones((3, 4))).pack_tril(0), "3"),
            (lambda: es.open(np.ones((3, 3))).pack_tril(1), "axis"),
            (lambda: es.open(np.ones(6)).unpack_tril(0, 2), "sign"),
            (lambda: es.open(np.ones(6), symmetry="s4"), "two axes"),
            (lambda: es.open(np.ones(10), symmetry="s8"), r"shape is \(10"),
            (lambda: es.open(np.ones(6), symmetry="c2v"), "s8"),
        ],
    )
    def test_slips_are_explained(self, slip, message):
        with pytest.raises(es.Error, match=message):
            slip()

    def test_coulomb_and_exchange_read_eight_fold_integrals_once(self, rng):
        n = 48
        stored, density = rng.standard_normal(pairs(pairs(n))), rng.standard_normal((n, n))
        np.save("eri.npy", stored)
        eri = es.open("eri.npy", symmetry="s8")
        whole = unpacked(unpacked(unpacked(stored, 0), 1), 0)
        expressions = ["pqrs,rs->pq", "pqrs,qr->ps"]
        results, report = reported(*(lazy(e, eri, density) for e in expressions), memory="4MiB")
        assert_agree(results, [np.einsum(e, whole, density) for e in expressions])
        assert report["bytes_read"] < 1.05 * stored.nbytes

    def test_a_sum_over_a_symmetric_pair_takes_half_the_work(self, rng):
        stored, x = rng.standard_normal((200, pairs(60))), rng.standard_normal((60, 60, 200))
        product = lazy("Ppq,pqx->Px", es.open(stored).unpack_tril(1), x)
        results, report = reported(product)
        assert_agree(results, [np.tensordot(unpacked(stored, 1), x)])
        assert report["flops"] < 0.55 * 2 * 200 * 200 * 60**2

    @pytest.mark.parametrize("factor", [lambda x: x, lambda x: x * x + 1], ids=["stored", "lazy"])
    def test_a_tiled_gram_matrix_takes_half_the_work(self, rng, factor):
        a = rng.standard_normal((1000, 1500))
        x = factor(saved("a.npy", a))
        results, report = reported(x @ x.T, out=["g.npy"], memory="3MiB")
        assert_agree(results, [factor(a) @ factor(a).T])
        assert report["flops"] < 0.7 * 2 * 1000**2 * 1500

    def test_a_packed_result_takes_half_the_work(self, rng):
        a, b = rng.standard_normal((2, 1000, 400))
        results, report = reported(lazy("ik,jk->ij", a, b).pack_tril(0), memory="6MiB")
        assert_agree(results, [packed(a @ b.T, 0)])
        assert report["flops"] < 0.7 * 2 * 1000**2 * 400

    def test_zeros_pass_through_packing(self, rng):
        n = 1024
        stored = np.zeros(pairs(n))
        stored[: pairs(n // 8)] = rng.standard_normal(pairs(n // 8))
        es.open(stored).compute("s.zarr", chunks=(4096,))
        x = rng.standard_normal((n, 64))
        results, report = reported(es.open("s.zarr").unpack_tril(0) @ x, memory="2MiB")
        assert_agree(results, [unpacked(stored, 0) @ x])
        assert report["flops"] < 0.3 * 2 * n * n * 64


class TestPlans:
    def test_the_letters_are_the_users(self):
        eri, c = unread(pairs(40), pairs(40)).unpack_tril(1).unpack_tril(0), np.ones((40, 7))
        plan = lazy("wxyz,wa,xb,yc,zd->abcd", eri, c, c, c, c).plan(memory="1MiB")
        # A packed pair has the capital of its first letter.
        spelled = "".join(step["expr"] for step in plan.steps).lower()
        letters = set(filter(str.isalpha, spelled))
        assert letters == set("wxyzabcd")

    @pytest.mark.parametrize("symmetry", ["s4", "s8"])
    @pytest.mark.parametrize("memory", ["1MiB", "4MiB", "64MiB"])
    def test_the_bytes_read_are_predicted(self, rng, symmetry, memory):
        n = 48
        np.save("eri.npy", rng.random((pairs(n),) * 2 if symmetry == "s4" else pairs(pairs(n))))
        c, d = rng.random((n, 5)), rng.random((n, 20))
        eri = es.open("eri.npy", symmetry=symmetry)
        plan = es.plan("pqrs,pi,qa,rj,sb->iajb", eri, c, d, c, d, memory=memory, threads=2)
        plan.run()
        assert plan.report["bytes_read"] == pytest.approx(plan.bytes_read, rel=0.15)
