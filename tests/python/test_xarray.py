"""Random datasets in random encodings: einstream reads what xarray reads, and xarray still reads
everything once einstream has added an array or replaced one."""

import shutil
import sys

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import einstream as es

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA", "scipy"]
FORMATS = [*CLASSIC, "NETCDF4", "NETCDF4_CLASSIC", "h5netcdf", "zarr2", "zarr3"]
SEEDS = range(8)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_variable(rng, sizes, kind):
    """A variable, and how it is to be stored."""
    dims = [name for name in sizes if rng.random() < 0.7]
    if rng.random() < 0.3:
        dims[1:] = dims[1:][::-1]
    shape = [sizes[name] for name in dims]
    values = np.asarray(rng.uniform(-50, 50, shape))
    gaps = rng.random(shape) < 0.2
    style = pick(rng, ["plain", "integer", "boolean", "packed", "filled", "missing", "unsigned"])
    encoding = {}
    if style == "plain":
        values = np.where(gaps, np.nan, values).astype(pick(rng, ["f4", "f8"]))
    elif style == "integer":
        wide = ["u2", "i8"] if kind in ("NETCDF4", "h5netcdf", "zarr2", "zarr3") else []
        values = abs(values).astype(pick(rng, ["i1", "i2", "i4", *wide]))
    elif style == "boolean":
        values = values > 0
    elif style == "packed":
        real = pick(rng, [np.float32, np.float64])
        values = np.where(gaps, np.nan, values)
        encoding = {"dtype": pick(rng, ["i2", "i4"]), "scale_factor": real(0.01), "_FillValue": -9}
        if rng.random() < 0.7:
            encoding["add_offset"] = real(3.5)
    elif style == "unsigned" and not kind.startswith("zarr"):
        values = np.where(gaps, np.nan, np.round(values + 150))
        encoding = {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}
    else:
        values = np.where(gaps, np.nan, np.round(values))
        mark = "missing_value" if style == "missing" else "_FillValue"
        encoding = {"_FillValue": None, "dtype": pick(rng, ["i2", "f4", "f8"]), mark: -999}
    if dims and kind not in CLASSIC and rng.random() < 0.6:
        chunks = tuple(int(rng.integers(1, extent + 1)) for extent in shape)
        if kind.startswith("zarr"):
            encoding["chunks"] = chunks
        else:
            encoding["chunksizes"] = chunks
            encoding |= {key: rng.random() < 0.5 for key in ("zlib", "shuffle", "fletcher32")}
    return xr.Variable(dims, values, {"units": "K"}, encoding)


def random_store(rng, kind):
    """Writes a random dataset, and returns its path."""
    sizes = {name: int(rng.integers(1, 7)) for name in ("time", "lat", "lon")}
    variables = {f"v{n}": random_variable(rng, sizes, kind) for n in range(rng.integers(1, 12))}
    variables["field"] = xr.Variable(list(sizes), rng.random(list(sizes.values())), {"units": "m"})
    coordinates = {name: np.arange(sizes[name]) * 1.5 for name in sizes if rng.random() < 0.7}
    dataset = xr.Dataset(variables, coordinates, {"title": "random"})
    if kind.startswith("zarr"):
        dataset.to_zarr("a.zarr", zarr_format=int(kind[-1]), consolidated=rng.random() < 0.8)
        return "a.zarr"
    options = {"engine": kind} if kind in ("scipy", "h5netcdf") else {"engine": "netcdf4"}
    if kind.startswith("NETCDF"):
        options["format"] = kind
    dataset.to_netcdf("a.nc", unlimited_dims=["time"] if rng.random() < 0.5 else [], **options)
    return "a.nc"


def load(path, engine=None):
    return xr.load_dataset(path, engine=engine or ("zarr" if path.endswith("zarr") else "netcdf4"))


def assert_read_alike(path):
    expected = load(path)
    for name, variable in expected.variables.items():
        found = np.asarray(es.open(path, name))
        assert (found.dtype, found.shape) == (variable.dtype, variable.shape), name
        np.testing.assert_array_equal(found, variable.values, err_msg=name)
    return expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", FORMATS)
