"""xarray's own syntax on lazy datasets, against xarray in memory."""

import warnings

import numpy as np
import pytest
import xarray as xr

import einstream as es
import einstream.xarray
from climate import sea_temperatures
from einstream import _streamed

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
]

PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 290.0, "_FillValue": -32768}
# The data takes twice as much.
BUDGET = "1500KiB"
GRID = (24, 40)


def save(whole, kind):
    """Returns what opens it."""
    if kind.startswith("zarr"):
        encoding = {"sst": {"chunks": (17, 24, 25)}}
        whole.to_zarr("sst.zarr", encoding=encoding, zarr_format=int(kind[-1]))
        return "sst.zarr"
    options = {
        "files": {"unlimited_dims": ["time"]},
        "packed": {"encoding": {"sst": {**PACKED, "zlib": True, "chunksizes": (9, 24, 40)}}},
        "classic": {"format": "NETCDF3_64BIT", "encoding": {"sst": {"_FillValue": -999.0}}},
    }
    for number, start in enumerate(range(0, whole.sizes["time"], 70)):
        whole.isel(time=slice(start, start + 70)).to_netcdf(f"sst_{number}.nc", **options[kind])
    return "sst_*.nc"


@pytest.fixture(params=["zarr2", "zarr3", "files", "packed", "classic"])
def pair(request, rng, monkeypatch):
    """The variable lazily, and in memory. The first may load nothing whole, nor read in Python."""
    source = save(sea_temperatures(rng, "2001-01-01", 800, GRID), request.param)
    opened = xr.open_zarr(source) if "zarr" in source else xr.open_mfdataset(source)
    expected = opened.sst.load()
    monkeypatch.delattr(_streamed, "function_node")
    with es.config(memory=BUDGET), warnings.catch_warnings():
        warnings.simplefilter("error", es.BackendWarning)
        warnings.simplefilter("error", es.MemoryWarning)
        yield einstream.xarray.open_dataset(source).sst, expected


def weights(sst):
    return np.cos(np.deg2rad(sst.lat))


def anomalies(sst):
    return sst.groupby("time.month") - sst.groupby("time.month").mean()


JOBS = {
    "mean": lambda sst: sst.mean("time"),
    "mean with NaN": lambda sst: sst.mean(("time", "lon"), skipna=False),
    "std": lambda sst: sst.std("time", ddof=1),
    "sum": lambda sst: sst.sum("time", min_count=1),
    "count and extremes": lambda sst: sst.count("time") + sst.max("time") - sst.min("time"),
    "weighted": lambda sst: sst.weighted(weights(sst)).mean(("lat", "lon")),
    "sel": lambda sst: sst.sel(time="2002-03", lat=slice(-30, 30)).isel(lon=[7, 1, 30]),
    "points": lambda sst: sst.isel(lat=xr.DataArray([1, 9]), lon=xr.DataArray([5, 2])),
    "where": lambda sst: np.log(sst.where(sst > 288) - 273.15).mean("time"),
    "months": lambda sst: sst.groupby("time.month").mean(),
    "months, time last": lambda sst: sst.transpose(..., "time").groupby("time.month").mean(),
    "resample": lambda sst: sst.resample(time="YS").mean(),
    "anomalies": lambda sst: anomalies(sst).std("time"),
    "dot": lambda sst: xr.dot(sst.fillna(0), weights(sst), dim="lat").max("lon"),
}


def assert_close(found, expected):
    assert found.dtype == expected.dtype
    xr.testing.assert_allclose(found, expected, rtol=2e-5, atol=3e-4)


def test_jobs_stream(pair):
    sst, expected = pair
    for name, job in JOBS.items():
        result = job(sst)
        assert isinstance(result.data, es.Array), name
        assert_close(result.compute(), job(expected))


def test_results_are_written(pair):
    sst, expected = pair
    result, expected = anomalies(sst).rename("a"), anomalies(expected).rename("a")
    with es.config(memory="2500KiB"):
        result.drop_encoding().to_zarr("a.zarr")
        result.drop_encoding().to_netcdf("a.nc")
    assert_close(xr.open_zarr("a.zarr").a.load(), expected)
    assert_close(xr.load_dataarray("a.nc"), expected)


def test_monthly_means_take_one_pass(rng):
    source = save(sea_temperatures(rng, "2001-01-01", 800, GRID), "zarr3")
    sst = einstream.xarray.open_dataset(source).sst
    means = sst.groupby("time.month").mean()
    assert means.data.plan().bytes_read == sst.sum().data.plan().bytes_read


def test_packed_appended_and_partial_writes(rng):
    whole = sea_temperatures(rng, "2001-01-01", 50)
    whole.to_netcdf("sst.nc")
    lazy = einstream.xarray.open_dataset("sst.nc").drop_encoding()
    lazy = lazy.chunk(time=10, chunked_array_type="einstream")
    lazy.isel(time=slice(30)).to_zarr("out.zarr", encoding={"sst": PACKED})
    lazy.isel(time=slice(30, None)).to_zarr("out.zarr", append_dim="time")
    region = {"time": slice(10, 20)}
    (lazy + 1).isel(region).drop_vars(["lat", "lon"]).to_zarr("out.zarr", region=region)
    whole.sst[region] += 1
    xr.testing.assert_allclose(xr.open_zarr("out.zarr").load(), whole, rtol=0, atol=0.0051)


@pytest.mark.parametrize("out", ["out.zarr", "out.nc"])
def test_dims_and_attrs_reach_xarray(rng, out):
    values = rng.standard_normal((4, 3))
    attrs = {"units": "°C", "level": 2, "range": np.array([0.5, 2.0])}
    es.open(values).compute(f"{out}:t", dims=("time", "x"), attrs=attrs)
    found = xr.open_dataset(out, **({"consolidated": False} if "zarr" in out else {})).t
    assert found.dims == ("time", "x")
    np.testing.assert_equal(dict(found.attrs), attrs)
    np.testing.assert_array_equal(found, values)
    with pytest.raises(ValueError, match="scale_factor"):
        es.open(values).compute(f"{out}:u", attrs={"scale_factor": 2})
    with pytest.raises(ValueError, match="do not suit 2 axes"):
        es.open(values).compute(f"{out}:u", dims=("x",))


def test_writing_over_the_source_is_an_error(rng):
    sea_temperatures(rng, "2001-01-01", 20).to_zarr("sst.zarr")
    warmer = einstream.xarray.open_dataset("sst.zarr") + 1
    warmer.rename(sst="warmer").to_zarr("sst.zarr", mode="a")
    with pytest.raises(es.Error, match="changed"):
        warmer.to_zarr("sst.zarr", mode="w")


def test_what_has_no_lazy_form_is_still_right(rng):
    whole = sea_temperatures(rng, "2001-01-01", 70)
    whole.to_netcdf("sst.nc")
    sst = einstream.xarray.open_dataset("sst.nc").sst
    jobs = [lambda own: own.resample(time="MS").first(), lambda own: own.rolling(time=3).mean()]
    for job in [*jobs, lambda own: own.median("time"), lambda own: own.chunk(time=9).mean("time")]:
        assert_close(job(sst).compute(), job(whole.sst))


def test_a_plain_tensor_in_a_data_array():
    total = xr.DataArray(es.open(np.arange(4))).sum()
    assert total.item() == total.compute().to_numpy() == 6
