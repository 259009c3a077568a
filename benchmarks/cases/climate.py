"""Statistics of daily sea temperatures through xarray, and their EOFs, beside xarray with Dask."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask.array
import einstream as es
import einstream.xarray
import numpy as np
import xarray as xr

from benchmarks.harness import MIB, Array, Settings, check_equal, race, timed
from benchmarks.inputs import cached
from benchmarks.rows import Row

BUDGET = 128 * MIB
YEARS = 6
DAYS = 365
EOFS = 5
EOF_TOLERANCE = 0.01


def _year(settings: Settings, year: int) -> Any:
    """Seasons, twelve patterns of falling strength and noise, with NaN on land."""
    rows, columns = settings.size((180, 360), (18, 36))
    lat, lon = np.linspace(-89.5, 89.5, rows), np.linspace(0.5, 359.5, columns)
    north, east = np.meshgrid(np.deg2rad(lat), np.deg2rad(lon), indexing="ij")
    patterns = np.array([np.cos(n * east + n) * np.cos((n % 4 + 1) * north) for n in range(1, 13)])
    rng = np.random.default_rng(year)
    strengths = rng.standard_normal((DAYS, len(patterns))) * 0.8 ** np.arange(len(patterns))
    season = np.sin(2 * np.pi * np.arange(DAYS) / DAYS)[:, None, None] * np.sin(north)
    values = 275 + 25 * np.cos(north) + 4 * season + np.tensordot(strengths, patterns, 1)
    values += 0.3 * rng.standard_normal(values.shape)
    values[:, np.sin(3 * east) * np.cos(2 * north) + 0.3 * np.sin(5 * north) > 0.35] = np.nan
    time = np.datetime64("2001-01-01", "ns") + np.timedelta64(1, "D") * (
        year * DAYS + np.arange(DAYS)
    )
    variable = (("time", "lat", "lon"), values.astype(np.float32), {"units": "K"})
    return xr.Dataset({"sst": variable}, {"time": time, "lat": lat, "lon": lon})


def _store(settings: Settings, version: int) -> Path:
    """In chunks of 30 days, with the default codec: zstd in version 3, and Blosc's LZ4 in 2."""

    def make(path: Path) -> None:
        whole = xr.concat([_year(settings, year) for year in range(YEARS)], "time")
        chunks = (30, *whole.sst.shape[1:])
        encoding = {"sst": {"chunks": chunks}}
        whole.to_zarr(path, mode="w", encoding=encoding, consolidated=False, zarr_format=version)

    return cached(
        settings.data / settings.size(f"sst{version}.zarr", f"sst{version}-small.zarr"), make
    )


def _files(settings: Settings) -> str:
    """A file for each year, as xarray writes it by default."""

    def make(path: Path) -> None:
        path.mkdir(exist_ok=True)
        for year in range(YEARS):
            _year(settings, year).to_netcdf(path / f"sst_{2001 + year}.nc")

    return str(cached(settings.data / settings.size("sst", "sst-small"), make) / "sst_*.nc")


def _area_mean(sst: Any) -> Any:
    return sst.weighted(np.cos(np.deg2rad(sst.lat))).mean(("lat", "lon"))


def _anomalies(sst: Any, out: Path) -> Any:
    months = sst.groupby("time.month")
    anomalies = (months - months.mean()).rename("anomaly").drop_encoding()
    manager = "einstream" if isinstance(sst.data, es.Array) else "dask"
    anomalies.chunk(time=30, chunked_array_type=manager).to_zarr(out, mode="w", consolidated=False)
    return xr.open_zarr(out, consolidated=False, chunks=None).anomaly[::97]


def _row(
    settings: Settings, name: str, job: Callable[[Any], Any], sst: Any, peers: Any, target: float
) -> Row:
    def result(variable: Any) -> Array:
        return np.nan_to_num(job(variable).values, nan=-1.0)

    for peer_name, peer in peers.items():
        check_equal(result(sst), result(peer), peer_name, rtol=1e-3)
    sides = {key: timed(settings, lambda own=peer: result(own)) for key, peer in peers.items()}
    return race(settings, timed(settings, lambda: result(sst)), sides, 0).row(name, target)


def _eofs(settings: Settings, name: str, sst: Any, peer_sst: Any) -> Row:
    def matrix(variable: Any) -> Any:
        mean = variable.mean("time").compute()
        return (variable - mean).fillna(0).data.reshape(variable.shape[0], -1)

    def peer(power_iterations: int) -> Any:
        parts = dask.array.linalg.svd_compressed(
            theirs, EOFS, n_power_iter=power_iterations, seed=0
        )
        return dask.compute(*parts)

    def error(parts: Any) -> float:
        """Of the values, and of the time series as the sine of an angle."""
        u, s, _ = parts
        series = np.linalg.norm(u - exact_u @ (exact_u.T @ u), 2)
        return float(max(series, abs(s / exact_s - 1).max()))

    ours, theirs = matrix(sst), matrix(peer_sst)
    whole = theirs.compute().astype(np.float64)
    squares, vectors = np.linalg.eigh(whole @ whole.T)
    exact_s, exact_u = np.sqrt(squares[::-1][:EOFS]), vectors[:, ::-1][:, :EOFS]
    del whole
    our_error = error(es.svd(ours, EOFS, tol=EOF_TOLERANCE))
    # The peer gets the fewest iterations with which its EOFs are right to a percent.
    errors = ((count, error(peer(count))) for count in itertools.count())
    count, peer_error = next(pair for pair in errors if pair[1] < EOF_TOLERANCE)
    if our_error > peer_error:
        raise AssertionError(f"our EOFs are off by {our_error:.1e}, the peer's by {peer_error:.1e}")
    peers = {f"svd_compressed(n_power_iter={count})": timed(settings, lambda: peer(count))}
    times = race(settings, timed(settings, lambda: es.svd(ours, EOFS, tol=EOF_TOLERANCE)), peers, 0)
    return times.row(name, 1.5, note=f"errors {our_error:.1e} and {peer_error:.1e}")


def run(settings: Settings) -> Iterator[Row]:
    stores = {f"Zarr {version}": _store(settings, version) for version in (3, 2)}
    files = _files(settings)
    sources = {
        name: (
            einstream.xarray.open_dataset(store, consolidated=False),
            {"xarray + Dask": xr.open_zarr(store, consolidated=False).sst},
        )
        for name, store in stores.items()
    } | {
        "six netCDF files": (
            einstream.xarray.open_dataset(files),
            {
                "xarray + Dask": xr.open_mfdataset(files).sst,
                "xarray + Dask, 30 days a chunk": xr.open_mfdataset(files, chunks={"time": 30}).sst,
            },
        ),
    }
    jobs: list[tuple[str, Callable[[Any], Any], float]] = [
        ("time mean", lambda sst: sst.mean("time"), 3.0),
        ("area-weighted mean", _area_mean, 3.0),
        ("standard deviation", lambda sst: sst.std("time"), 3.0),
        ("anomalies to Zarr", lambda sst: _anomalies(sst, settings.data / "anomalies.zarr"), 1.5),
    ]
    with es.config(memory=BUDGET):
        for source, (dataset, peers) in sources.items():
            for job_name, job, target in jobs:
                if settings.wants(name := f"{job_name}, {source}"):
                    yield _row(settings, name, job, dataset.sst, peers, target)
            if settings.wants(name := f"five EOFs, {source}"):
                yield _eofs(settings, name, dataset.sst, list(peers.values())[-1])
