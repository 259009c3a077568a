"""Every kind of operand gives the right values, and none is copied or loaded whole."""

import gc
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest

import einstream as es
from references import MIB, assert_close, assert_einsum, sample

SHAPE = (1500, 1400)
BUDGET = 2 * MIB


@pytest.fixture(scope="module")
def large():
    """Eight times the budget."""
    return sample(np.random.default_rng(0), SHAPE)


def assert_streams(operand, values):
    """A product with `operand` is right, and neither Python nor the run holds it whole."""
    thin = sample(np.random.default_rng(1), (values.shape[1], 9))
    tracemalloc.start()
    try:
        plan = es.plan("ik,kj->ij", operand, thin, memory=BUDGET, threads=2)
        got = plan.run()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * BUDGET
    assert plan.report["peak_memory"] <= BUDGET
    assert_close(got, values.astype(got.dtype) @ thin)


class Exported:
    """An array that only speaks DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def in_records(values):
    """The values 9 bytes apart, so that neither their start nor their strides are aligned."""
    records = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


ARRANGEMENTS = {
    "row-major": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "stepped": lambda x: x[::-2, 1:],
    "zero row stride": lambda x: np.broadcast_to(x[0], x.shape),
    "zero column stride": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "overlapping": lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel()[:3000], 1400),
    "unaligned start": lambda x: np.frombuffer(b" " + x.tobytes(), offset=1).reshape(x.shape),
    "unaligned strides": in_records,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "byte-swapped complex": lambda x: (x * (1 + 0.5j)).astype(">c16")[::-1],
    "imaginary part": lambda x: (x * 1j).imag,
    "float16": lambda x: x.astype("float16"),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_numpy_array(large, name):
    operand = ARRANGEMENTS[name](large)
    assert_streams(operand, operand)


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_numpy_array_in_a_sum_and_a_transpose(large, name, backend):
    operand = ARRANGEMENTS[name](large)[:131, :67]
    wide = operand.astype("complex128")
    np.testing.assert_array_equal(es.einsum("ij->ji", operand, backend=backend).astype("D"), wide.T)
    got = es.einsum("ij,j->j", operand, np.full(67, 0.5), backend=backend)
    assert_close(got, 0.5 * wide.sum(0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_memmap(large, order):
    np.save("a.npy", np.asarray(large, order=order))
    assert_streams(np.load("a.npy", mmap_mode="r"), large)


def test_bfloat16_is_summed_in_float32():
    quarters = np.full(4096, 0.25, ml_dtypes.bfloat16)
    got = es.einsum("i,i->", quarters, quarters)
    assert (got.dtype, float(got)) == (ml_dtypes.bfloat16, 256)


def test_lists_and_scalars():
    operands = [[[0.5, 1.5], [2.5, 3.5]], (0.25, 0.75), 1.5j, np.float32(0.5)]
    assert_einsum(es.einsum("ij,j,,->i", *operands), "ij,j,,->i", *operands)


@pytest.mark.parametrize("name", ["row-major", "transposed", "stepped", "float16"])
def test_dlpack(large, name):
    values = ARRANGEMENTS[name](large)
    assert_streams(Exported(values), values)


def test_torch(large):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(large)
    assert_streams(tensor.T, large.T)
    assert_streams(tensor.bfloat16(), tensor.bfloat16().double().numpy())


def test_jax(large):
    jnp = pytest.importorskip("jax.numpy")
    for dtype in [jnp.float32, jnp.bfloat16]:
        array = jnp.asarray(large, dtype)
        assert_streams(array, np.asarray(array))


@pytest.mark.parametrize("wrap", [np.asarray, Exported])
def test_a_tensor_keeps_its_array_alive(large, wrap):
    tensor = es.open(wrap(large.copy())) * 0.5
    gc.collect()
    assert_close(tensor, large * 0.5)


STORAGES = [{}, {"chunks": (100, 70)}, {"chunks": (100, 70), "compression": "lzf"}]


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_h5py_dataset(large, mode, storage):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("A", data=large, **storage)
    with h5py.File("a.h5", mode) as file:
        assert_streams(file["A"], large)
        assert_close(file["A"][3], large[3])


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_h5py_dataset_with_unflushed_writes(large, libver, storage):
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.create_dataset("A", data=large, **storage)
    changed = large.copy()
    with h5py.File("a.h5", "r+", libver=libver) as file:
        dataset = file["A"]
        dataset[7, 10:20] = changed[7, 10:20] = 123.5
        assert_streams(dataset, changed)
        assert_streams(file.create_dataset("new", data=large[::-1], **storage), large[::-1])


def test_h5py_dataset_in_memory(large):
    with h5py.File("core.h5", "w", driver="core", backing_store=False) as file:
        assert_streams(file.create_dataset("A", data=large, chunks=(100, 70)), large)


def test_h5py_dataset_whose_file_was_replaced(rng, folder):
    old, new = sample(rng, (5, 4)), sample(rng, (5, 4))
    for path, values in [("a.h5", old), ("b.h5", new)]:
        with h5py.File(path, "w") as file:
            file["A"] = values
    with h5py.File("a.h5", "r") as file:
        (folder / "b.h5").replace("a.h5")
        assert_close(es.einsum("ij->ji", file["A"]), old.T)


def test_open(rng, folder):
    values = sample(rng, (9, 8), "float32")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("g/at 12:30", data=values, chunks=(4, 3))
    for args in [["a.h5"], ["a.h5:/g/at 12:30"], [folder / "a.h5", "g/at 12:30"]]:
        tensor = es.open(*args)
        assert (tensor.shape, tensor.ndim, tensor.chunks) == ((9, 8), 2, (4, 3))
        np.testing.assert_array_equal(np.asarray(tensor), values, strict=True)


@pytest.mark.parametrize("chunks", [None, (100, 70)], ids=str)
def test_from_function(large, chunks):
    boxes = []

    def compute(box):
        boxes.append(box)
        return large[box].copy()

    tensor = es.from_function(compute, SHAPE, "float64", chunks)
    assert (tensor.shape, tensor.dtype, boxes) == (SHAPE, np.float64, [])
    assert_streams(tensor, large)
    assert len(boxes) > 1
    assert all(0 <= s.start < s.stop <= n for box in boxes for s, n in zip(box, SHAPE, strict=True))


def test_from_function_is_asked_only_for_what_is_used():
    def hilbert(box):
        rows, columns = np.ogrid[box]
        return 1 / (1 + rows + columns)

    tensor = es.from_function(hilbert, (10**7, 10**7), "float64")
    box = np.s_[5_000_000:5_000_020, 30:60]
    assert_close(tensor[box], hilbert(box))


def test_from_function_passes_exceptions_on(folder):
    class UnavailableError(Exception):
        pass

    def compute(box):
        if box[0].stop > 1000:
            raise UnavailableError("no such rows")
        return np.full([s.stop - s.start for s in box], 0.5)

    tensor = es.from_function(compute, SHAPE, "float64")
    with pytest.raises(UnavailableError, match="no such rows"):
        es.einsum("ij->ji", tensor, out="t.npy", memory=BUDGET)
    assert list(folder.iterdir()) == []
    assert float(tensor[:1000].mean()) == pytest.approx(0.5)


def test_from_function_refuses_a_box_of_the_wrong_shape():
    with pytest.raises(ValueError, match="shape"):
        np.asarray(es.from_function(lambda _: np.ones((2, 3)), (5, 7), "float64"))


def test_zarr_array(large):
    zarr = pytest.importorskip("zarr")
    array = zarr.create_array("a.zarr", data=large[:300, :200], chunks=(70, 90))
    assert_einsum(es.einsum("ij,kj->ik", array, "a.zarr"), "ij,kj->ik", array[...], array[...])
