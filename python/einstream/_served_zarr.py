"""A Zarr group on a server, as a store that zarr-python 3 can read."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from einstream import _native


class ServedStore(Store):  # type: ignore[misc,unused-ignore]
    """It is only read. Each request waits on a thread, so that zarr-python's overlap."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, server: _native.Server, url: str) -> None:
        super().__init__(read_only=True)
        self._server = server
        self._url = url

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServedStore) and other._url == self._url

    def __repr__(self) -> str:
        return self._url

    def _path(self, key: str) -> str:
        return f"{self._url}/{key}".rstrip("/")

    def _read(self, key: str, request: Any) -> bytes | None:
        length = self._server.length(self._path(key))
        if length is None:
            return None
        wanted = range(length)
        if isinstance(request, RangeByteRequest):
            wanted = wanted[request.start : request.end]
        elif isinstance(request, OffsetByteRequest):
            wanted = wanted[request.offset :]
        elif isinstance(request, SuffixByteRequest):
            wanted = wanted[max(0, length - request.suffix) :]
        return self._server.read(self._path(key), wanted.start, len(wanted))

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await asyncio.to_thread(self._read, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._server.length, self._path(key)) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self._server.names, self._path(prefix)):
            if not name.startswith(".") or name in (".zarray", ".zgroup", ".zattrs"):
                yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for name in self.list_dir(prefix):
            key = f"{prefix.rstrip('/')}/{name}".lstrip("/")
            if await self.exists(key):
                yield key
            async for below in self.list_prefix(key):
                yield below

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()
