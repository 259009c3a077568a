"""Settings at run time, and deprecation."""

import numpy as np
import pytest

import einstream as es
from einstream._errors import warn_deprecated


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
