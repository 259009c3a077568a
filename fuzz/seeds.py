"""Writes the fuzzer's first inputs into a folder: `python seeds.py FOLDER`."""

import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import safetensors.numpy
import zarr
from zarr import codecs

VALUES = (np.arange(24 * 16) % 7).astype("f4").reshape(24, 16)
SMALL = VALUES[:4, :6].copy()


def plain_files() -> Iterator[bytes]:
    for save in (np.save, np.savez, np.savez_compressed):
        for array in (SMALL, SMALL.T.astype(">c16")):
            file = io.BytesIO()
            save(file, array)
            yield file.getvalue()
    yield safetensors.numpy.save({"a": SMALL, "b": SMALL > 2}, metadata={"format": "np"})
    yield b'{"weight_map": {"a": "file"}}'


def datasets() -> Iterator[dict[str, Any]]:
    for dtype in ("f2", ">i4", "c8", "?"):
        yield {"data": SMALL.astype(dtype)}
    yield {"data": 1.5}
    yield {"shape": (4, 6), "dtype": "f4", "fillvalue": 2}
    for maxshape in (None, (None, 6), (None, None)):
        yield {"data": SMALL, "chunks": (1, 2), "maxshape": maxshape}
    yield {"data": SMALL, "chunks": (3, 4), "maxshape": (None, None), "compression": "gzip"}
    for options in (
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"compression": "szip"},
        {"scaleoffset": 2},
        hdf5plugin.LZ4(),
        hdf5plugin.Zstd(),
        hdf5plugin.Blosc("zstd"),
        hdf5plugin.Blosc("lz4", shuffle=2),
        hdf5plugin.Blosc("blosclz"),
    ):
        yield {"data": VALUES, "chunks": VALUES.shape, **options}


def add_special(file: h5py.File, kind: str) -> None:
    if kind == "links":
        file["g/a"] = SMALL
        file["soft"], file["far"] = h5py.SoftLink("/g/a"), h5py.ExternalLink("file", "/g/a")
        for number in range(9):
            file[f"g/{number}"] = h5py.SoftLink("/g")
    elif kind == "netcdf":
        packed = file.create_dataset("a", data=SMALL.astype("i2"), chunks=(2, 3))
        packed.attrs.update(_Netcdf4Dimid=0, scale_factor=0.5, add_offset=1.0, _FillValue=3)
        packed.attrs["_Unsigned"] = "true"
    elif kind == "virtual":
        layout = h5py.VirtualLayout((8, 6), "f4")
        layout[::2] = h5py.VirtualSource(".", "a", (4, 6))
        file["a"] = SMALL
        file.create_virtual_dataset("v", layout)
    else:
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if kind == "compact":
            settings.set_layout(h5py.h5d.COMPACT)
        else:
            settings.set_chunk((2, 3))
            settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        if kind == "nbit":
            settings.set_filter(h5py.h5z.FILTER_NBIT)
        file.create_dataset("a", data=SMALL, dcpl=settings)


def hdf5_files() -> Iterator[bytes]:
    for libver in ("earliest", "latest"):
        for case in (*datasets(), "links", "netcdf", "virtual", "compact", "implicit", "nbit"):
            memory = io.BytesIO()
            with h5py.File(memory, "w", libver=libver, meta_block_size=0) as file:
                if isinstance(case, str):
                    add_special(file, case)
                else:
                    file.create_dataset("a", **case)
            yield memory.getvalue()


def zarr_folders() -> Iterator[bytes]:
    old = (None, numcodecs.Zlib(), numcodecs.LZ4(), numcodecs.Blosc(), numcodecs.Blosc("zstd"))
    new = (
        None,
        codecs.GzipCodec(),
        codecs.BloscCodec(),
        [codecs.ZstdCodec(), codecs.Crc32cCodec()],
    )
    cases: list[dict[str, Any]] = [{"zarr_format": 2, "compressors": codec} for codec in old]
    cases += [{"compressors": codec} for codec in new]
    cases += [{"shards": (24, 16), "compressors": codec} for codec in new[:2]]
    cases += [{"filters": codecs.TransposeCodec(order=(1, 0)), "fill_value": np.nan}]
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            array = zarr.create_array(folder, shape=(30, 20), chunks=(12, 16), dtype="f4", **case)
            array[:24, :16] = VALUES
            names = (".zarray", "0.0") if "zarr_format" in case else ("zarr.json", "c/0/0")
            metadata, chunk = (Path(folder, name).read_bytes() for name in names)
            yield b"".join(metadata.split()) + b"\0" + chunk


def main(folder: Path) -> None:
    kinds = (
        [*plain_files(), *hdf5_files()],
        list(zarr_folders()),
        [b"ik,kj->ij\0\2\3,\3\4", "...ii, α... \0\1\2\2,\3\5".encode()],
        [b"a.h5:/g/x", rb"C:\a.zarr:b", b"run-12:30.npy"],
    )
    folder.mkdir(parents=True, exist_ok=True)
    for kind, seeds in enumerate(kinds):
        for number, seed in enumerate(seeds):
            (folder / f"seed-{kind}-{number}").write_bytes(bytes([kind]) + seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
