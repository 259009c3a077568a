"""h5py in this process. Nothing here is called unless it is loaded."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from einstream._errors import Error
from einstream._native import Node

# How long to wait for another thread to leave h5py. That one may be waiting for this one.
_LOCK_SECONDS = 0.5


def _lock() -> Any:
    """The lock that h5py holds during each of its calls, and so during their callbacks."""
    return sys.modules["h5py._objects"].phil


def is_locked_by_this_thread() -> bool:
    """Whether any other thread that used h5py now would wait for ever."""
    return bool(_lock()._is_owned())


def flush_if_held(path: os.PathLike[str]) -> bool:
    """Flushes the file at `path` if h5py has it open for writing. Returns whether it has."""
    if is_locked_by_this_thread():
        # A flush from within a callback fails, and leaves libhdf5 unable to close the file.
        return False
    deadline = time.monotonic() + _LOCK_SECONDS
    while not _lock().acquire(False):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    try:
        return _flush(sys.modules["h5py"], os.stat(path))
    except OSError:
        return False
    finally:
        _lock().release()


def _flush(h5py: Any, wanted: os.stat_result) -> bool:
    # A file stays open for as long as any of its objects is.
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    for item in h5py.h5f.get_obj_ids(types=kinds):
        file = h5py.h5i.get_file_id(item)
        if (
            file.get_intent() & h5py.h5f.ACC_RDWR
            and file.get_access_plist().get_driver() == h5py.h5fd.SEC2
            and os.path.samestat(os.fstat(file.get_vfd_handle()), wanted)
        ):
            h5py.h5f.flush(file)
            return True
    return False


def open_directly(dataset: Any) -> Node | None:
    """A dataset through our own reader, which is faster, if that must see the same values."""
    file = dataset.file
    if file.mode != "r" or file.driver != "sec2" or file.swmr_mode or dataset.name is None:
        return None
    # Our reader would find the netCDF variable of that name.
    if f"_nc4_non_coord_{dataset.name.rpartition('/')[2]}" in dataset.parent:
        return None
    try:
        if not os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename)):
            return None
        node = Node.open((file.filename, dataset.name), True)
    except (Error, OSError):
        return None
    return node if (tuple(node.shape), node.dtype) == (dataset.shape, dataset.dtype.name) else None
