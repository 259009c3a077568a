"""What only an NVIDIA GPU can show. scripts/check-gpu runs this."""

import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import einstream as es
import exported
from references import sample

# Falling back to the processor would hide a fault.
pytestmark = pytest.mark.filterwarnings("error::einstream.BackendWarning")

# Batch, rows, depth and columns: around cuBLASLt's quanta, past one copy's piece and one call's batch.
SHAPES = [
    (1, 1031, 1033, 1039),
    (1, 2, 40_001, 3),
    (1, 3001, 1, 2001),
    (7, 65, 63, 61),
    (5, 17, 67, 130),
    (70_001, 3, 5, 2),
]


@pytest.fixture(autouse=True)
def plugin():
    with es.config(plugins=os.environ["TEST_PLUGINS"]):
        yield


@pytest.mark.parametrize("dtype", ["i1", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_products(rng, shape, dtype):
    batch, rows, depth, columns = shape
    a = sample(rng, (batch, rows, depth), dtype)
    b = sample(rng, (batch, depth, columns), dtype)
    exact = a.astype("c16") @ b.astype("c16")
    found = (es.open(a) @ b).compute(backend="cuda", memory="4GiB")
    tolerance = 0 if dtype == "i1" else 30 * np.finfo(dtype).eps
    assert np.linalg.norm(found - exact) <= tolerance * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("images", "filters", "geometry"),
    [
        ((8, 64, 130, 130), (64, 64, 3, 3), {"padding": 1}),
        ((2, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 2, 50, 50), (3, 2, 35, 35), {}),
        ((3, 6, 9, 9), (6, 1, 3, 3), {"groups": 6, "dilation": 2}),
    ],
    ids=str,
)
def test_convolutions_equal_those_of_the_processor(rng, images, filters, geometry):
    images = es.quantize(rng.random(images, "f4"), "uint8", asymmetric=True)
    filters = es.quantize(sample(rng, filters, "f4"), "int8", per="axis:0")
    found = es.conv2d(images, filters, **geometry, backend="cuda")
    expected = es.conv2d(images, filters, **geometry, backend=es.backends()[0])
    np.testing.assert_array_equal(found, expected)


def on_gpu(array):
    return torch.from_numpy(np.array(array, order="C")).cuda()


@pytest.mark.parametrize("case", exported.REAL)
def test_exported_cuda(rng, case):
    def run(plan, operands, like):
        Path("plan.cu").write_text(plan.emit("cuda"))
        line = [
            "nvcc",
            "-arch=native",
            "-shared",
            "-Xcompiler",
            "-fPIC",
            "plan.cu",
            "-o",
            "plan.so",
        ]
        subprocess.run(line, check=True)
        arrays = [on_gpu(array) for array in [*operands, np.full_like(like, 7)]]
        contract = ctypes.CDLL(os.path.abspath("plan.so")).contract
        assert contract(*(ctypes.c_void_p(array.data_ptr()) for array in arrays)) == 0
        return arrays[-1].cpu()

    exported.check(case, rng, run)


@pytest.mark.parametrize("case", exported.REAL)
def test_exported_triton(rng, case):
    def run(plan, operands, _):
        # Triton reads its kernels' text from their file.
        Path("plan.py").write_text(plan.emit("triton"))
        spec = importlib.util.spec_from_file_location("plan", Path("plan.py").absolute())
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.contract(*map(on_gpu, operands)).cpu()

    exported.check(case, rng, run)
