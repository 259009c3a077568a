"""A Dask array, computed a box at a time.

Blocks often share a part of their graph, such as a mean that is taken from each. Computed one by one,
each would compute that part anew. So what they share is kept for the length of a run: in memory if it
is small, and otherwise on disk if it is dear.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import tempfile
import threading
import uuid
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import dask.base
import dask.core
import dask.local
import dask.sizeof
import numpy as np
from numpy.typing import NDArray

from einstream import _masks

# What a call may take beside its budget leaves room for this much.
_MEMORY_BYTES = 4 << 20

# A value is dear if it takes this many tasks to compute, or if this many take it.
_DEAR_TASKS = 4

# In place of the one block that needs a task.
_SEVERAL = object()


def _same(value: Any) -> Any:
    return value


class _Graph:
    """An array's tasks, and those of them at which the blocks' graphs meet."""

    def __init__(self, array: Any) -> None:
        (optimized,) = dask.base.optimize(array)
        self.name = optimized.name
        self.tasks = dict(optimized.__dask_graph__())
        self.inputs = {key: dask.core.get_dependencies(self.tasks, key) for key in self.tasks}
        order = dask.core.toposort(self.tasks, dependencies=self.inputs)
        users = dask.core.reverse_dict(self.inputs)

        owners: dict[Any, Any] = {key: key for key in dask.core.flatten(optimized.__dask_keys__())}
        for key in reversed(order):
            for source in self.inputs[key] if key in owners else ():
                if owners.setdefault(source, owners[key]) != owners[key]:
                    owners[source] = _SEVERAL
        costs: dict[Any, int] = {}
        for key in order:
            below = sum(costs[source] for source in self.inputs[key])
            costs[key] = min(_DEAR_TASKS, below + bool(dask.core.istask(self.tasks[key])))

        self.shared = {
            key
            for key, owner in owners.items()
            if owner is _SEVERAL and costs[key] and len(users[key]) > 1
        }
        self.dear = {key for key in self.shared if max(costs[key], len(users[key])) >= _DEAR_TASKS}


class Blocks:
    """The boxes of a Dask array, for several threads at once."""

    def __init__(self, array: Any, dtype: np.dtype[Any]) -> None:
        self._array = array
        self._dtype = dtype
        self._edges = [[0, *itertools.accumulate(lengths)] for lengths in array.chunks]
        # Held while anything dear is computed, so that no two threads compute it.
        self._lock = threading.RLock()
        # By key: a function that gives its value.
        self._kept: dict[Hashable, Any] = {}
        self._memory_bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(self._array)

    def __call__(self, box: tuple[slice, ...]) -> Any:
        with self._lock:
            shares_nothing = not self._graph.shared
        if shares_nothing:
            # Dask can then often read only the box.
            return self._array[box].compute(scheduler="synchronous")
        values: NDArray[Any] = np.empty([part.stop - part.start for part in box], self._dtype)
        touched = [
            range(bisect.bisect_right(edges, part.start) - 1, bisect.bisect_left(edges, part.stop))
            for edges, part in zip(self._edges, box)
        ]
        for index in itertools.product(*touched):
            in_block, in_box = [], []
            for edges, at, part in zip(self._edges, index, box):
                start, stop = max(edges[at], part.start), min(edges[at + 1], part.stop)
                in_block.append(slice(start - edges[at], stop - edges[at]))
                in_box.append(slice(start - part.start, stop - part.start))
            block = np.asanyarray(self._block((self._graph.name, *index)))
            values[tuple(in_box)] = _masks.filled(block[tuple(in_block)], self._dtype)
        return values

    def rest(self) -> None:
        """Forgets all that is kept. By the next run, the array's sources may have changed."""
        with self._lock:
            self._kept.clear()
            self._memory_bytes = 0
            if self._folder is not None:
                self._folder.cleanup()
                self._folder = None

    def _block(self, key: Any) -> Any:
        with contextlib.ExitStack() as held:
            held.enter_context(self._lock)
            tasks = self._tasks_for(key)
            if all(needed in self._kept for needed in self._graph.dear.intersection(tasks)):
                held.close()
            after_each = (None, None, None, self._offer, None)
            return dask.local.get_sync(tasks, key, callbacks=[after_each])

    def _tasks_for(self, key: Any) -> dict[Any, Any]:
        """The graph of one block, down to what is kept."""
        tasks: dict[Any, Any] = {}
        pending = [key]
        while pending:
            key = pending.pop()
            if key in self._kept:
                tasks[key] = (self._kept[key],)
            elif key not in tasks:
                tasks[key] = self._graph.tasks[key]
                pending.extend(self._graph.inputs[key])
        return tasks

    def _offer(self, key: Any, value: Any, *_: Any) -> None:
        """Hears of each value that is computed, and keeps it if it should."""
        if key not in self._graph.shared:
            return
        is_dear = key in self._graph.dear
        size = dask.sizeof.sizeof(value)
        with self._lock:
            if key in self._kept:
                return
            # Half of the memory is saved for what is dear.
            if self._memory_bytes + size <= _MEMORY_BYTES // (1 if is_dear else 2):
                self._memory_bytes += size
                self._kept[key] = functools.partial(_same, value)
            elif (
                is_dear
                and (type(value) is np.ndarray or _masks.is_masked_array(value))
                and not value.dtype.hasobject
            ):
                # On a full disk it is computed again instead.
                with contextlib.suppress(OSError):
                    self._kept[key] = self._spilled(value)

    def _spilled(self, value: Any) -> Any:
        """Writes an array to disk, and returns a function that maps it."""
        if _masks.is_masked_array(value):
            data, mask = self._spilled(value.data), self._spilled(np.ma.getmaskarray(value))
            fill_value = value.fill_value
            return lambda: np.ma.array(data(), mask=mask(), fill_value=fill_value)
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(
                prefix="einstream-", ignore_cleanup_errors=True
            )
        path = Path(self._folder.name) / f"{uuid.uuid4().hex}.npy"
        np.save(path, value)
        return lambda: np.asarray(np.load(path, mmap_mode="c"))
