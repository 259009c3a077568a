"""A chunked HDF5 result goes straight into its file, which other programs can then go on with."""

import os
import sys
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import netCDF4
import numpy as np
import pytest

import einstream as es
from references import sample

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc")

# With so many chunks the index has two levels.
SHAPE, CHUNKS = (600, 500), (32, 50)


def bytes_written_by(job):
    def so_far():
        lines = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(lines["wchar"])

    before = so_far()
    job()
    return so_far() - before


@pytest.mark.parametrize("compress", [None, "gzip", "zstd"])
@pytest.mark.parametrize(
    ("settings", "times"),
    [
        ({"libver": "earliest"}, 1),
        ({"libver": "v108"}, 1),
        ({"libver": "latest"}, 1),
        ({"track_order": True}, 1),
        ({"userblock_size": 512}, 2),
    ],
    ids=str,
)
def test_a_result_that_joins_other_arrays(rng, settings, times, compress):
    values = sample(rng, SHAPE)
    with h5py.File("c.h5", "w", **settings) as file:
        file.create_dataset("other", data=values[:9], chunks=(2, 500), compression="gzip")
    tensor = es.open(values)
    written = bytes_written_by(
        lambda: tensor.compute("c.h5:/g/c", chunks=CHUNKS, compress=compress)
    )
    assert written / os.path.getsize("c.h5") == pytest.approx(times, rel=0.1)

    with h5py.File("c.h5", "r+") as file:
        np.testing.assert_array_equal(file["g/c"], values)
        file["g/c"][100:] = -values[100:]
        file["later"] = values
    with h5py.File("c.h5") as file:
        np.testing.assert_array_equal(file["g/c"], np.vstack([values[:100], -values[100:]]))
        np.testing.assert_array_equal(file["other"], values[:9])
        np.testing.assert_array_equal(file["later"], values)


@pytest.mark.parametrize("compress", [None, "gzip"])
@pytest.mark.parametrize("rows", [SHAPE[0], 576])
def test_netcdf_can_lengthen_a_result_along_its_time(rng, rows, compress):
    values = sample(rng, (2 * rows, SHAPE[1]))
    with netCDF4.Dataset("c.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "f8", ["time"])[:] = np.arange(rows)
    tensor = es.open(values[:rows])
    options = {"dims": ("time", "x"), "chunks": CHUNKS, "compress": compress}
    written = bytes_written_by(lambda: tensor.compute("c.nc:/c", **options))
    assert written < 1.1 * os.path.getsize("c.nc")

    with netCDF4.Dataset("c.nc", "a") as file:
        file["c"][rows:] = values[rows:]
    with netCDF4.Dataset("c.nc") as file:
        assert file["c"].dimensions == ("time", "x")
        np.testing.assert_array_equal(file["c"][:], values)
    np.testing.assert_array_equal(es.open("c.nc:/c").compute(), values)
