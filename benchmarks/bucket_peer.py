"""Sums the array `a` of a Zarr group in a bucket. Prints the seconds it took, a comma, and the sum.

Usage: bucket_peer.py tensorstore|xarray BUCKET GROUP BLOCK_ROWS IN_FLIGHT

The server is the one that EINSTREAM_STORAGE_OPTIONS names. The array is read in blocks of BLOCK_ROWS
rows, with IN_FLIGHT requests at a time and no memory limit. Starting Python and importing are not
timed.
"""

import collections
import json
import os
import sys
import time

import dask.array  # noqa: F401  (so that xarray's import of it is not timed)
import s3fs  # noqa: F401
import tensorstore as ts
import xarray
import zarr

OPTIONS = json.loads(os.environ["EINSTREAM_STORAGE_OPTIONS"])
REGION = "us-east-1"


def with_tensorstore(bucket: str, group: str, block_rows: int, in_flight: int) -> float:
    # With its credentials, its endpoint and its region named, tensorstore asks nobody else.
    os.environ.update(AWS_ACCESS_KEY_ID=OPTIONS["key"], AWS_SECRET_ACCESS_KEY=OPTIONS["secret"])
    store = {"driver": "s3", "bucket": bucket, "path": f"{group}/a/", "aws_region": REGION}
    store["endpoint"] = OPTIONS["endpoint_url"]
    context = {
        "aws_credentials": {"type": "environment"},
        "s3_request_concurrency": {"limit": in_flight},
    }
    array = ts.open({"driver": "zarr3", "kvstore": store, "context": context}).result()
    rows = array.shape[0]
    chunk_rows, chunk_columns = array.chunk_layout.read_chunk.shape
    block_chunks = block_rows // chunk_rows * (array.shape[1] // chunk_columns)
    # Later blocks are on their way while one is summed.
    reads: collections.deque[ts.Future] = collections.deque()
    total = 0.0
    for first in range(0, rows, block_rows):
        reads.append(array[first : min(first + block_rows, rows)].read())
        if (len(reads) - 1) * block_chunks > in_flight:
            total += reads.popleft().result().sum()
    return total + sum(read.result().sum() for read in reads)


def with_xarray(bucket: str, group: str, block_rows: int, in_flight: int) -> float:
    zarr.config.set({"async.concurrency": in_flight})
    options = OPTIONS | {"config_kwargs": {"max_pool_connections": in_flight}}
    options["client_kwargs"] = {"region_name": REGION}
    dataset = xarray.open_zarr(
        f"s3://{bucket}/{group}", storage_options=options, chunks={"y": block_rows, "x": -1}
    )
    # Twice as many threads as cores, since they wait.
    return float(dataset.a.sum(skipna=False).compute(num_workers=2 * (os.cpu_count() or 1)))


def main() -> None:
    library, bucket, group, block_rows, in_flight = sys.argv[1:]
    function = {"tensorstore": with_tensorstore, "xarray": with_xarray}[library]
    start = time.perf_counter()
    total = function(bucket, group, int(block_rows), int(in_flight))
    print(f"{time.perf_counter() - start},{total}")


if __name__ == "__main__":
    main()
