"""Checking a stored result."""

import numpy as np
import pytest

import einstream as es
from references import sample


def test_one_wrong_tile_in_a_large_result(rng):
    a, b = rng.standard_normal((2, 4096, 4096), "f4")
    c = a @ b
    good = es.verify("ik,kj->ij", a, b, result=c)
    assert good and good.mismatches == []
    assert good.flops < 0.08 * 2 * 4096**3
    c[512:768, 1024:1280] *= 1.02
    bad = es.verify("ik,kj->ij", a, b, result=c)
    assert not bad
    assert bad.mismatches == [[slice(512, 768)], [slice(1024, 1280)]]
    assert bad.error_estimate == pytest.approx(0.02 / 16, rel=0.3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "c16", "i8"])
@pytest.mark.parametrize("side", [7, 500])
@pytest.mark.parametrize("fault", [2, np.nan])
def test_every_type_to_its_rounding(rng, dtype, side, fault):
    a, b = (sample(rng, (side, side), "i1" if dtype == "i8" else dtype) for _ in range(2))
    wide = np.result_type(dtype, "f4")
    c = (a.astype(wide) @ b.astype(wide)).astype(dtype)
    es.assert_matches("ik,kj->ij", a, b, result=c)
    c[3, 5] += 1 if dtype == "i8" else fault * abs(c).max()
    assert es.verify("ik,kj->ij", a, b, result=c).mismatches == [[slice(3, 4)], [slice(5, 6)]]


def test_a_tolerance_decides(rng):
    a, b = rng.standard_normal((2, 600, 600))
    np.save("c.npy", es.matmul(a, b, precision="bf16"))
    verdicts = [es.verify("ik,kj", a, b, result="c.npy", rtol=own) for own in [None, 1e-3, 1e-2]]
    assert [own.passed for own in verdicts] == [False, False, True]


def test_the_map_tells_two_faults_from_four(rng):
    a, b = rng.standard_normal((2, 640, 640))
    c = a @ b
    c[0, 0] = c[-1, -1] = 1000
    with pytest.raises(AssertionError, match="axis 1 differs at 0:1, 639:640") as failure:
        es.assert_matches("ik,kj->ij", a, b, result=c)
    lines = str(failure.value).split()[-16:]
    assert lines == ["#" + "." * 31, *["." * 32] * 14, "." * 31 + "#"]


def test_odd_results():
    assert not es.verify("i,i", [1.0, 2], [3.0, 4], result=12.0)
    assert not es.verify("i->i", [1.0, 2], result=[0.0, 0])
    assert es.verify("ij->ji", np.ones((0, 3)), result=np.ones((3, 0)))
    with pytest.raises(ValueError, match="shape"):
        es.verify("i->i", [1.0, 2], result=[1.0])


def test_a_tall_result_is_searched_within_the_budget(rng):
    a, b = rng.standard_normal((40_000, 256), "f4"), rng.standard_normal((256, 1024), "f4")
    c = a @ b
    c[3, 5] += 1000
    found = es.verify("ik,kj->ij", a, b, result=c, memory="8MiB")
    assert found.mismatches == [[slice(3, 4)], [slice(5, 6)]]


def test_an_axis_too_long_to_search_is_named_whole():
    a = np.ones(2_000_000)
    assert es.verify("i->i", a, result=2 * a, memory="8MiB").mismatches == [[slice(0, a.size)]]
