"""Rechunks a Zarr matrix from rows to columns with tensorstore. Prints the seconds it took.

Usage: tensorstore_peer.py INPUT OUTPUT WIDTH BLOCK

The result has uncompressed chunks of WIDTH columns, and is copied BLOCK columns at a time. Like
einstream, tensorstore syncs what it writes. Starting Python and importing are not timed.
"""

import sys
import time

import tensorstore as ts
import zarr


def main() -> None:
    source, destination, width, block = sys.argv[1:]
    zarr.open_group(destination, mode="w")
    start = time.perf_counter()
    matrix = ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": source}}).result()
    result = ts.open(
        {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{destination}/result"}},
        create=True,
        dtype=matrix.dtype,
        shape=matrix.shape,
        chunk_layout=ts.ChunkLayout(chunk_shape=(matrix.shape[0], int(width))),
    ).result()
    for first in range(0, matrix.shape[1], int(block)):
        columns = slice(first, min(first + int(block), matrix.shape[1]))
        result[:, columns].write(matrix[:, columns].read().result()).result()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
