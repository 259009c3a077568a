"""Rechunks a matrix from rows to columns on Dask's threads. Prints the seconds it took.

Usage: dask_peer.py INPUT NAME OUTPUT WIDTH BLOCK sync|leave

The result has chunks of WIDTH columns, in HDF5 or in uncompressed Zarr. Dask's blocks have BLOCK
rows, and then BLOCK columns. Starting Python and importing are not timed. With `sync`, the time
includes getting the result onto the disk.
"""

import contextlib
import os
import sys
import time

import dask.array as da
import h5py
import zarr


def main() -> None:
    source, name, destination, width, block, ending = sys.argv[1:]
    start = time.perf_counter()
    with contextlib.ExitStack() as files:
        matrix = files.enter_context(h5py.File(source))[name]
        chunks = (matrix.shape[0], int(width))
        layout = {"shape": matrix.shape, "dtype": matrix.dtype, "chunks": chunks}
        if destination.endswith(".zarr"):
            # Or zarr compares each chunk with the fill value.
            config = {"write_empty_chunks": True}
            group = zarr.open_group(destination, mode="w")
            result = group.create_array("result", **layout, compressors=None, config=config)
        else:
            file = files.enter_context(h5py.File(destination, "w"))
            result = file.create_dataset("result", **layout, fill_time="never")
        rows = da.from_array(matrix, chunks=(int(block), -1), name=False)
        # In one step: Dask's own plan adds passes, to keep the number of tasks down.
        columns = rows.rechunk((-1, int(block)), threshold=sys.maxsize)
        da.store(columns, result, lock=False, scheduler="threads")
    if ending == "sync":
        os.sync()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
