"""Sides that go from an HDF5 file to another file, each run in a fresh process."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

from benchmarks.harness import MIB, ROOT, Race, Settings, check_equal, race, sample
from benchmarks.rows import Row, cost, quantity

# What the command may hold beyond `--memory`: its code, stacks and allocator.
RSS_ALLOWANCE_BYTES = 32 * MIB

_HERE = Path(__file__).parent


def program() -> str | Path:
    """Our command."""
    target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    return os.environ.get("EINSTREAM") or target / "release" / "einstream"


def launch(*command: str | Path) -> tuple[float, int, str]:
    """Runs a command. Returns its seconds, its peak resident bytes and its standard output."""
    launcher = [sys.executable, "-I", "-S", _HERE / "launcher.py", *command]
    child = subprocess.run(list(map(str, launcher)), capture_output=True, text=True, check=False)
    if child.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{child.stderr}")
    *printed, seconds, rss_bytes = child.stdout.rsplit(maxsplit=2)
    return float(seconds), int(rss_bytes), "".join(printed)


@dataclass(frozen=True)
class Job:
    expr: str
    source: Path
    names: Sequence[str]
    cold_cache: bool = False
    # h5py ignores this, and writes a contiguous result.
    result_chunks: tuple[int, int] | None = None
    # The peers ignore this, and work in full precision.
    rtol: float | None = None


class Command(ABC):
    """A side that keeps its highest peak resident size, and a sample of its last result."""

    suffix = ".h5"

    def __init__(self, job: Job) -> None:
        self.job = job
        self.peak_rss_bytes = 0
        self.result_bytes = 0
        self.sample = np.empty(0)

    def __call__(self) -> float:
        if self.job.cold_cache:
            _evict(self.job.source)
        # The result goes at once, or its write-back would slow the next run.
        with tempfile.TemporaryDirectory(dir=self.job.source.parent) as folder:
            output = Path(folder, "result").with_suffix(self.suffix)
            seconds = self._run(output)
            with _open(output) as file:
                self.sample = sample(file["result"])
                self.result_bytes = file["result"].nbytes
        return seconds

    @abstractmethod
    def _run(self, output: Path) -> float: ...

    def _launch(self, *command: str | Path) -> tuple[float, str]:
        """Returns the command's seconds and its standard output."""
        seconds, rss_bytes, printed = launch(*command)
        self.peak_rss_bytes = max(self.peak_rss_bytes, rss_bytes)
        return seconds, printed

    def rss_note(self) -> str:
        return f"its peak RSS {quantity(self.peak_rss_bytes, 'bytes')}"


class Einstream(Command):
    """Our whole command is timed, from its start to the sync of its result."""

    def __init__(self, job: Job, memory_bytes: int) -> None:
        super().__init__(job)
        self.memory_bytes = memory_bytes
        self.report: dict[str, Any] = {}

    def _run(self, output: Path) -> float:
        report = output.with_name("report.json")
        seconds = self._call(
            ["einsum", self.job.expr], f"--out={output}:/result", f"--report={report}"
        )
        self.report = json.loads(report.read_text())
        return seconds

    def _call(self, command: Sequence[str], *after_operands: str) -> float:
        operands = [f"{self.job.source}:/{name}" for name in self.job.names]
        options = [f"--memory={self.memory_bytes}"]
        if self.job.result_chunks:
            options.append("--chunks={},{}".format(*self.job.result_chunks))
        if self.job.rtol:
            options.append(f"--rtol={self.job.rtol}")
        seconds, _ = self._launch(program(), *command, *operands, *after_operands, *options)
        return seconds

    def rss_row(self, name: str) -> Row:
        promise = self.memory_bytes + RSS_ALLOWANCE_BYTES
        return cost(name, "budget + 32 MiB", self.peak_rss_bytes, promise, "bytes", 1.0)


class Convert(Einstream):
    """`einstream convert` of the job's one operand."""

    def _run(self, output: Path) -> float:
        return self._call(["convert"], f"{output}:/result")


class H5pyPeer(Command):
    """h5py with no memory limit. Only its reading, contracting and writing are timed."""

    def _run(self, output: Path) -> float:
        job = self.job
        _, printed = self._launch(
            sys.executable, _HERE / "h5py_peer.py", job.expr, job.source, output, *job.names
        )
        return float(printed)


class DaskRechunk(Command):
    """Dask with no memory limit. Only its reading, rechunking and writing are timed."""

    def __init__(self, job: Job, block: int, suffix: str, syncs: bool = False) -> None:
        super().__init__(job)
        self.block, self.suffix, self.syncs = block, suffix, syncs

    def _run(self, output: Path) -> float:
        job = self.job
        assert job.result_chunks
        options = (str(job.result_chunks[1]), str(self.block), "sync" if self.syncs else "leave")
        _, printed = self._launch(
            sys.executable, _HERE / "dask_peer.py", job.source, *job.names, output, *options
        )
        return float(printed)


class TensorstoreRechunk(Command):
    """tensorstore with no memory limit. It cannot read HDF5, so its source is the job's in Zarr."""

    suffix = ".zarr"

    def __init__(self, job: Job, source: Path, block: int) -> None:
        super().__init__(job)
        self.source, self.block = source, block

    def _run(self, output: Path) -> float:
        assert self.job.result_chunks
        options = (str(self.job.result_chunks[1]), str(self.block))
        peer = _HERE / "tensorstore_peer.py"
        _, printed = self._launch(sys.executable, peer, self.source, output, *options)
        return float(printed)


def race_commands(settings: Settings, ours: Command, peer: Command, peer_name: str) -> Race:
    ours()
    peer()
    check_equal(ours.sample, peer.sample, peer_name, ours.job.rtol)
    # Beside a process's own pages, the page cache takes the result and any cold input.
    cached_bytes = ours.result_bytes + (ours.job.source.stat().st_size * ours.job.cold_cache)
    fresh_bytes = max(ours.peak_rss_bytes, peer.peak_rss_bytes) + cached_bytes
    return race(settings, ours, {peer_name: peer}, fresh_bytes)


def _open(path: Path) -> contextlib.AbstractContextManager[Any]:
    if path.suffix == ".zarr":
        return contextlib.nullcontext(zarr.open_group(path, mode="r"))
    return h5py.File(path)


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # Only clean pages can be dropped.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
