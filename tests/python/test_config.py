"""Settings at run time, and deprecation."""

import os
import sys

import numpy as np
import pytest

import einstream as es
from einstream._errors import warn_deprecated
from references import assert_close


def test_a_block_takes_its_changes_back():
    before = dict(es.config())
    with es.config(memory="3MiB", threads=1) as outer:
        assert outer.sources["memory"] == "run time"
        with es.config(memory=None):
            assert es.config()["memory"] == before["memory"]
        with pytest.raises(MemoryError):
            es.einsum("i,j->ij", np.ones(1000), np.ones(1000))
        assert es.einsum("i,j->ij", np.ones(1000), np.ones(1000), memory="20MiB").sum() == 1e6
    assert dict(es.config()) == before


def test_a_wrong_setting_changes_nothing():
    with pytest.raises(ValueError, match="'treads'.*nearest is 'threads'"):
        es.config(memory=5, treads=1)
    with pytest.raises(ValueError, match="threads must be from 1"):
        es.config(memory=5, threads=0)
    assert es.config().sources["memory"] == "default"


def test_a_configured_tolerance_is_checked():
    with es.config(rtol=1e-9), pytest.warns(es.AccuracyWarning):
        es.einsum("i,i", np.array([1e20, 1, -1e20]), np.ones(3))


def test_a_deprecation_warning_points_at_the_caller():
    with pytest.warns(DeprecationWarning, match="old.*since einstream 0.2; use new") as caught:
        warn_deprecated("old", "0.2", "new")
    assert caught[0].filename == __file__


def test_a_plan_runs_as_it_was_printed_whatever_is_configured_later(rng):
    a = rng.standard_normal((300, 400))
    np.save("a.npy", a)
    with es.config(memory="2MiB", threads=2, backend="scalar"):
        plan = es.plan("ik,jk->ij", "a.npy", "a.npy")
        first = plan.run()
    with es.config(memory="64KiB", threads=1, precision="int8", rtol=0.1):
        assert np.array_equal(plan.run(), first)
    assert_close(first, a @ a.T, 1e-12)
    assert (plan.report["backend"], plan.report["error_estimate"]) == ("scalar", None)
    assert f"on {plan.report['threads']} threads" in repr(plan)
    assert plan.report["peak_memory"] <= plan.peak_memory <= 2 << 20
    assert (plan.report["flops"], plan.report["bytes_read"]) == (plan.flops, plan.bytes_read)


def test_a_plan_reads_the_present_values_and_adds_each_time_it_is_run():
    np.save("a.npy", np.full((3, 4), 0.5))
    np.save("sums.npy", np.zeros(3))
    plan = es.plan("ij->i", "a.npy", out="sums.npy", beta=1)
    plan.run()
    np.save("a.npy", np.asfortranarray(np.full((3, 4), 2.0)))
    assert np.asarray(plan.run()).tolist() == [10, 10, 10]


def test_options_are_spelled_as_keywords_and_names_are_left_alone():
    name = "my --memory 4MiB --overwrite.npy"
    np.save(name, np.ones(3))
    with pytest.raises(FileExistsError) as refusal:
        es.einsum("i->i", np.ones(3), out=name)
    assert str(refusal.value) == f"{name} exists; use overwrite=True to replace it"
    with pytest.raises(MemoryError, match=r'it needs memory="\d+KiB" or more'):
        es.einsum("ij,jk->ik", np.ones((50, 50)), np.ones((50, 50)), memory=1024)
    with pytest.raises(ValueError, match=r"^unknown precision 'f63'"):
        es.einsum("i->i", np.ones(3), precision="f63")


def test_a_scratch_folder_need_not_have_a_name_that_is_text():
    name = os.fsdecode(b"spill-\xff") if sys.platform == "linux" else "spill"
    os.mkdir(name)
    assert es.einsum("i->", np.ones(3), scratch=name) == 3
