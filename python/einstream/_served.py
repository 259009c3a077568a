"""Datasets on servers, in the forms in which xarray takes them.

xarray reads their metadata through the engine's client. So credentials and retries work as they do
everywhere else, and neither fsspec nor a cloud's library is needed.
"""

from __future__ import annotations

import io
import json
import os
from typing import Any

from einstream import _native
from einstream._errors import Error, RequestError
from einstream._sources import Place

# A folder with one of these is a Zarr group, of version 3 or 2.
_ZARR_DOCUMENTS = ("zarr.json", ".zmetadata", ".zgroup")
_FILE_SUFFIXES = (".nc", ".nc4", ".h5", ".hdf5")
_CLASSIC_NETCDF = b"CDF"
_BUCKET_SCHEMES = ("s3", "gs", "gcs", "az", "abfs")

# HDF5's metadata is read in small pieces, many of which lie together.
_BUFFER_BYTES = 256 * 1024


def for_xarray(place: Place) -> tuple[Any, dict[str, Any]]:
    """What `xarray.open_dataset` is given for a URL, and the keywords that it needs for that."""
    url = os.fspath(place)
    try:
        source, keywords = _through_engine(_native.Server((url, None, place.options)), url)
    except Error:
        # A query may be a signature, which other libraries would quote in their errors.
        if url.partition(":")[0] in _BUCKET_SCHEMES or "query" in json.loads(place.options):
            raise
        # Such as OPeNDAP, which xarray knows and the engine does not.
        return url, {}
    if isinstance(source, io.BufferedReader) and source.peek().startswith(_CLASSIC_NETCDF):
        raise RequestError(
            f"xarray would download all of {url}, which is classic netCDF; open its variables "
            "with einstream.open"
        )
    return source, keywords


def _through_engine(server: _native.Server, url: str) -> tuple[Any, dict[str, Any]]:
    documents = () if url.endswith(_FILE_SUFFIXES) else _ZARR_DOCUMENTS
    if any(server.length(f"{url}/{name}") is not None for name in documents):
        from einstream._served_zarr import ServedStore

        return ServedStore(server, url), {"engine": "zarr"}
    length = server.length(url)
    if length is None:
        raise RequestError(f"{url} is neither a file nor a Zarr group")
    file = io.BufferedReader(_ServedFile(server, url, length), _BUFFER_BYTES)
    return file, {"engine": "h5netcdf"}


class _ServedFile(io.RawIOBase):
    """An object, as a file that can be read."""

    def __init__(self, server: _native.Server, url: str, length: int) -> None:
        self._server = server
        self._url = url
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._length - self._position)
        if count <= 0:
            return 0
        buffer[:count] = self._server.read(self._url, self._position, count)
        self._position += count
        return count
