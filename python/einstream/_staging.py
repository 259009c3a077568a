"""A hidden folder that all of a cluster's workers reach, for operands that are in no file."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import dask.base
import numpy as np
from dask.delayed import delayed

from einstream import _masks, _native, _sources
from einstream._errors import Error
from einstream._sources import Place
from einstream._tensor import Tensor


def staging_for(out: Place, scratch: Any, client: Any) -> Staging:
    """The folder for the job that writes `out`: in `scratch`, if one is given, or beside `out`."""
    if scratch is None:
        parent = Place(os.path.dirname(out), None, out.options)
    else:
        parent = scratch if isinstance(scratch, Place) else Place(os.path.expanduser(scratch), None)
    name = f".einstream-staged-{dask.base.tokenize(str(out.path), out.name)}"
    if _sources.is_url(parent):
        return _BucketStaging(f"{parent.path}/{name}", parent.options, client)
    return Staging(os.path.abspath(os.path.join(parent, name)), "{}", client)


class Staging:
    """The folder on a shared file system."""

    _SUFFIX = ".h5"

    def __init__(self, folder: str, options: str, client: Any) -> None:
        self._folder = folder
        self._options = options
        self._client = client

    def place(self, name: str) -> Place:
        """Where the file called `name` goes."""
        path = Path(self._folder, name)
        Path(self._folder).mkdir(exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        return Place(path, None)

    def stored(self, operand: Any) -> Tensor:
        """The operand in a file that the workers can read.

        The file is named for its values, by which the engine tells whether a run that is resumed has
        the same ones. Only those of a numpy array are known before they are written.
        """
        tensor = _sources.open(operand)
        if tensor._node.place() is not None:
            return tensor
        if type(operand) is np.ndarray:
            place = self.place(dask.base.tokenize(operand) + self._SUFFIX)
            if not self._exists(place):
                tensor.compute(place, progress=False)
            return _sources.open(place)
        drafts = uuid.uuid4().hex
        try:
            draft = self._drafted(operand, tensor, drafts)
            place = self.place(self._digest(_sources.open(draft)) + Path(draft).suffix)
            if not self._exists(place):
                self._move(draft, place)
        finally:
            self._remove_below(f"{self._folder}/{drafts}")
        return _sources.open(place)

    def remove(self) -> None:
        """Removes the folder, as far as it can be."""
        self._remove_below(self._folder)

    def _digest(self, tensor: Tensor) -> str:
        """A hash of a stored tensor, which the workers compute."""
        blocks = tensor.to_dask().to_delayed().ravel()
        tasks = [delayed(dask.base.tokenize)(block) for block in blocks]
        hashes = self._client.compute(tasks, sync=True)
        return str(dask.base.tokenize(hashes, tensor.shape, tensor.chunks))

    def _drafted(self, operand: Any, tensor: Tensor, drafts: str) -> Place:
        """Writes the operand into the folder `drafts`. The workers write a Dask array themselves."""
        if not _sources.is_instance(operand, "dask.array", "Array"):
            return self._drafted_here(tensor, drafts)
        draft = self.place(f"{drafts}/draft.zarr")
        plain = operand.map_blocks(_masks.filled_as, tensor.dtype, dtype=tensor.dtype)
        regular = plain.rechunk(operand.chunksize)
        self._client.compute(regular.to_zarr(os.fspath(draft), compute=False), sync=True)
        return draft

    def _drafted_here(self, tensor: Tensor, drafts: str) -> Place:
        draft = self.place(f"{drafts}/draft{self._SUFFIX}")
        tensor.compute(draft, progress=False)
        return draft

    def _exists(self, place: Place) -> bool:
        return os.path.exists(place)

    def _move(self, source: Place, target: Place) -> None:
        os.rename(source, target)

    def _remove_below(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)


class _BucketStaging(Staging):
    """The folder in a bucket, where only Zarr is written in parts and nothing can be renamed."""

    _SUFFIX = ".zarr"

    def place(self, name: str) -> Place:
        return Place(f"{self._folder}/{name}", None, self._options)

    def _server(self) -> _native.Server:
        return _native.Server((self._folder, None, self._options))

    def _drafted(self, operand: Any, tensor: Tensor, drafts: str) -> Place:
        return self._drafted_here(tensor, drafts)

    def _exists(self, place: Place) -> bool:
        return self._server().length(f"{place.path}/zarr.json") is not None

    def _move(self, source: Place, target: Place) -> None:
        _sources.open(source).compute(target, progress=False)

    def _remove_below(self, folder: str) -> None:
        with contextlib.suppress(Error):
            self._server().remove_below(folder)
