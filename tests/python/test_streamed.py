"""Other libraries' objects: their masks become NaN, and large ones are read in boxes, about once."""

import tracemalloc

import dask.array
import h5netcdf
import netCDF4
import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import einstream as es
from references import MIB, assert_close


def peak_bytes(call):
    """The result, and the most that Python and numpy held meanwhile."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["i2", "i8", "f4", "c16"])
@pytest.mark.parametrize("length", [3, 600_000])
def test_masked_elements_are_nan(dtype, length):
    masked = np.ma.array(np.ones(length, dtype), mask=np.arange(length) == 1)
    expected = np.where(masked.mask, np.nan, 1)
    for found in [
        es.einsum("i->i", masked),
        es.open(masked).compute(),
        es.einsum("i->i", dask.array.from_array(masked, asarray=False)),
        es.einsum("ij->j", [masked]),
        (es.open(np.ones(length)) * masked).compute(),
    ]:
        np.testing.assert_array_equal(found, expected)
    assert es.open(np.ma.array(masked.data)).dtype == dtype


def test_a_function_of_integers_cannot_mask():
    masked = np.ma.array([1, 2], mask=[0, 1])
    assert np.isnan(es.from_function(masked.__getitem__, (2,), "f8").compute()).tolist() == [0, 1]
    with pytest.raises(TypeError, match="masked"):
        es.from_function(masked.__getitem__, (2,), "i8").compute()


@pytest.fixture
def packed(rng):
    """16 MiB of values in a.nc, one of which is missing."""
    values = np.ma.array(rng.integers(0, 999, (64, 128, 256)) / 4)
    values[5, 0, 7] = np.ma.masked
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, length in zip("tyx", values.shape):
            file.createDimension(name, length)
        variable = file.createVariable(
            "v", "i2", tuple("tyx"), fill_value=-1, chunksizes=(2, 64, 256)
        )
        variable.scale_factor = 0.25
        variable[:] = values
    return values.filled(np.nan)


@pytest.mark.parametrize("kind", ["netCDF4", "xarray", "xarray with Dask", "Variable"])
def test_a_variable_is_streamed(packed, kind):
    if kind == "netCDF4":
        file = netCDF4.Dataset("a.nc")
    else:
        file = xr.open_dataset("a.nc", chunks={} if "Dask" in kind else None)
    with file:
        operand = file["v"].variable if kind == "Variable" else file["v"]
        found, peak = peak_bytes(lambda: es.einsum("tyx->yx", operand, memory="4MiB"))
    np.testing.assert_array_equal(found, packed.sum(0))
    assert peak < 8 * MIB


def test_any_large_object_that_can_be_sliced_is_streamed(rng):
    values = rng.random((2048, 1024))
    with h5netcdf.File("a.nc", "w") as file:
        file.dimensions = {"y": 2048, "x": 1024}
        variable = file.create_variable("v", ("y", "x"), data=values, chunks=(64, 1024))
        found, peak = peak_bytes(lambda: es.einsum("yx->x", variable, memory="4MiB"))
    assert_close(found, values.sum(0))
    assert peak < 8 * MIB


@pytest.mark.parametrize("columns", [50, 600_000])
@pytest.mark.parametrize("rows", [(2,) * 8, (1, 4, 2, 3, 1, 5)])
def test_what_blocks_share_is_computed_once(rng, rows, columns):
    values, loads, factors = rng.random((16, columns)), [], [1]

    def load(block):
        loads.append(block.size)
        return factors[-1] * block

    blocks = dask.array.from_array(values, chunks=(rows, columns), name=False)
    blocks = blocks.map_blocks(load, meta=values[:0, :0])
    tensor = es.open(blocks - blocks.mean(0))
    assert_close((tensor * tensor).sum(0).compute(), 16 * values.var(0))
    # For the mean, and for each of the regular chunks that a block lies in.
    assert sum(loads) <= 3 * values.size
    factors.append(0)
    assert not tensor.compute().any()


def test_no_hang_within_a_callback_of_h5py(python):
    script = """
        import dask.array, einstream as es, h5py, numpy as np
        with h5py.File("a.h5", "w") as file:
            file["x"] = np.ones((600, 600))
            def visit(name, item):
                blocks = dask.array.from_array(item, chunks=200)
                for operand in (item, blocks, "a.h5:/x"):
                    try:
                        print(es.einsum("ij->", operand, memory="1MiB"))
                    except es.Error:
                        print("refused")
            file.visititems(visit)
    """
    assert python(script).split() == ["360000.0", "360000.0", "refused"]


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_a_sparse_matrix_is_named(kind):
    with pytest.raises(es.Error, match=r"sparse.*dense"):
        es.einsum("ij->", kind(np.eye(3)))


def test_a_tilde_is_the_home_folder(folder, monkeypatch):
    (folder / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder / "home"))
    es.open(np.ones(3)).compute("~/a.h5:/x", report="~/r.json", scratch="~")
    assert es.einsum("i->", "~/a.h5:/x") == float(es.open("~/a.h5", "x").sum()) == 3
    assert sorted(path.name for path in (folder / "home").iterdir()) == ["a.h5", "r.json"]


def test_two_operands_never_enter_netcdf_at_once(python, packed):
    script = """
        import einstream as es, netCDF4, numpy as np, xarray as xr
        operands = xr.open_dataset("a.nc")["v"], netCDF4.Dataset("a.nc")["v"]
        print(np.nansum(es.einsum("tyx,tyx->tx", *operands, memory="4MiB", threads=4)))
    """
    assert float(python(script)) == pytest.approx(np.nansum((packed * packed).sum(1)))


def test_a_large_masked_block_that_is_shared_is_computed_once():
    loads = []

    def load():
        loads.append(1)
        return np.ma.masked_equal(np.eye(1000), 1)

    meta = np.ma.zeros((0, 0))
    whole = dask.array.from_delayed(dask.delayed(load)(), (1000, 1000), meta=meta)
    found = es.open(whole.rechunk(250)).compute()
    np.testing.assert_array_equal(np.isnan(found), np.eye(1000))
    assert loads == [1]
