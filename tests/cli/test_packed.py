"""The command unpacks triangles, packs its result, and can do without scratch."""

import numpy as np
import pytest

from references import packed, unpacked


@pytest.mark.parametrize("symmetry", ["s4", "s8"])
def test_a_transform_from_packed_to_packed(cli, water, symmetry, least):
    from pyscf import ao2mo

    c = np.hstack([water.occupied, water.virtual])
    np.save("eri.npy", water.integrals(symmetry))
    np.save("c.npy", c)
    job = ["pqrs,pi,qj,rk,sl->ijkl", "eri.npy", *["c.npy"] * 4, "-o", "mo.npy"]
    cli.einsum(*job, "--unpack", f"0={symmetry}", "--pack", symmetry, least=least)
    expected = ao2mo.restore(symmetry[1], ao2mo.full(water.integrals("s8"), c), len(c))
    np.testing.assert_allclose(np.load("mo.npy"), expected, rtol=0, atol=1e-11)


def test_axes_are_given_in_turn(cli, rng):
    x, stored = rng.random((4, 4)), rng.random((6, 10))
    np.save("x.npy", x)
    np.save("a.npy", stored)
    job = ["rx,pqrs->pqxs", "x.npy", "a.npy", "--unpack", "1=1,0a", "--pack", "0a", "--alpha", 2]
    expected = 2 * np.einsum("rx,pqrs->pqxs", x, unpacked(unpacked(stored, 1), 0, -1))
    np.testing.assert_allclose(cli.printed(*job), packed(expected, 0, -1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--unpack", "s4"], "0=s4"),
        (["--unpack", "0=x"], "s4, s8, or axes"),
        (["--unpack", "1=0"], "operand 1, but there are 1"),
        (["--unpack", "0=0"], "a.npy"),
        (["--unpack", "0=7"], "axis"),
        (["--pack", "s4"], "axis"),
        (["--no-scratch", "--scratch", "."], "--no-scratch"),
    ],
)
def test_slips_are_explained(cli, flags, message):
    np.save("a.npy", np.ones((4, 4)))
    assert message in cli.refusal("einsum", "ij->ij", "a.npy", *flags)


def test_no_scratch(cli, rng):
    a = rng.standard_normal((500, 500))
    np.save("a.npy", a)
    job = ["ij,jk,kl,lm->im", *["a.npy"] * 4, "-o", "c.npy", "--memory", "1MiB"]
    assert cli.plan(*job)["scratch_bytes"] > 0
    assert cli.report(*job, "--no-scratch")["bytes_written"] == a.nbytes
    np.testing.assert_allclose(np.load("c.npy"), a @ a @ a @ a, rtol=0, atol=1e-8)


def test_dropped_chunks_are_reported(cli):
    np.save("a.npy", np.kron([[1, 1e-9], [0, 1]], np.ones((8, 8))))
    report = cli.report("ij->ji", "a.npy", "-o", "c.zarr", "--chunks", "8,8", "--drop-below", 1e-6)
    assert report["chunks_dropped"] == 1
    assert report["dropped_norm"] == pytest.approx(8e-9)
