"""A short job of many tiles, into each output format and onto whatever may be there already."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
import zarr

from command import TIMEOUT_SECONDS
from references import assert_close, sample

SIDE = 320
CHUNKS = (80, 80)

# The extension, and the flags for a new array.
FORMATS = {
    "npy": ("npy", []),
    "hdf5": ("h5", []),
    "hdf5-chunked": ("h5", ["--chunks", "80,80"]),
    "hdf5-gzip": ("h5", ["--chunks", "80,80", "--compress", "gzip"]),
    "zarr": ("zarr", ["--chunks", "80,80"]),
    "safetensors": ("safetensors", []),
}
# What the output's file holds before the job A B, the name of the result, and the flags.
MODES = {
    "new": ("", "C", []),
    "replacing": ("C", "C", ["--overwrite"]),
    "adding": ("C", "C", ["--beta", 0.5]),
    "in-place": ("A", "A", ["--overwrite"]),
    "joining": ("ABX", "C", []),
    "adding-among-others": ("ABCX", "C", ["--beta", 0.5]),
}
SCENES = [
    (kind, mode) for kind in FORMATS for mode in MODES if kind != "npy" or len(MODES[mode][0]) < 2
]

RECORD_BYTES = 24
POLL_SECONDS = 0.0005
# A run may end while the test waits for a processor, and is then started again.
ATTEMPTS = 50


def finished_tiles(folder):
    """The journal's records of whole tiles. A slow run also has some of partial sums."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        [path] = Path(folder).glob(".*.einstream-journal")
        journal = path.read_bytes()
        first = 8 + int.from_bytes(journal[:8], "little")
        records = range(first, len(journal) - RECORD_BYTES + 1, RECORD_BYTES)
        return sum(not any(journal[at + 8 : at + 16]) for at in records)
    return 0


def write_arrays(path, arrays, kind):
    if kind == "npy":
        np.save(path, *arrays.values())
    elif kind == "safetensors":
        safetensors.numpy.save_file(arrays, path)
    elif kind == "zarr":
        group = zarr.open_group(path, mode="w")
        for name, values in arrays.items():
            group.create_array(name, data=values, chunks=CHUNKS)
    else:
        storage = {} if kind == "hdf5" else {"chunks": CHUNKS}
        storage["compression"] = "gzip" if kind == "hdf5-gzip" else None
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, **storage)


def read_arrays(path):
    """Every array of a file, as the format's own library reads it."""
    if path.suffix == ".npy":
        return {"": np.load(path)}
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".zarr":
        return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}
    with h5py.File(path, "r") as file:
        return {name: dataset[...] for name, dataset in file.items()}


