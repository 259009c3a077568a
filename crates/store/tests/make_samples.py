"""Writes the files in `samples/`, each with the software that people write its format with.

Run it with a Python that has numpy, h5py, zarr, netCDF4, safetensors and gguf. The arrays for
`readers.rs` all hold the same values, which it works out for itself.
"""

import json
import os
import shutil
import zipfile
from pathlib import Path

import gguf
import h5py
import netCDF4
import numpy as np
import zarr
from safetensors.numpy import save_file

# A row is over 2 KiB, so that the rows of a narrow box are separate ranges. It is whole blocks of GGUF.
ROWS, COLUMNS = 4, 544
CHUNKS = (3, 200)
SCALE = np.float32(0.25)

row, column = np.indices((ROWS, COLUMNS))
# With 127 in each block of 32, GGUF's Q8_0 loses nothing.
CODES = np.where(column % 32 == 0, 127, (37 * row + 5 * column) % 251 - 125)
VALUES = CODES.astype("f4") * SCALE


def write_numpy() -> None:
    np.save("plain.npy", VALUES)
    np.save("fortran-big-endian.npy", np.asfortranarray(VALUES.astype(">f4")))
    np.savez("stored.npz", a=VALUES)
    np.savez_compressed("deflated.npz", a=VALUES)


def write_models() -> None:
    Path("model").mkdir()
    save_file({"a": VALUES}, "model/1.safetensors")
    index = {"weight_map": {"a": "1.safetensors"}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))

    writer = gguf.GGUFWriter("model.gguf", "sample")
    writer.add_tensor("plain", VALUES)
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("q8", gguf.quantize(VALUES, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_zarr() -> None:
    group = zarr.open_group("2.zarr", mode="w", zarr_format=2)
    group.create_array("compressed", data=VALUES, chunks=CHUNKS)
    group.create_array("plain", data=VALUES.astype(">f4"), chunks=VALUES.shape, compressors=None)

    group = zarr.open_group("3.zarr", mode="w", zarr_format=3)
    group.create_array("inner/compressed", data=VALUES, chunks=CHUNKS)
    group.create_array("sharded", data=VALUES, chunks=(2, 136), shards=VALUES.shape)
    group.create_array(
        "sharded-plain", data=VALUES, chunks=(2, COLUMNS), shards=VALUES.shape, compressors=None
    )
    sparse = group.create_array("sparse", shape=VALUES.shape, dtype="f4", chunks=CHUNKS)
    sparse[:3, :200] = VALUES[:3, :200]

    for name, method in [("stored", zipfile.ZIP_STORED), ("deflated", zipfile.ZIP_DEFLATED)]:
        with zarr.storage.ZipStore(f"{name}.zarr.zip", mode="w", compression=method) as store:
            zarr.create_array(store, data=VALUES, chunks=VALUES.shape, compressors=None)


def write_netcdf() -> None:
    for name, kind in [("3.nc", "NETCDF3_CLASSIC"), ("4.nc", "NETCDF4")]:
        with netCDF4.Dataset(name, "w", format=kind) as file:
            file.createDimension("time", None)
            file.createDimension("x", COLUMNS)
            file.createVariable("a", "f4", ("time", "x"))[:] = VALUES
            packed = file.createVariable("packed", "i1", ("time", "x"))
            packed.scale_factor = SCALE
            packed[:] = VALUES


def write_hdf5() -> None:
    with h5py.File("old.h5", "w", libver="earliest") as file:
        file["contiguous"] = VALUES
        file.create_dataset("inner/gzip", data=VALUES, chunks=CHUNKS, compression="gzip")

    with h5py.File("new.h5", "w", libver="latest") as file:
        file.create_dataset("chunked", data=VALUES.astype(">f4"), chunks=(2, COLUMNS))
        sparse = file.create_dataset("sparse", VALUES.shape, "f4", chunks=CHUNKS)
        sparse[:3, :200] = VALUES[:3, :200]

    with h5py.File("indirect.h5", "w", libver="latest") as file:
        file["linked"] = h5py.ExternalLink("old.h5", "/contiguous")
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:2] = h5py.VirtualSource("old.h5", "/inner/gzip", VALUES.shape)[:2]
        layout[2:] = h5py.VirtualSource("old.h5", "/contiguous", VALUES.shape)[2:]
        file.create_virtual_dataset("virtual", layout)
        file["soft"] = h5py.SoftLink("/virtual")


def write_outputs() -> None:
    """The arrays that `existing.rs` adds to."""
    with netCDF4.Dataset("mask.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("x", 3)
        mask = file.createVariable("mask", "i1", ("x",))
        mask.setncattr("dtype", "bool")  # As xarray stores booleans.
        mask[:] = [1, 0, 0]

    with h5py.File("unwritten.h5", "w") as file:
        file.create_dataset("a", (4,), ">f8", chunks=(2,))


if __name__ == "__main__":
    samples = Path(__file__).parent / "samples"
    shutil.rmtree(samples, ignore_errors=True)
    samples.mkdir()
    os.chdir(samples)
    write_numpy()
    write_models()
    write_zarr()
    write_netcdf()
    write_hdf5()
    write_outputs()
