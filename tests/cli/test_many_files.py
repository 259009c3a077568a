"""Files that are joined by a pattern, and results with names and attributes."""

import numpy as np
import xarray as xr


def test_a_pattern_is_one_operand(cli, rng):
    parts = [rng.standard_normal((3 + number % 4, 5)) for number in range(12)]
    for number, part in enumerate(parts):
        xr.Dataset({"sst": (("time", "x"), part)}).to_netcdf(f"sst_{number}.nc")
    labels = ["--dims", "x,time", "--attr", "units=K", "--attr", "level=2"]
    cli.einsum("tx->xt", "sst_*.nc:/sst", "--concat", "0", "-o", "out.nc:t", *labels, least=True)
    found = xr.load_dataset("out.nc").t
    assert (found.dims, found.attrs) == (("x", "time"), {"units": "K", "level": 2})
    np.testing.assert_array_equal(found, np.concatenate(parts).T)
    cli.run("convert", "sst_*.nc:/sst", "whole.npy", "--concat", "0")
    np.testing.assert_array_equal(np.load("whole.npy"), np.concatenate(parts))


def test_a_pattern_needs_an_axis(cli):
    np.save("a1.npy", np.ones(2))
    assert "--concat 0" in cli.refusal("einsum", "i->", "a*.npy")