def test_round_trip(rng, kind, seed):
    path = random_store(rng, kind)
    expected = assert_read_alike(path)
    field = expected["field"].variable

    def check():
        xr.testing.assert_identical(assert_read_alike(path), expected)
        if kind == "h5netcdf" or (kind == "NETCDF4" and seed % 2):
            xr.testing.assert_equal(load(path, "h5netcdf"), expected)
        elif kind == "scipy":
            xr.testing.assert_equal(load(path, "scipy"), expected)

    # A result has the dimensions that its axes had in the inputs.
    es.einsum("tyx->tx", f"{path}:field", out=f"{path}:zonal")
    expected["zonal"] = xr.Variable(("time", "lon"), np.asarray(es.open(path, "field").sum(1)))
    np.testing.assert_allclose(expected["zonal"], field.sum("lat"))
    check()

    # One from elsewhere gets dimensions of its own.
    foreign = rng.random((3, 2))
    chunks = {} if kind in CLASSIC or seed % 2 else {"chunks": (2, 2), "compress": True}
    es.open(foreign).compute(f"{path}:foreign", **chunks)
    expected["foreign"] = xr.Variable(("dim0_3", "dim1_2"), foreign)
    check()

    # What is replaced keeps its dimensions and attributes, but not its packing.
    for name in ["v0", *list(expected.coords)[:1]]:
        old = expected[name].variable
        values = np.asarray(
            rng.integers(-999, -990, old.shape) + np.arange(old.size).reshape(old.shape) * 10.0
        )
        es.open(values).compute(f"{path}:{name}", overwrite=True)
        expected[name] = xr.Variable(old.dims, values, old.attrs)
        check()

    es.open(field.values).compute(f"{path}:field", beta=1)
    expected["field"] = field.copy(data=2 * field.values)
    check()

    # Its own library can go on writing to it.
    more = xr.Dataset(
        {"more": expected["field"].variable.copy()}, attrs=expected.attrs
    ).drop_encoding()
    if kind.startswith("zarr"):
        more.to_zarr(path, mode="a")
    else:
        with netCDF4.Dataset(path, "a") as file:
            file.createVariable("more", "f8", field.dims, fill_value=np.nan)[:] = more[
                "more"
            ].values
            file["more"].units = "m"
    expected["more"] = more["more"].variable
    xr.testing.assert_identical(assert_read_alike(path), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zipped_store_reads_as_its_folder(rng, version):
    expected = load(random_store(rng, f"zarr{version}"))
    shutil.make_archive("a.zarr", "zip", "a.zarr")
    for name, variable in expected.variables.items():
        np.testing.assert_array_equal(es.open("a.zarr.zip", name), variable.values, strict=True)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4", "zarr2", "zarr3"])
def test_packed_codes_are_left_by_raw_and_never_added_to(kind):
    packing = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 273.0, "_FillValue": -32767}
    dataset = xr.Dataset({"t": xr.Variable("x", [280.5, np.nan, 290.25], None, packing)})
    path = "a.zarr" if kind.startswith("zarr") else "a.nc"
    if kind.startswith("zarr"):
        dataset.to_zarr(path, zarr_format=int(kind[-1]))
    else:
        dataset.to_netcdf(path, format=kind)
    assert np.asarray(es.open(path, "t", raw=True)).tolist() == [30, -32767, 69]
    with pytest.raises(ValueError, match="packed or masked"):
        es.open(np.ones(3)).compute(f"{path}:t", beta=1)
    xr.testing.assert_equal(load(path), dataset)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_new_file_is_netcdf(rng, engine):
    expected = load(random_store(rng, "zarr3"))["field"].variable.transpose()
    es.open("a.zarr:field").T.compute("new.nc:turned")
    found = load("new.nc", engine)["turned"].variable
    assert found.equals(expected)


def test_a_sliced_axis_does_not_take_its_dimension(rng):
    path = random_store(rng, "NETCDF4")
    xr.Dataset({"v": ("x", [1.0, 2.0, 3.0])}, {"x": [7, 8, 9]}).to_netcdf(path)
    es.open(path, "v")[::-1].compute(f"{path}:reversed")
    assert load(path)["reversed"].dims == ("dim0_3",)


@pytest.mark.parametrize("path", ["a.nc", "a.zarr"])
def test_a_tree_stays_aligned(path):
    groups = {
        name: xr.Dataset({"a": ("x", np.ones(length))}) for name, length in [("g", 3), ("k", 4)]
    }
    tree = xr.DataTree.from_dict(groups)
    tree.to_zarr(path) if path.endswith("zarr") else tree.to_netcdf(path, engine="netcdf4")
    es.open(path, "/g/a").compute(f"{path}:top")
    with xr.open_datatree(path, engine="zarr" if path.endswith("zarr") else "netcdf4") as found:
        assert (found["top"].dims, found["k/a"].shape) == (("dim0_3",), (4,))


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4_CLASSIC"])
def test_the_classic_model(kind):
    xr.Dataset({"name": ("x", ["ab", "cd"])}).to_netcdf("a.nc", format=kind)
    numbers = es.open(np.ones(2))
    numbers.compute("a.nc:name", overwrite=True)
    assert load("a.nc")["name"].values.tolist() == [1, 1]
    with pytest.raises(ValueError, match="no groups"):
        numbers.compute("a.nc:/g/v")
    if sys.platform == "linux":
        with netCDF4.Dataset("a.nc", "a"), pytest.raises(OSError, match="open for writing"):
            numbers.compute("a.nc:v")


def test_a_coordinate_with_a_vast_attribute_can_be_used():
    coordinate = xr.Variable("x", [1.0, 2.0], {"history": np.arange(20000.0)})
    dataset = xr.Dataset({"v": ("x", [3.0, 4.0])}, {"x": coordinate})
    dataset.to_netcdf("a.nc", engine="netcdf4")
    es.open("a.nc:v").compute("a.nc:copy")
    xr.testing.assert_identical(load("a.nc"), dataset.assign(copy=dataset["v"]))


def test_nczarr_is_left_as_it_is():
    zarr.open_group("a.zarr", mode="w", zarr_format=2, attributes={"_nczarr_group": {"arrays": []}})
    with pytest.raises(ValueError, match="NCZarr"):
        es.open(np.ones(2)).compute("a.zarr:v")