class Scene:
    """The folder `work` with a job's files. Unless `job` is given, it is a matrix product."""

    def __init__(self, cli, rng, kind="npy", mode="new", job=None, memory=None):
        self.cli, self.folder, self.kind = cli, Path("work"), kind
        (extension, storage), (held, name, flags) = FORMATS[kind], MODES[mode]
        self.path = self.folder / f"out.{extension}"
        self.output = self.path if kind == "npy" else f"{self.path}:{name}"
        self.key = (self.path.name, "" if kind == "npy" else name)

        # Budgets that give many tiles. Adding to a Zarr array needs room for its codec.
        if kind == "zarr" and "--beta" in flags:
            memory = memory or "2MiB"
        if kind == "hdf5-chunked" and mode in ("new", "in-place") and not memory:
            # Larger than the tiles, so that a chunk is written in parts.
            storage, memory = ["--chunks", "240,144"], "450KiB"
        memory = memory or ("960KiB" if storage else "1400KiB")
        self.settings = ["--backend", "scalar", "--threads", 2, "--memory", memory]

        self.folder.mkdir()
        arrays = {name: sample(rng, (SIDE, SIDE)) for name in "ABC"} | {"X": sample(rng, (90, 99))}
        if held:
            write_arrays(self.path, {name: arrays[name] for name in held}, kind)
        self.inputs = []
        for operand in "AB":
            if operand in held:
                self.inputs.append(self.path if kind == "npy" else f"{self.path}:{operand}")
            else:
                self.inputs.append(self.folder / f"{operand}.npy")
                np.save(self.inputs[-1], arrays[operand])
        shutil.copytree(self.folder, "original")

        product = ["einsum", "ik,kj->ij", *self.inputs, "-o"], arrays["A"] @ arrays["B"]
        command, expected = job(self.inputs, arrays) if job else product
        if "--beta" in flags:
            storage, expected = [], expected + 0.5 * arrays["C"]
        self.job = [*command, self.output, *storage, *flags]

        self.before = self.arrays()
        self.rehearse()
        self.after, self.names_after = self.arrays(), self.names()
        assert self.after | {self.key: None} == self.before | {self.key: None}
        assert_close(read_arrays(self.path)[self.key[1]], expected)
        self.reset()

    def rehearse(self):
        """An unbroken run, watched for its length, its number of tiles and its largest file."""
        times = {path: path.stat().st_mtime_ns for path in self.folder.rglob("*")}
        self.tiles, start = 1, time.monotonic()
        last_tile = start
        with self.started() as process:
            while process.poll() is None:
                if (tiles := self.finished_tiles()) > self.tiles:
                    self.tiles, last_tile = tiles, time.monotonic()
                time.sleep(POLL_SECONDS)
            assert process.returncode == 0, process.stderr.read()
        self.seconds, self.commit_seconds = time.monotonic() - start, time.monotonic() - last_tile
        stats = {path: path.stat() for path in self.folder.rglob("*") if path.is_file()}
        written = [stat for path, stat in stats.items() if stat.st_mtime_ns != times.get(path)]
        self.largest_file_bytes = max(stat.st_size for stat in written)

    def reset(self):
        shutil.rmtree(self.folder)
        shutil.copytree("original", self.folder)

    def arrays(self):
        """The bits of every array that a reader finds."""
        return {
            (path.name, name): (values.shape, values.dtype, values.tobytes())
            for path in self.folder.glob("[!.]*")
            for name, values in read_arrays(path).items()
        }

    def names(self):
        """Every file and folder, but for the receipts of a system without extended attributes."""
        return {str(path) for path in self.folder.rglob("*") if "receipts" not in path.name}

    def hidden(self, kind):
        [path] = self.folder.glob(f".*.einstream-{kind}")
        return path

    def finished_tiles(self):
        return finished_tiles(self.folder)

    @contextlib.contextmanager
    def started(self, *flags, **options):
        """The running job, which is killed on leaving."""
        line = self.cli.line(*self.job, *self.settings, *flags)
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def wait_for_tiles(self, process, tiles):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.finished_tiles() < tiles and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def paused(self, tiles=2, **options):
        """The job under SIGSTOP, with at least `tiles` finished and a good part still to do."""
        for _ in range(ATTEMPTS):
            with self.started(**options) as process:
                self.wait_for_tiles(process, tiles)
                process.send_signal(signal.SIGSTOP)
                if process.returncode is None:
                    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                if tiles <= self.finished_tiles() <= max(tiles, self.tiles // 2):
                    yield process
                    return
            self.reset()
        raise AssertionError(f"no run of {self.tiles} tiles was caught after {tiles}")

    def kill_midway(self, tiles=2):
        """Returns how many tiles were finished."""
        with self.paused(tiles):
            return self.finished_tiles()

    def is_done(self):
        """Whether a reader sees the whole result. If not, it sees just what was there before."""
        found = self.arrays()
        is_old, is_new = found == self.before, found == self.after
        assert is_old or is_new, f"neither old nor new: {list(found)}"
        return is_new

    def finish(self, *flags, settings=None):
        """Runs the job to the bits of an unbroken run, and returns its report."""
        report = Path("report.json")
        report.unlink(missing_ok=True)
        reporting = ["--report", report] if self.job[0] == "einsum" else []
        settings = self.settings if settings is None else settings
        self.cli.run(*self.job, *settings, *flags, *reporting)
        assert self.is_done()
        assert self.names() == self.names_after, self.names() ^ self.names_after
        assert not [name for name in self.names() if "/." in name]
        return json.loads(report.read_text()) if reporting else None

    def resume(self, **options):
        """Returns how many tiles were reused."""
        return self.finish("--resume", **options)["tiles_reused"]
