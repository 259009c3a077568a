"""Writes the fuzzer's first inputs into a folder: `python seeds.py FOLDER`."""

import io
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import h5py
import hdf5plugin
import netCDF4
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


def netcdf_3_files() -> Iterator[bytes]:
    for variant in ("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "a.nc")
            with netCDF4.Dataset(path, "w", format=variant) as file:
                file.createDimension("t", None)
                file.createDimension("x", 6)
                packed = file.createVariable("a", "i2", ("t", "x"), fill_value=3)
                packed.scale_factor = 0.5
                packed[:4] = SMALL
                file.createVariable("t", "f8", ("t",))[:] = range(4)
                file.createVariable("x", "f4", ("x",))[:] = range(6)
            yield path.read_bytes()


def gguf_files() -> Iterator[bytes]:
    kinds = gguf.GGMLQuantizationType
    for kind in (kinds.F16, kinds.Q8_0, kinds.Q4_0, kinds.Q4_K, kinds.Q6_K):
        _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "a.gguf")
            writer = gguf.GGUFWriter(path, "llama")
            writer.add_array("tokens", ["a", "b"])
            writer.add_tensor("a", np.full((2, block_bytes), 17, np.uint8), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            yield path.read_bytes()


def zipped_stores() -> Iterator[bytes]:
    for version in (2, 3):
        with tempfile.TemporaryDirectory() as folder:
            packing = {"scale_factor": 0.5, "_ARRAY_DIMENSIONS": ["t", "x"]}
            group = zarr.open_group(folder, mode="w", zarr_format=version)
            group.create_array("a", data=SMALL, chunks=(2, 6), attributes=packing)
            for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                memory = io.BytesIO()
                with zipfile.ZipFile(memory, "w", method) as archive:
                    for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                        archive.write(path, path.relative_to(folder))
                yield memory.getvalue()


def quantized_tensors() -> Iterator[bytes]:
    """The bytes of each tensor in the sample of the stored layout."""
    sample = Path(__file__).parent.parent / "tests" / "samples" / "quantized-1.safetensors"
    for array in safetensors.numpy.load_file(sample).values():
        if array.dtype == np.uint8:
            yield array.tobytes()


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
        hdf5plugin.Bitshuffle(),
        hdf5plugin.Bitshuffle(cname="zstd"),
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
    filters = (
        numcodecs.Shuffle(4),
        numcodecs.Delta("f4"),
        numcodecs.BitRound(5),
        numcodecs.Fletcher32(),
        numcodecs.Adler32(),
    )
    cases += [{"zarr_format": 2, "filters": [codec], "compressors": None} for codec in filters]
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
        [*plain_files(), *hdf5_files(), *netcdf_3_files(), *gguf_files(), *zipped_stores()],
        list(zarr_folders()),
        [b"ik,kj->ij\0\2\3,\3\4", "...ii, α... \0\1\2\2,\3\5".encode()],
        [b"a.h5:/g/x", rb"C:\a.zarr:b", b"run-12:30.npy"],
        list(quantized_tensors()),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for kind, seeds in enumerate(kinds):
        for number, seed in enumerate(seeds):
            (folder / f"seed-{kind}-{number}").write_bytes(bytes([kind]) + seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
