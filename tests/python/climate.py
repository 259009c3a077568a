"""A small data set of the kind that climate scientists have."""

import numpy as np
import xarray as xr


def sea_temperatures(rng, start, days, grid=(12, 20)):
    """Daily values, with NaN on land and in a few gaps."""
    values = (290 + 5 * rng.standard_normal((days, *grid))).astype("float32")
    values[:, 2:5, 3:9] = np.nan
    values[rng.random(values.shape) < 0.02] = np.nan
    coordinates = {
        "time": np.datetime64(start, "ns") + np.arange(days) * np.timedelta64(1, "D"),
        "lat": np.linspace(-80, 80, grid[0]),
        "lon": np.linspace(0, 350, grid[1]),
    }
    return xr.Dataset({"sst": (("time", "lat", "lon"), values, {"units": "K"})}, coordinates)
