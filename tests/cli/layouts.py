"""The ways in which numpy and h5py can store an array."""

import h5py
import numpy as np

from expressions import random_chunks

NPY_LAYOUTS = ["npy", "npy fortran", "npy big-endian"]
HDF5_LAYOUTS = [
    f"{libver} {storage}"
    for libver in ["earliest", "latest"]
    for storage in [
        "contiguous",
        "contiguous big-endian",
        "contiguous user-block",
        "chunked",
        "chunked big-endian",
        "chunked gzip",
        "chunked gzip big-endian user-block",
        "chunked single",
        "chunked single gzip",
        "chunked resizable",
        "chunked resizable gzip",
        "chunked twice-resizable",
        "chunked twice-resizable gzip",
    ]
]
LAYOUTS = NPY_LAYOUTS + HDF5_LAYOUTS


def store(stem, array, layout, rng):
    """Writes `array` in one of `LAYOUTS`, with random chunks, and returns its location."""
    kind, *traits = layout.split()
    if "big-endian" in traits:
        array = array.astype(array.dtype.newbyteorder(">"))
    if kind == "npy":
        np.save(f"{stem}.npy", np.asarray(array, order="F" if "fortran" in traits else "C"))
        return f"{stem}.npy"
    options = {}
    if "chunked" in traits and array.ndim:
        options["chunks"] = array.shape if "single" in traits else random_chunks(rng, array.shape)
        count = ("resizable" in traits) + 2 * ("twice-resizable" in traits)
        unlimited = rng.permutation(array.ndim)[:count]
        if count:
            options["maxshape"] = [None if i in unlimited else n for i, n in enumerate(array.shape)]
        if "gzip" in traits:
            options.update(compression="gzip", compression_opts=1, shuffle=True)
    user_block = 1024 if "user-block" in traits else None
    with h5py.File(f"{stem}.h5", "w", libver=kind, userblock_size=user_block) as file:
        file.create_dataset("x", data=array, **options)
    return f"{stem}.h5:/x"


def save_all(arrays):
    """Writes each array to an npy file, and returns the locations."""
    for number, array in enumerate(arrays):
        np.save(f"in{number}.npy", array)
    return [f"in{number}.npy" for number in range(len(arrays))]


def save_hollow(path, shape):
    """An npy file of f64 zeros that takes no disk."""
    np.lib.format.open_memmap(path, "w+", "float64", shape)
    return path


def load(location):
    path, _, name = location.partition(":")
    if not name:
        return np.load(path)
    with h5py.File(path, "r") as file:
        return file[name][...]
