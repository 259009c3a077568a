"""Block-sparse arrays in HDF5 and Zarr, and which of their chunks are stored."""

from pathlib import Path

import h5py
import numpy as np
import zarr

from references import sample

BLOCK = 128
STORES = ["h5", "zarr"]


def random_mask(rng, grid, share):
    """`share` of a grid of blocks, at random."""
    count = int(np.prod(grid))
    return rng.permutation(count).reshape(grid) < max(1, round(share * count))


def spread(mask, shape=None, block=BLOCK):
    """A mask of blocks as a mask of elements."""
    elements = np.kron(mask, np.ones((block,) * mask.ndim, bool))
    return elements[tuple(map(slice, shape or elements.shape))]


def store_blocks(path, values, mask, fill=0.0, block=BLOCK):
    """Stores the blocks that `mask` names, even those of zeros, and returns the location."""

    def write(array):
        for index in np.argwhere(mask):
            box = tuple(slice(at * block, (at + 1) * block) for at in index)
            array[box] = values[box]

    layout = {"shape": values.shape, "dtype": values.dtype, "chunks": (block,) * values.ndim}
    if path.endswith(".zarr"):
        config = {"write_empty_chunks": True}
        write(zarr.create_array(path, **layout, fill_value=fill, compressors=None, config=config))
        return path
    with h5py.File(path, "w") as file:
        write(file.create_dataset("x", **layout, fillvalue=fill))
    return f"{path}:/x"


def sparse(rng, path, mask, shape=None, fill=0.0, block=BLOCK):
    """The location and the values of a random array with the blocks of `mask`."""
    stored = spread(mask, shape, block)
    values = np.where(stored, sample(rng, stored.shape), fill)
    return store_blocks(path, values, mask, fill, block), values


def read_blocks(location):
    """A chunked array's values, and the mask of its stored chunks."""
    path, _, name = location.partition(":")
    if path.endswith(".zarr"):
        array = zarr.open_array(path, mode="r")
        mask = np.zeros(array.cdata_shape, bool)
        for index in np.ndindex(mask.shape):
            mask[index] = Path(path, "c", *map(str, index)).exists()
        return array[...], mask
    with h5py.File(path, "r") as file:
        dataset = file[name]
        mask = np.zeros(-(np.negative(dataset.shape) // dataset.chunks), bool)
        for number in range(dataset.id.get_num_chunks()):
            offset = dataset.id.get_chunk_info(number).chunk_offset
            mask[tuple(np.floor_divide(offset, dataset.chunks))] = True
        return dataset[...], mask


def output_in(store):
    return {"h5": "out.h5:/x", "zarr": "out.zarr"}[store]


def product_flops(left, right):
    """What the products of two stored blocks cost."""
    return 2 * BLOCK**3 * int((left.astype(int) @ right).sum())
